"""Cutting rows into tiles, and the loop over pairs of them.

Under a transformation rows are cut exactly. Concrete rows go into an array of tiles whose shape
says little about their number. A loop learns at run time how many to visit, so the rest are free.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import stage, tracing
from jmmd._checks import check_fits
from jmmd._devices import Engine
from jmmd._engine.sums import Sums, both_orders, checkpoint, tile_at, zeros_of
from jmmd._samples.buckets import bucket
from jmmd._samples.rows import Rows, length, lengthened
from jmmd._types import Count, PyTree

# On a CPU, tiles of 512 to 1024 rows are equally quick at any width, and others are slower.
_CPU_TILE, _ACCELERATOR_TILE = 1024, 4096
_SPARE_BYTES = 2**24  # an array of concrete tiles gets this much room, up to `_SPARE_TILES` of them
_SPARE_TILES = 32
_ALIGNMENT = 64  # XLA uses host memory that is aligned to this without copying it
_LARGE_TOTAL = 2**16  # entries, from which a total is not kept apart for each tile


class Tiles(NamedTuple):
    """Rows that have been cut into tiles of one height."""

    rows: Rows  # whose arrays have a first axis of tiles
    used: Array | None = None  # if set, the tiles after so many are padding


def tile_limit(engine: Engine, rows: int, on_cpu: bool) -> int:
    """The most rows in a tile, when there are so many in all."""
    limit = _CPU_TILE if on_cpu else _ACCELERATOR_TILE
    # Rows that lie a power of two apart crowd each other out of the cache.
    return engine.tile_size or (limit if rows <= limit else limit // 16 * 15)


def padded_tile(engine: Engine, rows: int) -> int:
    """One of a few heights, of which this many rows fill so many that the last wastes under 30%.

    Below 256 rows a tile is so much slower that it pays to waste more.
    """
    one_tile = bucket(rows, 1, 32)
    if engine.tile_size:
        return min(engine.tile_size, one_tile)
    height = max(power_below(rows // 7), 256 if rows >= 7 * 128 else 128)
    return min(one_tile, tile_limit(engine, height, on_cpu=True), height)


def cut(rows: Rows, limit: int) -> Tiles:
    """Traced rows in equal tiles of at most `limit`."""
    size = height = length(rows)
    if size > limit:
        fewest = -(-size // limit)
        height = min(limit, -(-size // (16 * fewest)) * 16)  # an even share, in multiples of 16
    count = -(-size // height)
    even = lengthened(rows._replace(unit=None), count * height)
    tiles = jax.tree.map(lambda array: array.reshape(count, height, *array.shape[1:]), even)
    return Tiles(tiles, None if rows.filled is None else (rows.filled - 1) // height + 1)


def with_tiles(
    engine: Engine, run: Callable[..., PyTree], *samples: Rows, group: int = 1, fewest: int = 1
) -> PyTree:
    """`run` on each sample's `Tiles`, for loops that are no operation and so cut their own rows.

    If each entry of the rows is itself a `group` of rows, a tile has that many times fewer. Traced
    rows make the `fewest` tiles or more. The shapes of the result must not depend on the tiles.
    """
    size = max(map(length, samples))
    if not tracing():
        height = max(padded_tile(engine, size * group) // group, 1)
        return run(*(_packed(rows, height) for rows in samples))

    def on(on_cpu: bool) -> PyTree:
        limit = max(tile_limit(engine, size * group, on_cpu) // group, 1)
        limit = limit if engine.tile_size else min(limit, -(-size // fewest))
        return run(*(cut(rows._replace(filled=None), limit) for rows in samples))

    if engine.tile_size or size * group <= _CPU_TILE:
        return on(True)
    return jax.lax.platform_dependent(cpu=lambda: on(True), default=lambda: on(False))


def _packed(rows: Rows, height: int) -> Tiles:
    """Concrete rows as tiles of this height. The spare tiles hold garbage."""
    size = length(rows)
    used = -(-size // height)
    tile_bytes = height * sum(leaf[0].nbytes for leaf in jax.tree.leaves((rows.data, rows.weight)))
    room = max(bucket(used, 1), min(_SPARE_TILES, power_below(_SPARE_BYTES // tile_bytes)))

    def laid(array: np.ndarray, repeat: bool) -> np.ndarray:
        tiles = aligned((room * height, *array.shape[1:]), array.dtype)
        tiles[:size] = array
        tiles[size : used * height] = array[-1] if repeat else 0
        return tiles.reshape(room, height, *array.shape[1:])

    data = jax.tree.map(lambda array: laid(array, repeat=True), rows.data)
    weight = jax.tree.map(lambda array: laid(array, repeat=False), rows.weight)
    return Tiles(Rows(data, weight), np.int32(used))  # type: ignore[arg-type]


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that XLA can use without copying it."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def over_tiles(visit: Partial, a: Tiles, b: Tiles | None, distinct: bool) -> Sums:
    """Add up `visit` over each tile of `a` with each of `b`. Sums for rows keep the padding.

    With no `b` the pairs are those within `a`, and `visit` must be symmetric: each unordered pair
    of tiles is visited once, and counted for both orders.
    """
    height, width = (jax.tree.leaves(tiles.rows)[0].shape[1] for tiles in (a, b or a))
    check_fits(16.0 * height * width, f"Tiles of {height} x {width} rows", "Lower tile_size")
    return _over_tiles(distinct and b is None, visit, a, b)


@functools.partial(stage, static=1)
def _over_tiles(distinct: bool, visit: Partial, a: Tiles, other: Tiles | None) -> Sums:
    """Tile i of `a` meets tiles i, i + 1, ... of the other, wrapping round; within one, half way.

    Totals are kept apart for each tile of `a`, so that no long chain of additions rounds them.
    """
    symmetric = other is None
    b = other or a

    def meet(i: Array | int, j: Array | int) -> Sums:
        def off_diagonal(values: Array, first_row: int = 0) -> Array:
            itself = jnp.eye(len(values), values.shape[1], first_row, bool)
            return jnp.where(itself & (i == j), 0, values) if distinct else values

        return visit(tile_at(a.rows, i), tile_at(b.rows, j), off_diagonal)

    if length(a.rows) == length(b.rows) == 1:
        sums = meet(0, 0)
        return sums._replace(b=sums.a) if symmetric else sums

    down, across = (length(tiles.rows) if tiles.used is None else tiles.used for tiles in (a, b))
    meet = jax.jit(meet)  # traced once, for its shapes and for the loop

    def step(number: Array, so_far: Sums) -> Sums:
        shift = jax.lax.div(number, jnp.asarray(down, number.dtype))
        i = jax.lax.rem(number, jnp.asarray(down, number.dtype))
        j = jax.lax.rem(i + shift, jnp.asarray(across, number.dtype))
        sums = checkpoint(meet)(i, j)
        if symmetric:  # a tile on the diagonal stands for one order only
            sums = jax.tree.map(lambda leaf: jnp.where(shift == 0, 0.5, 1.0) * leaf, sums)
        return Sums(*map(_add_at, so_far, sums, (i, i, j)))

    steps = down * (down + 1) // 2 if symmetric else down * across
    start = jnp.zeros((), jnp.result_type(steps))
    first = meet(start, start)  # only for its shapes
    # An index past the end is clamped, so large totals all go to one place.
    totals = jax.tree.map(
        lambda t: zeros_of(t, 1 if t.size > _LARGE_TOTAL else length(a.rows)), first.total
    )
    zeros = Sums(totals, zeros_of(first.a, length(a.rows)), zeros_of(first.b, length(b.rows)))
    totals, *per_row = jax.lax.fori_loop(0, steps, step, zeros)
    sums = Sums(jax.tree.map(lambda t: t.sum(axis=0), totals), *map(untiled, per_row))
    return both_orders(sums) if symmetric else sums


def untiled(tiles: PyTree, size: int | None = None) -> PyTree:
    """The first `size` rows of arrays that have a first axis of tiles."""
    return jax.tree.map(lambda t: t.reshape(-1, *t.shape[2:])[:size], tiles)


def _add_at(tiles: PyTree, sums: PyTree, index: Count) -> PyTree:
    put = functools.partial(jax.lax.dynamic_update_index_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda t, new: put(t, tile_at(t, index) + new, index, 0), tiles, sums)


def power_below(number: int) -> int:
    """The greatest power of two that is no larger, or 0 for 0."""
    return 1 << number.bit_length() >> 1
