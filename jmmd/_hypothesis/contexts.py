"""Reading `given`: its labels become strata, and its numbers a sample of their own."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._designs.selection import hashed
from jmmd._designs.units import with_units
from jmmd._devices import Engine
from jmmd._pytree import is_traced
from jmmd._samples.buckets import end_to_end
from jmmd._samples.label_arrays import DESIGNS, as_labels, columns_of, holds_labels
from jmmd._samples.labels import check_strata, coded
from jmmd._samples.sample import Sample, SampleLike, as_array, as_sample, namespace
from jmmd._samples.validate import check_names, validate
from jmmd._types import AnyArray, MaybeNone

Context = Any  # numbers, labels, a frame or dict with columns of both, or a Sample with strata


def with_context(rows: Sample, context: Context, name: str) -> tuple[Sample, Sample | None]:
    """The rows with the context's labels among their strata, and its numbers if it has any."""
    if isinstance(context, Sample):
        if context.groups is not None or context.weights is not None:
            raise ValueError(f"{name} has groups or weights. Give groups to x, and drop weights.")
        columns, labels = {"": context.points}, [] if context.strata is None else [context.strata]
        rows = rows._replace(mask=_joint_mask(rows, context.mask, name))
    else:
        columns, labels = columns_of(context), []
        if isinstance(context, np.ndarray) and context.dtype.kind == "U" and len(columns) > 1:
            _refuse_numbers_as_text(columns, name)
    if not columns:
        raise ValueError(f"{name} has no columns. To test with no context, leave it out.")
    amounts = []
    for title, column in columns.items():
        if holds_labels(column, flags=True) and not isinstance(context, Sample):
            labels.append(as_labels(column, f"{name} {title}".strip(), rows.mask))
        else:
            amounts.append(as_array(column, f"{name} {title}".strip()))
    for column in (*labels, *amounts):
        _check_length(rows, column, name)
    if labels:
        labels += [] if rows.strata is None else [rows.strata]
        rows = rows._replace(strata=functools.reduce(_crossed, labels))
    if not amounts:
        return rows, None
    return rows, Sample(namespace(*amounts).column_stack(amounts), mask=rows.mask)


def with_contexts(
    x: SampleLike, y: SampleLike, given: Sequence[Context]
) -> tuple[Sample, Sample, dict[str, Sample] | None]:
    """Two samples with their strata and, if the contexts hold numbers, what `run_given` takes."""
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError("given must be a pair, (zx, zy): the contexts of x's rows and of y's.")
    names = "given[0]", "given[1]"
    if all(isinstance(context, Mapping) or hasattr(context, "columns") for context in given):
        given = [dict(sorted(columns_of(context).items())) for context in given]
        check_names(dict(zip(names, map(tuple, given), strict=True)))
    (x, zx), (y, zy) = map(with_context, (as_sample(x, "x"), as_sample(y, "y")), given, names)
    if zx is None and zy is None:
        return x, y, None
    if zx is None or zy is None:
        raise ValueError(
            "Only one context in given has numbers. Give both the same kinds of column."
        )
    x, y = validate({"x": x, "y": y}, min_rows=2, unweighted=True, designs=DESIGNS)
    check_strata({"x": x, "y": y})
    context = end_to_end(validate(dict(zip(names, (zx, zy), strict=True))))
    samples = with_units(Engine(), coded([x, y]))
    rows = end_to_end(samples)
    strata = [sample.strata for sample in samples]
    side = Sample(rows.strata.astype(np.float32))
    rows = rows._replace(
        strata=None if x.strata is None else namespace(*strata).concatenate(strata)
    )
    return x, y, {"x": rows, "y": side, "given": context._replace(mask=None, strata=None)}


def _refuse_numbers_as_text(columns: Mapping[str, AnyArray], name: str) -> None:
    """NumPy turns numbers into text when it stacks them beside labels."""
    for title, column in columns.items():
        try:
            column.astype(float)
        except ValueError:
            continue
        raise ValueError(
            f"{name} is an array of text, but its {title} holds numbers. Give the columns as a "
            "dict or a frame, in which each keeps its type."
        )


def _check_length(rows: Sample, column: AnyArray, name: str) -> None:
    if column.shape[:1] != rows.points.shape[:1]:
        raise ValueError(
            f"{name} has shape {column.shape}, but its sample has {len(rows.points)} rows. Give "
            "the context of each row, and several columns as a dict or a frame."
        )


def _joint_mask(rows: Sample, mask: Array | MaybeNone, name: str) -> Array | MaybeNone:
    if mask is None:
        return rows.mask
    _check_length(rows, mask, name)
    return mask if rows.mask is None else rows.mask & mask


def _crossed(first: AnyArray, second: AnyArray) -> AnyArray:
    """Labels that are equal where both of these are."""
    if is_traced(first) or is_traced(second):
        return (hashed(jnp.asarray(first)) + jnp.asarray(second, np.uint32)).astype(np.int32)
    first, second = np.asarray(first).astype(str), np.asarray(second).astype(str)
    return np.char.add(np.char.add(first, " & "), second)
