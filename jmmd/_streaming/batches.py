"""Checking a batch, and keeping its digits on the way to float32."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jmmd._pytree import default_float, is_traced
from jmmd._samples.precision import extent_of, on_host, without_masked
from jmmd._samples.sample import Sample, SampleLike
from jmmd._samples.validate import Names, check_names, validate


def checked(name: str, batch: SampleLike, shape: tuple[int, ...]) -> Sample:
    """A batch whose rows have this shape."""
    (sample,) = validate({name: batch}, any_shape=len(shape) > 1, designs=())
    if sample._layout:
        raise TypeError(f"The rows of {name} are pytrees. Give a stream their embeddings.")
    if sample.weights is not None:
        raise ValueError(f"{name} has weights, which a stream cannot honour. Drop them.")
    if sample.points.shape[1:] != shape:
        raise ValueError(
            f"{name} has rows of shape {sample.points.shape[1:]}, but the stream's have {shape}. "
            "Give a batch as (rows, features), and a single row as row[None]."
        )
    return sample


def agreed(name: str, columns: Names, known: Names) -> Names:
    """The stream's column names from here on."""
    check_names({"the stream": known, name: columns})
    return known or columns


def in_two(values: np.ndarray) -> np.ndarray:
    """Float64 as two rows of the default float, which add up to nearly all its digits."""
    high = values.astype(default_float())
    return np.stack([high, (values - high).astype(high.dtype)])


def from_origin(sample: Sample, origin: Any) -> Sample:
    """The rows less an origin from `in_two`, in its type and without names."""
    sample = sample._replace(_columns=None)
    points, (high, low) = sample.points, origin
    if is_traced(high) or not on_host(points):
        return sample._replace(points=(jnp.asarray(points, high.dtype) - high) - low)
    with np.errstate(all="ignore"):
        moved = sample._replace(
            points=np.asarray(points, float) - np.asarray(high) - np.asarray(low)
        )
        rounds = high.dtype == np.float32 and points.dtype.itemsize > 4 and points.ndim == 2
        if rounds and not is_traced(sample.mask) and extent_of([without_masked(moved)]).crowded:
            raise ValueError(
                "Many of these rows lie so far from the stream's others that float32 cannot tell "
                "them apart. Replace codes such as -99999999 with a flag, or set jax_enable_x64."
            )
        return moved._replace(points=moved.points.astype(high.dtype))
