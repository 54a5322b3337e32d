"""Tables from a Parquet file, or from a folder of its parts."""

import shutil
from pathlib import Path
from typing import IO, Any

import numpy as np

from jmmd._extras import require
from jmmd._tables.frames import Table, as_columns, by_folded_name
from jmmd._tables.layout import check_size, complaining

_DAMAGED = "It is damaged, not what its suffix says, or has a type that Arrow lacks. Save it again."


def read_parquet(file: IO[bytes]) -> Table:
    arrow, parquet = require("pyarrow", "tables"), require("pyarrow.parquet", "tables")
    # Arrow's threads would hold a Python file past the interpreter's end, and abort the process.
    shutil.copyfileobj(file, copy := arrow.BufferOutputStream())
    with complaining(_DAMAGED):
        source = parquet.ParquetFile(copy.getvalue(), page_checksum_verification=True)
    names = by_folded_name(source.schema_arrow.names)
    check_size(rows=source.metadata.num_rows, columns=len(names))
    with complaining(_DAMAGED):
        frame = source.read()
    return _with_intervals(as_columns(frame), source.schema)


def read_parts(folder: Path) -> Table:
    """As Spark and others write one table. Folders such as `year=2024` give columns."""
    arrow, datasets = require("pyarrow", "tables"), require("pyarrow.dataset", "tables")
    paths = parts_in(folder)
    check_size(size=sum(path.stat().st_size for path in paths))
    options = {
        "format": datasets.ParquetFileFormat(page_checksum_verification=True),
        "filesystem": require("pyarrow.fs", "tables").LocalFileSystem(),
        "partitioning": "hive",
        "partition_base_dir": str(folder.absolute()),
    }
    with complaining("It is a folder, and its files are not the parts of one Parquet table."):
        found = datasets.dataset(names := [str(path.absolute()) for path in paths], **options)
        parts = list(found.get_fragments())
        # Left to itself, Arrow would drop the columns that the first part lacks.
        schemas = [found.schema, *(part.physical_schema for part in parts)]
        found = datasets.dataset(
            names, arrow.unify_schemas(schemas, promote_options="permissive"), **options
        )
        rows = found.count_rows()
    check_size(rows=rows, columns=len(by_folded_name(found.schema.names)))
    with complaining(_DAMAGED):
        frame = found.to_table()
    return _with_intervals(as_columns(frame), parts[0].metadata.schema)


def parts_in(folder: Path) -> list[Path]:
    """Its files at any depth, but for markers such as `_SUCCESS` and hidden ones."""
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(name[0] in "._" for name in path.relative_to(folder).parts)
    ]
    if not paths:
        raise ValueError("It is a folder with no Parquet files. Give a file.")
    return paths


def _with_intervals(table: Table, schema: Any) -> Table:
    """In seconds. Arrow leaves them as months, days and milliseconds."""
    for column in schema:
        if column.converted_type == "INTERVAL" and column.path in table:
            counts = (np.frombuffer(c, "<u4") if c else [np.nan] * 3 for c in table[column.path])
            table[column.path] = np.array([*counts]) @ [2592e6, 864e5, 1] / 1000
    return table
