import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import KERNELS, KEY, RBF, A, Cauchy, close, layer, normals

import jmmd

X, Y = normals()


@pytest.mark.parametrize("name", KERNELS)
def test_gram_matrix_after_pickling(name):
    kernel, gram = KERNELS[name]
    close(pickle.loads(pickle.dumps(kernel))(X, Y), gram(X, Y), atol=2e-6)


def test_exponential_keeps_its_digits_over_the_whole_range():
    r = np.geomspace(1e-4, 80, 500).astype(np.float32)
    close(jmmd.Laplace(1.0)([0.0], r)[0], np.exp(-r.astype(float)), atol=0)
    assert jmmd.Matern(1.0)([0.0], [1e3, 1e30]).tolist() == [[0, 0]]


def test_kernels_are_immutable_and_keep_their_arguments():
    kernel = jmmd.RationalQuadratic(2, alpha=3)
    assert repr(kernel) == "RationalQuadratic(sigma=2.0, alpha=3.0)"
    assert jax.tree.leaves(jmmd.Matern(2.0, nu=2.5)) == [2.0]
    assert len(sum([RBF, RBF, np.float32(2) * RBF]).terms) == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        kernel.sigma = 1.0


def test_classes_with_the_same_fields_are_not_confused_by_jit():
    gram = jax.jit(lambda kernel: kernel(*A))
    close(gram(jmmd.RBF(1.0)), oracle.rbf(1)(*A))
    close(gram(jmmd.IMQ(1.0)), oracle.imq(1)(*A))


@pytest.mark.parametrize("sigma", [0, -1, 1e-50, np.nan, np.inf, [0.0]])
def test_invalid_sigma(sigma):
    with pytest.raises(ValueError, match="sigma must be positive"):
        jmmd.RBF(sigma)
    with pytest.raises(ValueError, match="sigma must be positive"):
        jmmd.mmd2(*A, jax.tree.map(lambda _: np.asarray(sigma, float), RBF))


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (ValueError, "sigma has shape", lambda: jmmd.mmd2(X, Y, jmmd.RBF([1.0, 2.0]))),
        (ValueError, "sigma has shape", lambda: jmmd.mmd2(X, Y, RBF + jmmd.RBF([1.0]))),
        (ValueError, "non-negative", lambda: -1 * RBF),
        (TypeError, "unsupported operand", lambda: RBF + None),
        (ValueError, "conditionally", lambda: RBF * (2 * jmmd.Energy())),
        (ValueError, "conditionally", lambda: jmmd.nystrom(jmmd.Energy(), X)),
        (ValueError, "nu must", lambda: jmmd.Matern(1.0, nu=2)),
        (TypeError, "degree", lambda: jmmd.Polynomial(degree=2.5)),
        (TypeError, "wrap it in jmmd.Custom", lambda: jmmd.mmd2(X, Y, oracle.rbf(1))),
        (TypeError, "needs a __call__", lambda: jmmd.mmd2(X, Y, jmmd.Kernel())),
        (TypeError, "built-in", lambda: type("Mine", (jmmd.RBF,), {"__call__": oracle.energy})),
        (TypeError, "nystrom", lambda: jmmd.random_features(KEY, Cauchy(1), dim=6, num_features=8)),
        (ValueError, "even", lambda: jmmd.random_features(KEY, RBF, dim=6, num_features=7)),
        (ValueError, "dim=6", lambda: jmmd.random_features(KEY, RBF, dim=2, num_features=8)(X, Y)),
        (ValueError, "landmarks have", lambda: jmmd.nystrom(RBF, X[:, :2])(X, Y)),
        (MemoryError, "random_features", lambda: RBF(np.zeros(10**5), np.zeros(10**5))),
    ],
)
def test_bad_kernels(error, words, call):
    with pytest.raises(error, match=words):
        call()


def test_check_kernel():
    class Skewed(jmmd.Kernel):
        def __call__(self, x, y):
            return RBF(x, y + 1)

    class Box(jmmd.Kernel):
        def __init__(self, width):
            self.width = width

        def __call__(self, x, y):
            return jnp.abs(x - y.T) <= self.width

    assert jmmd.check_kernel(RBF, A[0]).is_psd
    skewed, box = jmmd.check_kernel(Skewed(), A[0]), jmmd.check_kernel(Box(1.0), A[0])
    assert not skewed.symmetric and not skewed.is_psd
    assert box.symmetric and not box.is_psd
    close(box.min_eigenvalue, 1 - np.sqrt(2))


@pytest.mark.parametrize("name", ["ard", "laplace", "matern1.5", "rq", "imq"])
def test_random_features_approach_their_kernel(name):
    kernel, gram = KERNELS[name]
    fast = jmmd.random_features(KEY, kernel * RBF + 0.5 * kernel, dim=6, num_features=16384)
    close(fast(X, Y), gram(X, Y) * (oracle.rbf(2)(X, Y) + 0.5), atol=0.04)


def test_nystrom_is_exact_on_its_landmarks_at_any_offset():
    x, y = (a + 1e12 for a in A)
    kernel = jmmd.nystrom(jmmd.RBF(1.0), np.concatenate([x, y]))
    close(jmmd.mmd2(x, y, kernel), oracle.mmd2(*A, oracle.rbf(1)), rtol=1e-3)


def test_deep_takes_images():
    kernel, gram = KERNELS["deep"]
    assert kernel.apply_fn is layer
    close(
        jmmd.mmd2(X.reshape(-1, 3, 2, 1), Y.reshape(-1, 3, 2, 1), kernel), oracle.mmd2(X, Y, gram)
    )


def test_a_divisor_in_half_precision_is_not_rounded_again():
    close(jmmd.mmd2(X, Y, RBF / jnp.bfloat16(3)), jmmd.mmd2(X, Y, RBF) / 3)
