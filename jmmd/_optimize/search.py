"""Where ascents start, on which rows, and which of them wins."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import at, in_turn, stop_gradient, xp
from jmmd._checks import check_count, check_key
from jmmd._designs.selection import capacity, shuffle
from jmmd._devices import Engine
from jmmd._formulas.interface import check_is_kernel
from jmmd._formulas.plans import unchanged
from jmmd._kernels.base import Kernel
from jmmd._kernels.radial import RBF
from jmmd._numerics import choose
from jmmd._optimize.ascent import Ascent, Schedule, ascend
from jmmd._optimize.parameters import StepRules, count_of, rules_of
from jmmd._optimize.peak import Hill, Summit, following, kernel_at, offsets_of, summit
from jmmd._optimize.scan import STARTS, Scan, scanned
from jmmd._optimize.step import (
    Batch,
    Method,
    Optimizer,
    batch_of,
    check_optimizer,
    proxy_on,
    widened,
)
from jmmd._pytree import has_tracers
from jmmd._samples.sample import Sample
from jmmd._types import MaybeNone, PyTree, SomeKernel

BATCH_SIZE = 1024
_MOST_AT_A_PEAK = 1024  # parameters, whose curvature is a matrix
_POLISHING_STEPS = 100


class Settings(NamedTuple):
    """The static part of an optimisation."""

    ard: bool
    rules: StepRules
    optimizer: Optimizer | None
    num_steps: int | None
    batch_size: int
    fresh_batches: bool
    subsampled: bool = False  # whether a batch is less than all rows

    def for_rows(self, rows: int) -> "Settings":
        return self._replace(subsampled=rows > self.batch_size)

    def steps(self, default: int) -> int:
        return default if self.num_steps is None else self.num_steps


class Optimum(NamedTuple):
    """The best of the ascents."""

    kernel: SomeKernel
    value: Array
    merit: Array  # on the validation rows, if there were any
    converged: Array
    values: Array  # of each start, after each step
    sigmas: Array | MaybeNone  # the bandwidths there, if the starts came from a scan
    scan: tuple[Array | None, Array | None] = (None, None)  # bandwidths and their proxies


def search_settings(
    key: Array | None,
    kernel: Kernel | None,
    ard: bool,
    optimizer: Optimizer | None,
    num_steps: int | None,
    batch_size: int | None,
    trainable: PyTree = None,
) -> Settings:
    """The settings of an optimisation, from the caller's checked options."""
    if key is not None:
        check_key(key)
    elif batch_size is not None:
        raise ValueError("Minibatches are random, so batch_size needs key=jax.random.key(seed).")
    return Settings(
        bool(ard),
        rules_of(RBF(1.0) if kernel is None else check_is_kernel(kernel), trainable),
        check_optimizer(optimizer),
        None if num_steps is None else check_count(num_steps, "num_steps", 0),
        BATCH_SIZE if batch_size is None else check_count(batch_size, "batch_size", 2),
        key is not None,
    )


def learn(
    engine: Engine,
    key: Array,
    samples: Sequence[Sample],
    kernel: Kernel | None,
    options: Settings,
    validation: Sequence[Sample] = (),
) -> Optimum:
    """Climb from `kernel`, or from the peaks of a scan over RBF kernels if there is none."""
    scan_key, batch_key, steps_key = _random.split(key, 3)
    noisy, columns = options.subsampled and options.fresh_batches, samples[0].points.shape[1]
    method, dtype = Method(engine, options.rules, options.optimizer), samples[0].points.dtype
    like = kernel or RBF(np.ones(columns if options.ard else (), dtype))
    # A network has no single peak, and validation stops short of one: there the steps have a slope.
    peaked = "add" not in options.rules and not validation
    peaked &= 0 < count_of(options.rules, like) <= _MOST_AT_A_PEAK
    steady: Callable[[PyTree], PyTree] = stop_gradient if peaked else unchanged
    if options.ard:  # padded columns are constant, so their bandwidths never move
        samples, validation = widened(samples), widened(validation)

    def drawn(key: Array, samples: Sequence[Sample]) -> Batch:
        if options.subsampled:
            sizes = (min(options.batch_size, capacity(engine, s)) for s in samples)
            shuffled = functools.partial(shuffle, engine)
            samples = list(map(shuffled, _random.split(key), samples, sizes))
        return batch_of(method, samples, like)

    def batch_at(step: Array) -> Batch:
        return steady(drawn(_random.fold_in(steps_key, step), samples) if noisy else fixed)

    fixed, hill = drawn(batch_key, samples), Hill(engine, options.rules, kernel is None)
    scan = None if kernel else scanned(method, scan_key, samples, fixed, columns, options.ard)
    base: SomeKernel = scan.base if scan else kernel
    starts = scan.starts if scan else xp.zeros((1, count_of(options.rules, base)), dtype)
    low, (still, batch) = scan.low if scan else starts[0], steady((base, fixed))
    needs_slope = has_tracers((base, fixed))
    if scan and peaked and not noisy and options.optimizer is None:
        climb, peak = _by_newton(hill, options.steps(100 if options.ard else 30), scan, batch)
    else:
        steps = options.steps(100 if kernel else 40 if options.ard else 15)
        schedule = Schedule(
            batch_at, steps, noisy, drawn(batch_key, validation) if validation else None
        )
        climb = _by_steps(method, still, starts, schedule, batch)
        if peaked and (needs_slope or not noisy):
            # Steps that the caller chose are only finished off if they came near the top.
            ours = options.optimizer is None and options.num_steps is None
            wanted = climb.converged | ours | noisy
            peak = summit(hill, _POLISHING_STEPS, still, batch, climb.kernel, low, wanted)
            polished = climb._replace(
                kernel=peak.offsets, value=peak.value, merit=peak.value, converged=peak.converged
            )
            climb = choose(wanted & (not noisy) & xp.isfinite(peak.value), polished, climb)
    offsets, value = climb.kernel, climb.value
    if peaked and needs_slope:
        moving = (still, _scaled(fixed, still.sigma / base.sigma)) if scan else (base, fixed)
        offsets = offsets + (following(hill, peak.offsets, peak.free, *moving) - peak.offsets)
        value = proxy_on(method.engine, kernel_at(options.rules, base, offsets), fixed).value
    best: SomeKernel = kernel_at(options.rules, base, offsets)
    if options.ard:
        best = best._replace(sigma=best.sigma[:columns])
    history = stop_gradient(
        (climb.values, scan and climb.sigmas, (scan.sigmas, scan.curve) if scan else (None, None))
    )
    values, sigmas, curve = history
    sigmas = sigmas[..., :columns] if options.ard else sigmas
    return Optimum(best, value, climb.merit, climb.converged, values, sigmas, curve)


def _scaled(batch: Batch, factor: Array) -> Batch:
    """A change of unit then cancels in the rows, before a flat peak can magnify its rounding."""
    return Batch(
        batch.probe * factor, [side._replace(data=side.data * factor) for side in batch.rows]
    )


def _by_newton(hill: Hill, num_steps: int, scan: Scan, batch: Batch) -> tuple[Optimum, Summit]:
    """Climb from each start of the scan. The result's `kernel` holds offsets from the base."""
    base = stop_gradient(scan.base)

    def climbed(start: tuple[Array, Array, Array]) -> Summit:
        offsets, height, rival = start
        peak = summit(hill, num_steps, base, batch, offsets, scan.low, rival)
        return peak._replace(values=xp.where(rival, peak.values, height))

    peaks = in_turn(climbed, (scan.starts, scan.heights, scan.rivals), STARTS)
    best = at(peaks, xp.argmax(xp.nan_to_num(peaks.value, nan=-np.inf)))
    sigmas = base.sigma * xp.exp(peaks.path.reshape(*peaks.values.shape, *base.sigma.shape))
    return Optimum(best.offsets, best.value, best.value, best.converged, peaks.values, sigmas), best


def _by_steps(
    method: Method, base: Kernel, starts: Array, schedule: Schedule, batch: Batch
) -> Optimum:
    """Climb from each start by the optimiser. The result's `kernel` holds offsets from the base."""

    def climbed(offsets: Array) -> Ascent:
        start = kernel_at(method.rules, base, offsets)
        path = ascend(method, start, schedule, starts.dtype)
        end = offsets + offsets_of(method.rules, start, path.params, starts.dtype)
        if schedule.noisy and schedule.validation is None:  # the steps' proxies do not compare
            before, after = (
                proxy_on(method.engine, kernel, batch).value for kernel in (start, path.kernel)
            )
            end, value = choose(after > before, (end, after), (offsets, before))
            path = path._replace(value=value, merit=value)
        return path._replace(kernel=None, params=end)  # type: ignore[arg-type]

    paths = in_turn(climbed, starts, len(starts))
    best = at(paths, xp.argmax(xp.nan_to_num(paths.merit, nan=-np.inf)))
    return Optimum(best.params, best.value, best.merit, best.converged, paths.values, paths.sigmas)
