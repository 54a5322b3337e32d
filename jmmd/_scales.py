"""The data's own lengths: typical distances between rows, and each column's spread."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._arrays import each, jax_settings, may_be, stacked, stop_gradient, xp
from jmmd._call import Call
from jmmd._checks import check_key
from jmmd._designs.selection import subsample
from jmmd._devices import Engine, largest
from jmmd._engine.rows import all_distances
from jmmd._pytree import is_traced
from jmmd._quantiles import each_pair_once, weighted_quantiles
from jmmd._samples.sample import Sample, SampleLike
from jmmd._types import PyTree, Real

MEDIAN_ROWS = 1024
GRID_ROWS = 384
_FAR_SHARE = 0.95  # of the pairs, that are nearer than the far rows
_WIDEST_RANGE = 1e12  # of a grid, whose kernels must share one tile of squared distances
_TAIL_PARTS = 40  # one part in this many of each tail does not count towards a column's spread


class Grid(NamedTuple):
    """Bandwidths from half the distance of near neighbours to beyond that of the far rows."""

    size: int
    reach: float = 2.0  # the widest, as a multiple of the far rows' distance
    crowding: float | None = 1.0  # 1: even on a log scale; more: closer when narrow; None: even
    l1: bool = False

    def between(self, near: Array, far: Array) -> Array:
        low, high = near / 2, self.reach * xp.minimum(far, _WIDEST_RANGE * near)
        steps = np.linspace(0, 1, self.size, dtype=near.dtype)
        if self.crowding is None:
            return low + (high - low) * steps
        return low * (high / low) ** steps**self.crowding


def median_heuristic(
    x: SampleLike,
    y: SampleLike | None = None,
    *,
    key: Array | None = None,
    engine: Engine | None = None,
) -> Array:
    """The usual first bandwidth.

        median of |z_i - z_j| over the pairs of pooled rows with z_i ≠ z_j

    Past 1024 rows it is taken over a random 1024 of them, chosen by `key`, or with no key in the
    fixed pseudo-random order that `jax.random.key(0)` gives. A pair counts by the product of its
    rows' weights, each relative to its sample's mean weight. With groups, units weigh equally
    and the pairs within one are left out.

    Gradients flow through it to the rows, and can change a training gradient by a third. In a
    loss, wrap it in `jax.lax.stop_gradient`.

    Returns:
        A positive scalar, which is 1 for constant data.

    Examples:
        >>> float(jmmd.median_heuristic(np.arange(5), 3 * np.arange(5)))
        3.0

    References:
        Garreau, Jitkrittum and Kanagawa (2017), Large Sample Analysis of the Median Heuristic.
    """
    call = Call({"x": x} if y is None else {"x": x, "y": y})
    return call.run(median_distance, engine, fixed_order() if key is None else check_key(key))


@jax_settings()
def fixed_order() -> Array:
    """What stands in for a key where a subsample is needed and none was given."""
    return jax.random.key(0)


def median_distance(engine: Engine, key: Array, *samples: Sample) -> Array:
    """The core of `median_heuristic`."""
    return median_of(engine, subsample(engine, key, samples, MEDIAN_ROWS), samples)


def median_of(engine: Engine, rows: Sample, samples: Sequence[Sample]) -> Array:
    """The median positive distance between `rows`, a subsample of `samples`."""
    scale = _typical_scale(engine, rows, samples)
    squared, weights = _distances(rows, scale, l1=False)

    def length(value: Array) -> Array:
        points = (rows.points - stop_gradient(rows.points[0])) / scale
        return _length(points, squared, weights > 0, value) if is_traced(value) else xp.sqrt(value)

    (lower,) = weighted_quantiles(squared, weights, [0.5])
    above = xp.min(xp.where((squared > lower) & (weights > 0), squared, np.inf))
    even = 2 * xp.sum(weights * (squared <= lower)) <= xp.sum(weights)
    median = (length(lower) + length(xp.where(even, above, lower))) / 2
    return scale * xp.where(xp.any(weights > 0), median, 1)


def column_bandwidths(engine: Engine, key: Array, *samples: Sample) -> Array:
    """The median distance in units of each column's spread, times that spread."""
    rows, samples = stop_gradient((subsample(engine, key, samples, GRID_ROWS), samples))
    _, spreads = column_scales(engine, sorted_columns(rows), rows.mask.sum(), samples)
    rows, *scaled = (sample._replace(points=sample.points / spreads) for sample in (rows, *samples))
    return spreads * median_of(engine, rows, scaled)


def bandwidths(
    engine: Engine, grid: Grid, rows: Sample, samples: Sequence[Sample], near_share: Real
) -> Array:
    """The grid for `rows`, a subsample of `samples`, of whose pairs `near_share` count as near."""
    return bandwidths_by_grid(engine, [grid], rows, samples, near_share)[0]


def bandwidths_by_grid(
    engine: Engine, grids: Sequence[Grid], rows: Sample, samples: Sequence[Sample], near_share: Real
) -> list[Array]:
    """`bandwidths` for several grids, whose quantiles are all sought in one loop."""
    shares = [near_share, _FAR_SHARE]
    ends = _quantiles_by_metric(engine, rows, samples, shares, [grid.l1 for grid in grids])
    return [grid.between(near, far) for grid, (near, far) in zip(grids, ends, strict=True)]


def distance_quantiles(
    engine: Engine, rows: Sample, samples: Sequence[Sample], shares: list[Real]
) -> Array:
    """Quantiles of the positive distances between `rows`, a subsample of `samples`."""
    return _quantiles_by_metric(engine, rows, samples, shares, [False])[0]


def _quantiles_by_metric(
    engine: Engine, rows: Sample, samples: Sequence[Sample], shares: list[Real], l1: list[bool]
) -> Array:
    """A row of `distance_quantiles` for each entry of `l1`, which says if the metric is that."""
    scale = _typical_scale(engine, rows, samples)
    values, weights = stacked([_distances(rows, scale, is_l1) for is_l1 in l1])
    quantiles = each(functools.partial(weighted_quantiles, shares=shares), values, weights)
    lengths = xp.where(np.array(l1)[:, None], quantiles, xp.sqrt(quantiles))
    return scale * xp.where(xp.any(weights > 0, axis=1, keepdims=True), lengths, 1)


def sorted_columns(rows: Sample) -> Array:
    """Each column in order, with masked rows last, as infinities."""
    cells = xp.where(rows.mask[:, None], stop_gradient(rows.points), np.inf)
    return xp.sort(cells, axis=0, stable=False)


def column_scales(
    engine: Engine, ordered: Array, size: Array, samples: Sequence[Sample]
) -> tuple[Array, Array]:
    """Each column's median and spread, from the first `size` rows of `sorted_columns`.

    The spread is a standard deviation with clipped tails, so that one wild cell does not shrink its
    column to nothing. A nearly constant column gets its range, and a constant one gets 1.
    """
    tail = size // _TAIL_PARTS
    low, centre, high = ordered[tail], ordered[size // 2], ordered[size - 1 - tail]
    width = xp.where(high > low, high - low, 1)
    kept = (xp.arange(len(ordered)) < size)[:, None]
    clipped = (xp.clip(ordered, low, high) - centre) / width
    reach = _reach(engine, centre, samples)
    spread = width * xp.std(clipped, axis=0, where=kept)
    return centre, xp.where(high > low, spread, xp.where(reach > 0, reach, 1))


def _reach(engine: Engine, origin: Array, samples: Sequence[Sample]) -> Array:
    return xp.stack([largest(engine, xp.abs(s.points - origin)) for s in samples]).max(axis=0)


def _typical_scale(engine: Engine, rows: Sample, samples: Sequence[Sample]) -> Array:
    """A power of two in which typical distances can be squared, whatever the data's unit."""
    points = stop_gradient(rows.points)
    offsets = xp.abs(points - points[0]).max(axis=1)
    differs = rows.mask & (offsets > 0)
    logs = xp.log(xp.where(differs, offsets, 1))
    size = xp.exp(xp.sum(logs) / xp.sum(differs, dtype=points.dtype))  # their geometric mean
    if may_be(~differs.any()):
        size = xp.where(differs.any(), size, _reach(engine, points[0], samples).max())
    return xp.ldexp(xp.ones_like(size), xp.frexp(xp.where(size > 0, size, 1))[1] - 1)


def _distances(rows: Sample, scale: Array, l1: bool) -> tuple[Array, Array]:
    """The distance of each pair, and its weight, which is a boolean if rows have none."""
    values = all_distances(stop_gradient(rows.points), scale, l1)
    weights = rows.mask if rows.weights is None else rows.mask * stop_gradient(rows.weights)
    pairs = weights[:, None] * weights
    if rows.groups is not None:  # rows of one unit are nearer than others, and count only if alone
        across_units = (rows.groups[:, None] != rows.groups) & (pairs > 0)
        pairs = pairs * (across_units | ~across_units.any())
    values, weights = each_pair_once(values), each_pair_once(pairs)
    return values, (values > 0) * weights


@jax.custom_jvp
def _length(points: Array, squared: Array, counted: Array, value: Array) -> Array:
    """The root of `value`, with the gradient of a pair of points that is this far apart."""
    return jnp.sqrt(jnp.where((value > 0) & (value < np.inf), value, 1))


@_length.defjvp
def _length_jvp(primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> tuple[Array, Array]:
    points, squared, counted, value = primals
    size = len(points)
    places = each_pair_once(jnp.arange(size**2).reshape(size, size))
    i, j = divmod(places[jnp.argmax((squared == value) & counted)], size)
    length = _length(*primals)
    return length, (points[i] - points[j]) @ (tangents[0][i] - tangents[0][j]) / length
