"""`thin` and `balance`."""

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


def by_brute_force(matrix, means, size):
    def cost(rows):
        return matrix[np.ix_(rows, rows)].mean() - 2 * means[rows].mean()

    chosen = []
    for number in range(5 * size):
        chosen = chosen[number >= size :]
        others = set(range(len(matrix))) - set(chosen)
        chosen.append(min(others, key=lambda row: cost([*chosen, row])))
    return cost, chosen


@pytest.mark.parametrize(
    ("name", "engine"), [("rbf", None), ("rbf", TILES), ("energy", None), ("linear", None)]
)
def test_thin_is_herding_and_swaps(name, engine):
    (kernel, gram), weights = KERNELS[name], np.exp(X[:, 0])
    _, expected = by_brute_force(gram(X, X), gram(X, X) @ weights / weights.sum(), 6)
    assert jmmd.thin(KEY, Sample(X, weights=weights), 6, kernel, engine=engine).tolist() == expected


def test_thin_with_a_score_corrects_a_bias():
    _, expected = by_brute_force(oracle.stein(Y, -Y, GRAM), np.zeros(50), 6)
    assert jmmd.thin(KEY, Y, 6, RBF, score=-Y).tolist() == expected
    biased = 1.3 * normals(d=2, n=2000, shift=0.4)[1]
    kept = biased[jmmd.thin(KEY, biased, 40, score=lambda row: -row)]
    close([kept.mean(axis=0), kept.std(axis=0)], [[0, 0], [1, 1]], atol=0.1)


def test_thin_under_masks_on_a_mesh_and_among_few_candidates(monkeypatch):
    rows = padded(X)
    found = jmmd.thin(KEY, rows, 6, engine=MESH)
    close(rows.points[np.asarray(found)], X[jmmd.thin(KEY, X, 6)])
    assert sorted(jmmd.thin(KEY, X[:6], 6).tolist()) == list(range(6))
    monkeypatch.setattr("jmmd._objectives.thinning._CANDIDATES", (50, 50))
    x = normals(2000, d=2)[0]
    assert oracle.mmd2(x[jmmd.thin(KEY, x, 6, RBF)], x, GRAM) < 0.005  # 0.05 for random rows


@pytest.mark.parametrize(("least", "engine"), [(None, None), (50, TILES)])
def test_balance_is_the_constrained_minimum(least, engine):
    k, target = GRAM(X, X), GRAM(X, Y).mean(axis=1)
    ridge = (1 - k.mean()) / 4
    exact = minimize(
        lambda w: w @ k @ w - 2 * w @ target + ridge * w @ w,
        np.full(60, 1 / 60),
        bounds=[(0, 1)] * 60,
        constraints=[
            {"type": "eq", "fun": lambda w: w.sum() - 1},
            {"type": "ineq", "fun": lambda w: 1 / (least or 15) - w @ w},
        ],
        options={"ftol": 1e-14, "maxiter": 500},
    ).x
    found = jmmd.balance(X, Y, RBF, min_effective_rows=least, engine=engine)
    close(found.weights, exact, atol=5e-5)
    assert found.effective_rows >= (least or 15) and found.weights.min() >= 0
    close(found.mmd2_before, oracle.mmd2(X, Y, GRAM), 1e-4)
    close(found.mmd2_after, oracle.mmd2(X, Y, GRAM, wx=found.weights), 1e-3)


def test_balance_removes_a_shift_in_any_units():
    x, y = normals(1500, 1500, 4, shift=[0.7, 0, 0, 0])
    found = jmmd.balance(x * [1e-3, 1, 1e3, 1e6], y * [1e-3, 1, 1e3, 1e6])
    assert abs(found.weights @ x - y.mean(axis=0)).max() < 0.07 and found.effective_rows > 600
    close(jmmd.balance(0 * X, 0 * Y).weights, 1 / 60)
    close(jmmd.balance(X, Y, min_effective_rows=60).weights, 1 / 60)


@pytest.mark.slow
def test_balance_on_a_mesh_and_its_gradient():
    rows, expected = padded(X), jmmd.balance(X, Y)
    found = jmmd.balance(rows, Y, engine=MESH)
    same_trees(found._replace(weights=np.asarray(found.weights)[rows.mask]), expected)

    def mean(shift):
        return jmmd.balance(X.astype(float), Y + shift, RBF).weights @ X[:, 0]

    with jax.enable_x64():
        close(jax.grad(mean)(0.0), oracle.gradient(mean, 0.0), 1e-3)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("only 60 row", lambda: jmmd.thin(KEY, X, 61)),
        ("only 60 row", lambda: jmmd.thin(KEY, padded(X), 61)),
        ("no kink", lambda: jmmd.thin(KEY, X, 5, jmmd.Energy(), score=-X)),
        ("from 1 to 60", lambda: jmmd.balance(X, Y, min_effective_rows=61)),
        ("x has weights", lambda: jmmd.balance(Sample(X, weights=X[:, 0] ** 2), Y)),
    ],
)
def test_bad_calls(words, call):
    with pytest.raises(ValueError, match=words):
        call()
