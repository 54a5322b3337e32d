"""From the command line's file arguments to arrays."""

import contextlib
import sys
import warnings
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jmmd._cli import cautions, designs
from jmmd._cli.terminal import say, with_progress
from jmmd._samples import Sample
from jmmd._series import in_blocks
from jmmd._tables.columns import as_typed, fold, read_cells
from jmmd._tables.encode import EncodedTables, encode_quietly
from jmmd._tables.files import read_array, read_table
from jmmd._tables.frames import (
    Table,
    by_folded_name,
    column_named,
    row_count,
    select_names,
    select_rows,
)
from jmmd._tables.identifiers import DATES, is_index
from jmmd._tables.layout import NoRowsError
from jmmd._tables.nested import items_of
from jmmd._tables.rates import TableNames
from jmmd._tables.readings import long_integers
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
    """The samples as a test takes them, and how they were made."""

    tables: EncodedTables  # of the first sample, and of all the others together
    samples: list[Sample]  # each with the design that was asked for
    sources: list[Source]
    cautions: list[str]
    design: designs.DesignColumns

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(source.label for source in self.sources)

    @property
    def ends(self) -> np.ndarray:
        return np.cumsum([len(source.rows) for source in self.sources])

    def cut(self, pooled: np.ndarray) -> list[np.ndarray]:
        """Values for the rows of all samples, by sample."""
        return np.split(pooled, self.ends[:-1])


class Chosen(NamedTuple):
    """The folded names of the columns that the options name."""

    columns: set[str] | None
    ignore: set[str]
    given: list[str]
    labels: set[str]  # of those that say what to compare, and so are never compared


def chosen(arguments: Namespace, *tables: Table) -> Chosen:
    """The columns that the options name, among those of these tables."""
    names = {key: name for table in tables for key, name in by_folded_name(table).items()}
    texts = arguments.columns, arguments.ignore, arguments.given
    columns, ignore, given = (split_names(option, names) for option in texts)
    flags = arguments.split, arguments.groups, arguments.strata, *given
    labels = [fold(name) for name in flags if name is not None]
    if len(set(labels)) < len(labels):
        raise ValueError("--split, --groups, --strata and --given each need a column of their own.")
    if arguments.command == "monitor":  # which may ignore a column that only some files have
        ignore = [name for name in ignore if fold(name) in names]
    asked, ignored = (
        select_names(names, [name for name in wanted if fold(name) not in labels])
        for wanted in (columns, ignore)
    )
    return Chosen(asked if columns else None, ignored, given, set(labels))


def encoded(
    arguments: Namespace, sources: list[Source], notes: list[str], spared: Mapping[str, str] = {}
) -> Compared:
    """The sources as samples with their design. `notes` gains what was done.

    `spared` names columns that stay out of the test, each with the reason.
    """
    a, *others = (dict(source.table) for source in sources)
    b, labels = others[0], (sources[0].label, sources[1].label)
    if len(others) > 1:
        b = {name: np.concatenate([table[name] for table in others]) for name in a}
        labels = labels[0], "the other samples"
    if _numbered(a) and _numbered(b) and len(a) != len(b):
        raise ValueError(
            f"{labels[0]} has {len(a)} columns and {labels[1]} has {len(b)}, and neither names "
            "them. Give both the same columns, or a header."
        )
    design = designs.take_design(arguments, chosen(arguments, a, b).given, a, b)
    tables = with_progress("Encoding the columns", lambda: _tables(arguments, a, b, labels, spared))
    roles = {name: f"allowed for, as {kind}" for name, kind in design.given.items()}
    tables.left_out.update(roles | ({arguments.groups: "the units"} if arguments.groups else {}))
    compared = Compared(tables, [], sources, list(tables.cautions), design)
    labelled = {flag: compared.cut(values) for flag, values in design.labels.items()}
    samples = [
        Sample(rows, **{flag: values[i] for flag, values in labelled.items()})
        for i, rows in enumerate(
            [tables.x, *np.split(tables.y, compared.ends[1:-1] - len(tables.x))]
        )
    ]
    if arguments.ordered:
        samples = in_blocks({f"samples[{i}]": sample for i, sample in enumerate(samples)})
    elif not design.labels:
        rows = [sample.points for sample in samples]
        remedy = "check with jmmd test, and pass" if arguments.command == "monitor" else "pass"
        compared.cautions.extend(cautions.about_dependence(a, b, tables, rows, remedy))
    notes += designs.notes(arguments, samples)
    return compared._replace(samples=samples)


def halves(table: Table, arguments: Namespace) -> EncodedTables:
    """One table, encoded as if its halves were two."""
    a, b = ({name: np.array_split(cells, 2)[i] for name, cells in table.items()} for i in (0, 1))
    return _tables(arguments, a, b, ("its first half", "its second half"), {})


def _tables(
    arguments: Namespace, a: Table, b: Table, labels: TableNames, spared: Mapping[str, str]
) -> EncodedTables:
    named = chosen(arguments, a, b)
    columns = named.columns
    checked = arguments.command != "tune"  # the other commands run the checks of `feed`
    if columns and checked:  # the checks name those that one table lacks
        columns &= {*map(fold, a)} & {*map(fold, b)}
    unasked = (name for name in a if fold(name) not in (columns or ()))
    reasons = {name: spared[name] for name in unasked if name in spared}
    if arguments.period:
        reasons |= {name: DATES for name in a if fold(name) == fold(arguments.period)}
    tables = encode_quietly(a, b, columns, [*named.ignore, *reasons], labels, checked)
    tables.left_out.update(reasons)
    return tables


def read(path: str, arguments: Namespace, may_be_empty: bool = False) -> Table:
    """A file's table, read with the command line's options."""
    options = reading_options(arguments)
    tolerated = [NoRowsError] if may_be_empty else []
    with _telling_of_sheets(path), contextlib.suppress(*tolerated):
        return with_progress(f"Reading {path}", lambda: read_table(path, **options))
    return {}


@contextlib.contextmanager
def _telling_of_sheets(path: str) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", SheetWarning)
        yield
    for warning in seen:
        say(f"jmmd: {path}: {warning.message}", file=sys.stderr)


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
        for ending, part in items_of(name, values).items()
        if ending != " length"
    }
    for name, values in columns.items():
        cells = read_cells(values)
        columns[name] = cells.with_numbers(long_integers(cells)).numbers
        if (bad := np.flatnonzero(~np.isfinite(columns[name]))).size:
            row = bad[0]
            fault = "is missing" if cells.missing[row] else f"holds {listed([str(values[row])])}"
            raise ValueError(
                f"Cannot read {str(path)!r}. Row {row + 1} of column {name!r} {fault}, and "
                "every cell must be a finite number. Remove that row or column."
            )
    return np.column_stack([*columns.values()]), list(columns)


def split_table(table: Table, column: str) -> tuple[str, dict[str, np.ndarray], str]:
    """The column's own name, the places of the rows with each of its values, and a note."""
    name = column_named(table, column)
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


def samples_of(arguments: Namespace, min_rows: int) -> tuple[list[Source], list[str]]:
    """The samples of `jmmd test` or `jmmd tune`, and notes on them."""
    if (arguments.b is None) == (arguments.split is None):
        raise ValueError("Give either two files, or one file and --split COLUMN.")
    a, notes = read(arguments.a, arguments), []
    if arguments.split is not None:
        name, places, note = split_table(a, arguments.split)
        del a[name]
        notes.append(note)
        sources = [
            Source(label, arguments.a, select_rows(a, at), at + 1) for label, at in places.items()
        ]
    else:
        b = read(arguments.b, arguments, may_be_empty=arguments.command == "test")
        a, b = named_alike(a, b)
        sources = [whole(arguments.a, a), whole(arguments.b, b)]
    for source in sources:
        if 0 < (size := len(source.rows)) < min_rows:
            raise ValueError(f"{source.label} has {size} row(s); this needs at least {min_rows}.")
    return sources, notes


def whole(path: str, table: Table) -> Source:
    """A whole file as one sample."""
    return Source(path, path, table, 1 + np.arange(row_count(table)))


def named_alike(a: Table, b: Table) -> tuple[Table, Table]:
    """Both tables, with unnamed columns matched by position. A trailing separator adds none."""
    narrow, wide = sorted((a, b), key=len)
    longer = narrow and _numbered(a) and _numbered(b) and len(wide) == len(narrow) + 1
    if longer and read_cells(wide[str(len(wide))]).missing.all():
        wide.popitem()
    return _counted_like(a, b), _counted_like(b, a)


def _counted_like(table: Table, other: Table) -> Table:
    """Columns with no names count from 1, but from 0 beside those that pandas numbered."""
    names = [str(i) for i in range(len(table))]
    if _numbered(table) and other.keys() >= set(names) and str(len(table)) not in other:
        return dict(zip(names, table.values(), strict=True))
    return table


def reading_options(arguments: Namespace) -> dict[str, Any]:
    """The command line's options that `read_table` takes."""
    names = "header", "delimiter", "decimal", "encoding", "skip", "sheet"
    return {name: getattr(arguments, name) for name in names}


def _numbered(names: Iterable[str]) -> bool:
    """Whether these are the names that a file without a header gets."""
    return all(name == str(i) for i, name in enumerate(names, 1))


def split_names(texts: list[str] | None, known: Collection[str]) -> list[str]:
    """Names come separated by spaces or by commas, unless a comma is part of one."""
    pieces = ([text] if fold(text) in known else text.split(",") for text in texts or ())
    return [name for names in pieces for name in names]
