import math

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import KERNELS, KEY, RBF, blobs, close, normals, same_trees

import jmmd

X, Y = normals()
ONE = jmmd.RBF(1.0)
FAMILY = [ONE, jmmd.Linear(), jmmd.RBF(3.0), jmmd.Energy(), jmmd.IMQ(2.0)]
TESTS = {
    "permutation": lambda k, x, y: jmmd.permutation_test(k, x, y, num_permutations=99),
    "tuned": lambda k, x, y: jmmd.tuned_test(k, x, y, num_permutations=99),
    "aggregated": lambda k, x, y: jmmd.aggregated_test(k, x, y, FAMILY, num_permutations=99),
    "fuse": lambda k, x, y: jmmd.fuse_test(k, x, y, num_permutations=99),
    "two_sample": lambda k, x, y: jmmd.two_sample_test(k, x, y, num_permutations=99),
}


@pytest.mark.parametrize("name", TESTS)
def test_level_power_and_edge_cases_in_one_vmap(name):
    rng = np.random.default_rng(0)
    draws = [rng.normal(size=(400, 19, 2)), rng.random((400, 19, 2)) < 0.1, np.ones((4, 19, 2))]
    pooled = np.concatenate(draws).astype(np.float32)
    pooled[-3:] = pooled[0]
    pooled[-3, 12:] += 50
    pooled[-2, 3, 0], pooled[-1, 15, 1] = np.nan, np.inf
    run = jax.jit(jax.vmap(TESTS[name]))
    arguments = jax.random.split(KEY, len(pooled)), pooled[:, :12], pooled[:, 12:]
    result = run(*arguments)
    p = np.asarray(result.pvalue)
    for alpha in (0.05, 0.2, 0.5):
        slack = 3 * math.sqrt(alpha * (1 - alpha) / 400)
        assert abs(result.reject(alpha)[:400].mean() - alpha) < slack + 0.02 * (name == "tuned")
        assert result.reject(alpha)[400:800].mean() < alpha + slack
    assert p[-4] == 1 and p[-3] <= 0.05
    assert np.isnan([p[-2:], result.statistic[-2:]]).all() and not result.reject()[-2:].any()
    assert result.null_distribution.shape == (len(pooled), 99)
    np.testing.assert_array_equal(run(*arguments).pvalue, p)


@pytest.mark.parametrize(("name", "x64"), [("rbf", False), ("rbf", True), ("linear", False)])
def test_permutations_match_exact_enumeration(name, x64):
    kernel, gram = KERNELS[name]
    x, y = X[:3].astype(float), Y[:5].astype(float)
    exact = oracle.all_splits(x, y, gram)
    with jax.enable_x64(x64):
        found = jmmd.permutation_test(KEY, x, y, kernel, num_permutations=19999)
    close(found.statistic, exact[0], atol=1e-6)
    close(found.pvalue, np.mean(exact >= exact[0]), atol=0.012)
    gaps = np.abs(np.asarray(found.null_distribution)[:, None] - exact)
    assert gaps.min(axis=1).max() < 1e-5
    counts = np.bincount(gaps.argmin(axis=1), minlength=56)
    assert np.sum((counts - counts.mean()) ** 2 / counts.mean()) < 100  # chi-square, 55 degrees


def test_smallest_pvalue_and_ties():
    x = np.arange(20) / 10
    assert jmmd.permutation_test(KEY, x, x + 50, ONE, num_permutations=99).reject(0.01)
    assert jmmd.permutation_test(KEY, x, x + 50, ONE, num_permutations=19).reject()
    assert jmmd.permutation_test(KEY, np.zeros(5), [0, 0, 0, 0, 3], ONE).pvalue == 1
    assert jmmd.permutation_test(KEY, np.zeros(20), 3 * (np.arange(3000) == 7), ONE).pvalue == 1
    x, y = np.arange(20) < 7, np.arange(20) < 13
    close(jmmd.permutation_test(KEY, x, y, ONE, num_permutations=9999).pvalue, 0.113, atol=0.01)


def test_lopsided_sizes_keep_their_digits():
    big, small = normals(10000, 20, 1, shift=0)
    with jax.enable_x64():
        exact = jmmd.permutation_test(KEY, 1.0 * big.astype(float), small, ONE, num_permutations=19)
    found = jmmd.permutation_test(KEY, big, small, ONE, num_permutations=19)
    close(found.null_distribution, exact.null_distribution, atol=1e-6)
    swapped = jmmd.permutation_test(KEY, small, big, ONE, num_permutations=19)
    close(swapped.statistic, exact.statistic, atol=1e-6)


def test_tile_size_does_not_change_the_permutations():
    tiled = jmmd.permutation_test(KEY, X, Y, num_permutations=99, engine=jmmd.Engine(7))
    same_trees(tiled, TESTS["permutation"](KEY, X, Y))
    close(tiled.kernel.sigma, oracle.median(X, Y))


@pytest.mark.slow
def test_sorted_rows_are_no_difference():
    x, y = np.repeat([0, 5], 200), np.tile([0, 5], 100)
    assert not TESTS["tuned"](KEY, x, y).reject()
    assert not jmmd.cross_test(KEY, x, y).reject()
    assert jmmd.cross_test(KEY, 0 * x, 0 * y).pvalue == 1


def test_tuned_test_finds_what_the_median_misses_and_keeps_all_rows():
    x, y = blobs(0, 1000)
    tuned = TESTS["tuned"](KEY, x, y)
    assert tuned.reject(0.01) and not TESTS["permutation"](KEY, x, y).reject()
    close(tuned.statistic, oracle.mmd2(x, y, oracle.rbf(float(tuned.kernel.sigma)), True), 1e-3)
    assert tuned.mmd2 != tuned.statistic


def test_tuned_test_permutes_the_held_out_rows_only():
    x, y, gram = X[:4], Y[:5], KERNELS["energy"][1]
    found = jmmd.tuned_test(KEY, x, y, jmmd.Energy(), num_steps=1)
    gaps = np.abs(np.asarray(found.null_distribution)[:, None] - oracle.all_splits(x, y, gram))
    assert gaps.min(axis=1).max() < 1e-5
    assert len(set(gaps.argmin(axis=1))) == math.comb(5, 2)


def test_each_members_pvalue_is_its_own_tests_and_fuse_follows_its_formula():
    found = TESTS["aggregated"](KEY, X, Y)
    alone = [jmmd.permutation_test(KEY, X, Y, k, num_permutations=99).pvalue for k in FAMILY]
    close(found.kernel_pvalues, alone)
    assert alone[np.argmax([term.weight for term in found.kernel.terms])] == min(alone)
    members = [KERNELS[name] for name in ("rbf", "laplace", "linear")]
    pooled, pairs = np.concatenate([X, Y]), 17 * 16
    terms = [
        pairs
        * oracle.mmd2(X, Y, g, True)
        / np.linalg.norm(np.triu(g(pooled, pooled), 1))
        * (pairs / 2) ** 0.5
        for _, g in members
    ]
    fused = jmmd.fuse_test(KEY, X, Y, [k for k, _ in members], num_permutations=99)
    close(fused.statistic, np.log(np.mean(np.exp(terms))), 1e-4)


def test_two_sample_test_names_the_column_whatever_the_units():
    x, y = normals(150, 100, shift=0)
    y[:, 1] *= 3
    for rows in (x, y):
        rows[:, 2], rows[:, 3], rows[:, 4] = 7, rows[:, 3] > 0, rows[:, 4] / rows[:, 5]
    units = np.logspace(-15, 15, 6) * [1, -1, 1, 1, 1, 1]
    plain = jmmd.two_sample_test(KEY, x, y)
    scaled = jmmd.two_sample_test(KEY, x * units, y * units)
    assert plain.reject(0.01) and not plain.linear_time
    assert np.flatnonzero(plain.feature_pvalues <= 0.05).tolist() == [1]
    assert plain.feature_pvalues[2] == 1
    for field in ("pvalue", "kernel_pvalues", "feature_pvalues"):
        close(getattr(scaled, field), getattr(plain, field), atol=0.002)
    best = int(np.argmax([term.weight for term in plain.kernel.terms]))
    members = plain.kernel.terms[best], scaled.kernel.terms[best]
    close(jmmd.mmd2(x, y, members[0]), jmmd.mmd2(x * units, y * units, members[1]), 1e-3)


@pytest.mark.slow
def test_two_sample_test_takes_linear_time_on_many_rows():
    x, y = normals(6000, 6000, 2, shift=[0, 0.15])
    found = TESTS["two_sample"](KEY, x, y)
    assert found.linear_time and found.reject()
    assert (found.feature_pvalues <= 0.05).tolist() == [False, True]


@pytest.mark.slow
def test_asymptotic_tests_hold_their_level_and_have_power():
    r, a, b = np.random.default_rng(0).normal(size=(3, 600, 100, 2)).astype(np.float32)
    keys = jax.random.split(KEY, 600)
    cross = jax.vmap(lambda k, x, y: jmmd.cross_test(k, x, y, ONE).reject())
    relative = jax.vmap(lambda r, a, b: jmmd.relative_test(r, a, b, ONE).reject())
    assert 0.025 < cross(keys, r, a).mean() < 0.08 and cross(keys, r, a + 0.7).mean() > 0.9
    assert 0.025 < relative(r, a + 0.5, b - 0.5).mean() < 0.08
    big, small = np.random.default_rng(1).normal(size=(2, 600, 300, 8)).astype(np.float32)
    alike = jax.vmap(lambda r, a, b: jmmd.relative_test(r, a, b, jmmd.RBF(3.0)).reject())
    assert alike(big, small[:, :100], small[:, 100:]).mean() < 0.075
    assert relative(r, a, b + 1).mean() > 0.9 and relative(r, a + 1, b).mean() == 0


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (ValueError, "reach 0.05", lambda: jmmd.permutation_test(KEY, X, Y, num_permutations=18)),
        (ValueError, "empty", lambda: jmmd.aggregated_test(KEY, X, Y, [])),
        (ValueError, "empty", lambda: jmmd.fuse_test(KEY, X, Y, [])),
        (TypeError, "list", lambda: jmmd.aggregated_test(KEY, X, Y, RBF)),
        (ValueError, "too few to split", lambda: jmmd.tuned_test(KEY, X[:3], Y)),
        (ValueError, "train_fraction", lambda: jmmd.tuned_test(KEY, X, Y, train_fraction=1)),
        (ValueError, "not both", lambda: jmmd.tuned_test(KEY, X, Y, RBF, ard=True)),
        (ValueError, "permutation_test", lambda: jmmd.cross_test(KEY, X, Y)),
        (ValueError, "evaluate", lambda: jmmd.relative_test(X, Y, Y)),
        (TypeError, "random key", lambda: jmmd.two_sample_test(0, X, Y)),
        (TypeError, "key first", lambda: jmmd.permutation_test(X, Y, RBF)),
        (ValueError, "alpha", lambda: TESTS["permutation"](KEY, X, Y).reject(5)),
        (MemoryError, "random_features", lambda: jmmd.permutation_test(KEY, *jnp.ones((2, 10**6)))),
    ],
)
def test_bad_calls(error, words, call):
    with pytest.raises(error, match=words):
        call()
