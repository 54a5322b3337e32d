"""MMD² and HSIC from sums over the blocks of a Gram matrix. U and V are written only here."""

from collections.abc import Callable, Sequence

from jax import Array

from jmmd._devices import Engine, distinct_share, total
from jmmd._samples.rows import Rows
from jmmd._types import Real

Pairs = Sequence[tuple[int, int]]  # blocks of the Gram matrix, by the samples' places in a list
XX, YY, XY = (0, 0), (1, 1), (0, 1)
MMD2 = {XX: 1, YY: 1, XY: -2}  # what each block's mean counts for


def discrepancy(xx: Array, yy: Array, xy: Array) -> Array:
    """MMD² from the three blocks' means. It is U if the first two are over distinct pairs."""
    return (xx - xy) + (yy - xy)


def from_sums(sums: Sequence[Array], pair_weights: Sequence[Real]) -> Array:
    """`discrepancy`, from each block's weighted sum of k and the weight of its pairs."""
    return discrepancy(*(block / weight for block, weight in zip(sums, pair_weights, strict=True)))


def block_weights(engine: Engine, x: Rows, y: Rows, unbiased: bool) -> list[Real]:
    """The weight of each block's pairs, for rows whose weights add up to 1."""
    return [*(distinct_share(engine, rows.weight) if unbiased else 1 for rows in (x, y)), 1]


def from_biased(engine: Engine, x: Rows, y: Rows, biased: Array, within: Sequence[Array]) -> Array:
    """U from V. `within` has each sample's mean over all its pairs of k(x, x') - k(x, x)."""
    weights = block_weights(engine, x, y, True)
    # About the mean embedding of x, only the block of y has a mean. Then the diagonal is taken out.
    sums = [total(engine, rows.weight**2) * mean for rows, mean in zip((x, y), within, strict=True)]
    return sums[0] / weights[0] + (weights[1] * biased + sums[1]) / weights[1]


def lost_offsets(
    add_up: Callable[[Array], Array], weight: Array, pairs: Array, offsets: Array
) -> Array:
    """What a(x) adds to a block's sum, beyond its mean, if rows have unequal weights of `pairs`.

    `add_up` sums over a sample, and gives that to each row. With equal weights the result is 0.
    """
    return weight * (pairs - add_up(weight * pairs)) * (offsets - add_up(weight * offsets))


def hsic_from_sums(
    engine: Engine, weight: Array, products: Array, a: Array, b: Array, size: Real | None
) -> Array:
    """HSIC from the sum of k l and each row's sums of k and of l: U for `size` rows, or else V."""
    mean_a, mean_b = total(engine, weight * a), total(engine, weight * b)
    covariance = total(engine, weight * (a - mean_a) * (b - mean_b))
    means = mean_a * mean_b
    if size is None:
        return products - 2 * covariance - means
    lost = size / (size - 2) * 2 * covariance + size / (size - 1) * means
    return size / (size - 3) * (products - lost)


def centring_offsets(
    engine: Engine, weight: Array, sums: Array, size: Real | None
) -> tuple[Array, Real]:
    """The u and the c with which HSIC is c times the sum of k (l - u - u'), from l's row sums.

    That is U for `size` rows, or V if that is None.
    """
    mean = total(engine, weight * sums)
    if size is None:
        return sums - mean / 2, 1
    return size / (size - 2) * (sums - size / (size - 1) * mean / 2), size / (size - 3)
