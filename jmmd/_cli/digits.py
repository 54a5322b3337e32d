"""Columns whose samples differ in their last digits, which does not make the rows changed ones.

This compares the samples, so the test never sees it. Only the size of the change does.
"""

import itertools
from typing import Any

import numpy as np

_MOST_DECIMALS, _LOOKED_AT = 12, 2000
_FINE = 0.05  # of a column's spread; a coarser rounding loses something real
_TWINS = 0.01  # of the least gap between one sample's values, within which the other's are the same


def at_one_precision(x: Any, y: Any) -> tuple[list[Any], dict[int, str]]:
    """The rows without such differences, and what the difference was in each feature with one."""
    rows, differences = [x, y], dict[int, str]()
    for i, make_alike in itertools.product(range(x.shape[1]), (_rounded_alike, _twins_merged)):
        if found := make_alike(rows[0][:, i], rows[1][:, i]):
            rows = rows if differences else [own.copy() for own in rows]
            rows[0][:, i], rows[1][:, i] = found[:2]
            differences.setdefault(i, found[2])
    return rows, differences


def _rounded_alike(a: np.ndarray, b: np.ndarray) -> tuple[Any, Any, str] | None:
    decimals = [_decimals(own) for own in (a, b)]
    fewer = min(decimals)
    if decimals[0] == decimals[1] or 10.0**-fewer > _FINE * min(a.std(), b.std()):
        return None
    counts = (f"over {_MOST_DECIMALS}" if n > _MOST_DECIMALS else n for n in decimals)
    coarse = np.unique((a, b)[decimals.index(fewer)])

    def rounded(values: np.ndarray) -> np.ndarray:
        """To a value of the coarser sample if there is one, as halves may have gone either way."""
        slack = 0.5000001 * 10.0**-fewer
        near = coarse[coarse.searchsorted(values - slack).clip(max=len(coarse) - 1)]
        return np.where(abs(near - values) <= slack, near, values.round(fewer))

    return rounded(a), rounded(b), "it has {} decimals against {}".format(*counts)


def _decimals(values: np.ndarray) -> int:
    """That nine values in ten need at most. Another may be the median that fills the blanks."""
    some = _some_values(values)
    for count in range(_MOST_DECIMALS + 1):
        if np.isclose(some, some.round(count), 1e-15, 0).mean() >= 0.9:
            return count
    return _MOST_DECIMALS + 1


def _some_values(values: np.ndarray) -> np.ndarray:
    return np.unique(values[:: len(values) // _LOOKED_AT + 1])


def _twins_merged(a: np.ndarray, b: np.ndarray) -> tuple[Any, Any, str] | None:
    if len(_some_values(a)) > _LOOKED_AT / 4:  # a shift so small would not show among so many
        return None
    ours, theirs = np.unique(a), np.unique(b)
    if min(len(ours), len(theirs)) < 2:
        return None
    slack = _TWINS * min(np.diff(own).min() for own in (ours, theirs))
    near = ours[ours.searchsorted(b - slack).clip(max=len(ours) - 1)]
    moves = abs(near - b)
    twinned = (moves > 0) & (moves <= np.minimum(slack, _TWINS / 10 * abs(ours).max()))
    if twinned.mean() < 0.05:
        return None
    return (
        a,
        np.where(twinned, near, b),
        f"its values are the same to within {moves[twinned].max():.1g}",
    )
