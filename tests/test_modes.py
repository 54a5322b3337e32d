"""JAX's own modes and exports."""

import contextlib

import jax
import numpy as np
import oracle
import pytest
from calls import CALLS
from cases import KEY, RBF, close, normals, same_trees, with_slow

import jmmd

X, Y = normals()


@contextlib.contextmanager
def strictest():
    with jax.disable_jit(), jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
        yield


def streamed(x, y):
    return jmmd.Accumulator(RBF, dim=6, capacity=23).update(x, y).estimate()


ON_DEVICE_ARRAYS = {
    **{name: CALLS[name] for name in ("witness", "kid_cmmd", "median_heuristic", "tuner")},
    **{name: CALLS[name] for name in ("stratified_mmd2", "two_sample_test", "effect_size")},
    **{name: CALLS[name] for name in ("hsic", "normal", "ksd2", "independence_test", "balance")},
    "thin": lambda x, y: jmmd.thin(KEY, x, 3),
    "reject": lambda x, y: CALLS["permutation_test"](x, y).reject(),
    "evaluate": lambda x, y: jmmd.evaluate(x, jmmd.stack([x, y]), unbiased=False),
    "nystrom": lambda x, y: jmmd.nystrom(RBF, y),
    "random_features": lambda x, y: jmmd.random_features(KEY, RBF, dim=6, num_features=16),
    "accumulator": streamed,
}


@pytest.mark.parametrize("name", with_slow(ON_DEVICE_ARRAYS, ["two_sample_test", "effect_size"]))
def test_calls_under_the_strictest_modes(name):
    rows = jax.device_put((X, Y))
    with strictest():
        found = ON_DEVICE_ARRAYS[name](*rows)
    same_trees(found, ON_DEVICE_ARRAYS[name](X, Y))


@pytest.mark.parametrize("tile_size", [None, 8])
def test_gradients_with_no_jit_and_strict_promotion(tile_size):
    slope = jax.grad(lambda x: jmmd.mmd2(x, Y, RBF, engine=jmmd.Engine(tile_size)))
    with jax.numpy_dtype_promotion("strict"):
        jax.jit(slope).trace(X).lower(lowering_platforms=("cuda",))  # which traces more
        with jax.disable_jit():
            found = slope(X)
    close(found, oracle.gradient(lambda x: oracle.mmd2(x, Y, oracle.rbf(2)), X), 1e-3)


def test_a_symbolic_row_count_is_refused_and_a_symbolic_batch_works():
    def exported(function, shape):
        rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
        return jax.export.export(jax.jit(function))(rows)

    def value(x):
        return jmmd.mmd2(x, Y, RBF, engine=jmmd.Engine(backend="jax"))

    with pytest.raises(TypeError, match=r"x has the symbolic shape \(n, 6\).*mask"):
        exported(value, "n, 6")
    with pytest.raises(TypeError, match="candidates has the symbolic shape"):
        exported(lambda stack: jmmd.evaluate(Y, stack, RBF).value, "k, 23, 6")
    close(exported(jax.vmap(value), "b, 23, 6").call(X[None]), [oracle.mmd2(X, Y, oracle.rbf(2))])


@pytest.mark.slow
def test_one_jitted_function_serves_float32_and_then_float64():
    """JAX remembers a module's NumPy constant in the type that it first had."""

    @jax.jit
    def pvalues(x, y):
        tuned = jmmd.tuned_test(KEY, x, y, ard=True, num_steps=0, num_permutations=19)
        return tuned.pvalue, jmmd.two_sample_test(KEY, x, y, num_permutations=19).pvalue

    expected = pvalues(X, Y)
    with jax.enable_x64(True):
        close(pvalues(X.astype(float), Y.astype(float)), expected, atol=0.051)
