import jax
import numpy as np
import pytest
from cases import KEY, blobs, close, normals, padded, same_trees

import jmmd
from jmmd import Sample

X, Y = normals(2000, 2000, 10, shift=0)
FIRST, MOVED = np.eye(10, dtype=np.float32)[0], np.arange(2000) % 5 == 0


def dominance(x, y):
    return np.sign(y[:, None] - x).mean(axis=(0, 1))


def test_a_moved_fifth_is_measured_and_found():
    found = jmmd.effect_size(KEY, X, Y + 8 * MOVED[:, None] * FIRST)
    assert 0.15 <= found.changed_share <= 0.2 and found.changed_share >= found.feature_shares.max()
    assert found.scores_y[MOVED].min() > found.scores_y[~MOVED].max()
    close(found.auc, (1 + dominance(np.asarray(found.scores_x), np.asarray(found.scores_y))) / 2)


def test_a_shifted_column_comes_first_in_any_units():
    found = jmmd.effect_size(KEY, X, Y + FIRST)
    assert 0.27 <= found.changed_share <= 0.383 and (found.feature_shares > 0).tolist() == list(
        FIRST
    )
    close(found.auc, 0.7602, atol=0.02)  # the best possible
    units = 10.0 ** np.arange(-15, 15, 3)
    scaled = jmmd.effect_size(KEY, X * units, (Y + FIRST) * units)
    close(scaled.changed_share, found.changed_share, atol=0.005)


def test_changes_that_no_column_shows():
    joined = Y.copy()
    joined[:, 1] = 0.8 * Y[:, 0] + 0.6 * Y[:, 1]
    for x, y in ((X, joined), blobs(0, 2000)):
        found = jmmd.effect_size(KEY, x, y)
        assert found.changed_share > 0.1 and not found.feature_shares.any()


def test_a_few_rows_of_a_new_kind_come_first():
    rng = np.random.default_rng(0)
    kinds = np.r_[rng.integers(1, 40, 1160), [0] * 40]
    rows = rng.normal(size=(40, 30))[kinds] + 0.5 * rng.normal(size=(1200, 30))
    scores = jmmd.effect_size(KEY, rows[:600], rows[600:]).scores_y
    assert np.mean(np.argsort(scores)[-40:] >= 560) > 0.9


def test_shifts_count_ties_and_constant_data_has_no_effect():
    x, y = (np.round(rows) for rows in normals(60, 50, 2))
    close(jmmd.effect_size(KEY, x, y).feature_shifts, dominance(x, y), atol=1e-6)
    still = jmmd.effect_size(KEY, 0 * x, 0 * y)
    assert still.auc == 0.5 and still.changed_share == 0 and not still.scores_y.any()


def units(rng, shift):
    groups = np.repeat(np.arange(24), 5)
    rows = rng.normal(size=(24, 2))[groups] + 0.05 * rng.normal(size=(120, 2))
    return Sample(rows[:60], groups=groups[:60]), Sample(rows[60:] + shift, groups=groups[60:])


def mixes(rng, shift):
    high = rng.random((2, 60)) < [[0.2], [0.8]]
    x, y = rng.normal(size=(2, 60, 2)) + 5 * high[..., None]
    return Sample(x, strata=high[0]), Sample(y + shift, strata=high[1])


def plain(rng, shift):
    return rng.normal(size=(60, 2)), rng.normal(size=(60, 2)) + shift


@pytest.mark.parametrize(
    ("draw", "shift", "truth"), [(plain, 0, 0), (plain, 1, 0.5205), (units, 0, 0), (mixes, 0, 0)]
)
def test_the_bound_holds(draw, shift, truth):
    rng = np.random.default_rng(0)
    found = [jmmd.effect_size(KEY, *draw(rng, shift), confidence=0.8) for _ in range(50)]
    assert np.mean([f.changed_share > truth for f in found]) <= 0.2
    assert shift or abs(np.mean([f.auc for f in found]) - 0.5) < 0.05
    assert jmmd.effect_size(KEY, *draw(rng, 2.5), confidence=0.8).changed_share > 0.2


@pytest.mark.slow
def test_masks_a_mesh_and_bad_traced_rows():
    x, y = normals(60, 50, 2, shift=1.5)
    a, b = padded(x), Sample(y, groups=np.arange(50) // 2)
    engine = jmmd.Engine(mesh=jax.sharding.Mesh(np.array(jax.devices("cpu")), ("rows",)))
    run = jax.jit(lambda a: jmmd.effect_size(KEY, a, b, engine=engine))
    found, expected = run(a), jmmd.effect_size(KEY, x, b)
    assert not found.scores_x[~a.mask].any() and expected.changed_share > 0.2
    same_trees(found._replace(scores_x=found.scores_x[a.mask]), expected, atol=2e-3)
    assert np.isnan(run(Sample(a.points, mask=~a.mask | a.mask)).changed_share)


@pytest.mark.parametrize(
    ("words", "x", "options"),
    [
        ("at least 4", X[:3], {}),
        ("between 0 and 1", X, {"confidence": 95}),
        ("y has no strata", Sample(X, strata=MOVED), {}),
    ],
)
def test_refusals(words, x, options):
    with pytest.raises(ValueError, match=words):
        jmmd.effect_size(KEY, x, Y, **options)
