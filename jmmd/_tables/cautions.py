"""Changes that a column's features cannot show, and differences that may only be spellings.

These compare the tables, so no feature may depend on them.
"""

import collections
import re
from collections.abc import Iterator

import numpy as np

from jmmd._tables.columns import QUANTITY, as_typed, is_numeric, signs_in
from jmmd._tables.identifiers import CONSTANT, DATES, EMPTY, is_id_name
from jmmd._tables.readings import read_pooled
from jmmd._tables.recipes import MAX_LEVELS, Recipe
from jmmd._tables.times import DATE
from jmmd._text import listed

_ROWS, _FEW_ROWS = 20_000, 200  # of each table, drawn at random
_MEASURED = re.compile(r"\D*?(-?\d+\.\d+|\d{1,3}(?= ?[/x] ?\d{1,3}$))")  # a position, or 120/80
_PLAIN = 0.08  # a share of the rows: a tenth, less the noise of that draw


def glimpse(values: np.ndarray, use: Recipe | str) -> np.ndarray:
    """As many of a column's cells as the cautions need."""
    size = _FEW_ROWS if _is_plain(use, values) else _ROWS
    return values[np.random.default_rng(0).choice(len(values), min(size, len(values)), False)]


def _is_plain(use: Recipe | str, values: np.ndarray) -> bool:
    return isinstance(use, Recipe) and use.span is not None and is_numeric(values.dtype)


def about(
    name: str, use: Recipe | str, a: np.ndarray, b: np.ndarray, labels: tuple[str, str]
) -> Iterator[str]:
    """From a glimpse of each table's cells, and their recipe or the reason that they have none."""
    if _is_plain(use, a) and _is_plain(use, b):
        return
    cells, reading = read_pooled(name, a, b, dated=False)
    if reading.step is not None and is_numeric(a.dtype) != is_numeric(b.dtype):
        tops = [np.nanmax(abs(own), initial=0) for own in np.split(cells.numbers, [len(a)])]
        if 0 < 50 * min(tops) < max(tops):
            yield f"{name!r} holds durations in one table only. Write the other's in seconds."
    texts, cells, sizes = cells.words, cells.as_text(), np.array([len(a), len(b)])
    width, codes = len(cells.words) + 1, np.split(cells.codes + 1, [len(a)])
    counts = np.transpose([np.bincount(own, minlength=width) for own in codes])  # blanks first
    typed = list(as_typed(cells, a, b).values())
    signs = [listed(signs_in(own)) for own in (a, b)]
    numeric = use == CONSTANT or (isinstance(use, Recipe) and use.span)
    if numeric and signs[0] != signs[1] and (all(signs) or "%" in "".join(signs)):
        yield (
            f"{name!r} is marked with {signs[0] or 'no sign'} in {labels[0]} and with "
            f"{signs[1] or 'none'} in {labels[1]}. Signs are passed over, so 15% is read as 15: "
            "write both in one unit."
        )
    if use in (CONSTANT, EMPTY):
        if counts.any(axis=1).sum() > 1:
            yield f"{name!r} changed, but had no feature: it was constant in {labels[0]}."
    elif isinstance(use, str):
        dated = use == DATES or reading.dates
        if trait := _changed_trait(cells.words, typed, counts, dated):
            text, shares = trait[0], trait[1] / sizes
            yield (
                f"{name!r} is left out, but {text} in {shares[0]:.0%} of {labels[0]} and "
                f"{shares[1]:.0%} of {labels[1]}."
            )
        elif not dated and not is_id_name(name):
            yield from _lacking(name, typed, counts[1:], sizes, labels)
    elif reading.dates and not use.reading.dates and texts:
        yield f"{name!r} holds dates in {labels[1]} and not in {labels[0]}. Write both alike."
    elif not reading.dates:
        merged = set(texts if use.span else cells.words * (len(use.words) > MAX_LEVELS))
        shared = np.array([word in merged for word in cells.words], dtype=bool)
        distinct = (counts[1:] > 0).sum(axis=0)
        if (
            texts
            and not counts[1:].all(axis=1).any()
            and 1 < min(distinct) <= max(distinct) <= min(sizes) / 3
        ):
            shown = [listed(np.compress(column, typed).tolist(), 3) for column in counts[1:].T]
            yield (
                f"The tables share no value of {name!r}: {shown[0]} against {shown[1]}. If only "
                "the spelling differs, make it the same."
            )
        elif shared.sum() > 1:
            yield from _lacking(name, typed, counts[1:] * shared[:, None], sizes, labels)


def _lacking(
    name: str, words: list[str], counts: np.ndarray, sizes: np.ndarray, labels: tuple[str, str]
) -> Iterator[str]:
    """Rows whose value the other table lacks, if there are far more than a shuffle would give."""
    totals = counts.sum(axis=1, keepdims=True)
    alone, chance = counts * (counts == totals), (sizes / sizes.sum()) ** totals
    tried = totals.T >= [[1], [3], [5]]  # the rarest add noise
    excess = tried @ (alone - totals * chance)
    noise = np.sqrt(4 + tried @ (totals**2 * chance * (1 - chance)))
    clear = (excess > np.maximum(3.5 * noise, _PLAIN / 2 * sizes)).any(axis=0)
    shares = alone.sum(axis=0) / sizes * clear
    if shares[side := 1 - shares[::-1].argmax()] >= _PLAIN:
        yield (
            f"{name!r} has values that are absent from {labels[1 - side]}, such as "
            f"{listed([words[alone[:, side].argmax()]])}, in {shares[side]:.0%} of {labels[side]}. "
            "Its features can hide or understate this."
        )


def _changed_trait(
    words: list[str], typed: list[str], counts: np.ndarray, dated: bool
) -> tuple[str, np.ndarray] | None:
    """What sets the tables' cells apart most, if that is plain, and its count in each."""
    traits = collections.defaultdict(list, {"is blank": [0]})
    for row, word in enumerate(words, 1):
        for trait in _traits(word, typed[row - 1], dated):
            traits[trait].append(row)
    sizes, totals = counts.sum(axis=0), counts.sum(axis=1).tolist()
    least = _PLAIN * sizes.min()
    common = {
        trait: counts[rows].sum(axis=0)
        for trait, rows in traits.items()
        if sum(totals[row] for row in rows) >= least
    }
    # New dates are expected, and so are many rows on each where a table has few.
    if dated and (counts > 0).sum(axis=0).min() > 20 and counts[1:].max() >= 10:
        common["is one and the same date"] = counts[1:].max(axis=0)
    found = np.reshape([*common.values()], (-1, 2))
    # A likelihood-ratio test for each, with a threshold that grows with their number.
    table = np.stack([found, sizes - found])
    expected = table.sum(axis=2, keepdims=True) * sizes / sizes.sum()
    ratios = 2 * (table * np.log((table + 1e-9) / (expected + 1e-9))).sum(axis=(0, 2))
    threshold = 8 + 2 * np.log(max(1, (found.sum(axis=1) > 5).sum()))
    lone = ((found < 3) & (found > expected[0])).any(axis=1)  # any ID is half of two rows
    gaps = np.ptp(found / sizes, axis=1) * (ratios > threshold) * ~lone
    return [*common.items()][gaps.argmax()] if (gaps >= _PLAIN).any() else None


def _traits(word: str, typed: str, dated: bool) -> Iterator[str]:
    if dated:
        if not (DATE.fullmatch(word) or re.fullmatch(r"-?[\d.e+]{3,}", word)):
            yield "is no date"
        return
    yield f"is {typed[:60]!r}"
    yield from (f"has {run[:60]!r}" for run in dict.fromkeys(re.findall(r"[^\W\d_]+", word)))
    yield "has the form " + repr(re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "9", word))[:60])
    if (match := QUANTITY.fullmatch(word)) and not re.fullmatch(r"\d+[a-z]", word):
        rough = float(f"{float(match[2].replace(',', '')):.1g}")
        yield f"is about {rough:g} {match[1] or match[3]!r}"
    elif match := _MEASURED.match(word):
        yield f"has a first number near {float(f'{float(match[1]):.2g}'):g}"
