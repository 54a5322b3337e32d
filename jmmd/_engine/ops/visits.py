"""What `xla` does with one tile of pairs."""

import dataclasses
from collections.abc import Callable
from operator import itemgetter

import jax
import jax.numpy as jnp
from jax import Array

from jmmd._engine.ops.spec import Spec
from jmmd._engine.sums import Sums, by_cell
from jmmd._formulas.family import of_each_member
from jmmd._pytree import STATIC, Frozen
from jmmd._samples.rows import Rows, length
from jmmd._types import MaybeNone, PyTree

_STRIPS = 8
_ENTRIES_AT_ONCE = 2**25  # up to here, an accelerator takes all members' tiles in one step

OffDiagonal = Callable[..., Array]  # zeroes the entries of a tile that pair a row with itself


class Shared(Frozen):
    """What every tile of a block needs beside its rows, whose `data` is a dict by field."""

    spec: Spec = dataclasses.field(metadata=STATIC)
    on_cpu: bool = dataclasses.field(metadata=STATIC)
    block: int | None = dataclasses.field(metadata=STATIC)  # None if both sides' rows are pooled
    tiles: list[PyTree]  # a `Partial` for each factor, or a `Family` for each metric of the members
    factors: Array | MaybeNone  # of a total's blocks
    cotangents: dict[str, Array | MaybeNone]  # of the results that are not for each row


def visit(shared: Shared, a: Rows, b: Rows, off_diagonal: OffDiagonal) -> Sums:
    """The tile's part of each result. The total is a dict by name."""
    spec = shared.spec
    if "total" in spec.results:
        return Sums({"total": _total(shared, a, b, off_diagonal)})

    def reduced(k: Array) -> Sums:
        k = _counted(off_diagonal(k), a, b)
        totals = {}
        if "square" in spec.results:
            totals["square"] = a.weight @ ((k * k) @ b.weight)
        if spec.cells:
            by_a = by_cell(a.data["cells"], a.weight, k, spec.cells)
            totals["table"] = by_cell(b.data["cells"], b.weight, by_a.T, spec.cells).T
            return Sums(totals)
        # Within one sample a tile stands for its mirror image too.
        both = "b.sums" in spec.results or spec.sides == "a"
        return Sums(totals, k @ b.weight, a.weight @ k if both else None)

    if not spec.members:
        return reduced(_values(shared, a, b))
    members = sum(len(group.terms) for group in spec.groups)
    at_once = not shared.on_cpu and members * length(a) * length(b) <= _ENTRIES_AT_ONCE
    points = a.data["points"][0], b.data["points"][0]
    totals, *per_row = of_each_member(lambda k, _: reduced(k), shared.tiles, *points, at_once)
    return Sums(totals, *jax.tree.map(jnp.transpose, per_row))


def objective(shared: Shared, a: Rows, b: Rows, off_diagonal: OffDiagonal) -> Array:
    """The tile's part of the number whose gradient a backward pass gives."""
    totals, *per_row = visit(shared, a, b, off_diagonal)
    if "total" in totals:
        return totals["total"]
    within = shared.spec.sides == "a"
    cotangents = dict(shared.cotangents)
    if within and "table" in totals:
        cotangents["table"] = (cotangents["table"] + cotangents["table"].mT) / 2
    parts = [jnp.sum(cotangents[name] * total) for name, total in totals.items()]
    for rows, sums in zip((a, b), per_row, strict=True):
        if sums is not None:
            parts.append(jnp.sum(rows.data["cotangents"] * sums) / (2 if within else 1))
    return sum(parts[1:], parts[0])


def between_units(k: Array, units_a: Array | None, units_b: Array | None) -> Array:
    """A tile without the pairs within one unit, if there are units."""
    return k if units_a is None else jnp.where(units_a[:, None] == units_b, 0, k)


def _counted(k: Array, a: Rows, b: Rows) -> Array:
    k = between_units(k, a.data["units"], b.data["units"])
    strata = a.data["strata"]
    return k if strata is None else jnp.where(strata[:, None] == b.data["strata"], k, 0)


def _values(shared: Shared, a: Rows, b: Rows) -> Array:
    *others, last = (
        tile(*points)
        for tile, *points in zip(shared.tiles, a.data["points"], b.data["points"], strict=True)
    )
    if a.data["offsets"] is not None:
        last -= a.data["offsets"][:, None] + b.data["offsets"]
    return others[0] * last if others else last


def _total(shared: Shared, a: Rows, b: Rows, off_diagonal: OffDiagonal) -> Array:
    factors = shared.factors

    def values(rows: Rows, first_row: int = 0) -> Array:
        k = _counted(off_diagonal(_values(shared, rows, b), first_row), rows, b)
        if shared.block is not None:
            return k
        of_block = dict(zip(shared.spec.blocks, factors, strict=True))
        second = rows.data["second"][:, None]  # whether each pooled row is from the second side
        within = jnp.where(second, of_block[1, 1], of_block[0, 0])
        return k * jnp.where(second == b.data["second"], within, of_block[0, 1] / 2)

    factor = 1 if shared.block is None else factors[shared.block]
    height, uneven = divmod(length(a), _STRIPS)
    few_features = all(leaf.ndim == 1 for leaf in jax.tree.leaves(a))  # as `lay_out` leaves them
    in_strips = shared.on_cpu and few_features and shared.spec.mode == "forward"
    if not in_strips or uneven or height < 32:
        return factor * (a.weight @ (values(a) @ b.weight))
    # With few features, storing a tile costs a CPU as much as computing it. So add up strips of it.
    folded = jnp.zeros((), a.weight.dtype)
    for start in range(0, length(a), height):
        strip = jax.tree.map(itemgetter(slice(start, start + height)), a)
        folded += strip.weight[:, None] * values(strip, start)
    return factor * jnp.sum(folded @ b.weight)
