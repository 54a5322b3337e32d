"""Work that takes one tile of rows at a time, and no sum over pairs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import stage, tracing, xp
from jmmd._devices import Engine, combine
from jmmd._engine.sums import Binned, Sums, checkpoint, tile_at, zeros_of
from jmmd._engine.tiles import Tiles, untiled, with_tiles
from jmmd._formulas import distances
from jmmd._samples.buckets import extended, padded_length, padded_width
from jmmd._samples.rows import Rows, length
from jmmd._types import PyTree

_UNCOMPILED_DIFFERENCES = 2**23  # NumPy takes this many in a few hundredths of a second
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

    def step(i: Array, sums: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        total, per_row = sums
        visited = checkpoint(look)(i)
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=i, axis=0)
        total = jax.tree.map(_added, total, visited.total, is_leaf=_is_binned)
        return total, jax.tree.map(put, per_row, visited.a)

    total, per_row, _ = look(jnp.zeros((), int))
    total = jax.tree.map(_nothing, total, is_leaf=_is_binned)
    return jax.lax.fori_loop(0, count, step, (total, zeros_of(per_row, length(tiles))))


def _is_binned(total: PyTree) -> bool:
    return isinstance(total, Binned)


def _nothing(total: PyTree) -> Array | Binned:
    if _is_binned(total):
        return Binned(None, zeros_of(total.values[0], total.bins), total.bins)
    return zeros_of(total)


def _added(total: PyTree, new: PyTree) -> Array | Binned:
    if _is_binned(total):
        return total._replace(values=total.values.at[new.index].add(new.values))
    return total + new


def whole_tile(tile: Partial, a: PyTree, b: PyTree) -> Array:
    """`tile(a, b)`, from a program that serves many shapes."""
    m, n = (len(jax.tree.leaves(rows)[0]) for rows in (a, b))
    if m * n <= _MAX_PADDED_ENTRIES:
        a, b = jax.tree.map(lambda t: extended(t, padded_length(len(t), 4, 32), fill=t[-1]), (a, b))
    return _whole(tile, a, b)[:m, :n]


@stage
def _whole(tile: Partial, a: PyTree, b: PyTree) -> Array:
    return tile(a, b)


def all_distances(points: Array, scale: Array, l1: bool) -> Array:
    """The matrix of L1 or of squared distances between a few rows, in units of `scale`."""
    if not tracing() and len(points) * points.size <= _UNCOMPILED_DIFFERENCES:
        steps = (abs((column[:, None] - column) / scale) for column in points.T)
        return xp.minimum(sum(step ** (1 if l1 else 2) for step in steps), distances.FAR)
    # Unless something stands between, XLA fuses a product that made the rows into one side of each
    # difference, unrounded. Equal rows would then differ, and be the nearest pairs of all.
    points = xp.minimum(points, np.finfo(points.dtype).max)
    points = extended(points, padded_width(points.shape[1]), 1)
    tile = Partial(distances.l1 if l1 else distances.summed_squares, points[0], scale)
    return whole_tile(tile, distances.lay_out(points), distances.lay_out(points))


def embedded_rows(engine: Engine, embed: Partial, *points: Array) -> PyTree:
    """`embed(*points)`, for a function that NumPy cannot run."""
    if tracing():
        return embed(*points)
    return over_rows(engine, Partial(_embedding, embed), Rows(points, None)).a


def _embedding(embed: Partial, rows: Rows) -> Sums:
    return Sums(None, embed(*rows.data))
