import jax
import numpy as np
import pytest
from calls import TESTS
from cases import KEY, close, normals

import jmmd
from jmmd._designs.bundles import pooled
from jmmd._hypothesis.islands import loss_of_island
from jmmd._hypothesis.members import scaled_pool

ONE = jmmd.RBF(1.0)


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
    x, y = normals(17000, 17000, 2, shift=[0, 0.15])
    found = TESTS["two_sample"](KEY, x, y)
    assert found.linear_time and found.reject()
    assert (found.feature_pvalues <= 0.05).tolist() == [False, True]


def default_value(y):
    y[:25, 0] = y[-1, 0]


def rounded(y):
    y[:, 0] = np.round(y[:, 0], 1)


def thin_tail(y):
    far = y[:, 0] > 1.6
    y[far, 0] = np.linspace(1.3, 1.6, far.sum())


def bad_join(y):
    y[:60, 0] = y[60:120, 1] + y[120:180, 2]


@pytest.mark.parametrize("fault", [default_value, rounded, thin_tail, bad_join])
def test_faults_of_pipelines_that_no_bandwidth_sees(fault):
    x, y = normals(400, 400, 6, shift=0, seed=1)
    if fault is bad_join:
        for rows in (x, y):
            rows[:, 0] = rows[:, 1] + rows[:, 2] + 0.05 * rows[:, 0]
    assert not jmmd.two_sample_test(KEY, x, y, num_permutations=199).reject()
    fault(y)
    found = jmmd.two_sample_test(KEY, x, y, num_permutations=199)
    assert found.reject(0.01) and found.kernel_pvalues.min() > 0.01
    assert np.flatnonzero(found.feature_pvalues <= 0.05).tolist() == [0] * (fault is not bad_join)


@pytest.mark.slow
def test_bundles_of_sorted_rows_hold_the_level_and_the_power(monkeypatch):
    monkeypatch.setattr("jmmd._hypothesis.members.EXACT_ROWS", 100)
    monkeypatch.setattr("jmmd._hypothesis.members._FEATURE_RANGE", (16, 16))

    def pvalue(seed, shift):
        x, y = (np.sort(rows, axis=0) for rows in normals(131, 203, 1, shift, seed))
        return jmmd.two_sample_test(jax.random.key(seed), x, y, num_permutations=99).pvalue

    assert 0.15 < np.mean([pvalue(seed, 0) <= 0.301 for seed in range(100)]) < 0.45
    assert pvalue(0, 0.7) <= 0.02


def clusters(seed, sizes, lost):
    """Fifty tight clusters, of which the second sample lacks the first `lost`."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(50, 6))
    chosen = rng.integers(50, size=sizes[0]), rng.integers(lost, 50, size=sizes[1])
    return [centres[places] + 0.05 * rng.normal(size=(len(places), 6)) for places in chosen]


@pytest.mark.parametrize("order", [1, -1])
def test_a_lost_cluster_is_found_in_either_sample(order):
    samples = (clusters(seed, (700, 500), 1)[::order] for seed in range(10))
    assert sum(jmmd.two_sample_test(KEY, *s, num_permutations=199).reject() for s in samples) >= 8


def test_the_evidence_of_a_lost_island_is_its_likelihood_ratio():
    """Three far clusters. All 12 rows of the first are from x, which has 30 of the 50 rows."""
    rng = np.random.default_rng(0)
    x, y = (np.repeat(3 * np.eye(3), counts, axis=0) for counts in ([12, 9, 9], [0, 10, 10]))
    x, y = (jmmd.Sample(np.float32(s + 0.01 * rng.normal(size=s.shape))) for s in (x, y))
    engine = jmmd.Engine()
    pool, head, _ = scaled_pool(engine, pooled(engine, KEY, x, y, 19))
    evidence = loss_of_island(engine, pool, head)
    close(evidence[0], 12 * np.log(1 / (0.6 + 0.4 * 0.001)))
    assert (evidence[1:] == 4).all()
