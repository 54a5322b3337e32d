"""Statistics of x against y under every pairing: of two kernels, and of two columns."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import in_turn, xp
from jmmd._designs.pairings import crossed, crossed_matrices
from jmmd._designs.selection import count, hashed, subsample
from jmmd._devices import Engine, gathered, local, total
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.rows import over_rows
from jmmd._engine.sums import Sums
from jmmd._hypothesis.columns import RANK_ROWS, Ranks, closest_pairs, ranks_among, regression
from jmmd._hypothesis.statistics import forms_of
from jmmd._numerics import quotient
from jmmd._samples.rows import Rows
from jmmd._samples.sample import Sample
from jmmd._scales import sorted_columns

_LANDMARKS, _COMPONENTS = 256, 64  # of a kernel, on many rows
_LEAST_EIGENVALUE = 1e-5  # as a share of the largest
_COLUMN_PAIRS, _MOST_COLUMNS = 1024, 64  # of x with y, and of y
_MAX_PAIRS = 64  # of one sample's own columns
_PATTERNS = 8


class Variable(NamedTuple):
    """x or y. All that is fitted to it comes from a subsample that is drawn for it alone."""

    rows: Sample  # as they were dealt
    head: Sample

    def mapped(self, change: Any) -> "Variable":
        return Variable._make(own._replace(points=change(own.points)) for own in self)

    @property
    def ranks(self) -> Ranks:
        return ranks_among(sorted_columns(self.head), self.head.mask.sum())

    def normal_scores(self) -> "Variable":
        ranks = self.ranks
        scores = ranks._replace(table=ranks.table[:, :1])
        return self.mapped(lambda points: scores(points)[0][..., 0])


def variable(engine: Engine, key: Array, rows: Sample) -> Variable:
    return Variable(rows, subsample(engine, key, [rows], RANK_ROWS))


def embedded(engine: Engine, own: Variable, kernel: Any, exact: bool) -> Array:
    """A kernel's centred Gram matrix, or else its leading principal components for each row."""
    here, rows = local(engine), own.rows
    gram = bind(here, kernel, frame_of(here, own.head))
    if exact:
        points = gathered(engine, rows.points)
        return _centred(gram.matrix(points, points), gathered(engine, rows.mask))
    points, kept = own.head.points[:_LANDMARKS], own.head.mask[:_LANDMARKS]
    values, vectors = xp.linalg.eigh(_centred(gram.matrix(points, points), kept))
    values, vectors = values[-_COMPONENTS:], vectors[:, -_COMPONENTS:]
    vectors = kept[:, None] * (vectors - xp.mean(vectors, axis=0, where=kept[:, None]))
    values = xp.where(values > _LEAST_EIGENVALUE * abs(values[-1]), values, np.inf)
    visit = Partial(_components, gram.against(points, vectors * values**-0.5))
    return _deviations(
        engine, over_rows(here, visit, Rows(gram.widened(rows.points), None)).a, rows
    )


def criteria(engine: Engine, left: Array, right: Array, chosen: Array, exact: bool) -> Any:
    """n² HSIC under each pairing, from two `embedded` kernels, and its rounding."""
    if exact:
        table = crossed_matrices(left, right)
    else:
        sums = crossed(engine, left, right).reshape(len(chosen), -1)
        table = sums @ sums.T
    found = forms_of(table, chosen)[0]
    return found, 1e-3 * found.std() + 64 * np.finfo(found.dtype).eps * abs(found).max()


def column_products(engine: Engine, x: Variable, y: Variable, chosen: Array) -> dict[str, Array]:
    """For each column of x and each pairing, the largest squared z-score of each kind.

    A column's features are its normal score, the square of that, and cosines of its rank.
    """
    y = fewer_columns(x, y)
    theirs = y.ranks(y.rows.points)[0]
    right, ranks = _standardised(engine, theirs.reshape(len(theirs), -1), y.rows), x.ranks

    def of_column(column: tuple[Array, Array, Array]) -> dict[str, Array]:
        ordered, ends, values = column
        ours = Ranks(ordered[None], ends[None], ranks.table)(values[:, None])[0][:, 0]
        z = _squared_z(engine, _standardised(engine, ours, x.rows), right, x.rows, chosen)
        z = z.reshape(len(z), *theirs.shape[1:], -1).max(axis=1)
        return {
            "linear": z[0, 0],
            "quadratic": xp.maximum(z[1, :2].max(axis=0), z[0, 1]),
            "curved": xp.maximum(z[2:, 0].max(axis=0), z[0, 2:].max(axis=0)),
            "other": z[1:, 1:].max(axis=(0, 1)),
        }

    return in_turn(of_column, (*ranks[:2], x.rows.points.T), len(ranks.ordered))


def interactions(engine: Engine, x: Variable, y: Variable, chosen: Array) -> Array:
    """The largest squared z-score of a product of two columns of one with a column of the other."""

    def largest(own: Variable, other: Variable, swapped: bool) -> Array:
        both = own_pairs(own), other.rows.points
        left, right = (_standardised(engine, v, own.rows) for v in both[:: 1 - 2 * swapped])
        return _squared_z(engine, left, right, own.rows, chosen).max(axis=(0, 1), initial=0)

    x, y = fewer_columns(None, x), fewer_columns(None, y)
    wide = [(a, b, a is y) for a, b in ((x, y), (y, x)) if a.rows.points.shape[1] > 1]
    return xp.stack([0 * chosen[0], *(largest(*pair) for pair in wide)]).max(axis=0)


def own_pairs(own: Variable) -> Array:
    """For each row, the products of the most correlated pairs of its columns."""
    correlation = regression(own.head.points, own.head.mask.sum())[1]
    first, second = closest_pairs(correlation, _MAX_PAIRS)
    return own.rows.points[:, first] * own.rows.points[:, second]


def stratum_signs(strata: Array, dtype: Any) -> Array:
    """`(rows, patterns)`: signs by stratum, under which opposite relations do not cancel."""
    bits = hashed(strata)[:, None] >> xp.arange(_PATTERNS, dtype=np.uint32)
    return 1 - 2 * (bits & 1).astype(dtype)


def fewer_columns(beside: Variable | None, own: Variable) -> Variable:
    """Normal scores, or their leading principal components if there are too many."""
    columns = 1 if beside is None else beside.rows.points.shape[1]
    most = int(np.clip(_COLUMN_PAIRS // columns, 1, _MOST_COLUMNS))
    if own.rows.points.shape[1] <= most:
        return own
    vectors = xp.linalg.eigh(regression(own.head.points, own.head.mask.sum())[1])[1][:, -most:]
    return own.mapped(lambda points: points @ vectors)


def _components(against: Partial, rows: Rows) -> Sums:
    return Sums(None, against(rows.data))


def _centred(matrix: Array, kept: Array) -> Array:
    means = xp.mean(matrix, axis=1, where=kept)
    return kept * kept[:, None] * (matrix - means - means[:, None] + xp.mean(means, where=kept))


def _deviations(engine: Engine, values: Array, rows: Sample) -> Array:
    kept, size = rows.mask[:, None], count(engine, rows).astype(values.dtype)
    return kept * (values - total(engine, kept * values) / size)


def _standardised(engine: Engine, values: Array, rows: Sample) -> Array:
    """To mean 0 and a sum of squares of 1. What varies by rounding alone becomes 0."""
    deviations = _deviations(engine, values, rows)
    squares = total(engine, deviations**2)
    varies = squares > 1e-6 * total(engine, rows.mask[:, None] * values**2)
    return quotient(deviations, varies * xp.sqrt(squares))


def _squared_z(engine: Engine, left: Array, right: Array, rows: Sample, chosen: Array) -> Array:
    """`(p, q, pairings)`."""
    table = crossed(engine, left, right)
    found = table.reshape(len(table), -1).T @ chosen
    return count(engine, rows).astype(found.dtype) * found.reshape(*table.shape[1:], -1) ** 2
