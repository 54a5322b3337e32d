"""What tests return, and how statistics under many labellings become p-values."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._pytree import Frozen, is_traced
from jmmd._samples import check_count

_TIED_SCORES = 1e-3


class TestResult(Frozen):
    """The outcome of a test.

    Attributes:
        statistic: The observed statistic; larger speaks against the null.
        pvalue: The chance under the null of a statistic at least as large. NaN if the statistic is.
        null_distribution: The statistic under each permutation. For an asymptotic test, evenly
            spaced quantiles of the standard normal.
        kernel: The kernel that was used.
    """

    __test__ = False  # not for pytest to collect

    statistic: Array
    pvalue: Array
    null_distribution: Array
    kernel: Any

    def reject(self, alpha: Any = 0.05) -> Array:
        """Whether `pvalue <= alpha`. A NaN p-value never rejects."""
        if not is_traced(alpha) and not np.all((np.asarray(alpha) > 0) & (np.asarray(alpha) < 1)):
            raise ValueError(f"alpha must be between 0 and 1, such as 0.05, but is {alpha}.")
        return self.pvalue <= jnp.asarray(alpha, self.pvalue.dtype)


def check_permutations(num_permutations: Any) -> int:
    return check_count(num_permutations, "num_permutations", 19, " for a p-value to reach 0.05")


def pvalue(observed: Array, statistics: Array, tolerance: Any) -> Array:
    """The share of `statistics`, which include the observed labelling's, that reach `observed`."""
    size = statistics.shape[-1]
    reaching = jnp.sum(statistics >= (observed - tolerance)[..., None], axis=-1)
    # Looked up, because a compiled division can round 50 / 1000 to just above 0.05.
    shares = jnp.asarray(np.arange(size + 1) / size, statistics.dtype)
    usable = jnp.isfinite(statistics).all(axis=-1) & jnp.isfinite(tolerance)
    return jnp.where(usable, shares[reaching], jnp.nan)


def ranked(statistics: Array, tolerance: Any) -> tuple[Array, Array, Array]:
    """The statistic, p-value and null distribution, where labelling 0 is the observed one."""
    return statistics[0], pvalue(statistics[0], statistics, tolerance), statistics[1:]


@jax.vmap
def surprise(statistics: Array, tolerance: Array) -> Array:
    """For each member of a family, -log of every labelling's p-value within the set.

    Ranks alone would tie between members and could not exceed log(B + 1). So each labelling also
    gains by its standardised lead over the next one down, as if the tail were exponential.
    """
    ordered = jnp.sort(statistics)
    below = jnp.searchsorted(ordered, statistics - tolerance)
    spread = jnp.maximum(jnp.std(statistics), tolerance)
    lead = jnp.where((below > 0) & (spread > 0), (statistics - ordered[below - 1]) / spread, 0)
    ahead = (len(statistics) - below - 1).astype(statistics.dtype)
    found = np.log(len(statistics)).item() - jnp.logaddexp(jnp.log(ahead), -lead)
    return jnp.where(jnp.isfinite(statistics).all(), found, jnp.nan)


def ranked_scores(scores: Array) -> tuple[Array, Array, Array]:
    """`ranked`, for a combination of `surprise` values."""
    return ranked(scores, _TIED_SCORES)
