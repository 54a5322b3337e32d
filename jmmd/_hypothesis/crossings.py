"""Statistics of x against y under every pairing: of two kernels, and of two columns."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike

from jmmd._arrays import scan, top, xp
from jmmd._designs.pairings import ROOM, crossed, crossed_matrices
from jmmd._designs.selection import float_count, hashed, subsample
from jmmd._devices import Engine, gathered, local, total
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.rows import over_rows
from jmmd._engine.sums import Sums
from jmmd._hypothesis.columns import RANK_ROWS, Ranks, closest_pairs, ranks_among, regression
from jmmd._hypothesis.statistics import forms_of
from jmmd._kernels.base import Kernel
from jmmd._numerics import quotient
from jmmd._samples.rows import Rows
from jmmd._samples.sample import Sample
from jmmd._scales import sorted_columns

_LANDMARKS, _COMPONENTS = 256, 64  # of a kernel, on many rows
_LEAST_EIGENVALUE = 1e-5  # as a share of the largest
_COLUMN_PAIRS, _MOST_COLUMNS = 1024, 64  # of x with y, and of y
_MAX_PAIRS = 64  # of one sample's own columns
_FEATURE_PAIRS = 2**17  # of all x's columns with all y's, that are tried under every pairing
_PATTERNS = 8  # of signs, by stratum
_STILL = 1e-4  # a squared z-score that is only rounding


class Variable(NamedTuple):
    """x or y. All that is fitted to it comes from a subsample that is drawn for it alone."""

    rows: Sample  # as they were dealt
    head: Sample
    averaging: Array | None = None  # takes each block's mean, if there are teams

    def mapped(self, change: Callable[[Array], Array]) -> "Variable":
        rows, head = (
            sample._replace(points=change(sample.points)) for sample in (self.rows, self.head)
        )
        return self._replace(rows=rows, head=head)

    @property
    def ranks(self) -> Ranks:
        return ranks_among(sorted_columns(self.head), self.head.mask.sum())

    @property
    def correlation(self) -> Array:
        return regression(self.head.points, self.head.mask.sum())[1]

    def normal_scores(self) -> "Variable":
        ranks = self.ranks
        scores = ranks._replace(by_rank=ranks.by_rank[:, :1])
        return self.mapped(lambda points: scores(points)[0][..., 0])


def variable(engine: Engine, key: Array, rows: Sample, averaging: Array | None = None) -> Variable:
    """A sample with a random subsample of its own."""
    return Variable(rows, subsample(engine, key, [rows], RANK_ROWS), averaging)


def kernel_components(engine: Engine, side: Variable, kernel: Kernel, exact: bool) -> Array:
    """A kernel's centred Gram matrix, or else its leading principal components for each row."""
    here, rows = local(engine), side.rows
    gram = bind(here, kernel, frame_of(here, side.head))
    if exact:
        points = gathered(engine, rows.points)
        return _centred(gram.summand.matrix(points, points), gathered(engine, rows.mask))
    points, kept = side.head.points[:_LANDMARKS], side.head.mask[:_LANDMARKS]
    values, vectors = xp.linalg.eigh(_centred(gram.summand.matrix(points, points), kept))
    values, vectors = values[-_COMPONENTS:], vectors[:, -_COMPONENTS:]
    vectors = kept[:, None] * (vectors - xp.mean(vectors, axis=0, where=kept[:, None]))
    values = xp.where(values > _LEAST_EIGENVALUE * abs(values[-1]), values, np.inf)
    visit = Partial(_components, gram.against(points, vectors * values**-0.5))
    components = over_rows(here, visit, Rows(gram.summand.widened(rows.points), None)).a
    return _deviations(engine, components, side)


def hsic_by_pairing(
    engine: Engine, left: Array, right: Array, chosen: Array, exact: bool
) -> tuple[Array, Array]:
    """n² HSIC under each pairing, from the `kernel_components` of x and y, and its rounding."""
    if exact:
        table = crossed_matrices(left, right)
    else:
        sums = crossed(engine, left, right).reshape(len(chosen), -1)
        table = sums @ sums.T
    values = forms_of(table, chosen)[0]
    return values, 1e-3 * values.std() + 64 * np.finfo(values.dtype).eps * abs(values).max()


def column_products(
    engine: Engine, x: Variable, y: Variable, chosen: Array, one_hot: Sequence[Array]
) -> tuple[dict[str, Array], Array]:
    """For each column of x and each pairing, the largest squared z-score of each kind.

    A column's features are its normal score, the square of that, and cosines of its rank. Where x
    or y is `one_hot`, linear scores add up over its classes, as in an analysis of variance. The
    second result is the linear score of x as a whole.
    """
    x_is_one_hot, y_is_one_hot = one_hot
    columns = x.rows.points.shape[1]
    few, ranks = _fewer_columns(y, beside=columns), x.ranks
    theirs = few.ranks(few.rows.points)[0]
    right = _standardised(engine, theirs.reshape(len(theirs), -1), y)
    # Principal components would hide one column of many, so each also has its first features.
    depth = 2 if 4 * columns * y.rows.points.shape[1] <= _FEATURE_PAIRS else 1
    if few is not y:
        scores = y.rows.points
        every = _standardised(engine, xp.hstack([scores, scores**2][:depth]), y)
    most = min(y.rows.points.shape[1], _FEATURE_PAIRS // columns)

    def of_column(summed: Array, column: tuple[Array, ...]) -> tuple[Array, dict[str, Array]]:
        ordered, ends, values = column
        ours = Ranks(ordered[None], ends[None], ranks.by_rank)(values[:, None])[0][:, 0]
        left = _standardised(engine, ours, x)
        z = _squared_z(engine, left, right, x, chosen).reshape(len(left.T), *theirs.shape[1:], -1)
        linear, z = z[0, :, 0], z.max(axis=1)
        kinds = {
            "linear": z[0, 0],
            "quadratic": xp.maximum(z[1, :2].max(axis=0), z[0, 1]),
            "curved": xp.maximum(z[2:, 0].max(axis=0), z[0, 2:].max(axis=0)),
            "other": z[1:, 1:].max(axis=(0, 1)),
        }
        if few is not y:
            z = _squared_z(engine, left[:, :depth], every, x, chosen, depth * most)
            linear, squares = xp.split(z.reshape(-1, z.shape[-1]), [most])
            kinds["linear"] = xp.maximum(kinds["linear"], linear.max(axis=0))
            kinds["quadratic"] = xp.maximum(kinds["quadratic"], squares.max(axis=0, initial=0))
        kinds["linear"] = xp.where(y_is_one_hot, _as_one(linear.sum(axis=0)), kinds["linear"])
        if x.rows.strata is not None:
            signed = left[:, :1] * stratum_signs(x.rows.strata, left.dtype)
            normal_scores = right[:, :: theirs.shape[2]]  # each column's first feature
            z = _squared_z(engine, signed, normal_scores, x, chosen)
            kinds["by stratum"] = _as_one(z.sum(axis=0)).max(axis=0)
        return summed + linear, kinds

    start = xp.zeros_like(x.head.points, shape=(most, chosen.shape[1]))
    summed, kinds = scan(of_column, start, (ranks.ordered, ranks.ends, x.rows.points.T), columns)
    by_classes = xp.where(y_is_one_hot, summed.sum(axis=0), summed.max(axis=0))
    return kinds, xp.where(x_is_one_hot, by_classes, kinds["linear"].max(axis=0))


def is_one_hot(engine: Engine, rows: Sample) -> Array:
    """Whether each row marks one of three or more classes."""
    cells = rows.points.reshape(len(rows.points), -1)
    marks = ((cells == 0) | (cells == 1)).all(axis=1) & (cells.sum(axis=1) == 1)
    return (total(engine, ~marks) == 0) & (cells.shape[1] > 2)


def interactions(engine: Engine, x: Variable, y: Variable, chosen: Array) -> Array:
    """The largest squared z-score of a product of two columns of one with a column of the other."""

    def largest(left: Array, right: Array) -> Array:
        left, right = _standardised(engine, left, x), _standardised(engine, right, x)
        return _squared_z(engine, left, right, x, chosen).max(axis=(0, 1), initial=0)

    x, y = _fewer_columns(x), _fewer_columns(y)
    statistics = [xp.zeros_like(chosen[0])]
    if x.rows.points.shape[1] > 1:
        statistics.append(largest(column_pair_products(x), y.rows.points))
    if y.rows.points.shape[1] > 1:
        statistics.append(largest(x.rows.points, column_pair_products(y)))
    return xp.stack(statistics).max(axis=0)


def column_pair_products(side: Variable) -> Array:
    """For each row, the products of the most correlated pairs of its columns."""
    first, second = closest_pairs(side.correlation, _MAX_PAIRS)
    return side.rows.points[:, first] * side.rows.points[:, second]


def stratum_signs(strata: Array, dtype: DTypeLike) -> Array:
    """`(rows, patterns)`: signs by stratum, under which opposite relations do not cancel."""
    bits = hashed(strata)[:, None] >> xp.arange(_PATTERNS, dtype=np.uint32)
    return 1 - 2 * (bits & 1).astype(dtype)


def _fewer_columns(side: Variable, beside: int = 1) -> Variable:
    """Normal scores, or their leading components if they are too many `beside` so many others."""
    most = int(np.clip(_COLUMN_PAIRS // beside, 1, _MOST_COLUMNS))
    if side.rows.points.shape[1] <= most:
        return side
    vectors = xp.linalg.eigh(side.correlation).eigenvectors[:, -most:]
    return side.mapped(lambda points: points @ vectors)


def _components(against: Partial, rows: Rows) -> Sums:
    return Sums(None, against(rows.data))


def _centred(matrix: Array, kept: Array) -> Array:
    means = xp.mean(matrix, axis=1, where=kept)
    return kept * kept[:, None] * (matrix - means - means[:, None] + xp.mean(means, where=kept))


def _deviations(engine: Engine, values: Array, side: Variable) -> Array:
    """Each value less the mean of the rows that its row can swap with. Rounding counts as 0."""
    kept, size = side.rows.mask[:, None], float_count(engine, side.rows)
    if side.averaging is None:
        means = total(engine, kept * values) / size
    else:
        means = (side.averaging @ values.reshape(-1, ROOM, values.shape[1])).reshape(values.shape)
    deviations = kept * (values - means)
    return deviations * (total(engine, deviations**2) > 1e-6 * total(engine, kept * values**2))


def _standardised(engine: Engine, values: Array, side: Variable) -> Array:
    """The values with a mean of 0 and a sum of squares of 1."""
    deviations = _deviations(engine, values, side)
    return quotient(deviations, xp.sqrt(total(engine, deviations**2)))


def _squared_z(
    engine: Engine,
    left: Array,
    right: Array,
    side: Variable,
    chosen: Array,
    most: int | None = None,
) -> Array:
    """`(p, q, pairings)`, or for the `most` features of `right` that some pairing matches best.

    That choice is blind to which pairing is the observed one.
    """
    table = crossed(engine, left, right)
    if most is not None and most < right.shape[1]:
        promise = abs(table).reshape(ROOM, ROOM, -1).max(axis=1).sum(axis=0)
        table = table[..., top(promise, most)]
    sums = (table.reshape(len(table), -1).T @ chosen).reshape(*table.shape[1:], -1)
    squares = float_count(engine, side.rows) * sums**2
    if side.averaging is None:
        return squares
    return squares / (squares.mean(axis=-1, keepdims=True) + _STILL)  # a unit's rows move together


def _as_one(sums: Array) -> Array:
    """A sum of squared z-scores under each pairing, as about one that is as surprising."""
    terms = sums.mean(axis=-1, keepdims=True)
    ratio = xp.maximum(quotient(sums, terms), 1)
    return terms * (ratio - 1 - xp.log(ratio))
