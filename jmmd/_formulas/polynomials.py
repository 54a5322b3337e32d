"""A polynomial term about an origin o, which keeps the digits of rows that are far from 0.

With x = o + u, its argument is T + a(x) + a(y) + p, where T = scale o·o + offset, a = scale o·u and
p = scale u·v. MMD ignores what depends on one row alone, so tiles leave that out, and nothing large
is left to cancel. Rows near 0 have o = 0, which gives the plain formula.
"""

from typing import NamedTuple

from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import stop_gradient, xp
from jmmd._formulas import profiles
from jmmd._formulas.plans import Centring, Frame, Plan, unchanged
from jmmd._formulas.terms import Term
from jmmd._numerics import middle

_FAR_OFF = 8  # typical radii from 0, past which rows are centred


class CentredRows(NamedTuple):
    """Rows, as a centred tile takes them."""

    steps: Array  # u
    along: Array  # a
    base: Array  # T


def polynomial_plan(term: Term, frame: Frame, origin: Array | None) -> Plan:
    """The plan without the term's weight, about an origin from `origin_of` if there is one."""
    if origin is None:
        diagonal = profiles.polynomial(term, xp.sum(frame.probe[:-1] ** 2, axis=1)) - term.level
        return Plan(Partial(unchanged), Partial(_plain_tile, term), term.level, diagonal)
    far = origin.any()
    term = term._replace(level=xp.where(far, 0, term.level))
    embed = Partial(about_origins, term, origins=origin)
    centring = Centring(far, Partial(_offsets, term), Partial(about_origins, term))
    diagonal = diagonal_values(term, embed(frame.probe[:-1])) - term.level
    return Plan(embed, Partial(_centred_tile, term), term.level, diagonal, centring=centring)


def origin_of(frame: Frame) -> Array:
    """A typical row if the rows are far from 0, and otherwise 0."""
    radius = middle(xp.sum(abs(stop_gradient(frame.probe) - frame.origin), axis=1))
    far = xp.sum(abs(frame.origin)) > _FAR_OFF * radius
    return xp.where(far, frame.origin, 0)


def about_origins(term: Term, rows: Array, origins: Array) -> CentredRows:
    """The rows about one origin, or about one for each of them."""
    origins = stop_gradient(origins)
    steps = rows - origins
    along = term.scale * xp.sum(steps * origins, axis=1)
    base = term.scale * xp.sum(origins**2, axis=-1) + term.shape
    return CentredRows(steps, along, xp.broadcast_to(base, along.shape))


def diagonal_values(term: Term, rows: CentredRows) -> Array:
    """The centred term between each row and itself."""
    products = term.scale * xp.sum(rows.steps**2, axis=1)
    return _joint(term.degree, rows.base, rows.along, rows.along, products)


def _plain_tile(term: Term, a: Array, b: Array) -> Array:
    return profiles.polynomial(term, a @ b.T) - term.level


def _centred_tile(term: Term, a: CentredRows, b: CentredRows) -> Array:
    products = term.scale * (a.steps @ b.steps.T)
    base = (a.base[:, None] + b.base) / 2  # they are equal, but the gradient must be symmetric too
    return _joint(term.degree, base, a.along[:, None], b.along, products) - term.level


def _offsets(term: Term, rows: CentredRows) -> Array:
    return _alone(term.degree, rows.base, rows.along)


def _alone(degree: int, base: Array, along: Array) -> Array:
    """(T + a)^degree - T^degree."""
    excess = along
    for power in range(1, degree):
        excess = excess * (base + along) + base**power * along
    return excess


def _joint(degree: int, base: Array, a: Array, b: Array, products: Array) -> Array:
    """(T + a + b + p)^degree, less T^degree and what a and b add to that alone."""
    joint = products
    for power in range(1, degree):
        joint = joint * (base + (a + b + products)) + base**power * products
        joint += _alone(power, base, a) * (b + products) + _alone(power, base, b) * (a + products)
    return joint
