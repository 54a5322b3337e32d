import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from cases import KEY, same_trees

import jmmd
from jmmd import Sample

ROWS = 200


def dependence(x, y, z, key=KEY, **options):
    return jmmd.independence_test(key, x, y, given=z, num_permutations=99, **options)


def difference(x, y, zx, zy, key=KEY, **options):
    return jmmd.two_sample_test(key, x, y, given=(zx, zy), num_permutations=99, **options)


def confounded(seed=0, rows=ROWS):
    """Three columns of x and one of y, which all follow the context and nothing else."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(rows, 2))
    effect = np.sin(2 * z[:, :1]) + z[:, 1:] ** 2 / 2
    noise = rng.normal(size=(rows, 4)) / 2
    return effect + noise[:, :3], effect[:, 0] + noise[:, 3], z, noise


EFFECTS = {
    "jump": lambda rng, z, code: z[:, 0] / 2 + 2 * (z[:, 1] < -0.5),
    "tight curve": lambda rng, z, code: 5 * np.sin(2 * z[:, 0]),
    "integer codes": lambda rng, z, code: rng.normal(size=40)[code] + z[:, 0],
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_level_when_the_context_drives_both(effect):
    rng, pvalues = np.random.default_rng(0), []
    for key in jax.random.split(KEY, 30):
        z, code = rng.normal(size=(ROWS, 2)), rng.integers(40, size=ROWS)
        x, y = EFFECTS[effect](rng, z, code) + rng.normal(size=(2, ROWS)) / 2
        pvalues.append(dependence(x, y, np.c_[z, code], key).pvalue)
    assert np.sum(np.array(pvalues) <= 0.0501) <= 4 and 0.33 < np.mean(pvalues) < 0.67


@pytest.mark.parametrize(
    "link", [lambda e, z: e, lambda e, z: 2 * e**2, lambda e, z: e * np.sign(z)]
)
def test_names_the_column_that_matters_beyond_the_context(link):
    x, y, z, noise = confounded()
    result = dependence(x, y + link(noise[:, 1], z[:, 0]), z)
    assert result.reject(0.02) and np.flatnonzero(result.feature_pvalues <= 0.02).tolist() == [1]


def test_two_samples_differ_only_beyond_their_contexts():
    x, _, z, _ = confounded()
    first = z[:, 1] ** 2 + np.random.default_rng(1).normal(size=ROWS) < 0.7
    x, y, contexts = x[first], x[~first], (z[first], z[~first])
    assert jmmd.two_sample_test(KEY, x, y, num_permutations=99).reject()
    assert not difference(x, y, *contexts).reject()
    shifted = difference(x, y + np.array([0, 0, 0.6]), *contexts)
    assert shifted.reject(0.02) and np.flatnonzero(shifted.feature_pvalues <= 0.02).tolist() == [2]


def test_patients_are_compared_at_like_ages():
    rng, patient = np.random.default_rng(0), np.repeat(np.arange(60), 6)
    age = (rng.normal(size=60) + (np.arange(60) >= 30))[patient]
    visits = age + 0.4 * rng.normal(size=60)[patient] + 0.3 * rng.normal(size=360)

    def pvalue(shift):
        x = Sample(visits[:180], groups=patient[:180])
        y = Sample(visits[180:] + shift, groups=patient[180:])
        return difference(x, y, age[:180], age[180:]).pvalue

    assert pvalue(0) > 0.05 and pvalue(0.7) <= 0.02


def test_a_small_sample_is_not_fitted_away():
    x, _, z, _ = confounded(rows=410)
    assert difference(x[:400], x[400:] + 1.5, z[:400], z[400:]).reject()


def test_every_form_of_context_and_unit_gives_one_answer():
    x, y, z, _ = confounded()
    site = np.random.default_rng(1).choice(["a", "b", "c"], ROWS)
    columns = {"u": z[:, 0], "v": z[:, 1], "site": site}
    expected = dependence(x, y, Sample(z, strata=site))
    frame = pd.DataFrame(columns)
    for form in (
        columns,
        frame,
        frame.astype({"site": "category"}),
        frame.values,
        pl.DataFrame(columns),
    ):
        same_trees(dependence(x, y, form), expected)
    same_trees(dependence(x * 2.0**40, y, Sample(z / 2.0**40, strata=site)), expected)


def test_contexts_are_matched_by_name_and_any_value_may_name_a_category():
    x, _, z, _ = confounded()
    dose = np.where(z[:, 1] > 0, 0.5, 2.0)
    frame = pd.DataFrame({"age": z[:, 0], "dose": pd.Categorical(dose), "mass": z[:, 1]})
    plain = [Sample(z[rows], strata=dose[rows] > 1) for rows in (np.s_[:90], np.s_[90:])]
    by_name = difference(x[:90], x[90:], frame[:90], frame.iloc[90:, ::-1])
    same_trees(by_name, difference(x[:90], x[90:], *plain), atol=0.011)


def test_masked_rows_change_nothing():
    x, y, z, _ = confounded()
    mask = np.arange(ROWS) % 7 > 0
    holed = np.where(mask[:, None], z, np.nan)
    expected = dependence(x[mask], y[mask], z[mask])
    same_trees(dependence(Sample(x, mask=mask), y, holed), expected, atol=0.011)
    same_trees(dependence(x, y, Sample(holed, mask=mask)), expected, atol=0.011)


def test_labels_alone_give_the_exact_test_of_two_samples():
    x, _, z, _ = confounded()
    sunny = z[:, 0] > 0
    by_strata = Sample(x[:90], strata=sunny[:90]), Sample(x[90:], strata=sunny[90:])
    expected = jmmd.two_sample_test(KEY, *by_strata, num_permutations=99)
    same_trees(difference(x[:90], x[90:], sunny[:90], sunny[90:]), expected)


def test_a_column_that_the_context_sets_says_nothing():
    _, y, z, _ = confounded()
    assert dependence(z[:, 0], y, z).pvalue == 1


X, Y, Z, _ = confounded()


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("hardly overlap", lambda: difference(X[:90], X[90:], Z[:90], Z[90:] + 5)),
        ("No stratum is in both", lambda: difference(X[:9], X[9:18], ["a"] * 9, ["b"] * 9)),
        ("too many for the rows", lambda: dependence(X, Y, np.tile(Z, 15))),
        ("too closely", lambda: dependence(np.sin(Z.prod(1)), np.exp(np.sin(Z.prod(1))), Z)),
        ("takes no kernels", lambda: dependence(X, Y, Z, kernel_x=jmmd.RBF(1.0))),
        ("context of each row", lambda: dependence(X, Y, Z[1:])),
        ("as a dict or a frame", lambda: dependence(X, Y, [Y, Y])),
        ("column 0 holds numbers", lambda: dependence(X, Y, np.c_[Y, np.where(Y > 0, "a", "b")])),
        ("given has a NaN", lambda: dependence(X, Y, Z * np.nan)),
        ("must be a pair", lambda: jmmd.two_sample_test(KEY, X, X, given=Z)),
        ("same columns", lambda: difference(X, X, {"age": Y}, {"height": Y})),
    ],
)
def test_refusals(words, call):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


@pytest.mark.slow
def test_jit_gives_the_same_or_nan():
    traced = jax.jit(difference)
    samples = X[:90], X[90:], Z[:90]
    same_trees(traced(*samples, Z[90:]), difference(*samples, Z[90:]), atol=0.011)
    assert np.isnan(traced(*samples, Z[90:] + 5).pvalue)


@pytest.mark.slow
def test_a_mesh_changes_nothing():
    engine = jmmd.Engine(mesh=jax.make_mesh((4,), ("rows",)))
    same_trees(dependence(X, Y, Z, engine=engine), dependence(X, Y, Z), atol=0.011)
