import contextlib
import functools
import itertools
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from cases import KEY, close, same_trees

import jmmd

pytestmark = pytest.mark.optimised


@functools.cache
def fresh():
    return jmmd.sequential_test(KEY, dim=2)


def streams(seed, size):
    """Heavy tails in one column, and ties in the other."""
    rng = np.random.default_rng(seed)
    return np.stack([rng.standard_t(1, (2, size)), rng.poisson(1, (2, size))], axis=2)


def normals(seed, size):
    return np.random.default_rng(seed).normal(size=(2, size, 2))


@pytest.mark.parametrize("before", [0, 60])
def test_the_wealth_is_a_martingale_over_all_swaps(before):
    """After 60 pairs, the swapped ones lie in two rounds, and the second learns from the first."""
    x, y = streams(0, before + 7) + np.array([0, 1])[:, None, None]
    start = fresh().update(x[:before], y[:before])
    swaps = np.array(list(itertools.product([False, True], repeat=7)))[..., None]
    pairs = np.where(swaps, y[before:], x[before:]), np.where(swaps, x[before:], y[before:])
    results = [start.update(a, b).result() for a, b in zip(*pairs, strict=True)]
    for name in "evalue", "feature_evalues":
        values = np.array([getattr(result, name) for result in results], float)
        close(values.mean(axis=0), getattr(start.result(), name), rtol=1e-5)
        assert values.std(axis=0).min() > 0.001 * values.mean()


def test_the_pvalue_is_one_over_the_highest_wealth_however_rows_are_cut():
    x, y = streams(1, 90) + np.array([0, 0.7])[:, None, None]
    tests = list(
        itertools.accumulate(range(90), lambda t, i: t.update(x[i], y[i]), initial=fresh())
    )
    highest = np.maximum.accumulate([test.result().evalue for test in tests])
    close([test.result().pvalue for test in tests], 1 / highest)
    assert highest[0] == 1 and highest[-1] > 20
    same_trees(fresh().update(x, y), tests[-1], 0, 0)
    apart = fresh().update(x[:37]).update(y=y[:37]).update(x[:0], []).update(x[37:], y[37:])
    same_trees(apart, tests[-1], 0, 0)


def test_the_level_with_ties_heavy_tails_and_a_shared_drift():
    def rejects(seed):
        walk = normals(seed + 1000, 320)[0].cumsum(axis=0) * (seed % 2)
        return fresh().update(*streams(seed, 320) + walk).result().reject()

    assert sum(rejects(seed) for seed in range(120)) <= 6


@pytest.mark.parametrize(
    "change",
    [lambda c: c + 0.6, lambda c: 1.8 * c, np.round, lambda c: np.minimum(c, 0.5)],
    ids=["shift", "spread", "rounded", "capped"],
)
def test_names_the_column_in_any_unit_and_far_from_zero(change):
    x, y = normals(2, 400)
    y[:, 1] = change(y[:, 1])
    result = fresh().update(x, y).result()
    assert result.reject(0.001) and (result.feature_evalues > 40).tolist() == [False, True]
    moved = fresh().update(*(rows * [1e-20, 1] + [0, 1e7] for rows in (x, y))).result()
    assert moved.reject(0.001) and moved.feature_evalues.argmax() == 1


def test_finds_a_change_in_how_columns_relate_and_one_that_starts_late():
    x, y = normals(3, 3000)
    assert fresh().update(x[:300], y[:300] @ [[1, 0.6], [0, 0.8]]).result().reject()
    calm = fresh().update(x[:2900], y[:2900])
    assert not calm.result().reject()
    assert calm.update(x[2900:], y[2900:] + 3).result().pvalue < 1e-6


def test_float32_ties_with_float64_and_overwhelming_evidence_stays_finite():
    x, y = streams(4, 400).round() / 10
    assert not fresh().update(x.astype(np.float32), y).result().reject()
    result = fresh().update(x, y + 100).result()
    assert np.isfinite(result.evalue) and 0 < result.pvalue < 1e-30


def test_which_rows_are_paired_and_which_are_dropped():
    x, y = normals(5, 1200)

    def same(test, paired_x, waiting, dropped):
        result, expected = test.result(), fresh().update(paired_x, y[: len(paired_x)]).result()
        assert (result.evalue, result.pairs) == (expected.evalue, len(paired_x))
        assert (result.waiting.tolist(), result.dropped.tolist()) == (waiting, dropped)

    same(fresh().update(x[:120], y[:40]), x[1:120:3], [80, 0], [0, 0])
    same(fresh().update(x).update(y=y[:40]), x[-40:], [984, 0], [176, 0])
    same(fresh().update(x[:50]).update(x[50:60], y[:40]), x[20:60], [20, 0], [0, 0])
    same(fresh().update(y=y[:40]).update(x[:120]), x[1:120:3], [80, 0], [0, 0])


def test_a_drift_at_unlike_rates_holds_the_level_or_is_refused():
    rng = np.random.default_rng(6)

    def rows(period, count):
        return period + np.linspace(0, 1, count)[:, None] + rng.normal(size=(count, 2))

    test = fresh()
    for period, counts in enumerate([(600, 200)] * 3 + [(200, 600)] * 3):
        test = test.update(*(rows(period, count) for count in counts))
    assert not test.result().reject() and test.result().dropped.min() >= 800
    with pytest.raises(ValueError, match=r"drift.*update\(x, y\)"):
        fresh().update(rows(0, 1500) * 2).update(y=rows(0, 600) * 2)


def test_a_drift_that_only_the_waiting_rows_show_is_refused_before_a_false_alarm():
    false_alarms = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        x, y = (np.linspace(0, 0.6, n)[:, None] + rng.normal(size=(n, 2)) for n in (600, 200))
        with contextlib.suppress(ValueError):
            false_alarms += fresh().update(x).update(y=y).result().reject()
    assert false_alarms <= 2


def test_series_are_refused_before_they_raise_a_false_alarm():
    false_alarms = 0
    for seed in range(40):
        test, walks = fresh(), normals(seed, 320)
        walks[..., 1] = walks[..., 1].cumsum(axis=1)
        with pytest.raises(ValueError, match=r"own past.*column 1.*time_blocks"):
            for batch in np.split(walks, 20, axis=1):
                test = test.update(*batch)
        false_alarms += test.result().reject()
    assert false_alarms <= 2


def test_in_a_scan_under_vmap_with_masked_bad_and_dependent_batches():
    rows = np.stack([normals(7, 240), normals(8, 240).cumsum(axis=1)]).astype(np.float32)
    rows[0, 1] += 0.5
    kept = np.random.default_rng(0).random((2, 6, 40)) < [[[0.9]], [[0.7]]]
    batches = np.where(kept[..., None], rows.reshape(2, 2, 6, 40, 2), np.nan)
    batches[0, 0, 2] = np.inf

    def step(test, batch):
        test = test.update(*batch)
        return test, test.result()

    def run(batches):
        samples = [jmmd.Sample(b, mask=k) for b, k in zip(batches, kept, strict=True)]
        return jax.lax.scan(step, fresh(), samples)[1]

    results, expected = jax.jit(jax.vmap(run))(batches), fresh()
    for i in 0, 1, 3, 4, 5:
        expected = expected.update(*(batches[0, side, i][kept[side, i]] for side in (0, 1)))
    same_trees(jax.tree.map(lambda values: values[0, -1], results), expected.result())
    assert np.isnan(results.evalue[0]).tolist() == [False, False, True, False, False, False]
    assert results.pvalue[0, 2] == results.pvalue[0, 1]
    assert np.isnan(results.pvalue[1, -1]) and not results.reject()[1].any()


def test_goes_on_after_it_was_stored(tmp_path):
    x, y = (pd.DataFrame(rows, columns=["a", "b"]) for rows in streams(9, 100))
    test = fresh().update(x[:50], y[:41]).update(x.iloc[50])
    jmmd.save(tmp_path / "test", test)
    for stored in jmmd.load(tmp_path / "test"), pickle.loads(pickle.dumps(test)):
        same_trees(stored.update(x[51:], y[41:]), test.update(x[51:], y[41:]), 0, 0)
        with pytest.raises(ValueError, match="same order"):
            stored.update(x[["b", "a"]])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (None, "no rows"),
        (np.ones((4, 3)), "rows of shape"),
        ([[1, np.nan]], "y has a NaN"),
        ([[1, 1e300]], "Rescale"),
        (jmmd.Sample(np.ones((2, 2)), weights=[1, 2]), "weights"),
        (jmmd.Sample(np.ones((2, 2)), groups=[1, 2]), "groups"),
    ],
)
def test_bad_batches_are_refused(batch, message):
    with pytest.raises(ValueError, match=message):
        fresh().update(y=batch)
