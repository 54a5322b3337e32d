"""The weighted sum of a block, which is all that `mmd2` needs, and its gradient in one pass."""

import functools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial

from jmmd._arrays import jax_settings, tracing
from jmmd._devices import Engine, combine
from jmmd._engine.blocks import Pairs
from jmmd._engine.loops.packing import even_tiles
from jmmd._engine.loops.tiles import on_ring, over_pairs
from jmmd._engine.sums import Sums
from jmmd._numerics import vary_alike
from jmmd._samples.rows import Rows, length

_STRIPS = 8


def weighted_sums(
    engine: Engine, tile: Partial, samples: Sequence[Rows], pairs: Pairs, distinct: bool
) -> list[Array]:
    """For each block, the sum of tile(a, b) times both rows' weights."""
    if not tracing():
        found = over_pairs(engine, Partial(_in_strips, tile), samples, pairs, distinct=distinct)
        return [sums.total for sums in found]
    blocks = ((samples[i], None if i == j else samples[j]) for i, j in pairs)
    return [combine(engine, _weighted_sum(engine, distinct, tile, a, b)) for a, b in blocks]


def _tile_sum(tile: Partial, a: Rows, b: Rows, off_diagonal: Any) -> Array:
    return a.weight @ (off_diagonal(tile(a.data, b.data)) @ b.weight)


def _in_strips(tile: Partial, a: Rows, b: Rows, off_diagonal: Any) -> Sums:
    """With few features, storing a tile costs as much as computing it. So add up strips of it."""
    height, uneven = divmod(length(a), _STRIPS)
    if uneven or height < 32 or any(leaf.ndim > 1 for leaf in jax.tree.leaves(a)):
        return Sums(_tile_sum(tile, a, b, off_diagonal))
    folded = jnp.zeros((), a.weight.dtype)
    for start in range(0, length(a), height):
        strip = jax.tree.map(itemgetter(slice(start, start + height)), a)
        folded += strip.weight[:, None] * off_diagonal(tile(strip.data, b.data), start)
    return Sums(jnp.sum(folded @ b.weight))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _weighted_sum(engine: Engine, distinct: bool, tile: Partial, a: Rows, b: Rows | None) -> Array:
    with jax_settings(engine.precision):
        return on_ring(engine, Partial(_in_strips, tile), a, b, distinct).total


@functools.partial(_weighted_sum.defjvp, symbolic_zeros=True)
def _weighted_sum_jvp(engine: Engine, distinct: bool, primals: Any, tangents: Any) -> Any:
    """Take each tile's gradient while the tile is at hand, where autodiff would recompute it."""
    tile, a, b = vary_alike(primals)
    moving = [
        [i for i, leaf in enumerate(jax.tree.leaves(t)) if not isinstance(leaf, SymbolicZero)]
        for t in (*tangents[:2], tangents[1 if b is None else 2])
    ]

    # A tile that meets only itself has the same gradient on both sides.
    mirrored = b is None and engine.axis_name is None and even_tiles(engine, length(a))[0] == 1

    def moving_leaves(trees: Any) -> list[list[Array]]:
        return [
            [jax.tree.leaves(t)[i] for i in kept] for t, kept in zip(trees, moving, strict=False)
        ]

    def visit(a: Rows, b: Rows, off_diagonal: Any) -> Sums:
        value, gradients = jax.value_and_grad(_tile_sum, argnums=(0, 1, 2), allow_int=True)(
            tile, a, b, off_diagonal
        )
        in_tile, in_a, in_b = moving_leaves(gradients)
        return Sums((value, in_tile), in_a, in_a if mirrored else in_b)

    with jax_settings(engine.precision):
        (value, in_tile), in_a, in_b = on_ring(engine, visit, a, b, distinct)
    if b is None:  # each row stands on both sides of its pairs
        gradients, tangents = (in_tile, [2 * gradient for gradient in in_a]), tangents[:2]
    else:
        gradients = (in_tile, in_a, in_b)  # type: ignore[assignment]
    changes = jax.tree.map(lambda g, t: jnp.sum(g * t), list(gradients), moving_leaves(tangents))
    return value, sum(jax.tree.leaves(changes), jnp.zeros_like(value))
