import jax
import numpy as np
import pytest
from cases import KEY, RBF, close

import jmmd
from jmmd._cli import cautions
from jmmd._hypothesis.order import likeness
from jmmd._tables.encode import encode_tables


def autoregressive(coefficient, seed=0, rows=1000, columns=5):
    found = np.random.default_rng(seed).normal(size=(rows, 2, columns))
    for t in range(1, rows):
        found[t] = coefficient * found[t - 1] + (1 - coefficient**2) ** 0.5 * found[t]
    return found[:, 0], found[:, 1]


def is_series(*samples):
    return likeness(jmmd.Engine(), *samples).plain


def length(sample):
    return np.sum(np.asarray(sample.groups) == sample.groups[0])


@pytest.mark.parametrize("coefficient", [0, 0.5, 0.8])
def test_length_and_gap_follow_the_closed_form(coefficient):
    x, y = jmmd.time_blocks(*autoregressive(coefficient))
    reach = 2 * coefficient / (1 - coefficient**2)
    close(length(x), max(10, 10 * reach), 0.25)
    close(0 if y.mask is None else np.sum(~y.mask[: 2 * length(y)]), 3 * reach, 0.25, 0.9)
    assert not set(x.groups) & set(y.groups) and set(np.diff(y.groups)) == {0, 1}


def test_a_series_holds_its_level_in_blocks_and_not_without():
    def rejects(x, y):
        return jmmd.permutation_test(KEY, x, y, RBF, num_permutations=99).reject(0.1)

    draws = [autoregressive(0.7, seed, 300, 2) for seed in range(100)]
    assert np.mean([rejects(*pair) for pair in draws[:20]]) > 0.5
    assert np.mean([rejects(*jmmd.time_blocks(*pair)) for pair in draws]) < 0.18


def test_dependence_in_spread_and_under_a_cycle_is_seen_and_units_are_not():
    (x, y), (noise, _) = autoregressive(0.9, columns=1), autoregressive(0, 1, columns=1)
    assert length(jmmd.time_blocks(noise * np.exp(x), noise)[0]) > 20
    week = 3 * np.cos(np.arange(1000) * np.pi)[:, None]
    assert length(jmmd.time_blocks(x + week, noise)[0]) > 50
    assert length(jmmd.time_blocks(1e9 + 1e3 * x, y + 50)[0]) == length(jmmd.time_blocks(x, y)[0])
    assert length(jmmd.time_blocks(np.ones(1000), np.arange(1000) // 2 == 9)[0]) == 10


def test_under_jit_and_with_gaps():
    x, y = np.float32(autoregressive(0.5, rows=200, columns=1))
    seen = np.arange(200) % 9 > 0
    gappy, run = (
        jmmd.Sample(np.where(seen[:, None], x, np.nan), mask=seen),
        jax.jit(jmmd.time_blocks),
    )
    found, expected = run(gappy, y)[0], jmmd.time_blocks(gappy, y)[0]
    assert (found.groups == expected.groups).all() and (found.mask == expected.mask).all()
    assert not found.mask[~seen].any() and np.isnan(run(gappy, y.cumsum(0))[1].points).all()


@pytest.mark.parametrize(
    ("words", "x", "options"),
    [
        ("blocks need .* but one has 1,000.*differencing", autoregressive(0.98)[0], {}),
        ("takes 32", np.arange(20), {}),
        ("two blocks of 11", np.arange(20), {"length": 11}),
        ("groups already", jmmd.Sample(np.arange(40), groups=np.arange(40)), {}),
        ("NaN", np.full(40, np.nan), {}),
    ],
)
def test_refusals(words, x, options):
    with pytest.raises(ValueError, match=words):
        jmmd.time_blocks(x, x, **options)


def test_independent_rows_seldom_get_the_caution():
    rng, cautioned = np.random.default_rng(0), 0
    for rows in [4, 10, 30, 100, 1000] * 60:
        a, b = (
            {
                "u": rng.standard_cauchy(rows),
                "rare": rng.random(rows) < 0.02,
                "c": rng.choice(list("abc"), rows),
            }
            for _ in "ab"
        )
        tables = encode_tables(a, b)
        cautioned += any(cautions.about_dependence(a, b, tables, [tables.x, tables.y], "pass"))
    assert cautioned <= 3


def test_series_are_told_from_independent_rows():
    rng = np.random.default_rng(0)
    for seed, coefficient in enumerate([0.6, 0.8, 0.9, 0.99] * 3):
        x, y = map(jmmd.Sample, autoregressive(coefficient, seed, 200, 2))
        assert is_series(x, y) and not is_series(x, jmmd.Sample(rng.normal(size=200)))
    stays = np.repeat(rng.normal(size=40), 5)  # as a Metropolis chain does
    assert is_series(jmmd.Sample(np.c_[stays, np.ones(200), np.arange(200) == 0]))
    kinds = rng.standard_cauchy, lambda n: rng.poisson(0.5, n), lambda n: rng.random(n) < 0.03
    tables = [np.transpose([kind(n) for kind in kinds]) for n in [5, 20, 60, 300] * 100]
    assert sum(is_series(jmmd.Sample(table)) for table in tables) <= 1


@pytest.mark.parametrize("distance", [0.5, 3, 30])
def test_sorted_rows_are_no_series(distance):
    rng = np.random.default_rng(0)
    for rows, classes in [(60, 3), (200, 8), (2000, 30)]:
        labels = np.sort(rng.integers(classes, size=rows))
        x = distance * rng.normal(size=(classes, 4))[labels] + rng.normal(size=(rows, 4))
        assert not is_series(jmmd.Sample(x))
    x = np.sort(rng.normal(size=200))
    y = jmmd.Sample(x + rng.normal(size=200) / distance**2)
    assert not is_series(jmmd.Sample(x), y) and not is_series(y, jmmd.Sample(x[::-1]))
    assert not is_series(jmmd.Sample(np.sort(rng.normal(size=(4, 50))).ravel()))
    codes = rng.permutation(40).repeat(5)
    assert not is_series(jmmd.Sample(np.c_[codes, distance * codes + rng.normal(size=200)]))


def test_a_series_is_seen_through_its_mask_and_under_jit():
    (x, _), seen, traced = autoregressive(0.9, rows=200), np.arange(200) % 9 > 0, jax.jit(is_series)
    classes = np.arange(200)[:, None] // 50 % 2 + autoregressive(0, rows=200)[0] / 9
    for rows, expected in (x, True), (classes, False), (x[x[:, 2].argsort()], False):
        gappy = jmmd.Sample(np.where(seen[:, None], rows, np.nan), mask=seen)
        assert is_series(gappy) == traced(gappy) == expected
    with jax.enable_x64(True):
        assert traced(jmmd.Sample(x))


def test_a_step_counts_as_a_series_only_beside_a_plain_one():
    (x, _), (noise, _) = autoregressive(0.8, 0, 300, 1), autoregressive(0, 1, 300, 1)
    stepped = jmmd.Sample(noise + 3 * (np.arange(300) > 80)[:, None])
    assert is_series(stepped, jmmd.Sample(x)) and not is_series(stepped, stepped)
