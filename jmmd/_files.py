"""Tables and matrices from CSV, TSV, Parquet and .npy files."""

import contextlib
import csv
import glob
import gzip
import itertools
import math
import os
import re
import statistics
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jmmd._columns import MISSING, SIGNS, SPELLINGS, fold, is_spelled, read_cells, to_number
from jmmd._extras import require
from jmmd._tables import by_folded_name, counted, listed, select

MAX_BYTES = 2**31  # after decompression
MAX_CELLS = 250_000_000
MAX_COLUMNS = 10_000
_HEAD_LINES = 200  # the layout is judged on these

Table = dict[str, np.ndarray]


def read_table(
    path: str | os.PathLike[str],
    *,
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip: int | None = None,
) -> Table:
    """Read a file into columns by name. Those of a file with no header are "1", "2", and so on.

    The suffix gives the format: .npy, .parquet or .pq, and otherwise delimited text, each with or
    without .gz. The options apply to text, and None leaves the choice to the reader.

    Args:
        path: A file on this machine.
        header: Whether the first row holds the columns' names.
        delimiter: The character between cells, or "tab".
        decimal: The decimal mark, "." or ",".
        encoding: Any encoding that Python knows. The default is UTF-8.
        skip: The number of lines above the table.

    Raises:
        OSError: If the file cannot be opened.
        ValueError: If it is empty, damaged, ambiguous or too large.
    """
    with _reading(path):
        if _format(path) == ".npy":
            array = _read_npy(path)
            if array.dtype.names:
                return {name: array[name].ravel() for name in array.dtype.names}
            return {str(i): column for i, column in enumerate(array.T, 1)}
        with _staged(path) as copy, _database(copy.parent) as database:
            if _format(path) in (".parquet", ".pq"):
                return _read_parquet(database, copy)
            return _read_text(database, copy, header, delimiter, decimal, encoding, skip)


def read_matrix(path: str | os.PathLike[str], **options: Any) -> np.ndarray:
    """Read a file of finite numbers as rows by columns, with `read_table`'s options.

    A .npy file keeps its dtype.
    """
    if _format(path) == ".npy":
        with _reading(path):
            array = _read_npy(path)
        if array.dtype.kind in "biuf" and np.isfinite(array).all():
            return array
    table, columns = read_table(path, **options), []
    with _reading(path):
        for name, values in table.items():
            columns.append(read_cells(values).numbers)
            if (bad := np.flatnonzero(~np.isfinite(columns[-1]))).size:
                cell = str(values[bad[0]])
                found = "is missing" if fold(cell) in MISSING else f"holds {listed([cell])}"
                raise ValueError(
                    f"Row {bad[0] + 1} of column {name!r} {found}, and every cell must be a finite "
                    "number. Remove that row or column."
                )
    return np.column_stack(columns)


def split_table(table: Mapping[str, np.ndarray], column: str) -> tuple[Table, Table, str]:
    """The rows with each of a column's two values, without that column, and a note on the split."""
    names = by_folded_name(table)
    name = names[select(names, column).pop()]
    cells = read_cells(np.asarray(table[name])).as_text()
    if len(cells.words) != 2:
        raise ValueError(
            f"Column {name!r} has {counted(len(cells.words), 'value')} ({listed(cells.words, 5)}). "
            "Split by a column with exactly two, or save the two groups as two files."
        )
    if len(table) == 1:
        raise ValueError(f"Column {name!r} is the only one, so a split leaves nothing to compare.")
    a, b = (
        {
            key: np.asarray(values)[cells.codes == code]
            for key, values in table.items()
            if key != name
        }
        for code in (0, 1)
    )
    note = (
        f"Split by {name!r}: {counted(cells.counts[0], 'row')} with {cells.words[0]!r} against "
        f"{cells.counts[1]:,} with {cells.words[1]!r}."
    )
    if dropped := cells.missing.sum():
        note += f" Dropped {counted(dropped, 'row')} where it is missing."
    return a, b, note


def _format(path: str | os.PathLike[str]) -> str:
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the file's name on every complaint about its content."""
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
    except csv.Error as error:
        raise ValueError(f"{prefix} A cell is too long. Look for an unclosed quote.") from error
    except ValueError as error:
        raise ValueError(f"{prefix} {error}") from error


def _check_size(*, size: int = 0, rows: int = 1, columns: int = 1) -> None:
    if size > MAX_BYTES or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise ValueError(
            f"It is too large: the limits are {MAX_BYTES / 2**30:g} GiB uncompressed, "
            f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. Take a random sample of its rows, "
            "or save it as a plain .npy file."
        )
    if not rows or not columns:
        raise ValueError("It has no rows of data. Check the export that wrote it.")


@contextlib.contextmanager
def _staged(path: str | os.PathLike[str]) -> Iterator[Path]:
    """An uncompressed copy under our own name, which DuckDB cannot take for a pattern or a URL."""
    _check_size(size=os.stat(path).st_size)
    opener = gzip.open if Path(path).suffix.lower() == ".gz" else open
    with tempfile.TemporaryDirectory(prefix="jmmd-") as folder:
        copy = Path(folder, "data")
        with opener(path, "rb") as source, open(copy, "wb") as target:
            while chunk := source.read(2**24):
                _check_size(size=target.tell() + len(chunk))
                target.write(chunk)
        yield copy


@contextlib.contextmanager
def _database(folder: Path) -> Iterator[Any]:
    """A DuckDB connection that can reach this folder and nothing else."""
    duckdb = require("duckdb", "tables")
    config = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "temp_directory": str(folder / "spill"),
    }
    with duckdb.connect(config=config) as database:
        database.execute("SET allowed_directories = ?", [[str(folder)]])
        database.execute("SET enable_external_access = false; SET enable_progress_bar = false")
        try:
            yield database
        except duckdb.Error as error:
            raise ValueError(_explain(str(error).replace(str(folder / "data"), "it"))) from error
        except RuntimeError as error:  # DuckDB's answer to Ctrl-C
            if "interrupted" in str(error):
                raise KeyboardInterrupt from None
            raise


def _explain(message: str) -> str:
    line = re.search(r"CSV Error on Line: (\d+)", message)
    widths = re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message)
    if line and widths:
        return _ragged(int(line[1]), int(widths[2]) > int(widths[1]), int(widths[1]))
    if line:
        return f"Line {line[1]} has a stray or unclosed quote, or is over 2 MB long. Mend it."
    return (
        f"It is damaged, or not what its suffix says: {message.splitlines()[0]!r}. Save it again."
    )


def _ragged(line: int, more: bool, width: int) -> str:
    return (
        f"Line {line} has {'more' if more else 'fewer'} cells than the {width} of most lines. Mend "
        "or delete it, pass --skip for lines above the header, or give the --delimiter."
    )


def _read_npy(path: str | os.PathLike[str]) -> np.ndarray:
    compressed = Path(path).suffix.lower() == ".gz"
    with _staged(path) if compressed else contextlib.nullcontext(Path(path)) as source:
        try:  # mapping checks the header's shape against the file's size before allocating
            array = np.array(np.lib.format.open_memmap(source, mode="r"))
        except ValueError as error:
            raise ValueError(
                "It is not a whole .npy file, or holds pickled objects, which are never loaded. "
                "Save an array of numbers with numpy.save."
            ) from error
    if array.ndim not in (1, 2) or not array.size or array.dtype.kind == "c":
        raise ValueError(
            f"It holds {array.dtype.name} of shape {array.shape}. Save real numbers as rows by "
            "columns, with at least one row."
        )
    return array.reshape(len(array), -1).astype(array.dtype.newbyteorder("="), copy=False)


def _fetch(relation: Any, names: list[str], expressions: list[str]) -> Table:
    """Plain arrays, with NaN, NaT or "" for null. Only our own names appear in the SQL."""
    result = relation.select(", ".join(f"{e} AS v{i}" for i, e in enumerate(expressions)))
    nulls: dict[str, Any] = {"f": np.nan, "M": np.datetime64("NaT", "us"), "O": ""}
    return {
        name: np.ma.filled(values, nulls[values.dtype.kind])
        for name, values in zip(names, result.fetchnumpy().values(), strict=True)
    }


def _read_parquet(database: Any, path: Path) -> Table:
    relation = database.read_parquet(glob.escape(str(path)), hive_partitioning=False)
    _check_size(rows=relation.shape[0], columns=len(relation.columns))
    expressions = []
    for i, kind in enumerate(relation.types, 1):
        if re.fullmatch(r"\w*int|u?integer|float|double|decimal|boolean", kind.id):
            expressions.append(f"#{i}::DOUBLE")
        elif kind.id == "date" or kind.id.startswith("timestamp"):
            expressions.append(f"make_timestamp(epoch_us(#{i}))")
        elif kind.id == "interval":
            expressions.append(f"epoch(#{i})")
        else:
            expressions.append(f"#{i}::VARCHAR")
    return _fetch(relation, relation.columns, expressions)


def _read_text(
    database: Any,
    path: Path,
    header: bool | None,
    delimiter: str | None,
    decimal: str | None,
    encoding: str | None,
    skip: int | None,
) -> Table:
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"--delimiter must be one character or 'tab', not {delimiter!r}.")
    if decimal not in (None, *SPELLINGS):
        raise ValueError(f"--decimal must be '.' or ',', not {decimal!r}.")
    if skip is not None and skip < 0:
        raise ValueError(f"--skip must be 0 or more, not {skip}.")
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise ValueError(f"--encoding {encoding!r} is unknown. Try cp1252 or utf-16.") from None

    body = path.with_name("body")
    with open(path, encoding=encoding or "utf-8") as source:
        lines = itertools.islice(source, skip, None)
        head = [line.removeprefix("\ufeff") for line in itertools.islice(lines, _HEAD_LINES)]
        if head and "\0" in head[0]:
            raise UnicodeError
        delimiter = delimiter or _find_delimiter(head)
        rows = _rows(head, delimiter)
        names, start, sample = _find_header(rows, header, skip)
        decimal = decimal or _find_decimal(sample)
        # Lines above the data are blanked and not removed, so that errors give true line numbers.
        with open(body, "w", encoding="utf-8", newline="\n") as target:
            target.write("\n" * ((skip or 0) + start))
            rest = itertools.chain(head[start:], lines)
            target.writelines("\n" if line.isspace() else line for line in rest)

    table = _read_body(database, body, len(names), delimiter, decimal)
    named: Table = {}
    unnamed = (f"unnamed {i}" for i in itertools.count(1))
    by_folded_name(filter(None, names))
    for name, values in zip(names, table.values(), strict=True):
        if name or not read_cells(values).missing.all():
            named[name or next(unnamed)] = values
    _refuse_totals(named)
    return named


def _read_body(database: Any, path: Path, width: int, delimiter: str, decimal: str | None) -> Table:
    """Columns as floats where every cell is a number or missing, and otherwise as text.

    DuckDB's own detection is off, since it can drop the lines above a ragged one in silence.
    """
    names = [f"c{i}" for i in range(width)]
    cell = "COLUMNS(*)"
    if decimal:
        plain = "translate(x, '., ''', '.')" if decimal == "." else "translate(x, ',. ''', '.')"
        spelling = SPELLINGS[decimal].replace("'", "''")
        database.execute(
            f"CREATE MACRO bare(x) AS trim(replace(replace(x, chr(160), ' '), chr(8239), ' '), "
            f"'{SIGNS}'); CREATE MACRO plain(x) AS {plain}; CREATE MACRO respelled(x) AS "
            f"if(regexp_full_match(bare(x), '{spelling}'), plain(bare(x)), x)"
        )
        cell = "respelled(COLUMNS(*))"
    # In a file of one column, a quoted "" is a missing cell, where a bare line is a blank row.
    filled = "trim(concat(*COLUMNS(*))) <> ''" if width > 1 else "c0 IS NOT NULL"
    database.execute(
        f"CREATE TABLE cells AS SELECT {cell} FROM read_csv(?, columns = ?, delim = ?, "
        "auto_detect = false, header = false, quote = '\"', escape = '\"', compression = 'none', "
        f"allow_quoted_nulls = false, hive_partitioning = false) WHERE {filled}",
        [glob.escape(str(path)), dict.fromkeys(names, "VARCHAR"), delimiter],
    )
    relation = database.table("cells")
    _check_size(rows=relation.shape[0], columns=width)
    missing = ", ".join(f"'{word}'" for word in sorted(MISSING))
    database.execute(
        "CREATE MACRO is_text(x) AS contains(x, '_') OR "
        f"(try_cast(x AS DOUBLE) IS NULL AND lower(trim(x)) NOT IN ({missing}))"
    )
    has_text = database.sql("SELECT bool_or(is_text(COLUMNS(*))) FROM cells").fetchall()[0]
    expressions = [
        f"trim({name})" if text else f"try_cast({name} AS DOUBLE)"
        for name, text in zip(names, has_text, strict=True)
    ]
    return _fetch(relation, names, expressions)


def _rows(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """The rows that are not blank, by the index of the line on which they start."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    rows, start = {}, 0
    for row in reader:
        if "".join(row).strip():
            rows[start] = [cell.strip() for cell in row]
        start = reader.line_num
    return rows


def _usual_width(rows: dict[int, list[str]]) -> int:
    return max(statistics.multimode(map(len, rows.values())), default=0)


def _is_number(cell: str) -> bool:
    word = fold(cell)
    return not math.isnan(to_number(word)) or any(is_spelled(word, mark) for mark in SPELLINGS)


def _is_text(cell: str) -> bool:
    return fold(cell) not in MISSING and not _is_number(cell)


def _find_delimiter(lines: list[str]) -> str:
    """The one that splits most lines alike. Commas come last, as they may be decimal marks."""

    def agreeing(delimiter: str) -> int:
        rows = _rows(lines, delimiter)
        width = _usual_width(rows)
        return sum(len(row) == width > 1 for row in rows.values())

    if agreeing(best := max("\t;|,", key=agreeing)):
        return best
    last = next((line.split() for line in reversed(lines) if not line.isspace()), [])
    return " " if len(last) > 1 and all(map(_is_number, last)) else ","


def _find_header(
    rows: dict[int, list[str]], header: bool | None, skip: int | None
) -> tuple[list[str], int, list[list[str]]]:
    """The columns' names, the line where the data starts, and the first rows of data."""
    width = _usual_width(rows)
    _check_size(rows=len(rows), columns=width)
    starts = list(rows)
    if skip is None and header is not False:
        # Titles fill few cells. They are passed over only if a header follows them.
        used = sum(map(any, zip(*(row for row in rows.values() if len(row) == width), strict=True)))
        full = [
            i
            for i, row in rows.items()
            if sum(map(bool, row)) > max(1, used // 2) or (len(row) == width == 2 and row[1])
        ]
        if full and not any(map(_is_number, rows[full[0]])):
            starts = starts[starts.index(full[0]) :]
    first = rows[starts[0]]
    below = [rows[i] for i in starts[1:] if len(rows[i]) == width]
    if len(first) != width:
        raise ValueError(_ragged((skip or 0) + starts[0] + 1, len(first) > width, width))
    columns = [[row[i] for row in below[:50]] for i in range(width)]
    numeric = [i for i, c in enumerate(columns) if sum(map(_is_number, c)) > sum(map(_is_text, c))]
    if header is None:
        header = _is_header(first, columns, numeric)
        if header and 2 * sum(bool(first[i]) for i in numeric) < len(numeric):
            line = (skip or 0) + starts[0] + 1
            raise ValueError(
                f"Line {line} names few of the columns. If it is a title, pass --skip {line}; if "
                "it is the header, pass --header."
            )
    if not header:
        return [str(i + 1) for i in range(width)], starts[0], [first, *below]
    _check_size(rows=len(starts) - 1)
    worded = [below[0][i] for i in numeric if _is_text(below[0][i]) and not _recurs(columns[i])]
    if numeric and not "".join(below[0]).strip("-"):  # dashes, for "no unit" or as a rule
        worded = below[0]
    if len(worded) > max(1, len(numeric) // 2) and skip is None:
        raise ValueError(
            f"Line {starts[1] + 1} has text above columns of numbers ({listed(worded, 3)}). If it "
            f"holds the names, pass --skip {starts[1]}; if units, delete it; if data, pass "
            f"--skip {starts[0]}."
        )
    return first, starts[1], below


def _recurs(cells: list[str]) -> bool:
    return cells[0] in cells[1:]


def _is_header(first: list[str], columns: list[list[str]], numeric: list[int]) -> bool:
    if not numeric:
        repeats = (_recurs([cell, *column]) for cell, column in zip(first, columns, strict=True))
        return any(map(_is_text, first)) and not all(repeats)
    unclear = ValueError(
        f"Its first row ({listed(first, 4)}) may be names or data. Pass --header or --no-header."
    )
    if texts := sum(_is_text(first[i]) and not _recurs([first[i], *columns[i]]) for i in numeric):
        if texts <= sum(_is_number(first[i]) for i in numeric):
            raise unclear
        return True
    # Names can be consecutive numbers too: years, or the 0, 1, 2 that pandas writes.
    named = [i for i in numeric if first[i]]
    if len(named) < 2 or not all(re.fullmatch("[0-9]{1,5}", first[i]) for i in named):
        return False
    if (np.diff([int(first[i]) for i in named]) != 1).any():
        return False
    if all(re.search("[.,]", "".join(columns[i])) for i in named):
        return True
    if len(named) > 2 and first[named[0]] != "1":
        raise unclear
    return False


def _find_decimal(rows: list[list[str]]) -> str | None:
    """The decimal mark, or None if the numbers need no respelling."""
    readings: dict[tuple[bool, bool], str] = {}
    for column in zip(*rows[: max(20, 50_000 // len(rows[0]))] if rows else (), strict=True):
        if sum(map(_is_number, column)) > sum(map(_is_text, column)):
            for word in map(fold, column):
                reading = is_spelled(word, "."), is_spelled(word, ",")
                # Prefer an example that needs respelling.
                if any(reading) and (reading not in readings or math.isnan(to_number(word))):
                    readings[reading] = word
    odd = [word for word in readings.values() if math.isnan(to_number(word))]
    point, comma = (True, False) in readings, (False, True) in readings
    if not odd:
        return None
    if point != comma:
        return "." if point else ","
    if not point and "," not in odd[0]:
        return "."
    raise ValueError(
        f"Its decimal mark is unclear, with numbers like {listed(readings.values())}. Pass "
        "--decimal . or --decimal ,"
    )


def _refuse_totals(table: Table) -> None:
    for values in table.values():
        last = values[-1]
        is_total = isinstance(last, str) and re.fullmatch("(grand )?totals?:?|sum:?", fold(last))
        if is_total and (values == last).sum() == 1:
            raise ValueError(f"Its last row, marked {last!r}, seems to hold totals. Delete it.")
