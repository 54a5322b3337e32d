"""Averages of a kernel over pairs of rows: over tiles, or through features in linear time.

Both ways compute with the kernel less some a(x) + a(y), which keeps digits and leaves MMD alone.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jmmd._engine.devices import Engine, largest, total
from jmmd._engine.selection import count, row_weights, take
from jmmd._engine.tiles import Rows, Sums, over_pairs, over_rows, weighted_sum
from jmmd._kernels.base import Kernel, probe_ranks
from jmmd._numerics import middle
from jmmd._samples import Sample


class Moments(NamedTuple):
    """A block of the Gram matrix, as weighted sums that leave out a row's pair with itself."""

    a: Array  # for each row of a, the sum of k over b
    b: Array  # for each row of b, the sum of k over a
    square: Array  # the sum of k^2 over all pairs
    shift: Any = 0.0  # to add to the sum within a sample, see `FeatureSums._lean`


def probe_of(engine: Engine, sample: Sample) -> Array:
    return take(engine, [sample], probe_ranks(count(engine, sample))).points


def pair_sums(
    engine: Engine, kernel: Kernel, probe: Array, levelled: bool = True
) -> "TileSums | FeatureSums":
    """The way to sum `kernel` over rows such as those of `probe`."""
    features = kernel._feature_map(probe)
    if features is None:
        return TileSums(engine, kernel, probe, levelled)
    return FeatureSums(engine, features, probe)


class TileSums:
    """Sums that visit every pair."""

    def __init__(self, engine: Engine, kernel: Kernel, probe: Array, levelled: bool) -> None:
        self.engine, self.probe = engine, probe
        self.embed, self.tile, self.level = kernel._plan(probe, levelled)

    def rows(self, sample: Sample) -> Rows:
        return Rows(self.embed(sample.points), row_weights(self.engine, sample))

    def mmd2(self, x: Rows, y: Rows, unbiased: bool) -> Array:
        def within(rows: Rows) -> Array:
            found = weighted_sum(self.engine, self.tile, rows, None, not unbiased)
            return found / distinct_share(self.engine, rows.weight) if unbiased else found

        between = weighted_sum(self.engine, self.tile, x, y, True)
        return (within(x) - between) + (within(y) - between)

    def moments(self, a: Rows, b: Rows | None = None) -> Moments:
        scale = 1 / self.unit

        def visit(a: Rows, b: Rows, off_diagonal: Any) -> Sums:
            k = off_diagonal(scale * self.tile(a.data, b.data))
            return Sums(a.weight @ ((k * k) @ b.weight), k @ b.weight, a.weight @ k)

        square, for_a, for_b = over_pairs(self.engine, visit, a, b)
        return Moments(for_a, for_a if b is None else for_b, square)

    def mean_at(self, points: Rows, rows: Rows) -> Array:
        """For each point, the weighted sum of k over `rows`."""

        def visit(a: Rows, b: Rows, _: Any) -> Sums:
            return Sums(None, self.tile(a.data, b.data) @ b.weight)

        return over_pairs(self.engine, visit, points, rows).a

    @functools.cached_property
    def _diagonal(self) -> Array:
        rows = self.embed(self.probe)
        return jnp.diag(self.tile(rows, rows))

    @property
    def diagonal(self) -> Array:
        """k(x, x) for the rows of the probe, in `unit`."""
        return self._diagonal / self.unit

    @functools.cached_property
    def unit(self) -> Array:
        """The kernel's size, in which `moments` are given so that their squares stay in range."""
        size = jax.lax.stop_gradient(jnp.maximum(abs(self._diagonal).max(), abs(self.level)))
        return jnp.where(size > 0, size, 1)


class FeatureSums:
    """The same sums for k = phi(x) . phi(y), holding one tile of features at a time."""

    unit = 1.0

    def __init__(self, engine: Engine, features: Callable[[Array], Array], probe: Array) -> None:
        self.engine, self.features, self.probe = engine, features, probe
        self.origin = middle(features(probe))

    def centred(self, points: Array) -> Array:
        return self.features(points) - self.origin

    def rows(self, sample: Sample) -> Rows:
        return Rows(sample.points, row_weights(self.engine, sample))

    def _over(self, rows: Rows, visit: Callable[[Array, Any], Sums]) -> Sums:
        return over_rows(self.engine, lambda t: visit(self.centred(t.data), t.weight), rows)

    def _lean(self, rows: Rows) -> Rows:
        """Add a second weight, exactly 0 if the first ones are equal.

        Leaving out the diagonal counts heavy rows a little less, so with unequal weights centring
        does change U. Twice origin . sum(lean * phi) puts that back.
        """
        gap = largest(self.engine, rows.weight) - rows.weight
        lean = rows.weight * (gap - total(self.engine, rows.weight * gap))
        return rows._replace(weight=(rows.weight, lean))

    def mmd2(self, x: Rows, y: Rows, unbiased: bool) -> Array:
        def visit(phi: Array, weights: tuple[Array, Array]) -> Sums:
            w, lean = weights
            return Sums((w @ phi, 2 * lean @ phi @ self.origin - w**2 @ jnp.sum(phi**2, axis=1)))

        means, value = [], jnp.zeros((), self.origin.dtype)
        for rows in (x, y):
            mean, correction = self._over(self._lean(rows), visit).total
            means.append(mean)
            if unbiased:
                repeated = total(self.engine, rows.weight**2)
                distinct = distinct_share(self.engine, rows.weight)
                value += (repeated * (mean @ mean) + correction) / distinct
        return value + jnp.sum((means[0] - means[1]) ** 2)

    def moments(self, a: Rows, b: Rows | None = None) -> Moments:
        def spread(phi: Array, weights: tuple[Array, Array]) -> Sums:
            w, lean = weights
            norms = w * jnp.sum(phi**2, axis=1)
            return Sums((w @ phi, (phi.T * w) @ phi, norms @ norms, lean @ phi), norms)

        def against(rows: Rows, mean: Array) -> Array:
            return self._over(rows, lambda phi, _: Sums(None, phi @ mean)).a

        (mean_a, outer_a, diagonal, lean), norms, _ = self._over(self._lean(a), spread)
        if b is None:
            sums = against(a, mean_a) - norms
            return Moments(sums, sums, jnp.sum(outer_a**2) - diagonal, 2 * lean @ self.origin)
        mean_b, outer_b, *_ = self._over(self._lean(b), spread).total
        return Moments(against(a, mean_b), against(b, mean_a), jnp.sum(outer_a * outer_b))

    def mean_at(self, points: Rows, rows: Rows) -> Array:
        mean = self._over(rows, lambda phi, w: Sums(w @ phi)).total + self.origin
        return self._over(points, lambda phi, _: Sums(None, (phi + self.origin) @ mean)).a

    @property
    def diagonal(self) -> Array:
        return jnp.sum(self.centred(self.probe) ** 2, axis=1)


def others(engine: Engine, weights: Array) -> Array:
    """For each row, the weight of all other rows, even if one row has nearly all of it."""
    whole = total(engine, weights)
    heavy = weights > 0.75 * whole
    return jnp.where(heavy, total(engine, jnp.where(heavy, 0, weights)), whole - weights)


def distinct_share(engine: Engine, weights: Array) -> Array:
    """The weight of the pairs of two different rows."""
    return total(engine, weights * others(engine, weights))
