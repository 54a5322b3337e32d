"""A sum as the native handler takes it: a static `Request`, and a dict of arrays by name.

The sides are "a" and, unless the sum is within one sample, "b". `native/problem.h` says what each
array means, and `native/handler.cc` reads them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jmmd._arrays import xp
from jmmd._devices import Engine
from jmmd._engine.backends.native.primitives import Arrays
from jmmd._formulas.terms import Term, grouped

SIDES = "ab"


class Side(NamedTuple):
    """The rows of one sample. Any of the last four may be None."""

    points: list[Array]  # a matrix for each of the kernel's formulas
    weights: Array
    count: Any = None  # of the rows before the padding
    units: Any = None  # pairs within one do not count
    strata: Any = None  # only pairs within one count
    cells: Any = None  # of a table


class Group(NamedTuple):
    """Terms that share one distance."""

    source: int  # the place of their matrix in `Side.points`
    terms: tuple[tuple[str, int], ...]  # each one's profile and degree


class Request(NamedTuple):
    """`results` has "total"; or any of "a.sums", "b.sums" and "square"; or "table", "square"."""

    engine: Engine
    groups: tuple[Group, ...]
    own_levels: bool  # whether the terms lack levels, which then must cancel in the total
    blocks: tuple[tuple[int, int], ...]
    distinct: bool
    results: tuple[str, ...]
    cells: int
    checks_steps: bool  # whether rows that `flattened_by_rounding` finds give NaN
    apart: bool  # whether each term is a kernel, along a first axis of the results
    second_source: int  # if not 0, the terms of the sources from here on multiply the others


def kernel_arrays(
    sources: Sequence[Sequence[Term]], dtype: Any
) -> tuple[tuple[Group, ...], Arrays]:
    """The static and the other part of a kernel, from the terms of each of its formulas."""
    groups: list[Group] = []
    rows, arrays = [], {}
    for source, terms in enumerate(sources):
        for group in grouped(terms):
            if np.ndim(group[0].scale):
                arrays[f"scales.{len(groups)}"] = group[0].scale
                group = [group[0]._replace(scale=1.0)]
            groups.append(Group(source, tuple((term.profile, term.degree) for term in group)))
            rows += [
                [
                    term.weighted(1.0),
                    term.scale,
                    term.shape,
                    0.0 if term.level is None else term.level,
                ]
                for term in group
            ]
    return tuple(groups), arrays | {"parameters": xp.array(rows, dtype)}


def terms_in(request: Request, arrays: Arrays) -> list[list[Term]]:
    """The inverse of `kernel_arrays`."""
    rows, sources = iter(arrays["parameters"]), {}  # type: ignore[var-annotated]
    for number, (source, terms) in enumerate(request.groups):
        for profile, degree in terms:
            weight, scale, shape, level = next(rows)
            scale = arrays.get(f"scales.{number}", scale)
            term = Term(profile, scale, shape, degree, weight, jax.lax.stop_gradient(level))
            sources.setdefault(source, []).append(term)
    return list(sources.values())


def side_arrays(sides: Sequence[Side]) -> Arrays:
    arrays: Arrays = {}
    for name, side in zip(SIDES, sides, strict=False):
        arrays |= {f"{name}.points.{i}": points for i, points in enumerate(side.points)}
        arrays[f"{name}.weights"] = side.weights
        for field in Side._fields[2:]:
            if (labels := getattr(side, field)) is not None:
                arrays[f"{name}.{field}"] = xp.asarray(labels).astype(np.int32)
    return arrays


def sides_in(request: Request, arrays: Arrays) -> list[Side]:
    """The inverse of `side_arrays`."""
    sources = range(request.groups[-1].source + 1)
    return [
        Side(
            [arrays[f"{name}.points.{i}"] for i in sources],
            *(arrays.get(f"{name}.{field}") for field in Side._fields[1:]),  # type: ignore[arg-type]
        )
        for name in SIDES
        if f"{name}.weights" in arrays
    ]


def result_shape(request: Request, arrays: Arrays, name: str) -> tuple[int, ...]:
    """A gradient has the name of its operand, after a d."""
    if name[0] == "d":
        return arrays[name[1:]].shape
    members = (len(arrays["parameters"]),) * request.apart
    if name.endswith("sums"):
        return *members, len(arrays[f"{name[0]}.weights"])
    return *members, *(request.cells,) * (2 * (name == "table"))
