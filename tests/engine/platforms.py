"""Each way to run the operations, as a fixture can choose it on any machine.

On a machine with an NVIDIA GPU the Triton kernels run there, and otherwise in Triton's interpreter.
"""

import functools
import os
import threading

import jax
import numpy as np
import pytest

import jmmd
from jmmd import _native
from jmmd._engine.ops import gpu, launching, primitive, survey, xla

ON_GPU = jax.default_backend() == "gpu"
if not ON_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")

LOCK = threading.Lock()  # the interpreter has one global state, and devices call it at once

# "large" lowers the thresholds, so that a few rows take the paths of many.
XLA = ["xla", "xla large", "xla for accelerators", "xla for accelerators, large"]
TRITON = ["triton", "triton large"]
NATIVE = [] if ON_GPU else list(_native.usable_builds())


def choose(platform, monkeypatch):
    """The engine with which newly lowered programs run on this platform."""
    if "large" in platform:
        lower_thresholds(monkeypatch)
    if platform in XLA:
        for name in ("forward", "backward") if "accelerators" in platform else ():
            monkeypatch.setattr(xla, name, functools.partial(off_the_cpu, getattr(xla, name)))
        return jmmd.Engine(backend="jax", tile_size=48 if "large" in platform else None)
    if platform in NATIVE:
        monkeypatch.setenv("JMMD_NATIVE", platform)
    elif not ON_GPU:
        pytest.importorskip("triton")
        monkeypatch.setitem(primitive.FUSED, "cpu", gpu)
        monkeypatch.setattr(launching, "launch", interpreted)
    return jmmd.Engine(backend="native")


def lower_thresholds(monkeypatch):
    monkeypatch.setattr(survey, "FEW_DIFFERENCES", 0)
    monkeypatch.setattr(xla, "_FEW_COLUMNS", 3)
    monkeypatch.setattr(xla, "_SMALL_ON_CPU", 0)


def off_the_cpu(function, spec, arrays, on_cpu):
    return function(spec, arrays, on_cpu=False)


def interpreted(inputs, types, grid, constants):
    """`launching.launch`, in Triton's interpreter. Results start as NaN."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    from jmmd._engine.ops.triton_kernel import sum_over_pairs

    def pointer(array):
        kinds = {"float16": tl.float16, "float32": tl.float32, "int32": tl.int32}
        kind = tl.pointer_type(kinds[array.dtype.name])
        return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)

    def run(*inputs):
        inputs = [np.array(array, order="C") for array in inputs]
        results = [np.full(kind.shape, np.nan, kind.dtype) for kind in types]
        with LOCK, np.errstate(all="ignore"):
            sum_over_pairs[grid](*map(pointer, inputs + results), **constants)
        return results

    return jax.pure_callback(run, types, *inputs)
