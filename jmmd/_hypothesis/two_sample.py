"""The recommended test: many kinds of statistic under one set of permutations."""

import dataclasses

from jax import Array

from jmmd import _random
from jmmd._arrays import xp
from jmmd._call import Call
from jmmd._checks import check_key, keyed
from jmmd._designs.bundles import Pool, pooled
from jmmd._devices import Engine
from jmmd._hypothesis.aggregated import AggregatedTestResult, chosen_from
from jmmd._hypothesis.columns import Subsample
from jmmd._hypothesis.conditional import run_given
from jmmd._hypothesis.contexts import Context, with_contexts
from jmmd._hypothesis.islands import loss_of_island
from jmmd._hypothesis.members import (
    ColumnScores,
    check_columns,
    column_scores,
    kernel_statistics,
    num_features,
    precision_of,
    scaled_pool,
)
from jmmd._hypothesis.results import (
    adjusted_pvalues,
    check_permutations,
    fused,
    handicap,
    pvalue,
    ranked_scores,
    tied_squares,
)
from jmmd._kernels.radial import RBF, Laplace, Radial
from jmmd._pytree import STATIC
from jmmd._samples.label_arrays import DESIGNS
from jmmd._samples.sample import Sample, SampleLike
from jmmd._scales import GRID_ROWS, Grid, bandwidths_by_grid

# Narrow kernels differ most from one another, so their bandwidths are closer together.
_RBF_GRID = Grid(8, reach=1.5, crowding=1.4)
_LAPLACE_GRID = _RBF_GRID._replace(size=4, l1=True)
_CLUMP = 0.4  # one more bandwidth, as a share of the narrowest
# How the level is shared, in proportion. Several members of one kind split its share evenly.
_WEIGHTS = {
    "mmd2": 0.6,
    "density": 0.19,
    "location": 0.06,
    "spread": 0.025,
    "shape": 0.025,
    "pairs": 0.025,
    "joint location": 0.075,
    "ties": 0.07,
    "repeats": 0.07,
    "tails": 0.07,
    "residuals": 0.14,
    "islands": 0.6,
}
# How the level is shared within each column's own p-value.
_COLUMN_WEIGHTS = {
    "location": 0.5,
    "spread": 0.2,
    "shape": 0.3,
    "ties": 0.1,
    "repeats": 0.05,
    "tails": 0.1,
}


class TwoSampleTestResult(AggregatedTestResult):
    """An `AggregatedTestResult` that also says which columns changed.

    Its `kernel` has the columns' scales folded in, so it applies to your own rows.

    Attributes:
        feature_pvalues: For each column, a p-value for a change in its own distribution, adjusted
            for the number of columns. A change in how columns relate does not show here.
        linear_time: Whether the kernels were replaced by random features, as they are past 32,768
            pooled rows. The level is exact either way.
    """

    feature_pvalues: Array
    linear_time: bool = dataclasses.field(metadata=STATIC)


@keyed
def two_sample_test(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    *,
    given: tuple[Context, Context] | None = None,
    num_permutations: int = 1999,
    engine: Engine | None = None,
) -> TwoSampleTestResult:
    """An exact test of whether two samples come from one distribution.

        statistic = log Σ (weight / p)^1.5 / 1.5,  over the members' p-values

    It needs no options and no split, and does not depend on any column's unit. The members are
    the MMD at thirteen bandwidths, the pooled density at each sample's rows, each pair of columns,
    small clusters that one sample lacks, and each column's ranks, ties, tails and residuals. They
    share one set of permutations, among which the statistic is ranked. Rows must be independent,
    unless they are in a `Sample` with groups or strata.

    With `given=(zx, zy)`, a context for each row of x and of y, it asks whether the samples differ
    at like contexts. A context is an array, a frame or a dict of columns. Its strings, booleans and
    categories are strata. If it holds numbers the level is approximate, there are no kernels, and
    contexts that do not overlap are refused.

    Returns:
        A `TwoSampleTestResult`.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 200, 3))
        >>> result = jmmd.two_sample_test(jax.random.key(0), x, y * [1, 2, 1])
        >>> print(result.reject(), result.feature_pvalues <= 0.05)
        True [False  True False]

    References:
        Schrab and others (2023), MMD Aggregated Two-Sample Test; Westfall and Young (1993),
        Resampling-Based Multiple Testing, for `feature_pvalues`.
    """
    size = check_permutations(num_permutations)
    if given is not None:
        x, y, pooled_rows = with_contexts(x, y, given)
        if pooled_rows is not None:
            outcome, by_column = run_given(key, pooled_rows, size, engine, two_samples=True)
            no_kernels = by_column[:0]  # an empty array of p-values
            return TwoSampleTestResult(*outcome, None, no_kernels, by_column, linear_time=True)
    call = Call({"x": x, "y": y}, min_rows=2, relabelled=True, designs=DESIGNS)
    check_columns(call.columns, "fuse_test")
    features = num_features(sum(call.all_rows(engine)))
    return call.run(_two_sample_test, engine, check_key(key), size=size, features=features)


def _two_sample_test(
    engine: Engine, key: Array, x: Sample, y: Sample, size: int, features: int
) -> TwoSampleTestResult:
    pool_key, feature_key = _random.split(key)
    pool, head, scale = scaled_pool(engine, pooled(engine, pool_key, x, y, size))
    overall, by_column = _column_members(column_scores(engine, pool, head, features > 0), head.size)
    kernels = _kernels(engine, pool, head)
    in_callers_units = [kernel._replace(sigma=kernel.sigma * scale) for kernel in kernels]
    by_kernel = kernel_statistics(engine, feature_key, pool, kernels, features)
    tied = tied_squares(scale)
    members = {
        "mmd2": (by_kernel.mmd2, by_kernel.tolerance),
        "density": (abs(by_kernel.density), by_kernel.density_tolerance),
        "islands": (loss_of_island(engine, pool, head)[None], tied),
        **{name: (values, tied) for name, values in overall.items()},
    }
    scores, combined = fused(members, _WEIGHTS)
    return TwoSampleTestResult(
        *ranked_scores(combined),
        chosen_from(in_callers_units, scores[: len(kernels), 0].argmax(), scores.dtype),
        pvalue(by_kernel.mmd2[:, 0], by_kernel.mmd2, by_kernel.tolerance),
        adjusted_pvalues(by_column),
        linear_time=bool(features),
        rows_left_out=pool.left_out,
    )


def _column_members(scores: ColumnScores, rows: Array) -> tuple[dict[str, Array], Array]:
    """Under each labelling: the members that look at all columns, and a statistic for each."""
    squared, z = scores.squared, scores.location
    kinds = {
        "location": squared.smooth[:, :1],
        "spread": squared.smooth[:, 1:2],
        "shape": squared.smooth[:, 2:],
        "ties": squared.ties,
        "repeats": squared.repeats,
        "tails": squared.tails,
    }
    largest = {name: values.max(axis=1) for name, values in kinds.items()}
    overall = {name: values.max(axis=0)[None] for name, values in largest.items()} | {
        "pairs": squared.pairs.max(axis=0, initial=0)[None],
        "joint location": xp.sum(z * (precision_of(scores, rows) @ z), axis=0)[None],
        "residuals": squared.residuals.max(axis=0),
    }
    handicapped = [
        largest[name] + handicap(weight, kinds[name].shape[1])
        for name, weight in _COLUMN_WEIGHTS.items()
    ]
    return overall, xp.stack(handicapped).max(axis=0)


def _kernels(engine: Engine, pool: Pool, head: Subsample) -> list[Radial]:
    if pool.rows.groups is None:  # the same rows, which need not be drawn again
        points = head.rows[:GRID_ROWS]
        rows = pool.rows._replace(points=points, mask=xp.arange(len(points)) < head.size)
    else:
        rows = pool.head(engine, GRID_ROWS)
    grids, near_share = (_RBF_GRID, _LAPLACE_GRID), xp.clip(10 / pool.design.size, 0.002, 0.01)
    l2, l1 = bandwidths_by_grid(engine, grids, rows, [pool.rows], near_share)
    # With many features even near pairs are far, and a tight clump would be missed.
    return [RBF(_CLUMP * l2[0]), *map(RBF, l2), *map(Laplace, l1)]
