"""The shortcut for k = phi(x) . phi(y): linear time, with one tile of features held at once."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import add_by, in_turn, scan, stacked, stop_gradient, xp
from jmmd._checks import check_fits
from jmmd._designs.units import Parts
from jmmd._devices import Engine, combine, distinct_share, largest, local, num_devices, total
from jmmd._engine.blocks import MMD2, Pairs, block_weights, from_sums, hsic_from_sums
from jmmd._engine.gram import Dependence, Gram, Moments, moments_of
from jmmd._engine.labellings import Labelling, Quadratic, Tables
from jmmd._engine.ops.spec import PairKernel, Side
from jmmd._engine.projection import Features, by_cells, project
from jmmd._engine.rounding import Rounding, of_features
from jmmd._engine.rows import embedded_rows, over_rows
from jmmd._engine.summand import Summand
from jmmd._engine.sums import Binned, Sums
from jmmd._formulas.terms import Term
from jmmd._pytree import Static
from jmmd._samples.buckets import extended
from jmmd._samples.rows import Rows
from jmmd._types import PyTree, Real

_MANY_FEATURES = 512
_FACTORS = (0, 1), (0, 0), (1, 1)  # the kernels of HSIC itself, and of each one's with itself


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureSummand(Summand):
    """The inner product of `features`, which `FeatureGram` takes about the first sample's mean."""

    features: Features = dataclasses.field(kw_only=True)

    def over(self, rows: Rows, visit: Callable[..., Sums], *args: PyTree) -> Sums:
        """`visit(features, *args, tile)` for each tile of the rows."""
        rows = Rows(self.widened(rows.data), rows.weight)
        return over_rows(self.engine, Partial(visit, self.features, *args), rows)

    def offsets(self, points: Array, anchors: Array | None = None) -> Array | None:
        if anchors is not None:
            return super().offsets(points, anchors)
        return self.over(Rows(points, None), _along, self.features.origin).a

    def rounding(self, samples: Sequence[Rows], anchors: Sequence[Array] | None = None) -> Rounding:
        if anchors is not None:
            return super().rounding(samples, anchors)

        def phi(points: Array) -> Array:
            return embedded_rows(self.engine, self.features.phi, self.widened(points))

        norms = [self.over(rows, _norms).a for rows in samples]
        return of_features(self.engine, phi, norms, samples)

    @property
    def is_centred(self) -> Literal[False]:
        return False

    @property
    def level(self) -> float:
        return 0.0

    @property
    def magnitude(self) -> Array:
        return xp.ones((), self.frame.probe.dtype)

    @property
    def diagonal(self) -> Array:
        return self.features.norms


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureGram(Gram):
    """Sums from the features. Only `within_strata`, `against` and `columns` visit the pairs."""

    summand: FeatureSummand

    @property
    def features(self) -> Features:
        return self.summand.features

    def mmd2(self, x: Rows, y: Rows, unbiased: bool) -> Array:
        sums = self.totals([x, y], list(MMD2), unbiased)
        return from_sums(sums, block_weights(self.engine, x, y, unbiased))

    def totals(self, samples: Sequence[Rows], pairs: Pairs, distinct: bool) -> list[Array]:
        """Each block's total, about the first sample's mean, where nothing large must cancel."""
        means, corrections = zip(*map(self._mean_and_correction, samples), strict=True)

        def block(i: int, j: int) -> Array:
            mean, weight = means[i], samples[i].weight
            value = (mean - means[0]) @ (means[j] - means[0])
            if i != j or not distinct:
                return value
            repeated = total(self.engine, weight**2) * (mean @ mean)
            return distinct_share(self.engine, weight) * value + (repeated + corrections[i])

        return [block(i, j) for i, j in pairs]

    def row_sums(self, samples: Sequence[Rows], pairs: Pairs) -> list[Array]:
        origin = self.features.origin * (not self.summand.levelled)
        used = dict.fromkeys(j for _, j in pairs)
        means = {j: self._mean_and_correction(samples[j])[0] + origin for j in used}
        return [self._over(samples[i], _along, means[j]).a + origin @ means[j] for i, j in pairs]

    def moments(self, samples: Sequence[Rows], pairs: Pairs) -> list[Moments]:
        """Each block's moments, about the first sample's mean, so that no order of rows matters."""
        mean, _ = self._mean_and_correction(samples[0])
        return self._about(self.features.origin + stop_gradient(mean))._moments(samples, pairs)

    def _moments(self, samples: Sequence[Rows], pairs: Pairs) -> list[Moments]:
        if self._are_few(samples):
            return self._moments_by_pairs(samples, pairs)
        spreads = [self._over(self._with_excess(rows), _spread) for rows in samples]

        def block(i: int, j: int) -> Moments:
            (mean_a, outer_a, diagonal, shift), norms, _ = spreads[i]
            mean_b, outer_b, *_ = spreads[j].total
            a = self._over(samples[i], _along, mean_b).a
            square = xp.sum(outer_a * outer_b)
            if i == j:
                return Moments(a - norms, a - norms, square - diagonal, shift)
            return Moments(a, self._over(samples[j], _along, mean_a).a, square)

        return [block(i, j) for i, j in pairs]

    def _moments_by_pairs(self, samples: Sequence[Rows], pairs: Pairs) -> list[Moments]:
        phi = [self._over(self._with_excess(rows), _held) for rows in samples]
        sides = [Side([held.a], rows.weight) for held, rows in zip(phi, samples, strict=True)]
        inner = PairKernel(local(self.engine), [[Term("polynomial", level=0.0)]])
        blocks = zip(moments_of(self.engine, inner, sides, pairs), pairs, strict=True)
        return [block._replace(shift=phi[i].total) if i == j else block for block, (i, j) in blocks]

    def dependence(self, other: Gram, rows: Rows, size: Real | None, alone: bool) -> Dependence:
        if not isinstance(other, FeatureGram) or self._are_few([rows]) or other._are_few([rows]):
            return super().dependence(other, rows, size, alone)
        grams, weight = (self, other), rows.weight
        data = [g.summand.widened(points) for g, points in zip(grams, rows.data, strict=True)]
        visit = Partial(_outer_products, [self.features, other.features], Static(alone))
        (means, outer), norms, _ = over_rows(self.engine, visit, Rows(data, weight))
        diagonals = [(size is not None) * weight * norm for norm in norms]
        sums = [
            gram._over(Rows(points, None), _along, mean).a - itself
            for gram, points, mean, itself in zip(grams, rows.data, means, diagonals, strict=True)
        ]
        products = [
            xp.sum(matrix**2) - total(self.engine, diagonals[i] * diagonals[j])
            for matrix, (i, j) in zip(outer, _FACTORS, strict=False)
        ]
        joint, *with_themselves = (
            hsic_from_sums(self.engine, weight, product, sums[i], sums[j], size)
            for product, (i, j) in zip(products, _FACTORS, strict=False)
        )
        squares = [xp.sum(matrix**2) for matrix in outer[1:]]
        return Dependence(joint, with_themselves, squares=squares, remainders=squares)

    def diagonal(self, points: Array) -> Array:
        origin = self.features.origin * self.summand.levelled
        return self._about(origin)._over(Rows(points, None), _squares).a

    def tables(self, points: Array, parts: Parts) -> Tables:
        return self._as_maps().tables(points, parts)

    def quadratic(self, points: Array, design: Labelling) -> Quadratic:
        return self._as_maps().quadratic(points, design)

    def table(self, points: Array, parts: Parts, distinct: bool) -> Array:
        return _table(self.engine, self.summand.widened(points), parts, distinct, self.features)[0]

    def _as_maps(self) -> "FeatureMaps":
        return FeatureMaps(self.engine, self.summand.width, [self.features])

    def _mean_and_correction(self, rows: Rows) -> tuple[Array, Array]:
        """The mean features, and what a sum over distinct pairs adds to the sum over all."""
        return self._over(self._with_excess(rows), _mean).total

    def _about(self, origin: Array) -> "FeatureGram":
        features = self.features._replace(origin=origin)
        return FeatureGram(dataclasses.replace(self.summand, features=features))

    def _over(self, rows: Rows, visit: Callable[..., Sums], *args: PyTree) -> Sums:
        return self.summand.over(rows, visit, *args)

    def _are_few(self, samples: Sequence[Rows]) -> bool:
        """Whether the pairs of rows are fewer than the pairs of features, if those are many."""
        rows = sum(len(sample.weight) for sample in samples) * num_devices(self.engine)
        return len(self.features.origin) > max(rows, _MANY_FEATURES)

    def _with_excess(self, rows: Rows) -> Rows:
        """Add a second weight, the excess, which is exactly 0 if the first ones are equal.

        Leaving out the diagonal counts heavy rows a little less, so with unequal weights centring
        does change U. Twice origin . sum(excess * phi) puts that back.
        """
        gap = largest(self.engine, rows.weight) - rows.weight
        excess = rows.weight * (gap - total(self.engine, rows.weight * gap))
        return rows._replace(weight=(rows.weight, excess))


@dataclasses.dataclass(frozen=True)
class FeatureMaps:
    """Kernels whose features have one form, and which share each tile's labels."""

    engine: Engine
    width: int | None
    maps: list[Features]

    def tables(self, points: Array, parts: Parts) -> Tables:
        points = points if self.width is None else extended(points, self.width, 1)
        table = functools.partial(_table, self.engine, points, parts, True)
        sums, typical = in_turn(table, stacked(self.maps), len(self.maps))
        return Tables(sums, typical, np.nan * typical)

    def quadratic(self, points: Array, design: Labelling) -> Quadratic:
        points = points if self.width is None else extended(points, self.width, 1)
        places = design.places(self.engine, len(points))
        strata = design.strata(places.data)
        with_mates = None
        if design.units(places.data) is not None:
            rows = Rows((points, places.data, strata), places.weight)
            within = functools.partial(_within_units, self.engine, design, rows)
            with_mates = in_turn(within, stacked(self.maps), len(self.maps)).swapaxes(0, 1)
        signed, norms, _ = project(self.engine, self.maps, points, design, strata, with_mates)
        form = xp.sum(signed**2, axis=1) - norms[:, 1]
        linear = xp.sum(signed[..., -1:] * signed, axis=1) - norms[:, 0]
        typical = norms[:, 0, -1] / design.size
        return Quadratic(form[:, :-1], linear[:, :-1], form[:, -1], typical, np.nan * typical)


def _table(
    engine: Engine, points: Array, parts: Parts, distinct: bool, features: Features
) -> tuple[Array, Array]:
    """`Gram.table`, and the mean of k between a row and its own part."""
    part, weight, *_ = parts.places(engine, len(points))
    size = parts.cells
    sums, _, norms = by_cells(engine, features, points, parts)
    with_mates = (weight * norms)[:, None]
    if distinct and parts.unit is not None:
        with_mates = _within_units(engine, parts, Rows((points, part, None), weight), features)

    def without(table: Array, number: Array) -> tuple[Array, None]:
        cells = parts.side[part] * size + parts.side[parts.mate(part, number)[0]]
        within = combine(engine, add_by(weight * with_mates[:, number], cells, size**2))
        return table - within.reshape(size, size), None

    table = sums @ sums.T
    if distinct:
        table, _ = scan(without, table, xp.arange(parts.depth), parts.depth)
    return table, total(engine, weight * with_mates.sum(axis=1)) / parts.weight.sum()


def _within_units(engine: Engine, parts: Any, rows: Rows, features: Features) -> Array:
    """`(rows, depth)`: the weighted sum of k between a row and each part of its unit."""
    bins, width = len(parts.side), len(features.origin)
    check_fits(4.0 * bins * width, f"{width} features for each unit", "Use fewer features")
    sums = over_rows(engine, Partial(_by_part, features, parts), rows).total.values
    return over_rows(engine, Partial(_with_mates, features, parts, sums), rows).a


def _by_part(features: Features, parts: Parts, rows: Rows) -> Sums:
    points, places, strata = rows.data
    return Sums(Binned(places, rows.weight[:, None] * features(points, strata), len(parts.side)))


def _with_mates(features: Features, parts: Parts, sums: Array, rows: Rows) -> Sums:
    points, places, strata = rows.data
    phi = features(points, strata)

    def with_mate(number: Array) -> Array:
        mate, exists = parts.mate(places, number)
        return exists * jnp.sum(phi * sums[mate], axis=1)

    return Sums(None, jax.lax.map(with_mate, jnp.arange(parts.depth)).T)


def _mean(features: Features, rows: Rows) -> Sums:
    phi = features(rows.data)
    w, excess = rows.weight
    return Sums((w @ phi, 2 * excess @ phi @ features.origin - w**2 @ jnp.sum(phi**2, axis=1)))


def _spread(features: Features, rows: Rows) -> Sums:
    """A tile's mean, second moment, sum of k² on the diagonal and `Moments.shift`; rows' norms."""
    phi = features(rows.data)
    w, excess = rows.weight
    norms = w * jnp.sum(phi**2, axis=1)
    totals = w @ phi, (phi.T * w) @ phi, norms @ norms, 2 * excess @ phi @ features.origin
    return Sums(totals, norms)


def _held(features: Features, rows: Rows) -> Sums:
    """A tile's `Moments.shift`, and each row's features."""
    phi = features(rows.data)
    _, excess = rows.weight
    return Sums(2 * excess @ phi @ features.origin, phi)


def _along(features: Features, direction: Array, rows: Rows) -> Sums:
    return Sums(None, features(rows.data) @ direction)


def _squares(features: Features, rows: Rows) -> Sums:
    return Sums(None, jnp.sum(features(rows.data) ** 2, axis=1))


def _norms(features: Features, rows: Rows) -> Sums:
    return Sums(None, jnp.linalg.norm(stop_gradient(features(rows.data)), axis=1))


def _outer_products(maps: list[Features], alone: Static, rows: Rows) -> Sums:
    """One tile's mean features, their outer products for `_FACTORS`, and each row's norm."""
    phi = [features(points) for features, points in zip(maps, rows.data, strict=True)]
    outer = [(phi[i].T * rows.weight) @ phi[j] for i, j in _FACTORS[: 3 if alone.value else 1]]
    means = [rows.weight @ values for values in phi]
    return Sums((means, outer), [xp.sum(values**2, 1) for values in phi])
