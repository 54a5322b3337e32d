"""Kernels that are functions of a distance."""

import abc
import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._formulas.terms import Term
from jmmd._kernels.base import POSITIVE, BuiltIn
from jmmd._numerics import safe_sqrt
from jmmd._pytree import STATIC
from jmmd._samples.buckets import extended
from jmmd._samples.precision import FLOAT32_REACH, Extent
from jmmd._types import Real

Length = Any  # a positive number, or an array with one for each feature


class Radial(BuiltIn):
    """A function of the distance in units of `sigma`, from 1 at 0 down towards 0."""

    sigma: Length = dataclasses.field(metadata=POSITIVE)

    def __new__(cls, *args: object, **options: object) -> Self:
        if not args and "sigma" not in options and cls.__module__ == __name__:
            raise TypeError(
                f"{cls.__name__} needs a bandwidth, in the data's units. Start from "
                "jmmd.median_heuristic(x, y), or learn one with jmmd.optimize_bandwidth."
            )
        return super().__new__(cls)

    @abc.abstractmethod
    def _frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        """Columns drawn from the kernel's Fourier transform at sigma = 1."""

    def _widened(self, columns: int, width: int) -> Self:
        if not np.ndim(self.sigma):
            return self
        return self._replace(sigma=extended(self.sigma, width, fill=self.sigma.max()))

    def _shifted(self, centre: np.ndarray) -> Self:
        return self

    def _float32_fails(self, extent: Extent) -> bool:
        return bool(extent.radius > FLOAT32_REACH * np.min(self.sigma))


class RBF(Radial):
    """The Gaussian kernel, exp(-r² / 2), with r = |x - y| / sigma.

    Args:
        sigma: The bandwidth: one length, or one per feature.

    Examples:
        >>> print(f"{jmmd.RBF(2.0)([0.0], [2.0])[0, 0]:.4f}")
        0.6065

    References:
        Rasmussen and Williams (2006), Gaussian Processes for Machine Learning, section 4.2.
    """

    def _terms(self) -> list[Term]:
        return [Term("gaussian", self.sigma)]

    def _frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        return jax.random.normal(key, shape)


class Laplace(Radial):
    """exp(-|x - y|₁ / sigma), on the L1 distance.

    Args:
        sigma: One length, or one per feature.

    Examples:
        >>> print(f"{jmmd.Laplace(2.0)([[0, 0]], [[1, 1]])[0, 0]:.4f}")
        0.3679

    References:
        Rahimi and Recht (2007), Random Features for Large-Scale Kernel Machines.
    """

    def _terms(self) -> list[Term]:
        return [Term("laplace", self.sigma)]

    def _frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        return jax.random.cauchy(key, shape)


class Matern(Radial):
    """exp(-s), (1 + s) exp(-s) or (1 + s + s² / 3) exp(-s), with s = sqrt(2 nu) |x - y| / sigma.

    Args:
        sigma: One length, or one per feature.
        nu: The smoothness: 0.5, 1.5 or 2.5, for the three formulas in order.

    Examples:
        >>> print(f"{jmmd.Matern(2.0, nu=0.5)([0.0], [2.0])[0, 0]:.4f}")
        0.3679

    References:
        Rasmussen and Williams (2006), Gaussian Processes for Machine Learning, section 4.2.
    """

    nu: float = dataclasses.field(default=1.5, kw_only=True, metadata=STATIC)

    def __post_init__(self) -> None:
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5, but is {self.nu}. RBF is nu = inf.")
        super().__post_init__()

    def _terms(self) -> list[Term]:
        return [Term(f"matern{2 * self.nu:.0f}", self.sigma)]

    def _frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        normal, mixing = jax.random.split(key)
        precision = jax.random.gamma(mixing, self.nu, shape[1:]) / self.nu
        return jax.random.normal(normal, shape) / jnp.sqrt(precision)


class RationalQuadratic(Radial):
    """(1 + r² / (2 alpha))^(-alpha), with r = |x - y| / sigma: a mixture of RBF kernels.

    Args:
        sigma: One length, or one per feature.
        alpha: Positive. The larger it is, the closer the kernel is to `RBF(sigma)`.

    Examples:
        >>> print(f"{jmmd.RationalQuadratic(1.0, alpha=2.0)([0.0], [2.0])[0, 0]:.4f}")
        0.2500

    References:
        Rasmussen and Williams (2006), Gaussian Processes for Machine Learning, section 4.2.
    """

    alpha: Real = dataclasses.field(default=1.0, kw_only=True, metadata=POSITIVE)

    def _terms(self) -> list[Term]:
        return [Term("rational", self.sigma, self.alpha)]

    def _frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        normal, mixing = jax.random.split(key)
        precision = jax.random.gamma(mixing, self.alpha, shape[1:]) / self.alpha
        return jax.random.normal(normal, shape) * safe_sqrt(precision)


class IMQ(Radial):
    """The inverse multiquadric, (1 + r²)^(-1/2), with r = |x - y| / sigma.

    Args:
        sigma: One length, or one per feature.

    Examples:
        >>> print(f"{jmmd.IMQ(4.0)([0.0], [3.0])[0, 0]:.4f}")
        0.8000

    References:
        Gorham and Mackey (2017), Measuring Sample Quality with Kernels.
    """

    def _terms(self) -> list[Term]:
        return [Term("inverse_root", self.sigma)]

    def _frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        return RationalQuadratic(1.0, alpha=0.5)._frequencies(key, shape)


class Energy(BuiltIn):
    """-|x - y|, with which `mmd2` is the energy distance.

    It is only conditionally positive definite. That is enough for MMD, but not for products
    or `nystrom`.

    Examples:
        >>> print(f"{jmmd.mmd2([-1, 1], [-3, 3], jmmd.Energy()):.1f}")
        2.0

    References:
        Sejdinovic and others (2013), Equivalence of Distance-Based and RKHS-Based Statistics in
        Hypothesis Testing.
    """

    def _terms(self) -> list[Term]:
        return [Term("energy")]

    def _shifted(self, centre: np.ndarray) -> Self:
        return self

    def _definite(self) -> bool:
        return False
