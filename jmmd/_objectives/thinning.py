"""A few rows that stand for many: greedy herding, and then passes of swaps."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd import _random
from jmmd._arrays import stage, stop_gradient, xp
from jmmd._call import Call, optional, usable
from jmmd._call.paired import each_usable, side_by_side
from jmmd._checks import check_count, check_key, keyed
from jmmd._designs.selection import capacity, shuffle
from jmmd._designs.units import kept_rows
from jmmd._devices import Engine, gathered, places_here
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import Gram, rows_of
from jmmd._estimators.stein import Score, in_units, paired_call, stein_gram, with_scores
from jmmd._kernels.base import Kernel
from jmmd._kernels.radial import IMQ, RBF
from jmmd._samples.sample import Sample, SampleLike, count_rows
from jmmd._scales import column_bandwidths

_PASSES = 4
# Rows that may be chosen: as many as keep their pairs with all rows in a budget, within a range.
_PAIR_BUDGET, _CANDIDATES, _PER_CHOSEN = 2**34, (4096, 2**16), 8


@keyed
def thin(
    key: Array,
    x: SampleLike,
    size: int,
    kernel: Kernel | None = None,
    *,
    score: Score = None,
    engine: Engine | None = None,
) -> Array:
    """Choose `size` rows that stand for a sample, or for a density.

        minimise mmd2(x[indices], x, kernel),  or with a score ksd2(x[indices], score, kernel)

    Rows are added greedily, and each is then swapped for the best other, four times over. Of more
    than 65,536 rows only a random part may be chosen, but all count in the MMD.

    Args:
        key: A JAX random key.
        x: Rows or a `Sample`. Its weights and groups shape the distribution that is matched.
        size: How many rows to choose.
        kernel: By default an `RBF` at half the median distance or, with a score, an `IMQ` at the
            median, on columns in units of their spread.
        score: As for `ksd2`. The rows are then matched to its density, which corrects the bias of a
            Markov chain as far as its rows allow.
        engine: How the sums are run.

    Returns:
        The indices of distinct, unmasked rows. Bad traced input makes them all -1.

    Examples:
        >>> x = np.repeat([0.0, 10.0], [75, 25])
        >>> print(np.sort(x[jmmd.thin(jax.random.key(0), x, 4)]))
        [ 0.  0.  0. 10.]

    References:
        Chen, Welling and Smola (2010), Super-Samples from Kernel Herding; Riabiz and others (2022),
        Optimal Thinning of MCMC Output.
    """
    size = check_count(size, "size", 1)
    call = (
        Call({"x": x}, optional(kernel), whole=["x"])
        if score is None
        else paired_call(*with_scores(x, score), kernel, whole=True)
    )
    if size > (rows := count_rows(call.samples[0]) * call.shard_counts(engine)[0]):
        raise ValueError(f"size is {size:,}, but x has only {rows:,} row(s). Lower it.")
    most = max(int(np.clip(_PAIR_BUDGET // rows, *_CANDIDATES)), _PER_CHOSEN * size)
    core = _from_sample if score is None else _from_density
    return call.run(core, engine, check_key(key), checks_input=True, size=size, most=most)


def _from_sample(
    engine: Engine, key: Array, x: Sample, given: Any = None, *, size: int, most: int
) -> Array:
    (scale_key, key), (x, given) = _random.split(key), stop_gradient((x, given))
    kernel = given or RBF(column_bandwidths(engine, scale_key, x) / 2)
    # Features are taken about an origin, which their tiles do not share.
    gram = bind(engine, kernel, frame_of(engine, x), levelled=not kernel._has_features())
    few = _candidates(engine, key, x, most)
    block = (0, int(capacity(engine, x) > most))
    (means,) = gram.apply(rows_of(engine, few, x), [block])
    return _indices(gram, few, means, size, usable(engine, (x, given)))


def _from_density(
    engine: Engine, key: Array, x: Sample, scores: Sample, *kernels: Any, size: int, most: int
) -> Array:
    (scale_key, key), (x, scores, kernels) = _random.split(key), stop_gradient((x, scores, kernels))
    given = kernels[0] if len(kernels) > 1 else None
    few = _candidates(engine, key, side_by_side([x, scores]), most)
    few = few if given else in_units(few, column_bandwidths(engine, scale_key, x))
    sound = each_usable(engine, [x, scores], [given, None])
    return _indices(
        stein_gram(engine, given or IMQ(1.0), few), few, 0 * few.points[:, 0], size, sound
    )


def _candidates(engine: Engine, key: Array, x: Sample, most: int) -> Sample:
    """Rows in random order, with their indices as `strata`."""
    x = x._replace(mask=kept_rows(x), strata=places_here(engine, len(x.points)).astype(np.int32))
    return shuffle(engine, key, x, min(most, capacity(engine, x)))


def _indices(gram: Gram, few: Sample, means: Array, size: int, sound: Any) -> Array:
    points, kept, indices, own, means = (
        gathered(gram.engine, values)
        for values in (few.points, kept_rows(few), few.strata, gram.own(few.points), means)
    )
    chosen = _greedy(size, gram.columns(points), xp.where(kept, own, np.inf), means)
    return xp.where(sound & (kept.sum() >= size), indices[chosen], -1)


@functools.partial(stage, static=1)
def _greedy(size: int, column: Partial, own: Array, means: Array) -> Array:
    """Beside m - 1 others, a row adds (own + 2 Σ k - 2 m mean) / m² to MMD²."""

    def step(number: Array, state: Any) -> Any:
        chosen, sums, costs = state
        old, swapped = chosen[number % size], number >= size
        sums = sums - swapped * column(old)
        costs = costs.at[old].set(jnp.where(swapped, own[old], costs[old]))
        new = jnp.argmin(costs + 2 * (sums - jnp.minimum(number + 1, size) * means))
        return chosen.at[number % size].set(new), sums + column(new), costs.at[new].set(np.inf)

    start = jnp.zeros_like(own, int, shape=size), jnp.zeros_like(own), own
    return jax.lax.fori_loop(0, (1 + _PASSES) * size, step, start)[0]
