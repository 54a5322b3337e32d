"""When concrete input must and can be computed in float64."""

import jax
import numpy as np
from jax import Array

from jmmd._arrays import for_xp, is_readable, platform, tracing
from jmmd._formulas.interface import AbstractKernel
from jmmd._formulas.plans import PROBE_ROWS, Frame
from jmmd._numerics import cast, working_dtype
from jmmd._pytree import has_tracers, is_float
from jmmd._samples.precision import extent_of, loses_digits
from jmmd._samples.sample import Sample
from jmmd._types import PyTree


def are_readable(tree: PyTree) -> bool:
    """Whether every leaf is concrete, and lies whole on the host or on one device."""
    return all(map(is_readable, jax.tree.leaves(tree)))


def may_take_float64(samples: list[Sample], kernels: list[AbstractKernel]) -> bool:
    """Whether float64 is open to this input. A transformation allows it only for rounded rows."""
    if not are_readable(samples):
        return False
    if working_dtype(*(sample.points for sample in samples)) != np.float32:
        return False
    if tracing():
        return platform() != "tpu" and any(loses_digits(s.points) for s in samples)
    return are_readable(kernels)


def needs_float64(samples: list[Sample], kernels: list[AbstractKernel]) -> bool:
    """Whether float32 would keep fewer than three digits of an MMD of these concrete rows."""
    exact = not any(loses_digits(sample.points) for sample in samples)
    if exact and kernels and all(k._is_bounded() and k._terms() for k in kernels):
        return False  # nothing is rounded, and such kernels take differences where they must
    with np.errstate(all="ignore"):
        extent = extent_of(samples)
    known = not has_tracers(kernels)
    return extent.crowded or any(
        k._float32_fails(extent) if known else extent.is_wild for k in kernels
    )


def function_needs_float64(sample: Sample) -> bool:
    """Whether to give the caller's own function these rows unrounded.

    Under a transformation that puts float64 into their program, so it must be needed.
    """
    if not (are_readable(sample) and loses_digits(sample.points)) or platform() == "tpu":
        return False
    return not tracing() or extent_of([sample]).crowded


def takes_float64(kernel: AbstractKernel, shape: tuple[int, ...]) -> bool:
    """Whether it can be traced in float64, which a kernel of one's own need not allow."""

    def tile(kernel: AbstractKernel, rows: Array) -> Array:
        plan = cast(kernel, rows.dtype)._plan(Frame(rows), True)
        return plan.tile(plan.embed(rows), plan.embed(rows))

    if kernel._needs_jax():
        try:
            jax.eval_shape(tile, kernel, jax.ShapeDtypeStruct((PROBE_ROWS, *shape), np.float64))
        except (TypeError, ValueError):
            return False
    return True


def is_finite(result: PyTree) -> bool:
    """Whether every float of the result that can be read here is finite."""
    leaves = filter(is_float, jax.tree.leaves(result))
    return all(np.isfinite(np.asarray(leaf)).all() for leaf in leaves if is_readable(leaf))


def narrowed(array: Array) -> Array:
    """A result in 32 bits. A value past their range is an error, or NaN if it is traced."""
    if array.dtype == np.int64:
        return array.astype(np.int32)
    if array.dtype != np.float64:
        return array
    values = for_xp(array)
    overflows = (abs(values) > np.finfo(np.float32).max) & (abs(values) < np.inf)
    if tracing():
        return jax.numpy.where(overflows, np.nan, array).astype(np.float32)
    if overflows.any():
        raise ValueError(
            f"The result reaches {abs(values[overflows]).max():.3g}, which is past the range of "
            "float32. Rescale the rows, lower the polynomial's degree or scale, or set "
            "jax_enable_x64."
        )
    return array.astype(np.float32)
