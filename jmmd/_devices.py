"""Where a computation runs: the `Engine` options, and what its devices share."""

import dataclasses
from typing import Any

import jax

from jmmd._arrays import stop_gradient, xp
from jmmd._checks import check_count
from jmmd._pytree import PyTree

_BACKENDS = ("auto", "native", "jax")
_PRECISIONS = ("highest", "high", "default", "float32", "tensorfloat32", "bfloat16")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Engine:
    """How sums over pairs are run. It changes speed, memory and rounding only.

    Args:
        tile_size: Rows per side of a tile of JAX code, which `"auto"` then uses. `None` chooses
            from the device and the shapes.
        precision: The precision of every matmul. On a GPU or TPU only `"highest"` is float32;
            `"high"` and `"default"` are quicker there and keep about three digits.
        mesh: A `jax.sharding.Mesh` to spread the rows over.
        axis_name: The axis of `mesh` that holds the rows, needed if it has several. With no
            mesh, the axis of your own `shard_map`: each device passes its rows, and gets the
            result for all of them.
        backend: `"auto"` sums built-in kernels in native code on a CPU, if that was built. `"jax"`
            makes no custom call, as `jax.export` for a CPU needs. `"native"` raises for a kernel or
            a sum that native code cannot serve.

    Examples:
        >>> engine = jmmd.Engine(tile_size=2)
        >>> print(f"{jmmd.mmd2([0, 1, 2], [1, 2, 4], jmmd.RBF(1.0), engine=engine):.4f}")
        0.2221
    """

    tile_size: int | None = None
    precision: Any = "highest"
    mesh: Any = None
    axis_name: str | None = None
    backend: str = dataclasses.field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        if self.backend not in _BACKENDS:
            raise ValueError(f"backend must be one of {_BACKENDS}, but is {self.backend!r}.")
        if self.tile_size is not None:
            check_count(self.tile_size, "tile_size", 1)
        if isinstance(self.precision, jax.lax.Precision):
            object.__setattr__(self, "precision", self.precision.name.lower())
        if self.precision not in _PRECISIONS:
            raise ValueError(f"precision must be one of {_PRECISIONS}, but is {self.precision!r}.")
        if self.mesh is None:
            return
        if not isinstance(self.mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh):
            raise TypeError(
                f"mesh must be a Mesh, as from jax.make_mesh, but is {self.mesh!r:.80}."
            )
        names = self.mesh.axis_names
        if self.axis_name is None and len(names) == 1:
            object.__setattr__(self, "axis_name", names[0])
        if self.axis_name not in names:
            raise ValueError(
                f"axis_name must say which of the mesh's axes {names} holds the rows, "
                f"but is {self.axis_name!r}."
            )


def num_devices(engine: Engine) -> int:
    return 1 if engine.axis_name is None else jax.lax.axis_size(engine.axis_name)


def device_index(engine: Engine) -> Any:
    return 0 if engine.axis_name is None else jax.lax.axis_index(engine.axis_name)


def combine(engine: Engine, tree: PyTree) -> PyTree:
    """Add up what each device found."""
    return tree if engine.axis_name is None else jax.lax.psum(tree, engine.axis_name)


def total(engine: Engine, values: Any) -> Any:
    """The sum over the rows of all devices."""
    return combine(engine, xp.sum(values, axis=0))


def largest(engine: Engine, values: Any) -> Any:
    """The maximum over the rows of all devices, with no gradient."""
    local = xp.max(stop_gradient(values), axis=0)
    return local if engine.axis_name is None else jax.lax.pmax(local, engine.axis_name)


def places_here(engine: Engine, share: int) -> Any:
    """The places of this device's rows, when each device has `share` of them."""
    return device_index(engine) * share + xp.arange(share)


def gathered(engine: Engine, values: Any) -> Any:
    """A number for each row, from all devices in turn."""
    values = xp.asarray(values)
    if engine.axis_name is None:
        return values
    here = xp.arange(num_devices(engine))[:, None] == device_index(engine)
    return combine(engine, xp.where(here, values, 0)).ravel().astype(values.dtype)


def own_share(engine: Engine, values: Any) -> Any:
    """The inverse of `gathered`."""
    return values.reshape(num_devices(engine), -1)[device_index(engine)]


def local(engine: Engine) -> Engine:
    """The engine for work on one device's rows alone."""
    return dataclasses.replace(engine, mesh=None, axis_name=None)


def others(engine: Engine, weights: Any) -> Any:
    """For each row, the weight of all other rows, even if one row has nearly all of it."""
    whole = total(engine, weights)
    heavy = weights > 0.75 * whole
    return xp.where(heavy, total(engine, xp.where(heavy, 0, weights)), whole - weights)


def distinct_share(engine: Engine, weights: Any) -> Any:
    """The weight of the pairs of two different rows."""
    return total(engine, weights * others(engine, weights))
