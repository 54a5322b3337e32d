"""A kernel on a network's outputs, and what lets it take models and rows as they come."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jmmd._formulas.interface import check_is_kernel
from jmmd._formulas.mapped import Mapped
from jmmd._kernels.base import FREE, Kernel
from jmmd._pytree import STATIC, Static, is_typed_key
from jmmd._samples.integers import Halves
from jmmd._samples.layout import Layout
from jmmd._types import PyTree

ApplyFn = Any  # a function of the parameters and a batch, a linen module, or None


class Deep(Mapped, Kernel):
    """kernel(apply_fn(params, x), apply_fn(params, y)): a kernel on learned features.

    Rows may be a pytree of arrays, whose integers past 2²⁴ need `jax_enable_x64`; a list or a plain
    tuple is read as rows. A plain array reaches the network as floats, unless float32 would change
    one of its integers. They then all stay integers, and traced ones give NaN.

    Args:
        apply_fn: Maps `params` and a batch of rows of any shape to one output per row, which is
            flattened. It must treat each row alone (no batch statistics, no dropout). A linen
            module stands for its `apply`. `None` calls `params`: an nnx module on the batch, and
            an Equinox module on each row.
        params: Any pytree, such as a model. Functions and settings among its leaves are static.
        kernel: The kernel on the outputs.

    Examples:
        >>> kernel = jmmd.Deep(lambda w, rows: rows @ w, np.array([1.0, 0.0]), jmmd.RBF(2.0))
        >>> print(f"{kernel([[0, 0]], [[2, 9]])[0, 0]:.4f}")
        0.6065

    References:
        Liu and others (2020), Learning Deep Kernels for Non-Parametric Two-Sample Tests.
    """

    apply_fn: ApplyFn = dataclasses.field(metadata=STATIC)
    params: PyTree = dataclasses.field(metadata=FREE)
    kernel: Kernel = dataclasses.field()

    def __post_init__(self) -> None:
        if self.apply_fn is None and (callable(self.params) or isinstance(self.params, bool)):
            self.apply_fn = _call_model
        elif any(kind.__module__.startswith("flax.linen") for kind in type(self.apply_fn).__mro__):
            self.apply_fn = self.apply_fn.apply
        if not callable(self.apply_fn):
            raise TypeError(
                "apply_fn must be a function; write Deep(apply_fn, params, kernel), or "
                "Deep(None, model, kernel) for an nnx or Equinox model."
            )
        if not isinstance(self.kernel, bool):  # as in a tree for `trainable`
            check_is_kernel(self.kernel)

    def _apply(self, rows: Array) -> Array:
        outputs = self.apply_fn(self.params, rows)
        if getattr(outputs, "shape", ())[:1] != rows.shape[:1]:
            raise ValueError(
                f"apply_fn turned rows of shape {rows.shape} into "
                f"{jax.tree.map(np.shape, outputs)}. It must give one output per row, in one "
                "array; pick that one out, or use jax.vmap on a function of a single row."
            )
        outputs = outputs.reshape(len(rows), -1).astype(rows.dtype)
        self.kernel._check_rows(outputs.shape[1:])
        return outputs

    def _for_trees(self, layout: Layout | Halves) -> Self:
        return self._replace(apply_fn=_OnTrees(self.apply_fn, layout))


# Users read and replace `params` as they gave them. Transformations see only what is stored.
Deep.params = property(
    lambda self: _shown(vars(self)["params"]),
    lambda self, params: vars(self).update(params=_hidden(params)),
)


@dataclasses.dataclass(frozen=True)
class _OnTrees:
    apply_fn: Callable[[PyTree, PyTree], Array]
    layout: Layout | Halves

    def __call__(self, params: PyTree, rows: Array) -> Array:
        return self.apply_fn(params, self.layout.tree(rows))


_Setting = Static  # the name that released pickles have for it


class _Key(NamedTuple):
    """A random key, as a dropout layer holds one, in a form that NumPy and files can take."""

    data: Array
    kind: Static


def _hidden(tree: PyTree) -> PyTree:
    """The parameters as they are stored, with keys as plain arrays and settings made static.

    A Python number is a setting in Equinox's own layers, and an integer in its users' modules.
    """
    stock = type(tree).__module__.startswith("equinox.")
    module = _is_equinox(tree)

    def hide(leaf: PyTree) -> PyTree:
        if leaf is not tree and _is_equinox(leaf):
            return _hidden(leaf)
        if is_typed_key(leaf):
            return _Key(jax.random.key_data(leaf), Static(jax.random.key_impl(leaf)))
        if isinstance(leaf, numbers.Number) and not isinstance(leaf, np.generic):
            return Static(leaf) if stock or (module and isinstance(leaf, int)) else leaf
        return leaf if hasattr(leaf, "shape") else Static(leaf)

    return jax.tree.map(hide, tree, is_leaf=lambda node: node is not tree and _is_equinox(node))


def _shown(tree: PyTree) -> PyTree:
    """The inverse of `_hidden`."""

    def is_hidden(node: object) -> bool:
        return isinstance(node, Static | _Key)

    def show(leaf: PyTree) -> PyTree:
        if not isinstance(leaf, _Key):
            return leaf.value if isinstance(leaf, Static) else leaf
        if getattr(leaf.data, "dtype", None) != np.uint32:  # as in a gradient
            return leaf.data
        return jax.random.wrap_key_data(leaf.data, impl=leaf.kind.value)

    hides = any(map(is_hidden, jax.tree.leaves(tree, is_hidden)))
    return jax.tree.map(show, tree, is_leaf=is_hidden) if hides else tree


def _is_equinox(node: object) -> bool:
    return any(kind.__module__.startswith("equinox.") for kind in type(node).__mro__)


def _call_model(model: Callable[[PyTree], Array], rows: PyTree) -> Array:
    return (jax.vmap(model) if _is_equinox(model) else model)(rows)
