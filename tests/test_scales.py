import jax
import numpy as np
import oracle
import pytest
from cases import close, normals

import jmmd

X, Y = normals()
ONE = jmmd.RBF(1.0)


def test_median():
    x = np.arange(5)
    assert jmmd.median_heuristic(x, 3 * x) == 3 and jmmd.median_heuristic(x) == 2
    x, y = np.arange(20) >= 18, np.arange(20) >= 16
    assert jmmd.median_heuristic(x, y) == jmmd.median_heuristic(x & False, y & False) == 1
    close(jmmd.mmd2(x, y, ONE, unbiased=True), -0.0024850695)
    for unit in (1e-20, 1, 1e20):
        close(jmmd.median_heuristic(X * unit, Y * unit), oracle.median(X, Y) * unit, atol=0)
    close(jax.grad(jmmd.median_heuristic)(X, Y), oracle.gradient(lambda x: oracle.median(x, Y), X))
    assert jmmd.median_heuristic(jmmd.Sample([0, 1, 10], weights=[9, 9, 1])) == 1
    close(jmmd.median_heuristic(np.linspace(0, 1, 30000)), 1 - 0.5**0.5, 0.05)


def test_a_traced_median_on_ties_wild_cells_and_weights():
    median = jax.jit(lambda x, w: jmmd.median_heuristic(jmmd.Sample(x, weights=w)))
    for seed in range(40):
        rng = np.random.default_rng(seed)
        x = (rng.standard_cauchy((30, 2)) ** 3).round(seed % 3).astype(np.float32)
        kept = rng.random(30) < 0.7
        close(median(x, 1.0 * kept), oracle.median(x[kept]))
    assert median(0 * x, 1.0 * kept) == 1 and np.isnan(median(x * np.nan, 1.0 * kept))


@pytest.mark.optimised
def test_scaled_rows_are_no_distance_from_themselves_when_compiled():
    """XLA may fuse the scaling of columns into one side of a difference."""
    x, y = np.float32(np.random.default_rng(0).normal(size=(2, 8, 9, 2)))

    def start(x, y):
        return jmmd.optimize_bandwidth(x, y, ard=True, num_steps=0).kernel.sigma

    close(jax.jit(jax.vmap(start))(x, y), list(map(start, x, y)), 1e-3)
