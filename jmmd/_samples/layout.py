"""Rows that are pytrees, such as a dict of image and label. Cores see them as one matrix."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jmmd._pytree import Frozen, default_float, is_float, is_traced
from jmmd._types import PyTree

_LARGEST_WHOLE = 2**24  # that float32 holds


class Layout(NamedTuple):
    """Where each leaf of a row lies in the matrix."""

    structure: PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype | None, ...]  # None for floats, which come in the working type

    @property
    def ends(self) -> np.ndarray:
        return np.cumsum([math.prod(shape) for shape in self.shapes])

    def tree(self, rows: Array) -> PyTree:
        parts = zip(jnp.split(rows, self.ends[:-1], axis=1), self.shapes, self.dtypes, strict=True)
        return self.structure.unflatten(
            part.reshape(len(rows), *shape).astype(dtype or rows.dtype)
            for part, shape, dtype in parts
        )

    def __str__(self) -> str:
        return str(self.structure.unflatten(map(list, self.shapes)))


def nan_where_rounded(values: Array) -> Array:
    """Traced integers as floats, with NaN for any that is changed by that."""
    if values.dtype.kind not in "iu" or values.dtype.itemsize < 4:
        return values
    floats = values.astype(default_float())
    return jnp.where(floats.astype(values.dtype) == values, floats, np.nan)


def shared_layout(layouts: Sequence[Layout]) -> Layout:
    """The layout whose types hold the values of all these, which differ only in their types."""

    def holding(dtypes: tuple[np.dtype | None, ...]) -> np.dtype | None:
        if any(dtype is None for dtype in dtypes) or np.result_type(*dtypes).kind == "f":
            return None
        return jax.dtypes.canonicalize_dtype(np.result_type(*dtypes))

    by_leaf = zip(*(layout.dtypes for layout in layouts), strict=True)
    return layouts[0]._replace(dtypes=tuple(map(holding, by_leaf)))


def is_tree(rows: object) -> bool:
    """Whether each row is a pytree. Lists and plain tuples hold rows, and not the parts of one."""
    if type(rows) in (list, tuple, np.ndarray) or isinstance(rows, Frozen | jax.Array):
        return False
    leaves = jax.tree.leaves(rows)
    return bool(leaves) and leaves[0] is not rows and all(hasattr(v, "shape") for v in leaves)


def flattened(
    structure: PyTreeDef, leaves: list[Array], axes: int, name: str
) -> tuple[Array, Layout]:
    """The leaves side by side. Their first `axes` count rows."""
    if len({leaf.shape[:axes] for leaf in leaves}) > 1 or not all(leaf.ndim for leaf in leaves):
        raise ValueError(
            f"The arrays of {name} have shapes {[leaf.shape for leaf in leaves]}. Give each one "
            "entry per row."
        )
    dtype = default_float()
    for leaf in leaves:
        rounded = not is_float(leaf) and dtype == np.float32 and not is_traced(leaf)
        if rounded and np.abs(np.asarray(leaf, float)).max(initial=0) > _LARGEST_WHOLE:
            raise ValueError(
                f"{name} holds integers past {_LARGEST_WHOLE:,}, which float32 would round. "
                "Number them from 0, or set jax_enable_x64."
            )
    layout = Layout(
        structure,
        shapes=tuple(leaf.shape[axes:] for leaf in leaves),
        dtypes=tuple(None if is_float(leaf) else jnp.result_type(leaf) for leaf in leaves),
    )
    module = jnp if any(isinstance(leaf, jax.Array) for leaf in leaves) else np
    if module is np and any(leaf.dtype == np.float64 for leaf in leaves):
        dtype = np.dtype(np.float64)  # host data keeps its digits, as a plain array does
    leaves = [nan_where_rounded(leaf) if is_traced(leaf) else leaf for leaf in leaves]
    flat = [v.reshape(*v.shape[:axes], math.prod(v.shape[axes:])).astype(dtype) for v in leaves]
    return module.concatenate(flat, axis=-1), layout
