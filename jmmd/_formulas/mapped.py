"""Kernels on a function of the rows, and the form that a kernel takes for images and pytrees."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._formulas.interface import AbstractKernel, check_is_kernel, map_kernels
from jmmd._formulas.plans import Frame, Plan, embedded_plan, on_outputs, unchanged
from jmmd._formulas.terms import Formula
from jmmd._pytree import STATIC, is_float_dtype
from jmmd._samples.integers import Halves
from jmmd._samples.layout import Layout
from jmmd._samples.sample import Sample
from jmmd._types import PyTree


class Mapped(AbstractKernel):
    """k(x, y) = kernel(f(x), f(y)), where f is `_apply`, and `kernel` a field of the subclass."""

    def _apply(self, rows: Array) -> Array:
        """A matrix, from a batch of rows of any shape."""
        raise NotImplementedError

    def _for_trees(self, layout: Layout | Halves) -> Self:
        """The kernel for pytrees that have been flattened in this layout."""
        return self

    @property
    def _inner(self) -> AbstractKernel:
        return vars(self)["kernel"]

    def _embed(self) -> Partial:
        return Partial(type(self)._apply, self)

    def _frame(self, frame: Frame) -> Frame:
        return Frame(self._apply(frame.probe), centred=frame.centred)

    def _plan(self, frame: Frame, levelled: bool) -> Plan:
        return embedded_plan(self._embed(), self._inner._plan(self._frame(frame), levelled))

    def _formulas(self) -> list[Formula] | None:
        formulas = self._inner._formulas()
        return formulas and [
            Formula(Partial(on_outputs, self._embed(), embed or Partial(unchanged)), terms)
            for embed, terms in formulas
        ]

    def _has_features(self) -> bool:
        return self._inner._has_features()

    def _features(self, frame: Frame) -> Partial:
        return Partial(on_outputs, self._embed(), self._inner._features(self._frame(frame)))

    def _turn(self, old: Frame, new: Frame) -> Callable[[Array], Array]:
        return self._inner._turn(self._frame(old), self._frame(new))

    def _check_rows(self, shape: tuple[int, ...]) -> None:
        check_is_kernel(self._inner)  # which sees the outputs, and not these rows

    def _bandwidth(self) -> float:
        return np.inf

    def _reach(self) -> float:
        return np.inf

    def _is_bounded(self) -> bool:
        return self._inner._is_bounded()

    def _any_shape(self) -> bool:
        return True


class Flattened(Mapped):
    """A kernel of vectors, on images or on integers in two halves."""

    kernel: AbstractKernel
    halves: Halves | None = dataclasses.field(default=None, metadata=STATIC)

    def _apply(self, rows: Array) -> Array:
        if self.halves is not None:
            rows = self.halves.tree(rows).astype(rows.dtype)
        vectors = rows.reshape(len(rows), -1)
        self.kernel._check_rows(vectors.shape[1:])
        return vectors


class RowType(NamedTuple):
    """How the rows of a call were given, before they became floats in one array."""

    shape: tuple[int, ...]  # of a row that is an array
    dtype: np.dtype | None = None  # of such a row, unless it holds floats
    layout: Layout | Halves | None = None  # if the floats are a flattened form of the rows


class OnGivenRows(AbstractKernel):
    """A kernel that wants its rows back in the form in which they were given."""

    _row_type: RowType | None = dataclasses.field(default=None, kw_only=True, metadata=STATIC)

    def _as_given(self, rows: Array) -> PyTree:
        if self._row_type is None:  # as for a network's outputs
            return rows
        shape, dtype, layout = self._row_type
        if isinstance(layout, Layout):
            return layout.tree(rows)
        typed = layout.tree(rows) if layout else rows.astype(dtype or rows.dtype)
        return typed.reshape(len(rows), *shape)

    def _any_shape(self) -> bool:
        return True


def type_of_rows(samples: Sequence[Sample], layout: Layout | Halves | None) -> RowType:
    """The form in which these samples' rows were given."""
    dtypes = [sample.points.dtype for sample in samples]
    integers = not any(map(is_float_dtype, dtypes))
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(*dtypes)) if integers else None
    return RowType(samples[0].points.shape[1:], dtype, layout)


def for_rows(kernel: AbstractKernel, row_type: RowType) -> AbstractKernel:
    """The kernel for rows of this type. Most kernels see images flattened."""
    if isinstance(kernel, OnGivenRows):
        return kernel._replace(_row_type=row_type)
    if isinstance(kernel, Mapped):
        return kernel._for_trees(row_type.layout) if row_type.layout else kernel
    if kernel._any_shape():
        return kernel._replace(**map_kernels(lambda part: for_rows(part, row_type), vars(kernel)))
    if isinstance(row_type.layout, Halves):
        return Flattened(kernel, row_type.layout)
    return Flattened(kernel) if len(row_type.shape) > 1 else kernel
