"""What to know before trusting a verdict. These look at each table alone, so no test uses them."""

import math
import shlex
from collections.abc import Iterator, Sequence

import numpy as np

from jmmd._samples import Sample
from jmmd._samples.labels import known
from jmmd._streaming.batches import FIRST_ROWS, most_dependent
from jmmd._tables.columns import fold, read_cells
from jmmd._tables.encode import EncodedTables
from jmmd._tables.frames import Table, by_folded_name
from jmmd._tables.identifiers import IDENTIFIERS, is_id_name
from jmmd._tables.recipes import MAX_LEVELS
from jmmd._text import listed
from jmmd._types import AnyArray

_LEAST_REPEATED = 0.05  # a share of rows that repeat an identifier, and not by accident


def about_dependence(
    a: Table, b: Table, tables: EncodedTables, samples: Sequence[AnyArray], remedy: str
) -> Iterator[str]:
    """Signs that rows are not independent, which a test without a design takes them to be."""
    names_b = by_folded_name(b)
    identifiers = (
        name for name in a if tables.left_out.get(name) == IDENTIFIERS and fold(name) in names_b
    )
    for name in dict.fromkeys([*identifiers, *filter(is_id_name, tables.columns)]):
        cells = [
            read_cells(values[:FIRST_ROWS]).as_text()
            for values in (a[name], b[names_b[fold(name)]])
        ]
        counts = np.concatenate([side.counts for side in cells])
        share = counts[counts > 1].sum() / sum(len(side.codes) for side in cells)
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


def about_unused_rows(samples: list[Sample], labels: Sequence[str], unused: int) -> Iterator[str]:
    """Why the test left out so many rows."""
    strata = [values for sample in samples if (values := known(sample, "strata")) is not None]
    for label, ours, other in zip(labels, strata, strata[::-1], strict=False):
        if len(alone := ours[~np.isin(ours, other)]):
            unused -= len(alone)
            yield (
                f"Only {label} has the strata {listed(np.unique(alone).tolist(), 5)}, so its "
                f"{len(alone):,} row(s) there are left out. Merge strata to use them."
            )
    if unused:
        yield (
            "The samples' units are of unlike size, so the test kept one random row of each, and "
            f"left out {unused:,}."
        )


def about_sizes(tables: EncodedTables, alpha: float) -> Iterator[str]:
    """A caution if the samples are too small for any p-value to reach `alpha`."""
    m, n = len(tables.x), len(tables.y)
    # With equal sizes, each split ties with its mirror image.
    ties = 2 if m == n else 1
    if min(m, n) < 50 and (least := ties / math.comb(m + n, m)) > alpha:
        yield f"With so few rows, no difference can give a p-value below about {least:.2g}."


def about_units(tables: EncodedTables) -> Iterator[str]:
    """A caution if one column's unit lets it drown the others."""
    variances = np.concatenate([tables.x, tables.y]).var(axis=0)
    if len(set(tables.columns)) > 1 and (share := variances.max() / variances.sum()) > 0.9:
        yield (
            f"{tables.columns[variances.argmax()]!r} has {share:.0%} of the variance, and can hide "
            "a change in the other columns. Pass --standardize to weigh all alike."
        )
