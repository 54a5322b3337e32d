"""Betting on which row of a pair came from x, in rounds of a few pairs.

A bettor has one feature f and one stake s, and multiplies its wealth by 1 + tanh(s (f(x) - f(y))).
Swapping the pair changes the sign of the tanh, so the factor has mean 1. Features are fitted
between rounds, to earlier rounds alone.

Cells come from `in_two`, with the two floats on the last axis. They are only ever compared, so
neither their unit nor their distance from 0 matters.
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp, ndtri

from jmmd import _random
from jmmd._arrays import xp
from jmmd._numerics import cos_and_sin, neighbouring_columns, quotient
from jmmd._pytree import Frozen, default_float

ROUND = 16  # pairs
_RANKED_AMONG = 128  # of the latest rows
_MEMORY = 128  # rounds, over which the differences' means and sizes are averaged
# For differences of size 1. The best stake is about their mean, and each serves with both signs.
_STAKES = np.outer([1, -1], [0.004, 0.015, 0.04, 0.09, 0.18, 0.35, 0.8]).ravel()
_STAKE_SHARES = np.tile([0.02, 0.05, 0.12, 0.27, 0.3, 0.17, 0.07], 2) / 2
_COSINES = np.arange(2, 7)  # the first cosine of a rank is nearly its normal score again
_TAIL = 0.03  # of the ranks, at each end
_BANDWIDTHS = np.array([1.0, 0.5, 0.25])  # in units of the root of the number of columns
_FREQUENCIES = 32  # for each bandwidth
# How a column's wealth is first shared among its features, in the order of `_of_columns`.
_COLUMN_SHARES = np.array([0.36, 0.22, 0.06, 0.05, 0.07, 0.03, 0.03, 0.04, 0.04, 0.05, 0.05])
_POOLED = 2  # the first of those features, the score and its square, are also summed over columns
# How all wealth is first shared among columns, couples of columns and blends of many features.
_SHARES = 0.55, 0.17, 0.28
# This share is paid out over time, so that a difference that starts late still finds wealth.
_RESERVE, _RESERVE_HALVED = 0.2, 32  # the second in rounds


class Bettors(Frozen):
    """Every bettor's wealth between two rounds, and what they have learned.

    Attributes:
        frequencies: Of random features of RBF kernels, on the columns' normal scores.
        latest: The cells of the latest rows of both streams, the newest first.
        mean: Of f(x) - f(y), for each feature that blends are made of.
        square: The mean square of f(x) - f(y), for those features and then for the blends.
        log_wealth: `(stakes, features)`, without the reserve.
    """

    frequencies: Array
    latest: Array
    mean: Array
    square: Array
    log_wealth: Array

    @classmethod
    def new(cls, key: Array, columns: int) -> Self:
        dtype, shape = default_float(), (columns, len(_BANDWIDTHS), _FREQUENCIES)
        draws = np.asarray(1 / _BANDWIDTHS[:, None] / columns**0.5, dtype)
        draws = draws * jax.random.normal(_random.typed(key), shape, dtype)
        features, bettors = _blends(columns).shape[1], len(_shares(columns))
        return cls(
            frequencies=draws.reshape(columns, -1),
            latest=xp.zeros((_RANKED_AMONG, columns, 2), dtype),
            mean=xp.zeros(features, dtype),
            square=xp.ones(features + len(_blends(columns)) + _POOLED, dtype),
            log_wealth=xp.full((len(_STAKES), bettors), np.log(1 - _RESERVE), dtype),
        )

    def played(self, pairs: Array, rounds: Array, paused: Array) -> tuple[Self, Array, Array]:
        """Bet on a round of `(ROUND, 2, columns, 2)` cells, which follows so many `rounds`.

        Returns:
            The bettors after it, and the log of the e-value and of each column's after each pair.
        """
        columns, dtype = len(self.frequencies), self.mean.dtype
        age = rounds.astype(dtype)
        gaps = self._gaps(pairs, jnp.minimum(2 * ROUND * age, _RANKED_AMONG))
        steps = jnp.where(paused, 0, quotient(gaps, jnp.sqrt(self.square)))
        steps = jnp.delete(steps, _waves(columns), axis=1)  # they serve only in blends

        def bet(growth: Array, step: Array) -> tuple[Array, Array]:
            growth *= 1 + jnp.tanh(_STAKES.astype(dtype)[:, None] * step)
            return growth, jnp.sum(growth * relative, axis=0)

        richest = self.log_wealth.max(axis=0)
        relative = _STAKE_SHARES.astype(dtype)[:, None] * jnp.exp(self.log_wealth - richest)
        growth, wealth = jax.lax.scan(bet, jnp.ones_like(relative), steps)
        reserve = _RESERVE * _RESERVE_HALVED / (_RESERVE_HALVED + age)
        by_feature = jnp.logaddexp(richest + jnp.log(wealth), jnp.log(reserve))
        overall = logsumexp(by_feature + np.log(_shares(columns), dtype=dtype), axis=1)
        by_column = by_feature[:, : columns * len(_COLUMN_SHARES)].reshape(ROUND, -1, columns)
        by_column = logsumexp(by_column + np.log(_COLUMN_SHARES, dtype=dtype)[:, None], axis=1)

        paid_out = reserve / (_RESERVE_HALVED + age + 1)
        rate = 1 / jnp.minimum(age + 2, _MEMORY)
        after = self._replace(
            latest=jnp.concatenate([unpaired(pairs), self.latest])[:_RANKED_AMONG],
            mean=self.mean + rate * (gaps.mean(axis=0)[: len(self.mean)] - self.mean),
            square=self.square + rate * (jnp.mean(gaps**2, axis=0) - self.square),
            log_wealth=jnp.logaddexp(self.log_wealth + jnp.log(growth), jnp.log(paid_out)),
        )
        return after, overall, by_column

    def _gaps(self, pairs: Array, known_rows: Array) -> Array:
        """f(x) - f(y) for each pair: of single columns, of couples, of waves, and of blends."""
        columns = len(self.frequencies)
        singles = _of_columns(pairs, self.latest, known_rows)
        scores, (left, right) = singles[:, :, 0], neighbouring_columns(columns)
        features = [
            singles.reshape(ROUND, 2, -1),
            scores[..., left] * scores[..., right],
            abs(scores[..., left] - scores[..., right]),
            *cos_and_sin(scores @ self.frequencies),
        ]
        gaps = jnp.concatenate([feature[:, 0] - feature[:, 1] for feature in features], axis=1)
        # A blend follows the past mean difference of its features, as a kernel's witness does.
        size = jnp.sqrt(self.square[: len(self.mean)])
        directions = _blends(columns) * quotient(self.mean, size)
        directions = quotient(directions, jnp.linalg.norm(directions, axis=1, keepdims=True))
        together = (singles[:, 0, :_POOLED] - singles[:, 1, :_POOLED]).sum(axis=2) / columns**0.5
        return jnp.concatenate([gaps, quotient(gaps, size) @ directions.T, together], axis=1)


def difference(cells: Array, others: Array) -> Array:
    """`cells - others`, where a cell with no second float ties with all that round to it."""
    both_exact = (cells[..., 1] != 0) & (others[..., 1] != 0)
    return cells[..., 0] - others[..., 0] + both_exact * (cells[..., 1] - others[..., 1])


def unpaired(pairs: Array) -> Array:
    """The rows of x and y, in turn."""
    return pairs.reshape(-1, *pairs.shape[2:])


def cell_ranks(pairs: Array, among: Array, count: Array | int) -> tuple[Array, Array]:
    """Each cell's rank among the first `count` rows, between 0 and 1, and how many it ties with."""
    counted = (jnp.arange(len(among)) < count).astype(among.dtype)
    signs = jnp.sign(difference(pairs[:, :, :, None], among.swapaxes(0, 1))) * counted
    return 0.5 + signs.sum(axis=3) / (2 * count + 2), count - abs(signs).sum(axis=3)


def _of_columns(pairs: Array, among: Array, count: Array) -> Array:
    """`(ROUND, 2, features, columns)`: the features of each cell, ranked `among` earlier rows."""
    rank, ties = cell_ranks(pairs, among, count)
    score = ndtri(rank)
    features = [
        score,
        score**2,
        *(cos_and_sin(rank * float(np.pi * waves))[0] for waves in _COSINES),
        rank < _TAIL,
        rank > 1 - _TAIL,
        jnp.log1p(ties),
        jnp.sign(difference(pairs, pairs[:, ::-1])) / 2,  # which still sees in the steepest drift
    ]
    return jnp.stack(features, axis=2, dtype=score.dtype)


def _waves(columns: int) -> slice:
    """Where the random features are, among those of `Bettors._gaps`."""
    start = columns * len(_COLUMN_SHARES) + neighbouring_columns(columns).size
    return slice(start, start + 2 * len(_BANDWIDTHS) * _FREQUENCIES)


def _blends(columns: int) -> np.ndarray:
    """`(blends, features)`: which features each blend is made of.

    There is one for the normal scores, their squares, their products, and each bandwidth's waves.
    """
    of_singles = np.repeat([0, 1] + [-1] * (len(_COLUMN_SHARES) - 2), columns)
    of_couples = np.repeat([2, -1], neighbouring_columns(columns).shape[1])
    of_waves = np.tile(np.repeat(3 + np.arange(len(_BANDWIDTHS)), _FREQUENCIES), 2)
    return np.r_[of_singles, of_couples, of_waves] == np.arange(3 + len(_BANDWIDTHS))[:, None]


def _shares(columns: int) -> np.ndarray:
    """Each feature's share of the first wealth."""
    kinds = (
        np.repeat(_COLUMN_SHARES, columns),
        np.ones(neighbouring_columns(columns).size),
        np.ones(len(_blends(columns)) + _POOLED),
    )
    shares = np.concatenate([s * kind / kind.sum() for s, kind in zip(_SHARES, kinds, strict=True)])
    return shares / shares.sum()
