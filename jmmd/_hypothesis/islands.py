"""Small clusters of the pooled rows with empty space round them, and whether a sample lacks one.

A kernel's sum over all pairs drowns the loss of one such island in the noise of the others.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import least_of_rows, may_be, top, xp
from jmmd._designs.bundles import Pool
from jmmd._designs.restricted import Restricted
from jmmd._devices import Engine
from jmmd._engine.projection import Features
from jmmd._hypothesis.columns import Subsample
from jmmd._hypothesis.statistics import labelled_sums
from jmmd._samples.buckets import extended, padded_width

_MOST_ISLANDS = 128
_CANDIDATES = 512  # rows that are tried as centres
_FEWEST_ROWS, _MOST_ROWS = 5, 96  # of the subsample, in one island
_CLARITY = 4.0, 20.0  # the least that counts, and that of an island which is beyond doubt
_ROUNDING = 1e-5  # of a squared distance, as a share of the centre's squared norm
# The share of its rows that an island keeps in one sample, and the log of its odds beforehand.
_LOSSES = (0.001, 0.0), (0.2, -5.0)
_LEAST_EVIDENCE = 4.0  # lesser values are tied, so that this member seldom spends any of the level


class Islands(NamedTuple):
    """Balls, as a map from rows to whether they lie in each."""

    centres: Array
    squared_radii: Array

    def __call__(self, rows: Array) -> Array:
        squared = _squared_distances(rows, self.centres)
        return (squared < self.squared_radii).astype(rows.dtype)


def loss_of_island(engine: Engine, pool: Pool, head: Subsample) -> Array:
    """Under each labelling, the highest log odds that one sample has lost an island."""
    design, dtype = pool.design, head.rows.dtype
    islands, clarity = _islands_among(head.rows, head.size)
    if not may_be(clarity.any()):
        return xp.full(design.columns - 1, _LEAST_EVIDENCE, dtype)
    width = padded_width(head.rows.shape[1])
    islands = islands._replace(centres=extended(islands.centres, width, 1))
    features = Features(Partial(Islands.__call__, islands), xp.zeros(_MOST_ISLANDS, dtype))
    sums, _ = labelled_sums(engine, pool, features, extended(pool.rows.points, width, 1))
    excess, rows = sums[:, :-1], sums[:, -1:]  # the first is of x's rows over their share
    doubt = (_CLARITY[1] - clarity)[:, None] / 3
    if isinstance(design, Restricted):
        excess = excess - excess.mean(axis=1, keepdims=True)

    def log_odds(share: Array, held: Array, kept: float) -> Array:
        """For the sample that has this `share` of all rows, and so many `held` in each island."""
        return held * math.log(kept) - rows * xp.log1p((kept - 1) * share)

    shares = (design.m / design.size, excess), (design.n / design.size, -excess)
    evidence = [
        log_odds(share, share * rows + more, kept) + prior - doubt
        for share, more in shares
        for kept, prior in _LOSSES
    ]
    return functools.reduce(xp.maximum, evidence).max(axis=0, initial=_LEAST_EVIDENCE)


def _islands_among(rows: Array, size: Array) -> tuple[Islands, Array]:
    """The clearest islands among the first `size` rows, and their clarity, which is 0 if unused.

    A ball of k rows has the clarity k log(R² / r²), if its last row is at r and the next at R.
    Among evenly spread rows of two columns, a clarity of c has the chance exp(-c). In one column
    it is halved, to keep that so.
    """
    real = xp.arange(len(rows)) < size
    centres, counts = rows[:_CANDIDATES], np.arange(1, min(_MOST_ROWS + 1, len(rows)))
    squared = xp.where(real, _squared_distances(centres, rows), np.inf)
    nearest = least_of_rows(squared, len(counts) + 1)
    nearest = xp.maximum(nearest, _ROUNDING * (1 + xp.sum(centres**2, axis=1, keepdims=True)))
    inner, outer = nearest[:, :-1], nearest[:, 1:]
    usable = (counts >= _FEWEST_ROWS) & (counts < size) & real[: len(centres), None]
    powers = (counts * min(rows.shape[1] / 2, 1)).astype(rows.dtype)
    clarities = xp.where(usable, xp.minimum(powers * xp.log(outer / inner), _CLARITY[1]), 0)
    best = (clarities**2 / powers).argmax(axis=1)[:, None]  # one island sooner than a group of them
    clarity = xp.take_along_axis(clarities, best, axis=1)[:, 0]
    radii = xp.take_along_axis((inner + outer) / 2, best, axis=1)
    # Most rows of an island find it, and only the one that sees it most clearly is kept.
    clearest = xp.where(squared[:, : len(centres)] < radii, clarity, 0).argmax(axis=1)
    kept = (clearest == xp.arange(len(centres))) & (clarity > _CLARITY[0])
    clarity, radii = kept * clarity, xp.where(kept, radii[:, 0], -np.inf)
    chosen = top(clarity, min(_MOST_ISLANDS, len(centres)))
    radii = extended(radii[chosen], _MOST_ISLANDS, 0, -np.inf)
    islands = Islands(extended(centres[chosen], _MOST_ISLANDS), radii)
    return islands, extended(clarity[chosen], _MOST_ISLANDS)


def _squared_distances(a: Array, b: Array) -> Array:
    return xp.sum(a**2, axis=1)[:, None] + xp.sum(b**2, axis=1) - 2 * a @ b.T
