import math

import jax
import numpy as np
import oracle
import pytest
from calls import TESTS
from cases import KERNELS, KEY, close, normals, with_slow

import jmmd

X, Y = normals()
ONE = jmmd.RBF(1.0)


pytestmark = pytest.mark.optimised
DRAWS, TIED = 2500, 500


@pytest.mark.parametrize("name", with_slow(TESTS, ["ard", "fuse"]))
def test_level_power_and_edge_cases_in_one_vmap(name):
    rng, shape = np.random.default_rng(0), (DRAWS, 19, 2)
    draws = [rng.normal(size=shape), rng.random(shape)[:TIED] < 0.1, np.ones((4, 19, 2))]
    pooled = np.concatenate(draws).astype(np.float32)
    pooled[-3:] = pooled[0]
    pooled[-3, 12:] += 50
    pooled[-2, 3, 0], pooled[-1, 15, 1] = np.nan, np.inf
    keys = jax.random.split(KEY, len(pooled))
    result = jax.jit(jax.vmap(TESTS[name]))(keys, pooled[:, :12], pooled[:, 12:])
    p, statistic, null = map(
        np.asarray, (result.pvalue, result.statistic, result.null_distribution)
    )
    for alpha in (0.01, 0.05, 0.2, 0.5):
        rejected, spread = p <= np.float32(alpha), 3 * math.sqrt(alpha * (1 - alpha))
        excess = (rejected[:DRAWS].mean() - alpha) * DRAWS**0.5
        assert -spread < excess < spread
        assert (rejected[DRAWS:-4].mean() - alpha) * TIED**0.5 < spread
    reaching = 1 + (null[:DRAWS] >= statistic[:DRAWS, None]).sum(axis=1)
    assert (np.round(100 * p[:DRAWS]) >= reaching).all()
    assert np.median(np.round(100 * p[:DRAWS]) - reaching) == 0
    assert p[-4] == 1 and p[-3] <= 0.05
    assert np.isnan([p[-2:], statistic[-2:]]).all() and not result.reject()[-2:].any()
    assert null.shape == (len(pooled), 99)
    for i in (0, 1, DRAWS, DRAWS + 1, -4):  # the same without `jit`, with and without ties
        close(TESTS[name](keys[i], pooled[i, :12], pooled[i, 12:]).pvalue, p[i], atol=0.011)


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


@pytest.mark.slow
def test_sorted_rows_are_no_difference():
    x, y = np.repeat([0, 5], 200), np.tile([0, 5], 100)
    assert not TESTS["tuned"](KEY, x, y).reject()
    assert not jmmd.cross_test(KEY, x, y).reject()
    assert jmmd.cross_test(KEY, 0 * x, 0 * y).pvalue == 1
