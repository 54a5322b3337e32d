"""One tile of distances: by matmul where that is exact enough, by differences elsewhere."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jmmd._pytree import PyTree

_UNROLL = 8  # features whose differences fuse into one pass over the tile
_FEW_FEATURES = 4  # up to here, differences are as quick as a matmul
# The matmul form is off by a few roundings of |a|^2 + |b|^2, in bandwidths from the origin.
_MAX_SQUARED_RADIUS = 1024.0
_MIN_SEPARATION = 1e-2


def l1(origin: Array, unit: Array, a: Array, b: Array) -> Array:
    """|a - b|_1, with each feature measured in `unit`."""
    return _over_features(_absolute, unit, a, b)


def summed_squares(origin: Array, unit: Array, a: Array, b: Array) -> Array:
    """|a - b|^2 from the differences: slow for many features, and exactly 0 at a tie."""
    return _over_features(jnp.square, unit, a, b)


def exact_squared_l2(origin: Array, unit: Array, a: Array, b: Array) -> Array:
    """|a - b|^2 to a small relative error, for kernels with a kink at 0."""
    if a.shape[1] <= _FEW_FEATURES:
        return _over_features(jnp.square, unit, a, b)
    unit, a, b = vary_alike((unit, a, b))
    za, zb = _scaled(a - origin, unit), _scaled(b - origin, unit)
    norms = jnp.sum(za * za, axis=1)[:, None] + jnp.sum(zb * zb, axis=1)
    return jax.lax.cond(
        _any_in_batch(~jnp.all(norms - 2 * za @ zb.T > _MIN_SEPARATION * norms)),
        lambda: _over_features(jnp.square, unit, a, b),
        lambda: norms - 2 * za @ zb.T,
    )


def squared_l2(origin: Array, unit: Array, a: Array, b: Array) -> Array:
    """|a - b|^2 to a small absolute error, where `unit` is the bandwidth."""
    if a.shape[1] <= _FEW_FEATURES:
        return _over_features(jnp.square, unit, a, b)
    unit, a, b = vary_alike((unit, a, b))
    za, zb = _scaled(a - origin, unit), _scaled(b - origin, unit)
    na, nb = jnp.sum(za * za, axis=1), jnp.sum(zb * zb, axis=1)
    # A distance between one far row and one near row is large, and has digits to spare.
    far = jnp.minimum(na.max(), nb.max()) > _MAX_SQUARED_RADIUS
    overflows = ~jnp.isfinite(4 * (na.max() + nb.max()))
    products = jax.lax.cond(
        inexact := _any_in_batch(far | overflows),
        lambda: -0.5 * _over_features(jnp.square, unit, a, b),
        lambda: za @ zb.T,
    )
    return jnp.where(inexact, 0, na)[:, None] + jnp.where(inexact, 0, nb) - 2 * products


def vary_alike(tree: PyTree) -> PyTree:
    """Under `shard_map`, mark every float leaf as differing between devices if any leaf does.

    The gradient of a shared value is otherwise summed over devices where it is used, which could
    be inside a branch that only some of them take.
    """
    floats = [
        leaf
        for leaf in jax.tree.leaves(tree)
        if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    ]
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    zero = sum(jnp.zeros_like(leaf, shape=()) for leaf in floats)
    return jax.tree.map(lambda leaf: leaf + zero if any(leaf is f for f in floats) else leaf, tree)


def _scaled(values: Array, unit: Array) -> Array:
    """values / unit. The plain quotient's gradient overflows for units such as 1e-20."""
    fixed = jax.lax.stop_gradient(unit)
    return values * (1 / fixed) * (1 / (unit / fixed))


def _over_features(term: Callable[[Array], Array], unit: Array, a: Array, b: Array) -> Array:
    """The sum over features of term((a - b) / unit), with no (rows, rows, features) array."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def some(unit: Array, a: Array, b: Array) -> Array:
        terms = (term(_scaled(p[:, None] - q, u)) for u, p, q in zip(unit, a, b, strict=True))
        return functools.reduce(jnp.add, terms)

    d = a.shape[1]
    columns = jnp.broadcast_to(unit, (d,)), a.T, b.T
    first = (d - 1) % _UNROLL + 1
    total = some(*(c[:first] for c in columns))
    if first == d:
        return total
    groups = [c[first:].reshape(-1, _UNROLL, *c.shape[1:]) for c in columns]
    return jax.lax.scan(lambda total, group: (total + some(*group), None), total, groups)[0]


@jax.custom_jvp
def _absolute(value: Array) -> Array:
    return jnp.abs(value)


# `jnp.abs` has slope 1 at 0, which would push tied rows apart in one fixed direction.
_absolute.defjvps(lambda tangent, _, value: tangent * jnp.sign(value))


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: Array) -> Array:
    """The flag, but one for a whole `vmap` batch, so that a `cond` on it runs one branch only."""
    return flag


@_any_in_batch.def_vmap
def _any_in_batch_rule(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_in_batch(jnp.any(flags)), False
