"""Means over pairs of different units, and their variance, from a table of the Gram matrix."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd._arrays import add_by, at_most, xp
from jmmd._designs.selection import permute, steady_permutation
from jmmd._designs.units import Parts, parts_of, renumbered
from jmmd._devices import Engine, distinct_share, gathered, weight_of_others
from jmmd._engine.gram import Gram
from jmmd._numerics import quotient
from jmmd._samples.buckets import padded_length
from jmmd._samples.rows import Rows

BlockFactors = Mapping[tuple[int, int], float]  # each block's factor in a sum, by its two samples

MAX_CLUSTERS = 512  # more units are merged into this many for a variance, which keeps it unbiased
_SWEEPS = 4  # each leaves 1 / (units - 1)² of the error


class Decomposition(NamedTuple):
    """A weighted sum of block means, taken apart."""

    means: list[Array]
    effects: list[Array]  # for each sample, half of each cluster's weighted effect on the sum
    weights: list[Array]  # for each sample, of each cluster
    second_order: Array
    square: Array  # the clusters' mean square, summed over the blocks


def pool_of(engine: Engine, samples: Sequence[Rows]) -> tuple[Array, Parts]:
    """The rows of all samples on this device, and their parts, with a cell for each sample."""
    points, weight, unit = (
        xp.concatenate([getattr(rows, name) for rows in samples])
        for name in ("data", "weight", "unit")
    )
    sides = np.repeat(np.arange(len(samples)), [len(rows.weight) for rows in samples])
    side, weight, unit = (gathered(engine, values) for values in (sides, weight, unit))
    return points, parts_of(side, weight, unit, len(samples))


def pair_weights(parts: Parts) -> Array:
    """For each pair of cells, the weight of the pairs of different units."""
    mass = parts.by_part(xp.ones_like(parts.weight))
    by_cell = add_by(mass, parts.side, parts.cells)
    pairs, in_units = by_cell[:, None] * by_cell, parts.pairs_in_units(mass, mass)
    return xp.where(pairs - in_units > 16 * np.finfo(pairs.dtype).eps * pairs, pairs - in_units, 0)


def block_means(gram: Gram, points: Array, parts: Parts, sums: Array) -> Array:
    """Each block's mean over pairs of different units, from a table with a cell a sample."""
    offsets = gram.summand.offsets(points)
    if offsets is not None:
        # Dropping a unit's own pairs counts its rows less, so a(x) + a(y) no longer cancels.
        mass = parts.by_part(xp.ones_like(parts.weight))
        lost = parts.by_part(gathered(gram.engine, offsets))
        means = quotient(*(add_by(values, parts.side, parts.cells) for values in (lost, mass)))
        lost = lost - mass * means[parts.side]
        in_units = parts.pairs_in_units(lost, mass)
        sums = sums - (in_units + in_units.T)
    weights = pair_weights(parts)
    return xp.where(weights > 0, quotient(sums, weights), np.nan)


def mean_within(gram: Gram, rows: Rows, unbiased: bool) -> Array:
    """The mean of a kernel with no `offsets` over one sample's pairs, or those of two units."""
    if unbiased and rows.unit is not None:
        points, parts = pool_of(gram.engine, [rows])
        return block_means(gram, points, parts, gram.table(points, parts, True))[0, 0]
    weight = distinct_share(gram.engine, rows.weight) if unbiased else 1
    return gram.totals([rows], [(0, 0)], unbiased)[0] / weight


def decomposition(gram: Gram, samples: Sequence[Rows], terms: BlockFactors) -> Decomposition:
    """Hoeffding's decomposition, in the Gram's `magnitude`. A cluster is one or more units."""
    points, parts = pool_of(gram.engine, samples)
    k = len(samples)
    cluster, size = _clusters(parts)
    fine = parts._replace(side=parts.side * size + cluster, cells=k * size)
    sums = (gram.table(points, fine, True) / gram.summand.magnitude).reshape(k, size, k, size)
    pairs = pair_weights(fine).reshape(sums.shape)
    weights = add_by(fine.by_part(xp.ones_like(fine.weight)), fine.side, k * size).reshape(k, size)
    means = block_means(gram, points, parts, sums.sum(axis=(1, 3)))
    effects: list[Array] = [xp.zeros(size, sums.dtype) for _ in samples]
    residuals = square = xp.zeros((), sums.dtype)
    for (i, j), factor in terms.items():
        block, weight = sums[i, :, j], pairs[i, :, j]
        mean = block.sum() / weight.sum()
        block = block - weight * mean
        first, second = _additive(block, weight)
        effects[i] += factor / 2 * first * weight.sum(1) / weight.sum()
        effects[j] += factor / 2 * second * weight.sum(0) / weight.sum()
        residuals = residuals + factor * (block - weight * (first[:, None] + second)) / weight.sum()
        square = square + xp.sum(quotient(sums[i, :, j] ** 2, weight)) / weight.sum()
    second_order = xp.sum((residuals + xp.transpose(residuals)) ** 2) / 2
    return Decomposition(
        [means[pair] for pair in terms], effects, list(weights), second_order, square
    )


def variance_by_units(effects: Sequence[Array], weights: Sequence[Array]) -> Array:
    """The variance of a sum of means, from each unit's weighted deviation in each of them."""
    scaled = (
        e / xp.sqrt(w @ weight_of_others(Engine(), w))
        for e, w in zip(effects, weights, strict=True)
    )
    return xp.sum(sum(scaled) ** 2)


def by_unit(engine: Engine, samples: Sequence[Rows], values: Sequence[Array]) -> list[Array]:
    """For each sample, the weighted sums of a value for each row, over units numbered alike."""
    all_rows = [[gathered(engine, v) for v in (s.unit, s.weight)] for s in samples]
    labels, weights = (xp.concatenate(columns) for columns in zip(*all_rows, strict=True))
    units = xp.split(
        renumbered([labels], weights > 0), np.cumsum([len(w) for _, w in all_rows])[:-1]
    )
    return [
        add_by(weight * gathered(engine, per_row), unit, len(labels))
        for (_, weight), per_row, unit in zip(all_rows, values, units, strict=True)
    ]


def _clusters(parts: Parts) -> tuple[Array, int]:
    """Each part's cluster, and their number. Labels may follow the data, so they are shuffled."""
    real = parts.by_part(xp.ones_like(parts.weight)) > 0
    unit = renumbered([parts.unit], real)
    count = xp.max(real * (unit + 1))
    size = min(MAX_CLUSTERS, padded_length(at_most(count, len(unit)), 1, 16))
    return permute(steady_permutation(), unit, count) % size, size


def _additive(sums: Array, weights: Array) -> tuple[Array, Array]:
    """The row and column effects that fit a block best. A unit's own pair is missing from it."""
    second = xp.zeros_like(sums[0])
    for _ in range(_SWEEPS):
        first = quotient(sums.sum(axis=1) - weights @ second, weights.sum(axis=1))
        second = quotient(sums.sum(axis=0) - first @ weights, weights.sum(axis=0))
    return first, second
