"""Which two of many samples differ: each pair is relabelled on its own, from a table of bundles.

A pair's statistic is standardised by its own relabellings, and ranked among the greatest of all
pairs'. Pairs are relabelled independently, so the adjustment is nearly Bonferroni's, and holds for
the like pairs whatever the other samples are.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._arrays import in_turn, stage, stop_gradient, xp
from jmmd._designs.selection import hashed
from jmmd._designs.units import look_up
from jmmd._hypothesis.results import pvalue
from jmmd._hypothesis.statistics import forms_of, unbiased_mmd2
from jmmd._samples.buckets import extended, padded_length

_LABELS_AT_ONCE = 2**20
_TIED = 1e-3  # in standard deviations
_ROUNDING = 32  # in epsilons of the kernel's mean: a pair that varies less is constant


class Bundles(NamedTuple):
    """An entry for each bundle, in the order of their blocks."""

    table: Array
    side: Array  # the observed sample; past the last for a cell that is not used
    block: Array
    free: Array  # whether its block is permuted
    parts: Array  # in it, as a float


def pair_pvalues(bundles: Bundles, pairs: Array, shared: Array, room: int, salts: Array) -> Array:
    """An adjusted p-value for each of `(pairs, 2)` samples, which have so many `shared` units.

    A sample has at most `room` bundles, and `salts` has a random word for each labelling.
    """
    order = xp.argsort(bundles.side, stable=True)
    ends = xp.searchsorted(bundles.side[order], pairs[..., None] + xp.arange(2))
    chunk = min(max(_LABELS_AT_ONCE // (2 * room * len(salts)), 1), padded_length(len(pairs), 1))
    size = padded_length(-(-len(pairs) // chunk), 4) * chunk
    chunks = jax.tree.map(
        lambda by_pair: extended(by_pair, size).reshape(-1, chunk, *by_pair.shape[1:]),
        (ends, shared, xp.arange(len(pairs))),
    )
    observed, maxima = _relabelled(room, stop_gradient(bundles), order, salts, chunks)
    maxima = xp.where(xp.arange(len(maxima)) == 0, np.inf, maxima)  # the observed one counts
    largest = np.finfo(maxima.dtype).max
    maxima = xp.clip(maxima, -largest, largest)
    pvalues = in_turn(lambda z: pvalue(z, maxima, _TIED), observed, len(observed))
    return pvalues.ravel()[: len(pairs)]


@functools.partial(stage, static=1)
def _relabelled(
    room: int, bundles: Bundles, order: Array, salts: Array, chunks: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    def of_pair(ends: Array, shared: Array, number: Array) -> Array:
        slots = ends[:, :1] + jnp.arange(room)
        members = jnp.sort(
            jnp.where(slots < ends[:, 1:], look_up(order, slots), len(order)).ravel()
        )
        real = members < len(order)
        side, block, free, parts = (
            look_up(column, members)
            for column in (bundles.side, bundles.block, bundles.free, bundles.parts)
        )
        in_x = real & (side == look_up(bundles.side, order[ends[0, 0]]))
        parts = real * parts
        table = look_up(look_up(bundles.table, members).T, members) * real * real[:, None]
        drawn = _drawn(hashed(hashed(number) + salts), in_x, block, real & free)
        labels = drawn.at[:, 0].set(in_x)
        m, n = parts @ in_x, parts @ ~in_x
        form, linear = forms_of(table, jnp.where(labels, n, -m) / (m + n))
        mmd2 = unbiased_mmd2(form, linear, table.sum(), m, n, shared)
        rounding = _ROUNDING * np.finfo(mmd2.dtype).eps * abs(table).sum() / (m * n)
        varies = real.any() & (mmd2.std() > rounding)
        return jnp.where(varies, (mmd2 - mmd2.mean()) / mmd2.std(), -np.inf)

    def step(maxima: Array, chunk: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        z = jax.vmap(of_pair)(*chunk)
        return jnp.maximum(maxima, z.max(axis=0)), z[:, 0]

    start = jnp.full_like(bundles.table, -np.inf, shape=len(salts))
    maxima, observed = jax.lax.scan(step, start, chunks)
    return observed, maxima


def _drawn(salts: Array, in_x: Array, block: Array, free: Array) -> Array:
    """`(bundles, labellings)`: each in turn joins x with the chance that its block leaves it."""
    later = (block[:, None] == block) & free & jnp.tri(len(block), dtype=bool).T
    remaining, wanted = later.sum(axis=1), (later & in_x).sum(axis=1)
    opens = jnp.append(True, block[1:] != block[:-1])

    def step(needed: Array, bundle: tuple[Array, ...]) -> tuple[Array, Array]:
        number, remaining, wanted, opens, free, in_x = bundle
        needed = jnp.where(opens, wanted, needed)
        luck = (hashed(salts + hashed(number)) >> 8).astype(np.int32).astype(np.float32) / 2**24
        joins = jnp.where(free, luck * remaining < needed, in_x)
        return needed - joins, joins

    start = jnp.zeros_like(wanted, shape=len(salts))
    return jax.lax.scan(
        step, start, (jnp.arange(len(block)), remaining, wanted, opens, free, in_x)
    )[1]
