"""What the native handler computes, in tiles: for other platforms, and for further derivatives."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import all_finite, jax_settings, stacked, xp
from jmmd._designs.units import look_up
from jmmd._engine.backends.native.layout import Request, Side, sides_in, terms_in
from jmmd._engine.backends.native.primitives import Arrays
from jmmd._engine.backends.tiles import apart, block_sums, table_visit
from jmmd._engine.loops.tiles import over_pairs
from jmmd._engine.sums import Sums
from jmmd._formulas.planning import plan_of, with_levels
from jmmd._formulas.plans import Frame, Plan, probe_ranks, product_plan, sum_plan
from jmmd._formulas.terms import Term
from jmmd._numerics import flattened_by_rounding, nan_unless
from jmmd._pytree import PyTree
from jmmd._samples.rows import Rows


@jax_settings()
def in_tiles(request: Request, arrays: Arrays) -> Arrays:
    points = [side.points for side in sides_in(request, arrays)]
    terms = [term for own in terms_in(request, arrays) for term in own]
    sound = all_finite(points) & jnp.array([_in_range(term) for term in terms]).all()
    if request.checks_steps:
        least: Any = functools.reduce(xp.minimum, (t.scale for t in terms if t.is_radial), np.inf)
        for side in sides_in(request, arrays):
            sound &= ~flattened_by_rounding(look_up(side.points[0], _probe(side)), least)
    if request.apart:
        return nan_unless(sound, stacked([_summed(request, arrays, [[term]]) for term in terms]))
    return nan_unless(sound, _summed(request, arrays, terms_in(request, arrays)))


def _summed(request: Request, arrays: Arrays, sources: list[list[Term]]) -> Arrays:
    with jax_settings(request.engine.precision):
        sides = sides_in(request, arrays)
        plan, embed = _plan(request, sources, sides[0])
        if request.results == ("total",):
            rows = [Rows(embed(side.points), side.weights) for side in sides]
            sums = block_sums(request.engine, plan, rows, request.blocks, request.distinct)
            return {"total": jnp.sum(arrays["factors"] * jnp.stack(sums))}
        if request.cells:
            visit, labels = table_visit(plan.tile, request.cells), [side.cells for side in sides]
        else:
            visit, labels = Partial(_sums, plan.tile), [side.strata for side in sides]
        rows = [
            Rows((embed(side.points), own, side.units), side.weights)
            for side, own in zip(sides, labels, strict=True)
        ]
        (found,) = over_pairs(
            request.engine, visit, rows, request.blocks, distinct=request.distinct
        )
    if request.cells:
        table, square = found.total
        named = {"table": (table + table.T) / 2 if len(sides) == 1 else table, "square": square}
    else:
        named = {"square": found.total, "a.sums": found.a, "b.sums": found.b}
    return {name: named[name] for name in request.results}


def _in_range(term: Term) -> Array:
    shape = term.shape > 0 if term.profile == "rational" else term.shape >= 0
    return (
        all_finite(term._replace(level=None)) & jnp.all(term.scale > 0) & (term.weight >= 0) & shape
    )


def _probe(side: Side) -> Array:
    counts = jnp.cumsum(side.weights != 0)
    return xp.searchsorted(counts, probe_ranks(jnp.maximum(counts[-1], 1)) + 1)


def _plan(request: Request, sources: list[list[Term]], first: Side) -> tuple[Plan, Any]:
    """The plan for all formulas, and its embedding of a side's matrices."""
    probe, plans = _probe(first), []
    for terms, points in zip(sources, first.points, strict=True):
        frame = Frame(look_up(points, probe))
        plans.append(
            plan_of(with_levels(terms, frame, True) if request.own_levels else terms, frame)
        )

    cut = request.second_source
    factors = [slice(cut), slice(cut, None)] if cut else [slice(None)]

    def embed(matrices: list[Array]) -> PyTree:
        found = [plan.embed(points) for plan, points in zip(plans, matrices, strict=True)]
        own = [found[part] if len(found[part]) > 1 else found[part][0] for part in factors]
        return own if cut else own[0]

    sums = [sum_plan(plans[part]) for part in factors]
    if cut:  # of the factors less their levels
        return product_plan(*(plan._replace(level=0.0) for plan in sums)), embed
    return sums[0], embed


def _sums(tile: Partial, a: Rows, b: Rows, off_diagonal: Any) -> Sums:
    (points_a, strata_a, units_a), (points_b, strata_b, units_b) = a.data, b.data
    k = apart(off_diagonal(tile(points_a, points_b)), units_a, units_b)
    if strata_a is not None:
        k = jnp.where(strata_a[:, None] == strata_b, k, 0)
    return Sums(a.weight @ ((k * k) @ b.weight), k @ b.weight, a.weight @ k)
