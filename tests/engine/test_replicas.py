"""Samples that are the same on several devices, inside the caller's `shard_map` or `pmap`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from calls import CALLS
from cases import KEY, RBF, close, normals, padded, same_trees, with_slow
from jax import P
from jax.sharding import Mesh

import jmmd

X, Y = normals(24, 18)
GRAM = oracle.rbf(2)
U = oracle.mmd2(X, Y, GRAM, True)
DEVICES = np.array(jax.devices("cpu"))
LINE, GRID = Mesh(DEVICES, ("data",)), Mesh(DEVICES.reshape(2, 2), ("data", "fsdp"))
ROWS, WHOLE = P("data"), P()
ENGINE = jmmd.Engine(axis_name="data")


def mapped(function, specs=(ROWS, WHOLE), out=WHOLE, mesh=LINE, **options):
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=out, **options))


def unbiased(engine):
    return lambda x, y: jmmd.mmd2(x, y, RBF, unbiased=True, engine=engine)


@pytest.mark.parametrize(("tile_size", "devices"), [(None, 4), (4, 3)])  # native code, and tiles
def test_value_and_gradients_with_weights_and_a_mask(tile_size, devices):
    engine, y = jmmd.Engine(tile_size, axis_name="data"), padded(Y)
    x = X + np.where(np.arange(24) < 6, 1e3, 0)[:, None].astype(np.float32)  # one device's branch
    weights = np.linspace(1, 2, 23)

    def value(x, points, sigma):
        rows = jmmd.Sample(points, mask=y.mask, weights=weights)
        return jmmd.mmd2(x, rows, jmmd.RBF(sigma), unbiased=True, engine=engine)

    def expected(x=x, points=Y, sigma=2.0):
        return oracle.mmd2(x, points, oracle.rbf(sigma), True, None, weights[y.mask])

    step, mesh = jax.value_and_grad(value, (0, 1, 2)), Mesh(DEVICES[:devices], ("data",))
    specs = P("data"), P(), P()
    found, (in_x, in_y, in_sigma) = mapped(step, specs, (P(), specs), mesh)(x, y.points, 2.0)
    close(found, expected(), 1e-4)
    close(in_x, oracle.gradient(expected, x), 1e-3, 1e-6)
    close(in_y[y.mask], oracle.gradient(lambda y: expected(points=y), Y), 1e-3, 1e-6)
    close(in_sigma, oracle.gradient(lambda sigma: expected(sigma=sigma), 2.0), 1e-3)


@pytest.mark.parametrize(
    "name",
    with_slow(
        ["mmd2_with_stderr", "evaluate"],
        [
            "pairwise_mmd2",
            "kid_cmmd",
            "block_mmd2",
            "tuner",
            "two_sample_test",
            "relative_test",
            "hsic",
            "normal",
            "ksd2",
            "balance",
        ],
    ),
)
def test_one_devices_result(name):
    x, y = normals(104, 101)
    found = mapped(lambda x, y: CALLS[name](x, y, engine=ENGINE))(x, y)
    same_trees(found, CALLS[name](x, y), atol=1e-4)


def test_axis_by_axis_and_with_a_key_for_each_device():
    engine = jmmd.Engine(axis_name=("data", "fsdp"))

    def test(key, x, y, **engine):
        return jmmd.permutation_test(key, x, y, RBF, num_permutations=99, **engine)

    def run(keys, x, y):
        heights = jmmd.witness(x, y, RBF, y, engine=engine)
        return unbiased(engine)(x, y), test(keys[0], x, y, engine=engine), heights[None]

    keys, both = jax.random.split(KEY, 4), P(("data", "fsdp"))
    specs, out = (both, P("data"), P("fsdp")), (P(), P(), P("data", "fsdp"))
    value, result, heights = mapped(run, specs, out, GRID)(keys, X, Y)
    close(value, U, 1e-4)
    same_trees(result, test(keys[0], X, Y))
    close(heights, [GRAM(Y, X).mean(1) - GRAM(Y, Y).mean(1)] * 2, atol=1e-6)


def test_replicated_rows_never_go_round_the_ring():
    reference = jmmd.Reference(Y, RBF)

    def run(x, y):
        heights = jmmd.mean_embedding(x, RBF, y, engine=ENGINE)
        values = unbiased(ENGINE)(x, y), reference.mmd2(x, unbiased=True, engine=ENGINE)
        return values, heights, unbiased(ENGINE)(y, y[:9])

    program = mapped(run).lower(X, Y)
    assert set(re.findall(r"collective_permute.*: \(tensor<(\d+)x", program.as_text())) == {"6"}
    values, heights, alone = program.compile()(X, Y)
    close(values, U, 1e-4)
    close(heights, GRAM(Y, X).mean(1))
    close(alone, oracle.mmd2(Y, Y[:9], GRAM, True), 1e-4)


def test_under_pmap_copies_are_declared_or_give_nan():
    declared = jmmd.Engine(axis_name="data", replicated="y")

    def run(x, y):
        reference = jmmd.Reference(y, RBF, engine=ENGINE)
        return (
            unbiased(ENGINE)(x, y),
            unbiased(declared)(x, y),
            reference.mmd2(x, unbiased=True, engine=declared),
            reference.mmd2(x, engine=declared),
        )

    run, x = jax.pmap(run, "data"), X.reshape(4, 6, 6)
    silent, said, stored, biased = np.array(run(x, np.stack([Y] * 4)))[:, 0]
    assert np.isnan(silent) and np.isnan(stored)
    close([said, biased], [U, oracle.mmd2(X, Y, GRAM)], 1e-4)

    shards = Y + np.arange(4, dtype=np.float32)[:, None, None]
    silent, said, *_ = np.array(run(x, shards))[:, 0]
    close(silent, oracle.mmd2(X, shards.reshape(-1, 6), GRAM, True), 1e-4)
    assert np.isnan(said)

    silent, *_ = np.array(run(x, np.ones_like(shards)))[:, 0]
    close(silent, oracle.mmd2(X, np.ones((72, 6)), GRAM, True), 1e-4)


def test_gathered_rows_are_copies_though_their_type_varies():
    def run(x, y):
        whole = jax.lax.all_gather(y, "data", tiled=True)
        ways = (), "y", {"y": ()}
        return [unbiased(jmmd.Engine(axis_name="data", replicated=way))(x, whole) for way in ways]

    silent, said, repeated = mapped(run, P("data"))(X[:4], Y[:16])  # and one row a device will do
    assert np.isnan(silent)
    close(said, oracle.mmd2(X[:4], Y[:16], GRAM, True), 1e-4)
    close(repeated, oracle.mmd2(X[:4], np.tile(Y[:16], (4, 1)), GRAM, True), 1e-4)


def test_an_accumulators_rows_count_once_with_no_types():
    def run(x, y):
        total = jmmd.Accumulator(RBF, dim=6, capacity=24).update(x, y, engine=ENGINE)
        return total.estimate(engine=ENGINE).value

    found = mapped(run, P("data"), check_vma=False)(X, Y[:16])
    close(found, oracle.mmd2(X, Y[:16], GRAM, True), 1e-4)


@pytest.mark.parametrize(
    ("words", "engine", "rows"),
    [
        ("drop mesh", jmmd.Engine(mesh=LINE), 4),
        ("has the axis 'rows'", jmmd.Engine(axis_name="rows"), 4),
        ("y has 1 row", ENGINE, 1),
        ("x has 1 row", None, 4),
    ],
)
def test_errors_inside_shard_map(words, engine, rows):
    with pytest.raises(ValueError, match=words):
        mapped(unbiased(engine))(jnp.asarray(X[:4]), Y[:rows])
