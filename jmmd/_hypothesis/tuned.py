"""The exact test with a learned kernel."""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import xp
from jmmd._call import Call, optional
from jmmd._checks import check_key, keyed
from jmmd._designs.bundles import Pool, pooled
from jmmd._designs.selection import shuffle
from jmmd._devices import Engine
from jmmd._estimators.mmd import squared_mmd
from jmmd._formulas import distances
from jmmd._formulas.family import shared_metric
from jmmd._hypothesis.climb import beyond_the_series, climbed
from jmmd._hypothesis.members import (
    MAX_TESTED_COLUMNS,
    column_scores,
    kernel_statistics,
    num_features,
    scaled_pool,
)
from jmmd._hypothesis.permutation import one_kernel_outcome
from jmmd._hypothesis.results import (
    TunedTestResult,
    check_permutations,
    ranked_scores,
    surprise,
    tied_squares,
)
from jmmd._kernels.base import Kernel
from jmmd._kernels.radial import RBF
from jmmd._optimize.holdout import Holdout, holdout
from jmmd._optimize.parameters import learned, moves_sigma
from jmmd._optimize.search import Settings, learn, search_settings
from jmmd._optimize.step import Optimizer
from jmmd._samples.sample import Sample, SampleLike
from jmmd._scales import GRID_ROWS, Grid, bandwidths
from jmmd._types import PyTree

_GRID = Grid(12, reach=1.0, crowding=1.3)
_NEAR_SHARE = 0.01  # of the pairs, whose distance the narrowest bandwidth is half of
_DENSITY_WEIGHT = 0.3  # beside the MMD's 1
_SIGNAL_LEVEL = 0.05


class RepeatedTuning(NamedTuple):
    """The tuning that is repeated under every labelling."""

    ard: bool
    features: int  # from `num_features`


@keyed
def tuned_test(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel | None = None,
    *,
    ard: bool = False,
    train_fraction: float | None = None,
    trainable: PyTree = None,
    validation_fraction: float | None = None,
    num_permutations: int = 999,
    optimizer: Optimizer | None = None,
    num_steps: int | None = None,
    batch_size: int | None = None,
    engine: Engine | None = None,
) -> TunedTestResult:
    """An exact test with the bandwidth that tells the samples apart best.

        statistic = max over sigma of -log p(sigma)

    p(sigma) ranks the MMD² at that bandwidth among all labellings, and so does the pooled density
    at each sample's rows, at a discount. Every labelling finds its own best sigma, so the test
    uses all rows and stays exact. With `ard` each also climbs in one bandwidth per column.

    With a `train_fraction`, or a kernel that is not radial with one sigma, the statistic is the
    MMD² of all rows with the kernel learned from a part of them. Those rows keep their labels
    while the others are permuted, which is exact for any learned kernel.

    Args:
        key: A JAX random key.
        x: Rows or a `Sample` without weights or strata.
        y: The other sample, with the same features.
        kernel: Where `optimize_kernel` starts. By default `optimize_bandwidth` finds an RBF.
        ard: Learn one RBF bandwidth per feature. No column's unit then matters.
        train_fraction: The share of each sample that the result's `kernel` is learned from: by
            default 0.5, or 0.6 with `ard`. Giving it makes the test use that kernel alone.
        trainable: What may move: the kernel's tree with a boolean for any part, or a dict by field
            name, such as `{"params": False}`.
        validation_fraction: The share of the training rows that only judges the steps. Give it for
            a `Deep` kernel, which can otherwise fit any noise.
        num_permutations: The smallest possible p-value is one over this plus one.
        optimizer: An optax optimiser that learns the result's `kernel`, in place of the default.
        num_steps: The most steps that it takes from each start.
        batch_size: Rows per side in each of those steps, 1024 by default.
        engine: How the sums are run.

    Returns:
        A `TunedTestResult`.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 200))
        >>> bool(jmmd.tuned_test(jax.random.key(0), x, 2 * y).reject())
        True

    References:
        Sutherland and others (2017), Generative Models and Model Criticism via Optimized Maximum
        Mean Discrepancy.
    """
    size = check_permutations(num_permutations)
    if ard and kernel is not None:
        raise ValueError("Give ard=True or a kernel, not both: a vector sigma makes a kernel ARD.")
    call = Call({"x": x, "y": y}, optional(kernel), relabelled=True)
    fraction = (0.6 if ard else 0.5) if train_fraction is None else train_fraction
    remedy = "Use two_sample_test, which needs no split."
    training = holdout(call, engine, fraction, "train_fraction", remedy)
    if trainable is not None and kernel is None:
        raise ValueError("trainable says which parts of a kernel may move. Give it with a kernel.")
    options = search_settings(key, kernel, ard, optimizer, num_steps, batch_size, trainable)
    rows, judging = training.share(max(call.all_rows(engine))), None
    if validation_fraction is not None:
        judging = holdout(
            call, engine, validation_fraction, "validation_fraction", "Leave it out.", training
        )
        rows -= judging.share(rows)
    repeatable = not ard or call.columns <= MAX_TESTED_COLUMNS
    if kernel is not None:  # the tuning that is repeated moves sigma
        repeatable = bool(shared_metric(kernel)) and moves_sigma(options.rules, kernel)
    search = RepeatedTuning(bool(ard), num_features(sum(call.all_rows(engine))))
    return call.run(
        _tuned_test,
        engine,
        check_key(key),
        options=options.for_rows(rows),
        training=training,
        judging=judging,
        search=search if repeatable and train_fraction is None else None,
        size=size,
    )


def _tuned_test(
    engine: Engine,
    key: Array,
    x: Sample,
    y: Sample,
    kernel: Kernel | None = None,
    *,
    options: Settings,
    training: Holdout,
    judging: Holdout | None,
    search: RepeatedTuning | None,
    size: int,
) -> TunedTestResult:
    x_key, y_key, learn_key, pool_key, feature_key = _random.split(key, 5)
    x, y = shuffle(engine, x_key, x), shuffle(engine, y_key, y)
    rest, train = training.parts(engine, x_key, x, y)
    fitted, judges = judging.parts(engine, y_key, *train) if judging else (train, [])
    optimum = learn(engine, learn_key, fitted, kernel, options, judges)
    if search is None:
        pool = pooled(engine, pool_key, x, y, size, train)
        outcome = one_kernel_outcome(engine, pool, optimum.kernel)
    else:
        pool = pooled(engine, pool_key, x, y, size)
        scores = _best_surprise(engine, feature_key, pool, kernel or RBF(1.0), search)
        outcome = ranked_scores(scores)
    statistic, pvalue, null = outcome
    mmd2 = squared_mmd(engine, rest[0], rest[1], optimum.kernel, True)
    pvalue = xp.where(xp.isnan(mmd2), np.nan, pvalue)
    return TunedTestResult(
        statistic,
        pvalue,
        null,
        optimum.kernel if kernel is None else learned(options.rules, optimum.kernel),
        mmd2,
        optimum.converged,
        (pvalue <= xp.asarray(_SIGNAL_LEVEL, pvalue.dtype)) & (mmd2 > 0),
        rows_left_out=pool.left_out,
    )


def _best_surprise(
    engine: Engine, key: Array, pool: Pool, kernel: Kernel, search: RepeatedTuning
) -> Array:
    """Each labelling's greatest surprise, over the bandwidths of a radial kernel."""
    scores = []
    if search.ard:
        pool, head, _ = scaled_pool(engine, pool)
        columns = column_scores(engine, pool, head, search.features > 0)
        proxies = xp.concatenate([climbed(columns), beyond_the_series(columns, head.size)])
        scores.append(surprise(proxies, xp.full(len(proxies), tied_squares(proxies))))
    grid = _GRID._replace(l1=shared_metric(kernel) is distances.l1)
    sigmas = bandwidths(engine, grid, pool.head(engine, GRID_ROWS), [pool.rows], _NEAR_SHARE)
    kernels = [kernel._replace(sigma=sigma) for sigma in sigmas]
    statistics = kernel_statistics(engine, key, pool, kernels, search.features)
    scores.append(surprise(statistics.mmd2, statistics.tolerance))
    scores.append(
        surprise(abs(statistics.density), statistics.density_tolerance) + math.log(_DENSITY_WEIGHT)
    )
    return xp.concatenate(scores).max(axis=0)
