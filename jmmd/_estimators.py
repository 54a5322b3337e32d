"""Estimators of the MMD, its witness and its error."""

import jax
import jax.numpy as jnp
from jax import Array

from jmmd._engine.compiled import PerRow, compiled
from jmmd._engine.devices import Engine, local, num_devices, total
from jmmd._engine.selection import capacity, count, places_here, shuffle
from jmmd._engine.sums import pair_sums, probe_of
from jmmd._engine.tiles import Rows, Sums, over_rows
from jmmd._kernels.base import Kernel, prepare
from jmmd._numerics import safe_sqrt
from jmmd._pytree import Frozen
from jmmd._samples import Sample, SampleLike, check_count, check_key
from jmmd._variance import Block, estimate, proxy, variance_of_mean


class Estimate(Frozen):
    """An unbiased estimate of MMD².

    Attributes:
        value: The estimate. It can be negative.
        stderr: Its standard deviation over fresh draws of both samples.
    """

    value: Array
    stderr: Array


def mmd2(
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel,
    *,
    unbiased: bool = False,
    engine: Engine | None = None,
) -> Array:
    """The squared Maximum Mean Discrepancy between two samples.

    Args:
        x: `(m, d)` rows, `(m,)` numbers or a `Sample`.
        y: Likewise, with any number of rows.
        kernel: A `Kernel`.
        unbiased: Leave out each row's pair with itself. The result can then be negative, and
            needs two rows a side.
        engine: How the sums are run.

    Examples:
        >>> print(f"{jmmd.mmd2([0, 1, 2], [1, 2, 4], jmmd.RBF(1.0)):.4f}")
        0.2221
        >>> print(f"{jmmd.mmd2([0, 1, 2], [1, 2, 4], jmmd.RBF(1.0), unbiased=True):.4f}")
        -0.2110
    """
    kernel, (x, y) = prepare(kernel, {"x": x, "y": y}, min_rows=2 if unbiased else 1)
    return _mmd2(engine, x, y, kernel, unbiased=bool(unbiased))


def mmd(x: SampleLike, y: SampleLike, kernel: Kernel, *, engine: Engine | None = None) -> Array:
    """The MMD: the root of the biased `mmd2`. At 0 its gradient is 0."""
    return _root(mmd2(x, y, kernel, engine=engine))


def mean_embedding(
    x: SampleLike, kernel: Kernel, points: SampleLike, *, engine: Engine | None = None
) -> Array:
    """The mean of k(row, point) over the rows of `x`, for each of `points`."""
    return _at_points({"x": x}, kernel, points, engine)


def witness(
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel,
    points: SampleLike,
    *,
    engine: Engine | None = None,
) -> Array:
    """The difference of the mean embeddings at `points`: positive where `x` has more mass.

    It is not normalised: its mean over `x` less its mean over `y` is `mmd2`.
    """
    return _at_points({"x": x, "y": y}, kernel, points, engine)


def mmd2_with_stderr(
    x: SampleLike, y: SampleLike, kernel: Kernel, *, engine: Engine | None = None
) -> Estimate:
    """The unbiased MMD² with its standard error, which is right under the null and far from it.

    Near the null the estimate is skewed, so use a test there and not a multiple of `stderr`.
    """
    kernel, (x, y) = prepare(kernel, {"x": x, "y": y}, min_rows=2)
    return _mmd2_with_stderr(engine, x, y, kernel)


def power_proxy(
    x: SampleLike, y: SampleLike, kernel: Kernel, *, engine: Engine | None = None
) -> Array:
    """The unbiased MMD² over its standard error. A test's power grows with it.

    For a kernel of x - y, the variance is regularised by adding 0.003 (D (1/m + 1/n))², where D is
    k(x, x) less the mean k(x, y). That discounts kernels so narrow that they see only a few pairs.
    Constant data gives 0.
    """
    kernel, (x, y) = prepare(kernel, {"x": x, "y": y}, min_rows=2)
    return _power_proxy(engine, x, y, kernel)


def block_mmd2(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel,
    *,
    block_size: int,
    engine: Engine | None = None,
) -> Estimate:
    """The mean of the unbiased MMD² over disjoint random blocks, in time linear in the rows.

    Each block has `block_size` rows of either sample, and there are as many blocks as the shorter
    sample fills: at least two. The rows that are left over are a random choice, never a tail.
    `stderr` comes from the spread of the blocks.
    """
    block_size = check_count(block_size, "block_size", 2)
    remedy = "Lower block_size, so that there are two blocks."
    kernel, (x, y) = prepare(
        kernel, {"x": x, "y": y}, min_rows=2 * block_size, remedy=remedy, unweighted=True
    )
    return _block_mmd2(engine, check_key(key), x, y, kernel, block_size=block_size)


def squared_mmd(engine: Engine, x: Sample, y: Sample, kernel: Kernel, unbiased: bool) -> Array:
    sums = pair_sums(engine, kernel, probe_of(engine, x))
    return sums.mmd2(sums.rows(x), sums.rows(y), unbiased)


def with_stderr(
    engine: Engine, x: Sample, y: Sample, kernel: Kernel, xx: Block | None = None
) -> Estimate:
    sums = pair_sums(engine, kernel, probe_of(engine, x))
    value, variance, _ = estimate(sums, sums.rows(x), sums.rows(y), xx)
    return Estimate(sums.unit * value, sums.unit * safe_sqrt(variance))


_mmd2 = compiled(squared_mmd)
_mmd2_with_stderr = compiled(with_stderr)
_power_proxy = compiled(proxy)
_root = jax.jit(safe_sqrt)


def _at_points(
    named: dict[str, SampleLike], kernel: Kernel, points: SampleLike, engine: Engine | None
) -> Array:
    kernel, (*samples, points) = prepare(kernel, named | {"points": points})
    if points.weights is not None:
        raise ValueError("points are only evaluated, so weights mean nothing there; drop them.")
    _, found = _embedding(engine, kernel, points, *samples, per_row=True)
    return found.first(len(points.points))


@compiled
def _embedding(
    engine: Engine, kernel: Kernel, points: Sample, x: Sample, y: Sample | None = None
) -> tuple[None, PerRow]:
    sums = pair_sums(engine, kernel, probe_of(engine, x), levelled=y is not None)
    where = sums.rows(points)
    values = sums.mean_at(where, sums.rows(x))
    if y is not None:
        values -= sums.mean_at(where, sums.rows(y))
    return None, PerRow(values if points.mask is None else values * points.mask)


@compiled
def _block_mmd2(
    engine: Engine, key: Array, x: Sample, y: Sample, kernel: Kernel, block_size: int
) -> Estimate:
    most = min(capacity(engine, x), capacity(engine, y)) // block_size
    share = -(-most // num_devices(engine))
    size = share * num_devices(engine) * block_size
    blocks = [
        shuffle(engine, key, sample, size).points.reshape(share, block_size, *x.points.shape[1:])
        for key, sample in zip(jax.random.split(key), (x, y), strict=True)
    ]
    sums = pair_sums(local(engine), kernel, probe_of(engine, x))

    @jax.vmap
    def each(a: Array, b: Array) -> Array:
        return sums.mmd2(sums.rows(Sample(a)), sums.rows(Sample(b)), True)

    values = over_rows(
        engine, lambda t: Sums(None, each(*t.data)), Rows(blocks, None), group=block_size
    ).a
    filled = jnp.minimum(count(engine, x), count(engine, y)) // block_size
    weights = (places_here(engine, share) < filled) / filled.astype(values.dtype)
    variance = variance_of_mean(engine, values, weights)
    return Estimate(total(engine, weights * values), safe_sqrt(variance))
