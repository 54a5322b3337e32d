import itertools

import jax
import numpy as np
import oracle
import pytest
from cases import KEY, RBF, close, normals, padded, same_trees

import jmmd

GRAM = oracle.rbf(2)


def few(*given, **options):
    return jmmd.independence_test(*given, num_permutations=99, **options)


def test_few_rows_take_every_permutation():
    x, y = normals(5, 5, 2)
    exact = np.array([oracle.hsic(x, y[p,], GRAM, GRAM) for p in itertools.permutations(range(5))])
    found = jmmd.independence_test(KEY, x, y, RBF, RBF, num_permutations=9999)
    gaps = abs(np.asarray(found.null_distribution)[:, None] - exact)
    assert gaps.min(axis=1).max() < 1e-6 and len(set(gaps.argmin(axis=1))) == 120
    close(found.pvalue, np.mean(exact >= exact[0]), atol=0.016)


@pytest.mark.parametrize("rows", [33, 101, 1100])
def test_the_statistic_is_hsic_of_all_rows(rows):
    x, noise = normals(rows, rows, 2)
    found = few(KEY, x, x + noise, RBF, RBF)
    close(found.statistic, oracle.hsic(x, x + noise, GRAM, GRAM), 1e-3)
    assert found.kernel == (RBF, RBF)


def test_level_on_ties_in_sorted_order():
    rng, pvalues = np.random.default_rng(0), []
    for key in jax.random.split(KEY, 60):
        rows = rng.poisson(1.0, (70, 3))
        rows = rows[np.lexsort(rows.T)]
        pvalues.append(
            jmmd.independence_test(key, rows[:, :2], rows[:, 2], num_permutations=19).pvalue
        )
    assert 0.13 < np.mean(np.array(pvalues) <= 0.301) < 0.47
    assert few(KEY, rows[:, :2], np.ones(70)).pvalue == 1


@pytest.mark.parametrize("rows", [150, 1500])
def test_names_the_column_in_any_units(rows):
    x, noise = normals(rows, rows, 4, shift=0)
    y = np.cos(3 * x[:, 2]) + 0.5 * noise[:, 0]
    found, scaled = few(KEY, x, y), few(KEY, x * np.logspace(-9, 9, 4), np.exp(y))
    assert found.reject(0.01) and np.flatnonzero(found.feature_pvalues <= 0.02).tolist() == [2]
    same_trees(scaled, found)
    assert few(KEY, x, x[:, 0] * x[:, 1] + noise[:, 0]).reject(0.01)


def test_many_columns_are_reduced():
    x, noise = normals(100, 100, 70, shift=0)
    assert few(KEY, x, noise + x[:, :1]).feature_pvalues[0] == np.float32(0.01)


@pytest.mark.slow
def test_masks_and_a_mesh_change_nothing():
    x, y = normals(70, 70, 2)
    engine = jmmd.Engine(mesh=jax.make_mesh((4,), ("rows",)))
    same_trees(few(KEY, padded(x), padded(y), engine=engine), few(KEY, x, y), atol=0.011)
