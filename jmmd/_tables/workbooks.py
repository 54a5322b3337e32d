"""A sheet of a workbook as CSV, since it can have the same titles and gaps."""

import csv
import io
import warnings
import zipfile
from collections.abc import Sequence
from typing import IO

from jmmd._extras import import_extra
from jmmd._tables.columns import fold
from jmmd._tables.layout import check_size, complaining
from jmmd._text import listed

Sheets = dict[str, list[list[object]]]
_STRICT = b"http://purl.oclc.org/ooxml/"
_MOST_CELLS = 0.9  # of a workbook's; a sheet with more is its table, and the others are notes


class SheetWarning(UserWarning):
    """A workbook has sheets that were not read."""


def sheet_as_csv(file: IO[bytes], wanted: str | None) -> IO[str]:
    """The `wanted` sheet, or else the one that holds the table, as delimited text."""
    rows, text = _chosen(_sheets(file), wanted), io.StringIO(newline=None)
    width = max(map(len, rows), default=0)
    check_size(rows=len(rows), columns=width)
    # With four decimals a typed 1.234 stays that, whatever mark the numbers kept as text have.
    rows = [[f"{c:.4f}" if type(c) is float and c == round(c, 3) else c for c in r] for r in rows]
    csv.writer(text).writerows([*row, *[None] * (width - len(row))] if row else [] for row in rows)
    text.seek(0)
    return text


def _sheets(file: IO[bytes]) -> Sheets:
    """The rows of each visible tab, in order. A chart or an empty tab has none."""
    openpyxl = import_extra("openpyxl", "tables")
    damaged = "It is damaged, or no workbook. Save it as CSV."
    with (
        complaining(damaged),
        zipfile.ZipFile(file) as archive,
        archive.open("_rels/.rels") as links,
    ):
        strict = _STRICT in links.read(2**16)
    if strict:
        raise ValueError("It is a Strict Open XML workbook. Save it as a usual one, or as CSV.")
    with complaining(damaged), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and the like
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets: Sheets = {
            name: [] for name in book.sheetnames if book[name].sheet_state == "visible"
        }
        for sheet in (sheet for sheet in book.worksheets if sheet.title in sheets):
            sheet.reset_dimensions()  # some programs store wrong ones
            sheets[sheet.title] = list(map(_trimmed, sheet.values))
    return sheets


def _trimmed(row: Sequence[object]) -> list[object]:
    """The row without the empty cells at its end, which a format alone can put there."""
    return list(row[: max((i + 1 for i, cell in enumerate(row) if cell is not None), default=0)])


def _chosen(sheets: Sheets, wanted: str | None) -> list[list[object]]:
    if wanted is not None:
        places = {str(i): name for i, name in enumerate(sheets, 1)}
        if (name := (places | {fold(name): name for name in sheets}).get(fold(wanted))) is None:
            raise ValueError(f"It has no sheet {wanted!r}. Give --sheet one of {listed(sheets)}.")
        return sheets[name]
    sizes = {name: sum(map(len, rows)) for name, rows in sheets.items() if any(rows)}
    check_size(rows=len(sizes))
    largest = max(sizes, key=sizes.__getitem__)
    if sizes[largest] < _MOST_CELLS * sum(sizes.values()):
        raise ValueError(
            f"It has {len(sizes)} sheets with cells: {listed(sizes)}. Pass --sheet NAME."
        )
    if len(sizes) > 1:
        text = f"Read the sheet {largest!r}, which has most of the cells. --sheet chooses another."
        warnings.warn(text, SheetWarning, stacklevel=2)
    return sheets[largest]
