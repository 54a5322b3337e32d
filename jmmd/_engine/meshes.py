"""Running a core on each device of a mesh."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jmmd._devices import Engine
from jmmd._pytree import Frozen, is_traced
from jmmd._samples import Sample
from jmmd._samples.buckets import pad


class PerRow(Frozen):
    """One value per row of a sample, spread over the devices as those rows are."""

    values: Any

    def first(self, size: int) -> Any:
        """The values without the padding that a mesh needed."""
        return self.values if len(self.values) == size else _first(self.values, size)


@functools.partial(jax.jit, static_argnums=1)
def _first(values: Any, size: int) -> Any:
    if _split_axes(values):
        values = jax.sharding.reshard(values, jax.typeof(values).sharding.update(spec=P()))
    return values[:size]


def placed(engine: Engine, args: Any) -> tuple[Engine, Any]:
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


def on_mesh(engine: Engine, function: Callable[..., Any], args: Any, per_row: bool) -> Any:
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
