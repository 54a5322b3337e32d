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
    engine: Engine, key: Array, x: Sample, y: Sample, given: Kernel | None = None, *, rows: int
) -> TestResult:
    """A row's V against the others is a multiple of its V against all. `rows` has no padding."""
    m, size = count(engine, x), count(engine, x) + count(engine, y)
    first = xp.where(m == 1, 0, m)  # so that the lone row comes first
    pool = arrange(engine, [x, y], lambda at: (at + first) % size, capacity(engine, x, y), size)
    kernel = given or RBF(median_distance(engine, key, x, y))
    gram, (pooled,) = bind(engine, kernel, frame_of(engine, pool)), rows_of(engine, pool)
    (means,), diagonal = gram.row_sums([pooled], [(0, 0)]), gram.diagonal(pool.points)
    whole = total(engine, pooled.weight * means)
    factor = xp.asarray(size / (size - 1), diagonal.dtype) ** 2
    values, terms = (
        factor * gathered(engine, by_row)[:rows]
        for by_row in (discrepancy(diagonal, whole, means), abs(diagonal) + abs(means) + abs(whole))
    )
    real, tolerance = xp.arange(rows) < size, _ROUNDING * np.finfo(diagonal.dtype).eps * terms[0]
    statistic = gram.summand.checked(values[0], rows_of(engine, x, y), False)
    reaching = xp.sum(real & (values >= statistic - tolerance), dtype=diagonal.dtype)
    # Opaque to XLA, which would multiply by a reciprocal, and round 50 / 1000 to just above 0.05.
    pvalue = reaching / (size + 0 * whole).astype(diagonal.dtype)
    pvalue = xp.where(xp.isfinite(xp.where(real, values, statistic)).all(), pvalue, np.nan)
    null = xp.where(real, values, np.nan)[1:]
    pvalue = nan_along_with(statistic, pvalue)
    return TestResult(statistic, pvalue, null, Given(0) if given else kernel)
