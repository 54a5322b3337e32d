"""The shape of a delimited file, judged from its first lines, and the limits on any file."""

import contextlib
import csv
import math
import re
import statistics
from collections.abc import Iterable, Iterator

import numpy as np

from jmmd._tables.columns import BLANK_WORDS, SIGNS, SPELLINGS, fold, is_spelled, to_number
from jmmd._text import listed

MAX_BYTES = 2**31  # after decompression
MAX_CELLS = 250_000_000
MAX_COLUMNS = 10_000
# Between tabs, quotes are often left as they are: this is a cell like "big" box.
_OPENS_WITH_QUOTE = re.compile(r'(?<![^\t])"[^"\t]+"[^"\t\r\n][^\t\r\n]*')


class NoRowsError(ValueError):
    """A table that is sound, and empty."""


def check_size(*, size: int = 0, rows: int = 1, columns: int = 1) -> None:
    """Refuse a file that is past a limit, or that has no rows."""
    if size > MAX_BYTES or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise ValueError(
            f"It is too large: the limits are {MAX_BYTES / 2**30:g} GiB uncompressed, "
            f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. Take a random sample of its rows, "
            "or save it as a plain .npy file."
        )
    if not rows or not columns:
        raise NoRowsError("It has no rows of data. Check the export that wrote it.")


def ragged(line: int, more: bool, width: int) -> str:
    """The complaint about a line with the wrong number of cells."""
    return (
        f"Line {line} has {'more' if more else 'fewer'} cells than the {width} of most lines. Mend "
        "or delete it, pass --skip for lines above the header, or give the --delimiter."
    )


def respelled(cells: Iterable[str], decimal: str) -> list[str]:
    """The cells with a point for this decimal mark, and no marks between thousands."""
    number = re.compile(rf"([-(]?[{SIGNS}]*)({SPELLINGS[decimal]})(?P<end>[{SIGNS}]*[-)]?)")
    marks = str.maketrans({" ": "", "'": "", ".": "", ",": ""} | {decimal: "."})
    return [
        f"{match[1]}{match[2].translate(marks)}{match['end']}" if match else cell
        for cell in cells
        for match in [number.fullmatch(" ".join(cell.split()))]
    ]


def records(
    lines: Iterable[str], delimiter: str, start: int = 0, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the index of the line on which it starts."""
    mark = re.escape(delimiter)  # the reader takes spaces before a quoted cell, but none after
    padding = re.compile(rf'(?<!")("(?:"")*|(?<![^ {mark}])"") +(?={mark}|$)')
    lines = (
        padding.sub(r"\1", line) if '" ' in line and delimiter != " " else line for line in lines
    )
    if delimiter == "\t":
        lines = (_OPENS_WITH_QUOTE.sub(_quoted, line) if '"' in line else line for line in lines)
    lines = ("\n" if line.isspace() else line for line in lines)
    spaces, offset = delimiter != " ", start
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaces, strict=strict)
    try:
        for row in reader:
            # In a file of one column, a quoted "" is a missing cell.
            if any(map(str.strip, row)) or (strict and row == [""]):
                yield start, row
            start = offset + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"Line {start + 1} has a stray or unclosed quote, or too long a cell. Mend it."
        ) from error


def _quoted(cell: re.Match[str]) -> str:
    return '"' + cell[0].replace('"', '""') + '"'


def split_rows(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """The cells of each row that is not blank, by the line on which it starts."""
    return {start: [cell.strip() for cell in row] for start, row in records(lines, delimiter)}


def _usual_width(rows: dict[int, list[str]]) -> int:
    return max(statistics.multimode(map(len, rows.values())), default=0)


def _is_number(cell: str) -> bool:
    word = fold(cell)
    return not math.isnan(to_number(word)) or any(is_spelled(word, mark) for mark in SPELLINGS)


def is_text(cell: str) -> bool:
    """Whether a cell is neither blank nor a number."""
    return fold(cell) not in BLANK_WORDS and not _is_number(cell)


def find_delimiter(lines: list[str]) -> str:
    """The one that splits most lines alike. Commas come last, as they may be decimal marks."""

    def agreeing(delimiter: str) -> int:
        rows = split_rows(lines, delimiter)
        width = _usual_width(rows)
        return sum(len(row) == width > 1 for row in rows.values())

    if agreeing(best := max("\t;|,", key=agreeing)):
        return best
    last = next((line.split() for line in reversed(lines) if not line.isspace()), [])
    return " " if len(last) > 1 and all(map(_is_number, last)) else ","


def find_header(
    rows: dict[int, list[str]], header: bool | None, skip: int | None
) -> tuple[list[str], int, list[list[str]]]:
    """The columns' names, the line where the data starts, and the first rows of data."""
    width = _usual_width(rows)
    check_size(rows=len(rows), columns=width)
    starts = _below_titles(rows, width) if skip is None and header is not False else list(rows)
    first = rows[starts[0]]
    below = [rows[i] for i in starts[1:] if len(rows[i]) == width]
    if len(first) != width:
        raise ValueError(ragged((skip or 0) + starts[0] + 1, len(first) > width, width))
    columns = [[row[i] for row in below[:50]] for i in range(width)]
    numeric = [i for i, c in enumerate(columns) if sum(map(_is_number, c)) > sum(map(is_text, c))]
    if numeric == [0] and not first[0]:  # only the index that pandas writes
        numeric = []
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
    check_size(rows=len(starts) - 1)
    worded = [below[0][i] for i in numeric if is_text(below[0][i]) and not _recurs(columns[i])]
    if numeric and not "".join(below[0]).strip("-"):  # dashes, for "no unit" or as a rule
        worded = below[0]
    if len(worded) > max(1, len(numeric) // 2) and skip is None:
        raise ValueError(
            f"Line {starts[1] + 1} has text above columns of numbers ({listed(worded, 3)}). If it "
            f"holds the names, pass --skip {starts[1]}; if units, delete it; if data, pass "
            f"--skip {starts[0]}."
        )
    return first, starts[1], below


def _below_titles(rows: dict[int, list[str]], width: int) -> list[int]:
    """The rows' lines without those of titles, which fill few cells and come before a header."""
    used = sum(map(any, zip(*(row for row in rows.values() if len(row) == width), strict=True)))
    for place, row in enumerate(rows.values()):
        if sum(map(bool, row)) > max(1, used // 2) or (len(row) == width == 2 and row[1]):
            return list(rows) if any(map(_is_number, row)) else list(rows)[place:]
    return list(rows)


def _recurs(cells: list[str]) -> bool:
    return cells[0] in cells[1:]


def _is_header(first: list[str], columns: list[list[str]], numeric: list[int]) -> bool:
    if not numeric:
        repeats = (_recurs([cell, *column]) for cell, column in zip(first, columns, strict=True))
        return any(map(is_text, first)) and not all(repeats)
    unclear = ValueError(
        f"Its first row ({listed(first, 4)}) may be names or data. Pass --header or --no-header."
    )
    if texts := sum(is_text(first[i]) and not _recurs([first[i], *columns[i]]) for i in numeric):
        if texts <= sum(_is_number(first[i]) for i in numeric):
            raise unclear
        return True
    # Names can be evenly spaced numbers too: years, wavelengths, or the 0, 1, 2 that pandas writes.
    named = [i for i in numeric if first[i]]
    if len(named) < 2 or not all(re.fullmatch("[0-9]{1,5}", first[i]) for i in named):
        return False
    steps = np.diff([int(first[i]) for i in named])
    if (steps != (steps[0] if len(named) > 2 and steps[0] else 1)).any():
        return False
    if all(re.search("[.,]", "".join(columns[i])) for i in named):
        return True
    if len(named) > 2 and steps[0] == 1 and first[named[0]] != "1":
        raise unclear
    return False


def find_decimal(rows: list[list[str]]) -> str | None:
    """The decimal mark, or None if the numbers need no respelling."""
    examples: dict[tuple[bool, bool], str] = {}  # by whether a point fits, and whether a comma does
    for column in zip(*rows[: max(20, 50_000 // len(rows[0]))] if rows else (), strict=True):
        if sum(map(_is_number, column)) > sum(map(is_text, column)):
            for word in map(fold, column):
                fits = is_spelled(word, "."), is_spelled(word, ",")
                # Prefer an example that needs respelling.
                if any(fits) and (fits not in examples or math.isnan(to_number(word))):
                    examples[fits] = word
    odd = [word for word in examples.values() if math.isnan(to_number(word))]
    point, comma = (True, False) in examples, (False, True) in examples
    if not odd:
        return None
    if point != comma:
        return "." if point else ","
    if not point and "," not in odd[0]:
        return "."
    raise ValueError(
        f"Its decimal mark is unclear, with numbers like {listed(examples.values())}. Pass "
        "--decimal . or --decimal ,"
    )


@contextlib.contextmanager
def complaining(complaint: str) -> Iterator[None]:
    """Readers raise errors of any class on a damaged file."""
    try:
        yield
    except Exception as error:
        reason = str(error).partition("\n")[0][:200] or type(error).__name__
        raise ValueError(f"{complaint} (The reader says {reason!r}.)") from error
