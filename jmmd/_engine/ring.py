"""The one way from sums on the rows at hand to sums on all rows.

On a mesh, each device keeps its rows and meets a copy of the others' in turn, round a ring.
Concrete rows are cut into pieces, which meet in the same way.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._arrays import tracing
from jmmd._devices import Engine, combine, num_devices
from jmmd._engine.blocks import Pairs
from jmmd._engine.ops import cpu
from jmmd._engine.ops.spec import Side
from jmmd._engine.sums import Sums, added, both_orders, checkpoint, zeros_of
from jmmd._engine.tiles import power_below
from jmmd._types import PyTree

Meet = Callable[[list[Side]], Sums]  # the sums within one side, or between two

# Pairs times columns in one call on concrete rows. Native code takes about a second for so many, so
# Ctrl-C is heard soon, and only two pieces of the rows are copied at a time.
_WORK_PER_CALL = 2**36
_PROFILE_COLUMNS = 16  # that cost as much as a kernel's profile
_SLOWER_IN_TILES = 4


def over_blocks(engine: Engine, meet: Meet, sides: Sequence[Side], pairs: Pairs) -> list[Sums]:
    """For each block, `meet` added up over all rows. Sums for rows stay on the rows' device."""

    def block(i: int, j: int) -> Sums:
        met = [sides[i]] if i == j else [sides[i], sides[j]]
        if are_at_hand(engine, met):
            return meet(met)
        return (_round_the_ring if tracing() else _piece_by_piece)(engine, meet, *met)

    blocks = itertools.starmap(block, pairs)
    return [sums._replace(total=combine(engine, sums.total)) for sums in blocks]


def are_at_hand(engine: Engine, sides: Sequence[Side]) -> bool:
    """Whether one operation takes all their rows."""
    if tracing():
        return num_devices(engine) == 1
    return max(len(side.weights) for side in sides) <= _piece_length(engine, sides[0])


def half_way(devices: int) -> tuple[np.ndarray, np.ndarray]:
    """The hops that reach each pair of devices, and their shares: opposite devices meet twice."""
    hops = np.arange(1, devices // 2 + 1)
    return hops, np.where(2 * hops == devices, 0.5, 1.0)


def _round_the_ring(engine: Engine, meet: Meet, home: Side, guest: Side | None = None) -> Sums:
    devices = num_devices(engine)
    route = half_way(devices) if guest is None else (np.arange(devices), np.ones(devices))

    # A gradient fetches each guest again. Passed on as a carry, all would be kept for it.
    @checkpoint
    def host(hops: Array, share: Array) -> Sums:
        sums = meet([home, _sent(engine, guest or home, hops)])
        sums = jax.tree.map(lambda leaf: share.astype(leaf.dtype) * leaf, sums)
        return sums._replace(b=_sent(engine, sums.b, -hops % devices))

    hops, shares = map(jnp.asarray, route)
    start = zeros_of(host(hops[0], shares[0]))
    sums, _ = jax.lax.scan(lambda sums, at: (added(sums, host(*at)), None), start, (hops, shares))
    return sums if guest else added(meet([home]), both_orders(sums))


def _sent(engine: Engine, tree: PyTree, hops: Array) -> PyTree:
    """What the device `hops` places earlier on the ring holds."""
    ring = range(num_devices(engine))
    routes = ([(i, (i + step) % len(ring)) for i in ring] for step in ring)
    send = functools.partial(jax.lax.ppermute, axis_name=engine.axis_name)
    return jax.lax.switch(hops, [functools.partial(send, perm=route) for route in routes], tree)


def _piece_length(engine: Engine, side: Side) -> int:
    """The rows in one piece. It is a power of two, so that whole pieces need no padding."""
    cost = _PROFILE_COLUMNS + sum(leaf[0].size for leaf in jax.tree.leaves(side.points))
    cost *= 1 if cpu.is_default(engine) else _SLOWER_IN_TILES
    return power_below(math.isqrt(_WORK_PER_CALL // cost))


def _piece_by_piece(engine: Engine, meet: Meet, a: Side, b: Side | None = None) -> Sums:
    """`meet` on each pair of pieces of concrete rows, added up in float64."""
    step = _piece_length(engine, a)

    def pieces(side: Side) -> list[Side]:
        spans = (slice(start, start + step) for start in range(0, len(side.weights), step))
        return [jax.tree.map(itemgetter(span), side._replace(filled=None)) for span in spans]

    def add(sums: dict[int, PyTree], place: int, new: PyTree) -> None:
        new = jax.tree.map(np.float64, new)
        sums[place] = added(sums[place], new) if place in sums else new

    down, across = pieces(a), pieces(b or a)
    totals: dict[int, PyTree] = {}
    by_row: dict[int, PyTree] = {}
    by_column = by_row if b is None else {}
    for (i, first), (j, second) in itertools.product(enumerate(down), enumerate(across)):
        if b is None and j < i:
            continue
        itself = b is None and i == j
        sums = meet([first] if itself else [first, second])
        add(totals, 0, sums.total if b or itself else both_orders(Sums(sums.total)).total)
        add(by_row, i, sums.a)
        if not itself:
            add(by_column, j, sums.b)
    per_row = (
        jax.tree.map(lambda *parts: np.concatenate(parts), *map(sums.get, sorted(sums)))
        for sums in (by_row, by_column)
    )
    return jax.tree.map(lambda leaf: leaf.astype(a.weights.dtype), Sums(totals[0], *per_row))
