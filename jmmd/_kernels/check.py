"""A numerical check that a function is a kernel."""

import jax.numpy as jnp
from jax import Array

from jmmd._kernels.base import Kernel, prepare
from jmmd._numerics import working_dtype
from jmmd._pytree import Frozen
from jmmd._samples import SampleLike

MAX_POINTS = 4096


class KernelCheck(Frozen):
    """What `check_kernel` found.

    Attributes:
        symmetric: Whether k(x, y) = k(y, x), up to rounding.
        min_eigenvalue: The smallest eigenvalue of the Gram matrix's symmetric part.
        is_psd: Whether the matrix is symmetric with no negative eigenvalue, up to rounding.
    """

    symmetric: Array
    min_eigenvalue: Array
    is_psd: Array


def check_kernel(kernel: Kernel, points: SampleLike) -> KernelCheck:
    """Check on up to 4096 points that a kernel is symmetric and positive semi-definite.

    A failure is proof that the function is no kernel; a pass holds for these points only.
    `Energy` fails, since it is only conditionally positive definite.

    Examples:
        >>> bool(jmmd.check_kernel(jmmd.RBF(1.0), np.arange(5.0)).is_psd)
        True
    """
    kernel, (sample,) = prepare(kernel, {"points": points})
    if sample.mask is not None or sample.weights is not None or len(sample.points) > MAX_POINTS:
        raise ValueError(
            f"check_kernel builds the whole Gram matrix; give it a plain array of at most "
            f"{MAX_POINTS} rows, without mask or weights."
        )
    rows = jnp.asarray(sample.points, working_dtype(sample.points))
    gram = jnp.asarray(kernel(rows, rows), rows.dtype)
    eigenvalues = jnp.linalg.eigvalsh((gram + gram.T) / 2)
    eps, size = jnp.finfo(eigenvalues.dtype).eps, jnp.abs(gram).max()
    symmetric = jnp.abs(gram - gram.T).max() <= eps**0.5 * size
    slack = eps**0.5 * size + 16 * eps * jnp.abs(eigenvalues).max()
    return KernelCheck(symmetric, eigenvalues[0], symmetric & (eigenvalues[0] >= -slack))
