"""How one column becomes features: chosen once from pooled cells, and applied to any."""

import bisect
import dataclasses
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jmmd._tables.columns import Cells, as_typed, is_spelled, signs_in
from jmmd._tables.identifiers import CONSTANT, DATES, EMPTY, why_identifying
from jmmd._tables.readings import Reading, read_pooled
from jmmd._text import counted, listed

MAX_LEVELS = 20
_JUDGED = 5000  # the first cells of a table, which say what its column holds
VALUE, MISSING, INFINITE = "", " is missing", " is infinite"  # the endings of features' names
TEXT, RARE, LEVEL = " is not a number", " is a rare value", "="
# Marks are features that tell apart the words which share the indicator TEXT or RARE.
MARKS = " (rank of its text)", " (hash 1 of its text)", " (hash 2 of its text)"
_MARKED = 0.02  # the share of the cells that such words must fill to get marks

# What stands for a kind of cell that has no feature of its own. Among numbers it is so many
# ranges beyond the known ones, and elsewhere it is this value of the column's first indicator.
_BEYOND = {MISSING: -1, TEXT: -2, INFINITE: 3}
_NEW_BLANK, _NEW_VALUE = -1.0, 0.5
_NO_CODE = -2  # which no cell has, since -1 is that of a number or a blank


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to turn a column's cells into features."""

    reading: Reading
    endings: tuple[str, ...]  # of the features
    span: tuple[float, float, float] | None  # of a numeric column: least, median and greatest
    words: list[str]  # the texts that were seen, in order
    spellings: dict[str, str]  # of the common levels, as they were first written
    typed: dict[str, str] = dataclasses.field(default_factory=dict)  # each word as first written

    def later(self, name: str, values: np.ndarray) -> list[np.ndarray]:
        """Later cells' features. A kind of cell that has none gets a value that no others have."""
        known = set(self.words)
        cells = self.reading.later(name, values, known)
        if self.span is None:
            cells = cells.as_text()
        else:
            _refuse_grouped_digits(name, cells)
        by_ending = self.features(cells)
        new = cells.spread([word not in known for word in cells.words], 0)
        if MARKS[0] not in self.endings:
            by_ending[TEXT] = np.where(new, _NEW_VALUE, by_ending[TEXT])
        features = [by_ending[ending] for ending in self.endings]
        has_unnamed_level = any(LEVEL + word not in self.endings for word in known)
        if self.span is not None and VALUE in self.endings:
            low, _, high = self.span
            for kind in (kind for kind in _BEYOND if kind not in self.endings):
                steps = _BEYOND[kind] * np.where(cells.numbers == -np.inf, -1, 1)
                beyond = np.where(steps < 0, low, high) + steps * (high - low)
                features[0] = np.where(by_ending[kind], beyond, features[0])
        elif self.span is not None:
            new = ~np.any(features, axis=0) & (cells.numbers != self.span[1])
            features[0] = np.where(new, _NEW_VALUE, features[0])
        elif {RARE, *MARKS}.isdisjoint(self.endings) and has_unnamed_level:
            features[0] = np.where(new, _NEW_VALUE, features[0])  # as 0 stands for that level
        if MISSING not in self.endings and VALUE not in self.endings:
            features[0] = np.where(cells.missing, _NEW_BLANK, features[0])
        return features

    def features(self, cells: Cells) -> dict[str, np.ndarray]:
        """The recipe's features by their endings, and one for every kind of cell."""
        codes = {LEVEL + word: code for code, word in enumerate(cells.words)}
        levels = (ending for ending in self.endings if ending.startswith(LEVEL))
        by_ending = {ending: cells.codes == codes.get(ending, _NO_CODE) for ending in levels}
        shared = (cells.codes >= 0) & ~np.any([*by_ending.values()], axis=0)
        by_ending |= {MISSING: cells.missing, TEXT: shared, RARE: shared}
        if self.span is not None:
            low, middle, high = self.span
            filled = np.nan_to_num(cells.numbers, neginf=low, nan=middle, posinf=high)
            by_ending |= {VALUE: filled, INFINITE: np.isinf(cells.numbers)}
        if not set(MARKS).isdisjoint(self.endings):
            marks = cells.spread([self._marks(word) for word in cells.words], [0.0] * len(MARKS))
            by_ending |= dict(zip(MARKS, marks.T * shared, strict=True))
        return by_ending

    def _marks(self, word: str) -> list[float]:
        rank = (bisect.bisect_left(self.words, word) + bisect.bisect(self.words, word) + 1) / 2
        digest = hashlib.sha256(word.encode(errors="replace")).digest()
        hashes = (int.from_bytes(digest[i : i + 3]) / 2**24 for i in (0, 3))
        return [rank / len(self.words), *hashes]


class Kind(NamedTuple):
    """What a column holds, judged from one table alone."""

    reading: Reading
    words: list[str]
    numeric: bool
    reason: str | None  # to leave it out, as no measurement and no category


def kind_of(name: str, values: np.ndarray) -> Kind:
    """What a column holds, judged from its first cells."""
    cells, reading = read_pooled(name, values[:_JUDGED], values[:0], dated=False)
    numeric = holds_numbers(cells)
    reason = why_identifying(name, cells if numeric else cells.as_text(), numeric)
    reason = DATES if reading.dates else reason
    return Kind(reading._replace(dates=reason == DATES), cells.words, numeric, reason)


class Fitted(NamedTuple):
    """A recipe, the features of the cells that it was fitted to, and notes for the user."""

    recipe: Recipe
    features: list[np.ndarray]
    notes: list[str]


def fit_recipe(name: str, a: np.ndarray, b: np.ndarray, asked: bool) -> Fitted | str:
    """One column's recipe, or the reason to leave it out."""
    cells, reading = read_pooled(name, a, b, dated=asked)
    if cells.missing.all():
        return EMPTY
    if reading.dates and not asked:
        return DATES
    _refuse_grouped_digits(name, cells)
    numeric = holds_numbers(cells)
    if not numeric:
        cells = cells.as_text()
    if not asked and (reason := why_identifying(name, cells, numeric)):
        return reason
    typed = as_typed(cells, a, b)
    endings, notes = (_numeric_endings if numeric else _category_endings)(
        cells, list(typed.values())
    )
    notes = [*_reading_notes(reading, signs_in(a, b) if numeric else []), *notes]
    if numeric and reading.values.tolist() == [0, 1]:  # such as True and False
        typed = as_typed(cells.as_text(), a, b)
    if missing := cells.missing.sum():
        endings.append(MISSING)
        filled = " and filled with the median" if numeric else ""
        notes.append(f"has {counted(missing, 'missing cell')}, marked by a feature{filled}")
    endings += MARKS if _needs_marks(cells, endings) else ()
    span = _span(cells) if numeric else None
    recipe = Recipe(reading, tuple(endings), span, cells.words, spellings={})
    by_ending = recipe.features(cells)
    kept = tuple(ending for ending in endings if by_ending[ending].min() < by_ending[ending].max())
    if not kept:
        return "hardly any value repeats" if len(cells.words) > 1 else CONSTANT
    named = (w for w in cells.words if LEVEL + w in kept or (not numeric and len(typed) <= 2))
    spellings = {LEVEL + word: typed[word] for word in named}
    recipe = dataclasses.replace(recipe, endings=kept, spellings=spellings, typed=typed)
    return Fitted(recipe, [by_ending[ending] for ending in kept], notes)


def _reading_notes(reading: Reading, signs: list[str]) -> Iterator[str]:
    if reading.dates:
        yield "holds dates, used as days since 1970"
    if reading.unit:
        yield f"has numbers in {reading.unit!r}, which were read without it"
    if reading.step is not None:
        unit = "seconds" if reading.step else "their smallest unit"
        yield f"holds durations or times of day, counted in {unit}"
    if signs:
        yield f"has numbers marked with {listed(signs)}, which were read without the marks"


def _needs_marks(cells: Cells, endings: list[str]) -> bool:
    counts = cells.counts[[LEVEL + word not in endings for word in cells.words]]
    is_shared = (TEXT in endings or RARE in endings) and len(counts) > 1
    return is_shared and counts.sum() >= _MARKED * len(cells.codes)


def _span(cells: Cells) -> tuple[float, float, float]:
    known = cells.numbers[np.isfinite(cells.numbers)]
    low, middle, high = (known.min(), np.median(known), known.max()) if known.size else (0, 0, 0)
    # The two infinities take the ends, which must differ.
    margin = max(1.0, abs(middle) / 2) if low == high else 0.0
    return float(low - margin), float(middle), float(high + margin)


def _numeric_endings(cells: Cells, typed: list[str]) -> tuple[list[str], list[str]]:
    """The endings of a numeric column's features, and notes. `typed` has its words as written."""
    endings, notes = [VALUE], []
    if infinite := np.isinf(cells.numbers).sum():
        endings.append(INFINITE)
        notes.append(
            f"has {counted(infinite, 'infinite cell')}, marked by a feature and set to the "
            "end of the finite range"
        )
    if cells.words:
        endings.append(TEXT)
        notes.append(
            f"has {counted(cells.counts.sum(), 'cell')} of text among its numbers "
            f"({listed(typed, 3)}), marked by a feature and filled with the median"
        )
    return endings, notes


def _category_endings(cells: Cells, typed: list[str]) -> tuple[list[str], list[str]]:
    counts = cells.counts
    kept, rare = np.arange(len(counts)), []
    note = f"holds categories ({listed(typed, 5)})"
    if len(counts) > MAX_LEVELS:
        commonest = np.argsort(-counts, kind="stable")[: MAX_LEVELS - 1]
        kept = np.sort(commonest[counts[commonest] > 1])
        if 2 * len(counts) >= counts.sum() > 10 * counts[kept].sum():  # they repeat by chance
            kept = kept[:0]
        rare = [RARE] if kept.size else []
        note += f", of which the {len(counts) - len(kept):,} rarest share one feature"
    elif len(counts) <= 2 and not cells.missing.any():
        kept = kept[-1:]  # the other indicator would say the same
    elif len(counts) == 1:
        kept = kept[:0]  # and so would this one, as "is missing"
    return [LEVEL + cells.words[i] for i in kept] + rare, [note]


def _refuse_grouped_digits(name: str, cells: Cells) -> None:
    """Numbers like 1,234 have two readings, and must not pass for categories."""
    words = ((i, w) for i, w in enumerate(cells.words) if not w.lstrip("-").isalnum())
    grouped = [i for i, w in words if is_spelled(w, ",") or is_spelled(w, ".")]
    count = cells.counts[grouped].sum()
    if count > 1 and 2 * (count + (~np.isnan(cells.numbers)).sum()) > (~cells.missing).sum():
        raise ValueError(
            f"Column {name!r} has numbers written like {cells.words[grouped[0]]!r}. Give the "
            "decimal mark when reading the file (--decimal), or ignore the column."
        )


def holds_numbers(cells: Cells) -> bool:
    """Whether a column is of measurements, and not of categories."""
    numbers = cells.numbers[~np.isnan(cells.numbers)]
    if len(numbers) > cells.counts.sum():
        return True
    # Measurements can be outnumbered by a few markers, such as "below limit".
    return len(np.unique(numbers)) > max(5, 2 * len(cells.words))
