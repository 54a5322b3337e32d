"""Sums with a replicated sample. Its rows are at hand on every device, so they need no ring."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._devices import Engine, along, axes_of, combine, device_index, local_share, num_devices
from jmmd._engine.blocks import Pairs
from jmmd._engine.choose import bind
from jmmd._engine.gram import Gram, rows_of
from jmmd._engine.ring import half_way
from jmmd._numerics import vary_alike
from jmmd._pytree import STATIC, Frozen
from jmmd._samples.rows import Rows, length
from jmmd._samples.sample import Sample


class Replica(Frozen):
    """The rows that a device holds of a sample, where a core has only its share of them."""

    sample: Sample
    split: int = dataclasses.field(metadata=STATIC)  # along so many of the first axes, rows differ

    def engines(self, engine: Engine) -> tuple[Engine, Engine]:
        """The engine of the devices that hold other rows, and that of those which hold the same."""
        axes = axes_of(engine)
        return along(engine, axes[: self.split]), along(engine, axes[self.split :])


Replicas = Sequence[Replica | None]  # one for each sample, or none at all


def spare_the_ring(gram: Gram, replicas: Replicas) -> bool:
    """Whether replicas can stand in for the ring.

    Finite features have no ring, and the blocks of a centred kernel must be summed together.
    """
    summand = gram.summand
    return any(replicas) and not summand.kernel._has_features() and summand.is_centred is False


def totals_with_replicas(
    gram: Gram, samples: Sequence[Rows], replicas: Replicas, pairs: Pairs, distinct: bool
) -> list[Array]:
    """`Gram.totals`, with no ring for a block that has a replicated sample."""
    if not spare_the_ring(gram, replicas):
        return gram.totals(samples, pairs, distinct)

    def block(i: int, j: int) -> Array:
        i, j = (i, j) if replicas[j] else (j, i)
        if (replica := replicas[j]) is None:
            return gram.totals(samples, [(i, j)], distinct)[0]
        here, alike, share, whole = _beside(gram, samples[i], replica)
        if i != j:
            return combine(alike, here.totals([share, whole], [(0, 1)], distinct)[0])
        rows = [share, _half_way(alike, whole)]
        return combine(alike, sum(here.totals(rows, [(0, 0), (0, 1)], distinct)))

    return [block(i, j) for i, j in pairs]


def row_sums_with_replicas(
    gram: Gram, samples: Sequence[Rows], replicas: Replicas, pairs: Pairs
) -> list[Array]:
    """`Gram.row_sums` between two samples, with no ring if either is replicated."""
    if not spare_the_ring(gram, replicas):
        return gram.row_sums(samples, pairs)

    def block(i: int, j: int) -> Array:
        if replica := replicas[j]:
            here, _, share, whole = _beside(gram, samples[i], replica)
            return here.row_sums([share, whole], [(0, 1)])[0]
        if replica := replicas[i]:
            here, alike, share, whole = _beside(gram, samples[j], replica)
            return local_share(alike, combine(alike, here.row_sums([whole, share], [(0, 1)])[0]))
        return gram.row_sums(samples, [(i, j)])[0]

    return [block(i, j) for i, j in pairs]


def _beside(gram: Gram, share: Rows, replica: Replica) -> tuple[Gram, Engine, Rows, Rows]:
    """The Gram for a share against a replica, the devices that hold the same one, and both rows."""
    split, alike = replica.engines(gram.engine)
    (whole,) = rows_of(split, replica.sample)
    # With no ring, devices may take different branches, and a gradient must not be summed in one.
    summand = gram.summand
    kernel, probe, share, whole = vary_alike((summand.kernel, summand.frame.probe, share, whole))
    frame = dataclasses.replace(summand.frame, probe=probe, size=0, equal_weights=False)
    return bind(split, kernel, frame, summand.levelled), alike, share, whole


def _half_way(alike: Engine, whole: Rows) -> Rows:
    """The shares after this device's, half way round, weighted to stand for both orders."""
    devices = num_devices(alike)
    share = length(whole) // devices
    _, hop_weights = half_way(devices)
    orders = np.repeat(2 * hop_weights, share)
    places = ((device_index(alike) + 1) * share + jnp.arange(len(orders))) % length(whole)
    return Rows(whole.data[places], whole.weight[places] * orders.astype(whole.weight.dtype))
