"""The operations on a CPU: one call of the C++ handler. `native/problem.h` describes its arrays."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jmmd import _native
from jmmd._devices import Engine
from jmmd._engine.ops.spec import Arrays, Spec, shape_of
from jmmd._formulas.distances import MAX_SQUARED_RADIUS
from jmmd._formulas.terms import PROFILES
from jmmd._numerics import vary_alike


def is_default(engine: Engine) -> bool:
    """Whether this engine has the handler sum built-in kernels, where its program runs on a CPU."""
    wanted = engine.backend == "native" or (engine.backend == "auto" and engine.tile_size is None)
    return wanted and _is_loaded(_native.build_in_use())


def supports(spec: Spec) -> bool:
    """Whether the C++ has this pass."""
    lacks_gradient = spec.members or spec.results == ("table", "square")
    lacks_gradient |= spec.moves(("a.offsets", "b.offsets")) and not spec.second_source
    return bool(spec.groups) and not (spec.mode == "backward" and lacks_gradient)


def require(spec: Spec) -> None:
    """Raise if the C++ is not there to run."""
    if not _is_loaded(build := _native.build_in_use()):
        reason = "was built for a newer jaxlib" if build else f"has {_native.description()}"
        raise ValueError(
            f'Engine(backend="native") cannot run: jmmd {reason}. Install it where there is a '
            'C++17 compiler and leave JMMD_NATIVE unset, or use backend="auto".'
        )


def forward(spec: Spec, arrays: Arrays) -> Arrays:
    """The results that the `Spec` names."""
    return _call(spec, spec.results, arrays)


def backward(spec: Spec, arrays: Arrays) -> Arrays:
    """The gradients in the arrays that are moving."""
    if "da.sums" in arrays and "b.weights" in arrays:  # the handler takes both sides' or neither's
        arrays = {"db.sums": jnp.zeros_like(arrays["b.weights"])} | arrays
    outputs = _call(spec, [name for name in spec.outputs if "offsets" not in name], arrays)
    if spec.moves(("a.offsets", "b.offsets")):
        outputs |= _offset_gradients(spec, arrays)
    return outputs


def _offset_gradients(spec: Spec, arrays: Arrays) -> Arrays:
    """A row's offset multiplies its sum of the first factor, once for each order of a pair."""
    groups = tuple(group for group in spec.groups if group.source < spec.second_source)
    first = spec._replace(
        groups=groups, second_source=0, results=tuple(f"{name}.sums" for name in spec.sides)
    )
    operands = {
        name: array for name, array in arrays.items() if name != "factors" and "offsets" not in name
    }
    operands["parameters"] = arrays["parameters"][: sum(len(group.terms) for group in groups)]
    sums = forward(first, operands)
    factor = -arrays["factors"][0] * (2 / len(spec.sides))
    return {
        f"d{name}.offsets": factor * arrays[f"{name}.weights"] * sums[f"{name}.sums"]
        for name in spec.sides
    }


def _call(spec: Spec, outputs: Sequence[str], arrays: Arrays) -> Arrays:
    dtype = spec.dtype
    types = [jax.ShapeDtypeStruct(shape_of(spec, arrays, name), dtype) for name in outputs]
    call = jax.ffi.ffi_call(
        _target(_native.build_in_use(), dtype.name), types, vmap_method="expand_dims"
    )
    terms = [(PROFILES.index(p), degree) for group in spec.groups for p, degree in group.terms]
    groups = [(group.source, len(group.terms)) for group in spec.groups]
    results = call(
        *arrays.values(),
        names="".join(f"{name} " for name in (*arrays, *outputs)),
        terms=np.array(terms, np.int64).ravel(),
        groups=np.array(groups, np.int64).ravel(),
        blocks=np.array(spec.blocks, np.int64).ravel(),
        distinct=spec.distinct,
        chooses_levels=spec.chooses_levels,
        checks_steps=spec.checks_input,
        members=spec.members,
        second_source=np.int64(spec.second_source),
        max_squared_radius=np.float64(MAX_SQUARED_RADIUS),
    )
    # Under `shard_map`, a custom call does not say that its results vary as its operands do.
    return vary_alike((dict(zip(outputs, results, strict=True)), arrays["parameters"]))[0]


@functools.cache
def _is_loaded(build: str | None) -> bool:
    """jaxlib refuses a handler that was compiled with newer headers than its own."""
    try:
        return bool(build and _target(build, "float32"))
    except jax.errors.JaxRuntimeError:
        return False


@functools.cache
def _target(build: str, dtype: str) -> str:
    name = f"jmmd_sum_{build}_{dtype}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(_native.handler(build, dtype)))
    return name
