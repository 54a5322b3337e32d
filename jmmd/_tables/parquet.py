"""Tables from a Parquet file, or from a folder of its parts."""

import shutil
import urllib.parse
from pathlib import Path
from typing import IO, Any

import numpy as np

from jmmd._extras import import_extra
from jmmd._tables.frames import Table, as_columns, by_folded_name, natural_order
from jmmd._tables.layout import check_size, complaining

ArrowTable = Any  # pyarrow is optional
ParquetSchema = Any

_DAMAGED = "It is damaged, not what its suffix says, or has a type that Arrow lacks. Save it again."
_NO_PARTS = "It is a folder, and its files are not the parts of one Parquet table."
_LOGS = {"Delta Lake": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json*"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read_parquet(file: IO[bytes]) -> Table:
    """The table in one Parquet file."""
    frame, schema = _arrow_table(file, _DAMAGED)
    check_size(rows=len(frame))
    return _with_intervals(as_columns(frame), schema)


def read_parts(folder: Path) -> Table:
    """A table from a folder, as Spark writes one. Folders such as `year=2024` give columns."""
    _refuse_logs(folder)
    arrow, paths = import_extra("pyarrow", "tables"), parts_in(folder)
    frames, rows = [], 0
    check_size(size=sum(path.stat().st_size for path in paths), rows=len(paths))
    for path in sorted(paths, key=lambda path: natural_order(str(path))):
        with open(path, "rb") as file:
            frame, schema = _arrow_table(file, _NO_PARTS, rows)
        for partition in path.relative_to(folder).parent.parts:
            name, equals, value = map(urllib.parse.unquote, partition.partition("="))
            if equals and name not in frame.column_names:  # Polars writes it in the files too
                cell = arrow.scalar(None if value == _NULL_PARTITION else value, arrow.string())
                frame = frame.append_column(name, arrow.repeat(cell, len(frame)))
        frames.append(frame)
        rows += len(frame)
    check_size(rows=rows, columns=len({name for frame in frames for name in frame.column_names}))
    with complaining(_NO_PARTS):
        whole = arrow.concat_tables(frames, promote_options="permissive")
    return _with_intervals(as_columns(whole), schema)


def parts_in(folder: Path) -> list[Path]:
    """Its files at any depth, but for markers such as `_SUCCESS` and hidden ones."""
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(name[0] in "._" for name in path.relative_to(folder).parts)
    ]


def _refuse_logs(folder: Path) -> None:
    """Such tables keep the files of deleted rows, and only their logs say which those are."""
    for name, log in _LOGS.items():
        if any(folder.rglob(log)) or any(any(p.glob(log)) for p in folder.resolve().parents):
            raise ValueError(
                f"It holds files of a table in the {name} format, which can include deleted rows. "
                f"Export the live rows to Parquet with a {name} reader, and give that file."
            )


def _arrow_table(
    file: IO[bytes], complaint: str, earlier_rows: int = 0
) -> tuple[ArrowTable, ParquetSchema]:
    """Arrow's table, and Parquet's own schema. The limit on size counts `earlier_rows` too."""
    arrow, parquet = import_extra("pyarrow", "tables"), import_extra("pyarrow.parquet", "tables")
    # Arrow's threads would hold a Python file past the interpreter's end, and abort the process.
    copy = arrow.BufferOutputStream()
    shutil.copyfileobj(file, copy)
    with complaining(complaint):
        source = parquet.ParquetFile(
            copy.getvalue(),
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # nanoseconds end in the year 2262
        )
    names = by_folded_name(source.schema_arrow.names)
    check_size(rows=max(1, earlier_rows + source.metadata.num_rows), columns=len(names))
    with complaining(_DAMAGED):
        return source.read(), source.schema


def _with_intervals(table: Table, schema: ParquetSchema) -> Table:
    """The table with intervals in seconds. Arrow leaves them as months, days and milliseconds."""
    for column in schema:
        if column.converted_type == "INTERVAL" and column.path in table:
            counts = (np.frombuffer(c, "<u4") if c else [np.nan] * 3 for c in table[column.path])
            table[column.path] = np.array([*counts]) @ [30 * 864e5, 864e5, 1] / 1000
    return table
