"""A null from random signs, for tests of whether features have mean 0. Rows are not permuted."""

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jmmd import _random
from jmmd._arrays import xp
from jmmd._designs.selection import draw_permutations, permute
from jmmd._designs.units import kept_rows, unit_numbers
from jmmd._devices import Engine, gathered, local_share
from jmmd._numerics import quotient
from jmmd._samples.sample import Sample

FEWEST_UNITS = 6  # whose signs can give a p-value under 0.05
BUNDLES = 256  # of units. Each gets one sign


def bundles_of(
    engine: Engine, key: Array, sample: Sample, run: Array | int = 1
) -> tuple[Array, Array]:
    """For each row, the bundle into which its unit is dealt at random; and how many are used.

    Without groups, about `run` consecutive rows stay together.
    """
    if sample.groups is None:
        kept = gathered(engine, kept_rows(sample))
        units = kept.sum() // run
        unit = xp.minimum((xp.cumsum(kept) - 1) // run, units - 1)
    else:
        unit, kept = unit_numbers(engine, sample)
        units = xp.max(kept * (unit + 1))
    bundle = permute(draw_permutations(key), unit, units) % BUNDLES
    return local_share(engine, bundle), xp.minimum(units, BUNDLES).astype(sample.points.dtype)


def random_signs(key: Array, draws: int, dtype: DTypeLike) -> Array:
    """`(BUNDLES, 1 + draws)`. The first column is all 1, and gives the observed statistic."""
    signs = 1 - 2 * (_random.bits(key, (BUNDLES, draws + 1)) >> np.uint32(31)).astype(dtype)
    return xp.where(xp.arange(draws + 1) == 0, 1, signs)


def z_scores(sums: Array, used: Array, signs: Array) -> Array:
    """Each feature's z-score under each draw, from its sums in the `used` bundles.

    Signs give a null with no skew, so Hall's correction takes out the feature's. Each draw is
    corrected by its own skew, so that a symmetric feature keeps its exact level.
    """
    sums = quotient(sums, abs(sums).max(axis=1, keepdims=True))
    sums = quotient(sums, xp.linalg.norm(sums, axis=1, keepdims=True))
    z = sums @ signs
    third, second = sums**3 @ signs - 3 * z / used + 2 * z**3 / used**2, 1 - z**2 / used
    skew = xp.clip(quotient(third, xp.maximum(second, 0) ** 1.5), -1, 1)
    return z + skew * (2 * z**2 + 1) / 6 + skew**2 * z**3 / 27
