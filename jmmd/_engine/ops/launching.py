"""One launch of the Triton kernel: its grid, its results, and its batches under `vmap`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._extras import import_extra

_ENOUGH_PROGRAMS = 264  # two for each multiprocessor of an H100
_MOST_TURNS = 512  # in a forward pass, so that no long chain of additions rounds a sum
_CELLS_AT_ONCE = 64
_PTX = {"ptx_version": 87}  # Triton 3.9 would write a newer one than jax 0.11's assembler reads


class Results(NamedTuple):
    """The outputs of `sum_over_pairs`. Each has a first axis of parts, which add up."""

    totals: Array
    sums: Array
    by_cell: Array
    by_term: Array
    pulls: Array
    stretches: Array


def summed(inputs: Sequence[Array], constants: dict[str, Any]) -> Results:
    """Launch the kernel once, even under `vmap`.

    Few tiles of rows cannot fill a card, so each one's tiles of columns are shared out among parts.
    """
    _, tiles = constants["ROWS"]
    turns, parts = _turns_and_parts(constants)
    height = tiles * constants["TILE"]
    cells = 0 if constants["BACKWARD"] else constants["CELLS"]
    at_once = min(_CELLS_AT_ONCE, max(16, power_above(cells)))
    chunks = max(-(-cells // at_once), 1)
    _, moving_tiles = constants["MOVING"]
    wanted = {  # for each of the `Results`, whether it is written, and the shape of a part
        "totals": (True, (tiles,)),
        "sums": (True, (4, height)),
        "by_cell": (cells, (height, chunks * at_once)),
        "by_term": (constants["SLOTS"], (height, constants["SLOTS"])),
        "pulls": (constants["STRETCHES"] or moving_tiles, (constants["WIDTH"], height)),
        "stretches": (constants["STRETCHES"], (constants["WIDTH"], height)),
    }
    shapes = [(parts, *shape) if is_written else (1, 1, 1) for is_written, shape in wanted.values()]
    sizes = {"TURNS": turns, "PARTS": parts, "CELL_CHUNKS": chunks, "CELLS_AT_ONCE": at_once}

    @jax.custom_batching.custom_vmap
    def over_entries(*inputs: Array) -> list[Array]:
        """Each input has a first axis of entries, whose length is 1 if they all share it."""
        entries = max(map(len, inputs))
        strides = tuple(math.prod(array.shape[1:]) if len(array) > 1 else 0 for array in inputs)
        types = [jax.ShapeDtypeStruct((entries, *shape), np.float32) for shape in shapes]
        grid = entries * tiles, parts, chunks
        return launch(inputs, types, grid, constants | sizes | {"BATCH_STEPS": strides})

    @over_entries.def_vmap
    def rule(size: int, batched: list[bool], *inputs: Array) -> tuple[list[Array], list[bool]]:
        """Merge the axis of `vmap` into that of the entries."""
        axes = [1 if has_axis else 0 for has_axis in batched]  # that the entries are along
        entries = max(array.shape[axis] for array, axis in zip(inputs, axes, strict=True))

        def merged(array: Array, axis: int) -> Array:
            if axis == 0 and len(array) == 1:
                return array
            shape = array.shape[axis + 1 :]
            return jnp.broadcast_to(array, (size, entries, *shape)).reshape(-1, *shape)

        outputs = over_entries(*map(merged, inputs, axes))
        outputs = [output.reshape(size, entries, *output.shape[1:]) for output in outputs]
        return outputs, [True] * len(outputs)

    return Results(*(output[0] for output in over_entries(*(array[None] for array in inputs))))


def _turns_and_parts(constants: dict[str, Any]) -> tuple[int, int]:
    """How many tiles of columns one part meets, and how many parts meet them all."""
    (_, row_tiles), (_, column_tiles) = constants["ROWS"], constants["COLUMNS"]
    steps = column_tiles // 2 + 1 if constants["HALF"] else column_tiles
    parts = -(-_ENOUGH_PROGRAMS // row_tiles)
    if not constants["BACKWARD"]:
        parts = max(parts, -(-steps // _MOST_TURNS))
    turns = -(-steps // parts)
    return turns, -(-steps // turns)


def launch(
    inputs: Sequence[Array],
    types: list[jax.ShapeDtypeStruct],
    grid: tuple[int, int, int],
    constants: dict[str, Any],
) -> list[Array]:
    """Run the kernel on the card. The tests put Triton's interpreter in its place."""
    driver = import_extra("triton.backends.nvidia.driver", "triton")
    vars(driver).setdefault("TMA_TF32", 0)  # jax-triton expects Triton 3.7, and this lets 3.6 serve
    return import_extra("jax_triton", "triton").triton_call(
        *inputs,
        kernel=import_extra("jmmd._engine.ops.triton_kernel", "triton").sum_over_pairs,
        out_type=types,
        grid=grid,
        num_warps=8 if constants["TILE"] > 64 else 4,
        num_stages=2,
        backend_options=_PTX,
        **constants,
    )


def power_above(number: int) -> int:
    """The least power of two that is no smaller."""
    return 1 << max(number - 1, 0).bit_length()
