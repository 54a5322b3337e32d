"""From the command line's file arguments to arrays."""

import contextlib
import dataclasses
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jmmd._cli import cautions
from jmmd._cli.terminal import say, with_progress
from jmmd._samples import Sample
from jmmd._series import in_blocks
from jmmd._tables.columns import as_typed, fold, read_cells
from jmmd._tables.encode import EncodedTables, encode_quietly
from jmmd._tables.files import read_array, read_table
from jmmd._tables.frames import Table, by_folded_name, length, select
from jmmd._tables.identifiers import is_index
from jmmd._tables.nested import parts_of
from jmmd._tables.readings import long_integers, read_pooled
from jmmd._tables.workbooks import SheetWarning
from jmmd._text import counted, listed

MAX_SAMPLES = 500


class Source(NamedTuple):
    """One sample as it was read."""

    label: str
    path: str
    table: Table
    rows: np.ndarray  # their numbers in the file, from 1


class Compared(NamedTuple):
    tables: EncodedTables  # of the first sample, and of all the others together
    samples: list[Sample]  # each with the design that was asked for
    sources: list[Source]
    cautions: list[str]

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(source.label for source in self.sources)

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate([self.tables.x, self.tables.y])

    def with_rows(self, rows: np.ndarray) -> list[Sample]:
        """The samples, with these in place of the pooled rows."""
        pieces = _cut(rows, [len(sample.points) for sample in self.samples])
        return [s._replace(points=own) for s, own in zip(self.samples, pieces, strict=True)]


def compared(arguments: Namespace, min_rows: int) -> Compared:
    labels = arguments.split, arguments.groups, arguments.strata
    taken = [fold(name) for name in labels if name is not None]
    if len(set(taken)) < len(taken):
        raise ValueError("--split, --groups and --strata each need a column of their own.")
    sources, notes = _sources(arguments)
    for source in sources:
        if 0 < (size := len(source.rows)) < min_rows:
            raise ValueError(f"{source.label} has {size} row(s); this needs at least {min_rows}.")
    return encoded(arguments, sources, notes, taken)


def encoded(
    arguments: Namespace, sources: list[Source], notes: list[str], taken: Sequence[str] = ()
) -> Compared:
    """`taken` are the folded names of the columns that are labels."""
    (a, *others), sizes = (dict(s.table) for s in sources), [len(s.rows) for s in sources]
    b = others[0]
    if len(others) > 1:
        b = {name: np.concatenate([table[name] for table in others]) for name in a}
    designs = {
        flag: _cut(_taken_labels(flag, column, a, b), sizes)
        for flag in ("groups", "strata")
        if (column := getattr(arguments, flag)) is not None
    }
    known = {fold(name) for name in (*a, *b)}
    columns, ignore = (_names(own, known, taken) for own in (arguments.columns, arguments.ignore))
    tables = with_progress("Encoding the columns", lambda: encode_quietly(a, b, columns, ignore))
    samples = [
        Sample(rows, **{flag: values[i] for flag, values in designs.items()})
        for i, rows in enumerate([tables.x, *_cut(tables.y, sizes[1:])])
    ]
    notices = [*cautions.about_columns(a, b, tables), *cautions.about_clocks(tables)]
    if arguments.ordered:
        samples = in_blocks({f"samples[{i}]": sample for i, sample in enumerate(samples)})
    elif not designs:
        rows = [sample.points for sample in samples]
        remedy = "check with jmmd test, and pass" if arguments.command == "monitor" else "pass"
        notices += cautions.about_dependence(a, b, tables, rows, remedy)
    notes += _about_design(arguments, samples)
    tables = dataclasses.replace(tables, notes=(*notes, *tables.notes))
    return Compared(tables, samples, sources, notices)


def read(path: str, arguments: Namespace) -> Table:
    with _telling_of_sheets(path):
        options = reading_options(arguments)
        return with_progress(f"Reading {path}", lambda: read_table(path, **options))


@contextlib.contextmanager
def _telling_of_sheets(path: str) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", SheetWarning)
        yield
    for warning in seen:
        say(f"jmmd: {path}: {warning.message}", file=sys.stderr)


def halves(table: Table, arguments: Namespace) -> EncodedTables:
    """One table, encoded as if its halves were two."""
    a, b = ({name: np.array_split(cells, 2)[i] for name, cells in table.items()} for i in (0, 1))
    known = set(map(fold, table))
    columns, ignore = (_names(own, known) for own in (arguments.columns, arguments.ignore))
    return encode_quietly(a, b, columns, ignore)


def embeddings(paths: list[str], arguments: Namespace, notes: list[str]) -> Iterator[np.ndarray]:
    """Each file's numbers, one file at a time, with its columns in the first file's order.

    Row numbers are left out, and `notes` gains a sentence where they are.
    """
    first: list[str] = []
    for path in paths:
        with _telling_of_sheets(path):
            matrix, columns = read_matrix(path, **reading_options(arguments))
        names = [fold(name) for name in columns]
        index = [i for i, name in enumerate(columns) if is_index(name, matrix[:1000, i])]
        if 0 < len(index) < len(names):
            notes.append(f"Left out {listed(columns[i] for i in index)} of {path}: row numbers.")
            matrix, kept = np.delete(matrix, index, axis=1), np.delete(names, index).tolist()
            names = names[: len(kept)] if _numbered(names) else kept
        first = first or names
        if len(matrix) < 2:
            raise ValueError(f"{path} has one row; this needs at least 2.")
        if len(names) != len(first):
            raise ValueError(
                f"{path} has {len(names)} columns but {paths[0]} has {len(first)}. "
                "Embed every sample with the same model."
            )
        if set(names) == set(first):
            matrix = matrix if names == first else matrix[:, [names.index(name) for name in first]]
        elif not _numbered(names) and not _numbered(first):
            raise ValueError(
                f"{path} has columns that {paths[0]} lacks: "
                f"{listed(sorted(set(names) - set(first)), 5)}. Give both the same names."
            )
        yield matrix


def read_matrix(path: str, **options: Any) -> tuple[np.ndarray, list[str]]:
    """A file of finite numbers as rows by columns, with names. A .npy file keeps its dtype."""
    if (array := read_array(path)) is not None:
        return array, [str(i + 1) for i in range(array.shape[1])]
    columns = {
        name + ending: part
        for name, values in read_table(path, **options).items()
        for ending, part in parts_of(name, values).items()
        if ending != " length"
    }
    for name, values in columns.items():
        cells = read_cells(values)
        columns[name] = numbers = cells.with_numbers(long_integers(cells)).numbers
        if (bad := np.flatnonzero(~np.isfinite(numbers))).size:
            found = (
                "is missing" if cells.missing[bad[0]] else f"holds {listed([str(values[bad[0]])])}"
            )
            raise ValueError(
                f"Cannot read {str(path)!r}. Row {bad[0] + 1} of column {name!r} {found}, and "
                "every cell must be a finite number. Remove that row or column."
            )
    return np.column_stack([*columns.values()]), list(columns)


def split_table(table: Table, column: str) -> tuple[str, dict[str, np.ndarray], str]:
    """The column's own name, the places of the rows with each of its values, and a note."""
    names = by_folded_name(table)
    name = names[select(names, column).pop()]
    cells = read_cells(table[name]).as_text()
    words = list(as_typed(cells, table[name], table[name]).values())
    if not 2 <= len(cells.words) <= min(MAX_SAMPLES, max(cells.counts.sum() // 2, 2)):
        raise ValueError(
            f"Column {name!r} has {counted(len(cells.words), 'value')} ({listed(words, 5)}). "
            f"Split by one with 2 to {MAX_SAMPLES} that repeat, or save two groups as two files."
        )
    if len(table) == 1:
        raise ValueError(f"Column {name!r} is the only one, so a split leaves nothing to compare.")
    groups = {
        f"{name}={word}": np.flatnonzero(cells.codes == code) for code, word in enumerate(words)
    }
    note = (
        f"Split by {name!r}: {counted(cells.counts[0], 'row')} with {words[0]!r} against "
        f"{cells.counts[1]:,} with {words[1]!r}."
        if len(groups) == 2
        else f"Split by {name!r} into {len(groups)} samples."
    )
    if dropped := cells.missing.sum():
        note += f" Dropped {counted(dropped, 'row')} where it is missing."
    return name, groups, note


def _sources(arguments: Namespace) -> tuple[list[Source], list[str]]:
    """The samples, and notes on them."""
    if (arguments.b is None) == (arguments.split is None):
        raise ValueError("Give either two files, or one file and --split COLUMN.")

    if arguments.split is not None:
        name, places, note = split_table(table := read(arguments.a, arguments), arguments.split)
        return [
            Source(
                label,
                arguments.a,
                {k: cells[rows] for k, cells in table.items() if k != name},
                rows + 1,
            )
            for label, rows in places.items()
        ], [note]
    a, b = (read(path, arguments) for path in (arguments.a, arguments.b))
    labels = arguments.a, arguments.b
    if _numbered(a) and _numbered(b):
        _match_widths(a, b, labels)
    a, b = _counted_like(a, b), _counted_like(b, a)
    return [whole(labels[0], a), whole(labels[1], b)], []


def whole(path: str, table: Table) -> Source:
    return Source(path, path, table, 1 + np.arange(length(table)))


def _taken_labels(flag: str, column: str, *tables: Table) -> np.ndarray:
    """Remove a column from both tables, and give its cells end to end, spelled alike."""
    names = [own[select(own, column).pop()] for own in map(by_folded_name, tables)]
    a, b = (table.pop(name) for table, name in zip(tables, names, strict=True))
    written = read_cells(a, b).as_text()
    try:
        cells = read_pooled(column, a, b, dated=True)[0].as_text()
    except ValueError:  # either the day or the month comes first, which no label needs settled
        cells = written
    if blank := cells.missing.sum():
        raise ValueError(
            f"--{flag}: column {names[0]!r} is blank in {counted(blank, 'row')}. "
            "Fill in those cells, or remove their rows."
        )
    firsts = np.unique(cells.codes, return_index=True)[1]
    return written.spread(list(as_typed(written, a, b).values()), "")[firsts][cells.codes]


def _about_design(arguments: Namespace, samples: list[Sample]) -> Iterator[str]:
    if arguments.ordered:
        length, mask = np.sum(samples[0].groups == 0), samples[0].mask
        gaps = "" if mask is None else f", of which {np.sum(~mask[: 2 * length])} are a gap"
        yield f"Relabelled blocks of {length:,} rows{gaps}, so the level is approximate."
    if arguments.groups is not None:
        own = np.concatenate([np.unique(sample.groups) for sample in samples])
        counts = np.unique(own, return_counts=True)[1]
        yield (
            f"Relabelled whole units of {arguments.groups!r}: {len(counts):,} in all, of which "
            f"{np.sum(counts > 1):,} are in more than one sample and so compared with themselves."
        )
    if arguments.strata is not None:
        yield f"Compared within each value of {arguments.strata!r}, whatever their mix."


def _cut(values: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    return np.split(values, np.cumsum(sizes)[:-1])


def _match_widths(a: Table, b: Table, labels: tuple[str, ...]) -> None:
    """Without names, columns match by position. A separator at each line's end adds none."""
    narrow, wide = sorted((a, b), key=len)
    if len(wide) == len(narrow) + 1 and read_cells(wide[str(len(wide))]).missing.all():
        wide.popitem()
    if len(a) != len(b):
        raise ValueError(
            f"{labels[0]} has {len(a)} columns and {labels[1]} has {len(b)}, and neither names "
            "them. Give both the same columns, or a header."
        )


def _counted_like(table: Table, other: Table) -> Table:
    """Columns with no names count from 1, but from 0 beside those that pandas numbered."""
    names = [str(i) for i in range(len(table))]
    if _numbered(table) and other.keys() >= set(names) and str(len(table)) not in other:
        return dict(zip(names, table.values(), strict=True))
    return table


def reading_options(arguments: Namespace) -> dict[str, Any]:
    names = "header", "delimiter", "decimal", "encoding", "skip", "sheet"
    return {name: getattr(arguments, name) for name in names}


def _numbered(names: Any) -> bool:
    """Whether these are the names that a file without a header gets."""
    return all(name == str(i) for i, name in enumerate(names, 1))


def _names(given: list[str] | None, known: set[str], taken: Sequence[str] = ()) -> list[str] | None:
    """Names come separated by spaces or by commas, unless a comma is part of one.

    Those `taken` as labels are passed over, since they are never compared.
    """
    pieces = ([text] if fold(text) in {*known, *taken} else text.split(",") for text in given or ())
    return given and [name for names in pieces for name in names if fold(name) not in taken]
