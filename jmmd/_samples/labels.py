"""The labels of groups and strata: numbering them, and what they must allow."""

import contextlib
import inspect
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from jmmd._arrays import is_addressable
from jmmd._pytree import is_traced
from jmmd._samples.label_arrays import DESIGNS
from jmmd._samples.sample import Sample, kept_on_host
from jmmd._text import listed
from jmmd._types import AnyArray

_LEVEL = 0.05  # that a test must be able to reach
_OURS = str(Path(__file__).parents[1]), contextlib.__file__  # which wraps some functions


class StrataWarning(UserWarning):
    """One sample has strata that the other lacks."""


def coded(samples: Sequence[Sample]) -> list[Sample]:
    """The samples with labels that a device can hold, equal where the given ones are."""
    recoded = list(samples)
    for design in DESIGNS:
        places = [i for i, sample in enumerate(samples) if getattr(sample, design) is not None]
        labels = [getattr(samples[i], design) for i in places]
        if all(map(_fits, labels)):
            codes = [ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids for ids in labels]
        elif any(map(is_traced, labels)):
            raise TypeError(
                f"The {design} of one sample are traced, so all must be 32-bit integers. Number "
                "the labels of all samples together, as np.unique(return_inverse=True) does."
            )
        else:
            codes = _numbered(list(map(np.asarray, labels)))
        for i, values in zip(places, codes, strict=True):
            recoded[i] = recoded[i]._replace(**{design: values})
    return recoded


def numbered_strata(samples: Sequence[Sample]) -> tuple[np.ndarray, list[Sample]]:
    """The concrete labels that occur, in order, and the samples with their places among those."""
    alike = _alike([np.asarray(sample.strata) for sample in samples])
    samples = [s._replace(strata=strata) for s, strata in zip(samples, alike, strict=True)]
    used = [s.strata if (strata := known(s, "strata")) is None else strata for s in samples]
    labels = np.unique(np.concatenate(used))
    return labels, [s._replace(strata=np.searchsorted(labels, s.strata)) for s in samples]


def known(sample: Sample, design: str) -> np.ndarray | None:
    """The groups or the strata of the rows that count, if they can be read here."""
    labels = getattr(sample, design)
    if labels is None or not all(map(is_addressable, (labels, sample.mask, sample.weights))):
        return None
    return np.asarray(labels)[kept_on_host(sample)]


def check_strata(samples: Mapping[str, Sample]) -> None:
    """Refuse strata that compare nothing, and report those that one sample lacks."""
    (first, x), (second, y) = samples.items()
    if (x.strata is None) != (y.strata is None):
        lacking = first if x.strata is None else second
        raise ValueError(f"{lacking} has no strata, but the other sample has. Give them to both.")
    ours, theirs = known(x, "strata"), known(y, "strata")
    if ours is None or theirs is None:
        return
    ours, theirs = _alike([ours, theirs])
    if not np.isin(ours, theirs).any():
        raise ValueError(
            f"No stratum is in both samples: {first} has {_shown(ours)} and {second} has "
            f"{_shown(theirs)}. Spell the labels alike, or use coarser strata."
        )
    for name, strata, other in ((first, ours, theirs), (second, theirs, ours)):
        alone = strata[~np.isin(strata, other)]
        if len(alone):
            _warn(
                f"Only {name} has the strata {_shown(alone)}, so its {len(alone):,} row(s) there "
                "are left out. Merge those strata with others to use them."
            )


def check_relabellings(samples: Sequence[Sample], sizes: list[int]) -> None:
    """Refuse units that lie in several strata, and designs with too few labellings to reject."""
    groups, strata = ([known(sample, design) for sample in samples] for design in DESIGNS)
    present = sum(getattr(sample, design) is not None for sample in samples for design in DESIGNS)
    readable = sum(labels is not None for labels in groups + strata)
    if not present or readable < present:
        return
    side = np.repeat(np.arange(len(samples)), sizes)
    # A row with no group is a unit of its own, whose number is past those of the groups.
    unit = _row_codes(groups, sizes, np.arange(len(side)) + len(side))
    stratum = _row_codes(strata, sizes, np.zeros_like(side))
    _, rows = np.unique(unit * len(side) + stratum, return_index=True)
    split = np.flatnonzero(np.diff(unit[rows]) == 0)
    if split.size:
        names = np.concatenate(_alike([labels for labels in groups if labels is not None]))
        name = np.unique(names)[unit[rows[split[0]]]]
        raise ValueError(
            f"The group {_shown(name[None])} has rows in several strata. A unit is relabelled "
            "whole, so give it one stratum, or test each stratum on its own."
        )
    _, parts = np.unique(unit * len(samples) + side, return_index=True)
    _check_enough(side[parts], unit[parts], stratum[parts])


def _row_codes(labels: list[np.ndarray | None], sizes: list[int], codes: np.ndarray) -> np.ndarray:
    """The pooled rows' default `codes`, overwritten for the samples that have labels."""
    if present := [array for array in labels if array is not None]:
        codes[np.repeat([array is not None for array in labels], sizes)] = _codes(present)
    return codes


def _check_enough(side: np.ndarray, unit: np.ndarray, stratum: np.ndarray) -> None:
    """Refuse too few labellings. The arguments have an entry for each unit in each sample."""
    sides = side.max() + 1
    shared = np.bincount(unit)[unit] > 1
    # Labels are shuffled within a block: a unit that is in several samples, or else a stratum.
    _, block = np.unique(np.where(shared, -1 - unit, stratum), return_inverse=True)
    cells, counts = np.unique(block * sides + side, return_counts=True)
    log_factorial = np.cumsum(np.log(np.maximum(np.arange(len(side) + 1), 1)))
    labellings = log_factorial[np.bincount(block)].sum() - log_factorial[counts].sum()
    # If every block is split evenly, each labelling ties with its mirror images.
    complete = len(cells) == sides * (block.max() + 1)
    even = complete and not np.ptp(counts.reshape(-1, sides), 1).any()
    least = math.exp((log_factorial[sides] if even else 0) - labellings)
    if least > _LEVEL * (1 + 1e-9):
        raise ValueError(
            f"With {' and '.join(map(str, np.bincount(side)))} units, {len(set(unit[shared]))} of "
            f"them in several samples, no p-value can be below {least:.2g}. To reach {_LEVEL}, two "
            "samples need 4 units each within one stratum, or 6 units or strata that are in both."
        )


def _fits(labels: AnyArray) -> bool:
    """Whether JAX would take them as they are."""
    if isinstance(labels, jax.Array):
        return True
    return labels.dtype.kind in "biu" and labels.min() >= -(2**31) and labels.max() < 2**31


def _alike(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The arrays of labels in one type that loses nothing."""
    integers = np.result_type(*arrays).kind in "biu"
    return [array if integers else array.astype(str) for array in arrays]


def _codes(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate(_alike(arrays)), return_inverse=True)[1].astype(np.int32)


def _numbered(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    codes = _codes([array.ravel() for array in arrays])
    pieces = np.split(codes, np.cumsum([array.size for array in arrays])[:-1])
    return [piece.reshape(array.shape) for piece, array in zip(pieces, arrays, strict=True)]


def _shown(labels: np.ndarray) -> str:
    return listed(map(str, np.unique(labels)), 5)


def _warn(text: str) -> None:
    """Warn from the caller's own line, so that each of their calls is reported."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(_OURS):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, StrataWarning, stacklevel=level)
