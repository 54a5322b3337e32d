"""The optimiser's step on its own, for a training loop."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import PyTreeDef

from jmmd._arrays import jax_settings, stop_gradient
from jmmd._call import Call, Given
from jmmd._devices import Engine
from jmmd._formulas.interface import check_is_kernel
from jmmd._kernels.base import Kernel
from jmmd._numerics import cast, choose, working_dtype
from jmmd._optimize.parameters import StepRules, by_rule, learned, moved, rules_of
from jmmd._optimize.step import Method, Optimizer, Position, batch_of, begin, check_optimizer, step
from jmmd._pytree import STATIC, Frozen, filled, is_traced
from jmmd._samples.sample import Sample, SampleLike
from jmmd._types import PyTree, SomeKernel


class TunerState(Frozen):
    """What a `Tuner` carries from step to step.

    Attributes:
        kernel: The kernel so far.
    """

    kernel: SomeKernel
    _start: Kernel
    _params: PyTree
    _optimizer_state: PyTree
    _rules: StepRules = dataclasses.field(metadata=STATIC)


class TunerInfo(Frozen):
    """What one step saw.

    Attributes:
        power_proxy: On this step's rows, before the step. If it is NaN, no step was taken.
    """

    power_proxy: Array


class Tuner(Frozen):
    """The step that `optimize_kernel` repeats, for a kernel that must follow changing samples.

        θ ← θ + optimizer(∇θ power_proxy(x, y, kernel(θ)))

    The state is a pytree, so it can be carried through `jax.lax.scan`. No gradient flows from it
    back to the rows. The ascent is local, so start sigma near the data's distances.

    Args:
        optimizer: Any optax optimiser, or by default Adam at a steady rate.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 200))
        >>> tuner = jmmd.Tuner()
        >>> state = tuner.init(jmmd.RBF(9.0))
        >>> for _ in range(20):
        ...     state, info = tuner.update(state, x, 2 * y)
        >>> bool(state.kernel.sigma < 3), bool(info.power_proxy > 3)
        (True, True)

    References:
        Sutherland and others (2017), Generative Models and Model Criticism via Optimized Maximum
        Mean Discrepancy.
    """

    optimizer: Optimizer | None = dataclasses.field(default=None, metadata=STATIC)

    def __post_init__(self) -> None:
        check_optimizer(self.optimizer)

    @jax_settings()
    def init(self, kernel: Kernel, *, trainable: PyTree = None) -> TunerState:
        """The state at `kernel`.

        `trainable` says what may move: it is the kernel's tree with a boolean for any part, or a
        dict by field name, such as `{"params": False}`.
        """
        rules = rules_of(check_is_kernel(kernel), trainable)
        arrays = by_rule(lambda _, leaf: jnp.asarray(leaf, jnp.result_type(leaf)), rules, kernel)
        kernel = filled(arrays, kernel)
        dtype = working_dtype(*jax.tree.leaves(arrays))
        at = begin(Method(Engine(), rules, self.optimizer), cast(kernel, dtype))
        return TunerState(
            kernel, kernel, jax.device_put(at.params), jax.device_put(at.state), rules
        )

    def update(
        self, state: TunerState, x: SampleLike, y: SampleLike, *, engine: Engine | None = None
    ) -> tuple[TunerState, TunerInfo]:
        """One step on these rows: the next state, and a `TunerInfo`."""
        if not isinstance(state, TunerState):
            raise TypeError(f"state must come from tuner.init(kernel), but is {state!r:.80}.")
        position = Position(state._params, state._optimizer_state)
        before = state.kernel, position
        call = Call({"x": x, "y": y}, [state._start], min_rows=2)
        # As bare leaves, or `call` would take the kernel-shaped ones for kernels.
        structure: PyTreeDef
        leaves, structure = jax.tree.flatten(call.for_rows(position))
        value, kernel, leaves = call.run(
            _update,
            engine,
            leaves,
            structure=structure,
            rules=state._rules,
            optimizer=self.optimizer,
        )
        stored_structure: PyTreeDef = jax.tree.structure(position)
        kernel, at = jax.tree.map(_as_before, (kernel, stored_structure.unflatten(leaves)), before)
        if is_traced(value):  # bad rows have made everything NaN
            kernel, at = choose(jnp.isnan(value), before, (kernel, at))
        return TunerState(kernel, state._start, at.params, at.state, state._rules), TunerInfo(value)


def _update(
    engine: Engine,
    leaves: list[Array],
    x: Sample,
    y: Sample,
    start: Kernel,
    *,
    structure: PyTreeDef,
    rules: StepRules,
    optimizer: Optimizer | None,
) -> tuple[Array, Given, list[Array]]:
    method = Method(engine, rules, optimizer)
    batch = batch_of(engine, stop_gradient([x, y]), start)
    value, _, at = step(method, start, structure.unflatten(leaves), batch, 1.0)
    return value, learned(rules, moved(rules, start, at.params)), jax.tree.leaves(at)


def _as_before(new: Array, old: Array) -> Array:
    return new if jnp.result_type(new) == jnp.result_type(old) else new.astype(old.dtype)
