"""HSIC: the MMD between a joint distribution and the product of its margins."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd._arrays import stop_gradient, xp
from jmmd._call.paired import Paired, each_usable
from jmmd._designs.selection import count
from jmmd._devices import Engine, total
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import Dependence, Gram, rows_of
from jmmd._engine.rounding import if_digits_hold, is_tolerable
from jmmd._formulas.family import only_term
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


class _Variable(NamedTuple):
    """A sample and its kernel, rescaled so that products of the kernel's values stay in range."""

    gram: Gram
    rows: Rows
    exponent: Array | int  # the power of two by which the kernel's values were divided


def _hsic(
    engine: Engine, x: Sample, y: Sample, *kernels: Kernel, unbiased: bool, normalize: bool
) -> Array:
    samples = [x, y]
    weight = rows_of(engine, x)[0].weight
    first, second = variables = [
        _rescaled(engine, sample, weight, kernel, normalize)
        for sample, kernel in zip(samples, kernels, strict=True)
    ]
    bounded = all(kernel._is_bounded() for kernel in kernels)
    rows = Rows([variable.rows.data for variable in variables], weight)
    size = count(engine, x) * 1.0 if unbiased else None
    sums = first.gram.dependence(second.gram, rows, size, alone=normalize or not bounded)
    if normalize:
        value = quotient(sums.joint, safe_sqrt(sums.alone[0]) * safe_sqrt(sums.alone[1]))
    elif bounded:
        value = sums.joint
    else:  # in halves, since either factor alone might pass the float type's range
        exponent = first.exponent + second.exponent
        value = (
            sums.joint
            * _power_of_two(exponent // 2, x)
            * _power_of_two(exponent - exponent // 2, x)
        )
    value = value.astype(weight.dtype)
    if sums.alone:
        holds = _has_digits(engine, variables, stop_gradient(sums), normalize)
        value = if_digits_hold(holds & (abs(value) != np.inf), value)
    if all(variable.gram.summand.checks_input for variable in variables):
        return value
    return nan_unless(each_usable(engine, samples, kernels), value)


def _rescaled(
    engine: Engine, sample: Sample, weight: Array, kernel: Kernel, normalize: bool
) -> _Variable:
    frame, term = frame_of(engine, sample), only_term(kernel)
    exponent: Array | int = 0
    if term and not term.is_radial:  # `Linear` or `Energy`, which scale with the rows
        unit = _exponent(abs(frame.probe - frame.origin).max(), sample)
        sample = sample._replace(points=sample.points * _power_of_two(-unit, sample))
        frame, exponent = frame_of(engine, sample), unit * (1 if term.profile == "energy" else 2)
    elif normalize or not kernel._is_bounded():
        if kernel._is_bounded():  # a wide kernel varies by the square of a step in bandwidths
            steps = abs(frame.probe - frame.origin) / kernel._bandwidth()
            variation = xp.minimum(steps.max(), 1) ** 2
        else:
            summand = bind(engine, kernel, frame).summand
            variation = xp.maximum(
                summand.magnitude * abs(summand.diagonal).max(), abs(summand.level)
            )
        exponent = _exponent(variation, sample)
        kernel = Scaled(_power_of_two(-exponent, sample), kernel)
    gram = bind(engine, kernel, frame, checks_input=True)
    return _Variable(gram, Rows(sample.points, weight), exponent)


def _exponent(size: Array, like: Sample) -> Array:
    """The exponent of a power of two near the size, within the sample's float type. 0 for 0."""
    most = np.finfo(like.points.dtype).maxexp * 7 // 8
    return xp.clip(xp.frexp(stop_gradient(size))[1], -most, most)


def _power_of_two(exponent: Array | int, like: Sample) -> Array:
    return xp.ldexp(xp.ones((), like.points.dtype), exponent)


def _has_digits(
    engine: Engine, variables: Sequence[_Variable], sums: Dependence, normalize: bool
) -> Array:
    """Whether HSIC outlasts rounding: it may be left from far larger sums, or squares underflow."""
    info = np.finfo(sums.joint.dtype)
    checks, typical = [], []
    per_variable = zip(variables, sums.alone, sums.squares, sums.remainders, strict=True)
    for (gram, rows, _), alone, square, remainder in per_variable:
        summand, size = gram.summand, xp.sqrt(square)
        typical.append(size if summand.kernel._is_bounded() else summand.rounding([rows]).typical)
        if normalize:
            error = info.eps * size * xp.sqrt(remainder)
            checks.append(is_tolerable(error, alone, typical[-1] ** 2))
        if normalize and summand.kernel._terms() and info.bits < 64:
            differs = summand.widened(rows.data) != summand.frame.probe[0]
            varies = total(engine, differs.any(axis=1)) > 0
            checks.append(~(varies & (square < info.tiny / info.eps)))
    error = info.eps / 2 * xp.sqrt(sums.squares[0]) * xp.sqrt(sums.squares[1])
    checks.append(is_tolerable(error, sums.joint, typical[0] * typical[1]))
    return xp.stack(checks).all()
