"""Weights that bring one sample close to another, by accelerated projected gradient steps."""

from typing import Any

import numpy as np
from jax import Array

from jmmd._arrays import scan, xp
from jmmd._call import Call, Given, optional
from jmmd._designs.selection import hashed
from jmmd._designs.units import kept_rows
from jmmd._devices import Engine, gathered, own_share, total
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import rows_of
from jmmd._engine.meshes import PerRow
from jmmd._kernels.base import Kernel
from jmmd._kernels.radial import RBF
from jmmd._numerics import quotient, safe_sqrt
from jmmd._pytree import Frozen, is_traced
from jmmd._samples.sample import Sample, SampleLike, count_rows
from jmmd._scales import column_bandwidths, fixed_order

_LEAST_SHARE = 0.25  # of the rows, that stay effective by default
_RIDGE = 0.25  # in variances of the kernel's features
# The largest curvature over the least, which the ridge is raised to keep; and the steps that takes.
_CONDITION, _STEPS, _POWER_STEPS = 1000, 200, 12


class Balance(Frozen):
    """Weights for the rows of x.

    Attributes:
        weights: One for each row. They are not negative and add up to 1. A masked row has 0.
        effective_rows: 1 / Σ weights²: so many rows of equal weight would be as informative.
        mmd2_before: The biased MMD² from x to y.
        mmd2_after: The same with the weights.
        kernel: The kernel that was used.
    """

    weights: Array
    effective_rows: Array
    mmd2_before: Array
    mmd2_after: Array
    kernel: Any


def balance(
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel | None = None,
    *,
    min_effective_rows: float | None = None,
    engine: Engine | None = None,
) -> Balance:
    """Weight the rows of `x` so that they look like `y`.

        minimise mmd2(Sample(x, weights=w), y, kernel) + ridge Σ w²,  for w ≥ 0 with Σ w = 1

    The ridge is a quarter of the variance of the kernel's features, or a thousandth of the largest
    curvature if that is more. It keeps the weights from following noise. No weights can cover a
    region where `x` has no rows, so look at `mmd2_after`. It sums the pairs of `x` about 200 times.

    Args:
        x: Rows, or a `Sample` with a mask.
        y: Rows or a `Sample`.
        kernel: By default an `RBF` at the median distance, on columns in units of their spread.
        min_effective_rows: A floor for 1 / Σ w². By default it is a quarter of the rows of `x`.
        engine: How the sums are run.

    Returns:
        A `Balance`.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 500))
        >>> found = jmmd.balance(x, y + 0.5)
        >>> print(f"{found.weights @ x - np.mean(y + 0.5):.1f}".lstrip("-"))
        0.0

    References:
        Huang and others (2006), Correcting Sample Selection Bias by Unlabeled Data.
    """
    call = Call({"x": x, "y": y}, optional(kernel), whole=["x"])
    if call.samples[0].weights is not None or call.samples[0].groups is not None:
        raise ValueError(
            "x has weights or groups, but balance gives each of its rows a weight of its own. Drop "
            "them, or keep one row of each unit."
        )
    rows = count_rows(call.samples[0]) * call.shard_counts(engine)[0]
    least = min_effective_rows
    if least is not None and not is_traced(least) and not 1 <= least <= rows:
        raise ValueError(
            f"min_effective_rows must be from 1 to {rows:,}, the rows of x, not {least}."
        )
    least = None if least is None else 1.0 * least
    found, weights = call.run(_balance, engine, fixed_order(), least, per_row=True)
    return Balance(weights.first(call.rows[0]), *found)


def _balance(
    engine: Engine, key: Array, least: Any, x: Sample, y: Sample, given: Any = None
) -> Any:
    kernel = given or RBF(column_bandwidths(engine, key, x, y))
    gram, (ours, theirs) = bind(engine, kernel, frame_of(engine, x, y)), rows_of(engine, x, y)
    kept, equal = kept_rows(x), ours.weight
    rows = total(engine, kept).astype(equal.dtype)
    (target,) = gram.apply([ours, theirs], [(0, 1)])  # first, so that no loop makes the Gram's plan
    least = _LEAST_SHARE * rows if least is None else least

    def times_gram(weight: Array) -> Array:
        return gram.apply([ours._replace(weight=weight)], [(0, 0)])[0]

    def centred(values: Array) -> Array:
        return kept * (values - total(engine, equal * values))

    def towards_the_top(vector: Array, _: Any) -> tuple[Array, Array]:
        vector = quotient(vector, total(engine, abs(vector)))
        image = centred(times_gram(vector))
        return image, quotient(total(engine, vector * image), total(engine, vector**2))

    ranks = own_share(engine, xp.cumsum(gathered(engine, kept)))
    noise = centred((hashed(ranks) >> 8).astype(equal.dtype))
    curvature = 1.2 * scan(towards_the_top, noise, None, _POWER_STEPS)[1][-1]
    variance = total(engine, equal * (gram.own(x.points) - times_gram(equal)))
    ridge = xp.maximum(_RIDGE * variance, curvature / _CONDITION)
    root = safe_sqrt(quotient(ridge, curvature + ridge))

    def step(state: tuple[Array, Array], _: Any) -> Any:
        weight, ahead = state
        slope = centred(times_gram(ahead) - target + ridge * ahead)
        new = _projected(engine, ahead - quotient(slope, curvature + ridge), kept, least)
        return (new, new + (1 - root) / (1 + root) * (new - weight)), None

    (weight, _), _ = scan(step, (equal, equal), None, _STEPS)
    before, after = (gram.mmd2(own, theirs, False) for own in (ours, ours._replace(weight=weight)))
    before = gram.checked(before, [ours, theirs], False)
    found = 1 / total(engine, weight**2), before, after + 0 * before, Given(0) if given else kernel
    return found, PerRow(weight)


def _projected(engine: Engine, values: Array, kept: Array, least: Any) -> Array:
    """The nearest weights with `least` effective rows.

    They keep the k largest values, as 1 / k + t (value - their mean), with t ≤ 1 just small enough.
    k is the largest number for which none is negative.
    """
    flags, rows = gathered(engine, kept), total(engine, kept).astype(values.dtype)
    values = rows * values - 1
    ordered = flags.sum() > xp.arange(len(flags))
    ordered = xp.where(ordered, -xp.sort(xp.where(flags, -gathered(engine, values), np.inf)), 0)
    k, least = xp.arange(1, len(flags) + 1, dtype=values.dtype), xp.minimum(least * 1.0001, rows)

    def stretch(k: Array, squares: Array) -> Array:
        room = rows * safe_sqrt(1 / least - 1 / k)
        return xp.where(room**2 < squares, quotient(room, safe_sqrt(squares)), 1)

    means = xp.cumsum(ordered) / k
    lowest = rows / k + stretch(k, xp.cumsum(ordered**2) - k * means**2) * (ordered - means)
    size = xp.max(k * ((k <= rows) & ((lowest >= 0) | (k < least + 1))))
    mean = xp.sum(ordered * (k <= size)) / size
    weight = rows / size + stretch(size, xp.sum((ordered - mean) ** 2 * (k <= size))) * (
        values - mean
    )
    weight = kept * xp.maximum(weight, 0)
    return weight / total(engine, weight)
