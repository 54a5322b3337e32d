import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import pytest
from cases import KERNELS, KEY, RBF, A, close, normals, padded, same_trees, with_slow

import jmmd

X, Y = normals()
FRAME = pd.DataFrame({"a": [1.0, 2.0], "b": [True, False]})
CALLS = {
    "mmd2": lambda x, y: jmmd.mmd2(x, y, RBF, unbiased=True),
    "stderr": lambda x, y: jmmd.mmd2_with_stderr(x, y, RBF),
    "witness": lambda x, y: jmmd.witness(x, y, RBF, Y if isinstance(y, jmmd.Sample) else y),
    "median": jmmd.median_heuristic,
    "blocks": lambda x, y: jmmd.block_mmd2(KEY, x, y, RBF, block_size=4),
    "permutation": lambda x, y: jmmd.permutation_test(KEY, x, y, num_permutations=99),
    "tuned": lambda x, y: jmmd.tuned_test(KEY, x, y, num_permutations=99),
    "two_sample": lambda x, y: jmmd.two_sample_test(KEY, x, y, num_permutations=99),
}


@pytest.mark.parametrize(
    ("error", "words", "x", "y"),
    [
        (ValueError, "no rows", np.zeros((0, 6)), Y),
        (ValueError, "y has 2 feature.* x has 3", X[:, :3], Y[:, :2]),
        (ValueError, "y has 1 feature.* x has 3", X[:, :3], Y[:, 0]),
        (TypeError, "real numbers.*complex", X + 1j, Y),
        (TypeError, "real numbers", ["a", "b"], Y),
        (TypeError, "real numbers", None, Y),
        (ValueError, "differ in length", [[1, 2], [3]], Y),
        (ValueError, "Flatten.*Deep.*vmap", np.zeros((9, 4, 4, 3)), np.zeros((9, 4, 4, 3))),
        (ValueError, "same order", pd.concat([FRAME] * 9), pd.concat([FRAME[["b", "a"]]] * 9)),
        (ValueError, "y has a NaN.* row 2, column 1", X, np.where(Y[2, 1] == Y, np.nan, Y)),
        (ValueError, "x has a NaN.* row 0, column 3", jnp.array(X).at[0, 3].set(np.inf), Y),
        (ValueError, "beyond the range", X.astype(float) * 1e60, Y),
        (TypeError, "masked array", np.ma.masked_less(X, 0), Y),
    ],
)
def test_bad_input_is_refused_everywhere(error, words, x, y):
    for call in CALLS.values():
        with pytest.raises(error, match=words):
            call(x, y)


def test_arrays_closed_over_inside_jit_are_checked():
    bad = jnp.array([0.0, np.nan])
    with pytest.raises(ValueError, match="x has a NaN"):
        jax.jit(lambda y: jmmd.mmd2(bad, y, RBF))(A[1])


def test_bad_traced_values_give_nan():
    @jax.jit
    def value(x, mask, weights, sigma):
        return jmmd.mmd2(jmmd.Sample(x, mask=mask, weights=weights), A[1], jmmd.RBF(sigma))

    good = [A[0], np.ones(3, bool), np.ones(3), 1.0]
    assert np.isfinite(value(*good))
    bad = [np.array([0, 1, np.inf]), np.zeros(3, bool), np.array([1.0, -3, 1]), -1.0]
    for i in range(4):
        assert np.isnan(value(*good[:i], bad[i], *good[i + 1 :]))


@pytest.mark.parametrize("name", with_slow(CALLS, ["tuned", "two_sample"]))
def test_masked_rows_change_nothing(name):
    same_trees(CALLS[name](padded(X), padded(Y, 9)), CALLS[name](X, Y))


@pytest.mark.parametrize("kernel", ["algebra", "laplace", "energy"])
def test_a_step_under_jaxs_strictest_settings(kernel):
    kernel, gram = KERNELS[kernel]
    with jax.numpy_rank_promotion("raise"), jax.debug_nans(True):
        value, _ = jax.value_and_grad(jmmd.mmd2, (0, 2))(X, Y, kernel)
        close([value, jmmd.mmd2(X, Y, kernel)], oracle.mmd2(X, Y, gram), 1e-4)


def test_masked_rows_get_no_gradient_and_weights_get_theirs():
    x, weights = padded(X), np.linspace(1, 2, 28)

    def value(points, weights):
        return jmmd.mmd2(jmmd.Sample(points, mask=x.mask, weights=weights), Y, RBF, unbiased=True)

    def expected(points, weights):
        return oracle.mmd2(points, Y, oracle.rbf(2), True, weights)

    in_points, in_weights = jax.grad(value, (0, 1))(x.points, weights)
    assert not in_points[~x.mask].any() and not in_weights[~x.mask].any()
    close(in_points[x.mask], oracle.gradient(lambda p: expected(p, weights[x.mask]), X), 1e-3)
    close(in_weights[x.mask], oracle.gradient(lambda w: expected(X, w), weights[x.mask]), 1e-3)


@pytest.mark.parametrize("name", ["blocks", "permutation", "tuned", "two_sample"])
def test_whatever_shuffles_refuses_weights(name):
    with pytest.raises(ValueError, match="not exchangeable"):
        CALLS[name](jmmd.Sample(X, weights=np.ones(23)), Y)
