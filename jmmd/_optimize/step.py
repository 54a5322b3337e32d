"""One step up the power proxy, for any kernel and any optax optimiser."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jmmd._arrays import all_finite, stage
from jmmd._devices import Engine, combine, num_devices
from jmmd._engine.choose import bind, frame_of, padded_for_sums
from jmmd._engine.gram import rows_of
from jmmd._estimators.variance import Proxy, proxy
from jmmd._formulas.family import shared_metric
from jmmd._formulas.plans import Frame
from jmmd._kernels.base import Kernel
from jmmd._numerics import choose
from jmmd._optimize.parameters import StepRules, by_rule, moved, on_log_scale, parameters
from jmmd._samples import Sample
from jmmd._samples.buckets import extended, padded_width
from jmmd._samples.rows import Rows
from jmmd._types import PyTree, Real

_RATES = {"scale": 0.1, "guess": 0.05, "add": 0.003}  # Adam's, by how a parameter moves
_LONGEST_STEP = 1.0  # on a log scale
_CEILING = 100.0  # the loss is this less the proxy, up to half of it


class Optimizer(Protocol):
    """An optax optimiser. optax itself is imported only once one is needed."""

    @property
    def init(self) -> Callable[..., PyTree]: ...

    @property
    def update(self) -> Callable[..., tuple[PyTree, PyTree]]: ...


class Method(NamedTuple):
    """The static part of a step."""

    engine: Engine
    rules: StepRules
    optimizer: Optimizer | None


class Position(NamedTuple):
    """Where an optimiser is."""

    params: PyTree
    state: PyTree  # the optimiser's


class Batch(NamedTuple):
    """Rows of x and y, in a form whose shape says little about their number."""

    probe: Array
    rows: list[Rows]


def check_optimizer(optimizer: Optimizer | None) -> Optimizer | None:
    """The argument, once it is known to be None or like an optax optimiser."""
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be like optax.adam(0.1), but is {optimizer!r:.80}.")
    return optimizer


def batch_of(engine: Engine, samples: Sequence[Sample], kernel: Kernel) -> Batch:
    """The samples as a batch, padded so that similar ones share a program."""
    if shared_metric(kernel):  # a distance is blind to columns of zeros
        samples = widened(samples)
    probe, rows = frame_of(engine, *samples).probe, rows_of(engine, *samples)
    return Batch(probe, [padded_for_sums(engine, kernel, side) for side in rows])


def widened(samples: Sequence[Sample]) -> list[Sample]:
    """The samples with columns of zeros, up to one of a few widths."""
    return [
        s._replace(points=extended(s.points, padded_width(s.points.shape[1]), 1)) for s in samples
    ]


def begin(method: Method, start: Kernel) -> Position:
    """The optimiser's position at `start`."""
    params = parameters(method.rules, start)
    return Position(params, _init(method.optimizer, params))


def step(
    method: Method, start: Kernel, at: Position, batch: Batch, pace: Real
) -> tuple[Array, PyTree, Position]:
    """The proxy and its gradient where the ascent is, and where it goes.

    A step that is not finite is not taken. `pace` scales the default optimiser's rates.
    """
    result, gradient = _slope(method.engine, method.rules, start, at.params, batch)
    return result.value, gradient, _advance(method, start, at, result.value, gradient, batch, pace)


def proxy_on(engine: Engine, kernel: Kernel, batch: Batch) -> Proxy:
    """The kernel's power proxy on one batch."""
    return proxy(bind(engine, kernel, Frame(batch.probe)), batch.rows)


def mean_over_devices(engine: Engine, gradient: PyTree) -> PyTree:
    """The devices' mean, which is the whole gradient whether or not JAX has added theirs up."""
    return jax.tree.map(lambda g: combine(engine, g) / num_devices(engine), gradient)


@functools.partial(stage, static=2)
def _slope(
    engine: Engine, rules: StepRules, start: Kernel, params: PyTree, batch: Batch
) -> tuple[Proxy, PyTree]:
    def value(params: PyTree) -> tuple[Array, Proxy]:
        result = proxy_on(engine, moved(rules, start, params), batch)
        return result.value, result

    gradient, result = jax.grad(value, has_aux=True)(params)
    return result, mean_over_devices(engine, gradient)


@functools.partial(stage, static=1)
def _advance(
    method: Method,
    start: Kernel,
    at: Position,
    value: Array,
    gradient: PyTree,
    batch: Batch,
    pace: Real,
) -> Position:
    def loss_at(params: PyTree) -> Array:
        return _loss(proxy_on(method.engine, moved(method.rules, start, params), batch).value)

    def advanced(rule: str, first: Array, param: Array, update: Array) -> Array:
        update = update * (pace * _RATES[rule] if method.optimizer is None else 1)
        limit = jnp.where(on_log_scale(rule, first), _LONGEST_STEP, jnp.inf)
        return (param + jnp.clip(update, -limit, limit)).astype(param.dtype)

    loss, factor = jax.value_and_grad(_loss)(value)
    descent = jax.tree.map(lambda g: factor * g, gradient)
    try:
        updates, state = _or_adam(method.optimizer).update(
            descent, at.state, at.params, value=loss, grad=descent, value_fn=loss_at
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise TypeError(
            f"The optimizer with {_names(at.state)} cannot step from a kernel's parameters, their "
            f"gradient and the loss ({error}). Use another, such as optax.adam or optax.lbfgs."
        ) from error
    params = by_rule(advanced, method.rules, start, at.params, updates)
    return choose(all_finite((value, gradient, params)), Position(params, state), at)


def _loss(proxy: Array) -> Array:
    """A loss that falls as the proxy rises. Polyak steps and plateau rules need it positive."""
    bend = _CEILING / 2
    return jnp.where(proxy < bend, _CEILING - proxy, bend**2 / jnp.maximum(proxy, bend))


@functools.partial(stage, static=1)
def _init(optimizer: Optimizer | None, params: PyTree) -> PyTree:
    return _or_adam(optimizer).init(params)


def _names(state: PyTree) -> str:
    """An optax optimiser has no name, but the parts of its state do."""
    parts = jax.tree.leaves(state, lambda node: type(node) is not tuple)
    return " and ".join(type(part).__name__ for part in parts)


def _or_adam(optimizer: Optimizer | None) -> Optimizer:
    import optax  # here, so that a test does not wait for it

    # With no `eps_root`, a gradient of exactly 0 would make the steps' own derivative NaN.
    adam = optax.adam(1.0, eps_root=1e-14)
    return optax.with_extra_args_support(adam if optimizer is None else optimizer)
