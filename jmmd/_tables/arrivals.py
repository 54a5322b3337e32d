"""Which rows of a table are new, and in which period each one falls."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from itertools import permutations

import numpy as np

from jmmd._tables.columns import read_cells
from jmmd._tables.frames import Table, by_folded_name, column_named, row_count
from jmmd._tables.readings import Reading
from jmmd._text import listed

_TELLING = 20  # distinct rows, which no other table starts or ends with by chance
_DISTINCT = 0.99  # of the rows: then chance alone shares about a fiftieth
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio, as in Fibonacci hashing


def fingerprints(table: Table, keys: Collection[str]) -> np.ndarray:
    """`row_hashes` of the columns with these folded names. A monitor's state keeps them."""
    names = [name for key, name in sorted(by_folded_name(table).items()) if key in keys]
    return row_hashes(table[name] for name in names) + np.zeros(row_count(table), np.uint64)


def row_hashes(columns: Iterable[np.ndarray]) -> np.ndarray:
    """64 bits for each row, whatever the columns' types."""
    hashes = np.zeros(1, np.uint64)
    for cells in map(read_cells, columns):
        words = (word.encode(errors="replace") for word in cells.words)
        by_word = [int.from_bytes(hashlib.sha256(word).digest()[:7]) for word in words]
        texts = np.uint64(cells.spread(by_word, 1))
        numbers = (cells.numbers + 0.0).view(np.uint64)  # adding 0 turns -0.0 into 0.0
        hashes = hashes + np.where(np.isnan(cells.numbers), texts, numbers)
        hashes = (hashes ^ hashes >> np.uint64(32)) * _MIXER
    return hashes


def earlier_copies(rows: np.ndarray) -> np.ndarray:
    """For each of these hashes, how many equal ones come before it."""
    order = rows.argsort(kind="stable")
    return (np.arange(len(rows)) - rows[order].searchsorted(rows[order]))[order.argsort()]


def are_the_same(rows: np.ndarray, others: np.ndarray) -> bool:
    """Whether two tables' hashes are equal in any order, and too many to be so by chance."""
    return np.array_equal(np.sort(rows), np.sort(others)) and len(np.unique(rows)) >= _TELLING


def new_rows(
    path: str, rows: np.ndarray, earlier: Mapping[str, np.ndarray], was_sound: bool
) -> np.ndarray:
    """The places of the `fingerprints` that no earlier table had, if this one grew out of it.

    It did if it starts or ends with that table. At the same path it may also have lost its oldest
    rows or, if it `was_sound`, been sorted, but that shows only if rows hardly ever repeat. Any
    other table is new as a whole: the rows that were mended in it are no random sample.
    """
    places = np.arange(len(rows))
    candidates = [places]
    for other, old in earlier.items():
        for had, rest in (np.split(places, [len(old)]), np.split(places, [-len(old)])[::-1]):
            if np.array_equal(rows[had], old) and (other == path or len(set(old)) >= _TELLING):
                candidates.append(rest)
        if other == path and all(len(np.unique(v)) >= _DISTINCT * len(v) for v in (old, rows)):
            known = np.isin(rows, old)
            count = known.sum()
            moved_on = any(
                np.array_equal(a[:count], b[-count:]) for a, b in permutations([rows, old])
            )
            if count >= _TELLING and (moved_on or (was_sound and np.isin(old, rows).all())):
                candidates.append(places[~known])
    return min(candidates, key=len)


def periods_of(table: Table, column: str, every: str) -> np.ndarray:
    """For each row the first day of its day, week or month, in UTC. NaT where it is blank."""
    name = column_named(table, column)
    values = table[name]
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
