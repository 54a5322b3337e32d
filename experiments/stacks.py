"""How long `evaluate` takes to compile for a stack of 4 candidates, and for one of 64."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from common import table

import jmmd

jax.config.update("jax_num_cpu_devices", 4)
ROWS, COLUMNS, ROUNDS = 256, 16, 3


def scores(reference: Any, stack: Any) -> jax.Array:
    return jmmd.evaluate(reference, stack).value


def first_call(function: Callable[[Any, Any], jax.Array], count: int, sharding: Any) -> float:
    """The median time of a call with nothing compiled, less that of the next call."""
    rows = np.random.default_rng(0).normal(size=(count + 1, ROWS, COLUMNS)).astype(np.float32)
    stack, found = jax.device_put(rows[1:], sharding), []
    for _ in range(ROUNDS):
        jax.clear_caches()
        times = [time.perf_counter()]
        for _ in range(2):
            function(rows[0], stack).block_until_ready()
            times.append(time.perf_counter())
        found.append(-np.diff(times, 2)[0])
    return float(np.median(found))


def row(name: str, function: Callable[[Any, Any], jax.Array], sharding: Any) -> list[str]:
    few, many = (first_call(function, count, sharding) for count in (4, 64))
    return [name, f"{few:.2f} s", f"{many:.2f} s", f"{many / few:.2f}"]


def main() -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("checkpoint",))
    sharded = jax.NamedSharding(mesh, jax.P("checkpoint"))
    cases = [
        ("plain call", scores, None),
        ("under `jit`", jax.jit(scores), None),
        ("sharded", scores, sharded),
        ("sharded, under `jit`", jax.jit(scores), sharded),
    ]
    table(["Stack", "4 candidates", "64", "Ratio"], (row(*case) for case in cases))


if __name__ == "__main__":
    main()
