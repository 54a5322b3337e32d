"""Which shortcut and which platform serve each function."""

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
    not _native.build_in_use() or jax.default_backend() != "cpu",
    reason="needs native code on a CPU",
)
SERVED = {
    "mmd": "pairs.mmd2",
    "mean_embedding": "features.row_sums",
    "witness": "pairs.row_sums",
    "power_proxy": "pairs.moments",
    "mmd2_with_stderr": "features.moments",
    "pairwise_mmd2": "pairs.table",
    "stratified_mmd2": "pairs.within_strata",
    "reference": "pairs.totals",
    "k_sample_test": "pairs.table",
    "block_mmd2": "pairs.mmd2",
    "intervals": "pairs.moments",
    "effect_size": "pairs.against",
    "median_heuristic": "",
    "optimize_bandwidth": "pairs.moments",
    "optimize_kernel": "pairs.moments",
    "tuner": "pairs.moments",
    "permutation_test": "pairs.tables",
    "tuned_test": "pairs.moments pairs.tables",
    "aggregated_test": "pairs.tables features.tables",
    "fuse_test": "pairs.tables",
    "two_sample_test": "pairs.tables",
    "cross_test": "pairs.row_sums",
    "relative_test": "pairs.moments",
    "evaluate": "pairs.moments",
    "kid_cmmd": "pairs.mmd2",
    "kid_subsets": "pairs.mmd2",
    "hsic": "pairs.dependence",
    "independence_test": "",
    "normal": "pairs.totals",
    "ksd2": "pairs.totals",
    "fit_test": "pairs.table",
    "balance": "pairs.row_sums pairs.mmd2",
    "nystrom": "features.mmd2 features.totals",
}


def traced(function, *shapes):
    """Choosing needs no compilation. A shape that no other test has makes sure of a new trace."""
    jax.eval_shape(function, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))


def lower(function, rows, columns):
    jax.jit(function).lower(*[jax.ShapeDtypeStruct((rows, columns), np.float32)] * 2)


@pytest.mark.parametrize("name", CALLS)
def test_each_function(name, served):
    traced(CALLS[name], (113, 6), (109, 6))
    held_out = {"pairs.mmd2"} if name == "tuned_test" else set()
    assert served - held_out == set(SERVED[name].split())


@native_only
@pytest.mark.parametrize(("size", "platform"), [(7, "xla"), (8, "cpu")])
def test_blocks_that_fill_a_vector_are_native(size, platform, lowered):
    lower(functools.partial(jmmd.block_mmd2, KEY, kernel=jmmd.RBF(1.0), block_size=size), 113, 6)
    assert lowered == {platform}


@native_only
@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel(name, lowered):
    lower(lambda x, y: jmmd.mmd2(x, y, KERNELS[name][0]), 23, 6)
    assert lowered == {"linear": set(), "algebra": {"xla"}, "own": {"xla"}}.get(name, {"cpu"})


@pytest.mark.parametrize("options", [{"tile_size": 8}, {"backend": "jax"}])
def test_an_engine_can_ask_for_jax_code(options, lowered):
    lower(lambda x, y: jmmd.mmd2(x, y, jmmd.RBF(1.0), engine=jmmd.Engine(**options)), 23, 2)
    assert lowered == {"xla"}


@native_only
def test_one_trace_is_lowered_for_each_platform():
    loss = jax.jit(jax.value_and_grad(lambda x, y: jmmd.mmd2(x, y, jmmd.RBF(2.0))))
    step = loss.trace(*normals(256, 256, 64))
    on_cpu, on_gpu = (step.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda"))
    assert "jmmd_sum" in on_cpu
    assert not any(word in on_gpu for word in ("jmmd_sum", "stablehlo.while", "stablehlo.case"))


@native_only
@pytest.mark.parametrize(
    ("kernel", "rows", "columns", "options", "expected"),
    [
        (jmmd.Laplace(1.0), 2**15 - 1, 1, {}, "pairs"),
        (jmmd.Laplace(1.0), 2**15, 1, {}, "sorted"),
        (jmmd.Laplace(1.0), 2**15, 2, {}, "pairs"),
        (jmmd.Laplace(1.0), 2**15, 1, {"backend": "native"}, "pairs"),
        (jmmd.Laplace(1.0), 2**11, 1, {"backend": "jax"}, "sorted"),
        (jmmd.RBF(1.0), 2**15 - 1, 2, {}, "pairs"),
        (jmmd.RBF(1.0), 2**15, 2, {}, "waves pairs"),  # which is the way back
        (jmmd.RBF(1.0), 2**11, 2, {"backend": "jax"}, "waves pairs"),
        (jmmd.RBF(1.0), 2**15, 4, {}, "pairs"),
        (FAST + jmmd.RBF(1.0), 51, 6, {}, "pairs"),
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
    built, lowered, monkeypatch, capsys
):
    monkeypatch.setattr(_native, "usable_builds", lambda: ("baseline",) * built)
    monkeypatch.setenv("JMMD_NATIVE", "off" * built)
    lower(lambda x, y: jmmd.mmd2(x, y, jmmd.RBF(2.0)), 23, 2)
    assert lowered == {"xla"}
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
        _native.build_in_use()
