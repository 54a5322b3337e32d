"""What the optimiser finds: `python experiments/learning.py`."""

import jax
import jax.numpy as jnp
import numpy as np
from common import save, subplots
from problems import PROBLEMS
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


def ard(draws: int = 200) -> None:
    rejected = []
    for seed in range(draws):
        x, y = PROBLEMS["hidden-correlation"](np.random.default_rng(seed))
        result = jmmd.tuned_test(jax.random.key(seed), x, y, ard=True, num_permutations=199)
        rejected.append(result.reject())
    print(f"hidden-correlation: power {np.mean(rejected):.3f} with ard=True")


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
    ard()
    digits()
