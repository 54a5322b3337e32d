"""Reading labels as arrays: those of groups, strata and classes."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmmd._pytree import has_tracers, is_traced
from jmmd._types import AnyArray

LabelsLike = Any  # an array, a list or a frame's column of integers, strings or categories

DESIGNS = "groups", "strata"


def as_labels(values: LabelsLike, name: str, mask: AnyArray | None) -> AnyArray:
    """Integers, or a NumPy array of strings. A masked row needs no label."""
    if has_tracers(values):
        values = jnp.asarray(values)
        if jnp.issubdtype(values.dtype, jnp.floating):
            raise TypeError(f"{name} has dtype {values.dtype}. Give integers, one a row.")
        return values
    if isinstance(values, jax.Array) and not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    # As objects, or NumPy would spell a NaN among strings as "nan".
    labels = np.asanyarray(values, None if hasattr(values, "dtype") else object)
    if labels.dtype.kind in "biuU" and not np.ma.is_masked(labels):
        return np.asarray(labels)
    categorical = _is_categorical(values)
    cells = [_label(cell, categorical) for cell in labels.ravel().tolist()]
    missing = np.reshape([cell is None for cell in cells], labels.shape)
    if mask is not None and not is_traced(mask) and mask.shape == missing.shape:
        missing &= np.asarray(mask)
    if missing.any():
        row = int(missing.argmax())
        raise ValueError(
            f"{name} has {labels.ravel()[row]} at row {row}. Give each row an integer or a "
            "string, or leave the row out with a mask."
        )
    filled = np.array([0 if cell is None else cell for cell in cells]).reshape(labels.shape)
    return filled if filled.dtype.kind in "iuU" else np.reshape(list(map(str, cells)), labels.shape)


def columns_of(frame: LabelsLike) -> dict[str, LabelsLike]:
    """The columns of a frame, a dict or an array, by title. An array of numbers stays whole."""
    titles = titles_of(frame)
    if isinstance(frame, Mapping) or titles is not None:
        return {str(title): frame[title] for title in (frame if titles is None else titles)}
    if not holds_labels(frame, flags=True) or np.ndim(frame) != 2:
        return {"": frame}
    cells = frame if hasattr(frame, "dtype") else np.array(frame, object)
    return {f"column {i}": column for i, column in enumerate(cells.T)}


def titles_of(frame: object) -> Iterable[object] | None:
    """The titles of a pandas, Polars or Arrow frame's columns. Anything else has none."""
    return getattr(frame, "column_names", getattr(frame, "columns", None))


def holds_labels(values: LabelsLike, flags: bool = False) -> bool:
    """Whether there are strings or categories among these. With `flags`, booleans count too."""
    dtype = getattr(values, "dtype", getattr(values, "type", None))
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return dtype.kind in ("USb" if flags else "US")
    if _is_categorical(values):
        return True
    cells = jax.tree.leaves(values) if dtype is None else np.asarray(values).ravel().tolist()
    kinds = (str, bytes, bool, np.bool_) if flags else (str, bytes)
    return any(issubclass(kind, kinds) for kind in set(map(type, cells)))


def _is_categorical(values: LabelsLike) -> bool:
    """Whether the name of its type in pandas, Polars or Arrow is that of categories."""
    dtype = getattr(values, "dtype", getattr(values, "type", None))
    return str(dtype).lower().startswith(("categor", "enum", "dictionary"))


def _label(cell: object, categorical: bool) -> int | str | None:
    """None for a missing label. A fraction is one, unless it names a category."""
    if isinstance(cell, numbers.Real):
        if math.isfinite(cell) and cell == int(cell):  # type: ignore
            return int(cell)  # type: ignore
        return str(cell) if categorical and math.isfinite(cell) else None
    if isinstance(cell, bytes):
        return cell.decode("latin-1")
    return None if cell is None or str(cell) in ("<NA>", "NaT") else str(cell)
