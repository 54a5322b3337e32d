"""The shortcut for one column and a kernel that a few running sums can carry along it.

Sorted rows are cut into short blocks. Pairs within one make a tile. All earlier rows reach a block
through a state, which a matrix moves along the line.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import scan, stop_gradient, xp
from jmmd._designs.units import Parts
from jmmd._devices import distinct_share
from jmmd._engine.blocks import from_biased
from jmmd._engine.gram import Gram
from jmmd._engine.labellings import Labelling, Quadratic, Tables
from jmmd._engine.rows import over_rows
from jmmd._engine.sums import Sums
from jmmd._formulas.terms import Term
from jmmd._pytree import STATIC, Frozen, Static, is_traced
from jmmd._samples.rows import Rows, lengthened
from jmmd._types import PyTree, Real

_BLOCK, _LABELLED_BLOCK = 16, 128  # rows; many labellings have large states
_FEW = 256  # pooled rows, whose order is blind to the labels, that give the kernel's size
_FARTHEST = 200.0  # in lengths, where exp(-s) is 0 and its products are still finite
_MATERN = {  # 2 nu, and the terms of a `Line`
    "laplace": (1, (1.0,)),
    "matern1": (1, (1.0,)),
    "matern3": (3, (1.0, 1.0)),
    "matern5": (5, (1.0, 1.0, 2 / 3)),
}


class Line(Frozen):
    """k = Σ terms[p] exp(-s) s^p / p!, with s = |x - y| / length; or -|x - y| if there are none.

    A state holds the weighted sum of each exp(-s) s^p / p!, and then of what those lack to 1, or of
    the distance. So nothing cancels under a wide kernel.
    """

    length: Real
    terms: tuple[float, ...] = dataclasses.field(metadata=STATIC)

    def moved(self, distance: Array) -> Array:
        """`(..., state, state)`: the matrix that moves a state this far."""
        zero, one = xp.zeros_like(distance), xp.ones_like(distance)
        size = len(self.terms)
        if not size:
            return xp.stack([xp.stack([one, zero], -1), xp.stack([distance, one], -1)], -2)
        s = xp.minimum(distance / self.length, _FARTHEST)
        poisson = [xp.exp(-s) * (s**p if p else 1) / math.factorial(p) for p in range(size + 1)]
        rows = [[*poisson[p::-1], *[zero] * (size - p)] for p in range(size)]
        rows.append([*(_tail(s, poisson, p) for p in range(size, 0, -1)), one])
        return xp.stack([xp.stack(row, -1) for row in rows], -2)

    def reader(self, level: Array) -> Array:
        """The vector whose product with a state is the sum of k - level."""
        if not self.terms:
            return xp.stack([-level, xp.full_like(level, -1)])
        return xp.stack([term - level for term in (*self.terms, 0)])

    @property
    def kink(self) -> Real:
        """The slope just beyond a tie, for a kernel of under two terms. The others are smooth."""
        return -1 / self.length


def line_of(term: Term) -> Line | None:
    """The term as running sums carry it, or None if they cannot."""
    if term.profile == "energy":
        return Line(1.0, ())
    if term.profile not in _MATERN:
        return None
    twice_nu, terms = _MATERN[term.profile]
    return Line(xp.reshape(term.scale, ()) / twice_nu**0.5, terms)


@dataclasses.dataclass(frozen=True, eq=False)
class SortedGram(Gram):
    """`mmd2`, `tables` and `quadratic` take time n log n. The other sums visit the pairs."""

    line: Line

    def mmd2(self, x: Rows, y: Rows, unbiased: bool) -> Array:
        points, weight = xp.concatenate([x.data, y.data]), xp.concatenate([x.weight, y.weight])
        order = xp.argsort(stop_gradient(points[:, 0]))
        points, weight = points[order, 0], weight[order]
        second = order >= len(x.weight)  # whether each sorted row is from y
        signed = xp.where(second, weight, -weight)
        columns = [signed, *([weight * ~second, weight * second] if unbiased else [])]
        rows = Rows(points, xp.stack(columns, axis=1))
        form, _ = self._forms(rows, Partial(_as_given), _BLOCK)
        if is_traced(points) and len(self.line.terms) < 2:
            ties = [_tied_distances(points, stop_gradient(column)) for column in columns]
            form -= self.line.kink * xp.stack(ties)
        biased = form[0] + self.summand.plan.diagonal * xp.sum(signed**2)
        if not unbiased:
            return biased
        within = [
            value - self.summand.plan.diagonal * distinct_share(self.engine, sample.weight)
            for value, sample in zip(form[1:], (x, y), strict=True)
        ]
        return from_biased(self.engine, x, y, biased, within)

    def tables(self, points: Array, parts: Parts) -> Tables:
        if parts.unit is not None:
            return super().tables(points, parts)
        part, weight, *_ = parts.places(self.engine, len(points))
        order = xp.argsort(points[:, 0])
        rows = Rows((points[order, 0], parts.side[part][order]), weight[order])
        columns = Partial(_in_cells, Static(parts.cells))
        inside, _, read, arrived = self._along(_block_table, rows, columns, _LABELLED_BLOCK)
        across = read.reshape(-1, parts.cells).T @ arrived.reshape(-1, parts.cells)
        return Tables((inside + across + across.T)[None], *self._sizes(points))

    def quadratic(self, points: Array, design: Labelling) -> Quadratic:
        places = design.places(self.engine, len(points))
        if design.units(places.data) is not None or design.strata(places.data) is not None:
            return super().quadratic(points, design)
        order = xp.argsort(points[:, 0])
        rows = Rows((points[order, 0], places.data[order]), places.weight[order])
        form, linear = self._forms(rows, Partial(_labelled, design), _LABELLED_BLOCK)
        return Quadratic(form[None, :-1], linear[None, :-1], form[-1:], *self._sizes(points))

    def _sizes(self, points: Array) -> tuple[Array, Array]:
        """`Tables.typical` and `Tables.mean_square`, from a few of the rows."""
        few = points[:: len(points) // _FEW][:_FEW]
        values = self.summand.matrix(few, few)[np.triu_indices(_FEW, 1)]
        typical = self.summand.magnitude * xp.sqrt(xp.mean((values / self.summand.magnitude) ** 2))
        return typical[None], xp.mean((values + self.summand.level) ** 2)[None]

    def _along(
        self, within: Callable[[Array, Array], Sums], rows: Rows, columns: Partial, height: int
    ) -> tuple[PyTree, PyTree, Array, Array]:
        """Go along the sorted rows in blocks. `columns` gives a block's points and its vectors v.

        Returns what `within` makes of v and Kv in the blocks, in total and for each; and for each
        block but the first, the v that read a state, and the state of all earlier rows.
        """
        rows = lengthened(rows, -(-len(rows.weight) // height) * height)
        blocks = jax.tree.map(lambda array: array.reshape(-1, height, *array.shape[1:]), rows)
        starts = stop_gradient(jax.tree.leaves(blocks)[0][:, 0])
        ends = xp.append(starts[1:], stop_gradient(jax.tree.leaves(rows)[0][-1]))
        plan = self.summand.plan
        real = xp.ones_like(starts)  # as a weight, it is 0 for the blocks that pad a tile
        visit = Partial(_blocks, self.line, plan.tile, plan.level, columns, Partial(within))
        sums = over_rows(self.engine, visit, Rows((blocks, starts, ends), real), height)
        by_block, sent, read = sums.a
        return sums.total, by_block, read[1:], _carried(self.line, ends, sent)[:-1]

    def _forms(self, rows: Rows, columns: Partial, height: int) -> tuple[Array, Array]:
        """v'Kv and v'Ku over distinct pairs of sorted rows, for each column v and the last, u."""
        _, (inside, with_last), read, arrived = self._along(_block_forms, rows, columns, height)
        across = xp.sum(read * arrived[..., -1:] + read[..., -1:] * arrived, axis=1)
        # Along a contiguous axis, where NumPy adds pairwise.
        parts = (
            xp.concatenate([inside, 2 * xp.sum(read * arrived, axis=1)]),
            xp.concatenate([with_last, across]),
        )
        form, linear = (part.T.copy().sum(axis=1) for part in parts)
        return form, linear


def _as_given(block: Rows) -> tuple[Array, Array]:
    return block.data, block.weight


def _labelled(design: Labelling, block: Rows) -> tuple[Array, Array]:
    points, places = block.data
    return points, design.centred(design.labels(places), places, block.weight)


def _in_cells(cells: Static, block: Rows) -> tuple[Array, Array]:
    points, cell = block.data
    return points, (cell[:, None] == jnp.arange(cells.value)) * block.weight[:, None]


def _blocks(
    line: Line, tile: Partial, level: Array, columns: Partial, within: Partial, rows: Rows
) -> Sums:
    def one(block: Rows, start: Array, end: Array) -> tuple[Array, Array, Array, Array]:
        points, v = columns(block)
        inside = jnp.where(jnp.eye(len(v), dtype=bool), 0, tile([points], [points])) @ v
        sent = line.moved(end - points)[..., 0].T @ v
        read = (line.reader(level) @ line.moved(points - start)).T @ v
        return v, inside, sent, read

    v, inside, sent, read = jax.vmap(one)(*rows.data)
    sums = within(v * rows.weight[:, None, None], inside)
    return Sums(sums.total, (sums.a, sent, read))


def _block_forms(v: Array, inside: Array) -> Sums:
    return Sums(None, (jnp.sum(v * inside, axis=1), jnp.einsum("br,brc->bc", inside[..., -1], v)))


def _block_table(v: Array, inside: Array) -> Sums:
    return Sums(v.reshape(-1, v.shape[-1]).T @ inside.reshape(-1, v.shape[-1]))


def _carried(line: Line, ends: Array, sent: Array) -> Array:
    """At the end of each block, the state of all rows so far. Each step doubles its reach."""
    places, steps = xp.arange(len(ends)), (len(ends) - 1).bit_length()

    def step(states: Array, reach: Array) -> tuple[Array, None]:
        source = xp.maximum(places - reach, 0)
        move = line.moved(ends - ends[source]) * (places >= reach)[:, None, None]
        earlier = states[source]
        return states + sum(move[..., [i]] * earlier[:, [i]] for i in range(move.shape[-1])), None

    return scan(step, sent, 2 ** np.arange(steps), steps)[0]


def _tail(s: Array, poisson: list[Array], first: int) -> Array:
    """The sum of exp(-s) s^p / p! from p = `first` on."""
    powers = range(first + (8 if s.dtype == np.float32 else 15), first, -1)
    small = xp.minimum(s, 0.5)
    series = functools.reduce(lambda value, p: 1 + value * small / p, powers, 1)
    return xp.where(s < 0.5, poisson[first] * series, 1 - sum(poisson[:first]))


@jax.custom_jvp
def _tied_distances(points: Array, weight: Array) -> Array:
    """The weighted distances between tied rows of different blocks: 0, but with a slope.

    States give a tie the slope of one side, where tiles give it none.
    """
    return jnp.zeros_like(points, shape=())


@_tied_distances.defjvp
def _tied_distances_jvp(
    primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[Array, Array]:
    points, weight = primals
    places, size = jnp.arange(len(points)), len(points)
    new = jnp.append(True, points[1:] != points[:-1])
    first = jax.lax.cummax(jnp.where(new, places, 0))
    end = jax.lax.cummin(jnp.where(jnp.roll(new, -1), places + 1, size), reverse=True)
    before, start = jnp.append(0, jnp.cumsum(weight)), places - places % _BLOCK
    earlier = before[start] - before[jnp.minimum(first, start)]
    stop = jnp.minimum(start + _BLOCK, size)
    later = before[jnp.maximum(end, stop)] - before[stop]
    return _tied_distances(*primals), 2 * (weight * (earlier - later)) @ tangents[0]
