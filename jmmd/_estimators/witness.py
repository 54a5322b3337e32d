"""Mean embeddings and their difference, as functions."""

from typing import Any

from jax import Array

from jmmd._call import Call
from jmmd._devices import Engine, total
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import rows_of
from jmmd._engine.meshes import PerRow
from jmmd._engine.replicas import Replicas, row_sums
from jmmd._estimators.normal import Normal, Spread, with_kernel
from jmmd._kernels.base import Kernel
from jmmd._samples.sample import Sample, SampleLike


def mean_embedding(
    x: SampleLike, kernel: Kernel, points: SampleLike, *, engine: Engine | None = None
) -> Array:
    """The sample's mean embedding, as a function.

        μ_x(t) = mean k(x_i, t)

    Returns:
        One value for each of `points`, and 0 for a masked one.

    Examples:
        >>> print(np.round(jmmd.mean_embedding([0, 2], jmmd.RBF(1.0), [0, 1]), 2))
        [0.57 0.61]

    References:
        Muandet and others (2017), Kernel Mean Embedding of Distributions: A Review and Beyond.
    """
    return _at_points({"x": x, "points": points}, _mean_embedding, [kernel], engine)


def witness(
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel,
    points: SampleLike,
    *,
    engine: Engine | None = None,
) -> Array:
    """The function that tells the samples apart: positive where `x` has more mass.

        f(t) = mean k(x_i, t) - mean k(y_j, t)

    It is not normalised: its mean over `x` less its mean over `y` is `mmd2`. `y` may be a
    `Normal`.

    Returns:
        One value for each of `points`, and 0 for a masked one.

    Examples:
        >>> print([f"{v:.2f}" for v in jmmd.witness([0], [2], jmmd.RBF(1.0), [0, 2])])
        ['0.86', '-0.86']

    References:
        Gretton and others (2012), A Kernel Two-Sample Test.
    """
    if isinstance(y, Normal):
        return _at_points({"x": x, "points": points}, _from_normal, with_kernel(y, kernel), engine)
    return _at_points({"x": x, "y": y, "points": points}, _witness, [kernel], engine)


def _at_points(named: dict[str, SampleLike], core: Any, kernels: list[Any], engine: Any) -> Array:
    call = Call(named, kernels, whole=["points"], signed=True)
    if call.samples[-1].weights is not None or call.samples[-1].groups is not None:
        raise ValueError(
            "points are only evaluated, so weights and groups mean nothing there; drop them."
        )
    _, heights = call.run(core, engine, per_row=True, takes_replicas=not kernels[0]._any_shape())
    return heights.first(call.rows[-1])


def _mean_embedding(
    engine: Engine, x: Sample, points: Sample, kernel: Kernel, replicas: Replicas = ()
) -> Any:
    gram = bind(engine, kernel, frame_of(engine, x, points), levelled=False)
    (values,) = row_sums(gram, rows_of(engine, x, points), replicas, [(1, 0)])
    return _per_point(values, points)


def _witness(
    engine: Engine, x: Sample, y: Sample, points: Sample, kernel: Kernel, replicas: Replicas = ()
) -> Any:
    gram = bind(engine, kernel, frame_of(engine, x, y, points))
    rows = rows_of(engine, x, y, points)
    from_x, from_y = row_sums(gram, rows, replicas, [(2, 0), (2, 1)])
    values = from_x - from_y
    for sign, sample in zip((1, -1), rows, strict=False):
        if (offsets := gram.summand.offsets(sample.data)) is not None:
            values += sign * total(engine, sample.weight * offsets)
    return _per_point(values, points)


def _from_normal(
    engine: Engine, x: Sample, points: Sample, kernel: Kernel, y: Spread, replicas: Replicas = ()
) -> Any:
    gram = bind(engine, kernel, frame := frame_of(engine, x, points))
    (from_x,) = row_sums(gram, rows_of(engine, x, points), replicas, [(1, 0)])
    return _per_point(from_x - y.embedding(kernel, frame.probe, points.points), points)


def _per_point(values: Array, points: Sample) -> tuple[None, PerRow]:
    return None, PerRow(values if points.mask is None else values * points.mask)
