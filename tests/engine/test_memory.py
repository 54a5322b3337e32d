import jax
import jax.numpy as jnp
import pytest
from cases import KEY, RBF

import jmmd


def temporary_bytes(function, rows, d):
    shape = jax.ShapeDtypeStruct((rows, d), jnp.float32)
    return jax.jit(function).lower(shape, shape).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("backend", ["auto", "jax"])
@pytest.mark.parametrize(("estimator", "copies"), [(jmmd.mmd2, 4), (jmmd.power_proxy, 5)])
def test_gradients_take_a_few_copies_of_the_rows(estimator, copies, backend):
    """One more number for each row and tile of the other side would be three copies more."""
    slope, rows, d = jax.grad(estimator, (0, 2)), 200_000, 32
    used = temporary_bytes(
        lambda x, y: slope(x, y, RBF, engine=jmmd.Engine(backend=backend)), rows, d
    )
    assert used < copies * 2 * rows * d * 4


def test_linear_time_tests_hold_neither_all_features_nor_all_labels():
    kernel = jmmd.random_features(KEY, RBF, dim=2, num_features=256)
    used = temporary_bytes(lambda x, y: jmmd.permutation_test(KEY, x, y, kernel), 10**6, 2)
    assert used < 2 * 10**6 * 100
