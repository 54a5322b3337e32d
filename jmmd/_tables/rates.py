"""Whether a kind of row has become commoner than chance allows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jmmd._text import percent

TableNames = tuple[str, str]  # of the reference and of the later table
_MOST_SWING = 0.1  # as a share of the rows
PLAINLY = 10  # the leeway of a rate to which the reference is only a rough guide


class Failure(NamedTuple):
    """A check that a table did not pass."""

    check: str
    column: str | None  # None if it is about whole rows
    text: str  # a sentence


class Rate(NamedTuple):
    """The rows of the reference and of a later table that a check objects to."""

    failure: Failure  # if they have become commoner
    before: np.ndarray
    after: np.ndarray
    swing: float = 0.5  # by how many times itself their share can grow in a sound feed
    worth: float = 1  # what a sound row of the reference counts for


class Allowances(NamedTuple):
    """How far a rate may rise before its check fails, and what to call the tables."""

    labels: TableNames
    level: float  # the most that the chance of any false failure may be
    tolerance: float = 0  # the share of the rows by which a rate may rise
    leeway: float = 1  # the factor by which its odds may grow besides
    units: Sequence[np.ndarray] = ()  # each table's labels, if rows that share one are dependent


def risen(rates: Iterable[Rate], rules: Allowances) -> list[Failure]:
    """The failures of the rates that rose, by Fisher's exact test. They share the level."""
    candidates = [rate for rate in rates if rate.before.sum() + rate.after.sum() > 1]
    level = rules.level / max(1, len(candidates))
    return [
        rate.failure
        for rate in candidates
        if rate.after.sum() > 1
        and _pvalue(rate, rules.tolerance, rules.leeway) <= level
        and (not rules.units or _pvalue(_by_unit(rate, rules.units), 0, leeway=1) <= level)
    ]


def shares_of(before: np.ndarray, after: np.ndarray, labels: TableNames) -> str:
    """The end of a failure's sentence."""
    return (
        f"in {after.sum():,} of {len(after):,} rows of {labels[1]} ({percent(after.mean())}), "
        f"against {percent(before.mean())} of {labels[0]}."
    )


def _by_unit(rate: Rate, units: Sequence[np.ndarray]) -> Rate:
    """The rate with a unit in place of its rows, which is objected to if any of them is."""
    pairs = zip(units, (rate.before, rate.after), strict=True)
    before, after = (np.isin(np.unique(labels), labels[hits]) for labels, hits in pairs)
    return rate._replace(before=before, after=after)


def _pvalue(rate: Rate, tolerance: float, leeway: float) -> float:
    """The hypergeometric tail, once the reference is made as bad as the allowances permit."""
    share, rows = rate.before.mean(), len(rate.before)
    allowed = rows * min(share + min(rate.swing * share, _MOST_SWING) + tolerance, 1)
    size, observed = len(rate.after), int(rate.after.sum())
    hits = round(allowed * leeway) + observed
    sound = round((rows - allowed) * rate.worth) + size - observed
    counts = np.arange(max(0, size - sound), min(size, hits) + 1, dtype=float)
    # Each count's chance over that of the count before it.
    ratios = (hits - counts + 1) * (size - counts + 1) / (counts * (sound - size + counts)).clip(1)
    logs = np.cumsum(np.log(ratios))
    chances = np.exp(logs - logs.max())
    return float(chances[counts >= observed].sum() / chances.sum())
