import itertools
import math

import jax
import numpy as np
import oracle
import pytest
from calls import TESTS
from cases import KERNELS, KEY, RBF, close, normals, same_trees, with_slow

import jmmd
from jmmd import Sample
from jmmd._hypothesis.tabled import Tabled

POOL = np.concatenate(normals())
# For each row: its sample, its unit and its stratum.
DESIGNS = {
    "units": ("000000" + "1111111", "aabcc" + "c" + "defffgg", None),
    "paired": ("0000000" + "11111111", "abcdeff" + "aabcddef", None),
    "some paired": ("0000000" + "111111", "aabcdde" + "deffgh", None),
    "strata": ("00000" + "11111", None, "sssts" + "stttt"),
    "both": ("0000000" + "1111111", "aabcdde" + "effghij", "sssttts" + "sssttts"),
}


def columns(name):
    side, unit, stratum = (None if t is None else np.array(list(t)) for t in DESIGNS[name])
    return POOL[: len(side)], side.astype(int), unit, stratum


def samples(rows, side, unit, stratum):
    return [
        Sample(
            rows[own],
            groups=None if unit is None else unit[own],
            strata=None if stratum is None else stratum[own],
        )
        for own in (side == i for i in np.unique(side))
    ]


def stratified(gram, side, unit, stratum, observed):
    """Centred labels, with the pairs of one stratum three times over and none of one unit."""
    part = (unit[:, None] == unit) & (observed[:, None] == observed)
    weight, same = 1 / part.sum(axis=1), stratum[:, None] == stratum
    v = weight * ((side == 0) - same @ (weight * (side == 0)) / (same @ weight))
    return v @ (gram * (1 + 2 * same) * (unit[:, None] != unit)) @ v


def assert_uniform(null, exact, tolerance=2e-5):
    values, counts = np.unique(exact.round(7), return_counts=True)
    gaps = np.abs(np.asarray(null)[:, None] - values)
    assert gaps.min(axis=1).max() < tolerance
    expected = len(null) * counts / counts.sum()
    chi_square = np.sum(
        (np.bincount(gaps.argmin(1), minlength=len(values)) - expected) ** 2 / expected
    )
    assert chi_square < len(values) + 4 * math.sqrt(2 * len(values))


@pytest.mark.parametrize(
    ("design", "name"), [*((d, "rbf") for d in DESIGNS), ("units", "linear"), ("paired", "linear")]
)
def test_relabellings_match_exact_enumeration(design, name):
    (kernel, gram), (rows, side, unit, stratum) = KERNELS[name], columns(design)
    found = jmmd.permutation_test(
        KEY, *samples(rows, side, unit, stratum), kernel, num_permutations=9999
    )
    unit = np.arange(len(side)) if unit is None else unit
    labellings = oracle.relabellings(side, unit, 0 * side if stratum is None else stratum)
    null = np.asarray(found.null_distribution)
    if stratum is None:
        exact = np.array(
            [
                oracle.unit_mmd2(rows[s == 0], rows[s == 1], gram, unit[s == 0], unit[s == 1])
                for s in labellings
            ]
        )
    else:  # up to its centre and scale
        exact = np.array([stratified(gram(rows, rows), s, unit, stratum, side) for s in labellings])
        exact = null.min() + (exact - exact.min()) * np.ptp(null) / np.ptp(exact)
    close(found.statistic, exact[0], atol=2e-6)
    close(found.pvalue, np.mean(exact >= exact[0] - 1e-7), atol=0.016)
    assert_uniform(null, exact)


@pytest.mark.parametrize(("name", "shared"), [("rbf", False), ("linear", False), ("rbf", True)])
def test_k_samples_match_exact_enumeration(name, shared, monkeypatch):
    compared, compare = [], Tabled._compared
    monkeypatch.setattr(Tabled, "_compared", lambda *a: compared.append(compare(*a)) or compare(*a))
    (kernel, gram), rows, side = KERNELS[name], POOL[:7], np.array([0, 0, 0, 1, 1, 2, 2])
    unit = None
    if shared:
        rows, side, unit = POOL[:10], np.repeat([0, 1, 2], [4, 3, 3]), np.array(list("aabcabdaef"))
    given = samples(rows, side, unit, None)
    found = jmmd.k_sample_test(KEY, given, kernel, num_permutations=9999)
    close(found.pairwise_mmd2[0, 1], jmmd.mmd2(*given[:2], kernel, unbiased=True), atol=1e-5)
    unit = np.arange(7) if unit is None else unit
    exact = np.array(
        [
            [
                oracle.unit_mmd2(rows[s == i], rows[s == j], gram, unit[s == i], unit[s == j])
                for i, j in itertools.combinations(range(3), 2)
            ]
            for s in oracle.relabellings(side, unit, 0 * side)
        ]
    )
    # With units, the scales come from random relabellings, and are the first thing to be compared.
    scales = compared[0].mean(axis=0)[np.triu_indices(3, 1)] if shared else [5 / 6, 5 / 6, 1]
    null, maxima = np.asarray(found.null_distribution), (exact / scales).max(axis=1)
    close(found.pvalue, np.mean(maxima >= maxima[0] - 1e-6), atol=0.016)
    assert_uniform(null, maxima, 1e-4)


def panel(rng, shift=0.0, units=16):
    """Units of 1 to 3 similar rows, a third of them in both samples, in strata of unlike mix."""
    effects = rng.normal(size=(2 * units, 2)) + 3 * (np.arange(2 * units) % 2)[:, None]
    x_units = np.r_[np.arange(0, 2 * units, 2)[:10], 1, 3, 5, 7]
    y_units = np.r_[0, 2, 1, 3, 20, 22, np.arange(9, 25, 2)]
    made = []
    for own, move in ((x_units, 0), (y_units, shift)):
        groups = np.repeat(own, rng.integers(1, 4, len(own)))
        rows = effects[groups] + 0.3 * rng.normal(size=(len(groups), 2)) + move
        made.append(Sample(rows.astype(np.float32), groups=groups, strata=groups % 2))
    return made


def within(rejections, alpha):
    return abs(np.mean(rejections) - alpha) < 3.3 * math.sqrt(alpha * (1 - alpha) / len(rejections))


@pytest.mark.optimised
def test_level_with_groups_and_strata_in_one_vmap():
    rng = np.random.default_rng(0)
    draws = [panel(rng) for _ in range(1500)] + [panel(rng, 3.0)]
    x, y = (jmmd.stack(side) for side in zip(*draws, strict=True))
    x.strata[-2, 0] = 1 - x.strata[-2, 0]  # a unit in two strata
    keys = jax.random.split(KEY, len(draws))
    p = np.asarray(jax.jit(jax.vmap(TESTS["permutation"]))(keys, x, y).pvalue)
    assert all(within(p[:-2] <= np.float32(alpha), alpha) for alpha in (0.05, 0.2, 0.5))
    assert np.isnan(p[-2]) and p[-1] <= 0.05
    close([TESTS["permutation"](keys[i], *draws[i]).pvalue for i in range(3)], p[:3], atol=0.011)


@pytest.mark.parametrize("name", with_slow(["two_sample", "k_sample"], ["split"]))
def test_level_of_the_adaptive_tests(name):
    test = {
        "split": lambda *a: jmmd.tuned_test(
            *a, RBF, train_fraction=0.5, num_steps=1, num_permutations=99
        ),
        "k_sample": lambda key, *pair: jmmd.k_sample_test(key, pair, num_permutations=99),
    }.get(name) or TESTS[name]
    rng = np.random.default_rng(0)

    def pvalue(key, shift):
        pair = panel(rng, shift)
        if name != "two_sample":
            pair = [Sample(s.points - 3 * s.strata[:, None], groups=s.groups) for s in pair]
        return float(test(key, *pair).pvalue)

    assert within([pvalue(key, 0) <= 0.301 for key in jax.random.split(KEY, 80)], 0.3)
    assert pvalue(KEY, 2.5) <= 0.05


@pytest.mark.parametrize("fast", [False, True])
def test_a_new_mix_is_no_change_and_opposite_changes_are(fast):
    kernel = jmmd.random_features(KEY, RBF, dim=1, num_features=64) if fast else RBF
    x, y = (rows[:, 0] for rows in normals(100, 100, 1, shift=0))
    mostly, half = np.arange(100) < 80, np.arange(100) < 50

    def pvalue(x, sx, y, sy):
        return jmmd.permutation_test(KEY, Sample(x, strata=sx), Sample(y, strata=sy), kernel).pvalue

    assert pvalue(x + 4 * mostly, mostly, y + 4 * ~mostly, ~mostly) > 0.05
    assert pvalue(x + 2 * half, half, y + 2 * ~half, half) < 0.01


def test_pairs_are_strata_of_two():
    x, noise = normals(30, 30, 1, shift=0)
    y, labels = x + 0.1 * noise + 0.15, np.arange(30)
    assert not TESTS["two_sample"](KEY, x, y).reject()
    for design in ({"groups": labels}, {"strata": labels}):
        assert TESTS["two_sample"](KEY, Sample(x, **design), Sample(y, **design)).reject()
        assert TESTS["two_sample"](KEY, Sample(x, **design), Sample(x, **design)).pvalue == 1


def test_a_stratum_on_one_side_is_reported_and_unused():
    x, y = normals()
    sx, sy = np.array(["a", "b"])[np.arange(23) % 2], np.array(["a", "b", "new"])[np.arange(17) % 3]
    kept = sy != "new"
    with pytest.warns(UserWarning, match=r"Only y has the strata 'new', so its 5 row") as seen:
        found = TESTS["fuse"](KEY, Sample(x, strata=sx), Sample(y + 99 * ~kept[:, None], strata=sy))
    expected = TESTS["fuse"](KEY, Sample(x, strata=sx), Sample(y[kept], strata=sy[kept]))
    assert seen[0].filename.endswith("calls.py")
    assert (found.rows_left_out, expected.rows_left_out) == (5, 0)
    same_trees(
        (found.null_distribution, found.kernel), (expected.null_distribution, expected.kernel)
    )


def test_each_against_a_control():
    a, b, c, d = np.random.default_rng(0).normal(size=(4, 60, 2))
    named = {"a": a, "b": b[:40], "c": c + 1, "d": d[:25]}
    every = jmmd.k_sample_test(KEY, named)
    assert np.array_equal(every.pairwise_pvalues <= 0.05, np.add.outer(*[[0, 0, 1, 0]] * 2) == 1)
    assert (
        every.pvalue <= every.pairwise_pvalues.min()
        and (np.diag(every.pairwise_pvalues) == 1).all()
    )
    found = jmmd.k_sample_test(KEY, named, control="d")
    same_trees(found, jmmd.k_sample_test(KEY, list(named.values()), control=-1))
    apart = jmmd.k_sample_test(KEY, [a, b[:40], c + 1], control=d[:25])
    same_trees(apart.pairwise_pvalues, found.pairwise_pvalues[:3])
    assert (found.pairwise_pvalues <= 0.05).tolist() == [False, False, True, False]
    assert jmmd.k_sample_test(KEY, [np.ones((60, 2))] * 4).pvalue == 1


def test_a_pair_that_varies_more_than_the_rest_is_not_flagged_for_it():
    rng, flagged = np.random.default_rng(0), []
    for key in jax.random.split(KEY, 60):
        rows = [rng.normal(0, spread, 20) for spread in (5, 5, *[0.1] * 6)]
        found = jmmd.k_sample_test(key, rows, jmmd.Linear(), num_permutations=99)
        flagged.append(found.pairwise_pvalues[0, 1] <= 0.05)
    assert np.mean(flagged) <= 0.05  # a quarter, by the pool's scale alone


X, Y = normals(24, 18)
THREE = Sample(X, groups=np.arange(24) % 3), Sample(Y, groups=3 + np.arange(18) % 3)
FIVE = Sample(X, groups=np.arange(24) % 5), Sample(Y, groups=np.arange(18) % 5)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("3 and 3 units.*below 0.1.*need 4 units each", lambda: jmmd.two_sample_test(KEY, *THREE)),
        ("5 of them in several.*below 0.062.*6 units", lambda: jmmd.permutation_test(KEY, *FIVE)),
        ("below 0.1", lambda: jmmd.k_sample_test(KEY, THREE)),
        ("y has no strata", lambda: jmmd.fuse_test(KEY, Sample(X, strata=X[:, 0] > 0), Y)),
        (
            "No stratum is in both",
            lambda: jmmd.fuse_test(KEY, Sample(X, strata=["a"] * 24), Sample(Y, strata=["A"] * 18)),
        ),
        (
            "group '0' has rows in several strata",
            lambda: jmmd.fuse_test(
                KEY, *(Sample(s.points, groups=s.groups, strata=s.points[:, 0] > 0) for s in FIVE)
            ),
        ),
        ("x has strata", lambda: jmmd.tuned_test(KEY, *[Sample(X, strata=X[:, 0] > 0)] * 2)),
        ("has strata", lambda: jmmd.k_sample_test(KEY, [Sample(X, strata=X[:, 0] > 0)] * 2)),
        ("not exchangeable", lambda: jmmd.k_sample_test(KEY, [Sample(X, weights=X[:, 0] ** 2), Y])),
        ("a number from 0 to 1", lambda: jmmd.k_sample_test(KEY, [X, Y], control=2)),
        (r"one of \['x', 'y'\]", lambda: jmmd.k_sample_test(KEY, {"x": X, "y": Y}, control="z")),
        (
            "5 unit.*too few to split",
            lambda: jmmd.optimize_kernel(*FIVE, RBF, validation_fraction=0.3),
        ),
    ],
)
def test_bad_designs(words, call):
    with pytest.raises(ValueError, match=words):
        call()


def test_learning_and_asymptotic_tests_count_units():
    x, y = normals(110, 110, 2, shift=0.3)
    units = np.repeat(np.arange(110), 3)
    a, b = Sample(x[units], groups=units), Sample(y[units], groups=units + 110)
    close(
        jmmd.relative_test(a, x + 1, b, RBF).statistic,
        jmmd.relative_test(x, x + 1, y, RBF).statistic,
        0.03,
    )
    assert jmmd.cross_test(KEY, a, b, RBF).statistic < 1.5 * jmmd.power_proxy(x, y, RBF) + 1
    close(
        jmmd.optimize_kernel(a, b, RBF, num_steps=0).power_proxy, jmmd.power_proxy(x, y, RBF), 0.03
    )
