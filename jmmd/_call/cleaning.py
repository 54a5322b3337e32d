"""Making samples fit for a core, and checking the values that only a program can see."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from jmmd._arrays import all_finite, stop_gradient, tracing, xp
from jmmd._designs.selection import take
from jmmd._designs.units import count_units, kept_rows, with_units
from jmmd._devices import Engine, largest, total
from jmmd._engine.choose import frame_of
from jmmd._formulas.interface import kernels_in
from jmmd._numerics import all_hold, cast, choose, flattened_by_rounding, working_dtype
from jmmd._samples.sample import Sample
from jmmd._types import Flag, PyTree, Real

_FAR_SHARE = 0.01


def cleaned(engine: Engine, args: PyTree) -> tuple[np.dtype, PyTree]:
    """The working type, and the arguments in it."""
    dtype = working_dtype(*(sample.points for sample in samples_in(args)))

    def clean(arg: PyTree) -> PyTree:
        return clean_sample(engine, arg, dtype) if _is_sample(arg) else cast(arg, dtype)

    args = jax.tree.map(clean, args, is_leaf=_is_sample)
    return dtype, map_samples(functools.partial(with_units, engine), args)


def clean_sample(engine: Engine, sample: Sample, dtype: DTypeLike) -> Sample:
    """The sample in the working type, with a real row for each masked one and weights up to 1."""
    points, mask, weights = xp.asarray(sample.points, dtype), sample.mask, sample.weights
    if mask is not None:
        # A real row, and not zeros, since a kernel need not be finite at 0.
        filler = take(engine, [sample._replace(points=points)], np.zeros(1, int)).points
        points = choose(mask, points, stop_gradient(filler))
    if weights is not None:
        weights = xp.where(True if mask is None else mask, weights.astype(dtype), 0)
        weights = weights / largest(engine, xp.abs(weights))
    return sample._replace(points=points, weights=weights)


def has_enough(engine: Engine, args: PyTree, least: int) -> Flag:
    """Whether each sample has `least` units that count. If not, there is no value or gradient."""
    enough: Flag = True
    for sample in samples_in(args):
        if sample.weights is not None:
            kept = sample.weights != 0
            sample = sample._replace(mask=kept if sample.mask is None else kept & sample.mask)
        if sample.mask is not None or (sample.groups is not None and least > 1):
            rows = sample._replace(weights=None, groups=sample.groups if least > 1 else None)
            enough &= count_units(engine, rows) >= least
    return enough


def weights_in_range(engine: Engine, args: PyTree, signed: bool) -> Flag:
    """Whether no weight is negative or, if they may be `signed`, whether each sum is positive."""

    def in_range(weights: Array) -> Array:
        return total(engine, weights) > 0 if signed else total(engine, ~(weights >= 0)) == 0

    return all_hold(in_range(s.weights) for s in samples_in(args) if s.weights is not None)


def usable(engine: Engine, args: PyTree) -> Flag:
    """What `Call` checks or mends in concrete rows and parameters, as one traced boolean."""
    if not tracing():
        return True
    samples, kernels = samples_in(args), kernels_in(args)
    checks: list[Flag] = [kernel._valid() for kernel in kernels]
    # A kernel with no such length gives the constant `np.inf` itself, which is never traced.
    widths = [length for kernel in kernels if (length := kernel._bandwidth()) is not np.inf]
    for sample in samples if widths else ():
        least = stop_gradient(functools.reduce(jnp.minimum, widths))
        checks.append(~flattened_by_rounding(frame_of(engine, sample).probe, least))
    for reach in (length for kernel in kernels if (length := kernel._reach()) is not np.inf):
        checks.append(_mostly_within(engine, samples, stop_gradient(reach)))
    finite = all_finite([sample.points for sample in samples])
    return all_hold([total(engine, ~finite[None]) == 0, *checks])


def _mostly_within(engine: Engine, samples: Sequence[Sample], reach: Real) -> Flag:
    """Whether the rows that lie so far out that they round by over `reach` are few."""
    origin = frame_of(engine, samples[0]).origin
    limit = reach / np.finfo(origin.dtype).eps

    def few_are_far(sample: Sample) -> Array:
        far, kept = (abs(sample.points - origin) > limit).any(axis=1), kept_rows(sample)
        return total(engine, far & kept) <= 1 + _FAR_SHARE * total(engine, kept)

    return all_hold(map(few_are_far, samples))


def map_samples(change: Callable[[list[Sample]], Sequence[Sample]], tree: PyTree) -> PyTree:
    """Change all samples of the tree together."""
    structure: PyTreeDef
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_sample)
    changed = iter(change(list(filter(_is_sample, leaves))))
    return structure.unflatten([next(changed) if _is_sample(leaf) else leaf for leaf in leaves])


def samples_in(tree: PyTree) -> list[Sample]:
    """The `Sample`s among the tree's nodes."""
    return list(filter(_is_sample, jax.tree.leaves(tree, is_leaf=_is_sample)))


def _is_sample(value: object) -> bool:
    return isinstance(value, Sample)
