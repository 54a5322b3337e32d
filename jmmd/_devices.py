"""Where a computation runs: the `Engine` options, and what its devices share."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, Mesh

from jmmd._arrays import stop_gradient, xp
from jmmd._checks import check_count
from jmmd._types import AnyArray, AxisNames, Count, MaybeNone, PyTree

_BACKENDS = ("auto", "native", "jax")
_PRECISIONS = ("highest", "high", "default", "float32", "tensorfloat32", "bfloat16")
# The arguments that take samples.
_SAMPLES = ("x", "y", "points", "reference", "a", "b", "samples", "control", "candidates")
# `Engine` takes these in several forms, and keeps the one that is named here.
PrecisionLike = Any  # a name in lower case, or that of a preset
ReplicatedLike = Any  # pairs of a sample's name and its axes


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Engine:
    """How sums over pairs are run. It changes speed, memory and rounding only.

    Args:
        tile_size: Rows per side of a tile of JAX code, which `"auto"` then uses. `None` chooses
            from the device and the shapes.
        precision: The precision of every matmul. On a GPU or TPU `"highest"` is float32, and
            `"high"` and `"default"` keep about three digits. It may also be a
            `jax.lax.DotAlgorithmPreset` or its name, such as `"BF16_BF16_F32_X6"`.
        mesh: A `jax.sharding.Mesh` to spread the rows over.
        axis_name: The axis of `mesh` that holds the rows, or a tuple of axes, needed if it has
            several. With no mesh, those of your own `shard_map` or `pmap`: each device passes its
            rows, and gets the result for all of them. Replicated rows count once.
        backend: `"auto"` sums built-in kernels in native code on a CPU, if that was built. `"jax"`
            makes no custom call, as `jax.export` for a CPU needs. `"native"` also takes the Triton
            kernel on an NVIDIA GPU, and raises for a kernel or a sum that neither can serve.
        replicated: The samples that are the same on every device, by the names of their
            arguments, where JAX's types do not show it. A `Reference` is `"y"`. A dict, such as
            `{"y": "data"}`, says along which axes. `{"y": ()}` counts all shards of a sample that
            are equal by chance, as a few discrete rows can be.

    In your own `shard_map`, the kernel must be the same on all devices, and the first device's key
    is used. With a tuple of axes, rows are ordered as by `jax.P(axis_name)`. A sample that is
    sharded along only some of them is gathered, unless those come first and the rest divide its
    shards evenly.

    Examples:
        >>> engine = jmmd.Engine(tile_size=2)
        >>> print(f"{jmmd.mmd2([0, 1, 2], [1, 2, 4], jmmd.RBF(1.0), engine=engine):.4f}")
        0.2221
    """

    tile_size: int | None = None
    precision: PrecisionLike = "highest"
    mesh: Mesh | AbstractMesh | MaybeNone = None
    axis_name: Hashable = None
    backend: str = dataclasses.field(default="auto", kw_only=True)
    replicated: ReplicatedLike = dataclasses.field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        if self.backend not in _BACKENDS:
            raise ValueError(f"backend must be one of {_BACKENDS}, but is {self.backend!r}.")
        if self.tile_size is not None:
            check_count(self.tile_size, "tile_size", 1)
        object.__setattr__(self, "precision", _precision(self.precision))
        object.__setattr__(self, "axis_name", _axis_name(self.axis_name, self.mesh))
        object.__setattr__(self, "replicated", _replicated(self.replicated, axes_of(self)))


def _precision(precision: object) -> str:
    """The precision's name, in the spelling of `jax.default_matmul_precision`."""
    name = precision
    if isinstance(precision, jax.lax.Precision | jax.lax.DotAlgorithmPreset):
        name = precision.name
    if isinstance(name, str) and name.lower() in _PRECISIONS:
        return name.lower()
    if isinstance(name, str) and name in jax.lax.DotAlgorithmPreset.__members__:
        return name
    raise ValueError(
        f"precision must be one of {_PRECISIONS} or a jax.lax.DotAlgorithmPreset, such as "
        f"'BF16_BF16_F32_X6', but is {precision!r}."
    )


def _axis_name(axis_name: object, mesh: object) -> Hashable:
    """The checked argument as None, one name, or a tuple of several."""
    axes = as_axes(axis_name)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis_name must name each axis once, but is {axis_name!r}.")
    if mesh is not None:
        if not isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh):
            raise TypeError(f"mesh must be a Mesh, as from jax.make_mesh, but is {mesh!r:.80}.")
        names = mesh.axis_names
        axes = names if axis_name is None and len(names) == 1 else axes
        if not axes or not set(axes) <= set(names):
            raise ValueError(
                f"axis_name must say which of the mesh's axes {names} hold the rows, "
                f"but is {axis_name!r}."
            )
    return axes if len(axes) > 1 else next(iter(axes), None)


def _replicated(replicated: object, axes: AxisNames) -> tuple[tuple[str, AxisNames], ...]:
    """Pairs of a sample's name and the axes along which it is the same."""
    entries = replicated.items() if isinstance(replicated, Mapping) else as_axes(replicated)
    pairs: dict[str, Hashable] = dict(
        entry if isinstance(entry, tuple) else (str(entry), axes) for entry in entries
    )
    for name, same_along in pairs.items():
        if str(name).split("[")[0] not in _SAMPLES:
            raise ValueError(
                f"replicated must name arguments, among {_SAMPLES}, but has {name!r:.80}. A "
                "Reference is 'y'."
            )
        if not axes or not set(as_axes(same_along)) <= set(axes):
            raise ValueError(
                f"{name} can be replicated only along the axes in axis_name, which are {axes}. "
                "Give axis_name all the axes that rows are spread over."
            )
    return tuple((name, as_axes(same_along)) for name, same_along in pairs.items())


def as_axes(names: object) -> AxisNames:
    """A tuple of axes' names, from None, one name or several."""
    if names is None:
        return ()
    return tuple(names) if isinstance(names, tuple | list) else (names,)


def axes_of(engine: Engine) -> AxisNames:
    """The axes of the mesh that hold the rows."""
    return as_axes(engine.axis_name)


_DEFAULT = Engine()


def engine_or_default(engine: object) -> Engine:
    """The caller's `engine` argument, checked."""
    if not isinstance(engine, Engine | None):
        raise TypeError(f"engine must be a jmmd.Engine or None, but is {engine!r:.80}.")
    return engine or _DEFAULT


def along(engine: Engine, axes: Sequence[Hashable]) -> Engine:
    """The engine for work on each device, on rows that are spread along these axes."""
    return dataclasses.replace(engine, mesh=None, axis_name=tuple(axes), replicated=())


def num_devices(engine: Engine) -> int:
    """How many devices share the rows."""
    return 1 if engine.axis_name is None else jax.lax.axis_size(engine.axis_name)


def device_index(engine: Engine) -> Count:
    """This device's place among those that share the rows."""
    return 0 if engine.axis_name is None else jax.lax.axis_index(engine.axis_name)


def combine(engine: Engine, tree: PyTree) -> PyTree:
    """Add up what each device found."""
    return tree if engine.axis_name is None else jax.lax.psum(tree, engine.axis_name)


def total(engine: Engine, values: Array) -> Array:
    """The sum over the rows of all devices."""
    return combine(engine, xp.sum(values, axis=0))


def largest(engine: Engine, values: Array) -> Array:
    """The maximum over the rows of all devices, with no gradient."""
    local = xp.max(stop_gradient(values), axis=0)
    return local if engine.axis_name is None else jax.lax.pmax(local, engine.axis_name)


def places_here(engine: Engine, share: int) -> Array:
    """The places of this device's rows, when each device has `share` of them."""
    return device_index(engine) * share + xp.arange(share)


def gathered(engine: Engine, values: AnyArray) -> Array:
    """An entry for each row, from all devices in turn."""
    values = xp.asarray(values)
    if engine.axis_name is None:
        return values
    devices = xp.arange(num_devices(engine)).reshape(-1, *[1] * values.ndim)
    by_device = combine(engine, xp.where(devices == device_index(engine), values, 0))
    return by_device.reshape(-1, *values.shape[1:]).astype(values.dtype)


def local_share(engine: Engine, values: Array) -> Array:
    """The inverse of `gathered`."""
    shares = xp.asarray(values).reshape(num_devices(engine), -1, *values.shape[1:])
    return shares[device_index(engine)]


def local(engine: Engine) -> Engine:
    """The engine for work on one device's rows alone."""
    return along(engine, ())


def weight_of_others(engine: Engine, weights: Array) -> Array:
    """For each row, the weight of all other rows, even if one row has nearly all of it."""
    of_all = total(engine, weights)
    heavy = weights > 0.75 * of_all
    return xp.where(heavy, total(engine, xp.where(heavy, 0, weights)), of_all - weights)


def distinct_share(engine: Engine, weights: Array) -> Array:
    """The weight of the pairs of two different rows."""
    return total(engine, weights * weight_of_others(engine, weights))
