"""The immutable pytree that kernels, samples and results are made of."""

import abc
import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterable
from typing import Any, Self, TypeGuard, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmmd._types import PyTree

# The names of a tree's children, and its static fields with their values.
_Static = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]
STATIC = {"static": True}


class _Sealing(abc.ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__call__(*args, **kwargs)
        return _sealed(made)


@dataclass_transform(field_specifiers=(dataclasses.field,))
class Frozen(metaclass=_Sealing):
    """Subclasses are dataclasses and pytrees, and cannot change once constructed.

    Every attribute is a child of the tree, unless its field has `metadata={"static": True}`.
    """

    __slots__ = ("_sealed",)

    def __init_subclass__(cls) -> None:
        if inspect.get_annotations(cls):
            dataclasses.dataclass(cls, eq=False, repr=False, init="__init__" not in vars(cls))
        fields = getattr(cls, "__dataclass_fields__", {}).values()
        static = {field.name for field in fields if field.metadata.get("static")}

        @functools.cache
        def in_order(names: tuple[str, ...]) -> tuple[tuple[str, ...], list[str]]:
            return tuple(sorted(set(names) - static)), sorted(set(names) & static)

        def flatten(self: Frozen) -> tuple[list[PyTree], _Static]:
            moving, fixed = in_order(tuple(values := vars(self)))
            return [values[k] for k in moving], (moving, tuple([(k, values[k]) for k in fixed]))

        def flatten_with_keys(self: Frozen) -> tuple[list[PyTree], _Static]:
            children, aux = flatten(self)
            return list(zip(map(jax.tree_util.GetAttrKey, aux[0]), children, strict=True)), aux

        def unflatten(aux: _Static, children: Iterable[PyTree]) -> Frozen:
            return _made(cls, dict(zip(aux[0], children, strict=True), **dict(aux[1])))

        # Not `register_dataclass`: it gives two classes with the same fields equal structures,
        # and `jit` can then run one class's code for the other.
        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(self, "_sealed"):
            raise dataclasses.FrozenInstanceError(
                f"{type(self).__name__} is immutable: make a new one to change {name}."
            )
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"{type(self).__name__} is immutable.")

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (type(self), vars(self))

    def __repr__(self) -> str:
        names = dict.fromkeys([*getattr(self, "__dataclass_fields__", ()), *vars(self)])
        shown = (f"{name}={_brief(getattr(self, name))}" for name in names if name[0] != "_")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _replace(self, **changes: object) -> Self:
        """A copy with other attributes. Skips the constructor and its checks."""
        return _made(type(self), vars(self) | changes)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A value in a tree that must not be traced, such as a size or an activation function."""

    value: Any


def is_traced(value: object) -> bool:
    """Whether a transformation stands in for this value, so that it cannot be read."""
    return isinstance(value, jax.core.Tracer)


def is_typed_key(value: object) -> TypeGuard[jax.Array]:
    """Whether it is an array of random keys, as `jax.random.key` makes them."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def has_tracers(tree: PyTree) -> bool:
    """Whether any leaf is traced. If none is, work that only serves a gradient can be skipped."""
    return any(map(is_traced, jax.tree.leaves(tree)))


def is_float(value: PyTree) -> bool:
    """Whether an array or a Python number is of floats, of any width."""
    return is_float_dtype(value.dtype if hasattr(value, "dtype") else jax.typeof(value).dtype)


@functools.cache
def is_float_dtype(dtype: DTypeLike) -> bool:
    """Whether it is a float type. NumPy's own test misses bfloat16."""
    return bool(jnp.issubdtype(dtype, jnp.floating))


def default_float() -> np.dtype:
    """`jnp.result_type(float)`, in a fraction of its time."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def filled(changes: PyTree, tree: PyTree) -> PyTree:
    """`changes`, with the leaf of `tree` wherever it has `None`."""
    return jax.tree.map(lambda old, new: old if new is None else new, tree, changes)


def _restore(cls: type, attributes: dict[str, PyTree]) -> Any:
    """What pickles call. Fields that an older release lacked take their defaults."""
    fields = getattr(cls, "__dataclass_fields__", {}).values()
    defaults = {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
    return _made(cls, defaults | attributes)


def _made(cls: type, attributes: dict[str, PyTree]) -> Any:
    made: Any = object.__new__(cls)
    vars(made).update(attributes)
    return _sealed(made)


def _sealed(made: Any) -> Any:
    object.__setattr__(made, "_sealed", True)
    if "flax.serialization" in sys.modules:  # which would be slow to import for those who lack it
        _tell_flax(made.__class__)
    return made


@functools.cache
def _tell_flax(kind: type) -> None:
    def state(tree: Frozen) -> dict[str, PyTree]:
        return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}

    def restored(tree: Frozen, stored: dict[str, PyTree]) -> Frozen:
        if stored.keys() != (names := state(tree).keys()):
            raise ValueError(
                f"The stored {kind.__name__} has {list(stored)}, but the target has {list(names)}. "
                "Restore into one of the same form."
            )
        return jax.tree.unflatten(jax.tree.structure(tree), [stored[name] for name in names])

    sys.modules["flax.serialization"].register_serialization_state(kind, state, restored, True)


def _brief(value: object) -> str:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        if value.size > 8 or is_traced(value):
            return f"{value.dtype}{list(value.shape)}"
        return np.array2string(
            np.asarray(value), separator=", ", formatter={"float_kind": lambda v: f"{v:.6g}"}
        )
    text = repr(value)
    return text if len(text) <= 300 else text[:300] + "..."
