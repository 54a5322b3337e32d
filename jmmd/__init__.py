"""Maximum Mean Discrepancy in JAX: estimators, learned kernels and exact two-sample tests."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from jmmd._api import *  # noqa: F403
else:
    # The names load on first use, so that `jmmd --help` does not wait for JAX.
    def __getattr__(name: str) -> Any:
        if name == "plot":
            return importlib.import_module("jmmd.plot")
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("jmmd._api")
            if name == "__all__" or name in api.__all__:
                return globals().setdefault(name, getattr(api, name))
        raise AttributeError(f"module 'jmmd' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "plot", "__version__"]
