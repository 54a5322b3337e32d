"""Watching the pairs of a sequential test for signs that swapping them would not be fair.

Both watches must bear a look after every round, and the one for series must pass over a drift that
the streams share. A check of one whole sample, such as `order.likeness`, does neither.
"""

import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from jmmd._arrays import xp
from jmmd._numerics import quotient
from jmmd._pytree import Frozen, default_float
from jmmd._streaming.bets import ROUND, cell_ranks, difference, unpaired

_SERIES_STAKES = np.array([0.5, 1.0, 2.0])  # in standard errors of a round's correlation
_SERIES_SHARES = np.array([[0.8], [0.2]])  # of the cells, and of their distances from the middle
_SERIES_SUSPECTED, _SERIES_SHOWN = math.log(2), math.log(1e5)  # e-values
_SERIES_FLOOR = math.log(1e-3)  # so that dependence that starts late is still found
_DRIFT_RATE = 1 / 8  # of the recent mean, for each round
_DRIFT_ODDS = 100  # the least odds against seeing a drift by chance
_LEAST_VARIANCE = 0.003  # of a rank, so that a rare value does not pass for a drift


class Doubts(Frozen):
    """Evidence that the streams are series, and that they drift.

    Attributes:
        log_wealth: Of bets that x - y is like the x - y before it: `(stakes, 2, columns)`, for
            the cells and for their distances from the middle.
        is_series: Whether those bets have ever shown it.
        first_rows: The cells of the first round, among which later ones are ranked.
        levels: `(4, 2, columns)`. Three means of those ranks: of recent rounds, of all with weights
            that grow with time, and of all alike. Then their variance within a round.
        drifts: Whether either of the first two means is clearly apart from the third.
    """

    log_wealth: Array
    is_series: Array
    first_rows: Array
    levels: Array
    drifts: Array

    @classmethod
    def new(cls, columns: int) -> Self:
        dtype, no = default_float(), xp.zeros((), bool)
        wealth = xp.zeros((len(_SERIES_STAKES), 2, columns), dtype)
        rows, levels = xp.zeros((2 * ROUND, columns, 2), dtype), xp.zeros((4, 2, columns), dtype)
        return cls(log_wealth=wealth, is_series=no, first_rows=rows, levels=levels, drifts=no)

    @property
    def suspects_series(self) -> Array:
        """Whether bets should pause: on a series they would often win before it was shown."""
        return _log_evalue(self.log_wealth) > _SERIES_SUSPECTED

    def after(self, pairs: Array, rounds: Array) -> Self:
        """The doubts after one more round, which follows so many `rounds`."""
        sizes = abs(cell_ranks(pairs, unpaired(pairs), 2 * ROUND)[0] - 0.5)
        gaps = jnp.stack([difference(pairs[:, 0], pairs[:, 1]), sizes[:, 0] - sizes[:, 1]], axis=1)
        stakes = _SERIES_STAKES.astype(gaps.dtype)[:, None, None]
        log_wealth = self.log_wealth + stakes * _likeness(gaps) - stakes**2 / 2

        first_rows = jnp.where(rounds == 0, unpaired(pairs), self.first_rows)
        rank = cell_ranks(pairs, first_rows, 2 * ROUND)[0]
        pooled = jnp.stack([rank, abs(rank - 0.5)], axis=2).mean(axis=1)  # blind to a swap
        n = (rounds + 1).astype(gaps.dtype)
        rates = jnp.stack([jnp.maximum(1 / n, _DRIFT_RATE), 2 / (n + 1), 1 / n, 1 / n])
        latest = jnp.stack([*[pooled.mean(axis=0)] * 3, pooled.var(axis=0, ddof=1)])
        levels = self.levels + rates[:, None, None] * (latest - self.levels)
        squares = (levels[:2] - levels[2]) ** 2 * ROUND / (levels[3] + _LEAST_VARIANCE)
        by_chance = jnp.stack([_DRIFT_RATE / (2 - _DRIFT_RATE), 1 / (3 * n)])[:, None, None]
        return self._replace(
            log_wealth=jnp.maximum(log_wealth, _SERIES_FLOOR),
            is_series=self.is_series | (_log_evalue(log_wealth) > _SERIES_SHOWN),
            first_rows=first_rows,
            levels=levels,
            drifts=jnp.any(squares > by_chance * 2 * math.log(_DRIFT_ODDS * squares.size)),
        )


def _likeness(values: Array) -> Array:
    """The correlation of each rank with the next, in standard errors of a random order.

    It is measured from the round's own mean, so a true difference between the streams adds nothing.
    """
    centred = jnp.sum(values[:, None] > values, axis=1, dtype=values.dtype)
    centred -= jnp.sum(values[:, None] < values, axis=1, dtype=values.dtype)
    products, squares = jnp.sum(centred[1:] * centred[:-1], axis=0), jnp.sum(centred**2, axis=0)
    return quotient(products + squares / ROUND, squares) * (ROUND + 2) ** 0.5


def _log_evalue(log_wealth: Array) -> Array:
    shares = _SERIES_SHARES / log_wealth[:, 0].size
    return logsumexp(log_wealth + np.log(shares, dtype=log_wealth.dtype))
