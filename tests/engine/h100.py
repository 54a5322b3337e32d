"""Compiling for an H100 on a machine with no card. It needs Python 3.12 and the `triton` extra."""

import contextlib
import functools
import re
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import jmmd

DEVICE = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "core_count": 132,
    "fpus_per_core": 128,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_core": 233472,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "memory_bandwidth": 3352320000000,
    "l2_cache_size": 52428800,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84978434048,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "cuda_compute_capability": "{ major: 9 }",
}


def compiled(function, *arguments):
    """The jitted function as XLA and Triton compile it for arrays like these. Nothing runs."""
    import jax_triton

    fields = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
    config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" dnn_version_info {{ major: 9 }}'
    (card,) = topologies.get_topology_desc(
        "h100", "cuda", target_config=config, topology="1x1x1"
    ).devices
    there = jax.sharding.SingleDeviceSharding(card)
    types = jax.tree.map(
        lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=there), arguments
    )
    with contextlib.ExitStack() as stack:
        for_card = functools.partial(jax_triton.triton_call, compute_capability=90)
        stack.enter_context(mock.patch.object(jax_triton, "triton_call", for_card))
        stack.enter_context(mock.patch.object(jax, "default_backend", lambda: "gpu"))
        return jax.jit(function).lower(*types).compile()


class Counts(NamedTuple):
    """In a program's text, so a loop's body counts once, and so does each branch."""

    launches: int
    loops: int
    conditionals: int


class Call(NamedTuple):
    function: object  # of x, y and sigma
    rows: int
    columns: int
    most: Counts | None = None

    def compiled(self):
        rows = jax.ShapeDtypeStruct((self.rows, self.columns), np.float32)
        return compiled(self.function, rows, rows, np.float32(1))


def counts(program):
    text = program.as_text()
    fused = set(re.findall(r"fusion\(.*calls=(%[\w.-]+)", text))
    computations = [part for part in text.split("\n\n") if part.partition(" ")[0] not in fused]
    opcodes = re.findall(r" ([a-z-]+)\(", "".join(computations))
    kinds = ("fusion", "custom-call", "copy", "sort"), ("while",), ("conditional",)
    return Counts(*(sum(map(opcodes.count, names)) for names in kinds))


def mmd2(backend):
    return lambda x, y, sigma: jmmd.mmd2(x, y, jmmd.RBF(sigma), engine=jmmd.Engine(backend=backend))


step = jax.value_and_grad
CALLS = {
    "`mmd2` with its gradient": Call(step(mmd2("auto")), 256, 64, Counts(20, 0, 0)),
    "`hsic` with its gradient": Call(
        step(lambda x, y, s: jmmd.hsic(x, y, jmmd.RBF(s), jmmd.RBF(s))), 256, 64, Counts(30, 0, 0)
    ),
    "Large `mmd2`": Call(mmd2("auto"), 32768, 128, Counts(60, 2, 1)),
    "Large `mmd2` with its gradient": Call(step(mmd2("auto")), 32768, 128, Counts(100, 4, 2)),
    "`kid`": Call(lambda x, y, _: jmmd.kid(x, y), 50000, 2048, Counts(60, 3, 1)),
    "`optimize_bandwidth`": Call(
        lambda x, y, _: jmmd.optimize_bandwidth(x, y).kernel.sigma, 2048, 16, Counts(280, 17, 6)
    ),
    "`two_sample_test`": Call(
        lambda x, y, _: jmmd.two_sample_test(jax.random.key(0), x, y).pvalue,
        320,
        4,
        Counts(300, 18, 2),
    ),
    "Triton: `mmd2` with its gradient": Call(step(mmd2("native")), 256, 64, Counts(12, 0, 0)),
    "Triton: large `mmd2`": Call(mmd2("native"), 32768, 768, Counts(60, 1, 1)),
    "Triton: large `mmd2` with its gradient": Call(
        step(mmd2("native")), 32768, 128, Counts(80, 2, 2)
    ),
}
