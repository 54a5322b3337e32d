"""Designs that relabel whole units, and only among those that can stand in for one another.

Such units are dealt into bundles, and bundles fall into blocks: the parts of one bundle of units
that are in several samples, or the other bundles of one stratum and size. Each block is permuted on
its own, by the scheme of `bundles`: the first permutation puts the bundles in their places, and so
gives back the observed labels.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jmmd._arrays import add_by, put_by, xp
from jmmd._designs.selection import hashed, permute
from jmmd._designs.sizes import bundle_size, rooms_for, tiers
from jmmd._designs.units import (
    Parts,
    any_by,
    depth_of,
    first_parts,
    look_up,
    renumbered,
    sum_within,
    turns_within,
)
from jmmd._designs.unlike import evened
from jmmd._pytree import STATIC


class Restricted(Parts):
    """`side` is by the rank of a bundle, and the other arrays by place. Sizes count parts."""

    bits: Array  # of each permutation; the last is a spare
    bundle: Array  # of each part
    first: Array  # for each bundle, one of its parts
    start: Array  # of each bundle's block
    free: Array  # the number of bundles that are permuted there
    stratum: Array | None  # of each part; None if there are no strata
    share: Array  # of x among the parts of each one's stratum
    m: Array  # as floats
    n: Array
    shared: Array  # the number of units that both samples have
    overlap: Array  # m n / (m + n), summed over strata
    within: Array  # the sum of its squares
    rows: Array  # as integers
    bundles: Array
    left_out: Array  # the rows of strata that one sample lacks, and of units of unlike size
    sound: Array  # whether each unit lies in one stratum
    rooms: tuple[int | None, ...] = dataclasses.field(metadata=STATIC)

    @property
    def size(self) -> Array:
        return self.m + self.n

    @property
    def columns(self) -> int:
        return self.bits.shape[-1]

    def labels(self, parts: Array) -> Array:
        place = self.bundle[parts][:, None]
        start, free = self.start[place], self.free[place]
        sides = self.side[start + permute(self.bits, place - start, free, start)]
        return sides.astype(np.uint8 if self.cells <= 256 else np.int32)

    def centred(self, labels: Array, parts: Array, weight: Array) -> Array:
        spare, share = xp.arange(self.columns) == self.columns - 1, self.share[parts][:, None]
        return weight[:, None] * xp.where(spare, 1, xp.where(labels == 0, 1 - share, -share))

    def by_bundle(self, rows: int, room: int) -> tuple[Parts, Array]:
        """The parts, with their bundles as cells, and a part of each bundle."""
        cell = xp.minimum(self.bundle, room - 1)
        parts = Parts(self.part, self.weight, cell, self.unit, room, self.depth)
        return parts, look_up(self.first, xp.arange(room))

    def observed(self) -> Parts:
        side = self._replace(bits=self.bits[..., :1]).labels(xp.arange(len(self.side)))[:, 0]
        return Parts(self.part, self.weight, side.astype(int), self.unit, self.cells, self.depth)

    def strata(self, parts: Array) -> Array | None:
        return None if self.stratum is None else self.stratum[parts]


class Labels(NamedTuple):
    """An entry for each pooled row. 0 is the side of x, and any of the last three may be None."""

    side: Array
    kept: Array
    groups: Array | None
    strata: Array | None
    held: Array | None  # whether its unit keeps its label


def restricted(
    bits: Array, dealing: Array, labels: Labels, cells: int, fewest: int | None, dtype: DTypeLike
) -> tuple[Restricted, Array]:
    """The design, and the row at each place.

    `dealing` has two more permutations. Bundles are of one size in each block, or else in `tiers`
    that give the smallest sample `fewest`.
    """
    (side, kept, groups, strata, held), size = labels, len(labels.side)
    none, no = xp.zeros(size, np.int32), xp.zeros(size, bool)
    stratum = none if strata is None else renumbered([strata], kept)
    if strata is not None:
        kept = kept & any_by(kept & (side == 0), stratum) & any_by(kept & (side != 0), stratum)
    if groups is None:
        part = unit = xp.where(kept, xp.cumsum(kept) - 1, kept.sum()).astype(np.int32)
        shared, size_class, sound = no, none, xp.asarray(True)
    else:
        unit = renumbered([groups], labels.kept)
        sound = ~xp.any(labels.kept & (stratum != put_by(stratum, unit)[unit]))
        unit = renumbered([unit], kept)
        shared = any_by(kept & (side != put_by(side, unit)[unit]), unit)
        kept, size_class = evened(dealing[..., 0], side, kept, unit, stratum, shared, cells)
        part = renumbered([unit, side], kept)
    rows_in_part = add_by(kept * 1, part, size)
    weight = (kept / xp.maximum(rows_in_part, 1)[part]).astype(dtype)

    # From here on, arrays have an entry for each part.
    held, real = no if held is None else held, rows_in_part > 0
    side, unit, stratum, shared, held, size_class = (
        put_by(kept * by_row, part).astype(by_row.dtype)
        for by_row in (side, unit, stratum, shared, held, size_class)
    )
    sides_of_unit = [] if groups is None else _signature(side, unit, shared, cells)
    kind = renumbered([stratum, held, shared, size_class, *sides_of_unit], real)
    luck = permute(dealing[..., 1], unit, xp.max(unit) + 1)
    deal = _in_blocks if fewest is None else functools.partial(_in_tiers, cells, fewest)
    tier, number = deal(_lots(kind, side, real, shared, held, luck), unit)

    block = renumbered([kind, tier < 0, tier, shared * number], real)
    rank = renumbered([block, side, number], real)
    start, bundles = first_parts(rank, block), xp.max(real * (rank + 1))
    places = xp.arange(size)
    free = sum_within((places < bundles) * 1, start) * put_by(real & (tier >= 0), rank)
    place = (start + permute(bits[::-1, :, 0], places - start, free, start))[rank]
    # Parts are numbered anew, in an order that is blind to their labels and keeps units together.
    new = renumbered([block, xp.where(shared, luck, place), xp.where(shared, place, luck)], real)
    first = None
    if groups is not None:
        first = first_parts(new, renumbered([block, ~shared * place, luck], real))

    in_x = real & (side == 0)
    m, n = (add_by(flag.astype(dtype), stratum, size) for flag in (in_x, real & ~in_x))
    overlaps, stratum = m * n / xp.maximum(m + n, 1), put_by(stratum, new)
    order = xp.argsort(xp.where(kept, new[part], size), stable=True)
    design = Restricted(
        part=new[part][order],
        weight=weight[order],
        side=put_by(side, rank),
        unit=first,
        cells=cells,
        depth=1 if first is None else depth_of(first, new, cells),
        bits=bits,
        bundle=put_by(place, new),
        first=put_by(new, place),
        start=start,
        free=free,
        stratum=None if strata is None else stratum,
        share=(m / xp.maximum(m + n, 1))[stratum],
        m=m.sum(),
        n=n.sum(),
        shared=xp.sum(shared & in_x, dtype=dtype),
        overlap=overlaps.sum(),
        within=overlaps @ overlaps,
        rows=kept.sum(),
        bundles=bundles,
        left_out=labels.kept.sum() - kept.sum(),
        sound=sound,
        rooms=rooms_for(bundles, size),
    )
    return design.padded(), order


class _Lots(NamedTuple):
    """For each part. A lot is the parts of one kind of unit in one sample."""

    side: Array
    lot: Array
    size: Array  # of its lot
    others: Array  # of its kind, in the other samples
    turn: Array  # in its lot, when that is dealt at random
    real: Array
    shared: Array
    held: Array


def _lots(kind: Array, side: Array, real: Array, shared: Array, held: Array, luck: Array) -> _Lots:
    lot = renumbered([kind, side], real)
    count, of_kind = (sum_within(real * 1, label) for label in (lot, kind))
    return _Lots(
        side, lot, count, of_kind - count, turns_within(lot, luck, real), real, shared, held
    )


def _signature(side: Array, unit: Array, shared: Array, cells: int) -> list[Array]:
    """Numbers that two shared units agree in just if they are in the same samples."""
    words = (hashed(side + cells * i) >> 14 for i in range(3 * (cells > 2)))
    return [sum_within(shared * word.astype(np.int32), unit) for word in words]


def _in_blocks(lots: _Lots, unit: Array) -> tuple[Array, Array]:
    """Each part's tier, which is -1 if it keeps its label, and the number of its bundle."""
    leads, free = lots.real & (lots.turn == 0), lots.real & ~lots.held

    def cells(size: Array) -> Array:
        return xp.sum(leads * xp.where(lots.held, 1, -(-lots.size // size)))

    size = bundle_size(xp.minimum(lots.size, lots.others), free.sum(), cells)
    turn = xp.where(xp.any(free & (size > 1)), lots.turn, turns_within(lots.lot, unit, lots.real))
    dealt = free & (turn // size < lots.size // size)
    return dealt - 1, dealt * (turn // size)


def _in_tiers(cells: int, fewest: int, lots: _Lots, unit: Array) -> tuple[Array, Array]:
    """Each part's tier and bundle, for many samples. Shared units need no common bundle size."""
    alone = xp.asarray(add_by((lots.real & ~lots.shared) * 1, lots.side, cells))
    sizes, counts = tiers(alone, fewest)
    rows = (counts * sizes[:, None])[:, lots.side]
    ends = xp.cumsum(rows, axis=0)
    inside = (ends - rows <= lots.turn) & (lots.turn < ends)
    tier = xp.where(inside.any(axis=0), inside.argmax(axis=0), -1)
    number = xp.sum(inside * ((lots.turn - (ends - rows)) // sizes[:, None]), axis=0)
    in_sample = add_by(lots.shared * 1, lots.side, cells)
    size = xp.maximum(in_sample.max() // (2 * fewest), 1)
    return xp.where(lots.shared, 0, tier), xp.where(lots.shared, lots.turn // size, number)
