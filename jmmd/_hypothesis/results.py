"""What tests return, and how statistics under many labellings become p-values."""

import dataclasses
import math
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jmmd._arrays import each, jax_settings, joined, xp
from jmmd._checks import check_count
from jmmd._numerics import log_sum_exp
from jmmd._pytree import Frozen, is_traced
from jmmd._types import AnyArray, Count, MaybeNone, Real, SomeKernel

_TIED_SCORES = 1e-3
_SHARPNESS = 1.5  # 1 is the harmonic mean of the p-values, and infinity their minimum


class TestResult(Frozen):
    """The outcome of a test.

    Attributes:
        statistic: The observed statistic; larger speaks against the null.
        pvalue: The chance under the null of a statistic at least as large. NaN if the statistic is.
        null_distribution: The statistic under each permutation. For an asymptotic test, evenly
            spaced quantiles of the standard normal.
        kernel: The kernel that was used.
        rows_left_out: With strata or groups, the number of rows that were not used: those of strata
            that one sample lacks, and all but one of each unit if the samples' units are of unlike
            size.
    """

    __test__ = False  # not for pytest to collect

    statistic: Array
    pvalue: Array
    null_distribution: Array
    kernel: SomeKernel
    rows_left_out: Count | None = dataclasses.field(default=None, kw_only=True)

    @jax_settings()
    def reject(self, alpha: ArrayLike = 0.05) -> Array:
        """Whether `pvalue <= alpha`. A NaN p-value never rejects."""
        if not is_traced(alpha) and not np.all((np.asarray(alpha) > 0) & (np.asarray(alpha) < 1)):
            raise ValueError(f"alpha must be between 0 and 1, such as 0.05, but is {alpha}.")
        return self.pvalue <= jnp.asarray(alpha, self.pvalue.dtype)


class TunedTestResult(TestResult):
    """A `TestResult` whose `kernel` was learned, on a random part of the rows.

    Its `statistic` ranks the labellings, and estimates nothing.

    Attributes:
        mmd2: The unbiased MMD² on the other rows, with the learned kernel.
        converged: Whether the ascent that learned the kernel came to rest.
        found_signal: Whether the test rejects at 0.05 and `mmd2` is positive. If not, the kernel
            may be fitted to noise.
    """

    mmd2: Array
    converged: Array | MaybeNone = None
    found_signal: Array | MaybeNone = None


def check_permutations(number: int, name: str = "num_permutations") -> int:
    """The number of permutations, once it is known to be enough."""
    return check_count(number, name, 19, " for a p-value to reach 0.05")


def pvalue(observed: Array, statistics: Array, tolerance: Real) -> Array:
    """The share of `statistics`, which include the observed labelling's, that reach `observed`."""
    size = statistics.shape[-1]
    reaching = xp.sum(statistics >= xp.asarray(observed - tolerance)[..., None], axis=-1)
    # Looked up, because a compiled division can round 50 / 1000 to just above 0.05.
    shares = xp.asarray(np.arange(size + 1) / size, statistics.dtype)
    usable = xp.isfinite(statistics).all(axis=-1) & xp.isfinite(tolerance)
    return xp.where(usable, shares[reaching], xp.nan)


def ranked(statistics: Array, tolerance: Real) -> tuple[Array, Array, Array]:
    """The statistic, p-value and null distribution, where labelling 0 is the observed one."""
    return statistics[0], pvalue(statistics[0], statistics, tolerance), statistics[1:]


def surprise(statistics: Array, tolerance: AnyArray) -> Array:
    """For each member of a family, -log of every labelling's p-value within the set.

    Ranks alone would tie between members and could not exceed log(B + 1). So each labelling also
    gains by its standardised lead over the next one down, as if the tail were exponential.
    """
    return each(_surprise, statistics, tolerance)


def _surprise(statistics: Array, tolerance: Array) -> Array:
    ordered = xp.sort(statistics)
    below = xp.searchsorted(ordered, statistics - tolerance)
    spread = xp.maximum(xp.std(statistics), tolerance)
    lead = xp.where((below > 0) & (spread > 0), (statistics - ordered[below - 1]) / spread, 0)
    ahead = (len(statistics) - below - 1).astype(statistics.dtype)
    scores = np.log(len(statistics)).item() - xp.logaddexp(xp.log(ahead), -lead)
    return xp.where(xp.isfinite(statistics).all(), scores, xp.nan)


def tied_squares(like: Array) -> Array:
    """Squared z-scores are of order 1, and closer than this they are tied."""
    return xp.asarray(np.sqrt(np.finfo(like.dtype).eps))


def fused(
    members: Mapping[str, tuple[Array, Real]], weights: Mapping[str, float]
) -> tuple[Array, Array]:
    """Each member's `surprise`, and a soft maximum over them, under every labelling.

    `members` has statistics and their tolerances by kind. Those of a kind split its weight evenly.
    """
    by_kind = ((values, xp.broadcast_to(tied, len(values))) for values, tied in members.values())
    scores = surprise(*joined(by_kind))
    sizes = [len(values) for values, _ in members.values()]
    shares = np.repeat([weights[name] for name in members], sizes) / np.repeat(sizes, sizes)
    weighted = scores + np.log(shares).astype(scores.dtype)[:, None]
    return scores, log_sum_exp(_SHARPNESS * weighted) / _SHARPNESS


def handicap(weight: float, statistics: int) -> float:
    """What to add to so many squared z-scores, which share this part of the level.

    The largest over all kinds then ranks as the least p-value over its share would.
    """
    return 2 * math.log(weight / max(statistics, 1))


def adjusted_pvalues(by_column: Array) -> Array:
    """Each column's p-value among the largest of all columns, from `(columns, labellings)`."""
    return pvalue(by_column[:, 0], by_column.max(axis=0), tied_squares(by_column))


def ranked_scores(scores: Array) -> tuple[Array, Array, Array]:
    """`ranked`, for a combination of `surprise` values."""
    return ranked(scores, _TIED_SCORES)
