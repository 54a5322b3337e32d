"""One text for each formula, run by NumPy on concrete input and by JAX under a transformation.

XLA takes about 15 ms to compile each small operation, for each shape, and NumPy takes none. So
code that is written with `xp` and the loops here needs compiling only where it calls a `stage`.
"""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jmmd._pytree import is_float, is_traced, is_typed_key
from jmmd._types import AnyArray, Count, Flag, PyTree, Real

_FEW_TO_SEARCH = 2048  # up to here, one fused comparison with every entry suits an accelerator

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()


def tracing() -> bool:
    """Whether `jit`, `vmap`, `grad` or the like is at work."""
    return get_opaque_trace_state() != _NO_TRACE


def may_be(flag: Flag) -> bool:
    """The flag, or true if it cannot be read yet. Work that it rules out can then be skipped."""
    return tracing() or bool(flag)


def at_most(count: Count, bound: int) -> int:
    """A length for an array: the count, or its bound if it cannot be read yet."""
    return bound if tracing() else int(count)


def trace_state() -> object:
    """A value that differs between two places if a transformation or a loop lies between them."""
    return get_opaque_trace_state()


def in_shard_map() -> bool:
    """Whether the caller is inside a `shard_map`, or a `pmap`, which is one."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return getattr(jnp if tracing() else np, name)

    def searchsorted(self, *args: Any) -> AnyArray:
        """JAX's default is a loop of tiny steps, which suits a CPU only."""
        if not tracing():
            return np.searchsorted(*args)
        straight = "compare_all" if len(args[0]) <= _FEW_TO_SEARCH else "scan_unrolled"
        method = "scan" if platform() == "cpu" else straight
        return jnp.searchsorted(*args, method=method)


xp: Any = _Namespace()


@contextlib.contextmanager
def jax_settings(precision: str = "highest") -> Iterator[None]:
    """What our code assumes of JAX, whatever the caller has set."""
    with (
        jax.default_matmul_precision(precision),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),  # `xp` would be NumPy in the body of a compiled function
        # Options, checks and results move. `transfer_guard`, which sets all three, is far slower.
        jax.transfer_guard_host_to_device("allow"),
        jax.transfer_guard_device_to_host("allow"),
        jax.transfer_guard_device_to_device("allow"),
    ):
        yield


def platform(array: object = None) -> str:
    """Where work on this array would run. One that is not committed goes to the default device."""
    if is_committed(array):
        return next(iter(array.devices())).platform
    device = jax.config.values["jax_default_device"]
    return getattr(device, "platform", device) or jax.default_backend()


def is_committed(array: object) -> TypeGuard[Array]:
    """Whether it is a concrete array that the user has put on a device."""
    return isinstance(array, jax.Array) and not is_traced(array) and array.committed


def is_addressable(array: object) -> bool:
    """Whether it is concrete, and no part of it belongs to another process."""
    return not isinstance(array, jax.Array) or (not is_traced(array) and array.is_fully_addressable)


def is_readable(array: object) -> bool:
    """Whether it is concrete, and lies whole in host memory or on one device."""
    if not isinstance(array, jax.Array):
        return True
    return is_addressable(array) and len(array.devices()) == 1


def on_host(array: object) -> bool:
    """Whether NumPy can have it with no copy. Rows on an accelerator are left there."""
    return not isinstance(array, jax.Array) or (is_readable(array) and platform(array) == "cpu")


def stage(function: Callable[..., PyTree], static: int = 0) -> Callable[..., PyTree]:
    """`function` as a compiled program that NumPy code can call. `static` arguments come first."""
    jitted = jax.jit(function, static_argnums=tuple(range(static)))

    @functools.wraps(function)
    def run(*args: PyTree) -> PyTree:
        return function(*args) if tracing() else to_host(jitted(*args))

    return run


def to_host(tree: PyTree) -> PyTree:
    """NumPy arrays, but for random keys, which have no such form."""
    return jax.tree.map(lambda leaf: leaf if is_typed_key(leaf) else np.asarray(leaf), tree)


def for_xp(tree: PyTree) -> PyTree:
    """The arrays as `xp` takes them: in NumPy, unless they are traced."""
    return tree if tracing() else to_host(tree)


def cond(flag: Flag, if_true: Callable[[], PyTree], if_false: Callable[[], PyTree]) -> PyTree:
    """`jax.lax.cond`."""
    if tracing():
        return jax.lax.cond(flag, if_true, if_false)
    return if_true() if flag else if_false()


def scan(
    step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    carry: PyTree,
    items: PyTree,
    length: int,
) -> tuple[PyTree, PyTree]:
    """`jax.lax.scan`."""
    if tracing():
        return jax.lax.scan(step, carry, items, length)
    outputs = []
    for i in range(length):
        carry, output = step(carry, at(items, i))
        outputs.append(output)
    return carry, stacked(outputs)


def while_loop(
    goes_on: Callable[[PyTree], Flag], step: Callable[[PyTree], PyTree], carry: PyTree
) -> PyTree:
    """`jax.lax.while_loop`."""
    if tracing():
        return jax.lax.while_loop(goes_on, step, carry)
    while goes_on(carry):
        carry = step(carry)
    return carry


def in_turn(function: Callable[[PyTree], PyTree], items: PyTree, length: int) -> PyTree:
    """`jax.lax.map`, which also takes a tree with no leaves."""
    return scan(lambda _, item: (None, function(item)), None, items, length)[1]


def each(function: Callable[..., PyTree], *arrays: PyTree) -> PyTree:
    """`jax.vmap`."""
    if tracing():
        return jax.vmap(function)(*arrays)
    return stacked([function(*items) for items in zip(*arrays, strict=True)])


def at(tree: PyTree, index: Count | np.ndarray) -> PyTree:
    """Each leaf of the tree at this index."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def stacked(trees: Iterable[PyTree]) -> PyTree:
    """One tree from several of one structure, whose leaves gain a first axis."""
    return jax.tree.map(lambda *leaves: xp.stack(leaves), *trees)


def joined(trees: Iterable[PyTree]) -> PyTree:
    """One tree from several of one structure, with their leaves laid end to end."""
    return jax.tree.map(lambda *leaves: xp.concatenate(leaves), *trees)


def add_by(values: Array, index: Array, size: int) -> Array:
    """`jax.ops.segment_sum` of a vector."""
    if tracing():
        return jax.ops.segment_sum(values, index, size)
    return xp.bincount(index, values, size).astype(values.dtype)


def put_by(values: Array, index: Array, fill: Real = 0) -> Array:
    """A vector as long as `values`, with each at its index and `fill` elsewhere."""
    return overwritten(xp.full(len(values), fill, values.dtype), index, values)


def overwritten(array: Array, place: Count, value: Array) -> Array:
    """The array with this value in one place. NumPy changes it in place, so drop the old one."""
    if tracing():
        return array.at[place].set(value)
    array[place] = value
    return array


def barrier(array: Array) -> Array:
    """`jax.lax.optimization_barrier`."""
    return jax.lax.optimization_barrier(array) if tracing() else array


def stop_gradient(tree: PyTree) -> PyTree:
    """`jax.lax.stop_gradient`."""
    return jax.lax.stop_gradient(tree) if tracing() else tree


def all_finite(tree: PyTree) -> Array:
    """Whether every float in the tree is finite."""
    return xp.all(xp.array([xp.isfinite(v).all() for v in jax.tree.leaves(tree) if is_float(v)]))


def top(values: Array, count: int) -> Array:
    """The places of the `count` largest values, the largest first."""
    if tracing():
        return jax.lax.top_k(values, count)[1]
    places = xp.flatnonzero(~(values < np.partition(values, -count)[-count]))
    return places[np.argsort(-values[places], kind="stable")[:count]]


def least_of_rows(values: Array, count: int) -> Array:
    """The `count` least values of each row of a matrix, in order."""
    return -jax.lax.top_k(-values, count)[0] if tracing() else xp.sort(values, axis=1)[:, :count]


def normal_quantile(shares: Array) -> Array:
    """The standard normal's quantile at each share."""
    if tracing():
        return jax.scipy.special.ndtri(shares)
    return np.vectorize(statistics.NormalDist().inv_cdf, [shares.dtype])(shares)


def normal_tail(z: Array) -> Real:
    """The chance that a standard normal is above z."""
    return jax.scipy.stats.norm.sf(z) if tracing() else math.erfc(z / 2**0.5) / 2


def any_in_batch(flag: Array) -> Array:
    """The flag, but one for a whole `vmap` batch, so that a `cond` on it runs one branch only."""
    return _any(flag) if tracing() else flag


@jax.custom_batching.custom_vmap
def _any(flag: Array) -> Array:
    return flag


@_any.def_vmap
def _any_rule(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any(jnp.any(flags)), False
