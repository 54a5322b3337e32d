"""Small array helpers that kernels, the engine and the estimators share."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jmmd._arrays import in_shard_map, xp
from jmmd._pytree import default_float, has_tracers, is_float, is_float_dtype, is_traced
from jmmd._types import Flag, PyTree, Real

MOST_NEIGHBOURS = 512  # pairs of columns


def middle(values: Array) -> Array:
    """The median of a few values along the first axis. Counting is far quicker than a sort."""
    at_most = xp.sum(values[:, None] <= values[None], axis=0)
    return xp.min(xp.where(2 * at_most > len(values), values, np.inf), axis=0)


def flattened_by_rounding(probe: Iterable[Array], bandwidth: Real) -> Array:
    """Whether the float type's steps are wider than the bandwidth, where nine typical rows lie.

    A constant column beside finer ones does not count. The rows are taken one by one, since XLA
    then makes a single kernel of all this.
    """

    def coarse(cells: Array) -> Array:
        return abs(cells) * (np.finfo(cells.dtype).eps / 2) > bandwidth

    def median(a: Array, b: Array, c: Array) -> Array:
        return xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))

    rows = list(probe)[:9]
    centre = median(*(median(*rows[first::3]) for first in range(3)))
    varies = functools.reduce(operator.or_, (coarse(row) & (row != centre) for row in rows))
    return xp.sum(coarse(centre) * xp.where(varies, centre.size, 1)) >= centre.size


def mid_ranks(values: Array, kept: Array) -> Array:
    """Each value's rank among the kept ones, between -1 and 1. Ties share theirs."""
    ordered = xp.sort(xp.where(kept, values, np.inf))
    twice = xp.searchsorted(ordered, values) + xp.searchsorted(ordered, values, "right")
    return twice / kept.sum() - 1


def added_up(values: Iterable[Array]) -> Array:
    """The sum of one or more arrays."""
    return functools.reduce(operator.add, values)


def all_hold(checks: Iterable[Flag]) -> Flag:
    """Whether all of these hold. It stays a Python boolean if they all are."""
    return functools.reduce(operator.and_, checks, True)


def safe_sqrt(value: Array) -> Array:
    """The root, with value and gradient 0 at 0 and below. NaN stays NaN."""
    return xp.where(value <= 0, 0, xp.sqrt(xp.where(value <= 0, 1, value)))


def quotient(top: Real, bottom: Real) -> Array:
    """top / bottom, and 0 where `bottom` is not positive."""
    return xp.where(bottom <= 0, 0, top / xp.where(bottom <= 0, 1, bottom))


def log_sum_exp(values: Array) -> Array:
    """Along the first axis."""
    largest = values.max(axis=0)
    return largest + xp.log(xp.sum(xp.exp(values - largest), axis=0))


def horner(coefficients: Iterable[float], at: Array) -> Array:
    """The polynomial with these two or more coefficients, the highest power first."""
    first, second, *rest = coefficients
    return functools.reduce(lambda value, term: value * at + term, rest, first * at + second)


def cos_and_sin(phase: Array) -> tuple[Array, Array]:
    """Cosine and sine. In float32 they come from a series, which vectorises where XLA's do not."""
    if phase.dtype != np.float32:
        return xp.cos(phase), xp.sin(phase)
    turns = phase * (0.5 / math.pi)
    half = math.pi * (turns - xp.round(turns))

    def series(last: int) -> Array:
        terms = ((-1) ** (n // 2) / math.factorial(n) for n in range(last, -1, -2))
        return horner(terms, half**2)

    cos, sin = series(12), half * series(13)
    return 1 - 2 * sin**2, 2 * sin * cos


def choose(flag: Flag | np.ndarray, chosen: PyTree, other: PyTree) -> PyTree:
    """`where` for trees. `flag` is one boolean, or one per row."""
    return jax.tree.map(
        lambda a, b: xp.where(xp.expand_dims(flag, [*range(np.ndim(flag), np.ndim(a))]), a, b),
        chosen,
        other,
    )


def nan_unless(flag: Flag, tree: PyTree) -> PyTree:
    """Unless `flag`, every float is NaN, and so is its gradient."""
    if not is_traced(flag) and np.all(flag):
        return tree
    factor = jnp.where(flag, 1, jnp.nan)
    return jax.tree.map(lambda v: v * factor if is_float(v) else v, tree)


def nan_along_with(other: Array, value: Array) -> Array:
    """The value, but NaN if the other is not finite, as when that has lost its digits."""
    return value + 0 * other  # unlike a `where`, this makes the gradient NaN too


def with_gradient_if(flag: Flag, tree: PyTree) -> PyTree:
    """The same values. Unless `flag`, their gradient is 0, even where it would have been NaN."""
    if flag is True or not has_tracers(tree):
        return tree
    return jax.tree.map(
        lambda v: jnp.where(flag, v, jax.lax.stop_gradient(v)) if is_float(v) else v, tree
    )


def working_dtype(*points: Array) -> np.dtype:
    """The float type for these rows: float32 if all are narrow floats, and else the default."""
    narrow = all(is_float_dtype(p.dtype) and p.dtype.itemsize <= 4 for p in points)
    return np.dtype(np.float32) if narrow else default_float()


def cast(tree: PyTree, dtype: DTypeLike) -> PyTree:
    """The tree with its floats in this type."""
    return jax.tree.map(lambda leaf: xp.asarray(leaf, dtype) if is_float(leaf) else leaf, tree)


def vary_alike(tree: PyTree) -> PyTree:
    """Mark every float leaf as differing between the devices of a `shard_map`, if any does.

    The gradient of a shared value is otherwise summed over devices where it is used, which could
    be inside a branch that only some of them take.
    """
    if not in_shard_map():
        return tree
    zero = sum(jnp.zeros_like(leaf, shape=()) for leaf in jax.tree.leaves(tree) if is_float(leaf))
    return jax.tree.map(lambda leaf: leaf + zero if is_float(leaf) else leaf, tree)


def neighbouring_columns(columns: int) -> np.ndarray:
    """`(2, pairs)`: every two columns or, if those are too many, the ones that lie nearest.

    Choosing them by what the rows hold would break a test's level.
    """
    pairs = ((i, i + step) for step in range(1, columns) for i in range(columns - step))
    return np.array(list(itertools.islice(pairs, MOST_NEIGHBOURS)), int).reshape(-1, 2).T
