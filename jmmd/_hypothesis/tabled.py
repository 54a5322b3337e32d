"""Many samples as one table of bundles, which is relabelled as a whole and pair by pair."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import add_by, at_most, in_turn, stage, xp
from jmmd._checks import check_fits
from jmmd._designs.bundles import Pool
from jmmd._designs.restricted import Restricted
from jmmd._designs.sizes import most_in_tiers, tiers
from jmmd._devices import Engine
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import Gram
from jmmd._engine.sums import by_cell
from jmmd._estimators.pairwise import all_discrepancies
from jmmd._estimators.units import block_means, pair_weights
from jmmd._hypothesis.pairs import Bundles, pair_pvalues
from jmmd._hypothesis.results import ranked
from jmmd._kernels.base import Kernel
from jmmd._numerics import nan_along_with
from jmmd._samples.buckets import padded_length

SCALING = 16  # labellings that only set each pair's scale
_ROUNDING = 32  # in epsilons of the block means: statistics closer than this are tied
_LABELS_AT_ONCE = 2**20


class Comparison(NamedTuple):
    """The static part of a test."""

    lengths: tuple[int, ...]  # of the samples, with the control
    plain: bool  # whether those count independent rows
    shown: int  # the samples that the result lists: all but a control that was given apart
    control: int | None
    num_permutations: int


class Tabled:
    """The table of a pool's bundles, and what follows from it."""

    def __init__(
        self, engine: Engine, kernel: Kernel, pool: Pool, comparison: Comparison, fewest: int
    ) -> None:
        assert isinstance(pool.design, Restricted)
        self.comparison, self.points = comparison, pool.rows.points
        self.design: Restricted = pool.design
        self.observed = self.design.observed()
        self.room, total = self._rooms(fewest)
        check_fits(
            32.0 * total**2,
            f"A table of {total:,} bundles of rows",
            "Compare fewer samples at once or, if units are in many different sets of them, test "
            "the pairs that matter with two_sample_test",
        )
        self.parts, self.firsts = self.design.by_bundle(0, total)
        self.gram: Gram = bind(engine, kernel, frame_of(engine, pool.rows))
        self.mass = add_by(self.parts.weight, self.parts.side[self.parts.part], total)
        cells = self.design.cells
        self.side = xp.where(self.mass > 0, self.observed.side[self.firsts], cells)
        fits = add_by(xp.ones(total, int), self.side, cells + 1)[:cells].max() <= self.room
        fits &= self.design.bundles <= total
        nan_unless_fits = xp.where(fits, 1, np.nan).astype(self.mass.dtype)
        self.table = nan_unless_fits * self.gram.table(self.points, self.parts, True)

    def test(self) -> tuple[Array, Array, Array]:
        """The statistic, p-value and null distribution for all samples at once."""
        design, size = self.design, self.comparison.num_permutations
        labels, distinct = design.labels(self.firsts).T, pair_weights(self.observed)
        scale, usable, rounding = self._scales(labels[size + 1 : size + 1 + SCALING], distinct)
        factor = xp.where(usable, 1 / xp.where(usable, scale, 1), 0)

        def largest(labels: Array) -> Array:
            mmd2 = self._compared(_by_samples(design.cells, self.table, labels) / distinct)
            return xp.where(usable, factor * mmd2, -np.inf).reshape(len(labels), -1).max(axis=1)

        most = max(1, min(_LABELS_AT_ONCE // design.cells**2, 256))
        chunks = -(-(size + 1) // most)
        order = np.minimum(np.arange(chunks * -(-(size + 1) // chunks)), size).reshape(chunks, -1)
        maxima = in_turn(largest, labels[order], chunks).ravel()[: size + 1]
        maxima = nan_along_with(rounding, xp.where(usable.any(), maxima, 0))
        return ranked(maxima, rounding * factor.max())

    def pairwise_mmd2(self) -> Array:
        sums = _by_samples(self.design.cells, self.table, self.side[None])[0]
        return self._compared(block_means(self.gram, self.points, self.observed, sums))

    def pairwise_pvalues(self, key: Array) -> Array:
        """Each comparison's adjusted p-value, in the shape of `pairwise_mmd2`."""
        comparison, design, number = self.comparison, self.design, len(self.comparison.lengths)
        first, second = np.triu_indices(number, 1)
        if comparison.control is not None:
            with_control = (first == comparison.control) | (second == comparison.control)
            first, second = first[with_control], second[with_control]
        mass = self.observed.by_part(xp.ones_like(self.observed.weight))
        shared = self.observed.pairs_in_units(mass, mass)[first, second]
        place = design.bundle[self.firsts]
        bundles = Bundles(
            self.table, self.side, design.start[place], design.free[place] > 0, self.mass
        )
        pairs = xp.asarray(np.stack([first, second], 1))
        salts = _random.bits(key, (comparison.num_permutations + 1,))
        pvalues = pair_pvalues(bundles, pairs, shared, self.room, salts)
        pvalues = xp.append(pvalues, xp.ones_like(mass[0]))  # for a sample against itself
        which = np.full((number, number), len(first))
        which[first, second] = which[second, first] = np.arange(len(first))
        return pvalues[
            which if comparison.control is None else which[comparison.control, : comparison.shown]
        ]

    def _scales(self, spare: Array, distinct: Array) -> tuple[Array, Array, Array]:
        """Each pair's scale, from the `spare` labellings; whether it is usable; and rounding."""
        cells, number = self.design.cells, len(self.comparison.lengths)
        counts = add_by(self.mass, self.side, cells + 1)[:-1]
        unbiased = _by_samples(cells, self.table, spare) / distinct
        typical = abs(self.table).sum() / counts.sum() ** 2
        terms = typical + abs(unbiased[:, :number, :number]).max()
        rounding = _ROUNDING * np.finfo(counts.dtype).eps * terms
        if self.design.unit is None:
            scale = self._compared(xp.diag(1 / xp.maximum(counts, 1)))
            return scale, scale > 0, rounding
        # The biased MMD² less the unbiased one estimates the variance of the embeddings' gap.
        all_pairs = self.gram.table(self.points, self.parts, False)
        biased = _by_samples(cells, all_pairs, spare) / (counts[:, None] * counts)
        scale = self._compared(biased - unbiased).mean(axis=0)
        return scale, scale > rounding, rounding

    def _compared(self, means: Array) -> Array:
        """The MMD² of each comparison, from the blocks' means along the last two axes."""
        number, control = len(self.comparison.lengths), self.comparison.control
        mmd2 = all_discrepancies(means[..., :number, :number])
        return mmd2 if control is None else mmd2[..., control, : self.comparison.shown]

    def _rooms(self, fewest: int) -> tuple[int, int]:
        """Room for the bundles of any one sample, and for those of all."""
        design, lengths = self.design, np.array(self.comparison.lengths)
        if self.comparison.plain:
            bounds = tiers(lengths, fewest)[1].sum(axis=0) + 1
        else:
            bounds = np.minimum(lengths, most_in_tiers(fewest) * (1 if design.unit is None else 2))
        is_bundle = xp.arange(len(design.first)) < design.bundles
        by_sample = add_by(is_bundle * 1, self.observed.side[design.first], design.cells)
        return (
            padded_length(at_most(by_sample.max(), int(bounds.max())), 2, 8),
            padded_length(at_most(design.bundles, int(bounds.sum())), 4, 32),
        )


@functools.partial(stage, static=1)
def _by_samples(cells: int, table: Array, labels: Array) -> Array:
    """`(labellings, cells, cells)`: the sums between samples, from those between bundles."""

    def summed(label: Array) -> Array:
        ones = jnp.ones_like(table[0])
        return by_cell(label, ones, by_cell(label, ones, table, cells).T, cells)

    batch = max(1, min(len(labels), _LABELS_AT_ONCE // len(table) // cells))
    return jax.lax.map(summed, labels.astype(np.int32), batch_size=batch if cells <= 32 else None)
