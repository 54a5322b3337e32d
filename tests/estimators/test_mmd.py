import chex
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import KERNELS, KEY, RBF, U_A, V_A, A, close, normals, same_trees

import jmmd

X, Y = normals()
ONE = jmmd.RBF(1.0)
TILED = jmmd.Engine(tile_size=7)


def both(x, y, kernel=ONE, **options):
    return [jmmd.mmd2(x, y, kernel, unbiased=u, **options) for u in (True, False)]


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_matches_the_oracle(name):
    kernel, gram = KERNELS[name]
    close(jmmd.mmd2(X, Y, kernel, unbiased=True, engine=TILED), oracle.mmd2(X, Y, gram, True))


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_has_the_right_gradient_in_float64_even_at_ties(name):
    kernel, gram = KERNELS[name]
    x, y = X[:5].astype(float), Y[:4].astype(float)
    x[1] = y[0] = x[0]
    with jax.enable_x64():
        value, slope = jax.jit(jax.value_and_grad(jmmd.mmd2))(x, y, kernel)
    close(value, oracle.mmd2(x, y, gram), 1e-11, 0)
    close(slope, oracle.gradient(lambda x: oracle.mmd2(x, y, gram), x, 1e-6), atol=1e-6)


@pytest.mark.parametrize(
    ("x", "y", "kernel", "expected"),
    [
        (*A, ONE, [U_A, V_A]),
        (A[0][:, None], A[1], ONE, [U_A, V_A]),
        (*A, 3 * ONE, [3 * U_A, 3 * V_A]),
        ([0, 1], [0, 1], ONE, [-0.3934693403, 0]),
        (A[0], np.arange(5) + 0.5, ONE, [-0.0447089688, 0.2817088809]),
        (np.arange(5) + 0.5, A[0], ONE, [-0.0447089688, 0.2817088809]),
        (np.ones(20), np.ones(20), ONE, [0, 0]),
        (*(np.float32(a + 1e5) for a in A), ONE, [U_A, V_A]),
        (*(a + 1e12 for a in A), ONE, [U_A, V_A]),
        (*(a.astype(np.int64) + 10**18 for a in A), ONE, [U_A, V_A]),
        (*(jnp.array(a, int) + 2**30 for a in A), ONE, [U_A, V_A]),
        (*(a * 1e-20 for a in A), jmmd.RBF(1e-20), [U_A, V_A]),
        (*(a * 1e20 for a in A), jmmd.RBF(1e20), [U_A, V_A]),
        (*(np.float16(300 * a) for a in A), jmmd.RBF(300), [U_A, V_A]),
        (*(jnp.array(a, jnp.bfloat16) for a in A), ONE, [U_A, V_A]),
    ],
)
def test_known_values(x, y, kernel, expected):
    close(both(x, y, kernel), expected)


def test_more_known_values():
    close(jmmd.mmd2([0], A[0], ONE), 0.4717330608)
    with pytest.raises(ValueError, match="x has 1 row"):
        jmmd.mmd2([0], A[0], ONE, unbiased=True)
    x, y = np.uint8([0, 10, 20]), np.uint8([200, 220, 250])
    close(jmmd.mmd2(x, y, jmmd.RBF(100), unbiased=True), 1.7066849153)
    close(jmmd.mmd2([True], [False], ONE), 2 - 2 * np.exp(-0.5))
    close(jmmd.mmd2([-1, 1], [-3, 3], jmmd.Energy()), 2)
    x, y = jmmd.Sample([0, 1], weights=[1e-70, 3e-70]), jmmd.Sample([2, 3], weights=[2, 1])
    close(jmmd.mmd2(x, y, ONE), 0.9564121732)
    value, slope = jax.value_and_grad(jmmd.mmd2)(jnp.array([0.0, 0, 1]), [2, 3], jmmd.Energy())
    close([value, *slope], [61 / 18, -4 / 9, -4 / 9, -10 / 9])


@pytest.mark.parametrize("tile_size", [1, 2, 5, 6, 12, 17, 24])
def test_tile_size_changes_nothing(tile_size):
    x, y = np.linspace(0, 1, 23), np.linspace(0.5, 2, 17)
    close(jmmd.mmd2(x, y, ONE, unbiased=True, engine=jmmd.Engine(tile_size)), 0.3251830612)


@pytest.mark.parametrize("unit", [1.0, 1e-20, 1e20])
def test_gradients_in_rows_and_bandwidths(unit):
    def expected(x=X, y=Y, sigma=(2.0,) * 6):
        return oracle.mmd2(x, y, oracle.rbf(sigma))

    def value(x, y, sigma):
        return jmmd.mmd2(x, y, jmmd.RBF(sigma), engine=TILED)

    slopes = jax.grad(value, (0, 1, 2))(X * unit, Y * unit, np.full(6, 2 * unit))
    for slope, name, at in zip(slopes, ("x", "y", "sigma"), (X, Y, np.full(6, 2.0)), strict=True):
        close(slope * unit, oracle.gradient(lambda v, n=name: expected(**{n: v}), at), 1e-3)


def test_a_polynomials_gradient_in_its_parameters_in_one_tile():
    def ours(given):
        kernel = jmmd.Polynomial(scale=given[0], offset=given[1])
        return jmmd.mmd2(X, Y, kernel, engine=jmmd.Engine(backend="jax"))

    right = oracle.gradient(lambda v: oracle.mmd2(X, Y, oracle.polynomial(3, *v)), [0.2, 1.1])
    close(jax.jit(jax.grad(ours))(np.float32([0.2, 1.1])), right, 1e-3)


def test_hessian_jvp_vmap_and_scan_compose():
    def value(sigma):
        return jmmd.mmd2(X, Y, jmmd.RBF(sigma), engine=jmmd.Engine(12))

    def slope(sigma):
        return oracle.gradient(lambda s: oracle.mmd2(X, Y, oracle.rbf(s)), sigma)

    sigmas = np.array([1.5, 3.0])
    curvature = [oracle.gradient(slope, s, 1e-3) for s in sigmas]
    close(jax.jit(jax.vmap(jax.hessian(value)))(sigmas), curvature, 1e-3)
    _, slopes = jax.lax.scan(lambda _, s: (None, jax.jvp(value, (s,), (1.0,))[1]), None, sigmas)
    close(slopes, [slope(s) for s in sigmas], 1e-3)


def test_root_of_a_rounded_zero():
    for y in (X, X + 1e-5):
        value, slope = jax.value_and_grad(jmmd.mmd)(X, y, jmmd.RBF(10.0))
        assert 0 <= value < 1e-3 and np.isfinite(slope).all()
    close(jmmd.mmd(*A, ONE), V_A**0.5)


def test_linear_time_sums_equal_the_dense_sums_of_the_same_kernel():
    kernel = jmmd.random_features(KEY, RBF, dim=6, num_features=32) + 2 * jmmd.nystrom(RBF, X[:5])
    weights = np.linspace(1, 3, 23)
    expected = [oracle.mmd2(X, Y, kernel, u, weights) for u in (True, False)]
    x = jmmd.Sample(X, weights=weights)
    close(both(x, Y, kernel, engine=TILED), expected, 1e-4)
    close(jmmd.mmd2_with_stderr(x, Y, kernel).value, expected[0], 1e-4)


def test_new_values_do_not_compile_again():
    traces = chex.assert_max_traces(lambda _, rows: rows, n=4)  # the probe and rows, in one trace
    results = [jmmd.mmd2(X + i, Y, jmmd.Deep(traces, (), jmmd.RBF(s))) for i, s in enumerate(
        [2.0, 3, np.float32(4), jnp.array(5.0, "float32")])]  # fmt: skip
    same_trees(results, [oracle.mmd2(X + i, Y, oracle.rbf(2 + i)) for i in range(4)])
