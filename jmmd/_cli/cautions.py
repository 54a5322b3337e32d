"""What to know before trusting a verdict. These look at each table alone, so no test uses them."""

import math
import shlex
from collections.abc import Iterator
from typing import Any

import numpy as np

from jmmd._numerics import mid_ranks
from jmmd._samples import Sample
from jmmd._streaming.batches import FIRST_ROWS, most_dependent
from jmmd._tables.columns import fold, read_cells
from jmmd._tables.encode import IGNORED, UNASKED, EncodedTables
from jmmd._tables.frames import Table, by_folded_name
from jmmd._tables.identifiers import IDENTIFIERS, is_id_name
from jmmd._tables.recipes import MAX_LEVELS
from jmmd._text import listed

_IN_ORDER = 0.8  # a rank correlation with the row number
_LEAST_REPEATED = 0.05  # a share of rows that repeat an identifier, and not by accident


def about_columns(a: Table, b: Table, tables: EncodedTables) -> Iterator[str]:
    """Changes that the test cannot see, and differences that may only be the files' labels."""
    shared = {*map(fold, a)} & {*map(fold, b)}
    wanted = [name for name, why in tables.left_out.items() if why not in (IGNORED, UNASKED)]
    if alone := [name for name in wanted if name in a | b and fold(name) not in shared]:
        yield f"Only one table has {listed(alone, 5)}, so any change there is not tested."
    yield from tables.cautions
    constant = tables.by_column(np.maximum(np.ptp(tables.x, 0), np.ptp(tables.y, 0)) == 0)
    if labels := [name for name, fixed in constant.items() if fixed]:
        yield f"Each table has one value of {listed(labels, 5)}. To pass over a label, --ignore it."


def about_clocks(tables: EncodedTables) -> Iterator[str]:
    """Columns that differ because they say when a row was written."""
    x, y = tables.x, tables.y
    apart = (x.max(axis=0) <= y.min(axis=0)) | (y.max(axis=0) <= x.min(axis=0))
    for i in np.flatnonzero(apart & (np.array(tables.names) == tables.columns)):
        varying = [rows[:: len(rows) // FIRST_ROWS + 1, i] for rows in (x, y)]
        ranks = [mid_ranks(v, np.ones(len(v), bool)) for v in varying if np.ptp(v) and len(v) > 4]
        if ranks and all(abs(np.corrcoef(r, np.arange(len(r)))[0, 1]) > _IN_ORDER for r in ranks):
            name = tables.names[i]
            yield (
                f"{name!r} follows the row order, and its ranges do not overlap. If it is a time "
                f"or a counter, it alone makes every row differ: pass --ignore {shlex.quote(name)}."
            )


def about_dependence(
    a: Table, b: Table, tables: EncodedTables, samples: list[np.ndarray], remedy: str
) -> Iterator[str]:
    """Signs that rows are not independent, which a test without a design takes them to be."""
    names_b = by_folded_name(b)
    labels = (name for name in a if tables.left_out.get(name) == IDENTIFIERS)
    for name in dict.fromkeys([*labels, *filter(is_id_name, tables.columns)]):
        cells = [
            read_cells(own[:FIRST_ROWS]).as_text() for own in (a[name], b[names_b[fold(name)]])
        ]
        counts, size = np.concatenate([c.counts for c in cells]), sum(len(c.codes) for c in cells)
        share = counts[counts > 1].sum() / size
        if share >= _LEAST_REPEATED and (name in tables.left_out or len(counts) > 2 * MAX_LEVELS):
            yield (
                f"{name!r} repeats in {share:.0%} of the rows. If those are of one subject, the "
                f"p-value can be far too small: {remedy} --groups {shlex.quote(name)}."
            )
    if (place := most_dependent(samples)) is not None:
        yield (
            f"Neighbouring rows are alike, most of all in {tables.columns[place]!r}. "
            f"Unless they were only sorted, the p-value can be far too small: {remedy} --ordered "
            "for a time series, or --groups COLUMN for several rows of each subject."
        )


def about_digits(
    tables: EncodedTables, differences: dict[int, str], pvalues: Any, alpha: float
) -> Iterator[str]:
    for i, difference in differences.items():
        if pvalues is None or pvalues[tables.columns[i]] <= alpha:
            yield (
                f"{tables.names[i]!r} differs in precision: {difference}. That alone can make p "
                "small, and is not counted among the rows that changed. Write both samples alike."
            )


def about_strata(samples: list[Sample], labels: tuple[str, ...]) -> Iterator[str]:
    if samples[0].strata is None:
        return
    for label, alone in zip(labels, _lone_strata(samples), strict=True):
        if len(alone):
            yield (
                f"Only {label} has the strata {listed(np.unique(alone).tolist(), 5)}, so its "
                f"{len(alone):,} row(s) there are left out. Merge those strata with others to use "
                "them."
            )


def about_unit_sizes(samples: list[Sample], left_out: int) -> Iterator[str]:
    """`left_out` also counts the rows of strata that one sample lacks."""
    if samples[0].strata is not None:
        left_out -= sum(len(alone) for alone in _lone_strata(samples))
    if left_out:
        yield (
            "The samples' units are of unlike size, so the test kept one random row of each, and "
            f"left out {left_out:,}."
        )


def _lone_strata(samples: list[Sample]) -> list[np.ndarray]:
    strata = [np.asarray(s.strata)[slice(None) if s.mask is None else s.mask] for s in samples]
    return [own[~np.isin(own, other)] for own, other in zip(strata, strata[::-1], strict=True)]


def about_sizes(tables: EncodedTables, alpha: float) -> Iterator[str]:
    m, n = len(tables.x), len(tables.y)
    # With equal sizes, each split ties with its mirror image.
    if min(m, n) < 50 and (least := (1 + (m == n)) / math.comb(m + n, m)) > alpha:
        yield f"With so few rows, no difference can give a p-value below about {least:.2g}."


def about_units(tables: EncodedTables) -> Iterator[str]:
    variances = np.concatenate([tables.x, tables.y]).var(axis=0)
    if len(set(tables.columns)) > 1 and (share := variances.max() / variances.sum()) > 0.9:
        yield (
            f"{tables.columns[variances.argmax()]!r} has {share:.0%} of the variance, and can hide "
            "a change in the other columns. Pass --standardize to weigh all alike."
        )
