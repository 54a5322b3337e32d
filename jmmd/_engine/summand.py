"""A kernel made ready for the rows of one call: its operands, its sizes and its rounding."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal

from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import may_be, stop_gradient, trace_state, xp
from jmmd._devices import Engine, local
from jmmd._engine.ops.spec import PairKernel, Side
from jmmd._engine.rounding import Rounding, of_plain_values, of_terms, with_digits
from jmmd._engine.rows import embedded_rows, whole_tile
from jmmd._formulas.interface import AbstractKernel, made_for
from jmmd._formulas.planning import plan_of, with_levels
from jmmd._formulas.plans import Frame, Plan, embedded_plan, sum_plan, times
from jmmd._formulas.polynomials import origin_of
from jmmd._formulas.terms import Formula, Term
from jmmd._samples.buckets import extended
from jmmd._samples.rows import Rows
from jmmd._types import PyTree


def _cached(compute: Callable[["Summand"], PyTree]) -> PyTree:
    """A cached property that keeps no value from inside a loop or a branch, which would leak."""

    @functools.wraps(compute)
    def get(self: "Summand") -> PyTree:
        if compute in self._cache:
            return self._cache[compute]
        value = compute(self)
        if trace_state() == self._trace:
            self._cache[compute] = value
        return value

    return property(get)


@dataclasses.dataclass(frozen=True, eq=False)
class Summand:
    """What a `Gram` adds up for each pair of rows.

    If `levelled`, that is the kernel less a typical value, and for a polynomial far from 0 less an
    a(x) + a(y) too. Both keep digits, and leave MMD alone.
    """

    engine: Engine
    kernel: AbstractKernel  # for rows that are `widened`
    frame: Frame
    width: int | None  # that rows are padded to
    levelled: bool
    checks_input: bool = False  # whether sums are NaN where `usable` would be false
    by_tiles: bool = False  # whether to sum with the plan's tile, even if the kernel is built in
    _cache: dict[object, PyTree] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _trace: object = dataclasses.field(default_factory=trace_state, init=False, repr=False)

    def operand(self, scale: Array | None = None, chooses_levels: bool = False) -> PairKernel:
        """The kernel times `scale`, for `ops`. If it `chooses_levels`, the platform finds them."""
        kernel = PairKernel(local(self.engine), masked=not self.frame.equal_weights)
        if not self.by_terms:
            tile = self.plan.tile if scale is None else Partial(times, scale, self.plan.tile)
            return kernel._replace(tiles=[tile])
        sources = self._bare_sources if chooses_levels else self._sources
        if scale is not None:
            sources = [[t._replace(weight=t.weighted(scale)) for t in terms] for terms in sources]
        origins = [row if row is not None and may_be(row.any()) else None for row in self._origins]
        return kernel._replace(sources=sources, origins=origins, checks_input=self.checks_input)

    def side(self, rows: Rows) -> Side:
        """The rows as `operand` takes them."""
        if not self.by_terms:
            return Side([self.embedded(rows.data)], rows.weight, rows.filled)
        matrices = [self._matrix(embed, rows.data) for embed, _ in self.formulas]
        return Side(matrices, rows.weight, rows.filled)

    def embedded(self, points: Array, anchors: Array | None = None) -> PyTree:
        """The rows as the plan's tile takes them, centred on their `anchors` if it has a centre."""
        embed, rows = self.plan.embed, [self.widened(points)]
        if anchors is not None and self.plan.centring:
            embed = self.plan.centring.embed_about
            rows.append(self.widened(anchors))
        if self.kernel._needs_jax():
            return embedded_rows(self.engine, embed, *rows)
        return embed(*rows)

    def widened(self, points: Array) -> Array:
        return points if self.width is None else extended(points, self.width, points.ndim - 1)

    def matrix(self, a: Array, b: Array) -> Array:
        """The values themselves, for a few rows on one device."""
        return whole_tile(self.plan.tile, self.embedded(a), self.embedded(b))

    def offsets(self, points: Array, anchors: Array | None = None) -> Array | None:
        """a(x) for each row, or None if it is constant. `anchors` give each row its centre."""
        if self.formulas is not None and not self.has_polynomials:
            return None
        centring = self.plan.centring
        return centring and centring.offsets(self.embedded(points, anchors))

    def checked(
        self,
        value: Array,
        samples: Sequence[Rows],
        unbiased: bool,
        anchors: Sequence[Array] | None = None,
    ) -> Array:
        """An MMD² of these samples if it has three digits; if not, NaN or an error."""
        if self.kernel._is_bounded():
            return value
        return with_digits(value, self.rounding(samples, anchors), unbiased)

    def rounding(self, samples: Sequence[Rows], anchors: Sequence[Array] | None = None) -> Rounding:
        """How large the terms of an MMD of these samples are. `anchors` has an array for each."""
        if self.formulas is None:
            probe = self.frame.probe
            return of_plain_values(self.engine, self.matrix(probe, probe), self.plan.level, samples)
        frames = zip(self.formulas, self._frames, strict=True)
        sources = [(functools.partial(self._matrix, e), terms, f) for (e, terms), f in frames]
        return of_terms(self.engine, sources, samples, anchors, self.frame.equal_weights)

    @property
    def is_centred(self) -> Array | Literal[False]:
        """Whether sums leave out more than `level`."""
        if self.formulas is not None and not self.has_polynomials:
            return False
        return False if self.plan.centring is None else self.plan.centring.far

    @property
    def level(self) -> Array | float:
        """The constant that sums leave out of the kernel, if that is all they leave out."""
        return self.plan.level

    @property
    def magnitude(self) -> Array:
        """The kernel's size, in which moments are given so that their squares stay in range."""
        size = stop_gradient(xp.maximum(abs(self.plan.diagonal).max(), abs(self.plan.level)))
        return xp.where(size > 0, size, 1)

    @property
    def diagonal(self) -> Array:
        """The values of a few typical rows with themselves, in `magnitude`."""
        return self.plan.diagonal / self.magnitude

    @property
    def has_polynomials(self) -> bool:
        return any(_has_polynomials(terms) for _, terms in self.formulas or ())

    @_cached
    def formulas(self) -> list[Formula] | None:
        return self.kernel._formulas()

    @_cached
    def by_terms(self) -> bool:
        """Whether `operand` has built-in terms. Rows that are known to need centring take tiles."""
        if self.formulas is None or self.by_tiles:
            return False
        return all(origin is None or may_be(~origin.any()) for origin in self._origins)

    @_cached
    def plan(self) -> Plan:
        if self.formulas is None:
            return made_for(_plan, self.kernel, self.frame, self.levelled)
        parts = zip(self.formulas, self._sources, self._frames, self._origins, strict=True)
        return sum_plan([embedded_plan(embed, plan_of(*part)) for (embed, _), *part in parts])

    @_cached
    def _frames(self) -> list[Frame]:
        """For each formula, where the rows that its terms take lie."""
        return [
            self.frame if embed is None else Frame(self._matrix(embed, self.frame.probe))
            for embed, _ in self.formulas
        ]

    @_cached
    def _sources(self) -> list[list[Term]]:
        """The terms of each formula, with their levels."""
        pairs = zip(self.formulas, self._frames, strict=True)
        return [with_levels(terms, frame, self.levelled) for (_, terms), frame in pairs]

    @property
    def _bare_sources(self) -> list[list[Term]]:
        """The terms of each formula with no levels. A polynomial's default scale is filled in."""
        if not self.has_polynomials:
            return [terms for _, terms in self.formulas]
        pairs = zip(self.formulas, self._frames, strict=True)
        return [[t.for_columns(frame.probe.shape[1]) for t in terms] for (_, terms), frame in pairs]

    @_cached
    def _origins(self) -> list[Array | None]:
        """For each formula with polynomials, the point that they are centred on, which may be 0."""
        centred = self.levelled and self.frame.centred
        return [
            origin_of(self._frames[i]) if centred and _has_polynomials(terms) else None
            for i, (_, terms) in enumerate(self.formulas)
        ]

    def _matrix(self, embed: Partial | None, points: Array) -> Array:
        points = self.widened(points)
        return points if embed is None else embedded_rows(self.engine, embed, points)


def _has_polynomials(terms: Sequence[Term]) -> bool:
    return any(term.profile == "polynomial" for term in terms)


def _plan(kernel: AbstractKernel, frame: Frame, levelled: bool) -> Plan:
    return kernel._plan(frame, levelled)
