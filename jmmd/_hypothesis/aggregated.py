"""Exact tests over many kernels, with no split."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jmmd._arrays import xp
from jmmd._call import Call, Given
from jmmd._checks import check_key, keyed
from jmmd._designs.bundles import Pool, pooled
from jmmd._devices import Engine, local
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import rows_of
from jmmd._hypothesis.results import (
    TestResult,
    check_permutations,
    pvalue,
    ranked,
    ranked_scores,
    surprise,
)
from jmmd._hypothesis.statistics import Relabelled, relabelled
from jmmd._kernels.base import Kernel, Scaled, Sum
from jmmd._kernels.radial import RBF, Laplace
from jmmd._numerics import log_sum_exp
from jmmd._samples.label_arrays import DESIGNS
from jmmd._samples.sample import Sample, SampleLike
from jmmd._scales import GRID_ROWS, Grid, bandwidths_by_grid
from jmmd._types import SomeKernel

_FUSE_GRID = Grid(10, crowding=None)


class AggregatedTestResult(TestResult):
    """A `TestResult` over a family of kernels.

    Its `kernel` is the family's sum, with weight 1 on the member that saw the difference best and
    0 on the others, since under `jit` its class cannot depend on the data.

    Attributes:
        kernel_pvalues: Each member's own p-value, not adjusted for their number.
    """

    kernel_pvalues: Array


@keyed
def aggregated_test(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    kernels: Iterable[Kernel],
    *,
    num_permutations: int = 1999,
    engine: Engine | None = None,
) -> AggregatedTestResult:
    """An exact test that rejects if any kernel sees a difference, allowing for their number.

        statistic = -log min over kernels of that kernel's p-value

    It is ranked within the same permutations, so similar kernels cost little power. As in
    `permutation_test`, the kernels must be chosen without looking at the labels.

    Returns:
        An `AggregatedTestResult`.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 100))
        >>> kernels = [jmmd.RBF(0.1), jmmd.RBF(1.0), jmmd.Energy()]
        >>> bool(jmmd.aggregated_test(jax.random.key(0), x, 2 * y, kernels).reject())
        True

    References:
        Schrab and others (2023), MMD Aggregated Two-Sample Test.
    """
    return _run(key, x, y, _as_list(kernels), num_permutations, engine, fuse=False)


@keyed
def fuse_test(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    kernels: Iterable[Kernel] | None = None,
    *,
    num_permutations: int = 1999,
    engine: Engine | None = None,
) -> AggregatedTestResult:
    """MMD-FUSE: an exact test on a soft maximum over kernels.

        statistic = log mean over kernels of exp(n (n - 1) MMD² / sqrt(N))

    MMD² is unbiased, n is the smaller sample's size, and N the pooled sum of k² over distinct
    pairs, over n (n - 1). The default kernels are ten `RBF` and ten `Laplace`, evenly spaced from
    half the 5% to twice the 95% quantile of the distances.

    Returns:
        An `AggregatedTestResult`.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 100))
        >>> bool(jmmd.fuse_test(jax.random.key(0), x, 2 * y).reject())
        True

    References:
        Biggs, Schrab and Gretton (2023), MMD-FUSE: Learning and Combining Kernels for Two-Sample
        Testing Without Data Splitting.
    """
    members = [] if kernels is None else _as_list(kernels)
    return _run(key, x, y, members, num_permutations, engine, fuse=True)


def chosen_from(kernels: Sequence[SomeKernel], index: Array, dtype: DTypeLike) -> Kernel:
    """The kernels' sum, with a weight of 1 on the one at `index` and of 0 on the others."""
    weights = (xp.arange(len(kernels)) == index).astype(dtype)
    return Sum(tuple(Scaled(w, kernel) for w, kernel in zip(weights, kernels, strict=True)))


def _as_list(kernels: Iterable[Kernel]) -> list[Kernel]:
    if not isinstance(kernels, Iterable):
        raise TypeError("kernels must be a list of kernels; for one, use permutation_test.")
    if not (members := list(kernels)):
        raise ValueError("kernels is empty; give at least one, or let two_sample_test choose.")
    return members


def _run(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    kernels: list[Kernel],
    num_permutations: int,
    engine: Engine | None,
    fuse: bool,
) -> AggregatedTestResult:
    size = check_permutations(num_permutations)
    call = Call({"x": x, "y": y}, kernels, min_rows=2, relabelled=True, designs=DESIGNS)
    return call.run(_family_test, engine, check_key(key), size=size, fuse=fuse)


def _family_test(
    engine: Engine, key: Array, x: Sample, y: Sample, *family: Kernel, size: int, fuse: bool
) -> AggregatedTestResult:
    pool = pooled(engine, key, x, y, size)
    kernels = family or _fuse_kernels(engine, pool)
    statistics = relabelled(engine, pool, kernels)
    scores = surprise(statistics.mmd2, statistics.tolerance)
    if fuse:
        outcome = _fuse(pool, statistics, _mean_squares(engine, pool, kernels, statistics))
    else:
        outcome = ranked_scores(scores.max(axis=0))
    members = [Given(i) for i in range(len(family))] or kernels
    return AggregatedTestResult(
        *outcome,
        chosen_from(members, scores[:, 0].argmax(), scores.dtype),
        pvalue(statistics.mmd2[:, 0], statistics.mmd2, statistics.tolerance),
        rows_left_out=pool.left_out,
    )


def _fuse(pool: Pool, by_kernel: Relabelled, mean_squares: Array) -> tuple[Array, Array, Array]:
    smaller, size = xp.minimum(pool.design.m, pool.design.n), pool.design.size
    pairs = smaller * (smaller - 1)
    norms = xp.sqrt(mean_squares * size * (size - 1) / pairs)
    factors = xp.where(norms > 0, pairs / norms, 0)
    statistics = log_sum_exp(factors[:, None] * by_kernel.mmd2) - math.log(len(factors))
    rounding = 8 * np.finfo(factors.dtype).eps * (math.log(len(factors)) + abs(statistics).max())
    return ranked(statistics, xp.max(factors * by_kernel.tolerance) + rounding)


def _mean_squares(
    engine: Engine, pool: Pool, kernels: Sequence[Kernel], by_kernel: Relabelled
) -> Array:
    """The mean of k^2. Linear-time kernels have no tiles to take it from, so use a subsample's."""

    def of_subsample(kernel: Kernel) -> Array:
        rows, here = pool.head(engine, GRID_ROWS), local(engine)
        summand = bind(here, kernel, frame_of(here, rows), levelled=False).summand
        values = summand.matrix(rows.points, rows.points)
        weight = rows_of(here, rows)[0].weight
        pairs = weight[:, None] * weight * ~xp.eye(len(weight), dtype=bool)
        return xp.sum(pairs * values**2) / xp.sum(pairs)

    return xp.stack(
        [
            of_subsample(k) if k._has_features() else by_kernel.mean_square[i]
            for i, k in enumerate(kernels)
        ]
    )


def _fuse_kernels(engine: Engine, pool: Pool) -> Sequence[Kernel]:
    rows = pool.head(engine, GRID_ROWS)
    grids = _FUSE_GRID, _FUSE_GRID._replace(l1=True)
    l2, l1 = bandwidths_by_grid(engine, grids, rows, [pool.rows], near_share=0.05)
    return [*map(RBF, l2), *map(Laplace, l1 / 2**0.5)]
