"""Any table as arrays by name. Files come this way too, so that types are converted once."""

import json
import re
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from jmmd._extras import import_extra
from jmmd._tables.columns import EXACT, fold, is_numeric
from jmmd._text import listed

DataFrame = Any  # of pandas, Polars or Arrow, or a dict of columns
ColumnLike = Any  # one column of any of those
Table = dict[str, np.ndarray]  # a column of equally long vectors has more dimensions
# NumPy's name for a period of pandas, where they differ. Five business days make a week.
_PERIODS = {"A": "Y", "Q": "3M", "B": "2016m", "H": "h", "T": "m", "min": "m", "S": "s", "L": "ms"}


def as_columns(table: DataFrame, which: str = "the table") -> Table:
    """A frame or a dict as checked arrays by name. Errors call it `which`."""
    if isinstance(table, Mapping):
        pairs = [(str(name), values) for name, values in table.items()]
    else:
        narwhals = import_extra("narwhals", "tables")
        if type(table).__name__ == "RecordBatch":
            table = import_extra("pyarrow", "tables").table(table)
        table = _with_index(table) if hasattr(table, "reset_index") else table
        frame = narwhals.from_native(table, eager_only=True, pass_through=True)
        if not isinstance(frame, narwhals.DataFrame):
            raise TypeError(
                f"{which.capitalize()} is a {type(table).__name__}. Pass a pandas, Polars or Arrow "
                "table (collect a lazy one first), or a dict of columns."
            )
        periods = _periods(table) if frame.implementation.is_pyarrow() else {}
        pairs = []
        for name in frame.columns:
            values = periods[name] if name in periods else _cells(frame.get_column(name), narwhals)
            pairs.append((str(name), values))
    by_folded_name(name for name, _ in pairs)  # which refuses names that clash
    columns = {name: as_cells(values) for name, values in pairs}
    for name, values in columns.items():
        if not values.ndim or len(values) != len(columns[pairs[0][0]]):
            raise ValueError(
                f"Column {name!r} of {which} has shape {values.shape}. Columns must be sequences "
                "of cells, and equally long."
            )
        if values.dtype.name.startswith("void") and not values.dtype.names:
            raise ValueError(
                f"Column {name!r} holds raw bytes, which is how NumPy saves bfloat16. Convert the "
                "array with astype('float32'), and save it again."
            )
    if not pairs or not len(columns[pairs[0][0]]):
        raise ValueError(f"{which.capitalize()} has no rows. Check the export or filter behind it.")
    return columns


def as_cells(values: ColumnLike) -> np.ndarray:
    """Typed if all the cells share a type of float or a shape of vector, and otherwise objects."""
    if hasattr(values, "to_pylist"):  # Arrow's own conversion fills a dictionary's nulls
        values = values.to_pylist() if values.null_count else np.asarray(values)
    if np.ma.isMaskedArray(values):
        values = values.tolist()
    if not isinstance(values, list | tuple):
        values = np.asarray(values)
        if values.dtype != object or not values.ndim:
            return values
    kinds = set(map(type, values))
    if (real := kinds - {type(None)}) in ({np.float32}, {np.float16}):
        return np.array(values, dtype=real.pop())
    if real <= {float, int, bool} and not any(type(v) is int and abs(v) >= EXACT for v in values):
        return np.array(values, dtype=float)
    vectors = kinds == {np.ndarray} and len({(v.shape, v.dtype) for v in values}) == 1
    if vectors and is_numeric(values[0].dtype):
        return np.stack(list(values))
    return np.fromiter(values, object, len(values))


def select_rows(table: Table, rows: np.ndarray) -> Table:
    """The table with only these rows."""
    return {name: cells[rows] for name, cells in table.items()}


def row_count(table: Table) -> int:
    """The number of rows, which is 0 for a table with no columns."""
    return len(next(iter(table.values()), ()))


def stacked_cells(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Two columns end to end, in a type that holds both."""
    return np.concatenate([a, b]) if a.dtype == b.dtype else as_cells([*a, *b])


def _with_index(frame: DataFrame) -> DataFrame:
    """A pandas frame with its named index as columns, as its Parquet file has it."""
    taken = {fold(str(name)) for name in getattr(frame, "columns", ())}
    named = [n for n in frame.index.names if n is not None and fold(str(n)) not in taken]
    return frame.reset_index(named) if named and taken else frame


def _periods(table: DataFrame) -> dict[str, np.ndarray]:
    """The columns of an Arrow table that pandas stored as counts of periods, as dates."""
    by_name = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        metadata = field.metadata or {}  # which has the type's name unless pandas has registered it
        if getattr(field.type, "extension_name", None) == "pandas.period":
            frequency, column = field.type.freq, column.combine_chunks().storage
        elif metadata.get(b"ARROW:extension:name") == b"pandas.period":
            frequency = json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
        else:
            continue
        unit = frequency.lstrip("0123456789").partition("-")[0]
        counts = np.asarray(column.fill_null(np.iinfo(np.int64).min))  # which is NaT
        dates = counts.astype(f"M8[{_PERIODS.get(unit, unit)}]").astype("M8[us]")
        days_late = 10 if unit == "W" else 0  # week 1 of pandas starts on the Monday before 1970
        by_name[field.name] = dates - np.timedelta64(days_late, "D")
    return by_name


def _cells(series: ColumnLike, narwhals: ModuleType) -> ColumnLike:
    """NumPy's form where it loses nothing, and otherwise Python's."""
    dtype, nulls = series.dtype, series.is_null().to_numpy()
    if dtype == narwhals.Time and series.implementation.is_pyarrow():  # Python has no nanoseconds
        return series.cast(narwhals.String).to_list()
    if dtype.is_float() or dtype in (narwhals.Date, narwhals.Datetime, narwhals.Duration):
        if (values := series.to_numpy()).dtype != object:
            return values
    elif (dtype.is_integer() or dtype.is_boolean()) and "128" not in str(dtype) and not nulls.any():
        return series.to_numpy()
    vectors = getattr(dtype, "inner", None) in (narwhals.Float32, narwhals.Float64)
    cells = series.to_numpy() if vectors else series.to_list()
    return [None if null else cell for cell, null in zip(cells, nulls.tolist(), strict=True)]


def by_folded_name(names: Iterable[str]) -> dict[str, str]:
    """Each name under the spelling that it is matched by."""
    folded: dict[str, str] = {}
    for name in names:
        if (key := fold(name)) in folded:
            raise ValueError(
                f"Columns {folded[key]!r} and {name!r} have the same name, apart from case and "
                "spaces. Rename one."
            )
        folded[key] = name
    return folded


def natural_order(name: str) -> list[str]:
    """A key that sorts part-2 before part-10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name]


def column_named(table: Table, wanted: str) -> str:
    """The table's own spelling of a name that the user gave. It is an error if there is none."""
    names = by_folded_name(table)
    return names[select_names(names, wanted).pop()]


def select_names(names: Mapping[str, str], wanted: Iterable[str] | None) -> set[str]:
    """The keys of `by_folded_name`'s result that `wanted` refers to."""
    wanted = [wanted] if isinstance(wanted, str) else [] if wanted is None else list(wanted)
    for name in wanted:
        if fold(str(name)) not in names:
            raise ValueError(f"There is no column {name!r}. Choose from {listed(names.values())}.")
    return {fold(str(name)) for name in wanted}
