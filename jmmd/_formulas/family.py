"""Radial kernels with a single sigma each, which share a tile of distances for each metric."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import each, stacked, xp
from jmmd._formulas.interface import AbstractKernel
from jmmd._formulas.planning import distance_tile, level_of, profile_in, shared_scale
from jmmd._formulas.plans import Frame
from jmmd._formulas.terms import Term
from jmmd._numerics import cast


class Profiles(NamedTuple):
    """Kernels of one class, stacked: each one's map from a shared tile to k - level."""

    value: Partial
    level: Any


class Family(NamedTuple):
    """A tile, and the kernels that are functions of it."""

    tile: Partial
    profiles: list[Profiles]


def only_term(kernel: AbstractKernel) -> Term | None:
    """The kernel's term, if it is one with no weight."""
    terms = kernel._terms() or []
    return terms[0] if len(terms) == 1 and terms[0].weight is None else None


def shared_metric(kernel: AbstractKernel) -> Any:
    """The metric, if the kernel can join a family."""
    term = only_term(kernel)
    return term.metric if term and term.shares_distances else None


def levelled(terms: Sequence[Term], frame: Frame) -> Term:
    """Terms of one profile as a stack, with their levels."""
    stack = stacked(cast(terms, frame.probe.dtype))

    def level(sigma: Array, shape: Array) -> Array:
        return level_of(stack._replace(scale=sigma, shape=shape), frame.probe)

    return stack._replace(level=each(level, stack.scale, stack.shape))


def family(stacks: Sequence[Term], frame: Frame) -> Family:
    """From stacks that are `levelled`, all with one metric. Rows come from `lay_out`."""
    scale = shared_scale(xp.concatenate([stack.scale for stack in stacks]))
    profiles = [Profiles(profile_in(stack, scale), stack.level) for stack in stacks]
    return Family(distance_tile(stacks[0], frame, scale), profiles)
