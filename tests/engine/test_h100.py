"""Programs for a GPU compile, and are straight. `.ci/release` sets up what these tests need."""

import os

import h100
import jax
import numpy as np
import platforms
import pytest
from test_conformance import CASES, by_platform, drawn

import jmmd

pytestmark = [
    pytest.mark.optimised,
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "0", reason="needs Triton's compiler"),
]


@pytest.mark.parametrize("name", h100.CALLS)
def test_launches_loops_and_conditionals(name):
    program = h100.CALLS[name].compiled()
    assert np.less_equal(h100.counts(program), h100.CALLS[name].most).all(), h100.counts(program)
    assert program.memory_analysis().temp_size_in_bytes < 2**31


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", [name for name in CASES if "product" not in name])
def test_each_kernel_of_the_conformance_suite(name, large, monkeypatch):
    case, engine = CASES[name], jmmd.Engine(backend="native")
    if case.rows in ("within", "past", "far") and not case.per_feature:
        pytest.skip("another case has the same kernel")
    if large:
        platforms.lower_thresholds(monkeypatch)
    values, labels = drawn(case, np.random.default_rng(0))

    def summed(values):
        return sum(result.sum() for result in by_platform(case, engine, labels, values))

    def both(values):
        return summed(values), None if case.moving == "none" else jax.grad(summed)(values)

    assert "triton_kernel_call" in h100.compiled(both, values).as_text()
