"""Statistics of the pooled rows under every labelling of a design."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jmmd._arrays import xp
from jmmd._designs.bundles import Pool
from jmmd._designs.restricted import Restricted
from jmmd._devices import Engine
from jmmd._engine.blocks import from_sums
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import WITHIN_STRATA, Quadratic
from jmmd._kernels.base import Kernel

_ROUNDING = 256  # in epsilons of the null's spread: statistics closer than this are tied
_WILD_ROUNDING = 64  # in epsilons of a wild row's sums, which are far above the typical ones


class Relabelled(NamedTuple):
    """One row per kernel, and one column per labelling."""

    mmd2: Array  # unbiased
    density: Array  # the mean k to all other rows, over the rows of x less over those of y
    tolerance: Array  # of mmd2
    density_tolerance: Array
    mean_square: Array  # of k over distinct pairs, for kernels summed over tiles


def relabelled(engine: Engine, pool: Pool, kernels: Sequence[Kernel]) -> Relabelled:
    rows, design = pool
    m, n, size = design.m, design.n, design.size
    found = bind(engine, kernels, frame_of(engine, rows, all_pairs=True)).quadratic(
        rows.points, design
    )
    # Take from k the a(x) + a(y) that makes each row sum to 0. That leaves U alone, and all three
    # blocks then have this sum, or minus it, so nothing cancels even if the sizes are lopsided.
    block = found.form + found.total[:, None] * (m / size) * (n / size) / (size - 1)
    block += 2 * (n - m) / size * found.linear / (size - 2)
    mmd2 = from_sums([block, block, -block], [m * (m - 1), n * (n - 1), m * n])
    density = found.linear / (m * n)
    eps, scarcity = np.finfo(mmd2.dtype).eps, 1 / m + 1 / n
    if isinstance(design, Restricted):
        mmd2, scarcity = _restricted_mmd2(design, found, mmd2), 1 / design.overlap
        density = density - density.mean(axis=1, keepdims=True)
    rounding = _ROUNDING * eps * found.typical
    tolerance = rounding * scarcity + _WILD_ROUNDING * eps * xp.abs(density).max(axis=1)
    return Relabelled(mmd2, density, tolerance, rounding * scarcity**0.5, found.mean_square)


def _restricted_mmd2(design: Restricted, found: Quadratic, mmd2: Array) -> Array:
    """`mmd2` is right for units that are in one sample each, with no strata."""
    if design.stratum is not None:
        centred = found.form - found.form.mean(axis=1, keepdims=True)
        return centred / (design.overlap**2 + WITHIN_STRATA * design.within)
    share, pairs = design.m / design.size, design.m * design.n
    across = (
        (1 - 2 * share) * found.linear + share * (1 - share) * found.total[:, None] - found.form
    )
    return mmd2 - 2 * across / pairs * (design.shared / (pairs - design.shared))
