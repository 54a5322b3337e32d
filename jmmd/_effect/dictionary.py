"""Simple features of scaled columns, from which a witness picks a few."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd._arrays import each, xp
from jmmd._hypothesis.columns import Subsample, closest_pairs, regression
from jmmd._samples.buckets import extended

_STEPS, _STEP_BUDGET = 24, 8192  # for each column, and for all of them
_MAX_PAIRS = 512
_CLIP = 4.0  # spreads


class Dictionary(NamedTuple):
    """Each column's steps, its value and its square, and products of two columns."""

    knots: Array  # (columns, steps); infinite where a step would repeat another
    smooth: Array  # whether a column has more than two values
    pairs: Array

    def __call__(self, rows: Array) -> Array:
        clipped = xp.clip(rows, -_CLIP, _CLIP)
        parts = [
            (rows[..., None] > self.knots).reshape(len(rows), -1),
            self.smooth * clipped,
            self.smooth * clipped**2,
            clipped[:, self.pairs[0]] * clipped[:, self.pairs[1]],
        ]
        return xp.concatenate(parts, axis=1, dtype=rows.dtype)

    @property
    def size(self) -> int:
        return self.knots.size + 2 * len(self.knots) + self.pairs.shape[1]


def dictionary(head: Subsample, width: int) -> Dictionary:
    """The features of rows padded to `width`. A third of the knots are even, the rest quantiles."""
    columns, size = head.rows.shape[1], head.size
    third = max(min(_STEPS, _STEP_BUDGET // columns) // 3, 1)
    shares = 1 / (1 + np.exp(np.linspace(4, -4, 2 * third + 2)[1:-1]))

    def of_column(ordered: Array) -> tuple[Array, Array]:
        low, high = ordered[size // 200], ordered[size - 1 - size // 200]
        even = low + (high - low) * np.linspace(0, 1, third + 2, dtype=ordered.dtype)[1:-1]
        knots = ordered[(size * shares).astype(int)]
        # A value that two quantiles share is common, and gets a step on either side.
        knots = xp.where(knots == xp.roll(knots, -1), knots - 1e-5 * (1 + abs(knots)), knots)
        knots = xp.sort(xp.concatenate([knots, even]))
        ranks = xp.searchsorted(ordered, knots, "right")
        useful = (xp.diff(ranks, prepend=0) > 0) & (ranks < size)
        rises = xp.sum((ordered[1:] > ordered[:-1]) & (xp.arange(1, len(ordered)) < size))
        return xp.where(useful, knots, np.inf), (rises > 1) | ~xp.any(useful)

    ordered = xp.where((xp.arange(len(head.rows)) < size)[:, None], head.ordered, np.inf)
    knots, smooth = each(of_column, ordered.T)
    pairs = closest_pairs(regression(xp.clip(head.rows, -_CLIP, _CLIP), size)[1], _MAX_PAIRS)
    # A padded pair is of a padded column, and so always 0.
    pairs = extended(pairs, min(width * (width - 1) // 2, _MAX_PAIRS), 1, width - 1)
    return Dictionary(extended(knots, width, fill=np.inf), extended(smooth, width), pairs)
