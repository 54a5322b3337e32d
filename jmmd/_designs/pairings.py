"""Which pairings of x's rows with y's a test of independence compares.

Rows are dealt at random into bundles, in turns. A permutation of the bundles gives each row of x
the row of y that was dealt in the same turn to another bundle. Such permutations are a group, so
the test is exact, and any sum over rows follows from one table of bundles against bundles. The few
rows that fill no turn make one more bundle, which keeps its partners.

With groups or strata, units make teams of one size, each from one stratum. A team is dealt to a
block of as many bundles, a whole unit to each, and each block is permuted on its own.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import add_by, at_most, in_turn, put_by, xp
from jmmd._checks import check_fits, require
from jmmd._designs.selection import arrange, capacity, count, draw_permutations, permute
from jmmd._designs.units import kept_rows, look_up, renumbered, sum_within, turns_within
from jmmd._devices import Engine, combine, gathered, num_devices, places_here
from jmmd._samples import Sample

ROOM = 33  # bundles, with the one that stays
_FEWEST_TEAMS = 0, 0, 6, 2, 1  # by their size, for a p-value to reach 0.05


class Pairings(NamedTuple):
    """Rows by turn and then by bundle, and the pairings. The first is the observed one."""

    samples: list[Sample]
    chosen: Array  # `(ROOM², pairings)`: whether a bundle of x meets a bundle of y
    averaging: Array | None  # `(ROOM, ROOM)`: takes each block's mean, if there are teams
    sound: Array | bool  # whether each unit lies in one stratum


class _Deal(NamedTuple):
    rank_at: Callable[[Array], Array]  # each place's row, or a rank past the last if it is empty
    turns: int  # at most
    block_size: Array
    blocks: Array | int
    sound: Array | bool = True


def pairings(engine: Engine, key: Array, samples: list[Sample], size: int) -> Pairings:
    """`size` random pairings after the observed one. The samples share their mask and labels."""
    rows = samples[0]
    check_fits(32.0 * ROOM**2 * size, f"{size:,} permutations", "Lower num_permutations")
    deal_key, pairing_key = _random.split(key)
    plain = rows.groups is None and rows.strata is None
    deal = (_of_rows if plain else _of_teams)(engine, draw_permutations(deal_key), rows)
    per_device = ROOM * -(-deal.turns // num_devices(engine))
    room = per_device * num_devices(engine)
    kept = deal.rank_at(places_here(engine, per_device)) < count(engine, rows)
    dealt = [arrange(engine, [s._replace(groups=None)], deal.rank_at, room, room) for s in samples]
    dealt = [sample._replace(mask=kept) for sample in dealt]
    block = xp.minimum(xp.arange(ROOM) // deal.block_size, deal.blocks)
    # Sorting by luck shuffles each block. With a luck of 0 a bundle stays: all do in the first
    # pairing, and those past the last block do in every one.
    luck = (_random.bits(pairing_key, (size + 1, ROOM)) >> 1).astype(np.int32)
    luck = luck * (xp.arange(size + 1)[:, None] > 0) * (block < deal.blocks)
    partner = xp.lexsort([luck, xp.broadcast_to(block, luck.shape)])
    chosen = (partner[..., None] == xp.arange(ROOM)).reshape(size + 1, -1).T
    averaging = ((block[:, None] == block) / deal.block_size).astype(rows.points.dtype)
    return Pairings(dealt, chosen.astype(averaging.dtype), None if plain else averaging, deal.sound)


def _of_rows(engine: Engine, bits: Array, rows: Sample) -> _Deal:
    n = count(engine, rows)
    bundles = xp.maximum(n // xp.maximum(-(-n // (ROOM - 1)), 1), 1)
    turns = n // bundles
    most = -(-capacity(engine, rows) // (ROOM - 1))

    def rank_at(places: Array) -> Array:
        turn, bundle = places // ROOM, places % ROOM
        rank = xp.where(bundle < bundles, turn * bundles + bundle, turns * bundles + turn)
        return permute(bits, xp.where((turn < turns) & (bundle <= bundles), rank, n), n)

    return _Deal(rank_at, turns=most + most // (ROOM // 2), block_size=bundles, blocks=1)


def _of_teams(engine: Engine, bits: Array, rows: Sample) -> _Deal:
    """A team's units are next to one another in length, and are cut to that of the shortest."""
    kept = gathered(engine, kept_rows(rows))
    n, index = len(kept), xp.arange(len(kept))
    unit = renumbered([index if rows.groups is None else gathered(engine, rows.groups)], kept)
    stratum = renumbered([] if rows.strata is None else [gathered(engine, rows.strata)], kept)
    sound = require(
        xp.all(stratum == put_by(stratum, unit)[unit]),
        "A group has rows in several strata. A unit is moved whole, so give it one stratum, or "
        "test each stratum on its own.",
    )
    turn = turns_within(unit, index, kept)
    unit_length = sum_within(kept * 1, unit)
    leads = kept & (turn == 0)  # one row of each unit
    luck = permute(bits, unit, xp.max(kept * (unit + 1)))
    # The units of a stratum line up from the longest down, and teams are cut from that line.
    in_line = renumbered([stratum, -unit_length, luck], kept)
    in_stratum = turns_within(stratum, in_line, kept)
    lengths = put_by(unit_length, in_line)
    peers = sum_within(leads * 1, stratum)

    def team_length(size: Array) -> Array:
        """The length of each row's team of `size` units, or 0 if its unit is left over."""
        behind = size - 1 - in_stratum % size
        return (in_stratum + behind < peers) * look_up(lengths, in_line + behind)

    # A team tells a little less than its units do, and a unit's rows less than so many units.
    sizes = xp.arange(2, ROOM)
    worth = in_turn(lambda s: (1 - 1 / s) * xp.sqrt(leads * team_length(s)).sum(), sizes, ROOM - 2)
    size = sizes[(worth >= 0.999 * worth.max()).argmax()]  # the least among near ties
    blocks = (ROOM - 1) // size
    length = team_length(size)
    team = renumbered([-length, stratum, in_stratum // size], length > 0)
    require(
        xp.sum(leads & (length > 0)) >= size * look_up(xp.asarray(_FEWEST_TEAMS), size),
        "Too few units can be exchanged for a p-value to reach 0.05. It takes 4 groups or rows in "
        "one stratum, or 6 strata with two each. Give more units, or coarser strata.",
    )

    # Teams go round the blocks, and each starts at the turn where the one before it there ends.
    block, taken = index % blocks, put_by(length, team)
    order, loads = xp.argsort(block, stable=True), add_by(taken, block, ROOM)
    start = put_by(xp.cumsum(taken[order]), order) - taken - (xp.cumsum(loads) - loads)[block]
    used = (turn < length) & (start[team] + turn <= kept.sum() // 4)
    place = used * ((start[team] + turn) * ROOM + block[team] * size + in_stratum % size)
    most = n // (ROOM // 2 + 1 if rows.groups is None else 4)
    turns = 1 + at_most(place.max() // ROOM, most)
    ranks = n + add_by(used * (xp.cumsum(kept) - 1 - n), place, turns * ROOM + 1)
    return _Deal(lambda places: look_up(ranks, places), turns, size, blocks, sound)


def crossed(engine: Engine, left: Array, right: Array) -> Array:
    """`(ROOM², p, q)`: sums of p features of x times q of y, for every pair of bundles."""
    p, q = left.shape[1], right.shape[1]
    products = left.reshape(-1, ROOM * p).T @ right.reshape(-1, ROOM * q)
    return combine(engine, products).reshape(ROOM, p, ROOM, q).swapaxes(1, 2).reshape(-1, p, q)


def crossed_matrices(left: Array, right: Array) -> Array:
    """`(ROOM², ROOM²)`: the inner products of the sums of `crossed`, from Gram matrices."""
    turns = len(left) // ROOM
    a, b = (
        k.reshape(turns, ROOM, turns, ROOM).transpose(1, 3, 0, 2).reshape(ROOM**2, -1)
        for k in (left, right)
    )
    return (a @ b.T).reshape((ROOM,) * 4).swapaxes(1, 2).reshape(ROOM**2, -1)
