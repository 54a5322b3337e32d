"""The shortcut for an RBF kernel on up to three columns: a Fourier series, in linear time.

Along each column, the kernel is repeated with a period of the rows' range plus 6 sigma. That adds
at most 2 exp(-18) to it, and the waves past 5.8 / sigma, which are left out, less still. So k is
off by under 4e-8 for each column.
"""

import dataclasses
import math

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import any_in_batch, cond, stop_gradient, tracing, xp
from jmmd._engine.blocks import from_biased
from jmmd._engine.gram import Gram
from jmmd._engine.rows import over_rows
from jmmd._engine.sums import Binned, Sums
from jmmd._numerics import cos_and_sin
from jmmd._samples.rows import Rows

_MARGIN, _HIGHEST = 6.0, 5.8
_LEAST_RANGE = 0.25  # in sigmas; under a wider kernel, the waves would be too flat for float32
_HEAVIEST = 0.5  # of a sample's weight; past it, U would drown in that row's pair with itself
_BINS = 16  # that tiles take turns to add to, so that no long chain of additions rounds the sum
_COUNTS = 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024  # of frequencies for each column


def affordable(rows: int, columns: int, saving: float = 2) -> list[int]:
    """The numbers of frequencies with which a row costs `saving` times less than in tiles."""

    def cost(size: int) -> float:  # in entries of a tile
        return size**columns / 25 + size ** (columns - 1) / 2 + 3 * columns * size

    return [count for count in _COUNTS if saving * max(cost(2 * count), 512) < rows / 2]


@dataclasses.dataclass(frozen=True, eq=False)
class WaveGram(Gram):
    """`mmd2` takes linear time if the rows span few enough bandwidths. All else takes pairs."""

    sigma: Array

    def mmd2(self, x: Rows, y: Rows, unbiased: bool) -> Array:
        samples = x, y
        points = stop_gradient([sample.data for sample in samples])
        low = xp.minimum(*(rows.min(axis=0) for rows in points))
        span = (xp.maximum(*(rows.max(axis=0) for rows in points)) - low) / self.sigma
        period = stop_gradient((span + _MARGIN) * self.sigma)
        needed = (span.max() + _MARGIN) * _HIGHEST / math.tau
        shape = sum(map(len, points)), len(low)
        counts = affordable(*shape)
        if tracing():
            count = max(affordable(*shape, saving=8), default=max(counts[:2]))
        else:
            count = next((count for count in counts if count >= needed), 0)

        def by_waves() -> Array:
            visit = Partial(_spectrum, low, period, np.arange(count, dtype=low.dtype))
            numbered = (Rows((s.data, xp.arange(len(s.data))), s.weight) for s in samples)
            means = [over_rows(self.engine, visit, rows).total.values.sum(0) for rows in numbered]
            power = _power(self.sigma / period, count)
            biased = xp.sum(power * (means[0] - means[1]) ** 2)
            if not unbiased:
                return biased
            within = [xp.sum(power * mean**2) - 1 for mean in means]
            return from_biased(self.engine, x, y, biased, within)

        fits = (needed <= count) & (span.max() > _LEAST_RANGE)
        heavy = unbiased and xp.maximum(*(s.weight.max() for s in samples)) > _HEAVIEST
        return cond(any_in_batch(~fits | heavy), lambda: Gram.mmd2(self, x, y, unbiased), by_waves)


def _spectrum(low: Array, period: Array, counts: Array, rows: Rows) -> Sums:
    """The weighted sum of each product of one wave for each column."""
    points, numbers = rows.data
    turns = ((points - low) / period).T
    speeds = math.tau * counts
    products = rows.weight[None]
    # Without the loop, XLA computes a wave again for each product that it is in.
    for waves in jax.lax.map(lambda t: xp.vstack(cos_and_sin(speeds[:, None] * t)), turns[:-1]):
        products = (products[:, None] * waves).reshape(-1, len(points))
    sums = (products @ xp.hstack(cos_and_sin(turns[-1][:, None] * speeds))).reshape(1, -1)
    return Sums(Binned(numbers[:1] // len(numbers) % _BINS, sums, _BINS))


def _power(shares: Array, count: int) -> Array:
    """What each entry of a `_spectrum` counts for, where sigma is these shares of the periods."""
    counts = np.tile(np.arange(count, dtype=shares.dtype), 2)  # for the cosines and the sines
    both_signs = np.minimum(counts + 1, 2) * math.tau**0.5
    power = xp.ones(1, shares.dtype)
    for share in shares:
        of_column = both_signs * share * xp.exp(-((math.tau * share * counts) ** 2) / 2)
        power = xp.outer(power, of_column)
    return power.ravel()
