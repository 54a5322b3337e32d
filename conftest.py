"""Settings shared by the tests and by the examples in docstrings."""

import os
from importlib.metadata import entry_points
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmmd

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_traceback_in_locations_limit", 0)  # lowering is quicker without them
if not entry_points(group="jax_plugins"):
    # On a CPU most of the suite's time is compilation. Tests of rounding turn this back up.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace: dict[str, Any]) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jmmd=jmmd)
