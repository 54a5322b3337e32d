"""What an accumulator keeps of one sample: the moments of its features, or its rows."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike

from jmmd._arrays import xp
from jmmd._devices import Engine
from jmmd._engine.blocks import MMD2, discrepancy
from jmmd._engine.projection import Features
from jmmd._engine.rounding import Rounding, with_digits
from jmmd._engine.rows import over_rows
from jmmd._engine.sums import Sums
from jmmd._estimators.variance import Block, Estimate, unexplained, variance_from
from jmmd._numerics import nan_along_with, quotient, safe_sqrt
from jmmd._pytree import Frozen, has_tracers
from jmmd._samples.rows import Rows
from jmmd._types import Real

Compensated = tuple[Array, Array]  # a value, and what rounding has taken from it so far


class Powers(NamedTuple):
    """Means over the rows, of features u about some centre."""

    outer: Array  # u u'
    third: Array  # |u|^2 u
    fourth: Array  # |u|^4

    def gain(self, step: Array) -> "Powers":
        """What they gain if u, which has mean 0, becomes u + step."""
        trace, along, length = xp.trace(self.outer), self.outer @ step, step @ step
        return Powers(
            step[:, None] * step,
            2 * along + (trace + length) * step,
            4 * (along + self.third) @ step + (2 * trace + length) * length,
        )

    def moved(self, step: Array) -> "Powers":
        return Powers._make(map(xp.add, self, self.gain(step)))


class FeatureMoments(Frozen):
    """The number of a sample's rows, the mean of their features, and the `Powers` about it."""

    count: Compensated
    mean: Compensated
    outer: Compensated
    third: Compensated
    fourth: Compensated

    @classmethod
    def of(cls, count: Array, mean: Array, powers: Powers) -> Self:
        return cls(*((value, xp.zeros_like(value)) for value in (count, mean, *powers)))

    def held_in(self, dtype: DTypeLike) -> Self:
        """Concrete moments as pairs of this float type, or of float64 if they leave its range."""
        info = np.finfo(dtype)

        def split(pair: Compensated) -> tuple[np.ndarray, np.ndarray]:
            whole = np.asarray(pair[0], float) + np.asarray(pair[1], float)
            size = abs(whole).max()
            fits = not size or float(info.tiny / info.eps) < size < float(info.max * info.eps)
            high = whole.astype(dtype if fits else float)
            return high, (whole - high).astype(high.dtype)

        return self._replace(**{name: split(pair) for name, pair in vars(self).items()})

    @property
    def size(self) -> Array:
        return self.count[0] + self.count[1]

    @property
    def powers(self) -> Powers:
        return Powers._make(map(sum, (self.outer, self.third, self.fourth)))

    def gap(self, other: Self) -> Array:
        return (other.mean[0] - self.mean[0]) + (other.mean[1] - self.mean[1])

    def joined(self, other: Self) -> Self:
        """Chan, Golub and LeVeque's update. Late changes are tiny, so their rounding is kept."""
        share, gap = quotient(other.size, self.size + other.size), self.gap(other)
        ours, theirs = self.powers, other.powers.moved((1 - share) * gap)
        parts = zip(ours, ours.gain(-share * gap), theirs, strict=True)
        steps = ((1 - share) * gain + share * (new - old) for old, gain, new in parts)
        return type(self)(
            _plus(_plus(self.count, other.count[0]), other.count[1]),
            _plus(self.mean, share * gap),
            *map(_plus, (self.outer, self.third, self.fourth), steps),
        )

    def turned(self, turn: Callable[[Array], Array], shift: Array) -> Self:
        """The moments after a rotation of the features, and a shift."""
        mean, third = jax.tree.map(turn, (self.mean, self.third))
        outer = tuple(turn(turn(part).T) for part in self.outer)
        return self._replace(mean=_plus(mean, shift), third=third, outer=outer)


class KeptRows(Frozen):
    """A buffer whose first `count` rows are real. A `count` past its length marks an overflow.

    Concrete rows keep all their digits.
    """

    count: Array
    rows: Array

    @property
    def size(self) -> Array:
        return self.count

    def joined(self, other: Self) -> Self:
        room = len(self.rows)
        if has_tracers((self, other)):
            places = xp.arange(len(other.rows))
            places = xp.where(places < other.count, self.count + places, room)
            rows = xp.asarray(self.rows).at[places].set(other.rows, mode="drop")
        else:
            new = other.rows[: other.count]
            rows = self.rows.astype(np.result_type(self.rows, new))
            rows[self.count : self.count + len(new)] = new
        return type(self)(xp.minimum(self.count + other.count, room + 1).astype(np.int32), rows)


def feature_moments(engine: Engine, features: Features, rows: Rows, count: Array) -> FeatureMoments:
    """The moments of the features of `count` rows."""
    mean = over_rows(engine, Partial(_mean, features), rows).total
    powers = over_rows(engine, Partial(_powers, features, mean), rows).total
    return FeatureMoments.of(xp.asarray(count, mean.dtype), mean, powers)


def estimate_from(x: FeatureMoments, y: FeatureMoments) -> Estimate:
    """`mmd2_with_stderr`'s formulas, whose features are about the mean of x."""
    gap, m, n = x.gap(y), x.size, y.size
    central = x.powers, y.powers  # each about its own mean. A `side` is 0 for x and 1 for y
    about = central[0], central[1].moved(gap)
    cov_x, cov_y = central[0].outer, central[1].outer

    def spread(side: int, along: Array, by_norm: Real) -> Array:
        """The variance over one sample's rows of along . phi + by_norm |phi|^2."""
        (outer, third, fourth), mean = about[side], side * gap
        norm = xp.trace(outer)
        crossed = 2 * along @ (third - norm * mean)
        return along @ central[side].outer @ along + by_norm * (
            crossed + by_norm * (fourth - norm**2)
        )

    def within(side: int, size: Array) -> Block:
        (outer, _, fourth), mean, distinct = about[side], side * gap, 1 - 1 / size
        value = mean @ mean - xp.trace(central[side].outer) / (size - 1)
        square = (xp.sum(outer**2) - fourth / size) / distinct
        by_row = spread(side, mean / distinct, -1 / (size - 1))
        noise = 2 * unexplained(value, square, by_row, by_row) / size / (size - 1)
        return Block(value, square, noise, first=None, second=None)

    # Between the samples the mean is 0, and the rows' effects leave the product of the covariances.
    square, noise = xp.sum(cov_x * about[1].outer), xp.sum(cov_x * cov_y) / m / n
    across = Block(xp.zeros_like(m), square, noise, first=None, second=None)
    blocks = within(0, m), within(1, n), across
    spreads = (
        spread(0, -gap, -1 / (m - 1)) / (m - 1),
        spread(1, gap * n / (n - 1), -1 / (n - 1)) / (n - 1),
    )
    variance = variance_from(MMD2, blocks, spreads, 1 / m + 1 / n)
    value = discrepancy(*(block.mean for block in blocks))
    # A row that has most of its sample's variance cancels against that in U.
    wild = (
        xp.where(size * xp.trace(p.outer) ** 2 < 2 * p.fourth, xp.trace(p.outer) / size, 0)
        for p, size in zip(central, (m, n), strict=True)
    )
    value = with_digits(value, Rounding(sum(wild), 0.0, 0.0, 0.0), True)
    return Estimate(value, nan_along_with(value, safe_sqrt(variance.total())))


def _plus(pair: Compensated, step: Array) -> tuple[Array, Array]:
    """Knuth's exact sum of two floats."""
    high, step = pair[0], step + pair[1]
    total = high + step
    taken = total - high
    return total, (high - (total - taken)) + (step - taken)


def _mean(features: Features, rows: Rows) -> Sums:
    return Sums(rows.weight @ features(rows.data))


def _powers(features: Features, mean: Array, rows: Rows) -> Sums:
    u = features(rows.data) - mean
    norms = xp.sum(u**2, axis=1)
    return Sums(Powers((u.T * rows.weight) @ u, (rows.weight * norms) @ u, rows.weight @ norms**2))
