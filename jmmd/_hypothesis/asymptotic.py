"""Tests that need no permutations, and hold their level from a stated size on."""

import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import normal_quantile, normal_tail, xp
from jmmd._call import Call, Given, optional
from jmmd._checks import check_key, keyed
from jmmd._designs.selection import shuffle, split_rows_off, split_units
from jmmd._designs.units import count_units, unit_numbers
from jmmd._devices import Engine, local_share, places_here, total
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import rows_of
from jmmd._estimators.variance import contrast, variance_of_sum, z_score
from jmmd._formulas.interface import AbstractKernel
from jmmd._hypothesis.results import TestResult
from jmmd._kernels.base import Kernel
from jmmd._kernels.radial import RBF
from jmmd._samples.sample import Sample, SampleLike
from jmmd._samples.validate import Demands
from jmmd._scales import fixed_order, median_distance

CROSS_ROWS = 100
RELATIVE_ROWS = 100


@keyed
def cross_test(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel | None = None,
    *,
    engine: Engine | None = None,
) -> TestResult:
    """The cross-MMD test: one pass, and no permutations.

        z = (mean f(x_i) - mean f(y_j)) / its standard error

    f is the witness of a random half of each sample, and the means are over the other halves. The
    level is asymptotic, so it needs 100 rows or units a side. It is much quicker than
    `permutation_test`, and less powerful. The default kernel is `RBF` at the median distance.

    Returns:
        A `TestResult`, whose `statistic` is z.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 100))
        >>> bool(jmmd.cross_test(jax.random.key(0), x, y + 1).reject())
        True

    References:
        Shekhar, Kim and Ramdas (2022), A Permutation-Free Kernel Two-Sample Test.
    """
    remedy = "Its level is not assured below that; permutation_test is exact at any size."
    named = {"x": x, "y": y}
    call = Call(named, optional(kernel), unweighted=True, min_rows=CROSS_ROWS, remedy=remedy)
    return call.run(_cross_test, engine, check_key(key))


def relative_test(
    reference: SampleLike,
    a: SampleLike,
    b: SampleLike,
    kernel: Kernel | None = None,
    *,
    paired: bool = False,
    engine: Engine | None = None,
) -> TestResult:
    """Test whether `a` is closer to `reference` than `b` is. A small p-value says that it is.

        z = (MMD²(reference, b) - MMD²(reference, a)) / its standard error

    The error allows for the shared reference. The three samples must be independent, apart from
    units that they share. The level is asymptotic, so each needs 100 rows or units. The default
    kernel is `RBF` at the reference's median distance.

    Set `paired` if row i of `a` and of `b` came from one seed or prompt. The noise that they share
    then cancels, and far smaller differences show.

    Returns:
        A `TestResult`, whose `statistic` is z.

    Examples:
        >>> real, a, b = np.random.default_rng(0).normal(size=(3, 100))
        >>> bool(jmmd.relative_test(real, a, b + 1).reject())
        True

    References:
        Bounliphone and others (2016), A Test of Relative Similarity for Model Selection in
        Generative Models.
    """
    named = {"reference": reference, "a": a, "b": b}
    remedy = "Its level is not assured below that; compare the error bars of evaluate instead."
    demands: Demands = {"unweighted": True, "min_rows": RELATIVE_ROWS, "remedy": remedy}
    call = Call(named, optional(kernel), whole=["a", "b"] if paired else [], **demands)
    _, in_a, in_b = call.all_rows(engine)
    if paired and in_a != in_b:
        raise ValueError(
            f"a has {in_a} rows and b has {in_b}, so they cannot be paired. Give "
            "both a row for each seed, and mask any that is missing."
        )
    if paired and any(sample.groups is not None for sample in call.samples[1:]):
        raise ValueError("Groups already pair the rows that share a label. Leave paired out.")
    return call.run(_relative_test, engine, paired=bool(paired))


def _normal_result(z: Array, sizes: list[Array], least: int, kernel: AbstractKernel) -> TestResult:
    z = xp.where(xp.min(xp.array(sizes)) >= least, z, np.nan)
    # Exactly 0 means that the kernel saw nothing vary.
    pvalue = xp.where(z == 0, 1, xp.maximum(normal_tail(z), np.finfo(z.dtype).tiny))
    return TestResult(z, pvalue, normal_quantile(xp.arange(1, 1000, dtype=z.dtype) / 1000), kernel)


def _cross_test(
    engine: Engine, key: Array, x: Sample, y: Sample, callers_kernel: Kernel | None = None
) -> TestResult:
    x_key, y_key, median_key = _random.split(key, 3)
    kernel = callers_kernel or RBF(median_distance(engine, median_key, x, y))
    if x.groups is None:
        (x1, x2), (y1, y2) = (
            split_rows_off(engine, shuffle(engine, key, sample), lambda n: n - n // 2)
            for key, sample in ((x_key, x), (y_key, y))
        )
    else:
        (x1, y1), (x2, y2) = split_units(engine, x_key, [x, y], lambda n: n // 2)
    rows = rows_of(engine, x1, y1, x2, y2)
    gram = bind(engine, kernel, frame_of(engine, x, y))
    x2_x1, x2_y1, y2_x1, y2_y1 = gram.row_sums(rows, [(2, 0), (2, 1), (3, 0), (3, 1)])
    gap = xp.zeros((), x.points.dtype)
    spread = variance_of_sum(engine, rows[2:], [x2_x1 - x2_y1, y2_y1 - y2_x1])
    second_halves = (1, rows[2].weight, x2_x1, x2_y1), (-1, rows[3].weight, y2_x1, y2_y1)
    for sign, weight, from_x, from_y in second_halves:
        gap += sign * total(engine, weight * (from_x - from_y))
        rounding = 16 * np.finfo(gap.dtype).eps * (abs(from_x) + abs(from_y))
        spread += total(engine, weight * rounding) ** 2
    sizes = [count_units(engine, x), count_units(engine, y)]
    shown = Given(0) if callers_kernel else kernel
    return _normal_result(z_score(gap, spread), sizes, CROSS_ROWS, shown)


def _in_pairs(engine: Engine, reference: Sample, a: Sample, b: Sample) -> list[Sample]:
    """The samples with a unit for each seed, which is none of the reference's units."""
    seeds = -1 - places_here(engine, len(a.points))
    units = places_here(engine, len(reference.points))
    if reference.groups is not None:
        units = local_share(engine, unit_numbers(engine, reference)[0])
    return [reference._replace(groups=units), a._replace(groups=seeds), b._replace(groups=seeds)]


def _relative_test(
    engine: Engine,
    reference: Sample,
    a: Sample,
    b: Sample,
    callers_kernel: Kernel | None = None,
    *,
    paired: bool,
) -> TestResult:
    kernel = callers_kernel or RBF(median_distance(engine, fixed_order(), reference))
    if paired:
        reference, a, b = _in_pairs(engine, reference, a, b)
    gram = bind(engine, kernel, frame_of(engine, reference, a, b))
    # The reference's own block cancels.
    terms = {(1, 1): -1, (2, 2): 1, (0, 1): 2, (0, 2): -2}
    (aa, bb, ra, rb), variance = contrast(gram, rows_of(engine, reference, a, b), terms)
    gap = (bb - aa) + 2 * (ra - rb)
    # The first-order variance is small just when an estimate is low by chance, so a floor below
    # the second-order one would break the level.
    spread = variance.total(floor=1)
    sizes = [count_units(engine, sample) for sample in (reference, a, b)]
    # For the same reason the smaller candidate's rows are taken to vary at least as the other's.
    va, vb = (sizes[i] * variance.by_sample[i] for i in (1, 2))
    spread += xp.maximum((vb - va) * (1 / sizes[1] - 1 / sizes[2]), 0)
    shown = Given(0) if callers_kernel else kernel
    return _normal_result(z_score(gap, spread), sizes, RELATIVE_ROWS, shown)
