"""The three operations that `Gram` is written above, each on the rows of one device.

Each takes one side, for the pairs within it, or two. A pair counts by both of its rows' weights.
If `distinct`, a row's pair with itself does not count. `primitive` chooses the platform that runs
them, among `xla`, `cpu` and `gpu`, when the program is lowered.
"""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import Array

from jmmd._arrays import tracing, xp
from jmmd._engine.ops import primitive
from jmmd._engine.ops.spec import SIDES, Arrays, PairKernel, Side, as_operands
from jmmd._engine.sums import Sums
from jmmd._engine.tiles import aligned
from jmmd._samples.buckets import bucket

_FEWEST_ROWS = 256  # that concrete rows are padded to, and from there to each doubling


def total(
    kernel: PairKernel,
    sides: Sequence[Side],
    *,
    distinct: bool,
    factors: Mapping[tuple[int, int], Array | float] | None = None,
) -> Sums:
    """The sum of k. With `factors`, the sum of each of those blocks times its factor."""
    factors = factors or {(0, len(sides) - 1): 1.0}
    spec, arrays = as_operands(kernel, _padded(sides), ["total"], list(factors), distinct, 0)
    arrays["factors"] = xp.array(list(factors.values()), sides[0].weights.dtype)
    return Sums(primitive.run(spec, arrays)["total"])


def row_sums(
    kernel: PairKernel, sides: Sequence[Side], *, distinct: bool, both: bool, square: bool = False
) -> Sums:
    """For each row of the first side, or of `both`, the sum of k over the other side.

    The total is the sum of k², if `square`. Members are along the last axis.
    """
    names = [f"{name}.sums" for name in SIDES[: len(sides) if both else 1]]
    results = _summed(kernel, sides, names + (["square"] if square else []), distinct)
    sums = [results[n].T[: len(side.weights)] for n, side in zip(names, sides, strict=False)]
    return Sums(results.get("square"), sums[0], sums[-1] if both else None)


def table(
    kernel: PairKernel, sides: Sequence[Side], *, distinct: bool, cells: int, square: bool = False
) -> Sums:
    """The sum of k between each two cells, and that of k² or None. Members come first."""
    results = _summed(kernel, sides, ["table"] + (["square"] if square else []), distinct, cells)
    return Sums((results["table"], results.get("square")))


def operand_length(rows: int) -> int:
    """One of the few lengths that concrete rows are given, so that they share programs."""
    return bucket(rows, 1, _FEWEST_ROWS)


def _summed(
    kernel: PairKernel, sides: Sequence[Side], results: list[str], distinct: bool, cells: int = 0
) -> Arrays:
    blocks = [(0, len(sides) - 1)]
    return primitive.run(*as_operands(kernel, _padded(sides), results, blocks, distinct, cells))


def _padded(sides: Sequence[Side]) -> Sequence[Side]:
    """Concrete sides in an `operand_length`. No platform reads the padding, so none is written."""

    def padded(side: Side) -> Side:
        size = len(side.weights)
        count = size if side.filled is None else side.filled
        length = operand_length(size)

        def longer(array: np.ndarray) -> np.ndarray:
            room = aligned((length, *array.shape[1:]), array.dtype)
            room[:size] = array
            return room

        side = side if length == size else jax.tree.map(longer, side._replace(filled=None))
        return side._replace(filled=np.int32(count))  # type: ignore[arg-type]

    return sides if tracing() else list(map(padded, sides))
