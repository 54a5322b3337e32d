"""The whole Gram matrix, which `Kernel.__call__` gives."""

from jax import Array

from jmmd._call import Call
from jmmd._checks import MAX_ARRAY_BYTES
from jmmd._devices import Engine
from jmmd._engine.choose import bind, frame_of
from jmmd._formulas.interface import AbstractKernel
from jmmd._samples.sample import Sample, SampleLike
from jmmd._samples.validate import is_plain


def gram_matrix(kernel: AbstractKernel, x: SampleLike, y: SampleLike) -> Array:
    call = Call({"x": x, "y": y}, [kernel], whole=("x", "y"))
    if not all(map(is_plain, call.samples)):
        raise ValueError("A Gram matrix has no use for masks, weights or groups; pass the points.")
    m, n = call.rows
    if 4 * m * n > MAX_ARRAY_BYTES:
        raise MemoryError(
            f"A {m} x {n} Gram matrix is past the limit of 8 GiB. "
            "The estimators never build it, and take linear time with random_features."
        )
    return call.run(between, None)


def between(engine: Engine, x: Sample, y: Sample, kernel: AbstractKernel) -> Array:
    return bind(engine, kernel, frame_of(engine, x, y), levelled=False).summand.matrix(
        x.points, y.points
    )
