"""Units, which are the rows that share a label of `groups`, and their parts.

A part is the rows that one unit has in one sample, and a side is a sample's place in the list.

Arrays of labels are small beside the rows, so every device holds them whole.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
from jax import Array

from jmmd._arrays import add_by, at_most, put_by, scan, xp
from jmmd._devices import Engine, gathered, local_share, places_here, total
from jmmd._pytree import STATIC, Frozen
from jmmd._samples import Sample
from jmmd._samples.buckets import extended, padded_length
from jmmd._samples.rows import Rows
from jmmd._samples.sample import mask_of
from jmmd._types import AnyArray, Count, MaybeNone

_LEAST_LENGTH = 1024


class Parts(Frozen):
    """The pooled rows by part, and the cell of a table that each part is counted in.

    The parts of one unit have consecutive numbers.
    """

    part: Array  # for each row of all devices
    weight: Array  # of each of those rows
    side: Array  # for each part, its cell
    unit: Array | MaybeNone  # for each part, the first of its unit; None if every row is a unit
    cells: int = dataclasses.field(metadata=STATIC)
    depth: int = dataclasses.field(metadata=STATIC)  # the most parts that a unit can have

    def places(self, engine: Engine, rows: int) -> Rows:
        """The part and the weight of each of this device's rows."""
        at = places_here(engine, rows)
        return Rows(look_up(self.part, at), look_up(self.weight, at) * (at < len(self.weight)))

    def units(self, parts: Array) -> Array | None:
        return None if self.unit is None else self.unit[parts]

    def mate(self, parts: Array, number: Count) -> tuple[Array, Array]:
        """The part with this number within each one's unit, and whether there is one."""
        if self.unit is None:
            return parts, parts >= 0
        mate = self.unit[parts] + number
        exists = (mate < len(self.unit)) & (look_up(self.unit, mate) == self.unit[parts])
        return xp.where(exists, mate, parts), exists

    def by_part(self, values: Array) -> Array:
        """Sums over each part of a value for each row of all devices, weighted."""
        values = self.weight * extended(values, len(self.weight))
        return add_by(values, self.part, len(self.side))

    def pairs_in_units(self, left: Array, right: Array) -> Array:
        """For each pair of cells, the sum of left * right over the pairs of parts of one unit."""
        parts, size = xp.arange(len(self.side)), self.cells

        def add(table: Array, number: Count) -> tuple[Array, None]:
            mate, exists = self.mate(parts, number)
            values, cells = exists * left * right[mate], self.side * size + self.side[mate]
            return table + add_by(values, cells, size**2), None

        start = xp.zeros(size**2, left.dtype)
        return scan(add, start, xp.arange(self.depth), self.depth)[0].reshape(size, size)

    def padded(self) -> Self:
        """The parts with concrete arrays cut or padded to a few lengths, which share programs."""
        rows = padded_length(len(self.part), 1, _LEAST_LENGTH)
        parts = padded_length(at_most(self.part.max() + 1, len(self.side)), 1, _LEAST_LENGTH)
        vectors = {name: v for name, v in vars(self).items() if getattr(v, "ndim", 0) == 1}
        by_row = {name: extended(vectors.pop(name), rows) for name in ("part", "weight")}
        by_part = {name: extended(vector[:parts], parts) for name, vector in vectors.items()}
        return self._replace(**by_row, **by_part)


def parts_of(side: Array, weight: Array, unit: Array | None, sides: int) -> Parts:
    """The parts, from the cell, weight and unit (or None) of each row of all devices."""
    if unit is None:
        return Parts(xp.arange(len(side)), weight, side, None, sides, 1).padded()
    part = renumbered([unit, side], weight != 0)
    units = renumbered([unit], weight != 0)
    first = first_parts(part, units)
    depth = depth_of(first, part, sides)
    return Parts(part, weight, put_by(side, part), first, sides, depth).padded()


def first_parts(part: Array, label: Array) -> Array:
    """For each part, the first that has its label, if parts with one label are consecutive."""
    in_order = put_by(label, part, len(part))
    return xp.searchsorted(in_order, in_order).astype(np.int32)


def depth_of(first: Array, part: Array, sides: int) -> int:
    """The most parts that any unit has, or the number of samples if that cannot be read."""
    return at_most((part - first[part]).max() + 1, sides)


def renumbered(keys: Sequence[Array], kept: Array) -> Array:
    """0, 1, ... for the distinct rows of these columns, in their order. Kept rows come first."""
    keys = [~kept, *(xp.where(kept, key, 0) for key in keys)]
    order = xp.lexsort(keys[::-1])
    changes = sum(key[order[1:]] != key[order[:-1]] for key in keys) > 0
    return put_by(xp.cumsum(xp.append(False, changes), dtype=np.int32), order)


def turns_within(label: Array, order: Array, kept: Array) -> Array:
    """0, 1, ... in this order, among the kept entries with each label. Labels count from 0."""
    rank = renumbered([label, order], kept)
    return rank - first_parts(rank, label)[rank]


def sum_within(values: Array, index: Array) -> Array:
    """For each entry, the sum of the values of all entries that have its index."""
    return add_by(values, index, len(index))[index]


def first_within(label: Array, order: Array, kept: Array) -> Array:
    """Whether each entry is the first kept one with its label, in this order."""
    rank = renumbered([label, order], kept)
    return kept & (xp.searchsorted(put_by(label, rank, len(label)), label) == rank)


def any_by(flags: Array, index: Array) -> Array:
    """For each entry, whether any with its index is flagged."""
    return sum_within(flags * 1, index) > 0


def kept_rows(sample: Sample) -> Array:
    """Which rows count, in a cleaned sample: there a masked row has a weight of 0."""
    return mask_of(sample) if sample.weights is None else sample.weights != 0


def pooled_labels(engine: Engine, arrays: Sequence[AnyArray]) -> Array:
    """An entry for each row of each sample in turn, from all devices."""
    return xp.concatenate([gathered(engine, array) for array in arrays])


def pooled_field(engine: Engine, samples: Sequence[Sample], name: str) -> Array:
    """`pooled_labels` of the samples' "groups", "strata" or "mask"."""
    return pooled_labels(engine, [getattr(sample, name) for sample in samples])


def pooled_kept(engine: Engine, samples: Sequence[Sample]) -> Array:
    """`pooled_labels` of whether each row counts."""
    return pooled_labels(engine, list(map(kept_rows, samples)))


def unit_numbers(engine: Engine, sample: Sample) -> tuple[Array, Array]:
    """For each row of all devices: the number of its unit, from 0, and whether the row counts."""
    kept = gathered(engine, kept_rows(sample))
    return renumbered([gathered(engine, sample.groups)], kept), kept


def by_sample(engine: Engine, values: Array, samples: Sequence[Sample]) -> list[Array]:
    """The inverse of `pooled_labels`."""
    lengths = np.array([len(sample.points) for sample in samples])
    ends = np.cumsum(lengths) * (len(values) // lengths.sum())
    return [local_share(engine, piece) for piece in xp.split(values, ends[:-1])]


def sides_of(engine: Engine, samples: Sequence[Sample]) -> Array:
    """For each pooled row, the place of its sample in the list."""
    return pooled_labels(engine, [np.full(len(s.points), i) for i, s in enumerate(samples)])


def with_units(engine: Engine, samples: Sequence[Sample]) -> list[Sample]:
    """If any sample has groups, all do: in the others each row is a unit."""
    if len({sample.groups is None for sample in samples}) < 2:
        return list(samples)
    kept = pooled_kept(engine, samples)
    alone = pooled_labels(engine, [np.full(len(s.points), s.groups is None) for s in samples])
    labels = [np.zeros(len(s.points), np.int32) if s.groups is None else s.groups for s in samples]
    units = renumbered([alone * (1 + xp.arange(len(kept))), pooled_labels(engine, labels)], kept)
    new_groups = by_sample(engine, units, samples)
    return [
        sample._replace(groups=groups) for sample, groups in zip(samples, new_groups, strict=True)
    ]


def part_sizes(engine: Engine, sample: Sample) -> Array:
    """For each row, how many rows of its unit the sample has, as a float of 1 or more."""
    unit, kept = unit_numbers(engine, sample)
    sizes = sum_within(kept.astype(np.int32), unit)
    return local_share(engine, xp.maximum(sizes, 1)).astype(sample.points.dtype)


def count_units(engine: Engine, sample: Sample) -> Array:
    """The number of units that count, which are rows if the sample has no groups."""
    if sample.groups is None:
        return total(engine, kept_rows(sample))
    unit, kept = unit_numbers(engine, sample)
    return xp.max(kept * (unit + 1))


def look_up(entries: Array, index: Count) -> Array:
    """The entries at an index, which is clipped to their range."""
    return xp.take(entries, index, axis=0, mode="clip")
