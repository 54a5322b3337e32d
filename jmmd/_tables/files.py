"""Tables and matrices from delimited text, Parquet, JSON Lines, .xlsx and .npy files."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import os
import re
import sys
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from jmmd._tables import layout
from jmmd._tables.columns import BLANK_WORDS, EXACT, SPELLINGS, fold, read_cells
from jmmd._tables.frames import Table, as_columns, by_folded_name
from jmmd._tables.layout import NoRowsError, check_size, complaining
from jmmd._tables.parquet import read_parquet, read_parts
from jmmd._tables.workbooks import sheet_as_csv

_HEAD_LINES = 200  # the layout is judged on these
_CHUNK_CELLS, _CELL_LENGTH = 2**16, 2**27  # cells that are typed at once; letters in one cell
_PARQUET, _JSON = (".parquet", ".pq"), (".jsonl", ".ndjson")
_UNREAD = (
    ".xls .ods .numbers .json .zip .npz .tar .7z .bz2 .xz .zst .arrow .feather .pkl .pickle .pt"
)


def read_table(path: str | os.PathLike[str], sheet: str | None = None, **options: Any) -> Table:
    """Read a file into columns by name. Those of a file with no header are "1", "2", and so on.

    The suffix gives the format, and a folder holds the parts of a Parquet table. The options are
    `_read_text`'s.
    """
    if Path(path).is_dir():
        with _blaming(path):
            return read_parts(Path(path))
    with _opened(path) as (suffix, file):
        if suffix in _UNREAD.split():
            raise ValueError(
                f"Files that end in {suffix} are not read. Save it as CSV, Parquet, .jsonl, .xlsx "
                "or .npy."
            )
        if suffix == ".npy":
            array = _read_npy(file)
            if array.dtype.names:
                return as_columns({name: array.ravel()[name] for name in array.dtype.names})
            return as_columns({str(i): column for i, column in enumerate(array.T, 1)})
        if suffix in _PARQUET:
            return read_parquet(file)
        if suffix in (".xlsx", ".xlsm"):
            options = {k: v for k, v in options.items() if k not in ("encoding", "delimiter")}
            return _read_text(sheet_as_csv(file, sheet), delimiter=",", **options)
        try:
            text = io.TextIOWrapper(file, options.pop("encoding", None) or "utf-8-sig")
        except LookupError:
            raise ValueError("The --encoding is unknown. Try cp1252 or utf-16.") from None
        return _read_json(text) if suffix in _JSON else _read_text(text, **options)


def typed_cells(path: str, rows: Collection[int], **options: Any) -> Table | None:
    """The cells of some rows, counted from 0, as they stand in delimited text. Else None."""
    binary = Path(path).is_dir() or _suffix(path) in (".npy", ".xlsx", ".xlsm", *_PARQUET, *_JSON)
    return None if binary else read_table(path, as_typed=set(rows), **options)


def read_array(path: str | os.PathLike[str]) -> np.ndarray | None:
    """A .npy file of finite numbers as it is, and otherwise None."""
    if _suffix(path) != ".npy":
        return None
    with _opened(path) as (_, file):
        array = _read_npy(file)
    return array if array.dtype.kind in "biuf" and np.isfinite(array).all() else None


def _suffix(path: str | os.PathLike[str]) -> str:
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[str, IO[bytes]]]:
    """The format and the bytes."""
    suffix = _suffix(path)
    with open(path, "rb") as file, _blaming(path):
        if Path(path).suffix.lower() == ".gz":
            source, copy = gzip.GzipFile(fileobj=file), io.BytesIO()
            while copy.write(source.read(2**24)):
                check_size(size=copy.tell())
            copy.seek(0)
            yield suffix, copy
        else:
            check_size(size=0 if suffix == ".npy" else os.stat(path).st_size)
            yield suffix, file


@contextlib.contextmanager
def _blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Every complaint about a file gets its name."""
    prefix = f"Cannot read {os.fspath(path)!r}."
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{prefix} It is binary, or text in another encoding. Give its --encoding (such as "
            "cp1252 or utf-16), or save it as CSV in UTF-8, Parquet or .npy."
        ) from error
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{prefix} It is not a whole gzip file. Compress it again.") from error
    except ValueError as error:
        kind = NoRowsError if isinstance(error, NoRowsError) else ValueError
        raise kind(f"{prefix} {error}") from error


def _read_npy(file: IO[bytes]) -> np.ndarray:
    with complaining("It is not a whole .npy file, or holds pickled objects. Save numbers again."):
        array = np.lib.format.read_array(file, max_header_size=100 * layout.MAX_COLUMNS)
    if array.ndim not in (1, 2) or not array.size or array.dtype.kind == "c":
        raise (ValueError if array.size else NoRowsError)(
            f"It holds {array.dtype.name} of shape {array.shape}. Save real numbers as rows by "
            "columns, with at least one row."
        )
    return array.reshape(len(array), -1).astype(array.dtype.newbyteorder("="), copy=False)


def _read_json(lines: IO[str]) -> Table:
    rows = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            with complaining(f'Line {number} is not one JSON object, such as {{"a": 1}}. Mend it.'):
                rows.append({**json.loads(line)})
    names = dict.fromkeys(name for row in rows for name in row)
    check_size(rows=len(rows), columns=len(names))
    return as_columns({name: [row.get(name) for row in rows] for name in names})


def _read_text(
    text: IO[str],
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    skip: int | None = None,
    as_typed: Collection[int] | None = None,
) -> Table:
    """All but `as_typed` are the command line's options. That asks for some rows only, as text."""
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"--delimiter must be one character or 'tab', not {delimiter!r}.")
    if decimal not in (None, *SPELLINGS):
        raise ValueError(f"--decimal must be '.' or ',', not {decimal!r}.")
    if skip is not None and skip < 0:
        raise ValueError(f"--skip must be 0 or more, not {skip}.")
    csv.field_size_limit(_CELL_LENGTH)
    lines = itertools.islice(text, skip, None)
    head = [line.removeprefix("\ufeff") for line in itertools.islice(lines, _HEAD_LINES)]
    if head and "\0" in head[0]:
        raise UnicodeError
    delimiter = delimiter or layout.find_delimiter(head)
    names, start, sample = layout.find_header(layout.split_rows(head, delimiter), header, skip)
    by_folded_name(filter(None, names))
    decimal = decimal or layout.find_decimal(sample)
    body = itertools.chain(head[start:], lines)
    records = layout.records(body, delimiter, (skip or 0) + start, strict=True)
    records = ((line, row) for line, row in records if row != [""] or len(names) == 1)
    if as_typed is not None:
        kept = [row for i, (_, row) in enumerate(records) if i in as_typed]
        return {name: np.array([row[i] for row in kept], object) for i, name in enumerate(names)}
    return _table_of(records, names, decimal)


def _table_of(
    records: Iterator[tuple[int, list[str]]], names: list[str], decimal: str | None
) -> Table:
    """Typed columns from rows of text, each with its line. Empty ones with no name are dropped."""
    width, chunks = len(names), []
    size = _CHUNK_CELLS // width + 100
    while chunk := dict(itertools.islice(records, size)):
        for line, row in chunk.items():
            if len(row) != width:
                raise ValueError(layout.ragged(line + 1, len(row) > width, width))
        chunks.append([_typed(cells, decimal) for cells in zip(*chunk.values(), strict=True)])
        check_size(rows=(len(chunks) - 1) * size + len(chunk), columns=width)
    table, unnamed = {}, (f"unnamed {i}" for i in itertools.count(1))
    for name, pieces in zip(names, zip(*chunks, strict=True), strict=True):
        values = np.concatenate(pieces)
        last = values[-1]
        is_total = re.fullmatch("(grand )?totals?:?|sum:?", fold(str(last)))
        if is_total and (values == last).sum() == 1:
            raise ValueError(f"Its last row, marked {last!r}, seems to hold totals. Delete it.")
        if name or not read_cells(values).missing.all():
            table[name or next(unnamed)] = values
    return table


def _typed(cells: Sequence[str], decimal: str | None) -> np.ndarray:
    """Floats if every cell is missing or a number that they hold, and otherwise text."""
    cells = layout.respelled(cells, decimal) if decimal else cells
    blanked = ("nan" if cell.strip().lower() in BLANK_WORDS else cell for cell in cells)
    for spelled in (cells, blanked) if "_" not in "".join(cells) else ():  # Python reads 1_0 as 10
        with contextlib.suppress(ValueError):
            numbers = np.fromiter(map(float, spelled), float, len(cells))
            long = (cells[i] for i in np.flatnonzero(abs(numbers) >= EXACT).tolist())
            if not any(cell.strip(" -").isdigit() for cell in long):
                return numbers
    return np.array([sys.intern(cell.strip()) for cell in cells], dtype=object)
