"""Steep edges of a density that run across several columns, as that of a simplex does.

Stein's features owe their mean of 0 to wild scores beside such an edge, whose rows are too rare to
be in the sample. For any smooth w, rows with weights w stand for the density times w, whose score
is known too. So the test can take a w that is nearly 0 along the edge.
"""

from typing import NamedTuple

from jax import Array

from jmmd._arrays import at, scan, stop_gradient, xp
from jmmd._designs.selection import subsample
from jmmd._designs.units import kept_rows
from jmmd._devices import Engine
from jmmd._hypothesis.tails import EDGE_ROWS, FEWEST_EDGE_ROWS
from jmmd._numerics import quotient
from jmmd._samples.sample import Sample
from jmmd._scales import sorted_columns

_MOST_EDGES = 4
_ONE_COLUMN = 0.9  # of a score's squared length, past which its edge is that column's own
# An edge's score is so many median deviations out, and so many times as far out as its row.
_WILD, _BEYOND_LINEAR = 6.0, 3.0
_LEAST_WEIGHT, _MOST_HEIGHT = 1e-3, 1e6


class _Edge(NamedTuple):
    point: Array
    normal: Array  # a quarter of the rows have a height under 1 along it. It is 0 for no edge

    def damping(self, points: Array) -> tuple[Array, Array]:
        """Each row's weight, and the gradient of its logarithm."""
        heights = xp.clip((points - self.point) @ self.normal, -_MOST_HEIGHT, _MOST_HEIGHT)
        bottom = heights**2 + 1
        top = xp.where(self.normal.any(), heights**2 + _LEAST_WEIGHT, bottom)
        return top / bottom, (2 * heights * (1 / top - 1 / bottom))[:, None] * self.normal


def without_slanted_edges(engine: Engine, key: Array, scored: Sample) -> Sample:
    """Rows and scores, from `side_by_side`, with weights that are all 1 if there is no edge."""
    edges = _edges_of(subsample(engine, key, [stop_gradient(scored)], EDGE_ROWS))
    points, scores = xp.split(scored.points, 2, axis=1)
    weights = kept_rows(scored).astype(points.dtype)
    for i in range(_MOST_EDGES):
        factor, slope = at(edges, i).damping(points)
        weights, scores = weights * factor, scores + slope
    return scored._replace(points=xp.hstack([points, scores]), weights=weights)


def _edges_of(few: Sample) -> _Edge:
    """A stack of edges. The wildest score that the earlier ones leave points away from the next."""
    (points, scores), size = xp.split(few.points, 2, axis=1), few.mask.sum()

    def in_order(values: Array) -> Array:
        return sorted_columns(few._replace(points=values[:, None]))[:, 0]

    def deviations(values: Array) -> Array:
        distances = abs(values - in_order(values)[size // 2])
        return quotient(distances, in_order(distances)[size // 2])

    ordered = sorted_columns(few._replace(points=points))
    in_spreads = scores * (ordered[size - 1 - size // 4] - ordered[size // 4])

    def next_edge(weights: Array, _: None) -> tuple[Array, _Edge]:
        left = weights[:, None] * quotient(in_spreads, abs(in_spreads).max())
        lengths = xp.sum(left**2, axis=1)
        slanted = (left**2).max(axis=1) < _ONE_COLUMN * lengths
        row = xp.argmax(slanted * lengths)
        heights = (points - points[row]) @ scores[row]
        usual = xp.maximum(_WILD, _BEYOND_LINEAR * deviations(heights)[row])
        is_edge = slanted[row] & (deviations(left @ left[row])[row] > usual)
        normal = quotient(scores[row], in_order(abs(heights))[size // 4])
        edge = _Edge(points[row], xp.where(is_edge & (size >= FEWEST_EDGE_ROWS), normal, 0))
        return weights * edge.damping(points)[0], edge

    return scan(next_edge, few.mask.astype(points.dtype), None, _MOST_EDGES)[1]
