import functools

import jax
import numpy as np
import pandas as pd
import pytest
from cases import KEY, same_trees

import jmmd
from jmmd._streaming import charts

pytestmark = pytest.mark.optimised
UNITS = np.array([1e-6, 0.1, 1e3])


def rows(seed, size):
    rng = np.random.default_rng(seed)
    found = np.c_[rng.standard_t(2, size), rng.poisson(1, size), rng.normal(size=size)]
    return found * UNITS + [0, 0, 1e12]


@functools.cache
def fresh():
    frame = pd.DataFrame(rows(0, 1000), columns=list("abc"))
    return jmmd.monitor(KEY, frame, false_alarm_rows=500)


def test_the_mean_run_to_a_false_alarm():
    lengths = [fresh().update(rows(seed, 8192))[1].alarm_row for seed in range(1, 101)]
    assert min(lengths) >= 0 and 500 < np.mean(lengths) < 1500


@pytest.mark.parametrize("column", range(3))
def test_says_when_and_where_however_the_stream_is_cut(column):
    found = []
    for seed in range(1, 20):
        stream = rows(seed, 128)
        stream[60:, column] += 3 * UNITS[column]
        state, whole = fresh().update(stream)
        found.append((abs(whole.change_row - 60), whole.alarm_row - 60))
        assert whole.score > 1 and whole.feature_scores.argmax() == column
    error, delay = np.median(found, axis=0)
    assert error <= 1 and 0 < delay < 10
    cut = state.reset()
    for batch in (stream[0], stream[1:64], stream[64:]):
        cut, info = cut.update(batch)
    same_trees((cut, info), (state, whole))


def test_in_a_scan_with_masked_and_bad_batches():
    reference = np.random.default_rng(0).poisson(1, (1000, 3)) / 10
    state, stream = jmmd.monitor(KEY, reference, false_alarm_rows=500), reference[:96].copy()
    stream[70:] += 0.5
    kept, bad = (np.arange(96) % 3 > 0), np.arange(96) // 32 == 1
    batches = np.where((kept & ~bad)[:, None], stream, np.nan).reshape(3, 32, 3)
    _, infos = jax.lax.scan(
        lambda s, b: s.update(b), state, jmmd.Sample(batches, mask=kept.reshape(3, 32))
    )
    _, expected = state.update(stream[kept & ~bad])
    assert infos.alarm.tolist() == [False, False, True] and np.isnan(infos.score[1])
    same_trees(jax.tree.map(lambda v: v[-1], infos), expected)


def test_a_resumed_stream_is_an_unbroken_one(tmp_path):
    stream = rows(2, 128) + np.outer(np.arange(128) > 60, UNITS)
    jmmd.save(tmp_path / "state", fresh().update(stream[:64])[0])
    resumed = jmmd.load(tmp_path / "state").update(stream[64:])
    same_trees(resumed, fresh().update(stream[:64])[0].update(stream[64:]), 0, 0)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("399 row.*at least 400", lambda: jmmd.monitor(KEY, rows(0, 399))),
        ("at most 10,000,000", lambda: jmmd.monitor(KEY, rows(0, 999), false_alarm_rows=10**9)),
        ("batch has a NaN", lambda: fresh().update(rows(0, 9) * np.nan)),
        ("same order", lambda: fresh().update(pd.DataFrame(rows(0, 9), columns=list("cba")))),
        (r"shape \(2,\)", lambda: fresh().update(rows(0, 9)[:, :2])),
    ],
)
def test_refusals(words, call):
    with pytest.raises(ValueError, match=words):
        call()


def test_one_row_of_a_frame_keeps_its_names():
    row = pd.Series(rows(1, 1)[0], index=list("abc"))
    assert fresh().update(row)[1].score == fresh().update(row.to_numpy())[1].score
    with pytest.raises(ValueError, match="same order"):
        fresh().update(row[::-1])


def test_a_batch_gives_the_means_of_the_recurrence():
    rng, rates = np.random.default_rng(0), charts.rates_for(16384)
    features, mean = rng.normal(1, size=(96, 2)), rng.normal(size=(len(rates), 2))
    found = jax.jit(charts.running)(features, rates, mean)
    for row, means in zip(features, found, strict=True):
        mean = mean + rates[:, None] * (row - mean)
        np.testing.assert_allclose(means, mean, atol=2e-6)


def flags(seed, size, fraud, errors=0.0):
    rng = np.random.default_rng(seed)
    return np.c_[rng.normal(size=size), rng.random(size) < fraud, rng.poisson(errors, size)]


@functools.cache
def flagged():
    return jmmd.monitor(KEY, flags(0, 1000, 0.04), false_alarm_rows=10_000)


def test_a_constant_column_that_moves():
    info = flagged().update(np.r_[flags(1, 64, 0.04), flags(2, 64, 0.04, errors=3)])[1]
    assert 64 <= info.alarm_row < 70 and info.feature_scores.argmax() == 2


@pytest.mark.parametrize("middle", [False, True])
def test_a_rare_class_that_vanishes(middle):
    def drawn(seed, size, share):
        found = flags(seed, size, share)
        if middle:  # as a code between two common ones
            found[:, 1] = np.where(found[:, 1], 1, 2 * (np.arange(size) * 0.618 % 1 < 0.5))
        return np.random.default_rng(seed).permutation(found)

    state = jmmd.monitor(KEY, drawn(0, 1000, 0.03), false_alarm_rows=10_000)
    stream = np.r_[drawn(1, 1000, 0.03), drawn(2, 7192, 0)]
    info = state.update(stream)[1]
    assert 1000 < info.alarm_row < 2100 and abs(info.change_row - 1000) < 200
    assert info.feature_scores.argmax() == 1
    for batch in np.split(stream[:2176], 17):
        state, cut = state.update(batch)
    assert (cut.alarm_row, cut.change_row) == (info.alarm_row, info.change_row)


def test_after_an_alarm_a_batch_has_its_own_score_and_columns():
    state, found = flagged(), []
    for seed, shift in enumerate([[5, 0, 0], [0, 0, 0], [0, 0.5, 0]], 1):
        state, info = state.update(flags(seed, 128, 0.04) + shift)
        found.append((bool(info.alarm), bool(info.score > 1), int(info.feature_scores.argmax())))
    assert found == [(True, True, 0), (True, False, 0), (True, True, 1)]


def test_an_empty_batch_is_passed_over():
    state = fresh().update(rows(1, 1))[0]
    after, info = state.update(np.zeros((0, 3)))
    same_trees(after, state, 0, 0)
    assert info.score == 0 and not info.alarm


def test_a_seasonal_reference_gets_a_warning():
    reference = rows(0, 1000) + np.outer(np.sin(np.arange(1000) / 30), [0, 0, 2e3])
    with pytest.warns(UserWarning, match="alike, most of all in column 2"):
        jmmd.monitor(KEY, reference, false_alarm_rows=500)
