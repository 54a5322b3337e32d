"""The package's imports run one way."""

import ast
import graphlib
from pathlib import Path

import jmmd

ROOT = Path(jmmd.__file__).parent
# Each may import those before it.
LAYERS = [
    "_native",
    "_extras",
    "_text",
    "_types",
    "_pytree",
    "_arrays",
    "_checks",
    "_random",
    "_numerics",
    "_quantiles",
    "_devices",
    "_samples",
    "_designs",
    "_formulas",
    "_engine",
    "_call",
    "_kernels",
    "_scales",
    "_series",
    "_estimators",
    "_objectives",
    "_optimize",
    "_evaluate",
    "_hypothesis",
    "_effect",
    "_storage",
    "_streaming",
    "_tables",
    "_api",
    "plot",
    "_cli",
    "__main__",
]


def imports():
    """For each module, those of the package that it imports, at its top or in a function."""
    paths = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in ROOT.rglob("*.py")}
    found = {}
    for module, path in paths.items():
        found[module] = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jmmd"):
                names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
                found[module] |= {name.removeprefix("jmmd.") for name in names} & paths.keys()
    return found


def test_there_is_no_circle():
    found = imports()
    assert set(graphlib.TopologicalSorter(found).static_order()) == found.keys()


def test_layers_import_only_those_below_and_loops_are_the_engines():
    for module, others in imports().items():
        layer = module.split(".")[0]
        for other in others if module != "__init__" else ():
            assert LAYERS.index(other.split(".")[0]) <= LAYERS.index(layer), (module, other)
            private = other.startswith(("_engine.ops", "_engine.shortcuts", "_engine.tiles"))
            assert layer == "_engine" or not private, (module, other)
