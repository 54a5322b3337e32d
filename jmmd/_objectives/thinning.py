"""A few rows that stand for many: greedy herding, and then passes of swaps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd import _random
from jmmd._arrays import each, stage, stop_gradient, xp
from jmmd._call import Call, optional, usable
from jmmd._call.paired import each_usable, side_by_side
from jmmd._checks import check_count, check_key, keyed
from jmmd._designs.selection import arrange, capacity, count, shuffle
from jmmd._designs.units import kept_rows, look_up
from jmmd._devices import Engine, gathered, local_share, places_here
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import Gram, rows_of
from jmmd._estimators.stein import Score, paired_call, stein_gram, with_scores
from jmmd._formulas.interface import check_is_kernel
from jmmd._kernels.base import Kernel
from jmmd._kernels.radial import RBF
from jmmd._objectives.correcting import corrected, whitened
from jmmd._samples.sample import Sample, SampleLike, count_rows
from jmmd._scales import MEDIAN_ROWS, column_bandwidths, median_distance
from jmmd._series import as_draws

_PASSES = 4
# Rows that may be chosen: as many as keep their pairs with all rows in a budget, within a range.
_PAIR_BUDGET, _CANDIDATES, _PER_CHOSEN = 2**34, (4096, 2**16), 8
_CELL_BUDGET = 2**22  # of the rows that are weighted by a score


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

        minimise mmd2(x[indices], x, kernel)

    Rows are added greedily, and each is then swapped for the best other, four times over. Of very
    many rows only a random 4,096 to 65,536 may be chosen. Without a score, all count in the MMD.

    Args:
        key: A JAX random key.
        x: Rows, a pytree of draws or a `Sample`, whose weights and groups shape what is matched.
        size: How many rows to choose.
        kernel: By default an `RBF` at half the median distance, on columns in units of their
            spread. With a score and a kernel, `ksd2(x[indices], score, kernel)` is minimised
            instead, which draws rows towards the modes and ignores the modes' shares.
        score: A function of one row, such as `jax.grad(log_density)`, or its values at the rows.
            The rows are first weighted to fit that density, which corrects a Markov chain's bias
            and warm-up as far as its rows allow. Modes keep their shares.
        engine: How the sums are run.

    Returns:
        The indices of unmasked rows. They are distinct, unless x has weights: a row with a share w
        of those can come `size` w times, rounded up. Bad traced input makes them all -1.

    Examples:
        >>> x = np.repeat([0.0, 10.0], [75, 25])
        >>> print(np.sort(x[jmmd.thin(jax.random.key(0), x, 4)]))
        [ 0.  0.  0. 10.]

    References:
        Chen, Welling and Smola (2010), Super-Samples from Kernel Herding; Riabiz and others (2022),
        Optimal Thinning of MCMC Output.
    """
    size = check_count(size, "size", 1)
    if score is not None:
        call: Call = paired_call(*with_scores(x, score), kernel, whole=True)
    elif kernel is not None and check_is_kernel(kernel)._any_shape():
        call = Call({"x": x}, [kernel], whole=["x"])
    else:
        call = Call({"x": as_draws(x, "x")._replace(_layout=None)}, optional(kernel), whole=["x"])
    rows = count_rows(call.samples[0]) * call.shard_counts(engine)[0]
    if size > rows and call.samples[0].weights is None:
        raise ValueError(f"size is {size:,}, but x has only {rows:,} row(s). Lower it.")
    affordable = _PAIR_BUDGET // rows
    if score is not None:
        affordable = min(affordable, _CELL_BUDGET // call.columns)
    most = max(int(np.clip(affordable, *_CANDIDATES)), _PER_CHOSEN * size)
    core = _from_sample if score is None else _from_density
    return call.run(core, engine, check_key(key), checks_input=True, size=size, most=most)


def _from_sample(
    engine: Engine, key: Array, x: Sample, kernel: Kernel | None = None, *, size: int, most: int
) -> Array:
    scale_key, key = _random.split(key)
    x, kernel = stop_gradient((x, kernel))
    sound = usable(engine, (x, kernel))
    typical = x if x.weights is None else _resampled(engine, scale_key, x, MEDIAN_ROWS)
    kernel = kernel or RBF(column_bandwidths(engine, scale_key, typical) / 2)
    # Features are taken about an origin, which their tiles do not share.
    gram = bind(engine, kernel, frame_of(engine, x), levelled=not kernel._has_features())
    candidates = _candidates(engine, key, x, most)
    # If the candidates are all of x, their own block is symmetric and gives the same means.
    block = (0, 1) if capacity(engine, x) > most else (0, 0)
    (means,) = gram.row_sums(rows_of(engine, candidates, x), [block])
    return _indices(gram, candidates, means, size, sound)


def _from_density(
    engine: Engine,
    key: Array,
    x: Sample,
    scores: Sample,
    kernel: Kernel | None = None,
    *,
    size: int,
    most: int,
) -> Array:
    scale_key, key = _random.split(key)
    x, scores, kernel = stop_gradient((x, scores, kernel))
    candidates = _candidates(engine, key, side_by_side([x, scores]), most)
    sound = each_usable(engine, [x, scores], [kernel, None])
    if kernel is not None:
        means = xp.zeros_like(candidates.points[:, 0])
        return _indices(stein_gram(engine, kernel, candidates), candidates, means, size, sound)
    fitted = _fitted(engine, scale_key, candidates)
    sigma = median_distance(engine, scale_key, _resampled(engine, scale_key, fitted, MEDIAN_ROWS))
    gram = bind(engine, RBF(sigma / 2), frame_of(engine, fitted))
    (means,) = gram.row_sums(rows_of(engine, fitted), [(0, 0)])
    return _indices(gram, candidates._replace(points=fitted.points), means, size, sound)


def _fitted(engine: Engine, key: Array, scored: Sample) -> Sample:
    """The rows with `corrected` weights, and with columns in which an MMD misses little.

    Whitened columns show a narrow ridge, and ranks show what a heavy tail or a far mode would
    dwarf. The rank of a row's length keeps the chosen rows from shrinking to the centre.
    """
    points, scores = xp.split(gathered(engine, scored.points), 2, axis=1)
    weights = corrected(gathered(engine, rows_of(engine, scored)[0].weight), points, scores)
    white, _ = whitened(weights, points, scores)
    columns = xp.column_stack([points, xp.sum(white**2, axis=1)])
    typical = columns[_drawn_places(key, weights, MEDIAN_ROWS)]
    below = each(xp.searchsorted, xp.sort(typical.T), columns.T).T.astype(white.dtype)
    ranks = xp.log((below + 1) / (MEDIAN_ROWS + 1 - below)) / 1.8  # logits, with a spread of 1
    space = xp.column_stack([white, ranks[:, :-1], ranks[:, -1] * white.shape[1] ** 0.5 / 2])
    space, weights = local_share(engine, space), local_share(engine, weights)
    return scored._replace(points=space, weights=weights, groups=None)


def _candidates(engine: Engine, key: Array, x: Sample, most: int) -> Sample:
    """Up to `most` rows in random order, with their indices as `strata`."""
    x = x._replace(mask=kept_rows(x), strata=places_here(engine, len(x.points)).astype(np.int32))
    if x.weights is not None and capacity(engine, x) > most:
        x = _resampled(engine, key, x, most)
    return shuffle(engine, key, x, min(most, capacity(engine, x)))


def _resampled(engine: Engine, key: Array, x: Sample, size: int) -> Sample:
    """Rows with no weights, drawn by their weights. A random few could miss all the heavy ones."""
    places = _drawn_places(key, gathered(engine, rows_of(engine, x)[0].weight), size)
    bare = x._replace(mask=None, weights=None, groups=None)
    return arrange(engine, [bare], lambda slots: look_up(places, slots), size, size)


def _drawn_places(key: Array, weights: Array, size: int) -> Array:
    """One from each of `size` equal parts of the total weight."""
    ends = xp.cumsum(weights)
    within = ((_random.bits(key, (size,)) >> 24).astype(ends.dtype) + 1) / 256
    return xp.searchsorted(ends, (xp.arange(size, dtype=ends.dtype) + within) / size * ends[-1])


def _indices(gram: Gram, candidates: Sample, means: Array, size: int, sound: Array | bool) -> Array:
    engine, quotas = gram.engine, kept_rows(candidates).astype(means.dtype)
    if candidates.weights is not None:
        # Less a little, for rounding and for rows of next to no weight.
        shares = rows_of(engine, candidates)[0].weight
        quotas *= xp.ceil(size * shares * (1 - 1e-5) - 1e-3 / count(engine, candidates))
    points, quotas, indices, diagonal, means = (
        gathered(engine, values)
        for values in (
            candidates.points,
            quotas,
            candidates.strata,
            gram.diagonal(candidates.points),
            means,
        )
    )
    chosen = _greedy(size, gram.columns(points), diagonal, means, quotas)
    return xp.where(sound & (quotas.sum() >= size), indices[chosen], -1)


@functools.partial(stage, static=1)
def _greedy(size: int, column: Partial, diagonal: Array, means: Array, quotas: Array) -> Array:
    """The chosen places. Beside m - 1 others, a row adds (diagonal + 2 Σ k - 2 m mean) / m²."""

    def step(number: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        chosen, sums, unused = state
        old, swapped = chosen[number % size], number >= size
        sums, unused = sums - swapped * column(old), unused.at[old].add(swapped)
        costs = diagonal + 2 * (sums - jnp.minimum(number + 1, size) * means)
        new = jnp.argmin(jnp.where(unused > 0, costs, np.inf))
        return chosen.at[number % size].set(new), sums + column(new), unused.at[new].add(-1)

    start = jnp.zeros_like(diagonal, int, shape=size), jnp.zeros_like(diagonal), quotas
    return jax.lax.fori_loop(0, (1 + _PASSES) * size, step, start)[0]
