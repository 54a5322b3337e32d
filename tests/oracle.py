"""Dense float64 NumPy versions of the formulas. Nothing here comes from the package."""

import itertools

import numpy as np


def rows(a):
    a = np.asarray(a, float)
    return a.reshape(len(a), -1)


def distance(x, y, sigma=1.0, order=2):
    return np.linalg.norm((rows(x)[:, None] - rows(y)) / np.asarray(sigma), order, axis=-1)


def rbf(sigma):
    return lambda x, y: np.exp(-(distance(x, y, sigma) ** 2) / 2)


def laplace(sigma):
    return lambda x, y: np.exp(-distance(x, y, sigma, 1))


def matern(sigma, nu):
    def gram(x, y):
        s = np.sqrt(2 * nu) * distance(x, y, sigma)
        return {0.5: 1, 1.5: 1 + s, 2.5: 1 + s + s**2 / 3}[nu] * np.exp(-s)

    return gram


def rational_quadratic(sigma, alpha):
    return lambda x, y: (1 + distance(x, y, sigma) ** 2 / (2 * alpha)) ** -alpha


def imq(sigma):
    return lambda x, y: (1 + distance(x, y, sigma) ** 2) ** -0.5


def polynomial(degree, scale, offset):
    return lambda x, y: (scale * rows(x) @ rows(y).T + offset) ** degree


def energy(x, y):
    return -distance(x, y)


def mmd2(x, y, gram, unbiased=False, wx=None, wy=None):
    wx, wy = (np.ones(len(s)) if w is None else np.asarray(w, float) for s, w in ((x, wx), (y, wy)))

    def mean(k, v, w, distinct):
        pairs = np.outer(v, w) * (1 - np.eye(len(v)) if distinct else 1)
        return (pairs * k).sum() / pairs.sum()

    within = mean(gram(x, x), wx, wx, unbiased) + mean(gram(y, y), wy, wy, unbiased)
    return within - 2 * mean(gram(x, y), wx, wy, False)


def stderr(x, y, gram):
    """sqrt(max(F - Q, Q / 3)), with each block's variances taken apart by hand."""
    m, n, kxy = len(x), len(y), gram(x, y)
    first, second = 0, 4 * (kxy.var() - kxy.mean(0).var() - kxy.mean(1).var()) / (m * n)
    for sample, across in ((x, kxy.mean(1)), (y, kxy.mean(0))):
        size = len(sample)
        k = gram(sample, sample)[~np.eye(size, dtype=bool)].reshape(size, -1)
        first += 4 * (k.mean(1) - across).var(ddof=1) / size
        second += 2 * max(k.var() - 2 * k.mean(1).var(), 0) / (size * (size - 1))
    return np.sqrt(max(first - second, second / 3))


def all_splits(x, y, gram):
    """U for every way to split the pooled rows; the first is the observed one."""
    pooled = np.concatenate([rows(x), rows(y)])
    splits = map(list, itertools.combinations(range(len(pooled)), len(x)))
    return np.array([mmd2(pooled[s], np.delete(pooled, s, 0), gram, True) for s in splits])


def median(*samples):
    pooled = np.concatenate([rows(s) for s in samples])
    found = distance(pooled, pooled)[np.triu_indices(len(pooled), 1)]
    return np.median(found[found > 0])


def gradient(function, at, step=1e-5):
    at = np.asarray(at, float)
    bumps = step * np.eye(at.size).reshape(-1, *at.shape)
    slopes = [(function(at + b) - function(at - b)) / (2 * step) for b in bumps]
    return np.reshape(slopes, at.shape)


def unit_mmd2(x, y, gram, gx, gy, unbiased=True, wx=None, wy=None):
    """Each unit weighs the mean of its rows' weights, and U has no pair within a unit."""
    gx, gy = np.asarray(gx), np.asarray(gy)
    wx, wy = (
        (1 if w is None else w) / (g[:, None] == g).sum(axis=1) for g, w in ((gx, wx), (gy, wy))
    )

    def mean(k, v, w, g, h):
        pairs = np.outer(v, w) * ((g[:, None] != h) | (not unbiased))
        return (pairs * k).sum() / pairs.sum()

    within = mean(gram(x, x), wx, wx, gx, gx) + mean(gram(y, y), wy, wy, gy, gy)
    return within - 2 * mean(gram(x, y), wx, wy, gx, gy)


def relabellings(side, unit, stratum):
    """Every allowed label for each row, the observed ones first."""
    blocks = {}
    for u in np.unique(unit):
        sides = np.unique(side[unit == u])
        name = ("unit", u) if len(sides) > 1 else ("stratum", stratum[unit == u][0])
        blocks.setdefault(name, []).extend((unit == u) & (side == s) for s in sides)
    choices = [
        dict.fromkeys(itertools.permutations([side[part][0] for part in parts]))
        for parts in blocks.values()
    ]
    parts = np.array([part for block in blocks.values() for part in block])
    return [np.concatenate(labels) @ parts for labels in itertools.product(*choices)]


def hsic(x, y, gram_x, gram_y, unbiased=False, w=None):
    kx, ky, n = gram_x(x, x), gram_y(y, y), len(x)
    if unbiased:
        kx, ky = (k - np.diag(np.diag(k)) for k in (kx, ky))
        rest = kx.sum() * ky.sum() / (n - 1) / (n - 2) - 2 * (kx @ ky).sum() / (n - 2)
        return (np.sum(kx * ky) + rest) / n / (n - 3)
    w = np.full(n, 1 / n) if w is None else w / np.sum(w)
    centring = np.diag(w) - np.outer(w, w)
    return np.trace(kx @ centring @ ky @ centring)


def stein(x, scores, gram, step=1e-4):
    """The Stein kernel's matrix, by finite differences of k."""
    x, scores = rows(x), rows(scores)
    found = gram(x, x) * (scores @ scores.T)
    for j, bump in enumerate(step * np.eye(x.shape[1])):
        slope = (gram(x + bump, x) - gram(x - bump, x)) / (2 * step)
        bend = (gram(x + bump, x) - 2 * gram(x, x) + gram(x - bump, x)) / step**2
        found += slope * (scores[:, j] - scores[:, j, None]) - bend
    return found


def normal_nodes(mean, std, order=30):
    """Gauss-Hermite rows and weights for a normal in two columns."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    grid = np.array(list(itertools.product(nodes, nodes)))
    return mean + std * grid, np.outer(weights, weights).ravel() / weights.sum() ** 2
