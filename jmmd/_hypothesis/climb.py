"""Every labelling's own ascent in one bandwidth per column, at the cost of a few sums.

On normal scores, an RBF kernel is a sum over products of polynomials in the columns (Mehler's
formula). With r_j = how narrow column j's bandwidth is, between 0 and 1, a term of degree k in
column j has weight r_j^k. Keeping single columns and products of two scores, with cosines for the
higher degrees, leaves

    proxy(r) = Σ weight (z² - 1) / sqrt(Σ weight²)

in which only the z-scores depend on the labelling. They are computed once.

The series is short of two things that narrow bandwidths see. Across correlated columns they see a
column move against its neighbours, and within one column they see repeated values.
"""

import numpy as np
from jax import Array

from jmmd._arrays import scan, xp
from jmmd._hypothesis.members import ColumnScores, precision_of

# Long climbs win on changes in a few columns, and lose on changes spread over many.
_STOPS = 0, 3, 12
_CORRELATED = 1.25  # a column's variance, over what the other columns leave of it


def beyond_the_series(scores: ColumnScores, rows: Array) -> Array:
    """Each labelling's largest squared z-score against the neighbours, of residuals, of ties."""
    squared, z = scores.squared, scores.location
    precision = precision_of(scores, rows)
    diagonal = xp.diag(precision)[:, None]
    against = (precision @ z) ** 2 / diagonal * (diagonal > _CORRELATED)
    kinds = against[:, None], squared.residuals, xp.concatenate([squared.ties, squared.repeats], 1)
    return xp.stack([kind.max(axis=(0, 1)) for kind in kinds])


def climbed(scores: ColumnScores) -> Array:
    """The proxy of each labelling after each of `_STOPS` steps from the same start."""
    smooth = scores.squared.smooth
    first, second = scores.pairs
    # The third feature, a cosine, is nearly the square again.
    singles = xp.concatenate([smooth[:, :2], smooth[:, 3:]], axis=1) - 1
    products = scores.squared.pairs - 1
    columns, count, labellings = singles.shape
    degrees = np.arange(1, count + 1, dtype=singles.dtype)[:, None]
    column = xp.arange(columns)[:, None]
    in_pair = ((column == first) | (column == second)).astype(singles.dtype)

    def step(logit: Array, _: None) -> tuple[Array, Array]:
        r = 1 / (1 + xp.exp(-logit))
        alone = xp.cumprod(xp.broadcast_to(r[:, None], singles.shape), axis=1)
        paired = r[first] * r[second]
        total = xp.sum(alone * singles, axis=(0, 1)) + xp.sum(paired * products, axis=0)
        norm = xp.sum(alone**2, axis=(0, 1)) + xp.sum(paired**2, axis=0)
        slope = xp.sum(degrees * alone * (singles - total / norm * alone), axis=1)
        slope = (1 - r) * (slope + in_pair @ (paired * (products - total / norm * paired)))
        steepest = abs(slope).max(axis=0)
        return logit + slope / xp.where(steepest > 0, steepest, 1), total / xp.sqrt(norm)

    start = xp.full((columns, labellings), -np.log(columns + 1), singles.dtype)
    _, proxies = scan(step, start, None, _STOPS[-1] + 1)
    return proxies[np.array(_STOPS)]
