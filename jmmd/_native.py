"""Finding the compiled sums. It does not import JAX, so that `jmmd --version` answers at once."""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path

WIDTHS = {"avx512": 64, "avx2": 32, "baseline": 16}  # in bytes; the best comes first
_HANDLER = "jmmd_sum_5"  # as in `native/handler.cc`; a library of another version lacks it


@functools.cache
def usable_builds() -> tuple[str, ...]:
    """The builds that are installed and that this processor can run, the best first."""
    try:
        baseline = _library("baseline", "float32")
        getattr(baseline, _HANDLER)
    except (OSError, AttributeError):
        return ()
    most = baseline.jmmd_vector_bytes()
    return tuple(n for n, size in WIDTHS.items() if size <= most and _path(n, "float32").exists())


def build_in_use() -> str | None:
    """The build in use: the best, unless JMMD_NATIVE names another, or says "off"."""
    asked = os.environ.get("JMMD_NATIVE")
    if not asked:
        return next(iter(usable_builds()), None)
    if asked not in (choices := (*usable_builds(), "off")):
        raise ValueError(f"JMMD_NATIVE must be one of {choices} here, but is {asked!r}.")
    return None if asked == "off" else asked


def handler(build: str, dtype: str) -> object:
    """The XLA handler of one build and float type."""
    return getattr(_library(build, dtype), _HANDLER)


def description() -> str:
    """Which code does the sums, as `jmmd --version` says it."""
    if build := build_in_use():
        return f"native sums, {build}"
    return "JAX sums; native code is " + ("turned off" if usable_builds() else "not built")


@functools.cache
def _library(build: str, dtype: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_path(build, dtype)))


def _path(build: str, dtype: str) -> Path:
    """The libraries are a package of their own, so that a checkout finds the installed ones."""
    spec = importlib.util.find_spec("_jmmd_native")
    if spec is None or not spec.submodule_search_locations:
        raise FileNotFoundError("The native code was not built.")
    return Path(next(iter(spec.submodule_search_locations)), f"{build}_{dtype}.so")
