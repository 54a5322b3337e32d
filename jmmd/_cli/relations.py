"""Columns that changed together by far more than each did alone."""

import itertools
from collections.abc import Iterator

import numpy as np

from jmmd._cli.changes import Both
from jmmd._hypothesis.columns import closest_pairs, regression
from jmmd._tables.encode import EncodedTables

_ROWS = 16384  # of each sample, that are looked at
_PAIRS = 300  # of columns, that are looked at
_MOST_RELATIONS = 3  # relations that are reported
_BINS = 3, 8, 24  # a column is cut into each of these numbers of bins
_CLEAR = 4.0  # standard errors


def changed(tables: EncodedTables, rows: Both, weights: Both, least: float) -> list[list[str]]:
    """Pairs of columns, or a column and those that predict it, in which over `least` changed."""
    rng = np.random.default_rng(0)
    drawn = [rng.permutation(np.flatnonzero(counted))[:_ROWS] for counted in weights]
    pooled, weight = (np.r_[v[0][drawn[0]], v[1][drawn[1]]] for v in (rows, weights))
    in_y = np.arange(len(pooled)) >= len(drawn[0])
    half = np.arange(len(pooled)) % 2
    # The weights of y add up to 1 and those of x to -1, so a cell's sum is the share it gained.
    weight = weight / np.where(in_y, weight[in_y].sum(), -weight[~in_y].sum())

    def gap(cells: np.ndarray) -> float:
        """The share that moved into the cells that gained in the other half of the rows."""
        gains = np.bincount(2 * cells + half, weight, 2 * cells.max() + 2).reshape(-1, 2)
        return float(np.sum(gains * np.sign(gains[:, ::-1])) / 2)

    names = list(dict.fromkeys(tables.columns))
    values = np.transpose([_one_number(pooled[:, np.equal(tables.columns, n)]) for n in names])
    bins = [_binned(column) for column in values.T]
    alone = np.array([max(0, *map(gap, binnings)) for binnings in bins])
    excess: dict[frozenset[int], float] = {}
    for members, cells in _candidates(values, bins):
        beyond = max(map(gap, cells)) - alone[members].sum()
        if beyond > max(least, _CLEAR * np.linalg.norm(weight) / 2):
            excess.setdefault(frozenset(members), beyond)
    reported: list[frozenset[int]] = []
    for group in sorted(excess, key=lambda group: -excess[group]):
        if not any(group <= other or other <= group for other in reported):
            reported.append(group)
    return [[names[i] for i in sorted(group)] for group in reported[:_MOST_RELATIONS]]


def _candidates(
    values: np.ndarray, bins: list[list[np.ndarray]]
) -> Iterator[tuple[list[int], list[np.ndarray]]]:
    """Columns, and ways to sort the rows into cells by them."""
    values = np.clip(values, *np.quantile(values, [0.005, 0.995], axis=0))
    with np.errstate(all="ignore"):
        fit, correlation = regression(values, len(values))
    for i, j in np.transpose(closest_pairs(correlation, _PAIRS)):
        yield [i, j], [a * (b.max() + 1) + b for a, b in itertools.product(bins[i], bins[j])]
    pulls = abs(fit.weights) * values.std(axis=0)[:, None]
    for pull, residuals in zip(pulls.T, fit.residuals(values).T, strict=True):
        if 1 < len(members := np.flatnonzero(pull > pull.max() / 8)) <= 5:
            yield members.tolist(), _binned(residuals)


def _one_number(features: np.ndarray) -> np.ndarray:
    """A column's value, or a code for its level."""
    flags = np.asarray(np.isin(features, (0, 1)).all(axis=0))
    return features @ (flags * np.arange(1, len(flags) + 1)) if flags[0] else features[:, 0]


def _binned(values: np.ndarray) -> list[np.ndarray]:
    distinct = np.unique(values)
    edges = (
        distinct if len(distinct) <= count else np.quantile(values, np.arange(1, count) / count)
        for count in _BINS
    )
    return [cuts.searchsorted(values) for cuts in edges]
