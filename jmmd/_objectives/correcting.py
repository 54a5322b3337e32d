"""Weights under which a sampler's draws fit their density, and the space in which to thin them.

Every device holds all the rows here.
"""

from jax import Array

from jmmd._arrays import scan, xp
from jmmd._estimators.stein import stein_features
from jmmd._numerics import neighbouring_columns, quotient, safe_sqrt
from jmmd._objectives.tilting import tilted

_ROUNDS = 4  # each sees a narrower range, once the last has put aside rows of a warm-up
_LEAST_VARIANCE = 1e-6  # along any axis, of standardised columns


def corrected(weights: Array, points: Array, scores: Array) -> Array:
    """The nearest weights under which Stein's features have their mean of 0.

    The features have that mean within each mode, so modes keep their shares. Exact draws nearly
    have it already, and keep their weights.
    """
    pairs = neighbouring_columns(points.shape[1])

    def improve(weights: Array, _: None) -> tuple[Array, None]:
        features = stein_features(*whitened(weights, points, scores), 1, pairs)
        features = xp.where(weights[:, None] > 0, features, 0)
        return tilted(weights, quotient(features, _root_mean_square(weights, features))), None

    return scan(improve, weights, None, _ROUNDS)[0]


def whitened(weights: Array, points: Array, scores: Array) -> tuple[Array, Array]:
    """Rows with a weighted mean of 0 and a covariance of 1, and the scores that go with them."""
    points = points - points[weights.argmax()]  # so that a constant column gives exact zeros
    points = points - weights @ points
    spreads = _root_mean_square(weights, points)
    points = quotient(points, spreads)
    _, lengths, axes = xp.linalg.svd(xp.sqrt(weights)[:, None] * points, full_matrices=False)
    # The shortest axes of few rows are short by chance.
    lengths = xp.sqrt(lengths**2 + _LEAST_VARIANCE + (len(spreads) * weights @ weights) ** 2)
    return (points @ axes.T / lengths) @ axes, ((scores * spreads) @ axes.T * lengths) @ axes


def _root_mean_square(weights: Array, columns: Array) -> Array:
    terms = xp.sqrt(weights)[:, None] * columns
    largest = abs(terms).max(axis=0)
    return largest * safe_sqrt(xp.sum(quotient(terms, largest) ** 2, axis=0))
