"""Where the search for an RBF bandwidth starts: the data's scale, and the proxy across a grid."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd._arrays import in_turn, stop_gradient, top, xp
from jmmd._designs.selection import count, subsample
from jmmd._devices import Engine, total
from jmmd._engine.choose import bind_widths
from jmmd._estimators.variance import proxies
from jmmd._formulas.plans import Frame
from jmmd._formulas.terms import Term
from jmmd._kernels.radial import RBF
from jmmd._numerics import quotient, safe_sqrt
from jmmd._optimize.peak import WIDEST
from jmmd._optimize.step import Batch, proxy_on
from jmmd._samples.sample import Sample
from jmmd._scales import GRID_ROWS, Grid, bandwidths, column_scales, sorted_columns

STARTS = 2
_POINTS = 32  # of the grid
_ROWS = 192  # whose distances set its ends
_WILD = 16  # spreads from the median, past which a cell does not count towards the scale
_NOTCHES = 4 / np.log(2)  # the grid's ends are rounded to these, so that they move with the scale
_BELOW, _BELOW_WITH_ARD = 4, 256  # how far the range goes below the grid
_RIVAL = 0.9  # of the best proxy, from which a second peak may be the higher


class Scan(NamedTuple):
    """What a scan found. `low` and `starts` are logs of bandwidths, relative to `base`."""

    base: RBF  # a smooth function of the rows, which scales with them
    low: Array  # the end of the range
    starts: Array  # `(STARTS, bandwidths)`
    heights: Array  # the proxy at those
    rivals: Array  # whether each may lead to the best peak
    sigmas: Array  # of the grid; with ard, as multiples of each column's spread
    curve: Array  # the proxy at each of those


def scanned(
    engine: Engine, key: Array, samples: Sequence[Sample], batch: Batch, columns: int, ard: bool
) -> Scan:
    """Scan bandwidths from near neighbours to the farthest rows, and pick the starts."""
    samples = stop_gradient(samples)
    dtype = batch.probe.dtype
    rows = subsample(engine, key, samples, _ROWS)
    robust = column_scales(engine, sorted_columns(rows), rows.mask.sum(), samples)
    spreads = _spreads(engine, batch, *robust)
    if ard:
        base = xp.where(spreads > 0, spreads, 1) * columns**0.5
    else:
        largest = stop_gradient(spreads.max())
        base = xp.where(
            largest > 0, largest * safe_sqrt(xp.sum(quotient(spreads, largest) ** 2)), 1
        )

    fixed, batch = stop_gradient((base, batch))
    rows, *samples = (s._replace(points=s.points / fixed) for s in (rows, *samples))
    size = xp.minimum(sum(count(engine, sample) for sample in samples), GRID_ROWS)
    ends = xp.log(bandwidths(engine, Grid(2), rows, samples, xp.minimum(4 / size, 0.05)))
    low, high = xp.minimum(xp.round(ends * _NOTCHES) / _NOTCHES, np.log(WIDEST / 2)).astype(dtype)
    steps = np.linspace(0, 1, _POINTS - 1, dtype=dtype)
    grid = xp.append(low + (high - low) * steps, np.log(WIDEST).astype(dtype))
    curve = _curve(engine, batch, fixed, xp.exp(grid))

    chosen, rivals = _highest_peaks(curve)
    if ard:  # a change in a few features may leave no peak, so also start from a middling width
        chosen = xp.append(chosen[:-1], xp.abs(grid - high + np.log(6)).argmin())
    ones = xp.ones(base.size, dtype)
    return Scan(
        base=RBF(1.0)._replace(sigma=base),
        low=(low - np.log(_BELOW_WITH_ARD if ard else _BELOW).item()) * ones,
        starts=grid[chosen, None] * ones,
        heights=curve[chosen],
        rivals=rivals | ard | (np.arange(STARTS) == 0),
        sigmas=xp.exp(grid) * (columns**0.5 if ard else base),
        curve=curve,
    )


def _highest_peaks(curve: Array) -> tuple[Array, Array]:
    """The best places, local peaks first, and whether each is a peak that is near the best."""
    edged, heights = xp.pad(curve, 1, constant_values=-np.inf), xp.nan_to_num(curve)
    peaks = (curve >= edged[:-2]) & (curve >= edged[2:])
    chosen = top(heights + peaks * (xp.ptp(heights) + 1), STARTS)
    near_best = heights[chosen] >= heights.max() - (1 - _RIVAL) * abs(heights.max())
    return chosen, peaks[chosen] & near_best


def _spreads(engine: Engine, batch: Batch, centre: Array, robust: Array) -> Array:
    """Each column's standard deviation, without its wild cells."""
    points = xp.concatenate([rows.data[:, : len(centre)] for rows in batch.rows])
    weight = xp.concatenate([rows.weight for rows in batch.rows])[:, None]
    tame = abs(points - centre) <= _WILD * robust
    z, weight = xp.where(tame, points - centre, 0) / robust, tame * weight
    weight = quotient(weight, total(engine, weight))
    return robust * safe_sqrt(total(engine, weight * (z - total(engine, weight * z)) ** 2))


def _curve(engine: Engine, batch: Batch, base: Array, factors: Array) -> Array:
    if batch.rows[0].unit is not None:  # whose variance takes a table for each bandwidth
        kernels = RBF(1.0)._replace(sigma=xp.multiply.outer(factors, base))
        return in_turn(lambda kernel: proxy_on(engine, kernel, batch).value, kernels, len(factors))
    if base.ndim:
        rows = [side._replace(data=side.data / base) for side in batch.rows]
        batch, base = Batch(batch.probe / base, rows), xp.ones_like(base[0])
    widths = bind_widths(engine, Term("gaussian"), base * factors, Frame(batch.probe))
    return proxies(engine, widths, batch.rows).value
