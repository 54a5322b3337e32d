"""Running a core on each device of a mesh."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jmmd._arrays import in_shard_map
from jmmd._devices import Engine, as_axes, axes_of
from jmmd._pytree import Frozen, is_traced
from jmmd._samples import Sample
from jmmd._samples.buckets import extended, pad
from jmmd._types import AnyArray, PyTree


class PerRow(Frozen):
    """A value or a tree of them for each row of a sample, spread over the devices as it is."""

    values: PyTree

    def first(self, size: int) -> PyTree:
        """The values without the padding that a mesh or an accelerator needed."""
        return jax.tree.map(lambda v: v if len(v) == size else _first(v, size), self.values)


@functools.partial(jax.jit, static_argnums=1)
def _first(values: Array, size: int) -> Array:
    if _split_axes(values):
        values = jax.sharding.reshard(values, jax.typeof(values).sharding.update(spec=P()))
    return values[:size]


def placed(engine: Engine, args: PyTree) -> tuple[Engine, PyTree]:
    """Swap an Explicit mesh for its Auto twin where a gradient would ask for `jax.set_mesh`.

    Otherwise the result keeps the type of mesh that the input has, so that the two can be combined.
    """
    mesh, leaves = engine.mesh, jax.tree.leaves(args)
    if mesh is None:
        if engine.axis_name is None and any(map(_split_axes, leaves)):
            raise ValueError("The input is sharded; pass its mesh as engine=jmmd.Engine(mesh=...).")
        return engine, args
    if in_shard_map():
        raise ValueError(
            "Inside shard_map or pmap the rows are on their devices already, so drop mesh: "
            f"use jmmd.Engine(axis_name={engine.axis_name!r})."
        )
    if not mesh.explicit_axes or not jax.sharding.get_abstract_mesh().empty:
        return engine, args
    # Only `jit` traces an operation on a constant.
    traced_outside_jit = any(map(is_traced, leaves)) and not is_traced(jnp.negative(0))
    if any(map(_explicit, leaves)) and not traced_outside_jit:
        return engine, args
    auto = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))

    def retyped(leaf: Array) -> Array:
        if not _explicit(leaf):
            return leaf
        return jax.device_put(leaf, NamedSharding(auto, jax.typeof(leaf).sharding.spec))

    return dataclasses.replace(engine, mesh=auto), jax.tree.map(retyped, args)


def along_stack(engine: Engine, stack: AnyArray) -> Engine | None:
    """The engine whose axes hold the entries of a stack, if it is sharded so or may be."""
    context = jax.sharding.get_abstract_mesh()
    if not isinstance(stack, jax.Array) or context.manual_axes:
        return None
    sharding = jax.typeof(stack).sharding if is_traced(stack) else stack.sharding
    if not isinstance(sharding, NamedSharding):
        return None
    mesh = engine.mesh or (context if sharding.mesh.empty else sharding.mesh)
    axes = as_axes(next(iter(sharding.spec), None))
    # A traced array does not show how it lies along Auto axes, so take all that divide it.
    if is_traced(stack) and not any(sharding.spec[1:]):
        for axis in mesh.auto_axes:
            if len(stack) % _size(mesh, (*axes, axis)) == 0:
                axes = (*axes, axis)
    if _size(mesh, axes) == 1:
        return None
    return dataclasses.replace(engine, mesh=mesh, axis_name=axes, replicated=())


def _size(mesh: Mesh | AbstractMesh, axes: Sequence[Hashable]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _explicit(leaf: Array) -> bool:
    return isinstance(leaf, jax.Array) and bool(jax.typeof(leaf).sharding.mesh.explicit_axes)


def _split_axes(leaf: Array) -> bool:
    return _explicit(leaf) and any(jax.typeof(leaf).sharding.spec)


def on_mesh(engine: Engine, function: Callable[..., PyTree], args: PyTree, per_row: bool) -> PyTree:
    """Run `function` on each device's share of the samples among `args`."""
    mesh, axes = engine.mesh, axes_of(engine)
    specs = tuple(P(axes) if isinstance(arg, Sample | PerRow) else P() for arg in args)
    args = tuple(divisible(arg, _size(mesh, axes)) for arg in args)
    return mapped(mesh, function, specs, (P(), P(axes)) if per_row else P(), args)


def mapped(
    mesh: Mesh | AbstractMesh,
    function: Callable[..., PyTree],
    specs: Sequence[P],
    out_specs: PyTree,
    args: PyTree,
) -> PyTree:
    """`jax.shard_map`, for arguments that may lie in any way. Only their first axis is split."""

    def resharded(arg: PyTree, spec: P) -> PyTree:
        axes = as_axes(next(iter(spec), None))
        explicit = tuple(axis for axis in axes if axis in mesh.explicit_axes)
        return jax.sharding.reshard(arg, NamedSharding(mesh, P(explicit) if explicit else P()))

    if mesh.explicit_axes:
        args = tuple(map(resharded, args, specs))
    return jax.shard_map(function, mesh=mesh, in_specs=tuple(specs), out_specs=out_specs)(*args)


def divisible(arg: PyTree, devices: int) -> PyTree:
    """A `Sample` or `PerRow` with padding, if so many devices could not share it evenly."""
    rows = len(jax.tree.leaves(arg)[0]) if isinstance(arg, Sample | PerRow) else 0
    return padded_to(arg, rows + -rows % devices) if rows % devices else arg


def padded_to(arg: Sample | PerRow, size: int) -> Sample | PerRow:
    """The sample, or the values for its rows, with padding up to `size` rows."""
    if isinstance(arg, Sample):
        return pad(arg, size)
    return jax.tree.map(lambda values: extended(values, size), arg)
