"""The mean of small, disjoint estimates."""

import jax
from jax import Array
from jax.tree_util import Partial

from jmmd import _random
from jmmd._arrays import xp
from jmmd._call import Call
from jmmd._checks import check_count, check_key, keyed
from jmmd._designs.selection import capacity, count, one_row_each, shuffle
from jmmd._devices import Engine, local, num_devices, places_here, total
from jmmd._engine.choose import bind, for_batches, frame_of
from jmmd._engine.gram import rows_of
from jmmd._engine.rows import over_rows
from jmmd._engine.sums import Sums
from jmmd._estimators.variance import Estimate, variance_of_mean
from jmmd._formulas.plans import Frame
from jmmd._kernels.base import Kernel
from jmmd._numerics import safe_sqrt
from jmmd._samples.rows import Rows
from jmmd._samples.sample import Sample, SampleLike

_REMEDY = "Lower block_size, so that there are two blocks."


@keyed
def block_mmd2(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    kernel: Kernel,
    *,
    block_size: int,
    engine: Engine | None = None,
) -> Estimate:
    """An unbiased MMD² from disjoint random blocks, in time linear in the rows.

        mean over blocks b of mmd2(x_b, y_b, unbiased=True)

    Each block has `block_size` rows of either sample, and there are as many blocks as the shorter
    sample fills: at least two. The rows that are left over are a random choice, never a tail.
    With groups it uses one random row of each unit.

    Returns:
        An `Estimate`, whose `stderr` comes from the spread of the blocks.

    Examples:
        >>> x, y = np.zeros(8), np.ones(8)
        >>> result = jmmd.block_mmd2(jax.random.key(0), x, y, jmmd.RBF(1.0), block_size=4)
        >>> print(f"{result.value:.4f}")
        0.7869

    References:
        Zaremba, Gretton and Blaschko (2013), B-tests: Low Variance Kernel Two-Sample Tests.
    """
    size = check_count(block_size, "block_size", 2)
    call = Call({"x": x, "y": y}, [kernel], min_rows=2 * size, remedy=_REMEDY, unweighted=True)
    return call.run(_block_mmd2, engine, check_key(key), size=size)


def _block_mmd2(
    engine: Engine, key: Array, x: Sample, y: Sample, kernel: Kernel, size: int
) -> Estimate:
    x, y = one_row_each(engine, _random.fold_in(key, 1), [x, y], 2 * size, _REMEDY)
    here = for_batches(local(engine), size)
    gram = bind(here, kernel, frame_of(engine, x, y))
    most = min(capacity(engine, x), capacity(engine, y)) // size
    per_device = -(-most // num_devices(engine))

    def blocks(key: Array, sample: Sample) -> Array:
        shuffled = shuffle(engine, key, sample, per_device * num_devices(engine) * size)
        points = gram.summand.widened(shuffled.points)
        return points.reshape(per_device, size, *points.shape[1:])

    rows = Rows(list(map(blocks, _random.split(key), (x, y))), None)
    visit = Partial(_each_block, here, gram.summand.kernel, gram.summand.frame.probe)
    values = over_rows(engine, visit, rows, group=size).a
    filled = xp.minimum(count(engine, x), count(engine, y)) // size
    weights = (places_here(engine, per_device) < filled) / filled.astype(values.dtype)
    variance = variance_of_mean(engine, values, weights)
    return Estimate(total(engine, weights * values), safe_sqrt(variance))


def _each_block(engine: Engine, kernel: Kernel, probe: Array, blocks: Rows) -> Sums:
    gram = bind(engine, kernel, Frame(probe))

    def estimate(x: Array, y: Array) -> Array:
        first, second = rows_of(engine, Sample(x), Sample(y))
        return gram.mmd2(first, second, True)

    return Sums(None, jax.vmap(estimate)(*blocks.data))
