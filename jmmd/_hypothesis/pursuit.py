"""What a context explains of x and y, found one atom at a time.

An atom is taken if it explains more of x and y together than noise could, and both are then
regressed on every atom that was taken. What is missed is thus weak in both, and it is the product
of the two misses that would raise a false alarm (Belloni, Chernozhukov and Hansen, 2014).
"""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd._arrays import at, at_most, in_turn, overwritten, while_loop, xp
from jmmd._hypothesis.atoms import Atoms
from jmmd._numerics import quotient

MOST_TAKEN = 256
# An atom's gain is a squared t-score for x plus one for y. Each clear gain pays for a faint one,
# since an effect that took many atoms leaves more behind.
_CLEAR, _FAINT = 14.0, 6.0
_USUAL_ROWS = 400  # past these, a miss of one size matters less, and gains must be larger
_MOST_STEPS = 48  # that are taken before any other atom
_ATOM_COST = 8.0  # in twice the log-likelihood
_ROUNDING, _NOISELESS = 1e-9, 1e-3  # as shares of a sum of squares


class ContextFit(NamedTuple):
    """An orthonormal basis of the atoms taken so far."""

    basis: Array  # `(room, rows)`, and 0 from `taken` on
    taken: Array
    squared_lengths: Array  # of what the basis leaves of each atom
    settled: Array  # false if the room ran out before x and y were down to their noise

    def residuals(self, values: Array) -> Array:
        """What the basis leaves of centred `(functions, rows)`. Mere rounding becomes 0."""
        basis, rest = self.basis[: at_most(self.taken, len(self.basis))], values
        for _ in range(2):  # once leaves the rounding of a large fit
            rest = rest - (rest @ basis.T) @ basis
        return rest * (xp.sum(rest**2, 1) > _ROUNDING * xp.sum(values**2, 1))[:, None]

    def extended(self, direction: Array, products: Array) -> "ContextFit":
        """The fit with one more unit vector, which has these products with the atoms."""
        basis = overwritten(self.basis, self.taken, direction)
        return ContextFit(basis, self.taken + 1, self.squared_lengths - products**2, self.settled)


class _Search(NamedTuple):
    fit: ContextFit
    residuals: Array  # `(targets, rows)`
    products: Array  # of those with the atoms
    credit: Array  # the faint gains that may yet be taken
    best: Array  # the next atom
    worthwhile: Array


def fit_context(atoms: Atoms, targets: Array, in_x: int, columns: int) -> ContextFit:
    """The better of two fits, each of which has the context's own `columns`.

    One starts with steps. A staircase is otherwise mistaken for a slope and a wave, which leave a
    small error at every stair.
    """
    rows, lengths = targets.shape[1], atoms.squared_lengths

    def from_start(most_steps: Array) -> tuple[ContextFit, Array]:
        basis = xp.zeros_like(targets, shape=(min(rows // 2, MOST_TAKEN), rows))
        # Made from the targets, so that they vary over devices as the loop's results will.
        taken, settled = xp.zeros_like(targets, np.int32, shape=()), targets[0, 0] < np.inf
        fit = ContextFit(basis, taken, lengths, settled)
        fit = pursued(atoms, fit, targets, in_x, most_steps=most_steps)
        fit = pursued(atoms, fit, targets, in_x, required=columns)
        logs = xp.log(xp.sum(fit.residuals(targets) ** 2, axis=1) + _ROUNDING)
        misfit = atoms.cells.freedom * (logs[:in_x].mean() + logs[in_x:].mean())
        if atoms.units is not None:
            misfit = misfit * atoms.units.how_many / atoms.cells.kept.sum()
        return fit, misfit + _ATOM_COST * fit.taken

    fits, costs = in_turn(from_start, xp.asarray([0, _MOST_STEPS]), 2)
    return at(fits, costs.argmin())


def pursued(
    atoms: Atoms,
    fit: ContextFit,
    targets: Array,
    in_x: int,
    required: int = 0,
    most_steps: Array | None = None,
) -> ContextFit:
    """The fit with the atoms that these centred targets need. The first `in_x` are from x.

    The first `required` atoms are always taken. With `most_steps`, only so many steps are.
    """
    freedom, place = atoms.cells.freedom, xp.arange(len(atoms.squared_lengths))
    is_step, rows = place >= len(atoms.stored), atoms.cells.kept.sum()
    shortest = xp.where(is_step, 0.05 + 1e-5 * rows, 1e-5).astype(rows.dtype)
    if most_steps is not None:
        shortest = xp.where(is_step, shortest, np.inf)
    room = xp.minimum(freedom // 2, MOST_TAKEN if most_steps is None else most_steps)
    growth = xp.maximum(rows / _USUAL_ROWS, 1) ** 0.25
    chance = 2 * math.log(in_x * (len(targets) - in_x))
    clear, faint = growth * _CLEAR + chance, growth * _FAINT + chance
    totals = xp.sum(targets**2, axis=1)

    def searched(fit: ContextFit, residuals: Array, products: Array, credit: Array) -> _Search:
        squares = xp.sum(residuals**2, axis=1)
        precision = quotient(
            freedom - fit.taken.astype(rows.dtype), squares * (squares > _ROUNDING * totals)
        )
        usable = fit.squared_lengths > shortest
        scores = products**2 * precision[:, None] / xp.where(usable, fit.squared_lengths, np.inf)
        if (units := atoms.units) is not None:  # a unit's rows share noise, which atoms could fit
            spare_units = units.how_many - xp.minimum(fit.taken, units.how_many / 2).astype(
                rows.dtype
            )
            excess = xp.maximum(units.between(residuals) * squares * precision / spare_units - 1, 0)
            scores = scores / (1 + excess[:, None] * atoms.by_unit)
        # A rare flag or a wild cell scores highly on any narrow atom. That counts if both sides do.
        wildness = 2 * xp.maximum((residuals**2).max(axis=1) * precision - clear, 0)
        scores = scores - 0.97 * xp.clip(scores - 0.55 * clear, 0, wildness[:, None])
        of_x, of_y = scores[:in_x].max(axis=0), scores[in_x:].max(axis=0)
        best = xp.where(usable & (place < required), np.inf, of_x + of_y).argmax()
        gain, is_required = of_x[best] + of_y[best], usable[best] & (best < required)
        may_be_faint = (credit > 0) & (most_steps is None)
        worthwhile = is_required | (gain > xp.where(may_be_faint, faint, clear))
        credit = credit + xp.where(is_required, 0, xp.where(gain > clear, 1, -1))
        is_set = squares < _NOISELESS * totals
        noiseless = (fit.taken >= room) & is_set[:in_x].any() & is_set[in_x:].any()
        fit = fit._replace(settled=(xp.minimum(of_x[best], of_y[best]) <= clear) & ~noiseless)
        return _Search(fit, residuals, products, credit, best, worthwhile & (fit.taken < room))

    def take_best(search: _Search) -> _Search:
        direction = search.fit.residuals(atoms.values(search.best)[None])
        direction = quotient(direction, xp.linalg.norm(direction))
        along, slopes = atoms.products(direction), search.residuals @ direction.T
        return searched(
            search.fit.extended(direction[0], along[0]),
            search.residuals - slopes * direction,
            search.products - slopes * along,
            search.credit,
        )

    residuals = fit.residuals(targets)
    search = searched(fit, residuals, atoms.products(residuals), xp.zeros_like(fit.taken))
    return while_loop(lambda search: search.worthwhile, take_best, search).fit
