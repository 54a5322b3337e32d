"""Weights that bring one sample close to another, by accelerated projected gradient steps."""

import numpy as np
from jax import Array

from jmmd._arrays import scan, stop_gradient, xp
from jmmd._call import Call, Given, optional
from jmmd._designs.selection import hashed
from jmmd._devices import Engine, gathered, largest, local_share, total
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import Gram, rows_of
from jmmd._engine.meshes import PerRow
from jmmd._kernels.base import Kernel
from jmmd._kernels.radial import RBF
from jmmd._numerics import quotient, safe_sqrt
from jmmd._objectives.tilting import tilted
from jmmd._pytree import Frozen, is_traced
from jmmd._samples.rows import Rows
from jmmd._samples.sample import Sample, SampleLike, count_rows
from jmmd._scales import column_bandwidths, fixed_order
from jmmd._types import PyTree, SomeKernel

_RIDGE = 0.25  # in variances of the kernel's features
# The largest curvature over the least, which the ridge is raised to keep; and the steps that takes.
_CONDITION, _STEPS, _POWER_STEPS = 1000, 200, 12
_KEPT_ALIVE = 0.01  # of a row's base weight, so that entropy balancing can still draw on it
_BISECTIONS = 12


class Balance(Frozen):
    """Weights for the rows of x.

    Attributes:
        weights: One for each row. They are not negative and add up to 1. A masked row has 0.
        effective_rows: 1 / Σ weights²: so many rows of equal weight would be as informative.
        mmd2_before: The biased MMD² from x to y.
        mmd2_after: The biased MMD² from the weighted x to y.
        kernel: The kernel that was used.
        differences_before: For each column, the standardised difference: x's mean less y's, over
            the root of the mean of their variances. Beyond ±0.1 is commonly called unbalanced.
            A column with one value in x and another in y has ±1.
        differences_after: The standardised differences of the weighted x, with the same divisor.
    """

    weights: Array
    effective_rows: Array
    mmd2_before: Array
    mmd2_after: Array
    kernel: SomeKernel
    differences_before: Array | None = None
    differences_after: Array | None = None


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
    curvature if that is more. It keeps the weights from following noise. With no `kernel`, entropy
    balancing then moves the weights as little as it can to match each column's mean.

    No weights can cover a region where `x` has no rows, so look at `differences_after` and
    `effective_rows`. It sums the pairs of `x` about 200 times.

    Args:
        x: Rows or a `Sample` with no groups. Its weights, such as a survey's, are the base: the
            ridge pulls towards them, and the weights that come back take their place.
        y: Rows or a `Sample`.
        kernel: By default an `RBF` at the median distance, on columns in units of their spread.
        min_effective_rows: A floor for 1 / Σ w², which is kept at the cost of balance.
        engine: How the sums are run.

    Returns:
        A `Balance`.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 500))
        >>> result = jmmd.balance(x, y + 1.5)
        >>> print(abs(result.differences_before) > 1, abs(result.differences_after) < 0.01)
        [ True] [ True]

    References:
        Huang and others (2006), Correcting Sample Selection Bias by Unlabeled Data; Hainmueller
        (2012), Entropy Balancing for Causal Effects.
    """
    call = Call({"x": x, "y": y}, optional(kernel), whole=["x"])
    if call.samples[0].groups is not None:
        raise ValueError(
            "x has groups, but balance gives each of its rows a weight of its own. Drop them, or "
            "keep one row of each unit."
        )
    rows = count_rows(call.samples[0]) * call.shard_counts(engine)[0]
    least = min_effective_rows
    if least is not None and not is_traced(least) and not 1 <= least <= rows:
        raise ValueError(
            f"min_effective_rows must be from 1 to {rows:,}, the rows of x, not {least}."
        )
    least = None if least is None else 1.0 * least
    summary, weights = call.run(_balance, engine, fixed_order(), least, per_row=True)
    return Balance(weights.first(call.rows[0]), *summary)


def _balance(
    engine: Engine,
    key: Array,
    least: Array | None,
    x: Sample,
    y: Sample,
    callers_kernel: Kernel | None = None,
) -> tuple[tuple[PyTree, ...], PerRow]:
    kernel = callers_kernel or RBF(column_bandwidths(engine, key, x, y))
    gram = bind(engine, kernel, frame_of(engine, x, y))
    source, target = rows_of(engine, x, y)
    columns, base = _standardised(engine, source, target), source.weight
    weight = _nearest(gram, source, target, least)
    if not callers_kernel:
        matched = tilted(gathered(engine, weight + _KEPT_ALIVE * base), gathered(engine, columns))
        weight = local_share(engine, matched)
        if least is not None:
            weight = base * _projected(engine, quotient(weight, base), base, least)
    before, after = (gram.mmd2(source._replace(weight=w), target, False) for w in (base, weight))
    before = gram.summand.checked(before, [source, target], False)
    after = xp.where(xp.isnan(before), np.nan, after)
    differences = (total(engine, w[:, None] * columns) for w in (base, weight))
    effective = 1 / total(engine, weight**2)
    shown = Given(0) if callers_kernel else kernel
    return (effective, before, after, shown, *differences), PerRow(weight)


def _standardised(engine: Engine, x: Rows, y: Rows) -> Array:
    """x's columns less y's means, over the root of the mean of both samples' variances."""
    ours, theirs = (rows.data.reshape(len(rows.data), -1) for rows in (x, y))
    # A cell of y is the origin, so that a constant column gives exact zeros.
    origin = largest(engine, xp.where(y.weight[:, None] > 0, theirs, -np.inf))
    reach = xp.maximum(largest(engine, abs(ours - origin)), largest(engine, abs(theirs - origin)))
    ours, theirs = quotient(ours - origin, reach), quotient(theirs - origin, reach)

    def moments(weight: Array, columns: Array) -> tuple[Array, Array]:
        mean = total(engine, weight[:, None] * columns)
        return mean, total(engine, weight[:, None] * (columns - mean) ** 2)

    (_, x_variance), (y_mean, y_variance) = moments(x.weight, ours), moments(y.weight, theirs)
    spread = safe_sqrt((x_variance + y_variance) / 2)
    return (ours - y_mean) / xp.where(spread > 0, spread, 1)


def _nearest(gram: Gram, x: Rows, y: Rows, least: Array | None) -> Array:
    """The weights that minimise MMD² + ridge Σ b² Σ w² / b, where b is x's own weights.

    Steps are taken in the ratios w / b, so that uneven base weights do not slow them.
    """
    engine, base = gram.engine, x.weight
    (towards_y,) = gram.row_sums([x, y], [(0, 1)])  # first, so that no loop makes the Gram's plan

    def times_gram(ratios: Array) -> Array:
        return gram.row_sums([x._replace(weight=base * ratios)], [(0, 0)])[0]

    def centred(values: Array) -> Array:
        return values - total(engine, base * values)

    def power_step(vector: Array, _: None) -> tuple[Array, Array]:
        vector = quotient(vector, total(engine, base * abs(vector)))
        image = centred(times_gram(vector))
        return image, quotient(
            total(engine, base * vector * image), total(engine, base * vector**2)
        )

    ranks, ones = local_share(engine, xp.cumsum(gathered(engine, base > 0))), xp.ones_like(base)
    noise = centred((hashed(ranks) >> 8).astype(base.dtype))
    _, eigenvalues = scan(power_step, noise, None, _POWER_STEPS)
    curvature = 1.2 * eigenvalues[-1]  # the power method falls short of the largest
    variance = total(engine, base * (gram.diagonal(x.data) - times_gram(ones)))
    ridge = xp.maximum(_RIDGE * variance * total(engine, base**2), curvature / _CONDITION)
    root = safe_sqrt(quotient(ridge, curvature + ridge))

    def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        ratios, ahead = state
        slope = centred(times_gram(ahead) - towards_y + ridge * ahead)
        new = _projected(engine, ahead - quotient(slope, curvature + ridge), base, least)
        return (new, new + (1 - root) / (1 + root) * (new - ratios)), None

    (ratios, _), _ = scan(step, (ones, ones), None, _STEPS)
    return base * ratios


def _projected(engine: Engine, ratios: Array, base: Array, least: Array | None) -> Array:
    """The nearest ratios r, by Σ base r², for which base r are weights with `least` effective rows.

    They are max(ratios - cut, 0) / (1 + penalty base). The cut makes the weights add up to 1, and
    the penalty is the least that keeps the floor.
    """
    order = xp.argsort(-stop_gradient(gathered(engine, ratios)))
    ordered, ordered_base = gathered(engine, ratios)[order], gathered(engine, base)[order]

    def at(share: Array) -> Array:
        """With a penalty that goes from 0 to infinity as `share` goes from 0 to 1."""
        penalty = len(ordered) * (share / (1 - share)) ** 2
        masses = ordered_base / (1 + penalty * ordered_base)
        sums = xp.cumsum(masses)
        cuts = xp.where(sums > 0, quotient(xp.cumsum(masses * ordered) - 1, sums), -np.inf)
        new = xp.maximum(ratios - cuts.max(), 0) / (1 + penalty * base)
        return new / total(engine, base * new)

    zero = xp.zeros_like(ordered[0])
    if least is None:
        return at(zero)

    def excess(ratios: Array) -> Array:
        return total(engine, (base * ratios) ** 2) * least * 1.0001 - 1

    def halve(low: Array, width: Array) -> tuple[Array, None]:
        return low + width * (excess(at(low + width)) > 0), None

    widths = (0.5 ** np.arange(1, _BISECTIONS + 1)).astype(base.dtype)
    low = scan(halve, zero, 0.999 * widths, _BISECTIONS)[0]
    under, over = at(low), at(low + widths[-1])
    # Interpolating between the two keeps the floor, and gives the penalty a derivative.
    way = quotient(excess(under), excess(under) - excess(over))
    return under + (over - under) * xp.clip(way, 0, 1)
