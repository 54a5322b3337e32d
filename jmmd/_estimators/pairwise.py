"""The squared MMD between every two of many samples."""

import numpy as np
from jax import Array

from jmmd._arrays import add_by, xp
from jmmd._call import Call
from jmmd._checks import check_fits
from jmmd._designs.units import Parts, kept_rows, parts_of, renumbered, sum_within
from jmmd._devices import Engine, gathered
from jmmd._engine.blocks import discrepancy
from jmmd._engine.choose import bind, frame_of
from jmmd._estimators.units import block_means
from jmmd._kernels.base import Kernel
from jmmd._samples.buckets import bucket, unstacked
from jmmd._samples.rows import Rows
from jmmd._samples.sample import Sample, SampleLike, Samples


def pairwise_mmd2(
    samples: Samples, kernel: Kernel, *, unbiased: bool = False, engine: Engine | None = None
) -> Array:
    """The squared MMD between every two samples, from one pass over the pooled rows.

        result[i, j] = mmd2(samples[i], samples[j], kernel)

    Args:
        samples: A list or dict of samples of any lengths, or a stacked `Sample` or array.
        kernel: A `Kernel`.
        unbiased: Leave out each row's pair with itself or, with groups, all pairs within a unit.
        engine: How the sums are run.

    Returns:
        A symmetric `(k, k)` matrix in the samples' order, with zeros on its diagonal.

    Examples:
        >>> result = jmmd.pairwise_mmd2([[0, 1, 2], [1, 2, 4], [0, 1]], jmmd.RBF(1.0))
        >>> print(result.shape, f"{result[0, 1]:.4f}")
        (3, 3) 0.2221

    References:
        Gretton and others (2012), A Kernel Two-Sample Test.
    """
    fewest = 2 if unbiased else 1
    call = Call(named_samples(samples), [kernel], min_rows=fewest, joined=True, signed=not unbiased)
    return call.run(_pairwise_mmd2, engine, number=len(call.rows), unbiased=bool(unbiased))


def named_samples(samples: Samples, fewest: int = 2) -> dict[str, SampleLike]:
    """Many samples under the names that errors give them. There must be `fewest` or more."""
    named = dict(unstacked(samples, "samples"))
    if len(named) < fewest:
        raise ValueError(f"samples holds {len(named)} sample(s); give a list of two or more.")
    check_fits(64.0 * len(named) ** 2, f"Tables for {len(named)} samples", "Compare fewer at once")
    return named


def all_discrepancies(means: Array) -> Array:
    """MMD² between every two samples, from the blocks' means along the last two axes."""
    within = xp.diagonal(means, 0, -2, -1)
    return discrepancy(within[..., :, None], within[..., None, :], means)


def cells_for(number: int) -> int:
    """Tables are padded, so that similar numbers of samples share a program."""
    return bucket(number, 4)


def _pairwise_mmd2(
    engine: Engine, rows: Sample, kernel: Kernel, number: int, unbiased: bool
) -> Array:
    gram, parts = bind(engine, kernel, frame_of(engine, rows)), _parts(engine, rows, number)
    sums = gram.table(rows.points, parts, unbiased)
    if unbiased:
        means = block_means(gram, rows.points, parts, sums)
    else:
        weights = add_by(parts.weight, parts.side[parts.part], parts.cells)
        means = xp.where(weights > 0, sums, np.nan)
    pooled = Rows(rows.points, parts.places(engine, len(rows.points)).weight * (2 / number))
    distances, itself = all_discrepancies(means[:number, :number]), xp.eye(number, dtype=bool)
    # The diagonal is 0 by design, so it must not look like a result that rounding has swamped.
    checked = gram.summand.checked(xp.where(itself, distances.max(), distances), [pooled], unbiased)
    return xp.where(itself, distances, checked)


def _parts(engine: Engine, rows: Sample, number: int) -> Parts:
    """The parts of a joined sample, with each row's share of its own sample as its weight."""
    weight = kept_rows(rows).astype(rows.points.dtype) if rows.weights is None else rows.weights
    side, weight, unit = gathered(engine, rows.strata), gathered(engine, weight), None
    if rows.groups is not None:
        unit = gathered(engine, rows.groups)
        part = renumbered([unit, side], weight != 0)
        weight = weight / xp.maximum(sum_within(abs(xp.sign(weight)), part), 1)
    by_sample = add_by(weight, side, number)
    return parts_of(
        side, weight / xp.where(by_sample > 0, by_sample, 1)[side], unit, cells_for(number)
    )
