"""What a column's features cannot show of the difference between two tables.

These compare the tables, so no feature may depend on them.
"""

import collections
import re
from collections.abc import Iterator

import numpy as np

from jmmd._tables.columns import Cells, as_typed, is_numeric, signs_in
from jmmd._tables.identifiers import CONSTANT, DATES, EMPTY, IDENTIFIERS, ROW_NUMBERS
from jmmd._tables.rates import Allowances, Failure, Rate, TableNames, risen, shares_of
from jmmd._tables.readings import read_pooled
from jmmd._tables.recipes import Recipe
from jmmd._text import listed

CAUTION_LEVEL = 0.001  # of a false caution about a column that is left out
_ROWS, _FEW_ROWS = 20_000, 200  # of each table, drawn at random
_PLAIN = 0.05  # the share of the rows that must have gained a word


def glimpse(values: np.ndarray, recipe: Recipe | str) -> np.ndarray:
    """A random choice of as many of a column's cells as the cautions need."""
    size = _FEW_ROWS if _is_plain(recipe, values) else _ROWS
    return values[np.random.default_rng(0).choice(len(values), min(size, len(values)), False)]


def _is_plain(recipe: Recipe | str, values: np.ndarray) -> bool:
    return isinstance(recipe, Recipe) and recipe.span is not None and is_numeric(values.dtype)


def cautions_about(
    name: str, recipe: Recipe | str, a: np.ndarray, b: np.ndarray, labels: TableNames
) -> Iterator[str]:
    """A column's cautions, from a `glimpse` of each table and its recipe or reason for none."""
    if recipe in (DATES, IDENTIFIERS, ROW_NUMBERS) or (
        _is_plain(recipe, a) and _is_plain(recipe, b)
    ):
        return
    cells, reading = read_pooled(name, a, b, dated=False)
    if reading.step is not None and is_numeric(a.dtype) != is_numeric(b.dtype):
        tops = [np.nanmax(abs(side), initial=0) for side in np.split(cells.numbers, [len(a)])]
        if 0 < 50 * min(tops) < max(tops):
            yield f"{name!r} holds durations in one table only. Write the other's in seconds."
    signs = [listed(signs_in(values)) for values in (a, b)]
    numeric = recipe == CONSTANT or (isinstance(recipe, Recipe) and recipe.span)
    if numeric and signs[0] != signs[1] and (all(signs) or "%" in "".join(signs)):
        yield (
            f"{name!r} is marked with {signs[0] or 'no sign'} in {labels[0]} and with "
            f"{signs[1] or 'none'} in {labels[1]}. Signs are passed over, so 15% is read as 15: "
            "write both in one unit."
        )
    if recipe in (CONSTANT, EMPTY):
        if np.ptp(cells.as_text().codes):
            yield f"{name!r} changed, but had no feature: it was constant in {labels[0]}."
    elif isinstance(recipe, str):
        rules = Allowances(labels, CAUTION_LEVEL, tolerance=_PLAIN)
        yield from (f.text for f in risen(_words(name, cells, len(a), labels), rules)[:1])
    elif reading.dates and not recipe.reading.dates and cells.words:
        yield f"{name!r} holds dates in {labels[1]} and not in {labels[0]}. Write both alike."
    elif cells.words and not reading.dates:
        text = cells.as_text()
        typed = np.array(list(as_typed(text, a, b).values()))
        ours, theirs = (
            typed[np.unique(c[c >= 0])].tolist() for c in np.split(text.codes, [len(a)])
        )
        counts = len(ours), len(theirs)
        if {*ours}.isdisjoint(theirs) and 1 < min(counts) <= max(counts) <= min(len(a), len(b)) / 3:
            shown = f"{listed(ours, 3)} against {listed(theirs, 3)}"
            yield f"The tables share no value of {name!r}: {shown}."


def _words(name: str, cells: Cells, size: int, labels: TableNames) -> Iterator[Rate]:
    """A rate for each common word or opening pair of digits. The first table has `size` cells."""
    holders, counts = collections.defaultdict(list), cells.counts
    for code, text in enumerate(cells.words):
        for word in set(re.findall(r"[^\W\d_]+|^\d\d", text)):
            holders[word].append(code)
    for word in sorted(holders, key=lambda word: (-counts[holders[word]].sum(), word))[:100]:
        before, after = np.split(np.isin(cells.codes, holders[word]), [size])
        text = f"{name!r} is left out, but has {listed([word])} {shares_of(before, after, labels)}"
        yield Rate(Failure("words", name, text), before, after)
