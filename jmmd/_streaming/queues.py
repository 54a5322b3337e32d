"""The rows of one stream that wait for partners from the other."""

import math
from typing import Self

import numpy as np
from jax import Array

from jmmd._arrays import add_by, each, xp
from jmmd._numerics import choose, mid_ranks, quotient
from jmmd._pytree import Frozen, default_float

_ROOM = 1024  # rows that can wait
_TREND_ODDS = 20  # the least odds against seeing a trend by chance
_LAST = 2**31 - 1  # at which counting stops


class Queue(Frozen):
    """The cells of the `waiting` rows, the oldest first, and how many rows were `dropped`."""

    cells: Array
    waiting: Array
    dropped: Array

    @classmethod
    def new(cls, columns: int) -> Self:
        none = xp.zeros((), np.int32)
        return cls(xp.zeros((_ROOM, columns, 2), default_float()), none, none)

    def served(self, batch: Array, kept: Array, count: Array, most: int) -> tuple[Array, Self]:
        """Choose `count` rows, in order and padded to `most`, and let the others wait.

        They are evenly spaced among the batch's `kept` rows. If those are too few, the rows that
        have waited least come before them. The choice never looks at a row's values.
        """
        cells, arrived = xp.concatenate([self.cells, batch]), kept.sum(dtype=np.int32)
        present = xp.concatenate([xp.arange(_ROOM) < self.waiting, kept])
        turns, spare = xp.arange(most), xp.maximum(arrived - count, 0)
        stride = spare.astype(np.float32) / xp.maximum(count, 1).astype(np.float32)
        skipped = xp.minimum(((turns.astype(np.float32) + 0.5) * stride).astype(np.int32), spare)
        first = self.waiting - xp.maximum(count - arrived, 0)
        chosen = _places(present, first + turns + skipped)
        left = present & (add_by((turns < count).astype(np.int32), chosen, len(cells)) == 0)
        number = self.waiting + arrived - count
        excess = xp.maximum(number - _ROOM, 0)
        staying = cells[_places(left, excess + xp.arange(_ROOM))]
        staying = choose(xp.arange(_ROOM) < number, staying, cells.dtype.type(0))
        return cells[chosen], self._replace(cells=staying, waiting=number)._without(excess)

    def has_trend(self) -> Array:
        """Whether some column's ranks rise or fall along the waiting rows, more than by chance."""
        present = xp.arange(_ROOM) < self.waiting
        values = (self.cells - self.cells[0]).sum(axis=2)
        ranks = present * each(lambda column: mid_ranks(column, present), values.T)
        times = present * (xp.arange(_ROOM) - (self.waiting - 1) / 2)
        squares = self.waiting * quotient((ranks @ times) ** 2, (ranks**2).sum(1) * (times @ times))
        return squares.max() > 2 * math.log(_TREND_ODDS * len(ranks))

    def emptied_if(self, flag: Array) -> Self:
        return self._without(flag * self.waiting)

    def _without(self, count: Array) -> Self:
        dropped = self.dropped + xp.minimum(count, _LAST - self.dropped)
        return self._replace(waiting=self.waiting - count, dropped=dropped)


def _places(flags: Array, numbers: Array) -> Array:
    """Where the flag with each of these numbers is, counting those that are set from 0."""
    return xp.take(xp.argsort(~flags, stable=True), numbers, mode="clip")
