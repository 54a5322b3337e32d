"""The `Gram` whose sums are native code."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jmmd import _native
from jmmd._arrays import cond, stop_gradient, tracing, xp
from jmmd._designs.units import Parts
from jmmd._devices import combine, local, num_devices
from jmmd._engine.backends.native.calls import native_sums
from jmmd._engine.backends.native.layout import SIDES, Request, Side, kernel_arrays
from jmmd._engine.backends.native.primitives import Arrays
from jmmd._engine.backends.tiles import TiledGram, celled_rows
from jmmd._engine.blocks import MMD2, Pairs, block_weights
from jmmd._engine.gram import Gram, Moments, Products, Strata, Tables, sizes_of, unit_of
from jmmd._engine.loops.ring import circulate
from jmmd._engine.rows import embedded_rows
from jmmd._engine.sums import Sums, added, both_orders
from jmmd._formulas.interface import AbstractKernel, made_for
from jmmd._formulas.planning import with_levels
from jmmd._formulas.plans import Frame
from jmmd._formulas.terms import Formula, Term
from jmmd._numerics import any_in_batch
from jmmd._samples.rows import Rows


def _unless_centred(method: Callable[..., Any]) -> Callable[..., Any]:
    """The method, or the tiles' own where a polynomial's rows are far from 0."""

    @functools.wraps(method)
    def chosen(self: "NativeGram", *args: Any) -> Any:
        if not self._has_polynomials:
            return method(self, *args)
        far, tiles = any_in_batch(self.is_centred), self._tiles()
        return cond(
            far, lambda: getattr(tiles, method.__name__)(*args), lambda: method(self, *args)
        )

    return chosen


@dataclasses.dataclass(frozen=True, eq=False)
class NativeGram(TiledGram):
    """Tiles give `quadratic`, `against`, `columns`, `own`, `matrix` and centred polynomials."""

    formulas: list[Formula]  # the kernel's

    @_unless_centred
    def mmd2(self, x: Rows, y: Rows, unbiased: bool) -> Array:
        if num_devices(self.engine) > 1:
            return Gram.mmd2(self, x, y, unbiased)
        # The level cancels, so the handler can choose it, and nothing else need be compiled.
        sides = self._sides([x, y])
        sources = [
            [term.for_columns(points.shape[1]) for term in formula.terms]
            for formula, points in zip(self.formulas, sides[0].points, strict=True)
        ]
        weights = block_weights(self.engine, x, y, unbiased)
        factors = [factor / weight for factor, weight in zip(MMD2.values(), weights, strict=True)]
        found = self._call(sources, sides, unbiased, ("total",), factors=factors, blocks=list(MMD2))
        return combine(self.engine, found["total"])

    @_unless_centred
    def mean(self, samples: Sequence[Rows], pairs: Pairs, distinct: bool) -> list[Array]:
        sources = self._sources()

        def meet(sides: list[Side]) -> Sums:
            return Sums(self._call(sources, sides, distinct, ("total",), factors=[1])["total"])

        return [found.total for found in self._blocks(meet, self._sides(samples), pairs)]

    @_unless_centred
    def apply(self, samples: Sequence[Rows], pairs: Pairs) -> list[Array]:
        meet = functools.partial(self._row_sums, self._sources(), False)
        return [found.a for found in self._blocks(meet, self._sides(samples), pairs)]

    def within_strata(
        self, samples: Sequence[Rows], strata: Sequence[Strata], pairs: Pairs, distinct: bool
    ) -> list[Any]:
        if self._has_polynomials:  # which are centred in each stratum
            return super().within_strata(samples, strata, pairs, distinct)
        kernels = self._sources(), [[Term("constant")]]

        def meet(sides: list[Side]) -> Sums:
            _, a, b = zip(*(self._row_sums(own, distinct, sides) for own in kernels), strict=True)
            return Sums(None, a, b)

        sides = [
            side._replace(strata=own.label, units=rows.unit if distinct else None)
            for side, rows, own in zip(self._sides(samples), samples, strata, strict=True)
        ]
        return [found.a for found in self._blocks(meet, sides, pairs)]

    @_unless_centred
    def moments(self, samples: Sequence[Rows], pairs: Pairs) -> list[Moments]:
        scale = 1 / self.magnitude
        sources = [[t._replace(weight=t.weighted(scale)) for t in own] for own in self._sources()]
        meet = functools.partial(self._row_sums, sources, True, square=True)
        found = self._blocks(meet, self._sides(samples), pairs)
        # Under `shard_map`, a shift of 0 must vary between devices as that of the tiles does.
        return [
            Moments(a, b, square, xp.zeros_like(square) if i == j else 0.0)
            for (square, a, b), (i, j) in zip(found, pairs, strict=True)
        ]

    @_unless_centred
    def table(self, points: Array, parts: Parts, distinct: bool) -> Array:
        return self._tabled(self._sources(), points, parts, distinct, ("table",))["table"]

    @_unless_centred
    def tables(self, points: Array, parts: Parts) -> Tables:
        sources = self._sources()
        level = xp.reshape(sum(term.weighted(term.level) for own in sources for term in own), 1)
        unit = stop_gradient(unit_of(level[0]))
        sources = [[t._replace(weight=t.weighted(1 / unit)) for t in own] for own in sources]
        found = self._tabled(sources, points, parts, True, ("table", "square"))
        return _as_tables(unit * found["table"][None], found["square"], level, parts)

    def products(self, other: Gram, rows: Rows, distinct: bool, squares: bool) -> Products:
        if not isinstance(other, NativeGram):
            return super().products(other, rows, distinct, squares)
        here = functools.partial(self._products, other, rows, distinct, squares)
        if not (self._has_polynomials or other._has_polynomials):
            return here()
        in_tiles = functools.partial(self._tiles().products, other, rows, distinct, squares)
        return cond(any_in_batch(self.is_centred | other.is_centred), in_tiles, here)

    def _products(self, other: "NativeGram", rows: Rows, distinct: bool, squares: bool) -> Products:
        sources = self._sources(), other._sources()
        matrices = self._matrices(rows.data[0]), other._matrices(rows.data[1])

        def summed(meet: Callable[[list[Side]], Sums], points: list[Array]) -> Sums:
            return self._blocks(meet, [Side(points, rows.weight)], [(0, 0)])[0]

        def product(sides: list[Side]) -> Sums:
            both, second = sources[0] + sources[1], len(sources[0])
            found = self._call(both, sides, distinct, ("total",), factors=[1], second=second)
            return Sums(found["total"])

        each = [
            summed(functools.partial(self._row_sums, terms, distinct, square=squares), points)
            for terms, points in zip(sources, matrices, strict=True)
        ]
        both = summed(product, matrices[0] + matrices[1]).total
        return Products(both, [own.a for own in each], [own.total for own in each])

    def against(self, anchors: Array, weights: Array) -> Partial:
        self._allow_tiles("the rows' scores")
        return super().against(anchors, weights)

    def offsets(self, points: Array, anchors: Any = None) -> Any:
        return super().offsets(points, anchors) if self._has_polynomials else None

    @property
    def checks_input(self) -> bool:
        plain = all(formula.embed is None for formula in self.formulas)
        whole = self.frame.size > 0 and num_devices(self.engine) == 1
        return plain and whole and tracing() and not self._has_polynomials

    @property
    def _has_polynomials(self) -> bool:
        return any(term.profile == "polynomial" for _, terms in self.formulas for term in terms)

    def _tiles(self) -> TiledGram:
        return TiledGram(self.engine, self.kernel, self.frame, self.width, self.levelled)

    def _allow_tiles(self, what: str) -> None:
        if self.engine.backend == "native":
            raise unserved(what)

    def _sources(self) -> list[list[Term]]:
        """The terms of each formula, with their levels."""
        return made_for(_with_levels, self.kernel, self.frame, self.levelled)

    def _matrices(self, points: Array) -> list[Array]:
        points = self.widened(points)
        return [
            points if embed is None else embedded_rows(self.engine, embed, points)
            for embed, _ in self.formulas
        ]

    def _sides(self, samples: Sequence[Rows]) -> list[Side]:
        return [Side(self._matrices(rows.data), rows.weight, rows.filled) for rows in samples]

    def _call(
        self,
        sources: list[list[Term]],
        sides: list[Side],
        distinct: bool,
        results: tuple[str, ...],
        *,
        factors: Sequence[Any] = (),
        blocks: Pairs = (),
        cells: int = 0,
        second: int = 0,
    ) -> Arrays:
        """On this device's rows. With no `blocks`, it sums the one that the sides make."""
        dtype = self.frame.probe.dtype
        groups, arrays = kernel_arrays(sources, dtype)
        if factors:
            arrays["factors"] = xp.array(factors, dtype)
        own_levels, blocks = bool(blocks), tuple(blocks) or ((0, len(sides) - 1),)
        request = Request(
            local(self.engine),
            groups,
            own_levels,
            blocks,
            distinct,
            results,
            cells,
            self.checks_input and own_levels,
            isinstance(self, NativeFamily),
            second,
        )
        sides = [side._replace(points=side.points[: len(sources)]) for side in sides]
        return native_sums(request, arrays, sides)

    def _tabled(
        self, sources: list[list[Term]], points: Array, parts: Parts, distinct: bool, results: Any
    ) -> Arrays:
        def meet(sides: list[Side]) -> Sums:
            return Sums(self._call(sources, sides, distinct, results, cells=parts.cells))

        (matrices, cells, units), weight, *_ = celled_rows(
            self.engine, self._matrices(points), parts, distinct
        )
        found = self._blocks(meet, [Side(matrices, weight, None, units, None, cells)], [(0, 0)])[0]
        table = found.total["table"]
        one_sided = num_devices(self.engine) > 1
        return found.total | {"table": (table + table.mT) / 2 if one_sided else table}

    def _row_sums(
        self, sources: list[list[Term]], distinct: bool, sides: list[Side], square: bool = False
    ) -> Sums:
        names = [f"{name}.sums" for name in SIDES[: len(sides)]]
        found = self._call(sources, sides, distinct, (*names, *["square"] * square))
        return Sums(found.get("square"), found[names[0]], found[names[-1]])

    def _blocks(
        self, meet: Callable[[list[Side]], Sums], sides: list[Side], pairs: Pairs
    ) -> list[Sums]:
        """For each block, `meet` of its one or two sides, added up over all pairs of devices."""
        engine, devices = self.engine, num_devices(self.engine)

        def between(a: Side, b: Side) -> Sums:
            if devices == 1:
                return meet([a, b])
            return circulate(engine, lambda guest, _: meet([a, guest]), b, range(devices))

        def within(side: Side) -> Sums:
            def host(guest: Side, hops: Array) -> Sums:
                share = jnp.where(2 * hops == devices, 0.5, 1.0)  # opposite devices meet twice
                return jax.tree.map(lambda leaf: share * leaf, meet([side, guest]))

            if devices == 1:
                return meet([side])
            half_way = circulate(engine, host, side, range(1, devices // 2 + 1))
            return added(meet([side]), both_orders(half_way, True))

        found = (within(sides[i]) if i == j else between(sides[i], sides[j]) for i, j in pairs)
        return [sums._replace(total=combine(engine, sums.total)) for sums in found]


class NativeFamily(NativeGram):
    """Radial kernels that share their distances: the terms, with their levels, of one formula."""

    def tables(self, points: Array, parts: Parts) -> Tables:
        found = self._tabled(self._sources(), points, parts, True, ("table", "square"))
        return _as_tables(found["table"], found["square"], self.levels, parts)

    def moments(self, samples: Sequence[Rows], pairs: Pairs) -> list[Moments]:
        meet = functools.partial(self._row_sums, self._sources(), True, square=True)
        found = self._blocks(meet, self._sides(samples), pairs)
        return [Moments(a.T, b.T, square) for square, a, b in found]

    @property
    def levels(self) -> Array:
        return xp.stack([term.level for term in self.formulas[0].terms])

    def _sources(self) -> list[list[Term]]:
        return [self.formulas[0].terms]


def _as_tables(sums: Array, square: Array, levels: Array, parts: Parts) -> Tables:
    return Tables(sums, *sizes_of(levels, square, sums.sum(axis=(1, 2)), parts.weight.sum()))


def check_servable(kernel: AbstractKernel) -> None:
    if not _native.width():
        raise ValueError(
            f'Engine(backend="native") cannot run: jmmd has {_native.description()}. Install it '
            'where there is a C++17 compiler and leave JMMD_NATIVE unset, or use backend="auto".'
        )
    if kernel._formulas() is None:
        raise unserved(f"this {type(kernel).__name__} kernel")


def unserved(what: str) -> ValueError:
    return ValueError(
        f"Native code cannot compute {what}. It serves the estimators, tests and optimiser for "
        'built-in kernels and their sums, multiples and Deep versions. Use Engine(backend="auto").'
    )


def _with_levels(kernel: Any, frame: Frame, levelled: bool) -> list[list[Term]]:
    return [
        with_levels(terms, frame if embed is None else Frame(embed(frame.probe)), levelled)
        for embed, terms in kernel._formulas()
    ]
