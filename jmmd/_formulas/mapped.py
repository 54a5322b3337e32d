"""Kernels on a function of the rows, and the form that a kernel takes for images and pytrees."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._formulas.interface import AbstractKernel, check_is_kernel, map_kernels
from jmmd._formulas.plans import Frame, Plan, embedded_plan, on_outputs, unchanged
from jmmd._formulas.terms import Formula
from jmmd._pytree import STATIC
from jmmd._samples.integers import Halves
from jmmd._samples.layout import Layout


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

    def _bandwidth(self) -> Any:
        return np.inf

    def _reach(self) -> Any:
        return np.inf

    def _is_bounded(self) -> bool:
        return self._inner._is_bounded()

    def _any_shape(self) -> bool:
        return True


class Flattened(Mapped):
    """A kernel of vectors, on images or on integers in two halves."""

    kernel: Any
    halves: Halves | None = dataclasses.field(default=None, metadata=STATIC)

    def _apply(self, rows: Array) -> Array:
        whole = rows if self.halves is None else self.halves.tree(rows).astype(rows.dtype)
        vectors = whole.reshape(len(rows), -1)
        self.kernel._check_rows(vectors.shape[1:])
        return vectors


def for_rows(kernel: Any, layout: Layout | Halves | None, ndim: int) -> Any:
    """The kernel for images, which all but networks see flattened, or for flattened pytrees."""
    if isinstance(kernel, Mapped):
        return kernel._for_trees(layout) if layout else kernel
    if kernel._any_shape():
        return kernel._replace(**map_kernels(lambda k: for_rows(k, layout, ndim), vars(kernel)))
    if isinstance(layout, Halves):
        return Flattened(kernel, layout)
    return Flattened(kernel) if ndim > 2 else kernel
