"""`Normal` and `ksd2`."""

import jax
import numpy as np
import oracle
import pytest
from cases import KERNELS, RBF, close, normals, padded

import jmmd
from jmmd import Sample

X = normals(40)[0]
Z, SCORES, GROUPS = X[:, :2], np.sin(X) - X, np.arange(40) // 3
MEAN, STD = np.array([0.3, -0.5]), np.array([0.7, 1.2])
MIXTURE = jmmd.RBF(np.array([1.0, 2.0])) + 0.5 * jmmd.RBF(3.0)
MESH = jmmd.Engine(mesh=jax.make_mesh((4,), ("rows",)))


def mixture(x, y):
    return oracle.rbf([1, 2])(x, y) + 0.5 * oracle.rbf(3)(x, y)


def by_quadrature(x, mean=MEAN, std=STD, gram=mixture):
    nodes, weights = oracle.normal_nodes(mean, std)
    return oracle.mmd2(x, nodes, gram, wy=weights)


def test_normal_matches_quadrature():
    normal, (nodes, weights) = jmmd.Normal(MEAN, STD), oracle.normal_nodes(MEAN, STD)
    biased, k = by_quadrature(Z), mixture(Z, Z)
    close(jmmd.mmd(Z, normal, MIXTURE) ** 2, biased, 1e-4)
    close(jmmd.mmd2(padded(Z), normal, MIXTURE, engine=MESH), biased, 1e-4)
    close(jmmd.Reference(normal, MIXTURE).mmd2(Z), biased, 1e-4)
    for groups, rows in ((np.arange(40), Z), (GROUPS, Sample(Z, groups=GROUPS))):
        w = 1 / np.bincount(groups)[groups]
        pairs = np.outer(w, w) / w.sum() ** 2
        expected = oracle.mmd2(Z, nodes, mixture, wx=w, wy=weights) - np.sum(pairs * k)
        expected += np.average(k, weights=pairs * (groups[:, None] != groups))
        close(jmmd.mmd2(rows, normal, MIXTURE, unbiased=True), expected, 1e-4)
    heights = mixture(Z[:5], Z).mean(axis=1) - mixture(Z[:5], nodes) @ weights
    close(jmmd.witness(Z, normal, MIXTURE, Z[:5]), heights, 1e-4, 1e-6)


def test_normal_keeps_its_digits_and_has_gradients():
    far = jmmd.mmd2(Z.astype(float) + 1.7e9, jmmd.Normal(MEAN + 1.7e9, STD), MIXTURE)
    close(far, by_quadrature(Z), 1e-3)
    wide = jmmd.mmd2(Z, jmmd.Normal(MEAN, STD), jmmd.RBF(300.0))
    close(wide, by_quadrature(Z, gram=oracle.rbf(300)), 1e-3, 0)
    found = jax.jit(jax.grad(jmmd.mmd2, (0, 1)))(Z, jmmd.Normal(MEAN, STD), MIXTURE)
    close(found[0][0], oracle.gradient(lambda z: by_quadrature(np.r_[[z], Z[1:]]), Z[0]), 1e-3)
    close(found[1].mean, oracle.gradient(lambda m: by_quadrature(Z, mean=m), MEAN), 1e-3)
    close(found[1].std, oracle.gradient(lambda s: by_quadrature(Z, std=s), STD), 1e-3)


@pytest.mark.parametrize("name", ["rbf", "ard", "matern1.5", "matern2.5", "rq", "imq"])
def test_ksd_matches_finite_differences(name):
    kernel, gram = KERNELS[name]
    matrix = oracle.stein(X, SCORES, gram)
    close(jmmd.ksd2(X, SCORES, kernel), matrix.mean(), 1e-3)
    distinct = matrix[~np.eye(40, dtype=bool)].mean()
    close(jmmd.ksd2(X, SCORES, kernel, unbiased=True), distinct, 1e-3, 1e-6)


def test_ksd_with_a_function_masks_groups_and_a_mesh():
    matrix, w = oracle.stein(X, -X, oracle.rbf(2)), 1 / np.bincount(GROUPS)[GROUPS]
    close(jmmd.ksd2(padded(X), lambda row: -row, RBF, engine=MESH), matrix.mean(), 1e-3)
    close(jmmd.ksd2(X.astype(float) + 1.7e9, -X, RBF), matrix.mean(), 1e-3)
    expected = np.average(matrix, weights=np.outer(w, w) * (GROUPS[:, None] != GROUPS))
    close(jmmd.ksd2(Sample(X, groups=GROUPS), -X, RBF, unbiased=True), expected, 1e-3)


def test_a_score_function_gets_every_digit_of_the_rows():
    days = 2459000.5 + 0.05 * X.astype(float)
    kernel, expected = jmmd.RBF(0.1), oracle.stein(X, -X, oracle.rbf(2)).mean() / 0.05**2

    def score(row, std=0.05):
        return (2459000.5 - row) / std**2

    close(jmmd.ksd2(days, score, kernel), expected, 1e-3)
    for draws in {"t": days}, jmmd.Sample({"t": days}, mask=np.ones(len(days), bool)):
        close(jmmd.ksd2(draws, lambda row: {"t": score(row["t"])}, kernel), expected, 1e-3)
    traced = jax.jit(lambda std: jmmd.ksd2(days, lambda row: score(row, std), kernel))
    close(traced(0.05), expected, 1e-3)

    def float32_only(row):
        return jax.lax.mul(row, np.float32(-1))

    close(jmmd.ksd2(X.astype(float), float32_only, RBF), expected * 0.05**2, 1e-3)
    with pytest.raises(ValueError, match="does not take float64"):
        jmmd.ksd2(days, float32_only, kernel)


def test_ksd_of_a_pytree_of_draws():
    def tree(rows):
        return {"a": rows[:, 0], "b": (rows[:, 1:5].reshape(-1, 2, 2), rows[:, 5:])}

    def score(draw):
        return jax.tree.map(lambda leaf: jax.numpy.sin(leaf) - leaf, draw)

    expected, rows = oracle.stein(X, SCORES, oracle.rbf(2)).mean(), padded(X)
    close(jmmd.ksd2(tree(X), tree(SCORES), RBF), expected, 1e-3)
    close(jmmd.ksd2(Sample(tree(rows.points), mask=rows.mask), score, RBF), expected, 1e-3)
    for wrong in ({"a": SCORES}, SCORES, lambda draw: draw["a"]):
        with pytest.raises(ValueError, match=r"jax\.grad"):
            jmmd.ksd2(tree(X), wrong, RBF)


def test_ksd_has_gradients_in_the_rows_the_score_and_sigma():
    def ours(x, rate, sigma):
        return jmmd.ksd2(x, lambda row: -rate * row, jmmd.IMQ(sigma))

    def exact(x, rate, sigma):
        return oracle.stein(x, -rate * x, oracle.imq(sigma), 1e-3).mean()

    found = jax.jit(jax.grad(ours, (0, 1, 2)))(Z, 0.7, 1.5)
    close(found[0], oracle.gradient(lambda x: exact(x, 0.7, 1.5), Z, 1e-3), 1e-3, 1e-6)
    close(found[1], oracle.gradient(lambda r: exact(Z, r, 1.5), 0.7, 1e-3), 1e-3)
    close(found[2], oracle.gradient(lambda s: exact(Z, 0.7, s), 1.5, 1e-3), 1e-3)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("needs an RBF.*Draw a sample", lambda: jmmd.mmd2(Z, jmmd.Normal(0, 1), jmmd.IMQ(1.0))),
        ("std must be non-negative", lambda: jmmd.Normal(0, -1)),
        ("mean must be finite", lambda: jmmd.Normal(np.nan, 1)),
        ("one per feature", lambda: jmmd.mmd2(X, jmmd.Normal(MEAN, 1), RBF)),
        ("It can be y", lambda: jmmd.mmd2(jmmd.Normal(0, 1), Z, RBF)),
        ("no kink", lambda: jmmd.ksd2(X, -X, jmmd.Laplace(1.0))),
        ("jax.grad", lambda: jmmd.ksd2(X, lambda row: row @ row, RBF)),
        ("jax.grad", lambda: jmmd.ksd2(X, X.T, RBF)),
        ("score has a NaN", lambda: jmmd.ksd2(X, np.nan * X, RBF)),
    ],
)
def test_bad_calls(words, call):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
