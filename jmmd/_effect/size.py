"""`effect_size`, and the weights and folds that a design gives it."""

import statistics

import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import in_turn, stop_gradient, xp
from jmmd._call import Call
from jmmd._checks import check_key, check_share, keyed
from jmmd._designs.selection import lined_up
from jmmd._designs.units import (
    by_sample,
    count_units,
    kept_rows,
    pooled_field,
    pooled_labels,
    renumbered,
    sides_of,
    sum_within,
)
from jmmd._devices import Engine
from jmmd._effect.novelty import SLICES
from jmmd._effect.scores import FOLDS, cross_fitted_scores
from jmmd._effect.shares import SampleWeights, column_share, in_order, least_gap
from jmmd._engine.meshes import PerRow
from jmmd._hypothesis.members import check_columns
from jmmd._numerics import quotient
from jmmd._pytree import Frozen
from jmmd._samples.label_arrays import DESIGNS
from jmmd._samples.labels import check_strata
from jmmd._samples.sample import Sample, SampleLike


class EffectSize(Frozen):
    """How much two samples differ. The shares hold together, at the confidence that was asked for.

    Attributes:
        auc: The chance that a row of y scores above a row of x: about 0.5 if nothing changed.
        changed_share: At least this share of the rows must change to turn one distribution into
            the other. 0 means that no change was shown, not that there is none.
        feature_shares: For each column, the least share of the rows that must change in it alone.
        feature_shifts: For each column, P(y > x) - P(y < x), from -1 to 1.
        scores_x: A score for each row of x, from about -1, where only x has such rows, to 1, where
            only y has. A masked row has 0.
        scores_y: A score for each row of y, on that scale. The rows that are new score highest.
    """

    auc: Array
    changed_share: Array
    feature_shares: Array
    feature_shifts: Array
    scores_x: Array
    scores_y: Array


@keyed
def effect_size(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    *,
    confidence: float = 0.95,
    engine: Engine | None = None,
) -> EffectSize:
    """How much two samples differ, in which columns and in which rows, whatever the units.

        changed_share ≤ P(y is flagged) - P(x is flagged) ≤ total variation distance

    That holds for any rule that flags rows. The rules here are a witness that was fitted without
    the row, and each column's tails and intervals. Time is linear in the rows. With groups, units
    weigh equally and the bounds count units. With strata, both samples are weighted to one mix.

    Returns:
        An `EffectSize`.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 1000, 3))
        >>> y[:200, 1] += 10
        >>> result = jmmd.effect_size(jax.random.key(0), x, y)
        >>> print(f"{result.changed_share:.2f}", result.feature_shares > 0)
        0.16 [False  True False]
        >>> bool(result.scores_y[:200].min() > result.scores_y[200:].max())
        True

    References:
        Michel, Näf and Meinshausen (2020), High Probability Lower Bounds for the Total Variation
        Distance.
    """
    alpha = 1 - check_share(confidence, "confidence", 0.95)
    call = _call(x, y, min_rows=FOLDS)
    check_columns(call.columns, "mmd_interval")
    check_strata(dict(zip("xy", call.samples, strict=True)))
    rows = 1 << sum(call.all_rows(engine)).bit_length()  # so that like sizes share a program
    bounds, scores = call.run(
        _effect_size, engine, check_key(key), per_row=True, alpha=alpha, rows=rows
    )
    return EffectSize(*bounds, *map(PerRow.first, scores, call.rows))


def row_weights(x: SampleLike, y: SampleLike) -> list[Array]:
    """What each row counts for in `effect_size`."""
    return _call(x, y).run(_row_weights, None)


def _call(x: SampleLike, y: SampleLike, min_rows: int = 1) -> Call:
    return Call({"x": x, "y": y}, whole=("x", "y"), designs=DESIGNS, min_rows=min_rows)


def _row_weights(engine: Engine, x: Sample, y: Sample) -> list[Array]:
    sides, _ = _design(engine, x, y)
    return by_sample(engine, sides.x + sides.y, [x, y])


def _effect_size(
    engine: Engine, key: Array, x: Sample, y: Sample, alpha: float, rows: int
) -> tuple[tuple[Array, ...], list[PerRow]]:
    x, y = stop_gradient((x, y))
    fold_key, score_key = _random.split(key)
    sides, together = _design(engine, x, y)
    weight = sides.x + sides.y
    rank, _ = lined_up(fold_key, together, sides_of(engine, [x, y]), weight > 0)
    per_row = (by_sample(engine, values, [x, y]) for values in (weight, rank % SLICES))
    sliced_x, sliced_y = (
        sample._replace(mask=weights > 0, weights=weights, strata=slices)
        for sample, weights, slices in zip((x, y), *per_row, strict=True)
    )
    scored = cross_fitted_scores(engine, score_key, sliced_x, sliced_y, rows)
    scores, flags = (xp.split(values, [len(x.points)]) for values in scored)

    def of_column(values: list[Array]) -> tuple[Array, Array]:
        column = in_order(sides, pooled_labels(engine, values))
        return column_share(sides, column, alpha / 2 / len(x.points.T)), column.shift()

    shares, shifts = in_turn(of_column, [x.points.T, y.points.T], len(x.points.T))
    # Each fold's rule was fitted to the others, which doubles the variance where nothing changed.
    halved = sides._replace(units_x=sides.units_x / 2, units_y=sides.units_y / 2)
    flagged, z = pooled_labels(engine, flags), -statistics.NormalDist().inv_cdf(alpha / 2)
    share = least_gap(halved, xp.sum(sides.x * flagged), xp.sum(sides.y * flagged), z)
    auc = (1 + in_order(sides, pooled_labels(engine, scores)).shift()) / 2
    enough = xp.minimum(count_units(engine, sliced_x), count_units(engine, sliced_y)) > 0
    bounds = auc, xp.maximum(share, shares.max()), shares, shifts
    per_sample = [PerRow(scores[0] * sliced_x.mask), PerRow(scores[1] * sliced_y.mask)]
    return tuple(xp.where(enough, v, np.nan).astype(weight.dtype) for v in bounds), per_sample


def _design(engine: Engine, x: Sample, y: Sample) -> tuple[SampleWeights, Array]:
    """The rows' weights, and for each row a label of those that must share its fold."""
    by_row = [kept_rows(s) if s.weights is None else s.weights for s in (x, y)]
    weight = pooled_labels(engine, [weights.astype(x.points.dtype) for weights in by_row])
    side, kept = sides_of(engine, [x, y]), weight > 0
    if x.groups is None:
        unit = xp.arange(len(side))
    else:
        unit = renumbered([pooled_field(engine, [x, y], "groups")], kept)
        weight = quotient(weight, sum_within(xp.sign(weight), renumbered([unit, side], kept)))
    together = unit
    if x.strata is not None:
        stratum = renumbered([pooled_field(engine, [x, y], "strata")], kept)
        m, n = (sum_within(weight * (side == i), stratum) for i in (0, 1))
        # A small stratum, such as a pair, is alike in the way that a unit is.
        small = m + n < 2 * FOLDS
        together = xp.where(sum_within(kept * ~small * 1, unit) == 0, -1 - stratum, unit)
        weight = weight * quotient(xp.where(side == 0, n, m), m + n)
    shares = [quotient(weight * (side == i), xp.sum(weight * (side == i))) for i in (0, 1)]
    units = [1 / xp.sum(share * sum_within(share, unit)) for share in shares]
    return SampleWeights(*shares, *units), together
