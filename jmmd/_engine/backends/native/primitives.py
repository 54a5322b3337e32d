"""Two JAX primitives, which let one sum be native code on a CPU and JAX code everywhere else.

`custom_vjp` would forbid forward mode, and `platform_dependent` would trace the JAX code in every
call, which takes longer than compiling the native one. Here it is traced only when it is needed.
All functions take and return dicts of arrays.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

Arrays = dict[str, Any]


def fused(
    native: Callable[[Arrays], Arrays],
    portable: Callable[[Arrays], Arrays],
    operands: Arrays,
    *,
    cpu_only: bool,
) -> Arrays:
    """`native` on a CPU. Derivatives take `portable`, as other platforms do unless `cpu_only`."""
    jaxpr, shapes = jax.make_jaxpr(native, return_shape=True)(operands)
    names = list(operands), sorted(shapes)
    ways = _Ways(_flat(native, *names), _flat(portable, *names), cpu_only)
    found = _fused_p.bind(*operands.values(), ways=ways, avals=tuple(jaxpr.out_avals))
    return dict(zip(sorted(shapes), found, strict=True))


def linearised(
    push: Callable[[Arrays, Arrays], Arrays],
    pull: Callable[[Arrays, Arrays], Arrays],
    operands: Arrays,
    tangents: Arrays,
    like: Arrays,
) -> Arrays:
    """`push(operands, tangents)`, which has the types of `like`. Its transpose is `pull`."""
    names = list(operands), list(tangents), list(like)

    def flat(function: Any, given: list[str], results: list[str]) -> Any:
        def run(fixed: Sequence[Array], moving: Sequence[Array]) -> list[Array]:
            found = function(
                dict(zip(names[0], fixed, strict=True)), dict(zip(given, moving, strict=True))
            )
            return [found[name] for name in results]

        return run

    found = _linear_p.bind(
        *operands.values(),
        *tangents.values(),
        linear=_Map(flat(push, names[1], names[2]), flat(pull, names[2], names[1]), len(operands)),
        avals=tuple(jax.typeof(value).to_tangent_aval() for value in like.values()),
    )
    return dict(zip(like, found, strict=True))


class _Ways(NamedTuple):
    native: Callable[..., list[Array]]
    portable: Callable[..., list[Array]]
    cpu_only: bool


@dataclasses.dataclass(frozen=True)  # and no tuple, since JAX refers to callables weakly
class _Map:
    """A linear map and its transpose. Each takes `fixed` arrays, and then those it is linear in."""

    push: Callable[..., list[Array]]
    pull: Callable[..., list[Array]]
    fixed: int

    def __call__(self, *arrays: Array) -> list[Array]:
        return self.push(arrays[: self.fixed], arrays[self.fixed :])


def _flat(function: Callable[[Arrays], Arrays], given: list[str], results: list[str]) -> Any:
    def run(*arrays: Array) -> list[Array]:
        found = function(dict(zip(given, arrays, strict=True)))
        return [found[name] for name in results]

    return run


def _differentiated(function: Any, primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
    """`jax.jvp` in the arguments whose tangents are not known to be 0."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: Array) -> list[Array]:
        new = dict(zip(moving, values, strict=True))
        return function(*(new.get(i, old) for i, old in enumerate(primals)))

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch_size(arrays: Sequence[Array], axes: Sequence[Any]) -> int:
    return next(a.shape[axis] for a, axis in zip(arrays, axes, strict=True) if axis is not None)


def _batched_avals(avals: Sequence[Any], size: int) -> tuple[Any, ...]:
    return tuple(unmapped_aval(size, 0, aval) for aval in avals)


def _is_split(array: Array) -> bool:
    """Whether its type says that it is sharded, which a custom call cannot follow."""
    return any(jax.typeof(array).sharding.spec)


def _batch_fused(arrays: Any, axes: Any, *, ways: _Ways, avals: Any) -> Any:
    native, portable = (jax.vmap(function, tuple(axes)) for function in ways[:2])
    if any(map(_is_split, arrays)):
        return portable(*arrays), [0] * len(avals)
    avals = _batched_avals(avals, _batch_size(arrays, axes))
    found = _fused_p.bind(*arrays, ways=_Ways(native, portable, ways.cpu_only), avals=avals)
    return found, [0] * len(avals)


def _lower_elsewhere(context: Any, *arrays: Any, ways: _Ways, avals: Any) -> Any:
    if ways.cpu_only:
        raise ValueError('Native code runs on a CPU only. Use Engine(backend="auto") elsewhere.')
    return mlir.lower_fun(ways.portable)(context, *arrays)


def _run_native(*arrays: Array, ways: _Ways, avals: Any) -> list[Array]:
    return ways.native(*arrays)


_fused_p = Primitive("jmmd_fused_sum")
_fused_p.multiple_results = True
_fused_p.def_impl(_run_native)
_fused_p.def_abstract_eval(lambda *_, ways, avals: avals)
ad.primitive_jvps[_fused_p] = lambda *both, ways, avals: _differentiated(ways.portable, *both)
batching.primitive_batchers[_fused_p] = _batch_fused
mlir.register_lowering(_fused_p, _lower_elsewhere)
mlir.register_lowering(_fused_p, mlir.lower_fun(_run_native), platform="cpu")


def _batch_linear(arrays: Any, axes: Any, *, linear: _Map, avals: Any) -> Any:
    if any(_is_split(array) for array in arrays):
        return jax.vmap(linear.__call__, tuple(axes))(*arrays), [0] * len(avals)
    # Every tangent gets the batch axis. The transpose of that adds up the shared ones' gradients.
    size, fixed = _batch_size(arrays, axes), tuple(axes[: linear.fixed])
    pairs = zip(arrays[linear.fixed :], axes[linear.fixed :], strict=True)
    tangents = [batching.bdim_at_front(tangent, axis, size) for tangent, axis in pairs]
    batched = _Map(
        jax.vmap(linear.push, (fixed, 0)), jax.vmap(linear.pull, (fixed, 0)), linear.fixed
    )
    avals = _batched_avals(avals, size)
    return _linear_p.bind(*arrays[: linear.fixed], *tangents, linear=batched, avals=avals), [
        0
    ] * len(avals)


def _transpose(cotangents: Any, *arrays: Any, linear: _Map, avals: Any) -> list[Any]:
    found = linear.pull(
        arrays[: linear.fixed], [ad.instantiate_zeros(given) for given in cotangents]
    )
    pairs = zip(found, arrays[linear.fixed :], strict=True)
    return [None] * linear.fixed + [
        new if ad.is_undefined_primal(old) else None for new, old in pairs
    ]


def _run_push(*arrays: Array, linear: _Map, avals: Any) -> list[Array]:
    return linear(*arrays)


_linear_p = Primitive("jmmd_sum_tangent")
_linear_p.multiple_results = True
_linear_p.def_impl(_run_push)
_linear_p.def_abstract_eval(lambda *_, linear, avals: avals)
ad.primitive_jvps[_linear_p] = lambda *both, linear, avals: _differentiated(linear, *both)
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch_linear
mlir.register_lowering(_linear_p, mlir.lower_fun(_run_push))
