"""Atoms: the functions of a context from which its effect on other columns is built.

Rows that share their labels make a cell, and each cell has a mean of its own. So every atom is
centred within the cells. The rows of all devices are taken together.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import at, each, in_turn, put_by, scan, xp
from jmmd._designs.units import look_up, renumbered, sum_within, turns_within
from jmmd._numerics import mid_ranks, quotient

_BATCHES, _BATCH_SIZE = 12, 64  # of random atoms
_MAX_PRODUCTS, _MOST_CUTS = 640, 8192
MOST_ATOMS = _MAX_PRODUCTS + _BATCHES * _BATCH_SIZE
_FREQUENCIES = 0.3, 8.0  # of waves and bumps, in a column's spread
_CUT_SHARE, _LOCAL_SHARE = 0.15, 0.3  # of those: on one side of a threshold, and in one cell
_ROWS_PER_FREE_CODE = 32  # so few codes cost little, and need no evidence
_UNITS_PER_CODE = 3
_CODE_EVIDENCE = 2.5  # the sum of a z-score from x and one from y
_RIDGE = 1e-4


class Partition(NamedTuple):
    """A partition of the rows: by their labels, or into the units of `groups`."""

    number: Array  # of each row's cell
    kept: Array  # 1 for a row that counts, and otherwise 0

    @property
    def sizes(self) -> Array:
        """For each row, the number of rows in its cell."""
        return xp.maximum(sum_within(self.kept, self.number), 1)

    @property
    def how_many(self) -> Array:
        return (xp.max(self.kept * self.number) + 1).astype(self.kept.dtype)

    @property
    def freedom(self) -> Array:
        return self.kept.sum() - self.how_many

    def centred(self, values: Array) -> Array:
        """`(functions, rows)`, less each cell's mean. Masked rows become 0."""
        member = put_by(xp.arange(len(self.number)), self.number)[self.number]
        # Less one of the cell's rows first, so that a constant gives exact zeros.
        values, share = values - values[:, member], self.kept / self.sizes
        means = each(lambda row: sum_within(share * row, self.number), values)
        return self.kept * (values - means)

    def between(self, values: Array) -> Array:
        """For each centred function, the share of its sum of squares that lies between cells."""
        squares = xp.sum(values**2, axis=1)
        return quotient(squares - xp.sum(self.centred(values) ** 2, axis=1), squares)


class Steps(NamedTuple):
    """Functions that are 1 up to a cut in a column, and 0 beyond. The first axis is the column."""

    order: Array  # of the rows
    last: Array  # for each cut, the last place in that order that is below it
    squared_lengths: Array  # for each cut, once centred

    def products(self, values: Array) -> Array:
        """`(functions, columns, cuts)`, from `(functions, rows)` that are centred."""
        sums = xp.cumsum(values[:, self.order], axis=2)
        return xp.take_along_axis(sums, self.last[None], axis=2)

    def values(self, cut: Array) -> Array:
        """The step at this cut, at every row. The steps must be those of one column."""
        return put_by(xp.arange(len(self.order)) <= self.last[cut], self.order)


class Atoms(NamedTuple):
    """The stored atoms are numbered first, and then the steps."""

    cells: Partition
    stored: Array  # `(atoms, rows)`, of length 1 or 0. The context's own columns are the first
    steps: Steps
    squared_lengths: Array
    units: Partition | None
    by_unit: Array | None  # 1 for an atom that is fixed within units, 0 for one blind to them

    def products(self, values: Array) -> Array:
        """`(functions, atoms)`, from `(functions, rows)` that are centred."""
        with_steps = self.steps.products(values).reshape(len(values), -1)
        return xp.concatenate([values @ self.stored.T, with_steps], axis=1)

    def values(self, atom: Array) -> Array:
        """One atom at every row."""
        stored = len(self.stored)
        column, cut = divmod(xp.maximum(atom - stored, 0), self.steps.last.shape[1])
        step = at(self.steps, column).values(cut)[None].astype(self.stored.dtype)
        return xp.where(atom < stored, look_up(self.stored, atom), self.cells.centred(step)[0])


def softened(scaled: Array) -> Array:
    """Values in units of their spread, nearly unchanged within 4, and logarithmic beyond."""
    return 4 * xp.arcsinh(scaled / 4)


def ranked_evenly(context: Array, kept: Array) -> Array:
    """Each of `(columns, rows)` as ranks with mean 0 and variance 1."""
    return 3**0.5 * each(lambda column: mid_ranks(column, kept > 0), context).astype(kept.dtype)


def with_codes(
    cells: Partition, units: Partition | None, context: Array, targets: Array, in_x: int
) -> Partition:
    """Finer cells, by each column of the context whose values act as labels and not as amounts.

    They do if their means explain more of the targets than a smooth curve and chance would. The
    first `in_x` targets are from x, and the others from y.
    """
    soft, rows = softened(context), cells.kept.sum()
    smooth = cells.centred(xp.concatenate([soft, soft**2, ranked_evenly(context, cells.kept)]))
    rough = cells.centred(targets) - _coefficients(smooth, targets) @ smooth

    def refine(coarse: Partition, column: Array) -> tuple[Partition, None]:
        fine = coarse._replace(number=renumbered([coarse.number, column], coarse.kept > 0))
        before, after = (xp.sum(split.centred(rough) ** 2, axis=1) for split in (coarse, fine))
        added, remaining = xp.maximum(coarse.freedom - fine.freedom, 1), xp.maximum(fine.freedom, 1)
        ratio = quotient((before - after) / added, after / remaining + 1e-9 * before)
        z = xp.log(xp.maximum(ratio, 1e-9)) / xp.sqrt(2 / added + 2 / remaining)
        evident = z[:in_x].max() + z[in_x:].max() > _CODE_EVIDENCE
        cheap = fine.how_many * _ROWS_PER_FREE_CODE <= rows
        taken = (evident | cheap) & (3 * fine.freedom >= rows)
        if units is not None:  # a column that is fixed within units would stand in for them
            fixed = ~units.centred(column[None]).any()
            taken &= ~fixed | (fine.how_many * _UNITS_PER_CODE <= units.how_many)
        return fine._replace(number=xp.where(taken, fine.number, coarse.number)), None

    return scan(refine, cells, context, len(context))[0]


def atoms_of(
    key: Array, cells: Partition, units: Partition | None, context: Array, targets: Array
) -> Atoms:
    """The atoms of a context in units of its spread. It and the targets are `(columns, rows)`."""
    kept, soft = cells.kept, softened(context)
    if len(context) > 1:
        index = _leading_index(cells, soft, targets)
        context, soft = (xp.concatenate([columns, index]) for columns in (context, soft))
    ranks, steps = ranked_evenly(context, kept), _steps(cells, context)
    gains = quotient(xp.sum(steps.products(targets) ** 2, axis=0), steps.squared_lengths)
    # Each column's best step is a factor too, for effects that hold on one side of it.
    below = each(lambda i: at(steps, i).values(gains[i].argmax()), xp.arange(len(gains)))

    factors = xp.concatenate([soft, below, 1 - below, ranks, soft**2], dtype=kept.dtype)
    first, second = (places[:_MAX_PRODUCTS] for places in np.tril_indices(len(factors)))
    plain = xp.concatenate([soft, context, ranks, soft**2, factors[first] * factors[second]])
    shape = _BATCHES, _BATCH_SIZE, 2 * len(soft) + 7  # as `_random_atoms` splits them
    luck = (_random.bits(key, shape) >> 8).astype(kept.dtype) / 2**24
    local = in_turn(
        lambda u: _normalised(cells, _random_atoms(u, cells, soft, ranks)), luck, _BATCHES
    )
    stored = xp.concatenate([_normalised(cells, plain), *local])
    lengths, by_unit = xp.append(stored.any(axis=1), steps.squared_lengths), None
    if units is not None:
        of_steps = xp.repeat(units.between(cells.centred(ranks)), steps.last.shape[1])
        within = 1 - xp.append(units.between(stored), of_steps)
        by_unit = xp.maximum(1 - quotient(within * kept.sum(), units.freedom), 0)
    return Atoms(cells, stored, steps, lengths, units, by_unit)


def _steps(cells: Partition, context: Array) -> Steps:
    kept, index = cells.kept > 0, xp.arange(len(cells.kept))
    places = xp.minimum(index[:_MOST_CUTS] * -(-kept.sum() // _MOST_CUTS), kept.sum() - 1)

    def of_column(column: Array) -> Steps:
        order = xp.argsort(column, stable=True)
        last = xp.searchsorted(column[order], column[order[places]], "right") - 1
        # A step that holds k of a cell's n rows has a squared length of k - k² / n there.
        turn = turns_within(cells.number[order], index, kept[order]).astype(column.dtype)
        lengths = xp.cumsum(1 - (2 * turn + 1) / cells.sizes[order])[last]
        return Steps(order, last, xp.where(last < kept.sum() - 1, lengths, 0))

    return each(of_column, xp.where(kept, context, np.inf))


def _coefficients(functions: Array, targets: Array) -> Array:
    """The coefficients of each target's least-squares fit by centred functions."""
    gram = functions @ functions.T
    ridge = xp.diag(_RIDGE * xp.diag(gram) + _RIDGE)
    return xp.linalg.solve(gram + ridge, functions @ targets.T).T


def _leading_index(cells: Partition, context: Array, targets: Array) -> Array:
    """`(1, rows)`: the weighted sum of the context's columns that best predicts the targets."""
    centred = cells.centred(context)
    slopes = _coefficients(centred, targets)
    fits = slopes @ centred
    strongest = xp.sum(fits**2, axis=1).argmax()
    weights = (fits @ fits[strongest]) @ slopes
    index = weights[None] @ context
    return quotient(index, xp.std(index, where=cells.kept[None] > 0))


def _random_atoms(luck: Array, cells: Partition, soft: Array, ranks: Array) -> Array:
    """Waves and bumps in a few random columns, round random rows. `luck` is uniform on [0, 1)."""
    columns, counted = len(soft), xp.cumsum(cells.kept > 0)
    low, high = _FREQUENCIES
    turns, slants, draws = xp.split(luck, [columns, 2 * columns], axis=1)
    breadth, scale, place, of_ranks, phase, cut_column, extent = draws.T[..., None]
    width = xp.minimum(xp.asarray([1, 1, 2, 2, 3, columns])[(6 * breadth).astype(int)], columns)
    used = turns <= xp.take_along_axis(xp.sort(turns), width - 1, axis=1)
    frequency = used * (low * (high / low) ** scale / xp.sqrt(width.astype(luck.dtype)))
    frequency = xp.hstack([frequency * (of_ranks < 0.5), frequency * (of_ranks >= 0.5)])
    centre = xp.searchsorted(counted, (place * counted[-1]).astype(int), "right")
    inputs, half = xp.concatenate([soft, ranks]), len(luck) // 2

    waves = xp.cos(
        (frequency * xp.tile(4 * slants - 2, 2))[:half] @ inputs + 2 * np.pi * phase[:half]
    )
    weights, middle = frequency[half:] ** 2, inputs.T[centre[half:, 0]]
    squares = weights @ inputs**2 - 2 * (weights * middle) @ inputs
    squares += xp.sum(weights * middle**2, axis=1, keepdims=True)
    values = xp.concatenate([waves, xp.exp(-xp.minimum(squares, 40) / 2)])

    cut = ranks[(columns * cut_column[:, 0]).astype(int)]
    one_side = (cut > xp.take_along_axis(cut, centre, axis=1)) ^ (extent < _CUT_SHARE / 2)
    one_cell = cells.number == cells.number[centre]
    return values * xp.where(extent < _CUT_SHARE, one_side, (extent < 1 - _LOCAL_SHARE) | one_cell)


def _normalised(cells: Partition, values: Array) -> Array:
    centred = cells.centred(values)
    return centred * quotient(1, xp.linalg.norm(centred, axis=1, keepdims=True))
