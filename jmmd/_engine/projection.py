"""Finite features, and their sums under every labelling of a design."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import stacked, xp
from jmmd._checks import check_fits
from jmmd._designs.selection import hashed
from jmmd._designs.units import Parts
from jmmd._devices import Engine
from jmmd._engine.labellings import WITHIN_STRATA, Labelling
from jmmd._engine.rows import over_rows
from jmmd._engine.sums import Binned, Sums
from jmmd._formulas.interface import AbstractKernel, made_for
from jmmd._formulas.plans import Frame
from jmmd._numerics import cast, middle
from jmmd._pytree import Static
from jmmd._samples.rows import Rows
from jmmd._types import MaybeNone


class Features(NamedTuple):
    """phi less a typical value of it."""

    phi: Partial
    origin: Array
    norms: Array | MaybeNone = None  # |phi - origin|^2 for the rows of the probe

    def __call__(self, points: Array, strata: Array | None = None) -> Array:
        """The rows' features. Random signs by stratum give pairs within one their added weight."""
        values = self.phi(points) - self.origin
        if strata is None:
            return values
        hashes = hashed(hashed(strata)[:, None] + jnp.arange(len(self.origin), dtype=np.uint32))
        signs = 2 * (hashes >> 31).astype(values.dtype) - 1
        return values * (1 + WITHIN_STRATA**0.5 * signs)


class Projection(NamedTuple):
    """Sums of features under each labelling. The last column of each is the plain sum."""

    signed: Array  # (features, labellings), each row counted by its centred label
    norms: Array  # (2, labellings): k within units, by one centred label and by both
    squares: Array  # (features,)


def project(
    engine: Engine,
    maps: list[Features],
    points: Array,
    design: Labelling,
    strata: Array | None = None,
    with_mates: Array | None = None,
) -> Projection:
    """One pass that makes a tile of labels and features, uses it and drops it. One row per map.

    `with_mates` has each row's weighted sum of k with each part of its unit, for each map.
    """
    width = len(maps) * len(maps[0].origin)
    check_fits(32.0 * width * design.columns, f"Sums of {width} features", "Lower num_permutations")
    places = design.places(engine, len(points))
    rows = Rows((points, places.data, strata, with_mates), places.weight)
    return over_rows(engine, Partial(_project, stacked(maps), design), rows).total


def by_cells(
    engine: Engine, features: Features, points: Array, parts: Parts
) -> tuple[Array, Array, Array]:
    """Each cell's weighted sum of the features, the sum of their squares, and each row's."""
    part, weight, *_ = parts.places(engine, len(points))
    visit = Partial(_by_cells, features, Static(parts.cells))
    (sums, squares), norms, _ = over_rows(engine, visit, Rows((points, parts.side[part]), weight))
    return sums.values, squares, norms


def _by_cells(features: Features, cells: Static, rows: Rows) -> Sums:
    """One tile's part of `by_cells`."""
    points, cell = rows.data
    phi = features(points)
    sums = Binned(cell, rows.weight[:, None] * phi, cells.value)
    squares = phi**2
    return Sums((sums, rows.weight @ squares), squares @ jnp.ones_like(phi[0]))


def _project(maps: Features, design: Any, rows: Rows) -> Sums:
    points, places, strata, with_mates = rows.data
    labels = design.centred(design.labels(places), places, rows.weight)
    phi = jax.vmap(lambda features: features(points, strata).T)(maps)
    squares = phi**2
    signed = (phi.reshape(-1, len(labels)) @ labels).reshape(*phi.shape[:2], -1)

    def with_mate(number: int) -> Array:
        mate, _ = design.mate(places, number)
        theirs = design.centred(design.labels(mate), mate, jnp.ones_like(rows.weight))
        return with_mates[..., number].T @ (labels * theirs)

    if with_mates is None:
        norms = squares.sum(axis=1)
        by_label = norms @ labels, norms @ labels**2
    else:
        by_label = with_mates.sum(axis=2).T @ labels, sum(map(with_mate, range(design.depth)))
    return Sums(Projection(signed, jnp.stack(by_label, axis=1), squares @ rows.weight))


def features_of(kernel: AbstractKernel, frame: Frame) -> Features:
    """A finite kernel's features, which stay the same as long as the frame's probe does."""
    return made_for(_features, cast(kernel, frame.probe.dtype), frame)


def _features(kernel: AbstractKernel, frame: Frame) -> Features:
    phi = kernel._features(frame)
    values = phi(frame.probe)
    origin = middle(values)
    return Features(phi, origin, xp.sum((values - origin) ** 2, axis=1))
