"""The Stein kernel of a radial kernel, whose mean under a density is 0 at every point.

With k = f(|(x - y) / sigma|²), v = (x - y) / sigma² and the density's score s, it is

    f s(x)·s(y) + 2 f' (s(y) - s(x))·v - 2 f' Σ 1 / sigma² - 4 f'' |v|²
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import any_in_batch, stop_gradient, xp
from jmmd._formulas import distances
from jmmd._formulas.interface import AbstractKernel, check_is_kernel
from jmmd._formulas.plans import Frame, Plan, plain_plan, unchanged
from jmmd._formulas.profiles import exp_minus_level, log_profile
from jmmd._formulas.terms import Term
from jmmd._numerics import added_up, quotient, safe_sqrt, vary_alike

_SMOOTH = {"gaussian", "matern3", "matern5", "rational", "inverse_root"}


class Stein(AbstractKernel):
    """A kernel on rows that hold a point, and then the score there."""

    kernel: AbstractKernel

    def _plan(self, frame: Frame, levelled: bool) -> Plan:
        origin = frame.origin[: len(frame.origin) // 2]
        tile = Partial(_tile, self.kernel._terms(), origin)
        return plain_plan(Partial(unchanged), tile, frame, levelled)


def check_smooth(kernel: AbstractKernel) -> None:
    """Refuse a kernel that lacks the second derivative which a Stein kernel needs."""
    terms = check_is_kernel(kernel)._terms()
    if terms is None or {term.profile for term in terms} - _SMOOTH:
        raise ValueError(
            f"A score needs a radial kernel with no kink at 0, but got {kernel!r:.80}. Use IMQ, "
            "RBF, RationalQuadratic, Matern with nu of 1.5 or 2.5, or sums and multiples of them."
        )


def _tile(terms: list[Term], origin: Array, a: Array, b: Array) -> Array:
    (x, score_x), (y, score_y) = jnp.split(a, 2, axis=1), jnp.split(b, 2, axis=1)
    scores = score_x @ score_y.T

    def of_term(term: Term) -> Array:
        sigma = term.scale
        least = stop_gradient(xp.min(sigma)) if np.ndim(sigma) else sigma
        # |v|² is the squared distance in the last scale, over least². One sigma needs one scale.
        stretched = sigma * (sigma / least)
        scales = [sigma, stretched] if np.ndim(sigma) else [sigma]
        across, *squares = _products(*vary_alike((origin, scales, x, y, score_x, score_y)))
        if term.profile == "matern3":  # whose f'' has a pole at 0, which magnifies any error
            laid_out = distances.lay_out(x), distances.lay_out(y)
            squares = [distances.exact_squared_l2(origin, scale, *laid_out) for scale in scales]
        trace = jnp.sum(jnp.broadcast_to(sigma, len(origin)) ** -2.0)
        value, slope, curvature = _derivatives(term, jnp.maximum(squares[0], 0))
        bend = curvature * squares[-1] * least**-2.0
        return term.weighted(value * scores + 2 * slope * (across - trace) - 4 * bend)

    return added_up(map(of_term, terms))


@jax.jit  # so that all tiles of one shape share a trace
def _products(origin: Array, scales: list[Array], *rows: Array) -> list[Array]:
    """(s(y) - s(x))·v, and the squared distances in each of the scales, of which sigma is first.

    They are by matmul, unless a row is far from the origin.
    """
    x, y, score_x, score_y = rows
    sigma = scales[0]

    def by_matmul() -> list[Array]:
        zx, zy = ((points - origin) / sigma / sigma for points in (x, y))
        mixed = jnp.hstack([zx, score_x]) @ jnp.hstack([score_y, zy]).T
        across = mixed - jnp.sum(zx * score_x, axis=1)[:, None] - jnp.sum(zy * score_y, axis=1)
        return [across, *(distances.near_squared_l2(origin, scale, x, y) for scale in scales)]

    @jax.checkpoint
    def by_differences() -> list[Array]:
        @jax.checkpoint
        def add(totals: list[Array], column: tuple[Array, ...]) -> tuple[list[Array], None]:
            a, b, score_a, score_b, *widths = column
            steps = [(a[:, None] - b) / width for width in widths]
            terms = [(score_b - score_a[:, None]) * (steps[0] / widths[0]), *map(jnp.square, steps)]
            return list(map(jnp.add, totals, terms)), None

        columns = [*(v.T for v in rows), *(jnp.broadcast_to(v, len(origin)) for v in scales)]
        zeros = [jnp.zeros_like(x, shape=(len(x), len(y)))] * (1 + len(scales))
        across, *squares = jax.lax.scan(add, zeros, columns)[0]
        return [across, *(jnp.minimum(total, distances.FAR) for total in squares)]

    far = distances.any_far(origin, sigma, x) | distances.any_far(origin, sigma, y)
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
