"""How new each row looks: far from the rows of x, and among neighbours that are of y.

A few new rows of an embedding are too few to fit a witness to, but distances show them. Columns
are in units of their range here, since a spread would magnify those that are nearly constant. Each
row is measured against the rows of the other slices, so x and y are treated alike.
"""

from typing import NamedTuple

import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import normal_quantile, xp
from jmmd._devices import Engine, total
from jmmd._engine.choose import bind_anchors
from jmmd._kernels.radial import RBF, RationalQuadratic
from jmmd._numerics import quotient
from jmmd._samples import Sample
from jmmd._samples.buckets import extended
from jmmd._scales import distance_quantiles

SLICES = 16  # random parts of the units; each fold of `scores` is four of them
# A sum of (1 + r² / reach)^-power is a soft distance to the nearest row. The reach is a share of
# the median r².
_POWER, _REACH = 16.0, 0.05
_NEAR_SHARE, _VOTE_WIDTH = 0.02, 8**-0.5  # of the pairs; and a bandwidth, in their distance
_USUAL = 1.0  # the normal score up to which a row is not new at all
_TIED = 1e-4  # as a share of the first sign, and also in standard errors of the second
_MOST = 0.2  # the weight with which the newest row gains about 1


class NoveltyCues(NamedTuple):
    """A map from rows and their slices to two signs of being new: distance, and votes for y."""

    ranges: Array
    closeness: Partial
    votes: Partial
    noise: Partial

    def __call__(self, rows: Array, slices: Array) -> Array:
        closeness, votes, noise = (
            xp.take_along_axis(sums(rows / self.ranges), slices[:, None], axis=1)
            for sums in (self.closeness, self.votes, self.noise)
        )
        return xp.concatenate([-closeness, quotient(votes, xp.sqrt(noise))], axis=1)


def novelty_cues(
    engine: Engine, head: Sample, anchors: Sample, in_y: Array, width: int
) -> NoveltyCues:
    """The map to cues for rows padded to `width`. `anchors` have weights, and slices as strata."""
    ranges = xp.ptp(anchors.points, axis=0)
    ranges = xp.where(ranges > 0, ranges, 1)
    head, points = head._replace(points=head.points / ranges), anchors.points / ranges
    near, median = distance_quantiles(engine, head, [head], [_NEAR_SHARE, 0.5])
    others = anchors.weights[:, None] * (anchors.strata[:, None] != xp.arange(SLICES))
    x, y = (
        quotient(votes, votes.sum(axis=0))
        for votes in (others * ~in_y[:, None], others * in_y[:, None])
    )
    soft = RationalQuadratic(median * (_REACH / 2 / _POWER) ** 0.5, alpha=_POWER)
    return NoveltyCues(
        extended(ranges, width, fill=1),
        bind_anchors(engine, soft, points, len(points) * x),
        bind_anchors(engine, RBF(_VOTE_WIDTH * near), points, y - x),
        bind_anchors(engine, RBF(_VOTE_WIDTH * near / 2**0.5), points, (y - x) ** 2),
    )


def novelty(evidence: Array, among: Array, kept: Array) -> Array:
    """How far the normal scores of each row's cues, `among` some rows' cues, pass the usual."""
    shares = (xp.minimum(xp.arange(len(among) + 1), kept.sum()) + 1) / (kept.sum() + 2)
    excess = xp.maximum(normal_quantile(shares.astype(evidence.dtype)) - _USUAL, 0)
    ordered = xp.sort(xp.where(kept[:, None], among, np.inf), axis=0)
    evidence = evidence - _TIED * (abs(evidence) + np.array([0, 1], evidence.dtype))
    first, second = (excess[xp.searchsorted(ordered[:, i], evidence[:, i])] for i in range(2))
    return first + second


def novelty_share(engine: Engine, x: Array, y: Array, new: Array, scores: Array) -> Array:
    """The weight of novelty beside the scores: high, unless those part the samples more clearly.

    `x` and `y` are the samples' weights on this device.
    """
    signed = xp.concatenate([-x, y])

    def z(values: Array) -> Array:
        values = values - total(engine, abs(signed) * values) / 2
        variance = total(engine, abs(signed) * values**2) / 2 * total(engine, signed**2)
        return quotient(total(engine, signed * values), xp.sqrt(variance))

    return _MOST * (1 + xp.tanh(0.75 * (z(new) - xp.maximum(z(scores), 0)))) / 2
