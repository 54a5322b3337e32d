"""Calling the native handler, and the derivatives that it serves."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jmmd import _native
from jmmd._arrays import stage, tracing
from jmmd._engine.backends.native.layout import SIDES, Request, Side, result_shape, side_arrays
from jmmd._engine.backends.native.portable import in_tiles
from jmmd._engine.backends.native.primitives import Arrays, fused, linearised
from jmmd._engine.loops.packing import aligned
from jmmd._formulas.terms import PROFILES
from jmmd._numerics import vary_alike
from jmmd._pytree import is_float
from jmmd._samples.buckets import bucket

_FEWEST_ROWS = 256  # that concrete rows are padded to, and from there to each doubling


def native_sums(request: Request, arrays: Arrays, sides: Sequence[Side]) -> Arrays:
    """The request's results. `arrays` has all but the sides."""
    if tracing():
        return _differentiable(request, vary_alike(arrays | side_arrays(sides)))
    found = _compiled(request, _native.width(), arrays | side_arrays(list(map(_padded, sides))))
    ends = {f"{name}.sums": len(side.weights) for name, side in zip(SIDES, sides, strict=False)}
    return {
        name: value[..., : ends[name]] if name in ends else value for name, value in found.items()
    }


def padded_length(rows: int) -> int:
    return bucket(rows, 1, _FEWEST_ROWS)


def _padded(side: Side) -> Side:
    """In one of a few lengths. The handler never reads the padding, so it is not even written."""
    size = len(side.weights)
    count, padded = size if side.count is None else side.count, padded_length(size)

    def longer(array: np.ndarray) -> np.ndarray:
        room = aligned((padded, *array.shape[1:]), array.dtype)
        room[:size] = array
        return room

    side = side if padded == size else jax.tree.map(longer, side._replace(count=None))
    return side._replace(count=count)


@functools.partial(stage, static=2)
def _compiled(request: Request, build: str, arrays: Arrays) -> Arrays:
    return _call(request, request.results, arrays)


def _call(request: Request, results: Sequence[str], arrays: Arrays) -> Arrays:
    dtype = arrays["parameters"].dtype
    types = [jax.ShapeDtypeStruct(result_shape(request, arrays, name), dtype) for name in results]
    call = jax.ffi.ffi_call(_target(_native.width(), dtype.name), types, vmap_method="expand_dims")
    terms = [(PROFILES.index(p), degree) for group in request.groups for p, degree in group.terms]
    groups = [(group.source, len(group.terms)) for group in request.groups]
    found = call(
        *arrays.values(),
        names="".join(f"{name} " for name in (*arrays, *results)),
        terms=np.array(terms, np.int64).ravel(),
        groups=np.array(groups, np.int64).ravel(),
        blocks=np.array(request.blocks, np.int64).ravel(),
        distinct=bool(request.distinct),
        own_levels=request.own_levels,
        checks_steps=request.checks_steps,
        apart=request.apart,
        second_source=np.int64(request.second_source),
    )
    # Under `shard_map`, a custom call does not say that its results vary as its operands do.
    return vary_alike((dict(zip(results, found, strict=True)), arrays["parameters"]))[0]


@functools.cache
def _target(build: str, dtype: str) -> str:
    name = f"jmmd_sum_{build}_{dtype}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(_native.handler(build, dtype)))
    return name


def _either(request: Request, results: Sequence[str], portable: Any, arrays: Arrays) -> Arrays:
    native = functools.partial(_call, request, results)
    return fused(native, portable, arrays, cpu_only=request.engine.backend == "native")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(request: Request, arrays: Arrays) -> Arrays:
    return _either(request, request.results, functools.partial(in_tiles, request), arrays)


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _differentiable_jvp(request: Request, primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    """A total's gradient comes from the same pass. Other results take a second, in reverse mode."""
    (arrays,) = primals
    moving = {
        name: tangent
        for name, tangent in tangents[0].items()
        if is_float(arrays[name]) and not isinstance(tangent, SymbolicZero)
    }
    names = list(moving)
    gradients = [f"d{name}" for name in names]

    def in_moving(arrays: Arrays) -> tuple[Any, Arrays]:
        return lambda new: in_tiles(request, arrays | new), {name: arrays[name] for name in names}

    def pulled_in_tiles(arrays: Arrays) -> Arrays:
        """The results, and the gradients for their cotangents, which for a total is 1."""
        found, pull = jax.vjp(*in_moving(arrays))
        (slopes,) = pull({k: arrays.get(f"d{k}", jnp.ones_like(v)) for k, v in found.items()})
        return found | {f"d{name}": slope for name, slope in slopes.items()}

    if request.results == ("total",):
        found = _either(request, ["total", *gradients], pulled_in_tiles, arrays)
        changes = (jnp.sum(found[f"d{name}"] * tangent) for name, tangent in moving.items())
        return {"total": found["total"]}, {"total": functools.reduce(operator.add, changes)}

    def push(arrays: Arrays, tangents: Arrays) -> Arrays:
        function, at = in_moving(arrays)
        return jax.jvp(function, [at], [tangents])[1]

    if request.apart or request.results == ("table", "square"):  # for which there is no pass back
        return _differentiable(request, arrays), push(arrays, moving)

    def pull(arrays: Arrays, cotangents: Arrays) -> Arrays:
        given = arrays | {f"d{name}": cotangent for name, cotangent in cotangents.items()}
        slopes = _either(request, gradients, pulled_in_tiles, given)
        return {name: slopes[f"d{name}"] for name in names}

    found = _differentiable(request, arrays)
    return found, linearised(push, pull, arrays, moving, found)
