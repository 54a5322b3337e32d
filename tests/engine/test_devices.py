import functools
import re

import jax
import numpy as np
import oracle
import pytest
from calls import CALLS
from cases import RBF, close, normals
from jax.sharding import AxisType, Mesh

import jmmd

X, Y = normals(24, 17)
DEVICES = np.array(jax.devices("cpu"))
MESHES = {
    "auto": Mesh(DEVICES, ("rows",)),
    "explicit": Mesh(DEVICES.reshape(2, 2), ("other", "rows"), (AxisType.Explicit,) * 2),
}


@pytest.fixture
def accelerator(monkeypatch):
    """An engine, while jmmd takes the CPU for a GPU. Its precision keeps these traces apart."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    return jmmd.Engine(precision=jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X6)


@pytest.fixture
def fetched(monkeypatch):
    """The lengths of the float arrays that are turned into NumPy's."""
    lengths, asarray = set(), np.asarray

    def spy(array, *args, **options):
        if isinstance(array, jax.Array) and array.dtype == np.float32 and array.ndim:
            lengths.add(len(array))
        return asarray(array, *args, **options)

    monkeypatch.setattr(np, "asarray", spy)
    return lengths


@pytest.mark.parametrize("name", CALLS)
def test_lowers_for_accelerators_with_the_chosen_precision_and_no_host_calls(name, accelerator):
    call = jax.jit(lambda x, y: jax.tree.leaves(CALLS[name](x, y, engine=accelerator)))
    text = jax.export.export(call, platforms=["cuda", "tpu"])(*normals(100, 100)).mlir_module()
    assert "callback" not in text and "jmmd_sum" not in text
    for line in re.findall("stablehlo.dot_general.*", text):
        # Products with a vector of ones stand for sums, and are always exact.
        exact = "HIGHEST" in line and re.search(r"[<x]1x", line)
        assert "num_primitive_operations = 6" in line or exact


def test_rows_stay_on_an_accelerator_and_lengths_share_a_program(accelerator, fetched, served):
    x, y = normals(1100, 1050, 2)
    rows = jax.device_put((x, y, y[:1030]))
    found = [jmmd.witness(rows[0], rows[1], jmmd.Energy(), rows[1], engine=accelerator)]
    assert served == {"pairs.row_sums"}
    served.clear()
    found.append(jmmd.witness(rows[0], rows[2], jmmd.Energy(), rows[2], engine=accelerator))
    assert not served and max(fetched) < 1000
    for heights, own in zip(found, (y, y[:1030]), strict=True):
        close(heights, oracle.energy(own, x).mean(1) - oracle.energy(own, own).mean(1), atol=1e-5)


def test_hard_rows_on_an_accelerator_get_their_digits_or_their_error(accelerator):
    x, y = X.copy(), Y.copy()
    x[:2, 0] = y[:2, 0] = -99999999
    found = jmmd.mmd2(*jax.device_put((x, y)), jmmd.Energy(), engine=accelerator)
    close(found, oracle.mmd2(x, y, oracle.energy), 1e-3)
    apart = (jmmd.Sample(rows, strata=np.full(len(rows), i)) for i, rows in enumerate((X, Y)))
    with pytest.raises(ValueError, match="No stratum"):
        jmmd.stratified_mmd2(*apart, RBF, engine=accelerator)


def test_an_accelerator_scores_a_stack_at_once(accelerator, fetched):
    stack = np.stack([Y, Y + 1, Y * 2])
    # XLA cannot run a preset on a CPU's small batched products.
    found = jmmd.evaluate(X, jax.device_put(stack), RBF, engine=jmmd.Engine(precision="float32"))
    assert len(Y) not in fetched
    close(found.value, [oracle.mmd2(X, y, oracle.rbf(2), True) for y in stack], 1e-4)


def test_a_gram_matrix_on_an_accelerator_has_no_padding(accelerator):
    close(RBF(jax.device_put(X), Y), oracle.rbf(2)(X, Y))


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (ValueError, "tile_size", lambda: jmmd.Engine(0)),
        (ValueError, "precision", lambda: jmmd.Engine(precision="best")),
        (ValueError, "axis_name", lambda: jmmd.Engine(mesh=MESHES["explicit"])),
        (ValueError, "each axis once", lambda: jmmd.Engine(axis_name=("rows", "rows"))),
        (ValueError, "arguments", lambda: jmmd.Engine(axis_name="rows", replicated="real")),
        (ValueError, "axis_name", lambda: jmmd.Engine(axis_name="rows", replicated={"y": "data"})),
        (TypeError, "engine", lambda: jmmd.mmd2(X, Y, RBF, engine=512)),
        (
            MemoryError,
            "tile_size",
            lambda: jax.jit(functools.partial(jmmd.kid, engine=jmmd.Engine(10**5))).lower(
                *np.ones((2, 10**5))
            ),
        ),
    ],
)
def test_bad_engines(error, words, call):
    with pytest.raises(error, match=words):
        call()
