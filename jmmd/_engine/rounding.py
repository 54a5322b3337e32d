"""When a sum has lost the digits of its result.

A sum is off by about one rounding of the size of its terms. Its result is refused if that is both
over a thousandth of the result, and over a ten-thousandth of the kernel's typical variation. The
second condition spares a result that is merely near 0. Bounded kernels have no large terms.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd._arrays import at_most, may_be, stop_gradient, xp
from jmmd._devices import Engine, distinct_share, largest, total
from jmmd._engine.sums import added
from jmmd._formulas.plans import Frame, counted_places
from jmmd._formulas.polynomials import CentredRows, about_origins, diagonal_values, origin_of
from jmmd._formulas.terms import Term
from jmmd._numerics import choose, nan_unless
from jmmd._samples.rows import Rows
from jmmd._types import Count, PyTree, Real

_DIGITS, _TYPICAL_DIGITS = 1e-3, 1e-4
_LOOKED_AT = 12  # rows
_CELLS_AT_ONCE = 2**22  # of concrete rows
_DIAGONAL_ROUNDINGS = 16  # mean features hold each row's own term, until U takes it out again


class LostDigitsError(ValueError):
    """The working precision cannot give a result to three digits."""


class Rounding(NamedTuple):
    """The sizes of the terms of an MMD²."""

    pairs: Real  # of all the terms of U
    diagonal: Real  # of those that pair a row with itself
    typical: Real  # of the kernel's variation between ordinary rows
    chance: Real  # how far U strays from its mean by chance, at least
    means: Array | None = None  # if only mean features are added up, of those

    def holds(self, value: Array, unbiased: bool) -> Array:
        """Whether an MMD² keeps its digits. The flag switches terms on and off as a factor."""
        eps = np.finfo(value.dtype).eps / 2
        value = abs(value)
        if self.means is None:
            error = eps * (self.pairs + (not unbiased) * self.diagonal)
        else:
            error = eps * self.means * (2 * xp.sqrt(value) + eps * self.means)
            error += eps * unbiased * _DIAGONAL_ROUNDINGS * self.diagonal
        return is_tolerable(error, value + unbiased * self.chance, self.typical)


def with_digits(value: Array, rounding: Rounding, unbiased: bool) -> Array:
    """An MMD² that has three digits, or else NaN if it is traced and an error if not."""
    return if_digits_hold(rounding.holds(stop_gradient(value), unbiased), value)


def if_digits_hold(holds: Array, value: Array) -> Array:
    """The value if its digits hold. If not, it raises for concrete input and is NaN if traced."""
    if not may_be(holds.all()):
        raise LostDigitsError(
            f"The kernel's values are so far in size from the result that {value.dtype} cannot "
            "give it. Replace codes such as -99999999 with a flag, centre and scale the columns, "
            "or use a bounded kernel such as RBF."
        )
    return nan_unless(holds, value)


def is_tolerable(error: Array, value: Array, typical: Real) -> Array:
    """Whether an error is small beside the value, or beside the kernel's typical variation."""
    allowed = xp.maximum(_DIGITS * abs(value), _TYPICAL_DIGITS * typical)
    return ~((error > allowed) | (abs(value) == np.inf))


def of_terms(
    engine: Engine,
    sources: Sequence[tuple[Callable[[Array], Array], Sequence[Term], Frame]],
    samples: Sequence[Rows],
    anchors: Sequence[Array] | None,
    equal_weights: bool,
) -> Rounding:
    """The rounding of built-in terms. A source has the map to its rows, its terms and a frame."""
    weight = _weights(samples)
    few = _few(weight, equal_weights)
    roundings = []
    for matrix, terms, frame in sources:
        unbounded = [term for term in terms if term.profile in ("energy", "polynomial")]
        if not unbounded:
            continue
        points = [stop_gradient(matrix(rows.data)) for rows in samples]
        near = _pooled_at(points, few)
        if anchors is not None:
            origins = [stop_gradient(matrix(centres)) for centres in anchors]
            near = near - _pooled_at(origins, few)
        for term in stop_gradient(unbounded):
            term = term.for_columns(near.shape[1])
            is_energy = term.profile == "energy"
            if anchors is None:
                origin = frame.origin if is_energy else origin_of(frame)
                origins = [xp.broadcast_to(origin, rows.shape) for rows in points]
            parts = _in_chunks(functools.partial(_sizes, term), points, origins)
            sizes, bases = (xp.concatenate(column) for column in zip(*parts, strict=True))
            steps = _between(near)
            if is_energy:
                ordinary = _sizes(term, steps, xp.zeros_like(steps))[0]
                roundings.append(_additive(engine, weight, sizes, ordinary))
            else:
                as_rows = CentredRows(steps, along=xp.zeros_like(steps[:, 0]), base=bases.min())
                ordinary = _root_of_own(term, as_rows)
                roundings.append(_multiplicative(engine, weight, sizes, ordinary))
    return functools.reduce(added, roundings)


def _sizes(term: Term, points: Array, origins: Array) -> tuple[Array, Array]:
    """Each row's size in an unbounded term, and a polynomial's argument at the row's origin."""
    if term.profile == "energy":
        sizes = term.weighted(abs(points - origins).max(axis=1))
        return sizes, sizes
    rows = about_origins(term, points, origins)
    return _root_of_own(term, rows), rows.base


def _root_of_own(term: Term, rows: CentredRows) -> Array:
    return xp.sqrt(term.weighted(abs(diagonal_values(term, rows))))


def _in_chunks(function: Callable[..., PyTree], *samples: Sequence[Array]) -> list[PyTree]:
    """`function` of each sample's matrices. NumPy takes a few rows at a time, to spare copies."""
    results = []
    for matrices in zip(*samples, strict=True):
        size, columns = matrices[0].shape
        step = at_most(_CELLS_AT_ONCE // columns + 1, size)
        results += [function(*(m[i : i + step] for m in matrices)) for i in range(0, size, step)]
    return results


def _pooled_at(matrices: Sequence[Array], places: Array) -> Array:
    """Some rows of the matrices laid end to end, which are not copied for it."""
    rows, start = None, 0
    for matrix in matrices:
        here = matrix[xp.clip(places - start, 0, len(matrix) - 1)]
        rows = here if rows is None else choose(places >= start, here, rows)
        start += len(matrix)
    return rows  # type: ignore[return-value]


def of_features(
    engine: Engine, phi: Callable[[Array], Array], norms: Sequence[Array], samples: Sequence[Rows]
) -> Rounding:
    """The rounding of finite features, from the length of each row's as they are added up."""
    weight, lengths = _weights(samples), xp.concatenate(norms)
    few = stop_gradient(phi(_pooled_at([rows.data for rows in samples], _few(weight, False))))
    rounding = _multiplicative(engine, weight, lengths, xp.linalg.norm(_between(few), axis=1))
    return rounding._replace(means=total(engine, weight * lengths))


def of_plain_values(engine: Engine, probe: Array, level: Real, samples: Sequence[Rows]) -> Rounding:
    """The rounding of a kernel that is rounded before its level is taken off.

    `probe` is its matrix on a few rows. Those roundings are independent, and so mostly cancel.
    """
    probe, level = stop_gradient((probe, level))
    diagonal = xp.diag(probe)
    scarcity = total(engine, _weights(samples) ** 2)  # 1/m + 1/n, for equal weights
    variation = abs(diagonal[1:] + diagonal[:-1] - 2 * xp.diag(probe, 1)).max()
    size = abs(level) * scarcity + abs(probe).mean()
    typical = xp.where(variation > 0, variation, np.inf)
    return Rounding(pairs=size, diagonal=0.0, typical=typical, chance=variation * scarcity)


def _weights(samples: Sequence[Rows]) -> Array:
    return abs(stop_gradient(xp.concatenate([rows.weight for rows in samples])))


def _additive(engine: Engine, weight: Array, sizes: Array, near: Array) -> Rounding:
    """The rounding of terms up to size(x) + size(y). One wild row cancels, and adds no chance."""
    parts, scarcity = weight * sizes, total(engine, weight**2)
    size = total(engine, parts)
    chance = scarcity * (size - largest(engine, parts))
    return Rounding(pairs=2 * size, diagonal=0.0, typical=_ordinary(engine, near), chance=chance)


def _multiplicative(engine: Engine, weight: Array, sizes: Array, near: Array) -> Rounding:
    """The rounding of terms up to size(x) size(y). One wild row adds no chance."""
    parts = weight * sizes
    pairs, ordinary = distinct_share(engine, parts), _ordinary(engine, near)
    chance = total(engine, weight**2) * (total(engine, parts) - largest(engine, parts)) ** 2
    return Rounding(pairs, diagonal=total(engine, parts**2), typical=ordinary**2, chance=chance)


def _few(weight: Array, equal_weights: bool) -> Array:
    """The places of a few rows that count, at steps that no period in the rows can follow."""
    shares = (np.arange(_LOOKED_AT) * (5**0.5 - 1) / 2 % 1).astype(weight.dtype)  # golden ratio

    def ranks(count: Count) -> Array:
        return (shares * count).astype(int)

    return ranks(len(weight)) if equal_weights else counted_places(weight > 0, ranks)


def _between(rows: Array) -> Array:
    first, second = np.triu_indices(len(rows), 1)
    return rows[first] - rows[second]


def _ordinary(engine: Engine, sizes: Array) -> Array:
    """The lower quartile of the positive sizes. If there is none, nothing can be said."""
    sizes = xp.where(sizes > 0, sizes, np.inf)
    below = xp.sum(sizes[:, None] <= sizes, axis=0)
    quartile = xp.min(xp.where(4 * below >= xp.sum(sizes < np.inf), sizes, np.inf))
    return -largest(engine, -quartile[None])
