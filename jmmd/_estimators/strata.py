"""The squared MMD within each stratum, as in a class-conditional loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._arrays import add_by, for_xp, jax_settings, may_be, put_by, stop_gradient, xp
from jmmd._call import Call
from jmmd._checks import check_count
from jmmd._designs.selection import take
from jmmd._designs.units import (
    by_sample,
    kept_rows,
    look_up,
    pooled_field,
    pooled_kept,
    pooled_labels,
    renumbered,
)
from jmmd._devices import Engine, combine, gathered, total
from jmmd._engine.blocks import XX, XY, YY, discrepancy, lost_offsets
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import Gram, Strata, rows_of
from jmmd._kernels.base import Kernel
from jmmd._numerics import added_up, nan_along_with, quotient
from jmmd._pytree import Frozen, is_traced
from jmmd._samples.label_arrays import DESIGNS
from jmmd._samples.labels import known, numbered_strata
from jmmd._samples.rows import Rows
from jmmd._samples.sample import Sample, SampleLike, as_sample
from jmmd._types import AnyArray, MaybeNone


class StratifiedEstimate(Frozen):
    """What `stratified_mmd2` returns.

    Attributes:
        value: The mean over the strata that both samples have.
        per_stratum: Each one's MMD², and NaN for those that dropped out.
        strata: Their labels, in order.
    """

    value: Array
    per_stratum: Array
    strata: AnyArray | MaybeNone


def stratified_mmd2(
    x: Sample,
    y: Sample,
    kernel: Kernel,
    *,
    unbiased: bool = False,
    num_strata: int | None = None,
    engine: Engine | None = None,
) -> StratifiedEstimate:
    """The class-conditional loss, from one pass over the pairs of rows.

        mean over the strata s that both samples have of mmd2(x_s, y_s)

    A stratum drops out if either sample has no row in it, or only one if `unbiased`. If all do,
    concrete input raises, and traced input gives NaN with a gradient of 0. Time is quadratic in the
    rows for every kernel.

    Args:
        x: A `Sample` with `strata`.
        y: Another `Sample` with `strata`, whose labels are spelled in the same way.
        kernel: A `Kernel`.
        unbiased: Leave out each row's pair with itself or, with groups, all pairs within a unit.
        num_strata: Says that labels are integers below this, so that `per_stratum[c]` is class
            c's. Otherwise there is an entry for each label that occurs, and traced labels are
            followed by NaN entries up to the number of rows.
        engine: How the sums are run.

    Returns:
        A `StratifiedEstimate`.

    Examples:
        >>> x = jmmd.Sample([0, 1, 2, 7], strata=["cat", "cat", "cat", "dog"])
        >>> y = jmmd.Sample([1, 2, 4], strata=["cat", "cat", "cat"])
        >>> result = jmmd.stratified_mmd2(x, y, jmmd.RBF(1.0))
        >>> print(f"{result.value:.4f}", result.strata, np.isnan(result.per_stratum))
        0.2221 ['cat' 'dog'] [False  True]

    References:
        Long and others (2013), Transfer Feature Learning with Joint Distribution Adaptation.
    """
    named, labels = {"x": as_sample(x, "x"), "y": as_sample(y, "y")}, None
    for name, sample in named.items():
        if sample.strata is None:
            raise ValueError(f"{name} has no strata. Give it as Sample(points, strata=labels).")
    if num_strata is not None:
        labels = np.arange(check_count(num_strata, "num_strata", 1))
        _check_classes(named, len(labels))
    elif not any(is_traced(sample.strata) for sample in named.values()):
        labels, samples = numbered_strata(list(named.values()))
        named = dict(zip(named, samples, strict=True))
    call = Call(
        named, [kernel], min_rows=2 if unbiased else 1, designs=DESIGNS, signed=not unbiased
    )
    size = None if labels is None else len(labels)
    with jax.debug_nans(False), jax_settings():  # NaN marks a stratum that dropped out
        estimate, present = call.run(_stratified, engine, num_strata=size, unbiased=bool(unbiased))
        estimate = estimate._replace(per_stratum=jnp.where(present, estimate.per_stratum, np.nan))
    if not may_be(for_xp(present).any()):
        raise ValueError(
            f"No stratum has {2 if unbiased else 1} or more rows or units in both samples. Spell "
            "the labels alike, or use coarser strata."
        )
    return estimate if labels is None else estimate._replace(strata=labels)


def _check_classes(samples: dict[str, SampleLike], size: int) -> None:
    for name, sample in samples.items():
        if sample.strata.ndim > 1:  # a batch, which `Call` refuses
            continue
        integers, labels = sample.strata.dtype.kind in "biu", known(sample, "strata")
        if not integers or (labels is not None and (labels.min() < 0 or int(labels.max()) >= size)):
            raise ValueError(
                f"With num_strata={size}, the strata of {name} must be integers from 0 to "
                f"{size - 1}. Mask the rows that have no class, or leave num_strata out."
            )


def _stratified(
    engine: Engine, x: Sample, y: Sample, kernel: Kernel, num_strata: int | None, unbiased: bool
) -> tuple[StratifiedEstimate, Array]:
    """The estimate, with 0 for a stratum that dropped out, and which strata are in it."""
    samples, strata, labels = [x, y], [x.strata, y.strata], None
    kept, pooled_strata = pooled_kept(engine, samples), pooled_field(engine, samples, "strata")
    size = num_strata or len(kept)
    if num_strata is None:  # the labels are traced, so they are numbered here
        index = renumbered([pooled_strata], kept)
        labels = put_by(xp.where(kept, pooled_strata, 0), index)
        strata = by_sample(engine, index, samples)
    faults = added_up(  # labels out of range, and below also strata of negative weight
        total(engine, kept_rows(sample) & ((stratum < 0) | (stratum >= size)))
        for sample, stratum in zip(samples, strata, strict=True)
    )
    strata = [xp.clip(stratum, 0, size - 1) for stratum in strata]
    if x.groups is not None:  # a unit counts once in each stratum that it has rows in
        pooled_units = renumbered([pooled_field(engine, samples, "groups"), pooled_strata], kept)
        units = by_sample(engine, pooled_units, samples)
        samples = [s._replace(groups=groups) for s, groups in zip(samples, units, strict=True)]
    rows = rows_of(engine, *samples)
    masses = [combine(engine, add_by(s.weight, strata[i], size)) for i, s in enumerate(rows)]
    faults += added_up(xp.sum(mass < 0) for mass in masses)
    rows = [s._replace(weight=quotient(s.weight, masses[i][strata[i]])) for i, s in enumerate(rows)]
    anchors = _anchors(engine, [x, y], strata, size)
    gram = bind(engine, kernel, frame_of(engine, _first_stratum(engine, x)))
    sums, pairs = _block_sums(gram, rows, list(map(Strata, strata, anchors)), size, unbiased)
    present = xp.all(pairs > 0, axis=0) & (faults == 0)
    values = xp.where(present, discrepancy(*quotient(sums, pairs)), 0)
    mean = quotient(values.sum(), present.sum(dtype=values.dtype))
    shares = [
        s._replace(weight=s.weight / xp.maximum(present.sum(), 1).astype(mean.dtype)) for s in rows
    ]
    mean = gram.summand.checked(mean, shares, unbiased, anchors)
    values = nan_along_with(mean, values)
    return StratifiedEstimate(xp.where(present.any(), mean, np.nan), values, labels), present


def _block_sums(
    gram: Gram, rows: list[Rows], strata: list[Strata], size: int, unbiased: bool
) -> Array:
    """`(2, 3, size)`: the sums of k, and of the pairs' weights, over each stratum's blocks."""

    def by_stratum(values: Array, side: int) -> Array:
        return combine(gram.engine, add_by(values, strata[side].label, size))

    def over_its_stratum(values: Array, side: int) -> Array:
        return by_stratum(values, side)[strata[side].label]

    blocks = [XX, YY, XY]
    if unbiased and rows[0].unit is not None:  # y's rows then lose offsets against x too
        blocks.append((1, 0))
    row_sums = gram.within_strata(rows, strata, blocks, unbiased)
    sums = [
        [by_stratum(rows[i].weight * per_row, i) for per_row in of_block]
        for (i, _), of_block in zip(blocks, row_sums, strict=True)
    ]
    for place, (i, j) in enumerate(blocks if unbiased else []):
        if (offsets := gram.summand.offsets(rows[i].data, strata[i].anchor)) is not None:
            _, pairs = row_sums[place]
            add_up = functools.partial(over_its_stratum, side=i)
            lost = by_stratum(lost_offsets(add_up, rows[i].weight, pairs, offsets), i)
            sums[min(place, 2)][0] += lost * (2 if i == j else 1)  # y with x counts for XY
    return xp.array(sums[:3]).swapaxes(0, 1)


def _anchors(engine: Engine, samples: list[Sample], strata: list[Array], size: int) -> list[Array]:
    """For each row of each sample, one row of its stratum."""
    kept = pooled_kept(engine, samples)
    unmasked = pooled_labels(engine, [kept_rows(s._replace(weights=None)) for s in samples])
    labels = xp.where(kept, pooled_labels(engine, strata), size)
    order = xp.argsort(labels)
    firsts = look_up(order, xp.searchsorted(labels[order], xp.arange(size)))
    bare = [Sample(s.points)._replace(mask=s.mask) for s in samples]
    rows = take(engine, bare, (xp.cumsum(unmasked) - 1)[firsts]).points
    return [stop_gradient(rows)[stratum] for stratum in strata]


def _first_stratum(engine: Engine, sample: Sample) -> Sample:
    """Rows that show the distances within a stratum, which can be far less than those between."""
    kept = kept_rows(sample)
    first = look_up(gathered(engine, sample.strata), gathered(engine, kept).argmax())
    return sample._replace(mask=kept & (sample.strata == first), weights=None)
