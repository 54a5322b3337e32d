"""Concrete input is padded to a few shapes. That must save compilations and change nothing."""

import contextlib

import jax
import numpy as np
import oracle
import pytest
from calls import CALLS
from cases import KERNELS, KEY, close, normals, padded, same_trees

import jmmd

# The first takes a gradient, and the others have a kernel whose arrays have a width.
FIXED = {"mmd", "mean_embedding", "mmd2_with_stderr", "aggregated_test", "nystrom"}
FIXED |= {"ksd2", "fit_test"}  # Stein kernels have one too


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_compilations_are_seen():
    with compilations() as seen:
        jax.jit(lambda v: v + 1)(1.0)
    assert seen


@pytest.mark.parametrize("name", sorted(CALLS.keys() - FIXED))
def test_new_rows_and_columns_compile_nothing(name):
    CALLS[name](*normals(103, 101, 6))
    with compilations() as seen:
        CALLS[name](*normals(107, 104, 5))
        CALLS[name](padded(normals(102)[0]), normals(106)[0])
    assert not seen


@pytest.mark.parametrize("name", ["rbf", "laplace", "matern0.5", "polynomial", "energy", "algebra"])
def test_padding_changes_no_value(name):
    kernel, gram = KERNELS[name]
    gram = oracle.polynomial(3, 1 / 5, 1) if name == "polynomial" else gram
    for m, n in [(2, 3), (32, 31), (33, 2), (127, 129), (257, 40)]:
        x, y = normals(m, n, 5)
        close(jmmd.mmd2(x, y, kernel, unbiased=True), oracle.mmd2(x, y, gram, True), 1e-4, 1e-6)


def test_under_jit_shapes_are_left_alone_and_the_result_is_the_same():
    x, y = normals(131, 139, 5)
    compiled = jax.jit(jmmd.permutation_test).lower(KEY, x, y)
    assert "tensor<270x270xf32>" in compiled.as_text()
    same_trees(compiled.compile()(KEY, x, y), jmmd.permutation_test(KEY, x, y))


def test_masked_rows_do_not_choose_the_method():
    x, y = normals(50, 50, 2)
    long = jmmd.Sample(np.resize(x, (9000, 2)), mask=np.arange(9000) < 50)
    assert not jmmd.two_sample_test(KEY, long, y, num_permutations=19).linear_time
