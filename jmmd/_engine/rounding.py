"""When a sum has lost the digits of its result.

A sum is off by about one rounding of the size of its terms. Its result is refused if that is both
over a thousandth of the result, and over a ten-thousandth of the kernel's typical variation. The
second condition spares a result that is merely near 0. Bounded kernels have no large terms.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jmmd._arrays import stop_gradient, tracing, xp
from jmmd._devices import Engine, distinct_share, largest, total
from jmmd._formulas.plans import Frame
from jmmd._formulas.polynomials import About, about, origin_of, own_values
from jmmd._formulas.terms import Formula
from jmmd._numerics import nan_unless
from jmmd._samples.rows import Rows

_DIGITS, _TYPICAL_DIGITS = 1e-3, 1e-4
_LOOKED_AT = 12  # rows
_OWN_ROUNDINGS = 16  # mean features hold each row's own term, until U takes it out again


class LostDigitsError(ValueError):
    """The working precision cannot give a result to three digits."""


class Rounding(NamedTuple):
    """The sizes of the terms of an MMD²."""

    pairs: Any  # of all the terms of U
    own: Any  # of those that pair a row with itself
    typical: Any  # of the kernel's variation between ordinary rows
    chance: Any  # how far U strays from its mean by chance, at least
    means: Any = None  # if only mean features are added up, of those

    def holds(self, value: Array, unbiased: bool) -> Array:
        eps, value = np.finfo(value.dtype).eps / 2, abs(value)
        if self.means is None:
            error = eps * (self.pairs + (not unbiased) * self.own)
        else:
            error = eps * self.means * (2 * xp.sqrt(value) + eps * self.means)
            error += eps * unbiased * _OWN_ROUNDINGS * self.own
        allowed = xp.maximum(
            _DIGITS * (value + unbiased * self.chance), _TYPICAL_DIGITS * self.typical
        )
        return ~(error > allowed)


def with_digits(value: Array, rounding: Rounding, unbiased: bool) -> Array:
    """`value`, or else NaN if it is traced and an error if not."""
    holds = rounding.holds(stop_gradient(value), unbiased)
    if not tracing() and not holds.all():
        raise LostDigitsError(
            f"The kernel's values are so large beside the MMD that {value.dtype} cannot give it. "
            "Replace codes such as -99999999 with a flag, centre and scale the columns, or use a "
            "bounded kernel such as RBF."
        )
    return nan_unless(holds, value) if tracing() else value


def of_terms(
    engine: Engine,
    formulas: Sequence[Formula],
    matrix: Callable[[Any, Array], Array],
    frame: Frame,
    samples: Sequence[Rows],
    anchors: Any,
) -> Rounding:
    """Of built-in terms. `matrix(embed, rows)` gives what a formula's terms take."""
    weight, found = _weights(samples), []
    few = _few(weight)
    for embed, terms in formulas:
        if not (unbounded := [term for term in terms if term.profile in ("energy", "polynomial")]):
            continue

        def pooled(arrays: Any, embed: Any = embed) -> Array:
            return stop_gradient(xp.concatenate([matrix(embed, own) for own in arrays]))

        points, own = pooled([rows.data for rows in samples]), Frame(pooled([frame.probe]))
        origins = anchors and pooled(anchors)
        steps = _between(points[few] - (0 if anchors is None else origins[few]))
        for term in stop_gradient(unbounded):
            term = term.for_columns(points.shape[1])
            if term.profile == "energy":
                far = points - (own.origin if anchors is None else origins)
                sizes, near = (term.weighted(abs(v).max(axis=1)) for v in (far, steps))
                found.append(_additive(engine, weight, sizes, near))
            else:
                rows = about(term, points, origin_of(own)[1] if anchors is None else origins)
                pairs = About(steps, 0 * steps[:, 0], rows.base.min())
                sizes, near = (
                    xp.sqrt(term.weighted(abs(own_values(term, v)))) for v in (rows, pairs)
                )
                found.append(_multiplicative(engine, weight, sizes, near))
    return Rounding(*(sum(sizes) for sizes in list(zip(*found, strict=True))[:4]))


def of_features(
    engine: Engine, phi: Callable[[Array], Array], norms: Sequence[Array], samples: Sequence[Rows]
) -> Rounding:
    """From the length of each row's features, as they are added up."""
    weight, lengths = _weights(samples), xp.concatenate(norms)
    few = stop_gradient(phi(xp.concatenate([rows.data for rows in samples])[_few(weight)]))
    found = _multiplicative(engine, weight, lengths, xp.linalg.norm(_between(few), axis=1))
    return found._replace(means=total(engine, weight * lengths))


def of_plain_values(engine: Engine, probe: Array, level: Any, samples: Sequence[Rows]) -> Rounding:
    """Of a kernel that is rounded before its level is taken off, from its matrix on the probe.

    Those roundings are independent, and so mostly cancel.
    """
    probe, level = stop_gradient((probe, level))
    own, scarcity = xp.diag(probe), total(engine, _weights(samples) ** 2)
    variation = abs(own[1:] + own[:-1] - 2 * xp.diag(probe, 1)).max()
    size = abs(level) * scarcity + abs(probe).mean()
    return Rounding(size, 0.0, xp.where(variation > 0, variation, np.inf), variation * scarcity)


def _weights(samples: Sequence[Rows]) -> Array:
    return abs(stop_gradient(xp.concatenate([rows.weight for rows in samples])))


def _additive(engine: Engine, weight: Array, sizes: Array, near: Array) -> Rounding:
    """For terms up to size(x) + size(y). One wild row cancels out of U, and so adds no chance."""
    parts, scarcity = weight * sizes, total(engine, weight**2)
    whole = total(engine, parts)
    chance = scarcity * (whole - largest(engine, parts))
    return Rounding(2 * whole, 0.0, _ordinary(engine, near), chance)


def _multiplicative(engine: Engine, weight: Array, sizes: Array, near: Array) -> Rounding:
    """For terms up to size(x) size(y). Here too, one wild row adds no chance."""
    parts = weight * sizes
    pairs, ordinary = distinct_share(engine, parts), _ordinary(engine, near)
    chance = total(engine, weight**2) * (total(engine, parts) - largest(engine, parts)) ** 2
    return Rounding(pairs, total(engine, parts**2), ordinary**2, chance)


def _few(weight: Array) -> Array:
    """The places of a few rows that count, at steps that no period in the rows can follow."""
    counts = xp.cumsum(weight > 0)
    shares = (np.arange(_LOOKED_AT) * (5**0.5 - 1) / 2 % 1).astype(weight.dtype)
    return xp.minimum(
        xp.searchsorted(counts, (shares * counts[-1]).astype(int) + 1), len(weight) - 1
    )


def _between(rows: Array) -> Array:
    first, second = np.triu_indices(len(rows), 1)
    return rows[first] - rows[second]


def _ordinary(engine: Engine, sizes: Array) -> Array:
    """The lower quartile of the positive sizes. If there is none, nothing can be said."""
    sizes = xp.where(sizes > 0, sizes, np.inf)
    below = xp.sum(sizes[:, None] <= sizes, axis=0)
    quartile = xp.min(xp.where(4 * below >= xp.sum(sizes < np.inf), sizes, np.inf))
    return -largest(engine, -quartile[None])
