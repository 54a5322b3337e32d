"""What the adaptive tests share: scaled columns, their scores, and the move to linear time."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd import _random
from jmmd._arrays import xp
from jmmd._designs.bundles import Design, Pool
from jmmd._designs.restricted import Restricted
from jmmd._devices import Engine
from jmmd._engine.projection import Features
from jmmd._hypothesis.columns import RANK_ROWS, ColumnFeatures, FeatureKinds, Subsample, fit_columns
from jmmd._hypothesis.statistics import Relabelled, labelled_sums, relabelled
from jmmd._kernels.base import Kernel
from jmmd._kernels.features import random_features
from jmmd._samples import Sample
from jmmd._samples.buckets import extended
from jmmd._scales import column_scales, sorted_columns

EXACT_ROWS = 32768
MAX_TESTED_COLUMNS = 4096
_FEATURE_BUDGET = 2**26  # rows times random features, within the range below
_FEATURE_RANGE = 128, 1024
_MAX_PAIRS, _MAX_PAIRS_IN_LINEAR_TIME = 2048, 512
_FARTHEST = 1e15  # in spreads; cells are clipped here, so that they can be squared
_OFF_CENTRE = 16  # spreads from 0, past which a column is centred
_CONSTANT = 1e-4  # a feature with less than this share of its square as variance is all rounding
_STILL = 1e-9  # so is one whose sum varies over labellings by less than this share
_RIDGE = 1e-3


class ColumnScores(NamedTuple):
    """The columns' features under every labelling."""

    squared: FeatureKinds  # the z-scores' squares; for indicators, which may be rare, the deviance
    location: Array  # the z-score of each column's normal score
    correlation: Array  # of the normal scores
    pairs: Array  # (2, pairs): their columns


def num_features(rows: int) -> int:
    """Random features for each kernel, or 0 for exact ones.

    There are fewer as rows grow, so that neither power nor time jumps at the switch.
    """
    affordable = int(np.clip(_FEATURE_BUDGET >> rows.bit_length(), *_FEATURE_RANGE))
    return affordable if rows > EXACT_ROWS else 0


def kernel_statistics(
    engine: Engine, key: Array, pool: Pool, kernels: Sequence[Kernel], features: int
) -> Relabelled:
    """`relabelled`, with so many random features in place of each kernel unless that is 0."""
    if features:
        kernels = [
            random_features(drawn, kernel, dim=pool.rows.points.shape[1], num_features=features)
            for drawn, kernel in zip(_random.split(key, len(kernels)), kernels, strict=True)
        ]
    return relabelled(engine, pool, kernels)


def scaled_pool(engine: Engine, pool: Pool) -> tuple[Pool, Subsample, Array]:
    """The pool with each column in units of its spread, a subsample of it, and the spreads."""
    scaled, head, scale = scaling(engine, pool.head(engine, RANK_ROWS), [pool.rows])
    return pool._replace(rows=pool.rows._replace(points=scaled(pool.rows.points))), head, scale


def scaling(
    engine: Engine, head: Sample, samples: Sequence[Sample]
) -> tuple[Callable[[Array], Array], Subsample, Array]:
    """The map to units of spread, from a subsample of `samples`; that subsample; the spreads."""
    size, ordered = head.mask.sum(), sorted_columns(head)
    centre, scale = column_scales(engine, ordered, size, samples)
    # The median may be a far code, and taking that from the other cells would flatten them.
    centre = xp.where(abs(centre) > _OFF_CENTRE * scale, centre, 0)

    def scaled(rows: Array) -> Array:
        return xp.clip((rows - centre) / scale, -_FARTHEST, _FARTHEST)

    return scaled, Subsample(scaled(head.points), scaled(ordered), size), scale


def check_columns(columns: int, other: str) -> None:
    """Refuse rows that are too wide for the tests of single columns, and name an `other` way."""
    if columns > MAX_TESTED_COLUMNS:
        raise ValueError(
            f"The rows have {columns} features, past the limit of {MAX_TESTED_COLUMNS}. "
            f"Project them to fewer, or use {other}."
        )


def column_scores(engine: Engine, pool: Pool, head: Subsample, linear_time: bool) -> ColumnScores:
    """The z-scores of the columns' features under every labelling."""
    most_pairs = _MAX_PAIRS_IN_LINEAR_TIME if linear_time else _MAX_PAIRS
    columns, correlation, pairs = fit_columns(head, most_pairs)
    points, design = extended(pool.rows.points, len(columns.common), 1), pool.design
    features = Features(
        Partial(ColumnFeatures.__call__, columns), xp.zeros(columns.size, points.dtype)
    )
    signed, squares = labelled_sums(engine, pool, features, points)
    gaps, totals = signed[:, :-1], signed[:, -1:]
    if isinstance(design, Restricted):  # so the labellings themselves give the spread
        gaps = gaps - gaps.mean(axis=1, keepdims=True)
        spread = xp.mean(gaps**2, axis=1, keepdims=True)
        z = gaps * xp.where(spread > _STILL * squares[:, None], spread, np.inf) ** -0.5
    else:
        spread = squares[:, None] - totals**2 / design.size
        spread = xp.where(spread > _CONSTANT * squares[:, None], spread, np.inf)
        z = gaps * (spread * design.m * design.n / (design.size * (design.size - 1))) ** -0.5
    by_kind = functools.partial(columns.by_kind, columns=len(correlation), pairs=len(pairs.T))
    squared = by_kind(z**2)
    if isinstance(design, Design):
        gap, marked = by_kind(gaps), by_kind(totals)
        squared = squared._replace(
            tails=_deviance(design, gap.tails, marked.tails),
            ties=_deviance(design, gap.ties, marked.ties),
        )
    elif design.unit is not None:  # a value that is fixed within units repeats by their size
        squared = squared._replace(repeats=xp.zeros_like(squared.repeats))
    return ColumnScores(squared, by_kind(z).smooth[:, 0], correlation, pairs)


def precision_of(scores: ColumnScores, rows: Array) -> Array:
    """The inverse of the normal scores' correlation, which was taken from so many rows."""
    columns, dtype = len(scores.correlation), scores.location.dtype
    ridge = xp.asarray(_RIDGE + columns / rows, dtype) * xp.eye(columns, dtype=dtype)
    return xp.linalg.inv(scores.correlation + ridge)


def _deviance(design: Design, gap: Array, marked: Array) -> Array:
    """The G statistic of a 2 x 2 table, in which x has `gap` more marked rows than its share."""
    m, n, size = design.m, design.n, design.size
    in_x = xp.round(gap + marked * (m / size))

    def cell(count: Array, row: Array, column: Array) -> Array:
        expected = row * column / size
        ratio = xp.where(count > 0, (count - expected) / expected, 0)
        return count * xp.log1p(ratio)

    rest = size - marked
    among_marked = cell(in_x, marked, m) + cell(marked - in_x, marked, n)
    return 2 * (among_marked + cell(m - in_x, rest, m) + cell(n - marked + in_x, rest, n))
