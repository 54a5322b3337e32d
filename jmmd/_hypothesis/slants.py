"""Steep edges of a density that run across several columns, as that of a simplex does.

Stein's features owe their mean of 0 to wild scores beside such an edge, whose rows are too rare to
be in the sample. For any smooth w, rows with weights w stand for the density times w, whose score
is known too. So the test can take a w that is nearly 0 along the edge.
"""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd._arrays import scan, stop_gradient, top, xp
from jmmd._checks import require
from jmmd._designs.selection import subsample
from jmmd._designs.units import kept_rows
from jmmd._devices import Engine
from jmmd._hypothesis.tails import EDGE_ROWS, FEWEST_EDGE_ROWS
from jmmd._numerics import quotient
from jmmd._samples.sample import Sample
from jmmd._scales import sorted_columns

_MOST_EDGES = 8
_ONE_COLUMN = 0.9  # of a score's squared length, past which its edge is that column's own
# An edge's score is so many median deviations out, and so many times as far out as its row.
_WILD, _BEYOND_LINEAR = 6.0, 3.0
_LEAST_WEIGHT, _MOST_HEIGHT = 1e-3, 1e6
_NEAR = 2.0  # interquartile ranges in each column, within which rows keep much of their weight
# Rows crowd against an edge if the top tenth of their heights starts so many times as far from the
# median as the lowest is, and the scores' squared lengths are so many times as large down there.
_LOPSIDED, _STEEPER = 3.0, 4.0


class _Edge(NamedTuple):
    point: Array
    normal: Array  # half of the rows have a height under 1 along it. It is 0 for no edge

    def damping(self, points: Array) -> tuple[Array, Array]:
        """Each row's weight, and the gradient of its logarithm."""
        heights = xp.clip((points - self.point) @ self.normal, -_MOST_HEIGHT, _MOST_HEIGHT)
        bottom = heights**2 + 1
        top = xp.where(self.normal.any(), heights**2 + _LEAST_WEIGHT, bottom)
        return top / bottom, (2 * heights * (1 / top - 1 / bottom))[:, None] * self.normal


def without_slanted_edges(engine: Engine, key: Array, scored: Sample) -> Sample:
    """Rows and scores, from `side_by_side`, with weights that are all 1 if there is no edge."""
    few = subsample(engine, key, [stop_gradient(scored)], EDGE_ROWS)
    centre, spread = _centre_and_spread(few)
    edges = _edges_of(few, spread)
    points, scores = xp.split(scored.points, 2, axis=1)

    # An edge's plane is known only roughly, and misses the edge most at rows that lie far out.
    inverse = edges.normal.any() * quotient(1, _NEAR * len(spread) ** 0.5 * spread)
    offsets = xp.clip((points - centre) * inverse, -_MOST_HEIGHT, _MOST_HEIGHT)
    nearness = 1 / (1 + xp.sum(offsets**2, axis=1))
    weights = kept_rows(scored) * nearness**2
    scores = scores - 4 * nearness[:, None] * offsets * inverse

    def damp(state: tuple[Array, Array], edge: _Edge) -> tuple[tuple[Array, Array], None]:
        factor, slope = edge.damping(points)
        return (state[0] * factor, state[1] + slope), None

    (weights, scores), _ = scan(damp, (weights, scores), edges, _MOST_EDGES)
    return scored._replace(points=xp.hstack([points, scores]), weights=weights)


def require_no_crowded_edge(engine: Engine, key: Array, scored: Sample) -> Array:
    """Refuse rows that still crowd against an edge, along any of the largest scores.

    So few rows then lie on the edge's slope that its plane cannot be found, and the scores' mean
    seems far from 0 even if the rows fit.
    """
    few = subsample(engine, key, [stop_gradient(scored)], EDGE_ROWS)
    (points, scores), size = xp.split(few.points, 2, axis=1), few.mask.sum()
    centre, spread = _centre_and_spread(few)
    in_spreads = few.mask[:, None] * scores * spread
    lengths = xp.sum(quotient(in_spreads, abs(in_spreads).max()) ** 2, axis=1)
    directions = scores[top(lengths, min(_MOST_EDGES, len(lengths)))]
    heights = (points - centre) @ xp.concatenate([directions, -directions]).T
    ordered = sorted_columns(few._replace(points=heights))
    low, lower, middle, upper, high = (ordered[size * part // 20] for part in (0, 5, 10, 15, 18))

    def mean_log_length(among: Array) -> Array:
        logs = xp.log(lengths + np.finfo(lengths.dtype).tiny)[:, None]
        among = among & few.mask[:, None]
        return xp.sum(logs * among, axis=0) / among.sum(axis=0)

    steeper = mean_log_length(heights <= lower) - mean_log_length(heights >= upper)
    lopsided = (high - middle > _LOPSIDED * (middle - low)) & (middle > low)
    return require(
        ~xp.any(lopsided & (steeper > math.log(_STEEPER))) | (size < FEWEST_EDGE_ROWS),
        "The rows crowd against a steep edge that runs across several columns, where this test "
        "would raise false alarms. Test in coordinates in which the density has no edge, such as "
        "the logs of the quantities that must be positive.",
    )


def _centre_and_spread(few: Sample) -> tuple[Array, Array]:
    """The median and the interquartile range of each column of the points."""
    ordered = sorted_columns(few._replace(points=xp.split(few.points, 2, axis=1)[0]))
    size = few.mask.sum()
    return ordered[size // 2], ordered[size - 1 - size // 4] - ordered[size // 4]


def _edges_of(few: Sample, spread: Array) -> _Edge:
    """A stack of edges. The wildest score that the earlier ones leave points away from the next."""
    (points, scores), size = xp.split(few.points, 2, axis=1), few.mask.sum()

    def in_order(values: Array) -> Array:
        return sorted_columns(few._replace(points=values[:, None]))[:, 0]

    def deviations(values: Array) -> Array:
        distances = abs(values - in_order(values)[size // 2])
        return quotient(distances, in_order(distances)[size // 2])

    in_spreads = scores * spread

    def next_edge(weights: Array, _: None) -> tuple[Array, _Edge]:
        left = weights[:, None] * quotient(in_spreads, abs(in_spreads).max())
        lengths = xp.sum(left**2, axis=1)
        slanted = (left**2).max(axis=1) < _ONE_COLUMN * lengths
        row = xp.argmax(slanted * lengths)
        heights = (points - points[row]) @ scores[row]
        usual = xp.maximum(_WILD, _BEYOND_LINEAR * deviations(heights)[row])
        is_edge = slanted[row] & (deviations(left @ left[row])[row] > usual)
        normal = quotient(scores[row], in_order(abs(heights))[size // 2])
        edge = _Edge(points[row], xp.where(is_edge & (size >= FEWEST_EDGE_ROWS), normal, 0))
        return weights * edge.damping(points)[0], edge

    return scan(next_edge, few.mask.astype(points.dtype), None, _MOST_EDGES)[1]
