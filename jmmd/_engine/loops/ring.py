"""The loop over devices, each of which keeps its rows and meets a copy of the others' in turn."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jmmd._devices import Engine, num_devices
from jmmd._engine.sums import Sums, added, checkpoint, zeros_of
from jmmd._pytree import PyTree


def circulate(
    engine: Engine, meet: Callable[[PyTree, Any], Sums], guest: PyTree, distances: range
) -> Sums:
    """Add up `meet(guest, hops)`, with the guest from that many devices earlier on the ring.

    The sums for a guest's rows are sent back to its device.
    """

    # A gradient fetches each guest again. Passed on as a carry, all would be kept for it.
    @checkpoint
    def host(hops: Any) -> Sums:
        found = meet(_sent(engine, guest, hops), hops)
        return found._replace(b=_sent(engine, found.b, -hops % num_devices(engine)))

    steps = jnp.arange(distances.start, distances.stop)
    start = zeros_of(host(steps[0]))
    return jax.lax.scan(lambda sums, hops: (added(sums, host(hops)), None), start, steps)[0]


def _sent(engine: Engine, tree: PyTree, hops: Any) -> PyTree:
    """What the device `hops` places earlier on the ring holds."""
    ring = range(num_devices(engine))
    routes = ([(i, (i + step) % len(ring)) for i in ring] for step in ring)
    send = functools.partial(jax.lax.ppermute, axis_name=engine.axis_name)
    return jax.lax.switch(hops, [functools.partial(send, perm=route) for route in routes], tree)
