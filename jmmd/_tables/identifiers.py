"""Columns that say which row this is, and not what it is like.

A name is a hint, and the values decide. Some values speak for themselves. Others, which only could
be labels or times, count as such under a name that says so. No name takes out any other values.
"""

import re

import numpy as np

from jmmd._tables.columns import Cells, fold, quantities

# Reasons to leave a column out, which later steps act on.
DATES, IDENTIFIERS, ROW_NUMBERS = "dates", "identifiers", "row numbers"
CONSTANT, EMPTY, MANY_VALUES = "the same in every row", "no values", "too many distinct values"

_FEW_GROUPS = 20
_VALUES_PER_REPEAT = 5  # labels have this many distinct values for each row that one of them has
_UNIX_UNITS = 1, 1e3, 1e6, 1e9  # how many of each make a second
_UNIX_SPAN = 1e9, 2e9  # 2001 to 2033: so short that no column which doubled can lie within it

_THING = (
    "account|case|client|customer|employee|event|invoice|item|line|order|passenger|patient|phone"
    "|product|record|row|sample|serial|session|subject|ticket|transaction|user"
)
_ID_NAME = re.compile(
    r"(.* )?(id|uuid|guid|identifier)|id .*|(unnamed|index level)( \d+)?|"
    rf"|(.* )?({_THING}) ?(id|key|number|num|no|nr)"
)
_TIME_NAME = re.compile(
    r"(.* )?(?<!\bto )(date|datetime|timestamp)( .*)?|.*(?<!up|li|di|an|to|o )date"
    r"|(.* )?(time|ts|at|on|dt|created|updated)"
)


def why_identifying(name: str, cells: Cells, numeric: bool) -> str | None:
    """What the column seems to be, if it is no measurement and no category."""
    return (_identifying_numbers if numeric else _identifying_text)(_label(name), cells)


def is_index(name: str, values: np.ndarray) -> bool:
    """A stricter rule for a column among embeddings: it counts the rows, or is a named label."""
    if (values != np.round(values)).any():
        return False
    counting = len(values) >= 5 and (np.diff(values) == 1).all()
    named = is_id_name(name) or _label(name) in ("index", "idx", "key", "row", "no", "nr")
    return bool(counting or (named and _could_be_numbered(*np.unique(values, return_counts=True))))


def is_id_name(name: str) -> bool:
    """Whether a column's name says that it holds identifiers."""
    return _ID_NAME.fullmatch(_label(name)) is not None


def _label(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", fold(name)))


def _identifying_numbers(label: str, cells: Cells) -> str | None:
    numbers = cells.numbers[np.isfinite(cells.numbers)]
    if not numbers.size:
        return None
    if _TIME_NAME.fullmatch(label) and _could_be_times(numbers):
        return DATES
    if (numbers != np.round(numbers)).any() or numbers.max() / 2 - numbers.min() / 2 > 1e20:
        return None
    values, counts = np.unique(numbers, return_counts=True)
    adjacent = np.diff(values) == 1
    # A count that restarts in each table holds a value twice at most.
    unbroken = len(values) >= 5 and adjacent.all() and (np.diff(counts) <= 0).all()
    if counts.max() <= 2 and (unbroken or adjacent.sum() >= max(30, 0.8 * len(values))):
        return ROW_NUMBERS
    # Measurements tie about half as often as they differ by one. Serial numbers never tie.
    serial = adjacent.sum() >= 20 * (_ties(counts) + 1)
    named = _ID_NAME.fullmatch(label) and _could_be_numbered(values, counts)
    return IDENTIFIERS if serial or named else None


def _identifying_text(label: str, cells: Cells) -> str | None:
    counts = cells.counts
    if _ID_NAME.fullmatch(label) and _could_be_labels(counts):
        return IDENTIFIERS
    if len(counts) <= 10 or 2 * len(counts) < counts.sum():
        return None
    if 1 < len(units := sorted(quantities(cells))) <= 5:
        return f"numbers in several units ({', '.join(map(repr, units))})"
    if len(counts) < 0.95 * counts.sum():  # values repeat, as job titles or towns do
        return MANY_VALUES
    if 2 * sum(word.count(" ") >= 3 for word in cells.words) > len(counts):
        return "free text"
    codes = sum(" " not in word and not word.isalpha() for word in cells.words)
    return IDENTIFIERS if 2 * codes > len(counts) else MANY_VALUES


def _could_be_times(numbers: np.ndarray) -> bool:
    """Whether they are recent, as Unix time in one unit."""
    low, high = np.quantile(numbers, [0.2, 1], method="lower")  # a few may be codes, such as 0
    return any(_UNIX_SPAN[0] * unit < low and high < _UNIX_SPAN[1] * unit for unit in _UNIX_UNITS)


def _could_be_labels(counts: np.ndarray) -> bool:
    """Whether values with these counts could label rows or subjects. Few values are categories."""
    many = len(counts) > _FEW_GROUPS and len(counts) ** 2 >= _VALUES_PER_REPEAT * counts.sum()
    return bool(many or 2 * len(counts) >= counts.sum())


def _could_be_numbered(values: np.ndarray, counts: np.ndarray) -> bool:
    """Labels repeat by design, where measurements tie about as often as they nearly do."""
    if len(values) < 2 or not _could_be_labels(counts):
        return False
    steps = np.diff(values)
    nearly = (counts[1:] * counts[:-1])[steps == steps.min()].sum()
    by_chance = 2 <= _ties(counts) <= 2 * nearly
    return not by_chance or bool((steps == 1).all())  # subjects are numbered without gaps


def _ties(counts: np.ndarray) -> int:
    return int((counts * (counts - 1) // 2).sum())
