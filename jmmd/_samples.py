"""Validated input: rows, which of them count, and how much."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmmd._pytree import STATIC, Frozen, is_traced

SampleLike = Any  # a Sample, an array, a numeric data frame or a list of rows


class Sample(Frozen):
    """Rows with an optional mask and weights. Accepted wherever an array of rows is.

    Args:
        points: One row per observation, `(n, d)` or `(n,)`.
        mask: Booleans, `(n,)`. A row marked `False` has no effect, whatever it holds.
        weights: Non-negative relative weights, `(n,)`. Estimators take them; tests refuse them.

    All three may have leading batch axes, for `vmap`.

    Examples:
        >>> x = jmmd.Sample([0.0, 1.0, np.nan], mask=[True, True, False], weights=[1, 3, 1])
        >>> y = jmmd.Sample([2.0, 3.0], weights=[2, 1])
        >>> print(f"{jmmd.mmd2(x, y, jmmd.RBF(1.0)):.4f}")
        0.9564
    """

    points: Any
    mask: Any
    weights: Any
    _columns: tuple[str, ...] | None = dataclasses.field(metadata=STATIC)

    def __init__(self, points: Any, *, mask: Any = None, weights: Any = None) -> None:
        self.points = as_array(points, "points")
        self.mask = None if mask is None else as_array(mask, "mask")
        self.weights = None if weights is None else as_array(weights, "weights")
        self._columns = _column_names(points)
        _check_mask_and_weights(self, "the Sample")


def stack(samples: Iterable[SampleLike]) -> Sample:
    """Pad samples of unequal length into one masked `Sample` with a leading batch axis.

    Examples:
        >>> groups = jmmd.stack([np.zeros((3, 2)), np.ones((5, 2))])
        >>> groups.points.shape, groups.mask.sum(axis=1).tolist()
        ((2, 5, 2), [3, 5])
    """
    named = {f"samples[{i}]": sample for i, sample in enumerate(samples)}
    if not named:
        raise ValueError("stack got no samples; give it at least one.")
    parts = validate(named, any_shape=True)
    size = max(len(part.points) for part in parts)
    if any(part.weights is not None for part in parts):
        parts = [
            part._replace(weights=np.ones(len(part.points))) if part.weights is None else part
            for part in parts
        ]
    stacked = jax.tree.map(
        lambda *arrays: namespace(*arrays).stack(arrays),
        *(pad(part, size)._replace(_columns=None) for part in parts),
    )
    return stacked._replace(_columns=next(filter(None, (p._columns for p in parts)), None))


def pad(sample: Sample, size: int) -> Sample:
    """The same sample with masked rows added, up to `size` rows."""
    rows = len(sample.points)
    mask = np.ones(rows, bool) if sample.mask is None else sample.mask
    return jax.tree.map(
        lambda a: namespace(a).pad(a, [(0, size - rows)] + [(0, 0)] * (a.ndim - 1)),
        sample._replace(mask=mask),
    )


def namespace(*arrays: Any) -> Any:
    """NumPy for host arrays, which keeps their float64, and `jax.numpy` otherwise."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def as_array(values: Any, name: str) -> Any:
    """A real NumPy or JAX array. Host data stays on the host, with all its digits."""
    if np.ma.is_masked(values):
        raise TypeError(f"{name} is a NumPy masked array; pass Sample(points, mask=rows_to_keep).")
    if isinstance(values, Frozen):
        raise TypeError(
            f"{name} must be an array, not {type(values).__name__}. Tests take a key first."
        )
    if isinstance(values, jax.Array) and jnp.issubdtype(values.dtype, jax.dtypes.prng_key):
        raise TypeError(f"{name} is a random key. Functions that need a key take it first.")
    if not isinstance(values, jax.Array):
        traced = isinstance(values, list | tuple) and any(map(is_traced, jax.tree.leaves(values)))
        try:
            values = jnp.asarray(values) if traced else np.asarray(values)
            if values.dtype == object:  # a frame of mixed numeric columns, perhaps
                values = np.array(values.tolist())
        except ValueError as error:
            raise ValueError(
                f"The rows of {name} differ in length. Give every row the same features; "
                "for several samples of unequal length, use jmmd.stack."
            ) from error
    if not any(jnp.issubdtype(values.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(
            f"{name} must hold real numbers, but has dtype {values.dtype}. Split complex numbers "
            "into two columns; encode tables with text, dates or gaps with jmmd.encode_tables."
        )
    return values


def as_sample(sample: SampleLike, name: str) -> Sample:
    if isinstance(sample, Sample):
        return sample
    return Sample(as_array(sample, name))._replace(_columns=_column_names(sample))


def validate(
    named: Mapping[str, SampleLike],
    *,
    min_rows: int = 1,
    any_shape: bool = False,
    unweighted: bool = False,
    remedy: str = "Give it more rows.",
) -> list[Sample]:
    """Samples whose shapes agree and whose concrete values are usable, or an error by name."""
    samples = {name: as_sample(sample, name) for name, sample in named.items()}
    for name, sample in samples.items():
        _check_shape(sample, name, any_shape)
        _check_mask_and_weights(sample, name)
        _check_finite(sample, name)
        if (rows := count_rows(sample)) < min_rows:
            raise ValueError(f"{name} has {rows} row(s), but needs at least {min_rows}. {remedy}")
        if unweighted and sample.weights is not None:
            raise ValueError(
                f"{name} has weights. Weighted rows are not exchangeable, so shuffling them would "
                "break a test's level and bias an estimate. Drop the weights, or use "
                "mmd2_with_stderr, which takes them."
            )
    check_alike(samples)
    return [s._replace(points=s.points[:, None]) if s.points.ndim == 1 else s
            for s in samples.values()]  # fmt: skip


def check_alike(samples: Mapping[str, Sample]) -> None:
    """Refuse samples whose rows do not have the same features."""
    (first, shape), *others = ((name, s.points.shape[1:] or (1,)) for name, s in samples.items())
    for name, other in others:
        if other != shape:
            raise ValueError(
                f"{name} has {'x'.join(map(str, other))} feature(s) per row but {first} has "
                f"{'x'.join(map(str, shape))}. Give both the same features, one row per point."
            )
    frames = [(name, s._columns) for name, s in samples.items() if s._columns is not None]
    for name, columns in frames[1:]:
        if columns != frames[0][1]:
            raise ValueError(
                f"{name} has columns {list(columns)} but {frames[0][0]} has {list(frames[0][1])}. "
                "Put the same columns in the same order, or match them with jmmd.encode_tables."
            )


def count_rows(sample: Sample) -> int:
    """How many rows count; an upper bound where the mask or the weights are traced."""
    known = [a for a in (sample.mask, sample.weights) if a is not None and not is_traced(a)]
    if not known:
        return len(sample.points)
    with jax.ensure_compile_time_eval():
        return int(math.prod(_nearby(array) > 0 for array in known).sum())  # type: ignore


def check_count(value: Any, name: str, least: int, reason: str = "") -> int:
    """A static integer option."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a Python integer (static under jit), but is {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}{reason}, but is {value}.")
    return int(value)


def check_key(key: Any) -> jax.Array:
    dtype, shape = getattr(key, "dtype", object), getattr(key, "shape", None)
    typed = isinstance(key, jax.Array) and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if typed else dtype == np.uint32 and shape == (2,)):
        raise TypeError(
            f"key must be one JAX random key, like jax.random.key(0), but is {type(key).__name__}"
            f"{'' if shape is None else list(shape)}. Functions that need a key take it first."
        )
    return key


def shared_centre(samples: list[Sample]) -> np.ndarray | None:
    """A typical row, if the samples have digits that the device would lose.

    If one sample is already rounded, the others must be rounded before any centring too. Equal
    values would otherwise differ by their sample, which a test would detect.
    """
    if not any(_loses_digits(s.points) for s in samples) or any(map(_is_rounded, samples)):
        return None
    rows = []
    for sample in samples:
        points = np.asarray(sample.points)
        kept = np.arange(len(points)) if sample.mask is None else np.flatnonzero(sample.mask)
        rows.append(points[kept[:: len(kept) // 32 + 1]])
    pooled = np.sort(np.concatenate(rows), axis=0)
    return pooled[len(pooled) // 2]


def to_device_precision(sample: Sample, name: str, centre: np.ndarray | None) -> Sample:
    """Subtract `centre` while every digit is there, and refuse what the device cannot hold."""
    points, weights = sample.points, sample.weights
    dtype = jnp.result_type(float)
    if centre is not None and not _on_host(points):
        points = points - centre.astype(dtype)
    elif centre is not None:
        points = np.asarray(points)
        whole = points.dtype.kind in "iu" and centre.dtype.kind in "iu"
        points = np.subtract(points, centre, dtype=np.int64 if whole else float, casting="unsafe")
    if _loses_digits(points) and isinstance(points, np.ndarray):
        if not is_traced(sample.mask):
            kept = points if sample.mask is None else points[np.asarray(sample.mask)]
            size = max(float(kept.max()), -float(kept.min()))
            if size and not float(np.finfo(dtype).tiny) * 1e4 < size < float(np.finfo(dtype).max):
                raise ValueError(
                    f"{name} reaches {size:.3g}, beyond the range that is usable in {dtype}. "
                    "Rescale the data, or set jax_enable_x64."
                )
        with np.errstate(over="ignore"):  # in masked rows
            points = points.astype(dtype)
    if isinstance(weights, np.ndarray) and not is_traced(sample.mask):
        weights = np.where(True if sample.mask is None else sample.mask, weights, 0.0)
        weights = weights / weights.max()
    return sample._replace(points=points, weights=weights, _columns=None)


def _on_host(array: Any) -> bool:
    """Whether NumPy can read it: from host memory, or from a single device."""
    return not is_traced(array) and (not isinstance(array, jax.Array) or len(array.devices()) == 1)


def _is_rounded(sample: Sample) -> bool:
    if not _on_host(sample.points) or not _on_host(sample.mask):
        return True
    return jnp.issubdtype(sample.points.dtype, jnp.floating) and not _loses_digits(sample.points)


def _loses_digits(points: Any) -> bool:
    if not _on_host(points):
        return False
    if points.dtype.kind in "iu":
        return bool(points.dtype.itemsize >= 4)
    return bool(points.dtype.itemsize > jnp.result_type(float).itemsize)


def _nearby(array: Any) -> Any:
    """A NumPy view of an array in this process's memory. Others are checked where they are."""
    if isinstance(array, jax.Array) and [d.platform for d in array.devices()] == ["cpu"]:
        return np.asarray(array)
    return array


def _column_names(table: Any) -> tuple[str, ...] | None:
    names = getattr(table, "column_names", getattr(table, "columns", None))
    return None if names is None else tuple(map(str, names))


def _check_shape(sample: Sample, name: str, any_shape: bool) -> None:
    shape = sample.points.shape
    if not shape or 0 in shape:
        raise ValueError(
            f"{name} has shape {shape}: no rows or no features. Give it as (rows, features)."
        )
    batched = any(a is not None and a.ndim > 1 for a in (sample.mask, sample.weights))
    if batched or (len(shape) > 2 and not any_shape):
        raise ValueError(
            f"{name} has shape {shape}, not (rows, features). Flatten each row with "
            "reshape(len(rows), -1), embed images with a Deep kernel, or vmap over a batch axis."
        )


def _check_mask_and_weights(sample: Sample, name: str) -> None:
    shape, mask, weights = sample.points.shape, sample.mask, sample.weights
    given = {k: v for k, v in {"mask": mask, "weights": weights}.items() if v is not None}
    for label, array in given.items():
        if array.shape != shape[: max(1, *(a.ndim for a in given.values()))]:
            raise ValueError(
                f"The {label} of {name} has shape {array.shape} but its points have shape "
                f"{shape}. Give one entry per row."
            )
    if mask is not None and mask.dtype != bool:
        raise TypeError(
            f"The mask of {name} has dtype {mask.dtype}. Give booleans, or pass numbers as weights."
        )
    if not given or is_traced(mask):
        return
    with jax.ensure_compile_time_eval():
        kept: Any = True if mask is None else _nearby(mask)
        if weights is not None and not is_traced(weights):
            weights = _nearby(weights)
            if (kept & ~((weights >= 0) & (weights < np.inf))).any():
                raise ValueError(
                    f"The weights of {name} hold a negative or non-finite value. "
                    "Give finite weights of 0 or more, or mask those rows."
                )
            kept = kept & (weights > 0)
        if kept is not True and not kept.any(axis=-1).all():
            raise ValueError(f"Every row of {name} is masked or has weight 0; keep at least one.")


def _check_finite(sample: Sample, name: str) -> None:
    if is_traced(sample.points) or is_traced(sample.mask):
        return
    with jax.ensure_compile_time_eval():
        points = _nearby(sample.points)
        good = namespace(points).isfinite(points)
        if good.all():
            return
        good = np.asarray(good).reshape(len(good), -1)
    if sample.mask is not None:
        good = good | ~np.asarray(sample.mask)[:, None]
    if not good.all():
        row, column = np.unravel_index(good.argmin(), good.shape)
        raise ValueError(
            f"{name} has a NaN or infinite value at row {row}, column {column}. Drop or fill it, "
            "or leave the row out with Sample(points, mask=...)."
        )
