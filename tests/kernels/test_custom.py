"""Kernels from a function of two rows that are no vectors."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import KEY, RBF, close, normals, padded, same_trees

import jmmd

X, Y = normals()
MATRIX = oracle.rbf(2)(*[np.concatenate([X, Y])] * 2)
GRAM = jnp.asarray(MATRIX, np.float32)
LOOKED_UP = jmmd.Custom(lambda i, j: GRAM[i, j])
FIRST, SECOND = np.arange(23), np.arange(23, 40)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y, k: jmmd.mmd2_with_stderr(x, y, k),
        lambda x, y, k: jax.jit(jmmd.witness)(x, y, k, y),
        lambda x, y, k: jmmd.permutation_test(KEY, x, y, k, num_permutations=19).null_distribution,
        lambda x, y, k: jmmd.hsic(x[:17], Y, k, RBF),
        lambda x, y, k: jmmd.Reference(y, 2 * k + 1).mmd2(x),
        lambda x, y, k: jmmd.thin(KEY, x, 4, k),
        lambda x, y, k: k(x, y),
    ],
    ids=["stderr", "witness", "test", "hsic", "reference", "thin", "matrix"],
)
def test_indices_into_a_matrix_give_the_results_of_its_kernel(call):
    same_trees(call(FIRST, SECOND, LOOKED_UP), call(X, Y, RBF))


def test_tokens_stay_whole_however_large_they_are():
    x, y = np.random.default_rng(0).integers(3, size=(2, 20, 2, 4)) + 2**30

    def overlap(a, b):
        assert a.shape == (2, 4) and a.dtype == np.int32
        return jnp.mean(a == b)

    expected = oracle.mmd2(x, y, lambda a, b: (a[:, None] == b).mean(axis=(2, 3)), True)
    close(jmmd.mmd2(x, y, jmmd.Custom(overlap), unbiased=True), expected, 1e-4)


def test_gradients_reach_pytree_rows_and_what_the_function_closes_over():
    labels, engine = np.arange(23) % 2, jmmd.Engine(tile_size=16)

    def ours(x, sigma):
        def function(a, b):
            return (a["class"] == b["class"]) * jnp.exp(
                -jnp.sum((a["v"] - b["v"]) ** 2) / sigma**2 / 2
            )

        rows = {"v": x, "class": labels}, {"v": Y, "class": labels[:17]}
        return jmmd.mmd2(*rows, jmmd.Custom(function), engine=engine)

    def exact(x, sigma):
        def gram(a, b):
            return (a[:, :1] == b[:, 0]) * oracle.rbf(sigma)(a[:, 1:], b[:, 1:])

        return oracle.mmd2(np.c_[labels, x], np.c_[labels[:17], Y], gram)

    value, (in_rows, in_sigma) = jax.jit(jax.value_and_grad(ours, (0, 1)))(X, 2.0)
    close(value, exact(X, 2.0))
    close(in_rows, oracle.gradient(lambda x: exact(x, 2.0), X), 1e-3, 1e-7)
    close(in_sigma, oracle.gradient(lambda sigma: exact(X, sigma), 2.0), 1e-3)


def test_masks_a_mesh_and_a_saved_file(tmp_path):
    engine = jmmd.Engine(mesh=jax.make_mesh((4,), ("rows",)))
    kernel = jmmd.Custom(lambda a, b: jnp.exp(-jnp.sum((a - b) ** 2) / 8))
    jmmd.save(tmp_path / "kernel", kernel)
    loaded = jmmd.load(tmp_path / "kernel", apply_fn=kernel.function)
    close(jmmd.mmd2(padded(X), Y, loaded, engine=engine), oracle.mmd2(X, Y, oracle.rbf(2)))


@pytest.mark.parametrize(
    ("words", "function"),
    [
        ("pass the rows' indices", MATRIX),
        ("jnp.asarray", lambda i, j: MATRIX[i, j]),
        ("must return one number", lambda i, j: GRAM[i] * GRAM[j]),
    ],
)
def test_refusals(words, function):
    with pytest.raises((TypeError, ValueError), match=words):
        jmmd.mmd2(FIRST, SECOND, jmmd.Custom(function))
