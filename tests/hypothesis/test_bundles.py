"""Relabelling bundles of rows, one row against many, and units of unlike size."""

import itertools

import jax
import numpy as np
import oracle
import pytest
from cases import KERNELS, KEY, RBF, close, normals, padded, same_trees
from scipy import stats

import jmmd
from jmmd import Sample

GRAM = KERNELS["rbf"][1]


def test_the_null_is_every_relabelling_of_the_bundles(monkeypatch):
    """Rows that are equal within a sample make the dealing immaterial."""
    monkeypatch.setattr("jmmd._designs.sizes._WANTED", (8, 8))
    monkeypatch.setattr("jmmd._designs.sizes._SMALLER_SIDE", (3, 3))
    x, y = np.zeros(13), np.full(22, 3.0)  # 3 and 5 bundles of 4, with 1 and 2 rows left over
    found = jmmd.permutation_test(KEY, x, y, RBF, num_permutations=9999)
    exact = np.array(
        [
            oracle.mmd2(np.r_[x[4 * k :], y[: 4 * k]], np.r_[y[4 * k :], x[: 4 * k]], GRAM, True)
            for k in range(4)
        ]
    )
    close(found.statistic, exact[0])
    gaps = abs(np.asarray(found.null_distribution)[:, None] - exact)
    assert gaps.min(axis=1).max() < 1e-5
    chances = stats.hypergeom(8, 5, 3).pmf(range(4))
    close(np.bincount(gaps.argmin(axis=1)) / 9999, chances, atol=0.015)
    close(found.pvalue, chances[exact >= exact[0]].sum(), atol=0.006)


@pytest.mark.parametrize(("m", "n"), [(301, 457), (90, 1201), (10, 3000)])
def test_every_row_counts(m, n):
    x, y = normals(m, n, 3, shift=0.1)
    found = jmmd.permutation_test(KEY, x, y, RBF, num_permutations=19)
    close(found.statistic, oracle.mmd2(x, y, GRAM, True), 1e-3, 1e-6)


def test_masks_and_back_ends_change_no_bundle():
    x, y = normals(301, 457, 3, shift=0.1)

    def test(x, y, engine=None):
        return jmmd.permutation_test(KEY, x, y, RBF, num_permutations=99, engine=engine)

    expected = test(x, y)
    same_trees(jax.jit(test)(padded(x, 400), padded(y, 9)), expected)
    same_trees(test(x, y, jmmd.Engine(backend="jax")), expected)


@pytest.mark.optimised
def test_level_with_sorted_and_tied_rows_in_bundles():
    rng = np.random.default_rng(0)
    rows = rng.poisson(1.0, (1500, 460)).astype(np.float32)
    test = jax.vmap(lambda k, x, y: jmmd.permutation_test(k, x, y, RBF, num_permutations=99).pvalue)
    p = test(jax.random.split(KEY, 1500), np.sort(rows[:, :157]), np.sort(rows[:, 157:]))
    for alpha in (0.05, 0.3):
        assert (
            abs(np.mean(p <= np.float32(alpha)) - alpha) < 3 * (alpha * (1 - alpha) / 1500) ** 0.5
        )


@pytest.mark.parametrize("name", ["rbf", "linear", "energy"])
def test_one_row_against_many_uses_every_labelling(name):
    (kernel, gram), (x, y) = KERNELS[name], normals(1, 39, shift=0.7)
    rows = np.r_[x, y]
    exact = np.array([oracle.mmd2(rows[[i]], np.delete(rows, i, 0), gram) for i in range(40)])
    for found in (
        jmmd.permutation_test(KEY, x, y, kernel),
        jmmd.permutation_test(KEY, y, x, kernel, engine=jmmd.Engine(tile_size=16)),
    ):
        close(found.statistic, exact[0], 1e-4)
        close(np.sort(found.null_distribution), np.sort(exact[1:]), 1e-4)
        close(found.pvalue, np.mean(exact >= exact[0]))


def test_one_row_among_equal_ones_and_under_jit():
    assert jmmd.permutation_test(KEY, np.ones(1), np.ones(30)).pvalue == 1
    x, y = normals(1, 19, shift=9)
    assert jax.jit(jmmd.permutation_test)(KEY, x, padded(y)).pvalue == np.float32(0.05)


def visits(rng, units, size, first, shift=0.0):
    groups = np.repeat(np.arange(units), size)
    rows = 0.3 * rng.normal(size=(units, 2))[groups] + rng.normal(size=(len(groups), 2)) + shift
    return Sample(rows.astype(np.float32), groups=first + groups)


@pytest.mark.parametrize(("m", "a", "n", "b"), [(20, 1, 60, 6), (5, 2, 20, 20)])
def test_units_of_unlike_size_hold_the_level(m, a, n, b):
    rng = np.random.default_rng(0)

    def test(key, shift):
        x, y = visits(rng, m, a, 0, shift), visits(rng, n, b, m)
        return jmmd.permutation_test(key, x, y, RBF, num_permutations=19)

    assert np.mean([test(key, 0).reject() for key in jax.random.split(KEY, 300)]) < 0.085
    assert test(KEY, 3).reject() and test(KEY, 0).rows_left_out == m * (a - 1) + n * (b - 1)


def test_units_of_like_size_keep_all_rows():
    rng = np.random.default_rng(0)
    x, y = visits(rng, 30, 6, 0), visits(rng, 45, 6, 30)
    found = jmmd.permutation_test(KEY, x, y, RBF, num_permutations=19)
    assert found.rows_left_out == 0
    close(found.statistic, oracle.unit_mmd2(x.points, y.points, GRAM, x.groups, y.groups), 1e-3)


def test_like_pairs_beside_an_unlike_sample():
    rng, flagged = np.random.default_rng(0), []
    for key in jax.random.split(KEY, 60):
        like = [rng.normal(size=(20, 1)) * 2 + rng.normal(size=(20, 10)) for _ in range(3)]
        rows = [*like, 5**0.5 * rng.normal(size=(100, 10))]
        p = np.asarray(jmmd.k_sample_test(key, rows, num_permutations=99).pairwise_pvalues)
        flagged.append(min(p[pair] for pair in itertools.combinations(range(3), 2)) <= 0.05)
    assert np.mean(flagged) <= 0.07


def test_many_samples_in_any_units_and_shapes():
    rows = np.random.default_rng(0).normal(size=(3, 200, 4))
    rows[2, :, 0] = np.sign(rows[2, :, 0])
    plain, scaled = (jmmd.k_sample_test(KEY, list(rows * u)) for u in (1, [1e-3, 1, 1e3, 1e6]))
    assert (plain.pairwise_pvalues[0] <= 0.05).tolist() == [False, False, True]
    close(scaled.pairwise_pvalues, plain.pairwise_pvalues, atol=0.005)
