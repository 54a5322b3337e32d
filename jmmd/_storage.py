"""Kernels, results and states as files: arrays and a description, with nothing that can run."""

import contextlib
import glob
import itertools
import json
import os
import secrets
import shutil
import sys
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._kernels.custom import Custom
from jmmd._kernels.deep import Deep
from jmmd._pytree import Frozen, _restore, is_traced, is_typed_key
from jmmd._types import PyTree

VERSION = 3  # of what is stored; 1 is the pickles, and 2 has no random keys
_Json = Any  # a part of a file's description
_Stored = np.ndarray | jax.Array  # the second is a random key


def save(path: str | os.PathLike[str], value: object) -> None:
    """Write a kernel, a result or a state, or lists and dicts of them, to one file.

    The file is NumPy's `.npz`, under exactly this name. It replaces an earlier one at once or not
    at all, and never a file that `save` did not write. A `Deep` kernel's function is left out.
    A save that is killed leaves a hidden draft, which the next one to that file clears.

    Examples:
        >>> path = getfixture("tmp_path") / "kernel.jmmd"
        >>> jmmd.save(path, jmmd.RBF(2.0))
        >>> jmmd.load(path)
        RBF(sigma=2.0)
    """
    path = Path(os.path.realpath(path))
    arrays: list[_Stored] = []
    described = _described(value, arrays)
    version = VERSION if any(map(is_typed_key, arrays)) else 2  # the lowest that holds the value
    description = json.dumps({"format": "jmmd", "version": version, "value": described})
    if path.exists() and path.stat().st_size and not _is_ours(path):
        raise FileExistsError(
            f"{path} exists, and jmmd.save did not write it. Choose another name."
        )
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.draft"):
        with contextlib.suppress(OSError):  # another user's, perhaps
            draft.unlink()
    plain = [jax.random.key_data(array) if is_typed_key(array) else array for array in arrays]
    try:
        while not _replaced(path, plain, description):
            pass
    except OSError as error:
        cause = f"{error.strerror or error}. Nothing was saved, or changed, in"
        raise OSError(error.errno, cause, str(path)) from error


def _replaced(path: Path, arrays: list[_Stored], description: str) -> bool:
    """Write a draft and move it into place. False if another `save` cleared the draft meanwhile."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")
    draft.touch(exist_ok=False)
    try:
        with open(draft, "r+b") as file:
            if path.exists():
                shutil.copymode(path, draft)
            np.savez(file, *arrays, jmmd=np.frombuffer(description.encode(), np.uint8))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except FileNotFoundError:
        if draft.exists():
            raise
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True


def load(
    path: str | os.PathLike[str],
    *,
    apply_fn: Callable[..., Array] | Sequence[Callable[..., Array]] | None = None,
) -> PyTree:
    """Read what `save` wrote. A damaged file, or one from a later version, is refused.

    Args:
        path: The file.
        apply_fn: The function of a `Deep` or `Custom` kernel in it, or a list of them in order.

    Returns:
        The value that was saved. A kernel class of your own must have been defined by then.
    """
    with open(path, "rb") as file:
        try:
            with np.load(file, allow_pickle=False) as arrays:
                description = json.loads(arrays["jmmd"].tobytes())
                if (version := description["version"]) > VERSION:
                    raise _Refusal(
                        f"It has format {version}, from a later version of jmmd than this one, "
                        f"which reads {VERSION}. Upgrade jmmd."
                    )
                return _built(description["value"], arrays, _functions(apply_fn))
        except _Refusal as error:
            raise ValueError(f"Cannot load {os.fspath(path)!r}. {error}") from None
        except _DAMAGE as error:
            raise ValueError(
                f"Cannot load {os.fspath(path)!r}. It is damaged, or jmmd.save did not write it. "
                "Restore it from a copy, or make it again."
            ) from error


class _Refusal(Exception):
    """A sound file that cannot be loaded here. It is no `ValueError`, which would mean damage."""


_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    ValueError,
    LookupError,
    TypeError,
    EOFError,
    OSError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
)


def _is_ours(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return "jmmd.npy" in archive.namelist()


def _described(value: PyTree, arrays: list[_Stored]) -> _Json:
    """The value as JSON. Its arrays are appended to `arrays`, and stand there as their places."""

    def each(items: Iterable[_Json]) -> list[_Json]:
        return [_described(item, arrays) for item in items]

    if is_traced(value):
        raise TypeError("A traced value cannot be saved. Call save outside jit, vmap and grad.")
    if is_typed_key(value):
        arrays.append(value)
        data = {"array": len(arrays) - 1, "dtype": "", "jax": True}
        return {"key": data, "generator": str(jax.random.key_impl(value))}
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.hasobject or array.dtype.names or np.ma.isMaskedArray(value):
            raise TypeError(
                "An array of objects, of records or with a mask cannot be saved. Give it as a list "
                "or as plain arrays."
            )
        dtype = ""
        if array.dtype.kind == "V":  # NumPy's format has no name for bfloat16 and its kin
            dtype, array = array.dtype.name, array.view(f"u{array.itemsize}")
        arrays.append(array)
        return {"array": len(arrays) - 1, "dtype": dtype, "jax": isinstance(value, jax.Array)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Frozen):
        fields = {k: v for k, v in vars(value).items() if k not in _function_fields(type(value))}
        return {
            "class": _name(type(value)),
            "fields": dict(zip(fields, each(fields.values()), strict=True)),
        }
    if isinstance(value, Mapping):
        keys = (key.item() if isinstance(key, np.generic) else key for key in value)
        return {"keys": each(keys), "values": each(value.values())}
    if type(value) in (list, tuple):
        return {type(value).__name__: each(value)}
    if isinstance(value, tuple) and type(value).__module__.startswith("optax."):
        return {"optax": [type(value).__module__, type(value).__name__], "tuple": each(value)}
    raise TypeError(
        f"A {type(value).__name__} cannot be saved. Keep parameters as arrays in dicts and lists, "
        "as flax.linen does and jax.tree.leaves gives."
    )


def _built(node: _Json, arrays: Mapping[str, np.ndarray], functions: Iterator[object]) -> PyTree:
    """The inverse of `_described`."""

    def each(items: Iterable[_Json]) -> list[_Json]:
        return [_built(item, arrays, functions) for item in items]

    if not isinstance(node, dict):
        return node
    if "array" in node:
        array = arrays[f"arr_{node['array']}"]
        array = array.view(jnp.dtype(node["dtype"])) if node["dtype"] else array
        fits = node["jax"] and jnp.result_type(array) == array.dtype
        return jax.device_put(array) if fits else array
    if "key" in node:
        return jax.random.wrap_key_data(each([node["key"]])[0], impl=node["generator"])
    if "class" in node:
        kind = _class_named(node["class"])
        fields = {name: next(functions) for name in _function_fields(kind)}
        fields |= zip(node["fields"], each(node["fields"].values()), strict=True)
        return _restore(kind, fields)
    if "keys" in node:
        return dict(zip(each(node["keys"]), each(node["values"]), strict=True))
    if "optax" in node:
        import optax  # noqa: F401

        module, name = node["optax"]
        state = getattr(sys.modules[module], name, None)
        if not (isinstance(state, type) and issubclass(state, tuple)):
            raise _Refusal(f"It holds {name!r}, which this optax lacks. Install its own.")
        return state._make(each(node["tuple"]))  # type: ignore[attr-defined]
    return each(node["list"]) if "list" in node else tuple(each(node["tuple"]))


def _function_fields(kind: type) -> list[str]:
    """Code is never stored, so `load` is given these again."""
    owners = {"apply_fn": Deep, "function": Custom}
    return [field for field, owner in owners.items() if issubclass(kind, owner)]


def _name(kind: type) -> str:
    """Our own classes go by their bare names, so that they can move."""
    if kind.__module__.startswith("jmmd."):
        return kind.__name__
    return f"{kind.__module__}.{kind.__qualname__}"


def _class_named(name: str) -> type:
    def below(kind: type[Any]) -> Iterator[type]:
        for child in reversed(kind.__subclasses__()):
            yield child
            yield from below(child)

    for kind in below(Frozen):
        if _name(kind) == name:
            return kind
    raise _Refusal(f"It holds a {name!r}. Define or import that class first.")


def _functions(
    apply_fn: Callable[..., Array] | Sequence[Callable[..., Array]] | None,
) -> Iterator[Callable[..., Array]]:
    """The function for each kernel that needs one, in turn. To ask for too many is an error."""
    yield from itertools.repeat(apply_fn) if callable(apply_fn) else apply_fn or []
    raise _Refusal(
        "It holds a Deep or Custom kernel. Give its function as apply_fn, or a list for several."
    )
