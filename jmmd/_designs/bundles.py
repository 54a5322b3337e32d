"""The one permutation mechanism: which labellings of the pooled rows a test compares.

The rows are pooled in the order of one random permutation, and labelling b gives the row at place
p the label of rank permutation_b(p). The first permutation is the one that ordered the rows, so
labelling 0 is the observed one. Under the null the pooled rows say nothing about which of the
permutations that was. Whatever is computed from them alone, rounding included, leaves the test
exact, and the permutations need only be independent and alike.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import xp
from jmmd._checks import check_fits
from jmmd._designs.restricted import Restricted, restricted
from jmmd._designs.selection import arrange, capacity, count, draw_permutations, permute, take
from jmmd._designs.units import kept_rows, look_up, pooled_labels, sides_of
from jmmd._devices import Engine, gathered, num_devices, places_here
from jmmd._numerics import choose
from jmmd._pytree import STATIC, Frozen
from jmmd._samples import Sample
from jmmd._samples.rows import Rows


class Design(Frozen):
    """The labellings that a test compares, of m rows of x and n rows of y.

    Ranks run over the free rows of x, the free rows of y, the held of x and the held of y. Held
    rows keep their labels in every labelling. Ranks count bundles of consecutive places.
    """

    bits: Array  # of each permutation; the last is a spare
    m: Array  # as floats
    n: Array
    free_x: Any  # as integers
    free: Any
    held_x: Any
    rows: Any
    bundle: int = dataclasses.field(metadata=STATIC)

    @property
    def size(self) -> Array:
        return self.m + self.n

    @property
    def columns(self) -> int:
        return self.bits.shape[-1]

    def places(self, engine: Engine, rows: int) -> Rows:
        places = places_here(engine, rows)
        return Rows(places, (places < self.rows).astype(self.m.dtype))

    def labels(self, places: Array) -> Array:
        return self._in_x(permute(self.bits, places[:, None] // self.bundle, self.free))

    def centred(self, labels: Array, places: Array, weight: Array) -> Array:
        spare = xp.arange(self.columns) == self.columns - 1
        return weight[:, None] * xp.where(spare, 1, xp.where(labels, self.n, -self.m) / self.size)

    def units(self, places: Array) -> None:
        return None

    def strata(self, places: Array) -> None:
        return None

    def at_random(self, places: Array) -> Array:
        return places

    def source(self, places: Any) -> Array:
        """Which bundle of x and y, laid end to end, the first permutation puts at each place."""
        rank = permute(self.bits[..., 0], places // self.bundle, self.free)
        free_y = (rank >= self.free_x) & (rank < self.free)
        held_x = (rank >= self.free) & self._in_x(rank)
        return rank + free_y * self.held_x - held_x * (self.free - self.free_x)

    def _in_x(self, rank: Array) -> Array:
        return (rank < self.free_x) | ((rank >= self.free) & (rank < self.free + self.held_x))


class Pool(NamedTuple):
    """Samples in one order that is blind to their labels, and the design that labels them."""

    rows: Sample
    design: Any  # a `Design`, or a `Restricted`

    def head(self, engine: Engine, size: int) -> Sample:
        """A subsample that is blind to the labels, the same on every device."""
        ranks = np.arange(min(size, capacity(engine, self.rows)))
        rows = take(engine, [self.rows], self.design.at_random(ranks))
        return rows._replace(mask=xp.asarray(ranks < self.design.rows))

    @property
    def left_out(self) -> Any:
        """The number of rows in strata that one sample lacks, if there are strata."""
        stratified = isinstance(self.design, Restricted) and self.design.stratum is not None
        return self.design.left_out if stratified else None


def pooled(
    engine: Engine,
    key: Array,
    x: Sample,
    y: Sample,
    num_permutations: int,
    held: Any = None,
    bundle: int = 1,
) -> Pool:
    """`held` are the samples' second parts from `Holdout.parts`, which keep their labels.

    Or else plain rows may be relabelled in random bundles. Those that fill none are left out.
    """
    key, *keys = _random.split(key, 3) if bundle > 1 else [key]
    bits = _drawn(key, num_permutations, capacity(engine, x, y))
    if x.groups is not None or x.strata is not None:
        flags = held and pooled_labels(engine, [part.mask for part in held])
        return _restricted(engine, bits, [x, y], sides_of(engine, [x, y]), 2, flags)
    m, n = count(engine, x) // bundle, count(engine, y) // bundle
    held = [count(engine, part) for part in held] if held else (0, 0)
    design = Design(
        bits,
        m=xp.asarray(m * bundle, x.points.dtype),
        n=xp.asarray(n * bundle, x.points.dtype),
        free_x=xp.asarray(m - held[0], np.int32),
        free=xp.asarray(m + n - sum(held), np.int32),
        held_x=xp.asarray(held[0], np.int32),
        rows=xp.asarray((m + n) * bundle, np.int32),
        bundle=bundle,
    )

    def in_bundles(places: Array) -> Array:
        rank, (x_bits, y_bits) = design.source(places), map(draw_permutations, keys)
        row = xp.where(rank < m, rank, rank - m) * bundle + places % bundle
        from_y = count(engine, x) + permute(y_bits, row, count(engine, y))
        return xp.where(rank < m, permute(x_bits, row, count(engine, x)), from_y)

    step = bundle * num_devices(engine)
    source, size = (
        in_bundles if bundle > 1 else design.source,
        -(-capacity(engine, x, y) // step) * step,
    )
    return Pool(arrange(engine, [x, y], source, size, (m + n) * bundle), design)


def pooled_sides(
    engine: Engine, key: Array, rows: Sample, cells: int, num_permutations: int
) -> Pool:
    """Of any number of samples, from `end_to_end`."""
    bits = _drawn(key, num_permutations, capacity(engine, rows))
    side = gathered(engine, rows.strata)
    return _restricted(engine, bits, [rows._replace(strata=None)], side, cells, None)


def _drawn(key: Array, num_permutations: int, rows: int) -> Array:
    each = 1024.0 + 16 * min(rows, 1024)  # bytes, for drawing one and for a tile of its labels
    check_fits(
        each * num_permutations, f"{num_permutations:,} permutations", "Lower num_permutations"
    )
    return draw_permutations(key, (num_permutations + 2,))


def _restricted(
    engine: Engine, bits: Array, samples: list[Sample], side: Array, cells: int, held: Any
) -> Pool:
    def labels(name: str) -> Any:
        given = [getattr(sample, name) for sample in samples]
        return None if given[0] is None else pooled_labels(engine, given)

    kept, dtype = pooled_labels(engine, list(map(kept_rows, samples))), samples[0].points.dtype
    design, order = restricted(
        bits, side, kept, labels("groups"), labels("strata"), held, cells, dtype
    )
    ranks = (xp.cumsum(kept) - 1)[order]
    bare = [sample._replace(groups=None, strata=None) for sample in samples]
    rows = arrange(engine, bare, lambda places: look_up(ranks, places), len(kept), design.rows)
    places = design.places(engine, len(rows.points)).data
    # Rows that are left out must not stay among the others, where they could set a scale.
    filler = take(engine, [rows], np.zeros(1, int)).points
    points = choose(rows.mask, rows.points, filler) * xp.where(design.sound, 1, np.nan).astype(
        dtype
    )
    return Pool(rows._replace(points=points, groups=design.units(places)), design)
