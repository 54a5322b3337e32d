import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import RBF, A, close, normals

import jmmd

X, Y = normals()


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("negative", {"weights": [1, -3, 1]}),
        ("Every row", {"mask": [False] * 3}),
        ("Every row", {"mask": [True, False, False], "weights": [0, 1, 1]}),
        ("one entry per row", {"weights": [1, 1]}),
    ],
)
def test_bad_samples(words, options):
    with pytest.raises(ValueError, match=words):
        jmmd.Sample(A[0], **options)


def test_stack_serves_ragged_samples_in_one_vmap():
    groups = [X[:5], X, X[:11] + 1]
    values = jax.vmap(lambda x: jmmd.mmd2(x, Y, RBF))(jmmd.stack(groups))
    close(values, [oracle.mmd2(x, Y, oracle.rbf(2)) for x in groups])
    assert jmmd.stack([A[0], A[1][:2]]).points.dtype == np.float64


def test_equal_values_stay_equal_when_one_sample_is_already_rounded():
    x = np.tile([0.1, 0.7], 10)
    for rounded in (np.float32(x), jnp.array(x)):
        close(jmmd.median_heuristic(rounded, x), 0.6)
    close(jax.jit(lambda traced: jmmd.median_heuristic(traced, x))(x), 0.6)
    tables = jmmd.encode_tables({"a": np.float32(x)}, {"a": x})
    assert (tables.x == tables.y).all()
