"""Several kernels on the same rows, sharing a tile of distances where they can."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jmmd._kernels.base import Kernel
from jmmd._kernels.distances import lay_out
from jmmd._kernels.radial import Radial
from jmmd._pytree import PyTree


class Group(NamedTuple):
    """Kernels whose tiles are made together."""

    members: list[int]
    embed: Callable[[Array], PyTree]
    each_tile: Callable[..., PyTree]  # (reduce, a, b) -> reduce(tile, level) for each member
    levels: Array


def group(kernels: Mapping[int, Kernel], probe: Array) -> list[Group]:
    """One group per metric for the kernels with a single sigma, and one for each other kernel."""
    groups = []
    by_metric: dict[Any, dict[Any, dict[int, Radial]]] = {}
    for i, kernel in kernels.items():
        if isinstance(kernel, Radial) and jnp.ndim(kernel.sigma) == 0:
            by_class = by_metric.setdefault(kernel._metric(), {})
            by_class.setdefault(jax.tree.structure(kernel), {})[i] = kernel
        else:
            embed, tile, level = kernel._plan(probe, True)
            groups.append(
                Group([i], embed, functools.partial(_alone, tile, level), jnp.reshape(level, 1))
            )
    return groups + [_sharing(list(by_class.values()), probe) for by_class in by_metric.values()]


def _sharing(classes: list[dict[int, Radial]], probe: Array) -> Group:
    stacks = [jax.tree.map(lambda *leaves: jnp.stack(leaves), *c.values()) for c in classes]
    sigmas = jax.lax.stop_gradient(jnp.concatenate([stack.sigma for stack in stacks]))
    # The narrowest kernel decides how exact distances must be, short of overflowing the widest's.
    unit = jnp.maximum(sigmas.min(), 1e-9 * sigmas.max())
    profile_of = jax.vmap(lambda kernel: kernel._profile(probe, unit, True))
    profiles = [profile_of(stack) for stack in stacks]
    levels = [level for _, level in profiles]
    distance = stacks[0]._distance(probe, unit)

    def each_tile(reduce: Any, a: PyTree, b: PyTree) -> PyTree:
        shared = distance(a, b)
        found = [jax.lax.map(lambda one: reduce(one[0](shared), one[1]), p) for p in profiles]
        return jax.tree.map(lambda *values: jnp.concatenate(values), *found)

    return Group([i for c in classes for i in c], lay_out, each_tile, jnp.concatenate(levels))


def _alone(tile: Callable[..., Array], level: Array, reduce: Any, a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(lambda value: value[None], reduce(tile(a, b), level))
