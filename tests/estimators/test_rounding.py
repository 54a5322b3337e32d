import jax
import numpy as np
import oracle
import pytest
from cases import KEY, RBF, close, normals

import jmmd

X, Y = normals()
ONE = jmmd.RBF(1.0)
TILED = jmmd.Engine(tile_size=7)


pytestmark = pytest.mark.optimised
compiled = jax.jit(jmmd.mmd2, static_argnames="unbiased")
ENGINES = None, jmmd.Engine(backend="jax")


def both_ways(x, y, kernel, unbiased):
    """Padded, and under `jit` in the shape that it has; in native code and in tiles."""
    calls = ((f, engine) for f in (jmmd.mmd2, compiled) for engine in ENGINES)
    return np.array([f(x, y, kernel, unbiased=unbiased, engine=engine) for f, engine in calls])


@pytest.mark.slow
def test_many_rows():
    close(both_ways(np.zeros(50000), np.ones(50000), ONE, True), 0.7869386806)
    x, y = np.arange(20000) % 2, np.arange(30000) % 3 > 0
    close(both_ways(x, y, ONE, True), 0.0218437412, 1e-4)
    assert jmmd.median_heuristic(x, y) == 1


def wild(x, size):
    x[7, 3] = size
    return x


def far(x):
    x[::2] += 1e4
    return x


@pytest.mark.parametrize(
    ("d", "change", "sigma"),
    [
        (8, lambda x: wild(x, 1e9), 2),
        (8, lambda x: wild(x, 1e30), 2),
        (8, far, 2),
        (8, lambda x: x + 1e5, 2),
        (8, lambda x: x * 1e-20, 2e-20),
        (8, lambda x: x * 1e20, 2e20),
        (8, lambda x: x, 400),
        (8, lambda x: x, 40000),
        (24, lambda x: x, 0.8),
        (768, lambda x: x / np.linalg.norm(x, axis=1, keepdims=True), 10),
    ],
)
def test_rounding(d, change, sigma):
    x, y = map(change, normals(300, 300, d, shift=0) if d < 100 else normals(80, 80, d, shift=0))
    expected = [oracle.mmd2(x, y, oracle.rbf(sigma), u) for u in (True, False)]
    for unbiased, value in zip((True, False), expected, strict=True):
        close(both_ways(x, y, jmmd.RBF(sigma), unbiased), value, 1e-3, 0)


def test_ordinary_input_holds_five_digits():
    for seed in range(10):
        x, y = normals(300, 300, 8, shift=seed / 20, seed=seed)
        for unbiased in (True, False):
            close(
                both_ways(x, y, jmmd.RBF(4.0), unbiased), oracle.mmd2(x, y, oracle.rbf(4), unbiased)
            )


def test_one_dominant_weight():
    weights = np.r_[1, np.full(22, 1e-10)]
    x, expected = jmmd.Sample(X, weights=weights), oracle.mmd2(X, Y, oracle.rbf(2), True, weights)
    close(jmmd.mmd2(x, Y, RBF, unbiased=True), expected, 1e-4)
    close(jmmd.mmd2_with_stderr(x, Y, RBF).value, expected, 1e-4)


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_unbounded_kernels_in_extreme_units(unit):
    energy = jmmd.Energy()
    found = jmmd.mmd2_with_stderr(X * unit, Y * unit, energy, engine=TILED)
    close(found.stderr / unit, oracle.stderr(X, Y, oracle.energy), 1e-3)
    close(jmmd.mmd2(0 * X, Y * unit, energy) / unit, oracle.mmd2(0 * X, Y, oracle.energy))
    assert jmmd.permutation_test(KEY, X * unit, (Y + 3) * unit, energy).pvalue == np.float32(0.001)
