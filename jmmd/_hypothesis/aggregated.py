"""Exact tests over many kernels, with no split."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._engine.compiled import compiled
from jmmd._engine.devices import Engine, local
from jmmd._engine.relabelling import Pool, Relabelled
from jmmd._engine.sums import TileSums, probe_of
from jmmd._hypothesis.results import (
    TestResult,
    check_permutations,
    pvalue,
    ranked,
    ranked_scores,
    surprise,
)
from jmmd._kernels.base import Kernel, Scaled, Sum, prepare_family
from jmmd._kernels.radial import RBF, Laplace
from jmmd._samples import Sample, SampleLike, check_key
from jmmd._scales import QUANTILE_ROWS, distance_quantiles
from jmmd._variance import within


class AggregatedTestResult(TestResult):
    """A `TestResult` over a family of kernels.

    Its `kernel` is the family's sum, with weight 1 on the member that saw the difference best and
    0 on the others, since under `jit` its class cannot depend on the data.

    Attributes:
        kernel_pvalues: Each member's own p-value, not adjusted for their number.
    """

    kernel_pvalues: Array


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

    The statistic is -log of the smallest p-value of any kernel. It is ranked within the same
    permutations, so similar kernels cost little power. As in `permutation_test`, the kernels must
    be chosen without looking at the labels.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 100))
        >>> kernels = [jmmd.RBF(0.1), jmmd.RBF(1.0), jmmd.Energy()]
        >>> bool(jmmd.aggregated_test(jax.random.key(0), x, 2 * y, kernels).reject())
        True
    """
    return _run(key, x, y, _as_list(kernels), num_permutations, engine, fuse=False)


def fuse_test(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    kernels: Iterable[Kernel] | None = None,
    *,
    num_permutations: int = 1999,
    engine: Engine | None = None,
) -> AggregatedTestResult:
    """MMD-FUSE (Biggs, Schrab and Gretton, 2023): an exact test on a soft maximum over kernels.

    The statistic is log mean exp(n (n - 1) U / sqrt(N)), with n the smaller sample's size and N
    the pooled sum of k² over distinct pairs, over n (n - 1). The default kernels are ten `RBF` and
    ten `Laplace`, evenly spaced from half the 5% to twice the 95% quantile of the distances.
    """
    members = [] if kernels is None else _as_list(kernels)
    return _run(key, x, y, members, num_permutations, engine, fuse=True)


def chosen_from(kernels: Sequence[Kernel], index: Array, dtype: Any) -> Kernel:
    weights = jax.nn.one_hot(index, len(kernels), dtype=dtype)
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
    ready, (x, y) = prepare_family(kernels, {"x": x, "y": y}, min_rows=2, unweighted=True)
    result = _family_test(engine, check_key(key), x, y, ready, num_permutations=size, fuse=fuse)
    if not kernels:
        return result
    terms = (t._replace(kernel=k) for t, k in zip(result.kernel.terms, kernels, strict=True))
    return result._replace(kernel=result.kernel._replace(terms=tuple(terms)))


@compiled
def _family_test(
    engine: Engine,
    key: Array,
    x: Sample,
    y: Sample,
    kernels: list[Kernel],
    num_permutations: int,
    fuse: bool,
) -> AggregatedTestResult:
    pool = Pool(engine, key, x, y, num_permutations)
    kernels = kernels or _fuse_kernels(pool)
    found, _ = pool.statistics(kernels)
    scores = surprise(found.mmd2, found.tolerance)
    if fuse:
        outcome = _fuse(pool, found, _mean_squares(pool, kernels, found))
    else:
        outcome = ranked_scores(scores.max(axis=0))
    return AggregatedTestResult(
        *outcome,
        chosen_from(kernels, scores[:, 0].argmax(), scores.dtype),
        pvalue(found.mmd2[:, 0], found.mmd2, found.tolerance),
    )


def _fuse(pool: Pool, found: Relabelled, mean_squares: Array) -> tuple[Array, Array, Array]:
    smaller, size = jnp.minimum(pool.m, pool.n), pool.m + pool.n
    pairs = smaller * (smaller - 1)
    norms = jnp.sqrt(mean_squares * size * (size - 1) / pairs)
    factors = jnp.where(norms > 0, pairs / norms, 0)
    terms = factors[:, None] * found.mmd2
    statistics = jax.nn.logsumexp(terms, axis=0) - np.log(len(terms)).item()
    rounding = (
        8 * jnp.finfo(terms.dtype).eps * (np.log(len(terms)).item() + jnp.abs(statistics).max())
    )
    return ranked(statistics, jnp.max(factors * found.tolerance) + rounding)


def _mean_squares(pool: Pool, kernels: list[Kernel], found: Relabelled) -> Array:
    """The mean of k^2. Linear-time kernels have no tiles to take it from, so use a subsample's."""
    rows, values = pool.head(QUANTILE_ROWS), found.mean_square
    probe = probe_of(pool.engine, pool.rows)
    for i, kernel in enumerate(kernels):
        if kernel._feature_map(probe):
            sums = TileSums(local(pool.engine), kernel, probe, levelled=False)
            values = values.at[i].set(within(sums, sums.rows(rows)).square * sums.unit**2)
    return values


def _fuse_kernels(pool: Pool) -> list[Kernel]:
    rows = pool.head(QUANTILE_ROWS)

    def grid(l1: bool) -> Array:
        near, far = distance_quantiles(pool.engine, rows, [pool.rows], [0.05, 0.95], l1)
        return jnp.linspace(near / 2, 2 * far, 10)

    return [*map(RBF, grid(False)), *map(Laplace, grid(True) / 2**0.5)]
