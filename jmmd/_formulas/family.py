"""Radial kernels with a single sigma each, which share a tile of distances for each metric."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import each, joined, xp
from jmmd._formulas.interface import AbstractKernel
from jmmd._formulas.planning import distance_tile, level_of, profile_in, shared_scale
from jmmd._formulas.plans import Frame, Plan, unchanged
from jmmd._formulas.terms import Term
from jmmd._numerics import cast
from jmmd._types import PyTree


class Profiles(NamedTuple):
    """Kernels of one class, stacked: each one's map from a shared tile to k - level."""

    value: Partial
    level: Array


class Family(NamedTuple):
    """A tile, and the kernels that are functions of it."""

    tile: Partial
    profiles: list[Profiles]


def only_term(kernel: AbstractKernel) -> Term | None:
    """The kernel's term, if it is one with no weight."""
    terms = kernel._terms() or []
    return terms[0] if len(terms) == 1 and terms[0].weight is None else None


def shared_metric(kernel: AbstractKernel) -> Callable[..., Array] | None:
    """The metric, if the kernel can join a family."""
    term = only_term(kernel)
    return term.metric if term and term.shares_distances else None


def levelled(stack: Term, frame: Frame) -> Term:
    """A stack of terms of one profile, with their levels."""
    stack = cast(stack, frame.probe.dtype)

    def level(sigma: Array, shape: Array) -> Array:
        return level_of(stack._replace(scale=sigma, shape=shape), frame.probe)

    return stack._replace(level=each(level, stack.scale, stack.shape))


def family(stacks: Sequence[Term], frame: Frame) -> Family:
    """The family of `levelled` stacks that all have one metric. Its rows come from `lay_out`."""
    scale = shared_scale(xp.concatenate([stack.scale for stack in stacks]))
    profiles = [Profiles(profile_in(stack, scale), stack.level) for stack in stacks]
    return Family(distance_tile(stacks[0], frame, scale), profiles)


def alone(plan: Plan) -> Family:
    """The family of one kernel, whose rows come from the plan's `embed`."""
    return Family(plan.tile, [Profiles(Partial(unchanged), xp.reshape(plan.level, 1))])


def of_each_member(
    reduced: Callable[[Array, Array], PyTree],
    families: Sequence[Family],
    a: PyTree,
    b: PyTree,
    at_once: bool = False,
) -> PyTree:
    """`reduced(k - level, level)` of each kernel's tile, stacked. Unless `at_once`, in a loop."""

    def of_member(shared: Array, member: Profiles) -> PyTree:
        return reduced(member.value(shared), member.level)

    results = []
    for tile, stacks in families:
        of_one = functools.partial(of_member, tile(a, b))
        results += [jax.vmap(of_one)(s) if at_once else jax.lax.map(of_one, s) for s in stacks]
    return joined(results)
