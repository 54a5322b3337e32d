"""The package's imports run one way, its names mean one thing, and few modules see tracing."""

import ast
import collections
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
# Where concrete and traced input part ways. All other code is written once, for both.
BOUNDARY = (
    "_arrays",
    "_call.",
    "_quantiles",
    "_random",
    "_samples.buckets",
    "_streaming.batches",
    "_engine.choose",
    "_engine.ops.__init__",
    "_engine.ops.primitive",
    "_engine.ring",
    "_engine.rows",
    "_engine.shortcuts.waves",
    "_engine.tiles",
)
# Their functions are always called with the module's name, as `cpu.forward` and `plot.witness` are.
QUALIFIED = ("plot", "_engine.ops.", "_cli.commands", "_cli.compare", "_cli.watch")
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in ROOT.rglob("*.py")
}


def imports():
    """For each module, those of the package that it imports, at its top or in a function."""
    graph = {}
    for module, tree in MODULES.items():
        graph[module] = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jmmd"):
                names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
                graph[module] |= {name.removeprefix("jmmd.") for name in names} & MODULES.keys()
    return graph


def test_there_is_no_circle():
    graph = imports()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == graph.keys()


def test_layers_import_only_those_below_and_loops_are_the_engines():
    for module, others in imports().items():
        layer = module.split(".")[0]
        for other in others if module != "__init__" else ():
            assert LAYERS.index(other.split(".")[0]) <= LAYERS.index(layer), (module, other)
            private = other.startswith(("_engine.ops", "_engine.shortcuts", "_engine.tiles"))
            assert layer == "_engine" or not private, (module, other)


def test_only_the_boundary_asks_whether_jax_is_tracing():
    asking = {
        module
        for module, tree in MODULES.items()
        if any(isinstance(node, ast.Name) and node.id == "tracing" for node in ast.walk(tree))
    }
    assert "_arrays" in asking
    assert [module for module in asking if not module.startswith(BOUNDARY)] == []


def test_no_function_or_class_that_modules_share_has_a_namesake():
    homes = collections.defaultdict(set)
    for module, tree in MODULES.items():
        for node in () if module.startswith(QUALIFIED) else tree.body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name[0] != "_":
                homes[node.name].add(module)
    assert homes["mmd2"] == {"_estimators.mmd"}
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}
