"""The exact test of whether two variables are independent."""

import math
from typing import Any

from jax import Array

from jmmd import _random
from jmmd._arrays import stop_gradient, xp
from jmmd._call import Given, optional
from jmmd._call.paired import Paired, each_usable, with_one_design
from jmmd._checks import check_key, keyed
from jmmd._designs.pairings import pairings
from jmmd._designs.selection import count
from jmmd._devices import Engine
from jmmd._hypothesis.conditional import run_given
from jmmd._hypothesis.contexts import Context, with_context
from jmmd._hypothesis.crossings import column_products, criteria, embedded, interactions, variable
from jmmd._hypothesis.members import check_columns
from jmmd._hypothesis.results import (
    TestResult,
    check_permutations,
    fused,
    pvalue,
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
}
_COUNTS = {"linear": 1, "quadratic": 3, "curved": 12, "other": 49}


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
    """An exact test of whether two variables are independent.

    By default it needs no options, and sees only each column's ranks. It combines `hsic` at five
    pairs of bandwidths with the strongest relation between a column of x and one of y, or two of
    one and one of the other. With a kernel, the statistic is `hsic` alone. Past 1024 rows each
    kernel is replaced by its 64 leading components, so time is linear in the rows.

    Args:
        key: A JAX random key.
        x: Independent rows, or a `Sample` with a mask. Weights, groups and strata are refused.
        y: A row for each row of `x`, with any number of features.
        kernel_x: A kernel for `x`. If only the other is given, it is an `RBF` on normal scores.
        kernel_y: Likewise.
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
        Dwivedi and Mackey (2025), Cheap Permutation Testing.
    """
    size, kernels = check_permutations(num_permutations), (kernel_x, kernel_y)
    if given is not None:
        x, y = with_one_design({"x": x, "y": y})
        x, context = with_context(x, given, "given")
        if context is not None:
            outcome, named = run_given(
                key, {"x": x, "y": y._replace(strata=None), "given": context}, size, engine
            )
            return IndependenceTestResult(*outcome, kernels, named)
    for design in DESIGNS:
        if any(isinstance(s, Sample) and getattr(s, design) is not None for s in (x, y)):
            raise ValueError(
                f"independence_test cannot honour {design}. Keep one row of each group, or test "
                "each stratum on its own."
            )
    call = Paired({"x": x, "y": y}, list(map(optional, kernels)), min_rows=2, unweighted=True)
    check_columns(max(map(math.prod, call.shapes)), "hsic")
    return call.run(
        _independence_test,
        engine,
        check_key(key),
        checks_input=True,
        given=tuple(kernel is not None for kernel in kernels),
        exact=call.all_rows(engine)[0] <= _EXACT_ROWS,
        size=size,
    )


def _independence_test(
    engine: Engine,
    key: Array,
    first: Sample,
    second: Sample,
    *found: Kernel,
    given: tuple[bool, bool],
    exact: bool,
    size: int,
) -> IndependenceTestResult:
    (key, *keys), places = _random.split(key, 3), [0, len(found) - 1]
    kernels = [found[i] if own else None for i, own in zip(places, given, strict=True)]
    dealt, chosen = pairings(engine, key, [first, second], size)
    raw = list(map(variable, [engine] * 2, keys, dealt))
    x, y = (
        stop_gradient(own).mapped(lambda points: points.reshape(len(points), -1)).normal_scores()
        for own in raw
    )

    def side(i: int, width: float) -> Array:
        own = (x, y)[i] if kernels[i] is None else raw[i]
        default = RBF(width * own.rows.points.shape[1] ** 0.5)
        return embedded(engine, own, kernels[i] or default, exact)

    columns, tied = column_products(engine, x, y, chosen), tied_squares(chosen)
    if found:
        pairs = count(engine, dealt[0]).astype(chosen.dtype) ** 2
        values, rounding = criteria(engine, side(0, _WIDTH), side(1, _WIDTH), chosen, exact)
        outcome = ranked(values / pairs, rounding / pairs)
    else:
        left, right = ({w: side(i, w) for w in {pair[i] for pair in _WIDTHS}} for i in range(2))
        each = [criteria(engine, left[a], right[b], chosen, exact) for a, b in _WIDTHS]
        members: Any = {name: (values.max(axis=0)[None], tied) for name, values in columns.items()}
        members["kernels"] = tuple(map(xp.stack, zip(*each, strict=True)))
        members["interactions"] = interactions(engine, x, y, chosen)[None], tied
        outcome = ranked_scores(fused(members, _WEIGHTS)[1])
    handicapped = [v + 2 * math.log(_WEIGHTS[name] / _COUNTS[name]) for name, v in columns.items()]
    by_column = xp.stack(handicapped).max(axis=0)
    named = pvalue(by_column[:, 0], by_column.max(axis=0), tied)
    sound = each_usable(engine, [first, second], kernels)
    statistic, overall, null, named = nan_unless(sound, (*outcome, named))
    shown = tuple(Given(i) if own else None for i, own in zip(places, given, strict=True))
    return IndependenceTestResult(statistic, overall, null, shown, named)
