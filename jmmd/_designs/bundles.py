"""Which labellings of the pooled rows a test compares.

Each sample's rows are dealt at random into bundles of one size, which are as exchangeable as rows.
The few that fill no bundle keep their labels. The bundles are pooled in the order of one random
permutation, and labelling b gives the bundle at place p the label of rank permutation_b(p). The
first permutation is the one that ordered the bundles, so labelling 0 is the observed one. Under the
null the pooled rows say nothing about which of the permutations that was. Whatever is computed from
them alone, rounding included, leaves the test exact, and the permutations need only be independent
and alike.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import any_in_batch, cond, xp
from jmmd._checks import check_fits
from jmmd._designs.restricted import Labels, Restricted, restricted
from jmmd._designs.selection import arrange, capacity, count, draw_permutations, permute, take
from jmmd._designs.sizes import bundle_size, rooms_for
from jmmd._designs.units import Parts, look_up, pooled_field, pooled_kept, sides_of
from jmmd._devices import Engine, gathered, places_here
from jmmd._numerics import choose
from jmmd._pytree import STATIC, Frozen
from jmmd._samples import Sample
from jmmd._samples.rows import Rows
from jmmd._types import PyTree


class Design(Frozen):
    """The labellings that a test compares, of m rows of x and n rows of y.

    Ranks run over the bundles of x and then those of y. Places hold the bundles' rows, and then the
    rows that keep their labels, which make one more bundle for x and one for y.
    """

    bits: Array  # of each permutation; the last is a spare
    m: Array  # as a float, like n; the other numbers are integers
    n: Array
    bundle: Array  # the rows in one
    free_x: Array  # the bundles of x that are permuted
    free: Array  # those of both samples
    held_x: Array  # the rows of x that keep their label
    rows: Array
    rooms: tuple[int | None, ...] = dataclasses.field(metadata=STATIC)  # from `rooms_for`

    @property
    def size(self) -> Array:
        return self.m + self.n

    @property
    def columns(self) -> int:
        return self.bits.shape[-1]

    @property
    def bundles(self) -> Array:
        return self.free + 2

    def places(self, engine: Engine, rows: int) -> Rows:
        places = places_here(engine, rows)
        return Rows(places, (places < self.rows).astype(self.m.dtype))

    def labels(self, places: Array) -> Array:
        """`(places, columns)`: whether each permutation gives the place to x."""
        rank = permute(self.bits, self._bundle_at(places)[:, None], self.free)
        return (rank < self.free_x) | (rank == self.free)

    def centred(self, labels: Array, places: Array, weight: Array) -> Array:
        """Weighted labels that add up to 0. The spare column has the weights, for plain sums."""
        spare = xp.arange(self.columns) == self.columns - 1
        return weight[:, None] * xp.where(spare, 1, xp.where(labels, self.n, -self.m) / self.size)

    def by_bundle(self, rows: int, room: int) -> tuple[Parts, Array]:
        """The rows of all devices, with their bundles as cells, and a place in each bundle."""
        places, cells = xp.arange(rows, dtype=np.int32), xp.arange(room)
        weight = (places < self.rows).astype(self.m.dtype)
        cell = self._bundle_at(places)
        firsts = xp.minimum(cells, self.free) * self.bundle + (cells > self.free) * self.held_x
        return Parts(places, weight, xp.minimum(cell, room - 1), None, room, 1).padded(), firsts

    def units(self, places: Array) -> None:
        return None

    def strata(self, places: Array) -> None:
        return None

    def source(self, places: Array) -> tuple[Array, Array]:
        """Whether the first permutation puts a row of x at each place, and which of its sample."""
        bundle, dealt = self._bundle_at(places), self.free * self.bundle
        if all(self.rooms):  # a table will serve, so there are far fewer bundles than places
            ranks = xp.arange(max(filter(None, self.rooms)))
            rank = look_up(permute(self.bits[..., 0], ranks, self.free), bundle)
        else:
            rank = permute(self.bits[..., 0], bundle, self.free)
        in_x = (rank < self.free_x) | (rank == self.free)
        before = xp.where(in_x, 0, self.free_x * self.bundle)
        held = places - xp.where(in_x, dealt - self.free_x * self.bundle, self.held_x)
        free = rank * self.bundle + places - bundle * self.bundle
        return in_x, xp.where(places < dealt, free, held) - before

    def _bundle_at(self, places: Array) -> Array:
        dealt = self.free * self.bundle
        held = self.free + (places >= dealt + self.held_x)
        return xp.where(places < dealt, places // self.bundle, held)


class Bundled(NamedTuple):
    """A design as a table of its bundles takes it."""

    parts: Parts
    labels: Array  # `(bundles, labellings)`, from `centred`
    strata: Array | None  # of each bundle


class Pool(NamedTuple):
    """Samples in one order that is blind to their labels, and the design that labels them."""

    rows: Sample
    design: Design | Restricted
    known: Bundled | None = None  # made once, if only one size of table can be needed

    def head(self, engine: Engine, size: int) -> Sample:
        """A subsample that is blind to the labels, the same on every device."""
        ranks = np.arange(min(size, capacity(engine, self.rows)))
        rows = take(
            engine, [self.rows], permute(self.design.bits[..., -1], ranks, self.design.rows)
        )
        return rows._replace(mask=xp.asarray(ranks < self.design.rows))

    def bundled(self, engine: Engine, room: int) -> Bundled:
        design = self.design
        parts, firsts = design.by_bundle(capacity(engine, self.rows), room)
        labels = design.centred(design.labels(firsts), firsts, xp.ones(room, design.m.dtype))
        return Bundled(parts, labels, design.strata(firsts))

    def summed(
        self, engine: Engine, by_table: Callable[[Bundled], PyTree], by_rows: Callable[[], PyTree]
    ) -> PyTree:
        """`by_table` with the smallest table that holds the bundles, or else `by_rows`."""

        def within(room: int | None, *larger: int | None) -> PyTree:
            if room is None:
                return by_rows()

            def here() -> PyTree:
                return by_table(self.known or self.bundled(engine, room))

            if not larger:
                return here()
            too_many = any_in_batch(self.design.bundles > room)
            return cond(too_many, functools.partial(within, *larger), here)

        return within(*self.design.rooms)

    @property
    def left_out(self) -> Array | None:
        """The number of rows that the design cannot use, if there are groups or strata."""
        design = self.design
        if isinstance(design, Design) or (design.stratum is None and design.unit is None):
            return None
        return design.left_out


def pooled(
    engine: Engine,
    key: Array,
    x: Sample,
    y: Sample,
    num_permutations: int,
    held: Sequence[Sample] | None = None,
) -> Pool:
    """Pool two samples for a test. Rows that are `held`, from a `Holdout`, keep their labels."""
    bits, dealing = _drawn(key, num_permutations, capacity(engine, x, y))
    if x.groups is None and x.strata is None:
        pool = _plain(engine, bits, dealing, x, y, held)
    else:
        flags = pooled_field(engine, held, "mask") if held else None
        pool = _restricted(engine, bits, dealing, [x, y], sides_of(engine, [x, y]), flags)
    room, *larger = pool.design.rooms
    return pool if larger or not room else pool._replace(known=pool.bundled(engine, room))


def pooled_sides(
    engine: Engine, key: Array, rows: Sample, num_permutations: int, cells: int, fewest: int
) -> Pool:
    """Pool any number of samples, from `end_to_end`. The smallest gets `fewest` bundles."""
    bits, dealing = _drawn(key, num_permutations, capacity(engine, rows))
    side, bare = gathered(engine, rows.strata), rows._replace(strata=None)
    return _restricted(engine, bits, dealing, [bare], side, None, cells, fewest)


def _drawn(key: Array, num_permutations: int, rows: int) -> tuple[Array, Array]:
    """The bits of the labellings (observed, random and spare), and of two more for dealing."""
    cost = 1024.0 + 16 * min(rows, 1024)  # bytes, for drawing one and for a tile of its labels
    check_fits(
        cost * num_permutations, f"{num_permutations:,} permutations", "Lower num_permutations"
    )
    dealing = draw_permutations(_random.fold_in(key, 1), (2,))
    return draw_permutations(key, (num_permutations + 2,)), dealing


def _plain(
    engine: Engine, bits: Array, dealing: Array, x: Sample, y: Sample, held: Sequence[Sample] | None
) -> Pool:
    """The pool of samples with no groups or strata."""
    m, n = count(engine, x), count(engine, y)
    rows = capacity(engine, x, y)
    free_m, free_n = (m - count(engine, held[0]), n - count(engine, held[1])) if held else (m, n)
    minimum = min if isinstance(free_m + free_n, int) else xp.minimum  # Python integers stay so
    smaller = minimum(free_m, free_n)
    size = bundle_size(smaller, free_m + free_n, lambda size: free_m // size + free_n // size + 2)
    free_x = free_m // size
    free = free_m // size + free_n // size
    design = Design(
        bits=bits,
        m=xp.asarray(m, x.points.dtype),
        n=xp.asarray(n, x.points.dtype),
        bundle=xp.asarray(size, np.int32),
        free_x=xp.asarray(free_x, np.int32),
        free=xp.asarray(free, np.int32),
        held_x=xp.asarray(m - free_x * size, np.int32),
        rows=xp.asarray(m + n, np.int32),
        rooms=rooms_for(free + 2, rows + 2),
    )

    def source(places: Array) -> Array:
        in_x, row = design.source(places)
        # Single rows need no dealing, and those that are held stay last.
        among = xp.where(size > 1, xp.where(in_x, free_m, free_n), 0)
        return permute(dealing[..., 0], row, among, in_x) + xp.where(in_x, 0, m)

    return Pool(arrange(engine, [x, y], source, rows, m + n), design)


def _restricted(
    engine: Engine,
    bits: Array,
    dealing: Array,
    samples: list[Sample],
    side: Array,
    held: Array | None,
    cells: int = 2,
    fewest: int | None = None,
) -> Pool:
    def field(name: str) -> Array | None:
        return None if getattr(samples[0], name) is None else pooled_field(engine, samples, name)

    kept, dtype = pooled_kept(engine, samples), samples[0].points.dtype
    labels = Labels(side, kept, field("groups"), field("strata"), held)
    design, order = restricted(bits, dealing, labels, cells, fewest, dtype)
    ranks = (xp.cumsum(kept) - 1)[order]
    bare = [sample._replace(groups=None, strata=None) for sample in samples]
    rows = arrange(engine, bare, lambda places: look_up(ranks, places), len(kept), design.rows)
    places = design.places(engine, len(rows.points)).data
    # Rows that are left out must not stay among the others, where they could set a scale.
    filler = take(engine, [rows], np.zeros(1, int)).points
    nan_if_unsound = xp.where(design.sound, 1, np.nan).astype(dtype)
    points = choose(rows.mask, rows.points, filler) * nan_if_unsound
    return Pool(rows._replace(points=points, groups=design.units(places)), design)
