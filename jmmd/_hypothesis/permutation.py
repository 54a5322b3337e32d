"""Exact tests with one kernel: given, or learned on part of the rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jmmd._engine.compiled import compiled
from jmmd._engine.devices import Engine
from jmmd._engine.relabelling import Pool
from jmmd._engine.selection import count, shuffle, split
from jmmd._estimators import squared_mmd
from jmmd._hypothesis.results import TestResult, check_permutations, ranked
from jmmd._kernels.base import Kernel, prepare
from jmmd._kernels.radial import RBF
from jmmd._optimize import Settings, learn, settings, with_fixed_parts
from jmmd._samples import Sample, SampleLike, check_key, count_rows
from jmmd._scales import MEDIAN_ROWS, median_of


class TunedTestResult(TestResult):
    """A `TestResult` whose `kernel` was learned.

    Its `statistic` includes the training rows, so it is biased upward and estimates nothing.

    Attributes:
        mmd2: The unbiased MMD² on the held-out rows, with the learned kernel.
    """

    mmd2: Array


def permutation_test(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel | None = None,
    *,
    num_permutations: int = 999,
    engine: Engine | None = None,
) -> TestResult:
    """An exact test of whether two samples of independent rows come from one distribution.

    The statistic is the unbiased MMD². The kernel must not have been chosen by looking at which
    row is in which sample; `tuned_test` does that safely. The default is `RBF` at the median
    distance.

    Examples:
        >>> x = np.arange(20) / 10
        >>> result = jmmd.permutation_test(jax.random.key(0), x, x + 50, num_permutations=99)
        >>> print(f"{result.pvalue:.2f}", result.reject())
        0.01 True
    """
    size = check_permutations(num_permutations)
    ready, (x, y) = prepare(kernel, {"x": x, "y": y}, optional=True, min_rows=2, unweighted=True)
    result = _permutation_test(engine, check_key(key), x, y, ready, num_permutations=size)
    return result if kernel is None else result._replace(kernel=kernel)


def tuned_test(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel | None = None,
    *,
    ard: bool = False,
    train_fraction: float | None = None,
    num_permutations: int = 999,
    optimizer: Any = None,
    num_steps: int | None = None,
    batch_size: int | None = None,
    engine: Engine | None = None,
) -> TunedTestResult:
    """An exact test with a kernel learned on a random part of the rows.

    The statistic uses all rows. The training rows keep their labels while the others are permuted,
    which keeps the level exact for any learned kernel and is more powerful than a plain split.

    Args:
        key: A JAX random key.
        x: Rows or a `Sample` without weights.
        y: Likewise.
        kernel: Where `optimize_kernel` starts. By default `optimize_bandwidth` finds an RBF.
        ard: Learn one RBF bandwidth per feature.
        train_fraction: The share of each sample to learn from, by default 0.5, or 0.6 with `ard`.
        num_permutations: The smallest possible p-value is one over this plus one.
        optimizer: As for `optimize_bandwidth`.
        num_steps: Likewise.
        batch_size: Likewise.
        engine: How the sums are run.
    """
    size = check_permutations(num_permutations)
    if ard and kernel is not None:
        raise ValueError("Give ard=True or a kernel, not both: a vector sigma makes a kernel ARD.")
    fraction = (0.6 if ard else 0.5) if train_fraction is None else float(train_fraction)
    if not 0 < fraction < 1:
        raise ValueError(f"train_fraction must be between 0 and 1, but is {train_fraction}.")
    ready, (x, y) = prepare(kernel, {"x": x, "y": y}, optional=True, unweighted=True)
    for name, rows in (("x", count_rows(x)), ("y", count_rows(y))):
        if not 2 <= _share(rows, fraction) <= rows - 2:
            raise ValueError(
                f"{name} has {rows} row(s), too few to split with train_fraction={fraction}: each "
                "part needs at least 2. Use two_sample_test, which needs no split."
            )
    most = _share(max(len(x.points), len(y.points)), fraction)
    options = settings(most, check_key(key), ard, optimizer, num_steps, batch_size)
    result = _tuned_test(
        engine, key, x, y, ready, options=options, fraction=fraction, num_permutations=size
    )
    if kernel is None:
        return result
    return result._replace(kernel=with_fixed_parts(result.kernel, kernel))


def _test(pool: Pool, kernel: Kernel) -> tuple[Array, Array, Array]:
    found, _ = pool.statistics([kernel])
    return ranked(found.mmd2[0], found.tolerance[0])


@compiled
def _permutation_test(
    engine: Engine, key: Array, x: Sample, y: Sample, kernel: Kernel | None, num_permutations: int
) -> TestResult:
    pool = Pool(engine, key, x, y, num_permutations)
    if kernel is not None:
        return TestResult(*_test(pool, kernel), None)
    kernel = RBF(median_of(engine, pool.head(MEDIAN_ROWS), [pool.rows]))
    return TestResult(*_test(pool, kernel), kernel)


@compiled
def _tuned_test(
    engine: Engine,
    key: Array,
    x: Sample,
    y: Sample,
    kernel: Kernel | None,
    options: Settings,
    fraction: float,
    num_permutations: int,
) -> TunedTestResult:
    x_key, y_key, learn_key, pool_key = jax.random.split(key, 4)
    x, y = shuffle(engine, x_key, x), shuffle(engine, y_key, y)
    share = functools.partial(_share, fraction=fraction)
    (rest_x, train_x), (rest_y, train_y) = split(engine, x, share), split(engine, y, share)
    held = share(count(engine, x)), share(count(engine, y))
    learned = learn(engine, learn_key, train_x, train_y, kernel, options).kernel
    statistic, pvalue, null = _test(Pool(engine, pool_key, x, y, num_permutations, held), learned)
    held_out = squared_mmd(engine, rest_x, rest_y, learned, True)
    pvalue = jnp.where(jnp.isnan(held_out), jnp.nan, pvalue)
    return TunedTestResult(statistic, pvalue, null, learned, held_out)


def _share(rows: Any, fraction: float) -> Any:
    """rows * fraction to the nearest integer, with the same result for traced and Python rows."""
    parts = round(fraction * 10_000)
    return rows // 10_000 * parts + (rows % 10_000 * parts + 4999) // 10_000
