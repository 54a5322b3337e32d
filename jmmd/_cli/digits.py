"""Columns whose samples differ in their last digits, which does not make the rows changed ones.

This compares the samples, so the test never sees it. Only the size of the change does.
"""

import numpy as np

_MOST_DECIMALS = 12
_LOOKED_AT = 2000  # values of a column, from which its precision is judged
_FINE = 0.05  # of a column's spread; a coarser rounding loses something real
_TWINS = 0.01  # of the least gap between one sample's values, within which the other's are the same


def at_one_precision(x: np.ndarray, y: np.ndarray) -> tuple[list[np.ndarray], dict[int, float]]:
    """The rows without such differences, and the largest that was taken out of each feature."""
    rows, moves = [x, y], dict[int, float]()
    for i in range(x.shape[1]):
        alike = _alike(x[:, i], y[:, i])
        gaps = abs(np.concatenate(alike) - np.append(x[:, i], y[:, i]))
        if np.count_nonzero(gaps) >= 0.05 * min(len(x), len(y)):
            rows = rows if moves else [x.copy(), y.copy()]
            rows[0][:, i], rows[1][:, i] = alike
            moves[i] = gaps.max()
    return rows, moves


def _alike(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    """Both columns, with the coarser one's value for each that differs in its last digits only."""
    some = [np.unique(values[:: len(values) // _LOOKED_AT + 1]) for values in (a, b)]
    decimals = list(map(_decimals, some))
    counts = list(map(len, some))
    unit = 10.0 ** -min(decimals)
    if decimals[0] != decimals[1] and unit <= _FINE * min(a.std(), b.std()):
        slack = 0.5000001 * unit  # a tie may have been rounded either way
        others = [values.round(min(decimals)) for values in (a, b)]
    elif 1 < min(counts) <= max(counts) <= _LOOKED_AT / 4:  # among more, it would not show
        slack = _TWINS * min(abs(a).max() / 10, *(np.diff(values).min() for values in some))
        others = [a, b]
    else:
        return [a, b]
    coarse = np.unique((a, b)[np.argmin(decimals)])
    nearest = [coarse.take(coarse.searchsorted(values - slack), mode="clip") for values in (a, b)]
    return [
        np.where(abs(near - values) <= slack, near, other)
        for near, values, other in zip(nearest, (a, b), others, strict=True)
    ]


def _decimals(values: np.ndarray) -> int:
    """The decimals that suffice for nine values in ten, and for all but a filled-in median."""
    unfit = (np.sum(~np.isclose(values, values.round(n), 1e-15, 0)) for n in range(_MOST_DECIMALS))
    spared = max(len(values) // 10, 1 if len(values) > 2 else 0)
    return next((n for n, count in enumerate(unfit) if count <= spared), _MOST_DECIMALS)
