"""The exact test of one row against n others, which has n + 1 labellings."""

import numpy as np
from jax import Array

from jmmd._arrays import xp
from jmmd._call import Given
from jmmd._call.shards import shard_counts
from jmmd._designs.selection import arrange, capacity, count
from jmmd._devices import Engine, gathered, total
from jmmd._engine.blocks import discrepancy
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import rows_of
from jmmd._hypothesis.results import TestResult
from jmmd._kernels.base import Kernel
from jmmd._kernels.radial import RBF
from jmmd._numerics import nan_along_with
from jmmd._samples.sample import Sample, count_rows
from jmmd._scales import median_distance

_ROUNDING = 32  # in epsilons of the terms: statistics closer than this are tied


def is_one_against_many(named: dict[str, Sample], engine: Engine | None) -> bool:
    """Whether one sample is a single row and the other has more, with no groups or strata."""
    if not all(s.groups is None and s.strata is None and s.points.ndim for s in named.values()):
        return False
    sizes = np.multiply(list(map(count_rows, named.values())), shard_counts(engine, named))
    return bool(sizes.min() == 1 < sizes.max())


def one_against_many(
    engine: Engine, key: Array, x: Sample, y: Sample, kernel: Kernel | None = None, *, rows: int
) -> TestResult:
    """Rank each row's biased MMD² from all rows, a multiple of that from the others.

    `rows` is the number of pooled rows before padding.
    """
    m, size = count(engine, x), count(engine, x) + count(engine, y)
    first = xp.where(m == 1, 0, m)  # so that the lone row comes first
    pool = arrange(engine, [x, y], lambda at: (at + first) % size, capacity(engine, x, y), size)
    is_default = kernel is None
    kernel = kernel or RBF(median_distance(engine, key, x, y))
    gram = bind(engine, kernel, frame_of(engine, pool))
    (pooled,) = rows_of(engine, pool)
    (means,) = gram.row_sums([pooled], [(0, 0)])
    diagonal = gram.diagonal(pool.points)
    grand_mean = total(engine, pooled.weight * means)
    factor = xp.asarray(size / (size - 1), diagonal.dtype) ** 2
    values = discrepancy(diagonal, grand_mean, means)
    terms = abs(diagonal) + abs(means) + abs(grand_mean)
    values, terms = (factor * gathered(engine, by_row)[:rows] for by_row in (values, terms))
    real = xp.arange(rows) < size
    tolerance = _ROUNDING * np.finfo(diagonal.dtype).eps * terms[0]
    statistic = gram.summand.checked(values[0], rows_of(engine, x, y), False)
    reaching = xp.sum(real & (values >= statistic - tolerance), dtype=diagonal.dtype)
    # Adding 0 times a run-time value hides the divisor from XLA, which would multiply by its
    # reciprocal, and round 50 / 1000 to just above 0.05.
    pvalue = reaching / (size + 0 * grand_mean).astype(diagonal.dtype)
    pvalue = xp.where(xp.isfinite(xp.where(real, values, statistic)).all(), pvalue, np.nan)
    null = xp.where(real, values, np.nan)[1:]
    pvalue = nan_along_with(statistic, pvalue)
    return TestResult(statistic, pvalue, null, kernel if is_default else Given(0))
