"""How many rows or units make a bundle, and which tables can hold the bundles.

All of it follows from the unmasked counts, so masks, padding and meshes change no p-value.
"""

from collections.abc import Callable

import numpy as np
from jax import Array

from jmmd._arrays import xp
from jmmd._samples.buckets import padded_length
from jmmd._types import AnyArray, Count

# Bundles in all. Past the first number a test gains no power, and up to the second they cost little
# beside the sums over so many rows.
_WANTED, _ROWS_PER_WANTED = (128, 384), 128
# Bundles of the smaller side of a block: as many as keep the table small, or else the fewer.
_SMALLER_SIDE = 32, 12
_SMALL_TABLE, LARGEST_TABLE = 320, 1024
_TIERS, _TIER_SPAN = 3, 4


def bundle_size(smaller: Count, pooled: Count, cells: Callable[[Array], Array]) -> Array:
    """The rows or units in a bundle, if there are `pooled` and a block's smaller side has so many.

    It is 1 if no table would do. `cells` counts the bundles that a size gives, with those of the
    items that are left over.
    """
    module = np if isinstance(pooled, int) else xp
    most = pooled // module.clip(pooled // _ROWS_PER_WANTED, *_WANTED)

    def size_for(fewest: int) -> Array:
        size = module.maximum(module.minimum(most, smaller // fewest), 1)
        return module.maximum(smaller // module.maximum(smaller // size, 1), 1)  # fewer left over

    fine, coarse = map(size_for, _SMALLER_SIDE)
    coarse = module.where(cells(coarse) <= LARGEST_TABLE, coarse, 1)
    return module.where(cells(fine) <= max(_SMALL_TABLE, 2 * _WANTED[1]), fine, coarse)


def rooms_for(cells: Count, most: int) -> tuple[int | None, ...]:
    """The sizes of table that may be needed for up to `most` cells. None stands for no table."""
    if isinstance(cells, int | np.integer):
        room = padded_length(int(cells), 4, 32)
        return (room if cells <= LARGEST_TABLE else None,)
    rooms = [room for room in (_SMALL_TABLE, LARGEST_TABLE) if room < most]
    return (*rooms, most if most <= LARGEST_TABLE else None)


def tiers(counts: AnyArray, fewest: int) -> tuple[AnyArray, AnyArray]:
    """Each tier's size of bundle and each sample's number of them, from the samples' sizes.

    The first tier gives the smallest sample `fewest` bundles, and no sample more than a few times
    that. The next is for the smallest sample that has items left. So every two samples have bundles
    of one size to swap, and a tiny sample does not make the others' bundles tiny.
    """
    module = np if isinstance(counts, np.ndarray) else xp
    most = _TIER_SPAN * fewest
    undealt, sizes, numbers = counts, [], []
    for tier in range(_TIERS):
        size = module.where(undealt > 0, counts, counts.max()).min() // fewest
        # The last tier must take all that is left.
        size = module.maximum(size, -(-undealt.max() // most) if tier == _TIERS - 1 else 0)
        size = module.maximum(size, 1)
        sizes.append(size)
        numbers.append(module.minimum(undealt // size, most))
        undealt = module.where(undealt // size > most, undealt - most * size, 0)
    return module.stack(sizes), module.stack(numbers)


def most_in_tiers(fewest: int) -> int:
    """The bundles of one sample, with that of its items that are left over."""
    return _TIERS * _TIER_SPAN * fewest + 1
