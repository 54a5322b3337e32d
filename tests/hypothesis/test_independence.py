import functools
import itertools

import jax
import numpy as np
import oracle
import pandas as pd
import pytest
import scipy.signal
import scipy.stats
from cases import KEY, RBF, close, normals, padded, same_trees

import jmmd
from jmmd import Sample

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


@pytest.mark.parametrize("link", [np.positive, np.square])
def test_one_column_of_many_is_named(link):
    x, y = normals(100, 100, 70, shift=0)
    y[:, 7] = link(x[:, 3])
    result = few(KEY, x, y)
    assert result.reject(0.02) and np.flatnonzero(result.feature_pvalues <= 0.01).tolist() == [3]


@pytest.mark.slow
def test_one_column_is_named_among_more_pairs_than_are_all_tried():
    x, y = normals(200, 200, 500, shift=0)
    y[:, 400] = x[:, 3]
    assert np.flatnonzero(few(KEY, x, y).feature_pvalues <= 0.01).tolist() == [3]


@pytest.mark.parametrize(
    ("design", "labels", "orders"),
    [
        (
            "groups",
            np.tile(np.arange(4), 3),
            [np.add.outer([0, 4, 8], p).ravel() for p in itertools.permutations(range(4))],
        ),
        (
            "strata",
            np.repeat([0, 1], 3),
            [
                [*p, *np.add(q, 3)]
                for p, q in itertools.product(itertools.permutations(range(3)), repeat=2)
            ],
        ),
    ],
)
def test_designs_take_just_the_permutations_that_they_allow(design, labels, orders):
    x, y = (np.float64(rows) for rows in normals(len(labels), len(labels), 1))
    exchanged = labels if design == "strata" else np.arange(12) // 4
    a, b = (
        v[:, 0] - (np.bincount(exchanged, v[:, 0]) / np.bincount(exchanged))[exchanged]
        for v in (x, y)
    )
    exact = np.array([np.mean(a * b[order]) ** 2 for order in orders])
    result = jmmd.independence_test(KEY, Sample(x, **{design: labels}), y, *[jmmd.Linear()] * 2)
    gaps = abs(np.asarray(result.null_distribution)[:, None] - exact)
    assert gaps.min(axis=0).max() < 1e-5 and gaps.min(axis=1).max() < 1e-5
    close(result.statistic, exact[0], 1e-3)
    close(result.pvalue, np.mean(exact >= exact[0]), atol=0.04)


def test_ragged_groups_and_strata_lose_only_the_rows_that_they_must():
    unit = np.repeat(np.arange(9), [2, 2, 2, 3, 2, 2, 2, 5, 4])
    x, y = normals(24, 24, 1)
    sample = Sample(x, groups=unit, strata=unit // 4)  # the last unit is alone in its stratum
    assert few(KEY, sample, y, RBF, RBF).rows_left_out == 1 + 3 + 4


def test_units_that_all_have_one_x_say_nothing():
    day, unit = np.tile(np.arange(6.0), 9), np.repeat(np.arange(9), 6)
    assert few(KEY, Sample(day, groups=unit), day + normals(54, 54, 1)[0][:, 0]).pvalue == 1


def test_strata_explain_a_relation_and_do_not_hide_one():
    site, (x, noise) = np.arange(200) % 2, normals(200, 200, 1, shift=0)
    x, y = x[:, 0] + 3 * site, noise[:, 0] + 3 * site
    assert few(KEY, x, y).reject() and not few(KEY, x, y, given=site == 1).reject()
    opposite = y + 0.5 * (2 * site - 1) * x
    assert few(KEY, Sample(x, strata=site), opposite).reject(0.02)


def test_series_are_refused_but_for_blocks_and_sorted_rows():
    x, y = scipy.signal.lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=(2, 600)))
    for context in None, np.arange(600) < 300, np.cos(np.arange(600.0)):
        with pytest.raises(ValueError, match=r"time_blocks.*shuffle"):
            few(KEY, x, y, given=context)
    assert not few(KEY, *jmmd.time_blocks(x, y)).reject()
    assert few(KEY, jmmd.time_blocks(x), x + y).reject()
    assert few(KEY, *jmmd.time_blocks(x, np.c_[y, x + y])).reject()
    order = np.argsort(x)
    assert few(KEY, x[order], (x + y)[order]).reject()
    assert few(KEY, x[order], (x + y)[order], given=np.arange(600) % 2 == 0).reject()


@pytest.mark.slow
@pytest.mark.parametrize("context", [None, np.arange(600) < 300, np.cos(np.arange(600.0))])
def test_series_give_nan_under_jit(context):
    noise = np.random.default_rng(0).normal(size=(2, 600))
    both = np.stack([noise, scipy.signal.lfilter([1], [1, -0.8], noise)], axis=1)
    pvalues = jax.jit(jax.vmap(lambda x, y: few(KEY, x, y, given=context).pvalue))(*both)
    close(pvalues[0], few(KEY, *noise, given=context).pvalue, atol=0.021)
    assert np.isnan(pvalues[1])


def test_matched_pairs_are_no_series():
    pair, (x, y) = np.arange(120) // 2, normals(120, 120, 1)
    assert few(KEY, Sample(x + pair[:, None] % 7, strata=pair), x + y, RBF, RBF).reject()


def test_classes_are_one_hot_rows_with_the_power_of_an_analysis_of_variance():
    rng = np.random.default_rng(0)
    code = rng.integers(40, size=400)
    x, names = 0.4 * (-1.0) ** code + rng.normal(size=400), np.char.zfill(code.astype(str), 2)
    assert scipy.stats.f_oneway(*(x[code == k] for k in range(40))).pvalue < 1e-3
    result, one_hot = few(KEY, x, names), np.eye(40)[code]
    assert result.reject(0.02) and result.feature_pvalues <= 0.02
    assert few(KEY, names, x).reject(0.02)
    same_trees(few(KEY, x, one_hot), result)
    for labels in names, list(names), pd.Categorical(code), pd.DataFrame({"class": names}):
        close(jmmd.hsic(x, labels, RBF, RBF), oracle.hsic(x[:, None], one_hot, GRAM, GRAM), 1e-3)


@pytest.mark.parametrize(
    ("words", "labels"),
    [
        ("several strata", {"groups": np.arange(40) // 2, "strata": np.arange(40) % 2}),
        ("Too few units", {"strata": np.arange(40)}),
        ("Too few units", {"groups": np.arange(40) % 3}),
    ],
)
def test_designs_that_cannot_be_tested(words, labels):
    x, y = normals(40, 40, 1)
    with pytest.raises(ValueError, match=words):
        few(KEY, Sample(x, **labels), y)


@pytest.mark.slow
def test_designs_under_jit_and_on_a_mesh():
    x, y = normals(70, 70, 2)
    sample = Sample(
        x, groups=np.arange(70) // 3, strata=np.arange(70) // 36, mask=np.arange(70) != 4
    )
    engine = jmmd.Engine(mesh=jax.make_mesh((4,), ("rows",)))
    same_trees(
        jax.jit(functools.partial(few, engine=engine))(KEY, sample, y),
        few(KEY, sample, y),
        atol=0.02,
    )
