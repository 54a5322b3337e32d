"""One scaling of the features for many tasks, learned through each task's tuned bandwidth.

    python experiments/learn_scaling.py [--draws N]

A task has 60 rows a side in 8 columns, in a unit of its own. Only the first two columns differ, in
their spread or their correlation, and the others are three times as wide. The bandwidth is tuned on
half of a task's rows and judged on the rest, so the loss depends on how that bandwidth moves.
"""

from typing import Any

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmmd

ROWS, COLUMNS, TASKS, STEPS, SEEDS = 60, 8, 16, 60, 5
OPTIMIZER = optax.adam(0.1)


def tasks(rng: np.random.Generator, count: int) -> np.ndarray:
    x, y = rng.normal(size=(2, count, ROWS, COLUMNS))
    slanted = np.stack([y[..., 0], 0.8 * y[..., 0] + 0.6 * y[..., 1]], axis=-1)
    y[..., :2] = np.where(rng.random((count, 1, 1)) < 0.5, 1.6 * y[..., :2], slanted)
    widths = np.where(np.arange(COLUMNS) < 2, 1, 3) * 10 ** rng.uniform(-2, 2, (count, 1, 1))
    return np.float32([x * widths, y * widths])


def loss(log_scales: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    x, y = x * jnp.exp(log_scales), y * jnp.exp(log_scales)
    kernel = jmmd.optimize_bandwidth(x[::2], y[::2]).kernel
    return -jmmd.power_proxy(x[1::2], y[1::2], kernel)


@jax.jit
def step(log_scales: jax.Array, state: Any, x: jax.Array, y: jax.Array) -> Any:
    gradient = jax.vmap(jax.grad(loss), (None, 0, 0))(log_scales, x, y).mean(axis=0)
    updates, state = OPTIMIZER.update(gradient, state)
    return log_scales + updates, state


def powers(seed: int, draws: int) -> list[float]:
    rng, log_scales = np.random.default_rng(seed), jnp.zeros(COLUMNS)
    state = OPTIMIZER.init(log_scales)
    for _ in range(STEPS):
        log_scales, state = step(log_scales, state, *tasks(rng, TASKS))
    new, keys = tasks(rng, draws), jax.random.split(jax.random.key(seed), draws)

    def power(test: Any, scales: Any, **options: Any) -> float:
        given = zip(keys, *new * scales, strict=True)
        return np.mean([test(*task, num_permutations=99, **options).reject() for task in given])

    tuned = [power(jmmd.tuned_test, scales, num_steps=0) for scales in (1, np.exp(log_scales))]
    return [power(jmmd.permutation_test, 1), *tuned]


def new_tasks(draws: int) -> None:
    found = np.transpose([powers(seed, draws) for seed in range(SEEDS)])
    names = "the median", "tuned", "tuned, after the learned scaling"
    rows = (
        [n, f"{v.mean():.2f}", f"{v.min():.2f} to {v.max():.2f}"]
        for n, v in zip(names, found, strict=True)
    )
    common.table(["Bandwidth", "Power", "Range"], rows)


if __name__ == "__main__":
    common.run_parts(__doc__, [new_tasks])
