"""The exact top of a hill in a few parameters, and how it moves with the rows.

Parameters are one vector of offsets from a base kernel, in the scales of `parameters`. A peak is
where the proxy's slope in them is 0, so it moves by the slope's change over the curvature, whatever
path led there. Every hill is given a top: either the offsets have a range, or a weak spring pulls
them to 0.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jmmd._arrays import jax_settings, stage, stop_gradient, while_loop, xp
from jmmd._devices import Engine
from jmmd._engine.choose import skipped_if
from jmmd._formulas.plans import unchanged
from jmmd._kernels.base import Kernel
from jmmd._numerics import choose, with_gradient_if
from jmmd._optimize.parameters import StepRules, flat, moved, parameters, step_units, unflat
from jmmd._optimize.step import Batch, mean_over_devices, proxy_on
from jmmd._types import Flag, PyTree

WIDEST = 32.0  # the end of a bandwidth's range, in its base
_SPRING = 3e-4  # in proxy, at an offset of 1
_WIDE = 0.25  # the (base / sigma)² under which steps are even in that, and not in its log
_FIRST_CURVATURE = 0.3  # a guess, as a share of the proxy
_NOISE = 1e-5  # of the proxy: a step that loses less is no worse
_CONVERGED_GAIN = 2e-4  # of the proxy


class Hill(NamedTuple):
    """The static part of a search for a peak."""

    engine: Engine
    rules: StepRules
    ranged: bool  # whether the offsets are bandwidths' logs, and have a range


class Summit(NamedTuple):
    """Where a search for a peak ended, and its way there."""

    offsets: Array
    value: Array  # its proxy
    converged: Array
    free: Array  # which offsets are not held by an end of their range
    values: Array  # at the start and after each step; the last repeats
    path: Array  # the offsets at the same points


class _Search(NamedTuple):
    place: Array  # the offsets, or `_placed` of them if they have a range
    height: Array  # what is climbed; see `_height`
    value: Array  # the proxy
    slope: Array
    curvature: Array  # an estimate, which is always positive definite
    radius: Array  # the longest step that is trusted
    step: Array  # the next
    gain: Array  # that it promises, as a share of the proxy
    steps: Array
    values: Array
    path: Array


def kernel_at(rules: StepRules, base: Kernel, offsets: Array) -> Kernel:
    """The kernel at these offsets from the base."""
    origin = parameters(rules, base)
    return moved(rules, base, unflat(flat(origin, offsets.dtype) + offsets, origin))


def offsets_of(rules: StepRules, base: Kernel, params: PyTree, dtype: DTypeLike) -> Array:
    """The inverse of `kernel_at`, from the optimiser's parameters."""
    return flat(params, dtype) - flat(parameters(rules, base), dtype)


def summit(
    hill: Hill, num_steps: int, base: Kernel, batch: Batch, start: Array, low: Array, wanted: Flag
) -> Summit:
    """Newton's steps, with the curvature from the slopes so far, as in BFGS.

    `low` is the lower end of the range. Unless `wanted` there is no step, and the value is NaN.
    """
    base, batch, start, low = stop_gradient((base, batch, start, low))
    dtype = start.dtype
    # With wide bandwidths the proxy is linear in 1 / sigma², so one such step reaches the end.
    placed, offsets_at = (_placed, _offsets_at) if hill.ranged else (unchanged, unchanged)
    ends: PyTree = (low, xp.full_like(low, np.log(WIDEST))) if hill.ranged else (-np.inf, np.inf)
    lowest, highest = map(placed, ends)
    resolved = 1e-9 if dtype == np.float32 else 1e-16  # the gain that slopes can still tell

    def goes_on(at: _Search) -> Array:
        return wanted & (at.steps <= num_steps) & (at.gain > resolved) & (at.radius > resolved**0.5)

    def held(place: Array, direction: Array) -> Array:
        return ((place <= lowest) & (direction < 0)) | ((place >= highest) & (direction > 0))

    def advance(at: _Search) -> _Search:
        place = xp.clip(at.place + at.step, lowest, highest)
        first = at.steps == 0
        # Under `vmap` the loop goes on until all have finished.
        rows = batch._replace(rows=[skipped_if(~goes_on(at), side) for side in batch.rows])
        height, value, slope = _height_and_slope(hill, place, base, rows)
        size = xp.maximum(abs(height), 1)
        stride = place - at.place
        finite = xp.isfinite(height) & xp.isfinite(slope).all()
        guess = _FIRST_CURVATURE * size * xp.eye(len(place), dtype=dtype)
        learned = _updated(at.curvature, stride, at.slope - slope)
        curvature = xp.where(
            first, guess, choose(xp.isfinite(learned).all(), learned, at.curvature)
        )
        better = first | (finite & (height >= at.height - _NOISE * size))
        radius = xp.where(better, xp.minimum(2 * at.radius, 1), abs(stride).max() / 2)
        tried, before = (place, height, value, slope), (at.place, at.height, at.value, at.slope)
        place, height, value, slope = choose(better, tried, before)

        # An offset stays at an end of its range if the slope, or the step, would take it past.

        stays = held(place, slope)
        step = _solved(curvature, slope, stays | held(place, _solved(curvature, slope, stays)))
        gain = step @ slope / (2 * xp.maximum(abs(height), 1))
        step = step * xp.minimum(radius / abs(step).max(), 1)
        later = xp.arange(num_steps + 1) >= at.steps
        values, path = choose(later, (value, offsets_at(place)[None]), (at.values, at.path))
        return _Search(
            place, height, value, slope, curvature, radius, step, gain, at.steps + 1, values, path
        )

    place, unknown = xp.clip(placed(start), lowest, highest), xp.full((), np.nan, dtype)
    before_any_step = _Search(
        place=place,
        height=unknown,
        value=unknown,
        slope=xp.zeros_like(place),
        curvature=xp.eye(len(place), dtype=dtype),
        radius=xp.ones((), dtype),
        step=xp.zeros_like(place),
        gain=xp.full((), np.inf, dtype),
        steps=xp.zeros((), np.int32),
        values=xp.full(num_steps + 1, unknown),
        path=xp.tile(start, (num_steps + 1, 1)),
    )
    end = while_loop(goes_on, advance, before_any_step)
    # The last step is too short to need trying, and gives the peak another digit or two.
    place = xp.clip(end.place + xp.where(end.gain <= resolved, end.step, 0), lowest, highest)
    free = (lowest < place) & (place < highest)
    offsets = xp.where(free, offsets_at(place), xp.where(place <= lowest, ends[0], ends[1]))
    converged = (end.gain < _CONVERGED_GAIN) & (end.steps > 1) | (end.gain <= resolved)
    return Summit(offsets, end.value, converged, free, end.values, end.path)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def following(hill: Hill, offsets: Array, free: Array, base: Kernel, batch: Batch) -> Array:
    """The offsets of a peak, with its derivative in the base and the rows."""
    return offsets


@following.defjvp
def _following_jvp(
    hill: Hill, primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[Array, Array]:
    """The implicit function theorem, for a slope that stays 0."""
    _, free, base, batch = primals
    _, _, base_tangent, batch_tangent = tangents
    offsets = following(hill, *primals)

    def slope(offsets: Array, base: Kernel, batch: Batch) -> tuple[Array, Array]:
        gradient, value = jax.grad(functools.partial(_height, hill), has_aux=True)(
            offsets, base, batch
        )
        return free * mean_over_devices(hill.engine, gradient), value

    def bend(direction: Array) -> Array:
        return -jax.jvp(lambda at: slope(at, base, batch)[0], [offsets], [free * direction])[1]

    with jax_settings(hill.engine.precision):
        identity = jnp.eye(len(offsets), dtype=offsets.dtype)
        curvature = jax.lax.map(bend, identity)
        moves = free.any() & jnp.isfinite(curvature).all()
        curvature = jnp.nan_to_num(curvature)
        _, pushed, value = jax.jvp(
            lambda *inputs: slope(offsets, *with_gradient_if(moves, inputs)),
            (base, batch),
            (base_tangent, batch_tangent),
            has_aux=True,
        )
        # Directions that are flat to within rounding stay where they are.
        sizes, directions = jnp.linalg.eigh(stop_gradient(curvature))
        least = 30 * np.finfo(offsets.dtype).eps * jnp.maximum(abs(stop_gradient(value)), 1)
        curved = (directions * (sizes > least)) @ directions.T
        solvable = curvature + (1 + 2 * abs(sizes).max()) * (identity - curved)
        return offsets, jnp.where(moves & free, curved @ jnp.linalg.inv(solvable) @ pushed, 0)


@functools.partial(stage, static=1)
def _height_and_slope(hill: Hill, place: Array, base: Kernel, batch: Batch) -> tuple[Array, ...]:
    """What is climbed, the proxy and the slope. On concrete rows, nothing else is compiled."""

    def height_at(place: Array) -> tuple[Array, Array]:
        return _height(hill, _offsets_at(place) if hill.ranged else place, base, batch)

    (height, value), slope = jax.value_and_grad(height_at, has_aux=True)(place)
    return height, value, mean_over_devices(hill.engine, slope)


def _height(hill: Hill, offsets: Array, base: Kernel, batch: Batch) -> tuple[Array, Array]:
    """What is climbed, and the proxy itself."""
    proxy = proxy_on(hill.engine, kernel_at(hill.rules, base, offsets), batch)
    if hill.ranged:
        return proxy.smooth, proxy.value
    sizes = step_units(hill.rules, base, parameters(hill.rules, base), offsets.dtype)
    return proxy.smooth - _SPRING * xp.sum((offsets / sizes) ** 2), proxy.value


def _placed(offsets: Array) -> Array:
    """A coordinate that follows log(sigma) for narrow kernels, and -1 / sigma² for wide ones."""
    return -xp.logaddexp(-2 * offsets, np.log(_WIDE).item()) / 2 + np.log(_WIDE).item() / 2


def _offsets_at(place: Array) -> Array:
    """The inverse of `_placed`."""
    return -xp.log(_WIDE * xp.expm1(-2 * place)) / 2


def _updated(curvature: Array, stride: Array, fall: Array) -> Array:
    """BFGS, with Powell's damping: where the slope falls too little, the curvature only shrinks."""
    expected = curvature @ stride
    bend, seen = stride @ expected, stride @ fall
    share = xp.where(seen < 0.2 * bend, 0.8 * bend / (bend - seen), 1)
    fall = share * fall + (1 - share) * expected
    return curvature + xp.outer(fall, fall) / (stride @ fall) - xp.outer(expected, expected) / bend


def _solved(curvature: Array, slope: Array, stays: Array) -> Array:
    """Newton's step, which is 0 in each offset that `stays`."""
    if len(slope) == 1:
        return ~stays * slope / curvature[0]
    decoupled = xp.where(stays | stays[:, None], xp.eye(len(slope), dtype=slope.dtype), curvature)
    return xp.linalg.solve(decoupled, ~stays * slope)
