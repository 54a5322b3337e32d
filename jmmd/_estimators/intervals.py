"""What the estimate and its variance say of the population's MMD, and of a future test."""

import statistics
from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd._arrays import scan, xp
from jmmd._call import Call
from jmmd._checks import check_share
from jmmd._designs.units import count_units, kept_rows
from jmmd._devices import Engine, total
from jmmd._engine.blocks import MMD2, discrepancy
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import rows_of
from jmmd._estimators.variance import contrast
from jmmd._kernels.base import Kernel
from jmmd._numerics import nan_along_with, quotient, safe_sqrt
from jmmd._pytree import Frozen
from jmmd._samples.sample import Sample, SampleLike
from jmmd._types import Flag, Real

_FEWEST_UNITS = 20
_REMEDY = "An interval needs that many to cover; permutation_test is exact at any size."
_PLAN_CONFIDENCE = 0.95
_DOUBLINGS = 48  # of the rows, past which no number will do
_quantile = statistics.NormalDist().inv_cdf


class Interval(Frozen):
    """What `mmd_interval` returns: bounds on the MMD, not on its square.

    Attributes:
        low: 0 unless the samples clearly differ.
        high: A difference larger than this is ruled out. Infinite for constant rows under a kernel
            with no bound.
    """

    low: Array
    high: Array


class RowsNeeded(Frozen):
    """What `rows_needed` returns: whole numbers of rows a side, or of units, as floats.

    Attributes:
        rows: If the difference is as large as the pilot's estimate. Infinite if that is 0 or less.
        low: If it is at the top of its 95% interval.
        high: If it is at the bottom. Infinite if the pilot does not show a difference.
    """

    rows: Array
    low: Array
    high: Array


class Noise(NamedTuple):
    """If MMD² is θ, U has variance `null + slope * θ`. All is in the Gram's `magnitude`."""

    value: Array  # U
    null: Array
    slope: Array
    steepest: Array  # an upper estimate of the slope
    trace: Array  # the variance of the difference of the mean embeddings
    unlike_distance: Array  # a typical distance between two unlike rows' features
    scarcity: Array  # 1/m + 1/n
    magnitude: Array


def mmd_interval(
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel,
    *,
    confidence: float = 0.95,
    engine: Engine | None = None,
) -> Interval:
    """A confidence interval for the MMD between the two distributions.

        all sqrt(θ) with |U - θ| ≤ z sqrt(Q + s θ),  widened for skew

    U's variance is taken at each θ that is tried, and not at the estimate, so the interval also
    covers near 0. To show that samples are close enough, check `high`. The kernel must not have
    been learned from these rows. The level is asymptotic, so it needs 20 rows or units a side.
    Constant rows get the top that an unseen kind of row allows: infinity, for an unbounded kernel.

    Returns:
        An `Interval`.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 500))
        >>> result = jmmd.mmd_interval(x, y + 1, jmmd.RBF(1.0))
        >>> print(f"{result.low:.2f} {result.high:.2f}")
        0.36 0.48

    References:
        Wilson (1927), Probable Inference, the Law of Succession, and Statistical Inference.
    """
    call = Call({"x": x, "y": y}, [kernel], min_rows=_FEWEST_UNITS, remedy=_REMEDY)
    return call.run(_mmd_interval, engine, confidence=check_share(confidence, "confidence", 0.95))


def rows_needed(
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel,
    *,
    power: float = 0.8,
    alpha: float = 0.05,
    engine: Engine | None = None,
) -> RowsNeeded:
    """How many rows a side `permutation_test` needs to find the difference that a pilot shows.

        the least n at which U's (1 - power) quantile passes the null's (1 - alpha) quantile

    The null is taken as a scaled chi-square with the pilot's variance. With groups the answer
    counts units like the pilot's. The kernel must not have been learned from the pilot.

    Returns:
        A `RowsNeeded`.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 2000))
        >>> result = jmmd.rows_needed(x, y + 0.3, jmmd.RBF(1.0))
        >>> print(int(result.low), int(result.rows), int(result.high))
        156 241 399

    References:
        Gretton and others (2009), A Fast, Consistent Kernel Two-Sample Test.
    """
    power, alpha = check_share(power, "power", 0.8), check_share(alpha, "alpha", 0.05)
    if power <= alpha:
        raise ValueError(f"power must be above alpha, which any size reaches, but is {power}.")
    call = Call({"x": x, "y": y}, [kernel], min_rows=_FEWEST_UNITS, remedy=_REMEDY)
    return call.run(_rows_needed, engine, power=power, alpha=alpha)


def _noise(engine: Engine, x: Sample, y: Sample, kernel: Kernel) -> Noise:
    frame = frame_of(engine, x, y)
    gram, rows = bind(engine, kernel, frame), rows_of(engine, x, y)
    magnitude = gram.summand.magnitude
    means, variance = contrast(gram, rows, MMD2)
    enough = xp.minimum(count_units(engine, x), count_units(engine, y)) >= _FEWEST_UNITS
    value = xp.where(enough, discrepancy(*means), np.nan)
    value = nan_along_with(gram.summand.checked(magnitude * value, rows, True), value)
    null = variance.second_order + variance.regulariser
    # The slope is four times the variance along the witness, so at most this.
    most = 4 * safe_sqrt(null / 2)
    slope, steepest = (
        xp.where(part < most * value, quotient(part, value), most)
        for part in (xp.maximum(variance.first_order - 2 * null, 0), variance.first_order)
    )
    peak, mean = gram.summand.diagonal.mean(), sum(means) / 3
    squared_gap = variance.square / 3 - 2 * peak * mean + peak**2
    unlike_distance = safe_sqrt(2 * quotient(squared_gap, peak - mean))
    # Constant rows show no unlike one. It could then be as far as the kernel allows, and rarer than
    # 3 / rows, which is three times the share that `_bounds` allows for.
    farthest: Real = np.inf
    if kernel._is_bounded():
        summand = bind(engine, kernel, frame, levelled=False).summand
        farthest = safe_sqrt(2 * summand.matrix(frame.probe, frame.probe)[0, 0] / magnitude)
    constant = _all_like(engine, frame.probe[0], x, y)
    return Noise(
        value=value,
        null=null,
        slope=slope,
        steepest=steepest,
        trace=(peak - (means[0] + means[1]) / 2) * variance.scarcity,
        unlike_distance=xp.where(constant, 3 * farthest, unlike_distance),
        scarcity=variance.scarcity,
        magnitude=magnitude,
    )


def _all_like(engine: Engine, first: Array, *samples: Sample) -> Flag:
    unlike = (
        kept_rows(s) & (s.points != first).reshape(len(s.points), -1).any(axis=1) for s in samples
    )
    return sum(total(engine, flags) for flags in unlike) == 0


def _bounds(noise: Noise, confidence: float) -> tuple[Array, Array]:
    normal = _quantile((1 + confidence) / 2)
    z = normal * (1 + (normal**2 + 1) * noise.scarcity / 4)  # as Student's t is wider

    def solved(value: Array, z: Array) -> Array:
        """The root of the θ that is z of its own standard deviations above `value`."""
        half = z * noise.steepest / 2
        return safe_sqrt(
            value + z * (half + safe_sqrt(half**2 + noise.null + noise.steepest * value))
        )

    skew = xp.maximum(z**2 - 1, 0) * noise.steepest / 4
    low = solved(xp.maximum(noise.value - skew, 0), -z)
    high = solved(xp.maximum(noise.value, 0) - skew, z)
    # A kind of row that is rare enough may be missing from the sample, and its variance with it.
    return low, high + z**2 * noise.scarcity / 4 * noise.unlike_distance


def _mmd_interval(
    engine: Engine, x: Sample, y: Sample, kernel: Kernel, confidence: float
) -> Interval:
    noise = _noise(engine, x, y, kernel)
    return Interval(*(bound * noise.magnitude**0.5 for bound in _bounds(noise, confidence)))


def _rows_needed(
    engine: Engine, x: Sample, y: Sample, kernel: Kernel, power: float, alpha: float
) -> RowsNeeded:
    noise = _noise(engine, x, y, kernel)
    low, high = _bounds(noise, _PLAN_CONFIDENCE)
    theta = xp.stack([xp.maximum(noise.value, 0), high**2, low**2])  # for rows, low and high
    z = _quantile(power)

    def enough(rows: Array) -> Array:
        shrink = 2 / rows / noise.scarcity
        null, slope = noise.null * shrink**2, noise.slope * shrink
        between = theta / (2 * rows)  # permutations see the difference as more variance
        pooled = null + between * (2 * between + slope)
        leading = xp.maximum(slope / 4, quotient(pooled / 2, noise.trace * shrink + between))
        reached = theta - z * safe_sqrt(null + slope * theta) + (z**2 - 1) * slope / 4
        return reached > _chi_square_quantile(1 - alpha, pooled, leading)

    def narrow(doublings: Array, step: Array) -> tuple[Array, None]:
        return xp.where(enough(2 ** (doublings - step)), doublings - step, doublings), None

    steps = (_DOUBLINGS / 2 ** np.arange(1, 21)).astype(theta.dtype)  # of a bisection
    doublings, _ = scan(narrow, xp.full_like(theta, _DOUBLINGS), steps, len(steps))
    fewest = max(2, 1 + np.log(2 / alpha).item() / np.log(4).item())  # for a p-value to reach alpha
    rows = xp.ceil(xp.maximum(2**doublings, fewest))
    return RowsNeeded(*xp.where((theta == 0) | (doublings == _DOUBLINGS), np.inf, rows))


def _chi_square_quantile(share: float, variance: Array, scale: Array) -> Array:
    """A quantile of scale * chi-square less its mean, by Wilson and Hilferty's cube."""
    c = xp.clip(quotient(4 * scale**2, 9 * variance), 1e-4, 2 / 9)  # 2 / (9 degrees of freedom)
    return safe_sqrt(variance / (9 * c)) * ((1 - c + _quantile(share) * c**0.5) ** 3 - 1)
