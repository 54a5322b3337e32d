"""What a visit to a tile gives, and the small steps that every loop takes with it."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jmmd._arrays import xp
from jmmd._pytree import STATIC, Frozen
from jmmd._types import Count, MaybeNone, PyTree

_FEW_CELLS = 32  # up to here, a product with indicators beats a scatter

checkpoint = functools.partial(jax.checkpoint, prevent_cse=False)


class Sums(NamedTuple):
    """What a visit adds to a grand total, and to each row of either tile.

    A visit is a `Partial`. It gets a tile of `Rows`, or two and a function that zeroes the entries
    which pair a row with itself.
    """

    total: PyTree
    a: PyTree = None
    b: PyTree = None


class Binned(Frozen):
    """A total of `over_rows` that is a long table, to whose rows at `index` a visit adds."""

    index: Array | MaybeNone  # None in the finished total, whose `values` are the table
    values: Array
    bins: int = dataclasses.field(metadata=STATIC)


def both_orders(sums: Sums) -> Sums:
    """The sums within one sample, from those over one order of each pair."""
    per_row = added(sums.a, sums.b)
    return Sums(added(sums.total, sums.total), per_row, per_row)


def tile_at(tiles: PyTree, index: Count) -> PyTree:
    """One tile, from arrays that have a first axis of tiles."""
    take = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda t: take(t, index, keepdims=False), tiles)


def zeros_of(tree: PyTree, *leading: int) -> PyTree:
    """Zeros like each leaf, with these axes in front."""
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, shape=(*leading, *leaf.shape)), tree)


def added(first: PyTree, second: PyTree) -> PyTree:
    """The sum of two trees."""
    return jax.tree.map(xp.add, first, second)


def by_cell(cell: Array, weight: Array, values: Array, cells: int) -> Array:
    """`(cells, columns)`: the weighted sums of the rows of a matrix in each cell."""
    if cells <= _FEW_CELLS:
        return ((cell == xp.arange(cells)[:, None]) * weight) @ values
    return jax.ops.segment_sum(weight[:, None] * values, cell, cells)
