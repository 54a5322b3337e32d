"""A `Call` on two samples whose rows go together, each with its own features and kernel."""

import contextlib
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmmd._arrays import jax_settings
from jmmd._call.call import Call
from jmmd._call.cleaning import usable
from jmmd._devices import Engine
from jmmd._pytree import is_traced
from jmmd._samples.label_arrays import DESIGNS
from jmmd._samples.sample import Sample, SampleLike, as_sample, namespace


class Paired(Call):
    """Each sample is checked and centred on its own. The core gets both, with one design.

    Args:
        named: The samples, under the names that errors give them.
        kernels: For each, a list of one kernel, or of none if the core will choose.
        whole: Whether the rows must keep their places.
        rules: For `validate`.
    """

    @jax_settings()
    def __init__(
        self,
        named: Mapping[str, SampleLike],
        kernels: Sequence[Sequence[Any]],
        *,
        whole: bool = False,
        **rules: Any,
    ) -> None:
        samples = _with_one_design({name: as_sample(rows, name) for name, rows in named.items()})
        self._calls = [
            Call({name: sample}, own, whole=[name], **rules)
            for name, sample, own in zip(named, samples, kernels, strict=True)
        ]
        vars(self).update(vars(self._calls[0]))
        self._given = [kernel for call in self._calls for kernel in call._given]
        self._kernels = [kernel for call in self._calls for kernel in call._kernels]
        self._names = list(named)[: 1 if self._on_shard else 2]
        self._whole = self._names if whole else ()
        self.shapes = [call.samples[0].points.shape[1:] for call in self._calls]
        self._gather()

    def _widen(self) -> bool:
        widened = [call._widen() for call in self._calls]
        self._gather()
        return any(widened)

    def _gather(self) -> None:
        """In the caller's `shard_map` they are one sample, which lies on the devices in one way."""
        self._in_float64 = any(call._in_float64 for call in self._calls)
        self.samples = [call.samples[0] for call in self._calls]
        if self._on_shard:
            with jax.enable_x64(True) if self._in_float64 else contextlib.nullcontext():
                self.samples = [side_by_side(self.samples)]

    def _args(self, given: Sequence[Any], samples: Sequence[Sample]) -> tuple[Any, ...]:
        if self._on_shard:
            parts = jnp.split(samples[0].points, [math.prod(self.shapes[0])], axis=1)
            both = zip(parts, self.shapes, strict=True)
            samples = [samples[0]._replace(points=own.reshape(-1, *shape)) for own, shape in both]
        return super()._args(given, samples)


def side_by_side(samples: Sequence[Sample]) -> Sample:
    flat = [sample.points.reshape(len(sample.points), -1) for sample in samples]
    return samples[0]._replace(points=namespace(*flat).concatenate(flat, axis=1))


def each_usable(engine: Engine, samples: Sequence[Sample], kernels: Sequence[Any]) -> Any:
    """`usable`, for each sample with its own kernel, which may be None."""
    checks = (usable(engine, pair) for pair in zip(samples, kernels, strict=True))
    return functools.reduce(operator.and_, checks)


def _with_one_design(named: dict[str, Sample]) -> list[Sample]:
    """A row counts if neither sample masks it. Weights and labels come from either."""
    (first, x), (second, y) = named.items()
    if x.points.shape[:1] != y.points.shape[:1]:
        raise ValueError(
            f"{first} has shape {x.points.shape} but {second} has {y.points.shape}. Their rows go "
            f"together, so give one row of {second} for each row of {first}."
        )
    masks = [sample.mask for sample in (x, y) if sample.mask is not None]
    design = {"mask": functools.reduce(operator.and_, masks) if masks else None}
    for field in ("weights", *DESIGNS):
        ours, theirs = getattr(x, field), getattr(y, field)
        design[field] = theirs if ours is None else ours
        if theirs is None or theirs is design[field]:
            continue
        if is_traced(ours) or is_traced(theirs) or not np.array_equal(ours, theirs):
            raise ValueError(
                f"{first} and {second} each have {field} of their own, but their rows go together. "
                f"Give the {field} to one of them."
            )
    return [x._replace(**design), y._replace(**design)]
