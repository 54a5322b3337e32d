"""Scoring models by their embeddings."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import for_xp, in_turn, is_addressable, jax_settings, stacked, to_host, xp
from jmmd._call import Call, optional
from jmmd._call.stacks import suits_one_program
from jmmd._checks import check_count, check_key, keyed
from jmmd._designs.selection import count, one_row_each, shuffle
from jmmd._devices import Engine, engine_or_default, local
from jmmd._estimators.candidates import score_stack, scorer
from jmmd._estimators.mmd import mmd2, squared_mmd
from jmmd._estimators.variance import Estimate
from jmmd._kernels.base import Kernel
from jmmd._kernels.features import Polynomial
from jmmd._kernels.radial import RBF
from jmmd._pytree import STATIC, Frozen, has_tracers
from jmmd._samples.buckets import as_stack, entry, unstacked
from jmmd._samples.sample import Sample, SampleLike, as_sample
from jmmd._samples.validate import NotFiniteError
from jmmd._scales import fixed_order, median_distance
from jmmd._types import SomeKernel

_REMEDY = "Lower subset_size."


class Evaluation(Estimate):
    """An `Estimate` with one entry per candidate, in their order.

    Attributes:
        kernel: The kernel that scored them all.
        names: The keys, if the candidates came in a dict.
        skipped: The key or the place of each that `skip_nonfinite` passed over.
    """

    kernel: SomeKernel
    names: tuple[Hashable, ...] | None = dataclasses.field(default=None, metadata=STATIC)
    skipped: tuple[Hashable, ...] = dataclasses.field(default=(), metadata=STATIC)


class SubsetEstimate(Frozen):
    """What `kid_subsets` returns.

    Attributes:
        mean: The mean over the subsets.
        std: Their standard deviation. The subsets overlap, so this is no error bar.
    """

    mean: Array
    std: Array


def evaluate(
    reference: SampleLike,
    candidates: Iterable[SampleLike] | Mapping[Any, SampleLike] | Sample,
    kernel: Kernel | None = None,
    *,
    unbiased: bool = True,
    skip_nonfinite: bool = False,
    engine: Engine | None = None,
) -> Evaluation:
    """The unbiased MMD² from one reference to each of many candidates, with standard errors.

        value[i], stderr[i] = mmd2_with_stderr(reference, candidates[i], kernel)

    The errors share the reference and so are correlated: to compare two candidates whose bars
    overlap, use `relative_test`.

    Args:
        reference: Rows or a `Sample`. It is embedded once, and its own pairs are summed once.
        candidates: A list or dict of samples of any lengths, a stacked `Sample` or array, or a
            lazy iterable, of which one is held at a time. A stack compiles once whatever its
            length, and if it is sharded along its first axis, each device scores its own. Under
            `jit` an Auto mesh does not show that, so every axis that divides its length is used.
        kernel: By default `RBF` at the reference's median distance.
        unbiased: If false, `value` is the biased MMD², which takes a second pass. With
            `1000 * RBF(10.0)` that is CMMD.
        skip_nonfinite: Score a candidate that holds a NaN or an infinity as NaN, and go on.
        engine: How the sums are run.

    Returns:
        An `Evaluation`.

    Examples:
        >>> real, fake = np.random.default_rng(0).normal(size=(2, 200, 4))
        >>> jmmd.evaluate(real, [fake + 1, fake[:150], fake + 0.5]).value.argsort().tolist()
        [1, 2, 0]

    References:
        Gretton and others (2012), A Kernel Two-Sample Test.
    """
    rows = as_sample(reference, "reference")
    call = Call({"reference": rows}, optional(kernel), min_rows=2)
    if kernel is None:
        kernel = RBF(call.run(median_distance, engine, fixed_order()))
    unbiased, engine = bool(unbiased), engine_or_default(engine)
    names = tuple(candidates) if isinstance(candidates, Mapping) else None
    stack = as_stack(candidates, "candidates")
    if stack is not None and stack.points.size and suits_one_program(rows, stack, kernel):
        estimates = score_stack(rows, stack, kernel, unbiased, engine)
        estimates, skipped = _rescored(
            estimates, rows, stack, kernel, unbiased, engine, skip_nonfinite
        )
    else:
        named = unstacked(candidates if stack is None else stack, "candidates")
        score = scorer(rows, kernel, unbiased, engine)
        estimates, skipped = _one_by_one(score, named, skip_nonfinite)
    labels = tuple(names[place] if names else place for place in skipped)
    return Evaluation(estimates.value, estimates.stderr, kernel, names, labels)


def _one_by_one(
    score: Callable[[str, SampleLike], Estimate],
    named: Iterable[tuple[str, SampleLike]],
    skip_nonfinite: bool,
) -> tuple[Estimate, list[int]]:
    """The scores, and the places of the candidates that were skipped."""
    scores, skipped = [], []
    for place, (name, candidate) in enumerate(named):
        try:
            estimate = score(name, candidate)
        except NotFiniteError as error:
            if not skip_nonfinite:
                raise NotFiniteError(f"{error} To score the rest, set skip_nonfinite.") from None
            estimate = Estimate(*np.full(2, np.nan, np.float32))
            skipped.append(place)
        # Waiting keeps a lazy iterable from being read far ahead of the device.
        scores.append(for_xp(estimate))
    if not scores:
        raise ValueError("candidates is empty (or a used-up iterator); give at least one sample.")
    with jax_settings():
        return jax.device_put(stacked(scores)), skipped


@jax_settings()
def _rescored(
    estimates: Estimate,
    reference: Sample,
    stack: Sample,
    kernel: Kernel,
    unbiased: bool,
    engine: Engine,
    skip_nonfinite: bool,
) -> tuple[Estimate, list[int]]:
    """Concrete candidates that got NaN are scored again alone, for their error or their digits."""
    if has_tracers(estimates) or not all(map(is_addressable, jax.tree.leaves((reference, stack)))):
        return estimates, []
    places = np.flatnonzero(np.isnan(np.asarray(estimates.value))).tolist()
    if not places:
        return estimates, []
    stack = to_host(stack)
    score = scorer(to_host(reference), to_host(kernel), unbiased, local(engine))
    named = ((f"candidates[{place}]", entry(stack, place)) for place in places)
    again, skipped = _one_by_one(score, named, skip_nonfinite)
    estimates = jax.tree.map(np.array, estimates)
    estimates.value[places], estimates.stderr[places] = again.value, again.stderr
    return jax.device_put(estimates), [places[i] for i in skipped]


def kid(x: SampleLike, y: SampleLike, *, engine: Engine | None = None) -> Array:
    """The Kernel Inception Distance on all rows.

        KID = unbiased MMD² with k(x, y) = (x·y / d + 1)³

    It has the same expectation as `kid_subsets(...).mean`. For an error bar, use
    `mmd2_with_stderr(x, y, Polynomial())`.

    Returns:
        A scalar, which can be negative.

    Examples:
        >>> print(f"{jmmd.kid([0, 0], [1, 1]):.1f}")
        7.0

    References:
        Bińkowski and others (2018), Demystifying MMD GANs.
    """
    return mmd2(x, y, Polynomial(), unbiased=True, engine=engine)


def cmmd(x: SampleLike, y: SampleLike, *, engine: Engine | None = None) -> Array:
    """A distance that is meant for CLIP embeddings of unit length.

        CMMD = 1000 mmd2(x, y, RBF(10))

    This follows its authors' code, which is the biased estimate, and not their paper, which gives
    the unbiased one.

    Returns:
        A scalar.

    Examples:
        >>> print(f"{jmmd.cmmd([[1, 0]], [[0, 1]]):.2f}")
        19.90

    References:
        Jayasumana and others (2024), Rethinking FID: Towards a Better Evaluation Metric for Image
        Generation.
    """
    with jax_settings():
        return 1000 * mmd2(x, y, RBF(10.0), engine=engine)


@keyed
def kid_subsets(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    *,
    num_subsets: int = 100,
    subset_size: int = 1000,
    engine: Engine | None = None,
) -> SubsetEstimate:
    """KID as papers report it: over random subsets, each drawn without replacement.

        mean and standard deviation over subsets s of kid(x_s, y_s)

    With groups, a subset holds one row from each of `subset_size` units.

    Returns:
        A `SubsetEstimate`.

    Examples:
        >>> result = jmmd.kid_subsets(jax.random.key(0), np.zeros(9), np.ones(9), subset_size=4)
        >>> print(f"{result.mean:.1f}")
        7.0

    References:
        Bińkowski and others (2018), Demystifying MMD GANs.
    """
    number = check_count(num_subsets, "num_subsets", 1)
    size = check_count(subset_size, "subset_size", 2)
    call = Call({"x": x, "y": y}, [Polynomial()], unweighted=True, min_rows=size, remedy=_REMEDY)
    return call.run(_kid_subsets, engine, check_key(key), number=number, size=size)


def _kid_subsets(
    engine: Engine, key: Array, x: Sample, y: Sample, kernel: Kernel, number: int, size: int
) -> SubsetEstimate:
    def of_subset(keys: Array) -> Array:
        a, b = one_row_each(engine, _random.fold_in(keys[0], 1), [x, y], size, _REMEDY)
        enough = xp.minimum(count(engine, a), count(engine, b)) >= size
        a, b = shuffle(engine, keys[0], a, size), shuffle(engine, keys[1], b, size)
        return xp.where(enough, squared_mmd(engine, a, b, kernel, True), np.nan)

    values = in_turn(of_subset, _random.split(key, (number, 2)), number)
    return SubsetEstimate(values.mean(), values.std())
