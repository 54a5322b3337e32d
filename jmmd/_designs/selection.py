"""Choosing and shuffling rows by rank, so that masks and meshes change nothing.

A row's rank is its place among the unmasked rows of all devices.
"""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import add_by, may_be, scan, xp
from jmmd._designs.units import (
    any_by,
    by_sample,
    first_within,
    kept_rows,
    part_sizes,
    pooled_field,
    pooled_kept,
    renumbered,
    sides_of,
)
from jmmd._devices import Engine, combine, device_index, num_devices, places_here, total
from jmmd._numerics import choose
from jmmd._samples import Sample
from jmmd._types import AnyArray, Count

_ROUNDS = 12


def count(engine: Engine, sample: Sample) -> Count:
    """The number of unmasked rows: a Python integer if there is no mask."""
    return capacity(engine, sample) if sample.mask is None else total(engine, sample.mask)


def float_count(engine: Engine, sample: Sample) -> Array:
    """`count`, in the float type of the sample's points."""
    return xp.asarray(count(engine, sample), sample.points.dtype)


def capacity(engine: Engine, *samples: Sample) -> int:
    """The number of rows, masked or not."""
    return sum(len(sample.points) for sample in samples) * num_devices(engine)


def draw_permutations(key: Array, shape: tuple[int, ...] = ()) -> Array:
    """The random bits that define independent permutations, one per entry of `shape`."""
    return _random.bits(key, (_ROUNDS, 2, *shape))


def steady_permutation() -> Array:
    """The bits of one fixed permutation, which needs no key."""
    return hashed(xp.arange(2 * _ROUNDS)).reshape(_ROUNDS, 2)


def permute(bits: Array, places: AnyArray, size: Count, block: Array | None = None) -> Array:
    """Where a pseudo-random permutation of range(size) sends `places`; others stay put.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway: each round pairs up the places
    and swaps each pair on a hashed coin. Any entry costs the same, with no sort and no state, so
    tiles and devices work out their own. `bits` broadcast against `places`, and so does `size` if
    there is a `block`: each number there gets a permutation of its own. Reversed `bits` undo it.
    """
    size = xp.maximum(size, 1).astype(np.int32)
    places = xp.asarray(places, np.int32)

    def swap(current: Array, drawn: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = drawn
        if block is not None:
            share = (_mixed(pivot ^ block_salt) >> 8).astype(np.int32).astype(np.float32)
            pivot, salt = xp.minimum((share * step).astype(np.int32), size - 1), salt ^ block_salt
        partner = pivot - current
        partner = xp.where(partner < 0, partner + size, partner)
        coin = _mixed(xp.maximum(current, partner).astype(np.uint32) ^ salt)
        return xp.where(coin >= np.uint32(2**31), partner, current), None

    # On a CPU, a remainder inside the loop or unrolled rounds can make it 20 to 40 times slower.
    if block is None:
        pivots = (bits[:, 0] % size.astype(np.uint32)).astype(np.int32)
    else:
        pivots, block_salt, step = bits[:, 0], hashed(block), size.astype(np.float32) / 2**24
    start = places + xp.zeros_like(pivots[0], np.int32)
    moved, _ = scan(swap, start, (pivots, bits[:, 1]), _ROUNDS)
    return xp.where(places < size, moved, places)


def hashed(numbers: Array) -> Array:
    """32 bits that look unrelated to each number."""
    word = _mixed(numbers.astype(np.uint32) + np.uint32(1))
    return word ^ (word >> 16)


def _mixed(word: Array) -> Array:
    word = word * np.uint32(0x9E3779B1)
    return (word ^ (word >> 15)) * np.uint32(0x85EBCA6B)


def take(engine: Engine, samples: Sequence[Sample], ranks: AnyArray) -> Sample:
    """The rows of these ranks in the samples laid end to end, the same on every device.

    A rank past the last row gives a copy of a real row.
    """
    taken: Sample | None = None
    start: Count = 0
    for sample in samples:
        size = count(engine, sample)
        rows = _take_from(engine, sample, xp.minimum(xp.maximum(ranks - start, 0), size - 1))
        taken = rows if taken is None else choose(ranks >= start, rows, taken)
        start += size
    assert taken is not None
    return taken


def subsample(engine: Engine, key: Array, samples: Sequence[Sample], size: int) -> Sample:
    """Up to `size` random rows of the pooled samples, weighted alike, the same on every device."""
    if any(sample.weights is not None for sample in samples):  # each relative to its sample's mean
        samples = [s._replace(weights=_relative_weights(engine, s)) for s in samples]
    if samples[0].groups is not None:
        samples = [s._replace(weights=unit_weights(engine, s)) for s in samples]
    return random_rows(engine, key, samples, size)


def random_rows(engine: Engine, key: Array, samples: Sequence[Sample], size: int) -> Sample:
    """`subsample` with the weights left as they are. Rows past the samples' number are masked."""
    places = np.arange(min(size, capacity(engine, *samples)))
    available = sum(count(engine, sample) for sample in samples)
    rows = take(engine, samples, permute(draw_permutations(key), places, available))
    return rows._replace(mask=xp.asarray(places < available))


def shuffle(engine: Engine, key: Array, sample: Sample, size: int | None = None) -> Sample:
    """The first `size` rows of a sample in random order, or all, spread over the devices."""
    available, bits = count(engine, sample), draw_permutations(key)
    size = capacity(engine, sample) if size is None else size
    return arrange(engine, [sample], lambda at: permute(bits, at, available), size, available)


def split_rows_off(
    engine: Engine, sample: Sample, share: Callable[..., Count]
) -> tuple[Sample, Sample]:
    """All rows but the last `share(number of rows)`, and those, each spread over the devices."""
    size, room = count(engine, sample), capacity(engine, sample)
    start = size - share(size)
    last_room = int(share(room))
    first = arrange(engine, [sample], lambda places: places, room - last_room, start)
    return first, arrange(engine, [sample], lambda places: start + places, last_room, share(size))


def split_units(
    engine: Engine, key: Array, samples: Sequence[Sample], share: Callable[..., Count]
) -> tuple[list[Sample], list[Sample]]:
    """Two samples with a random `share` of the units of each masked, and with the others masked."""
    chosen, _ = _chosen_units(engine, key, samples, share)
    flags = list(zip(samples, by_sample(engine, chosen, samples), strict=True))
    return [_only(s, ~flag) for s, flag in flags], [_only(s, flag) for s, flag in flags]


def one_row_each(
    engine: Engine, key: Array, samples: Sequence[Sample], least: int, remedy: str
) -> list[Sample]:
    """Independent rows: a random one of each unit. Units that two samples share are dealt out."""
    if samples[0].groups is None:
        return list(samples)
    unit_key, row_key = _random.split(key)
    chosen, shared = _chosen_units(engine, unit_key, samples, lambda units: units // 2)
    side = sides_of(engine, samples)
    kept = pooled_kept(engine, samples) & (~shared | (chosen == side))
    unit = renumbered([pooled_field(engine, samples, "groups")], kept)
    luck = permute(draw_permutations(row_key), xp.cumsum(kept) - 1, kept.sum())
    first = first_within(unit, luck, kept)
    fewest = add_by(first * 1, side, 2).min()
    if not may_be(fewest >= least):
        raise ValueError(
            f"Each unit can serve one sample only, which leaves one with {fewest}, but it needs at "
            f"least {least}. {remedy}"
        )
    flags = zip(samples, by_sample(engine, first, samples), strict=True)
    return [_only(sample, flag)._replace(groups=None) for sample, flag in flags]


def lined_up(key: Array, labels: Array, side: Array, kept: Array) -> tuple[Array, Array]:
    """For each pooled row, its unit's place in a line, and whether both samples have that unit.

    The line has the units of x alone, of both and of y alone, each kind in random order. Picking
    from it at even steps gives each sample its share, to within one unit.
    """
    unit = renumbered([labels], kept)
    in_x, in_y = (any_by(kept & (side == i), unit) for i in (0, 1))
    luck = permute(draw_permutations(key), unit, xp.max(kept * (unit + 1)))
    return renumbered([in_y * 1 - in_x * 1, luck], kept), in_x & in_y


def unit_weights(engine: Engine, sample: Sample) -> Array:
    """Weights with which each unit counts by the mean of its rows' own."""
    weights = kept_rows(sample) if sample.weights is None else sample.weights
    return weights / part_sizes(engine, sample)


def arrange(
    engine: Engine,
    samples: Sequence[Sample],
    ranks_at: Callable[[Array], Array],
    size: int,
    used: Count,
) -> Sample:
    """A sample spread over the devices, whose row at each of `size` places has the given rank.

    Places from `used` on are masked.
    """
    per_device = -(-size // num_devices(engine))

    def rows_for(device: Count) -> Sample:
        return take(engine, samples, ranks_at(device * per_device + xp.arange(per_device)))

    def keep_if_here(kept: Sample, device: Count) -> tuple[Sample, None]:
        return choose(device == device_index(engine), rows_for(device), kept), None

    rows = rows_for(0)
    if engine.axis_name is not None:  # `take` is collective, so all devices fetch for each in turn
        rows, _ = jax.lax.scan(
            keep_if_here, keep_if_here(rows, 0)[0], xp.arange(1, num_devices(engine))
        )
    if isinstance(used, int) and min(used, size) == per_device * num_devices(engine):
        return rows
    mask = places_here(engine, per_device) < xp.minimum(used, size)
    return rows._replace(mask=mask, weights=None if rows.weights is None else mask * rows.weights)


def _chosen_units(
    engine: Engine, key: Array, samples: Sequence[Sample], share: Callable[..., Count]
) -> tuple[Array, Array]:
    """For each pooled row, whether its unit is in the share, and whether both samples have it."""
    kept, side = pooled_kept(engine, samples), sides_of(engine, samples)
    rank, shared = lined_up(key, pooled_field(engine, samples, "groups"), side, kept)
    return xp.asarray(share(rank + 1) > share(rank)), shared


def _only(sample: Sample, flags: Array) -> Sample:
    mask = flags & kept_rows(sample)
    return sample._replace(
        mask=mask, weights=None if sample.weights is None else mask * sample.weights
    )


def _relative_weights(engine: Engine, sample: Sample) -> Array:
    if sample.weights is None:
        return xp.ones_like(sample.points, shape=len(sample.points))
    weights = sample.weights
    return weights / (total(engine, weights) / total(engine, xp.sign(weights)))


def _take_from(engine: Engine, sample: Sample, ranks: Array) -> Sample:
    rows_here: Count = len(sample.points) if sample.mask is None else sample.mask.sum()
    if engine.axis_name is not None:
        devices, me = xp.arange(num_devices(engine)), device_index(engine)
        ranks = ranks - xp.sum(combine(engine, rows_here * (devices == me)) * (devices < me))
    index = ranks if sample.mask is None else xp.searchsorted(xp.cumsum(sample.mask), ranks + 1)
    rows = jax.tree.map(
        lambda a: xp.take(a, index, axis=0, mode="clip"), sample._replace(mask=None)
    )
    if engine.axis_name is None:
        return rows
    here = (ranks >= 0) & (ranks < rows_here)
    return combine(engine, choose(here, rows, jax.tree.map(xp.zeros_like, rows)))
