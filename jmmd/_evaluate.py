"""Scoring models by their embeddings."""

from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jmmd._engine.compiled import PerRow, compiled
from jmmd._engine.devices import Engine
from jmmd._engine.selection import count, shuffle
from jmmd._engine.sums import pair_sums, probe_of
from jmmd._estimators import Estimate, mmd2, squared_mmd, with_stderr
from jmmd._kernels.base import Kernel, centre_for, prepare, ready_kernel, takes_any_shape
from jmmd._kernels.features import Polynomial
from jmmd._kernels.radial import RBF
from jmmd._pytree import Frozen
from jmmd._samples import (
    Sample,
    SampleLike,
    as_sample,
    check_alike,
    check_count,
    check_key,
    pad,
    to_device_precision,
    validate,
)
from jmmd._scales import median_heuristic
from jmmd._variance import Block, within


class Evaluation(Estimate):
    """An `Estimate` with one entry per candidate, in their order.

    Attributes:
        kernel: The kernel that scored them all.
    """

    kernel: Any


class SubsetEstimate(Frozen):
    """What `kid_subsets` returns.

    Attributes:
        mean: The mean over the subsets.
        std: Their standard deviation. The subsets overlap, so this is no error bar.
    """

    mean: Array
    std: Array


def evaluate(
    reference: SampleLike,
    candidates: Iterable[SampleLike] | Sample,
    kernel: Kernel | None = None,
    *,
    engine: Engine | None = None,
) -> Evaluation:
    """The unbiased MMD² from one reference to each of many candidates, with standard errors.

    The errors share the reference and so are correlated: to compare two candidates whose bars
    overlap, use `relative_test`.

    Args:
        reference: Rows or a `Sample`. Its own pairs are summed once.
        candidates: A list of samples of any lengths, a stacked `Sample` or array, or a lazy
            iterable, of which one is held at a time. Similar lengths share one compilation.
        kernel: By default `RBF` at the reference's median distance.
        engine: How the sums are run.

    Examples:
        >>> real, fake = np.random.default_rng(0).normal(size=(2, 200, 4))
        >>> jmmd.evaluate(real, [fake + 1, fake[:150], fake + 0.5]).value.argsort().tolist()
        [1, 2, 0]
    """
    any_shape = kernel is not None and takes_any_shape([kernel])
    rules: dict[str, Any] = {"min_rows": 2, "any_shape": any_shape}
    (given,) = validate({"reference": reference}, **rules)
    if kernel is None:
        kernel = RBF(median_heuristic(given, engine=engine))
    centre = centre_for([kernel], [given])
    ready, rows = ready_kernel(kernel, centre), to_device_precision(given, "reference", centre)
    own = _own_block(engine, rows, ready, per_row=True)
    scores = []
    for name, candidate in _named(candidates):
        (sample,) = validate({name: candidate}, **rules)
        check_alike({"reference": given, name: sample})
        sample = to_device_precision(sample, name, centre)
        sample = pad(sample, _padded_length(len(sample.points)))
        # Waiting keeps a lazy iterable from being read far ahead of the device.
        scores.append(jax.block_until_ready(_score(engine, rows, sample, ready, *own)))
    if not scores:
        raise ValueError("candidates is empty (or a used-up iterator); give at least one sample.")
    stacked = jax.tree.map(lambda *values: jnp.stack(values), *scores)
    return Evaluation(stacked.value, stacked.stderr, kernel)


def kid(x: SampleLike, y: SampleLike, *, engine: Engine | None = None) -> Array:
    """The Kernel Inception Distance on all rows: the unbiased MMD² with (x·y / d + 1)³.

    It has the same expectation as `kid_subsets(...).mean`. For an error bar, use
    `mmd2_with_stderr(x, y, Polynomial())`.
    """
    return mmd2(x, y, Polynomial(), unbiased=True, engine=engine)


def cmmd(x: SampleLike, y: SampleLike, *, engine: Engine | None = None) -> Array:
    """CMMD: 1000 times the biased MMD² with `RBF(10)`, meant for CLIP embeddings of unit length."""
    return 1000 * mmd2(x, y, RBF(10.0), engine=engine)


def kid_subsets(
    key: Array,
    x: SampleLike,
    y: SampleLike,
    *,
    num_subsets: int = 100,
    subset_size: int = 1000,
    engine: Engine | None = None,
) -> SubsetEstimate:
    """KID as papers report it: over random subsets, each drawn without replacement."""
    number = check_count(num_subsets, "num_subsets", 1)
    size = check_count(subset_size, "subset_size", 2)
    kernel, (x, y) = prepare(
        Polynomial(), {"x": x, "y": y}, unweighted=True, min_rows=size, remedy="Lower subset_size."
    )
    return _kid_subsets(engine, check_key(key), x, y, kernel, number=number, size=size)


def _named(candidates: Any) -> Iterator[tuple[str, SampleLike]]:
    if isinstance(candidates, Mapping):
        raise TypeError("candidates is a mapping; pass its values, and keep the names yourself.")
    if isinstance(candidates, Sample) or hasattr(candidates, "shape"):
        stacked = as_sample(candidates, "candidates")
        if stacked.points.ndim < 3:
            raise ValueError(
                f"candidates has shape {stacked.points.shape}, not (candidates, rows, features). "
                "Put a single candidate in a list."
            )
        candidates = (jax.tree.map(itemgetter(i), stacked) for i in range(len(stacked.points)))
    return ((f"candidates[{i}]", candidate) for i, candidate in enumerate(candidates))


def _padded_length(rows: int) -> int:
    """A power of two up to 1024, and four lengths per doubling from there."""
    step = max(256, 1 << (rows - 1).bit_length() >> (3 if rows > 1024 else 0))
    return -(-rows // step) * step


@compiled
def _own_block(engine: Engine, reference: Sample, kernel: Kernel) -> tuple[Block, PerRow]:
    sums = pair_sums(engine, kernel, probe_of(engine, reference))
    block = within(sums, sums.rows(reference))
    return block._replace(a=None, b=None), PerRow(block.a)  # type: ignore[arg-type]


@compiled
def _score(
    engine: Engine, reference: Sample, candidate: Sample, kernel: Kernel, own: Block, means: PerRow
) -> Estimate:
    return with_stderr(engine, reference, candidate, kernel, own._replace(a=means.values))


@compiled
def _kid_subsets(
    engine: Engine, key: Array, x: Sample, y: Sample, kernel: Kernel, number: int, size: int
) -> SubsetEstimate:
    def one(keys: Array) -> Array:
        a, b = shuffle(engine, keys[0], x, size), shuffle(engine, keys[1], y, size)
        return squared_mmd(engine, a, b, kernel, True)

    values = jax.lax.map(one, jax.random.split(key, (number, 2)))
    values = jnp.where(jnp.minimum(count(engine, x), count(engine, y)) >= size, values, jnp.nan)
    return SubsetEstimate(values.mean(), values.std())
