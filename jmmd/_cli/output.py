"""What the commands share on the way from a result to their report."""

from collections.abc import Callable

import jax
import numpy as np

from jmmd._cli.terminal import T, with_progress
from jmmd._types import Real


def computed(label: str, work: Callable[[], T]) -> T:
    """The result of `work` on the host. A terminal shows the label meanwhile."""
    return with_progress(label, lambda: jax.device_get(work()))


def number(value: Real | np.floating) -> float:
    """A float32 as the short decimal it stands for, so that 0.05 is not 0.0500000007."""
    if not np.isfinite(value):
        raise ValueError("The computation overflowed. Rescale or remove the most extreme values.")
    return float(f"{value:.7g}")
