"""Data and kernels that several test files use. Shared shapes also share compilations."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import jmmd

KEY = jax.random.key(0)
A = np.array([0.0, 1, 2]), np.array([1.0, 2, 4])
U_A, V_A = -0.2110332648, 0.2221476750
RBF = jmmd.RBF(2.0)
SCALES = np.linspace(1, 3, 6)
PROJECTION = np.random.default_rng(1).normal(size=(6, 2)) / 2


def normals(m=23, n=17, d=6, shift=0.4, seed=0):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(m, d)), rng.normal(size=(n, d)) + shift
    return x.astype(np.float32), y.astype(np.float32)


def blobs(seed, n=500):
    """A grid of round Gaussians against a grid of slanted ones."""
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(2, n, 2))
    y[:, 1] = 5 / 7 * y[:, 0] + np.sqrt(24) / 7 * y[:, 1]
    return x + 10 * rng.integers(0, 5, (n, 2)), y + 10 * rng.integers(0, 5, (n, 2))


def padded(rows, extra=5):
    """The same rows, scattered among masked rows of NaN."""
    mask = np.random.default_rng(0).permutation(np.arange(len(rows) + extra) >= extra)
    points = np.full((len(mask), *rows.shape[1:]), np.nan, rows.dtype)
    points[mask] = rows
    return jmmd.Sample(points, mask=mask)


def close(actual, expected, rtol=1e-5, atol=1e-7):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)


def same_trees(actual, expected, rtol=1e-3, atol=1e-5):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        close(a, b, rtol, atol)


class Cauchy(jmmd.Kernel):
    sigma: float

    def __call__(self, x, y):
        return 1 / (1 + jnp.sum(((x[:, None] - y) / self.sigma) ** 2, axis=-1))


def layer(weights, rows):
    return jnp.tanh(rows.reshape(len(rows), -1) @ weights)


KERNELS = {
    "rbf": (RBF, oracle.rbf(2)),
    "ard": (jmmd.RBF(SCALES), oracle.rbf(SCALES)),
    "laplace": (jmmd.Laplace(4.0), oracle.laplace(4)),
    **{f"matern{nu}": (jmmd.Matern(3.0, nu=nu), oracle.matern(3, nu)) for nu in (0.5, 1.5, 2.5)},
    "rq": (jmmd.RationalQuadratic(2.0, alpha=0.7), oracle.rational_quadratic(2, 0.7)),
    "imq": (jmmd.IMQ(2.0), oracle.imq(2)),
    "polynomial": (jmmd.Polynomial(), oracle.polynomial(3, 1 / 6, 1)),
    "linear": (jmmd.Linear(), oracle.polynomial(1, 1, 0)),
    "energy": (jmmd.Energy(), oracle.energy),
    "algebra": (
        3 * RBF + jmmd.IMQ(2.0) * jmmd.Polynomial(degree=2, scale=0.1, offset=2.0),
        lambda x, y: (
            3 * oracle.rbf(2)(x, y) + oracle.imq(2)(x, y) * oracle.polynomial(2, 0.1, 2)(x, y)
        ),
    ),
    "deep": (
        jmmd.Deep(layer, PROJECTION, jmmd.RBF(1.0)),
        lambda x, y: oracle.rbf(1)(np.tanh(x @ PROJECTION), np.tanh(y @ PROJECTION)),
    ),
    "own": (Cauchy(2.0), lambda x, y: 1 / (1 + oracle.distance(x, y, 2) ** 2)),
}


def with_slow(names, slow):
    """Parameters, of which the `slow` ones run only on request."""
    quick = [name for name in names if name not in slow]
    return quick + [pytest.param(name, marks=pytest.mark.slow) for name in slow]
