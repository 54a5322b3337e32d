"""The one primitive for sums over pairs, its rules, and the choice of a platform at lowering.

It is a primitive because `custom_vjp` would forbid forward mode, and `platform_dependent` would
trace every platform's code in every call, which takes longer than compiling the native one.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec as P

from jmmd import _native
from jmmd._arrays import jax_settings, stage, tracing
from jmmd._devices import as_axes
from jmmd._engine.ops import cpu, gpu, xla
from jmmd._engine.ops.spec import Arrays, Spec, derivatives, shape_of
from jmmd._numerics import added_up, vary_alike
from jmmd._pytree import is_float, is_traced
from jmmd._types import PyTree

FUSED: dict[str, ModuleType] = {"cpu": cpu, "cuda": gpu}  # beside `xla`, which serves everywhere

sum_p = Primitive("jmmd_pair_sums")
sum_p.multiple_results = True


def run(spec: Spec, arrays: Arrays) -> Arrays:
    """The results of a sum: traced under a transformation, and otherwise as NumPy arrays."""
    if not tracing():
        # As if masked, so that all concrete calls share one program.
        return _compiled(spec._replace(masked=True), _native.build_in_use(), arrays)
    arrays = vary_alike(jax.tree.map(jnp.asarray, arrays))
    if spec.trees and _closes_over_tracers(spec, arrays):
        # They would be gone by the time of lowering. JAX's own rules reach them, and need loops of
        # a fixed length.
        uncounted = {name: array for name, array in arrays.items() if not name.endswith("filled")}
        return xla.forward(spec, uncounted, on_cpu=True)
    return _bind(spec, arrays)


@functools.partial(stage, static=2)
def _compiled(spec: Spec, build: str | None, arrays: Arrays) -> Arrays:
    """The build of the native code is an argument so that each gets a program of its own."""
    return _bind(spec, arrays)


def _bind(spec: Spec, arrays: Arrays) -> Arrays:
    outputs = sum_p.bind(*arrays.values(), spec=spec._replace(operands=tuple(arrays)))
    return dict(zip(spec.outputs, outputs, strict=True))


def _closes_over_tracers(spec: Spec, arrays: Arrays) -> bool:
    return any(map(is_traced, jax.make_jaxpr(functools.partial(xla.one_pair, spec))(arrays).consts))


def _named(spec: Spec, operands: Sequence[Any]) -> Arrays:
    return dict(zip(spec.operands, operands, strict=True))


@contextlib.contextmanager
def _settings(spec: Spec) -> Iterator[None]:
    """Rules run after the call that made the sum has ended, and its settings with it."""
    wide = spec.dtype == np.float64
    with jax_settings(spec.engine.precision), jax.enable_x64(wide or jax.enable_x64.value):
        yield


def _platform(spec: Spec, name: str) -> ModuleType:
    """The module that runs this pass. A derivative that fused code lacks is left to `xla`."""
    fused, engine = FUSED.get(name), spec.engine
    if engine.backend == "native":
        if fused is None:
            raise ValueError(
                'Native code runs on a CPU or an NVIDIA GPU. Use Engine(backend="auto") elsewhere.'
            )
        fused.require(spec._replace(mode="forward"))
    elif not (fused and fused.is_default(engine)):
        return xla
    return fused if spec.mode != "tangent" and fused.supports(spec) else xla


def _computed(spec: Spec, platform: ModuleType, on_cpu: bool, *operands: Array) -> list[Array]:
    def by(platform: ModuleType) -> Callable[[Arrays], Arrays]:
        function = functools.partial(getattr(platform, spec.mode), spec._replace(batch_rank=0))
        function = functools.partial(function, on_cpu=on_cpu) if platform is xla else function
        return _over_batch(function, spec.batch_rank)

    def on_one_device(arrays: Arrays) -> Arrays:
        origins = [origin for name, origin in arrays.items() if name.startswith("origins")]
        if platform is xla or not origins:
            return by(platform)(arrays)
        far = functools.reduce(operator.or_, (origin.any() for origin in origins))
        return jax.lax.cond(far, by(xla), by(platform), arrays)  # only `xla` centres polynomials

    outputs = _sharing_out_the_batch(on_one_device, spec.batch_rank, _named(spec, operands))
    return [outputs[name] for name in spec.outputs]


def _over_batch(function: Callable[[Arrays], Arrays], rank: int) -> Callable[[Arrays], Arrays]:
    """`vmap` over so many leading axes. An array whose axis has length 1 is shared."""

    def mapped(arrays: Arrays) -> Arrays:
        (size,) = _batch_shape(arrays, 1)
        axes = {name: 0 if array.shape[0] == size else None for name, array in arrays.items()}
        arrays = {name: array if axes[name] == 0 else array[0] for name, array in arrays.items()}
        return jax.vmap(_over_batch(function, rank - 1), (axes,))(arrays)

    return mapped if rank else function


def _batch_shape(arrays: Arrays, rank: int) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(array.shape[:rank] for array in arrays.values()))


def _sharing_out_the_batch(
    function: Callable[[Arrays], Arrays], rank: int, arrays: Arrays
) -> Arrays:
    """Give each device of a mesh its own entries. For a custom call, XLA would gather them all."""
    types = {name: jax.typeof(array) for name, array in arrays.items()}
    mesh = _mesh(types)
    if not rank or mesh.size <= 1 or mesh.manual_axes:
        return function(arrays)
    entries = _batch_shape(arrays, rank)[0]
    axes = list(map(as_axes, _batch_axes(types, rank)))
    # Types do not show how arrays lie along Auto axes, so take all that divide the entries.
    for axis in mesh.auto_axes:
        if entries % math.prod(mesh.shape[name] for name in (*axes[0], axis)) == 0:
            axes[0] += (axis,)

    def spread(array: Array) -> P:
        return P(*(names if n != 1 else () for names, n in zip(axes, array.shape, strict=False)))

    def resharded(array: Array, partition: P) -> Array:
        kept = (tuple(n for n in as_axes(names) if n in mesh.explicit_axes) for names in partition)
        return jax.sharding.reshard(array, P(*kept))

    with jax.sharding.use_abstract_mesh(mesh):
        specs = jax.tree.map(spread, arrays)
        if mesh.explicit_axes:
            arrays = jax.tree.map(resharded, arrays, specs)
        mapped = jax.shard_map(function, in_specs=(specs,), out_specs=P(*axes), check_vma=False)
        return mapped(arrays)


def _mesh(types: dict[str, ShapedArray]) -> jax.sharding.AbstractMesh:
    return max((aval.sharding.mesh for aval in types.values()), key=lambda mesh: mesh.size)


def _batch_axes(types: dict[str, ShapedArray], rank: int) -> list[Hashable]:
    """For each axis of the batch, the Explicit axes of the mesh that it is split over."""
    specs = [aval.sharding.spec for aval in types.values()]
    return [next((spec[axis] for spec in specs if spec[axis]), None) for axis in range(rank)]


def _output_types(*avals: ShapedArray, spec: Spec) -> list[ShapedArray]:
    types, rank = _named(spec, avals), spec.batch_rank
    batch = _batch_shape(types, rank)
    like = types["a.weights"]
    sharding = jax.sharding.NamedSharding(_mesh(types), P(*_batch_axes(types, rank)))
    return [
        like.update(
            shape=(*batch, *shape_of(spec, types, name)),
            dtype=(types.get(name.removeprefix("d")) or like).dtype,
            sharding=sharding,
            weak_type=False,
        )
        for name in spec.outputs
    ]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, spec: Spec
) -> tuple[list[Array], list[Array]]:
    arrays = _named(spec, primals)
    moving = {
        name: tangent
        for name, tangent in _named(spec, tangents).items()
        if is_float(arrays[name]) and not isinstance(tangent, ad.Zero) and "origins" not in name
    }
    derived = spec._replace(moving=tuple(moving))
    with _settings(spec):
        if spec.mode != "forward":  # a second derivative, or a higher one

            def in_xla(moved: Arrays) -> list[Array]:
                return _computed(spec, xla, True, *(arrays | moved).values())

            return jax.jvp(in_xla, [{name: arrays[name] for name in moving}], [moving])
        if spec.results == ("total",):  # whose gradient comes from the same pass
            value, *gradients = _bind(derived._replace(mode="backward"), arrays).values()
            changes = (
                jnp.sum(gradient * tangent, range(spec.batch_rank, gradient.ndim), value.dtype)
                for gradient, tangent in zip(gradients, moving.values(), strict=True)
            )
            return [value], [added_up(changes)]
        named_tangents = dict(zip(derivatives(derived.moving), moving.values(), strict=True))
        pushed = _bind(derived._replace(mode="tangent"), arrays | named_tangents)
        return list(_bind(spec, arrays).values()), list(pushed.values())


def _transpose(
    cotangents: Sequence[Array | ad.Zero], *operands: Any, spec: Spec
) -> list[Array | None]:
    """The transpose of a tangent pass, which is a backward pass."""
    named, tangents = _named(spec, operands), derivatives(spec.moving)
    arrays = {name: array for name, array in named.items() if name not in tangents}
    with _settings(spec):
        arrays |= dict(zip(spec.outputs, map(ad.instantiate_zeros, cotangents), strict=True))
        gradients = _bind(spec._replace(mode="backward"), arrays)

        def of_operand(name: str, shape: tuple[int, ...]) -> Array:
            shared = [axis for axis in range(spec.batch_rank) if shape[axis] == 1]
            return gradients[name].sum(shared, keepdims=True)

        return [
            of_operand(name, operand.aval.shape) if ad.is_undefined_primal(operand) else None
            for name, operand in named.items()
        ]


def _batched(
    _: object, operands: Sequence[Array], axes: Sequence[int | None], *, spec: Spec
) -> tuple[Sequence[Array], Sequence[int | None]]:
    if all(axis is None for axis in axes):
        return sum_p.bind(*operands, spec=spec), [None] * len(spec.outputs)
    with _settings(spec):
        in_front = [
            jnp.expand_dims(array, 0) if axis is None else jnp.moveaxis(array, axis, 0)
            for array, axis in zip(operands, axes, strict=True)
        ]
    outputs = sum_p.bind(*in_front, spec=spec._replace(batch_rank=spec.batch_rank + 1))
    return outputs, [0] * len(outputs)


def _lowered(
    platform: str, context: mlir.LoweringRuleContext, *operands: PyTree, spec: Spec
) -> PyTree:
    compute = functools.partial(_computed, spec, _platform(spec, platform), platform == "cpu")
    with _settings(spec):
        return mlir.lower_fun(compute)(context, *operands)


_jitted = jax.jit(lambda *operands, spec: sum_p.bind(*operands, spec=spec), static_argnames="spec")


def _evaluated(*operands: Array, spec: Spec) -> list[Array]:
    with _settings(spec):
        return _jitted(*operands, spec=spec)


sum_p.def_impl(_evaluated)
sum_p.def_abstract_eval(_output_types)
ad.primitive_jvps[sum_p] = _jvp
ad.primitive_transposes[sum_p] = _transpose
batching.fancy_primitive_batchers[sum_p] = _batched
mlir.register_lowering(sum_p, functools.partial(_lowered, "other"))
mlir.register_lowering(sum_p, functools.partial(_lowered, "cpu"), platform="cpu")
mlir.register_lowering(sum_p, functools.partial(_lowered, "cuda"), platform="cuda")
