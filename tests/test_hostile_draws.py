"""`ksd2`, `balance` and `thin` on hostile rows, against float64. JMMD_SEEDS searches longer."""

import os

import numpy as np
import oracle
from cases import KEY

import jmmd

# Seeds 40 and 87 put clusters ten million bandwidths apart.
SEEDS = [*range(int(os.environ.get("JMMD_SEEDS", 10))), 40, 87]


def hostile(seed):
    """Rows in any unit, with far clusters, wild cells and offsets; scores; weights; a bandwidth."""
    rng = np.random.default_rng(seed)
    unit, noise = 10.0 ** rng.integers(-6, 7), rng.normal(size=(60, 5))
    rows = noise + (np.arange(60) >= 32)[:, None] * rng.uniform(0.2, 1)
    if rng.random() < 0.3:
        rows[rng.random(60) < rng.uniform(0.1, 0.9)] += 10 ** rng.uniform(1, 8)
    if rng.random() < 0.3:
        rows[rng.integers(60), 0] = 10 ** rng.uniform(1, 8)
    rows = (rows + (rng.random() < 0.5) * 10 ** rng.uniform(0, 7)) * unit
    weights = rng.lognormal(size=60) ** rng.integers(2) * (rng.random(60) > rng.choice([0, 0.2]))
    dtype = rng.choice([np.float32, np.float64])
    sigma = unit * 10 ** rng.uniform(-0.3, 2)
    return rows.astype(dtype), (-noise / unit).astype(dtype), weights, sigma


def masked(rows, weights):
    kept = weights > 0
    return jmmd.Sample(np.where(kept[:, None], rows, np.nan), mask=kept, weights=weights)


def stein_matrix(rows, scores, sigma):
    """For an RBF, in closed form: finite differences fail at these offsets."""
    rows, scores = rows.astype(float), scores.astype(float)
    v = (rows[:, None] - rows) / sigma**2
    inner = np.sum((scores[:, None] - v) * (scores + v), axis=-1) + rows.shape[1] / sigma**2
    return oracle.rbf(sigma)(rows, rows) * inner


def test_ksd2_at_random_offsets():
    for seed in SEEDS:
        rows, scores, weights, sigma = hostile(seed)
        shares = weights / weights.sum()
        expected = shares @ stein_matrix(rows, scores, sigma) @ shares
        found = jmmd.ksd2(masked(rows, weights), scores, jmmd.RBF(sigma))
        assert abs(found - expected) <= 1e-3 * expected, seed


def test_balance_at_random_offsets():
    for seed in SEEDS:
        rows, _, weights, sigma = hostile(seed)
        (x, y), (wx, wy) = np.split(rows.astype(float), [32]), np.split(weights, [32])
        for kernel in (jmmd.RBF(sigma), None):
            found = jmmd.balance(masked(rows[:32], wx), masked(rows[32:], wy), kernel)
            w, gram = np.asarray(found.weights, float), oracle.rbf(found.kernel.sigma)
            assert w.min() >= 0 and abs(w.sum() - 1) < 1e-5 and not w[wx == 0].any(), seed
            before, after = (oracle.mmd2(x, y, gram, False, v, wy) for v in (wx, w))
            assert abs(found.mmd2_before - before) <= 1e-3 * before + 1e-12, seed
            assert abs(found.mmd2_after - after) <= 1e-3 * before + 1e-12, seed
            assert kernel is None or after <= before * 1.001, seed
            variances = [np.cov(v.T, aweights=u, ddof=0).diagonal() for v, u in [(x, wx), (y, wy)]]
            gap = np.average(x - y[0], 0, w) - np.average(y - y[0], 0, wy)
            expected = gap / np.sqrt(np.mean(variances, axis=0))
            assert np.allclose(found.differences_after, expected, 1e-3, 1e-3), seed


def test_thin_at_random_offsets():
    """The last swap leaves a row that no other could better."""
    for seed in SEEDS:
        rows, scores, weights, sigma = hostile(seed)
        shares, gram = weights / weights.sum(), oracle.rbf(sigma)(rows, rows)
        stein = stein_matrix(rows, scores, sigma)
        for score, matrix, means in [(None, gram, gram @ shares), (scores, stein, 0)]:
            *others, last = jmmd.thin(KEY, masked(rows, weights), 6, jmmd.RBF(sigma), score=score)
            others = np.array(others)
            costs = matrix.diagonal() + 2 * (matrix[others].sum(axis=0) - 6 * means)
            costs = np.where(np.bincount(others, minlength=60) < 6 * shares, costs, np.nan)
            assert costs[last] - np.nanmin(costs) <= 1e-2 * np.nanstd(costs), seed
        assert weights[jmmd.thin(KEY, masked(rows, weights), 6, score=scores)].all(), seed
