"""The boundary between a checked call and its compiled core."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jmmd._engine.devices import Engine, largest, total
from jmmd._engine.selection import take
from jmmd._kernels.base import kernels_in
from jmmd._numerics import cast, working_dtype
from jmmd._pytree import Frozen, PyTree, is_float, is_traced
from jmmd._samples import Sample, pad


class PerRow(Frozen):
    """One value per row of a sample, spread over the devices as those rows are."""

    values: Any

    @functools.partial(jax.jit, static_argnums=1)
    def first(self, size: int) -> Any:
        """The values without the padding that a mesh needed."""
        values = self.values
        if len(values) > size and _split_axes(values):
            values = jax.sharding.reshard(values, jax.typeof(values).sharding.update(spec=P()))
        return values[:size]


def compiled(core: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `core(engine, *arrays, **static_options)`, which is written for one device's rows.

    Its `Sample` arguments arrive in one float type, with masked rows replaced by a real one.
    A bad traced value in a sample or kernel makes every float in the result NaN. The core returns
    values that all devices agree on, or a pair of those and `PerRow` values if `per_row` is set.
    """

    def run(engine: Engine, options: tuple[Any, ...], per_row: bool, *args: Any) -> Any:
        def on_device(*args: Any) -> Any:
            inner = dataclasses.replace(engine, mesh=None)
            with jax.default_matmul_precision(engine.precision):
                valid, args = _clean(inner, args)
                result = core(inner, *args, **dict(options))
            return jax.tree.map(functools.partial(_nan_unless, valid), result)

        if engine.mesh is None:
            return on_device(*args)
        return _on_mesh(engine, on_device, args, per_row)

    run.__name__ = core.__name__
    jitted = jax.jit(run, static_argnums=(0, 1, 2))

    @functools.wraps(core)
    def call(engine: Engine | None, *args: Any, per_row: bool = False, **options: Any) -> Any:
        engine = Engine() if engine is None else engine
        if not isinstance(engine, Engine):
            raise TypeError(f"engine must be a jmmd.Engine or None, but is {engine!r:.80}.")
        engine, args = _placed(engine, args)
        return jitted(engine, tuple(options.items()), per_row, *args)

    return call


def _placed(engine: Engine, args: Any) -> tuple[Engine, Any]:
    """Swap an Explicit mesh for its Auto twin where a gradient would ask for `jax.set_mesh`.

    Otherwise the result keeps the type of mesh that the input has, so that the two can be combined.
    """
    mesh, leaves = engine.mesh, jax.tree.leaves(args)
    if mesh is None:
        if engine.axis_name is None and any(map(_split_axes, leaves)):
            raise ValueError("The input is sharded; pass its mesh as engine=jmmd.Engine(mesh=...).")
        return engine, args
    if not mesh.explicit_axes or not jax.sharding.get_abstract_mesh().empty:
        return engine, args
    traced_outside_jit = any(map(is_traced, leaves)) and not is_traced(jnp.negative(0))
    if any(map(_explicit, leaves)) and not traced_outside_jit:
        return engine, args
    auto = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))

    def retyped(leaf: Any) -> Any:
        if not _explicit(leaf):
            return leaf
        return jax.device_put(leaf, NamedSharding(auto, jax.typeof(leaf).sharding.spec))

    return dataclasses.replace(engine, mesh=auto), jax.tree.map(retyped, args)


def _explicit(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and bool(jax.typeof(leaf).sharding.mesh.explicit_axes)


def _split_axes(leaf: Any) -> bool:
    return _explicit(leaf) and any(jax.typeof(leaf).sharding.spec)


def _on_mesh(engine: Engine, function: Callable[..., Any], args: Any, per_row: bool) -> Any:
    mesh, axis = engine.mesh, engine.axis_name
    specs = tuple(P(axis) if isinstance(arg, Sample | PerRow) else P() for arg in args)

    def divisible(arg: Any) -> Any:
        missing = -len(arg.points) % mesh.shape[axis] if isinstance(arg, Sample) else 0
        return pad(arg, len(arg.points) + missing) if missing else arg

    args = tuple(map(divisible, args))
    if mesh.axis_types[mesh.axis_names.index(axis)] == AxisType.Explicit:
        args = tuple(
            jax.sharding.reshard(arg, NamedSharding(mesh, spec))
            for arg, spec in zip(args, specs, strict=True)
        )
    out_specs = (P(), P(axis)) if per_row else P()
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=out_specs)(*args)


def _clean(engine: Engine, args: Any) -> tuple[Any, Any]:
    dtype = working_dtype(*(arg.points for arg in args if isinstance(arg, Sample)))
    valid, cleaned = True, []
    for arg in args:
        if isinstance(arg, Sample):
            arg, usable = _clean_sample(engine, arg, dtype)
            valid &= usable
        else:
            arg = cast(arg, dtype)
            for kernel in kernels_in(arg):
                valid &= kernel._valid()
        cleaned.append(arg)
    return valid, cleaned


def _clean_sample(engine: Engine, sample: Sample, dtype: Any) -> tuple[Sample, Any]:
    points, mask, weights = sample.points.astype(dtype), sample.mask, sample.weights
    usable: Any = True
    if mask is not None:
        # A real row, and not zeros, since a kernel need not be finite at 0.
        filler = take(engine, [Sample(points, mask=mask)], jnp.zeros(1, int)).points
        kept = mask.reshape(-1, *[1] * (points.ndim - 1))
        points = jnp.where(kept, points, jax.lax.stop_gradient(filler))
        usable = total(engine, mask) > 0
    bad = ~jnp.isfinite(points).all()
    if weights is not None:
        weights = jnp.where(True if mask is None else mask, weights.astype(dtype), 0)
        weights = weights / largest(engine, jnp.abs(weights))
        bad |= ~(weights >= 0).all()
    usable &= total(engine, bad[None]) == 0
    return sample._replace(points=points, weights=weights), usable


def _nan_unless(valid: Any, value: PyTree) -> Any:
    if not is_float(value):
        return value
    return value * jnp.where(valid, 1, jnp.nan).astype(jnp.result_type(value))
