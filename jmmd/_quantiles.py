"""Quantiles of the entries of a matrix: by partition in NumPy, and with no sort in XLA."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._arrays import tracing, xp
from jmmd._numerics import choose
from jmmd._types import PyTree, Real


def each_pair_once(matrix: Array) -> Array:
    """A symmetric matrix's entries: each pair's once, or twice where that is quicker to compile."""
    half, odd = divmod(len(matrix), 2)
    if not tracing():
        return matrix[np.tri(len(matrix), dtype=bool)]
    if odd:
        return matrix.ravel()
    within = jnp.where(jnp.tri(half, dtype=bool), matrix[:half, :half], matrix[half:, half:])
    return jnp.concatenate([within, matrix[:half, half:]]).ravel()


def weighted_quantiles(values: Array, weights: Array, shares: list[Real]) -> Array:
    """For each share, the least value with that much of the weight at or below it."""
    wanted = xp.array(shares, values.dtype) * xp.sum(weights, dtype=values.dtype)
    if tracing():
        return jax.vmap(lambda weight: _closed_in(values, weights, weight))(wanted)
    if weights.dtype == bool:
        counted = np.append(values[weights], values.max())
        places = np.ceil(wanted).astype(int) - 1
        return np.partition(counted, places)[places]
    order = np.argsort(values)
    places = np.searchsorted(np.cumsum(weights[order], dtype=float), wanted)
    return values[order.take(places, mode="clip")]


def _closed_in(values: Array, weights: Array, wanted: Array) -> Array:
    """Narrow a range of the values by interpolation. In XLA this is far quicker than a sort."""

    def split(at: Array) -> tuple[Array, Array, Array]:
        """The weight up to `at`, and the nearest values on either side."""
        below, real = values <= at, weights > 0
        return (
            jnp.sum(jnp.where(below, weights, 0), dtype=values.dtype),
            jnp.max(values, where=below & real, initial=0),
            jnp.min(values, where=~below & real, initial=np.inf),
        )

    def narrow(state: PyTree) -> PyTree:
        # Each end has a value, and the weight under the low one or up to the high one.
        (low, under), (high, upto), turn = state
        share = jnp.where(turn % 3 == 2, 0.5, (wanted - under) / (upto - under))
        at = low * jnp.exp(share * (jnp.log(high) - jnp.log(low)))
        weight, left, right = split(jnp.where(at < high, jnp.maximum(at, low), low))
        enough = weight >= wanted
        return (
            choose(enough, (low, under), (right, weight)),
            choose(enough, (left, weight), (high, upto)),
            turn + 1,
        )

    def is_open(state: PyTree) -> Array:
        (low, _), (high, _), _ = state
        return low < high

    at_zero, _, least = split(jnp.zeros_like(wanted))
    in_all, most, _ = split(jnp.full_like(wanted, np.inf))
    _, (quantile, _), _ = jax.lax.while_loop(is_open, narrow, ((least, at_zero), (most, in_all), 0))
    return quantile
