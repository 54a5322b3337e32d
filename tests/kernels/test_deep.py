"""Networks from Flax and Equinox inside `Deep`, and the rows that they take."""

import pickle

import equinox as eqx
import flax.serialization
import jax
import numpy as np
import oracle
import orbax.checkpoint as ocp
import pytest
from cases import KERNELS, KEY, PROJECTION, RBF, close, layer, normals, same_trees
from flax import linen

import jmmd

X, Y = normals(40, 30)


def in_linen():
    network = linen.Sequential([linen.Dense(2, use_bias=False), linen.tanh])
    kernel = jmmd.Deep(network, network.init(KEY, X), jmmd.RBF(1.0))
    return kernel, lambda params: jax.tree.leaves(params)[0]


def in_nnx():
    try:
        from flax import nnx
    except (ImportError, AttributeError) as error:  # Flax can lag behind the newest JAX
        pytest.skip(f"flax.nnx does not import beside this JAX: {error}")
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(6, 2, use_bias=False, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.tanh
    (model := nnx.Sequential(*layers)).eval()
    return jmmd.Deep(None, model, jmmd.RBF(1.0)), lambda params: params.layers[0].kernel[...]


def in_equinox():
    network = eqx.nn.MLP(6, 2, 0, 0, use_final_bias=False, key=KEY)
    model = eqx.nn.Sequential([network, eqx.nn.Lambda(jax.nn.tanh), eqx.nn.Dropout(inference=True)])
    return jmmd.Deep(None, model, jmmd.RBF(1.0)), lambda params: params[0].layers[0].weight.T


@pytest.mark.parametrize("make", [in_linen, in_nnx, in_equinox])
def test_value_gradient_and_ascent(make):
    kernel, weights_of = make()

    def expected(weights):
        return oracle.mmd2(np.tanh(X @ weights), np.tanh(Y @ weights), oracle.rbf(1))

    weights = np.asarray(weights_of(kernel.params), float)
    value, slope = jax.jit(jax.value_and_grad(jmmd.mmd2, 2, allow_int=True))(X, Y, kernel)
    close([value, jmmd.mmd2(X, Y, kernel)], expected(weights), 1e-4)
    close(weights_of(slope.params), oracle.gradient(expected, weights), 1e-3, 1e-6)
    found = jmmd.optimize_kernel(X, Y, kernel, num_steps=20)
    assert jax.tree.structure(found.kernel) == jax.tree.structure(kernel)
    assert found.power_proxy > found.history.power_proxy[0, 0] + 0.1


def test_kernels_survive_their_frameworks_own_saving(tmp_path):
    kernel = in_equinox()[0] / 3 + in_linen()[0] * KERNELS["ard"][0] + 0.1
    blank = jax.tree.map(lambda leaf: 0 * leaf, kernel)
    same_trees(flax.serialization.from_bytes(blank, flax.serialization.to_bytes(kernel)), kernel)
    eqx.tree_serialise_leaves(tmp_path / "eqx", kernel)
    same_trees(eqx.tree_deserialise_leaves(tmp_path / "eqx", blank), kernel)
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "orbax", {"kernel": kernel})
        saver.wait_until_finished()
        same_trees(saver.restore(tmp_path / "orbax", {"kernel": blank}), kernel)
    same_trees(pickle.loads(pickle.dumps(KERNELS["deep"][0] + 1)), KERNELS["deep"][0] + 1)


def test_the_kernel_of_liu_and_others_on_images():
    kernel, gram = KERNELS["deep"]
    x, y = X.reshape(-1, 2, 3, 1), Y.reshape(-1, 2, 3, 1)

    def whole(a, b):
        return (0.9 * gram(a, b) + 0.1) * oracle.rbf(2)(a, b) / 3

    kernel = (0.9 * kernel + 0.1) * RBF / 3
    close(kernel(x, y), whole(X, Y), 1e-4)
    close(
        [jmmd.mmd2(x, y, kernel), jmmd.Reference(y, kernel).mmd2(x)], oracle.mmd2(X, Y, whole), 1e-4
    )


def labelled(weights, rows):
    assert rows["label"].dtype == np.int32 and rows["image"].shape[1:] == (2, 3)
    return layer(weights, rows["image"]) + jax.numpy.arange(3.0)[rows["label"], None]


def test_rows_that_are_dicts():
    x, y = ({"image": v.reshape(-1, 2, 3), "label": np.arange(len(v)) % 3} for v in (X, Y))
    kernel = jmmd.Deep(labelled, PROJECTION, RBF)
    a, b = (np.tanh(v @ PROJECTION) + np.arange(len(v))[:, None] % 3 for v in (X, Y))
    found = jax.jit(jmmd.mmd2)(jmmd.Sample(x, mask=np.arange(40) < 30), y, kernel)
    close(found, oracle.mmd2(a[:30], b, oracle.rbf(2)), 1e-4)
    state, info = jmmd.Tuner().update(jmmd.Tuner().init(kernel), x, y)
    close(info.power_proxy, jmmd.power_proxy(a, b, RBF), 1e-3)
    assert state.kernel.apply_fn is labelled and state.kernel.kernel.sigma != 2
    with pytest.raises(TypeError, match="only Deep and Custom"):
        jmmd.mmd2(x, y, RBF)
    with pytest.raises(ValueError, match="same keys"):
        jmmd.mmd2(x, {"image": y["image"], "class": y["label"]}, kernel)
    with pytest.raises(ValueError, match="one entry per row"):
        jmmd.mmd2(x, y | {"label": x["label"]}, kernel)


@pytest.mark.parametrize("other", [[0.5, 2.5], [300, -2]])
def test_an_entry_may_have_another_type_in_each_sample(other):
    kernel = jmmd.Deep(lambda _, rows: rows["size"], None, jmmd.Energy())
    x, y = {"size": np.uint8([0, 1, 2])}, {"size": np.array(other)}
    close(jmmd.mmd2(x, y, kernel), oracle.mmd2([0, 1, 2], other, oracle.energy))


def test_a_network_with_two_outputs_is_told_to_pick_one():
    kernel = jmmd.Deep(lambda _, rows: (rows, rows[:, :1]), None, jmmd.RBF(1.0))
    with pytest.raises(ValueError, match="pick that one out"):
        jmmd.mmd2(np.eye(3), np.eye(3), kernel)
