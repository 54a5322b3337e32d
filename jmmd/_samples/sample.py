"""Rows, which of them count, how much, and which belong together."""

import dataclasses
import datetime
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._arrays import jax_settings, on_host, to_host, xp
from jmmd._pytree import STATIC, Frozen, has_tracers, is_traced, is_typed_key
from jmmd._samples.label_arrays import DESIGNS, LabelsLike, as_labels, titles_of
from jmmd._samples.layout import Layout, flattened, is_tree
from jmmd._types import MaybeNone

SampleLike = Any  # a Sample, an array, a numeric data frame or a list of rows
Samples = Any  # a list or dict of those, or a `Sample` or array with a leading batch axis


class Sample(Frozen):
    """Rows with an optional mask, weights and labels. Accepted wherever an array of rows is.

    Args:
        points: One row per observation, `(n, d)` or `(n,)`. For a `Deep` kernel, also images, or a
            dict or other pytree of arrays.
        mask: Booleans, `(n,)`. A row marked `False` has no effect, whatever it holds.
        weights: Relative weights, `(n,)`, with a positive sum. Estimators take them; tests refuse
            them. Only the biased MMD, the witness and the mean embedding take negative ones.
        groups: An integer or a string for each row. Rows with one label are a unit, such as a
            patient, and need not be independent. Units weigh equally, U drops the pairs within one,
            and tests relabel them whole. A label that is in both samples is one unit seen twice,
            and labels that coincide by accident leave a test valid.
        strata: An integer or a string for each row, such as its site or class. Tests then compare
            the samples within each stratum, whatever the mix.

    All may have leading batch axes, for `vmap`. Under a transformation labels must be integers.
    A traced mask that is all false, weights that are all 0, or one row for U, give NaN with a
    gradient of 0. Under `grad` without `jit` a mask is concrete, and an empty one is refused.

    Returns:
        A pytree that stands for the distribution Σ w_i δ(x_i) / Σ w_i over the unmasked rows.

    Examples:
        >>> x = jmmd.Sample([0.0, 1.0, np.nan], mask=[True, True, False], weights=[1, 3, 1])
        >>> y = jmmd.Sample([2.0, 3.0], weights=[2, 1])
        >>> print(f"{jmmd.mmd2(x, y, jmmd.RBF(1.0)):.4f}")
        0.9564
    """

    points: Array
    mask: Array | MaybeNone
    weights: Array | MaybeNone
    _columns: tuple[str, ...] | None = dataclasses.field(metadata=STATIC)
    groups: Array | MaybeNone = None
    strata: Array | MaybeNone = None
    _layout: Layout | None = dataclasses.field(default=None, metadata=STATIC)

    @jax_settings()
    def __init__(
        self,
        points: SampleLike,
        *,
        mask: SampleLike | None = None,
        weights: SampleLike | None = None,
        groups: LabelsLike | None = None,
        strata: LabelsLike | None = None,
    ) -> None:
        self.mask = None if mask is None else as_array(mask, "mask")
        ranks = [len(getattr(part, "shape", ())) for part in (self.mask, weights, groups, strata)]
        self.points, self._layout = _as_points(points, "points", max(*ranks, 1), self.mask)
        self.weights = None if weights is None else as_array(weights, "weights")
        self.groups = None if groups is None else as_labels(groups, "groups", self.mask)
        self.strata = None if strata is None else as_labels(strata, "strata", self.mask)
        self._columns = _column_names(points)
        check_mask_and_weights(self, "the Sample")


def as_sample(sample: SampleLike, name: str) -> Sample:
    """A `Sample` from any rows. `name` is the argument's, for errors."""
    if isinstance(sample, Sample):
        return sample
    points, layout = _as_points(sample, name, 1, None)
    return _BARE._replace(points=points, _columns=_column_names(sample), _layout=layout)


def _as_points(
    rows: SampleLike, name: str, axes: int, mask: Array | None
) -> tuple[Array, Layout | None]:
    if is_tree(rows):
        leaves, structure = jax.tree.flatten(rows)
        return flattened(structure, [as_array(leaf, name) for leaf in leaves], axes, name)
    if hasattr(rows, "isna") and mask is not None and rows.isna().to_numpy().any():
        rows = rows.astype(object).where(rows.notna(), np.nan)  # pandas' NA is no number
    return as_array(rows, name), None


def as_array(values: SampleLike, name: str) -> Array:
    """A real NumPy or JAX array. Host data stays on the host, with all its digits."""
    plain = type(values) is np.ndarray or isinstance(values, jax.Array)
    if plain and values.dtype in (np.float32, np.float64):
        return values
    if type(values).__module__.startswith("scipy.sparse"):
        raise TypeError(f"{name} is a sparse matrix. Make it dense with .toarray().")
    if any(map(np.ma.is_masked, values if isinstance(values, list | tuple) else [values])):
        raise TypeError(f"{name} is a NumPy masked array; pass Sample(points, mask=rows_to_keep).")
    if isinstance(values, Frozen):
        kind = type(values).__name__
        remedy = "Tests take a key first."
        if kind == "Normal":
            remedy = "It can be y in mmd2, mmd, witness and Reference. To test, use its score in "
            remedy += "goodness_of_fit_test."
        raise TypeError(f"{name} must be an array, not {kind}. {remedy}")
    if is_typed_key(values):
        raise TypeError(f"{name} is a random key. Functions that need a key take it first.")
    if not isinstance(values, jax.Array):
        values = _converted(values, name)
    if not any(jnp.issubdtype(values.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        remedy = "Number tokens, or encode tables with text, dates or gaps with jmmd.encode_tables."
        if values.dtype.kind == "c":
            remedy = "Split complex numbers into two columns."
        raise TypeError(f"{name} must hold real numbers, but has dtype {values.dtype}. {remedy}")
    return values


def _converted(values: SampleLike, name: str) -> Array:
    """An array in the machine's byte order, from lists or a frame. Durations become seconds."""
    traced = isinstance(values, list | tuple) and has_tracers(values)
    try:
        values = jnp.asarray(values) if traced else np.asarray(values)
        if values.dtype == object:  # a frame of mixed numeric columns, perhaps
            values = np.array(values.tolist())
        if values.dtype == object and all(isinstance(v, datetime.timedelta) for v in values.flat):
            values = values.astype("m8[us]")
    except ValueError as error:
        raise ValueError(
            f"The rows of {name} differ in length. Give every row the same features, and pad "
            "sequences to one length. For several samples of unequal length, use jmmd.stack."
        ) from error
    if values.dtype.kind == "m":
        values = values / np.timedelta64(1, "s")
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder())


def namespace(*arrays: object) -> ModuleType:
    """NumPy for host arrays, which keeps their float64, and `jax.numpy` otherwise."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def kept_on_host(sample: Sample) -> np.ndarray:
    """Which rows count, for a sample whose mask and weights are concrete."""
    kept = [np.asarray(array) != 0 for array in (sample.mask, sample.weights) if array is not None]
    return np.all([np.ones(len(sample.points), bool), *kept], axis=0)


def mask_of(sample: Sample) -> Array:
    """The sample's mask, which is all true if it has none."""
    return xp.ones(len(sample.points), bool) if sample.mask is None else sample.mask


def count_rows(sample: Sample) -> int:
    """How many rows count; an upper bound where the mask or the weights are traced."""
    known = [a for a in (sample.mask, sample.weights) if a is not None and not is_traced(a)]
    if not known:
        return len(sample.points)
    with jax.ensure_compile_time_eval():
        return int(math.prod(nearby(array) != 0 for array in known).sum())  # type: ignore


def check_mask_and_weights(sample: Sample, name: str) -> None:
    """Refuse a mask, weights or labels of the wrong shape, or that leave no row to count."""
    shape, mask, weights = sample.points.shape, sample.mask, sample.weights
    fields = {field: getattr(sample, field) for field in ("mask", "weights", *DESIGNS)}
    per_row = {field: array for field, array in fields.items() if array is not None}
    for label, array in per_row.items():
        if array.shape != shape[: max(1, *(other.ndim for other in per_row.values()))]:
            raise ValueError(
                f"The {label} of {name} has shape {array.shape} but its points have shape "
                f"{shape}. Give one entry per row."
            )
    if mask is not None and mask.dtype != bool:
        raise TypeError(
            f"The mask of {name} has dtype {mask.dtype}. Give booleans, or pass numbers as weights."
        )
    if is_traced(mask) or (mask is None and weights is None):
        return
    with jax.ensure_compile_time_eval():
        kept: Any = True if mask is None else nearby(mask)
        if weights is not None and not is_traced(weights):
            weights = nearby(weights)
            if (kept & ~(abs(weights) < np.inf)).any():
                raise ValueError(
                    f"The weights of {name} hold a non-finite value. Mend it, or mask that row."
                )
            kept = kept & (weights != 0)
            counted = namespace(kept, weights).where(kept, weights, 0)
            if (kept.any(axis=-1) & (counted.sum(axis=-1) <= 0)).any():
                raise ValueError(
                    f"The weights of {name} are negative in sum, or add up to 0. Give weights "
                    "with a positive sum."
                )
        if kept is not True and not kept.any(axis=-1).all():
            raise ValueError(f"Every row of {name} is masked or has weight 0; keep at least one.")


def nearby(array: Array) -> Array:
    """A NumPy view of an array in this process's memory. Others are checked where they are."""
    return to_host(array) if on_host(array) else array


def _column_names(rows: object) -> tuple[str, ...] | None:
    titles = None if is_tree(rows) else titles_of(rows)
    return None if titles is None else tuple(map(str, titles))


_BARE = Sample(np.zeros(1))  # which `as_sample` copies, to save checking an array twice
