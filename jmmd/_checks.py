"""Checks of options, keys and sizes."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax import Array

from jmmd._arrays import jax_settings, may_be
from jmmd._pytree import is_typed_key
from jmmd._types import PyTree

MAX_ARRAY_BYTES = 2**33
# What a raw key is taken for, if its shape is not that of the default generator's.
GENERATORS: dict[tuple[int, ...], str] = {(1,): "philox2x32", (2,): "threefry2x32", (4,): "rbg"}
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def check_count(value: object, name: str, least: int, reason: str = "") -> int:
    """A static integer option."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a Python integer (static under jit), but is {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}{reason}, but is {value}.")
    return int(value)


def check_share(value: float, name: str, example: float) -> float:
    """A static option between 0 and 1."""
    if isinstance(value, jax.core.Tracer) or not 0 < float(value) < 1:
        raise ValueError(
            f"{name} must be a number between 0 and 1, such as {example} (static under jit), "
            f"but is {value}."
        )
    return float(value)


def is_key(value: object) -> bool:
    """Whether it is one random key, typed or raw."""
    dtype, shape = getattr(value, "dtype", object), getattr(value, "shape", None)
    return shape == () if is_typed_key(value) else dtype == np.uint32 and shape in GENERATORS


def check_key(key: PyTree) -> jax.Array:
    """The key, once it is known to be one JAX random key."""
    if not is_key(key):
        shape = getattr(key, "shape", None)
        raise TypeError(
            f"key must be one JAX random key, like jax.random.key(0), but is {type(key).__name__}"
            f"{'' if shape is None else list(shape)}. Functions that need a key take it first."
        )
    return key


def keyed(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Check the key before Python counts the arguments, which would blame the last one.

    The function runs under `jax_settings`, as whatever draws from the key must.
    """

    @functools.wraps(function)
    @jax_settings()
    def checked(*args: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        if args:
            check_key(args[0])
        return function(*args, **options)

    return checked


def require(condition: Array, message: str) -> Array:
    """Raise if a concrete condition fails. Return it, so that a traced one can make a NaN."""
    if not may_be(condition):
        raise ValueError(message)
    return condition


def check_fits(size: float, what: str, remedy: str, limit: int = MAX_ARRAY_BYTES) -> None:
    """Refuse `what` before it is allocated, if its `size` in bytes is past the limit."""
    if size > limit:
        raise MemoryError(
            f"{what} would take {size / 2**30:.1f} GiB of memory, past the limit of "
            f"{limit / 2**30:g} GiB per device. {remedy}."
        )
