"""Small array helpers that kernels, the engine and the estimators share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._pytree import PyTree, is_float


def middle(values: Array) -> Array:
    """The median of a few values along the first axis. Counting is far quicker than a sort."""
    at_most = jnp.sum(values[:, None] <= values, axis=0)
    return jnp.min(jnp.where(2 * at_most > len(values), values, jnp.inf), axis=0)


def safe_sqrt(value: Array) -> Array:
    """The root, with value and gradient 0 at 0 and below. NaN stays NaN."""
    return jnp.where(value <= 0, 0, jnp.sqrt(jnp.where(value <= 0, 1, value)))


def working_dtype(*points: Array) -> Any:
    """At least float32, and the default float for integers."""
    floats = (p.dtype if jnp.issubdtype(p.dtype, jnp.floating) else float for p in points)
    return jnp.result_type(np.float32, *(jnp.result_type(dtype) for dtype in floats))


def cast(tree: PyTree, dtype: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, tree)


def vary_alike(tree: PyTree) -> PyTree:
    """Under `shard_map`, mark every float leaf as differing between devices if any leaf does.

    The gradient of a shared value is otherwise summed over devices where it is used, which could
    be inside a branch that only some of them take.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    zero = sum(jnp.zeros_like(leaf, shape=()) for leaf in jax.tree.leaves(tree) if is_float(leaf))
    return jax.tree.map(lambda leaf: leaf + zero if is_float(leaf) else leaf, tree)
