"""Integers on their way to a network, which must get them unchanged."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._pytree import default_float, is_traced
from jmmd._samples.layout import nan_where_rounded
from jmmd._samples.precision import loses_digits
from jmmd._samples.sample import Sample
from jmmd._types import AnyArray


class Halves(NamedTuple):
    """Integers that float32 would change, as a matrix of their high and low 16 bits."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @staticmethod
    def of(rows: np.ndarray) -> np.ndarray:
        flat = rows.reshape(len(rows), -1)
        return np.hstack([flat >> 16, flat & 0xFFFF], dtype=np.float32)

    def tree(self, rows: Array) -> Array:
        high, low = jnp.split(rows.astype(self.dtype), 2, axis=1)
        return (high << 16 | low).reshape(len(rows), *self.shape)


def with_whole_numbers(named: Mapping[str, Sample]) -> list[Sample]:
    """If float32 would change any integer, all samples as `Halves`. A traced one becomes NaN."""
    samples = [
        s._replace(points=nan_where_rounded(s.points)) if is_traced(s.points) else s
        for s in named.values()
    ]
    changed = [name for name, sample in named.items() if changes_integers(sample.points)]
    if not changed:
        return samples
    dtype = _holding([sample.points for sample in samples])
    if dtype is None:
        raise ValueError(
            f"{changed[0]} holds integers that float32 would change. Give every sample as concrete "
            "integers of 32 bits, number them from 0, or set jax_enable_x64."
        )
    layout = Halves(samples[0].points.shape[1:], dtype)
    return [
        s._replace(points=Halves.of(np.asarray(s.points, dtype)), _layout=layout) for s in samples
    ]


def _holding(arrays: list[Array]) -> np.dtype | None:
    """The integer type of 32 bits that holds them all, if there is one."""
    if any(array.dtype.kind not in "iu" for array in arrays):
        return None
    low, high = min(int(array.min()) for array in arrays), max(int(array.max()) for array in arrays)
    limits = map(np.iinfo, (np.int32, np.uint32))
    return next((limit.dtype for limit in limits if limit.min <= low and high <= limit.max), None)


def changes_integers(points: AnyArray) -> bool:
    """Whether these are concrete integers of which float32 would change one."""
    if points.dtype.kind not in "iu" or not loses_digits(points) or default_float() != np.float32:
        return False
    with np.errstate(invalid="ignore"):
        round_trip = np.asarray(points, np.float32).astype(points.dtype)
    return bool((round_trip != np.asarray(points)).any())
