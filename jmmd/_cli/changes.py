"""What happened to each column, in its own units and names."""

import contextlib
import datetime
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jmmd._tables import recipes
from jmmd._tables.encode import EncodedTables
from jmmd._tables.readings import Reading
from jmmd._text import percent

Both = Sequence[np.ndarray]  # one array for each of the two samples
VALUE_PREFIX = "the value "
FEW_VALUES = 12  # a numeric column with no more is described value by value
_MOST_ITEMS = 16  # of a list or a record, which are looked at
_MOST_CHANGES = 3  # that are reported of one column
_MINOR = 0.25  # of a column's largest change, below which another is not reported
_KINDS = {
    recipes.MISSING: "blanks",
    recipes.INFINITE: "infinite values",
    recipes.TEXT: "text among the numbers",
    recipes.RARE: "rare values",
}


class Change(NamedTuple):
    """One thing that happened to a column, such as a shift of its median."""

    what: str
    before: float | list[float]  # a share, a value or a range
    after: float | list[float]
    text: str
    size: float  # as a share of the rows
    noise: float = 2.0  # a size that chance seldom gives, in units of sqrt(1/m + 1/n)


class Numbers(NamedTuple):
    """One sample's distinct values in order, and the share of its numbers at each."""

    values: np.ndarray
    shares: np.ndarray

    def quantile(self, share: float) -> float:
        """The middle of the values that qualify."""
        ends = np.searchsorted(np.cumsum(self.shares), [share - 1e-12, share + 1e-12])
        return float(self.values.take(ends, mode="clip").mean())


class Column(NamedTuple):
    """All that a report or a picture says of one column."""

    name: str
    share: float  # a lower confidence bound on the share of rows that changed here
    changes: list[Change]  # the largest first
    levels: dict[str, np.ndarray]  # both samples' share of each level or kind of cell
    numbers: list[Numbers] | None  # if it has many values

    @property
    def size(self) -> tuple[float, float]:
        """A key for sorting: the bound on the share, and then the largest change."""
        return self.share, max((change.size for change in self.changes), default=0)

    @property
    def text(self) -> str:
        return "; ".join(change.text for change in self.changes) or "no change in its values"


def column(
    tables: EncodedTables, name: str, rows: Both, weights: Both, bounds: np.ndarray
) -> Column:
    """Describe a column from both samples' encoded rows and weights, and each feature's bound."""
    assert tables._parts is not None
    first = tables.columns.index(name)
    recipe_of, places_of, highest_bound = {}, {}, {}
    for ending, (recipe, _) in tables._parts[name].items():
        if isinstance(recipe, recipes.Recipe):
            recipe_of[ending] = recipe
            places_of[ending] = {feature: first + i for i, feature in enumerate(recipe.endings)}
            highest_bound[ending] = bounds[first : first + len(recipe.endings)].max()
            first += len(recipe.endings)
    # Of a list or a record, one item speaks for all: that with the highest bound.
    by_part = {
        ending: _described(name, recipe_of[ending], places_of[ending], rows, weights, bounds)
        for ending in sorted(recipe_of, key=lambda ending: -highest_bound[ending])[:_MOST_ITEMS]
    }
    ending = max(by_part, key=lambda ending: by_part[ending].size)
    start = f"in {name}{ending}, " if ending else ""
    changes = [change._replace(text=start + change.text) for change in by_part[ending].changes]
    return by_part[ending]._replace(changes=changes)


def _described(
    name: str,
    recipe: recipes.Recipe,
    places: dict[str, int],
    rows: Both,
    weights: Both,
    bounds: np.ndarray,
) -> Column:
    """Describe one `Part`. `places` has the index of each of its features, by their endings."""
    mark_places = [places.pop(ending, None) for ending in recipes.MARKS]
    value_place = places.pop(recipes.VALUE, None)
    indicators = [sample[:, list(places.values())] for sample in rows]
    shares = np.transpose([w @ v / w.sum() for v, w in zip(indicators, weights, strict=True)])
    # No row has two of these indicators, so those that moved the same way add up.
    gaps = shares[:, 1] - shares[:, 0]
    moved = bounds[list(places.values())]
    of_value = 0 if value_place is None else bounds[value_place]
    share = max(moved[gaps > 0].sum(), moved[gaps < 0].sum(), of_value)
    names = _KINDS | {ending: repr(text) for ending, text in recipe.spellings.items()}
    levels = {names[ending]: pair for ending, pair in zip(places, shares, strict=True)}
    rest = 1 - shares.sum(axis=0)
    levels |= {names[ending]: rest for ending in recipe.spellings.keys() - places.keys()}
    if mark_places[0] is not None:
        share = max(share, *(bounds[place] for place in mark_places if place is not None))
        words = [recipe.typed[word] for word in recipe.words]
        ranks = [sample[:, mark_places[0]] for sample in rows]  # the first mark is the word's rank
        levels |= _shared_words(words, ranks, weights)
    changes, numbers = [], None
    if value_place is not None:
        plain = (w * ~flags.any(axis=1) for flags, w in zip(indicators, weights, strict=True))
        numbers = [
            _numbers(sample[:, value_place], w) for sample, w in zip(rows, plain, strict=True)
        ]
        values = np.union1d(numbers[0].values, numbers[1].values)
        by_value = np.array(
            [np.bincount(values.searchsorted(v), s, len(values)) for v, s in numbers]
        )
        if len(values) <= FEW_VALUES:
            texts = (VALUE_PREFIX + recipe.typed.get(t, t) for t in _texts(recipe.reading, values))
            levels, numbers = dict(zip(texts, by_value.T * rest, strict=True)) | levels, None
        elif all(len(sample.values) for sample in numbers):
            shifts = _of_numbers(recipe.reading, numbers, values, by_value)
            changes = [change._replace(size=change.size * rest.min()) for change in shifts]
    rarest_first = sorted(levels, key=lambda what: levels[what].sum())
    if len(rarest_first) == 2 and np.allclose(sum(levels.values()), 1):
        rarest_first.pop()  # the commoner says the same
    changes += [_of_shares(what, *levels[what]) for what in rarest_first]
    scarcity = sum(w @ w / w.sum() ** 2 for w in weights)  # 1/m + 1/n, for the effective sizes
    return Column(name, float(share), _worth_telling(changes, scarcity), levels, numbers)


def _shared_words(words: list[str], ranks: Both, weights: Both) -> dict[str, np.ndarray]:
    """Both samples' shares of the words that changed most, among those that share an indicator."""
    places = (np.rint(rank * len(words)).astype(int) for rank in ranks)
    by_sample = (
        np.bincount(p, w / w.sum(), len(words) + 1) for p, w in zip(places, weights, strict=True)
    )
    shares = np.transpose(list(by_sample))[1:]
    moved = np.argsort(-np.ptp(shares, axis=1), kind="stable")[:_MOST_CHANGES]
    return {repr(words[i][:60]): shares[i] for i in moved if np.ptp(shares[i])}


def _worth_telling(changes: list[Change], scarcity: float) -> list[Change]:
    """The largest, and then those that are neither small beside it nor likely by chance."""
    changes = sorted((c for c in changes if c.size > 0), key=lambda change: -change.size)
    clear = [
        change
        for change in changes
        if change.size > max(_MINOR * changes[0].size, change.noise * scarcity**0.5)
    ]
    return (clear or changes[:1])[:_MOST_CHANGES]


def _numbers(values: np.ndarray, weights: np.ndarray) -> Numbers:
    distinct, inverse = np.unique(values[weights > 0], return_inverse=True)
    return Numbers(distinct, np.bincount(inverse, weights[weights > 0]) / (weights.sum() or 1))


def _of_numbers(
    reading: Reading, samples: list[Numbers], values: np.ndarray, by_value: np.ndarray
) -> Iterator[Change]:
    """The plainest thing that holds most of the change: a value, the spread, a tail or the median.

    `by_value` has both samples' shares at each of the sorted `values`.
    """
    upto = np.cumsum(by_value, axis=1)
    gap = upto[0] - upto[1]
    tail = abs(gap).max()  # the largest change of a half-line's share: Kolmogorov's distance
    interval = np.ptp(np.append(gap, 0))  # of any interval's share: Kuiper's distance
    atom = abs(by_value[0] - by_value[1])  # the change of each value's share
    medians = [sample.quantile(0.5) for sample in samples]
    at_medians = abs(gap[np.searchsorted(values, medians).clip(max=len(gap) - 1)]).max()
    if atom.max() > 0.6 * interval:
        (text,) = _texts(reading, [values[atom.argmax()]])
        yield _of_shares(VALUE_PREFIX + text, *by_value[:, atom.argmax()])
    elif interval > 1.6 * tail:
        ranges = [[sample.quantile(share) for share in (0.1, 0.9)] for sample in samples]
        text = "middle 80% from {}..{} to {}..{}".format(*_texts(reading, np.ravel(ranges)))
        yield Change("middle 80%", ranges[0], ranges[1], text, interval)
    else:
        # On this scale chance moves a small share as far as a large one, so a tail can stand out.
        moved = abs(np.diff(np.arcsin(upto.clip(0, 1) ** 0.5), axis=0)[0])
        shift = abs(medians[1] - medians[0])
        level = upto[:, moved.argmax()].clip(0, 1).mean()  # of the quantile that changed most
        travel = np.ptp([sample.quantile(level) for sample in samples])
        if at_medians < tail / 2 or not shift or (tail < 0.5 and travel > 2 * shift):
            limit = _round_limit(values, moved)
            below = upto[:, values.searchsorted(limit, "right") - 1].clip(0, 1)
            what, shares = ("above", 1 - below) if below.mean() > 0.5 else ("up to", below)
            change = _of_shares(f"values {what} {_texts(reading, [limit])[0]}", *shares)
            yield change._replace(size=tail)
        else:
            text = "median from {} to {}".format(*_texts(reading, medians))
            yield Change("median", medians[0], medians[1], text, at_medians)


def _round_limit(values: np.ndarray, moved: np.ndarray) -> float:
    """The number with the fewest digits that shows nearly as much as the best one does."""
    best = values[moved.argmax()]
    for digits in range(15 if best else 0):
        step = 10.0 ** (np.floor(np.log10(abs(best))) - digits)
        limits = np.array([float(f"{step * way(best / step):.15g}") for way in (np.floor, np.ceil)])
        shown = np.append(0, moved)[values.searchsorted(limits, "right")]
        if shown.max() >= 0.97 * moved.max():
            return float(limits[shown.argmax()])
    return float(best)


def _of_shares(what: str, before: float, after: float) -> Change:
    gap = abs(after - before)
    digits = sum(1 for limit in (0.03, 0.003) if gap < limit)  # a small gap needs more
    shares = (percent(share, digits if 0 < share < 1 else 0) for share in (before, after))
    text = "{} from {} to {}".format(what, *shares)
    mean = np.clip((before + after) / 2, 0, 1)
    noise = 3 * (mean * (1 - mean)) ** 0.5  # three standard errors
    return Change(what, float(before), float(after), text, size=round(gap, 9), noise=noise)


def _texts(reading: Reading, values: Sequence[float] | np.ndarray) -> list[str]:
    """The values as text with three digits, or more if it takes them to show the differences."""
    if reading.dates:
        with contextlib.suppress(OverflowError, ValueError, OSError):
            moments = (datetime.datetime.fromtimestamp(86400 * v, datetime.UTC) for v in values)
            return [f"{moment:%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00") for moment in moments]
    step, size = np.diff(np.unique(values)).min(initial=np.inf), np.abs(values).max()
    digits = max(3, int(np.log10(size / step) + 2.5) if step < size else 0)
    texts = [
        f"{v:.0f}" if 10 ** (digits - 1) <= abs(v) < 1e15 else f"{v:.{min(digits, 15)}g}"
        for v in values
    ]
    return [f"{text} {reading.unit}" if reading.unit else text for text in texts]
