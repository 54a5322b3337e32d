"""The recommended test: many kinds of statistic under one set of permutations."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._engine.compiled import compiled
from jmmd._engine.devices import Engine
from jmmd._engine.relabelling import Pool
from jmmd._hypothesis.aggregated import AggregatedTestResult, chosen_from
from jmmd._hypothesis.columns import RankFeatures
from jmmd._hypothesis.results import check_permutations, pvalue, ranked_scores, surprise
from jmmd._kernels.base import Kernel, prepare_family
from jmmd._kernels.features import random_features
from jmmd._kernels.radial import RBF, Laplace, Radial
from jmmd._pytree import STATIC
from jmmd._samples import Sample, SampleLike, check_key
from jmmd._scales import QUANTILE_ROWS, column_scales, distance_quantiles, sorted_columns

EXACT_ROWS = 8192
MAX_COLUMNS = 4096
_RANK_ROWS = 2048
_GRIDS = ((RBF, 8), (Laplace, 4))
# How the level is shared. Kernels split their kind's share evenly.
_WEIGHTS = {
    "mmd2": 0.6,
    "density": 0.19,
    "location": 0.06,
    "spread": 0.025,
    "shape": 0.025,
    "pairs": 0.025,
    "joint location": 0.075,
}
_SHARPNESS = 1.5  # 1 is the harmonic mean of the p-values, and infinity their minimum


class TwoSampleTestResult(AggregatedTestResult):
    """An `AggregatedTestResult` that also says which columns changed.

    Its `kernel` has the columns' scales folded in, so it applies to your own rows.

    Attributes:
        feature_pvalues: For each column, a p-value for a change in its own distribution, adjusted
            for the number of columns. A change in how columns relate does not show here.
        linear_time: Whether the kernels were replaced by random features, as they are past 8192
            pooled rows. The level is exact either way.
    """

    feature_pvalues: Array
    linear_time: bool = dataclasses.field(metadata=STATIC)


def two_sample_test(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    *,
    num_permutations: int = 1999,
    engine: Engine | None = None,
) -> TwoSampleTestResult:
    """An exact test of whether two samples of independent rows come from one distribution.

    It needs no options and no split, and does not depend on any column's unit. One p-value covers
    the MMD at thirteen bandwidths, the pooled density at each sample's rows, and each column's and
    each pair's ranks. The statistic is -log of a weighted soft minimum of their p-values.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 200, 3))
        >>> result = jmmd.two_sample_test(jax.random.key(0), x, y * [1, 2, 1])
        >>> print(result.reject(), result.feature_pvalues <= 0.05)
        True [False  True False]
    """
    size = check_permutations(num_permutations)
    _, (x, y) = prepare_family([], {"x": x, "y": y}, min_rows=2, unweighted=True)
    if x.points.shape[1] > MAX_COLUMNS:
        raise ValueError(
            f"The rows have {x.points.shape[1]} features, past the limit of {MAX_COLUMNS}. "
            "Project them to fewer, or use fuse_test."
        )
    rows = len(x.points) + len(y.points)
    # Fewer features as rows grow, so that neither power nor time jumps at the switch.
    features = 0 if rows <= EXACT_ROWS else 2 ** min(max(24 - rows.bit_length(), 7), 10)
    return _two_sample_test(engine, check_key(key), x, y, num_permutations=size, features=features)


@compiled
def _two_sample_test(
    engine: Engine, key: Array, x: Sample, y: Sample, num_permutations: int, features: int
) -> TwoSampleTestResult:
    pool_key, feature_key = jax.random.split(key)
    pool = Pool(engine, pool_key, x, y, num_permutations)
    head = pool.head(_RANK_ROWS)
    size, ordered = head.mask.sum(), sorted_columns(head)
    centre, scale = column_scales(engine, ordered, size, [pool.rows])

    def standardised(rows: Array) -> Array:
        return jnp.clip((rows - centre) / scale, -1e15, 1e15)

    pool.transform(standardised)
    ordered = jnp.where(jnp.isfinite(ordered), standardised(ordered), jnp.inf)
    ranks = RankFeatures(standardised(head.points), ordered, size, 512 if features else 2048)
    kernels = _grid(pool)
    used: list[Kernel] = list(kernels)
    if features:
        keys = jax.random.split(feature_key, len(kernels))
        used = [
            random_features(key, kernel, dim=len(scale), num_features=features)
            for key, kernel in zip(keys, kernels, strict=True)
        ]
    found, (projection,) = pool.statistics(used, [ranks])
    overall, by_column = ranks.statistics(pool.z_scores(projection))

    # Squared z-scores are of order 1, and closer than this they are tied.
    tied = jnp.sqrt(jnp.finfo(scale.dtype).eps)
    members = {
        "mmd2": (found.mmd2, found.tolerance),
        "density": (jnp.abs(found.density), found.density_tolerance),
        **{name: (values[None], tied[None]) for name, values in overall.items()},
    }
    scores = surprise(*(jnp.concatenate(part) for part in zip(*members.values(), strict=True)))
    shares = [
        _WEIGHTS[name] / len(values)
        for name, (values, _) in members.items()
        for _ in range(len(values))
    ]
    weighted = scores + np.log(shares).astype(scores.dtype)[:, None]
    combined = jax.nn.logsumexp(_SHARPNESS * weighted, axis=0) / _SHARPNESS
    own_units = [kernel._replace(sigma=kernel.sigma * scale) for kernel in kernels]
    return TwoSampleTestResult(
        *ranked_scores(combined),
        chosen_from(own_units, scores[: len(kernels), 0].argmax(), scores.dtype),
        pvalue(found.mmd2[:, 0], found.mmd2, found.tolerance),
        pvalue(by_column[:, 0], by_column.max(axis=0), tied),
        linear_time=bool(features),
    )


def _grid(pool: Pool) -> list[Radial]:
    """Bandwidths from the near neighbours up, closer together where kernels differ most."""
    rows = pool.head(QUANTILE_ROWS)
    kernels: list[Radial] = []
    near_share = jnp.clip(10 / pool.size, 0.002, 0.01)
    for kind, count in _GRIDS:
        near, far = distance_quantiles(
            pool.engine, rows, [pool.rows], [near_share, 0.95], kind is Laplace
        )
        steps = (np.linspace(0, 1, count) ** 1.4).astype(near.dtype)
        if kind is RBF:  # with many features even near pairs are far, and a tight clump is missed
            kernels.append(RBF(near / 5))
        kernels += map(kind, near / 2 * (3 * far / near) ** steps)
    return kernels
