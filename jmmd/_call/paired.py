"""A `Call` on samples whose rows go together, each with its own features and kernel."""

import contextlib
import functools
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jmmd._arrays import jax_settings
from jmmd._call.call import Call
from jmmd._call.cleaning import usable
from jmmd._devices import Engine
from jmmd._formulas.interface import AbstractKernel
from jmmd._numerics import all_hold
from jmmd._pytree import is_traced
from jmmd._samples.label_arrays import DESIGNS, LabelsLike, as_labels, columns_of, holds_labels
from jmmd._samples.layout import is_tree
from jmmd._samples.sample import Sample, SampleLike, as_array, as_sample, namespace
from jmmd._samples.validate import Demands
from jmmd._types import AnyArray, Flag, PyTree

_MOST_CLASSES = 4096


class Paired(Call):
    """Each sample is checked and centred on its own. The core gets them all, with one design.

    Args:
        named: The samples, under the names that errors give them.
        kernels: For each, a list of one kernel, or of none if the core will choose.
        whole: Whether the rows must keep their places.
        uncentred: The samples whose distance from 0 matters to the core.
        demands: What `validate` is to ask of the samples.
    """

    @jax_settings()
    def __init__(
        self,
        named: Mapping[str, SampleLike],
        kernels: Sequence[Sequence[AbstractKernel]],
        *,
        whole: bool = False,
        uncentred: Collection[str] = (),
        **demands: Unpack[Demands],
    ) -> None:
        samples = with_one_design(named)
        self._calls = [
            Call({name: rows}, chosen, whole=[name], centre_rows=name not in uncentred, **demands)
            for name, rows, chosen in zip(named, samples, kernels, strict=True)
        ]
        vars(self).update(vars(self._calls[0]))  # start as a copy of the first call
        self._given = [kernel for call in self._calls for kernel in call._given]
        self._kernels = [kernel for call in self._calls for kernel in call._kernels]
        self._names = list(named)[:1] if self._on_shard else list(named)  # as `_gather` has them
        self._whole = self._names if whole else ()
        self.shapes = [call.samples[0].points.shape[1:] for call in self._calls]
        self._gather()

    def _widen(self) -> bool:
        widened = [call._widen() for call in self._calls]
        self._gather()
        return any(widened)

    def _gather(self) -> None:
        """Collect the calls' samples. In the caller's `shard_map` they are joined into one."""
        self._in_float64 = any(call._in_float64 for call in self._calls)
        self.samples = [call.samples[0] for call in self._calls]
        if self._on_shard:
            with jax.enable_x64(True) if self._in_float64 else contextlib.nullcontext():
                self.samples = [side_by_side(self.samples)]

    def _args(self, extra: Sequence[PyTree], samples: Sequence[Sample]) -> tuple[PyTree, ...]:
        if self._on_shard:  # take apart what `_gather` joined
            (joined,) = samples
            starts = np.cumsum(list(map(math.prod, self.shapes[:-1])))
            parts = zip(jnp.split(joined.points, starts, axis=1), self.shapes, strict=True)
            samples = [joined._replace(points=part.reshape(-1, *shape)) for part, shape in parts]
        return super()._args(extra, samples)


def side_by_side(samples: Sequence[Sample]) -> Sample:
    """One sample with the columns of all, which keeps the first one's mask and labels."""
    flat = [sample.points.reshape(len(sample.points), -1) for sample in samples]
    return samples[0]._replace(points=namespace(*flat).concatenate(flat, axis=1))


def each_usable(
    engine: Engine, samples: Sequence[Sample], kernels: Sequence[AbstractKernel | None]
) -> Flag:
    """`usable`, for each sample with its own kernel, which may be None."""
    return all_hold(usable(engine, pair) for pair in zip(samples, kernels, strict=True))


def with_one_design(named: Mapping[str, SampleLike]) -> list[Sample]:
    """A row counts if no sample masks it. Weights, groups and strata come from any of them.

    Class labels become one-hot rows.
    """
    masks = [s.mask for s in named.values() if isinstance(s, Sample) and s.mask is not None]
    samples = {
        name: as_sample(_one_hot(rows, name, masks[0] if masks else None), name)
        for name, rows in named.items()
    }
    (first, x), *others = samples.items()
    design = {field: getattr(x, field) for field in ("weights", *DESIGNS)}
    for second, y in others:
        if x.points.shape[:1] != y.points.shape[:1]:
            raise ValueError(
                f"{first} has shape {x.points.shape} but {second} has {y.points.shape}. Their rows "
                f"go together, so give one row of {second} for each row of {first}."
            )
        for field, ours in design.items():
            theirs = getattr(y, field)
            if ours is None or theirs is None:
                design[field] = theirs if ours is None else ours
                continue
            same = _agree(field, ours, theirs)
            if is_traced(same):
                samples[second] = y = y._replace(points=jnp.where(same, y.points, np.nan))
            elif not same:
                raise ValueError(
                    f"{first} and {second} each have {field} of their own, but their rows go "
                    f"together. Give the {field} to one of them."
                )
    design["mask"] = functools.reduce(operator.and_, masks) if masks else None
    return [sample._replace(**design) for sample in samples.values()]


def _agree(field: str, ours: AnyArray, theirs: AnyArray) -> Flag:
    """Whether two samples' weights or labels say the same. It is traced if they are."""
    if ours is theirs or ours.shape != theirs.shape:
        return ours is theirs
    if field == "groups" and ours.dtype.kind == theirs.dtype.kind == "i":
        ours, theirs = ours - ours[0], theirs - theirs[0]  # `time_blocks` numbers y's after x's
    return (ours == theirs).all()


def _one_hot(rows: SampleLike, name: str, mask: AnyArray | None) -> SampleLike:
    """The rows with a column for each class, in sorted order, in place of a column of labels."""
    if isinstance(rows, Sample | jax.Array) or is_tree(rows):
        return rows
    columns = columns_of(rows)
    if not any(map(holds_labels, columns.values())):
        return rows

    def encoded(title: str, column: LabelsLike) -> AnyArray:
        if not holds_labels(column):
            return as_array(column, name)
        labels = as_labels(column, f"{name} {title}".strip(), mask)
        if len(classes := np.unique(labels)) > _MOST_CLASSES:
            raise ValueError(
                f"{name} has {len(classes):,} classes, past the limit of {_MOST_CLASSES}. Merge "
                "the rare ones. If they are numbers that were read as text, convert them."
            )
        return labels[:, None] == classes

    return np.column_stack(list(map(encoded, columns, columns.values())))
