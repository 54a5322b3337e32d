"""Which pairings of x's rows with y's a test of independence compares.

Rows are dealt at random into bundles, in turns. A permutation of the bundles gives each row of x
the row of y that was dealt in the same turn to another bundle. Such permutations are a group, so
the test is exact, and any sum over rows follows from one table of bundles against bundles. The few
rows that fill no turn make one more bundle, which keeps its partners.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import xp
from jmmd._checks import check_fits
from jmmd._designs.selection import arrange, capacity, count, draw_permutations, permute
from jmmd._devices import Engine, combine, num_devices, places_here
from jmmd._samples import Sample

ROOM = 33  # bundles, with the one that stays


class Pairings(NamedTuple):
    """Rows by turn and then by bundle, and the pairings. The first is the observed one."""

    samples: list[Sample]
    chosen: Array  # `(ROOM², pairings)`: whether a bundle of x meets a bundle of y


def pairings(engine: Engine, key: Array, samples: list[Sample], size: int) -> Pairings:
    rows = samples[0]
    check_fits(32.0 * ROOM**2 * size, f"{size:,} permutations", "Lower num_permutations")
    (deal_key, key), n = _random.split(key), count(engine, rows)
    bundles = n // xp.maximum(-(-n // (ROOM - 1)), 1)
    turns, most = n // xp.maximum(bundles, 1), -(-capacity(engine, rows) // (ROOM - 1))
    share = ROOM * -(-(most + most // (ROOM // 2)) // num_devices(engine))

    def rank_at(places: Array) -> Array:
        turn, bundle = places // ROOM, places % ROOM
        rank = xp.where(bundle < bundles, turn * bundles + bundle, turns * bundles + turn)
        return xp.where((turn < turns) & (bundle <= bundles), rank, n)

    bits, room = draw_permutations(deal_key), share * num_devices(engine)
    dealt = [
        arrange(engine, [own], lambda at: permute(bits, rank_at(at), n), room, room)
        for own in samples
    ]
    luck = (_random.bits(key, (size + 1, ROOM)) >> 1).astype(np.int32)
    luck = xp.where(xp.arange(size + 1)[:, None] == 0, 0, luck)
    partner = xp.argsort(xp.where(xp.arange(ROOM) < bundles, luck, 2**31 - 1), stable=True)
    chosen = (partner[..., None] == xp.arange(ROOM)).reshape(size + 1, -1).T
    kept = rank_at(places_here(engine, share)) < n
    return Pairings([own._replace(mask=kept) for own in dealt], chosen.astype(rows.points.dtype))


def crossed(engine: Engine, left: Array, right: Array) -> Array:
    """`(ROOM², p, q)`: each two bundles' sums of products of p features of x with q of y."""
    p, q = left.shape[1], right.shape[1]
    found = left.reshape(-1, ROOM * p).T @ right.reshape(-1, ROOM * q)
    return combine(engine, found).reshape(ROOM, p, ROOM, q).swapaxes(1, 2).reshape(-1, p, q)


def crossed_matrices(left: Array, right: Array) -> Array:
    """`(ROOM², ROOM²)`: the inner products of those sums, from the features' Gram matrices."""
    turns = len(left) // ROOM
    a, b = (
        k.reshape(turns, ROOM, turns, ROOM).transpose(1, 3, 0, 2).reshape(ROOM**2, -1)
        for k in (left, right)
    )
    return (a @ b.T).reshape((ROOM,) * 4).swapaxes(1, 2).reshape(ROOM**2, -1)
