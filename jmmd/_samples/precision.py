"""The way from the host to a device, on which float64 and integer input must keep its digits."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._arrays import is_readable, on_host, to_host
from jmmd._pytree import default_float, is_traced
from jmmd._samples.sample import Sample, kept_on_host
from jmmd._types import AnyArray

FLOAT32_REACH = 2.0**11  # a difference this much smaller than its terms has under four digits
_FLATTENING_REACH = 2.0**16  # and one this much smaller has under three
_LOOKED_AT = 256  # rows
_SKETCHED = 2 * _LOOKED_AT
_FLOAT64_NOISE = 2.0**-49  # values this close are one value, computed in two ways


class Extent(NamedTuple):
    """How the rows lie."""

    radius: float  # from their centre to a typical row
    reach: float  # from there to the farthest cell
    crowded: bool  # whether float32 would blur many cells of some column

    @property
    def is_wild(self) -> bool:
        return self.reach > FLOAT32_REACH / 2 * self.radius


def shared_centre(samples: list[Sample]) -> np.ndarray | None:
    """A typical row, if the samples have digits that the device would lose.

    If one sample is already rounded, the others must be rounded before any centring too. Equal
    values would otherwise differ by their sample, which a test would detect.
    """
    if not any(loses_digits(s.points) for s in samples) or any(map(_is_rounded, samples)):
        return None
    rows = _some_rows(samples, 32)
    if all(part.dtype.kind in "biu" for part in rows):
        # Signed with unsigned would become float64.
        signed = any(part.min() < 0 for part in rows)
        if not signed or all(int(part.max()) < 2**63 for part in rows):
            rows = [part.astype(np.int64 if signed else np.uint64) for part in rows]
    pooled = np.sort(np.concatenate(rows), axis=0)
    centre = pooled[len(pooled) // 2]
    if centre.dtype.kind != "f":
        return centre
    # A code such as 1e30 in most rows would flatten the others even in float64.
    cells = np.concatenate(_some_rows(samples, _LOOKED_AT))
    with np.errstate(all="ignore"):
        flattened = abs((cells - centre) + centre - cells) > 2.0**-24 * abs(cells)
    return np.where(flattened.any(axis=0), 0, centre)


def extent_of(samples: list[Sample]) -> Extent:
    """How the rows of readable samples lie, as they will be rounded."""
    samples = list(map(_on_host_or_sketched, samples))
    rows = some_rows(samples)
    centre = np.sort(rows, axis=0)[len(rows) // 2]
    scale = max(abs(rows - centre).max(), np.finfo(float).tiny)
    ends = (end(np.asarray(s.points), axis=0) for s in samples for end in (np.min, np.max))
    # Rows are rounded as they are, and many sums then measure them from their centre.
    origins = [centre, 0] if any(loses_digits(s.points) for s in samples) else [centre]
    return Extent(
        radius=_typical(scale * np.linalg.norm((rows - centre) / scale, axis=1)),
        reach=max(float(abs(end - centre).max()) for end in ends),
        crowded=bool(crowded(rows, *origins).any()),
    )


def _on_host_or_sketched(sample: Sample) -> Sample:
    """The rows that count. From an accelerator, only a few of them and each column's ends."""
    if on_host(sample.points):
        return without_masked(to_host(sample))
    kept = kept_on_host(sample)
    places = np.flatnonzero(kept)
    with jax.core.eval_context():
        sketch = _sketch(sample.points, kept, places[:: len(places) // _SKETCHED + 1])
    return Sample(to_host(sketch))


@jax.jit
def _sketch(points: Array, kept: AnyArray, places: AnyArray) -> Array:
    counted = jnp.where(kept[:, None], points, points[places[0]])
    return jnp.vstack([counted.min(axis=0), points[places], counted.max(axis=0)])


def some_rows(samples: list[Sample]) -> np.ndarray:
    """A few hundred of the pooled rows, in float64."""
    return np.concatenate(_some_rows(samples, _LOOKED_AT // len(samples) + 1), dtype=float)


def crowded(rows: np.ndarray, *origins: np.ndarray | float) -> np.ndarray:
    """For each column, whether float32 would blur more of its cells than chance explains."""
    blurred, distinct = _blurred(rows, origins, FLOAT32_REACH)
    return blurred > np.minimum(distinct / 4, 3 + distinct / 32)


def _blurred(
    rows: np.ndarray, origins: Sequence[np.ndarray | float], reach: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the distinct cells over `reach` spreads from an origin, and all of them.

    Rounding moves a cell by 2^-24 of its distance from the origin. The spread of the cells round it
    is the gap to its neighbour times the number of distinct cells.
    """
    columns = np.sort(rows, axis=0)
    gaps, cells = np.diff(columns, axis=0), columns[1:]
    is_gap = gaps > _FLOAT64_NOISE * abs(cells)
    distinct = is_gap.sum(axis=0)
    distances = np.max([abs(cells - origin) for origin in origins], axis=0)
    return np.sum(is_gap & (gaps * (reach * distinct) < distances), axis=0), distinct


def _typical(lengths: np.ndarray) -> float:
    positive = np.sort(lengths[lengths > 0])
    return float(positive[(len(positive) - 1) // 2]) if len(positive) else np.inf


def _some_rows(samples: list[Sample], most: int) -> list[np.ndarray]:
    rows = []
    for sample in samples:
        points = np.asarray(sample.points)
        kept = np.arange(len(points)) if sample.mask is None else np.flatnonzero(sample.mask)
        rows.append(points[kept[:: len(kept) // most + 1]])
    return rows


def centred(sample: Sample, centre: np.ndarray | None) -> Sample:
    """Subtract `centre` while every digit is there."""
    if centre is None:
        return sample
    if not is_readable(sample.points):
        return sample._replace(points=sample.points - centre.astype(default_float()))
    points = np.asarray(sample.points)
    moved = np.subtract(points, centre, dtype=float)
    if points.dtype.kind in "iu" and centre.dtype.kind in "iu":
        exact = np.subtract(points, centre, dtype=np.int64, casting="unsafe")  # unless it wraps
        moved = np.where(abs(moved) < 2**62, exact, moved)
    return sample._replace(points=moved)


def in_float64(samples: list[Sample]) -> list[Sample]:
    """The samples in float64. If one has been rounded, all are first, so that ties stay ties."""
    through = np.float32 if any(map(_is_rounded, samples)) else float
    return [s._replace(points=np.asarray(np.asarray(s.points, through), float)) for s in samples]


def to_device_precision(sample: Sample, name: str) -> Sample:
    """Round the rows, and refuse what the device cannot hold."""
    points, weights = sample.points, sample.weights
    dtype = default_float()
    if loses_digits(points) and isinstance(points, np.ndarray):
        if not is_traced(sample.mask):
            kept = points if sample.mask is None else points[np.asarray(sample.mask)]
            size = max(float(kept.max()), -float(kept.min()))
            if size and not float(np.finfo(dtype).tiny) * 1e4 < size < float(np.finfo(dtype).max):
                raise ValueError(
                    f"{name} reaches {size:.3g}, beyond the range that is usable in {dtype}. "
                    "Rescale the data, or set jax_enable_x64."
                )
        with np.errstate(over="ignore"):  # in masked rows
            points = points.astype(dtype)
    if isinstance(weights, np.ndarray) and not is_traced(sample.mask):
        weights = np.where(True if sample.mask is None else sample.mask, weights, 0.0)
        weights = weights / abs(weights).max()
    return sample._replace(points=points, weights=weights, _columns=None, _layout=None)


def _is_rounded(sample: Sample) -> bool:
    if not is_readable(sample.points) or not is_readable(sample.mask):
        return True
    return jnp.issubdtype(sample.points.dtype, jnp.floating) and not loses_digits(sample.points)


def loses_digits(points: AnyArray) -> bool:
    """Whether these are concrete rows of a type that has more digits than the default float."""
    if not is_readable(points):
        return False
    if points.dtype.kind in "iu":
        return bool(points.dtype.itemsize >= 4)
    return bool(points.dtype.itemsize > default_float().itemsize)


def without_masked(sample: Sample) -> Sample:
    """Drop the rows that do not count, if the whole sample is concrete and on the host."""
    all_count = sample.mask is None and sample.weights is None
    if all_count or not all(map(on_host, jax.tree.leaves(sample))):
        return sample
    kept = kept_on_host(sample)
    return jax.tree.map(lambda array: np.asarray(array)[kept], sample._replace(mask=None))


def check_not_blurred(samples: list[Sample], reason: str, share_of_columns: float = 0) -> None:
    """Refuse concrete rows that must become float32, for this reason, if it would flatten them."""
    if not any(loses_digits(sample.points) for sample in samples):
        return
    with np.errstate(all="ignore"):
        blurred, distinct = _blurred(some_rows(samples), [0], _FLATTENING_REACH)
    if np.mean(blurred > distinct / 4) > share_of_columns:
        raise ValueError(
            "Many rows lie so far from 0 that float32 cannot tell them apart, and "
            f"{reason}. Centre them, replace codes such as -99999999 with a flag, or set "
            "jax_enable_x64."
        )
