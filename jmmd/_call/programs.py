"""The two ways to run a core: NumPy round compiled loops on a CPU, and one compiled program."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jmmd._arrays import is_committed, jax_settings, on_host, platform, to_host
from jmmd._call.cleaning import (
    clean_sample,
    cleaned,
    has_enough,
    samples_in,
    usable,
    weights_in_range,
)
from jmmd._call.float64 import are_readable
from jmmd._devices import Engine, along, axes_of
from jmmd._engine.meshes import PerRow, on_mesh, padded_to
from jmmd._engine.replicas import Replica, Replicas
from jmmd._formulas.interface import kernels_in
from jmmd._numerics import cast, nan_unless, with_gradient_if
from jmmd._pytree import is_float
from jmmd._samples.buckets import bucket
from jmmd._samples.sample import Sample
from jmmd._types import AnyArray, Count, PyTree

_SMALL_WORK = 2**32  # pairs times columns, which take a CPU about a twentieth of a second


Core = Callable[..., PyTree]  # `core(engine, *args, *samples, *kernels, **options)`


class RunOptions(NamedTuple):
    """The static part of `Call.run`."""

    per_row: bool
    fewest_units: int
    checks_input: bool
    signed: bool
    reports_nan: bool = False  # whether the program also says if its result holds one


def runs_on_cpu(args: PyTree) -> bool:
    """Whether the arguments are in host memory, and the loops would not be sent from there."""
    leaves = jax.tree.leaves(args)
    return all(map(on_host, leaves)) and (platform() == "cpu" or any(map(is_committed, leaves)))


def cpu_for_small_rows(engine: Engine, args: PyTree) -> jax.Device | None:
    """The CPU, if it would answer for these NumPy rows before an accelerator had compiled.

    A caller who has named a device, by a committed array, `jax.default_device` or a request for
    the GPU kernels, gets that device.
    """
    matrices = [sample.points for sample in samples_in(args)]
    chosen = jax.default_device.value or any(map(is_committed, jax.tree.leaves(args)))
    if chosen or engine.backend == "native" or any(type(m) is not np.ndarray for m in matrices):
        return None
    rows, columns = sum(map(len, matrices)), max(matrix[0].size for matrix in matrices)
    if rows**2 * (columns + 16) > _SMALL_WORK or any(k._needs_jax() for k in kernels_in(args)):
        return None
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return None


def in_numpy(engine: Engine, core: Core, args: PyTree, cpu: jax.Device | None = None) -> PyTree:
    """Run the core in NumPy. Its sums are compiled, and run on the `cpu` or where the input was."""
    committed = filter(is_committed, jax.tree.leaves(args))
    device = next((next(iter(array.devices())) for array in committed), None)
    args = to_host(args)
    with (
        jax.default_device(cpu or device) if cpu or device else contextlib.nullcontext(),
        np.errstate(all="ignore"),
    ):
        dtype, args = cleaned(engine, args)
        result = to_host(core(engine, *args))
    result = cast(result, dtype)
    scalar = device is None and isinstance(result, np.ndarray) and not result.ndim
    return _on_device(result) if scalar else jax.device_put(result, device)


@jax.jit
def _on_device(scalar: np.ndarray) -> AnyArray:
    """Ten times as quick as `jax.device_put`, which would be a fifth of a small call."""
    return scalar


@functools.cache
def compiled(core: Core) -> Callable[..., PyTree]:
    """The core as one jitted program, which cleans its input and gives NaN where that is bad."""

    def run(
        engine: Engine,
        options: tuple[tuple[str, Hashable], ...],
        rules: RunOptions,
        replicas: Replicas,
        *args: PyTree,
    ) -> PyTree:
        inner = along(engine, axes_of(engine))

        def on_device(*args: PyTree) -> PyTree:
            with jax_settings(engine.precision):
                enough = has_enough(inner, args, rules.fewest_units)
                dtype, args = cleaned(inner, with_gradient_if(enough, args))
                held = [r and _cleaned(inner, r, dtype) for r in with_gradient_if(enough, replicas)]
                keywords = dict(options, replicas=held) if held else dict(options)
                result = core(inner, *args, **keywords)
                sound = enough & weights_in_range(inner, args, rules.signed)
                if not rules.checks_input:
                    sound &= usable(inner, args)
            return nan_unless(sound, result)

        if engine.mesh is not None:
            return on_mesh(engine, on_device, args, rules.per_row)
        result = on_device(*args)
        return (result, _holds_nan(result)) if rules.reports_nan else result

    run.__name__ = core.__name__
    return jax.jit(run, static_argnums=(0, 1, 2))


def _cleaned(engine: Engine, replica: Replica, dtype: DTypeLike) -> Replica:
    split, _ = replica.engines(engine)
    return replica._replace(sample=clean_sample(split, replica.sample, dtype))


def _holds_nan(tree: PyTree) -> Count:
    return sum(jax.numpy.isnan(leaf).any() for leaf in jax.tree.leaves(tree) if is_float(leaf))


def bucketed(args: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
    """Concrete rows padded, where they lie, to one of eight lengths in each doubling."""

    first = next(arg for arg in args if isinstance(arg, Sample))

    def padded(arg: Sample | PerRow) -> Sample | PerRow:
        like = arg if isinstance(arg, Sample) else first  # a `PerRow` goes with the first sample
        if not are_readable(like):
            return arg
        size = bucket(len(like.points), 8, 8)
        here = all(map(on_host, jax.tree.leaves(arg)))
        return padded_to(arg, size) if here else _padded_on_device(arg, size)

    return tuple(padded(arg) if isinstance(arg, Sample | PerRow) else arg for arg in args)


_padded_on_device = jax.jit(padded_to, static_argnums=1)
