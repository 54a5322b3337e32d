"""The features in which a running monitor sees every later table. A state keeps their names."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from jmmd._tables.columns import fold
from jmmd._tables.encode import EncodedTables, Part, later_names
from jmmd._tables.frames import Table, row_count
from jmmd._tables.identifiers import CONSTANT, EMPTY
from jmmd._tables.nested import items_of
from jmmd._tables.readings import read_pooled
from jmmd._tables.recipes import LEVEL, MARKS, MAX_LEVELS, Recipe

MOVED = " is not as in the reference"  # the feature of a column that was constant or empty there


def lasting_features(reference: EncodedTables) -> list[str]:
    """The features to watch: all but levels that are commonest by luck, and so rarer later."""
    totals = dict(zip(reference.names, reference.x.sum(0) + reference.y.sum(0), strict=True))
    names = []
    for column, part, (recipe, _) in _parts(reference):
        name = column + part
        endings = [MOVED] if recipe in (CONSTANT, EMPTY) else []
        if isinstance(recipe, Recipe):
            endings = list(recipe.endings)
            counts = {e: totals[name + e] for e in endings if e.startswith(LEVEL)}
            if len(recipe.words) > MAX_LEVELS and counts:  # keep those 3 standard errors clear
                cut = min(counts.values()) if len(counts) == MAX_LEVELS - 1 else 1
                endings = [
                    e for e in _endings(recipe) if counts.get(e, np.inf) > cut + 3 * cut**0.5
                ]
        names += [name + ending for ending in endings]
    return names


def source_columns(reference: EncodedTables) -> dict[str, str]:
    """The column of each feature that this reference can give."""
    return {
        column + part + ending: column
        for column, part, (recipe, _) in _parts(reference)
        for ending in (_endings(recipe) if isinstance(recipe, Recipe) else [MOVED])
    }


def watched_features(reference: EncodedTables, names: Sequence[str], table: Table) -> np.ndarray:
    """The table in these features. A constant column that is gone or ignored has not moved."""
    spelled, wanted = later_names(reference, table), set(names)
    blank = np.full(row_count(table), np.nan)
    keys = spelled.keys() & map(fold, reference._parts or ())
    cells = {key: items_of(spelled[key], table[spelled[key]]) for key in keys}
    by_name = {name: np.zeros(len(blank)) for name in names if name.endswith(MOVED)}
    for column, part, (recipe, seen) in _parts(reference):
        if fold(column) not in cells:
            continue
        name, values = column + part, cells[fold(column)].get(part, blank)
        if name + MOVED in wanted:
            codes = read_pooled(name, seen[:1], values, dated=False)[0].as_text().codes
            by_name[name + MOVED] = codes[1:] != codes[0]
        elif isinstance(recipe, Recipe):
            kept = tuple(ending for ending in _endings(recipe) if name + ending in wanted)
            features = dataclasses.replace(recipe, endings=kept).later(name, values) if kept else []
            by_name |= dict(zip((name + ending for ending in kept), features, strict=True))
    return np.array([by_name[name] for name in names], float).T


def _parts(reference: EncodedTables) -> Iterator[tuple[str, str, Part]]:
    for column, parts in (reference._parts or {}).items():
        yield from ((column, ending, part) for ending, part in parts.items())


def _endings(recipe: Recipe) -> list[str]:
    return list(dict.fromkeys([*recipe.endings, *MARKS]))
