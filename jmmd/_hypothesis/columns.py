"""Statistics of single columns and of pairs, through ranks, so that no unit or outlier matters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_COSINES = np.arange(2, 8)  # the first cosine is nearly the normal score again
# Each feature's share of a column's p-value: the normal score, its square and the cosines.
_SHARES = np.array([0.5, 0.2, *[0.3 / len(_COSINES)] * len(_COSINES)])


class RankFeatures:
    """A feature map of each column's rank among the first `size` rows of `ordered`.

    `rows` are those rows unsorted. Products are taken for the `max_pairs` most correlated pairs of
    columns: a correlation in either sample shows in the pooled rows too.
    """

    def __init__(self, rows: Array, ordered: Array, size: Any, max_pairs: int) -> None:
        self._ordered, self._width = ordered, rows.shape[1]
        share = (jnp.minimum(jnp.arange(2 * len(ordered) + 1), 2 * size) + 1) / (2 * size + 2)
        share = share.astype(rows.dtype)[:, None]
        score = jax.scipy.special.ndtri(share)
        # Relative to the middle rank, where a constant column lies, so that it gives exact zeros.
        waves = jnp.cos(share * (np.pi * _COSINES).astype(rows.dtype))
        table = jnp.concatenate([score, score**2, waves], axis=1)
        self._table = table - table[size]

        kept = (jnp.arange(len(rows)) < size)[:, None]
        scores = self._per_column(rows)[..., 0]
        scores = kept * (scores - jnp.mean(scores, axis=0, where=kept))
        norms = jnp.linalg.norm(scores, axis=0)
        scores /= jnp.where(norms > 0, norms, 1)
        correlation = scores.T @ scores
        ridge = (1e-3 + self._width / size).astype(rows.dtype)
        self._root = jnp.linalg.cholesky(
            correlation + ridge * jnp.eye(self._width, dtype=rows.dtype)
        )
        self._pairs: Any = np.triu_indices(self._width, 1)
        if len(self._pairs[0]) > max_pairs:
            above = jnp.triu(1 + jnp.abs(correlation), 1)
            self._pairs = jnp.divmod(jax.lax.top_k(above.ravel(), max_pairs)[1], self._width)

    def __call__(self, rows: Array) -> Array:
        features = self._per_column(rows)
        products = features[:, self._pairs[0], 0] * features[:, self._pairs[1], 0]
        return jnp.concatenate([features.reshape(len(rows), -1), products], axis=1)

    def statistics(self, z: Array) -> tuple[dict[str, Array], Array]:
        """From the features' z-scores: named statistics over all columns, and one per column."""
        singles, pairs = jnp.split(z, [self._width * len(_SHARES)])
        singles = singles.reshape(self._width, len(_SHARES), -1)
        squares = singles**2
        whitened = jax.scipy.linalg.solve_triangular(self._root, singles[:, 0], lower=True)
        overall = {
            "location": squares[:, 0].max(axis=0),
            "spread": squares[:, 1].max(axis=0),
            "shape": squares[:, 2:].max(axis=(0, 1)),
            "pairs": jnp.max(pairs**2, axis=0, initial=0),
            "joint location": jnp.sum(whitened**2, axis=0),
        }
        handicap = (2 * np.log(_SHARES / _SHARES[0])).astype(z.dtype)[:, None]
        return overall, (squares + handicap).max(axis=1)

    def _per_column(self, rows: Array) -> Array:
        def twice_the_rank(ordered: Array, values: Array) -> Array:
            return jnp.searchsorted(ordered, values) + jnp.searchsorted(ordered, values, "right")

        return self._table[jax.vmap(twice_the_rank, 1, 1)(self._ordered, rows)]
