import functools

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


@functools.partial(
    jax.jit, static_argnums=3, compiler_options={"xla_backend_optimization_level": 3}
)
def optimised(x, y, kernel, unbiased):
    return jmmd.mmd2(x, y, kernel, unbiased=unbiased)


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


@pytest.mark.slow
def test_many_rows():
    close(optimised(np.zeros(50000), np.ones(50000), ONE, True), 0.7869386806)
    x, y = np.arange(20000) % 2, np.arange(30000) % 3 > 0
    close(optimised(x, y, ONE, True), 0.0218437412, 1e-4)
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
    close([optimised(x, y, jmmd.RBF(sigma), u) for u in (True, False)], expected, 1e-3, 0)


def test_ordinary_input_holds_five_digits():
    for seed in range(10):
        x, y = normals(300, 300, 8, shift=seed / 20, seed=seed)
        for unbiased in (True, False):
            close(
                optimised(x, y, jmmd.RBF(4.0), unbiased), oracle.mmd2(x, y, oracle.rbf(4), unbiased)
            )


@pytest.mark.parametrize("unit", [1.0, 1e-20, 1e20])
def test_gradients_in_rows_and_bandwidths(unit):
    def expected(x=X, y=Y, sigma=(2.0,) * 6):
        return oracle.mmd2(x, y, oracle.rbf(sigma))

    def value(x, y, sigma):
        return jmmd.mmd2(x, y, jmmd.RBF(sigma), engine=TILED)

    slopes = jax.grad(value, (0, 1, 2))(X * unit, Y * unit, np.full(6, 2 * unit))
    for slope, name, at in zip(slopes, ("x", "y", "sigma"), (X, Y, np.full(6, 2.0)), strict=True):
        close(slope * unit, oracle.gradient(lambda v, n=name: expected(**{n: v}), at), 1e-3)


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


@pytest.mark.parametrize("name", ["rbf", "linear"])
def test_witness_and_embeddings(name):
    kernel, gram = KERNELS[name]
    points = np.concatenate([X, Y])
    close(jmmd.mean_embedding(X, kernel, points, engine=TILED), gram(points, X).mean(1), atol=1e-6)
    witness = jmmd.witness(X, Y, kernel, points, engine=TILED)
    close(witness, gram(points, X).mean(1) - gram(points, Y).mean(1), atol=1e-6)
    close(witness[:23].mean() - witness[23:].mean(), oracle.mmd2(X, Y, gram))


@pytest.mark.parametrize(("name", "rtol"), [("rbf", 1e-4), ("energy", 1e-4), ("linear", 0.1)])
def test_stderr_matches_the_oracle(name, rtol):
    kernel, gram = KERNELS[name]  # features are centred first, which moves stderr by O(1 / n)
    found = jmmd.mmd2_with_stderr(X, Y, kernel, engine=TILED)
    close(found.value, oracle.mmd2(X, Y, gram, True), 1e-4)
    close(found.stderr, oracle.stderr(X, Y, gram), rtol)


@pytest.mark.parametrize("shift", [0, 1])
def test_stderr_matches_the_spread_over_draws(shift):
    x, y = normals(2000 * 70, 2000 * 100, 3, shift)
    found = jax.vmap(jmmd.mmd2_with_stderr, (0, 0, None))(
        x.reshape(-1, 70, 3), y.reshape(-1, 100, 3), RBF
    )
    close(np.sqrt(np.mean(found.stderr**2)), found.value.std(), 0.2)


def test_proxy_and_its_gradient():
    def expected(sigma):
        gram = oracle.rbf(sigma)
        shrinkage = 0.003 * ((1 - gram(X, Y).mean()) * (1 / 23 + 1 / 17)) ** 2
        return oracle.mmd2(X, Y, gram, True) / np.sqrt(oracle.stderr(X, Y, gram) ** 2 + shrinkage)

    proxy = jax.jit(jax.value_and_grad(lambda *a: jmmd.power_proxy(*a, engine=TILED), 2))
    value, slope = proxy(X, Y, RBF)
    close([value, slope.sigma], [expected(2.0), oracle.gradient(expected, 2.0)], 1e-3)
    value, slope = proxy(0 * X, 0 * Y, RBF)
    assert value == slope.sigma == 0


def test_stderr_is_positive_unless_the_data_is_constant():
    assert jmmd.mmd2_with_stderr(0 * X, 0 * Y + 1, RBF).stderr > 0
    assert jmmd.mmd2_with_stderr(X, Y, jmmd.RBF(1e-3)).stderr > 0
    assert jmmd.mmd2_with_stderr(0 * X, 0 * Y, RBF).stderr == 0


def test_linear_time_sums_equal_the_dense_sums_of_the_same_kernel():
    kernel = jmmd.random_features(KEY, RBF, dim=6, num_features=32) + 2 * jmmd.nystrom(RBF, X[:5])
    weights = np.linspace(1, 3, 23)
    expected = [oracle.mmd2(X, Y, kernel, u, weights) for u in (True, False)]
    x = jmmd.Sample(X, weights=weights)
    close(both(x, Y, kernel, engine=TILED), expected, 1e-4)
    close(jmmd.mmd2_with_stderr(x, Y, kernel).value, expected[0], 1e-4)


def test_blocks_are_unbiased_on_sorted_rows_and_know_their_error():
    x, y = np.repeat([0, 5], 200), np.tile([0, 5, 5, 5], 50)
    found = jax.vmap(lambda k: jmmd.block_mmd2(k, x, y, ONE, block_size=2))(
        jax.random.split(KEY, 500)
    )
    close(found.value.mean(), oracle.mmd2(x, y, oracle.rbf(1), True), atol=0.01)
    close(found.stderr.mean(), found.value.std(), 0.3)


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


def test_new_values_do_not_compile_again():
    traces = chex.assert_max_traces(lambda _, rows: rows, n=4)  # the probe and rows, in one trace
    results = [jmmd.mmd2(X + i, Y, jmmd.Deep(traces, (), jmmd.RBF(s))) for i, s in enumerate(
        [2.0, 3, np.float32(4), jnp.array(5.0, "float32")])]  # fmt: skip
    same_trees(results, [oracle.mmd2(X + i, Y, oracle.rbf(2 + i)) for i in range(4)])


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
