"""Statistics of the pooled rows under every labelling of a design."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jmmd._arrays import at, in_turn, xp
from jmmd._checks import check_fits
from jmmd._designs.bundles import Bundled, Pool
from jmmd._designs.restricted import Restricted
from jmmd._devices import Engine
from jmmd._engine.blocks import from_sums
from jmmd._engine.choose import bind_many, frame_of
from jmmd._engine.labellings import WITHIN_STRATA, Quadratic, Tables
from jmmd._engine.projection import Features, by_cells, project
from jmmd._kernels.base import Kernel
from jmmd._types import Real

_ROUNDING = 256  # in epsilons of the null's spread: statistics closer than this are tied
_WILD_ROUNDING = 64  # in epsilons of a wild row's sums, which are far above the typical ones
# The most pooled rows, and the most bytes for their labels if they fill no bundles.
_CPU_LIMITS, _ACCELERATOR_LIMITS = (2**20 + 2**16, 2**30), (2**23, 2**33)
_QUICKER = "two_sample_test, or a kernel from random_features or nystrom"


class Relabelled(NamedTuple):
    """One row per kernel, and one column per labelling."""

    mmd2: Array  # unbiased
    density: Array  # the mean k to all other rows, over the rows of x less over those of y
    tolerance: Array  # of mmd2
    density_tolerance: Array
    mean_square: Array  # of k over distinct pairs, for kernels summed over tiles


def relabelled(engine: Engine, pool: Pool, kernels: Sequence[Kernel]) -> Relabelled:
    """Each kernel's statistics under every labelling of the pool."""
    rows, design = pool.rows, pool.design
    grams = bind_many(engine, kernels, frame_of(engine, rows, all_pairs=True))

    stored = len(rows.points) * design.columns
    most_rows, most_labels = _CPU_LIMITS if jax.default_backend() == "cpu" else _ACCELERATOR_LIMITS
    large = len(rows.points) > most_rows or stored > most_labels
    slow = large and grams.takes_all_pairs(isinstance(design, Restricted))
    if slow and len(rows.points) > most_rows:
        raise MemoryError(
            f"A test of {len(rows.points):,} rows over all their pairs is past the limit of "
            f"{most_rows:,} per device. Take linear time with {_QUICKER}."
        )

    def by_table(bundled: Bundled) -> Quadratic:
        return _from_tables(grams.tables(rows.points, bundled.parts), bundled)

    def by_rows() -> Quadratic:
        if not slow:
            return grams.quadratic(rows.points, design)
        if len(design.rooms) == 1:  # or else the counts are traced, and a table may yet serve
            what = f"The labels of {len(rows.points):,} rows that fill no bundles"
            remedy = f"Lower num_permutations, or take linear time with {_QUICKER}"
            check_fits(stored, what, remedy, most_labels)
        unknown = xp.full((len(kernels), design.columns - 1), np.nan, design.m.dtype)
        return Quadratic(unknown, unknown, unknown[:, 0], unknown[:, 0], unknown[:, 0])

    sums = pool.summed(engine, by_table, by_rows)
    shared = design.shared if isinstance(design, Restricted) else 0
    mmd2 = unbiased_mmd2(sums.form, sums.linear, sums.total, design.m, design.n, shared)
    density = sums.linear / (design.m * design.n)
    eps, scarcity = np.finfo(mmd2.dtype).eps, 1 / design.m + 1 / design.n
    if isinstance(design, Restricted):
        density, scarcity = density - density.mean(axis=1, keepdims=True), 1 / design.overlap
        if design.stratum is not None:
            centred = sums.form - sums.form.mean(axis=1, keepdims=True)
            mmd2 = centred / (design.overlap**2 + WITHIN_STRATA * design.within)
    # An entry of a table is rounded as a whole, where the roundings of its terms would cancel.
    rounding = (_ROUNDING + design.size / design.bundles).astype(mmd2.dtype) * eps * sums.typical
    tolerance = rounding * scarcity + _WILD_ROUNDING * eps * xp.abs(density).max(axis=1)
    return Relabelled(mmd2, density, tolerance, rounding * scarcity**0.5, sums.mean_square)


def labelled_sums(
    engine: Engine, pool: Pool, features: Features, points: Array
) -> tuple[Array, Array]:
    """Each feature's sum under each labelling's centred labels, and the sum of its square.

    The first is `(features, labellings + 1)`, and its last column is the plain sum.
    """

    def by_table(bundled: Bundled) -> tuple[Array, Array]:
        sums, squares, _ = by_cells(engine, features, points, bundled.parts)
        return sums.T @ bundled.labels, squares

    def by_rows() -> tuple[Array, Array]:
        projection = at(project(engine, [features], points, pool.design), 0)
        return projection.signed, projection.squares

    return pool.summed(engine, by_table, by_rows)


def unbiased_mmd2(
    form: Array, linear: Array, total: Array, m: Array, n: Array, shared: Real
) -> Array:
    """MMD² from a `Quadratic`'s sums, for m and n units of which `shared` are in both samples."""
    size, total, pairs = m + n, total[..., None], m * n
    # Take from k the a(x) + a(y) that makes each row sum to 0. That leaves MMD² alone. All three
    # blocks then have this sum, or minus it, so nothing cancels even if the sizes are lopsided.
    block = form + total * (m / size) * (n / size) / (size - 1)
    block += 2 * (n - m) / size * linear / (size - 2)
    mmd2 = from_sums([block, block, -block], [m * (m - 1), n * (n - 1), pairs])
    across = (n - m) / size * linear + (m / size) * (n / size) * total - form
    return mmd2 - 2 * across / pairs * (shared / (pairs - shared))


def forms_of(table: Array, labels: Array) -> tuple[Array, Array]:
    """v'Tv and v'T1 for each column v of `labels`."""
    return xp.sum(labels * (table @ labels), axis=0), table.sum(axis=0) @ labels


def _from_tables(tables: Tables, bundled: Bundled) -> Quadratic:
    sums, labels, strata = tables.sums, bundled.labels[:, :-1], bundled.strata
    if strata is not None:
        sums = xp.where(strata[:, None] == strata, (1 + WITHIN_STRATA) * sums, sums)
    form, linear = in_turn(lambda table: forms_of(table, labels), sums, len(sums))
    return Quadratic(form, linear, sums.sum(axis=2).sum(axis=1), tables.typical, tables.mean_square)
