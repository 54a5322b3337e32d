"""JAX's random bits, by NumPy for a concrete key: each of JAX's takes half a second to compile."""

import math

import jax
import numpy as np
from jax import Array

from jmmd._arrays import tracing, xp
from jmmd._checks import GENERATORS
from jmmd._types import Count

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def split(key: Array, shape: int | tuple[int, ...] = 2) -> Array:
    """`jax.random.split`."""
    if not _is_plain(key):
        return jax.random.split(typed(key), shape)
    return _threefry(key, np.arange(np.prod(shape))).reshape(*np.atleast_1d(shape), 2)


def fold_in(key: Array, number: Count) -> Array:
    """`jax.random.fold_in`."""
    if not _is_plain(key):
        return jax.random.fold_in(typed(key), number)
    return _threefry(key, np.array([number]))[0]


def bits(key: Array, shape: tuple[int, ...]) -> Array:
    """`jax.random.bits`, in words of 32."""
    if not _is_plain(key):
        return xp.asarray(jax.random.bits(typed(key), shape, np.uint32))
    words = _threefry(key, np.arange(math.prod(shape)))
    return (words[:, 0] ^ words[:, 1]).reshape(shape)


def typed(key: Array) -> Array:
    """The key with its generator. A raw one gets the default if it has that one's shape."""
    if key.dtype != np.uint32:
        return key
    default = jax.random.PRNGKey(0).shape == key.shape
    return jax.random.wrap_key_data(key, impl=None if default else GENERATORS[key.shape])


def _is_plain(key: Array) -> bool:
    """Whether the key is concrete, and both it and JAX's settings are the default ones."""
    settings = jax.config.values
    return (
        not tracing()
        and settings["jax_default_prng_impl"] == "threefry2x32"
        and settings.get("jax_threefry_partitionable", True)
        and (str(key.dtype), key.shape) in (("uint32", (2,)), ("key<fry>", ()))
    )


def _threefry(key: Array, counts: np.ndarray) -> Array:
    """Threefry-2x32 (Salmon and others, 2011) of each count, as two words."""
    first, second = np.asarray(key if key.dtype == np.uint32 else jax.random.key_data(key))
    keys = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
    a, b = np.full(len(counts), first), counts.astype(np.uint32) + second
    for i in range(1, 6):
        for rotation in _ROTATIONS[1 - i % 2]:
            a = a + b
            b = (b << rotation | b >> 32 - rotation) ^ a
        a, b = a + keys[i % 3], b + keys[(i + 1) % 3] + i
    return xp.stack([a, b], axis=1)
