"""What `xla` and `gpu` learn of the rows before they sum, as `native/packing.h` does on a CPU."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._arrays import stop_gradient
from jmmd._engine.ops.spec import Arrays, Side, Spec, sides_in, terms_in
from jmmd._formulas.planning import level_of
from jmmd._formulas.plans import counted_places, probe_ranks
from jmmd._formulas.terms import Term
from jmmd._numerics import all_hold, choose, flattened_by_rounding, middle
from jmmd._types import AnyArray

# Pairs times columns, up to which an accelerator takes differences. They need no origin and no
# branch, and on so few rows a launch costs more than the arithmetic.
FEW_DIFFERENCES = 2**27


def cleaned_sides(spec: Spec, arrays: Arrays) -> list[Side]:
    """The sides, with their padding replaced by copies of the first row that have no weight."""

    def cleaned(side: Side) -> Side:
        if side.filled is None:
            return side
        real = jnp.arange(len(side.weights)) < side.filled
        rows = side._replace(filled=None)
        rows = choose(real, rows, jax.tree.map(lambda array: stop_gradient(array[:1]), rows))
        return rows._replace(weights=jnp.where(real, side.weights, 0), filled=side.filled)

    return list(map(cleaned, sides_in(spec, arrays)))


def cleaned_cotangents(cotangents: Array | None, side: Side) -> Array:
    """The cotangents of a side's row sums: 0 for the padding, and for all if there are none."""
    if cotangents is None:
        return jnp.zeros_like(side.weights)
    if side.filled is None:
        return cotangents
    return jnp.where(jnp.arange(len(side.weights)) < side.filled, cotangents, 0)


def differences_in(spec: Spec, sides: list[Side]) -> int:
    """The number of pairs times the number of columns."""
    sizes = [len(side.weights) for side in sides]
    pairs = sum(sizes) ** 2 if len(spec.blocks) > 1 else sizes[0] * sizes[-1]
    return pairs * max(matrix.shape[1] for matrix in sides[0].points)


def _probe_places(spec: Spec, side: Side) -> AnyArray:
    """The places of a few rows that count."""
    if spec.masked:
        return counted_places(side.weights != 0, probe_ranks)
    return probe_ranks(len(side.weights) if side.filled is None else side.filled)


class Typical(NamedTuple):
    """What is subtracted from rows and values to keep their digits."""

    origins: list[Array]  # for each source
    levels: list[list[Array]]  # for each term of each group

    def terms(self, spec: Spec, arrays: Arrays) -> list[list[Term]]:
        """The terms of each group, with their levels."""
        return [
            [term._replace(level=level) for term, level in zip(*group, strict=True)]
            for group in zip(terms_in(spec, arrays), self.levels, strict=True)
        ]


def typical(spec: Spec, arrays: Arrays, first: Side) -> Typical:
    """The origins and levels, from a few rows of the first side."""
    places = _probe_places(spec, first)
    probes = [stop_gradient(matrix)[places] for matrix in first.points]
    levels = [
        [
            level_of(term, probes[group.source]) if spec.chooses_levels else term.level
            for term in terms
        ]
        for group, terms in zip(spec.groups, terms_in(spec, arrays), strict=True)
    ]
    return Typical(list(map(middle, probes)), levels)


def is_sound(spec: Spec, arrays: Arrays) -> Array | bool:
    """Whether rows are finite and not flattened by rounding, and parameters are in range."""
    if not spec.checks_input:
        return True
    sides = stop_gradient(cleaned_sides(spec, arrays))
    sources = zip(*(side.points for side in sides), strict=True)
    checks = [jnp.isfinite(jnp.concatenate(matrices)).all() for matrices in sources]
    for group, terms in zip(spec.groups, terms_in(spec, stop_gradient(arrays)), strict=True):
        checks += map(_in_range, terms)
        if terms[0].is_radial:
            least = functools.reduce(jnp.minimum, (term.scale for term in terms))
            for side in sides:
                probe = [side.points[group.source][place] for place in _probe_places(spec, side)]
                checks.append(~flattened_by_rounding(probe, least))
    return all_hold(checks)


def _in_range(term: Term) -> Array:
    shape = term.shape > 0 if term.profile == "rational" else term.shape >= 0
    finite = (term.weight < np.inf) & (term.shape < np.inf)
    return ((term.scale > 0) & (term.scale < np.inf)).all() & (term.weight >= 0) & shape & finite
