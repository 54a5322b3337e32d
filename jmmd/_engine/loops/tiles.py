"""The loops over pairs of tiles."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import at, stage, tracing
from jmmd._checks import check_fits
from jmmd._devices import Engine, combine, num_devices
from jmmd._engine.blocks import Pairs
from jmmd._engine.loops.packing import Packed, cut, even_tiles, pack, padded_tile
from jmmd._engine.loops.ring import circulate
from jmmd._engine.sums import Sums, both_orders, checkpoint, tile_at, untiled, zeros_of
from jmmd._pytree import PyTree
from jmmd._samples.rows import Rows, length

_LARGE_TOTAL = 2**16  # entries, from which a total is not kept apart for each tile


class Route(NamedTuple):
    """The tiles of one block. For packed rows these are all traced, so one program serves any."""

    first_a: Any
    count_a: Any
    first_b: Any
    count_b: Any
    symmetric: Any  # whether the block lies within one sample
    distinct: Any  # whether tile i of a and of b are the same rows, whose own pairs are left out


def over_pairs(
    engine: Engine,
    visit: Partial,
    samples: Sequence[Rows],
    pairs: Pairs,
    *,
    distinct: bool = True,
    costly: bool = False,
) -> list[Sums]:
    """For each (i, j), add up `visit` over all pairs of a row of sample i and a row of sample j.

    For i = j `visit` must be symmetric, since each unordered pair of tiles is visited once and
    counted for both orders. `costly` visits do far more than make a tile.
    """
    if not tracing():
        sizes = [length(rows) for rows in samples]
        own = [sizes[i] for i, j in pairs if i == j]
        height = padded_tile(engine, max(own) if own else min(sizes))
        _check_tile(height, height)
        packed = pack(samples, height)
        return [
            Sums(
                found.total,
                untiled(found.a, packed.spans[i, 0], sizes[i]),
                untiled(found.b, packed.spans[j, 0], sizes[j]),
            )
            for (i, j), found in zip(pairs, _packed(visit, packed, pairs, distinct), strict=True)
        ]
    blocks = ((samples[i], None if i == j else samples[j]) for i, j in pairs)
    found = [on_ring(engine, visit, a, b, distinct, costly) for a, b in blocks]
    return [sums._replace(total=combine(engine, sums.total)) for sums in found]


def on_ring(
    engine: Engine, visit: Any, a: Rows, b: Rows | None, distinct: bool, costly: bool = False
) -> Sums:
    """Each device meets every device's rows of `b` in turn. Totals are this device's part."""
    devices, symmetric = num_devices(engine), b is None

    def meet(guest: Rows, home: Any) -> Sums:
        cuts = [even_tiles(engine, length(rows), costly=costly) for rows in (a, guest)]
        _check_tile(cuts[0][1], cuts[1][1])
        route = Route(0, cuts[0][0], 0, cuts[1][0], symmetric, symmetric and distinct and home)
        found = _visit_block(visit, cut(a, *cuts[0]), cut(guest, *cuts[1]), route)
        per_row = untiled(found.a, 0, length(a)), untiled(found.b, 0, length(guest))
        return Sums(_added_up(found.total), *per_row)

    if devices == 1:
        return both_orders(meet(b or a, True), symmetric)

    found = circulate(engine, lambda guest, hops: meet(guest, hops == 0), b or a, range(devices))
    return both_orders(found, symmetric)


def _packed(visit: Partial, packed: Packed, pairs: Pairs, distinct: bool) -> list[Sums]:
    found = _visit_blocks(tuple(pairs), distinct, visit, packed)
    blocks = (at(found, k) for k in range(len(pairs)))
    return [
        both_orders(sums._replace(total=_added_up(sums.total)), i == j)
        for sums, (i, j) in zip(blocks, pairs, strict=True)
    ]


@functools.partial(stage, static=2)
def _visit_blocks(pairs: Pairs, distinct: bool, visit: Partial, packed: Packed) -> Sums:
    def of_block(pair: Array) -> Sums:
        own = pair[0] == pair[1]
        route = Route._make([*packed.spans[pair].ravel(), own, distinct and own])
        return _visit_block(visit, packed.tiles, packed.tiles, route)

    return jax.lax.map(of_block, jnp.array(pairs))


def _visit_block(visit: Any, a: Rows, b: Rows, route: Route) -> Sums:
    """Tile i of `a` meets tiles i, i + 1, ... of `b`, wrapping round; if symmetric, half way.

    Totals are kept apart for each tile of `a`, so that no long chain of additions rounds them.
    """
    first_a, count_a, first_b, count_b, symmetric, distinct = route

    def meet(i: Any, j: Any, shift: Any) -> Sums:
        def off_diagonal(values: Array, first_row: int = 0) -> Array:
            if distinct is False:
                return values
            itself = jnp.eye(len(values), values.shape[1], first_row, bool)
            return jnp.where(itself & (distinct & (shift == 0)), 0, values)

        found = visit(tile_at(a, i), tile_at(b, j), off_diagonal)
        if symmetric is False:
            return found
        half = jnp.where(symmetric & (shift == 0), 0.5, 1.0)  # it stands for one order only
        return jax.tree.map(lambda leaf: half * leaf, found)

    def step(number: Array, sums: Sums) -> Sums:
        across, down = (jnp.asarray(count, number.dtype) for count in (count_a, count_b))
        shift, i = jax.lax.div(number, across), jax.lax.rem(number, across)
        i, j = first_a + i, first_b + jax.lax.rem(i + shift, down)
        found = checkpoint(meet)(i, j, shift)
        return Sums(*map(_add_at, sums, found, (i, i, j)))

    if length(a) == length(b) == 1:
        return jax.tree.map(lambda leaf: leaf[None], meet(0, 0, 0))
    meet = jax.jit(meet)  # traced once, for its shapes and for the loop
    zero = jnp.zeros((), int)
    first = meet(zero, zero, zero)
    # An index past the end is clamped, so large totals all go to one place.
    totals = jax.tree.map(
        lambda t: zeros_of(t, 1 if t.size > _LARGE_TOTAL else length(a)), first[0]
    )
    zeros = Sums(totals, zeros_of(first.a, length(a)), zeros_of(first.b, length(b)))
    steps = count_a * count_b - symmetric * (count_a * (count_a - 1) // 2)
    return jax.lax.fori_loop(0, steps, step, zeros)


def _check_tile(height: int, width: int) -> None:
    check_fits(16.0 * height * width, f"Tiles of {height} x {width} rows", "Lower tile_size")


def _add_at(tiles: PyTree, found: PyTree, index: Any) -> PyTree:
    put = functools.partial(jax.lax.dynamic_update_index_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda t, new: put(t, tile_at(t, index) + new, index, 0), tiles, found)


def _added_up(tiles: PyTree) -> PyTree:
    return jax.tree.map(lambda t: t.sum(axis=0), tiles)
