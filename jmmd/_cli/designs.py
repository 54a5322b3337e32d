"""The columns that say which rows may be compared: `--groups`, `--strata` and `--given`."""

from argparse import Namespace
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jmmd._samples import Sample
from jmmd._tables.columns import as_typed, read_cells
from jmmd._tables.frames import Table, column_named
from jmmd._tables.readings import read_pooled
from jmmd._tables.recipes import holds_numbers
from jmmd._text import counted

_FEW_NUMBERS = 12  # a column of `--given` with no more distinct values is compared value by value


class DesignColumns(NamedTuple):
    """What the design's columns say of each row of both tables, end to end."""

    labels: dict[str, np.ndarray]  # the `groups` and the `strata` of a `Sample`, if there are any
    numbers: list[np.ndarray]  # the columns of `--given` that hold too many numbers to be strata
    given: dict[str, str]  # "numbers" or "categories", for the columns of `--given` and `--strata`


def take_design(arguments: Namespace, given: list[str], a: Table, b: Table) -> DesignColumns:
    """The design, whose columns are removed from both tables."""
    labels, numbers, kinds, strata = {}, [], {}, []
    if arguments.groups is not None:
        name, pair = _popped(arguments.groups, a, b)
        labels["groups"] = _labels(name, *pair, flag="--groups")
    if arguments.strata is not None:
        name, pair = _popped(arguments.strata, a, b)
        strata.append(_labels(name, *pair, flag="--strata"))
        kinds[name] = "categories"
    for column in given:
        name, pair = _popped(column, a, b)
        cells, _ = read_pooled(name, *pair, dated=True)
        finite = np.isfinite(cells.numbers)
        if holds_numbers(cells) and len(np.unique(cells.numbers[finite])) > _FEW_NUMBERS:
            numbers.append(np.where(finite, cells.numbers, np.median(cells.numbers[finite])))
            # Blanks and texts among the numbers are compared with their own kind.
            strata += [] if finite.all() else [np.where(finite, "a number", _labels(name, *pair))]
            kinds[name] = "numbers"
        else:
            strata.append(_labels(name, *pair))
            kinds[name] = "categories"
    if strata:
        labels["strata"] = np.array([", ".join(row) for row in zip(*strata, strict=True)])
    return DesignColumns(labels, numbers, kinds)


def bands(design: DesignColumns) -> np.ndarray:
    """Strata of rows with like contexts. They are too wide for a test, but describe a change."""
    size, columns = len(design.numbers[0]), len(design.numbers)
    shares = np.linspace(0, 1, max(2, int((size**0.5 / 2) ** (1 / columns))) + 1)[1:-1]
    codes = [np.quantile(values, shares).searchsorted(values) for values in design.numbers]
    codes.append(design.labels.get("strata", np.zeros(size)))
    return np.unique(np.transpose(codes), axis=0, return_inverse=True)[1].ravel()


def notes(arguments: Namespace, samples: list[Sample]) -> Iterator[str]:
    """Sentences that say how blocks or units were relabelled."""
    if arguments.ordered:
        length, mask = np.sum(samples[0].groups == 0), samples[0].mask
        gaps = "" if mask is None else f", of which {np.sum(~mask[: 2 * length])} are a gap"
        yield f"Relabelled blocks of {length:,} rows{gaps}, so the level is approximate."
    if arguments.groups is not None:
        units = np.concatenate([np.unique(sample.groups) for sample in samples])
        counts = np.unique(units, return_counts=True)[1]
        yield (
            f"Relabelled whole units of {arguments.groups!r}: {len(counts):,} in all, of which "
            f"{np.sum(counts > 1):,} are in more than one sample and so compared with themselves."
        )


def _popped(column: str, a: Table, b: Table) -> tuple[str, tuple[np.ndarray, np.ndarray]]:
    """Take a column out of both tables. Return its name in the first, and the cells of both."""
    first, second = column_named(a, column), column_named(b, column)
    return first, (a.pop(first), b.pop(second))


def _labels(name: str, a: np.ndarray, b: np.ndarray, flag: str | None = None) -> np.ndarray:
    """The cells end to end, spelled alike. The column of a `flag` may have no blanks."""
    cells = read_pooled(name, a, b, dated=True, exact=False)[0].as_text()
    if flag and (blank := cells.missing.sum()):
        raise ValueError(
            f"{flag}: column {name!r} is blank in {counted(blank, 'row')}. "
            "Fill in those cells, or remove their rows."
        )
    written = read_cells(a, b).as_text()
    _, firsts, places = np.unique(cells.codes, return_index=True, return_inverse=True)
    return written.spread(list(as_typed(written, a, b).values()), "")[firsts][places]
