"""The back end for any kernel: visit every pair, a tile at a time."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import cond, joined, stop_gradient, tracing, xp
from jmmd._designs.units import Parts
from jmmd._devices import Engine, others, total
from jmmd._engine.blocks import Pairs, lost_offsets
from jmmd._engine.gram import (
    FACTORS,
    WITHIN_STRATA,
    Gram,
    Labelling,
    Moments,
    Products,
    Quadratic,
    Strata,
    Tables,
    by_cell,
    sizes_of,
    unit_of,
)
from jmmd._engine.loops.tiles import over_pairs
from jmmd._engine.loops.weighted import weighted_sums
from jmmd._engine.rounding import Rounding, of_plain_values, of_terms
from jmmd._engine.rows import embedded_rows, over_rows, whole_tile
from jmmd._engine.sums import Sums
from jmmd._formulas.family import Family, Profiles
from jmmd._formulas.interface import AbstractKernel, made_for
from jmmd._formulas.plans import Frame, Plan, unchanged
from jmmd._numerics import any_in_batch
from jmmd._pytree import PyTree
from jmmd._samples.rows import Rows, length

_ONE_TILE = 2**23  # products, up to which one tile of both samples beats a tile for each block


class TiledGram(Gram):
    """Every sum, by XLA on any device."""

    @functools.cached_property
    def plan(self) -> Plan:
        return made_for(_plan, self.kernel, self.frame, self.levelled)

    def mmd2(self, x: Rows, y: Rows, unbiased: bool) -> Array:
        rows, columns = len(x.weight) + len(y.weight), x.data[0].size
        small = not self.kernel._needs_jax() and rows**2 * (columns + 32) <= _ONE_TILE
        if unbiased or not (small and tracing()):
            return super().mmd2(x, y, unbiased)
        pooled = Rows(xp.concatenate([x.data, y.data]), xp.concatenate([-x.weight, y.weight]))
        return self.mean([pooled], [(0, 0)], False)[0]

    def mean(self, samples: Sequence[Rows], pairs: Pairs, distinct: bool) -> list[Array]:
        found = block_sums(self.engine, self.plan, self._embedded(samples), pairs, distinct)
        return [
            value + self._shift(samples[i]) if i == j and distinct else value
            for value, (i, j) in zip(found, pairs, strict=True)
        ]

    def apply(self, samples: Sequence[Rows], pairs: Pairs) -> list[Array]:
        visit = Partial(_both_sums if any(i == j for i, j in pairs) else _row_sums, self.plan.tile)
        return [sums.a for sums in over_pairs(self.engine, visit, self._embedded(samples), pairs)]

    def moments(self, samples: Sequence[Rows], pairs: Pairs) -> list[Moments]:
        visit = Partial(_moments, self.plan.tile, 1 / self.magnitude)
        found = over_pairs(self.engine, visit, self._embedded(samples), pairs)
        return [
            Moments(a, b, square, self._shift(samples[i]) / self.magnitude if i == j else 0.0)
            for (square, a, b), (i, j) in zip(found, pairs, strict=True)
        ]

    def own(self, points: Array) -> Array:
        rows = Rows(self._embed(points), None)
        return over_rows(self.engine, Partial(_own, self.plan.tile), rows).a

    def tables(self, points: Array, parts: Parts) -> Tables:
        return self._alone().tables(points, parts)

    def quadratic(self, points: Array, design: Labelling) -> Quadratic:
        return self._alone().quadratic(points, design)

    def table(self, points: Array, parts: Parts, distinct: bool) -> Array:
        rows = celled_rows(self.engine, self._embed(points), parts, distinct)
        visit = table_visit(self.plan.tile, parts.cells)
        table, _ = over_pairs(self.engine, visit, [rows], [(0, 0)], distinct=distinct)[0].total
        return (table + table.T) / 2

    def within_strata(
        self, samples: Sequence[Rows], strata: Sequence[Strata], pairs: Pairs, distinct: bool
    ) -> list[Any]:
        rows = [
            Rows(
                (self._embed(s.data, own.anchor), own.label, s.unit if distinct else None), s.weight
            )
            for s, own in zip(samples, strata, strict=True)
        ]
        visit = Partial(_in_strata, self.plan.tile)
        return [s.a for s in over_pairs(self.engine, visit, rows, pairs, distinct=distinct)]

    def against(self, anchors: Array, weights: Array) -> Partial:
        return Partial(_against, self.plan, self._embed(anchors), weights)

    def columns(self, points: Array) -> Partial:
        return Partial(_column, self.plan.tile, self._embed(points))

    def products(self, other: Any, rows: Rows, distinct: bool, squares: bool) -> Products:
        data = self._embed(rows.data[0]), other._embed(rows.data[1])
        visit = Partial(_products, [self.plan.tile, other.plan.tile])
        found = over_pairs(
            self.engine, visit, [Rows(data, rows.weight)], [(0, 0)], distinct=distinct
        )
        (both, *own), sums, _ = found[0]
        return Products(both, sums, own if squares else [None, None])

    def matrix(self, a: Array, b: Array) -> Array:
        return whole_tile(self.plan.tile, self._embed(a), self._embed(b))

    def offsets(self, points: Array, anchors: Any = None) -> Any:
        centring = self.plan.centring
        return centring and centring.offsets(self._embed(points, anchors))

    def rounding(self, samples: Sequence[Rows], anchors: Any = None) -> Rounding:
        if (formulas := self.kernel._formulas()) is None:
            probe = self.frame.probe
            return of_plain_values(self.engine, self.matrix(probe, probe), self.plan.level, samples)

        def matrix(embed: Any, points: Array) -> Array:
            points = self.widened(points)
            return points if embed is None else embedded_rows(self.engine, embed, points)

        return of_terms(self.engine, formulas, matrix, self.frame, samples, anchors)

    @property
    def is_centred(self) -> Any:
        return False if self.plan.centring is None else self.plan.centring.far

    @property
    def level(self) -> Any:
        return self.plan.level

    @property
    def magnitude(self) -> Array:
        size = stop_gradient(xp.maximum(abs(self.plan.diagonal).max(), abs(self.plan.level)))
        return xp.where(size > 0, size, 1)

    @property
    def diagonal(self) -> Array:
        return self.plan.diagonal / self.magnitude

    def _alone(self) -> "TiledFamilies":
        alone = Profiles(Partial(unchanged), xp.reshape(self.plan.level, 1))
        return TiledFamilies(self.engine, self._embed, [Family(self.plan.tile, [alone])])

    def _shift(self, rows: Rows) -> Any:
        """What a sum over distinct pairs lacks: a(x) + a(y) cancels only with equal weights."""
        if (offsets := self.offsets(rows.data)) is None:
            return 0.0
        add_up = functools.partial(total, self.engine)
        return 2 * add_up(
            lost_offsets(add_up, rows.weight, others(self.engine, rows.weight), offsets)
        )

    def _embed(self, points: Array, anchors: Any = None) -> PyTree:
        embed, given = self.plan.embed, [self.widened(points)]
        if anchors is not None and self.plan.centring:
            embed, given = self.plan.centring.embed_about, [*given, self.widened(anchors)]
        return (
            embedded_rows(self.engine, embed, *given) if self.kernel._needs_jax() else embed(*given)
        )

    def _embedded(self, samples: Sequence[Rows]) -> list[Rows]:
        return [Rows(self._embed(rows.data), rows.weight) for rows in samples]


@dataclasses.dataclass(frozen=True)
class TiledFamilies:
    """Kernels that share each tile's distances and labels."""

    engine: Engine
    embed: Callable[[Array], PyTree]
    families: list[Family]

    def tables(self, points: Array, parts: Parts) -> Tables:
        rows = celled_rows(self.engine, self.embed(points), parts, True)
        visit = Partial(_tables, self.families, np.empty((parts.cells, 0), bool))
        sums, square = over_pairs(self.engine, visit, [rows], [(0, 0)])[0].total
        sizes = sizes_of(self.levels, square, sums.sum(axis=(1, 2)), parts.weight.sum())
        return Tables((sums + sums.mT) / 2, *sizes)

    def quadratic(self, points: Array, design: Labelling) -> Quadratic:
        engine, visit = self.engine, Partial(_forms, self.families, design)
        places = design.places(engine, len(points))
        labels = over_rows(engine, Partial(_labels, design), places).a
        rows = Rows((self.embed(points), labels, places.data), places.weight)
        form, linear, square = over_pairs(engine, visit, [rows], [(0, 0)], costly=True)[0].total
        sizes = sizes_of(self.levels, square, form[:, -1], design.size)
        return Quadratic(form[:, :-1], linear[:, :-1], form[:, -1], *sizes)

    def moments(self, samples: Sequence[Rows], pairs: Pairs) -> list[Moments]:
        rows = [Rows((self.embed(own.data),), own.weight) for own in samples]
        found = over_pairs(self.engine, Partial(_each_moments, self.families), rows, pairs)
        return [Moments(a, b, square) for square, a, b in found]

    @property
    def levels(self) -> Array:
        return joined([stack.level for family in self.families for stack in family.profiles])


def block_sums(
    engine: Engine, plan: Plan, samples: Sequence[Rows], pairs: Pairs, distinct: bool
) -> list[Array]:
    """`Gram.mean`, of rows that the plan has embedded."""

    def by(tile: Partial, rows: Sequence[Rows]) -> Callable[[], list[Array]]:
        return lambda: weighted_sums(engine, tile, rows, pairs, distinct)

    if plan.near is None or engine.axis_name is not None:
        return by(plan.tile, samples)()
    # One branch for the whole sum is far cheaper than the one that each tile has.
    data, far = zip(*(plan.near.prepare(rows.data) for rows in samples), strict=True)
    ready = [rows._replace(data=own) for rows, own in zip(samples, data, strict=True)]
    too_far = any_in_batch(functools.reduce(operator.or_, far))
    return cond(too_far, by(plan.tile, samples), by(plan.near.tile, ready))


def celled_rows(engine: Engine, data: PyTree, parts: Parts, distinct: bool) -> Rows:
    """What `table_visit` takes: each row's data, its cell and its unit."""
    part, weight, *_ = parts.places(engine, length(Rows(data, None)))
    cell = xp.clip(parts.side[part], 0, parts.cells - 1).astype(np.int32)
    return Rows((data, cell, parts.units(part) if distinct else None), weight)


def table_visit(tile: Partial, cells: int) -> Partial:
    return Partial(_table, tile, np.empty((cells, 0), bool))


def _plan(kernel: AbstractKernel, frame: Frame, levelled: bool) -> Plan:
    return kernel._plan(frame, levelled)


def _against(plan: Plan, anchors: PyTree, weights: Array, rows: Array) -> Array:
    return plan.tile(plan.embed(rows), anchors) @ weights


def _column(tile: Partial, rows: PyTree, place: Array) -> Array:
    return tile(jax.tree.map(lambda leaf: leaf[place][None], rows), rows)[0]


def _products(tiles: list[Partial], a: Rows, b: Rows, off_diagonal: Any) -> Sums:
    both = [off_diagonal(tile(*rows)) for tile, *rows in zip(tiles, a.data, b.data, strict=True)]
    totals = [a.weight @ (both[i] * both[j] @ b.weight) for i, j in FACTORS]
    return Sums(totals, [k @ b.weight for k in both], [a.weight @ k for k in both])


def _own(tile: Partial, rows: Rows) -> Sums:
    return Sums(None, xp.diag(tile(rows.data, rows.data)))


def _labels(design: Labelling, places: Rows) -> Sums:
    return Sums(None, design.labels(places.data))


def _row_sums(tile: Partial, a: Rows, b: Rows, _: Any) -> Sums:
    return Sums(None, tile(a.data, b.data) @ b.weight)


def _both_sums(tile: Partial, a: Rows, b: Rows, _: Any) -> Sums:
    """Within one sample a tile stands for its mirror image too."""
    k = tile(a.data, b.data)
    return Sums(None, k @ b.weight, a.weight @ k)


def _in_strata(tile: Partial, a: Rows, b: Rows, off_diagonal: Any) -> Sums:
    alike = (a.data[1][:, None] == b.data[1]).astype(a.weight.dtype)
    alike = apart(off_diagonal(alike), a.data[2], b.data[2])
    both = alike * tile(a.data[0], b.data[0]), alike
    return Sums(None, [k @ b.weight for k in both], [a.weight @ k for k in both])


def _moments(tile: Partial, scale: Array, a: Rows, b: Rows, off_diagonal: Any) -> Sums:
    k = off_diagonal(scale * tile(a.data, b.data))
    return Sums(a.weight @ ((k * k) @ b.weight), k @ b.weight, a.weight @ k)


def _each_moments(families: list[Family], a: Rows, b: Rows, off_diagonal: Any) -> Sums:
    def of_one(shared: Array, kernel: Profiles) -> Sums:
        k = off_diagonal(kernel.value(shared))
        return Sums(a.weight @ ((k * k) @ b.weight), k @ b.weight, a.weight @ k)

    return jax.tree.map(xp.transpose, _of_each(of_one, families, a, b))


def _table(tile: Partial, cells: Array, a: Rows, b: Rows, off_diagonal: Any) -> Sums:
    """A table and the sum of k². Only the length of `cells` matters."""
    k = apart(off_diagonal(tile(a.data[0], b.data[0])), a.data[2], b.data[2])
    return Sums((_by_cells(k, a, b, len(cells)), a.weight @ ((k * k) @ b.weight)))


def _tables(families: list[Family], cells: Array, a: Rows, b: Rows, off_diagonal: Any) -> Sums:
    def of_one(shared: Array, kernel: Profiles) -> tuple[Array, Array]:
        k = apart(off_diagonal(kernel.value(shared)), a.data[2], b.data[2])
        squares = (k * (1 / unit_of(kernel.level))) ** 2
        return _by_cells(k, a, b, len(cells)), a.weight @ (squares @ b.weight)

    return Sums(_of_each(of_one, families, a, b))


def _by_cells(k: Array, a: Rows, b: Rows, cells: int) -> Array:
    return by_cell(b.data[1], b.weight, by_cell(a.data[1], a.weight, k, cells).T, cells).T


def _of_each(of_one: Any, families: list[Family], a: Rows, b: Rows) -> PyTree:
    """`of_one(shared tile, kernel)`, stacked for all kernels."""
    found = []
    for tile, profiles in families:
        with_tile = functools.partial(of_one, tile(a.data[0], b.data[0]))
        found += [jax.lax.map(with_tile, stack) for stack in profiles]
    return joined(found)


def apart(k: Array, units_a: Any, units_b: Any) -> Array:
    """A tile without the pairs within one unit, if there are units."""
    return k if units_a is None else xp.where(units_a[:, None] == units_b, 0, k)


def _forms(families: list[Family], design: Labelling, a: Rows, b: Rows, off_diagonal: Any) -> Sums:
    va, vb = (design.centred(rows.data[1], rows.data[2], rows.weight) for rows in (a, b))
    units, strata = ([of(rows.data[2]) for rows in (a, b)] for of in (design.units, design.strata))

    def of_one(shared: Array, kernel: Profiles) -> tuple[Array, ...]:
        k = apart(off_diagonal(kernel.value(shared)), *units)
        squares = (k * (1 / unit_of(kernel.level))) ** 2
        if strata[0] is not None:
            k = xp.where(strata[0][:, None] == strata[1], (1 + WITHIN_STRATA) * k, k)
        # A product with a vector beats a column sum on a CPU.
        form = xp.sign(a.weight) @ (va * (k @ vb))
        return form, k @ b.weight, a.weight @ k, a.weight @ (squares @ b.weight)

    form, by_a, by_b, square = _of_each(of_one, families, a, b)
    return Sums((form, (by_a @ va + by_b @ vb) / 2, square))
