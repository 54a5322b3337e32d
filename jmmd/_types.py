"""Names for the kinds of value that pass between modules.

In a core, an `Array` is one of `xp`: NumPy's on concrete input, and JAX's under a transformation.
"""

from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np
from jax import Array

# Trees and arrays.
PyTree: TypeAlias = Any
AnyArray: TypeAlias = Array | np.ndarray  # where it matters which library holds it

# Scalars that are Python's where shapes or options settle them, and arrays where values do.
Count: TypeAlias = int | Array
Flag: TypeAlias = bool | Array
Real: TypeAlias = float | Array

AxisNames: TypeAlias = tuple[Hashable, ...]  # of a mesh

# `Array | MaybeNone` is None in some calls, and each use knows from its context whether it is.
MaybeNone: TypeAlias = Any
# A `Kernel` whose class the caller knows, so that `result.kernel.sigma` passes a type checker.
SomeKernel: TypeAlias = Any
