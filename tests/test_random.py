import jax
import numpy as np
import pytest
from cases import normals, same_trees

import jmmd
from jmmd import _random


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.parametrize("seed", [0, 2**31 - 1])
def test_numpy_draws_what_jax_draws(make, seed):
    key, data = make(seed), jax.random.key_data
    np.testing.assert_array_equal(_random.split(key, (3, 2)), data(jax.random.split(key, (3, 2))))
    np.testing.assert_array_equal(_random.fold_in(key, 7), data(jax.random.fold_in(key, 7)))
    np.testing.assert_array_equal(_random.bits(key, (5, 3)), jax.random.bits(key, (5, 3), "uint32"))


def test_other_generators_are_left_to_jax():
    key = jax.random.key(1, impl="rbg")
    np.testing.assert_array_equal(_random.bits(key, (4,)), jax.random.bits(key, (4,), "uint32"))


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "philox2x32"])
@pytest.mark.parametrize("default", ["threefry2x32", "rbg"])
def test_a_raw_key_of_any_shape_draws_as_its_generator(generator, default):
    x, y = normals()
    raw, typed = (make(1, impl=generator) for make in (jax.random.PRNGKey, jax.random.key))
    with jax.default_prng_impl(default):
        found = [jmmd.kid_subsets(k, x, y, num_subsets=2, subset_size=9) for k in (raw, typed)]
    same_trees(*found)


@pytest.mark.parametrize("generator", ["unsafe_rbg", "philox4x32"])
def test_a_raw_key_is_the_default_generators_if_it_can_be(generator):
    with jax.default_prng_impl(generator):
        assert jax.random.key_impl(_random.typed(jax.random.PRNGKey(1))) == generator
