import contextlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import KEY, RBF, close, normals, padded, same_trees, with_slow
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jmmd

X, Y = normals(24, 17)
DEVICES = np.array(jax.devices("cpu"))
MESHES = {
    "auto": Mesh(DEVICES, ("rows",)),
    "explicit": Mesh(DEVICES.reshape(2, 2), ("other", "rows"), (AxisType.Explicit,) * 2),
}
FAST = jmmd.random_features(KEY, RBF, dim=6, num_features=16)
FEW = {"num_permutations": 19}
CALLS = {
    "mmd": lambda x, y, **e: jax.value_and_grad(jmmd.mmd, (0, 2))(x, y, RBF, **e),
    "mean_embedding": lambda x, y, **e: jmmd.mean_embedding(x, FAST, y, **e),
    "witness": lambda x, y, **e: jmmd.witness(x, y, RBF, y, **e),
    "power_proxy": lambda x, y, **e: jmmd.power_proxy(x, y, RBF, **e),
    "mmd2_with_stderr": lambda x, y, **e: jmmd.mmd2_with_stderr(x, y, FAST, **e),
    "block_mmd2": lambda x, y, **e: jmmd.block_mmd2(KEY, x, y, RBF, block_size=3, **e),
    "median_heuristic": jmmd.median_heuristic,
    "optimize_bandwidth": lambda x, y, **e: jmmd.optimize_bandwidth(x, y, num_steps=2, **e),
    "optimize_kernel": lambda x, y, **e: jmmd.optimize_kernel(
        x, y, RBF, num_steps=3, batch_size=10, key=KEY, **e
    ),
    "permutation_test": lambda x, y, **e: jmmd.permutation_test(KEY, x, y, **FEW, **e),
    "tuned_test": lambda x, y, **e: jmmd.tuned_test(KEY, x, y, num_steps=2, **FEW, **e),
    "aggregated_test": lambda x, y, **e: jmmd.aggregated_test(KEY, x, y, [RBF, FAST], **FEW, **e),
    "fuse_test": lambda x, y, **e: jmmd.fuse_test(KEY, x, y, **FEW, **e),
    "two_sample_test": lambda x, y, **e: jmmd.two_sample_test(KEY, x, y, **FEW, **e),
    "cross_test": lambda x, y, **e: jmmd.cross_test(KEY, x, y, **e),
    "relative_test": lambda x, y, **e: jmmd.relative_test(x, y, y * 2, **e),
    "evaluate": lambda x, y, **e: jmmd.evaluate(x, [y, y + 1], **e),
    "kid_cmmd": lambda x, y, **e: (jmmd.kid(x, y, **e), jmmd.cmmd(x, y, **e)),
    "kid_subsets": lambda x, y, **e: jmmd.kid_subsets(KEY, x, y, num_subsets=3, subset_size=9, **e),
    "nystrom": lambda x, y, **e: jmmd.mmd2(x, y, jmmd.nystrom(RBF, y[:4]), **e),
}


def temporary_bytes(function, rows, d):
    shape = jax.ShapeDtypeStruct((rows, d), jnp.float32)
    return jax.jit(function).lower(shape, shape).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("estimator", [jmmd.mmd2, jmmd.power_proxy])
def test_gradients_take_linear_memory(estimator):
    slope = jax.grad(estimator, (0, 2))
    assert temporary_bytes(lambda x, y: slope(x, y, RBF), 200_000, 64) < 2**30


def test_linear_time_tests_hold_neither_all_features_nor_all_labels():
    kernel = jmmd.random_features(KEY, RBF, dim=2, num_features=256)
    used = temporary_bytes(lambda x, y: jmmd.permutation_test(KEY, x, y, kernel), 10**6, 2)
    assert used < 2 * 10**6 * 100


@pytest.mark.parametrize("name", CALLS)
def test_lowers_for_accelerators_with_the_chosen_precision_and_no_host_calls(name):
    call = jax.jit(lambda x, y: jax.tree.leaves(CALLS[name](x, y, engine=jmmd.Engine(64, "high"))))
    text = jax.export.export(call, platforms=["cuda", "tpu"])(*normals(100, 100)).mlir_module()
    assert "callback" not in text
    for line in re.findall("stablehlo.dot_general.*", text):
        # Products with a vector of ones stand for sums, and are always exact.
        assert "[HIGH, HIGH]" in line or ("HIGHEST" in line and re.search(r"[<x]1x", line))


@pytest.mark.parametrize(
    "name",
    with_slow(
        ["witness", "block_mmd2", "kid_subsets"],
        ["optimize_kernel", "tuned_test", "two_sample_test", "cross_test", "evaluate"],
    ),
)
def test_a_mesh_gives_one_devices_result(name):
    x, y = normals(103, 101, 2)
    kernel_rows = padded(x), y
    found = CALLS[name](*kernel_rows, engine=jmmd.Engine(mesh=MESHES["auto"]))
    # Its scores are logs of near-tied ranks. A p-value would move by at least 0.05.
    same_trees(found, CALLS[name](x, y), atol=1e-2 if name == "two_sample_test" else 1e-4)


@pytest.mark.parametrize(
    ("kind", "context", "sharded"),
    [("auto", False, True), ("explicit", False, True), ("explicit", True, False)],
)
def test_gradients_on_any_mesh(kind, context, sharded):
    mesh = MESHES[kind]
    x = X + np.where(np.arange(24) < 6, 1e3, 0)[:, None].astype(np.float32)  # one device's branch
    rows = jax.device_put(x, NamedSharding(mesh, P("rows"))) if sharded else x
    engine = jmmd.Engine(5, mesh=mesh, axis_name="rows")
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        slopes = jax.grad(jmmd.mmd2, (0, 2))(rows, Y, RBF, engine=engine)
        witness = jmmd.witness(rows, Y, RBF, Y, engine=engine)
    close(slopes[0], oracle.gradient(lambda x: oracle.mmd2(x, Y, oracle.rbf(2)), x), 1e-3)
    close(slopes[1].sigma, oracle.gradient(lambda s: oracle.mmd2(x, Y, oracle.rbf(s)), 2.0), 1e-3)
    close(witness, oracle.rbf(2)(Y, x).mean(1) - oracle.rbf(2)(Y, Y).mean(1), atol=1e-6)


def test_sharded_rows_are_never_gathered():
    mesh = MESHES["auto"]
    rows = jax.ShapeDtypeStruct((4000, 2), jnp.float32, sharding=NamedSharding(mesh, P("rows")))

    def run(x, y):
        engine = jmmd.Engine(mesh=mesh)
        return CALLS["mmd"](x, y, engine=engine), CALLS["permutation_test"](x, y, engine=engine)

    text = jax.jit(run).lower(rows, rows).compile().as_text()
    assert "collective-permute" in text and not re.search(r"f32\[[48]000,2\]\{", text)


def test_gradients_by_autodiff_keep_no_other_devices_rows():
    mesh = MESHES["auto"]
    rows = jax.ShapeDtypeStruct((400, 7), jnp.float32, sharding=NamedSharding(mesh, P("rows")))

    def height(x, y):
        return jmmd.mean_embedding(x, RBF, y, engine=jmmd.Engine(mesh=mesh)).sum()

    slopes = jax.jit(jax.grad(height, (0, 1)))
    assert not re.search(r"f32\[(400|4,100),7\]\{", slopes.lower(rows, rows).compile().as_text())
    x, y = normals(400, 400, 7)
    same_trees(
        slopes(x, y), jax.grad(lambda x, y: RBF(x, y).mean(0).sum(), (0, 1))(x, y), atol=1e-5
    )


def test_joins_the_callers_shard_map():
    def step(shift, x, y):
        engine = jmmd.Engine(axis_name="rows")
        return jax.value_and_grad(lambda s: jmmd.mmd2(x + s, y, RBF, engine=engine))(shift)

    specs = P(), P("rows"), P("rows")
    run = jax.jit(jax.shard_map(step, mesh=MESHES["auto"], in_specs=specs, out_specs=P()))

    def expected(shift):
        return oracle.mmd2(X + shift, Y[:16], oracle.rbf(2))

    close(run(0.0, X, Y[:16]), [expected(0.0), oracle.gradient(expected, 0.0)], 1e-4)


def test_two_processes_on_loopback():
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c"]
    up = "ip link set lo up"
    if not shutil.which("unshare") or subprocess.run([*isolated, up], check=False).returncode:
        pytest.skip("needs a network namespace, which keeps the processes on loopback")
    both = f'{up} && {{ "$0" "$1" 1 & "$0" "$1" 0 && wait $!; }}'
    worker = Path(__file__).with_name("distributed_worker.py")
    done = subprocess.run(
        [*isolated, both, sys.executable, worker], capture_output=True, text=True, timeout=300
    )
    assert done.stdout.count("agrees") == 2, done.stderr


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (ValueError, "tile_size", lambda: jmmd.Engine(0)),
        (ValueError, "precision", lambda: jmmd.Engine(precision="best")),
        (ValueError, "axis_name", lambda: jmmd.Engine(mesh=MESHES["explicit"])),
        (TypeError, "engine", lambda: jmmd.mmd2(X, Y, RBF, engine=512)),
        (
            MemoryError,
            "tile_size",
            lambda: jmmd.kid(*np.ones((2, 10**5)), engine=jmmd.Engine(10**5)),
        ),
    ],
)
def test_bad_engines(error, words, call):
    with pytest.raises(error, match=words):
        call()
