"""Rare classes that stop coming. A mean near 0 has too little room to fall for a chart to see."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._arrays import top, xp
from jmmd._hypothesis.columns import Ranks
from jmmd._samples.sample import Sample

_VALUES = 32  # that a column of classes can have, and that are watched in all
_RARE = 0.25  # the charts see a commoner class vanish
_FALL = 0.25  # the part of a class's share that is left under the alternative
_SPARED = 10  # one false alarm in this many may be of an absence


class Classes(NamedTuple):
    """For each class, a CUSUM of the log likelihood ratio for its share having fallen."""

    column: Array
    value: Array
    equal: Array  # whether the class is the rows with that value, or all the others
    gain: Array  # for a row outside it; 0 if it is not watched
    threshold: Array

    def holds(self, rows: Array) -> Array:
        return (rows[:, self.column] == self.value) == self.equal

    def running(self, rows: Array, start: Array) -> Array:
        """Each sum after each row: sum ← max(sum + the row's log ratio, 0), from `start`."""
        steps = jnp.where(self.holds(rows), float(np.log(_FALL)), self.gain)
        totals = jnp.cumsum(steps, axis=0)
        return totals - jnp.minimum(jax.lax.cummin(totals), -start)


def rare_classes(reference: Sample, ranks: Ranks, ranked: Array, false_alarm_rows: int) -> Classes:
    """Each column's cells that are not its median, and the values of columns that have few.

    `ranks` holds `ranked` of the reference's rows.
    """
    ordered, (columns, length) = ranks.ordered, ranks.ordered.shape
    starts = xp.concatenate([xp.ones((columns, 1), bool), ordered[:, 1:] != ordered[:, :-1]], 1)
    starts = starts & xp.isfinite(ordered)
    distinct = starts.sum(axis=1, keepdims=True)
    counts = ranks.ends - xp.arange(length)  # of a value, at the place where it starts
    wanted = starts & (distinct > 2) & (distinct <= _VALUES) & (counts <= _RARE * ranked)
    priority = xp.where(wanted, _VALUES - distinct + counts / ranked, -1).ravel()
    places = top(priority, _VALUES)
    classes = Classes(
        column=xp.concatenate([xp.arange(columns), places // length]).astype(np.int32),
        value=xp.concatenate([ordered[:, ranked // 2], ordered.ravel()[places]]),
        equal=xp.arange(columns + _VALUES) >= columns,
        gain=None,  # type: ignore[arg-type]  # these two follow from the classes' shares
        threshold=None,  # type: ignore[arg-type]
    )
    seen = xp.sum(classes.holds(reference.points), axis=0, where=reference.mask[:, None])
    # Two standard errors down, since the class may have been common in the reference by luck.
    share = xp.maximum(xp.sqrt(seen) - 1, 0) ** 2 / reference.mask.sum()
    chosen = xp.concatenate([xp.ones(columns, bool), priority[places] >= 0])
    share = xp.where(chosen & (share <= _RARE) & (seen >= 8), share, 0).astype(ordered.dtype)
    # A climb starts at a row of the class, and reaches h with a chance of at most exp(-h).
    threshold = xp.log(xp.maximum(_SPARED * false_alarm_rows * share.sum(), 100))
    gain = xp.log1p(-_FALL * share) - xp.log1p(-share)
    return classes._replace(gain=gain, threshold=threshold.astype(gain.dtype))
