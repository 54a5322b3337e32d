"""What the optimiser finds: `python experiments/learning.py`."""

import jax
import jax.numpy as jnp
import numpy as np
from common import save, subplots, table
from problems import PROBLEMS, gaussian
from sklearn.datasets import load_digits

import jmmd

DIGITS = np.float32(load_digits().images[..., None] / 16)


def blobs() -> None:
    draws = [PROBLEMS["blobs"](np.random.default_rng(seed)) for seed in range(30)]
    for unit in (1, 1e-6):
        sigmas = np.array(
            [jmmd.optimize_bandwidth(x * unit, y * unit).kernel.sigma for x, y in draws]
        )
        inside = np.sum((sigmas > 0.3 * unit) & (sigmas < 2 * unit))
        print(f"blobs times {unit:g}: sigma is between 0.3 and 2 in {inside} of {len(draws)} draws")
    found, axes = jmmd.optimize_bandwidth(*draws[0]), subplots(1, 2, size=(11, 4.2))
    jmmd.plot.power_proxy(found, ax=axes[0])
    jmmd.plot.witness(*draws[0], found.kernel, ax=axes[1])
    save(axes, "blobs")


def diagnostics(draws: int = 50) -> None:
    """How often the optimiser reports a finding and convergence, on noise and on clear changes."""
    changes = {"nothing": {}, "a shift of 0.8": {"shift": 0.8}, "a spread of 2": {"spread": 2.0}}

    def shares(change: dict[str, float], ard: bool) -> str:
        pairs = (gaussian(np.random.default_rng(s), 200, 200, 5, **change) for s in range(draws))
        found = [jmmd.optimize_bandwidth(x, y, ard=ard) for x, y in pairs]
        return "{:.2f}, {:.2f}".format(*np.mean([(f.found_signal, f.converged) for f in found], 0))

    rows = ([name, shares(c, False), shares(c, True)] for name, c in changes.items())
    table(["found_signal, converged", "one sigma", "ard"], rows)


def convolve(filters: jax.Array, images: jax.Array) -> jax.Array:
    """One layer of 3 x 3 filters, averaged over the image."""
    patches = jnp.concatenate(
        [images[:, i : i + 6, j : j + 6] for i in range(3) for j in range(3)], -1
    )
    return jax.nn.relu(patches @ filters).mean(axis=(1, 2))


def digits(draws: int = 60) -> None:
    """The change: each image of the second sample is blended a little with its shift by a pixel."""
    filters = jax.random.normal(jax.random.key(0), (9, 8)) / 3
    filters -= filters.mean(axis=0)
    inner = jmmd.RBF(jmmd.median_heuristic(convolve(filters, DIGITS)))
    deep, rejected = jmmd.Deep(convolve, filters, inner), []
    for seed in range(draws):
        x, y = np.random.default_rng(seed).permutation(DIGITS)[:200].reshape(2, 100, 8, 8, 1)
        y, key = 0.94 * y + 0.06 * np.roll(y, 1, axis=2), jax.random.key(seed)
        flat = jmmd.tuned_test(key, x.reshape(100, 64), y.reshape(100, 64), num_permutations=199)
        rejected.append(
            [jmmd.tuned_test(key, x, y, deep, num_permutations=199).reject(), flat.reject()]
        )
    print(
        "blurred digits: power {:.2f} with Deep, {:.2f} with RBF".format(*np.mean(rejected, axis=0))
    )


if __name__ == "__main__":
    blobs()
    diagnostics()
    digits()
