"""The operations on an NVIDIA GPU: the inputs of `triton_kernel`, and what its results mean.

Both sides are pooled, each padded to whole tiles. One launch sums some tiles of rows over some
tiles of columns, for the terms that share one distance.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._arrays import joined
from jmmd._devices import Engine
from jmmd._engine.ops import launching, survey
from jmmd._engine.ops.launching import Results, power_above
from jmmd._engine.ops.spec import Arrays, Side, Spec
from jmmd._engine.sums import by_cell
from jmmd._formulas.planning import shared_scale
from jmmd._formulas.terms import Term
from jmmd._numerics import nan_unless, vary_alike
from jmmd._samples.buckets import extended

# These sizes follow from an H100's registers. None is tuned on a card.
_TILE_OF_DIFFERENCES, _BACKWARD_TILE, _FORWARD_TILE = 32, 64, 128
_DEPTH, _DIFFERENCES_AT_ONCE = 64, 8192
_METRICS = {"laplace": "absolute", "polynomial": "inner"}  # all others take "squares"
_POWERS = {"squares": -2, "absolute": -1, "inner": 1}  # of a term's scale, in its argument


class _Distance(NamedTuple):
    """The terms of one launch."""

    group: int  # that has their rows and their scales for each feature
    terms: list[Term]
    places: list[int]  # among the parameters
    scale: Array | None = None  # of the distances, if members share it

    @property
    def metric(self) -> str:
        return _METRICS.get(self.terms[0].profile, "squares")


class _Method(NamedTuple):
    """How the kernel goes through the rows for one distance."""

    source: int  # the place of the rows in `Side.points`
    products: bool  # whether distances come from inner products, and not from differences
    stretches: bool  # whether the scales for each feature need a gradient
    tile: int  # rows
    depth: int  # features in one product
    chunk: int  # features whose differences are taken at once
    width: int  # features, with the padding


class _Inputs(NamedTuple):
    """The arrays that `sum_over_pairs` takes, and two that are needed to read its results."""

    for_rows: tuple[Array, ...]  # its arguments before `numbers`
    numbers: list[Array]  # in pieces
    weights: Array  # of the pooled rows
    inverse: Array  # one over each feature's scale


class _Pool(NamedTuple):
    """The sides, laid end to end in whole tiles."""

    sides: list[Side]
    tile: int

    @property
    def spans(self) -> list[tuple[int, int]]:
        """Each side's first tile, and its number of tiles."""
        counts = [-(-len(side.weights) // self.tile) for side in self.sides]
        return list(zip((0, counts[0]), counts, strict=False))

    @property
    def split(self) -> int:
        """The first tile after those of the first side."""
        return self.spans[0][1]

    def of(self, arrays: Sequence[Array], like_first: bool = False) -> Array:
        """One array from each side's. The padding holds zeros, or copies of the first row."""
        padded = [
            extended(array, count * self.tile, fill=array[0] if like_first else 0)
            for array, (_, count) in zip(arrays, self.spans, strict=True)
        ]
        return jnp.concatenate(padded)


def is_default(engine: Engine) -> bool:
    """Whether `"auto"` takes this platform. It may once the conformance suite passes on a card."""
    return False


def supports(spec: Spec) -> bool:
    """Whether the Triton kernel has this pass."""
    return not _lack(spec) and not (spec.members and spec.mode == "backward")


def require(spec: Spec) -> None:
    """Raise if the Triton kernel cannot compute this sum."""
    if lack := _lack(spec):
        raise ValueError(
            f'The GPU kernels cannot compute {lack}. Use Engine(backend="auto"), which sums in JAX.'
        )


def _lack(spec: Spec) -> str | None:
    """What this sum needs that the kernel lacks, in the words of an error."""
    if spec.trees:
        return "a polynomial by strata, or far from 0"
    if spec.dtype != np.float32:
        return "in float64"
    if spec.second_source or "a.offsets" in spec.operands:
        return "hsic"
    distances = sum(group.profile != "constant" for group in spec.groups)
    if "square" in spec.results and not spec.members and distances > 1:
        return "error bars or tests for a sum of kernels with different distances"
    return None


def forward(spec: Spec, arrays: Arrays) -> Arrays:
    """The outputs that the `Spec` names, in one launch for each distance."""
    sides = survey.cleaned_sides(spec, arrays)
    typical = survey.typical(spec, arrays, sides[0])
    groups = typical.terms(spec, arrays)
    summed = functools.partial(_summed, spec, arrays, sides, typical.origins)

    def of_members(stack: Term, group: list[Term]) -> Arrays:
        scale = shared_scale(jnp.concatenate([terms.scale for terms in group]))

        def of_one(term: Term) -> Arrays:
            return summed(_Distance(0, [term], [], scale))

        return jax.lax.map(of_one, stack) if spec.cells else jax.vmap(of_one)(stack)

    if spec.members:
        outputs = joined([of_members(stack, group) for group in groups for stack in group])
    else:
        outputs = jax.tree.map(lambda *parts: sum(parts), *map(summed, _distances(groups)))
    return nan_unless(survey.is_sound(spec, arrays), vary_alike((outputs, arrays))[0])


backward = forward  # the kernel finds all that the `Spec` asks for in one pass


def _distances(groups: list[list[Term]]) -> list[_Distance]:
    """One for each group, but constants need no distance and join another's launch."""
    ends = np.cumsum([len(terms) for terms in groups])
    distances = [
        _Distance(number, list(terms), list(range(end - len(terms), end)))
        for number, (terms, end) in enumerate(zip(groups, ends, strict=True))
    ]
    distances.sort(key=lambda distance: distance.terms[0].profile == "constant")
    while len(distances) > 1 and distances[-1].terms[0].profile == "constant":
        constant = distances.pop()
        distances[0].terms.extend(constant.terms)
        distances[0].places.extend(constant.places)
    return distances


def _summed(
    spec: Spec, arrays: Arrays, sides: list[Side], origins: list[Array], distance: _Distance
) -> Arrays:
    """The outputs, as far as these terms add to them."""
    method = _method(spec, sides, distance)
    pool = _Pool(sides, method.tile)
    inputs = _inputs(spec, arrays, pool, method, distance, origins[method.source])
    constants = _constants(spec, pool, method, distance)

    def launch(rows: tuple[int, int], columns: tuple[int, int]) -> Results:
        operands = *inputs.for_rows, jnp.concatenate(inputs.numbers)
        return launching.summed(operands, constants | {"ROWS": rows, "COLUMNS": columns})

    # For each side whose rows have results, a launch and the place of the side's first row in it.
    if _is_within(spec):
        all_tiles = 0, constants["LENGTH"] // pool.tile
        first = launch(all_tiles, all_tiles)
        launches = [(first, start * pool.tile) for start, _ in pool.spans]
    else:
        tiles_a, tiles_b = pool.spans
        first = launch(tiles_a, tiles_b)
        launches = [(first, 0)]
        if any(name.startswith(("b.", "db.")) for name in spec.outputs):
            launches.append((launch(tiles_b, tiles_a), 0))

    outputs = {f"d{name}": jnp.zeros_like(arrays[name]) for name in spec.moving}
    outputs |= _totals(spec, arrays, pool, first, inputs.weights)
    for name, side, (results, start) in zip(spec.sides, sides, launches, strict=False):
        outputs |= _for_each_row(spec, name, side, results, start, method.source, inputs.inverse)
    share = 0.5 if _is_within(spec) else 1  # a launch within the pool meets both orders of a pair
    if method.stretches:
        by_feature = first.stretches.sum(axis=(0, 2))[: len(inputs.inverse)]
        outputs[f"dscales.{distance.group}"] = -share * by_feature * inputs.inverse
    if "parameters" in spec.moving:
        gradients = _parameter_gradients(distance, share * first.by_term.sum(axis=(0, 1)))
        outputs["dparameters"] = outputs["dparameters"].at[np.array(distance.places)].set(gradients)
    return {name: outputs[name] for name in spec.outputs}


def _method(spec: Spec, sides: list[Side], distance: _Distance) -> _Method:
    source = spec.groups[distance.group].source
    columns = sides[0].points[source].shape[1]
    stretches = f"scales.{distance.group}" in spec.moving
    small = survey.differences_in(spec, sides) <= survey.FEW_DIFFERENCES
    products = not (small or stretches or distance.terms[0].profile in ("laplace", "constant"))
    tile = _TILE_OF_DIFFERENCES
    if products:
        tile = _BACKWARD_TILE if spec.mode == "backward" else _FORWARD_TILE
    depth = min(_DEPTH, max(16, power_above(columns)))
    chunk = max(_DIFFERENCES_AT_ONCE // tile**2, 1)
    width = columns + -columns % (depth if products else chunk)
    return _Method(source, products, stretches, tile=tile, depth=depth, chunk=chunk, width=width)


def _inputs(
    spec: Spec, arrays: Arrays, pool: _Pool, method: _Method, distance: _Distance, origin: Array
) -> _Inputs:
    points = pool.of([side.points[method.source] for side in pool.sides], like_first=True)
    offsets = points - (distance.metric != "inner") * origin  # inner products are about 0
    scale, parameters = _scaled_terms(distance, offsets)
    inverse = jnp.broadcast_to(1 / scale, points.shape[1])
    numbers = [extended(inverse, method.width), parameters.ravel(), _cotangents(spec, arrays)]
    weights = pool.of([side.weights for side in pool.sides])
    cotangents = [arrays.get(f"d{name}.sums") for name in spec.sides]
    margins = [weights, pool.of(list(map(survey.cleaned_cotangents, cotangents, pool.sides)))]
    transposed = extended(points, method.width, 1).T
    high = low = transposed  # an input that is not read may be any array
    if method.products:
        high, low, norms, units = _split(extended(offsets * inverse, method.width, 1))
        margins += [norms, units]
    for_rows = transposed, high, low, jnp.stack(margins), _labels(pool, transposed)
    return _Inputs(for_rows, numbers, weights, inverse)


def _constants(spec: Spec, pool: _Pool, method: _Method, distance: _Distance) -> dict[str, Any]:
    """The static arguments that all launches share. `sum_over_pairs` describes them."""
    spans = dict(zip(spec.sides, pool.spans, strict=True))
    moving = [spans[name] for name in spec.sides if f"{name}.points.{method.source}" in spec.moving]
    first_moving = min((start for start, _ in moving), default=0)
    return {
        "LENGTH": sum(count for _, count in pool.spans) * pool.tile,
        "WIDTH": method.width,
        "TILE": pool.tile,
        "DEPTH": method.depth,
        "CHUNK": method.chunk,
        "SPLIT": pool.split,
        "MOVING": (first_moving, sum(count for _, count in moving)),
        "HALF": _is_within(spec) and spec.outputs == ("total",),
        "METRIC": distance.metric,
        "PROFILES": tuple((term.profile, term.degree) for term in distance.terms),
        "KINK": distance.terms[0].profile in ("matern1", "energy"),
        "PRODUCTS": method.products,
        "DISTINCT": spec.distinct and _is_within(spec),
        "UNITS": pool.sides[0].units is not None,
        "STRATA": pool.sides[0].strata is not None,
        "CELLS": spec.cells,
        "SQUARE": "square" in spec.results,
        "BACKWARD": spec.mode == "backward",
        "SLOTS": power_above(4 * len(distance.terms)) if "parameters" in spec.moving else 0,
        "STRETCHES": method.stretches,
    }


def _for_each_row(
    spec: Spec, name: str, side: Side, results: Results, start: int, source: int, inverse: Array
) -> Arrays:
    """The outputs for the rows of one side, which begin at `start` among a launch's results."""
    size = len(side.weights)
    sums = results.sums.sum(0)[:, start : start + size]
    pulls = results.pulls.sum(0)[:, start : start + size]
    if side.filled is not None:
        sums = jnp.where(jnp.arange(size) < side.filled, sums, 0)
    # The first axis has the sums over each of the two sides, those of k², and the weights' slopes.
    outputs = {f"{name}.sums": sums[0] + sums[1], f"d{name}.weights": sums[3]}
    if f"{name}.points.{source}" in spec.moving:
        outputs[f"d{name}.points.{source}"] = pulls[: len(inverse)].T * inverse
    return outputs


def _scaled_terms(distance: _Distance, offsets: Array) -> tuple[Array, Array]:
    """The scale that distances are in, and each term's weight, stretch, shape and level."""
    first = distance.terms[0]
    if first.profile == "energy":  # in which the rows' offsets can be squared
        reach = abs(offsets).max()
        scale = jnp.where(reach > 0, reach, 1)
    elif not first.is_radial:
        scale = jnp.ones((), offsets.dtype)
    elif distance.scale is not None:
        scale = distance.scale
    else:
        scales = [term.scale for term in distance.terms if term.is_radial]
        scale = first.scale if len(scales) == 1 else shared_scale(jnp.stack(scales))

    def parameters(term: Term) -> list[Array | float]:
        stretch = (scale / term.scale) ** term.power if term.shares_distances else 1.0
        stretch = term.scale if term.profile == "polynomial" else stretch
        return [term.weight, stretch, scale if term.profile == "energy" else term.shape, term.level]

    return scale, jnp.array(list(map(parameters, distance.terms)), offsets.dtype)


def _split(rows: Array) -> tuple[Array, Array, Array, Array]:
    """Each row's two float16 parts, its squared norm, and the power of two that they are in."""
    exponents = jnp.maximum(jnp.frexp(abs(rows).max(axis=1))[1], -100) - 14
    units = jnp.ldexp(jnp.ones((), rows.dtype), exponents)
    scaled = rows / units[:, None]
    high = jax.lax.reduce_precision(scaled, 5, 10)  # XLA may drop a cast to float16 and back
    return high.astype(np.float16), (scaled - high).astype(np.float16), (rows**2).sum(axis=1), units


def _is_within(spec: Spec) -> bool:
    """Whether all pooled rows meet each other, and not only one side's the other's."""
    return spec.sides == "a" or len(spec.blocks) > 1


def _labels(pool: _Pool, unread: Array) -> Array:
    """The rows' units, strata and cells. Those that are absent are not read, and so may be any."""
    fields = [[getattr(side, name) for side in pool.sides] for name in ("units", "strata", "cells")]
    present = [labels for labels in fields if labels[0] is not None]
    if not present:
        return unread
    return jnp.stack([pool.of(present[0] if labels[0] is None else labels) for labels in fields])


def _side_factors(spec: Spec, factors: Array) -> Array:
    """`(2, 2)`: what a total multiplies a pair by, from the side of its row and of its column."""
    if len(spec.blocks) == 1:
        return jnp.full((2, 2), factors[0])
    factor = dict(zip(spec.blocks, factors, strict=True))
    return jnp.array([[factor[0, 0], factor[0, 1] / 2], [factor[0, 1] / 2, factor[1, 1]]])


def _cotangents(spec: Spec, arrays: Arrays) -> Array:
    """The cotangents of the square and of the pairs. Within the pool, a pair has both orders."""
    pairs = arrays.get("dtable", jnp.zeros((2, 2), spec.dtype))
    pairs = _side_factors(spec, arrays["factors"]) if "total" in spec.results else pairs
    square = arrays.get("dsquare", jnp.zeros((), spec.dtype))
    if _is_within(spec):
        return jnp.append(2 * square, pairs + pairs.T)
    return jnp.append(square, pairs)


def _totals(spec: Spec, arrays: Arrays, pool: _Pool, first: Results, weights: Array) -> Arrays:
    """The outputs that are sums over all rows of the first launch."""
    weights = weights[: first.sums.shape[-1]]
    outputs = {"square": jnp.sum(first.sums[:, 2] * weights)}

    if "total" in spec.results:
        outputs["total"] = first.totals.sum() / (2 if _is_within(spec) else 1)
        in_second = jnp.arange(len(weights)) >= pool.split * pool.tile
        by_sides = jnp.stack([~in_second, in_second]) * weights @ first.sums.sum(axis=0)[:2].T
        _, pull = jax.vjp(functools.partial(_side_factors, spec), arrays["factors"])
        (outputs["dfactors"],) = pull(by_sides)
    if "table" in spec.outputs:
        side = pool.sides[0]
        sums = first.by_cell.sum(axis=0)[: len(side.weights), : spec.cells]
        table = by_cell(side.cells, side.weights, sums, spec.cells)
        outputs["table"] = (table + table.T) / 2 if spec.sides == "a" else table
    return outputs


def _parameter_gradients(distance: _Distance, by_term: Array) -> Array:
    """The kernel gives each term's slopes without its weight, and the scale's as one in log q."""

    def gradients(term: Term, sums: Array) -> list[Array | float]:
        has_scale = term.shares_distances or term.profile == "polynomial"
        by_scale = sums[1] * _POWERS[distance.metric] / term.scale if has_scale else 0.0
        return [sums[0], by_scale * term.weight, sums[2] * term.weight, 0.0]

    return jnp.array(list(map(gradients, distance.terms, by_term.reshape(-1, 4))), by_term.dtype)
