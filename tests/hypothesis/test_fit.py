import jax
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


def test_too_few_rows_and_weights_are_refused():
    with pytest.raises(ValueError, match="at least 6"):
        few(KEY, X[:5], -X[:5])
    with pytest.raises(ValueError, match="has weights"):
        few(KEY, jmmd.Sample(X, weights=X[:, 0] ** 2), -X)
