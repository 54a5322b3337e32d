"""One tile of distances: by matmul where that is exact enough, by differences elsewhere.

Each metric takes an origin near the rows, the scale (one, or one per feature) and two sets of rows
from `lay_out`.
"""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jmmd._arrays import any_in_batch, stop_gradient
from jmmd._numerics import added_up, vary_alike
from jmmd._types import PyTree

Points = Any  # a matrix of rows, or a list of columns

FAR = 1e30  # distances are capped here, so that an overflow gives k = 0 and not NaN
_UNROLL = 16  # features in one pass over the tile; a long loop of fewer is five times slower
FEW_FEATURES = 3  # up to here, differences are quicker than a matmul
_SOME_FEATURES = 32  # up to here, norms are quicker to add inside the matmul than after it
# The matmul form is off by a few roundings of |a|^2 + |b|^2, measured from the origin.
# Past this many squared bandwidths, every platform takes differences.
MAX_SQUARED_RADIUS = 512.0
# A kernel with a kink takes differences where |a - b|^2 is under this share of that sum.
MIN_SEPARATION = 1e-2


class DistanceForm(enum.Enum):
    """How squared distances are computed."""

    BY_TILE = enum.auto()  # each tile chooses one of the next two
    PRODUCTS = enum.auto()  # by a matmul, for rows that all lie near the origin
    DIFFERENCES = enum.auto()  # in a loop over the features, which suits a CPU
    BROADCAST = enum.auto()  # every metric from all differences at once, which a GPU fuses


def in_form(metric: Callable[..., Array], form: DistanceForm) -> Callable[..., Array]:
    """The function that computes a metric in this form."""
    if form is DistanceForm.BROADCAST:
        return _broadcast_l1 if metric is l1 else _broadcast_squares
    if metric is squared_l2 and form is not DistanceForm.BY_TILE:
        return near_squared_l2 if form is DistanceForm.PRODUCTS else summed_squares
    return metric


def lay_out(rows: Array) -> Points:
    """Few features become separate columns, over which the differences vectorise."""
    return list(rows.T) if rows.shape[1] <= FEW_FEATURES else rows


def l1(origin: Array, scale: Array, a: Points, b: Points) -> Array:
    """|a - b|_1."""
    return _over_features(_absolute, scale, a, b)


def summed_squares(origin: Array, scale: Array, a: Points, b: Points) -> Array:
    """|a - b|^2 from the differences: slow for many features, and exactly 0 at a tie."""
    return _over_features(jnp.square, scale, a, b)


def within_reach(radius: float, scale: Array) -> bool:
    """Whether `near_squared_l2` will do for rows up to `radius` from the origin."""
    return radius < math.inf and bool(radius < MAX_SQUARED_RADIUS**0.5 * scale.min())


def any_far(origin: Array, scale: Array, rows: Array) -> Array:
    """Whether a row is too far from the origin for `near_squared_l2`."""
    return ~(jnp.sum(((rows - origin) / scale) ** 2, axis=1).max() < MAX_SQUARED_RADIUS)


def near_squared_l2(origin: Array, scale: Array, a: Points, b: Points) -> Array:
    """`squared_l2` without its branch for far rows."""
    if isinstance(a, list):
        return summed_squares(origin, scale, a, b)
    za, zb, na, nb = _scaled(origin, scale, a, b)
    if a.shape[1] <= _SOME_FEATURES:
        return _in_one_matmul(za, zb, na, nb)
    return _differences(na, -nb) - 2 * jnp.inner(za, zb)


@jax.jit  # so that the blocks of a Gram matrix share one trace
def squared_l2(origin: Array, scale: Array, a: Points, b: Points) -> Array:
    """|a - b|^2 to a small absolute error, where `scale` is the bandwidth."""
    if isinstance(a, list):
        return summed_squares(origin, scale, a, b)
    origin, scale, a, b = vary_alike((origin, scale, a, b))
    za, zb, na, nb = _scaled(origin, scale, a, b)
    # A distance between one far row and one near row is large, and has digits to spare.
    exact = (jnp.minimum(na.max(), nb.max()) < MAX_SQUARED_RADIUS) & (na.max() + nb.max() < FAR)
    inexact = any_in_batch(~exact)
    slow: Callable[[], Array] = functools.partial(summed_squares, origin, scale, a, b)
    if a.shape[1] <= _SOME_FEATURES:
        # With no checkpoint, a gradient would fill a tile with zeros for what `slow` saves.
        slow = jax.checkpoint(slow, prevent_cse=False)
        return jax.lax.cond(inexact, slow, lambda: _in_one_matmul(za, zb, na, nb))
    products, na, nb = jax.lax.cond(
        inexact,
        lambda: (slow() / -2, *map(jnp.zeros_like, (na, nb))),
        lambda: (jnp.inner(za, zb), na, nb),
    )
    return _differences(na, -nb) - 2 * products


def exact_squared_l2(origin: Array, scale: Array, a: Points, b: Points) -> Array:
    """|a - b|^2 to a small relative error, for kernels with a kink at 0."""
    if isinstance(a, list):
        return summed_squares(origin, scale, a, b)
    origin, scale, a, b = vary_alike((origin, scale, a, b))
    za, zb, na, nb = _scaled(origin, scale, a, b)
    quick = _differences(na, -nb) - 2 * jnp.inner(za, zb)
    exact = jnp.all(quick > MIN_SEPARATION * (na[:, None] + nb))
    return jax.lax.cond(
        any_in_batch(~exact), lambda: summed_squares(origin, scale, a, b), lambda: quick
    )


def _broadcast(
    term: Callable[[Array], Array], _: Array, scale: Array, a: Points, b: Points
) -> Array:
    a, b = (jnp.stack(rows, axis=1) if isinstance(rows, list) else rows for rows in (a, b))
    total = jnp.sum(term((a[:, None] - b) * _reciprocal(scale)), axis=2)
    return jnp.where(total > FAR, FAR, total)


def _scaled(origin: Array, scale: Array, a: Array, b: Array) -> tuple[Array, Array, Array, Array]:
    """The two sets of rows measured from `origin` in `scale`, and their squared norms."""
    za, zb = (a - origin) * _reciprocal(scale), (b - origin) * _reciprocal(scale)
    return za, zb, jnp.sum(za * za, axis=1), jnp.sum(zb * zb, axis=1)


def _in_one_matmul(za: Array, zb: Array, na: Array, nb: Array) -> Array:
    left = jnp.column_stack([-2 * za, na, jnp.ones_like(na)])
    return jnp.inner(left, jnp.column_stack([zb, jnp.ones_like(nb), nb]))


def _reciprocal(scale: Array) -> Array:
    """1 / scale. The plain quotient's gradient overflows for scales like 1e-20."""
    fixed = stop_gradient(scale)
    return (1 / fixed) * (1 / (scale / fixed))


def _over_features(term: Callable[[Array], Array], scale: Array, a: Points, b: Points) -> Array:
    """The sum over features of term((a - b) / scale), with no (rows, rows, features) array."""
    if isinstance(a, list):
        total = _fused(term, (_reciprocal(jnp.broadcast_to(scale, len(a))), a, b))
    else:
        total = _in_groups(term, (_reciprocal(jnp.broadcast_to(scale, a.shape[1:])), a.T, b.T))
    return jnp.where(total > FAR, FAR, total)


def _fused(term: Callable[[Array], Array], columns: Sequence[Points]) -> Array:
    terms = (term(_differences(a, b) * factor) for factor, a, b in zip(*columns, strict=True))
    return added_up(terms)


def _scan(term: Callable[[Array], Array], columns: Sequence[Array], width: int) -> Array:
    def grouped(array: Array) -> Array:
        padding = [(0, -len(array) % width)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-1, width, *array.shape[1:])

    fused = jax.checkpoint(functools.partial(_fused, term), prevent_cse=False)
    zero = jnp.zeros_like(_fused(term, [c[:1] for c in columns]))
    groups = [grouped(c) for c in columns]
    return jax.lax.scan(lambda total, group: (total + fused(group), None), zero, groups)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_groups(term: Callable[[Array], Array], columns: Sequence[Array]) -> Array:
    d = len(columns[0])
    # A loop of one step is inlined, and then reads the columns by stride, without vectorising.
    return _scan(term, columns, math.ceil(d / max(2, d // _UNROLL)))


@_in_groups.defjvp
def _in_groups_jvp(
    term: Callable[[Array], Array], primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[Array, Array]:
    # Gradients take a pass per feature either way, so unrolling them only slows compilation.
    _, tangent = jax.jvp(lambda columns: _scan(term, columns, 1), primals, tangents)
    return _in_groups(term, *primals), tangent


@jax.custom_jvp
def _differences(a: Array, b: Array) -> Array:
    return a[:, None] - b[None]


# As outer products, the gradients become matrix-vector products, which beat row sums on a CPU.
_differences.defjvps(
    lambda da, _, a, b: jnp.matmul(da[:, None], jnp.ones_like(b)[None], precision="highest"),
    lambda db, _, a, b: jnp.matmul(jnp.ones_like(a)[:, None], -db[None], precision="highest"),
)


@jax.custom_jvp
def _absolute(value: Array) -> Array:
    return jnp.abs(value)


# `jnp.abs` has slope 1 at 0, which would push tied rows apart in one fixed direction.
_absolute.defjvps(lambda tangent, _, value: tangent * jnp.sign(value))


_broadcast_l1 = functools.partial(_broadcast, _absolute)
_broadcast_squares = functools.partial(_broadcast, jnp.square)
