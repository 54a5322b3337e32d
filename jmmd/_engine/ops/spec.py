"""One sum over pairs of rows, as every platform gets it: a hashable `Spec`, and arrays by name.

The sides are "a" and, unless the sum is within one sample, "b". A side's arrays are named as in
"a.weights". A derivative has the name of its array after a "d", as in "da.weights".

All platforms keep one rule for rounding. A few rows that count, spread over the first side, give a
typical row (the origin) and a typical value of each term (its level). The level is subtracted from
each value before anything is added up. Squared distances may come from inner products about the
origin only for rows within `MAX_SQUARED_RADIUS` of it, and otherwise come from differences.
"""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial, PyTreeDef

from jmmd._arrays import stop_gradient, xp
from jmmd._devices import Engine
from jmmd._formulas.terms import Term, grouped
from jmmd._types import MaybeNone, PyTree

Arrays = dict[str, Any]  # of JAX under a transformation, and otherwise of NumPy
SIDES = "ab"
_LABELS = "filled", "units", "strata", "cells"  # a side's integers


class Side(NamedTuple):
    """The rows of one sample on one device."""

    points: list[PyTree]  # a matrix for each of the kernel's `sources`, or what its `tiles` take
    weights: Array
    filled: Array | None = None  # the number of rows before the padding, which may hold anything
    units: Array | None = None  # pairs within one do not count
    strata: Array | None = None  # only pairs within one count
    cells: Array | MaybeNone = None  # of a table
    offsets: Array | None = None  # both rows' are subtracted from the kernel's last factor


_PLAIN_FIELDS = [field for field in Side._fields if field != "points"]  # each is one array, or None


class PairKernel(NamedTuple):
    """What is summed: built-in terms, which any platform may serve, or `tiles` of JAX code."""

    engine: Engine
    sources: Sequence[Sequence[Term]] = ()  # the terms on each matrix of a side
    origins: Sequence[Array | None] = ()  # of each source's polynomials, if they may be centred
    second_source: int = 0  # if not 0, the sources from here on are a factor that multiplies
    tiles: Sequence[Partial] = ()  # a function of two tiles of rows, or two such factors
    members: bool = False  # whether the terms are stacks of kernels, which are summed one by one
    masked: bool = True  # whether any row may have a weight of 0
    checks_input: bool = False  # whether bad rows or parameters make every result NaN


class Group(NamedTuple):
    """Terms that share one distance."""

    source: int  # the place of their matrix in `Side.points`
    terms: tuple[tuple[str, int], ...]  # each one's profile and degree

    @property
    def profile(self) -> str:
        """That of the first term, which tells what the distance is."""
        return self.terms[0][0]


class TileTrees(NamedTuple):
    """How to rebuild a kernel's own `tiles`, and the points that they take, from their leaves."""

    tiles: PyTreeDef
    points: PyTreeDef


class Spec(NamedTuple):
    """The static part of a sum, and the only parameter of the primitive.

    `results` are "total"; or "a.sums", with any of "b.sums" and "square"; or "table", with or
    without "square". A backward pass takes their cotangents, and gives the gradients in the arrays
    that are `moving`. For a total it takes none, and gives the total too. A tangent pass takes the
    tangents of those arrays, and gives those of the results.
    """

    engine: Engine
    dtype: np.dtype
    results: tuple[str, ...]
    blocks: tuple[tuple[int, int], ...]  # by the places of their sides; only a total has several
    distinct: bool  # whether a row's pair with itself is left out
    cells: int
    groups: tuple[Group, ...]
    trees: TileTrees | MaybeNone  # None if there are groups
    second_source: int
    members: bool  # whether each term is a kernel, along a first axis of the results
    chooses_levels: bool  # whether the platform chooses the levels, which must then cancel
    masked: bool
    checks_input: bool  # whether bad rows or parameters make every result NaN
    mode: Literal["forward", "backward", "tangent"] = "forward"
    moving: tuple[str, ...] = ()  # the names of the arrays that are differentiated
    batch_rank: int = 0  # so many leading axes are `vmap`'s, and have length 1 in a shared array
    operands: tuple[str, ...] = ()  # the names of the primitive's arrays, in order

    @property
    def outputs(self) -> tuple[str, ...]:
        if self.mode == "forward":
            return self.results
        if self.mode == "tangent":
            return derivatives(self.results)
        return (("total",) if "total" in self.results else ()) + derivatives(self.moving)

    @property
    def sides(self) -> str:
        return SIDES[: max(map(max, self.blocks)) + 1]

    def moves(self, prefix: str | tuple[str, ...]) -> bool:
        return any(name.startswith(prefix) for name in self.moving)


def derivatives(names: Sequence[str]) -> tuple[str, ...]:
    """The names of these arrays' derivatives."""
    return tuple(f"d{name}" for name in names)


def as_operands(
    kernel: PairKernel,
    sides: Sequence[Side],
    results: Sequence[str],
    blocks: Sequence[tuple[int, int]],
    distinct: bool,
    cells: int,
) -> tuple[Spec, Arrays]:
    """A sum as the primitive takes it: its `Spec`, and its arrays by name."""
    dtype = sides[0].weights.dtype
    trees = None
    if kernel.tiles:
        leaves, structure = jax.tree.flatten(list(kernel.tiles))
        groups: tuple[Group, ...] = ()
        arrays = {f"tiles.{i}": leaf for i, leaf in enumerate(leaves)}
        trees = TileTrees(structure, jax.tree.structure(sides[0].points))
    else:
        groups, arrays = (_member_arrays if kernel.members else _term_arrays)(kernel.sources, dtype)
    arrays |= {f"origins.{i}": row for i, row in enumerate(kernel.origins) if row is not None}
    for name, side in zip(SIDES, sides, strict=False):
        for i, leaf in enumerate(jax.tree.leaves(side.points)):
            arrays[f"{name}.points.{i}"] = leaf
        for field in _PLAIN_FIELDS:
            if (values := getattr(side, field)) is not None:
                field_type = np.int32 if field in _LABELS else dtype
                arrays[f"{name}.{field}"] = xp.asarray(values, field_type)
    spec = Spec(
        engine=kernel.engine,
        dtype=dtype,
        results=tuple(results),
        blocks=tuple(blocks),
        distinct=bool(distinct),
        cells=cells,
        groups=groups,
        trees=trees,
        second_source=kernel.second_source,
        members=kernel.members,
        chooses_levels=bool(groups) and kernel.sources[0][0].level is None,
        masked=kernel.masked,
        checks_input=kernel.checks_input,
    )
    return spec, arrays


def _term_arrays(
    sources: Sequence[Sequence[Term]], dtype: np.dtype
) -> tuple[tuple[Group, ...], Arrays]:
    """The groups, and the "parameters": each term's weight, scale, shape and level."""
    groups: list[Group] = []
    parameters: list[list[Array | float]] = []
    arrays = {}
    for source, terms in enumerate(sources):
        for group in grouped(terms):
            if np.ndim(group[0].scale):
                arrays[f"scales.{len(groups)}"] = group[0].scale
                group = [group[0]._replace(scale=1.0)]
            groups.append(Group(source, tuple((term.profile, term.degree) for term in group)))
            parameters += map(_parameters, group)
    return tuple(groups), arrays | {"parameters": xp.array(parameters, dtype)}


def _member_arrays(
    sources: Sequence[Sequence[Term]], dtype: np.dtype
) -> tuple[tuple[Group, ...], Arrays]:
    """The groups and the parameters of stacks of radial terms, which come ordered by metric."""
    (stacks,) = sources
    groups = tuple(
        Group(0, tuple((stack.profile, 1) for stack in run for _ in range(len(stack.scale))))
        for _, run in itertools.groupby(stacks, lambda stack: stack.metric)
    )
    parameters = [xp.stack(xp.broadcast_arrays(*_parameters(stack)), axis=1) for stack in stacks]
    return groups, {"parameters": xp.concatenate(parameters).astype(dtype)}


def _parameters(term: Term) -> list[Array | float]:
    return [term.weighted(1.0), term.scale, term.shape, 0.0 if term.level is None else term.level]


def terms_in(spec: Spec, arrays: Arrays) -> list[list[Term]]:
    """The terms of each group. Members come as one stack for each run of a profile."""
    groups, start = [], 0
    for number, group in enumerate(spec.groups):
        terms = []
        for (profile, degree), run in itertools.groupby(group.terms):
            end = start + len(list(run))
            stack, start = arrays["parameters"][start:end], end
            for weight, scale, shape, level in [stack.T] if spec.members else stack:
                scale = arrays.get(f"scales.{number}", scale)
                terms.append(Term(profile, scale, shape, degree, weight, stop_gradient(level)))
        groups.append(terms)
    return groups


def numbered(arrays: Arrays, prefix: str) -> list[Array]:
    """The arrays whose names are the prefix and then 0, 1, and so on."""
    names = (f"{prefix}{i}" for i in itertools.count())
    return [arrays[name] for name in itertools.takewhile(arrays.__contains__, names)]


def sides_in(spec: Spec, arrays: Arrays) -> list[Side]:
    """The sides that `as_operands` took apart."""

    def side(name: str) -> Side:
        points = numbered(arrays, f"{name}.points.")
        points = spec.trees.points.unflatten(points) if spec.trees else points
        fields: Arrays = {field: arrays.get(f"{name}.{field}") for field in _PLAIN_FIELDS}
        return Side(points, **fields)

    return list(map(side, spec.sides))


def shape_of(spec: Spec, arrays: Arrays, name: str) -> tuple[int, ...]:
    """The shape of an output, without the axes of a batch."""
    name = name.removeprefix("d")
    if name not in spec.results:
        return arrays[name].shape[spec.batch_rank :]
    members = (sum(len(group.terms) for group in spec.groups),) if spec.members else ()
    if name.endswith("sums"):
        return *members, arrays[f"{name[0]}.weights"].shape[-1]
    return (*members, spec.cells, spec.cells) if name == "table" else members
