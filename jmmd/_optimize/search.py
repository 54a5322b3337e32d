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
_POLISHING_STEPS = 100  # Newton's, after an optimiser's
# The default numbers of steps: from a kernel, and from a scan by whether it is `ard`.
_KERNEL_STEPS = 100
_NEWTON_STEPS = {False: 30, True: 100}
_OPTIMIZER_STEPS = {False: 15, True: 40}


class Settings(NamedTuple):
    """The static part of an optimisation."""

    ard: bool
    rules: StepRules
    optimizer: Optimizer | None
    num_steps: int | None
    batch_size: int
    fresh_batches: bool  # whether the caller gave a key
    subsampled: bool = False  # whether a batch is less than all rows

    def for_rows(self, rows: int) -> "Settings":
        return self._replace(subsampled=rows > self.batch_size)

    @property
    def noisy(self) -> bool:
        """Whether each step sees other rows."""
        return self.subsampled and self.fresh_batches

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
    scan_sigmas: Array | None
    scan_values: Array | None  # the proxy at those


class _Climb(NamedTuple):
    """An `Optimum` whose kernel is still a vector of offsets from the base kernel."""

    offsets: Array
    value: Array
    merit: Array
    converged: Array
    values: Array
    sigmas: Array | MaybeNone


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
        ard=bool(ard),
        rules=rules_of(RBF(1.0) if kernel is None else check_is_kernel(kernel), trainable),
        optimizer=check_optimizer(optimizer),
        num_steps=None if num_steps is None else check_count(num_steps, "num_steps", 0),
        batch_size=BATCH_SIZE if batch_size is None else check_count(batch_size, "batch_size", 2),
        fresh_batches=key is not None,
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
    columns, dtype = samples[0].points.shape[1], samples[0].points.dtype
    method = Method(engine, options.rules, options.optimizer)
    hill = Hill(engine, options.rules, ranged=kernel is None)
    like = kernel or RBF(np.ones(columns if options.ard else (), dtype))
    # A network has no single peak, and validation stops short of one: there the steps have a slope.
    peaked = "add" not in options.rules and not validation
    peaked &= 0 < count_of(options.rules, like) <= _MOST_AT_A_PEAK
    # A peak's derivative does not depend on the way there, so the search for one takes none.
    steady: Callable[[PyTree], PyTree] = stop_gradient if peaked else unchanged
    if options.ard:  # padded columns are constant, so their bandwidths never move
        samples, validation = widened(samples), widened(validation)

    def drawn(key: Array, samples: Sequence[Sample]) -> Batch:
        if options.subsampled:
            sizes = (min(options.batch_size, capacity(engine, s)) for s in samples)
            shuffled = functools.partial(shuffle, engine)
            samples = list(map(shuffled, _random.split(key), samples, sizes))
        return batch_of(engine, samples, like)

    def batch_at(step: Array) -> Batch:
        return steady(drawn(_random.fold_in(steps_key, step), samples) if options.noisy else fixed)

    fixed = drawn(batch_key, samples)
    scan = None if kernel else scanned(engine, scan_key, samples, fixed, columns, options.ard)
    base: SomeKernel = scan.base if scan else kernel
    steady_base, steady_batch = steady((base, fixed))
    follows_peak = peaked and has_tracers((base, fixed))
    if scan and peaked and not options.noisy and options.optimizer is None:
        climb, peak = _by_newton(
            hill, options.steps(_NEWTON_STEPS[options.ard]), scan, steady_batch
        )
    else:
        starts = scan.starts if scan else xp.zeros((1, count_of(options.rules, base)), dtype)
        steps = options.steps(_OPTIMIZER_STEPS[options.ard] if scan else _KERNEL_STEPS)
        judges = drawn(batch_key, validation) if validation else None
        schedule = Schedule(batch_at, steps, options.noisy, judges)
        climb = _by_steps(method, steady_base, starts, schedule, steady_batch)
        if follows_peak or (peaked and not options.noisy):
            low = scan.low if scan else starts[0]  # only a scan's bandwidths have a range
            climb, peak = _polished(hill, options, climb, steady_base, steady_batch, low)

    offsets, value = climb.offsets, climb.value
    if follows_peak:
        moving = base, fixed
        if scan:
            moving = steady_base, _scaled(fixed, steady_base.sigma / base.sigma)
        # This adds 0, with the peak's derivative.
        offsets = offsets + (following(hill, peak.offsets, peak.free, *moving) - peak.offsets)
        value = proxy_on(engine, kernel_at(options.rules, base, offsets), fixed).value
    best: SomeKernel = kernel_at(options.rules, base, offsets)
    bandwidths = (climb.sigmas, scan.sigmas, scan.curve) if scan else (None, None, None)
    values, (sigmas, grid, curve) = stop_gradient((climb.values, bandwidths))
    if options.ard:  # without the padded columns
        best = best._replace(sigma=best.sigma[:columns])
        sigmas = sigmas[..., :columns]
    return Optimum(best, value, climb.merit, climb.converged, values, sigmas, grid, curve)


def _polished(
    hill: Hill, options: Settings, climb: _Climb, base: Kernel, batch: Batch, low: Array
) -> tuple[_Climb, Summit]:
    """The climb finished by Newton's steps, and their peak. A noisy one only needs the peak."""
    # Steps that the caller chose are only finished off if they came near the top.
    by_default = options.optimizer is None and options.num_steps is None
    wanted = climb.converged | by_default | options.noisy
    peak = summit(hill, _POLISHING_STEPS, base, batch, climb.offsets, low, wanted)
    polished = climb._replace(
        offsets=peak.offsets, value=peak.value, merit=peak.value, converged=peak.converged
    )
    return choose(wanted & (not options.noisy) & xp.isfinite(peak.value), polished, climb), peak


def _scaled(batch: Batch, factor: Array) -> Batch:
    """Scaled rows, in which a change of unit cancels before a flat peak can magnify rounding."""
    return Batch(
        batch.probe * factor, [side._replace(data=side.data * factor) for side in batch.rows]
    )


def _by_newton(hill: Hill, num_steps: int, scan: Scan, batch: Batch) -> tuple[_Climb, Summit]:
    """The best climb by Newton's steps from the starts of the scan, and its peak."""
    base = stop_gradient(scan.base)

    def climbed(start: tuple[Array, Array, Array]) -> Summit:
        offsets, height, rival = start
        peak = summit(hill, num_steps, base, batch, offsets, scan.low, rival)
        return peak._replace(values=xp.where(rival, peak.values, height))

    peaks = in_turn(climbed, (scan.starts, scan.heights, scan.rivals), STARTS)
    best = at(peaks, xp.argmax(xp.nan_to_num(peaks.value, nan=-np.inf)))
    sigmas = base.sigma * xp.exp(peaks.path.reshape(*peaks.values.shape, *base.sigma.shape))
    return _Climb(best.offsets, best.value, best.value, best.converged, peaks.values, sigmas), best


def _by_steps(
    method: Method, base: Kernel, starts: Array, schedule: Schedule, batch: Batch
) -> _Climb:
    """The best climb by the optimiser's steps from `starts`, which are offsets from `base`."""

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
    return _Climb(best.params, best.value, best.merit, best.converged, paths.values, paths.sigmas)
