"""HSIC: the MMD between a joint distribution and the product of its margins."""

from typing import Any

from jax import Array

from jmmd._arrays import stop_gradient, xp
from jmmd._call.paired import Paired, each_usable
from jmmd._designs.selection import count
from jmmd._devices import Engine, total
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import Gram, rows_of
from jmmd._kernels.base import Kernel, Scaled
from jmmd._numerics import nan_unless, quotient, safe_sqrt
from jmmd._samples.rows import Rows
from jmmd._samples.sample import Sample, SampleLike


def hsic(
    x: SampleLike,
    y: SampleLike,
    kernel_x: Kernel,
    kernel_y: Kernel,
    *,
    unbiased: bool = False,
    normalize: bool = False,
    engine: Engine | None = None,
) -> Array:
    """How far two variables are from independent: the Hilbert-Schmidt independence criterion.

        HSIC = tr(K H L H) / n²,  for the Gram matrices K and L, and H = I - 1 1ᵀ / n

    Args:
        x: Rows or a `Sample`. A mask, weights or groups on either sample hold for both.
        y: A row for each row of `x`, with any number of features.
        kernel_x: A `Kernel` for the rows of `x`.
        kernel_y: One for those of `y`.
        unbiased: Use only distinct rows in each term. This needs four rows, with no weights or
            groups.
        normalize: Divide by sqrt(HSIC(x, x) HSIC(y, y)). That is centred kernel alignment, and with
            `Energy` the squared distance correlation. It is 0 if either variable is constant.
        engine: How the sums are run.

    Returns:
        A scalar, which is about 0 for independent variables.

    Examples:
        >>> x = np.array([0.0, 1, 2, 3])
        >>> print(f"{jmmd.hsic(x, 2 * x, jmmd.Linear(), jmmd.Linear()):.2f}")
        6.25
        >>> print(f"{jmmd.hsic(x, 2 * x, jmmd.Energy(), jmmd.Energy(), normalize=True):.2f}")
        1.00

    References:
        Gretton and others (2005), Measuring Statistical Dependence with Hilbert-Schmidt Norms; Song
        and others (2012), Feature Selection via Dependence Maximization.
    """
    call = Paired({"x": x, "y": y}, [[kernel_x], [kernel_y]], min_rows=4 if unbiased else 1)
    if unbiased and (call.samples[0].weights is not None or call.samples[0].groups is not None):
        raise ValueError(
            "The unbiased HSIC takes no weights or groups. Use the biased one, which does, or keep "
            "one row of each unit."
        )
    return call.run(
        _hsic, engine, checks_input=True, unbiased=bool(unbiased), normalize=bool(normalize)
    )


def _hsic(
    engine: Engine, x: Sample, y: Sample, *kernels: Kernel, unbiased: bool, normalize: bool
) -> Array:
    sides, weight = [x, y], rows_of(engine, x)[0].weight
    (first, size_x), (second, size_y) = map(_of_unit_size, [engine] * 2, kernels, sides)
    rows = Rows([side.points for side in sides], weight)
    found, n = first.products(second, rows, unbiased, normalize), count(engine, x) * 1.0

    def centred(products: Array, a: Array, b: Array) -> Array:
        mean_a, mean_b = total(engine, weight * a), total(engine, weight * b)
        covariance, means = total(engine, weight * (a - mean_a) * (b - mean_b)), mean_a * mean_b
        if not unbiased:
            return products - 2 * covariance - means
        return n / (n - 3) * (products - n / (n - 2) * 2 * covariance - n / (n - 1) * means)

    value = centred(found.both, *found.rows)
    if normalize:
        own = [safe_sqrt(centred(s, a, a)) for s, a in zip(found.squares, found.rows, strict=True)]
        value = quotient(value, own[0] * own[1])
    else:
        value = value * size_x * size_y
    return nan_unless(each_usable(engine, sides, kernels), value.astype(weight.dtype))


def _of_unit_size(engine: Engine, kernel: Kernel, sample: Sample) -> tuple[Gram, Any]:
    """The Gram of kernel / size, and a size for which its products stay in range."""
    gram = bind(engine, kernel, frame := frame_of(engine, sample))
    if kernel._is_bounded():
        return gram, 1
    size = stop_gradient(xp.maximum(gram.magnitude * abs(gram.diagonal).max(), abs(gram.level)))
    size = xp.where(size > 0, size, 1)
    return bind(engine, Scaled(1 / size, kernel), frame), size
