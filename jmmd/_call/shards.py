"""Inside the caller's `shard_map` or `pmap`: replicated rows are dealt out, and so count once."""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd import _random
from jmmd._checks import is_key
from jmmd._designs.selection import hashed
from jmmd._devices import (
    Engine,
    along,
    axes_of,
    engine_or_default,
    gathered,
    largest,
    local_share,
    num_devices,
    total,
)
from jmmd._engine.meshes import PerRow, divisible
from jmmd._engine.replicas import Replica
from jmmd._numerics import all_hold
from jmmd._pytree import is_float, is_traced
from jmmd._samples.sample import Sample, mask_of
from jmmd._types import AxisNames, Flag, PyTree


class Shards(NamedTuple):
    """How one sample lies on the devices."""

    split: AxisNames  # along which they hold different rows
    declared: AxisNames | None  # along which the caller says that they hold the same


def shards_of(engine: Engine, named: Mapping[str, Sample]) -> tuple[Engine, list[Shards]]:
    """The engine without the axes along which no sample differs, and how each sample lies."""
    declared = dict(engine.replicated)
    shards, used = [], set()
    for name, sample in named.items():
        same = declared.get(name, declared.get(name.split("[")[0]))
        varying = [axis for axis in axes_of(engine) if _may_vary(sample, axis)]
        split = tuple(axis for axis in varying if axis not in (same or ()))
        shards.append(Shards(split, same))
        used.update(varying)
    return along(engine, [axis for axis in axes_of(engine) if axis in used]), shards


def shard_counts(engine: Engine | None, named: Mapping[str, Sample]) -> list[int]:
    """How many different shards each sample has. It is 1 outside the caller's `shard_map`."""
    engine = engine_or_default(engine)
    if not takes_shards(engine):
        return [1] * len(named)
    return [num_devices(along(engine, shards.split)) for shards in shards_of(engine, named)[1]]


def takes_shards(engine: Engine) -> bool:
    """Whether the engine is for a call inside the caller's `shard_map` or `pmap`."""
    return engine.mesh is None and engine.axis_name is not None


def is_tracked(axis: Hashable) -> bool:
    """Whether JAX's types say what varies along an axis: not in `pmap`, or without `check_vma`."""
    try:
        return axis in jax.typeof(jax.lax.axis_index(axis)).mat.varying
    except NameError:
        raise ValueError(
            f"No shard_map or pmap round this call has the axis {axis!r}. To spread the rows "
            "from here, give the Engine a mesh too."
        ) from None


def _may_vary(tree: PyTree, axis: Hashable) -> bool:
    tracked = is_tracked(axis)
    traced = filter(is_traced, jax.tree.leaves(tree))
    return any(not tracked or axis in jax.typeof(leaf).mat.varying for leaf in traced)


def dealt(engine: Engine, shards: Shards, rows: Sample | PerRow) -> tuple[PyTree, Replica | None]:
    """The share of a `Sample` or `PerRow` that this device sums, and all that it holds of it."""
    return (rows, None) if shards.split == axes_of(engine) else _dealt(engine, shards.split, rows)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _dealt(
    engine: Engine, split: AxisNames, rows: Sample | PerRow
) -> tuple[PyTree, Replica | None]:
    fetched, alike = _plan(engine, split, len(jax.tree.leaves(rows)[0]))
    rows = divisible(jax.tree.map(functools.partial(gathered, fetched), rows), num_devices(alike))
    replica = Replica(rows, len(axes_of(engine)) - len(axes_of(alike)))
    share = jax.tree.map(functools.partial(local_share, alike), rows)
    return share, replica if num_devices(alike) > 1 else None


def returned(engine: Engine, shards: Shards, rows: int, per_row: PerRow) -> PerRow:
    """The inverse of `dealt`, for a sample that had so many rows on each device."""
    if shards.split == axes_of(engine):
        return per_row
    fetched, alike = _plan(engine, shards.split, rows)
    size = rows * num_devices(fetched)
    return jax.tree.map(
        lambda values: local_share(fetched, gathered(alike, values)[:size]), per_row
    )


def _plan(engine: Engine, split: AxisNames, rows: int) -> tuple[Engine, Engine]:
    """The devices whose rows are first gathered, and those that then hold the same.

    Shares follow the order of the axes, so only leading axes can stay split, and only if no
    padding would come between their shards.
    """
    kept = len(list(itertools.takewhile(split.__contains__, axes_of(engine))))
    if rows * num_devices(along(engine, split)) % num_devices(engine):
        kept = 0
    return along(engine, split[kept:]), along(engine, axes_of(engine)[kept:])


def with_one_key(engine: Engine, arg: PyTree) -> PyTree:
    """The argument, or the first device's if it is a key: all must make the same choices."""
    if not is_key(arg) or not any(_may_vary(arg, axis) for axis in axes_of(engine)):
        return arg
    key = _random.typed(arg)
    first = gathered(engine, jax.random.key_data(key)[None])[0]
    return jax.random.wrap_key_data(first, impl=jax.random.key_impl(key))


def lie_as_said(
    engine: Engine, shards: Sequence[Shards], samples: Sequence[Sample], copies_matter: bool
) -> Flag:
    """Whether declared copies are equal and, if that matters, no others are."""
    checks = []
    for (split, declared), sample in zip(shards, samples, strict=True):
        equal = tuple(axis for axis in declared or () if axis in axes_of(engine))
        unequal = split if copies_matter and declared != () else ()
        unequal = tuple(axis for axis in unequal if jax.lax.axis_size(axis) > 1)
        if equal or unequal:
            checks.append(_compared(engine, equal, unequal, jax.lax.stop_gradient(sample)))
    return all_hold(checks)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _compared(engine: Engine, equal: AxisNames, unequal: AxisNames, sample: Sample) -> Flag:
    """Whether the shards are all equal along some axes, and along none of the others.

    Constant rows are equal by nature, and pass.
    """
    kept = mask_of(sample)
    places = hashed(jnp.arange(len(kept)))
    rows = sum(hashed(_hashed_rows(leaf) + places) for leaf in jax.tree.leaves(sample))
    shard = jnp.sum(rows, where=kept, dtype=np.uint32, keepdims=True)

    def same(devices: Engine, values: Array, counted: Flag) -> Array:
        # The greatest complement is that of the least value, so one maximum finds both ends.
        with_complements = jnp.where(counted, jnp.stack([values, ~values]), 0)
        greatest, complement = largest(devices, with_complements.T)
        return greatest <= ~complement

    def all_same(axis: Hashable) -> Array:
        return total(engine, ~same(along(engine, [axis]), shard, True)[None]) == 0

    checks = [all_same(axis) for axis in equal]
    if unequal:
        constant = same(engine, _hashed_rows(sample.points), kept)
        checks += [constant | ~all_same(axis) for axis in unequal]
    return all_hold(checks)


def _hashed_rows(values: Array) -> Array:
    """32 bits for each row, which differ if the rows do."""
    if values.dtype.itemsize < 4:
        values = values.astype(np.float32 if is_float(values) else np.int32)
    bits = jax.lax.bitcast_convert_type(values, np.uint32).reshape(len(values), -1)
    return jnp.sum(hashed(bits + hashed(jnp.arange(bits.shape[1]))), axis=1, dtype=np.uint32)
