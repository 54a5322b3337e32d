"""A kernel made ready for the rows of one call, as a function of two tiles; and their algebra."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence, Sized
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import stop_gradient, xp
from jmmd._formulas.distances import DistanceForm
from jmmd._numerics import added_up, middle
from jmmd._types import AnyArray, Count, PyTree, Real

PROBE_ROWS = 10


@dataclasses.dataclass(frozen=True)
class Frame:
    """Where the rows of a call lie: a probe of a few typical ones and, if concrete, all of them."""

    probe: Array
    rows: tuple[Array, ...] = ()
    size: int = 0  # the number of rows, if only `Gram.mmd2` or a test's sums are asked for
    centred: bool = True  # whether a levelled plan may leave out an a(x) + a(y)
    equal_weights: bool = False  # whether no sample has a mask, weights or groups
    form: DistanceForm = DistanceForm.BY_TILE

    @functools.cached_property
    def origin(self) -> Array:
        return stop_gradient(middle(self.probe))

    @functools.cached_property
    def radius(self) -> float:
        """No row is farther from the origin."""
        offsets = (rows - self.origin[: rows.shape[1]] for rows in self.rows)
        squared = max((np.einsum("ij,ij->i", z, z).max() for z in offsets), default=np.inf)
        underflow = self.probe.shape[1] * np.finfo(self.probe.dtype).tiny
        return float(np.sqrt(squared + underflow))


class Centring(NamedTuple):
    """The a(x) + a(y) that a plan leaves out of a polynomial. Far from 0, it drowns the rest."""

    far: Array  # whether the rows are far from 0; if not, a(x) is 0
    offsets: Partial  # embedded rows -> a(x)
    # (rows, an anchor near each) -> embedded rows. A tile holds only for pairs with one anchor.
    embed_about: Partial


class Plan(NamedTuple):
    """A kernel made ready for the rows of a frame.

    MMD ignores a constant added to the kernel. Tiles therefore come with a typical value, the
    level, already subtracted, which keeps the digits that differ between pairs.
    """

    embed: Partial  # run once on all rows
    tile: Partial  # (embedded a, embedded b) -> k(a, b) - level
    level: Array
    diagonal: Array  # k(x, x) - level, for the rows of the probe
    centring: Centring | None = None


def plain_plan(embed: Partial, gram: Partial, frame: Frame, levelled: bool) -> Plan:
    """The plan for a Gram function that has no more exact way to subtract its level."""
    rows = embed(frame.probe)
    # Not square, so that a kernel which mixes up its two arguments is caught by its shape.
    values = gram(rows[:-1], rows)
    level = stop_gradient(middle(xp.diag(values, 1))) if levelled else xp.zeros((), values.dtype)
    return Plan(embed, Partial(_lowered_tile, gram, level), level, xp.diag(values) - level)


def unchanged(rows: Array) -> Array:
    """The identity, as a function that a `Partial` can hold."""
    return rows


def probe_ranks(count: Count) -> AnyArray:
    """Which rows make the probe: spread out, and no row next to itself."""
    step = count // PROBE_ROWS + (count < PROBE_ROWS)  # at least 1, for a count that may be traced
    return np.arange(PROBE_ROWS) * step % count


def counted_places(counts: Array, ranks: Callable[[Array], AnyArray]) -> Array:
    """The places of some rows among those that count. `ranks` gets how many there are of those."""
    so_far = xp.cumsum(counts)
    wanted = ranks(xp.maximum(so_far[-1], 1))
    return xp.minimum(xp.sum(so_far <= wanted[:, None], axis=1), len(counts) - 1)


def embedded_plan(embed: Partial | None, plan: Plan) -> Plan:
    """The plan for rows that `embed` maps first."""
    if embed is None:
        return plan
    if centring := plan.centring:
        centring = centring._replace(embed_about=Partial(on_outputs, embed, centring.embed_about))
    return plan._replace(embed=Partial(on_outputs, embed, plan.embed), centring=centring)


def on_outputs(embed: Partial, function: Partial, *rows: Array) -> PyTree:
    """`function` of what `embed` makes of each set of rows."""
    return function(*map(embed, rows))


def sum_plan(plans: Sequence[Plan]) -> Plan:
    """The plan for the sum of these plans' kernels."""
    if len(plans) == 1:
        return plans[0]
    embeds, tiles, levels, diagonals, parts = zip(*plans, strict=True)
    plan = Plan(
        Partial(apply_each, embeds),
        Partial(_sum_tile, tiles),
        added_up(levels),
        added_up(diagonals),
    )
    if not any(parts):
        return plan
    far = functools.reduce(operator.or_, (part.far for part in parts if part))
    about = Partial(_each_about, embeds, [part and part.embed_about for part in parts])
    offsets = Partial(_sum_offsets, [part and part.offsets for part in parts])
    return plan._replace(centring=Centring(far, offsets, about))


def product_plan(p: Plan, q: Plan) -> Plan:
    """The plan for the product of two kernels, whose plans are from a frame that is not centred."""
    levels = p.level, q.level
    return Plan(
        Partial(apply_each, (p.embed, q.embed)),
        Partial(_product_tile, p.tile, q.tile, levels),
        p.level * q.level,
        _product(p.diagonal, q.diagonal, levels),
    )


def scaled_plan(weight: Real | None, plan: Plan) -> Plan:
    """The plan for a multiple of a kernel. A weight of None is 1."""
    if weight is None:
        return plan
    embed, tile, level, diagonal, centring = plan
    centring = centring and centring._replace(offsets=Partial(times, weight, centring.offsets))
    tile = Partial(times, weight, tile)
    return Plan(embed, tile, weight * level, weight * diagonal, centring)


def _lowered_tile(gram: Partial, level: Array, a: Array, b: Array) -> Array:
    return gram(a, b) - level


def _sum_tile(tiles: tuple[Partial, ...], a: PyTree, b: PyTree) -> Array:
    return added_up(f(*rows) for f, *rows in zip(tiles, a, b, strict=True))


def _product_tile(
    left: Partial, right: Partial, levels: tuple[Array, Array], a: PyTree, b: PyTree
) -> Array:
    return _product(left(a[0], b[0]), right(a[1], b[1]), levels)


def _product(p: Array, q: Array, levels: tuple[Array, Array]) -> Array:
    """The product of two kernels less its level, from each of them less its own."""
    return p * q + levels[0] * q + levels[1] * p


def times(weight: Array, function: Partial, *rows: PyTree) -> Array:
    """A multiple of what the function gives."""
    return weight * function(*rows)


def apply_each(functions: Sequence[Partial], rows: Array) -> list[PyTree]:
    """What each of the functions makes of the rows."""
    return [function(rows) for function in functions]


def filled_tile(value: Array, a: Array, b: Sized) -> Array:
    """The tile of a constant kernel."""
    return xp.full((len(a), len(b)), value, a.dtype)


def _each_about(
    embeds: Sequence[Partial], abouts: Sequence[Partial | None], rows: Array, anchors: Array
) -> list[PyTree]:
    pairs = zip(embeds, abouts, strict=True)
    return [embed(rows) if about is None else about(rows, anchors) for embed, about in pairs]


def _sum_offsets(parts: Sequence[Partial | None], rows: list[PyTree]) -> Array:
    pairs = zip(parts, rows, strict=True)
    return added_up(offsets(embedded) for offsets, embedded in pairs if offsets is not None)
