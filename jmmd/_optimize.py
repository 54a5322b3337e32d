"""Learning a kernel by gradient ascent on the power proxy."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jmmd._engine.compiled import compiled
from jmmd._engine.devices import Engine, combine, num_devices
from jmmd._engine.selection import capacity, shuffle, subsample
from jmmd._kernels.base import Kernel, is_kernel, prepare, prepare_family
from jmmd._kernels.radial import RBF
from jmmd._pytree import Frozen, PyTree, is_float
from jmmd._samples import Sample, SampleLike, check_count, check_key
from jmmd._scales import (
    QUANTILE_ROWS,
    column_scales,
    distance_quantiles,
    fixed_order,
    sorted_columns,
)
from jmmd._variance import proxy

BATCH_SIZE = 1024
_SCAN_POINTS = 32
_STARTS = 2
_RATES = {"scale": 0.1, "guess": 0.05, "add": 0.003}  # Adam's, by how a parameter moves


class History(Frozen):
    """The optimiser's path. The last three fields are `None` for `optimize_kernel`.

    Attributes:
        power_proxy: `(starts, num_steps + 1)`: at each start and after each step, on that step's
            batch.
        sigma: The bandwidths there, with a last axis of features if `ard`.
        scan_sigma: The bandwidths that were scanned for starts; with `ard`, as multiples of each
            column's spread.
        scan_power_proxy: The proxy at those.
    """

    power_proxy: Array
    sigma: Array | None = None
    scan_sigma: Array | None = None
    scan_power_proxy: Array | None = None


class Optimization(Frozen):
    """A learned kernel.

    Attributes:
        kernel: The best kernel found.
        power_proxy: Its proxy on the rows it was learned from, or on one batch of them. This is
            optimistic: use `tuned_test` for a p-value.
        history: A `History`.
    """

    kernel: Any
    power_proxy: Array
    history: History


class Settings(NamedTuple):
    """The static part of an optimisation."""

    ard: bool
    optimizer: Any
    num_steps: int | None
    batch_size: int
    subsampled: bool  # whether a batch is less than all rows
    fresh_batches: bool


def optimize_bandwidth(
    x: SampleLike,
    y: SampleLike,
    *,
    ard: bool = False,
    optimizer: Any = None,
    num_steps: int | None = None,
    batch_size: int | None = None,
    key: Array | None = None,
    engine: Engine | None = None,
) -> Optimization:
    """The RBF kernel that tells two samples apart best.

    It scans sigma across the data's own distances, then climbs `power_proxy` in log sigma from the
    best peaks. The result scales with the data's unit. Do not test on the same rows: `tuned_test`
    splits them for you.

    Args:
        x: Rows or a `Sample`.
        y: Likewise.
        ard: Learn one sigma per feature. The result then scales with each column's unit.
        optimizer: Any optax optimiser. It sees log(sigma / start). The default is Adam.
        num_steps: Steps from each start: by default 15, or 40 with `ard`.
        batch_size: Rows per side in each step, 1024 by default. Giving it needs a `key`.
        key: Draws a fresh minibatch for each step, if a sample is larger than a batch. With no key,
            all steps use one batch, in the fixed order of `jax.random.key(0)`.
        engine: How the sums are run.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 200))
        >>> bool(jmmd.optimize_bandwidth(x, 2 * y).power_proxy > 3)
        True
    """
    _, (x, y) = prepare_family([], {"x": x, "y": y}, min_rows=2)
    rows = max(len(x.points), len(y.points))
    options = settings(rows, key, ard, optimizer, num_steps, batch_size)
    return _learn(engine, fixed_order() if key is None else key, x, y, None, options=options)


def optimize_kernel(
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel,
    *,
    optimizer: Any = None,
    num_steps: int | None = None,
    batch_size: int | None = None,
    key: Array | None = None,
    engine: Engine | None = None,
) -> Optimization:
    """Climb `power_proxy` from `kernel`, in all its parameters, for 100 steps by default.

    Bandwidths, weights and the like move on a log scale, so they stay positive; so does a
    parameter of your own kernel if it starts as a positive number or vector. `Deep.params` move
    freely. Landmarks and random frequencies stay. The ascent is local, so start sigma near the
    data's distances. A step that gives NaN is never the result. The options are those of
    `optimize_bandwidth`.
    """
    start, (x, y) = prepare(kernel, {"x": x, "y": y}, min_rows=2)
    rows = max(len(x.points), len(y.points))
    options = settings(rows, key, False, optimizer, num_steps, batch_size)
    found = _learn(engine, fixed_order() if key is None else key, x, y, start, options=options)
    return found._replace(kernel=with_fixed_parts(found.kernel, kernel))


def settings(
    rows: int, key: Any, ard: bool, optimizer: Any, num_steps: Any, batch_size: Any
) -> Settings:
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be like optax.adam(0.1), but is {optimizer!r:.80}.")
    if key is not None:
        check_key(key)
    elif batch_size is not None:
        raise ValueError("Minibatches are random, so batch_size needs key=jax.random.key(seed).")
    num_steps = None if num_steps is None else check_count(num_steps, "num_steps", 0)
    size = BATCH_SIZE if batch_size is None else check_count(batch_size, "batch_size", 2)
    return Settings(bool(ard), optimizer, num_steps, size, rows > size, key is not None)


def with_fixed_parts(learned: Kernel, original: Kernel) -> Kernel:
    """Put back what is not learned, since the core saw landmarks centred with the rows."""
    return jax.tree.map(
        lambda rule, new, old: old if rule == "none" else new, _rules(original), learned, original
    )


def learn(
    engine: Engine, key: Array, x: Sample, y: Sample, kernel: Kernel | None, options: Settings
) -> Optimization:
    """Ascend from `kernel`, or from the peaks of a scan over RBF kernels if there is none."""
    scan_key, batch_key, steps_key = jax.random.split(key, 3)

    def batch(key: Array) -> list[Sample]:
        if not options.subsampled:
            return [x, y]
        pairs = zip(jax.random.split(key), (x, y), strict=True)
        return [
            shuffle(engine, k, s, min(options.batch_size, capacity(engine, s))) for k, s in pairs
        ]

    fixed = batch(batch_key)
    score = functools.partial(proxy, engine, *fixed)
    noisy = options.subsampled and options.fresh_batches

    def objective(kernel: Kernel, step: Array) -> Array:
        rows = batch(jax.random.fold_in(steps_key, step)) if noisy else fixed
        return proxy(engine, *rows, kernel)

    if kernel is None:
        starts, grid, curve = _scan(engine, scan_key, x, y, score, options.ard)
    else:
        starts, grid, curve = jax.tree.map(lambda leaf: leaf[None], kernel), None, None
    default_steps = 100 if kernel is not None else 40 if options.ard else 15
    steps = default_steps if options.num_steps is None else options.num_steps
    ascend = functools.partial(
        _ascend, engine, objective, options.optimizer, steps, noisy, x.points.dtype
    )
    number = 1 if kernel is not None else _STARTS
    ends, scores, path, sigmas = _each(ascend, starts, number)
    if noisy:  # scores on different batches do not compare
        ends = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), starts, ends)
        scores = _each(score, ends, 2 * number)
    best = jnp.argmax(jnp.nan_to_num(scores, nan=-jnp.inf))
    history = History(path, sigmas if kernel is None else None, grid, curve)
    return Optimization(jax.tree.map(lambda leaf: leaf[best], ends), scores[best], history)


_learn = compiled(learn)


def _scan(
    engine: Engine, key: Array, x: Sample, y: Sample, score: Callable[[Kernel], Array], ard: bool
) -> tuple[Kernel, Array, Array]:
    """The best local maxima of the proxy, from the nearest neighbours to the farthest rows."""
    rows = subsample(engine, key, [x, y], QUANTILE_ROWS)
    size, scale = rows.mask.sum(), jnp.ones((), x.points.dtype)
    if ard:
        _, scale = column_scales(engine, sorted_columns(rows), size, [x, y])
    rows, x, y = (s._replace(points=s.points / scale) for s in (rows, x, y))
    near, far = distance_quantiles(engine, rows, [x, y], [jnp.minimum(4 / size, 0.05), 0.95])
    grid = near / 2 * (4 * far / near) ** jnp.linspace(0, 1, _SCAN_POINTS, dtype=near.dtype)
    kernels = RBF(jax.vmap(jnp.multiply, (0, None))(grid, scale))
    curve = jax.lax.map(score, kernels)
    edged = jnp.pad(curve, 1, constant_values=-jnp.inf)
    peaks = (curve >= edged[:-2]) & (curve >= edged[2:])
    heights = jnp.nan_to_num(curve)
    chosen = jax.lax.top_k(heights + peaks * (jnp.ptp(heights) + 1), _STARTS)[1]
    if ard:  # a change in a few features may leave no peak, so also start from a middling width
        chosen = chosen.at[-1].set(jnp.abs(jnp.log(grid / (far / 3))).argmin())
    return RBF(kernels.sigma[chosen]), grid, curve


def _ascend(
    engine: Engine,
    objective: Callable[[Kernel, Array], Array],
    optimizer: Any,
    num_steps: int,
    noisy: bool,
    dtype: Any,
    start: Kernel,
) -> tuple[Kernel, Array, Array, Any]:
    """The best finite iterate, or the last if the objective is noisy; its value; and the path."""
    rules = _rules(start)
    origin = jax.tree.map(
        lambda r, leaf: None if r == "none" else jnp.zeros_like(leaf), rules, start
    )
    if optimizer is None:
        optimizer = _default_optimizer(rules, origin, num_steps)
    optimizer = optax.with_extra_args_support(optimizer)

    def moved(offsets: PyTree) -> Kernel:
        return jax.tree.map(_move, rules, start, offsets)

    def step(carry: Any, index: Array) -> tuple[Any, Any]:
        offsets, state, best, best_value = carry

        def loss(offsets: PyTree) -> Array:
            return -objective(moved(offsets), index)

        value, gradient = _value_and_grad(loss, offsets)
        gradient = jax.tree.map(lambda g: combine(engine, g) / num_devices(engine), gradient)
        usable = _finite((value, moved(offsets))) & moved(offsets)._valid()
        better = usable & (noisy | ~(-value <= best_value))
        best, best_value = _choose(better, (offsets, -value), (best, best_value))
        updates, new_state = optimizer.update(
            gradient, state, offsets, value=value, grad=gradient, value_fn=loss
        )
        proposal = optax.apply_updates(offsets, updates), new_state
        record = -value, getattr(moved(offsets), "sigma", None)
        return (
            *_choose(_finite(proposal[0]), proposal, (offsets, state)),
            best,
            best_value,
        ), record

    first = origin, optimizer.init(origin), origin, jnp.full((), jnp.nan, dtype)
    (_, _, best, value), (path, sigmas) = jax.lax.scan(step, first, jnp.arange(num_steps + 1))
    return moved(best), value, path, sigmas


def _value_and_grad(loss: Callable[[PyTree], Array], at: PyTree) -> tuple[Array, PyTree]:
    """For a single number, forward mode is quicker to compile and to run."""
    if [leaf.size for leaf in jax.tree.leaves(at)] != [1]:
        return jax.value_and_grad(loss)(at)
    value, slope = jax.jvp(loss, (at,), (jax.tree.map(jnp.ones_like, at),))
    return value, jax.tree.map(lambda leaf: jnp.full_like(leaf, slope), at)


def _default_optimizer(rules: Kernel, origin: PyTree, num_steps: int) -> Any:
    rates = jax.tree.map(lambda rule, _: _RATES.get(rule), rules, origin)
    return optax.chain(
        optax.adam(optax.cosine_decay_schedule(1.0, num_steps + 1, alpha=0.05)),
        optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, rates)),
    )


def _rules(kernel: Kernel) -> Kernel:
    """The kernel's tree, with each leaf replaced by the name of the way it moves."""

    def rule(named: str, leaf: Any) -> Any:
        if is_kernel(leaf):
            return _rules(leaf)
        return named if is_float(leaf) else "none"

    return kernel._replace(
        **{
            name: jax.tree.map(
                functools.partial(rule, metadata.get("step", "guess")), value, is_leaf=is_kernel
            )
            for name, value, metadata in kernel._fields()
        }
    )


def _move(rule: str, start: Array, offset: Array) -> Array:
    if rule == "none":
        return start
    if rule == "scale":
        return start * jnp.exp(offset)
    positive = rule == "guess" and start.ndim <= 1 and jnp.all(start > 0)
    return jnp.where(positive, start * jnp.exp(jnp.where(positive, offset, 0)), start + offset)


def _each(function: Callable[[Kernel], PyTree], kernels: Kernel, number: int) -> PyTree:
    """Map over stacked kernels, which may have no leaves. On a CPU this beats `vmap`."""
    return jax.lax.scan(lambda _, kernel: (None, function(kernel)), None, kernels, number)[1]


def _finite(tree: PyTree) -> Any:
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]))


def _choose(flag: Array, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, other)
