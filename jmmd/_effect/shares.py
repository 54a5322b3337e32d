"""Lower confidence bounds on the share of rows that changed, from rules that flag rows."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd._arrays import normal_quantile, xp
from jmmd._types import Real

_CUTS = 128  # places at which a column may be cut


class SampleWeights(NamedTuple):
    """The pooled rows of all devices. Each sample's weights add up to 1, and are 0 on the other."""

    x: Array
    y: Array
    units_x: Array  # as many independent rows of equal weight would be as informative
    units_y: Array


def least_gap(sides: SampleWeights, in_x: Array, in_y: Array, z: Real) -> Array:
    """A lower bound on y's share less x's: Newcombe's, from Wilson's bound on each."""

    def margin(share: Array, size: Array) -> Array:
        share, pull = xp.clip(share, 0, 1), z**2 / size
        spread = xp.sqrt(pull * (share * (1 - share) + pull / 4))
        return (pull * (share - 0.5) + spread) / (1 + pull)

    return in_y - in_x - xp.hypot(margin(in_y, sides.units_y), margin(1 - in_x, sides.units_x))


class Ordered(NamedTuple):
    """Values in order, those of no weight last, and each sample's share up to every place."""

    values: Array
    x: Array
    y: Array
    size: Array

    def shift(self) -> Array:
        """P(y > x) - P(y < x)."""
        cuts = xp.pad(self.values[1:] != self.values[:-1], 1, constant_values=True)
        below = xp.maximum.accumulate(cuts * self.x)[:-1]  # the share of x before each run of ties
        upto = xp.minimum.accumulate(xp.where(cuts, self.x, 1)[::-1])[-2::-1]
        return xp.sum(xp.diff(self.y) * (below + upto - 1))


def in_order(sides: SampleWeights, values: Array) -> Ordered:
    """One value for each pooled row, sorted, with both samples' running shares."""
    kept = sides.x + sides.y > 0
    values = xp.where(kept, values, np.inf)
    order = xp.argsort(values)
    x, y = (xp.pad(xp.cumsum(side[order], dtype=float), (1, 0)) for side in (sides.x, sides.y))
    return Ordered(values[order], x / x[-1], y / y[-1], kept.sum())


def column_share(sides: SampleWeights, column: Ordered, alpha: float) -> Array:
    """The best bound from any tail or interval of a column. Each kind gets half of `alpha`."""
    odds = column.size ** np.linspace(-1, 1, _CUTS)
    cuts = column.values[((column.size - 1) * (odds / (1 + odds))).astype(int)]
    places = xp.searchsorted(column.values, cuts, "right")
    count = 1 + xp.sum((xp.diff(places) > 0) & (places[1:] < column.size))
    x, y = column.x[places], column.y[places]
    x_within, y_within = (xp.maximum(side[:, None] - side, 0) for side in (x, y))

    def best(in_x: Array, in_y: Array, rules: Array) -> Array:
        z = -normal_quantile(xp.asarray(alpha / 4 / rules, x.dtype))
        gaps = least_gap(sides, in_x, in_y, z), least_gap(sides, 1 - in_x, 1 - in_y, z)
        return xp.maximum(*gaps).max()

    return xp.maximum(xp.maximum(best(x, y, count), best(x_within, y_within, count**2 / 2)), 0)
