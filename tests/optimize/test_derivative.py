"""The derivative of what the optimisers return, against finite differences in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from cases import KEY, close, layer, normals

import jmmd

X, Y = normals(60, 50, 3, shift=0)
WIDER = Y * np.float32([2.5, 1, 1.4])
DIRECTION = np.random.default_rng(1).normal(size=Y.shape).astype(np.float32)
NETWORK = jmmd.Deep(layer, np.random.default_rng(2).normal(size=(3, 2)) / 2, jmmd.RBF(1.0))


def logs(found):
    return jnp.concatenate([jnp.log(jnp.ravel(found.kernel.sigma)), found.power_proxy[None]])


def by_differences(learn, y, step=1e-3):
    with jax.enable_x64():
        along = lambda t: learn(X.astype(float), y.astype(float) + t * DIRECTION)  # noqa: E731
        return np.asarray(along(step) - along(-step)) / (2 * step)


LEARNERS = {
    "bandwidth": lambda x, y: logs(jmmd.optimize_bandwidth(x, y)),
    "ard": lambda x, y: logs(jmmd.optimize_bandwidth(x, y, ard=True)),
    "kernel": lambda x, y: logs(jmmd.optimize_kernel(x, y, jmmd.IMQ(3.0))),
    "optimiser": lambda x, y: logs(jmmd.optimize_bandwidth(x, y, optimizer=optax.adam(0.1))),
    "network": lambda x, y: jmmd.optimize_kernel(x, y, NETWORK, num_steps=5).kernel.params.ravel(),
}


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.slow
def test_the_slope_is_that_of_the_result(name):
    learn = LEARNERS[name]
    expected = by_differences(learn, WIDER, 1e-6 if name == "network" else 1e-3)
    found = jax.jit(jax.jacfwd(lambda t: learn(X, WIDER + t * DIRECTION)))(0.0)
    close(found, expected, 0.02, 0.002 * abs(expected).max())


@pytest.mark.slow
def test_reverse_mode_at_a_peak_at_the_edge_and_with_no_peak():
    gradient = jax.jit(jax.grad(lambda x, y: LEARNERS["bandwidth"](x, y)[0], (0, 1)))
    for y in (WIDER, Y + 1, Y):
        in_x, in_y = gradient(X, y)
        close(np.sum(in_x * X) + np.sum(in_y * y), 1, 1e-3)  # sigma scales with the rows
        close(np.sum(in_y * DIRECTION), by_differences(LEARNERS["bandwidth"], y)[0], 0.02, 1e-3)
    assert np.isfinite(gradient(0 * X, 0 * Y)[0]).all()


@pytest.mark.slow
def test_a_kernel_that_sees_nothing_gives_no_nan():
    def loss(x, y):
        return jnp.sum(logs(jmmd.optimize_bandwidth(x, y)))

    x, y = np.random.default_rng(0).normal(size=(2, 200, 30, 8)).astype(np.float32)
    assert np.isfinite(jax.jit(jax.vmap(jax.grad(loss)))(x, y)).all()


@pytest.mark.parametrize("change", [[1, 1, 2.0], [1.6, 1.6, 1.6]])
def test_the_defaults_reach_the_best_of_a_fine_grid(change):
    for seed in range(5):
        x, y = normals(100, 100, 3, shift=0, seed=seed)
        found, y = jmmd.optimize_bandwidth(x, y * change), y * change
        grid = [jmmd.power_proxy(x, y, jmmd.RBF(s)) for s in np.geomspace(0.2, 50, 60)]
        assert found.converged and found.power_proxy > 0.995 * max(grid)


def test_a_column_that_does_not_matter_still_converges():
    draws = [normals(100, 100, 3, shift=[1, 0, 0], seed=seed) for seed in range(10)]
    assert sum(jmmd.optimize_bandwidth(x, y, ard=True).converged for x, y in draws) >= 9


RESULTS = {
    "median_heuristic": jmmd.median_heuristic,
    "stderr": lambda x, y: jmmd.mmd2_with_stderr(x, y, jmmd.RBF(2.0)).stderr,
    "power_proxy": lambda x, y: jmmd.power_proxy(x, y, jmmd.RBF(2.0)),
    "permutation_test": lambda x, y: (
        jmmd.permutation_test(KEY, x, y, num_permutations=19).statistic
    ),
}


@pytest.mark.parametrize("name", RESULTS)
def test_other_results_have_their_slopes(name):
    with jax.enable_x64():
        along = lambda t: RESULTS[name](X.astype(float), WIDER + t * DIRECTION.astype(float))  # noqa: E731
        close(jax.jit(jax.grad(along))(0.0), oracle.gradient(along, 0.0, 1e-7), 1e-3)
