"""Reading the labels of groups and strata as arrays."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmmd._pytree import is_traced

DESIGNS = "groups", "strata"


def as_labels(values: Any, name: str, mask: Any) -> Any:
    """Integers, or a NumPy array of strings. A masked row needs no label."""
    if any(map(is_traced, jax.tree.leaves(values))):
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
    cells = [_label(cell) for cell in labels.ravel().tolist()]
    missing = np.reshape([cell is None for cell in cells], labels.shape)
    if mask is not None and not is_traced(mask) and mask.shape == missing.shape:
        missing &= np.asarray(mask)
    if missing.any():
        row = int(missing.argmax())
        raise ValueError(
            f"{name} has {labels.ravel()[row]} at row {row}. Give each row an integer or a "
            "string, or leave the row out with a mask."
        )
    found = np.array([0 if cell is None else cell for cell in cells]).reshape(labels.shape)
    return found if found.dtype.kind in "iuU" else np.reshape(list(map(str, cells)), labels.shape)


def _label(cell: Any) -> int | str | None:
    if isinstance(cell, numbers.Real):
        return int(cell) if math.isfinite(cell) and cell == int(cell) else None  # type: ignore
    if isinstance(cell, bytes):
        return cell.decode("latin-1")
    return None if cell is None or str(cell) in ("<NA>", "NaT") else str(cell)
