"""What random signs get wrong in a density's tails: a steep edge, and a few rows far beyond it."""

import math
from collections.abc import Callable

import numpy as np
from jax import Array

from jmmd._arrays import may_be, stop_gradient, xp
from jmmd._designs.selection import subsample
from jmmd._devices import Engine, largest
from jmmd._estimators.stein import evaluated
from jmmd._samples.sample import Sample, namespace
from jmmd._scales import sorted_columns
from jmmd._types import PyTree

EDGE_ROWS, FEWEST_EDGE_ROWS = 1024, 12  # from which edges are judged
# A column's quartiles are so many times as far apart as its outer √n rows: 1.1 for a normal, and up
# to 1.1 √n for a cut one. A normal's score there is about 4 median deviations out.
_CROWDED, _PACKED, _WILD = 2.5, 2.0, 4.0
_STEP, _NODES = 0.03, (0.25, 0.5, 0.75, 1.0)  # of the way to the other rows' mean; of that step
FAR_ROWS_SHARE = 0.01  # of the level, that far rows may add to it


def without_steep_edges(engine: Engine, key: Array, scored: Sample) -> Sample:
    """Rows and scores, from `side_by_side`, with each column that ends steeply on a log scale.

    Where rows crowd against an edge at which the score is wild, as a lognormal's do, Stein's
    features owe their mean of 0 to rows too rare to be in the sample. The log of the distance from
    that edge has an easy tail. Its slope is made 1 at the median, so a bandwidth keeps its meaning.
    """
    (points, scores), fixed = xp.split(scored.points, 2, axis=1), stop_gradient(scored)
    few = subsample(engine, key, [fixed], EDGE_ROWS)
    (few_points, few_scores), size = xp.split(few.points, 2, axis=1), few.mask.sum()

    def in_order(values: Array) -> Array:
        return sorted_columns(few._replace(points=values))

    deviations = abs(few_scores - in_order(few_scores)[size // 2])
    is_wild = few.mask[:, None] & (deviations > _WILD * in_order(deviations)[size // 2])

    def from_edge(sign: int) -> tuple[Array, Array, Array]:
        """Whether the low or high edge is steep; if so, each row's and the median's distance."""
        values, ordered = sign * points, in_order(sign * few_points)
        outer = xp.sqrt(size).astype(int)
        quartiles = ordered[size - 1 - size // 4] - ordered[size // 4]
        wild = xp.any(is_wild & (sign * few_points <= ordered[outer]), axis=0)
        crowding = xp.where(wild, _CROWDED, _PACKED * outer)
        steep = (quartiles > crowding * (ordered[outer] - ordered[0])) & (size >= FEWEST_EDGE_ROWS)
        least = -largest(engine, -values)
        gap = -largest(engine, xp.where(values > least, least - values, -np.inf))
        distances = (xp.where(steep, v - least + gap, 1) for v in (values, ordered[size // 2]))
        return steep.astype(points.dtype), *distances

    (low, above, middle_above), (high, below, middle_below) = from_edge(1), from_edge(-1)
    plain = low + high == 0
    slope = plain + low / above + high / below
    unit = plain + low / middle_above + high / middle_below
    logs = (low * xp.log(above / middle_above) - high * xp.log(below / middle_below)) / unit
    scores = (scores + low / above - high / below) * (unit / slope)
    return scored._replace(points=xp.hstack([xp.where(plain, points, logs), scores]))


def far_row_evidence(score: Callable[[PyTree], PyTree], x: Sample, scores: Array) -> Array:
    """For each row, the log of an e-value, in the place of the column that gives most of it.

    Move a row a step towards the mean of the others. The ratio of the densities there and here,
    times the step's Jacobian, has a mean of at most 1 if the row is from the density. The log of
    that ratio is the score's integral along the step, which is bounded here by its least value at
    a few nodes. A row along whose step the score is rough gives no evidence.
    """
    points, scores = stop_gradient((x.points, scores))
    module = namespace(points, scores, x.mask)
    kept = module.ones((len(points), 1), bool) if x.mask is None else x.mask[:, None]
    rows, scores = (module.where(kept, v.reshape(len(v), -1), 0) for v in (points, scores))
    steps = kept * _STEP * ((rows.sum(axis=0) - rows) / module.maximum(kept.sum() - 1, 1) - rows)
    shares = scores * steps
    slopes = [shares.sum(axis=1)]
    if may_be(slopes[0].max() > -math.log(FAR_ROWS_SHARE)):  # if not, none can matter
        for node in _NODES:
            moved = x._replace(points=points + node * steps.reshape(points.shape))
            slopes.append((evaluated(score, moved).reshape(steps.shape) * steps).sum(axis=1))
    least, most = module.stack(slopes).min(axis=0), module.stack(slopes).max(axis=0)
    log_ratio = module.where(most < 2 * slopes[0], least, -np.inf)
    evidence = log_ratio[:, None] + rows.shape[1] * math.log1p(-_STEP)
    return module.where(shares == shares.max(axis=1, keepdims=True), evidence, -np.inf)
