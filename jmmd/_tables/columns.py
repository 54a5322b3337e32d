"""What the cells of one column hold: numbers, text or nothing."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

import numpy as np

BLANK_WORDS = frozenset(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "-", "?", "."]
)

# Numbers by their decimal mark, with or without marks between the thousands.
SPELLINGS = {
    ".": r"[-+]?([1-9]\d{0,2}([, ']\d{3})+|\d+)(\.\d+)?([eE][-+]?\d+)?",
    ",": r"[-+]?([1-9]\d{0,2}([. ']\d{3})+|\d+)(,\d+)?([eE][-+]?\d+)?",
}
SIGNS = "$€£¥% "
EXACT = 2**53  # integers from here on share their floats
TRUTHS = {"yes": 1.0, "no": 0.0, "1": 1.0, "0": 0.0}
_INITIALS = {"y": 1.0, "n": 0.0, "t": 1.0, "f": 0.0, "on": 1.0, "off": 0.0}

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\ufeff]")
_AMOUNT = r"[-+]?(?:\d{1,3}(?:,\d{3})+\.\d+|\d+(?:\.\d+)?)"
_CURRENCY = (
    "aud|brl|cad|chf|cny|czk|dkk|eur|gbp|inr|jpy|krw|mxn|nok|pln|sek|usd|zar|kr"
    r"|[a-z]{1,2}\$|[\u20a0-\u20c0]"
)
QUANTITY = re.compile(rf"(?:({_CURRENCY}) ?)?({_AMOUNT})(?(1)| ?([^\d\s.,]{{1,8}}))")
LONG_INTEGER = re.compile(r"-?[1-9]\d{15,39}")


@dataclasses.dataclass(frozen=True)
class Cells:
    """A column in which each cell is a number, a piece of text, or missing."""

    numbers: np.ndarray  # NaN where the cell is no number
    codes: np.ndarray  # the index into `words`; -1 where the cell is no text
    words: list[str]  # the distinct texts, folded and sorted

    @property
    def missing(self) -> np.ndarray:
        return np.isnan(self.numbers) & (self.codes < 0)

    @property
    def counts(self) -> np.ndarray:
        """How many cells hold each word."""
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.words))

    def spread(self, by_word: Sequence[object], otherwise: object) -> np.ndarray:
        """A value for each cell, from one for each word."""
        return np.array([*by_word, otherwise])[self.codes]

    def as_text(self) -> "Cells":
        """The same cells with each number as a word, in one spelling."""
        is_number = ~np.isnan(self.numbers)
        values, inverse = np.unique(self.numbers[is_number] + 0.0, return_inverse=True)
        codes = self.codes.copy()
        codes[is_number] = len(self.words) + inverse
        spelled = [repr(value).removesuffix(".0") for value in values.tolist()]
        return Cells(np.full(len(codes), np.nan), codes, []).with_words(self.words + spelled)

    def with_words(self, words: list[str]) -> "Cells":
        """The cells with these in place of the words, merged and sorted to hide the rows' order."""
        index = {word: i for i, word in enumerate(sorted(set(words) - {""}))}
        return Cells(self.numbers, self.spread([index.get(w, -1) for w in words], -1), list(index))

    def with_numbers(self, values: Mapping[str, float]) -> "Cells":
        """The cells with numbers in place of some words."""
        if not values:
            return self
        numbers = self.spread([values.get(word, np.nan) for word in self.words], np.nan)
        cells = dataclasses.replace(self, numbers=np.where(self.codes < 0, self.numbers, numbers))
        return cells.with_words(["" if word in values else word for word in self.words])


def fold(text: str) -> str:
    """Text without its differences of letter case, spacing and Unicode form."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")
    return " ".join(_CONTROLS.sub(" ", text).split())


def to_number(word: str) -> float:
    """The number that folded text spells, or NaN."""
    if word in ("true", "false"):
        return float(word == "true")
    if word.endswith((")", "-")) and (debit := re.fullmatch(r"\((.+)\)|(.+)-", word)):
        word = "-" + (debit[1] or debit[2]).strip(SIGNS)  # as accounts write negatives
    elif word[:1] == "-":
        word = "-" + word[1:].lstrip(SIGNS.strip())
    try:
        return math.nan if "_" in word else float(word.strip(SIGNS))
    except ValueError:
        return math.nan


def is_spelled(word: str, decimal: str) -> bool:
    """Whether folded text is a number written with this decimal mark."""
    return re.fullmatch(SPELLINGS[decimal], word.strip(SIGNS)) is not None


def is_numeric(dtype: np.dtype) -> bool:
    """Whether a type holds real numbers or booleans."""
    return dtype.kind in "biuf" or "float" in dtype.name  # NumPy has no kind for bfloat16


def read_cells(*parts: np.ndarray) -> Cells:
    """The cells of these arrays, end to end. A value reads the same whatever its dtype.

    Integers that a float may not hold are words.
    """
    seen: dict[str, int] = {}
    numbers, codes = [], []
    for part in parts:
        if part.dtype.kind == "m":
            part = part / np.timedelta64(1, "s")
        if is_numeric(part.dtype) and part.ndim == 1 and not _has_long_integers(part):
            numbers.append(part.astype(np.float64))
            codes.append(np.full(len(part), -1))
        else:
            texts = map(_text, (part.astype(str) if part.dtype.kind == "M" else part).tolist())
            numbers.append(np.full(len(part), np.nan))
            codes.append(np.array([seen.setdefault(t, len(seen)) for t in texts], dtype=int))
    cells = Cells(np.concatenate(numbers), np.concatenate(codes), [])
    if not seen:
        return cells
    words = (fold(text).removesuffix(".") for text in seen)
    cells = cells.with_words(["" if word in BLANK_WORDS else word for word in words])
    values = ((w, to_number(w)) for w in cells.words)
    exact = ((w, v) for w, v in values if not (abs(v) >= EXACT and LONG_INTEGER.fullmatch(w)))
    return cells.with_numbers({w: v for w, v in exact if not math.isnan(v)})


def _has_long_integers(values: np.ndarray) -> bool:
    is_integer = values.dtype.kind in "iu"
    return is_integer and max(-int(values.min(initial=0)), int(values.max(initial=0))) >= EXACT


def as_typed(cells: Cells, a: np.ndarray, b: np.ndarray) -> dict[str, str]:
    """Each word as it was first written in these arrays, whose cells these are."""
    codes, firsts = np.unique(cells.codes, return_index=True)
    written = (a[i] if i < len(a) else b[i - len(a)] for i in firsts[codes >= 0])
    return {
        word: str(cell).strip() if isinstance(cell, str | bool | np.bool_) else word
        for word, cell in zip(cells.words, written, strict=True)
    }


def _text(cell: object) -> str:
    if type(cell) is str:
        return cell
    if isinstance(cell, np.timedelta64):
        cell = cell / np.timedelta64(1, "s")
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return "" if cell is None else str(cell)


def with_one_truth(cells: Cells, known: Collection[str] = ()) -> Cells:
    """The cells with one word for Yes, Y, true and 1, and one for No. A `known` one is kept."""
    truths = TRUTHS | _INITIALS
    if truths.keys().isdisjoint([*cells.words, *known]):
        return cells
    if not np.isin(cells.numbers[~np.isnan(cells.numbers)], (0, 1)).all():
        return cells
    text = cells.as_text()
    if not truths.keys() >= {*text.words, *known}:  # among other letters, N can be north
        truths = TRUTHS
    chosen = {truths[word]: word for word in [*text.words, *sorted(known)] if word in truths}
    words = [chosen[truths[word]] if word in truths else word for word in text.words]
    return cells if words == text.words else text.with_words(words)


def signs_in(*parts: np.ndarray) -> list[str]:
    """The currency and percent signs that `read_cells` passes over."""
    text = "".join(str(cell) for part in parts if part.dtype.kind in "OUT" for cell in part)
    return [sign for sign in SIGNS.strip() if sign in text]


def quantities(cells: Cells, always: bool = False) -> dict[str, dict[str, float]]:
    """The values of words like "39.1 mm" or "USD 12" by their unit, if there are many such."""
    matches = [match for word in cells.words if (match := QUANTITY.fullmatch(word))]
    if not always and len(matches) <= max(5, len(cells.words) // 2):
        return {}
    by_unit: dict[str, dict[str, float]] = {}
    for match in matches:  # its groups are a currency before, the amount, and a unit after
        by_unit.setdefault(match[1] or match[3], {})[match[0]] = float(match[2].replace(",", ""))
    return by_unit
