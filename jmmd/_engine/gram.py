"""What a back end supplies. Estimators and tests are written once, above it."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import xp
from jmmd._designs.selection import count, unit_weights
from jmmd._designs.units import Parts
from jmmd._devices import Engine, total
from jmmd._engine.blocks import MMD2, Pairs, block_weights, from_sums
from jmmd._engine.rounding import Rounding, with_digits
from jmmd._formulas.plans import Frame
from jmmd._samples import Sample
from jmmd._samples.buckets import extended
from jmmd._samples.rows import Rows

WITHIN_STRATA = 2.0  # pairs within one stratum count this much more, so opposite changes show too
FACTORS = (0, 1), (0, 0), (1, 1)  # the two kernels in `both` of `Products`, and in its squares
_FEW_CELLS = 32  # up to here, a product with indicators beats a scatter


class Moments(NamedTuple):
    """A block's weighted sums, without a row's pair with itself, in the Gram's `magnitude`."""

    a: Array  # for each row of the first sample, the sum of k over the second
    b: Array  # the other way round
    square: Array  # the sum of k^2 over all pairs
    shift: Any = 0.0  # to add to the sum within a sample, see `FeatureGram._with_excess`


class Products(NamedTuple):
    """Weighted sums of two kernels k and l, on rows that go together."""

    both: Array  # of k l, over all pairs
    rows: list[Array]  # for each row, of k and of l over the others
    squares: list[Any]  # of k² and of l² over all pairs, or None twice


class Quadratic(NamedTuple):
    """Sums under centred labels v, for K that is 0 within units. The first axis is the kernel."""

    form: Array  # v'Kv, for each labelling
    linear: Array  # v'K1, likewise
    total: Array  # 1'K1
    typical: Array  # the size of the terms that were added, and so of their rounding
    mean_square: Array  # of k over distinct pairs; NaN if no tile was made


class Tables(NamedTuple):
    """`Gram.table` over pairs of different units. The first axis is the kernel."""

    sums: Array
    typical: Array  # as in `Quadratic`
    mean_square: Array


class Strata(NamedTuple):
    """For each row of a sample."""

    label: Array
    anchor: Array  # one row of its stratum, the same in all samples


class Labelling(Protocol):
    """What a Gram asks of a design."""

    def places(self, engine: Engine, rows: int) -> Rows:
        """The place of each of this device's pooled rows, and its share of the part there."""

    def labels(self, places: Array) -> Array:
        """For each place and labelling, a byte at most. The last labelling is a spare."""

    def centred(self, labels: Array, places: Array, weight: Array) -> Array:
        """The labels as weighted numbers that sum to 0, with the spare replaced by `weight`."""

    def units(self, places: Array) -> Any:
        """A number for each one's unit, or None if each row is one. If not, this is a `Parts`."""

    def strata(self, places: Array) -> Any:
        """Likewise."""

    @property
    def size(self) -> Array:
        """The number of parts, as a float."""

    @property
    def columns(self) -> int:
        """The number of labellings, with the spare."""


class Grams(Protocol):
    """One kernel or several, as a permutation test sums them."""

    def tables(self, points: Array, parts: Parts) -> Tables:
        """Sums between bundles of the pooled rows, from which those of any labelling follow."""

    def quadratic(self, points: Array, design: Labelling) -> Quadratic:
        """Sums over the pooled rows under every labelling, where a table would be too large."""


class Widths(Protocol):
    """One radial kernel at many bandwidths."""

    def moments(self, samples: Sequence[Rows], pairs: Pairs) -> list[Moments]:
        """Those of `Gram`, in a `magnitude` of 1, with a last axis of bandwidths."""

    @property
    def levels(self) -> Array:
        """What the sums leave out of each kernel."""


@dataclasses.dataclass(frozen=True, eq=False)
class Gram(abc.ABC):
    """The matrix of a kernel over some samples, which is never built.

    If `levelled`, a back end may compute with the kernel less any a(x) + a(y). That keeps digits,
    and leaves MMD alone. Methods take the samples, from `rows_of`, and the blocks that are wanted.
    Tiles give every method, and each other back end replaces those that it does better.
    """

    engine: Engine
    kernel: Any  # for rows that are `widened`
    frame: Frame
    width: int | None  # that rows are padded to
    levelled: bool

    def mmd2(self, x: Rows, y: Rows, unbiased: bool) -> Array:
        """V or U of two samples, whose rows are all independent."""
        sums = self.mean([x, y], list(MMD2), unbiased)
        return from_sums(sums, block_weights(self.engine, x, y, unbiased))

    @abc.abstractmethod
    def mean(self, samples: Sequence[Rows], pairs: Pairs, distinct: bool) -> list[Array]:
        """Each block's sum of k times both weights; if `distinct`, with no row against itself."""

    @abc.abstractmethod
    def apply(self, samples: Sequence[Rows], pairs: Pairs) -> list[Array]:
        """For each row of a block's first sample, the weighted sum of k over its second.

        Like `table`, it has k less the `offsets` of both rows.
        """

    @abc.abstractmethod
    def own(self, points: Array) -> Array:
        """For each row, what `apply` takes as k of that row and itself."""

    @abc.abstractmethod
    def within_strata(
        self, samples: Sequence[Rows], strata: Sequence[Strata], pairs: Pairs, distinct: bool
    ) -> list[Any]:
        """As `apply`, over each row's own stratum: the sum of k, and the weight that it has."""

    @abc.abstractmethod
    def against(self, anchors: Array, weights: Array) -> Partial:
        """`apply` as a function of one tile of `widened` rows, for few anchors and many weights."""

    @abc.abstractmethod
    def columns(self, points: Array) -> Partial:
        """The function from a row's place to k between it and each row, as `apply` takes k."""

    @abc.abstractmethod
    def products(self, other: "Gram", rows: Rows, distinct: bool, squares: bool) -> Products:
        """With another kernel. The rows' `data` is a pair, with the points that each one takes."""

    @abc.abstractmethod
    def moments(self, samples: Sequence[Rows], pairs: Pairs) -> list[Moments]:
        """What variances are made of."""

    @abc.abstractmethod
    def tables(self, points: Array, parts: Parts) -> Tables:
        """As in `Grams`."""

    @abc.abstractmethod
    def quadratic(self, points: Array, design: Labelling) -> Quadratic:
        """As in `Grams`."""

    @abc.abstractmethod
    def table(self, points: Array, parts: Parts, distinct: bool) -> Array:
        """`(cells, cells)`: weighted sums of k; if `distinct`, none within a unit."""

    @abc.abstractmethod
    def matrix(self, a: Array, b: Array) -> Array:
        """The block itself, for a few rows on one device."""

    @property
    def checks_input(self) -> bool:
        """Whether every sum is NaN if a row is not finite, or a parameter is out of range."""
        return False

    @abc.abstractmethod
    def offsets(self, points: Array, anchors: Any = None) -> Any:
        """a(x) for each row, or None if it is constant. With `anchors`, as in `within_strata`."""

    @property
    @abc.abstractmethod
    def is_centred(self) -> Any:
        """Whether `mean` leaves out more than `level`. It may be traced."""

    def checked(
        self, value: Array, samples: Sequence[Rows], unbiased: bool, anchors: Any = None
    ) -> Array:
        """An MMD² of these samples if it has three digits; if not, NaN or an error."""
        if self.kernel._is_bounded():
            return value
        return with_digits(value, self.rounding(samples, anchors), unbiased)

    @abc.abstractmethod
    def rounding(self, samples: Sequence[Rows], anchors: Any = None) -> Rounding:
        """How large the terms of an MMD of these samples are. `anchors` has an array for each."""

    @property
    @abc.abstractmethod
    def level(self) -> Any:
        """The constant that `mean` leaves out of the kernel, if that is all it leaves out."""

    @property
    @abc.abstractmethod
    def magnitude(self) -> Any:
        """The kernel's size, in which `moments` are given so that their squares stay in range."""

    @property
    @abc.abstractmethod
    def diagonal(self) -> Array:
        """k(x, x) for a few typical rows, in `magnitude`."""

    def widened(self, points: Array) -> Array:
        return points if self.width is None else extended(points, self.width, points.ndim - 1)


def rows_of(engine: Engine, *samples: Sample) -> list[Rows]:
    """The samples' points, with each row's share of its sample."""

    def shares(sample: Sample) -> Array:
        points, weights = sample.points, sample.mask if sample.weights is None else sample.weights
        if sample.groups is not None:
            weights = unit_weights(engine, sample)
        if weights is None:
            return xp.full_like(points, 1 / count(engine, sample), shape=len(points))
        weights = weights.astype(points.dtype)
        return weights / total(engine, weights)

    return [Rows(s.points, shares(s), unit=s.groups) for s in samples]


def by_cell(cell: Array, weight: Array, values: Array, cells: int) -> Array:
    """`(cells, columns)`: the weighted sums of the rows of a matrix in each cell."""
    if cells <= _FEW_CELLS:
        return ((cell == xp.arange(cells)[:, None]) * weight) @ values
    return jax.ops.segment_sum(weight[:, None] * values, cell, cells)


def unit_of(level: Array) -> Array:
    """A size in which the values of an unbounded kernel can be squared."""
    return xp.maximum(xp.abs(level), 1)


def sizes_of(level: Array, square: Array, total: Array, parts: Array) -> tuple[Array, Array]:
    """`typical` and `mean_square`, from the sums of (k - level)² in `unit_of` and of k - level."""
    pairs = parts * (parts - 1)
    typical = unit_of(level) * xp.sqrt(square / pairs)
    return typical, typical**2 + 2 * level * total / pairs + level**2
