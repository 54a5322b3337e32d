"""Refusing concrete input that cannot be used, by the name of the argument."""

from collections.abc import Collection, Mapping
from typing import TypedDict

import jax
import numpy as np

from jmmd._pytree import is_traced
from jmmd._samples.labels import check_relabellings, check_strata, known
from jmmd._samples.layout import Layout, shared_layout
from jmmd._samples.sample import (
    Sample,
    SampleLike,
    as_sample,
    check_mask_and_weights,
    count_rows,
    namespace,
    nearby,
)

Names = tuple[str, ...] | None  # of columns
# A row's shape, its layout if it is a pytree, and its columns' names.
RowForm = tuple[tuple[int, ...], Layout | None, Names]


class NotFiniteError(ValueError):
    """A sample holds a NaN or an infinity."""


class Demands(TypedDict, total=False):
    """What a function asks of its samples: the options of `validate` that a `Call` passes on."""

    min_rows: int
    unweighted: bool
    signed: bool
    relabelled: bool
    designs: Collection[str]
    remedy: str


def validate(
    named: Mapping[str, SampleLike],
    *,
    min_rows: int = 1,
    any_shape: bool = False,
    unweighted: bool = False,
    signed: bool = False,
    relabelled: bool = False,
    designs: Collection[str] = ("groups",),
    remedy: str = "",
) -> list[Sample]:
    """Samples whose shapes agree and whose concrete values are usable, or an error by name.

    Args:
        named: The samples, under the names that errors give them.
        min_rows: The fewest rows in each, or the fewest units if it has groups.
        any_shape: Whether rows may be images or pytrees.
        unweighted: Whether to refuse weights.
        signed: Whether weights may be negative.
        relabelled: Whether a permutation test will relabel the rows.
        designs: The kinds of label that the caller honours, among "groups" and "strata".
        remedy: What to tell the user about too few rows.
    """
    samples = {name: as_sample(sample, name) for name, sample in named.items()}
    for name, sample in samples.items():
        _check_shape(sample, name, any_shape)
        check_mask_and_weights(sample, name)
        _check_finite(sample, name)
        if sample.strata is not None and "strata" not in designs:
            raise ValueError(
                f"{name} has strata, which this function cannot honour. Call it on each stratum, "
                "or use two_sample_test, permutation_test, aggregated_test or fuse_test."
            )
        if sample.groups is not None and "groups" not in designs:
            raise ValueError(
                f"{name} has groups, which a stream cannot honour. Give one row for each unit, or "
                "gather the rows and use mmd2_with_stderr or a test."
            )
        check_rows(sample, name, min_rows, remedy)
        if (unweighted or relabelled) and sample.weights is not None:
            raise ValueError(
                f"{name} has weights. Weighted rows are not exchangeable, so shuffling them would "
                "break a test's level and bias an estimate. Drop the weights, or use "
                "mmd2_with_stderr, which takes them."
            )
        if not signed:
            _check_not_negative(sample, name)
    check_forms({name: form_of(sample) for name, sample in samples.items()})
    if layouts := [sample._layout for sample in samples.values() if sample._layout]:
        layout = shared_layout(layouts)
        samples = {name: sample._replace(_layout=layout) for name, sample in samples.items()}
    if relabelled and "strata" in designs:
        check_strata(samples)
    if relabelled:
        check_relabellings(list(samples.values()), list(map(count_rows, samples.values())))
    return [s._replace(points=s.points[:, None]) if s.points.ndim == 1 else s
            for s in samples.values()]  # fmt: skip


def check_rows(sample: Sample, name: str, least: int, remedy: str, shards: int = 1) -> None:
    """Refuse too few units, in a sample that has so many shards like this one."""
    units = shards * known_units(sample)
    if units < least:
        noun = "row" if sample.groups is None else "unit"
        raise ValueError(
            f"{name} has {units} {noun}(s), but needs at least {least}. {remedy or 'Give it more.'}"
        )


def known_units(sample: Sample) -> int:
    """How many units count; an upper bound where that is traced."""
    labels = known(sample, "groups")
    return count_rows(sample) if labels is None else len(np.unique(labels))


def is_plain(sample: Sample) -> bool:
    """Whether the sample has no mask, weights or labels."""
    return len(jax.tree.leaves(sample)) == 1


def form_of(sample: Sample) -> RowForm:
    """What must agree between the rows of samples that are compared."""
    return sample.points.shape[1:] or (1,), sample._layout, sample._columns


def check_forms(forms: Mapping[str, RowForm]) -> None:
    """Refuse forms that differ in shape, layout or the names of their columns."""
    (first, shape), *others = ((name, shape) for name, (shape, _, _) in forms.items())
    for name, other in others:
        if other != shape:
            raise ValueError(
                f"{name} has {'x'.join(map(str, other))} feature(s) per row but {first} has "
                f"{'x'.join(map(str, shape))}. Give both the same features, one row per point."
            )
    layouts = {name: layout for name, (_, layout, _) in forms.items()}
    for name, layout in layouts.items():
        if _without_types(layout) != _without_types(layouts[first]):
            raise ValueError(
                f"{name} has rows like {layout or 'an array'} but {first} like "
                f"{layouts[first] or 'an array'}. Give both the same keys and shapes."
            )
    check_names({name: columns for name, (_, _, columns) in forms.items()})


def _without_types(layout: Layout | None) -> Layout | None:
    return layout and layout._replace(dtypes=())


def check_names(named: Mapping[str, Names]) -> None:
    """Refuse columns whose names or order differ. Those without names are taken by position."""
    frames = [(name, columns) for name, columns in named.items() if columns is not None]
    for name, columns in frames[1:]:
        first, expected = frames[0]
        if columns != expected:
            raise ValueError(
                f"{name} has columns {list(columns)} but {first} has {list(expected)}. "
                "Put the same columns in the same order, or match them with jmmd.encode_tables."
            )


def check_not_symbolic(sample: Sample, name: str) -> None:
    """Refuse the symbolic shapes of `jax.export`."""
    shape = sample.points.shape
    if any(map(jax.export.is_symbolic_dim, shape)):
        raise TypeError(
            f"{name} has the symbolic shape {shape}, but tiles and methods are chosen from the "
            "numbers of rows and features. Export a fixed shape, and pad to it with "
            "Sample(points, mask=...)."
        )


def _check_shape(sample: Sample, name: str, any_shape: bool) -> None:
    check_not_symbolic(sample, name)
    shape = sample.points.shape
    if not shape or 0 in shape:
        raise ValueError(
            f"{name} has shape {shape}: no rows or no features. Give it as (rows, features)."
        )
    if sample._layout and not any_shape:
        raise TypeError(
            f"The rows of {name} are pytrees, which only Deep and Custom kernels take. Put the "
            "arrays side by side, or encode a table with jmmd.encode_tables."
        )
    if sample._layout and shape[1:] != (sample._layout.ends[-1],):
        raise ValueError(
            f"{name} has a batch axis. Make the Sample inside vmap, or give it a mask."
        )
    batched = any(a.ndim > 1 for a in jax.tree.leaves(sample._replace(points=None)))
    if batched and len(shape) == 2:
        raise ValueError(
            f"The mask, weights or labels of {name} have an entry for each cell. Give one for each "
            "row, or vmap over a batch axis."
        )
    if batched or (len(shape) > 2 and not any_shape):
        raise ValueError(
            f"{name} has shape {shape}, not (rows, features). Flatten each row with "
            "reshape(len(rows), -1), embed images with a Deep kernel, or vmap over a batch axis."
        )


def _check_not_negative(sample: Sample, name: str) -> None:
    if sample.weights is None or is_traced(sample.weights) or is_traced(sample.mask):
        return
    with jax.ensure_compile_time_eval():
        kept = True if sample.mask is None else nearby(sample.mask)
        if (kept & (nearby(sample.weights) < 0)).any():
            raise ValueError(
                f"The weights of {name} hold a negative value, which only the biased MMD, the "
                "witness and the mean embedding take. Clip the weights at 0."
            )


def _check_finite(sample: Sample, name: str) -> None:
    if is_traced(sample.points) or is_traced(sample.mask):
        return
    with jax.ensure_compile_time_eval():
        points = nearby(sample.points)
        good = namespace(points).isfinite(points)
        if good.all():
            return
        good = np.asarray(good).reshape(len(good), -1)
    if sample.mask is not None:
        good = good | ~np.asarray(sample.mask)[:, None]
    if not good.all():
        row, column = np.unravel_index(good.argmin(), good.shape)
        raise NotFiniteError(
            f"{name} has a NaN or infinite value at row {row}, column {column}. Drop or fill it, "
            "or leave the row out with Sample(points, mask=...)."
        )
