"""The test of whether a sample comes from a density, of which only the score is known."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd import _random
from jmmd._arrays import at, is_addressable, jax_settings, stacked, stop_gradient, xp
from jmmd._call import Given
from jmmd._call.paired import each_usable, side_by_side
from jmmd._checks import check_fits, check_key, keyed
from jmmd._designs.selection import capacity, count, shuffle
from jmmd._designs.units import Parts, count_units, kept_rows, parts_of
from jmmd._devices import Engine, gathered, largest, total
from jmmd._engine.gram import rows_of
from jmmd._engine.meshes import PerRow
from jmmd._engine.projection import Features, by_cells
from jmmd._estimators.stein import (
    Score,
    in_units,
    paired_call,
    stein_features,
    stein_gram,
    with_scores,
)
from jmmd._hypothesis.order import ROWS_READ, Likeness, likeness
from jmmd._hypothesis.results import (
    TestResult,
    check_permutations,
    fused,
    handicap,
    pvalue,
    ranked,
    ranked_scores,
    tied_squares,
)
from jmmd._hypothesis.signs import BUNDLES, FEWEST_UNITS, bundles_of, random_signs, z_scores
from jmmd._hypothesis.slants import require_no_crowded_edge, without_slanted_edges
from jmmd._hypothesis.statistics import forms_of
from jmmd._hypothesis.tails import FAR_ROWS_SHARE, far_row_evidence, without_steep_edges
from jmmd._kernels.base import Kernel
from jmmd._kernels.radial import RBF
from jmmd._numerics import MOST_NEIGHBOURS, nan_unless, neighbouring_columns, safe_sqrt
from jmmd._samples.sample import Sample, SampleLike
from jmmd._samples.validate import Demands
from jmmd._scales import column_bandwidths
from jmmd._series import in_blocks
from jmmd._types import PyTree

_DEMANDS: Demands = {
    "min_rows": FEWEST_UNITS,
    "unweighted": True,
    "remedy": "If those are chains, pass jmmd.time_blocks(x, chains=True).",
}
_KERNEL_ROWS = 8192  # of the default kernels. The features take all rows
_WIDTHS = 0.15, 0.3, 0.6, 1.2  # in median distances
# How the level is shared. For each kind of feature: its largest column, and all columns together.
_WEIGHTS = {
    "kernels": 0.3,
    "location": 0.1,
    "all locations": 0.13,
    "spread": 0.09,
    "all spreads": 0.1,
    "peak": 0.06,
    "all peaks": 0.07,
    "skew": 0.04,
    "pairs": 0.11,
}


class FitTestResult(TestResult):
    """A `TestResult` whose `kernel` is the one given, if any.

    Attributes:
        feature_pvalues: For each column, a p-value for whether it fits its distribution given the
            other columns, adjusted for their number. For a pytree of draws it is shaped like one.
    """

    feature_pvalues: PyTree


@keyed
def goodness_of_fit_test(
    key: Array,
    x: SampleLike,
    score: Score,
    kernel: Kernel | None = None,
    *,
    num_draws: int = 1999,
    engine: Engine | None = None,
) -> FitTestResult:
    """A test of whether a sample comes from the density that has this score.

    With a `kernel`, the statistic is the unbiased `ksd2`. By default it combines four bandwidths
    with each column's location, spread and shape and with pairs of columns, and no column's unit
    matters. The null comes from random signs, one for each row or unit, so the level is
    approximate. A column whose density ends steeply, as a lognormal's does, is put on a log scale.
    Rows near such an edge that runs across several columns are weighted down. Rows that crowd
    against one are refused, and give NaN under `jit`. Short of that, p can still be too small if
    columns mix very skewed quantities, so test in coordinates that have no edge, such as logs.

    Rows that are plainly a Markov chain are cut into `time_blocks`. Do that yourself for several
    chains, and under `jit`, where such rows give NaN. If neighbours are only slightly alike, short
    runs of rows share a sign.

    The density must be smooth, and fall to 0 at the edge of its support. No score shows the weights
    of modes that lie far apart, or a missing mode. A few rows far out in a tail look like such a
    mode, unless the score is a function: they then lower `pvalue`, but not `statistic`.

    Args:
        key: A JAX random key.
        x: Rows, a pytree of draws, or a `Sample` with no weights or strata. It needs six rows or
            units.
        score: A function of one row, such as `jax.grad(log_density)`, or its values at the rows.
        kernel: `IMQ`, `RBF`, `RationalQuadratic` or `Matern` with nu above 0.5, or a sum of them.
        num_draws: Of the signs. The smallest possible p-value is one over this plus one.
        engine: How the sums are run.

    Returns:
        A `FitTestResult`.

    Examples:
        >>> x, key = np.random.default_rng(0).normal(size=(200, 2)), jax.random.key(0)
        >>> [bool(jmmd.goodness_of_fit_test(key, s * x, lambda row: -row).reject()) for s in (1, 2)]
        [False, True]

    References:
        Chwialkowski, Strathmann and Gretton (2016), A Kernel Test of Goodness of Fit; Hall (1992),
        On the Removal of Skewness by Transformation.
    """
    size = check_permutations(num_draws, "num_draws")
    x, scores = with_scores(x, score)
    call = paired_call(x, scores, kernel, **_DEMANDS)
    each = 16.0 * (BUNDLES + MOST_NEIGHBOURS + call.shapes[0][0])
    check_fits(each * size, f"{size:,} draws", "Lower num_draws")
    order = _known_likeness(x)
    if order and order.plain:
        call, order = paired_call(_chain_in_blocks(x), scores, kernel, **_DEMANDS), None
    with jax_settings():
        evidence = PerRow(far_row_evidence(score, x, scores)) if callable(score) else None
        result = call.run(
            _fit_test, engine, check_key(key), evidence, order, checks_input=True, size=size
        )
        if x._layout is None:
            return result
        like_a_draw = at(x._layout.tree(result.feature_pvalues[None]), 0)
    return result._replace(feature_pvalues=like_a_draw)


def _known_likeness(x: Sample) -> Likeness | None:
    """Whether rows with no groups resemble their neighbours. Traced rows are left to the core."""
    if x.groups is not None or not (is_addressable(x.points) and is_addressable(x.mask)):
        return None
    with jax.core.eval_context(), np.errstate(all="ignore"):
        places = slice(ROWS_READ) if x.mask is None else np.flatnonzero(x.mask)[:ROWS_READ]
        first_rows = np.asarray(x.points)[places].astype(float)
        return likeness(Engine(), Sample(first_rows))


def _chain_in_blocks(x: Sample) -> Sample:
    try:
        return in_blocks({"x": x})[0]
    except ValueError as error:
        raise ValueError(
            "Each row of x is like its neighbours, as in a Markov chain, and there are too few for "
            "time_blocks to cut them into independent blocks. Drop the warm-up and run it longer, "
            "or pass several chains as jmmd.time_blocks(x, chains=True). If the rows are "
            "independent, shuffle them."
        ) from error


def _fit_test(
    engine: Engine,
    key: Array,
    evidence: PerRow | None,
    order: Likeness | None,
    x: Sample,
    scores: Sample,
    given: Kernel | None = None,
    *,
    size: int,
) -> FitTestResult:
    deal_key, sign_key, scale_key, rows_key = _random.split(key, 4)
    scored = without_slanted_edges(engine, scale_key, side_by_side([x, scores]))
    scored = without_steep_edges(engine, scale_key, scored)
    has_no_edge = require_no_crowded_edge(engine, scale_key, scored)
    x_on_scale = x._replace(points=xp.split(scored.points, 2, axis=1)[0])
    sigma = column_bandwidths(engine, scale_key, x_on_scale)
    is_chain, run = _in_runs(engine, x, order)
    bundle, used = bundles_of(engine, deal_key, scored, run)
    scored = scored._replace(strata=bundle)
    signs = random_signs(sign_key, size, scored.points.dtype)
    members, by_column = _feature_members(engine, stop_gradient(scored), sigma, signs, used)
    if given is not None:
        statistic, overall, null = ranked(*_discrepancies(engine, [given], scored, signs)[0])
    else:
        few = stop_gradient(scored)
        if capacity(engine, few) > _KERNEL_ROWS:
            few = shuffle(engine, rows_key, few, _KERNEL_ROWS)
        by_width = _discrepancies(engine, list(map(RBF, _WIDTHS)), in_units(few, sigma), signs)
        members = {"kernels": stacked(by_width)} | members
        statistic, overall, null = ranked_scores(fused(members, _WEIGHTS)[1])
    if evidence is not None:
        # The largest of n e-values, over n, is an e-value, and its reciprocal is a p-value.
        kept = kept_rows(x)
        most = largest(engine, xp.where(kept[:, None], evidence.values, -np.inf))
        far = xp.maximum(xp.exp(-most) * total(engine, kept) / FAR_ROWS_SHARE, 1 / (size + 1))
        overall, by_column = xp.minimum(overall, far.min()), xp.minimum(by_column, far)
    result = FitTestResult(statistic, overall, null, None if given is None else Given(0), by_column)
    sound = each_usable(engine, [x, scores], [given, None])
    return nan_unless(sound & has_no_edge & ~is_chain, result)


def _in_runs(engine: Engine, x: Sample, order: Likeness | None) -> tuple[Array, Array | int]:
    """Whether the rows are plainly a chain, and how many consecutive ones share a sign.

    A dependence that is too slight to be plain would still raise the level.
    """
    if x.groups is not None:
        return xp.asarray(False), 1
    plain, likely = order or likeness(engine, x)
    return plain, xp.where(likely, xp.cbrt(count(engine, x)).astype(np.int32), 1)


def _parts(engine: Engine, scored: Sample) -> Parts:
    cell, weight = (gathered(engine, v) for v in (scored.strata, rows_of(engine, scored)[0].weight))
    unit = None if scored.groups is None else gathered(engine, scored.groups)
    return parts_of(cell, weight, unit, BUNDLES)


def _discrepancies(
    engine: Engine, kernels: Sequence[Kernel], scored: Sample, signs: Array
) -> list[tuple[Array, Array]]:
    """For each kernel, the unbiased KSD² under each draw of the signs, and its rounding."""
    parts, units = _parts(engine, scored), count_units(engine, scored).astype(signs.dtype)
    grams = (stein_gram(engine, kernel, scored) for kernel in kernels)
    tables = (gram.table(scored.points, parts, True) * (units / (units - 1)) for gram in grams)
    rounding = 16 * np.finfo(signs.dtype).eps
    return [(forms_of(table, signs)[0], rounding * abs(table).sum()) for table in tables]


def _feature_members(
    engine: Engine, scored: Sample, sigma: Array, signs: Array, used: Array
) -> tuple[dict[str, tuple[Array, Array]], Array]:
    """The members that Stein's features give, as `fused` takes them, and each column's p-value."""
    points, weight = scored.points[:, : len(sigma)], rows_of(engine, scored)[0].weight[:, None]
    mean, columns = total(engine, weight * points), points.shape[1]
    spread = sigma * safe_sqrt(total(engine, weight * ((points - mean) / sigma) ** 2))
    # Each unit moves the mean too, which takes its share from the derivative in its rows.
    slope = 1 - 1 / count_units(engine, scored).astype(points.dtype)
    pairs = neighbouring_columns(columns)
    phi = Partial(_features, mean, xp.where(spread > 0, spread, sigma), slope, pairs)
    features = Features(phi, xp.zeros(4 * columns + pairs.shape[1], points.dtype))
    sums = by_cells(engine, features, scored.points, _parts(engine, scored))[0].T
    location, spreads, peak, skew, products = xp.split(sums, columns * np.arange(1, 5))

    def squared(sums: Array) -> Array:
        return z_scores(sums, used, signs) ** 2

    kinds = {"location": location, "spread": spreads, "peak": peak, "skew": skew, "pairs": products}
    squares = {name: squared(of_kind) for name, of_kind in kinds.items()}
    members = {name: values.max(axis=0, initial=0)[None] for name, values in squares.items()} | {
        "all locations": squares["location"].sum(axis=0)[None],
        "all spreads": squared(spreads.sum(axis=0)[None]),
        "all peaks": squared(peak.sum(axis=0)[None]),
    }
    # A column answers for its own features, and for the pairs that it is in.
    observed = {name: values[:, 0] for name, values in squares.items()}
    in_pair = (pairs[..., None] == np.arange(columns)).any(axis=0)
    observed["pairs"] = xp.max(in_pair * observed["pairs"][:, None], axis=0, initial=0)
    handicaps = {name: handicap(_WEIGHTS[name], len(kinds[name])) for name in kinds}
    by_column = xp.stack([observed[name] + handicaps[name] for name in kinds]).max(axis=0)
    by_draw = xp.stack([members[name][0] + handicaps[name] for name in kinds]).max(axis=0)
    tied = tied_squares(by_draw)
    return {name: (v, tied) for name, v in members.items()}, pvalue(by_column, by_draw, tied)


def _features(mean: Array, spread: Array, slope: Array, pairs: Array, rows: Array) -> Array:
    points, scores = xp.split(rows, 2, axis=1)
    return stein_features((points - mean) / spread, scores * spread, slope, pairs)
