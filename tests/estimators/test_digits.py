"""Inputs that float32 would silently get wrong, each with its right value."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from cases import KEY, RBF, close, normals, same_trees

import jmmd

X, Y = np.random.default_rng(0).normal(size=(2, 200, 4)) + np.reshape([0, 0.3], (2, 1, 1))
CLASS, WEIGHTS = np.arange(200) % 3, np.linspace(1, 3, 200)
LINEAR, CUBIC = oracle.polynomial(1, 1, 0), oracle.polynomial(3, 1 / 4, 1)
CODED = np.where((np.arange(200)[:, None] % 20 == 0) & (np.arange(4) == 0), -99999999, 0)
BACKENDS = pytest.mark.parametrize("engine", [None, jmmd.Engine(backend="jax")])


def exactly(degree):
    """The polynomial in extended precision, which float64 would itself lose far from 0."""

    def gram(x, y):
        products = np.longdouble(x) @ np.longdouble(y).T
        return products if degree == 1 else (products / 4 + 1) ** degree

    return gram


def with_codes(rows):
    return np.where(CODED, CODED, rows)


FAR_KERNELS = {
    "linear": (jmmd.Linear(), exactly(1)),
    "sum": (jmmd.Linear() + RBF, lambda x, y: exactly(1)(x, y) + oracle.rbf(2)(x, y)),
    "cubic": (jmmd.Polynomial(), exactly(3)),
    "deep": (2 * jmmd.Deep(jnp.multiply, 1.0, jmmd.Polynomial()), lambda *r: 2 * exactly(3)(*r)),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n in ("sum", "deep"))) for n in FAR_KERNELS],
)
def test_traced_rows_far_from_0(name):
    (kernel, gram), x, y = FAR_KERNELS[name], np.float32(X + 1e4), np.float32(Y + 1e4)

    def found(x, y, kernel):
        heavy = jmmd.Sample(x, weights=WEIGHTS)
        return (
            jax.value_and_grad(jmmd.mmd2)(x, y, kernel),
            jmmd.mmd2(heavy, y, kernel, unbiased=True),
            jmmd.mmd2_with_stderr(heavy, y, kernel).value,
            jmmd.pairwise_mmd2([heavy, y], kernel, unbiased=True)[0, 1],
            jmmd.Reference(y, kernel).mmd2(heavy, unbiased=True),
            jmmd.permutation_test(KEY, x, y, kernel, num_permutations=19).statistic,
            jmmd.witness(x, y, kernel, x[:3]),
        )

    (value, slope), *weighted, statistic, witness = jax.jit(found)(x, y, kernel)
    close(value, oracle.mmd2(x, y, gram), 1e-4)
    close(weighted, [float(oracle.mmd2(x, y, gram, True, WEIGHTS))] * 4, 1e-4)
    close(statistic, oracle.mmd2(x, y, gram, True), 1e-4)
    close(witness, gram(x[:3], x).mean(axis=1) - gram(x[:3], y).mean(axis=1), 1e-4)
    above, below = (oracle.mmd2(np.float64(x) + step, y, gram) for step in (1e-2, -1e-2))
    close(slope.sum(), (above - below) / 2e-2, 1e-3)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("name", ["linear", "cubic"])
def test_classes_far_from_0_and_from_each_other(name, unbiased):
    kernel, gram = FAR_KERNELS[name]
    offsets = np.array([1e4, 0, -3e4])[CLASS, None]
    x, y = np.float32(X + offsets), np.float32(Y + offsets)

    def found(x, y):
        samples = jmmd.Sample(x, weights=WEIGHTS, strata=CLASS), jmmd.Sample(y, strata=CLASS)
        return jmmd.stratified_mmd2(*samples, kernel, unbiased=unbiased).per_stratum

    rows = [c == CLASS for c in range(3)]
    right = [float(oracle.mmd2(x[own], y[own], gram, unbiased, WEIGHTS[own])) for own in rows]
    close([found(x, y), jax.jit(found)(x, y)], [right] * 2, 1e-3)


@pytest.mark.parametrize(
    ("kernel", "gram"), [(jmmd.Linear(), LINEAR), (jmmd.Energy(), oracle.energy)]
)
def test_concrete_classes_at_the_size_of_timestamps(kernel, gram):
    right = np.mean([oracle.mmd2(X[c == CLASS], Y[c == CLASS], gram) for c in range(3)])
    for offsets in (1.7e9, 1e7 * CLASS[:, None]):
        x, y = (jmmd.Sample(rows + offsets, strata=CLASS) for rows in (X, Y))
        close(jmmd.stratified_mmd2(x, y, kernel).value, right, 1e-4)


@BACKENDS
@pytest.mark.parametrize(
    ("kernel", "right"),
    [  # A Gram matrix of these rows' products loses the answer in float64 too.
        (jmmd.Linear(), lambda x, y: np.sum((x.mean(0, float) - y.mean(0, float)) ** 2)),
        (jmmd.Energy(), lambda x, y: oracle.mmd2(x, y, oracle.energy)),
    ],
)
def test_traced_codes_give_nan_only_where_they_cancel(kernel, right, engine):
    value = jax.jit(lambda x, y: jmmd.mmd2(x, y, kernel, engine=engine))
    x, y = np.float32(with_codes(X)), np.float32(with_codes(Y))
    assert np.isnan(value(x, y))
    close(jmmd.mmd2(x, y, kernel, engine=engine), right(x, y), 1e-3)
    close(value(x, np.float32(Y)), right(x, Y), 1e-3)
    close(value(np.float32(X), np.float32(X)), 0, atol=1e-6)


@pytest.mark.parametrize("wild", 10.0 ** np.arange(1, 9))
def test_one_wild_cell_leaves_linear_u_three_digits_or_nan(wild):
    x, y = np.float32(X[:, :1] + 100), np.float32(Y[:, :1] + 100)
    x[7] = wild
    right = oracle.mmd2(x, y, LINEAR, True)
    close(jmmd.mmd2(x, y, jmmd.Linear(), unbiased=True), right, 1e-3)
    found = jax.jit(jmmd.mmd2, static_argnames="unbiased")(x, y, jmmd.Linear(), unbiased=True)
    assert abs(found - right) < 1e-3 * abs(right) or (wild > 1e3 and np.isnan(found))


def test_a_polynomial_past_the_range_of_float32_is_refused_or_traced_nan():
    x, y = (np.float32(1e14) * rows for rows in normals())
    for call in (jmmd.kid, lambda x, y: jmmd.witness(x, y, jmmd.Polynomial(), x)):
        with pytest.raises(ValueError, match="past the range of float32"):
            call(x, y)
    assert np.isnan(jax.jit(jmmd.kid)(x, y))


def test_random_features_give_traced_nan_for_codes_but_not_for_one_far_row():
    kernel = jmmd.random_features(KEY, jmmd.RBF(2.0), dim=6, num_features=16)
    x, y = normals(200, 200)
    traced = jax.jit(jmmd.mmd2)
    x[0, 0] = -99999999
    close(traced(x, y, kernel), jmmd.mmd2(x[1:], y, kernel), 0.05)
    x[:120, 0] = y[:120, 0] = -99999999
    assert np.isnan(traced(x, y, kernel))


def test_what_float64_cannot_give_is_refused():
    x, y = (np.where(CODED, 1e30, rows) for rows in (X, Y))
    with pytest.raises(ValueError, match="float64 cannot give it"):
        jmmd.mmd2(x, y, jmmd.Energy())


@BACKENDS
def test_rows_that_float32_has_flattened(engine):
    value = jax.jit(lambda x, y: jmmd.mmd2(x, y, RBF, engine=engine))
    assert np.isnan(value(X + 1.7e9, Y + 1.7e9)) and np.isnan(value(X, Y + 1.7e9))
    stamps = [1000, 1, 1, 1], [1.7e9, 0, 0, 0]
    assert np.isnan(value(*(rows * stamps[0] + stamps[1] for rows in (X, Y))))
    x, y = (rows * [0, 1, 1, 1] + stamps[1] for rows in (X, Y))
    close(value(x, y), oracle.mmd2(x, y, oracle.rbf(2)))
    assert np.isnan(jax.jit(jmmd.mmd2_with_stderr)(X + 1.7e9, Y + 1.7e9, RBF).value)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["grad", "jit"])
def test_concrete_far_clusters_under_a_gradient_in_sigma(wrap):
    x, y = (rows + 1e8 * (np.arange(200) % 2)[:, None] for rows in (X, Y))

    def right(sigma):
        return oracle.mmd2(x, y, oracle.rbf(sigma))

    found = wrap(jax.value_and_grad(lambda sigma: jmmd.mmd2(x, y, jmmd.RBF(sigma))))(2.0)
    close(found, [right(2.0), oracle.gradient(right, 2.0)], 1e-3)
    assert [value.dtype for value in found] == [np.float32] * 2


def streamed(kernel, x, y, wrap=lambda f: f):
    total = jmmd.Accumulator(kernel, dim=4, capacity=len(x))
    update = wrap(jmmd.Accumulator.update)
    for a, b in zip(x, y, strict=True):
        total = update(total, a[None], b[None])
    return total.estimate().value


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["concrete", "jit"])
def test_a_stream_that_starts_with_a_code(wrap):
    x, y = np.r_[[[-99999999] * 4], X[1:40]], Y[:40]
    close(streamed(RBF, x, y, wrap), oracle.mmd2(x, y, oracle.rbf(2), True), 1e-3)


def test_streams_far_from_0():
    right = oracle.mmd2(X[:40], Y[:40], LINEAR, True)
    close(streamed(jmmd.Linear(), X[:40] + 1.7e9, Y[:40] + 1.7e9), right, 1e-3)
    total = jmmd.Accumulator(jmmd.Linear(), dim=4).update(X + 1e4, Y + 1e4)
    close(total.estimate().value, oracle.mmd2(X, Y, LINEAR, True), 1e-4)


@pytest.mark.parametrize(("mean", "spread"), [(1000, 1), (51.5, 0.02), (1.7e9, 1)])
def test_a_monitor_takes_ordinary_rows_far_from_0(mean, spread):
    reference, stream = np.random.default_rng(0).normal(mean, spread, (2, 1000, 2))
    stream[100:, 1] += 3 * spread
    _, info = jmmd.monitor(KEY, reference, false_alarm_rows=10_000).update(stream[:128])
    assert 100 <= info.alarm_row < 115


def test_a_monitor_refuses_a_reference_that_float32_would_flatten():
    rows = np.random.default_rng(0).normal(size=1000) + 1e9 * (np.arange(1000) % 7 < 3)
    with pytest.raises(ValueError, match="float32 cannot tell"):
        jmmd.monitor(KEY, rows)


def test_a_network_gets_large_integers_unchanged():
    x, y = (10**9 + np.random.default_rng(i).integers(50 + 9 * i, size=(60, 2)) for i in (0, 1))
    table, seen = np.random.default_rng(2).normal(size=64), set()

    def embed(table, ids):
        seen.add(ids.dtype.kind)
        return jnp.asarray(table)[ids.astype(np.int32) % 64]

    kernel, right = (
        jmmd.Deep(embed, table, RBF),
        oracle.mmd2(table[x % 64], table[y % 64], oracle.rbf(2)),
    )
    close([jmmd.mmd2(x, y, kernel), jmmd.Reference(y, kernel).mmd2(x)], [right] * 2, 1e-4)
    assert seen == {"i"}
    close(jmmd.mmd2(x % 64, y % 64, kernel), right, 1e-4)
    assert seen == {"i", "f"}
    assert np.isnan(jax.jit(jmmd.mmd2)(x, y, kernel))
    with pytest.raises(ValueError, match="integers that float32 would change"):
        jmmd.mmd2(x << 9, y << 9, kernel)


def test_rows_that_a_network_would_get_flattened_are_refused():
    with pytest.raises(ValueError, match="a network takes float32"):
        jmmd.mmd2(X + 1.7e9, Y + 1.7e9, jmmd.Deep(jnp.multiply, 1.0, RBF))


class Convolved(jmmd.Kernel):
    def __call__(self, x, y):
        def smooth(rows):
            return jax.lax.conv(rows[:, None], np.ones((1, 1, 2), np.float32), (1,), "VALID")[:, 0]

        return jmmd.RBF(2.0)(smooth(x), smooth(y))


def test_a_kernel_of_ones_own_need_not_take_float64():
    x = np.where(np.arange(800).reshape(200, 4) == 9, 1e4, X)
    right = oracle.mmd2(x[:, 1:] + x[:, :-1], Y[:, 1:] + Y[:, :-1], oracle.rbf(2))
    close(jmmd.mmd2(x, Y, Convolved()), right, 1e-3)
    with pytest.raises(ValueError, match="does not take float64"):
        jmmd.mmd2(X, Y + 1e9, Convolved())


def test_constant_rows_rule_nothing_out_for_certain():
    zeros, kernel = np.zeros(60), jmmd.RBF(1.0)
    found = jmmd.mmd_interval(zeros, zeros, kernel)
    # 60 rows miss a share of up to 0.049 in one draw of twenty, and such rows can be sqrt(2) away.
    assert found.low == 0 and 0.049 * 2**0.5 < found.high < 0.2
    assert jmmd.mmd_interval(zeros, zeros, jmmd.Energy()).high == np.inf
    ys = 5.0 * (np.random.default_rng(0).random((300, 60)) < 0.03)
    lows, highs = jax.tree.leaves(jax.vmap(lambda y: jmmd.mmd_interval(zeros, y, kernel))(ys))[::-1]
    assert np.mean((lows <= 0.03 * 2**0.5) & (highs >= 0.03 * 2**0.5)) >= 0.95


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["concrete", "jit"])
def test_signed_weights(wrap):
    weights, gram = np.cos(np.arange(200)) + 0.3, oracle.rbf(2)

    def found(weights):
        x = jmmd.Sample(X, weights=weights)
        values = (
            jmmd.mmd2(x, Y, RBF),
            jmmd.Reference(x, RBF).mmd2(Y),
            jmmd.pairwise_mmd2([x, Y], RBF)[0, 1],
        )
        return values, jmmd.mean_embedding(x, RBF, Y[:3]), jmmd.witness(x, Y, RBF, Y[:3])

    embedding = gram(Y[:3], X) @ weights / weights.sum()
    right = (
        [oracle.mmd2(X, Y, gram, False, weights)] * 3,
        embedding,
        embedding - gram(Y[:3], Y).mean(1),
    )
    same_trees(wrap(found)(weights), right, 1e-4, 1e-6)


def test_signed_weights_are_refused_where_they_mean_nothing():
    weights = np.r_[-2e-6, np.ones(199)]
    with pytest.raises(ValueError, match=r"negative value.*Clip"):
        jmmd.mmd2(jmmd.Sample(X, weights=weights), Y, RBF, unbiased=True)
    with pytest.raises(ValueError, match="positive sum"):
        jmmd.Sample(X, weights=-weights)
    value = jax.jit(
        lambda w, u: jmmd.mmd2(jmmd.Sample(X, weights=w), Y, RBF, unbiased=u), static_argnums=1
    )
    assert np.isnan(value(weights, True)) and np.isnan(value(-weights, False))


def test_a_state_with_a_random_key_goes_on_after_saving(tmp_path):
    tuner = jmmd.Tuner(optax.noisy_sgd(0.1, key=KEY))
    state = tuner.update(tuner.init(RBF), X, Y)[0]
    jmmd.save(tmp_path / "state", state)
    resumed = tuner.update(jmmd.load(tmp_path / "state"), X, Y)[0]
    assert resumed.kernel.sigma == tuner.update(state, X, Y)[0].kernel.sigma != state.kernel.sigma
