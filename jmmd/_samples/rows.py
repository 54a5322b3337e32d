"""Rows as the engine takes them: any data for each, with its weight."""

from typing import Any, NamedTuple

import jax

from jmmd._arrays import stop_gradient, xp
from jmmd._pytree import PyTree


class Rows(NamedTuple):
    """Arrays with one entry per row. Padding repeats the last row's data, with weight 0."""

    data: PyTree
    weight: PyTree
    unit: Any = None  # each row's label, if rows come in groups; loops over tiles ignore it
    filled: Any = None  # if set, the rows after so many are padding, which a back end may skip


def length(rows: Rows) -> int:
    return len(jax.tree.leaves(rows[:2])[0])


def lengthened(rows: Rows, size: int) -> Rows:
    def padded(array: Any, repeat: bool) -> Any:
        if len(array) == size:
            return array
        last = stop_gradient(array[-1:]) if repeat else xp.zeros_like(array[-1:])
        return xp.concatenate([array, xp.broadcast_to(last, (size - len(array), *array.shape[1:]))])

    data, unit = jax.tree.map(lambda array: padded(array, True), (rows.data, rows.unit))
    return Rows(data, jax.tree.map(lambda array: padded(array, False), rows.weight), unit=unit)
