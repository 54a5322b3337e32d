"""Which back end serves each function."""

import functools

import jax
import numpy as np
import pytest
from calls import CALLS, FAST
from cases import KERNELS, KEY, normals

import jmmd
from jmmd import _native
from jmmd._cli import main

native_only = pytest.mark.skipif(
    not _native.width() or jax.default_backend() != "cpu", reason="needs native code on a CPU"
)
# "pairs" is native code where that is in use, and otherwise tiles.
SERVED = {
    "mmd": "pairs.mmd2",
    "mean_embedding": "features.apply",
    "witness": "pairs.apply",
    "power_proxy": "pairs.moments",
    "mmd2_with_stderr": "features.moments",
    "pairwise_mmd2": "pairs.table",
    "stratified_mmd2": "pairs.within_strata",
    "reference": "pairs.mean",
    "k_sample_test": "pairs.table",
    "block_mmd2": "tiles.mmd2 tiles.mean",
    "intervals": "pairs.moments tiles.matrix",
    "effect_size": "tiles.against",
    "median_heuristic": "",
    "optimize_bandwidth": "pairs.moments",
    "optimize_kernel": "pairs.moments",
    "tuner": "pairs.moments",
    "permutation_test": "pairs.tables",
    "tuned_test": "pairs.moments pairs.tables",
    "aggregated_test": "pairs.tables features.tables",
    "fuse_test": "pairs.tables",
    "two_sample_test": "pairs.tables",
    "cross_test": "pairs.apply",
    "relative_test": "pairs.moments",
    "evaluate": "pairs.moments",
    "kid_cmmd": "pairs.mmd2",
    "kid_subsets": "pairs.mmd2",
    "hsic": "pairs.products",
    "independence_test": "tiles.matrix",
    "normal": "pairs.mean",
    "ksd2": "tiles.mean",
    "fit_test": "tiles.table",
    "balance": "pairs.apply pairs.mmd2",
    "nystrom": "features.mmd2 features.mean",
}


def traced(function, *shapes):
    """Choosing needs no compilation. A shape that no other test has makes sure of a new trace."""
    jax.eval_shape(function, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))


@pytest.mark.parametrize("backend", [pytest.param("auto", marks=native_only), "jax"])
@pytest.mark.parametrize("name", CALLS)
def test_each_function(name, backend, served):
    engine = jmmd.Engine(backend=backend)
    traced(lambda x, y: CALLS[name](x, y, engine=engine), (113, 6), (109, 6))
    expected = set(SERVED[name].replace("pairs", "tiles" if backend == "jax" else "native").split())
    if backend == "jax" and name in ("mmd", "balance"):
        expected.add("tiles.mean")
    if name.startswith("kid"):  # a traced polynomial keeps tiles ready for rows far from zero
        expected |= {"tiles.mmd2", "tiles.mean"}
    if name == "tuned_test":
        served -= {"native.mmd2", "tiles.mmd2", "tiles.mean"}  # for the rows that were held out
    assert served - {"native.against"} == expected


@native_only
def test_blocks_that_fill_a_vector_are_native(served):
    blocks = functools.partial(jmmd.block_mmd2, KEY, kernel=jmmd.RBF(1.0), block_size=8)
    traced(blocks, (113, 6), (109, 6))
    assert served == {"native.mmd2"}


@native_only
@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_on_concrete_rows(name, served):
    jmmd.mmd2(*normals(), KERNELS[name][0])
    back_end = {"linear": "features", "algebra": "tiles", "own": "tiles"}.get(name, "native")
    assert {entry.split(".")[0] for entry in served} == {back_end}


@native_only
@pytest.mark.parametrize(
    ("kernel", "rows", "columns", "options", "expected"),
    [
        (jmmd.Laplace(1.0), 2**15 - 1, 1, {}, "native"),
        (jmmd.Laplace(1.0), 2**15, 1, {}, "sorted"),
        (jmmd.Laplace(1.0), 2**15, 2, {}, "native"),
        (jmmd.Laplace(1.0), 2**15, 1, {"backend": "native"}, "native"),
        (jmmd.Laplace(1.0), 2**11, 1, {"backend": "jax"}, "sorted"),
        (jmmd.RBF(1.0), 2**15 - 1, 2, {}, "native"),
        (jmmd.RBF(1.0), 2**15, 2, {}, "waves native"),  # which is the way back
        (jmmd.RBF(1.0), 2**11, 2, {"backend": "jax"}, "waves tiles"),
        (jmmd.RBF(1.0), 2**15, 4, {}, "native"),
        (jmmd.RBF(1.0), 51, 4, {"tile_size": 8}, "tiles"),
        (FAST + jmmd.RBF(1.0), 51, 6, {}, "tiles"),
    ],
)
def test_by_size_and_engine(kernel, rows, columns, options, expected, served):
    engine = jmmd.Engine(**options)
    traced(lambda x, y: jmmd.mmd2(x, y, kernel, engine=engine), *[(rows, columns)] * 2)
    assert {entry.split(".")[0] for entry in served} == set(expected.split())


@native_only
def test_a_step_is_one_custom_call_and_no_loop():
    step = jax.jit(jax.value_and_grad(jmmd.mmd2, (0, 2)))
    text = step.lower(*normals(300, 300), jmmd.RBF(2.0) + jmmd.IMQ(1.0)).as_text()
    assert text.count("custom_call @jmmd_sum") == 1
    assert "stablehlo.while" not in text and "dot_general" not in text


@pytest.mark.parametrize("built", [False, True])
def test_without_native_code_tiles_serve_and_the_version_says_so(
    built, served, monkeypatch, capsys
):
    monkeypatch.setattr(_native, "widths", lambda: ("baseline",) * built)
    monkeypatch.setenv("JMMD_NATIVE", "off" * built)
    jmmd.mmd2(*normals(), jmmd.RBF(2.0))
    assert served == {"tiles.mmd2", "tiles.mean"}
    with pytest.raises(ValueError, match=r"cannot run.*C\+\+17 compiler"):
        jmmd.mmd2(*normals(), jmmd.RBF(2.0), engine=jmmd.Engine(backend="native"))
    with pytest.raises(SystemExit):
        main(["--version"])
    reason = "turned off" if built else "not built"
    assert (
        capsys.readouterr().out == f"jmmd {jmmd.__version__} (JAX sums; native code is {reason})\n"
    )


def test_a_build_that_the_machine_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("JMMD_NATIVE", "avx9000")
    with pytest.raises(ValueError, match="JMMD_NATIVE must be one of"):
        _native.width()
