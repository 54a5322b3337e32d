"""Sums over the pairs of a kernel's matrix. Estimators and tests are written once, above them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import may_be, stop_gradient, xp
from jmmd._designs.selection import count, unit_weights
from jmmd._designs.units import Parts
from jmmd._devices import Engine, combine, total, weight_of_others
from jmmd._engine import ops
from jmmd._engine.blocks import (
    MMD2,
    XX,
    Pairs,
    block_weights,
    centring_offsets,
    from_sums,
    hsic_from_sums,
    lost_offsets,
)
from jmmd._engine.labellings import Labelling, Quadratic, Tables, quadratic, typical_sizes, unit_of
from jmmd._engine.ops.spec import PairKernel, Side
from jmmd._engine.ring import are_at_hand, over_blocks
from jmmd._engine.rows import over_rows
from jmmd._engine.summand import Summand
from jmmd._engine.sums import Sums
from jmmd._formulas.family import alone
from jmmd._formulas.plans import Plan
from jmmd._formulas.terms import Term
from jmmd._samples import Sample
from jmmd._samples.rows import Rows
from jmmd._types import MaybeNone, PyTree, Real


class Moments(NamedTuple):
    """A block's weighted sums, without a row's pair with itself, in the summand's `magnitude`."""

    a: Array  # for each row of the first sample, the sum of k over the second
    b: Array  # the other way round
    square: Array  # the sum of k^2 over all pairs
    shift: Real = 0.0  # to add to the sum within a sample, see `FeatureGram._with_excess`


class Dependence(NamedTuple):
    """HSIC of two kernels k and l, on rows that go together."""

    joint: Array  # of k with l
    alone: list[Array]  # of k with itself and of l with itself, if they were asked for
    squares: list[Array]  # the sums of k² and of l², if `alone` was asked for
    remainders: list[Array]  # the same sums after any centring, which `alone` is made from


class Strata(NamedTuple):
    """The stratum of each row of a sample."""

    label: Array
    anchor: Array  # one row of its stratum, the same in all samples


@dataclasses.dataclass(frozen=True, eq=False)
class Gram:
    """The matrix of a summand over some samples, which is never built.

    Methods take the samples, from `rows_of`, and the blocks that are wanted. They visit every pair,
    through the three operations of `ops`. A subclass in `shortcuts` replaces those that need
    no pairs for its kind of kernel.
    """

    summand: Summand

    @property
    def engine(self) -> Engine:
        return self.summand.engine

    def mmd2(self, x: Rows, y: Rows, unbiased: bool) -> Array:
        """V or U of two samples, whose rows are all independent."""
        engine = self.engine
        sides = list(map(self.summand.side, (x, y)))
        weights = block_weights(engine, x, y, unbiased)
        if not are_at_hand(engine, sides):
            return from_sums(self._totals_of_sides([x, y], sides, list(MMD2), unbiased), weights)
        # The level cancels, so the platform can choose it, and nothing else need be compiled.
        kernel = self.summand.operand(chooses_levels=True)
        factors = {block: MMD2[block] / w for block, w in zip(MMD2, weights, strict=True)}
        value = combine(engine, ops.total(kernel, sides, distinct=unbiased, factors=factors).total)
        if unbiased and not self.summand.frame.equal_weights:
            return value + self._shift(x) / weights[0] + self._shift(y) / weights[1]
        return value

    def totals(self, samples: Sequence[Rows], pairs: Pairs, distinct: bool) -> list[Array]:
        """Each block's sum of k times both weights; if `distinct`, with no row against itself."""
        sides = list(map(self.summand.side, samples))
        return self._totals_of_sides(samples, sides, pairs, distinct)

    def row_sums(self, samples: Sequence[Rows], pairs: Pairs) -> list[Array]:
        """For each row of a block's first sample, the weighted sum of k over its second.

        Like `table`, it has k less the summand's `offsets` of both rows.
        """
        sides = list(map(self.summand.side, samples))
        return self._row_sums_of_sides(self.summand.operand(), sides, pairs, distinct=False)

    def within_strata(
        self, samples: Sequence[Rows], strata: Sequence[Strata], pairs: Pairs, distinct: bool
    ) -> list[list[Array]]:
        """For each row, the weighted sum of k over its own stratum, and the sum of the weights."""
        summand = self.summand
        if summand.has_polynomials:  # which are centred in each stratum, as only a tile can be
            summand = dataclasses.replace(summand, by_tiles=True)

        def side(rows: Rows, stratum: Strata) -> Side:
            if summand.by_terms:
                plain = summand.side(rows)
            else:
                plain = Side([summand.embedded(rows.data, stratum.anchor)], rows.weight)
            return plain._replace(strata=stratum.label, units=rows.unit if distinct else None)

        kernel, sides = summand.operand(), list(map(side, samples, strata))
        ones = PairKernel(kernel.engine, [[Term("constant", level=0.0)]])
        blank = [side._replace(points=[xp.zeros_like(side.weights)[:, None]]) for side in sides]
        sums = self._row_sums_of_sides(kernel, sides, pairs, distinct)
        weights = self._row_sums_of_sides(ones, blank, pairs, distinct)
        return list(map(list, zip(sums, weights, strict=True)))

    def moments(self, samples: Sequence[Rows], pairs: Pairs) -> list[Moments]:
        """Each block's row sums and its sum of k², which variances are made of."""
        magnitude = self.summand.magnitude
        sides = list(map(self.summand.side, samples))
        blocks = moments_of(self.engine, self.summand.operand(1 / magnitude), sides, pairs)
        return [
            block._replace(shift=self._shift(samples[i]) / magnitude) if i == j else block
            for block, (i, j) in zip(blocks, pairs, strict=True)
        ]

    def dependence(self, other: "Gram", rows: Rows, size: Real | None, alone: bool) -> Dependence:
        """HSIC with another kernel: U for so many rows of equal weight, or V if `size` is None.

        The rows' `data` is a pair, with the points that each kernel takes. The other kernel is
        centred with its row sums, so that this one's pairs are visited once, gradient and all.
        """
        summands = [self.summand, other.summand]
        if not all(summand.by_terms for summand in summands):
            summands = [dataclasses.replace(summand, by_tiles=True) for summand in summands]
        kernels = [summand.operand() for summand in summands]
        first, second = (
            _Factor(summand, kernel, summand.side(rows._replace(data=points)), size)
            for summand, kernel, points in zip(summands, kernels, rows.data, strict=True)
        )
        if not alone:
            return Dependence(first.hsic_with(second, second.margins(square=False)), [], [], [])
        margins = [first.margins(square=True), second.margins(square=True)]
        joint = first.hsic_with(second, margins[1])
        centred = list(map(_Factor.centred_margins, (first, second), margins))
        return Dependence(
            joint,
            alone=[
                hsic_from_sums(self.engine, rows.weight, s.total, s.a, s.a, size) for s in centred
            ],
            squares=[sums.total for sums in margins],
            remainders=[sums.total for sums in centred],
        )

    def table(self, points: Array, parts: Parts, distinct: bool) -> Array:
        """`(cells, cells)`: weighted sums of k; if `distinct`, none within a unit."""
        side = self.summand.side(Rows(points, None))
        return table_of(self.engine, self.summand.operand(), side, parts, distinct, square=False)[0]

    def tables(self, points: Array, parts: Parts) -> Tables:
        """Sums between bundles of the pooled rows, from which those of any labelling follow."""
        level = xp.reshape(self.summand.level, 1)
        unit = stop_gradient(unit_of(level[0]))
        kernel, side = self.summand.operand(1 / unit), self.summand.side(Rows(points, None))
        table, square = table_of(self.engine, kernel, side, parts, distinct=True, square=True)
        sums = unit * table[None]
        sizes = typical_sizes(level, square, sums.sum(axis=(1, 2)), parts.weight.sum())
        return Tables(sums, *sizes)

    def quadratic(self, points: Array, design: Labelling) -> Quadratic:
        """Sums over the pooled rows under every labelling, where a table would be too large."""
        plan = self.summand.plan
        return quadratic(self.engine, [alone(plan)], self.summand.embedded(points), design)

    def against(self, anchors: Array, weights: Array) -> Partial:
        """`row_sums` over a few anchors, for many weights, as a function of `widened` rows."""
        if self.engine.backend == "native":
            raise unserved("the rows' scores")
        return Partial(_against, self.summand.plan, self.summand.embedded(anchors), weights)

    def columns(self, points: Array) -> Partial:
        """The function from a row's place to the summand between that row and each row."""
        return Partial(_column, self.summand.plan.tile, self.summand.embedded(points))

    def diagonal(self, points: Array) -> Array:
        """For each row, the summand of that row with itself."""
        rows = Rows(self.summand.embedded(points), None)
        return over_rows(self.engine, Partial(_diagonal, self.summand.plan.tile), rows).a

    def _totals_of_sides(
        self, samples: Sequence[Rows], sides: Sequence[Side], pairs: Pairs, distinct: bool
    ) -> list[Array]:
        meet = functools.partial(ops.total, self.summand.operand(), distinct=distinct)
        blocks = over_blocks(self.engine, meet, sides, pairs)
        return [
            sums.total + self._shift(samples[i]) if i == j and distinct else sums.total
            for sums, (i, j) in zip(blocks, pairs, strict=True)
        ]

    def _row_sums_of_sides(
        self, kernel: PairKernel, sides: Sequence[Side], pairs: Pairs, distinct: bool
    ) -> list[Array]:
        def block(i: int, j: int) -> Array:
            meet = functools.partial(ops.row_sums, kernel, distinct=distinct, both=i == j)
            return over_blocks(self.engine, meet, sides, [(i, j)])[0].a

        return [block(i, j) for i, j in pairs]

    def _shift(self, rows: Rows) -> Array | float:
        """What a sum over distinct pairs lacks: a(x) + a(y) cancels only with equal weights."""
        centred = self.summand.is_centred
        if centred is False or not may_be(centred):
            return 0.0
        add_up = functools.partial(total, self.engine)
        offsets = self.summand.offsets(rows.data)
        pairs = weight_of_others(self.engine, rows.weight)
        return 2 * add_up(lost_offsets(add_up, rows.weight, pairs, offsets))  # type: ignore[arg-type]


class _Factor(NamedTuple):
    """One of the two kernels of `Gram.dependence`, on its own points."""

    summand: Summand
    kernel: PairKernel
    side: Side
    size: Real | None  # the number of rows for U, or None for V

    def margins(self, square: bool) -> Sums:
        """Each row's sum of the kernel and, if `square`, the total of its square."""
        meet = functools.partial(
            ops.row_sums, self.kernel, distinct=self.size is not None, both=True, square=square
        )
        return over_blocks(self.summand.engine, meet, [self.side], [XX])[0]

    def centred_margins(self, margins: Sums) -> Sums:
        """The `margins` again, without the large a(x) + a(y) of a wild row, which HSIC ignores."""
        if self.summand.kernel._is_bounded():
            return margins
        sums = stop_gradient(margins.a)
        offsets, _ = centring_offsets(self.summand.engine, self.side.weights, sums, self.size)
        return self._replace(side=self.side._replace(offsets=offsets)).margins(square=True)

    def hsic_with(self, other: "_Factor", other_margins: Sums) -> Array:
        """The sum of this kernel times the other one, which is centred with its row sums."""
        engine = self.summand.engine
        product = self.kernel._replace(
            sources=[*self.kernel.sources, *other.kernel.sources],
            origins=[*self.kernel.origins, *other.kernel.origins],
            second_source=len(self.kernel.sources),
            tiles=[*self.kernel.tiles, *other.kernel.tiles],
        )
        offsets, factor = centring_offsets(engine, self.side.weights, other_margins.a, self.size)
        side = self.side._replace(points=self.side.points + other.side.points, offsets=offsets)
        meet = functools.partial(ops.total, product, distinct=self.size is not None)
        return factor * over_blocks(engine, meet, [side], [XX])[0].total


def moments_of(
    engine: Engine, kernel: PairKernel, sides: Sequence[Side], pairs: Pairs
) -> list[Moments]:
    """Each block's `Moments`, over all devices."""
    meet = functools.partial(ops.row_sums, kernel, distinct=True, both=True, square=True)
    return [Moments(a, b, square) for square, a, b in over_blocks(engine, meet, sides, pairs)]


def table_of(
    engine: Engine, kernel: PairKernel, side: Side, parts: Parts, distinct: bool, square: bool
) -> tuple[Array, Array | MaybeNone]:
    """The sums between the cells of the pooled rows and, if asked for, the sum of k²."""
    part, weight, *_ = parts.places(engine, len(jax.tree.leaves(side.points)[0]))
    cells = xp.clip(parts.side[part], 0, parts.cells - 1).astype(np.int32)
    side = Side(side.points, weight, units=parts.units(part) if distinct else None, cells=cells)
    meet = functools.partial(ops.table, kernel, distinct=distinct, cells=parts.cells, square=square)
    table, squares = over_blocks(engine, meet, [side], [XX])[0].total
    return table if are_at_hand(engine, [side]) else (table + table.mT) / 2, squares


def rows_of(engine: Engine, *samples: Sample) -> list[Rows]:
    """The samples' points, with each row's share of its sample."""

    def shares(sample: Sample) -> Array:
        points = sample.points
        weights = sample.mask if sample.weights is None else sample.weights
        if sample.groups is not None:
            weights = unit_weights(engine, sample)
        if weights is None:
            return xp.full_like(points, 1 / count(engine, sample), shape=len(points))
        weights = weights.astype(points.dtype)
        return weights / total(engine, weights)

    return [Rows(s.points, shares(s), unit=s.groups) for s in samples]


def unserved(what: str) -> ValueError:
    """The error for a sum that `Engine(backend="native")` cannot run."""
    return ValueError(
        f"Native code cannot compute {what}. It serves the estimators, tests and optimiser for "
        'built-in kernels and their sums, multiples and Deep versions. Use Engine(backend="auto").'
    )


def _against(plan: Plan, anchors: PyTree, weights: Array, rows: Array) -> Array:
    return plan.tile(plan.embed(rows), anchors) @ weights


def _column(tile: Partial, rows: PyTree, place: Array) -> Array:
    return tile(jax.tree.map(lambda leaf: leaf[place][None], rows), rows)[0]


def _diagonal(tile: Partial, rows: Rows) -> Sums:
    return Sums(None, xp.diag(tile(rows.data, rows.data)))
