"""Work that takes one tile of rows at a time, and no sum over pairs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import stage, tracing
from jmmd._devices import Engine, combine
from jmmd._engine.sums import Binned, Sums, checkpoint, tile_at, zeros_of
from jmmd._engine.tiles import Tiles, untiled, with_tiles
from jmmd._pytree import PyTree
from jmmd._samples.buckets import bucket, extended
from jmmd._samples.rows import Rows, length

_MAX_PADDED_ENTRIES = 2**24  # a larger matrix takes longer to copy than to compile for


def over_rows(engine: Engine, visit: Partial, rows: Rows, group: int = 1) -> Sums:
    """Visit each tile of rows. Totals are added over all devices; `a` has an entry per row.

    If each entry of `rows` is itself a `group` of rows, a tile has that many times fewer.
    """

    def of_tiles(tiles: Tiles) -> Sums:
        total, per_row = _visit_tiles(visit, *tiles)
        return Sums(total, untiled(per_row, length(rows)))

    total, per_row, _ = with_tiles(engine, of_tiles, rows, group=group)
    return Sums(combine(engine, total), per_row)


@stage
def _visit_tiles(visit: Partial, tiles: Rows, used: Array | None) -> tuple[PyTree, PyTree]:
    count = length(tiles) if used is None else used
    look = jax.jit(lambda i: visit(tile_at(tiles, i)))

    def step(i: Array, sums: Any) -> Any:
        visited = checkpoint(look)(i)
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=i, axis=0)
        total = jax.tree.map(_added, sums[0], visited.total, is_leaf=_is_binned)
        return total, jax.tree.map(put, sums[1], visited.a)

    total, per_row, _ = look(jnp.zeros((), int))
    total = jax.tree.map(_nothing, total, is_leaf=_is_binned)
    return jax.lax.fori_loop(0, count, step, (total, zeros_of(per_row, length(tiles))))


def _is_binned(total: Any) -> bool:
    return isinstance(total, Binned)


def _nothing(total: Any) -> Any:
    if _is_binned(total):
        return Binned(None, zeros_of(total.values[0], total.bins), total.bins)
    return zeros_of(total)


def _added(total: Any, new: Any) -> Any:
    if _is_binned(total):
        return total._replace(values=total.values.at[new.index].add(new.values))
    return total + new


def whole_tile(tile: Partial, a: PyTree, b: PyTree) -> Array:
    """`tile(a, b)`, from a program that serves many shapes."""
    m, n = (len(jax.tree.leaves(rows)[0]) for rows in (a, b))
    if not tracing() and m * n <= _MAX_PADDED_ENTRIES:
        a, b = jax.tree.map(lambda t: extended(t, bucket(len(t), 4, 32), fill=t[-1]), (a, b))
    return _whole(tile, a, b)[:m, :n]


@stage
def _whole(tile: Partial, a: PyTree, b: PyTree) -> Array:
    return tile(a, b)


def embedded_rows(engine: Engine, embed: Partial, *points: Array) -> PyTree:
    """`embed(*points)`, for a function that NumPy cannot run."""
    if tracing():
        return embed(*points)
    return over_rows(engine, Partial(_embedding, embed), Rows(points, None)).a


def _embedding(embed: Partial, rows: Rows) -> Sums:
    return Sums(None, embed(*rows.data))
