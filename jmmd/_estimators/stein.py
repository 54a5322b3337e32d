"""The kernel Stein discrepancy: an MMD from a density of which only the score is known."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jmmd._arrays import jax_settings, xp
from jmmd._call import optional
from jmmd._call.paired import Paired, each_usable, side_by_side
from jmmd._devices import Engine
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import Gram, rows_of
from jmmd._estimators.units import own_mean
from jmmd._formulas.interface import check_is_kernel
from jmmd._formulas.stein import Stein, check_smooth
from jmmd._kernels.base import Kernel
from jmmd._kernels.features import Linear
from jmmd._numerics import nan_unless
from jmmd._samples.sample import Sample, SampleLike, as_array, as_sample

Score = Callable[[Array], Array] | Any  # a function of one row, or its values at the rows


def ksd2(
    x: SampleLike,
    score: Score,
    kernel: Kernel,
    *,
    unbiased: bool = False,
    engine: Engine | None = None,
) -> Array:
    """The squared kernel Stein discrepancy between a sample and a density p, from its score s.

        KSD² = mean of k s(x)·s(x') + s(x)·∇' k + s(x')·∇ k + ∇·∇' k,  with s = ∇ log p

    p need not be normalised. It must be smooth, and fall to 0 at the edge of its support. The
    weights of modes that lie far apart are nearly invisible to it.

    Args:
        x: Rows or a `Sample`.
        score: A function of one row, such as `jax.grad(log_density)`, or its values at the rows.
        kernel: `IMQ`, `RBF`, `RationalQuadratic` or `Matern` with nu above 0.5, or a sum of them.
        unbiased: Leave out each row's pair with itself or, with groups, all pairs within a unit.
        engine: How the sums are run.

    Returns:
        A scalar. The unbiased one has mean 0 for a sample from p.

    Examples:
        >>> print(f"{jmmd.ksd2([2.0], lambda row: -row, jmmd.RBF(1.0)):.1f}")
        5.0

    References:
        Liu, Lee and Jordan (2016), A Kernelized Stein Discrepancy for Goodness-of-Fit Tests; Gorham
        and Mackey (2017), Measuring Sample Quality with Kernels.
    """
    call = with_scores(
        x, score, check_is_kernel(kernel), min_rows=2 if unbiased else 1, signed=not unbiased
    )
    return call.run(_ksd2, engine, checks_input=True, unbiased=bool(unbiased))


@jax_settings()
def with_scores(x: SampleLike, score: Score, kernel: Kernel | None, **rules: Any) -> Paired:
    """A call whose core gets the rows, their scores, the kernel if any, and one to ignore."""
    if kernel is not None:
        check_smooth(kernel)
    x = as_sample(x, "x")
    values = as_array(_at_rows(score, x) if callable(score) else score, "score")
    # The leading axes may be those of chains, which `time_blocks` has laid end to end.
    columns = x.points.shape[1:] if x.points.size > len(x.points) else ()
    if values.size != x.points.size or (columns and values.shape[-1:] != columns[-1:]):
        raise ValueError(
            f"The score has shape {values.shape} at rows of shape {x.points.shape}. It must be the "
            "gradient of the log density, with one entry per feature: try jax.grad(log_density)."
        )
    scores = values.reshape(x.points.shape)
    # A kernel that is no function of differences keeps the scores from being centred.
    return Paired({"x": x, "score": scores}, [optional(kernel), [Linear()]], **rules)


def stein_gram(engine: Engine, kernel: Kernel, scored: Sample) -> Gram:
    return bind(engine, Stein(kernel), frame_of(engine, scored), levelled=False)  # type: ignore


def in_units(scored: Sample, sigma: Array) -> Sample:
    """Rows and scores, from `side_by_side`, with each column measured in its sigma."""
    return scored._replace(points=scored.points * xp.concatenate([1 / sigma, sigma]))


def _at_rows(score: Callable[[Array], Array], x: Sample) -> Array:
    points = jnp.asarray(1.0 * x.points)
    if x.mask is not None:  # a masked row may hold anything, and would spoil the gradient
        mask = jnp.asarray(x.mask).reshape(-1, *[1] * (points.ndim - 1))
        points = jnp.where(mask, points, jax.lax.stop_gradient(points[mask.argmax()]))
    return jax.vmap(score)(points)


def _ksd2(
    engine: Engine, x: Sample, scores: Sample, kernel: Kernel, _: Kernel, unbiased: bool
) -> Array:
    scored = side_by_side([x, scores])
    value = own_mean(stein_gram(engine, kernel, scored), rows_of(engine, scored)[0], unbiased)
    return nan_unless(each_usable(engine, [x, scores], [kernel, None]), value)
