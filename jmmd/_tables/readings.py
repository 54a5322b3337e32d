"""One spelling for each value of a column: chosen from pooled cells, and applied to later ones."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jmmd._tables import times
from jmmd._tables.columns import LONG_INTEGER, TRUTHS, Cells, quantities, read_cells, with_one_truth

_FEW_VALUES = 1000  # that are remembered, to know them again at a lower precision


class Reading(NamedTuple):
    """How a column's cells are spelled, so that later cells are read in the same way."""

    dates: bool = False
    unit: str | None = None  # that is written beside the numbers, such as "mm"
    step: int | None = None  # the seconds in the last place of "8:15", from `times.in_seconds`
    precision: np.dtype = np.dtype(float)  # the narrowest float that the numbers were stored in
    values: np.ndarray = np.zeros(0)  # the distinct numbers in order, if they are few

    def later(
        self, name: str, values: np.ndarray, words: Collection[str], exact: bool = True
    ) -> Cells:
        """Cells in the spellings of the earlier ones, which had these `words`.

        Unless dates must be `exact`, the day comes first wherever it can.
        """
        if self.dates and values.dtype.kind == "M":
            return read_cells(times.typed_days(values))
        cells = read_cells(values)
        unknown = {word: value for word, value in long_integers(cells).items() if word not in words}
        cells = cells.with_numbers(unknown)
        if self.dates:
            return times.to_days(name, cells, exact)
        if self.unit:
            cells = cells.with_numbers(quantities(cells, always=True).get(self.unit, {}))
        cells, _ = times.in_seconds(cells, self.step)
        if self.values.size and {*self.values} <= {0, 1} and TRUTHS.keys().isdisjoint(words):
            cells = with_one_truth(cells, ("0", "1")).with_numbers(TRUTHS)
        numbers = _rounded(cells.numbers, self.precision)
        numbers = _snapped(_matched(numbers, self.values, _precision(values)), self.values)
        return with_one_truth(Cells(numbers, cells.codes, cells.words), words)


def read_pooled(
    name: str, a: np.ndarray, b: np.ndarray, dated: bool, exact: bool = True
) -> tuple[Cells, Reading]:
    """The cells of both end to end. Text that holds dates becomes days only if `dated`."""
    if a.dtype.kind == b.dtype.kind == "M":  # spares writing out every timestamp as text
        return read_cells(times.typed_days(a, b)), Reading(dates=True)
    cells = read_cells(a, b)
    long = long_integers(cells)
    if len(set(long.values())) == len(long):  # floats can tell them apart
        cells = cells.with_numbers(long)
    if times.holds_dates(cells):
        return times.to_days(name, cells, exact) if dated else cells, Reading(dates=True)
    cells, step = times.in_seconds(cells)
    units = quantities(cells)
    unit = next(iter(units)) if len(units) == 1 else None
    cells = with_one_truth(cells.with_numbers(units[unit] if unit else {}))
    precision = _precision(a, b)
    numbers, values = _with_one_spelling(cells.numbers, precision)
    few = values if len(values) <= _FEW_VALUES else np.zeros(0)
    reading = Reading(unit=unit, step=step, precision=precision, values=few)
    return Cells(numbers, cells.codes, cells.words), reading


def _with_one_spelling(numbers: np.ndarray, precision: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The numbers, made equal where only their storage differs, and their distinct values."""
    numbers = _rounded(numbers, precision)
    values = np.unique(numbers[np.isfinite(numbers)])
    twinned = np.diff(values / 2) <= _slack(values[1:], values) / 2  # halves cannot overflow
    if twinned.any():
        numbers = _snapped(numbers, values, np.append(twinned, False))
        values = np.unique(numbers[np.isfinite(numbers)])
    widened = _is_widened(values)
    if 0 < widened.sum() < len(values):
        numbers = _matched(numbers, values[widened], precision)
        values = np.unique(numbers[np.isfinite(numbers)])
    return numbers, values


def long_integers(cells: Cells) -> dict[str, float]:
    """The words that are integers too long for a float, with the nearest floats."""
    return {word: float(word) for word in cells.words if LONG_INTEGER.fullmatch(word)}


def _precision(*parts: np.ndarray) -> np.dtype:
    floats = [part.dtype for part in parts if "float" in part.dtype.name]
    return min([np.dtype(float), *floats], key=lambda dtype: (dtype.itemsize, dtype.name))


def _rounded(numbers: np.ndarray, precision: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        rounded = numbers.astype(precision).astype(float)
    return np.where(np.isfinite(rounded), rounded, numbers)


def _is_widened(numbers: np.ndarray) -> np.ndarray:
    """Where they look like 0.10000000149: once a float32, and no short binary fraction."""
    narrow = _rounded(numbers, np.dtype("f4"))
    fits = (abs(narrow) < 2**23) & np.isclose(numbers, narrow, 5e-15, 0)  # if written to 15 digits
    fits[fits] = np.ldexp(narrow[fits], 6) % 1 != 0
    return fits


def _matched(numbers: np.ndarray, known: np.ndarray, precision: np.dtype) -> np.ndarray:
    """The numbers, with the sorted `known` value for each that differs only by its storage."""
    if not known.size:
        return numbers
    narrow = precision.itemsize < 8
    storage = precision if narrow else np.dtype("f4")
    keys, stored_as = _rounded(known, storage), _rounded(numbers, storage)
    places = keys.searchsorted(stored_as).clip(max=len(keys) - 1)
    stored = narrow | _is_widened(numbers) | _is_widened(known)[places]
    same = (keys[places] == stored_as) & stored & ~np.isin(numbers, known)
    return np.where(same, known[places], numbers)


def _slack(numbers: np.ndarray, known: np.ndarray) -> np.ndarray:
    """What writing 15 digits or 10 decimals can lose, if the sorted `known` lie far wider apart."""
    wide = np.quantile(np.diff(known / 2), 0.9) if known.size > 1 else 1.0
    lost = (1e-14 * abs(numbers)).clip(1e-10, 1e-6)
    return lost.clip(max=1e-6 * abs(numbers)).clip(max=1e-4 * wide)


def _snapped(
    numbers: np.ndarray, known: np.ndarray, among: slice | np.ndarray = slice(None)
) -> np.ndarray:
    """The numbers, with the least `known` value for each that is within `_slack` of one."""
    slack, targets = _slack(numbers, known), np.append(known[among], np.nan)
    near = targets[targets.searchsorted(numbers - slack)]
    return np.where(near <= numbers + slack, near, numbers)
