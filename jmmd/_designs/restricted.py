"""Designs that relabel whole units, and only among those that can stand in for one another.

Parts fall into blocks: the parts of a unit that is in several samples, or the other units of one
stratum. Each block is permuted on its own, by the scheme of `designs`: the first permutation puts
the parts in their places, and so gives back the observed labels.
"""

from typing import Any

import numpy as np
from jax import Array

from jmmd._arrays import add_by, put_by, xp
from jmmd._designs.selection import permute
from jmmd._designs.units import Parts, any_by, depth_of, first_parts, numbers


class Restricted(Parts):
    """`side` is by rank, and the other tables by place. Sizes count parts, and are floats."""

    bits: Array  # of each permutation; the last is a spare
    start: Array  # of each part's block
    free: Array  # the number of parts that are permuted there
    stratum: Any  # None if there are no strata
    share: Array  # of x among the parts of each one's stratum
    m: Array
    n: Array
    shared: Array  # the number of units that both samples have
    overlap: Array  # m n / (m + n), summed over strata
    within: Array  # the sum of its squares
    rows: Array  # as an integer
    left_out: Array  # the rows of strata that one sample lacks
    sound: Array  # whether each unit lies in one stratum

    @property
    def size(self) -> Array:
        return self.m + self.n

    @property
    def bundle(self) -> int:
        return 1

    @property
    def columns(self) -> int:
        return self.bits.shape[-1]

    def labels(self, parts: Array) -> Array:
        start, free = self.start[parts][:, None], self.free[parts][:, None]
        found = self.side[start + permute(self.bits, parts[:, None] - start, free, start)]
        return found.astype(np.uint8 if self.cells <= 256 else np.int32)

    def centred(self, labels: Array, parts: Array, weight: Array) -> Array:
        spare, share = xp.arange(self.columns) == self.columns - 1, self.share[parts][:, None]
        return weight[:, None] * xp.where(spare, 1, xp.where(labels == 0, 1 - share, -share))

    def observed(self) -> Parts:
        side = self._replace(bits=self.bits[..., :1]).labels(xp.arange(len(self.side)))[:, 0]
        return Parts(self.part, self.weight, side.astype(int), self.unit, self.cells, self.depth)

    def strata(self, parts: Array) -> Any:
        return None if self.stratum is None else self.stratum[parts]

    def at_random(self, places: Array) -> Array:
        """The pool is in order of its blocks, so a subsample needs the spare permutation."""
        return permute(self.bits[..., -1], places, self.rows)


def restricted(
    bits: Array,
    side: Array,
    kept: Array,
    groups: Any,
    strata: Any,
    held: Any,
    cells: int,
    dtype: Any,
) -> tuple[Restricted, Array]:
    """The design, and the row at each place, from an entry for each pooled row. 0 is the side of x.

    Any of `groups`, `strata` and `held` may be None. Held units keep their labels.
    """
    size, given = len(side), kept
    stratum = xp.zeros(size, np.int32) if strata is None else numbers([strata], kept)
    if strata is not None:
        kept = kept & any_by(kept & (side == 0), stratum) & any_by(kept & (side != 0), stratum)
    if groups is None:
        unit, shared, sound = xp.arange(size), xp.zeros(size, bool), xp.asarray(True)
    else:
        unit = numbers([groups], given)
        shared = any_by(kept & (side != put_by(side, unit)[unit]), unit)
        sound = ~xp.any(given & (stratum != put_by(stratum, unit)[unit]))
    held = xp.zeros(size, bool) if held is None else held
    block = numbers([stratum, held, shared * (unit + 1)], kept)
    rank = numbers([block, side, unit], kept)

    # From here on, arrays have an entry for each part.
    real, in_x, paired = (put_by(kept & flag, rank) for flag in (True, side == 0, shared))
    start, places = first_parts(rank, block), xp.arange(size)
    free = add_by(real * 1, start, size)[start] * ~put_by(held, rank)
    place = start + permute(bits[::-1, :, 0], places - start, free, start)
    stratum = put_by(stratum * kept, rank)
    m, n = (add_by(flag.astype(dtype), stratum, size) for flag in (in_x, real & ~in_x))
    overlaps = m * n / xp.maximum(m + n, 1)

    order = xp.argsort(xp.where(kept, place[rank], size), stable=True)
    weight = (kept / xp.maximum(add_by(kept * 1, rank, size), 1)[rank]).astype(dtype)
    first = None if groups is None else xp.where(paired, start, places)
    design = Restricted(
        part=place[rank][order],
        weight=weight[order],
        side=put_by(side, rank),
        unit=first,
        cells=cells,
        depth=1 if first is None else depth_of(first, rank, cells),
        bits=bits,
        start=start,
        free=free,
        stratum=None if strata is None else stratum,
        share=(m / xp.maximum(m + n, 1))[stratum],
        m=m.sum(),
        n=n.sum(),
        shared=xp.sum(paired & in_x, dtype=dtype),
        overlap=overlaps.sum(),
        within=overlaps @ overlaps,
        rows=kept.sum(),
        left_out=given.sum() - kept.sum(),
        sound=sound,
    )
    return design.padded(), order
