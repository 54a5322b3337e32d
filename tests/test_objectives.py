"""`thin` and `balance`."""

import functools

import jax
import numpy as np
import oracle
import pytest
from cases import KERNELS, KEY, RBF, close, normals, padded, same_trees
from scipy.optimize import minimize

import jmmd
from jmmd import Sample

X, Y = normals(60, 50, 2, shift=0.8)
MESH, GRAM = jmmd.Engine(mesh=jax.make_mesh((4,), ("rows",))), oracle.rbf(2)
TILES = jmmd.Engine(tile_size=16)


def by_brute_force(matrix, means, size, quotas=1):
    def cost(rows):
        return matrix[np.ix_(rows, rows)].mean() - 2 * means[rows].mean()

    chosen = []
    for number in range(5 * size):
        chosen = chosen[number >= size :]
        others = np.flatnonzero(np.bincount(chosen, minlength=len(matrix)) < quotas).tolist()
        chosen.append(min(others, key=lambda row: cost([*chosen, row])))
    return cost, chosen


@pytest.mark.parametrize(
    ("name", "engine"), [("rbf", None), ("rbf", TILES), ("energy", None), ("linear", None)]
)
def test_thin_is_herding_and_swaps(name, engine):
    (kernel, gram), weights = KERNELS[name], np.exp(X[:, 0])
    shares = weights / weights.sum()
    _, expected = by_brute_force(gram(X, X), gram(X, X) @ shares, 6, np.ceil(6 * shares))
    assert jmmd.thin(KEY, Sample(X, weights=weights), 6, kernel, engine=engine).tolist() == expected


def test_thin_with_a_score_corrects_a_bias():
    _, expected = by_brute_force(oracle.stein(Y, -Y, GRAM), np.zeros(50), 6)
    assert jmmd.thin(KEY, Y, 6, RBF, score=-Y).tolist() == expected
    biased = 1.3 * normals(d=2, n=2000, shift=0.4)[1]
    kept = biased[jmmd.thin(KEY, biased, 40, score=lambda row: -row)]
    close([kept.mean(axis=0), kept.std(axis=0)], [[0, 0], [1, 1]], atol=0.1)


def test_a_score_keeps_exact_draws_as_they_are():
    rng = np.random.default_rng(0)

    def kept(x, scores):
        return x[jmmd.thin(KEY, x, 50, score=scores)]

    x = rng.normal(size=(1000, 30))
    close(kept(x, -x).var(axis=0, ddof=1).mean(), 1, 0.03)
    z, root = x[:, :2], np.linalg.cholesky([[1, 0.99], [0.99, 1]])
    close(np.var(kept(z @ root.T, -z @ np.linalg.inv(root)) @ [1, -1]), 0.02, 0.15)
    modes = z + np.where(np.arange(1000) % 5, 10, -10)[:, None] * [1, 0]
    chosen = kept(modes, -z)[:, 0]
    close([np.mean(chosen < 0), np.var(abs(chosen))], [0.2, 1], 0.15)
    logs = np.log(kept(np.exp(2 * z), -(1 + z / 2) / np.exp(2 * z)))
    close([logs.mean(), logs.std()], [0, 2], atol=0.15)


def test_a_score_puts_aside_a_warm_up_and_mends_a_correlation_in_a_pytree_in_any_units():
    z = normals(1000, d=2)[0].astype(float)
    x = z @ [[1, 0.4], [0, 1]] + np.linspace(300, -700, 1000).clip(0)[:, None]
    kept = x[indices := jmmd.thin(KEY, x, 50, score=-x)]
    close(np.cov(kept.T), np.eye(2), atol=0.15)
    assert len(set(indices.tolist())) == 50
    units = {"a": 2.0**-40, "b": 2.0**40}
    draws = {"a": x[:, 0] * units["a"], "b": x[:, 1] * units["b"]}

    def score(draw):
        return {name: -value / units[name] ** 2 for name, value in draw.items()}

    close(jmmd.thin(KEY, draws, 50, score=score), indices)
    close(jmmd.thin(KEY, draws, 50), jmmd.thin(KEY, x, 50))


@pytest.mark.parametrize("candidates", [2000, 50])
def test_rows_repeat_where_few_have_the_weight(candidates, monkeypatch):
    monkeypatch.setattr("jmmd._objectives.thinning._CANDIDATES", (candidates, candidates))
    x = 1e-6 * normals(1000, d=2)[0]
    for rest in (0, 1e-12):
        weights = np.full(1000, float(rest))
        weights[[17, 500, 903]] = 0.6, 0.3, 0.1
        found = jmmd.thin(KEY, Sample(x, weights=weights), 10)
        assert sorted(found.tolist()) == [17] * 6 + [500] * 3 + [903]


@pytest.mark.slow
def test_thin_with_a_score_and_weights_under_jit_and_on_a_mesh():
    x = 1.3 * normals(d=2, n=401)[1]

    def run(rows, **engine):
        return jmmd.thin(KEY, Sample(rows, weights=x[:, 0] < 3), 20, score=jax.lax.neg, **engine)

    for indices in (jax.jit(run)(x), run(x, engine=MESH)):
        kept = x[np.asarray(indices)]
        close([kept.mean(axis=0), kept.std(axis=0)], [[0, 0], [1, 1]], atol=0.15)
    assert (jax.jit(run)(x * np.nan) == -1).all()


def test_thin_under_masks_on_a_mesh_and_among_few_candidates(monkeypatch):
    rows = padded(X)
    found = jmmd.thin(KEY, rows, 6, engine=MESH)
    close(rows.points[np.asarray(found)], X[jmmd.thin(KEY, X, 6)])
    assert sorted(jmmd.thin(KEY, X[:6], 6).tolist()) == list(range(6))
    monkeypatch.setattr("jmmd._objectives.thinning._CANDIDATES", (50, 50))
    x = normals(2000, d=2)[0]
    assert oracle.mmd2(x[jmmd.thin(KEY, x, 6, RBF)], x, GRAM) < 0.005  # 0.05 for random rows


@pytest.mark.parametrize(("least", "engine"), [(None, None), (40, TILES)])
@pytest.mark.parametrize("base", [np.ones(60), np.exp(X[:, 1] / 2.0)], ids=["equal", "survey"])
def test_balance_is_the_constrained_minimum(least, engine, base):
    k, target, base = GRAM(X, X), GRAM(X, Y).mean(axis=1), base.astype(float) / base.sum()
    ridge = (1 - base @ k @ base) / 4 * (base @ base)
    exact = minimize(
        lambda w: w @ k @ w - 2 * w @ target + ridge * w @ (w / base),
        np.full(60, 1 / 60),
        bounds=[(0, 1)] * 60,
        constraints=[
            {"type": "eq", "fun": lambda w: w.sum() - 1},
            {"type": "ineq", "fun": lambda w: 1 / (least or 1) - w @ w},
        ],
        options={"ftol": 1e-14, "maxiter": 500},
    ).x
    found = jmmd.balance(Sample(X, weights=base), Y, RBF, min_effective_rows=least, engine=engine)
    close(found.weights, exact, atol=5e-5)
    assert found.effective_rows >= (least or 1) and found.weights.min() >= 0
    close(found.mmd2_before, oracle.mmd2(X, Y, GRAM, wx=base), 1e-4)
    close(found.mmd2_after, oracle.mmd2(X, Y, GRAM, wx=found.weights), 1e-3)


def test_balance_removes_a_shift_in_any_units():
    x, y = normals(1500, 1500, 4, shift=[0.7, 0, 0, 0])
    found = jmmd.balance(x * [1e-3, 1, 1e3, 1e6], y * [1e-3, 1, 1e3, 1e6])
    assert abs(found.weights @ x - y.mean(axis=0)).max() < 0.07 and found.effective_rows > 600
    close(jmmd.balance(0 * X, 0 * Y).weights, 1 / 60)
    close(jmmd.balance(X, Y, min_effective_rows=60).weights, 1 / 60)


def standardised(x, y, weights):
    return (weights @ x - y.mean(axis=0)) / np.sqrt((x.var(axis=0) + y.var(axis=0)) / 2)


@pytest.mark.parametrize("columns", [4, 150])
def test_balance_reaches_a_small_part_of_x_and_reports_each_column(columns):
    x, y = normals(1500, 1500, columns, shift=1.5 * np.eye(columns)[0])
    if columns == 4:
        x[:, 1], y[:, 1] = np.arange(1500) % 100 < 11, np.arange(1500) % 100 < 80
    found = jmmd.balance(x, y)
    close(found.differences_before, standardised(x, y, np.full(1500, 1 / 1500)), atol=1e-4)
    close(found.differences_after, standardised(x, y, found.weights), atol=1e-4)
    assert abs(found.differences_after).max() < 0.1


def test_alike_rows_keep_the_ratio_of_their_base_weights_and_a_floor_holds():
    base = np.r_[np.ones(30), np.arange(30) % 3 * 2.0]
    x = Sample(np.r_[X[:30], X[:30]], weights=base)
    weights = jmmd.balance(x, Y).weights
    close(weights[30:], weights[:30] * base[30:], 1e-3)
    close(jmmd.balance(x, x).weights, base / base.sum(), 1e-3)
    close(jmmd.balance(x, Y, min_effective_rows=40).effective_rows, 40.02, 5e-4)


@pytest.mark.slow
def test_balance_on_a_mesh_and_its_gradient():
    rows, expected = padded(X), jmmd.balance(X, Y)
    found = jmmd.balance(rows, Y, engine=MESH)
    same_trees(found._replace(weights=np.asarray(found.weights)[rows.mask]), expected)

    def mean(shift, **options):
        return jmmd.balance(X.astype(float), Y + shift, **options).weights @ X[:, 0] ** 2

    with jax.enable_x64():
        for options in ({"kernel": RBF}, {"kernel": RBF, "min_effective_rows": 50}):
            chosen = functools.partial(mean, **options)
            close(jax.grad(chosen)(0.0), oracle.gradient(chosen, 0.0), 1e-2)
    follows = jax.grad(lambda shift: jmmd.balance(X, Y + shift).weights @ X[:, 0])(0.0)
    close(follows, 1, 0.05)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("only 60 row", lambda: jmmd.thin(KEY, X, 61)),
        ("only 60 row", lambda: jmmd.thin(KEY, padded(X), 61)),
        ("no kink", lambda: jmmd.thin(KEY, X, 5, jmmd.Energy(), score=-X)),
        ("from 1 to 60", lambda: jmmd.balance(X, Y, min_effective_rows=61)),
        ("x has groups", lambda: jmmd.balance(Sample(X, groups=np.arange(60)), Y)),
    ],
)
def test_bad_calls(words, call):
    with pytest.raises(ValueError, match=words):
        call()
