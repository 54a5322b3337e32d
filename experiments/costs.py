"""The warm times of the tests and of the optimiser: `python experiments/costs.py`."""

import jax
import numpy as np
from common import race, table

import jmmd

KEY, RNG = jax.random.key(0), np.random.default_rng(0)


def pair(*shape: int, spread: float = 1) -> tuple[np.ndarray, np.ndarray]:
    x, y = RNG.normal(size=(2, *shape)).astype(np.float32)
    return x, spread * y


def sigma(rows: tuple[jax.Array, jax.Array]) -> jax.Array:
    return jmmd.optimize_bandwidth(*rows).kernel.sigma


def main() -> None:
    small, large = pair(500, 10, spread=1.1), pair(4000, 10, spread=1.03)
    wide, many = pair(16_000, 16), pair(100, 200, 5, spread=1.2)
    at_once, in_turn = jax.jit(jax.vmap(sigma)), jax.jit(lambda rows: jax.lax.map(sigma, rows))
    calls = {
        "permutation_test, 16,000 x 16": lambda: jmmd.permutation_test(KEY, *wide),
        "mmd2 on the same": lambda: jmmd.mmd2(*wide, jmmd.RBF(5.0), unbiased=True),
        "two_sample_test, 500 x 10": lambda: jmmd.two_sample_test(KEY, *small),
        "two_sample_test, 4000 x 10": lambda: jmmd.two_sample_test(KEY, *large),
        "tuned_test, 4000 x 10": lambda: jmmd.tuned_test(KEY, *large),
        "optimize_bandwidth, 500 x 10": lambda: sigma(small),
        "jit(vmap) of it, 100 pairs of 200 x 5": lambda: at_once(many),
        "lax.map of it": lambda: in_turn(many),
    }
    times = zip(calls, race(*calls.values()), strict=True)
    table(["Work", "Seconds"], ([name, f"{time:.3f}"] for name, time in times))


if __name__ == "__main__":
    main()
