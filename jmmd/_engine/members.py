"""Radial kernels with one bandwidth each, which share their distances and are summed one by one."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from jmmd._arrays import xp
from jmmd._designs.units import Parts
from jmmd._devices import Engine, local
from jmmd._engine.blocks import Pairs
from jmmd._engine.gram import Moments, moments_of, table_of
from jmmd._engine.labellings import Labelling, Quadratic, Tables, quadratic, typical_sizes
from jmmd._engine.ops.spec import PairKernel, Side
from jmmd._formulas.distances import lay_out
from jmmd._formulas.family import family
from jmmd._formulas.plans import Frame
from jmmd._formulas.terms import Term
from jmmd._samples.buckets import extended
from jmmd._samples.rows import Rows


@dataclasses.dataclass(frozen=True)
class Members:
    """The sums of a `Gram` for each of several kernels."""

    engine: Engine
    frame: Frame  # whose width the rows are padded to
    stacks: list[list[Term]]  # for each metric, a levelled stack of terms for each profile

    @property
    def levels(self) -> Array:
        """What the sums leave out of each kernel."""
        return xp.concatenate([stack.level for stacks in self.stacks for stack in stacks])

    def moments(self, samples: Sequence[Rows], pairs: Pairs) -> list[Moments]:
        """`Gram.moments`, in a magnitude of 1, with a last axis of kernels."""
        return moments_of(self.engine, self._operand(), list(map(self._side, samples)), pairs)

    def tables(self, points: Array, parts: Parts) -> Tables:
        side = self._side(Rows(points, None))
        kernel = self._operand()
        sums, square = table_of(self.engine, kernel, side, parts, distinct=True, square=True)
        sizes = typical_sizes(self.levels, square, sums.sum(axis=(1, 2)), parts.weight.sum())
        return Tables(sums, *sizes)

    def quadratic(self, points: Array, design: Labelling) -> Quadratic:
        families = [family(stacks, self.frame) for stacks in self.stacks]
        return quadratic(self.engine, families, lay_out(self._widened(points)), design)

    def _operand(self) -> PairKernel:
        stacks = [stack for stacks in self.stacks for stack in stacks]
        masked = not self.frame.equal_weights
        return PairKernel(local(self.engine), [stacks], members=True, masked=masked)

    def _side(self, rows: Rows) -> Side:
        return Side([self._widened(rows.data)], rows.weight, rows.filled)

    def _widened(self, points: Array) -> Array:
        return extended(points, self.frame.probe.shape[1], 1)
