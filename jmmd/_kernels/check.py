"""A numerical check that a Gram matrix is a kernel's."""

import numpy as np
from jax import Array

from jmmd._arrays import xp
from jmmd._call import Call
from jmmd._devices import Engine
from jmmd._kernels.base import Kernel
from jmmd._kernels.matrix import between
from jmmd._pytree import Frozen
from jmmd._samples.sample import Sample, SampleLike
from jmmd._samples.validate import is_plain

MAX_CHECKED_ROWS = 4096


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

        K = Kᵀ,  and c·Kc ≥ 0 for every c,  where K_ij = k(x_i, x_j)

    A failure is proof that the function is no kernel; a pass holds for these points only.
    `Energy` fails, since it is only conditionally positive definite.

    Returns:
        A `KernelCheck`.

    Examples:
        >>> bool(jmmd.check_kernel(jmmd.RBF(1.0), np.arange(5.0)).is_psd)
        True

    References:
        Aronszajn (1950), Theory of Reproducing Kernels.
    """
    call = Call({"points": points}, [kernel], whole=["points"])
    if not is_plain(call.samples[0]) or call.rows[0] > MAX_CHECKED_ROWS:
        raise ValueError(
            f"check_kernel builds the whole Gram matrix; give it a plain array of at most "
            f"{MAX_CHECKED_ROWS} rows, without mask, weights or groups."
        )
    return call.run(_check, None)


def _check(engine: Engine, rows: Sample, kernel: Kernel) -> KernelCheck:
    gram = between(engine, rows, rows, kernel)
    eigenvalues = xp.linalg.eigvalsh((gram + gram.T) / 2)
    eps, size = np.finfo(eigenvalues.dtype).eps, xp.abs(gram).max()
    symmetric = xp.abs(gram - gram.T).max() <= eps**0.5 * size
    slack = eps**0.5 * size + 16 * eps * xp.abs(eigenvalues).max()
    return KernelCheck(symmetric, eigenvalues[0], symmetric & (eigenvalues[0] >= -slack))
