"""Units of unlike size, which cannot stand in for one another even if their rows are alike.

The mean of a small unit is noisier, and a large unit holds more of the rarest values. Where the
samples' sizes differ by more than chance, one random row of each part is kept, which is exact if a
unit's size says nothing of its rows. Where they differ by chance, small units swap with small ones
and large with large. The choice looks at the sizes alone.
"""

import numpy as np
from jax import Array

from jmmd._arrays import add_by, put_by, xp
from jmmd._designs.selection import permute
from jmmd._designs.units import first_within, renumbered
from jmmd._numerics import mid_ranks, quotient

_CHANCE = 2.3  # standard errors, for one comparison
# Ratios that leave a test's level alone: of a sample's mean size or noise to the other samples',
# and of the noise in their difference to what relabelling gives it. Small counts tie
# with a round number, and rounding would then decide.
_HARMLESS, _HARMLESS_NOISE = 1.2501, 1.0401
_CLASSES, _UNITS_PER_CLASS = 4, 4


def evened(
    bits: Array, side: Array, kept: Array, unit: Array, stratum: Array, shared: Array, sides: int
) -> tuple[Array, Array]:
    """For each pooled row, whether it is still kept, and its unit's class of size."""
    rows, part = len(side), renumbered([unit, side], kept)
    size = add_by(kept * 1, part, rows)
    # From here on, arrays have an entry for each part.
    side, unit, stratum, shared = (put_by(v, part) for v in (side, unit, stratum, shared))
    real, size = size > 0, xp.maximum(size, 1).astype(np.float32)
    block, lot = renumbered([stratum, shared * (unit + 1)], real), renumbered([stratum, side], real)

    def differ(counted: Array) -> Array:
        """`_unlike`, for sizes or their inverses, and by sample or by stratum of a sample."""
        verdicts = [
            _unlike(value, counted, block, label, sides)
            for value in (size, 1 / size)
            for label in (side, lot)
        ]
        return xp.any(xp.array(verdicts), axis=0)

    alone_thinned, alone_classed = differ(real & ~shared)
    shared_thinned, _ = differ(real & shared)
    thinned = xp.where(shared, shared_thinned, alone_thinned)

    alone = real & ~shared
    fewest = add_by(alone * 1, side, sides)[:2].min()
    classes = xp.clip(fewest // _UNITS_PER_CLASS, 1, _CLASSES)
    share = (mid_ranks(size, alone | ~alone.any()) + 1) / 2
    classed = alone & alone_classed & ~alone_thinned & (sides == 2)
    size_class = xp.where(classed, (share * classes - 1e-4).astype(np.int32), 0)

    first = first_within(part, permute(bits, xp.cumsum(kept) - 1, kept.sum()), kept)
    return kept & (first | ~thinned[part]), size_class[part]


def _unlike(value: Array, counted: Array, block: Array, label: Array, sides: int) -> Array:
    """Whether the parts of some label differ harmfully from the others of their blocks.

    The first answer is for more than chance, and the second for any difference.
    """

    def summed(values: Array, index: Array) -> Array:
        return add_by(counted * values, index, len(index))

    ones = xp.ones_like(value)
    parts = summed(ones, block)[block]
    mean = quotient(summed(value, block)[block], parts)
    cell = renumbered([block, label], counted)
    rest = parts - summed(ones, cell)[cell]  # of its block, with other labels
    spread = quotient(summed((value - mean) ** 2, block)[block], parts - 1)
    excess, variance = summed(value - mean, label), summed(spread * quotient(rest, parts), label)

    expected = summed(mean, label)
    share = quotient(summed(quotient(rest, parts), label), summed(ones, label))  # of other labels
    # The mean value with this label and with the others, each over the mean of its blocks.
    ours = 1 + quotient(excess, expected)
    theirs = 1 - quotient(excess * (1 - share), expected * share)
    harmful = xp.maximum(ours, theirs) > _HARMLESS * xp.minimum(ours, theirs)
    harmful |= share * ours + (1 - share) * theirs > _HARMLESS_NOISE
    harmful &= variance > 0
    comparisons = xp.maximum(xp.sum(variance > 0) // (2 if sides == 2 else 1), 1)
    clear = excess**2 > (_CHANCE**2 + 2 * xp.log(comparisons)) * variance
    return xp.stack([xp.any(harmful & clear), xp.any(harmful)])
