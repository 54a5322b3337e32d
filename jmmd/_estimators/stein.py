"""The kernel Stein discrepancy: an MMD from a density of which only the score is known."""

import math
from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._arrays import jax_settings, to_host, xp
from jmmd._call import optional
from jmmd._call.float64 import function_needs_float64
from jmmd._call.paired import Paired, each_usable, side_by_side
from jmmd._devices import Engine
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import Gram, rows_of
from jmmd._estimators.units import mean_within
from jmmd._formulas.interface import check_is_kernel
from jmmd._formulas.stein import Stein, check_smooth
from jmmd._kernels.base import Kernel
from jmmd._numerics import nan_unless
from jmmd._pytree import is_traced
from jmmd._samples.layout import is_tree
from jmmd._samples.precision import check_not_blurred
from jmmd._samples.sample import Sample, SampleLike, as_array, namespace
from jmmd._samples.validate import Demands
from jmmd._series import as_draws
from jmmd._types import PyTree

Score = Callable[[PyTree], PyTree] | PyTree  # a function of one row, or its values at the rows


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
        x: Rows, a `Sample`, or a dict or other pytree of arrays, as samplers return. A plain list
            or tuple holds rows.
        score: A function of one row, such as `jax.grad(log_density)`, or its values at the rows.
            For a pytree, it takes and returns a pytree. A function gets float64 rows in float64.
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
    demands: Demands = {"min_rows": 2 if unbiased else 1, "signed": not unbiased}
    call = paired_call(*with_scores(x, score), check_is_kernel(kernel), **demands)
    return call.run(_ksd2, engine, checks_input=True, unbiased=bool(unbiased))


@jax_settings()
def with_scores(draws: SampleLike, score: Score) -> tuple[Sample, Array]:
    """The draws as a sample, and the score's values in the shape of its points."""
    x = as_draws(draws, "x")
    if x.points.ndim > 2:
        raise ValueError(
            f"x has shape {x.points.shape}, not (rows, features). If that is (chains, draws, "
            "features), pass jmmd.time_blocks(x, chains=True). If a draw is a matrix, put the "
            "draws in a dict."
        )
    return x, evaluated(score, x) if callable(score) else _like_points(score, x)


def paired_call(
    x: Sample, scores: Array, kernel: Kernel | None, whole: bool = False, **demands: Unpack[Demands]
) -> Paired:
    """A call whose core gets the rows, their scores, and the kernel if there is one."""
    if kernel is not None:
        check_smooth(kernel)
    named = {"x": x._replace(_layout=None), "score": scores}
    return Paired(named, [optional(kernel), []], whole=whole, uncentred=["score"], **demands)


def evaluated(score: Callable[[PyTree], PyTree], x: Sample) -> Array:
    """The score at each row. Rounding a row can change it by far more than rounding the result."""
    if function_needs_float64(x):
        try:
            with jax.enable_x64(True):
                values = _at_rows(score, x)
                return values.astype(np.float32) if is_traced(values) else to_host(values)
        except TypeError:
            check_not_blurred([x], "the score's own code does not take float64")
    return _at_rows(score, x)


def stein_gram(engine: Engine, kernel: Kernel, scored: Sample) -> Gram:
    """The sums of the Stein kernel, over rows that have their scores beside them."""
    return bind(engine, Stein(kernel), frame_of(engine, scored), levelled=False)


def in_units(scored: Sample, sigma: Array) -> Sample:
    """Rows and scores, from `side_by_side`, with each column measured in its sigma."""
    return scored._replace(points=scored.points * xp.concatenate([1 / sigma, sigma]))


def stein_features(z: Array, s: Array, slope: Array | float, pairs: Array | np.ndarray) -> Array:
    """`slope` g' + g s, for a few g of standardised rows z with scores s: a mean of 0 if they fit.

    The features are each column's location, spread, peak and skew in turn, and then the pairs'.
    """
    step, bump = xp.tanh(2 * z), xp.exp(-(z**2) / 2)
    singles = s, slope + z * s, slope * 2 * (1 - step**2) + step * s, bump * (s - slope * z)
    of_pairs = z[:, pairs[0]] * s[:, pairs[1]] + z[:, pairs[1]] * s[:, pairs[0]]
    return xp.concatenate([*singles, of_pairs], axis=1)


def _at_rows(score: Callable[[PyTree], PyTree], x: Sample) -> Array:
    points = jnp.asarray(1.0 * x.points)
    if x.mask is not None:  # a masked row may hold anything, and would spoil the gradient
        mask = jnp.asarray(x.mask).reshape(-1, *[1] * (points.ndim - 1))
        points = jnp.where(mask, points, jax.lax.stop_gradient(points[mask.argmax()]))
    return _like_points(jax.vmap(score)(x._layout.tree(points) if x._layout else points), x)


def _like_points(values: PyTree, x: Sample) -> Array:
    """The score's values in the shape of `x.points`. They may still have an axis of chains."""
    rows, layout = len(x.points), x._layout
    leaves, structure = jax.tree.flatten(values, is_leaf=lambda _: not is_tree(values))
    leaves = [as_array(leaf, "score") for leaf in leaves]
    wanted = layout.structure if layout else jax.tree.structure(0)  # that of a single array
    shapes = layout.shapes if layout else (x.points.shape[1:],)

    def fits(leaf: Array, shape: tuple[int, ...]) -> bool:
        columns = math.prod(shape)
        return leaf.size == rows * columns and (columns == 1 or leaf.shape[-len(shape) :] == shape)

    if structure != wanted or not all(map(fits, leaves, shapes)):
        raise ValueError(
            f"The score has shape {jax.tree.unflatten(structure, map(np.shape, leaves))} at "
            f"{rows:,} rows like {layout or list(shapes[0])}. It must be the gradient of the log "
            "density, with one entry per feature: try jax.grad(log_density)."
        )
    flat = [leaf.reshape(rows, -1) for leaf in leaves]
    return namespace(*flat).concatenate(flat, axis=1).reshape(x.points.shape)


def _ksd2(engine: Engine, x: Sample, scores: Sample, kernel: Kernel, unbiased: bool) -> Array:
    scored = side_by_side([x, scores])
    value = mean_within(stein_gram(engine, kernel, scored), rows_of(engine, scored)[0], unbiased)
    return nan_unless(each_usable(engine, [x, scores], [kernel, None]), value)
