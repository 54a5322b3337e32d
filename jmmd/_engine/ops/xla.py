"""The operations in plain JAX, a tile of pairs at a time: for every kernel, on every machine.

The form of the distance is chosen once, outside the loop over tiles. A backward pass takes each
tile's gradient while the tile is at hand, so it keeps nothing from a forward one.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import any_in_batch, joined, stop_gradient
from jmmd._engine.ops import survey
from jmmd._engine.ops.spec import Arrays, Side, Spec, derivatives, numbered, sides_in, terms_in
from jmmd._engine.ops.visits import OffDiagonal, Shared, objective, visit
from jmmd._engine.sums import Sums, added
from jmmd._engine.tiles import Tiles, cut, over_tiles, padded_tile, tile_limit
from jmmd._formulas import distances
from jmmd._formulas.distances import DistanceForm
from jmmd._formulas.family import family
from jmmd._formulas.planning import plan_of, shared_scale
from jmmd._formulas.plans import Frame, Plan, sum_plan
from jmmd._numerics import nan_unless
from jmmd._pytree import filled, is_float
from jmmd._samples.rows import Rows, length
from jmmd._types import PyTree

_KINKED = {"laplace", "matern1", "energy"}  # whose slope jumps at a tie
_FEW_COLUMNS = 16  # up to here, an accelerator takes differences however many the rows are
_MOST_DIFFERENCES = 2**28  # in one tile, in case a compiler should store them all
_SMALL_ON_CPU = 2**23  # pairs times columns, up to which one tile of both sides is the quickest


class _Style(NamedTuple):
    """What is settled before the loop over tiles."""

    on_cpu: bool
    form: DistanceForm
    typical: survey.Typical | None  # None for a kernel's own `tiles`


class _Block(NamedTuple):
    """Two sides in tiles, or one."""

    a: Tiles
    b: Tiles | None


def supports(spec: Spec) -> bool:
    """Plain JAX has every pass."""
    return True


def forward(spec: Spec, arrays: Arrays, *, on_cpu: bool) -> Arrays:
    """The results that the `Spec` names."""
    return _in_one_form(_forward, spec, arrays, on_cpu)


def backward(spec: Spec, arrays: Arrays, *, on_cpu: bool) -> Arrays:
    """The gradients in the arrays that are moving."""
    return _in_one_form(_backward, spec, arrays, on_cpu)


def tangent(spec: Spec, arrays: Arrays, *, on_cpu: bool) -> Arrays:
    """The results' tangents, from those of the arrays that are moving."""

    def results(moved: Arrays) -> Arrays:
        return forward(spec._replace(mode="forward", moving=()), arrays | moved, on_cpu=on_cpu)

    primals = {name: arrays[name] for name in spec.moving}
    tangents = {name: arrays[f"d{name}"] for name in spec.moving}
    _, changes = jax.jvp(results, [primals], [tangents])
    return {f"d{name}": change for name, change in changes.items()}


def one_pair(spec: Spec, arrays: Arrays) -> list[Array]:
    """A kernel's `tiles` on the first row, which shows what they close over."""
    row = jax.tree.map(lambda array: array[:1], sides_in(spec, arrays)[0].points)
    tiles = spec.trees.tiles.unflatten(numbered(arrays, "tiles."))
    return [tile(points, points) for tile, points in zip(tiles, row, strict=True)]


def _in_one_form(
    summed: Callable[[Spec, Arrays, _Style], Arrays], spec: Spec, arrays: Arrays, on_cpu: bool
) -> Arrays:
    """`summed`, with the form of the distance that suits the machine and these rows."""
    if spec.trees:
        return summed(spec, arrays, _Style(on_cpu, DistanceForm.BY_TILE, None))
    profiles = {profile for group in spec.groups for profile, _ in group.terms}
    if not on_cpu:
        arrays = _fenced(arrays, lambda name: name.startswith("d"))
    if not on_cpu and profiles & _KINKED:  # a fused product would part rows that are tied
        arrays = _fenced(arrays, lambda name: ".points." in name)
    sides = survey.cleaned_sides(spec, stop_gradient(arrays))
    typical = survey.typical(spec, arrays, sides[0])

    def in_form(form: DistanceForm) -> Arrays:
        return summed(spec, arrays, _Style(on_cpu, form, typical))

    columns = max(matrix.shape[1] for matrix in sides[0].points)
    few = columns <= _FEW_COLUMNS or survey.differences_in(spec, sides) <= survey.FEW_DIFFERENCES
    if not on_cpu and (few or profiles <= {"laplace", "constant"}):
        outputs = in_form(DistanceForm.BROADCAST)
    elif (far := _any_far(spec, stop_gradient(arrays), sides, typical)) is None:
        outputs = in_form(DistanceForm.BY_TILE)
    else:
        by_differences = functools.partial(
            in_form, DistanceForm.DIFFERENCES if on_cpu else DistanceForm.BROADCAST
        )
        outputs = jax.lax.cond(
            any_in_batch(far), by_differences, lambda: in_form(DistanceForm.PRODUCTS)
        )
    if not on_cpu and "total" not in spec.results:
        outputs = _fenced(outputs, lambda _: True)
    return nan_unless(survey.is_sound(spec, arrays), outputs)


def _fenced(arrays: Arrays, is_chosen: Callable[[str], bool]) -> Arrays:
    """XLA's GPU compiler would spend seconds on ways to fuse these with the pairs' arithmetic."""
    chosen = {name: array for name, array in arrays.items() if is_chosen(name)}
    return arrays | jax.lax.optimization_barrier(chosen)


def _any_far(
    spec: Spec, arrays: Arrays, sides: list[Side], typical: survey.Typical
) -> Array | None:
    """Whether a row is too far from the origin for products, or None if no term takes them."""
    flags = []
    for (source, _), terms in zip(spec.groups, terms_in(spec, arrays), strict=True):
        first, origin = terms[0], typical.origins[source]
        if first.takes_products(len(origin)):
            shared = spec.members or first.shares_distances
            scale = shared_scale(jnp.hstack([t.scale for t in terms])) if shared else first.scale
            rows = jnp.concatenate([side.points[source] for side in sides])
            flags.append(distances.any_far(origin, scale, rows))
    return functools.reduce(operator.or_, flags) if flags else None


def _forward(spec: Spec, arrays: Arrays, style: _Style) -> Arrays:
    shared, (block,) = _arranged(spec, arrays, style, pooled=True)
    each_tile = Partial(visit, shared)
    totals, *per_row = over_tiles(each_tile, block.a, block.b, spec.distinct)
    if spec.cells and block.b is None:
        totals["table"] = (totals["table"] + totals["table"].mT) / 2
    for name, side, sums in zip(spec.sides, sides_in(spec, arrays), per_row, strict=False):
        if f"{name}.sums" in spec.results:
            sums = sums[: len(side.weights)].T
            places = jnp.arange(len(side.weights))
            sums = sums if side.filled is None else jnp.where(places < side.filled, sums, 0)
            totals[f"{name}.sums"] = sums
    return totals


def _backward(spec: Spec, arrays: Arrays, style: _Style) -> Arrays:
    """The loops find the gradients in the tiles, and JAX takes those back to the operands."""
    pooled = _is_quicker_pooled(spec, arrays, style)
    # For each block, the sides that its rows are from, and those that its columns are from.
    side_names = [(spec.sides[i], spec.sides[j]) for i, j in spec.blocks]
    side_names = [(spec.sides, spec.sides)] if pooled else side_names

    def arranged(moved: Arrays) -> tuple[PyTree, PyTree]:
        shared, blocks = _arranged(spec, arrays | moved, style, pooled)
        rows = [
            [_moving_rows(spec, ours, a.rows), b and _moving_rows(spec, theirs, b.rows)]
            for (a, b), (ours, theirs) in zip(blocks, side_names, strict=True)
        ]
        return (_moving_shared(spec, shared), rows), (shared, blocks)

    moving = {name: arrays[name] for name in spec.moving}
    _, pull, (shared, blocks) = jax.vjp(arranged, moving, has_aux=True)
    totals, in_rows = [], []
    for number, (block, names) in enumerate(zip(blocks, side_names, strict=True)):
        here = shared if pooled else shared._replace(block=number)
        each_tile = Partial(functools.partial(_with_gradients, spec, names), here)
        (value, in_shared), in_a, in_b = over_tiles(each_tile, block.a, block.b, spec.distinct)
        totals.append((value, in_shared._replace(block=shared.block)))
        if block.b is None:  # each row stands on both sides of its pairs
            in_a, in_b = jax.tree.map(lambda gradient: 2 * gradient, in_a), None
        in_rows.append([_like_tiles(in_a, block.a), block.b and _like_tiles(in_b, block.b)])
    total, in_shared = functools.reduce(added, totals)
    (gradients,) = pull((in_shared, in_rows))
    outputs = dict(zip(derivatives(spec.moving), map(gradients.get, spec.moving), strict=True))
    return outputs | ({"total": total} if "total" in spec.results else {})


def _with_gradients(
    spec: Spec, names: tuple[str, str], shared: Shared, a: Rows, b: Rows, off_diagonal: OffDiagonal
) -> Sums:
    def of_moving(*moved: PyTree) -> Array:
        here, ours, theirs = filled(moved, (shared, a, b))
        return objective(here, ours, theirs, off_diagonal)

    rows = (_moving_rows(spec, *side) for side in zip(names, (a, b), strict=True))
    value, (in_shared, in_a, in_b) = jax.value_and_grad(of_moving, (0, 1, 2))(
        _moving_shared(spec, shared), *rows
    )
    return Sums((value, in_shared), in_a, in_b)


def _floats_if(moves: bool, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf if moves and is_float(leaf) else None, tree)


def _moving_shared(spec: Spec, shared: Shared) -> Shared:
    """What the tiles share, with None for each array in which no gradient is wanted."""
    return _floats_if(False, shared)._replace(
        tiles=_floats_if(spec.moves(("parameters", "scales", "tiles")), shared.tiles),
        factors=_floats_if(spec.moves("factors"), shared.factors),
    )


def _moving_rows(spec: Spec, names: str, rows: Rows) -> Rows:
    """Rows of the named sides, with None for each array in which no gradient is wanted."""

    def moves(field: str) -> bool:
        return spec.moves(tuple(f"{name}.{field}" for name in names))

    # The rows of a centred polynomial are embedded with its parameters.
    centred = any("origins" in name for name in spec.operands) and spec.moves("parameters")
    data = {
        field: _floats_if(moves(field) or (centred and field == "points"), values)
        for field, values in rows.data.items()
    }
    return Rows(data, _floats_if(moves("weights"), rows.weight))


def _like_tiles(per_row: PyTree, tiles: Tiles) -> PyTree:
    shape = tiles.rows.weight.shape
    return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), per_row)


def _is_quicker_pooled(spec: Spec, arrays: Arrays, style: _Style) -> bool:
    """Pooled rows need only one loop, but all of them then get a gradient if any does."""
    if len(spec.blocks) == 1:
        return False
    sides = sides_in(spec, arrays)
    rows = sum(len(side.weights) for side in sides)
    columns = sum(leaf[0].size for leaf in jax.tree.leaves(sides[0].points))
    small = style.on_cpu and not spec.trees and rows**2 * (columns + 32) <= _SMALL_ON_CPU
    alike = spec.moves("a.points") == spec.moves("b.points")
    return small or alike or style.form in (DistanceForm.BROADCAST, DistanceForm.DIFFERENCES)


def _arranged(
    spec: Spec, arrays: Arrays, style: _Style, pooled: bool
) -> tuple[Shared, list[_Block]]:
    """What all visits share, and each block's tiles. Several blocks that are `pooled` make one."""
    sides = survey.cleaned_sides(spec, arrays)
    tiles, embed = _kernel(spec, arrays, style)

    def rows_of(side: Side) -> Rows:
        fields = "points", "units", "strata", "cells", "offsets"
        data = {field: getattr(side, field) for field in fields}
        return Rows(data, side.weights, filled=side.filled)

    def in_tiles(rows: Rows, cotangents: Array | None = None) -> Tiles:
        limit = _limit(spec, rows, style)
        cuts = cut(rows._replace(data=rows.data | {"points": embed(rows.data["points"])}), limit)
        if cotangents is not None:  # which are 0 in the padding, as weights are
            cuts.rows.data["cotangents"] = cut(Rows(None, cotangents.T), limit).rows.weight
        return cuts

    rows = list(map(rows_of, sides))
    shared = Shared(
        spec=spec._replace(operands=()),
        on_cpu=style.on_cpu,
        block=None if pooled and len(spec.blocks) > 1 else 0,
        tiles=tiles,
        factors=arrays.get("factors"),
        cotangents={name: arrays.get(f"d{name}") for name in ("square", "table")},
    )
    if shared.block is None:
        return shared, [_Block(in_tiles(_pooled(*rows)), None)]
    cotangents = []
    for name, side in zip(spec.sides, sides, strict=True):
        of_sums = arrays.get(f"d{name}.sums")
        cotangents.append(None if of_sums is None else survey.cleaned_cotangents(of_sums, side))
    cuts = list(map(in_tiles, rows, cotangents))
    return shared, [_Block(cuts[i], None if i == j else cuts[j]) for i, j in spec.blocks]


def _kernel(
    spec: Spec, arrays: Arrays, style: _Style
) -> tuple[list[PyTree], Callable[[list[PyTree]], list[PyTree]]]:
    """Each factor's tile, or each family of members; and the map from a side's points to theirs."""
    if style.typical is None:
        return spec.trees.tiles.unflatten(numbered(arrays, "tiles.")), list
    groups = list(zip(spec.groups, style.typical.terms(spec, arrays), strict=True))
    # Terms that have their levels need no more of a frame than its origin.
    frames = [Frame(origin[None], form=style.form) for origin in style.typical.origins]
    if spec.members:
        families = [family(stacks, frames[0]) for _, stacks in groups]
        return families, lambda points: [distances.lay_out(points[0])]
    # A factor is a sum of plans, each on one source. Only a product has a second factor.
    factors: list[list[tuple[int, Plan]]] = [[], []] if spec.second_source else [[]]
    for (source, _), terms in groups:
        plan = plan_of(terms, frames[source], arrays.get(f"origins.{source}"))
        factors[0 if source < spec.second_source else -1].append((source, plan))

    def embed(points: list[Array]) -> list[PyTree]:
        parts = ([plan.embed(points[source]) for source, plan in plans] for plans in factors)
        return [rows if len(rows) > 1 else rows[0] for rows in parts]

    return [sum_plan([plan for _, plan in plans]).tile for plans in factors], embed


def _pooled(a: Rows, b: Rows) -> Rows:
    """The rows of both sides end to end, with the padding of both after them."""
    first, second = length(a), length(b)
    data, weight = joined([(a.data, a.weight), (b.data, b.weight)])
    places = jnp.arange(first + second)
    data["second"] = places >= first
    if a.filled is None and b.filled is None:
        return Rows(data, weight)
    ahead = first if a.filled is None else a.filled
    behind = second if b.filled is None else b.filled
    sources = jnp.minimum(places + (places >= ahead) * (first - ahead), first + second - 1)
    data, weight = jax.tree.map(lambda array: array[sources], (data, weight))
    return Rows(data, jnp.where(places < ahead + behind, weight, 0), filled=ahead + behind)


def _limit(spec: Spec, rows: Rows, style: _Style) -> int:
    """The most rows in a tile."""
    if style.on_cpu and rows.filled is not None:  # small tiles waste little on the padding
        return padded_tile(spec.engine, length(rows))
    limit = tile_limit(spec.engine, length(rows), style.on_cpu)
    takes_differences = any(g.profile not in ("polynomial", "constant") for g in spec.groups)
    if style.form is DistanceForm.BROADCAST and takes_differences and not spec.engine.tile_size:
        columns = max(matrix.shape[1] for matrix in rows.data["points"])
        return min(limit, max(math.isqrt(_MOST_DIFFERENCES // columns) // 16 * 16, 16))
    return limit
