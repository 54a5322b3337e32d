"""Mean embeddings and their difference, as functions."""

from collections.abc import Sequence

from jax import Array

from jmmd._call import Call
from jmmd._call.programs import Core
from jmmd._devices import Engine, total
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import rows_of
from jmmd._engine.meshes import PerRow
from jmmd._engine.replicas import Replicas, row_sums_with_replicas
from jmmd._estimators.normal import Normal, NormalAsKernel, kernels_for_normal
from jmmd._formulas.interface import AbstractKernel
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
        return _at_points(
            {"x": x, "points": points}, _from_normal, kernels_for_normal(y, kernel), engine
        )
    return _at_points({"x": x, "y": y, "points": points}, _witness, [kernel], engine)


def _at_points(
    samples: dict[str, SampleLike],
    core: Core,
    kernels: Sequence[AbstractKernel],
    engine: Engine | None,
) -> Array:
    call = Call(samples, kernels, whole=["points"], signed=True)
    if call.samples[-1].weights is not None or call.samples[-1].groups is not None:
        raise ValueError(
            "points are only evaluated, so weights and groups mean nothing there; drop them."
        )
    _, heights = call.run(core, engine, per_row=True, takes_replicas=not kernels[0]._any_shape())
    return heights.first(call.rows[-1])


def _mean_embedding(
    engine: Engine, x: Sample, points: Sample, kernel: Kernel, replicas: Replicas = ()
) -> tuple[None, PerRow]:
    gram = bind(engine, kernel, frame_of(engine, x, points), levelled=False)
    (values,) = row_sums_with_replicas(gram, rows_of(engine, x, points), replicas, [(1, 0)])
    return _per_point(values, points)


def _witness(
    engine: Engine, x: Sample, y: Sample, points: Sample, kernel: Kernel, replicas: Replicas = ()
) -> tuple[None, PerRow]:
    gram = bind(engine, kernel, frame_of(engine, x, y, points))
    rows = rows_of(engine, x, y, points)
    from_x, from_y = row_sums_with_replicas(gram, rows, replicas, [(2, 0), (2, 1)])
    values = from_x - from_y
    for sign, sample in zip((1, -1), rows, strict=False):
        if (offsets := gram.summand.offsets(sample.data)) is not None:
            values += sign * total(engine, sample.weight * offsets)
    return _per_point(values, points)


def _from_normal(
    engine: Engine,
    x: Sample,
    points: Sample,
    kernel: Kernel,
    y: NormalAsKernel,
    replicas: Replicas = (),
) -> tuple[None, PerRow]:
    frame = frame_of(engine, x, points)
    gram = bind(engine, kernel, frame)
    (from_x,) = row_sums_with_replicas(gram, rows_of(engine, x, points), replicas, [(1, 0)])
    return _per_point(from_x - y.embedding(kernel, frame.probe, points.points), points)


def _per_point(values: Array, points: Sample) -> tuple[None, PerRow]:
    return None, PerRow(values if points.mask is None else values * points.mask)
