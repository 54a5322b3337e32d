import pytest

from jmmd._engine import gram, members
from jmmd._engine.ops import primitive
from jmmd._engine.shortcuts import features, sorted, waves

SUMS = (
    "mmd2",
    "totals",
    "row_sums",
    "within_strata",
    "against",
    "moments",
    "dependence",
    "quadratic",
    "table",
    "tables",
)
WAYS = {
    "pairs": [gram.Gram, members.Members],
    "features": [features.FeatureGram, features.FeatureMaps],
    "sorted": [sorted.SortedGram],
    "waves": [waves.WaveGram],
}


@pytest.fixture
def served(monkeypatch):
    """The sums that run during a test, as a set of "way.method"."""
    seen = set()

    def spy(name, method):
        def run(*args, **options):
            seen.add(name)
            return method(*args, **options)

        return run

    for way, classes in WAYS.items():
        for kind in classes:
            for name in vars(kind).keys() & SUMS:
                monkeypatch.setattr(kind, name, spy(f"{way}.{name}", vars(kind)[name]))
    return seen


@pytest.fixture
def lowered(monkeypatch):
    """The platforms that sums are lowered to during a test."""
    seen, choose = set(), primitive._platform

    def spy(spec, name):
        seen.add((platform := choose(spec, name)).__name__.rpartition(".")[2])
        return platform

    monkeypatch.setattr(primitive, "_platform", spy)
    return seen
