"""Padding to a few sizes, so that a new shape meets a program that is already compiled."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import TypeVar

import jax
import numpy as np
from jax import Array

from jmmd._arrays import jax_settings, tracing
from jmmd._samples.label_arrays import DESIGNS
from jmmd._samples.sample import Sample, SampleLike, Samples, as_sample, namespace
from jmmd._samples.validate import check_not_symbolic, validate
from jmmd._types import Real

_Array = TypeVar("_Array", Array, np.ndarray)


def bucket(size: int, per_octave: int, least: int = 1) -> int:
    """`size` rounded up to one of `per_octave` sizes in each doubling: a multiple of `least`."""
    octave = 1 << (size.bit_length() - 1)
    step = max(least, octave // per_octave)
    return -(-size // step) * step


def padded_length(rows: int, per_octave: int, least: int = 1) -> int:
    """`bucket`, but under a transformation, which compiles for each shape anyway."""
    return rows if tracing() else bucket(rows, per_octave, least)


def padded_width(columns: int) -> int:
    """The width that concrete rows are padded to. Up to three columns have code of their own."""
    if tracing() or columns <= 3:
        return columns
    return bucket(columns, 4 if columns <= 64 else 8, 2)


def extended(array: _Array, size: int, axis: int = 0, fill: Real = 0) -> _Array:
    """`array` with `size` entries along `axis`."""
    if array.shape[axis] == size:
        return array
    module = namespace(array)
    shape = *array.shape[:axis], size - array.shape[axis], *array.shape[axis + 1 :]
    return module.concatenate([array, module.full(shape, fill, array.dtype)], axis)


def pad(sample: Sample, size: int) -> Sample:
    """The same sample with masked rows added, up to `size` rows."""
    mask = np.ones(len(sample.points), bool) if sample.mask is None else sample.mask
    return jax.tree.map(lambda array: extended(array, size), sample._replace(mask=mask))


@jax_settings()
def stack(samples: Iterable[SampleLike]) -> Sample:
    """Pad samples of unequal length into one masked `Sample` with a leading batch axis.

    Returns:
        A `Sample` of `(samples, longest, features)` points, for `vmap` or `evaluate`.

    Examples:
        >>> groups = jmmd.stack([np.zeros((3, 2)), np.ones((5, 2))])
        >>> groups.points.shape, groups.mask.sum(axis=1).tolist()
        ((2, 5, 2), [3, 5])
    """
    named = {f"samples[{i}]": sample for i, sample in enumerate(samples)}
    if not named:
        raise ValueError("stack got no samples; give it at least one.")
    parts = _completed(validate(named, any_shape=True, designs=DESIGNS))
    for design in DESIGNS:
        if len({getattr(part, design) is None for part in parts}) > 1:
            raise ValueError(f"Only some samples have {design}. To stack them, give them to all.")
    size = max(len(part.points) for part in parts)
    stacked = jax.tree.map(
        lambda *arrays: namespace(*arrays).stack(arrays),
        *(pad(part, size)._replace(_columns=None) for part in parts),
    )
    return stacked._replace(_columns=next(filter(None, (p._columns for p in parts)), None))


def unstacked(samples: Samples, name: str) -> Iterator[tuple[str, SampleLike]]:
    """Each sample of an iterable, a dict or a stack, under the name that errors give it."""
    if isinstance(samples, Mapping):
        return ((f"{name}[{key!r}]", sample) for key, sample in samples.items())
    if (stacked := as_stack(samples, name)) is not None:
        samples = (entry(stacked, i) for i in range(len(stacked.points)))
    return ((f"{name}[{i}]", sample) for i, sample in enumerate(samples))


def as_stack(samples: Samples, name: str) -> Sample | None:
    """The samples as one with a leading batch axis, if that is how they came."""
    if not (isinstance(samples, Sample) or hasattr(samples, "shape")):
        return None
    stacked = as_sample(samples, name)
    if stacked.points.ndim < 3:
        raise ValueError(
            f"{name} has shape {stacked.points.shape}, not ({name}, rows, features). "
            "Give a list of samples, even if there is only one."
        )
    check_not_symbolic(stacked, name)
    return stacked


@jax_settings()
def entry(stacked: Sample, place: int) -> Sample:
    """One sample of a stack."""
    return jax.tree.map(itemgetter(place), stacked)


def end_to_end(samples: Sequence[Sample]) -> Sample:
    """Samples with `coded` labels as one, whose `strata` say which each row is from."""
    if len({sample.groups is None for sample in samples}) > 1:
        raise ValueError(
            "Only some samples have groups. Give them to all, with a label of its own for each "
            "row that is independent."
        )
    parts = [
        s._replace(strata=np.full(len(s.points), i)) for i, s in enumerate(_completed(samples))
    ]
    return jax.tree.map(lambda *arrays: namespace(*arrays).concatenate(arrays), *parts)


def _completed(samples: Sequence[Sample]) -> Sequence[Sample]:
    """The samples with a mask and weights for all of them, if any has those."""
    for name, dtype in (("mask", bool), ("weights", float)):
        lacking = [getattr(sample, name) is None for sample in samples]
        if not all(lacking):
            samples = [
                sample._replace(**{name: np.ones(len(sample.points), dtype)}) if lacks else sample
                for sample, lacks in zip(samples, lacking, strict=True)
            ]
    return samples
