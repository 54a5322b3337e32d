"""Each built-in kernel as a function of one number, in JAX. `native/profiles.h` has the same."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._arrays import xp
from jmmd._formulas.terms import Term
from jmmd._numerics import horner, safe_sqrt
from jmmd._types import PyTree

# (2^f - 1) / f on [-1/2, 1/2] to a relative 2e-8: a Chebyshev fit, highest power first.
_EXP2_TERMS = (
    0.000154614475,
    0.00133908674,
    0.00961805667,
    0.055503571,
    0.240226509,
    0.693147188,
)


def log_profile(term: Term, r: Array) -> Array:
    """log k of a radial term, from what its metric gives in bandwidths."""
    match term.profile:
        case "gaussian":
            return -0.5 * r
        case "laplace":
            return -r
        case "rational":
            return -term.shape * xp.log1p(r / (2 * term.shape))
        case "inverse_root":
            return -xp.log1p(r) / 2
    return _log_matern(int(term.profile.removeprefix("matern")), r)


def polynomial(term: Term, products: Array) -> Array:
    """(scale x·y + offset)^degree - offset^degree, which keeps the digits of small rows."""
    products = term.scale * products
    factor = 1
    for power in range(1, term.degree):
        factor = factor * (products + term.shape) + term.shape**power
    return products * factor


def _log_matern(twice_nu: int, r_squared: Array) -> Array:
    squared = twice_nu * r_squared
    s = safe_sqrt(squared)
    if twice_nu == 1:
        return -s
    # Near 0 the exact form cancels, and its second derivative is lost at a tie.
    if twice_nu == 3:
        exact, series = xp.log1p(s) - s, 1 / 2 - s / 3 + squared / 4
    else:
        exact, series = xp.log1p(s + squared / 3) - s, 1 / 6 - squared / 36
    near = s < np.finfo(s.dtype).eps ** 0.25
    return xp.where(near, -squared * xp.where(near, series, 0), exact)


@jax.custom_jvp
def exp_minus_level(t: Array, level: Array) -> Array:
    """exp(t) - level for t <= 0, with all its digits both near t = 0 and far from it.

    Writing exp(t) as 2^n (1 + p), with p small, lets the level cancel against 2^n before p is
    added. In float32 this is also quicker on a CPU than `jnp.exp`.
    """
    if t.dtype != jnp.float32:
        return jnp.where(t > -0.5, jnp.expm1(t) + (1 - level), jnp.exp(t) - level)
    exponent = jnp.maximum(t * math.log2(math.e), -127)
    n = jnp.round(exponent)
    # Adding 2^23 puts the biased n in the lowest bits. At -127 this makes 0.
    bits = jax.lax.bitcast_convert_type(n + (2**23 + 127), jnp.int32) << 23
    power = jax.lax.bitcast_convert_type(bits, jnp.float32)
    f = exponent - n
    p = f * horner(_EXP2_TERMS, f)
    return power * p + (power - level)


@exp_minus_level.defjvp
def _exp_minus_level_jvp(
    primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[Array, Array]:
    t, level = primals  # the level has no gradient
    return exp_minus_level(t, level), exp_minus_level(t, 0.0) * tangents[0]
