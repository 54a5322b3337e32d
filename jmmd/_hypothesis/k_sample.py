"""The exact test of many samples at once."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import add_by, each, in_turn, xp
from jmmd._call import Call, Given, optional
from jmmd._checks import check_key, keyed
from jmmd._designs.bundles import pooled_sides
from jmmd._devices import Engine
from jmmd._engine.choose import bind, frame_of
from jmmd._estimators.pairwise import all_discrepancies, cells_for, named_samples
from jmmd._estimators.units import block_means, pair_weights
from jmmd._hypothesis.members import num_features
from jmmd._hypothesis.results import TestResult, check_permutations, pvalue, ranked
from jmmd._kernels.base import Kernel
from jmmd._kernels.features import random_features
from jmmd._kernels.radial import RBF
from jmmd._samples.sample import Sample
from jmmd._scales import MEDIAN_ROWS, median_of

_SCALING = 16  # labellings that only set each pair's scale
_CHUNK_CELLS, _CHUNK_ENTRIES = 2**12, 2**20  # of the labellings that are summed together
_ROUNDING = 32  # in epsilons of the block means: statistics closer than this are tied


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
    samples: Any,
    kernel: Kernel | None = None,
    *,
    control: Any = None,
    num_permutations: int = 1999,
    engine: Engine | None = None,
) -> KSampleTestResult:
    """An exact test of whether many samples come from one distribution, and of which two do not.

        statistic = max over pairs of MMD² / scale

    MMD² is unbiased, and a pair's scale is the sampling variance of the difference of its mean
    embeddings, which is about 1/m + 1/n. Every pair is ranked among the relabelled maxima. So if
    nothing differs, the chance that any is flagged is at most the level. If some samples differ,
    that holds approximately for the other pairs.

    Args:
        key: A JAX random key.
        samples: A list or dict of samples of any lengths, or a stacked `Sample` or array.
        kernel: By default `RBF` at the median distance, as random features past 8192 rows in all.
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
    size, named = check_permutations(num_permutations), named_samples(samples, control is None)
    number = len(named)
    if isinstance(control, int | np.integer | str):
        control = _place(control, list(samples) if isinstance(samples, Mapping) else [], number)
    elif control is not None:
        named, control = named | {"control": control}, number
    call = Call(named, optional(kernel), min_rows=2, joined=True, relabelled=True)
    return call.run(
        _k_sample_test,
        engine,
        check_key(key),
        number=len(named),
        shown=number,
        control=control,
        size=size,
        features=0 if kernel else num_features(sum(call.rows)),
    )


def _place(control: Any, names: list[Any], number: int) -> int:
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
    given: Any = None,
    *,
    number: int,
    shown: int,
    control: int | None,
    size: int,
    features: int,
) -> KSampleTestResult:
    pool_key, feature_key = _random.split(key)
    cells = cells_for(number)
    most = max(1, min(_CHUNK_CELLS // cells, _CHUNK_ENTRIES // cells**2))
    chunk = -(-(size + 1) // -(-(size + 1) // most))
    pool = pooled_sides(engine, pool_key, rows, cells, size + _SCALING)
    kernel = given or RBF(median_of(engine, pool.head(engine, MEDIAN_ROWS), [pool.rows]))
    if features:
        dim = rows.points.shape[1]
        kernel = random_features(feature_key, kernel, dim=dim, num_features=features)
    gram, design = bind(engine, kernel, frame_of(engine, pool.rows)), pool.design
    distinct, counts = pair_weights(design), add_by(design.weight, design.side[design.part], cells)

    def sums(labellings: Any, unbiased: bool) -> Array:
        chosen = design._replace(bits=xp.take(design.bits, labellings, axis=2, mode="clip"))
        return gram.table(pool.rows.points, chosen, unbiased)

    def compared(means: Array) -> Array:
        found = all_discrepancies(means[..., :number, :number])
        return found if control is None else found[..., control, :shown]

    # V - U estimates the scale. The observed labelling comes first.
    scaling = np.append(0, size + 1 + np.arange(_SCALING))
    with_own, without = sums(scaling, False) / (counts[:, None] * counts), sums(scaling, True)
    typical = abs(with_own[1:, :number, :number]).max(axis=0).mean()
    rounding = _ROUNDING * np.finfo(without.dtype).eps * typical
    mmd2, scales = compared(without[0] / distinct), compared(with_own - without / distinct)
    scale = scales[1:].mean(axis=0)
    usable = scale > rounding

    def in_scales(values: Any, scale: Array) -> Array:
        return xp.where(usable, values / xp.where(usable, scale, 1), -np.inf)

    def largest(labellings: Array) -> Array:
        found = in_scales(compared(sums(labellings, True) / distinct), scale)
        return found.reshape(chunk, -1).max(axis=1)

    chunks = np.arange(-(-(size + 1) // chunk) * chunk).reshape(-1, chunk)
    maxima = in_turn(largest, chunks, len(chunks)).ravel()[: size + 1]
    maxima = xp.where(usable.any(), maxima, 0 * rounding) + 0 * mmd2.sum()
    tolerance = rounding * xp.max(in_scales(1, scale), initial=0)
    # A pair that varies more than the pool does would otherwise stand out by chance.
    own = xp.minimum(in_scales(mmd2, scale), in_scales(mmd2, xp.maximum(scale, scales[0])))
    rows_of_pairs = xp.atleast_2d(xp.minimum(own, maxima[0]))
    pvalues = each(lambda row: pvalue(row, maxima, tolerance), rows_of_pairs)
    return KSampleTestResult(
        *ranked(maxima, tolerance),
        Given(0) if given else kernel,
        pvalues.reshape(own.shape),
        compared(block_means(gram, pool.rows.points, design.observed(), without[0])),
    )
