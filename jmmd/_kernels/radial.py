"""Kernels that are functions of a distance."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.tree_util import Partial

from jmmd._kernels import distances
from jmmd._kernels.base import POSITIVE, Kernel, Plan
from jmmd._numerics import middle, safe_sqrt
from jmmd._pytree import STATIC

# (2^f - 1) / f on [-1/2, 1/2] to a relative 2e-8: a Chebyshev fit, highest power first.
_EXP2_TERMS: Any = (
    0.000154614475,
    0.00133908674,
    0.00961805667,
    0.055503571,
    0.240226509,
    0.693147188,
)


class Radial(Kernel):
    """exp(-decay(distance)), with the distance measured in units of `sigma`."""

    sigma: Any = dataclasses.field(metadata=POSITIVE)

    @abc.abstractmethod
    def _decay(self, distance: Array) -> Array:
        """-log k, given what `_metric` returns."""

    @abc.abstractmethod
    def _frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        """Columns drawn from the kernel's Fourier transform at sigma = 1."""

    def _metric(self) -> Callable[..., Array]:
        return distances.squared_l2

    def _plan(self, probe: Array, levelled: bool) -> Plan:
        # One sigma is applied to the finished distances, so its gradient needs no further matmul.
        unit = self.sigma if jnp.ndim(self.sigma) else stop_gradient(self.sigma)
        profile, level = self._profile(probe, unit, levelled)
        return Plan(distances.lay_out, Partial(_tile, profile, self._distance(probe, unit)), level)

    def _distance(self, probe: Array, unit: Array) -> Partial:
        return Partial(self._metric(), stop_gradient(middle(probe)), unit)

    def _profile(self, probe: Array, unit: Array, levelled: bool) -> tuple[Partial, Any]:
        """The function from distances in `unit` to k - level, and the level."""
        power = 1 if self._metric() is distances.l1 else 2
        stretch = 1.0 if jnp.ndim(self.sigma) else (self.sigma / unit) ** -power
        level: Any = 0.0
        if levelled:
            typical = middle(jnp.sum(jnp.abs((probe[1:] - probe[:-1]) / unit) ** power, axis=1))
            level = stop_gradient(
                jnp.exp(-self._decay(jnp.minimum(typical * stretch, distances.FAR)))
            )
        return Partial(_profile, self._replace(sigma=None), stretch, level), level

    def _shifted(self, centre: np.ndarray) -> Self:
        return self


class RBF(Radial):
    """The Gaussian kernel, exp(-r² / 2), with r = |x - y| / sigma.

    Args:
        sigma: The bandwidth: one length, or one per feature.
    """

    def _decay(self, distance: Array) -> Array:
        return 0.5 * distance

    def _frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        return jax.random.normal(key, shape)


class Laplace(Radial):
    """exp(-|x - y|₁ / sigma), on the L1 distance. `sigma` is one length, or one per feature."""

    def _metric(self) -> Callable[..., Array]:
        return distances.l1

    def _decay(self, distance: Array) -> Array:
        return distance

    def _frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        return jax.random.cauchy(key, shape)


class Matern(Radial):
    """exp(-s), (1 + s) exp(-s) or (1 + s + s² / 3) exp(-s), with s = sqrt(2 nu) |x - y| / sigma.

    Args:
        sigma: One length, or one per feature.
        nu: The smoothness: 0.5, 1.5 or 2.5, for the three formulas in order.
    """

    nu: float = dataclasses.field(default=1.5, kw_only=True, metadata=STATIC)

    def __post_init__(self) -> None:
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5, but is {self.nu}. RBF is nu = inf.")
        super().__post_init__()

    def _metric(self) -> Callable[..., Array]:
        return distances.exact_squared_l2 if self.nu == 0.5 else distances.squared_l2

    def _decay(self, distance: Array) -> Array:
        squared = 2 * self.nu * distance
        s = safe_sqrt(squared)
        if self.nu == 0.5:
            return s
        # Near 0 the exact form cancels, and its second derivative is lost at a tie.
        if self.nu == 1.5:
            exact, series = s - jnp.log1p(s), 1 / 2 - s / 3 + squared / 4
        else:
            exact, series = s - jnp.log1p(s + squared / 3), 1 / 6 - squared / 36
        near = s < jnp.finfo(s.dtype).eps ** 0.25
        return jnp.where(near, squared * jnp.where(near, series, 0), exact)

    def _frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        normal, mixing = jax.random.split(key)
        precision = jax.random.gamma(mixing, self.nu, shape[1:]) / self.nu
        return jax.random.normal(normal, shape) / jnp.sqrt(precision)


class RationalQuadratic(Radial):
    """(1 + r² / (2 alpha))^(-alpha), with r = |x - y| / sigma: a mixture of RBF kernels.

    Args:
        sigma: One length, or one per feature.
        alpha: Positive. The larger it is, the closer the kernel is to `RBF(sigma)`.
    """

    alpha: Any = dataclasses.field(default=1.0, kw_only=True, metadata=POSITIVE)

    def _decay(self, distance: Array) -> Array:
        return self.alpha * jnp.log1p(distance / (2 * self.alpha))

    def _frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        normal, mixing = jax.random.split(key)
        precision = jax.random.gamma(mixing, self.alpha, shape[1:]) / self.alpha
        return jax.random.normal(normal, shape) * safe_sqrt(precision)


class IMQ(Radial):
    """The inverse multiquadric, (1 + r²)^(-1/2), with r = |x - y| / sigma.

    `sigma` is one length, or one per feature.
    """

    def _decay(self, distance: Array) -> Array:
        return 0.5 * jnp.log1p(distance)

    def _frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        return RationalQuadratic(1.0, alpha=0.5)._frequencies(key, shape)


class Energy(Kernel):
    """-|x - y|, with which `mmd2` is the energy distance.

    It is only conditionally positive definite. That is enough for MMD, but not for products
    or `nystrom`.
    """

    def _plan(self, probe: Array, levelled: bool) -> Plan:
        probe = stop_gradient(probe)
        steps = probe[1:] - probe[:-1]
        unit = _extent([steps])
        level = -unit * middle(jnp.linalg.norm(steps / unit, axis=1)) if levelled else 0.0
        return Plan(distances.lay_out, Partial(_energy_tile, middle(probe), level), level)

    def _shifted(self, centre: np.ndarray) -> Self:
        return self

    def _definite(self) -> bool:
        return False


def _tile(profile: Partial, distance: Partial, a: Array, b: Array) -> Array:
    return profile(distance(a, b))


def _extent(arrays: list[Array]) -> Array:
    """A unit in which these values can be squared."""
    size = stop_gradient(jnp.stack([jnp.abs(array).max() for array in arrays]).max())
    return jnp.where(size > 0, size, 1)


def _energy_tile(origin: Array, level: Array, a: Array, b: Array) -> Array:
    centre = distances.lay_out(origin[None])
    unit = _extent(jax.tree.leaves(jax.tree.map(jnp.subtract, (a, b), (centre, centre))))
    return -unit * safe_sqrt(distances.exact_squared_l2(origin, unit, a, b)) - level


def _profile(kernel: Radial, stretch: Array, level: Array, distance: Array) -> Array:
    return _exp_minus_level(kernel._decay(distance * stretch), level)


@jax.custom_jvp
def _exp_minus_level(t: Array, level: Array) -> Array:
    """exp(-t) - level, with all its digits both where t is tiny and where it is large.

    Writing exp(-t) as 2^n (1 + p), with p small, lets the level cancel against 2^n before p is
    added. In float32 this is also quicker on a CPU than `jnp.exp`.
    """
    if t.dtype != jnp.float32:
        return jnp.where(t < 0.5, jnp.expm1(-t) + (1 - level), jnp.exp(-t) - level)
    exponent = jnp.maximum(t * -math.log2(math.e), -127)
    n = jnp.round(exponent)
    # Adding 2^23 puts the biased n in the lowest bits. At -127 this makes 0.
    bits = jax.lax.bitcast_convert_type(n + (2**23 + 127), jnp.int32) << 23
    power = jax.lax.bitcast_convert_type(bits, jnp.float32)
    f = exponent - n
    p = f * functools.reduce(lambda value, term: value * f + term, _EXP2_TERMS)
    return power * p + (power - level)


@_exp_minus_level.defjvp
def _exp_minus_level_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    t, level = primals  # the level has no gradient
    return _exp_minus_level(t, level), -_exp_minus_level(t, 0.0) * tangents[0]
