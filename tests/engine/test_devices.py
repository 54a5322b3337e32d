import re

import jax
import numpy as np
import pytest
from calls import CALLS
from cases import RBF, normals
from jax.sharding import AxisType, Mesh

import jmmd

X, Y = normals(24, 17)
DEVICES = np.array(jax.devices("cpu"))
MESHES = {
    "auto": Mesh(DEVICES, ("rows",)),
    "explicit": Mesh(DEVICES.reshape(2, 2), ("other", "rows"), (AxisType.Explicit,) * 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_lowers_for_accelerators_with_the_chosen_precision_and_no_host_calls(name):
    engine = jmmd.Engine(precision="high")
    call = jax.jit(lambda x, y: jax.tree.leaves(CALLS[name](x, y, engine=engine)))
    text = jax.export.export(call, platforms=["cuda", "tpu"])(*normals(100, 100)).mlir_module()
    assert "callback" not in text and "jmmd_sum" not in text
    for line in re.findall("stablehlo.dot_general.*", text):
        # Products with a vector of ones stand for sums, and are always exact.
        assert "[HIGH, HIGH]" in line or ("HIGHEST" in line and re.search(r"[<x]1x", line))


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
