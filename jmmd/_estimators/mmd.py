"""The squared MMD and its root."""

from jax import Array

from jmmd._call import Call, usable
from jmmd._devices import Engine
from jmmd._engine.blocks import MMD2, XX, XY, YY, block_weights, discrepancy, from_sums
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import rows_of
from jmmd._engine.replicas import Replicas, spare_the_ring, totals_with_replicas
from jmmd._estimators.normal import Normal, NormalAsKernel, from_normal, kernels_for_normal
from jmmd._estimators.units import block_means, pool_of
from jmmd._kernels.base import Kernel
from jmmd._numerics import nan_unless, safe_sqrt
from jmmd._samples.sample import Sample, SampleLike
from jmmd._samples.validate import Demands


def mmd2(
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel,
    *,
    unbiased: bool = False,
    engine: Engine | None = None,
) -> Array:
    """The squared Maximum Mean Discrepancy between two samples.

        MMD² = mean k(x_i, x_j) + mean k(y_i, y_j) - 2 mean k(x_i, y_j)

    Args:
        x: `(m, d)` rows, `(m,)` numbers or a `Sample`.
        y: A sample with the same features and any number of rows, or a `Normal`.
        kernel: A `Kernel`.
        unbiased: Leave i = j out of the first two means. This needs two rows a side. With
            groups it leaves out every pair within a unit, and needs two units.
        engine: How the sums are run.

    Returns:
        A scalar. It is never clipped, so the unbiased one can be negative.

    Examples:
        >>> print(f"{jmmd.mmd2([0, 1, 2], [1, 2, 4], jmmd.RBF(1.0)):.4f}")
        0.2221
        >>> print(f"{jmmd.mmd2([0, 1, 2], [1, 2, 4], jmmd.RBF(1.0), unbiased=True):.4f}")
        -0.2110

    References:
        Gretton and others (2012), A Kernel Two-Sample Test.
    """
    demands: Demands = {"min_rows": 2 if unbiased else 1, "signed": not unbiased}
    if isinstance(y, Normal):
        call = Call({"x": x}, kernels_for_normal(y, kernel), **demands)
        return call.run(from_normal, engine, checks_input=True, unbiased=bool(unbiased))
    call = Call({"x": x, "y": y}, [kernel], **demands)
    return call.run(squared_mmd, engine, **_run_options(kernel), unbiased=bool(unbiased))


def mmd(x: SampleLike, y: SampleLike, kernel: Kernel, *, engine: Engine | None = None) -> Array:
    """The Maximum Mean Discrepancy: the distance between the samples' mean embeddings.

        MMD = sup { mean f(x_i) - mean f(y_j) : |f| ≤ 1 } = sqrt(mmd2)

    Returns:
        A scalar of 0 or more. At 0 its gradient is 0.

    Examples:
        >>> print(f"{jmmd.mmd([0, 1, 2], [1, 2, 4], jmmd.RBF(1.0)):.4f}")
        0.4713

    References:
        Gretton and others (2012), A Kernel Two-Sample Test.
    """
    if isinstance(y, Normal):
        call = Call({"x": x}, kernels_for_normal(y, kernel), signed=True)
        return call.run(_mmd_from_normal, engine, checks_input=True)
    return Call({"x": x, "y": y}, [kernel], signed=True).run(_mmd, engine, **_run_options(kernel))


def _run_options(kernel: Kernel) -> dict[str, bool]:
    """Running a network on all replicated rows would cost more than the ring."""
    return {"checks_input": True, "takes_replicas": not kernel._any_shape()}


def squared_mmd(
    engine: Engine, x: Sample, y: Sample, kernel: Kernel, unbiased: bool, replicas: Replicas = ()
) -> Array:
    """The core of `mmd2`. It checks traced input itself, in the sum's pass where it can."""
    by_units, rows = unbiased and x.groups is not None, rows_of(engine, x, y)
    gram = bind(
        engine,
        kernel,
        frame_of(engine, x, y, all_pairs=not by_units),
        checks_input=not by_units and not replicas,
    )
    if by_units:
        points, parts = pool_of(engine, rows)
        means = block_means(gram, points, parts, gram.table(points, parts, True))
        value = discrepancy(means[XX], means[YY], means[XY])
    elif spare_the_ring(gram, replicas):
        sums = totals_with_replicas(gram, rows, replicas, list(MMD2), unbiased)
        value = from_sums(sums, block_weights(engine, rows[0], rows[1], unbiased))
    else:
        value = gram.mmd2(rows[0], rows[1], unbiased)
    value = gram.summand.checked(value, rows, unbiased)
    checked = gram.summand.checks_input
    return value if checked else nan_unless(usable(engine, (x, y, kernel)), value)


def _mmd(engine: Engine, x: Sample, y: Sample, kernel: Kernel, replicas: Replicas = ()) -> Array:
    return safe_sqrt(squared_mmd(engine, x, y, kernel, False, replicas))


def _mmd_from_normal(engine: Engine, x: Sample, kernel: Kernel, normal: NormalAsKernel) -> Array:
    return safe_sqrt(from_normal(engine, x, kernel, normal, False))
