"""What an optimiser sees of a kernel: which parameters move, and on what scale."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from jmmd._arrays import xp
from jmmd._call import Given
from jmmd._formulas.interface import is_kernel
from jmmd._kernels.base import Kernel
from jmmd._pytree import filled, is_float
from jmmd._types import Flag, PyTree

# For each of a kernel's leaves, how it moves: by factors ("scale"), by sums ("add"), by factors if
# it starts as a positive number or vector ("guess"), or not at all ("none").
StepRules = tuple[str, ...]

# A scale is shown as this plus log(value / start), whatever the data's unit. It is not 0, since
# some optimisers take steps in proportion to the parameter.
_LOG_START = 3.0
_STATISTICS = {"batch_stats", "BatchStat", "StateIndex", "State"}  # as Flax and Equinox name them
_REMEDY = (
    "trainable must be True, False, a dict by field name such as {'params': False}, or the "
    "kernel's own tree with a boolean for any part"
)


def rules_of(kernel: Kernel, trainable: PyTree) -> StepRules:
    """How each of the kernel's leaves moves, if `trainable` lets it."""
    flags = _flags(True if trainable is None else trainable, kernel)
    rules = jax.tree.leaves(_declared(kernel))
    return tuple(rule if flag else "none" for rule, flag in zip(rules, flags, strict=True))


def parameters(rules: StepRules, kernel: Kernel) -> PyTree:
    """The kernel's tree as the optimiser first sees it, with `None` for what stays."""
    return by_rule(
        lambda rule, leaf: xp.where(on_log_scale(rule, leaf), _LOG_START, leaf), rules, kernel
    )


def moved(rules: StepRules, start: Kernel, params: PyTree) -> Kernel:
    """The kernel at these parameters, which are relative to `start`."""

    def move(rule: str, first: Array, param: Array) -> Array:
        log = on_log_scale(rule, first)
        return xp.where(log, first * xp.exp(xp.where(log, param - _LOG_START, 0)), param)

    return filled(by_rule(move, rules, start, params), start)


def learned(rules: StepRules, kernel: Kernel) -> Given:
    """What a core returns to stand for the caller's kernel, with the leaves that have moved."""
    return Given(0, by_rule(lambda _, leaf: leaf, rules, kernel))


def by_rule(
    function: Callable[..., PyTree], rules: StepRules, kernel: Kernel, *trees: PyTree
) -> PyTree:
    """`function(rule, leaf, *other leaves)` for each leaf that moves, and `None` for the rest."""
    return jax.tree.map(
        lambda rule, *leaves: None if rule == "none" else function(rule, *leaves),
        jax.tree.unflatten(jax.tree.structure(kernel), rules),
        kernel,
        *trees,
    )


def on_log_scale(rule: str, start: Array) -> Flag:
    """Whether a leaf with this rule and this start moves by factors."""
    return xp.all(start > 0) if rule == "guess" and np.ndim(start) <= 1 else rule == "scale"


def moves_sigma(rules: StepRules, kernel: Kernel) -> bool:
    """Whether a radial kernel's bandwidth moves."""
    return by_rule(lambda _, leaf: leaf, rules, kernel).sigma is not None


def count_of(rules: StepRules, kernel: Kernel) -> int:
    """How many numbers of the kernel move."""
    return sum(jax.tree.leaves(by_rule(lambda _, leaf: np.size(leaf), rules, kernel)))


def step_units(rules: StepRules, start: Kernel, params: PyTree, dtype: DTypeLike) -> Array:
    """For each parameter, a change that counts as large: 1 on a log scale, or its array's norm."""

    def size(rule: str, first: Array, param: Array) -> Array:
        norm = xp.sqrt(xp.maximum(xp.sum(param**2), 1))
        return xp.where(on_log_scale(rule, first), xp.ones_like(param), norm)

    return flat(by_rule(size, rules, start, params), dtype)


def flat(tree: PyTree, dtype: DTypeLike) -> Array:
    """A tree's leaves as one vector."""
    return xp.concatenate([xp.zeros(0, dtype), *map(xp.ravel, jax.tree.leaves(tree))], dtype=dtype)


def unflat(vector: Array, like: PyTree) -> PyTree:
    """The inverse of `flat`, for a tree that is `like` this one."""
    structure: PyTreeDef
    leaves, structure = jax.tree.flatten(like)
    pieces = xp.split(vector, np.cumsum([np.size(leaf) for leaf in leaves[:-1]], dtype=int))
    return structure.unflatten(map(xp.reshape, pieces, map(np.shape, leaves)))


def _declared(kernel: Kernel) -> Kernel:
    """The kernel's tree, with the rule that its fields declare in place of each leaf."""

    def is_kernel_or_statistics(node: PyTree) -> bool:
        return is_kernel(node) or type(node).__name__ in _STATISTICS

    def rules(declared: str, value: PyTree) -> PyTree:
        def rule(path: tuple[object, ...], node: PyTree) -> PyTree:
            if is_kernel(node):
                return _declared(node)
            names = {type(node).__name__, *(getattr(key, "key", None) for key in path)}
            fixed = names & _STATISTICS
            return jax.tree.map(lambda v: declared if is_float(v) and not fixed else "none", node)

        return jax.tree.map_with_path(rule, value, is_leaf=is_kernel_or_statistics)

    return kernel._replace(
        **{name: rules(meta.get("step", "guess"), value) for name, value, meta in kernel._fields()}
    )


def _flags(trainable: PyTree, part: PyTree) -> list[bool]:
    """One boolean for each leaf of `part`."""
    if isinstance(trainable, Mapping) and is_kernel(part):
        fields = {name: value for name, value, _ in part._fields()}
        if unknown := sorted(trainable.keys() - fields.keys()):
            raise ValueError(f"{_REMEDY}. {type(part).__name__} has {[*fields]}, not {unknown}.")
        return [f for k in sorted(fields) for f in _flags(trainable.get(k, True), fields[k])]
    if isinstance(trainable, bool | np.bool_) or (type(trainable) is float and trainable == 1):
        return [bool(trainable)] * len(jax.tree.leaves(part))  # RBF(True) holds 1.0
    structure: PyTreeDef
    flags, structure = jax.tree.flatten(trainable, lambda node: node is not trainable)
    try:
        parts = structure.flatten_up_to(part)
    except ValueError:
        parts = None
    if parts is None or structure == jax.tree.structure(0):
        raise ValueError(f"{_REMEDY}, but has {trainable!r:.80} for {part!r:.80}.")
    return [flag for pair in zip(flags, parts, strict=True) for flag in _flags(*pair)]
