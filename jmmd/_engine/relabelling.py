"""The one permutation mechanism: statistics of the pooled rows under many labellings at once.

The rows are pooled in the order of one random permutation, and labelling b gives the row at place
p the label of rank permutation_b(p). The first permutation is the one that ordered the rows, so
labelling 0 is the observed one. Under the null the pooled rows say nothing about which of the
permutations that was. Whatever is computed from them alone, rounding included, leaves the test
exact, and the permutations need only be independent and alike.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._engine.devices import Engine, check_fits
from jmmd._engine.selection import (
    arrange,
    capacity,
    count,
    draw_permutations,
    permute,
    places_here,
    take,
)
from jmmd._engine.sums import FeatureSums, probe_of
from jmmd._engine.tiles import Rows, Sums, for_costly_visits, over_pairs, over_rows
from jmmd._kernels.base import Kernel
from jmmd._kernels.family import Group, group
from jmmd._samples import Sample

_MAX_LABEL_BYTES = {"cpu": 2**30}  # accelerators get through more rows, and are allowed 8 GiB
_ROUNDING = 256  # in epsilons of the null's spread: statistics closer than this are tied


class Relabelled(NamedTuple):
    """One row per kernel, and one column per labelling."""

    mmd2: Array  # unbiased
    density: Array  # the mean k to all other rows, over the rows of x less over those of y
    tolerance: Array  # of mmd2
    density_tolerance: Array
    mean_square: Array  # of k over distinct pairs, for kernels summed over tiles


class Projection(NamedTuple):
    """Sums of features over the rows; the last column of each is the plain sum."""

    signed: Array  # (features, labellings + 1), each row counted by its centred label
    norms: Array  # (2, labellings + 1): |phi|^2, by the centred label and by its square
    squares: Array  # (features,)


class Pool:
    """Two samples pooled and shuffled, with `num_permutations` labellings beside the observed one.

    The last `held` rows of either sample keep their labels in all of them.
    """

    def __init__(
        self,
        engine: Engine,
        key: Array,
        x: Sample,
        y: Sample,
        num_permutations: int,
        held: tuple[Any, Any] = (0, 0),
    ) -> None:
        check_fits(96.0 * num_permutations, "The permutations", "Lower num_permutations", 2**30)
        m, n = count(engine, x), count(engine, y)
        self.engine, self.size = engine, m + n
        self.m, self.n = jnp.asarray(m, x.points.dtype), jnp.asarray(n, x.points.dtype)
        # Ranks run over the free rows of x, the free rows of y, the held of x, the held of y.
        self._free_x, self._free, self._held_x = m - held[0], m + n - sum(held), held[0]
        self._bits = draw_permutations(key, (num_permutations + 2,))

        def source(places: Any) -> Array:
            rank = permute(self._bits[..., 0], places, self._free)
            free_y = (rank >= self._free_x) & (rank < self._free)
            held_x = (rank >= self._free) & self._in_x(rank)
            return rank + free_y * held[0] - held_x * (n - held[1])

        self.rows = arrange(engine, [x, y], source, capacity(engine, x, y), self.size)
        self._places = places_here(engine, len(self.rows.points))
        self._weight = (self._places < self.size).astype(x.points.dtype)

    def head(self, size: int) -> Sample:
        """A subsample that is blind to the labels, the same on every device."""
        ranks = jnp.arange(min(size, capacity(self.engine, self.rows)))
        return take(self.engine, [self.rows], ranks)._replace(mask=ranks < self.size)

    def transform(self, function: Callable[[Array], Array]) -> None:
        """Apply a map that is blind to the labels to every row."""
        self.rows = self.rows._replace(points=function(self.rows.points))

    def statistics(
        self, kernels: Sequence[Kernel], extra: Sequence[Callable[[Array], Array]] = ()
    ) -> tuple[Relabelled, list[Projection]]:
        """Each kernel's statistics, and the projections of the `extra` feature maps."""
        probe = probe_of(self.engine, self.rows)
        maps = {i: f for i, kernel in enumerate(kernels) if (f := kernel._feature_map(probe))}
        centred = [FeatureSums(self.engine, f, probe).centred for f in maps.values()]
        projections = self._project([*centred, *extra])
        parts = [([i], self._from_projection(p)) for i, p in zip(maps, projections, strict=False)]
        tiled = {i: kernel for i, kernel in enumerate(kernels) if i not in maps}
        parts += [(each.members, self._from_tiles(each)) for each in group(tiled, probe)]
        order = np.argsort([i for members, _ in parts for i in members])
        joined = jax.tree.map(lambda *a: jnp.concatenate(a)[order], *(part for _, part in parts))
        return joined, projections[len(maps) :]

    def z_scores(self, projection: Projection) -> Array:
        """Each feature's difference of means over its standard deviation across labellings."""
        size = self.m + self.n
        spread = projection.squares - projection.signed[:, -1] ** 2 / size
        variance = (spread * self.m * self.n / (size * (size - 1)))[:, None]
        return projection.signed[:, :-1] * jnp.where(variance > 0, variance, jnp.inf) ** -0.5

    def _in_x(self, rank: Array) -> Array:
        return (rank < self._free_x) | ((rank >= self._free) & (rank < self._free + self._held_x))

    def _labels(self, places: Array) -> Array:
        return self._in_x(permute(self._bits, places[:, None], self._free))

    def _centred(self, labels: Array, weight: Array) -> Array:
        """Labels that sum to 0, so that no sum below cancels, and a last column of ones."""
        plain = jnp.arange(labels.shape[1]) == labels.shape[1] - 1
        centred = jnp.where(labels, self.n, -self.m) / (self.m + self.n)
        return weight[:, None] * jnp.where(plain, 1, centred)

    @functools.cached_property
    def _all_labels(self) -> Array:
        check_fits(
            len(self._places) * self._bits.shape[-1],
            f"An exact test of {len(self._places)} rows, whose time is quadratic too,",
            "Lower num_permutations",
            _MAX_LABEL_BYTES.get(jax.default_backend(), 2**33),
        )
        places = Rows(self._places, None)
        return over_rows(self.engine, lambda t: Sums(None, self._labels(t.data)), places).a

    def _project(self, maps: list[Callable[[Array], Array]]) -> list[Projection]:
        """One pass that makes a tile of labels and features, uses it and drops it."""
        if not maps:
            return []
        width = sum(jax.eval_shape(f, self.rows.points[:1]).shape[1] for f in maps)
        size = 12.0 * width * self._bits.shape[-1]
        check_fits(size, f"Sums of {width} features", "Lower num_permutations")

        def visit(tile: Rows) -> Sums:
            labels = self._centred(self._labels(tile.data[1]), tile.weight)
            found = []
            for features in maps:
                phi = features(tile.data[0])
                norms = jnp.sum(phi**2, axis=1)
                by_label = jnp.stack([norms @ labels, norms @ labels**2])
                found.append(Projection(phi.T @ labels, by_label, tile.weight @ phi**2))
            return Sums(found)

        rows = Rows((self.rows.points, self._places), self._weight)
        return over_rows(self.engine, visit, rows).total

    def _from_projection(self, projection: Projection) -> Relabelled:
        signed, norms, _ = projection
        quadratic = jnp.sum(signed**2, axis=0) - norms[1]
        linear = signed[:, -1] @ signed - norms[0]
        typical = norms[0, -1] / (self.m + self.n)
        return self._finish(quadratic[None], linear[None], typical[None], jnp.nan * typical[None])

    def _from_tiles(self, kernels: Group) -> Relabelled:
        def visit(a: Rows, b: Rows, off_diagonal: Any) -> Sums:
            va, vb = self._centred(a.data[1], a.weight), self._centred(b.data[1], b.weight)

            def reduce(tile: Array, level: Array) -> tuple[Array, Array, Array]:
                k = off_diagonal(tile)
                sums = k @ vb
                linear = (sums[:, -1] @ va + a.weight @ sums) / 2
                squares = (k * (1 / _unit(level))) ** 2
                return jnp.sum(va * sums, axis=0), linear, a.weight @ (squares @ b.weight)

            return Sums(kernels.each_tile(reduce, a.data[0], b.data[0]))

        rows = Rows((kernels.embed(self.rows.points), self._all_labels), self._weight)
        quadratic, linear, square = over_pairs(
            for_costly_visits(self.engine, rows), visit, rows
        ).total
        pairs, levels = (self.m + self.n) * (self.m + self.n - 1), kernels.levels
        typical = _unit(levels) * jnp.sqrt(square / pairs)
        mean_square = typical**2 + 2 * levels * quadratic[:, -1] / pairs + levels**2
        return self._finish(quadratic, linear, typical, mean_square)

    def _finish(
        self, quadratic: Array, linear: Array, typical: Array, mean_square: Array
    ) -> Relabelled:
        """U from v'Kv, v'K1 and 1'K1, for centred labels v and K with a zero diagonal."""
        m, n, size = self.m, self.n, self.m + self.n
        in_x, in_y = 1 / (m * (m - 1)), 1 / (n * (n - 1))
        expected = -quadratic[:, -1:] * (m / size) * (n / size) / (size - 1)
        mmd2 = (in_x + in_y + 2 / (m * n)) * (quadratic[:, :-1] - expected)
        mmd2 += 2 / size * (in_x - in_y) * linear[:, :-1]
        eps = jnp.finfo(mmd2.dtype).eps
        rounding, scarcity = _ROUNDING * eps * typical, 1 / m + 1 / n
        density = linear[:, :-1] / (m * n)
        # The second term is for a wild row, whose sums are far above the typical ones.
        tolerance = rounding * scarcity + 16 * eps * jnp.abs(density).max(axis=1)
        return Relabelled(mmd2, density, tolerance, rounding * scarcity**0.5, mean_square)


def _unit(level: Array) -> Array:
    """A size in which the values of an unbounded kernel can be squared."""
    return jnp.maximum(jnp.abs(level), 1)
