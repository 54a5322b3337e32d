"""Plain checks of a table against a reference, for the ways in which feeds break.

These compare the tables, so no feature of a test that is to be exact may depend on them.
"""

import re
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from jmmd._tables import times
from jmmd._tables.arrivals import are_the_same, earlier_copies, row_hashes
from jmmd._tables.columns import Cells
from jmmd._tables.frames import Table, by_folded_name, row_count
from jmmd._tables.identifiers import DATES, IDENTIFIERS, ROW_NUMBERS
from jmmd._tables.nested import paired_parts
from jmmd._tables.rates import PLAINLY, Allowances, Failure, Rate, TableNames, risen, shares_of
from jmmd._tables.recipes import kind_of
from jmmd._text import listed

RESENT, COPIES, RELABELLED = "resent", "copies", "relabelled copies"
_USUAL = 0.8  # of a column's identifiers, whose form is then the column's
_SWING = 2.5  # the `Rate.swing` of copies, of a commonest label and of blanks that a test sees
_BEYOND_CHANCE = 1.5  # times the equal rows that shuffled columns have
_LONGER = 10  # times a table's rows, among which the reference's equal ones are counted
_MANY = 0.1  # of a file's rows
_MOST_COPIES = 3  # of one row. A row that comes far more often is a default, and no copy


def failures(
    reference: Table, table: Table, keys: Collection[str], rules: Allowances
) -> list[Failure]:
    """What is broken in `table`. Its columns are looked at if their folded names are in `keys`."""
    if not row_count(table):
        return [Failure("no rows", None, f"{rules.labels[1]} has no rows.")]
    names = by_folded_name(reference), by_folded_name(table)
    failed = [
        Failure("schema", name, f"{name!r} is in {rules.labels[i]} and not in {rules.labels[j]}.")
        for i, j in ((0, 1), (1, 0))
        for key, name in names[i].items()
        if key in keys and key not in names[j]
    ]
    a, b = Table(), Table()  # the parts of the shared columns
    rates: list[Rate] = []
    for key, name in (item for item in names[0].items() if item[0] in names[1]):
        for ending, pair in paired_parts(name, reference[name], table[names[1][key]]):
            a[name + ending], b[name + ending] = pair
            rates += cell_rates(name, ending, *pair, rules.labels) if key in keys else ()
    if row_count(a) == row_count(table) and not failed and _is_resent(a, b):
        return [resent(*rules.labels)]
    failed += risen([*_copies(a, b, rules.labels), *rates], rules)
    copied = any(failure.check == COPIES for failure in failed)
    return [failure for failure in failed if not (copied and failure.check == RELABELLED)]


def _is_resent(a: Table, b: Table) -> bool:
    """Whether both have the same rows. Mostly the first column differs, which spares the rest."""
    for name in a:
        if not np.array_equal(np.sort(row_hashes([a[name]])), np.sort(row_hashes([b[name]]))):
            return False
    hashes = row_hashes(a.values()), row_hashes(b.values())
    return np.array_equal(*hashes) or are_the_same(*hashes)


def resent(earlier: str, later: str) -> Failure:
    """The failure of a table that is a copy of an earlier one."""
    return Failure(RESENT, None, f"{later} is a copy of {earlier}: it has the same rows.")


def came_before(
    rows: np.ndarray, reference: np.ndarray, earlier: Mapping[str, np.ndarray], rules: Allowances
) -> list[Failure]:
    """Whether many of these hashes are an earlier file's, far more than are the reference's."""
    rates, usual = [], np.isin(reference, rows)
    for path, old in earlier.items():
        if (count := np.isin(rows, old).sum()) >= _MANY * len(rows):
            text = (
                f"{count:,} of {len(rows):,} new rows of {rules.labels[1]} are copies from {path}."
            )
            rates.append(Rate(Failure("old rows", None, text), usual, np.isin(old, rows)))
    return risen(rates, rules._replace(leeway=PLAINLY))[-1:]


def cell_rates(
    column: str, ending: str, a: np.ndarray, b: np.ndarray, labels: TableNames
) -> Iterator[Rate]:
    """The cells of one part of a column that are blank, unreadable or out of place."""
    name = column + ending

    def rate(check: str, fault: str, before: np.ndarray, after: np.ndarray) -> Rate:
        text = f"{name!r} {fault} {shares_of(before, after, labels)}"
        if check != "blanks" and after.any():
            usual = set(map(str, a[before][:1000]))
            example = min(map(str, b[after][:1000]), key=usual.__contains__)
            example = re.sub(r"(T00:00:00)?(\.0+)?$", "", example)
            text += f" One such cell is {listed([example])}."
        return Rate(Failure(check, column, text), before, after)

    kind = kind_of(name, a)
    first, later = (kind.reading.later(name, v, kind.words, exact=False) for v in (a, b))
    blanks = rate("blanks", "is blank", first.missing, later.missing)
    yield blanks if kind.reason else blanks._replace(swing=_SWING)
    unread = first.codes >= 0, later.codes >= 0  # the cells that are still text
    if kind.reason == DATES:
        yield rate("unreadable values", "is no date", *unread)
        far = times.far_days(first.numbers, later.numbers)
        yield rate("far dates", "has a date far from the rest", *far)
    elif kind.numeric:
        unit = f" in {kind.reading.unit!r}" if kind.reading.unit else ""
        yield rate("unreadable values", f"is not a number{unit}", *unread)
    if kind.reason not in (None, DATES):
        first, later = first.as_text(), later.as_text()
        if kind.reason == IDENTIFIERS and not kind.numeric and (odd := _odd_forms(first, later)):
            yield rate("unreadable values", "has an unusual form", *odd)
        before, after = _commonest(first), _commonest(later)
        if after.sum() > 2 * max(1, before.sum()):
            repeated = rate("repeated values", "has one and the same value", before, after)
            yield repeated._replace(swing=_SWING)


def _odd_forms(*columns: Cells) -> list[np.ndarray]:
    """Where labels are not made of the kinds of character that are usual in the first column."""

    def form(word: str) -> str:
        return "".join(sorted({"9" if c.isdigit() else "a" if c.isalpha() else c for c in word}))

    forms = [cells.spread(list(map(form, cells.words)), "") for cells in columns]
    distinct, counts = np.unique(forms[0][forms[0] != ""], return_counts=True)
    if not counts.size or counts.max() < _USUAL * counts.sum():
        return []
    return [~np.isin(column, ["", distinct[counts.argmax()]]) for column in forms]


def _commonest(cells: Cells) -> np.ndarray:
    """Where a column of words has its commonest one, if that repeats."""
    counts = np.append(1, cells.counts)
    return (cells.codes == counts.argmax() - 1) & (counts.max() > 1)


def copied_columns(reference: Table, check: str) -> list[str]:
    """The columns in which rows must be equal to be `COPIES`, or to be `RELABELLED` ones."""
    if check == COPIES:
        return list(reference)
    labels = IDENTIFIERS, ROW_NUMBERS
    return [name for name, cells in reference.items() if kind_of(name, cells).reason not in labels]


def _copies(a: Table, b: Table, labels: TableNames) -> Iterator[Rate]:
    """Rows of `b` that repeat, more often than they would if each column were shuffled.

    More rows have more equals by chance. So a far longer reference is taken in stretches, and a
    shorter one counts for less, unless every row of `b` comes twice.
    """
    rng = np.random.default_rng(0)
    stretch = np.arange(row_count(a)) // (_LONGER * row_count(b))
    for check, but in ((RELABELLED, ", but for their identifiers,"), (COPIES, "")):
        if not (names := copied_columns(a, check)):
            continue
        rows = row_hashes(b[name] for name in names)
        copies = earlier_copies(rows)
        if not copies.any():
            return  # with more columns there are none either
        shuffled = earlier_copies(row_hashes(rng.permutation(b[name]) for name in names))
        shuffled *= len(names) > 1  # shuffling a lone column keeps all its copies
        usual = earlier_copies(row_hashes(a[name] for name in names) + stretch.astype(np.uint64))
        before, after, chance = ((n > 0) & (n <= _MOST_COPIES) for n in (usual, copies, shuffled))
        if after.sum() > _BEYOND_CHANCE * chance.sum():
            text = f"There are copies of other rows{but} {shares_of(usual > 0, copies > 0, labels)}"
            counts = np.unique(rows, return_counts=True)[1]
            worth = min(1, np.sum(usual == 0) / len(counts)) ** 1.5 if any(counts % 2) else 1
            yield Rate(Failure(check, None, text), before, after, swing=_SWING, worth=worth)
