"""A two-sample test that may be looked at any time."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jmmd._arrays import (
    any_in_batch,
    at_most,
    cond,
    for_xp,
    is_addressable,
    jax_settings,
    may_be,
    scan,
    xp,
)
from jmmd._checks import check_count, check_key, keyed
from jmmd._hypothesis.members import check_columns
from jmmd._hypothesis.results import TestResult
from jmmd._numerics import choose
from jmmd._pytree import STATIC, Frozen, default_float
from jmmd._samples.buckets import extended
from jmmd._samples.precision import to_device_precision
from jmmd._samples.sample import Sample, SampleLike, mask_of
from jmmd._samples.validate import Names
from jmmd._streaming.batches import agreed_names, checked_rows, in_two, with_names
from jmmd._streaming.bets import ROUND, Bettors
from jmmd._streaming.doubts import Doubts
from jmmd._streaming.queues import Queue

_MOST_ROUNDS = 2**31 // ROUND - 1  # at which counting stops
_FEW_WAITED = 32  # rows that are paired at once, and lie too close in time for a drift to matter
_GROWING = np.log(10), np.log(1000)  # e-values between which a false alarm would be in the making


class SequentialTestResult(Frozen):
    """The evidence so far in a `sequential_test`.

    Attributes:
        evalue: The wealth of the bets now, which starts at 1 and has mean 1 if the streams are
            alike. It stops at 1e37. NaN if the last batch was traced and bad, and was passed over.
        pvalue: 1 over the highest e-value so far. It is valid whenever you look or stop. It is NaN
            for good once traced batches have given cause for a refusal.
        pairs: How many pairs of rows have been compared.
        feature_evalues: An e-value for each column's own distribution. To name columns with a 5%
            chance of any mistake, take those above 20 times the number of columns.
        waiting: How many rows of x and of y wait for a partner.
        dropped: How many rows of x and of y waited, and will never be compared.
    """

    evalue: Array
    pvalue: Array
    pairs: Array
    feature_evalues: Array
    waiting: Array
    dropped: Array

    reject = TestResult.reject


class Game(Frozen):
    """The bets on all whole rounds, and the evidence up to the last pair."""

    bettors: Bettors
    doubts: Doubts
    rounds: Array
    log_evalue: Array
    log_peak: Array
    log_feature_evalues: Array


class SequentialTest(Frozen):
    """The state that `sequential_test` makes: a pytree whose methods return a new one."""

    _game: Game
    _queues: tuple[Queue, Queue]
    _open_round: Array  # the pairs of the round that is not yet whole
    _open_pairs: Array  # how many those are
    _passed_over: Array  # whether the last batch was traced and bad
    _refused: Array  # whether the streams have proved unfit for this test
    _columns: Names = dataclasses.field(default=None, metadata=STATIC)

    @jax_settings()
    def update(self, x: SampleLike = None, y: SampleLike = None) -> Self:
        """The test after more `(rows, dim)` of either stream or both, in the order of arrival.

        Batches of one length are paired row by row. Otherwise they are taken to cover the same
        period, and the longer one gives evenly spaced rows. Its other rows wait, and rows that
        come with no partner are paired with the latest of those. The latest 1024 can wait. While
        the streams are seen to drift, rows that a pairing leaves over are dropped.

        Raises:
            ValueError: If a batch is bad, if the streams prove to be series, or if a drift could
                pass for a difference because many rows waited. Under a transformation the first
                is passed over, and the other two make the result NaN.
        """
        if x is None and y is None:
            raise ValueError("update got no rows. Give x, y or both.")
        test, columns, batches = for_xp(self), self._columns, []
        for name, batch in (("x", x), ("y", y)):
            sample = checked_rows(name, batch, self._open_round.shape[2])
            columns = agreed_names(name, sample._columns, columns)
            batches.append(_cells(name, sample, self._open_round.dtype))
        test = test._with(batches)
        test._check_fair()
        return with_names(test, columns)

    @jax_settings()
    def result(self) -> SequentialTestResult:
        """The evidence so far. Look as often as you like, and stop whenever you like."""
        return _result(self._replace(_columns=None))

    def _with(self, batches: list[tuple[Array, Array]]) -> Self:
        """The test after a batch of `_cells` of x and one of y."""
        sound = xp.all(xp.stack([xp.isfinite(cells).all() for cells, _ in batches]))
        batches = [(xp.where(sound, cells, 0), kept & sound) for cells, kept in batches]
        sides = list(zip(self._queues, batches, strict=True))
        arrived = xp.stack([kept.sum(dtype=np.int32) for _, kept in batches])
        ready = arrived + xp.stack([queue.waiting for queue in self._queues])
        count = ready.min()  # of the pairs that can be made
        most = max(len(kept) for _, kept in batches)
        rows, queues = zip(*(q.served(*batch, count, most) for q, batch in sides), strict=True)
        test = self._played(xp.stack(rows, axis=1), count)

        # Rows that waited are older than their partners, which matters only in a drift.
        drifts = test._game.doubts.drifts & (count > 0)
        lagged = (count - arrived.min() > _FEW_WAITED) & (ready[0] != ready[1])
        before, after = self._game.log_peak, test._game.log_peak
        growing = (after > xp.maximum(before, _GROWING[0])) & (before < _GROWING[1])

        def trends() -> Array:
            """Early on, the rows that waited show a drift before the pairs do."""
            with np.errstate(all="ignore"):  # of an empty queue
                return self._queues[0].has_trend() | self._queues[1].has_trend()

        at_risk = lagged & growing
        unfair = at_risk & (drifts | cond(any_in_batch(at_risk), trends, lambda: xp.array(False)))
        return test._replace(
            _queues=tuple(queue.emptied_if(drifts) for queue in queues),
            _passed_over=~sound,
            _refused=self._refused | test._game.doubts.is_series | unfair,
        )

    def _played(self, pairs: Array, count: Array) -> Self:
        """The test after the first `count` of these pairs.

        The open round is played again from its start, so the cuts between batches leave no trace.
        """
        rounds = -(-(len(pairs) + ROUND - 1) // ROUND)  # at most, with the open round's pairs
        size = self._open_pairs + count
        places = xp.arange((rounds + 1) * ROUND)
        sources = xp.where(places < self._open_pairs, places, places + ROUND - self._open_pairs)
        line = extended(xp.concatenate([self._open_round, pairs]), (rounds + 2) * ROUND)
        line = choose(places < size, line[sources], line.dtype.type(0))
        line = line.reshape(-1, *self._open_round.shape)
        rounds = at_most(xp.maximum(-(-size // ROUND), 1), rounds)
        sizes = xp.clip(size - ROUND * xp.arange(rounds), 0, ROUND).astype(np.int32)
        game, _ = scan(_round, self._game, (line[:rounds], sizes), rounds)
        return self._replace(
            _game=for_xp(game),
            _open_round=line[size // ROUND].copy(),
            _open_pairs=size % ROUND,
        )

    def _check_fair(self) -> None:
        doubts = self._game.doubts
        if not may_be(~doubts.is_series):
            column = doubts.log_wealth.max(axis=(0, 1)).argmax()
            name = self._columns[column] if self._columns else int(column)
            raise ValueError(
                f"x - y depends on its own past, most of all in column {name!r}, so this test "
                "would raise false alarms. Start a new one on the means of long runs of rows, or "
                "use two_sample_test once, with time_blocks. If the rows are only sorted, shuffle "
                "them."
            )
        if not may_be(~self._refused):
            raise ValueError(
                "The streams drift, and many rows waited for a partner, so the drift could pass "
                "for a difference. Start a new test, and give it the rows of each period in one "
                "call, as update(x, y). Their numbers may differ."
            )


@keyed
def sequential_test(key: Array, *, dim: int) -> SequentialTest:
    """Start a test of whether two streams differ, which may be looked at after every row.

        wealth ← wealth (1 + tanh(stake (f(x) - f(y)))),  for each pair of rows

    The e-value is the mean wealth of many such bettors. Their f are features of each column's
    ranks, of couples of columns and of RBF kernels, fitted to earlier pairs, so no unit matters.
    If the two rows of each pair are exchangeable given the past, the chance that the p-value ever
    falls to 0.05 is at most 0.05. The streams may drift together, and the rows of a pair may
    depend on each other. Streams in which x - y depends on its own past are refused.

    Args:
        key: A JAX random key.
        dim: The number of columns.

    Returns:
        A `SequentialTest`. Its size is fixed, and its result does not depend on how paired rows
        are cut into batches.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 300, 3))
        >>> test = jmmd.sequential_test(jax.random.key(0), dim=3)
        >>> result = test.update(x, y * [1, 2, 1]).result()
        >>> print(result.reject(), result.pairs, result.feature_evalues > 60)
        True 300 [False  True False]

    References:
        Shekhar and Ramdas (2023), Nonparametric Two-Sample Testing by Betting.
    """
    dim = check_count(dim, "dim", 1)
    check_columns(dim, "a network's embedding")
    dtype, count, no = default_float(), xp.zeros((), np.int32), xp.zeros((), bool)
    logs = xp.zeros((), dtype), xp.zeros((), dtype), xp.zeros(dim, dtype)
    game = Game(Bettors.new(check_key(key), dim), Doubts.new(dim), count, *logs)
    queues, open_round = (Queue.new(dim), Queue.new(dim)), xp.zeros((ROUND, 2, dim, 2), dtype)
    return SequentialTest(game, queues, open_round, _open_pairs=count, _passed_over=no, _refused=no)


def _cells(name: str, batch: Sample, dtype: DTypeLike) -> tuple[Array, Array]:
    """Each cell as two floats, which are 0 in masked rows, and the mask."""
    kept = xp.asarray(mask_of(batch))
    if not is_addressable(batch.points):
        cells = jnp.stack([batch.points.astype(dtype), jnp.zeros_like(batch.points, dtype)])
    else:
        if len(kept):
            to_device_precision(batch, name)  # which refuses what is out of the floats' range
        with np.errstate(all="ignore"):  # in masked rows
            cells = xp.asarray(in_two(np.asarray(batch.points, float)), dtype)
    return xp.where(kept[:, None, None], xp.moveaxis(cells, 0, -1), 0), kept


@jax.jit
def _round(game: Game, this_round: tuple[Array, Array]) -> tuple[Game, None]:
    """The game after the first so many of a round's pairs. Only a whole round is learned from."""
    pairs, size = this_round
    paused = game.doubts.suspects_series
    bettors, overall, by_column = game.bettors.played(pairs, game.rounds, paused)
    doubts = game.doubts.after(pairs, game.rounds)
    learned = bettors, doubts, (game.rounds + 1).clip(0, _MOST_ROUNDS)
    peak = jnp.max(overall, where=jnp.arange(ROUND) < size, initial=game.log_peak)
    evidence = overall[size - 1], peak, by_column[size - 1]
    return Game(
        *choose(size == ROUND, learned, (game.bettors, game.doubts, game.rounds)),
        *choose(size > 0, evidence, (game.log_evalue, game.log_peak, game.log_feature_evalues)),
    ), None


@jax.jit
def _result(test: SequentialTest) -> SequentialTestResult:
    def from_log(logs: Array, unknown: Array) -> Array:
        return jnp.where(unknown, np.nan, jnp.exp(logs).clip(max=1e37))

    game, unknown = test._game, test._refused | test._passed_over
    return SequentialTestResult(
        evalue=from_log(game.log_evalue, unknown),
        pvalue=1 / from_log(game.log_peak, test._refused),
        pairs=ROUND * game.rounds + test._open_pairs,
        feature_evalues=from_log(game.log_feature_evalues, unknown),
        waiting=jnp.stack([queue.waiting for queue in test._queues]),
        dropped=jnp.stack([queue.dropped for queue in test._queues]),
    )
