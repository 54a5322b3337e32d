"""Designs that relabel whole units, and only among those that can stand in for one another.

Such units are dealt into bundles, and bundles fall into blocks: the parts of one bundle of units
that are in several samples, or the other bundles of one stratum and size. Each block is permuted on
its own, by the scheme of `bundles`: the first permutation puts the bundles in their places, and so
gives back the observed labels.
"""

import dataclasses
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
    """The labellings that a test compares if there are groups, strata or many samples.

    A bundle's rank is its number in the order of the observed labels, and its place is where the
    first permutation puts it. `side` has an entry for each rank, and `first`, `start` and `free`
    one for each place. Sizes count parts.
    """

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
    within: Array  # the sum of the squares of the strata's overlaps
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
        spare = xp.arange(self.columns) == self.columns - 1
        share = self.share[parts][:, None]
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

    `bits` define the labellings, and `dealing` has two more permutations. `cells` is the room for
    samples. If `fewest` is None, the bundles of a block are of one size. Otherwise they come in
    `tiers`, which give the smallest sample so many.
    """
    size, grouped = len(labels.side), labels.groups is not None
    by_row, kept, part, sound = _into_parts(dealing, labels, cells)
    rows_in_part = add_by(kept * 1, part, size)
    weight = (kept / xp.maximum(rows_in_part, 1)[part]).astype(dtype)

    # From here on, arrays have an entry for each part.
    real = rows_in_part > 0
    traits = _Traits._make(put_by(kept * trait, part).astype(trait.dtype) for trait in by_row)
    side, shared = traits.side, traits.shared
    luck = permute(dealing[..., 1], traits.unit, xp.max(traits.unit) + 1)
    block, rank, tier = _into_bundles(traits, real, luck, grouped, cells, fewest)

    start = first_parts(rank, block)
    bundles = xp.max(real * (rank + 1))
    places = xp.arange(size)
    free = sum_within((places < bundles) * 1, start) * put_by(real & (tier >= 0), rank)
    undoing_first = bits[::-1, :, 0]  # reversed rounds invert a permutation
    place = (start + permute(undoing_first, places - start, free, start))[rank]
    # Parts are numbered anew, in an order that is blind to their labels and keeps units together.
    new = renumbered([block, xp.where(shared, luck, place), xp.where(shared, place, luck)], real)
    first = None
    if grouped:
        first = first_parts(new, renumbered([block, ~shared * place, luck], real))

    in_x = real & (side == 0)
    m, n = (add_by(flag.astype(dtype), traits.stratum, size) for flag in (in_x, real & ~in_x))
    overlaps = m * n / xp.maximum(m + n, 1)
    stratum = put_by(traits.stratum, new)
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
        stratum=None if labels.strata is None else stratum,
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


class _Traits(NamedTuple):
    """What decides which units can stand in for one another, for each row or for each part."""

    side: Array
    unit: Array
    stratum: Array
    shared: Array  # whether its unit is in several samples
    held: Array  # whether its unit keeps its label
    size_class: Array  # from `evened`


def _into_parts(dealing: Array, labels: Labels, cells: int) -> tuple[_Traits, Array, Array, Array]:
    """Each row's traits, whether it is usable, and its part; and whether units nest in strata."""
    side, kept = labels.side, labels.kept
    zeros, nowhere = xp.zeros(len(side), np.int32), xp.zeros(len(side), bool)
    held = nowhere if labels.held is None else labels.held
    stratum = zeros
    if labels.strata is not None:  # one that either sample lacks is left out
        stratum = renumbered([labels.strata], kept)
        kept = kept & any_by(kept & (side == 0), stratum) & any_by(kept & (side != 0), stratum)
    if labels.groups is None:
        part = xp.where(kept, xp.cumsum(kept) - 1, kept.sum()).astype(np.int32)
        return _Traits(side, part, stratum, nowhere, held, zeros), kept, part, xp.asarray(True)
    unit = renumbered([labels.groups], labels.kept)
    sound = ~xp.any(labels.kept & (stratum != put_by(stratum, unit)[unit]))
    unit = renumbered([unit], kept)
    shared = any_by(kept & (side != put_by(side, unit)[unit]), unit)
    kept, size_class = evened(dealing[..., 0], side, kept, unit, stratum, shared, cells)
    part = renumbered([unit, side], kept)
    return _Traits(side, unit, stratum, shared, held, size_class), kept, part, sound


class _Lots(NamedTuple):
    """For each part. A lot is the parts of one kind of unit in one sample."""

    lot: Array
    size: Array  # of its lot
    others: Array  # of its kind, in the other samples
    turn: Array  # in its lot, when that is dealt at random
    real: Array  # false for padding


def _into_bundles(
    traits: _Traits, real: Array, luck: Array, grouped: bool, cells: int, fewest: int | None
) -> tuple[Array, Array, Array]:
    """Each part's block, the rank of its bundle, and its tier: -1 if it keeps its label."""
    side, unit, stratum, shared, held, size_class = traits
    sides_of_unit = _signature(side, unit, shared, cells) if grouped else []
    kind = renumbered([stratum, held, shared, size_class, *sides_of_unit], real)
    lot = renumbered([kind, side], real)
    in_lot, of_kind = (sum_within(real * 1, label) for label in (lot, kind))
    lots = _Lots(lot, in_lot, of_kind - in_lot, turns_within(lot, luck, real), real)
    if fewest is None:
        tier, number = _in_blocks(traits, lots)
    else:
        tier, number = _in_tiers(traits, lots, cells, fewest)
    block = renumbered([kind, tier < 0, tier, shared * number], real)
    return block, renumbered([block, side, number], real), tier


def _signature(side: Array, unit: Array, shared: Array, cells: int) -> list[Array]:
    """Numbers that two shared units agree in just if they are in the same samples."""
    if cells <= 2:  # every shared unit is then in both
        return []
    # Each is a sum of an 18-bit hash of each of the unit's samples, which leaves room in an int32.
    words = (hashed(side + cells * i) >> 14 for i in range(3))
    return [sum_within(shared * word.astype(np.int32), unit) for word in words]


def _in_blocks(traits: _Traits, lots: _Lots) -> tuple[Array, Array]:
    """Each part's tier, which is 0, or -1 if it keeps its label; and the number of its bundle."""
    leads = lots.real & (lots.turn == 0)
    free = lots.real & ~traits.held

    def bundles_of(size: Array) -> Array:
        return xp.sum(leads * xp.where(traits.held, 1, -(-lots.size // size)))

    size = bundle_size(xp.minimum(lots.size, lots.others), free.sum(), bundles_of)
    by_unit = turns_within(lots.lot, traits.unit, lots.real)  # single parts need no dealing
    turn = xp.where(xp.any(free & (size > 1)), lots.turn, by_unit)
    dealt = free & (turn // size < lots.size // size)
    return dealt - 1, dealt * (turn // size)


def _in_tiers(traits: _Traits, lots: _Lots, cells: int, fewest: int) -> tuple[Array, Array]:
    """Each part's tier and bundle, for many samples. Shared units need no common bundle size."""
    alone = xp.asarray(add_by((lots.real & ~traits.shared) * 1, traits.side, cells))
    sizes, counts = tiers(alone, fewest)
    rows = (counts * sizes[:, None])[:, traits.side]
    ends = xp.cumsum(rows, axis=0)
    inside = (ends - rows <= lots.turn) & (lots.turn < ends)
    tier = xp.where(inside.any(axis=0), inside.argmax(axis=0), -1)
    number = xp.sum(inside * ((lots.turn - (ends - rows)) // sizes[:, None]), axis=0)
    in_sample = add_by(traits.shared * 1, traits.side, cells)
    size = xp.maximum(in_sample.max() // (2 * fewest), 1)
    return xp.where(traits.shared, 0, tier), xp.where(traits.shared, lots.turn // size, number)
