"""From a kernel's terms to their levels, and to the plan that computes them in tiles."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import stop_gradient, xp
from jmmd._formulas import distances, profiles
from jmmd._formulas.distances import DistanceForm
from jmmd._formulas.plans import Frame, Plan, filled_tile, scaled_plan, sum_plan
from jmmd._formulas.polynomials import origin_of, polynomial_plan
from jmmd._formulas.terms import Term, grouped
from jmmd._numerics import added_up, middle, safe_sqrt


def with_levels(terms: Sequence[Term], frame: Frame, levelled: bool) -> list[Term]:
    """The terms with their typical values between the probe's rows, or with 0 unless `levelled`."""
    terms = [term.for_columns(frame.probe.shape[1]) for term in terms]
    zero = np.zeros((), frame.probe.dtype)
    return [t._replace(level=level_of(t, frame.probe) if levelled else zero) for t in terms]


def level_of(term: Term, probe: Array) -> Array:
    """A typical value of the term between the probe's rows, with no weight and no gradient."""
    if term.profile == "constant":
        return np.ones((), probe.dtype)  # type: ignore[return-value]
    term, probe = stop_gradient((term, probe))
    if term.profile == "polynomial":
        return middle(profiles.polynomial(term, xp.sum(probe[1:] * probe[:-1], axis=1)))
    steps = probe[1:] - probe[:-1]
    if term.profile == "energy":
        scale = _extent([steps])
        return -scale * middle(xp.linalg.norm(steps / scale, axis=1))
    typical = middle(xp.sum(xp.abs(steps / term.scale) ** term.power, axis=1))
    return xp.exp(profiles.log_profile(term, xp.minimum(typical, distances.FAR)))


def plan_for(terms: Sequence[Term], frame: Frame, levelled: bool) -> Plan:
    """The plan for terms that do not have their levels yet."""
    centred = levelled and frame.centred and any(term.profile == "polynomial" for term in terms)
    terms = with_levels(terms, frame, levelled)
    return plan_of(terms, frame, origin_of(frame) if centred else None)


def plan_of(terms: Sequence[Term], frame: Frame, origin: Array | None) -> Plan:
    """The plan for terms that have their levels, with polynomials about the origin if given."""
    plans = []
    for group in grouped(terms):
        if group[0].is_radial:
            plans.append(_radial_plan(group, frame))
        else:  # such a term is alone in its group
            plans.append(scaled_plan(group[0].weight, _other_plan(group[0], frame, origin)))
    return sum_plan(plans)


def shared_scale(sigmas: Array) -> Array:
    """The narrowest kernel decides how exact distances are, short of overflowing the widest's."""
    return stop_gradient(xp.maximum(sigmas.min(), 1e-9 * sigmas.max()))


def distance_tile(term: Term, frame: Frame, scale: Array) -> Partial:
    """A radial term's metric in this scale, for rows from `lay_out`."""
    near = term.takes_products(frame.probe.shape[1]) and distances.within_reach(frame.radius, scale)
    form = DistanceForm.PRODUCTS if near else frame.form
    return Partial(distances.in_form(term.metric, form), frame.origin, scale)


def profile_in(term: Term, scale: Array) -> Partial:
    """The term as a function of distances in this scale. Its arrays may be stacks of several."""
    return Partial(_radial, term._replace(scale=None), (term.scale / scale) ** -term.power)


def _radial_plan(terms: Sequence[Term], frame: Frame) -> Plan:
    first = terms[0]
    if first.shares_distances:
        # Each sigma is applied to the finished distances, so its gradient needs no further matmul.
        scale = shared_scale(xp.stack([term.scale for term in terms]))
        profile = Partial(_mixture, [profile_in(term, scale) for term in terms])
    else:
        scale = first.scale
        profile = Partial(_radial, first._replace(scale=None), 1.0)
    return Plan(
        embed=Partial(distances.lay_out),
        tile=Partial(_composed, profile, distance_tile(first, frame, scale)),
        level=added_up(term.weighted(term.level) for term in terms),
        diagonal=xp.asarray(sum(t.weighted(1 - t.level) for t in terms), frame.probe.dtype),
    )


def _other_plan(term: Term, frame: Frame, origin: Array | None) -> Plan:
    """The plan for a term that is not radial, without the term's weight."""
    level = term.level
    if term.profile == "constant":
        return Plan(Partial(_first_column), Partial(filled_tile, 1 - level), level, 1 - level)
    if term.profile == "energy":
        metric = Partial(distances.in_form(distances.exact_squared_l2, frame.form))
        tile = Partial(_energy_tile, metric, frame.origin, level)
        return Plan(Partial(distances.lay_out), tile, level, -level)
    return polynomial_plan(term, frame, origin)


def _composed(profile: Partial, distance: Partial, a: Array, b: Array) -> Array:
    return profile(distance(a, b))


def _mixture(parts: Sequence[Partial], distance: Array) -> Array:
    return added_up(part(distance) for part in parts)


def _radial(term: Term, stretch: Array, distance: Array) -> Array:
    log_value = profiles.log_profile(term, distance * stretch)
    return term.weighted(profiles.exp_minus_level(log_value, term.level))


def _extent(arrays: list[Array]) -> Array:
    """A scale in which these values can be squared."""
    size = stop_gradient(xp.stack([xp.abs(array).max() for array in arrays]).max())
    return xp.where(size > 0, size, 1)


def _energy_tile(metric: Partial, origin: Array, level: Array, a: Array, b: Array) -> Array:
    centre = distances.lay_out(origin[None])
    scale = _extent(jax.tree.leaves(jax.tree.map(jnp.subtract, (a, b), (centre, centre))))
    return -scale * safe_sqrt(metric(origin, scale, a, b)) - level


def _first_column(rows: Array) -> Array:
    return rows[:, :1]
