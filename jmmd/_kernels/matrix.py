"""The whole Gram matrix, which `Kernel.__call__` gives."""

from jax import Array

from jmmd._call import Call
from jmmd._checks import check_fits
from jmmd._devices import Engine
from jmmd._engine.choose import bind, frame_of
from jmmd._formulas.interface import AbstractKernel
from jmmd._samples.sample import Sample, SampleLike
from jmmd._samples.validate import is_plain


def gram_matrix(kernel: AbstractKernel, x: SampleLike, y: SampleLike) -> Array:
    """The kernel between each row of x and each row of y, from checked input."""
    call = Call({"x": x, "y": y}, [kernel], whole=("x", "y"))
    if not all(map(is_plain, call.samples)):
        raise ValueError("A Gram matrix has no use for masks, weights or groups; pass the points.")
    m, n = call.rows
    remedy = "The estimators never build it, and take linear time with random_features"
    check_fits(4.0 * m * n, f"A {m} x {n} Gram matrix", remedy)
    return call.run(between, None)


def between(engine: Engine, x: Sample, y: Sample, kernel: AbstractKernel) -> Array:
    """The core of `gram_matrix`."""
    gram = bind(engine, kernel, frame_of(engine, x, y), levelled=False)
    return gram.summand.matrix(x.points, y.points)
