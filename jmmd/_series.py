"""Time series: how far their dependence reaches, and blocks that are long enough to outlast it."""

import itertools
import math
from collections.abc import Mapping
from typing import overload

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jmmd._arrays import each, for_xp, jax_settings, may_be, stop_gradient, xp
from jmmd._checks import check_count
from jmmd._numerics import mid_ranks, quotient
from jmmd._pytree import is_traced
from jmmd._samples.label_arrays import DESIGNS
from jmmd._samples.layout import flattened, is_tree
from jmmd._samples.sample import Sample, SampleLike, as_sample, mask_of
from jmmd._samples.validate import validate
from jmmd._types import AnyArray, Count, Flag

# Of a block and of its masked start, in units of `_reach`. Of an AR(1) series' dependence between
# blocks, such a gap leaves a twentieth.
_LENGTH, _GAP = 10, 3
_SLIGHT = 0.05  # a reach that needs no gap
_FEWEST_BLOCKS = 6
_FEWEST_MEANS = 16  # from which a correlation is estimated
_FEWEST_ROWS = 32
_CAP = 0.999  # of a correlation


@overload
def time_blocks(x: SampleLike, *, length: int | None = None, chains: bool = False) -> Sample: ...
@overload
def time_blocks(
    x: SampleLike, y: SampleLike, *, length: int | None = None, chains: bool = False
) -> tuple[Sample, Sample]: ...
@jax_settings()
def time_blocks(
    x: SampleLike, y: SampleLike | None = None, *, length: int | None = None, chains: bool = False
) -> Sample | tuple[Sample, ...]:
    """One or two series as samples whose groups are runs of consecutive rows.

        length = max(n^(1/3), 10 R),  R = max of s 2r / (1 - r²)

    R is how far dependence reaches. r is a lower bound on the correlation between neighbouring
    means of s rows, within either series, and the maximum is over s = 1, 2, 4, ... and over each
    column's ranks and their distance from the middle. The 3 R rows after each cut are masked, so
    that blocks are nearly independent. A test's level is then approximate. A trend or a season
    that is slower than the series is long cannot be seen, and counts as a difference.

    Args:
        x: Rows in the order of time, evenly spaced. Mask the gaps.
        y: A second series with the same spacing, from another stretch of time, if there is one.
        length: Rows in a block, if you know better. No row is then masked.
        chains: Each series is `(chains, draws, features)`, `(chains, draws)` or a pytree of arrays
            that start with those two axes. The chains are laid end to end, and no block spans two.

    Returns:
        A `Sample`, or a pair of them, for any estimator or test. A series too short for six blocks
        is refused, and under a transformation comes back as NaN.

    Examples:
        >>> x, y = jmmd.time_blocks(np.arange(7.0), np.arange(6.0), length=3)
        >>> print(x.groups, y.groups)
        [0 0 0 1 1 1 1] [7 7 7 8 8 8]

    References:
        Carlstein (1986), The Use of Subseries Values for Estimating the Variance of a General
        Statistic from a Stationary Sequence.
    """
    blocked = in_blocks({"x": x} if y is None else {"x": x, "y": y}, length, chains)
    return blocked[0] if y is None else tuple(blocked)


def in_blocks(
    named: Mapping[str, SampleLike], length: int | None = None, chains: bool = False
) -> list[Sample]:
    """`time_blocks`, for any number of series."""
    samples = [as_draws(sample, name, chains) for name, sample in named.items()]
    draws = [_draws(sample, name, chains) for name, sample in zip(named, samples, strict=True)]
    if chains:
        samples = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), samples)
    checked = [  # each alone, since the x and y of `independence_test` may differ in width
        validate({name: sample}, any_shape=True, designs=DESIGNS)[0]
        for name, sample in zip(named, samples, strict=True)
    ]
    if any(sample.groups is not None for sample in samples):
        raise ValueError(
            "A sample has groups already. They allow any dependence within them, so "
            "pass it to the test as it is."
        )
    rows = [len(sample.points) for sample in samples]
    if length is None:
        size, gap, enough = _chosen(checked, draws)
    else:
        size, gap, enough = check_count(length, "length", 1), 0, True
        if _fewest_blocks(checked, draws, size) < 2:
            raise ValueError(
                f"A series has {min(rows)} rows, too few for two blocks of {size}. Lower length."
            )

    def cut(sample: Sample, start: int, draws: int) -> Sample:
        chain, places = divmod(xp.arange(len(sample.points)), draws)
        block = xp.maximum(xp.minimum(places // size, draws // size - 1), 0)
        if is_traced(gap) or gap:
            kept = (block == 0) | (places - block * size >= gap)
            sample = sample._replace(mask=kept if sample.mask is None else kept & sample.mask)
        if is_traced(enough):
            sample = sample._replace(points=xp.where(enough, sample.points, np.nan))
        return sample._replace(groups=start + chain * draws + block)

    return list(map(cut, samples, itertools.accumulate([0, *rows]), draws))


def as_draws(x: SampleLike, name: str, chains: bool = False) -> Sample:
    """`as_sample`, but a pytree's leaves may have an axis of chains."""
    if chains and isinstance(x, Sample) and x._layout and x.points.ndim == 2:
        raise ValueError(f"With chains=True, pass the pytree itself as {name}, and not a Sample.")
    if not is_tree(x):
        return as_sample(x, name)
    leaves, structure = jax.tree.flatten(x)
    points, layout = flattened(structure, leaves, 2 if chains else 1, name)
    return as_sample(points, name)._replace(_layout=layout)


def neighbours_alike(rows: AnyArray, margin: float) -> Array:
    """For each column, a lower bound on how neighbouring rows correlate."""
    return neighbour_correlation(rank_features(Sample(rows)), margin).reshape(2, -1).max(axis=0)


def _draws(sample: Sample, name: str, chains: bool) -> int:
    """The rows in one unbroken run."""
    shapes = {array.shape[:2] for array in jax.tree.leaves(sample)}
    if chains and (len(shapes) > 1 or sample.points.ndim < 2):
        raise ValueError(
            f"With chains=True, {name} must be (chains, draws, features) and its mask (chains, "
            f"draws), but its shape is {sample.points.shape}. For one series, leave chains out."
        )
    if chains:
        return sample.points.shape[1]
    return len(sample.points) if sample.points.ndim else 0  # a scalar is refused later


def _fewest_blocks(samples: list[Sample], draws: list[int], size: Count) -> Array:
    """The fewest blocks that any series has. A chain that is shorter than a block is one."""
    series = zip(samples, draws, strict=True)
    return xp.stack([len(s.points) // run * xp.maximum(run // size, 1) for s, run in series]).min()


def _chosen(samples: list[Sample], draws: list[int]) -> tuple[Count, Count, Flag]:
    """The length, the gap, and whether the shortest series is long enough for them."""
    rows = min(len(sample.points) for sample in samples)
    if rows < _FEWEST_ROWS:
        raise ValueError(
            f"A series has {rows} rows, and it takes {_FEWEST_ROWS} to judge dependence. "
            "Give more rows, or a length that you know to be enough."
        )
    bare = [sample._replace(strata=None) for sample in samples]
    reach = xp.stack([_reach(s) for s in for_xp(bare)]).max()
    size = xp.maximum(xp.ceil(_LENGTH * reach), round(rows ** (1 / 3))).astype(int)
    enough = _fewest_blocks(samples, draws, size) >= _FEWEST_BLOCKS
    if not may_be(enough):
        raise ValueError(
            f"Rows stay alike for so long that blocks need {size:,} of them, and each series "
            f"{_FEWEST_BLOCKS * size:,}, but one has {rows:,}. Give longer series, or take out "
            "trends and seasons first, for example by differencing."
        )
    return size, xp.ceil(_GAP * (reach - _SLIGHT)).astype(int), enough


def _reach(sample: Sample) -> Array:
    """How many rows dependence reaches: a long mean's variance across a cut, over one row's."""
    means, span, reaches = rank_features(sample), 1, []
    # Chance alone passes this many standard errors for about one feature and span in all.
    margin = math.sqrt(2 * math.log(means.shape[1] * math.log2(len(means))))
    while len(means) >= _FEWEST_MEANS:
        r = xp.maximum(neighbour_correlation(means, margin).max(), 0)
        reaches.append(span * 2 * r / (1 - r**2))
        means, span = (means[: len(means) // 2 * 2 : 2] + means[1::2]) / 2, 2 * span
    return xp.stack(reaches).max()


def rank_features(sample: Sample) -> Array:
    """Centred ranks, then their centred sizes. Both are 0 in a gap."""
    points = stop_gradient(sample.points).reshape(len(sample.points), -1)
    kept = mask_of(sample)
    ranks = each(lambda column: mid_ranks(column, kept), points.T).T
    features = xp.concatenate([ranks, abs(ranks)], axis=1)
    features = features - features[kept.argmax()]  # so that a constant gives exact zeros
    means = quotient(xp.sum(features, axis=0, where=kept[:, None]), kept.sum())
    return kept[:, None] * (features - means)


def neighbour_correlation(values: Array, margin: ArrayLike, size: ArrayLike | None = None) -> Array:
    """Each column's correlation between a row and the next, less `margin` standard errors.

    The margin is on Fisher's scale. If only the first `size` rows count, they must be centred
    already, and the others 0.
    """
    size = len(values) if size is None else size
    values = values - values.mean(axis=0)
    before, after, squares = values[:-1], values[1:], xp.sum(values**2, axis=0)
    squares = xp.where(squares > 0, squares, 1)
    r = xp.clip(xp.sum(before * after, axis=0) / squares, -_CAP, _CAP)
    # Two rare values that happen to be neighbours give a high r, and a robust error as high.
    robust = xp.sum((before * (after - r * before)) ** 2, axis=0) / squares**2
    error = xp.sqrt(xp.maximum(robust, (1 - r**2) / size)) / (1 - r**2)
    return xp.tanh(xp.arctanh(r) - margin * error)
