"""The unbiased estimate and its variance, from the row sums of the Gram matrix's blocks."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jmmd._engine.devices import Engine, total
from jmmd._engine.sums import FeatureSums, TileSums, distinct_share, others, pair_sums, probe_of
from jmmd._engine.tiles import Rows
from jmmd._kernels.base import Kernel
from jmmd._samples import Sample

_REGULARISER = 1e-6
# Kernels so narrow that they see a few pairs give many independent, noisy proxies, one of which
# would often win a search by chance.
_SHRINKAGE = 3e-3


class Block(NamedTuple):
    """The pairs within one sample, or between two."""

    mean: Array  # of k
    square: Array  # the mean of k^2
    noise: Array  # the variance of `mean` that row effects do not explain, of order 1 / n^2
    a: Array  # for each row of the first sample, the mean of k
    b: Array  # likewise for the second


def within(sums: TileSums | FeatureSums, rows: Rows) -> Block:
    engine, w = sums.engine, rows.weight
    found = sums.moments(rows)
    distinct = distinct_share(engine, w)
    mean, square = total(engine, w * found.a) / distinct, found.square / distinct
    means = found.a / others(engine, w)
    residual = square - mean**2 - 2 * total(engine, w * (means - mean) ** 2)
    per_pair = 2 * distinct_share(engine, w**2) / distinct / distinct
    mean += found.shift / distinct
    return Block(mean, square, per_pair * jnp.maximum(residual, 0), means, means)


def between(sums: TileSums | FeatureSums, a: Rows, b: Rows) -> Block:
    engine = sums.engine
    found = sums.moments(a, b)
    mean = total(engine, a.weight * found.a)
    residual, per_pair = found.square - mean**2, 1.0
    for w, means in ((a.weight, found.a), (b.weight, found.b)):
        residual -= total(engine, w * (means - mean) ** 2)
        per_pair *= total(engine, w**2)
    return Block(mean, found.square, per_pair * jnp.maximum(residual, 0), found.a, found.b)


def variance_of_mean(engine: Engine, values: Array, w: Array) -> Array:
    deviations = values - total(engine, w * values)
    return total(engine, (w * deviations) ** 2) / distinct_share(engine, w)


def variance(
    sums: TileSums | FeatureSums,
    effects: list[tuple[Array, Rows]],
    blocks: list[tuple[float, Block]],
    floor: float = 1 / 3,
) -> Array:
    """The variance of a combination of block means, given each row's effect on it.

    F, the first-order variance, holds the second-order one Q twice. So F - Q is unbiased, and is
    floored at `floor` times Q; a higher floor inflates it under the null. The regulariser
    keeps it positive unless the data is constant, without depending on the kernel's scale.
    """
    engine = sums.engine
    first = sum(4 * variance_of_mean(engine, f, rows.weight) for f, rows in effects)
    second = sum(factor**2 * block.noise for factor, block in blocks)
    size = sum(block.square for _, block in blocks) + _REGULARISER * sums.diagonal.mean() ** 2
    per_row = sum(total(engine, rows.weight**2) for _, rows in effects)
    return jnp.maximum(first - second, floor * second) + _REGULARISER * size * per_row**2


def estimate(
    sums: TileSums | FeatureSums, x: Rows, y: Rows, xx: Block | None = None
) -> tuple[Array, Array, Array]:
    """U, its variance and the mean between the samples, in `sums.unit`. `xx` may be known."""
    xx, yy, xy = xx or within(sums, x), within(sums, y), between(sums, x, y)
    effects = [(xx.a - xy.a, x), (yy.a - xy.b, y)]
    value = (xx.mean - xy.mean) + (yy.mean - xy.mean)
    return value, variance(sums, effects, [(1, xx), (1, yy), (-2, xy)]), xy.mean


def standardised(value: Array, variance: Array) -> Array:
    """value / sqrt(variance), and 0 where nothing varies."""
    constant = variance < jnp.finfo(variance.dtype).tiny * 1e4
    return jnp.where(constant, 0, value / jnp.sqrt(jnp.where(constant, 1, variance)))


@functools.partial(jax.jit, static_argnums=0)  # the optimiser traces it several times
def proxy(engine: Engine, x: Sample, y: Sample, kernel: Kernel) -> Array:
    sums = pair_sums(engine, kernel, probe_of(engine, x))
    a, b = sums.rows(x), sums.rows(y)
    value, spread, across = estimate(sums, a, b)
    per_row = total(engine, a.weight**2) + total(engine, b.weight**2)
    # Only a kernel with one peak value, as kernels of x - y have, can be narrow.
    peak = sums.diagonal.mean()
    gap = jnp.where(jnp.ptp(sums.diagonal) <= 1e-3 * jnp.abs(peak), peak - across, 0)
    return standardised(value, spread + _SHRINKAGE * (per_row * gap) ** 2)
