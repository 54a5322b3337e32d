"""Where ascents start, on which rows, and which of them wins."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import at, in_turn, top, tracing, xp
from jmmd._checks import check_count, check_key
from jmmd._designs.selection import capacity, shuffle, subsample
from jmmd._devices import Engine
from jmmd._estimators.mmd import squared_mmd
from jmmd._formulas.family import shared_metric
from jmmd._formulas.interface import check_is_kernel
from jmmd._kernels.base import Kernel
from jmmd._kernels.radial import RBF
from jmmd._numerics import choose
from jmmd._optimize.ascent import Path, Schedule, ascend
from jmmd._optimize.parameters import Rules, rules_of
from jmmd._optimize.step import Batch, Method, batch_of, check_optimizer, score, widened
from jmmd._pytree import PyTree
from jmmd._samples.sample import Sample
from jmmd._scales import GRID_ROWS, Grid, bandwidths, column_scales, sorted_columns

BATCH_SIZE = 1024
_SCAN = Grid(32)
_STARTS = 2


class Settings(NamedTuple):
    """The static part of an optimisation."""

    ard: bool
    rules: Rules
    optimizer: Any
    num_steps: int
    batch_size: int
    fresh_batches: bool
    subsampled: bool = False  # whether a batch is less than all rows

    def for_rows(self, rows: int) -> "Settings":
        return self._replace(subsampled=rows > self.batch_size)


class Found(NamedTuple):
    """The best of the ascents."""

    kernel: Kernel
    value: Array
    merit: Array  # on the validation rows, if there were any
    converged: Array
    paths: Path  # of all starts
    scan: tuple[Any, Any]  # bandwidths and their proxies


def search_settings(
    key: Any,
    kernel: Kernel | None,
    ard: bool,
    optimizer: Any,
    num_steps: Any,
    batch_size: Any,
    trainable: PyTree = None,
) -> Settings:
    if key is not None:
        check_key(key)
    elif batch_size is not None:
        raise ValueError("Minibatches are random, so batch_size needs key=jax.random.key(seed).")
    steps = 100 if kernel is not None else 40 if ard else 15
    return Settings(
        bool(ard),
        rules_of(RBF(1.0) if kernel is None else check_is_kernel(kernel), trainable),
        check_optimizer(optimizer),
        steps if num_steps is None else check_count(num_steps, "num_steps", 0),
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
) -> Found:
    """Ascend from `kernel`, or from the peaks of a scan over RBF kernels if there is none."""
    scan_key, batch_key, steps_key = _random.split(key, 3)
    noisy, columns = options.subsampled and options.fresh_batches, samples[0].points.shape[1]
    method, dtype = Method(engine, options.rules, options.optimizer), samples[0].points.dtype
    like = kernel or RBF(np.ones(columns if options.ard else (), dtype))
    if options.ard:  # padded columns are constant, so their bandwidths never move
        samples, validation = widened(samples), widened(validation)

    def drawn(key: Array, samples: Sequence[Sample]) -> Batch:
        if options.subsampled:
            sizes = (min(options.batch_size, capacity(engine, s)) for s in samples)
            shuffled = functools.partial(shuffle, engine)
            samples = list(map(shuffled, _random.split(key), samples, sizes))
        return batch_of(method, samples, like)

    def proxy(kernel: Kernel) -> Array:
        return score(method, kernel, fixed).value

    fixed = drawn(batch_key, samples)
    schedule = Schedule(
        lambda step: drawn(_random.fold_in(steps_key, step), samples) if noisy else fixed,
        options.num_steps,
        noisy,
        drawn(batch_key, validation) if validation else None,
    )
    if kernel is None:
        starts, grid, curve = _scan(engine, scan_key, samples, proxy, options.ard)
    else:
        starts, grid, curve = jax.tree.map(lambda leaf: leaf[None], kernel), None, None
    number = _STARTS if kernel is None else 1
    paths = in_turn(lambda start: ascend(method, start, schedule, dtype), starts, number)
    if noisy and not validation:  # scores on different batches do not compare
        before, after = (in_turn(proxy, kernels, number) for kernels in (starts, paths.kernel))
        kernels, value = choose(after > before, (paths.kernel, after), (starts, before))
        paths = paths._replace(kernel=kernels, value=value, merit=value)
    if options.ard:
        paths = paths._replace(kernel=paths.kernel._replace(sigma=paths.kernel.sigma[:, :columns]))
        paths = paths._replace(sigmas=paths.sigmas[..., :columns])
    best = at(paths, xp.argmax(xp.nan_to_num(paths.merit, nan=-np.inf)))
    return Found(best.kernel, best.value, best.merit, best.converged, paths, (grid, curve))


def held_out_mmd2(
    engine: Engine, samples: Sequence[Sample], kernel: Kernel, options: Settings
) -> Array:
    """The unbiased MMD². For a few rows, the ascent's program gives it sooner than a new one."""
    few = capacity(engine, *samples) <= 2 * BATCH_SIZE and not tracing()
    if not (few and shared_metric(kernel)):
        return squared_mmd(engine, samples[0], samples[1], kernel, True)
    method = Method(engine, options.rules, None)
    return score(method, kernel, batch_of(method, samples, kernel)).mmd2


def _scan(
    engine: Engine, key: Array, samples: Sequence[Sample], proxy: Any, ard: bool
) -> tuple[Kernel, Array, Array]:
    """The best local maxima of the proxy, from the nearest neighbours to the farthest rows."""
    x, y = samples
    rows = subsample(engine, key, [x, y], GRID_ROWS)
    size, scale = rows.mask.sum(), xp.ones((), x.points.dtype)
    if ard:
        _, scale = column_scales(engine, sorted_columns(rows), size, [x, y])
    rows, x, y = (s._replace(points=s.points / scale) for s in (rows, x, y))
    grid = bandwidths(engine, _SCAN, rows, [x, y], xp.minimum(4 / size, 0.05))
    kernels = RBF(grid[:, None] * scale if ard else grid)
    curve = in_turn(proxy, kernels, _SCAN.size)
    edged = xp.pad(curve, 1, constant_values=-np.inf)
    peaks = (curve >= edged[:-2]) & (curve >= edged[2:])
    heights = xp.nan_to_num(curve)
    chosen = top(heights + peaks * (xp.ptp(heights) + 1), _STARTS)
    if ard:  # a change in a few features may leave no peak, so also start from a middling width
        chosen = xp.append(chosen[:-1], xp.abs(xp.log(6 * grid / grid[-1])).argmin())
    return at(kernels, chosen), grid, curve
