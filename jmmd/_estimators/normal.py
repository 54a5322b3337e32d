"""A normal distribution in place of a sample, whose means of an RBF kernel have closed forms."""

import dataclasses
from typing import Self

import numpy as np
from jax import Array

from jmmd._arrays import all_finite, jax_settings, xp
from jmmd._call import usable
from jmmd._devices import Engine, total
from jmmd._engine.blocks import discrepancy
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import rows_of
from jmmd._estimators.units import mean_within
from jmmd._formulas.interface import AbstractKernel, check_is_kernel
from jmmd._formulas.planning import with_levels
from jmmd._formulas.plans import Frame
from jmmd._formulas.terms import Parameter
from jmmd._kernels.base import NON_NEGATIVE, Kernel
from jmmd._numerics import nan_unless
from jmmd._pytree import Frozen, is_traced
from jmmd._samples.precision import Extent
from jmmd._samples.sample import Sample, as_array
from jmmd._types import Real


class Normal(Frozen):
    """A normal distribution with independent columns, in place of the sample `y`.

    `mmd2`, `mmd`, `witness` and `Reference` take it, with an `RBF` kernel or a sum of them. Its
    side of each sum is then exact, and has gradients in both fields.

    Args:
        mean: One number, or one per feature.
        std: The standard deviation: one number that is not negative, or one per feature.

    Examples:
        >>> print(f"{jmmd.mmd2([0.0], jmmd.Normal(0.0, 1.0), jmmd.RBF(1.0)):.4f}")
        0.1631

    References:
        Rustamov (2021), Closed-Form Expressions for Maximum Mean Discrepancy with Applications to
        Wasserstein Auto-Encoders.
    """

    mean: Parameter
    std: Parameter

    @jax_settings()
    def __post_init__(self) -> None:
        self.mean, self.std = (1.0 * as_array(getattr(self, name), name) for name in vars(self))
        NormalAsKernel(self.mean, self.std)._check_values()


class NormalAsKernel(AbstractKernel):
    """A `Normal` as `Call` takes it: among the kernels, which are checked and moved with rows."""

    mean: Real
    std: Real = dataclasses.field(metadata=NON_NEGATIVE)

    def embedding(self, kernel: Kernel, probe: Array, points: Array, variances: int = 1) -> Array:
        """The mean of k between each point and the normal, less the level that a `Gram` has."""
        means = xp.zeros_like(points[:, 0])
        for term in with_levels(kernel._terms() or (), Frame(probe), True):
            ratio = variances * (self.std / term.scale) ** 2
            ratio = ratio + xp.zeros(points.shape[1], means.dtype)  # one for each column
            inverse = 1 / term.scale / xp.sqrt(1 + ratio)
            squared = ((points - self.mean) * inverse) ** 2
            log = -(squared.sum(axis=1) + xp.log1p(ratio).sum()) / 2 * term.is_radial
            near, far = xp.expm1(log) + (1 - term.level), xp.exp(log) - term.level
            means += term.weighted(xp.where(log > -0.5, near, far))
        return means

    def _check_rows(self, shape: tuple[int, ...]) -> None:
        for name, value in vars(self).items():
            if np.shape(value) not in ((), (1,), shape):
                raise ValueError(
                    f"The {name} of the Normal has shape {np.shape(value)}, but must be one number "
                    f"or one per feature ({shape[0]}). To try several, vmap over it."
                )

    def _check_values(self) -> None:
        if not is_traced(self.mean) and not np.isfinite(np.asarray(self.mean, float)).all():
            raise ValueError(f"mean must be finite, not {self.mean}.")
        super()._check_values()

    def _valid(self) -> Array:
        return super()._valid() & all_finite(self.mean)

    def _shifted(self, centre: np.ndarray) -> Self:
        return self._replace(mean=self.mean - 1.0 * centre)

    def _needs_jax(self) -> bool:
        return False

    def _float32_fails(self, extent: Extent) -> bool:
        return False


def kernels_for_normal(normal: Normal, kernel: Kernel) -> list[AbstractKernel]:
    """The kernel and the normal as a `Call` takes them, if their means have a closed form."""
    terms = check_is_kernel(kernel)._terms()
    if terms is None or {term.profile for term in terms} - {"gaussian", "constant"}:
        raise ValueError(
            f"A Normal needs an RBF kernel, or sums and multiples of them, but got {kernel!r:.80}. "
            "Draw a sample from it and pass that, or use ksd2 with its score."
        )
    return [kernel, NormalAsKernel(normal.mean, normal.std)]


def from_normal(
    engine: Engine, x: Sample, kernel: Kernel, normal: NormalAsKernel, unbiased: bool
) -> Array:
    """MMD², which is NaN for bad traced input.

    Two draws of the normal differ as one with twice its variance does from its mean.
    """
    frame, (rows,) = frame_of(engine, x), rows_of(engine, x)
    centre = xp.broadcast_to(normal.mean, (1, x.points.shape[1]))
    gram = bind(engine, kernel, frame, checks_input=True)
    value = discrepancy(
        mean_within(gram, rows, unbiased),
        normal.embedding(kernel, frame.probe, centre, variances=2)[0],
        total(engine, rows.weight * normal.embedding(kernel, frame.probe, x.points)),
    )
    if gram.summand.checks_input:
        return nan_unless(normal._valid(), value)
    return nan_unless(usable(engine, (x, kernel, normal)), value)
