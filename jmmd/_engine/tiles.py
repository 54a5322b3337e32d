"""The loops over tiles. No other module knows how rows are cut up."""

import dataclasses
import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial

from jmmd._engine.devices import Engine, check_fits, combine, num_devices
from jmmd._numerics import vary_alike
from jmmd._pytree import PyTree

_STRIPS = 8
_checkpoint = functools.partial(jax.checkpoint, prevent_cse=False)


class Rows(NamedTuple):
    """Arrays with one entry per row. Padding repeats the last row's data, with weight 0."""

    data: PyTree
    weight: PyTree


class Sums(NamedTuple):
    """What a pair of tiles adds to a grand total, and to each row of either tile."""

    total: PyTree
    a: PyTree = None
    b: PyTree = None


# A visit gets two tiles, and a function that zeroes the entries pairing a row with itself.
Visit = Callable[[Rows, Rows, Callable[[Array], Array]], Sums]


def over_rows(engine: Engine, visit: Callable[[Rows], Sums], rows: Rows, group: int = 1) -> Sums:
    """Visit each tile of rows. Totals are added over all devices; `a` has an entry per row.

    If each entry of `rows` is itself a `group` of rows, a tile has that many times fewer.
    """
    size, limit = _length(rows), _tile_size(engine)
    tiles = _cut(rows, *_layout(size, max(limit // group, 1), False))
    visit = _checkpoint(visit)

    def step(total: PyTree, tile: Rows) -> tuple[PyTree, PyTree]:
        found = visit(tile)
        return _add(total, found.total), found.a

    total, per_row = jax.lax.scan(step, _zeros(visit(_at(tiles, 0)).total), tiles)
    return Sums(combine(engine, total), _join(per_row, size))


def over_pairs(engine: Engine, visit: Visit, a: Rows, b: Rows | None = None) -> Sums:
    """Add up `visit` over all pairs of a row of `a` and a row of `b`, on all devices.

    With no `b`, pairs are within `a`. `visit` must then be symmetric, since each unordered pair of
    tiles is visited once and counted for both orders.
    """
    found = _on_ring(engine, visit, a, b)
    return found._replace(total=combine(engine, found.total))


def for_costly_visits(engine: Engine, rows: Rows) -> Engine:
    """Cut even few rows into three tiles, since that skips a third of the pairs."""
    if engine.tile_size or not 384 < _length(rows) < 2 * _tile_size(engine):
        return engine
    return dataclasses.replace(engine, tile_size=-(-_length(rows) // 48) * 16)


def weighted_sum(engine: Engine, tile: Partial, a: Rows, b: Rows | None, diagonal: bool) -> Array:
    """The sum of tile(a, b) times both rows' weights, with a gradient that takes a single pass."""
    return combine(engine, _weighted_sum(engine, diagonal, tile, a, b))


def _tile_sum(diagonal: bool, tile: Partial, a: Rows, b: Rows, off_diagonal: Any) -> Array:
    values = tile(a.data, b.data)
    return a.weight @ ((values if diagonal else off_diagonal(values)) @ b.weight)


def _quick_tile_sum(diagonal: bool, tile: Partial, a: Rows, b: Rows, off_diagonal: Any) -> Sums:
    """With few features, storing a tile costs as much as computing it. So add up strips of it."""
    height, uneven = divmod(_length(a), _STRIPS)
    if uneven or height < 32 or any(leaf.ndim > 1 for leaf in jax.tree.leaves(a)):
        return Sums(_tile_sum(diagonal, tile, a, b, off_diagonal))
    folded = jnp.zeros((), a.weight.dtype)
    for start in range(0, _length(a), height):
        strip = jax.tree.map(itemgetter(slice(start, start + height)), a)
        values = tile(strip.data, b.data)
        folded += strip.weight[:, None] * (values if diagonal else off_diagonal(values, start))
    return Sums(jnp.sum(folded @ b.weight))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _weighted_sum(engine: Engine, diagonal: bool, tile: Partial, a: Rows, b: Rows | None) -> Array:
    with jax.default_matmul_precision(engine.precision):
        return _on_ring(engine, functools.partial(_quick_tile_sum, diagonal, tile), a, b).total


@functools.partial(_weighted_sum.defjvp, symbolic_zeros=True)
def _weighted_sum_jvp(engine: Engine, diagonal: bool, primals: Any, tangents: Any) -> Any:
    """Take each tile's gradient while the tile is at hand, where autodiff would recompute it."""
    tile, a, b = vary_alike(primals)
    moving = [
        [i for i, leaf in enumerate(jax.tree.leaves(t)) if not isinstance(leaf, SymbolicZero)]
        for t in (*tangents[:2], tangents[1 if b is None else 2])
    ]

    def moving_leaves(trees: Any) -> list[list[Array]]:
        return [
            [jax.tree.leaves(t)[i] for i in kept] for t, kept in zip(trees, moving, strict=False)
        ]

    def visit(a: Rows, b: Rows, off_diagonal: Any) -> Sums:
        value, gradients = jax.value_and_grad(_tile_sum, argnums=(1, 2, 3), allow_int=True)(
            diagonal, tile, a, b, off_diagonal
        )
        in_tile, in_a, in_b = moving_leaves(gradients)
        return Sums((value, in_tile), in_a, in_b)

    with jax.default_matmul_precision(engine.precision):
        (value, in_tile), in_a, in_b = _on_ring(engine, visit, a, b)
    if b is None:  # each row stands on both sides of its pairs
        gradients, tangents = (in_tile, [2 * gradient for gradient in in_a]), tangents[:2]
    else:
        gradients = (in_tile, in_a, in_b)  # type: ignore[assignment]
    changes = jax.tree.map(lambda g, t: jnp.sum(g * t), list(gradients), moving_leaves(tangents))
    return value, sum(jax.tree.leaves(changes), jnp.zeros_like(value))


def _on_ring(engine: Engine, visit: Visit, a: Rows, b: Rows | None) -> Sums:
    """Each device meets every device's rows of `b` in turn. Totals are this device's part."""
    devices = num_devices(engine)
    if devices == 1:
        found = _on_device(engine, visit, a, b or a, symmetric=b is None, home=True)
    else:

        def meet(hops: Any) -> Sums:
            guest = _sent(engine, b or a, hops)
            found = _on_device(engine, visit, a, guest, symmetric=b is None, home=hops == 0)
            return found._replace(b=_sent(engine, found.b, -hops % devices))

        # A gradient fetches each guest again. Passed on as a carry, all would be kept for it.
        meet = _checkpoint(meet)
        found, _ = jax.lax.scan(
            lambda sums, hops: (_add(sums, meet(hops)), None), _zeros(meet(0)), jnp.arange(devices)
        )
    if b is None:
        return Sums(_scale(2, found.total), _add(found.a, found.b))
    return found


def _sent(engine: Engine, tree: PyTree, hops: Any) -> PyTree:
    """What the device `hops` places earlier on the ring holds."""
    ring = range(num_devices(engine))
    routes = ([(i, (i + step) % len(ring)) for i in ring] for step in ring)
    send = functools.partial(jax.lax.ppermute, axis_name=engine.axis_name)
    return jax.lax.switch(hops, [functools.partial(send, perm=route) for route in routes], tree)


def _on_device(engine: Engine, visit: Visit, a: Rows, b: Rows, symmetric: bool, home: Any) -> Sums:
    """Tile i of `a` meets tiles i, i + 1, ... of `b`, wrapping round.

    In the symmetric case it stops half way, and a meeting that also happens the other way round
    counts half. `home` says whether `b` is this device's own.
    """
    limit = _tile_size(engine)
    (count_a, size_a), (count_b, size_b) = (_layout(_length(r), limit, symmetric) for r in (a, b))
    check_fits(16.0 * size_a * size_b, f"Tiles of {size_a} x {size_b} rows", "Lower tile_size")
    tiles_a, tiles_b = _cut(a, count_a, size_a), _cut(b, count_b, size_b)

    def meet(tile_a: Rows, j: Any, shift: Any) -> Sums:
        def off_diagonal(values: Array, first_row: int = 0) -> Array:
            if not symmetric:
                return values
            itself = jnp.eye(len(values), size_b, first_row, bool) & (home & (shift == 0))
            return jnp.where(itself, 0, values)

        found = visit(tile_a, _at(tiles_b, j), off_diagonal)
        if not symmetric:
            return found
        return _scale(jnp.where(2 * shift % count_b == 0, 0.5, 1.0), found)

    first = meet(_at(tiles_a, 0), 0, 0)
    if count_a == count_b == 1:
        return first._replace(b=first.a) if symmetric and home is True else first
    zero = _zeros(first)

    def outer(carry: Any, row: tuple[Array, Rows]) -> tuple[Any, PyTree]:
        def inner(sums: Sums, shift: Array) -> tuple[Sums, None]:
            j = (row[0] + shift) % count_b
            found = _checkpoint(meet)(row[1], j, shift)
            for_b = jax.tree.map(
                lambda all, new: jax.lax.dynamic_update_index_in_dim(all, _at(all, j) + new, j, 0),
                sums.b,
                found.b,
            )
            return Sums(_add(sums.total, found.total), _add(sums.a, found.a), for_b), None

        shifts = jnp.arange(count_b // 2 + 1 if symmetric else count_b)
        sums, _ = jax.lax.scan(inner, zero._replace(b=carry[1]), shifts)
        return (_add(carry[0], sums.total), sums.b), sums.a

    for_b = jax.tree.map(lambda z: jnp.broadcast_to(z, (count_b, *z.shape)), zero.b)
    (total, for_b), for_a = jax.lax.scan(outer, (zero.total, for_b), (jnp.arange(count_a), tiles_a))
    return Sums(total, _join(for_a, _length(a)), _join(for_b, _length(b)))


def _tile_size(engine: Engine) -> int:
    """On a CPU, tiles of 512 to 1024 rows are equally quick at any width, and others are slower."""
    return engine.tile_size or (1024 if jax.default_backend() == "cpu" else 4096)


def _layout(length: int, limit: int, odd: bool) -> tuple[int, int]:
    """How many equal tiles, of what size. With an odd number, no two tiles meet twice."""
    tiles = -(-length // limit)
    if tiles == 1:
        return 1, length
    tiles += odd and tiles % 2 == 0
    size = min(limit, -(-length // (16 * tiles)) * 16)
    return -(-length // size), size


def _length(rows: Rows) -> int:
    return len(jax.tree.leaves(rows)[0])


def _cut(rows: Rows, tiles: int, size: int) -> Rows:
    def cut(array: Array, mode: str) -> Array:
        padding = [(0, tiles * size - len(array))] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, mode).reshape(tiles, size, *array.shape[1:])

    data = jax.tree.map(lambda array: cut(array, "edge"), rows.data)
    return Rows(data, jax.tree.map(lambda array: cut(array, "constant"), rows.weight))


def _join(tiles: PyTree, length: int) -> PyTree:
    return jax.tree.map(lambda t: t.reshape(-1, *t.shape[2:])[:length], tiles)


def _at(tiles: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda t: jax.lax.dynamic_index_in_dim(t, index, keepdims=False), tiles)


def _zeros(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, tree)


def _add(first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, first, second)


def _scale(factor: Any, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: factor * leaf, tree)
