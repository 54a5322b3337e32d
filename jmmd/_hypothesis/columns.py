"""Features of single columns and of pairs, fitted to the pooled rows and blind to their units."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd._arrays import at, each, normal_quantile, top, xp
from jmmd._samples.buckets import extended, padded_length, padded_width
from jmmd._types import Count

RANK_ROWS = 2048
_COSINES = np.arange(2, 8)  # the first cosine is nearly the normal score again
_TAIL_ROWS = 10, 20, 40
_COMMON_VALUES = 16  # for each column, within the budget below
_COMMON_BUDGET = 512
_LEAST_COMMON = 3  # rows that must share a value
_CLIPPED_PARTS = 40  # one part in this many of each tail is clipped before a regression
_RIDGE = 1e-3
_LEAST_EXPLAINED = 0.1  # of a column's variance, beyond what chance explains


class Subsample(NamedTuple):
    """A subsample that is blind to the labels. Only its first `size` rows count."""

    rows: Array
    ordered: Array  # each column in order, and then infinities
    size: Array


class Ranks(NamedTuple):
    """Where a value falls among a subsample's, column by column."""

    ordered: Array  # (columns, rows)
    ends: Array  # for each of those, how many are at most as large
    by_rank: Array  # the features of each rank, in half steps

    def __call__(self, rows: Array) -> tuple[Array, Array]:
        """Each cell's features, and how many of the subsample's values equal it."""

        def between(ordered: Array, ends: Array, values: Array) -> tuple[Array, Array]:
            below = xp.searchsorted(ordered, values)
            tied = xp.take(ordered, below, mode="clip") == values
            return below, xp.where(tied, xp.take(ends, below, mode="clip"), below)

        below, end = each(between, self.ordered, self.ends, rows.T)
        return self.by_rank[(below + end).T], (end - below).T


class Regression(NamedTuple):
    """The linear regression of each column on all the others."""

    mean: Array
    weights: Array

    def residuals(self, rows: Array) -> Array:
        return (rows - self.mean) @ self.weights


class FeatureKinds(NamedTuple):
    """The features by kind. The first axes are a column and a feature of it, but for `pairs`."""

    smooth: Array  # the normal score, its square and cosines of the rank
    repeats: Array  # the log of the number of equal values
    residuals: Array  # their size, after a regression of the values and of the normal scores
    tails: Array  # indicators
    ties: Array  # indicators of the commonest values
    pairs: Array  # products of two normal scores


class ColumnFeatures(NamedTuple):
    """A map from rows to the features of `FeatureKinds`, side by side."""

    ranks: Ranks
    pairs: Array
    clip: tuple[Array, Array]
    on_values: Regression
    on_scores: Regression
    tails: tuple[Array, Array]
    common: Array  # NaN where a column has no more

    def __call__(self, rows: Array) -> Array:
        smooth, repeats = self.ranks(rows)
        cells, scores = rows[..., None], smooth[..., 0]
        singles = [
            smooth,
            xp.log(xp.maximum(repeats, 1).astype(rows.dtype))[..., None],
            abs(self.on_values.residuals(xp.clip(rows, *self.clip)))[..., None],
            abs(self.on_scores.residuals(scores))[..., None],
            cells < self.tails[0],
            cells > self.tails[1],
            cells == self.common,
        ]
        flat = xp.concatenate(singles, axis=2, dtype=rows.dtype).reshape(len(rows), -1)
        return xp.concatenate([flat, scores[:, self.pairs[0]] * scores[:, self.pairs[1]]], axis=1)

    @property
    def size(self) -> int:
        return len(self.common) * sum(self._counts) + self.pairs.shape[1]

    def by_kind(self, values: Array, columns: int, pairs: int) -> FeatureKinds:
        """Sort an entry for each feature by kind, without those of padded columns and pairs."""
        singles, products = xp.split(values, [self.size - self.pairs.shape[1]])
        singles = singles.reshape(len(self.common), sum(self._counts), -1)[:columns]
        return FeatureKinds._make(
            [*xp.split(singles, np.cumsum(self._counts)[:-1], 1), products[:pairs]]
        )

    @property
    def _counts(self) -> list[int]:
        return [2 + len(_COSINES), 1, 2, 2 * len(_TAIL_ROWS), self.common.shape[1]]


def fit_columns(head: Subsample, max_pairs: int) -> tuple[ColumnFeatures, Array, Array]:
    """The features for padded rows, the normal scores' correlations, and the pairs of columns."""
    columns, size = head.rows.shape[1], head.size
    width = padded_width(columns)
    rows, ordered = extended(head.rows, width, 1), extended(head.ordered, width, 1)
    ordered = xp.where((xp.arange(len(rows)) < size)[:, None], ordered, np.inf)
    ranks = ranks_among(ordered, size)
    clip = ordered[size // _CLIPPED_PARTS], ordered[size - 1 - size // _CLIPPED_PARTS]
    values_and_scores = xp.stack([xp.clip(rows, *clip), ranks(rows)[0][..., 0]])
    regressions, correlations = each(lambda cells: regression(cells, size), values_and_scores)
    on_values, on_scores = at(regressions, 0), at(regressions, 1)
    correlation = correlations[1, :columns, :columns]
    pairs = closest_pairs(correlation, max_pairs)
    depths = xp.minimum(np.array(_TAIL_ROWS), size // 2)
    tails = ordered[depths].T, ordered[size - 1 - depths].T
    number = int(np.clip(_COMMON_BUDGET // width, 1, _COMMON_VALUES))
    # The same for every shape, so that a program serves any, and with or without `jit`.
    common = extended(_commonest(ranks, min(number, len(rows))), number, 1, np.nan)
    padded = extended(pairs, min(width * (width - 1) // 2, max_pairs), 1)
    features = ColumnFeatures(_lengthened(ranks), padded, clip, on_values, on_scores, tails, common)
    return features, correlation, pairs


def closest_pairs(correlation: Array, most: int) -> Array:
    """The most correlated pairs of columns: a correlation in either sample shows when pooled."""
    columns = len(correlation)
    if columns * (columns - 1) // 2 <= most:
        return xp.asarray(np.triu_indices(columns, 1))
    return xp.stack(divmod(top(xp.triu(1 + abs(correlation), 1).ravel(), most), columns))


def ranks_among(ordered: Array, size: Array) -> Ranks:
    """The ranks among the first `size` rows of sorted columns."""
    share = (xp.minimum(xp.arange(2 * len(ordered) + 1), 2 * size) + 1) / (2 * size + 2)
    share = share.astype(ordered.dtype)[:, None]
    score, waves = normal_quantile(share), xp.cos(share * (np.pi * _COSINES).astype(share.dtype))
    by_rank = xp.concatenate([score, score**2, waves], axis=1)
    ends = each(lambda column: xp.searchsorted(column, column, "right"), ordered.T)
    # Relative to the middle rank, where a constant column lies, so that it gives exact zeros.
    return Ranks(ordered.T, ends, by_rank - by_rank[size])


def _lengthened(ranks: Ranks) -> Ranks:
    """Concrete ranks as if among `RANK_ROWS` rows, so that one program serves any number."""
    rows = padded_length(ranks.ordered.shape[1], 1, RANK_ROWS)
    return Ranks(
        extended(ranks.ordered, rows, 1, np.inf),
        extended(ranks.ends, rows, 1),
        extended(ranks.by_rank, 2 * rows + 1),
    )


def _commonest(ranks: Ranks, number: int) -> Array:
    def of_column(ordered: Array, ends: Array) -> Array:
        first = xp.append(True, ordered[1:] != ordered[:-1]) & xp.isfinite(ordered)
        counts = first * (ends - xp.arange(len(ordered)))
        places = top(counts, number)
        return xp.where(counts[places] >= _LEAST_COMMON, ordered[places], np.nan)

    return each(of_column, ranks.ordered, ranks.ends)


def regression(rows: Array, size: Count) -> tuple[Regression, Array]:
    """The regression on the first `size` rows, and the columns' correlations.

    A row of the correlations' inverse gives a multiple of a residual.
    """
    kept = (xp.arange(len(rows)) < size)[:, None]
    mean = rows[0] + xp.mean(rows - rows[0], axis=0, where=kept)
    deviations = kept * (rows - mean)
    norms = xp.linalg.norm(deviations, axis=0)
    inverse = xp.where(norms > 0, 1 / norms, 0)
    correlation = (deviations * inverse).T @ (deviations * inverse)
    precision = xp.linalg.inv(correlation + _RIDGE * xp.eye(len(norms), dtype=rows.dtype))
    # A column that the others do not explain is its own residual, and would only be tested twice.
    explained = xp.diag(precision) * (size - xp.sum(norms > 0)) * (1 - _LEAST_EXPLAINED) > size
    return Regression(mean, inverse[:, None] * precision * explained), correlation
