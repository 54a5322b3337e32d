"""Power against seconds for the ways to test many rows: `python experiments/linear_time.py`.

Both samples are normal in 10 dimensions, and the second is shifted by 1.6 / sqrt(rows) in each, so
that the exact test has about the same power at every size.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from common import race, save, subplots, table

import jmmd

KERNEL, DRAWS = jmmd.RBF(10**0.5), 60
permuted = functools.partial(jmmd.permutation_test, num_permutations=99)


def features(key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    draw, test = jax.random.split(key)
    return permuted(
        test, x, y, jmmd.random_features(draw, KERNEL, dim=10, num_features=256)
    ).reject()


def landmarks(key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    draw, test = jax.random.split(key)
    rows = jax.random.choice(draw, jnp.concatenate([x, y]), (64,))
    return permuted(test, x, y, jmmd.nystrom(KERNEL, rows)).reject()


def blocks(key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    found = jmmd.block_mmd2(key, x, y, KERNEL, block_size=int(len(x) ** 0.5))
    return found.value > 1.645 * found.stderr


METHODS: dict[str, Callable[..., jax.Array]] = {
    "exact": lambda key, x, y: permuted(key, x, y, KERNEL).reject(),
    "cross_test": lambda key, x, y: jmmd.cross_test(key, x, y, KERNEL).reject(),
    "random_features (256)": features,
    "nystrom (64)": landmarks,
    "block_mmd2 (sqrt rows)": blocks,
}


def measure(method: Callable[..., jax.Array], rows: int) -> tuple[float, float]:
    run, rejected = jax.jit(method), []
    for seed in range(DRAWS):
        x, y = np.random.default_rng(seed).standard_normal((2, rows, 10), np.float32)
        rejected.append(bool(run(jax.random.key(seed), x, y + 1.6 / rows**0.5)))
    return race(lambda: run(jax.random.key(0), x, y))[0], np.mean(rejected)


def main() -> None:
    sizes = (1000, 4000)
    found = {name: [measure(method, rows) for rows in sizes] for name, method in METHODS.items()}
    table(
        ["method", *(f"{rows} rows a side" for rows in sizes)],
        (
            [name, *(f"{p:.2f} in {1e3 * s:.0f} ms" for s, p in cells)]
            for name, cells in found.items()
        ),
    )
    ax = subplots(size=(7, 4))
    for name, cells in found.items():
        times, power = np.transpose(cells)
        ax.errorbar(times, power, np.sqrt(power * (1 - power) / DRAWS), fmt="o-", label=name)
    ax.set(
        xscale="log",
        xlabel="seconds per test, at 1000 and 4000 rows a side",
        ylabel="power",
        ylim=(0, 1),
    )
    ax.legend(fontsize=8)
    save(ax, "linear_time")


if __name__ == "__main__":
    main()
