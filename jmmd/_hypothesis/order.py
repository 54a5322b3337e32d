"""What the order of the rows shows: whether they are a series, or were only sorted."""

import statistics
from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd._arrays import each, may_be, stop_gradient, top, while_loop, xp
from jmmd._checks import require
from jmmd._designs.selection import capacity, count, take
from jmmd._devices import Engine
from jmmd._samples.sample import Sample
from jmmd._series import neighbour_correlation, rank_features

ROWS_READ, _COLUMNS_CUT, _FEWEST_ROWS = 10_000, 16, 16
_ROWS_PER_CLASS, _MOST_CLASSES, _MOST_RESTARTS = 16, 128, 8
# Each of these has a value for rows that are plainly alike, and one for those that may be.
_FALSE_SERIES = 1e-3, 0.05  # a bound on the chance that independent rows seem so
_LEAST_CORRELATION = 0.05, 0.0
_MARGIN_IN_CLASSES = 2.0  # standard errors. Taking out the steps already lowers a correlation
_BEYOND_CLASSES = 0.25  # a correlation that even small classes do not leave


class Likeness(NamedTuple):
    """Whether rows depend on their neighbours, and not by sorting."""

    plain: Array
    likely: Array


def likeness(engine: Engine, *samples: Sample) -> Likeness:
    """Whether samples whose rows go together are series, judged from their first 10,000 rows.

    The neighbours must be alike in every sample. Sorting makes them so too. So the answer is no if
    any column is in order, or if a few steps in each column's level, as between classes, explain
    all the likeness in one sample and most of it in the others.
    """
    heads = [_first_rows(engine, sample) for sample in samples]
    alike, left = map(xp.stack, zip(*map(_alike, heads), strict=True))
    unexplained = (left > np.array(_LEAST_CORRELATION)).all(axis=0) | (left > _BEYOND_CLASSES).any(
        axis=0
    )
    is_sorted = xp.stack(list(map(_has_sorted_column, heads))).any()
    enough = heads[0].mask.sum() >= _FEWEST_ROWS
    return Likeness(*(alike.all(axis=0) & unexplained & ~is_sorted & enough))


def require_no_series(engine: Engine, *pairs: list[Sample]) -> Array:
    """Refuse an x and a y that are plainly series, in each of the forms that are given."""
    if pairs[0][0].groups is not None:
        return xp.asarray(True)
    plain = likeness(engine, *pairs[0]).plain
    for pair in pairs[1:] if may_be(plain) else ():
        plain &= likeness(engine, *pair).plain
    return require(
        ~plain,
        "The rows of both x and y resemble their neighbours, as in a time series, and two "
        "unrelated series would seem to depend on each other. If the rows are in the order of "
        "time, pass jmmd.time_blocks(x) as x. If they are independent, shuffle both together.",
    )


def _first_rows(engine: Engine, sample: Sample) -> Sample:
    """The first rows as a matrix, the same on every device. Masked copies of the last fill it."""
    places = np.arange(min(capacity(engine, sample), ROWS_READ))
    head = stop_gradient(take(engine, [sample], places))
    points = head.points.reshape(len(places), -1)
    return head._replace(points=points, mask=places < count(engine, sample))


def _has_sorted_column(head: Sample) -> Array:
    """Whether a column rises or falls, or holds codes that each fill one long run."""
    rows, size = head.points, head.mask.sum()
    moves, ordered = xp.diff(rows, axis=0), xp.sort(rows, axis=0)
    runs = 1 + xp.count_nonzero(moves, axis=0)
    distinct = 1 + xp.count_nonzero(xp.diff(ordered, axis=0), axis=0)
    # A Metropolis chain stays on each value for one run too, but its moves are not whole.
    classes = (runs == distinct) & (4 * runs <= size) & (moves == moves.round()).all(axis=0)
    # A constant column is in order, and so by chance is one with a rare value in its first row.
    commonest = (head.mask[:, None] & (rows == rows[size // 2])).sum(axis=0)
    return xp.any((_rises(moves) | _rises(-moves) | classes) & (size - commonest > 2))


def _rises(moves: Array) -> Array:
    """For each column, whether it never falls, or only to start again within a few classes."""
    ups, downs = xp.maximum(moves, 0), xp.maximum(-moves, 0)
    falls = xp.count_nonzero(downs, axis=0)
    few = falls <= xp.minimum(xp.count_nonzero(ups, axis=0) // _ROWS_PER_CLASS, _MOST_RESTARTS)
    return (falls == 0) | (few & (3 * downs.sum(axis=0) > ups.sum(axis=0)))


def _alike(head: Sample) -> tuple[Array, Array]:
    """Whether any column is plainly or likely alike, and how alike they are without steps."""
    features, size = rank_features(head), head.mask.sum()
    chances = np.divide(_FALSE_SERIES, features.shape[1])
    margins = np.array([[-statistics.NormalDist().inv_cdf(chance)] for chance in chances])
    bounds = neighbour_correlation(features, margins, size)
    likeliest = top(bounds[0], min(_COLUMNS_CUT, features.shape[1]))
    alike = bounds[:, likeliest] > np.array(_LEAST_CORRELATION)[:, None]
    columns = (features[:, likeliest] * alike.any(axis=0)).T  # the others need no work
    rests = each(lambda column: _without_steps(column, head.mask), columns).T
    left = xp.where(alike, neighbour_correlation(rests, _MARGIN_IN_CLASSES, size), -1)
    return alike.any(axis=1), left.max(axis=1)


def _without_steps(centred: Array, kept: Array) -> Array:
    """The values less the mean of their stretch. Stretches are split while that explains much."""
    places, size = xp.arange(len(kept)), kept.sum()
    most = xp.minimum(size // _ROWS_PER_CLASS, _MOST_CLASSES)
    rounding = 1e-6 * centred @ centred

    def split(state: tuple[Array, ...]) -> tuple[Array, ...]:
        """Each row knows the start and the end of its stretch, whose values add up to 0."""
        values, start, end, splits, _ = state
        sums, before, after = xp.cumsum(values), places + 1 - start, end - places - 1
        means = sums / before, -sums / xp.maximum(after, 1)
        gains = xp.where(kept & (after > 0), sums * (means[0] - means[1]), 0)
        last = gains.argmax()
        noise = (values @ values - gains[last]) * xp.log(size) / size
        pays = (gains[last] > xp.maximum(noise, rounding)) & (splits < most)
        stretch = pays & kept & (start == start[last])
        left, right = stretch & (places <= last), stretch & (places > last)
        values = (values - left * means[0][last] - right * means[1][last]).astype(values.dtype)
        start, end = xp.where(right, last + 1, start), xp.where(left, last + 1, end)
        return values, start, end, splits + 1, pays

    zeros = xp.zeros_like(centred, places.dtype)
    whole = centred, zeros, zeros + size, zeros[0], zeros[0] == 0
    rest = while_loop(lambda state: state[-1], split, whole)[0]
    return rest * (rest @ rest > rounding)
