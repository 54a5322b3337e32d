"""Time and memory on large and batched work: `python experiments/scale.py [PART...]`."""

import functools
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import race, seconds
from contenders import dense_mmd2, peak_mib

import jmmd

KEY = jax.random.key(0)


def normals(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def peak() -> str:
    return f"peak {peak_mib() / 2**10:.2f} GiB"


def memory() -> None:
    """In tiles. Native code takes its memory itself, so `gradient` gives the process's peak."""

    def temporary(function: Callable[..., Any], rows: int) -> float:
        shape = jax.ShapeDtypeStruct((rows, 64), jnp.float32)
        program = jax.jit(function).lower(shape, shape, jmmd.RBF(8.0)).compile()
        return program.memory_analysis().temp_size_in_bytes / 2**20

    for name, function in {
        "gradient in x, y and sigma": jax.grad(
            functools.partial(jmmd.mmd2, engine=jmmd.Engine(backend="jax")), (0, 1, 2)
        ),
        "permutation_test": functools.partial(jmmd.permutation_test, KEY),
    }.items():
        small, large = temporary(function, 20_000), temporary(function, 200_000)
        print(f"{name}, d = 64: {small:.0f} MiB at 20,000 rows a side, {large:.0f} at 200,000")


def gradient() -> None:
    x, y = jax.block_until_ready(jax.device_put(tuple(normals(2, 50_000, 64))))
    step, before = jax.jit(jax.grad(jmmd.mmd2, (0, 1, 2))), peak_mib()
    taken = seconds(lambda: step(x, y, jmmd.RBF(8.0)))
    print(
        f"gradient on 50,000 rows a side, d = 64: {taken:.0f} s, {peak_mib() - before:.0f} MiB more"
    )


def million() -> None:
    x, y = normals(2, 10**6, 10)
    y += 0.005
    kernel = jmmd.random_features(KEY, jmmd.RBF(10**0.5), dim=10, num_features=256)
    test = functools.partial(jmmd.permutation_test, KEY, kernel=kernel, num_permutations=199)
    test(x[: 10**5], y[: 10**5])
    pvalue = float(test(x, y).pvalue)
    small, large = seconds(lambda: test(x[: 10**5], y[: 10**5])), seconds(lambda: test(x, y))
    print(
        f"a million rows a side: p = {pvalue:.3f}, {large:.1f} s, {peak()}; a tenth: {small:.2f} s"
    )


def family() -> None:
    x, y = normals(2, 500, 10)
    many, one = race(
        lambda: jmmd.two_sample_test(KEY, x, y),
        lambda: jmmd.permutation_test(KEY, x, y, jmmd.RBF(4.0), num_permutations=1999),
    )
    print(f"two_sample_test: {many:.2f} s, {many / one:.1f} times one permutation_test")


def batched() -> None:
    ours = jax.jit(jax.vmap(lambda x, y: jmmd.mmd2(x, y, jmmd.RBF(x.shape[1] ** 0.5))))
    dense = jax.jit(jax.vmap(lambda x, y: dense_mmd2(x, y, x.shape[1] ** 0.5)))
    for d in (16, 128):
        x, y = jnp.array(normals(2, 256, 256, d))
        np.testing.assert_allclose(ours(x, y), dense(x, y), rtol=1e-2)
        a, b = race(functools.partial(ours, x, y), functools.partial(dense, x, y))
        print(f"vmap over 256 pairs of 256 rows, d = {d}: {a:.3f} s, {a / b:.2f} of dense's time")


def candidates() -> None:
    reference, many, sigma = (
        jnp.array(normals(8192, 768)),
        jnp.array(normals(32, 2048, 768) + 0.1),
        28.0,
    )
    dense = jax.jit(dense_mmd2)
    jax.block_until_ready(
        (dense(reference, many[0], sigma), jmmd.evaluate(reference, many[:1], jmmd.RBF(sigma)))
    )
    ours = seconds(lambda: jmmd.evaluate(reference, many, jmmd.RBF(sigma)))
    loop = seconds(lambda: [dense(reference, one, sigma).block_until_ready() for one in many])
    print(f"evaluate, 32 candidates: {ours:.1f} s, {loop / ours:.1f} times as fast as a dense loop")


def kid() -> None:
    x, y = normals(2, 50_000, 2048)
    whole = seconds(lambda: jmmd.kid(x, y))
    print(f"kid, 50,000 rows a side, d = 2048: {whole:.0f} s, {peak()}")
    print(f"kid_subsets on the same: {seconds(lambda: jmmd.kid_subsets(KEY, x, y)):.0f} s")


PARTS = {
    part.__name__: part for part in (memory, gradient, million, family, batched, candidates, kid)
}

if __name__ == "__main__":
    if len(sys.argv) == 2:
        PARTS[sys.argv[1]]()
    else:  # a process each, so that each has its own peak memory
        for name in sys.argv[1:] or PARTS:
            subprocess.run([sys.executable, __file__, name], check=True)
