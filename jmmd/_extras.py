"""Imports of optional dependencies."""

import importlib
from types import ModuleType

_PACKAGES = {
    "triton": "jax-triton",
    "tables": "narwhals openpyxl pyarrow",
    "plot": "jinja2 matplotlib",
}


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an ImportError that says how to install the `extra` it is in."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"This needs {package}, from jmmd's {extra!r} extra. Run "
            f'`pip install {_PACKAGES.get(extra, package)}`, or `pip install ".[{extra}]"` '
            "in a clone of jmmd."
        ) from error
