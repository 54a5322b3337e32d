"""The Stein kernel of a radial kernel, whose mean under a density is 0 at every point.

With k = f(|(x - y) / sigma|²), v = (x - y) / sigma² and the density's score s, it is

    f s(x)·s(y) + 2 f' (s(y) - s(x))·v - 2 f' Σ 1 / sigma² - 4 f'' |v|²
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import stop_gradient, xp
from jmmd._formulas import distances
from jmmd._formulas.interface import AbstractKernel, check_is_kernel
from jmmd._formulas.plans import Frame, Plan, plain_plan, unchanged
from jmmd._formulas.profiles import exp_minus_level, log_profile
from jmmd._formulas.terms import Term
from jmmd._numerics import any_in_batch, quotient, safe_sqrt, vary_alike

_SMOOTH = {"gaussian", "matern3", "matern5", "rational", "inverse_root"}
_FAR = 1024.0  # bandwidths from the origin, past which products of rows lose their differences


class Stein(AbstractKernel):
    """A kernel on rows that hold a point, and then the score there."""

    kernel: Any

    def _plan(self, frame: Frame, levelled: bool) -> Plan:
        origin = frame.origin[: len(frame.origin) // 2]
        tile = Partial(_tile, self.kernel._terms(), origin)
        return plain_plan(Partial(unchanged), tile, frame, levelled)


def check_smooth(kernel: Any) -> None:
    terms = check_is_kernel(kernel)._terms()
    if terms is None or {term.profile for term in terms} - _SMOOTH:
        raise ValueError(
            f"A score needs a radial kernel with no kink at 0, but got {kernel!r:.80}. Use IMQ, "
            "RBF, RationalQuadratic, Matern with nu of 1.5 or 2.5, or sums and multiples of them."
        )


def _tile(terms: list[Term], origin: Array, a: Array, b: Array) -> Array:
    (x, score_x), (y, score_y) = jnp.split(a, 2, axis=1), jnp.split(b, 2, axis=1)
    scores, laid_out = score_x @ score_y.T, (distances.lay_out(x), distances.lay_out(y))

    def of_term(term: Term) -> Array:
        # The second derivative of Matern 3/2 has a pole at 0, which magnifies a distance's error.
        metric = distances.exact_squared_l2 if term.profile == "matern3" else distances.squared_l2
        sigma, least = term.scale, stop_gradient(xp.min(term.scale))
        u = jnp.maximum(metric(origin, sigma, *laid_out), 0)
        bent = metric(origin, sigma * (sigma / least), *laid_out) if np.ndim(sigma) else u
        across = _across(origin, sigma, x, y, score_x, score_y)
        trace = jnp.sum(jnp.broadcast_to(sigma, len(origin)) ** -2.0)
        value, slope, curvature = _derivatives(term, u)
        bend = curvature * bent * (least if np.ndim(sigma) else sigma) ** -2.0
        return term.weighted(value * scores + 2 * slope * (across - trace) - 4 * bend)

    return functools.reduce(operator.add, map(of_term, terms))


def _across(*arrays: Array) -> Array:
    """(s(y) - s(x))·(x - y) / sigma²: by matmul, unless both sets have rows far from the origin."""
    origin, sigma, x, y, score_x, score_y = vary_alike(arrays)

    def by_matmul() -> Array:
        zx, zy = ((rows - origin) / sigma / sigma for rows in (x, y))
        mixed = jnp.hstack([zx, score_x]) @ jnp.hstack([score_y, zy]).T
        return mixed - jnp.sum(zx * score_x, axis=1)[:, None] - jnp.sum(zy * score_y, axis=1)

    def by_differences() -> Array:
        @jax.checkpoint
        def add(total: Array, column: tuple[Array, ...]) -> tuple[Array, None]:
            width, a, b, score_a, score_b = column
            return total + (score_b - score_a[:, None]) * ((a[:, None] - b) / width / width), None

        columns = jnp.broadcast_to(sigma, len(origin)), x.T, y.T, score_x.T, score_y.T
        return jax.lax.scan(add, jnp.zeros_like(x, shape=(len(x), len(y))), columns)[0]

    far = jnp.minimum(*(abs((rows - origin) / sigma).max() for rows in (x, y))) > _FAR
    return jax.lax.cond(any_in_batch(far), by_differences, by_matmul)


def _derivatives(term: Term, u: Array) -> tuple[Array, Array, Array]:
    """f, f' and f''."""
    f = exp_minus_level(log_profile(term, u), jnp.zeros((), u.dtype))
    match term.profile:
        case "gaussian":
            return f, -f / 2, f / 4
        case "rational":
            base = 1 + u / (2 * term.shape)
            return f, -f / (2 * base), (1 + 1 / term.shape) / 4 * f / base / base
        case "inverse_root":
            return f, -(f**3) / 2, 3 / 4 * f**5
        case "matern3":
            s = safe_sqrt(3 * u)
            return f, -3 / 2 * jnp.exp(-s), 9 / 4 * quotient(jnp.exp(-s), s)
        case "matern5":
            s = safe_sqrt(5 * u)
            return f, -5 / 6 * (1 + s) * jnp.exp(-s), 25 / 12 * jnp.exp(-s)
    raise NotImplementedError(f"The profile {term.profile!r} has no derivatives here.")
