"""A kernel's sums under the labellings of a permutation test."""

from typing import NamedTuple, Protocol

import jax
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import joined, xp
from jmmd._designs.units import Parts
from jmmd._devices import Engine
from jmmd._engine.blocks import XX
from jmmd._engine.ops.spec import Side
from jmmd._engine.ops.visits import OffDiagonal, between_units
from jmmd._engine.ring import over_blocks
from jmmd._engine.rows import over_rows
from jmmd._engine.sums import Sums
from jmmd._engine.tiles import Tiles, over_tiles, with_tiles
from jmmd._formulas.family import Family, of_each_member
from jmmd._samples.rows import Rows
from jmmd._types import PyTree

WITHIN_STRATA = 2.0  # pairs within one stratum count this much more, so opposite changes show too
_FEW_ROWS = 384  # past these, three tiles or more skip a third of the pairs


class Quadratic(NamedTuple):
    """Sums under centred labels v, for K that is 0 within units. The first axis is the kernel."""

    form: Array  # v'Kv, for each labelling
    linear: Array  # v'K1, for each labelling
    total: Array  # 1'K1
    typical: Array  # the size of the terms that were added, and so of their rounding
    mean_square: Array  # of k over distinct pairs; NaN if no tile was made


class Tables(NamedTuple):
    """`Gram.table` over pairs of different units. The first axis is the kernel."""

    sums: Array
    typical: Array  # the size of the terms that were added, and so of their rounding
    mean_square: Array  # of k over distinct pairs; NaN if no tile was made


class Labelling(Protocol):
    """What a Gram asks of a design."""

    def places(self, engine: Engine, rows: int) -> Rows:
        """The place of each of this device's pooled rows, and its share of the part there."""

    def labels(self, places: Array) -> Array:
        """Each place's label in each labelling, in a byte at most. The last column is a spare."""

    def centred(self, labels: Array, places: Array, weight: Array) -> Array:
        """The labels as weighted numbers that sum to 0, with the spare replaced by `weight`."""

    def units(self, places: Array) -> Array | None:
        """Each place's unit, or None if each row is one. A design with units is a `Parts` too."""

    def strata(self, places: Array) -> Array | None:
        """A number for each place's stratum, or None if there are no strata."""

    @property
    def size(self) -> Array:
        """The number of parts, as a float."""

    @property
    def columns(self) -> int:
        """The number of labellings, with the spare."""


class Grams(Protocol):
    """One kernel or several, as a permutation test sums them."""

    def tables(self, points: Array, parts: Parts) -> Tables:
        """Sums between bundles of the pooled rows, from which those of any labelling follow."""

    def quadratic(self, points: Array, design: Labelling) -> Quadratic:
        """Sums over the pooled rows under every labelling, where a table would be too large."""


def quadratic(
    engine: Engine, families: list[Family], embedded: PyTree, design: Labelling
) -> Quadratic:
    """The forms, from each tile of pairs and each tile of labels. No fused code has them."""
    places = design.places(engine, len(jax.tree.leaves(embedded)[0]))
    labels = over_rows(engine, Partial(_labels, design), places).a

    def of_tiles(a: Tiles, b: Tiles | None = None) -> Sums:
        return over_tiles(Partial(_forms, families, design), a, b, distinct=True)

    def meet(sides: list[Side]) -> Sums:
        rows = (Rows(side.points, side.weights) for side in sides)
        return with_tiles(engine, of_tiles, *rows, fewest=3 if len(labels) > _FEW_ROWS else 1)

    pooled = Side([embedded, labels, places.data], places.weight)
    form, linear, square = over_blocks(engine, meet, [pooled], [XX])[0].total
    levels = joined([stack.level for family in families for stack in family.profiles])
    sizes = typical_sizes(levels, square, form[:, -1], design.size)
    return Quadratic(form[:, :-1], linear[:, :-1], form[:, -1], *sizes)


def unit_of(level: Array) -> Array:
    """A size in which the values of an unbounded kernel can be squared."""
    return xp.maximum(xp.abs(level), 1)


def typical_sizes(level: Array, square: Array, total: Array, parts: Array) -> tuple[Array, Array]:
    """`typical` and `mean_square`, from the sums of (k - level)² in `unit_of` and of k - level."""
    pairs = parts * (parts - 1)
    typical = unit_of(level) * xp.sqrt(square / pairs)
    return typical, typical**2 + 2 * level * total / pairs + level**2


def _labels(design: Labelling, places: Rows) -> Sums:
    return Sums(None, design.labels(places.data))


def _forms(
    families: list[Family], design: Labelling, a: Rows, b: Rows, off_diagonal: OffDiagonal
) -> Sums:
    """One tile's v'Kv and v'K1 for each kernel and labelling, and its sum of squares."""
    (points_a, labels_a, places_a), (points_b, labels_b, places_b) = a.data, b.data
    va = design.centred(labels_a, places_a, a.weight)
    vb = design.centred(labels_b, places_b, b.weight)
    units_a, units_b = design.units(places_a), design.units(places_b)
    strata_a, strata_b = design.strata(places_a), design.strata(places_b)

    def of_member(k: Array, level: Array) -> tuple[Array, ...]:
        k = between_units(off_diagonal(k), units_a, units_b)
        squares = (k * (1 / unit_of(level))) ** 2
        if strata_a is not None:
            k = xp.where(strata_a[:, None] == strata_b, (1 + WITHIN_STRATA) * k, k)
        # A product with a vector beats a column sum on a CPU.
        form = xp.sign(a.weight) @ (va * (k @ vb))
        return form, k @ b.weight, a.weight @ k, a.weight @ (squares @ b.weight)

    form, by_a, by_b, square = of_each_member(of_member, families, points_a, points_b)
    return Sums((form, (by_a @ va + by_b @ vb) / 2, square))
