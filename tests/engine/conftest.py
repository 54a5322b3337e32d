import pytest

from jmmd._engine.backends import features, sorted, tiles, waves
from jmmd._engine.backends.native import gram

SUMS = (
    "mmd2",
    "mean",
    "apply",
    "within_strata",
    "against",
    "moments",
    "products",
    "quadratic",
    "table",
    "tables",
    "matrix",
)
BACK_ENDS = {
    "native": [gram.NativeGram, gram.NativeFamily],
    "tiles": [tiles.TiledGram, tiles.TiledFamilies],
    "features": [features.FeatureGram, features.FeatureMaps],
    "sorted": [sorted.SortedGram],
    "waves": [waves.WaveGram],
}


@pytest.fixture
def served(monkeypatch):
    """The sums that run during a test, as a set of "back end.method"."""
    seen = set()

    def spy(name, method):
        def run(*args):
            seen.add(name)
            return method(*args)

        return run

    for back_end, classes in BACK_ENDS.items():
        for kind in classes:
            for name in vars(kind).keys() & SUMS:
                monkeypatch.setattr(kind, name, spy(f"{back_end}.{name}", vars(kind)[name]))
    return seen
