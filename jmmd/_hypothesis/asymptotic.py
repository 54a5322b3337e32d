"""Tests that need no permutations, and hold their level from a stated size on."""

import statistics
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jmmd._engine.compiled import compiled
from jmmd._engine.devices import Engine, total
from jmmd._engine.selection import count, shuffle, split
from jmmd._engine.sums import pair_sums, probe_of
from jmmd._engine.tiles import Rows
from jmmd._hypothesis.results import TestResult
from jmmd._kernels.base import Kernel, prepare
from jmmd._kernels.radial import RBF
from jmmd._samples import Sample, SampleLike, check_key
from jmmd._scales import fixed_order, median_distance
from jmmd._variance import between, standardised, variance, variance_of_mean, within

CROSS_ROWS = 100
RELATIVE_ROWS = 100


def cross_test(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel | None = None,
    *,
    engine: Engine | None = None,
) -> TestResult:
    """The cross-MMD test (Shekhar, Kim and Ramdas, 2022): one pass, and no permutations.

    A random half of each sample gives a witness, and the statistic is the studentised gap of its
    means over the other halves. The level is asymptotic, so it needs 100 rows a side. It is
    much quicker than `permutation_test`, and less powerful. The default kernel is `RBF` at the
    median distance.
    """
    remedy = "Its level is not assured below that; permutation_test is exact at any size."
    ready, samples = prepare(
        kernel, {"x": x, "y": y}, optional=True, unweighted=True, min_rows=CROSS_ROWS, remedy=remedy
    )
    result = _cross_test(engine, check_key(key), *samples, ready)
    return result if kernel is None else result._replace(kernel=kernel)


def relative_test(
    reference: SampleLike,
    a: SampleLike,
    b: SampleLike,
    kernel: Kernel | None = None,
    *,
    engine: Engine | None = None,
) -> TestResult:
    """Test whether `a` is closer to `reference` than `b` is. A small p-value says that it is.

    The statistic is MMD²(reference, b) - MMD²(reference, a) over its standard error, which allows
    for the shared reference. The three samples must be independent. The level is asymptotic, so
    each needs 100 rows. The default kernel is `RBF` at the reference's median distance.
    """
    named = {"reference": reference, "a": a, "b": b}
    remedy = "Its level is not assured below that; compare the error bars of evaluate instead."
    ready, samples = prepare(
        kernel, named, optional=True, unweighted=True, min_rows=RELATIVE_ROWS, remedy=remedy
    )
    result = _relative_test(engine, *samples, ready)
    return result if kernel is None else result._replace(kernel=kernel)


def _normal_result(z: Array, sizes: list[Any], least: int, kernel: Kernel) -> TestResult:
    z = jnp.where(jnp.min(jnp.array(sizes)) >= least, z, jnp.nan)
    # Exactly 0 means that the kernel saw nothing vary.
    pvalue = jnp.where(z == 0, 1, jax.scipy.stats.norm.sf(z).clip(jnp.finfo(z.dtype).tiny))
    quantiles = [statistics.NormalDist().inv_cdf(i / 1000) for i in range(1, 1000)]
    return TestResult(z, pvalue, jnp.array(quantiles, z.dtype), kernel)


@compiled
def _cross_test(
    engine: Engine, key: Array, x: Sample, y: Sample, kernel: Kernel | None
) -> TestResult:
    x_key, y_key, median_key = jax.random.split(key, 3)
    kernel = kernel or RBF(median_distance(engine, median_key, x, y))
    sums = pair_sums(engine, kernel, probe_of(engine, x))

    def halves(key: Array, sample: Sample) -> Iterator[Rows]:
        return map(sums.rows, split(engine, shuffle(engine, key, sample), lambda n: n - n // 2))

    (x1, x2), (y1, y2) = halves(x_key, x), halves(y_key, y)
    gap: Any = 0.0
    spread: Any = 0.0
    for sign, rows in ((1, x2), (-1, y2)):
        from_x, from_y = sums.mean_at(rows, x1), sums.mean_at(rows, y1)
        gap += sign * total(engine, rows.weight * (from_x - from_y))
        spread += variance_of_mean(engine, from_x - from_y, rows.weight)
        rounding = 16 * jnp.finfo(gap.dtype).eps * (jnp.abs(from_x) + jnp.abs(from_y))
        spread += total(engine, rows.weight * rounding) ** 2
    sizes = [count(engine, x), count(engine, y)]
    return _normal_result(standardised(gap, spread), sizes, CROSS_ROWS, kernel)


@compiled
def _relative_test(
    engine: Engine, reference: Sample, a: Sample, b: Sample, kernel: Kernel | None
) -> TestResult:
    kernel = kernel or RBF(median_distance(engine, fixed_order(), reference))
    sums = pair_sums(engine, kernel, probe_of(engine, reference))
    r, p, q = map(sums.rows, (reference, a, b))
    aa, bb, ra, rb = within(sums, p), within(sums, q), between(sums, r, p), between(sums, r, q)
    # The reference's own block cancels.
    gap = (bb.mean - aa.mean) + 2 * (ra.mean - rb.mean)
    effects = [(ra.a - rb.a, r), (aa.a - ra.b, p), (bb.a - rb.b, q)]
    # F is small just when an estimate is low by chance, so a floor below Q would break the level.
    spread = variance(sums, effects, [(-1, aa), (1, bb), (2, ra), (-2, rb)], floor=1)
    sizes = [count(engine, sample) for sample in (reference, a, b)]
    # For the same reason the smaller candidate's rows are taken to vary at least as the other's.
    va, vb = (
        n * variance_of_mean(engine, f, s.weight)
        for n, (f, s) in zip(sizes[1:], effects[1:], strict=True)
    )
    spread += 4 * jnp.maximum((vb - va) * (1 / sizes[1] - 1 / sizes[2]), 0)
    return _normal_result(standardised(gap, spread), sizes, RELATIVE_ROWS, kernel)
