"""Kernels that are built on inner products or on a map of the rows."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd import _random
from jmmd._arrays import for_xp, jax_settings, xp
from jmmd._checks import check_count, check_key, keyed
from jmmd._formulas.interface import AbstractKernel, check_is_kernel
from jmmd._formulas.plans import Frame, Plan, plain_plan, probe_ranks, unchanged
from jmmd._formulas.terms import Term
from jmmd._kernels.base import (
    FIXED,
    NON_NEGATIVE,
    POSITIVE,
    BuiltIn,
    Kernel,
    Product,
    Scaled,
    Sum,
    root_of,
)
from jmmd._kernels.deep import Deep as Deep  # pickles name this path
from jmmd._kernels.radial import Radial
from jmmd._numerics import added_up, cos_and_sin
from jmmd._pytree import STATIC
from jmmd._samples.buckets import extended, padded_width
from jmmd._samples.precision import Extent
from jmmd._samples.sample import SampleLike
from jmmd._samples.validate import is_plain, validate
from jmmd._types import PyTree, Real

MAX_FEATURES = 16384
_PHASE_ERROR = 0.03  # in radians, which changes a mean of waves in its fourth digit
_WIDE = 4  # radii, past which a bandwidth leaves features too few digits


class Polynomial(BuiltIn):
    """(scale x·y + offset)^degree. It compares moments up to `degree`, and no others.

    Args:
        degree: A positive integer.
        scale: Positive. `None` is one over the number of features.
        offset: Non-negative.

    Examples:
        >>> print(f"{jmmd.Polynomial(degree=2)([[1, 2]], [[2, 1]])[0, 0]:.4f}")
        9.0000

    References:
        Bińkowski and others (2018), Demystifying MMD GANs.
    """

    degree: int = dataclasses.field(default=3, kw_only=True, metadata=STATIC)
    scale: Real | None = dataclasses.field(default=None, kw_only=True, metadata=POSITIVE)
    offset: Real = dataclasses.field(default=1.0, kw_only=True, metadata=NON_NEGATIVE)

    def __post_init__(self) -> None:
        self.degree = check_count(self.degree, "degree", 1)
        super().__post_init__()

    def _terms(self) -> list[Term]:
        constant = Term("constant", weight=self.offset**self.degree)
        return [Term("polynomial", self.scale, self.offset, self.degree), constant]

    def _widened(self, columns: int, width: int) -> Self:
        return self._replace(scale=1 / columns) if self.scale is None else self


class _Finite(Kernel):
    """phi(x) . phi(y) for a short phi. Sums over pairs then take time linear in the rows."""

    @abc.abstractmethod
    def _features(self, frame: Frame) -> Partial: ...

    def _has_features(self) -> bool:
        return True

    def _is_bounded(self) -> bool:
        return bool(self._parts()) and all(part._is_bounded() for part in self._parts())

    def _plan(self, frame: Frame, levelled: bool) -> Plan:
        return plain_plan(self._features(frame), Partial(_inner), frame, levelled)


class Linear(_Finite):
    """x·y, with which `mmd2` is the squared distance between the means. Takes linear time.

    Examples:
        >>> print(f"{jmmd.mmd2([0, 2], [3, 5], jmmd.Linear()):.1f}")
        9.0

    References:
        Gretton and others (2012), A Kernel Two-Sample Test.
    """

    _plan = BuiltIn._plan

    def _terms(self) -> list[Term]:
        return [Term("polynomial")]

    def _features(self, frame: Frame) -> Partial:
        return Partial(unchanged)

    def _needs_jax(self) -> bool:
        return False

    def _widened(self, columns: int, width: int) -> Self:
        return self


class RandomFeatures(_Finite):
    """What `random_features` returns. `frequencies` are those of `kernel` at sigma = 1."""

    kernel: Kernel
    frequencies: list[Array] = dataclasses.field(metadata=FIXED)

    def _features(self, frame: Frame) -> Partial:
        return Partial(_waves, frame.origin, self._waves())

    def _turn(self, old: Frame, new: Frame) -> Callable[[Array], Array]:
        angles = [
            cos_and_sin((old.origin - new.origin) @ frequencies) for _, frequencies in self._waves()
        ]
        ends = np.cumsum([len(wave) for pair in angles for wave in pair])[:-1]

        def turn(phi: Array) -> Array:
            parts = xp.split(phi, ends, axis=-1)  # each term's cosines, and then its sines
            waves = zip(angles, parts[::2], parts[1::2], strict=True)
            turned = ((a * cos - b * sin, a * sin + b * cos) for (cos, sin), a, b in waves)
            return xp.concatenate([wave for pair in turned for wave in pair], axis=-1)

        return turn

    def _waves(self) -> list[tuple[Real, Array]]:
        """The size and the frequencies of each term's waves."""
        draws, terms = iter(self.frequencies), []
        for weight, factors in _expand(self.kernel):
            frequencies = added_up(next(draws) / xp.reshape(k.sigma, (-1, 1)) for k in factors)
            terms.append((root_of(weight) / frequencies.shape[1] ** 0.5, frequencies))
        return terms

    def _needs_jax(self) -> bool:
        return False

    def _widened(self, columns: int, width: int) -> Self:
        frequencies = [extended(drawn, width) for drawn in self.frequencies]
        return self._replace(kernel=self.kernel._widened(columns, width), frequencies=frequencies)

    def _check_rows(self, shape: tuple[int, ...]) -> None:
        if shape != (dim := self.frequencies[0].shape[0],):
            raise ValueError(
                f"These random features were drawn for dim={dim}, but the rows have {shape[0]} "
                f"features. Draw them with dim={shape[0]}."
            )
        super()._check_rows(shape)

    def _shifted(self, centre: np.ndarray) -> Self:
        return self

    def _reach(self) -> Real:
        return _PHASE_ERROR * self._bandwidth()

    def _float32_fails(self, extent: Extent) -> bool:
        return _is_wide(self, _WIDE**3 * extent.radius)


class Nystrom(_Finite):
    """What `nystrom` returns."""

    kernel: Kernel
    landmarks: Array = dataclasses.field(metadata=FIXED)

    def _features(self, frame: Frame) -> Partial:
        points = self.landmarks.astype(frame.probe.dtype)
        embed, tile, *_ = self.kernel._plan(Frame(points[probe_ranks(len(points))]), False)
        landmarks = embed(points)
        gram = tile(landmarks, landmarks)
        # Cholesky with a ridge, since an eigendecomposition has no gradient at repeated landmarks.
        info, identity = jnp.finfo(gram.dtype), jnp.eye(len(gram), dtype=gram.dtype)
        ridge = 16 * info.eps * jnp.trace(gram) + info.tiny
        root = jnp.linalg.cholesky(gram + ridge * identity)
        whiten = jax.scipy.linalg.solve_triangular(root, identity, lower=True).T
        return Partial(_projected, embed, tile, landmarks, whiten)

    def _check_rows(self, shape: tuple[int, ...]) -> None:
        if shape != self.landmarks.shape[1:]:
            raise ValueError(
                f"The landmarks have shape {self.landmarks.shape}, but each row has shape {shape}. "
                "Take the landmarks from rows with the same features."
            )
        super()._check_rows(shape)

    def _shifted(self, centre: np.ndarray) -> Self | None:
        kernel = self.kernel._shifted(centre)
        if kernel is None:
            return None
        return self._replace(kernel=kernel, landmarks=self.landmarks - 1.0 * centre)

    def _float32_fails(self, extent: Extent) -> bool:
        return self.kernel._float32_fails(extent) or _is_wide(self, _WIDE * extent.radius)

    def _any_shape(self) -> bool:
        return self.kernel._any_shape()


@keyed
def random_features(key: Array, kernel: Kernel, *, dim: int, num_features: int) -> Kernel:
    """An unbiased approximation of `kernel` with which estimators and tests take linear time.

        k(x, y) ≈ mean over j of cos(ω_j·(x - y)),  with ω_j drawn from k's Fourier transform

    The features are the cosines and sines of ω_j·x.

    Args:
        key: A JAX random key.
        kernel: `RBF`, `Laplace`, `Matern`, `RationalQuadratic` or `IMQ`, or sums, products and
            multiples of them.
        dim: The number of features in a row of the data.
        num_features: The length of the feature map: even, and shared among the terms of a sum.

    Returns:
        A kernel in its own right, so tests stay exact. It stays differentiable in `sigma`; `alpha`
        is fixed by the draw.

    Examples:
        >>> fast = jmmd.random_features(jax.random.key(0), jmmd.RBF(1.0), dim=1, num_features=4096)
        >>> print(f"{jmmd.mmd2([0, 1, 2], [1, 2, 4], fast):.1f}")
        0.2

    References:
        Rahimi and Recht (2007), Random Features for Large-Scale Kernel Machines.
    """
    terms = _expand(check_is_kernel(kernel))
    dim = check_count(dim, "dim", 1)
    pairs, odd = divmod(check_count(num_features, "num_features", 2 * len(terms)), 2)
    if odd or num_features > MAX_FEATURES:
        raise ValueError(
            f"num_features must be even (a cosine and a sine per frequency) and at most "
            f"{MAX_FEATURES}, but is {num_features}."
        )
    frequencies = []
    for i, (_, factors) in enumerate(terms):
        shape = dim, len(range(i, pairs, len(terms)))  # the frequencies are dealt out in turn
        keys = _random.split(_random.fold_in(check_key(key), i), len(factors))
        for factor, subkey in zip(factors, keys, strict=True):
            frequencies.append(_draw(factor, subkey, shape))
    return RandomFeatures(kernel, frequencies)


@jax_settings()
def nystrom(kernel: Kernel, landmarks: SampleLike) -> Kernel:
    """`kernel` projected on the span of a few rows, with which sums take linear time.

        k(x, y) ≈ k(x, Z) k(Z, Z)⁻¹ k(Z, y),  for the landmarks Z

    Args:
        kernel: Any positive semi-definite kernel.
        landmarks: Rows like the data's, usually a few hundred. For a test, draw them at random
            from both samples pooled, or from other data: never from one sample alone.

    Returns:
        A kernel in its own right, which equals `kernel` where either row is a landmark.

    Examples:
        >>> fast = jmmd.nystrom(jmmd.RBF(1.0), np.array([0, 1, 2, 4]))
        >>> print(f"{jmmd.mmd2([0, 1, 2], [1, 2, 4], fast):.3f}")
        0.222

    References:
        Williams and Seeger (2001), Using the Nyström Method to Speed Up Kernel Machines.
    """
    if not check_is_kernel(kernel)._definite():
        raise ValueError(
            "nystrom needs a positive semi-definite kernel, and Energy is only conditionally so. "
            "Use Matern(sigma, nu=0.5) with a wide sigma instead."
        )
    (sample,) = validate({"landmarks": landmarks}, any_shape=kernel._any_shape())
    if not is_plain(sample) or sample._columns or sample._layout:
        raise ValueError(
            "landmarks must be a plain array, with the data's columns in the data's order: "
            "a mask, weights, groups or column names would be ignored."
        )
    if len(sample.points) > MAX_FEATURES:
        raise ValueError(
            f"{len(sample.points)} landmarks are past the limit of {MAX_FEATURES}; "
            "take a few hundred rows at random."
        )
    return Nystrom(kernel, 1.0 * sample.points)


def _expand(kernel: Kernel) -> list[tuple[Real, list[Radial]]]:
    """A kernel as a weighted sum of products of radial kernels."""
    if isinstance(kernel, Radial):
        return [(1.0, [kernel])]
    if isinstance(kernel, Sum):
        return [term for part in kernel.terms for term in _expand(part)]
    if isinstance(kernel, Scaled):
        return [(kernel.weight * weight, factors) for weight, factors in _expand(kernel.kernel)]
    if isinstance(kernel, Product):
        return [(v * w, f + g) for v, f in _expand(kernel.left) for w, g in _expand(kernel.right)]
    raise TypeError(
        f"random_features needs a bounded kernel of x - y like RBF, not {type(kernel).__name__}. "
        "Use nystrom, or put the random features inside a Deep kernel."
    )


def _draw(kernel: Radial, key: Array, shape: tuple[int, int]) -> Array:
    """A draw's first rows do not depend on how many follow, so dims can share a compilation."""
    drawn = kernel._frequencies(key, (padded_width(shape[0]), shape[1]))
    return jax.device_put(for_xp(drawn)[: shape[0]])


def _is_wide(kernel: AbstractKernel, length: float) -> bool:
    if isinstance(kernel, Radial):
        return bool(np.min(kernel.sigma) > length)
    return any(_is_wide(part, length) for part in kernel._parts())


def _inner(a: Array, b: Array) -> Array:
    return a @ b.T


def _waves(origin: Array, terms: list[tuple[Real, Array]], rows: Array) -> Array:
    waves = []
    for size, frequencies in terms:
        waves += [size * wave for wave in cos_and_sin((rows - origin) @ frequencies)]
    return xp.concatenate(waves, axis=1)


def _projected(
    embed: Partial, tile: Partial, landmarks: PyTree, whiten: Array, rows: Array
) -> Array:
    return tile(embed(rows), landmarks) @ whiten
