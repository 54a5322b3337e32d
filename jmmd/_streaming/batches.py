"""Checking a batch, and keeping its digits on the way to float32."""

import statistics
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jmmd._arrays import on_host, to_host, tracing
from jmmd._pytree import Frozen, default_float, is_traced
from jmmd._samples.precision import crowded, shared_centre, some_rows
from jmmd._samples.sample import Sample, SampleLike, as_sample
from jmmd._samples.validate import Names, check_names, validate
from jmmd._series import neighbours_alike
from jmmd._types import AnyArray

_State = TypeVar("_State", bound=Frozen)

FIRST_ROWS = 20_000  # of a sample, in which dependence is looked for
_FALSE_CAUTIONS = 0.003  # the chance that independent rows look alike in any column
_LEAST_ALIKE = 0.02  # a correlation of neighbours that can matter


def checked_batch(name: str, batch: SampleLike, shape: tuple[int, ...]) -> Sample:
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


def checked_rows(name: str, batch: SampleLike, columns: int) -> Sample:
    """`checked_batch`, for a stream that also takes a single row, no rows, or None."""
    if batch is None or (not isinstance(batch, Sample) and np.shape(batch) in ((0,), (0, columns))):
        return as_sample(np.zeros((0, columns)), name)
    if not isinstance(batch, Sample) and np.shape(batch) == (columns,):
        named = hasattr(batch, "iloc") and columns > 1  # a row of a pandas frame
        batch = batch.to_frame().T if named else as_sample(batch, name).points[None]
    return checked_batch(name, batch, (columns,))


def most_dependent(samples: Sequence[AnyArray]) -> int | None:
    """The column in which neighbouring rows are most alike, if they clearly are in any."""
    checks = 2 * samples[0].shape[1] * len(samples)
    margin = -statistics.NormalDist().inv_cdf(_FALSE_CAUTIONS / checks)
    bounds = np.max([neighbours_alike(rows[:FIRST_ROWS], margin) for rows in samples], axis=0)
    return int(bounds.argmax()) if bounds.max() > _LEAST_ALIKE else None


def agreed_names(name: str, columns: Names, known: Names) -> Names:
    """The stream's column names from here on."""
    check_names({"the stream": known, name: columns})
    return known or columns


def with_names(state: _State, columns: Names) -> _State:
    """The state with its columns' names. Not in a traced loop, whose carry must keep its form."""
    return state if tracing() else state._replace(_columns=columns)


def keeps_digits() -> bool:
    """Whether a state can be updated in float64 on the host, which no traced one can."""
    return not tracing()


def host_zeros(*shape: int) -> Array:
    """Zeros of the default float for a new state, in NumPy even under a transformation."""
    return to_host(np.zeros(shape, default_float()))


def in_two(values: np.ndarray) -> np.ndarray:
    """Float64 as two rows of the default float, which add up to nearly all its digits."""
    high = values.astype(default_float())
    return np.stack([high, (values - high).astype(high.dtype)])


def from_origin(sample: Sample, origin: AnyArray) -> Sample:
    """The rows less an origin from `in_two`, without names: in float64 if they are on the host."""
    sample = sample._replace(_columns=None)
    points, (high, low) = sample.points, origin
    if is_traced(high) or not on_host(points):
        return sample._replace(points=(jnp.asarray(points, high.dtype) - high) - low)
    with np.errstate(all="ignore"):
        return sample._replace(
            points=np.asarray(points, float) - np.asarray(high) - np.asarray(low)
        )


def rounded(sample: Sample, dtype: DTypeLike) -> Sample:
    """The sample with its points in this type."""
    with np.errstate(over="ignore"):  # in masked rows
        return sample._replace(points=sample.points.astype(dtype))


def origin_for(sample: Sample) -> np.ndarray:
    """An origin for `from_origin`: the centre of each column that float32 would blur, or else 0.

    A constant column gets none, since its value may be a code. Others are only rounded, so that
    float32 rows tie with float64 ones.
    """
    centre: np.ndarray = np.zeros(sample.points.shape[1:])
    readable = sample.points.ndim == 2 and all(map(on_host, jax.tree.leaves(sample)))
    if readable and (middle := shared_centre([sample])) is not None:
        with np.errstate(all="ignore"):
            centre = np.where(crowded(some_rows([sample]), 0), 1.0 * middle, 0)
    return in_two(centre)
