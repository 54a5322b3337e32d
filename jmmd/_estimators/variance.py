"""The unbiased estimate with its variance, from the row sums of the Gram matrix's blocks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd._arrays import barrier, stop_gradient, xp
from jmmd._call import Call
from jmmd._devices import Engine, distinct_share, total, weight_of_others
from jmmd._engine.blocks import MMD2, Pairs, discrepancy
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import Gram, Moments, rows_of
from jmmd._engine.members import Members
from jmmd._estimators import units
from jmmd._kernels.base import Kernel
from jmmd._numerics import added_up, nan_along_with, quotient, safe_sqrt
from jmmd._pytree import Frozen
from jmmd._samples.rows import Rows
from jmmd._samples.sample import Sample, SampleLike
from jmmd._types import MaybeNone, Real

_REGULARISER = 1e-6
# Kernels so narrow that they see a few pairs give many independent, noisy proxies, one of which
# would often win a search by chance.
_SHRINKAGE = 3e-3
_BEND = 0.03  # of the variance, within which a search rounds off the corner at its floor
_NEGLIGIBLE = 1e-16


class Estimate(Frozen):
    """An unbiased estimate of MMD².

    Attributes:
        value: The estimate. It can be negative.
        stderr: Its standard deviation over fresh draws of both samples.
    """

    value: Array
    stderr: Array


class Block(NamedTuple):
    """The pairs within one sample, or between two, in the Gram's `magnitude`."""

    mean: Array  # of k
    square: Array  # the mean of k^2
    noise: Array  # the variance of `mean` that row effects do not explain, of order 1 / n^2
    first: Array | MaybeNone  # for each row of the first sample, the mean of k
    second: Array | MaybeNone  # for each row of the second sample, the mean of k


class Variance(NamedTuple):
    """The variance of a combination of block means, in parts."""

    first_order: Array  # from the rows' effects. It holds the second-order part twice
    second_order: Array  # from the pairs: all that is left under the null
    regulariser: Array  # positive unless the data is constant, whatever the kernel's scale
    by_sample: list[Array]  # the first-order part, as if the samples shared no unit
    square: Array  # the mean of k^2, summed over the blocks
    scarcity: Array  # 1/m + 1/n, counting units

    def total(self, floor: float = 1 / 3) -> Array:
        """Unbiased down to `floor` times the second-order part. A higher floor inflates a null."""
        unbiased = self.first_order - self.second_order
        return xp.maximum(unbiased, floor * self.second_order) + self.regulariser

    def rounded_off(self) -> Array:
        """What `total` needs added to have no corner."""
        width = _BEND * self.second_order / 3
        gap = self.first_order - 4 / 3 * self.second_order  # from the corner
        # Derivatives of the quotient would overflow under a kernel so narrow that it sees nothing.
        unit = stop_gradient(xp.where(width > _NEGLIGIBLE, width, np.inf))
        width, gap = width / unit, gap / unit
        corner = width / 4 * xp.maximum(1 - quotient(abs(gap), width), 0) ** 2
        return xp.where(unit < np.inf, unit, 0) * corner


class Proxy(NamedTuple):
    """The power proxy of one kernel, or of each of several."""

    value: Array
    mmd2: Array  # its numerator
    smooth: Array  # the value, but with a slope everywhere; at most 0.4% lower


def mmd2_with_stderr(
    x: SampleLike, y: SampleLike, kernel: Kernel, *, engine: Engine | None = None
) -> Estimate:
    """The unbiased MMD² with its standard error, which is right under the null and far from it.

        stderr² = max(F - Q, Q / 3),  F = 4 var f(x_i) / m + 4 var f(y_j) / n

    f is the witness, and Q the variance of order 1 / n² that remains under the null. Near the null
    the estimate is skewed, so use a test there and not a multiple of `stderr`. With groups, m and
    n count units, and a unit that is in both samples brings the covariance of its two parts.

    Returns:
        An `Estimate`.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 100))
        >>> result = jmmd.mmd2_with_stderr(x, y + 1, jmmd.RBF(1.0))
        >>> print(f"{result.value:.2f} +- {result.stderr:.2f}")
        0.16 +- 0.05

    References:
        Sutherland and Deka (2019), Unbiased Estimators for the Variance of MMD Estimators.
    """
    return Call({"x": x, "y": y}, [kernel], min_rows=2).run(with_stderr, engine)


def power_proxy(
    x: SampleLike, y: SampleLike, kernel: Kernel, *, engine: Engine | None = None
) -> Array:
    """The unbiased MMD² over its standard error. A test's power grows with it.

        proxy = MMD² / sqrt(stderr² + 0.003 (D (1/m + 1/n))²)

    For a kernel of x - y, D is k(x, x) less the mean k(x, y), and otherwise 0. That discounts
    kernels so narrow that they see only a few pairs.

    Returns:
        A scalar, which is 0 for constant data.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 100))
        >>> print(f"{jmmd.power_proxy(x, y + 1, jmmd.RBF(1.0)):.1f}")
        2.9

    References:
        Sutherland and others (2017), Generative Models and Model Criticism via Optimized Maximum
        Mean Discrepancy.
    """
    return Call({"x": x, "y": y}, [kernel], min_rows=2).run(_power_proxy, engine)


def blocks(gram: Gram, rows: Sequence[Rows], pairs: Pairs) -> list[Block]:
    """A summary of each of these blocks, for independent rows."""
    return _blocks(gram.engine, gram.moments(rows, pairs), rows, pairs)


def contrast(
    gram: Gram, rows: Sequence[Rows], terms: units.BlockFactors, known: Sequence[Block] = ()
) -> tuple[list[Array], Variance]:
    """Each block's mean over pairs of different units, and the variance of their weighted sum.

    The first blocks may be `known`, from rows that were taken for independent.
    """
    engine, peak = gram.engine, gram.summand.diagonal.mean()
    if rows[0].unit is not None:
        means, effects, weights, second_order, square = units.decomposition(gram, rows, terms)
        by_sample = [
            4 * units.variance_by_units([f], [w]) for f, w in zip(effects, weights, strict=True)
        ]
        first_order = 4 * units.variance_by_units(effects, weights)
        regulariser = _regulariser(square, peak, _scarcity(engine, rows))
        scarcity = added_up(by_unit @ by_unit for by_unit in weights)
        return means, Variance(first_order, second_order, regulariser, by_sample, square, scarcity)
    summaries = [*known, *blocks(gram, rows, list(terms)[len(known) :])]
    return _of_blocks(engine, summaries, rows, terms, peak)


def _of_blocks(
    engine: Engine,
    summaries: Sequence[Block],
    rows: Sequence[Rows],
    terms: units.BlockFactors,
    peak: Array,
) -> tuple[list[Array], Variance]:
    halves = [xp.zeros((), side.weight.dtype) for side in rows]  # of each row's effect on the sum
    for ((i, j), factor), block in zip(terms.items(), summaries, strict=True):
        halves[i] = halves[i] + factor / (1 if i == j else 2) * block.first
        halves[j] = halves[j] + (0 if i == j else factor / 2 * block.second)
    spreads = [variance_of_mean(engine, f, s.weight) for f, s in zip(halves, rows, strict=True)]
    variance = variance_from(terms, summaries, spreads, _scarcity(engine, rows), peak)
    return [block.mean for block in summaries], variance


def variance_from(
    terms: units.BlockFactors,
    summaries: Sequence[Block],
    spreads: Sequence[Array],
    scarcity: Array,
    peak: Real = 0,
) -> Variance:
    """The variance for independent rows. `spreads` are those of the means of half an effect."""
    by_sample = [4 * spread for spread in spreads]
    square = added_up(block.square for block in summaries)
    noises = (
        factor**2 * block.noise for factor, block in zip(terms.values(), summaries, strict=True)
    )
    regulariser = _regulariser(square, peak, scarcity)
    return Variance(added_up(by_sample), added_up(noises), regulariser, by_sample, square, scarcity)


def unexplained(mean: Array, square: Array, row_variance: Array, column_variance: Array) -> Array:
    """The variance of k over a block that the means of its rows and columns leave."""
    return xp.maximum(square - mean**2 - (row_variance + column_variance), 0)


def variance_of_sum(engine: Engine, samples: Sequence[Rows], values: Sequence[Array]) -> Array:
    """The variance of the sum of the samples' means of a value for each row."""
    pairs = list(zip(values, samples, strict=True))
    if samples[0].unit is None:
        return added_up(variance_of_mean(engine, per_row, rows.weight) for per_row, rows in pairs)
    deviations = [per_row - total(engine, rows.weight * per_row) for per_row, rows in pairs]
    weights = units.by_unit(engine, samples, [xp.ones_like(per_row) for per_row in values])
    return units.variance_by_units(units.by_unit(engine, samples, deviations), weights)


def _mean(engine: Engine, weights: Array, values: Array) -> Array:
    """A weighted mean. The barrier spares XLA's GPU compiler seconds of fusing it with its uses."""
    return barrier(total(engine, weights * values))


def variance_of_mean(engine: Engine, values: Array, weights: Array) -> Array:
    """The variance of a weighted mean of independent values."""
    deviations = values - _mean(engine, weights, values)
    return total(engine, (weights * deviations) ** 2) / distinct_share(engine, weights)


def z_score(value: Array, variance: Array) -> Array:
    """value / sqrt(variance), and 0 where nothing varies."""
    constant = variance < np.finfo(variance.dtype).tiny * 1e4
    return xp.where(constant, 0, value / xp.sqrt(xp.where(constant, 1, variance)))


def with_stderr(
    engine: Engine, x: Sample, y: Sample, kernel: Kernel, xx: Block | None = None
) -> Estimate:
    """The core of `mmd2_with_stderr`. The block `xx` of x with itself may be known already."""
    gram, rows = bind(engine, kernel, frame_of(engine, x, y)), rows_of(engine, x, y)
    means, variance = contrast(gram, rows, MMD2, [xx] if xx else [])
    value = gram.summand.checked(gram.summand.magnitude * discrepancy(*means), rows, True)
    stderr = gram.summand.magnitude * safe_sqrt(variance.total())
    return Estimate(value, nan_along_with(value, stderr))


def proxy(gram: Gram, rows: Sequence[Rows]) -> Proxy:
    """The power proxy of the Gram's kernel on two samples."""
    means, variance = contrast(gram, rows, MMD2)
    # Only a kernel with one peak value, as kernels of x - y have, can be narrow.
    peak = gram.summand.diagonal.mean()
    gap = xp.where(xp.ptp(gram.summand.diagonal) <= 1e-3 * xp.abs(peak), peak - means[2], 0)
    result = _proxy(means, variance, _scarcity(gram.engine, rows) * gap)
    return result._replace(mmd2=gram.summand.magnitude * result.mmd2)


def proxies(engine: Engine, widths: Members, rows: Sequence[Rows]) -> Proxy:
    """`proxy` at each bandwidth, for independent rows."""
    columns = [sample._replace(weight=sample.weight[:, None]) for sample in rows]
    peak = 1 - widths.levels
    summaries = _blocks(engine, widths.moments(rows, list(MMD2)), columns, list(MMD2))
    means, variance = _of_blocks(engine, summaries, columns, MMD2, peak)
    return _proxy(means, variance, _scarcity(engine, rows) * (peak - means[2]))


def _proxy(means: Sequence[Array], variance: Variance, narrowness: Array) -> Proxy:
    value, spread = discrepancy(*means), variance.total() + _SHRINKAGE * narrowness**2
    return Proxy(z_score(value, spread), value, z_score(value, spread + variance.rounded_off()))


def _power_proxy(engine: Engine, x: Sample, y: Sample, kernel: Kernel) -> Array:
    gram, rows = bind(engine, kernel, frame_of(engine, x, y)), rows_of(engine, x, y)
    result = proxy(gram, rows)
    return nan_along_with(gram.summand.checked(result.mmd2, rows, True), result.value)


def _blocks(
    engine: Engine, moments: Sequence[Moments], rows: Sequence[Rows], pairs: Pairs
) -> list[Block]:
    return [
        _within(engine, sums, rows[i].weight)
        if i == j
        else _between(engine, sums, rows[i].weight, rows[j].weight)
        for (i, j), sums in zip(pairs, moments, strict=True)
    ]


def _within(engine: Engine, moments: Moments, w: Array) -> Block:
    distinct = distinct_share(engine, w)
    mean, square = _mean(engine, w, moments.a) / distinct, moments.square / distinct
    means = moments.a / weight_of_others(engine, w)
    by_row = _mean(engine, w, (means - mean) ** 2)
    residual = unexplained(mean, square, by_row, by_row)
    noise = 2 * distinct_share(engine, w**2) / distinct / distinct * residual
    return Block(mean + moments.shift / distinct, square, noise, means, means)


def _between(engine: Engine, moments: Moments, v: Array, w: Array) -> Block:
    mean = _mean(engine, v, moments.a)
    by_row = _mean(engine, v, (moments.a - mean) ** 2)
    residual = unexplained(mean, moments.square, by_row, _mean(engine, w, (moments.b - mean) ** 2))
    noise = total(engine, v**2) * total(engine, w**2) * residual
    return Block(mean, moments.square, noise, moments.a, moments.b)


def _scarcity(engine: Engine, samples: Sequence[Rows]) -> Array:
    """1/m + 1/n, for rows of equal weight."""
    return added_up(total(engine, rows.weight**2) for rows in samples)


def _regulariser(square: Array, peak: Real, scarcity: Array) -> Array:
    return _REGULARISER * (square + _REGULARISER * peak**2) * scarcity**2
