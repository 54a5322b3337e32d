"""Rows as the engine takes them: any data for each, with its weight."""

from typing import NamedTuple

import jax
from jax import Array

from jmmd._arrays import stop_gradient, xp
from jmmd._types import MaybeNone, PyTree


class Rows(NamedTuple):
    """Arrays with one entry per row. Padding repeats the last row's data, with weight 0."""

    data: PyTree
    weight: PyTree
    unit: Array | MaybeNone = None  # each row's group, if any; loops over tiles ignore it
    filled: Array | MaybeNone = None  # if set, later rows are padding, which a platform may skip


def length(rows: Rows) -> int:
    """The number of rows, with the padding."""
    return len(jax.tree.leaves((rows.data, rows.weight))[0])


def lengthened(rows: Rows, size: int) -> Rows:
    """The rows with padding up to `size`."""

    def padded(array: Array, repeat: bool) -> Array:
        if len(array) == size:
            return array
        last = stop_gradient(array[-1:]) if repeat else xp.zeros_like(array[-1:])
        return xp.concatenate([array, xp.broadcast_to(last, (size - len(array), *array.shape[1:]))])

    data, unit = jax.tree.map(lambda array: padded(array, repeat=True), (rows.data, rows.unit))
    weight = jax.tree.map(lambda array: padded(array, repeat=False), rows.weight)
    return Rows(data, weight, unit=unit)
