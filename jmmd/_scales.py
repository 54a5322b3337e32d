"""The data's own lengths: typical distances between rows, and each column's spread."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jmmd._engine.compiled import compiled
from jmmd._engine.devices import Engine, largest
from jmmd._engine.selection import subsample
from jmmd._kernels import distances
from jmmd._kernels.base import prepare_family
from jmmd._numerics import safe_sqrt
from jmmd._samples import Sample, SampleLike, check_key

MEDIAN_ROWS = 1024
QUANTILE_ROWS = 384
_CLIPPED = 0.025  # the share of each tail that does not count towards a column's spread


def median_heuristic(
    x: SampleLike,
    y: SampleLike | None = None,
    *,
    key: Array | None = None,
    engine: Engine | None = None,
) -> Array:
    """The median of the positive distances between the pooled rows: the usual first bandwidth.

    Past 1024 rows it is taken over a random 1024 of them, chosen by `key`, or with no key in the
    fixed pseudo-random order that `jax.random.key(0)` gives. Constant data gives 1. A pair counts
    by the product of its rows' weights, each relative to its sample's mean weight.

    Examples:
        >>> float(jmmd.median_heuristic(np.arange(5), 3 * np.arange(5)))
        3.0
    """
    _, samples = prepare_family([], {"x": x} if y is None else {"x": x, "y": y})
    return _median_heuristic(engine, fixed_order() if key is None else check_key(key), *samples)


def fixed_order() -> Array:
    """What stands in for a key where a subsample is needed and none was given."""
    return jax.random.key(0)


def median_distance(engine: Engine, key: Array, *samples: Sample) -> Array:
    return median_of(engine, subsample(engine, key, samples, MEDIAN_ROWS), samples)


def median_of(engine: Engine, rows: Sample, samples: Sequence[Sample]) -> Array:
    """The median positive distance between `rows`, a subsample of `samples`."""
    unit = _unit(engine, rows, samples)
    squared, weights = _distances(rows, unit, distances.summed_squares)

    def length(value: Array) -> Array:
        """The distance of a pair that is this far apart, with that pair's gradient."""
        i, j = jnp.divmod(jnp.argmax((squared == value) & (weights > 0)), len(squared))
        return safe_sqrt(jnp.sum(((rows.points[i] - rows.points[j]) / unit) ** 2))

    lower = _quantiles(squared, weights, jnp.array([0.5]))[0]
    above = jnp.min(jnp.where((squared > lower) & (weights > 0), squared, jnp.inf))
    even = 2 * jnp.sum(weights * (squared <= lower)) <= jnp.sum(weights)
    median = (length(lower) + length(jnp.where(even, above, lower))) / 2
    return unit * jnp.where(jnp.any(weights > 0), median, 1)


_median_heuristic = compiled(median_distance)


def distance_quantiles(
    engine: Engine, rows: Sample, samples: Sequence[Sample], shares: Any, l1: bool = False
) -> Array:
    """Quantiles of the positive distances between `rows`, a subsample of `samples`."""
    unit = _unit(engine, rows, samples)
    values, weights = _distances(rows, unit, distances.l1 if l1 else distances.summed_squares)
    found = _quantiles(values, weights, jnp.asarray(shares))
    return unit * jnp.where(jnp.any(weights > 0), found if l1 else jnp.sqrt(found), 1)


def sorted_columns(rows: Sample) -> Array:
    """Each column in order, with masked rows last, as infinities."""
    return jnp.sort(jnp.where(rows.mask[:, None], stop_gradient(rows.points), jnp.inf), axis=0)


def column_scales(
    engine: Engine, ordered: Array, size: Any, samples: Sequence[Sample]
) -> tuple[Array, Array]:
    """Each column's median and spread, from the first `size` rows of `sorted_columns`.

    The spread is a standard deviation with clipped tails, so that one wild cell does not shrink its
    column to nothing. A nearly constant column gets its range, and a constant one gets 1.
    """
    cut = (_CLIPPED * size).astype(int)
    low, centre, high = ordered[cut], ordered[size // 2], ordered[size - 1 - cut]
    width = jnp.where(high > low, high - low, 1)
    kept = (jnp.arange(len(ordered)) < size)[:, None]
    clipped = (jnp.clip(ordered, low, high) - centre) / width
    reach = _reach(engine, centre, samples)
    spread = width * jnp.std(clipped, axis=0, where=kept)
    return centre, jnp.where(high > low, spread, jnp.where(reach > 0, reach, 1))


def _reach(engine: Engine, origin: Array, samples: Sequence[Sample]) -> Array:
    return jnp.stack([largest(engine, jnp.abs(s.points - origin)) for s in samples]).max(axis=0)


def _unit(engine: Engine, rows: Sample, samples: Sequence[Sample]) -> Array:
    """A power of two in which typical distances can be squared, whatever the data's unit."""
    points = stop_gradient(rows.points)
    offsets = jnp.abs(points - points[0]).max(axis=1)
    apart = rows.mask & (offsets > 0)
    typical = jnp.exp(jnp.mean(jnp.log(jnp.where(apart, offsets, 1)), where=apart))
    size = jnp.where(apart.any(), typical, _reach(engine, points[0], samples).max())
    return jnp.ldexp(jnp.ones_like(size), jnp.frexp(jnp.where(size > 0, size, 1))[1] - 1)


def _distances(rows: Sample, unit: Array, metric: Callable[..., Array]) -> tuple[Array, Array]:
    points = stop_gradient(rows.points)
    values = metric(points[0], unit, *[distances.lay_out(points)] * 2)
    weights = rows.mask * (1.0 if rows.weights is None else stop_gradient(rows.weights))
    return values, (values > 0) * weights[:, None] * weights


def _quantiles(values: Array, weights: Array, shares: Array) -> Array:
    """For each share, the least value with that much of the weight at or below it.

    Non-negative floats are ordered as their bits are, so this finds the answer a bit at a time,
    which is far quicker than a sort.
    """
    whole = jnp.dtype(f"int{8 * values.dtype.itemsize}")
    bits = jax.lax.bitcast_convert_type(values, whole)

    def search(share: Array) -> Array:
        def refine(found: Array, bit: Array) -> tuple[Array, None]:
            below = jnp.sum(jnp.where(bits < (found | bit), weights, 0))
            return jnp.where(below < share * weights.sum(), found | bit, found), None

        powers = jnp.array([1 << i for i in reversed(range(8 * whole.itemsize - 1))], whole)
        return jax.lax.scan(refine, jnp.zeros_like(bits, shape=()), powers)[0]

    return jax.lax.bitcast_convert_type(jax.lax.map(search, shares), values.dtype)
