"""Which rows of a table are new, and in which period each one falls."""

import hashlib
from collections.abc import Collection, Mapping

import numpy as np

from jmmd._tables.columns import read_cells
from jmmd._tables.frames import Table, by_folded_name, length, select
from jmmd._tables.readings import Reading
from jmmd._text import listed

_TELLING = 20  # distinct rows, which no other table starts or ends with by chance
_DISTINCT, _SHARED = 0.99, 0.1  # of the rows: then chance alone shares about a fiftieth
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def fingerprints(table: Table, keys: Collection[str]) -> np.ndarray:
    """64 bits for each row, from the columns with these folded names, whatever their types."""
    found = np.zeros(length(table), np.uint64)
    for key, name in sorted(by_folded_name(table).items()):
        if key in keys:
            cells = read_cells(table[name])
            words = (word.encode(errors="replace") for word in cells.words)
            hashes = [int.from_bytes(hashlib.sha256(word).digest()[:7]) for word in words]
            numbers = (cells.numbers + 0.0).view(np.uint64)
            found += np.where(np.isnan(cells.numbers), np.uint64(cells.spread(hashes, 1)), numbers)
            found = (found ^ found >> np.uint64(32)) * _MIXER
    return found


def new_rows(name: str, rows: np.ndarray, earlier: Mapping[str, np.ndarray]) -> np.ndarray:
    """The places of the `fingerprints` that no earlier table had, if this one grew out of it.

    It did if it starts or ends with that table. Under the same name it may also have been sorted,
    mended or cut, but that shows only if rows hardly ever repeat by chance.
    """
    places = np.arange(len(rows))
    readings = [places]
    for other, old in earlier.items():
        for had, rest in (np.split(places, [len(old)]), np.split(places, [-len(old)])[::-1]):
            if np.array_equal(rows[had], old) and (other == name or len(set(old)) >= _TELLING):
                readings.append(rest)
        if other == name and all(len(np.unique(v)) >= _DISTINCT * len(v) for v in (old, rows)):
            known = np.isin(rows, old)
            if known.sum() >= max(_TELLING, _SHARED * min(len(old), len(rows))):
                readings.append(places[~known])
    return min(readings, key=len)


def periods_of(table: Table, column: str, every: str) -> np.ndarray:
    """For each row the first day of its day, week or month, in UTC. NaT where it is blank."""
    names = by_folded_name(table)
    values = table[name := names[select(names, column).pop()]]
    cells = Reading(dates=True).later(name, values, ())
    if (bad := np.flatnonzero(~cells.missing & ~np.isfinite(cells.numbers))).size:
        raise ValueError(
            f"Row {bad[0] + 1} of column {name!r} holds {listed([str(values[bad[0]])])}, which is "
            "no date. Mend it, or give --period a column of dates such as 2024-01-31."
        )
    days = np.floor(cells.numbers + 1e-9)
    if every == "week":
        days -= (days + 3) % 7  # 1970 began on a Thursday
    return days.astype("M8[D]").astype("M8[M]" if every == "month" else "M8[D]")
