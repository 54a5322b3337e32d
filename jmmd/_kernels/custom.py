"""A kernel from a function of two rows, which need not be vectors."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jmmd._formulas.mapped import OnGivenRows
from jmmd._formulas.plans import Frame, Plan, plain_plan, unchanged
from jmmd._kernels.base import Kernel
from jmmd._pytree import STATIC
from jmmd._types import PyTree


class Custom(OnGivenRows, Kernel):
    """A kernel from a function of two rows as they were given: shapes, pytrees and integers kept.

    Gradients reach rows of floats, and the values that the function closes over. Like any function
    under `jit`, it is compiled once: make it outside your loop, and do not change what it reads.
    An `Accumulator` keeps its rows as floats, and so gives it floats.

    Args:
        function: Takes two rows, and returns one number. It must be JAX code, symmetric and
            positive semi-definite, which `check_kernel` can test.

    Examples:
        >>> tokens = np.array([[3, 1, 4], [3, 1, 5], [2, 7, 1]])
        >>> overlap = jmmd.Custom(lambda a, b: jnp.mean(a == b))
        >>> print(f"{jmmd.mmd2(tokens[:2], tokens[2:], overlap):.3f}")
        1.833
    """

    function: Callable[[PyTree, PyTree], Array] = dataclasses.field(metadata=STATIC)

    def __post_init__(self) -> None:
        if not callable(self.function) or isinstance(self.function, Kernel):
            raise TypeError(
                f"Custom takes a function of two rows, but got {self.function!r:.80}. For a "
                "precomputed Gram matrix, pass the rows' indices as samples, and use "
                "Custom(lambda i, j: gram[i, j])."
            )

    def _plan(self, frame: Frame, levelled: bool) -> Plan:
        return plain_plan(Partial(unchanged), Partial(_tile, self), frame, levelled)


def _tile(kernel: Custom, a: Array, b: Array) -> Array:
    def of_pair(first: PyTree, second: PyTree) -> Array:
        value = kernel.function(first, second)
        if isinstance(value, tuple | list | dict) or jnp.size(value) != 1:
            raise ValueError(
                f"The function of a Custom kernel gave {jax.tree.map(jnp.shape, value)} for two "
                "rows. It must return one number."
            )
        return jnp.reshape(value, ()).astype(a.dtype)

    each_pair = jax.vmap(jax.vmap(of_pair, (None, 0)), (0, None))
    try:
        return each_pair(kernel._as_given(a), kernel._as_given(b))
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            "The function of a Custom kernel gave a row to NumPy. Write it with jax.numpy, and "
            "turn the arrays that it indexes into JAX's with jnp.asarray."
        ) from error
