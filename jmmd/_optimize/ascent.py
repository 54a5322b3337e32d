"""A loop of steps that knows when to stop, and keeps the best kernel that it met."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jmmd._arrays import all_finite, any_in_batch, cond, scan, stop_gradient, xp
from jmmd._kernels.base import Kernel
from jmmd._numerics import choose
from jmmd._optimize.parameters import flat, moved, step_units
from jmmd._optimize.step import Batch, Method, Position, begin, proxy_on, step
from jmmd._pytree import is_traced
from jmmd._types import MaybeNone, PyTree

_FINAL_PACE = 0.05  # of the default rates, which fall along a cosine
# The share of the proxy that is left to gain when an ascent stops, and when it counts as converged.
_STOPPING_GAIN, _CONVERGED_GAIN = 2e-4, 5e-3
_MAX_CURVATURE = 10.0  # more than this between two steps is a kink, or rounding
_PATIENCE = 10  # steps that may pass without a better proxy on the validation rows
_MEMORY = 0.9  # of the running means of a noisy slope


class Schedule(NamedTuple):
    """The rows that an ascent sees."""

    batch_at: Callable[[Array], Batch]
    num_steps: int
    noisy: bool  # whether batches differ, so that their proxies do not compare
    validation: Batch | None


class Iterate(NamedTuple):
    """The parameters before a step, and what the step saw there."""

    params: PyTree
    value: Array  # its proxy
    merit: Array  # its proxy on the validation rows, if there are any
    slope: Array  # of the proxy's log, in units of `step_units`
    number: Array


class Progress(NamedTuple):
    """What an ascent carries from step to step."""

    at: Position
    latest: Iterate
    best: Iterate  # among the finite ones; the last of them if only noise could choose
    drift: tuple[Array, Array]  # running means of the slope and of its squared length
    gain: Array  # the share by which the proxy can still rise, as far as it can be told


class Ascent(NamedTuple):
    """The best kernel of one ascent, and the way that the ascent took."""

    kernel: Kernel
    params: PyTree
    value: Array
    merit: Array
    converged: Array
    values: Array  # at the start and after each step; the last repeats once it has stopped
    sigmas: Array | MaybeNone  # at the same points, if the kernel has a sigma


def ascend(method: Method, start: Kernel, schedule: Schedule, dtype: DTypeLike) -> Ascent:
    """Climb from `start` until nothing is left to gain, or the steps run out."""
    batch_at, num_steps, noisy, validation = schedule

    def advance(so_far: Progress, number: Array) -> Progress:
        fall = (1 + xp.cos(np.pi * number / (num_steps + 1))) / 2
        pace = xp.asarray(_FINAL_PACE + (1 - _FINAL_PACE) * fall, dtype)
        params, last = so_far.at.params, so_far.latest
        value, gradient, at = step(method, start, so_far.at, batch_at(number), pace)
        kernel = moved(method.rules, start, params)
        merit = value if validation is None else proxy_on(method.engine, kernel, validation).value
        sizes = step_units(method.rules, start, params, dtype)
        slope = flat(gradient, dtype) * sizes / xp.maximum(abs(value), 1)
        latest = Iterate(params, value, merit, slope, number)
        usable = all_finite((value, merit, kernel)) & kernel._valid()
        # Written as a negation, so that anything is better than the NaN at the start.
        better = usable & ((noisy and validation is None) | ~(merit <= so_far.best.merit))
        best = choose(better, latest, so_far.best)
        stride = (flat(params, dtype) - flat(last.params, dtype)) / sizes
        gain = _gain(*stop_gradient((slope, last.slope, stride)))
        if validation is None:  # a flat place below the best one is no summit
            behind = (best.value - value) / xp.maximum(abs(value), 1)
            gain = xp.where(behind > _CONVERGED_GAIN, np.inf, gain)
        gain = xp.where(usable & (not noisy) & (gain >= 0), gain, np.inf)
        gain = xp.where((validation is not None) & (number - best.number >= _PATIENCE), 0, gain)
        drift = jax.tree.map(_remembered, so_far.drift, (slope, slope @ slope))
        return Progress(at, latest, best, drift, gain)

    def turn(so_far: Progress, number: Array) -> tuple[Progress, tuple[Array, Array | None]]:
        def unless_stopped() -> Progress:
            return jax.tree.map(
                functools.partial(_either, stopped), so_far, advance(so_far, number)
            )

        stopped = so_far.gain < _STOPPING_GAIN
        so_far = cond(any_in_batch(~stopped), unless_stopped, lambda: so_far)
        kernel = moved(method.rules, start, so_far.latest.params)
        return so_far, (so_far.latest.value, getattr(kernel, "sigma", None))

    at = begin(method, start)
    unknown, no_slope = xp.full((), np.nan, dtype), xp.zeros_like(flat(at.params, dtype))
    first = Iterate(at.params, unknown, unknown, no_slope, number=xp.zeros((), np.int32))
    no_drift = no_slope, xp.zeros((), dtype)
    at_start = Progress(at, first, first, no_drift, gain=xp.full((), np.inf, dtype))
    numbers = xp.arange(num_steps + 1, dtype=np.int32)
    end, (values, sigmas) = scan(turn, at_start, numbers, num_steps + 1)
    settled = (noisy and num_steps >= _PATIENCE) & _only_noise(*end.drift)
    converged = (end.gain < _CONVERGED_GAIN) | settled
    kernel = moved(method.rules, start, end.best.params)
    return Ascent(
        kernel, end.best.params, end.best.value, end.best.merit, converged, values, sigmas
    )


def _gain(slope: Array, earlier: Array, stride: Array) -> Array:
    """What is left to climb on a parabola through two slopes. If they steepen, it has no top."""
    bend, length = (earlier - slope) @ stride, stride @ stride
    curvature = xp.minimum(bend / length, _MAX_CURVATURE)
    return xp.where(slope.any(), xp.where(bend > 0, slope @ slope / (2 * curvature), np.inf), 0)


def _either(flag: Array, chosen: Array, other: Array) -> Array:
    """`where`, but for random keys too, which NumPy cannot take."""
    if is_traced(flag):
        return jax.lax.select(flag, chosen, other)
    return chosen if flag else other


def _remembered(mean: Array, new: Array) -> Array:
    return _MEMORY * mean + (1 - _MEMORY) * new


def _only_noise(mean: Array, mean_square: Array) -> Array:
    """Whether the slope's running mean is within two standard errors of flat."""
    return mean @ mean < _STOPPING_GAIN + 4 * mean_square * (1 - _MEMORY) / (1 + _MEMORY)
