"""The test of whether two variables are independent."""

import math

from jax import Array

from jmmd import _random
from jmmd._arrays import stacked, stop_gradient, xp
from jmmd._call import Given, optional
from jmmd._call.paired import Paired, each_usable, with_one_design
from jmmd._checks import check_key, keyed
from jmmd._designs.pairings import pairings
from jmmd._designs.selection import count, float_count
from jmmd._designs.units import kept_rows, renumbered
from jmmd._devices import Engine, gathered, local_share
from jmmd._hypothesis.atoms import Partition, ranked_evenly
from jmmd._hypothesis.conditional import require_no_series_within, run_given
from jmmd._hypothesis.contexts import Context, with_context
from jmmd._hypothesis.crossings import (
    Variable,
    column_products,
    hsic_by_pairing,
    interactions,
    is_one_hot,
    kernel_components,
    variable,
)
from jmmd._hypothesis.members import check_columns
from jmmd._hypothesis.order import require_no_series
from jmmd._hypothesis.results import (
    TestResult,
    adjusted_pvalues,
    check_permutations,
    fused,
    handicap,
    ranked,
    ranked_scores,
    tied_squares,
)
from jmmd._kernels.base import Kernel
from jmmd._kernels.radial import RBF
from jmmd._numerics import nan_unless
from jmmd._samples.label_arrays import DESIGNS
from jmmd._samples.sample import Sample, SampleLike

_EXACT_ROWS = 1024
# Bandwidths on normal scores, in roots of the number of columns: for x and y, and for either alone.
_WIDTHS, _WIDTH = ((2.0, 2.0), (0.7, 0.7), (0.25, 0.25), (2.0, 0.7), (0.7, 2.0)), 1.0
# How the level is shared among the kinds of statistic, and how many a pair of columns has of each.
_WEIGHTS = {
    "kernels": 0.4,
    "linear": 0.22,
    "quadratic": 0.13,
    "curved": 0.12,
    "other": 0.05,
    "interactions": 0.08,
    "by stratum": 0.2,
}
_COUNTS = {"linear": 1, "quadratic": 3, "curved": 12, "other": 49, "by stratum": 4}


class IndependenceTestResult(TestResult):
    """A `TestResult` whose `kernel` is the pair that was given, with `None` for a default.

    Attributes:
        feature_pvalues: For each column of x, a p-value for whether it depends on a column of y,
            adjusted for the number of columns.
    """

    feature_pvalues: Array


@keyed
def independence_test(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    *,
    given: Context | None = None,
    num_permutations: int = 1999,
    engine: Engine | None = None,
) -> IndependenceTestResult:
    """A test of whether two variables are independent, or are so once a context is known.

    By default it needs no options, and sees only each column's ranks. It combines `hsic` at five
    pairs of bandwidths with the strongest relation between a column of x and one of y, or two of
    one and one of the other. With a kernel, the statistic is `hsic` alone. Past 1024 rows, or with
    groups or strata, each kernel is replaced by its 64 leading components.

    The test is exact, unless the context holds numbers. Groups exchange their y whole with groups
    of about their own length, and the longer ones lose their last rows. Rows that are
    plainly a series are refused, unless they come from `time_blocks`.

    Args:
        key: A JAX random key.
        x: Rows or a `Sample`. A mask, groups or strata on x or y hold for both, and weights are
            refused. Strings and categories count as one-hot columns, in sorted order.
        y: A row for each row of `x`, with any number of features.
        kernel_x: A kernel for `x`. If only the other is given, it is an `RBF` on normal scores.
        kernel_y: A kernel for `y`, with the same default.
        given: The context of each row: an array, a frame or a dict of columns, or a `Sample` with
            strata. Strings, booleans and categories are strata. Numbers are regressed out, which
            takes no kernels and makes the level approximate. It needs 20 rows, and 10 for each
            column of numbers.
        num_permutations: The smallest possible p-value is one over this plus one.
        engine: How the sums are run.

    Returns:
        An `IndependenceTestResult`.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(200, 3))
        >>> result = jmmd.independence_test(jax.random.key(0), x, x[:, 1] ** 2)
        >>> print(result.reject(), result.feature_pvalues <= 0.05)
        True [False  True False]

    References:
        Gretton and others (2007), A Kernel Statistical Test of Independence; Domingo-Enrich,
        Dwivedi and Mackey (2025), Cheap Permutation Testing; Shah and Peters (2020), The Hardness
        of Conditional Independence Testing and the Generalised Covariance Measure.
    """
    size = check_permutations(num_permutations)
    kernels = kernel_x, kernel_y
    has_kernel = kernel_x is not None, kernel_y is not None
    if given is not None:
        x, y = with_one_design({"x": x, "y": y})
        x, context = with_context(x, given, "given")
        y = y._replace(strata=None)
        if context is not None:
            if any(has_kernel):
                raise ValueError("A context of numbers takes no kernels. Leave them out.")
            outcome, by_column = run_given(key, {"x": x, "y": y, "given": context}, size, engine)
            return IndependenceTestResult(*outcome, kernels, by_column)
    call = Paired(
        {"x": x, "y": y}, list(map(optional, kernels)), min_rows=2, unweighted=True, designs=DESIGNS
    )
    check_columns(max(map(math.prod, call.shapes)), "hsic")
    plain = call.samples[0].groups is None and call.samples[0].strata is None
    return call.run(
        _independence_test,
        engine,
        check_key(key),
        checks_input=True,
        has_kernel=has_kernel,
        exact=plain and call.all_rows(engine)[0] <= _EXACT_ROWS,
        size=size,
    )


def _independence_test(
    engine: Engine,
    key: Array,
    first: Sample,
    second: Sample,
    *callers_kernels: Kernel,
    has_kernel: tuple[bool, bool],
    exact: bool,
    size: int,
) -> IndependenceTestResult:
    pairing_key, *head_keys = _random.split(key, 3)
    samples = [first, second]
    places = 0, len(callers_kernels) - 1  # of kernel_x and kernel_y, if each was given
    kernels = [
        callers_kernels[i] if has else None for i, has in zip(places, has_kernel, strict=True)
    ]
    one_hot = [is_one_hot(engine, sample) for sample in samples]
    sound = each_usable(engine, samples, kernels)
    if first.strata is None:
        no_series = require_no_series(engine, samples)
    else:
        centred, no_series = _within_strata(engine, samples)
        samples = samples if callers_kernels else centred
    dealt, chosen, averaging, nested = pairings(engine, pairing_key, samples, size)
    raw = [variable(engine, *drawn, averaging) for drawn in zip(head_keys, dealt, strict=True)]
    x, y = (
        stop_gradient(side).mapped(lambda points: points.reshape(len(points), -1)).normal_scores()
        for side in raw
    )
    columns, linear = column_products(engine, x, y, chosen, one_hot)
    if callers_kernels:
        left, right = (
            kernel_components(engine, rows, kernel, exact)
            if kernel
            else _rbf_components(engine, scores, _WIDTH, exact)
            for rows, scores, kernel in zip(raw, (x, y), kernels, strict=True)
        )
        values, rounding = hsic_by_pairing(engine, left, right, chosen, exact)
        pairs = float_count(engine, dealt[0]) ** 2
        outcome = ranked(values / pairs, rounding / pairs)
    else:
        largest = {name: values.max(axis=0) for name, values in columns.items()}
        outcome = _default_outcome(engine, x, y, chosen, largest | {"linear": linear}, exact)
    handicapped = [v + handicap(_WEIGHTS[name], _COUNTS[name]) for name, v in columns.items()]
    by_column = adjusted_pvalues(xp.stack(handicapped).max(axis=0))
    sound &= nested & no_series
    statistic, pvalue, null, by_column = nan_unless(sound, (*outcome, by_column))
    shown = tuple(Given(i) if has else None for i, has in zip(places, has_kernel, strict=True))
    left_out = None if averaging is None else count(engine, first) - count(engine, dealt[0])
    return IndependenceTestResult(statistic, pvalue, null, shown, by_column, rows_left_out=left_out)


def _default_outcome(
    engine: Engine, x: Variable, y: Variable, chosen: Array, by_kind: dict[str, Array], exact: bool
) -> tuple[Array, Array, Array]:
    """Rank the single columns' statistics `by_kind` together with HSIC and the interactions."""
    x_widths, y_widths = zip(*_WIDTHS, strict=True)
    left = {width: _rbf_components(engine, x, width, exact) for width in set(x_widths)}
    right = {width: _rbf_components(engine, y, width, exact) for width in set(y_widths)}
    by_widths = [hsic_by_pairing(engine, left[a], right[b], chosen, exact) for a, b in _WIDTHS]
    tied = tied_squares(chosen)
    members = {name: (values[None], tied) for name, values in by_kind.items()}
    members["kernels"] = stacked(by_widths)
    members["interactions"] = interactions(engine, x, y, chosen)[None], tied
    _, combined = fused(members, _WEIGHTS)
    return ranked_scores(combined)


def _rbf_components(engine: Engine, scores: Variable, width: float, exact: bool) -> Array:
    kernel = RBF(width * scores.rows.points.shape[1] ** 0.5)
    return kernel_components(engine, scores, kernel, exact)


def _within_strata(engine: Engine, samples: list[Sample]) -> tuple[list[Sample], Array]:
    """Each column's ranks less their stratum's mean, so that the strata lie over one another.

    The second result is that of `require_no_series`.
    """
    kept, strata = (gathered(engine, v) for v in (kept_rows(samples[0]), samples[0].strata))
    cells = Partition(renumbered([strata], kept), kept.astype(samples[0].points.dtype))
    rows = (gathered(engine, stop_gradient(s.points)).reshape(len(kept), -1) for s in samples)
    centred = [cells.centred(ranked_evenly(points.T, cells.kept)) for points in rows]
    pairs = zip(samples, centred, strict=True)
    in_strata = [
        sample._replace(points=local_share(engine, columns.T)) for sample, columns in pairs
    ]
    return in_strata, require_no_series_within(engine, samples, centred, cells)
