"""Cutting rows into tiles: exactly under a transformation, and otherwise into a few fixed shapes.

Concrete samples are packed end to end in one array of tiles, whose shape says little about their
lengths. A loop is told at run time which tiles to visit, so the spare ones cost nothing.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jmmd._devices import Engine
from jmmd._pytree import Frozen
from jmmd._samples.buckets import bucket
from jmmd._samples.rows import Rows, length, lengthened

_SPARE_BYTES = 2**24  # an array of tiles is given this much room, up to `_SPARE_TILES` of them
_SPARE_TILES = 32
_ALIGNMENT = 64  # XLA uses host memory that is aligned to this without copying it


class Packed(Frozen):
    """Several samples in one array of tiles."""

    tiles: Rows
    spans: Any  # for each sample, its first tile and its number of tiles


def even_tiles(engine: Engine, rows: int, group: int = 1, costly: bool = False) -> tuple[int, int]:
    """How many equal tiles hold exactly this many rows, and of what height."""
    limit = max((engine.tile_size or _default_tile(rows * group)) // group, 1)
    count = -(-rows // limit)
    if costly and rows > 384 and not engine.tile_size:
        count = max(count, 3)  # which skips a third of the pairs
    if count == 1:
        return 1, rows
    height = min(limit, -(-rows // (16 * count)) * 16)
    return -(-rows // height), height


def cut(rows: Rows, count: int, height: int) -> Rows:
    rows = lengthened(rows, count * height)
    return jax.tree.map(lambda array: array.reshape(count, height, *array.shape[1:]), rows)


def padded_tile(engine: Engine, rows: int) -> int:
    """One of a few heights, of which this many rows fill so many that the last wastes under 30%.

    Below 256 rows a tile is so much slower that it pays to waste more.
    """
    whole = bucket(rows, 1, 32)
    if engine.tile_size:
        return min(engine.tile_size, whole)
    height = max(_power_below(rows // 7), 256 if rows >= 7 * 128 else 128)
    return min(whole, _default_tile(height), height)


def pack(samples: Sequence[Rows], height: int) -> Packed:
    """Concrete samples as tiles of this height. Spare tiles hold garbage."""
    counts = [-(-length(rows) // height) for rows in samples]
    firsts = [0, *itertools.accumulate(counts)]
    tile_bytes = height * sum(leaf[0].nbytes for leaf in jax.tree.leaves(samples[0]))
    room = max(bucket(firsts[-1], 1), min(_SPARE_TILES, _power_below(_SPARE_BYTES // tile_bytes)))

    def laid(arrays: Sequence[np.ndarray], repeat: bool) -> np.ndarray:
        rows = aligned((room * height, *arrays[0].shape[1:]), arrays[0].dtype)
        for array, first, end in zip(arrays, firsts, firsts[1:], strict=False):
            own = rows[first * height : end * height]
            own[: len(array)], own[len(array) :] = array, array[-1] if repeat else 0
        return rows.reshape(room, height, *rows.shape[1:])

    data = jax.tree.map(lambda *arrays: laid(arrays, True), *(rows.data for rows in samples))
    weight = jax.tree.map(lambda *arrays: laid(arrays, False), *(rows.weight for rows in samples))
    return Packed(Rows(data, weight), np.array([firsts[:-1], counts]).T)


def _power_below(number: int) -> int:
    return 1 << number.bit_length() >> 1


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _default_tile(wanted: int) -> int:
    """On a CPU, tiles of 512 to 1024 rows are equally quick at any width, and others are slower."""
    limit = 1024 if jax.default_backend() == "cpu" else 4096
    # Rows that lie a power of two apart crowd each other out of the cache.
    return limit if wanted <= limit else limit // 16 * 15
