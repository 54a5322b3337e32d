"""Running means of features at several rates, their statistics, and a threshold by simulation."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import stage, xp
from jmmd._numerics import quotient

KINDS = 4  # features of a column: its normal score, the size of that, two cosines of its rank
RUN = 32  # rows whose running means are one small matmul
_CLIP = 3.0  # standard deviations, so that no single row raises an alarm
_LEAST_SPREAD = 0.05  # of a feature before it is standardised
_STEPS = 2048  # rows of a simulated stream
_CHUNK = 16  # steps, of which only the largest statistics are kept
_STREAMS = 128  # that are simulated at once, in one round
_TAIL = 0.02  # of the chunks, to which an exponential tail is fitted
_EVENTS = 40  # simulated alarms that are enough to go by
_MOST_ROUNDS = 16
_FAVOUR = 2.5  # location, the commonest change, may raise e to this power times more false alarms
_MARGIN = 1.8  # the mean run that is aimed at, over the one that was asked for


class Standard(NamedTuple):
    """Features in standard deviations from the reference's mean."""

    centre: Array
    scale: Array
    offset: Array  # the mean after clipping

    def __call__(self, features: Array) -> Array:
        return xp.clip((features - self.centre) / self.scale, -_CLIP, _CLIP) - self.offset


def standard(features: Array, weights: Array) -> Standard:
    """The standardisation for features of rows that have these weights."""
    centre = weights @ features
    scale = xp.maximum(xp.sqrt(weights @ (features - centre) ** 2), _LEAST_SPREAD)
    uncorrected = Standard(centre, scale, offset=xp.zeros_like(centre))
    return Standard(centre, scale, offset=weights @ uncorrected(features))


def rates_for(rows: int) -> np.ndarray:
    """The rates of the running means. The slowest forgets in about a quarter of so many `rows`.

    The fastest is 1/4: at 1/2 one odd row would raise an alarm, and too few are seen to calibrate.
    """
    return 0.5 ** np.arange(2, min(rows.bit_length() - 2, 11))


def groups_of(columns: int, width: int) -> np.ndarray:
    """The features of each sum of squares: location, spread, shape, and all columns at once."""
    kind = np.minimum(np.arange(width) // columns, KINDS)
    return np.array([kind == 0, kind == 1, (kind == 2) | (kind == 3), kind == KINDS])


def statistics(means: Array, columns: int) -> Array:
    """The statistics of running means: `groups_of`, the common spread and the largest square."""
    squares, by_column = means**2, KINDS * columns
    ends = np.array([0, 1, 2, KINDS]) * columns
    sums = [part.sum(axis=-1) for part in jnp.split(squares, ends[1:], axis=-1)]
    common = means[..., columns : 2 * columns].sum(axis=-1) ** 2
    return jnp.stack([*sums, common, squares[..., :by_column].max(axis=-1)], axis=-1)


def running(features: Array, rates: Array, start: Array) -> Array:
    """`(rows, rates, features)`: the means after each row, from `start`, with no loop.

    One matmul gives what each `RUN` of rows adds, and another what earlier runs leave to it.
    """

    def decays(steps: Array, to: int, of: int) -> Array:
        lags = np.arange(to)[:, None] - np.arange(of)
        return jnp.exp(steps[:, None, None] * lags.clip(0).astype(steps.dtype)) * (lags >= 0)

    run, step = min(len(features), RUN), jnp.log1p(-rates)
    runs = features.reshape(-1, run, features.shape[1])
    added = jnp.einsum("rij,gjf->girf", rates[:, None, None] * decays(step, run, run), runs)
    ends = jnp.concatenate([start[None], added[:-1, -1]])
    before = jnp.einsum("rgh,hrf->grf", decays(run * step, len(runs), len(runs)), ends)
    left = decays(step, run + 1, 1)[:, 1:].swapaxes(0, 1)
    return (added + left * before[:, None]).reshape(len(features), *start.shape)


def calibrated(
    key: Array, features: Array, size: Array, rates: Array, columns: int, false_alarm_rows: int
) -> tuple[Array, Array]:
    """For each rate and statistic, `low` and `high`: it scores 0 at the one and 1 at the other.

    Streams are drawn from the first `size` rows of the reference. Each is standardised by a
    resample of its own, whose error, like the reference's, does not average out.
    """
    # Runs differ widely between small references, and the unlucky ones need a margin of their own.
    target = _MARGIN * np.clip((1000 / len(features)) ** 0.25, 1, 1.4) * false_alarm_rows
    rounds = int(np.clip(np.ceil(_EVENTS * target / (_STEPS * _STREAMS)), 1, _MOST_ROUNDS))
    peaks = _simulated(columns, _random.split(key, rounds), features, size, rates)
    peaks = peaks.reshape(-1, _STEPS // _CHUNK, *peaks.shape[-2:])
    flat = peaks.reshape(-1, *peaks.shape[-2:])
    tail_start = xp.quantile(flat, 1 - _TAIL, axis=0).astype(flat.dtype)
    excess = quotient(xp.maximum(flat - tail_start, 0).sum(axis=0), (flat > tail_start).sum(axis=0))
    # With few distinct values the tail is steps, and may be empty.
    excess = xp.maximum(excess, 0.05 * tail_start + 1e-3 * rates[:, None]).astype(flat.dtype)
    tail_start = tail_start - _FAVOUR * excess * (np.arange(tail_start.shape[1]) == 0)
    highest = jax.lax.cummax if isinstance(peaks, jax.Array) else np.maximum.accumulate
    so_far = highest(((peaks - tail_start) / excess).max(axis=(2, 3)), axis=1)

    def log_mean_run(level: Array) -> Array:
        """The log of the mean run to an alarm at each level: rows at risk, over alarms."""
        alarms = xp.sum(so_far[:, -1] > level[:, None], axis=1)
        quiet = xp.searchsorted(xp.sort(so_far.ravel()), level, "right")
        return xp.log(_CHUNK * (quiet + alarms / 2) / xp.maximum(alarms, 0.5))

    top = xp.sort(so_far[:, -1])[-_EVENTS // 2]
    levels = top - xp.arange(64, dtype=top.dtype)[::-1] / 4
    log_runs = log_mean_run(levels)
    slope = xp.clip((log_runs[-1] - log_runs[-9]) / (levels[-1] - levels[-9]), 0.7, 2)
    beyond = xp.maximum(np.log(target) - log_runs[-1], 0) / slope  # past the simulated levels
    level = xp.interp(np.log(target), log_runs, levels) + beyond
    high = xp.maximum(tail_start + level * excess, 1e-3 * rates[:, None])
    return xp.minimum(xp.median(flat, axis=0), high / 2), high.astype(flat.dtype)


@functools.partial(stage, static=1)
def _simulated(columns: int, keys: Array, features: Array, size: Array, rates: Array) -> Array:
    """`(rounds, streams, chunks, rates, statistics)`: the largest values."""

    def one_round(key: Array) -> Array:
        bits = jax.random.bits(key, (_STEPS + len(features), _STREAMS), np.uint32)
        draws, resamples = jnp.split((bits % size.astype(np.uint32)).astype(np.int32), [_STEPS])
        share = ((jnp.arange(len(features)) < size) / size).astype(features.dtype)
        weights = jax.vmap(lambda drawn: jnp.zeros_like(share).at[drawn].add(share))(resamples.T)
        centre = weights @ features
        variance = jnp.maximum(weights @ features**2 - centre**2, 0)
        scale = jnp.maximum(jnp.sqrt(variance), _LEAST_SPREAD)
        ours = standard(features, share)
        offset = weights @ ours(features) + ours.offset - (centre - ours.centre) / ours.scale
        theirs = Standard(centre, scale, offset)  # one for each stream

        def step(carry: tuple[Array, Array], rows: Array) -> tuple[tuple[Array, Array], None]:
            means, peaks = carry
            means = means + rates[:, None] * (theirs(features[rows])[:, None] - means)
            return (means, jnp.maximum(peaks, statistics(means, columns))), None

        def chunk(means: Array, rows: Array) -> tuple[Array, Array]:
            return jax.lax.scan(step, (means, jnp.zeros_like(statistics(means, columns))), rows)[0]

        start = jnp.zeros((_STREAMS, len(rates), features.shape[1]), features.dtype)
        return jax.lax.scan(chunk, start, draws.reshape(-1, _CHUNK, _STREAMS))[1].swapaxes(0, 1)

    return jax.lax.map(one_round, keys)
