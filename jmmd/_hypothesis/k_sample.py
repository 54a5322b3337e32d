"""The exact test of many samples at once."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import xp
from jmmd._call import Call, Given, optional
from jmmd._checks import check_key, keyed
from jmmd._designs.bundles import Pool, pooled_sides
from jmmd._devices import Engine
from jmmd._estimators.pairwise import cells_for, named_samples
from jmmd._formulas.plans import unchanged
from jmmd._hypothesis.columns import RANK_ROWS
from jmmd._hypothesis.members import num_features, scaling
from jmmd._hypothesis.results import TestResult, check_permutations
from jmmd._hypothesis.tabled import SCALING, Comparison, Tabled
from jmmd._kernels.base import Kernel, Sum
from jmmd._kernels.features import random_features
from jmmd._kernels.radial import RBF
from jmmd._samples.sample import Sample, SampleLike, Samples
from jmmd._samples.validate import is_plain
from jmmd._scales import MEDIAN_ROWS, median_of
from jmmd._types import Real

_WIDTHS = 1, 1 / 4, 1 / 16  # of the default kernel's terms, in median distances
# The smallest sample's bundles. A pair needs many for a p-value that outlasts its adjustment, and
# relabelling all samples at once costs the square of all their bundles.
_BUNDLE_BUDGET, _FOR_A_PAIR, _FOR_ALL = 1024, (16, 32), (2, 32)


class KSampleTestResult(TestResult):
    """A `TestResult` for whether all samples come from one distribution.

    Attributes:
        pairwise_pvalues: `(k, k)`, or `(k,)` against a control: whether two samples differ,
            adjusted for all the comparisons. A sample against itself has 1.
        pairwise_mmd2: Their unbiased MMD², in the same shape.
    """

    pairwise_pvalues: Array
    pairwise_mmd2: Array


@keyed
def k_sample_test(
    key: Array,
    samples: Samples,
    kernel: Kernel | None = None,
    *,
    control: int | str | SampleLike = None,
    num_permutations: int = 1999,
    engine: Engine | None = None,
) -> KSampleTestResult:
    """An exact test of whether many samples come from one distribution, and of which two do not.

        statistic = max over pairs of MMD² / scale

    MMD² is unbiased, and a pair's scale is 1/m + 1/n or, with groups, the sampling variance of the
    difference of its mean embeddings. Each pair is also relabelled on its own. So the chance that
    any two like samples are flagged is at most about the level, whatever the other samples are.

    Args:
        key: A JAX random key.
        samples: A list or dict of samples of any lengths, or a stacked `Sample` or array.
        kernel: By default three `RBF`s, from the median distance down, on columns in units of their
            spread. Past 32,768 rows in all they are replaced by random features.
        control: Compare each sample with this one only: its place in `samples`, its name in a
            dict, or a sample of its own.
        num_permutations: The smallest possible p-value is one over this plus one.
        engine: How the sums are run.

    Returns:
        A `KSampleTestResult`.

    Examples:
        >>> a, b, c = np.random.default_rng(0).normal(size=(3, 100))
        >>> result = jmmd.k_sample_test(jax.random.key(0), [a, b[:70], c + 1], control=0)
        >>> print(result.reject(), result.pairwise_pvalues <= 0.05)
        True [False False  True]

    References:
        Kim (2021), Comparing a Large Number of Multivariate Distributions; Westfall and Young
        (1993), Resampling-Based Multiple Testing.
    """
    size = check_permutations(num_permutations)
    named = named_samples(samples, fewest=2 if control is None else 1)
    number = len(named)
    if isinstance(control, int | np.integer | str):
        control = _place(control, list(samples) if isinstance(samples, Mapping) else [], number)
    elif control is not None:
        named, control = named | {"control": control}, number
    call = Call(named, optional(kernel), min_rows=2, joined=True, relabelled=True)
    plain = all(map(is_plain, call.samples))
    comparison = Comparison(tuple(call.all_rows(engine)), plain, number, control, size)
    features = 0 if kernel else num_features(sum(comparison.lengths))
    return call.run(
        _k_sample_test, engine, check_key(key), comparison=comparison, features=features
    )


def _place(control: int | np.integer | str, names: list[Hashable], number: int) -> int:
    if control in names:
        return names.index(control)
    if names or isinstance(control, str | bool) or not -number <= control < number:
        choices = f"one of {names!s:.200}" if names else f"a number from 0 to {number - 1}"
        raise ValueError(f"control must be {choices}, or a sample, but is {control!r}.")
    if number < 2:
        raise ValueError("samples holds only the control; add a sample to compare with it.")
    return int(control) % number


def _k_sample_test(
    engine: Engine,
    key: Array,
    rows: Sample,
    callers_kernel: Kernel | None = None,
    *,
    comparison: Comparison,
    features: int,
) -> KSampleTestResult:
    pool_key, feature_key, coarse_key, pair_key = _random.split(key, 4)
    number, cells = len(comparison.lengths), cells_for(len(comparison.lengths))
    fine, coarse = (
        int(np.clip(_BUNDLE_BUDGET // number, *ends)) for ends in (_FOR_A_PAIR, _FOR_ALL)
    )
    labellings = comparison.num_permutations + SCALING
    pool = pooled_sides(engine, pool_key, rows, labellings, cells, fine)
    kernel, shown, scale = (
        (callers_kernel, Given(0), unchanged)
        if callers_kernel
        else _default(engine, feature_key, pool, features)
    )

    def tabled(pool: Pool, fewest: int) -> Tabled:
        rows = pool.rows._replace(points=scale(pool.rows.points))
        return Tabled(engine, kernel, pool._replace(rows=rows), comparison, fewest)

    for_pairs = for_all = tabled(pool, fine)
    if coarse < fine:  # the kernel is blind to the labels, so it serves any pool
        for_all = tabled(pooled_sides(engine, coarse_key, rows, labellings, cells, coarse), coarse)
    statistic, pvalue, null = for_all.test()
    return KSampleTestResult(
        statistic,
        pvalue,
        null,
        shown,
        xp.maximum(for_pairs.pairwise_pvalues(pair_key), pvalue),
        for_pairs.pairwise_mmd2(),
        rows_left_out=pool.left_out,
    )


def _default(
    engine: Engine, key: Array, pool: Pool, features: int
) -> tuple[Kernel, Kernel, Callable[[Array], Array]]:
    """The kernel for scaled rows, the same for the caller's, and the map that scales them."""
    scaled, _, spreads = scaling(engine, pool.head(engine, RANK_ROWS), [pool.rows])
    head, rows = (
        s._replace(points=scaled(s.points)) for s in (pool.head(engine, MEDIAN_ROWS), pool.rows)
    )
    median = median_of(engine, head, [rows])

    def in_units(unit: Real) -> Kernel:
        kernel = Sum(tuple(RBF(width * median * unit) for width in _WIDTHS))
        if features:
            return random_features(key, kernel, dim=len(spreads), num_features=3 * features)
        return kernel

    return in_units(1), in_units(spreads), scaled
