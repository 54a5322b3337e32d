"""The back ends for one to three columns, beside the oracle and the tiles."""

import jax
import numpy as np
import oracle
import pytest
from cases import KEY, close, same_trees

import jmmd

pytestmark = pytest.mark.optimised
JAX = jmmd.Engine(backend="jax")  # beside native code they serve only far more rows
LINES = {
    "laplace": (jmmd.Laplace, oracle.laplace),
    "energy": (lambda _: jmmd.Energy(), lambda _: oracle.energy),
    "matern1.5": (jmmd.Matern, lambda s: oracle.matern(s, 1.5)),
    "matern2.5": (lambda s: jmmd.Matern(s, nu=2.5), lambda s: oracle.matern(s, 2.5)),
}


def repeated(columns, times):
    """Few distinct rows, which the oracle can take as weights, many times over."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 60, columns)).astype(np.float32)
    y = np.r_[x[:5], y[5:] + np.float32(0.5)]
    i, j = rng.integers(60, size=times), rng.integers(60, size=times + 37)
    return (x, y), (i, j), [np.bincount(index, minlength=60) for index in (i, j)]


def expected(rows, counts, gram, unbiased):
    value = oracle.mmd2(*rows, gram, False, *counts)
    for own, count in zip(rows, counts, strict=True):
        k, w = gram(own, own), count / count.sum()
        value += unbiased * (w @ k @ w - k[0, 0]) / (count.sum() - 1)
    return value


@pytest.mark.parametrize("name", LINES)
def test_sorted_sums_at_any_bandwidth(name, served):
    (x, y), (i, j), counts = repeated(1, 2500)
    make, gram = LINES[name]
    for sigma in (1e-3, 1.0, 400.0):
        for unbiased in (False, True):
            found = jmmd.mmd2(x[i], y[j], make(sigma), unbiased=unbiased, engine=JAX)
            close(found, expected((x, y), counts, gram(sigma), unbiased), 2e-5, 0)
    assert served == {"sorted.mmd2"}


@pytest.mark.parametrize(
    ("columns", "times", "make", "gram"),
    [(1, 2500, *LINES["laplace"]), *((d, 2500, jmmd.RBF, oracle.rbf) for d in (2, 3))],
)
def test_gradients_with_ties_and_the_way_back_to_tiles(columns, times, make, gram, served):
    (x, y), (i, j), counts = repeated(columns, times)
    step = jax.jit(jax.value_and_grad(lambda x, s: jmmd.mmd2(x, y[j], make(s), engine=JAX), (0, 1)))
    for sigma in (1.0, 0.05):
        value, (in_x, in_sigma) = step(x[i], sigma)
        by_row = oracle.gradient(lambda x, s=sigma: expected((x, y), counts, gram(s), 0), x, 1e-7)
        close(value, expected((x, y), counts, gram(sigma), 0))
        close(in_x * counts[0][i, None], by_row[i], 1e-3, 1e-5)
        close(
            in_sigma, oracle.gradient(lambda s: expected((x, y), counts, gram(s), 0), sigma), 1e-3
        )
    assert ("sorted.mmd2" if columns == 1 else "waves.mmd2") in served


@pytest.mark.parametrize("columns", [1, 2, 3])
def test_waves_on_more_rows_than_tiles_could_take_quickly(columns, served):
    (x, y), (i, j), counts = repeated(columns, 50_000)
    for sigma in (np.linspace(0.7, 2, columns), 9.0):
        found = jmmd.mmd2(x[i], y[j], jmmd.RBF(sigma), unbiased=True)
        close(found, expected((x, y), counts, oracle.rbf(sigma), True))
    assert served == {"waves.mmd2"}


def test_waves_that_do_not_fit_give_way(served):
    (x, y), (i, j), counts = repeated(2, 2**14)
    close(jmmd.mmd2(x[i], y[j], jmmd.RBF(0.01)), expected((x, y), counts, oracle.rbf(0.01), False))
    assert served == {"waves.mmd2", "pairs.mmd2"}


def test_sorted_permutations_are_those_of_the_tiles(served):
    x, y = np.random.default_rng(0).normal(size=(2, 4100)).round(2)
    engine = jmmd.Engine(backend="jax")  # and ten rows make no bundles
    sorted_, tiled = (
        jmmd.permutation_test(KEY, x, y[:10], kernel, num_permutations=39, engine=engine)
        for kernel in (jmmd.Matern(1.0), 1.0 * jmmd.Matern(1.0))
    )
    same_trees(sorted_._replace(kernel=None), tiled._replace(kernel=None), 1e-3, 1e-8)
    assert {"sorted.quadratic", "pairs.quadratic"} <= served


def test_sorted_u_has_the_gradient_of_tiles_at_ties(served):
    rng = np.random.default_rng(0)
    (x, y), weights = rng.normal(size=(2, 2100)).round(), np.exp(3 * rng.normal(size=2100))

    def loss(x, kernel):
        return jmmd.mmd2(jmmd.Sample(x, weights=weights), y + 1, kernel, unbiased=True, engine=JAX)

    close(jax.grad(loss)(x, jmmd.Energy()), jax.grad(loss)(x, 1.0 * jmmd.Energy()), 1e-3, 1e-7)
    assert {"sorted.mmd2", "pairs.mmd2"} <= served


@pytest.mark.parametrize(("make", "gram"), [LINES["laplace"], (jmmd.RBF, oracle.rbf)])
def test_u_when_one_row_has_nearly_all_the_weight(make, gram, served):
    x, y = np.random.default_rng(0).normal(size=(2, 2100))
    weights = np.r_[1e8, np.ones(2099)]
    found = jmmd.mmd2(jmmd.Sample(x, weights=weights), y, make(1.0), unbiased=True, engine=JAX)
    close(found, oracle.mmd2(x, y, gram(1.0), True, weights), 1e-4)
    assert ("waves.mmd2" if make is jmmd.RBF else "sorted.mmd2") in served
