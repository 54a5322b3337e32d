import contextlib
import os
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
from calls import CALLS
from cases import RBF, close, normals, padded, same_trees, with_slow
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jmmd

X, Y = normals(24, 17)
DEVICES = np.array(jax.devices("cpu"))
MESHES = {
    "auto": Mesh(DEVICES, ("rows",)),
    "explicit": Mesh(DEVICES.reshape(2, 2), ("other", "rows"), (AxisType.Explicit,) * 2),
}


@pytest.mark.parametrize(
    "name",
    with_slow(
        ["witness", "tuner", "block_mmd2", "kid_subsets"],
        ["optimize_kernel", "tuned_test", "two_sample_test", "cross_test", "evaluate"],
    ),
)
def test_a_mesh_gives_one_devices_result(name):
    x, y = normals(103, 101, 2)
    kernel_rows = padded(x), y
    found = CALLS[name](*kernel_rows, engine=jmmd.Engine(mesh=MESHES["auto"]))
    # Its scores are logs of near-tied ranks. A p-value would move by at least 0.05.
    same_trees(found, CALLS[name](x, y), atol=1e-2 if name == "two_sample_test" else 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["aggregated_test", "mmd2_with_stderr", "k_sample_test"])
def test_designs_on_a_mesh_with_masks(name):
    def labelled(sample, first):
        units = first + (np.cumsum(sample.mask) - 1) // 2
        strata = units % 2 if name == "aggregated_test" else None
        return jmmd.Sample(sample.points, mask=sample.mask, groups=units, strata=strata)

    x, y = labelled(padded(X), 0), labelled(padded(Y), 8)
    found = CALLS[name](x, y, engine=jmmd.Engine(mesh=MESHES["auto"]))
    same_trees(found, CALLS[name](x, y), atol=1e-4)


@pytest.mark.parametrize("tile_size", [5, None])  # tiles, and native code
@pytest.mark.parametrize(
    ("kind", "context", "sharded"),
    [("auto", False, True), ("explicit", False, True), ("explicit", True, False)],
)
def test_gradients_on_any_mesh(kind, context, sharded, tile_size):
    mesh = MESHES[kind]
    x = X + np.where(np.arange(24) < 6, 1e3, 0)[:, None].astype(np.float32)  # one device's branch
    rows = jax.device_put(x, NamedSharding(mesh, P("rows"))) if sharded else x
    engine = jmmd.Engine(tile_size, mesh=mesh, axis_name="rows")
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        slopes = jax.grad(jmmd.mmd2, (0, 2))(rows, Y, RBF, engine=engine)
        witness = jmmd.witness(rows, Y, RBF, Y, engine=engine)
    close(slopes[0], oracle.gradient(lambda x: oracle.mmd2(x, Y, oracle.rbf(2)), x), 1e-3)
    close(slopes[1].sigma, oracle.gradient(lambda s: oracle.mmd2(x, Y, oracle.rbf(s)), 2.0), 1e-3)
    close(witness, oracle.rbf(2)(Y, x).mean(1) - oracle.rbf(2)(Y, Y).mean(1), atol=1e-6)


@pytest.mark.parametrize("kinds", [(AxisType.Explicit,) * 2, (AxisType.Auto, AxisType.Explicit)])
def test_rows_on_two_axes(kinds):
    mesh = Mesh(DEVICES.reshape(2, 2), ("data", "fsdp"), kinds)
    found = jmmd.witness(X, Y, RBF, Y, engine=jmmd.Engine(mesh=mesh, axis_name=("fsdp", "data")))
    close(found, oracle.rbf(2)(Y, X).mean(1) - oracle.rbf(2)(Y, Y).mean(1), atol=1e-6)


def test_an_odd_ring_and_its_lowering_for_accelerators():
    engine = jmmd.Engine(mesh=Mesh(DEVICES[:3], ("rows",)))
    step = jax.jit(
        jax.value_and_grad(lambda x, e: jmmd.mmd2_with_stderr(x, Y, RBF, engine=e).stderr)
    )
    same_trees(step(X, engine), step(X, jmmd.Engine(backend="jax")))
    assert "jmmd_sum" not in jax.export.export(step, platforms=["cuda"])(X, engine).mlir_module()


@pytest.mark.parametrize("backend", ["auto", "jax"])
@pytest.mark.parametrize("kind", MESHES)
def test_vmap_over_a_sharded_batch_gathers_nothing(kind, backend):
    xs, engine = np.stack([X + i for i in range(4)]), jmmd.Engine(backend=backend)
    batch = jax.device_put(xs, NamedSharding(MESHES[kind], P("rows")))
    step = jax.value_and_grad(lambda x: jmmd.mmd2(x, Y, RBF, engine=engine))
    with jax.set_mesh(MESHES[kind]):
        program = jax.jit(jax.vmap(step)).lower(batch).compile()
        values, gradients = program(batch)
    assert "all-gather" not in program.as_text()
    close(values, [oracle.mmd2(x, Y, oracle.rbf(2)) for x in xs])
    right = oracle.gradient(lambda x: oracle.mmd2(x, Y, oracle.rbf(2)), xs[3])
    close(np.asarray(gradients)[3], right, 1e-3, 1e-6)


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


@pytest.mark.slow
def test_two_processes_on_loopback():
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c"]
    up = "ip link set lo up"
    if not shutil.which("unshare") or subprocess.run([*isolated, up], check=False).returncode:
        pytest.skip("needs a network namespace, which keeps the processes on loopback")
    both = f'{up} && {{ "$0" "$1" 1 & "$0" "$1" 0 && wait $!; }}'
    worker = Path(__file__).with_name("distributed_worker.py")
    env = os.environ | {"PYTHONPATH": str(worker.parents[1])}
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    done = subprocess.run(
        [*isolated, both, sys.executable, worker],
        capture_output=True,
        text=True,
        timeout=300,
        env=env,
    )
    assert done.stdout.count("agrees") == 2, done.stderr
