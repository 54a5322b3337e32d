import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import KEY, RBF, close, normals, padded, same_trees

import jmmd

X = normals(200, d=3)[0]


def few(key, x, score, kernel=None, **options):
    return jmmd.goodness_of_fit_test(key, x, score, kernel, num_draws=99, **options)


def test_a_kernels_null_is_every_choice_of_signs():
    x = X[:6]
    matrix = oracle.stein(x, -x, oracle.rbf(2)) * (1 - np.eye(6)) / 30
    signs = 1 - 2 * (np.arange(64)[:, None] >> np.arange(6) & 1)
    exact = np.sum(signs @ matrix * signs, axis=1)
    found = jmmd.goodness_of_fit_test(KEY, x, -x, RBF, num_draws=9999)
    close(found.statistic, exact[0], 1e-3)
    assert abs(np.asarray(found.null_distribution)[:, None] - exact).min(axis=1).max() < 1e-5
    close(found.pvalue, np.mean(exact >= exact[0]), atol=0.016)


def test_level_and_power_in_any_units():
    draws = np.random.default_rng(0).normal(size=(60, 200, 3))
    pvalues = np.array(
        [few(k, x, -x).pvalue for k, x in zip(jax.random.split(KEY, 60), draws, strict=True)]
    )
    assert 0.13 < np.mean(pvalues <= 0.301) < 0.47
    for x in (X + 0.4 * np.eye(3)[0], X * [1, 1, 0.7], X + 0.4 * X[:, [1, 0, 2]] * [1, -0.3, 0]):
        assert few(KEY, x, -x).reject()
    units = np.logspace(-9, 9, 3)
    same_trees(few(KEY, X * units, -X / units), few(KEY, X, -X), atol=0.011)


@pytest.mark.slow
def test_chains_are_cut_into_blocks():
    rng, rejected = np.random.default_rng(0), []
    for spread in [1] * 20 + [1.6]:
        rows = rng.normal(size=(4, 200, 2))
        for t in range(1, 200):
            rows[:, t] = 0.8 * rows[:, t - 1] + 0.6 * rows[:, t]
        blocks = jmmd.time_blocks(spread * rows, chains=True)
        rejected.append(few(KEY, blocks, -spread * rows).reject())
    assert sum(rejected[:-1]) <= 4 and rejected[-1]
    groups = blocks.groups.reshape(4, 200)
    assert (groups[1:].min(axis=1) > groups[:-1].max(axis=1)).all()
    assert jmmd.time_blocks(rows[0], length=50).groups.tolist() == [t // 50 for t in range(200)]
    with pytest.raises(ValueError, match="chains, draws"):
        jmmd.time_blocks(rows[0, :, 0], chains=True)


@pytest.mark.slow
def test_masks_and_a_mesh_change_nothing():
    engine = jmmd.Engine(mesh=jax.make_mesh((4,), ("rows",)))
    same_trees(few(KEY, padded(X), lambda row: -row, engine=engine), few(KEY, X, -X), atol=0.011)


def lognormal(rng):
    logs = 2 * rng.normal(size=(200, 3))
    return np.exp(logs), -(1 + logs / 4) / np.exp(logs)


def log_gamma(rng):
    x = np.log(rng.gamma(1.02, size=(200, 3))) + np.log(rng.random((200, 3))) / 0.02
    return x, 0.02 - np.exp(x)


@pytest.mark.parametrize(
    ("draw", "kernel"), [(lognormal, None), (lognormal, RBF), (log_gamma, None)]
)
def test_skewed_densities_hold_the_level_and_their_misfit_is_seen(draw, kernel):
    draws = [draw(np.random.default_rng(seed)) for seed in range(30)]
    assert sum(few(KEY, x, scores, kernel).reject() for x, scores in draws) <= 4
    x, _ = draws[0]
    wrong = -(1 + np.log(x)) / x if draw is lognormal else 0.04 - np.exp(x)
    assert few(KEY, x, wrong, kernel).reject()


def mixed_gammas(rng, shape=1.5):
    """The sum and the difference of two gammas, with the scores of a shape of 1.5."""
    parts, turn = rng.gamma(shape, size=(200, 2)), np.array([[1, 1], [1, -1]]) / 2**0.5
    return parts @ turn, (0.5 / parts - 1) @ turn


def test_an_edge_across_two_columns_holds_the_level_and_hides_no_misfit():
    draws = (mixed_gammas(np.random.default_rng(seed)) for seed in range(100))
    assert sum(few(KEY, x, scores).reject() for x, scores in draws) <= 9
    assert few(KEY, *mixed_gammas(np.random.default_rng(0), 2.2)).reject()


def mixed_lognormals(rng, columns, sigma):
    logs = sigma * rng.normal(size=(400, columns))
    turn = np.linalg.qr(np.random.default_rng(5).normal(size=(columns, columns)))[0]
    return np.exp(logs) @ turn, -(1 + logs / sigma**2) / np.exp(logs) @ turn


def test_rows_that_crowd_against_a_slanted_edge_are_refused_and_a_narrow_mode_is_not():
    x, scores = mixed_lognormals(np.random.default_rng(0), 4, 2.0)
    with pytest.raises(ValueError, match="crowd against a steep edge"):
        few(KEY, x, scores)
    assert np.isnan(jax.jit(few)(KEY, x, scores).pvalue)
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(50, 2)) * np.where(rng.random((50, 1)) < 0.7, 0.05, 1)
        squares = np.sum(x**2, axis=1, keepdims=True)
        narrow, wide = 0.7 * 400 * np.exp(-200 * squares), 0.3 * np.exp(-squares / 2)
        assert 0 < few(KEY, x, -x * (400 * narrow + wide) / (narrow + wide)).pvalue <= 1


def test_rows_that_are_cut_off_or_clipped_are_no_steep_edge():
    for x in (abs(X), np.maximum(X, -0.5), np.tanh(X)):
        assert few(KEY, x, -x).reject()


def test_the_columns_that_misfit_are_named():
    for x, named in [
        (X, [0, 0, 0]),
        (X + 0.5 * np.eye(3)[1], [0, 1, 0]),
        (X * [1, 1, 0.6], [0, 0, 1]),
        (np.c_[X[:, :2], 0.8 * X[:, 2] + 0.6 * X[:, 0]], [1, 0, 1]),
    ]:
        assert (few(KEY, x, -x).feature_pvalues <= 0.05).tolist() == named


def test_a_score_function_finds_far_rows_and_leaves_far_modes_and_heavy_tails():
    far = X + 1000 * np.outer(np.arange(200) == 7, [0, 1, 0])
    found = few(KEY, far, jax.lax.neg)
    close([found.pvalue, found.feature_pvalues[1]], 0.01)
    masked = jmmd.Sample(far, mask=np.arange(200) != 7)
    assert not few(KEY, masked, jax.lax.neg).reject()
    rng = np.random.default_rng(0)
    comb = rng.integers(-100, 100, (200, 3)) + X / 100
    for x, score in [
        (far, lambda row: 1000 * (row > 500) - row),
        (comb, lambda row: 1e4 * (row.round() - row)),
        (rng.standard_cauchy((200, 3)), lambda row: -2 * row / (1 + row**2)),
    ]:
        close(few(KEY, x, score).pvalue, few(KEY, x, score(x)).pvalue)


def chain(seed, rows, memory=0.8):
    x = np.random.default_rng(seed).normal(size=(rows, 3))
    for t in range(1, rows):
        x[t] = memory * x[t - 1] + (1 - memory**2) ** 0.5 * x[t]
    return x


def test_a_raw_chain_is_cut_into_blocks_or_refused_and_sorted_rows_are_not():
    x = chain(0, 1000)
    same_trees(few(KEY, x, -x), few(KEY, jmmd.time_blocks(x), -x))
    assert sum(few(KEY, x, -x).reject() for x in (chain(i, 1000) for i in range(12))) <= 2
    with pytest.raises(ValueError, match=r"time_blocks.*shuffle"):
        few(KEY, x[:150], -x[:150])
    ordered = X[np.argsort(X[:, 0])] + [0.4, 0, 0]
    assert few(KEY, ordered, -ordered).reject()
    for chains in (x.reshape(4, 250, 3), x[:, 0].reshape(4, 250), {"a": x.reshape(4, 250, 3)}):
        with pytest.raises(ValueError, match=r"time_blocks\(x, chains=True\)"):
            few(KEY, chains, lambda row: row)


def test_the_null_allows_for_a_slight_dependence():
    """The variance of a chain's sum is (1 + r) / (1 - r) times that of independent rows."""
    wide = jmmd.RBF(100.0)  # which leaves the squared sum of the scores
    chains = [chain(seed, 500, 0.15) for seed in range(5)]
    results = [jmmd.goodness_of_fit_test(KEY, x, -x, wide) for x in chains]
    spread = np.mean([result.null_distribution.std() for result in results])
    close(spread, 1.15 / 0.85 * 6**0.5 / 500, 0.12)


def test_a_pytree_of_draws_gives_what_its_columns_give():
    def tree(rows):
        return {"mu": rows[..., :2], "tau": rows[..., 2]}

    score = jax.grad(lambda draw: -(jnp.sum(draw["mu"] ** 2) + draw["tau"] ** 2) / 2)
    x = X * np.float32([1, 1, 0.6])
    expected = few(KEY, x, -x)
    for found in (few(KEY, tree(x), score), few(KEY, tree(x), tree(-x))):
        same_trees(found, expected._replace(feature_pvalues=tree(expected.feature_pvalues)))
    chains = chain(0, 1000).reshape(4, 250, 3)
    expected = few(KEY, jmmd.time_blocks(chains, chains=True), -chains).pvalue
    for given in (score, tree(-chains)):
        close(few(KEY, jmmd.time_blocks(tree(chains), chains=True), given).pvalue, expected)


@pytest.mark.slow
def test_steep_edges_far_rows_and_pytrees_under_jit():
    def run(x):
        return few(KEY, {"x": x}, lambda row: {"x": -(1 + jnp.log(row["x"]) / 4) / row["x"]})

    x = lognormal(np.random.default_rng(0))[0].astype(np.float32)
    close(jax.jit(run)(x).pvalue, run(x).pvalue, atol=0.021)
    x, scores = np.float32(mixed_gammas(np.random.default_rng(0)))
    close(
        jax.jit(few)(KEY, padded(x), np.asarray(padded(scores).points)).pvalue,
        few(KEY, x, scores).pvalue,
        atol=0.021,
    )
    far = X + np.float32(1000) * (np.arange(200) == 7)[:, None]
    close(jax.jit(lambda x: few(KEY, x, jax.lax.neg).pvalue)(far), 0.01)


def test_under_jit_a_plain_chain_gives_nan_and_a_slight_one_the_same():
    run = jax.jit(lambda x: few(KEY, x, -x, RBF).pvalue)
    slight = chain(0, 300, 0.15)
    assert np.isnan(run(chain(0, 300)))
    close(run(slight), few(KEY, slight, -slight, RBF).pvalue, atol=0.011)


def test_too_few_rows_and_weights_are_refused():
    with pytest.raises(ValueError, match="at least 6"):
        few(KEY, X[:5], -X[:5])
    with pytest.raises(ValueError, match="has weights"):
        few(KEY, jmmd.Sample(X, weights=X[:, 0] ** 2), -X)
