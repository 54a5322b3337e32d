import math
from itertools import combinations

import numpy as np
import oracle
import pytest
from calls import TESTS
from cases import KERNELS, KEY, blobs, close, layer, normals

import jmmd

X, Y = normals()
ONE = jmmd.RBF(1.0)


def test_tuned_test_finds_what_the_median_misses_and_keeps_all_rows():
    x, y = blobs(0, 1000)
    tuned = jmmd.tuned_test(KEY, x, y, train_fraction=0.5, num_permutations=99)
    assert tuned.reject() and not TESTS["permutation"](KEY, x, y).reject()
    assert TESTS["tuned"](KEY, x, y).reject() and tuned.found_signal and tuned.converged
    close(tuned.statistic, oracle.mmd2(x, y, oracle.rbf(float(tuned.kernel.sigma)), True), 1e-3)
    assert tuned.mmd2 != tuned.statistic


def test_tuned_test_permutes_the_held_out_rows_only():
    x, y, gram = X[:4], Y[:5], KERNELS["energy"][1]
    found = jmmd.tuned_test(KEY, x, y, jmmd.Energy(), num_steps=1)
    gaps = np.abs(np.asarray(found.null_distribution)[:, None] - oracle.all_splits(x, y, gram))
    assert gaps.min(axis=1).max() < 1e-5
    assert len(set(gaps.argmin(axis=1))) == math.comb(5, 2)


def test_by_default_every_split_of_all_rows_is_compared():
    found = jmmd.tuned_test(KEY, X[:4], Y[:5], num_permutations=1999)
    # A split would leave ten labellings. Some of the 126 share their best rank.
    assert len(np.unique(np.round(found.null_distribution, 2))) > 40
    assert found.kernel.sigma.shape == ()


@pytest.mark.parametrize("fraction", [None, 0.5])
def test_the_estimate_comes_from_rows_that_the_kernel_did_not_see(fraction):
    x, y = X[:4], Y[:4]
    found = jmmd.tuned_test(KEY, x, y, train_fraction=fraction, num_permutations=19)
    gram, halves = oracle.rbf(float(found.kernel.sigma)), list(combinations(range(4), 2))
    unseen = {(a, b): oracle.mmd2(x[a,], y[b,], gram, True) for a in halves for b in halves}
    a, b = min(unseen, key=lambda rows: abs(unseen[rows] - found.mmd2))
    close(found.mmd2, unseen[a, b], 1e-4)
    learned = jmmd.optimize_bandwidth(np.delete(x, a, 0), np.delete(y, b, 0))
    close(learned.kernel.sigma, found.kernel.sigma, 0.05)


def test_a_radial_start_keeps_its_class_and_needs_no_split():
    x, y = normals(100, 100, 2, shift=0)
    found = jmmd.tuned_test(KEY, x, 2 * y, jmmd.Laplace(3.0), num_permutations=99)
    assert type(found.kernel) is jmmd.Laplace and found.reject(0.01)
    assert found.statistic > np.log(100)  # a surprise, where the split test has an MMD


def test_ard_sees_one_column_among_many_in_any_units():
    x, y = normals(200, 200, 20, shift=0)
    y[:, 3] *= 2.5
    units = np.logspace(-9, 9, 20)
    plain, scaled = (
        jmmd.tuned_test(KEY, x * u, y * u, ard=True, num_permutations=199) for u in (1, units)
    )
    assert plain.reject(0.01) and plain.kernel.sigma.argmin() == 3
    close(scaled.null_distribution, plain.null_distribution, atol=0.3)
    close(scaled.kernel.sigma, plain.kernel.sigma * units, 0.05, 0)


@pytest.mark.slow
def test_many_rows_take_linear_time():
    x, y = blobs(0, 17000)
    assert TESTS["tuned"](KEY, x, y).reject(0.01)


def test_distances_thirty_orders_apart():
    x, y = normals(30, 20, 2, shift=0)
    assert TESTS["tuned"](KEY, x * np.float32([1e30, 1]), y).pvalue == np.float32(0.01)


def test_a_network_is_learned_on_rows_that_keep_their_labels():
    weights = np.float32(np.random.default_rng(0).normal(size=(6, 2)) / 2)
    deep, rejected = jmmd.Deep(layer, weights, ONE), []
    options = {"validation_fraction": 0.4, "num_steps": 10, "num_permutations": 19}
    for seed, shift in enumerate([0] * 60 + [2]):
        x, y = normals(30, 30, shift=shift, seed=seed)
        found = jmmd.tuned_test(KEY, x, y, deep, trainable={"kernel": False}, **options)
        rejected.append(found.reject(0.301))
    assert 0.12 < np.mean(rejected[:-1]) < 0.48 and rejected[-1]
    assert found.kernel.kernel.sigma == 1
    with pytest.raises(ValueError, match="Give it with a kernel"):
        jmmd.tuned_test(KEY, X, Y, trainable=False)
    with pytest.raises(
        ValueError, match=r"training row.*too few to split with validation_fraction"
    ):
        jmmd.tuned_test(KEY, X[:5], Y, deep, **options)


def test_ard_sees_a_column_move_against_its_neighbours():
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(10, 2, 200, 1)) + 0.5 * rng.normal(size=(10, 2, 200, 6))
    assert sum(TESTS["ard"](KEY, x, y + np.eye(6)[0] * 0.3).reject() for x, y in draws) >= 8
