"""Two tables as two arrays of features.

Each choice here sees one column's cells from both tables together, in no order. So the encoding is
the same for every relabelling of the rows, and a permutation test on it stays exact.
"""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jmmd._tables.cautions import CAUTION_LEVEL, cautions_about, glimpse
from jmmd._tables.checks import cell_rates
from jmmd._tables.columns import fold
from jmmd._tables.frames import (
    DataFrame,
    Table,
    as_columns,
    by_folded_name,
    natural_order,
    row_count,
    select_names,
    stacked_cells,
)
from jmmd._tables.identifiers import CONSTANT, EMPTY
from jmmd._tables.nested import items_of, paired_parts
from jmmd._tables.rates import Allowances, TableNames, risen
from jmmd._tables.recipes import Recipe, fit_recipe
from jmmd._text import listed

IGNORED, UNASKED = "ignored on request", "not among the columns asked for"


class Part(NamedTuple):
    """A plain column, or one item of a column of lists or records."""

    use: Recipe | str  # its recipe, or the reason that it gives no feature
    seen: np.ndarray  # some of its cells, to which a later table's are compared


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EncodedTables:
    """Two tables as arrays, with an account of how they were made.

    Attributes:
        x: The first table as finite float64, rows by features.
        y: The second table, with the same features.
        names: Each feature's name, such as `"mass"`, `"mass is missing"` or `"sex=male"`.
        columns: Each feature's source column, spelled as in the first table.
        left_out: The reason for each column that gave no feature.
        notes: One sentence for each choice made about the other columns.
        cautions: One for each change that the features can hide, or that may lie in the spelling.
    """

    x: np.ndarray
    y: np.ndarray
    names: tuple[str, ...]
    columns: tuple[str, ...]
    left_out: dict[str, str]
    notes: tuple[str, ...]
    cautions: tuple[str, ...] = ()
    _parts: dict[str, dict[str, Part]] | None = None  # by column, and by the ending of their names

    def encode(self, frame: DataFrame) -> np.ndarray:
        """A later table in the same features, to compare with `x` or `y`.

        Nothing is learned from it. A level or a kind of cell that the first two tables lacked gets
        a value that none of their rows has, so a test sees it. A column that can have changed
        unseen, because it is new, was constant or is left out, gets a warning.

        Examples:
            >>> tables = encode_tables({"size": ["S", "M"]}, {"size": ["L", "M"]})
            >>> tables.encode({"Size": ["m", "XL", None]}).tolist()
            [[0.0, 1.0, 0.0], [0.0, 0.0, 0.0], [-1.0, 0.0, 0.0]]
        """
        rows, cautions = encode_later(self, frame)
        _warn(cautions)
        return rows

    def by_column(self, values: ArrayLike) -> dict[str, float]:
        """Each column's smallest value, from one value a feature, such as adjusted p-values."""
        values, columns = np.asarray(values), np.array(self.columns, dtype=object)
        if values.shape != columns.shape:
            raise ValueError(
                f"Expected one value for each of {len(columns)} features, got shape {values.shape}."
            )
        return {name: float(values[columns == name].min()) for name in dict.fromkeys(self.columns)}

    def __repr__(self) -> str:
        return (
            f"EncodedTables({len(self.x)} and {len(self.y)} rows, {len(self.names)} features from "
            f"{len(set(self.columns))} columns, {len(self.left_out)} left out, "
            f"{len(self.notes)} notes)"
        )


def encode_tables(
    a: DataFrame,
    b: DataFrame,
    *,
    columns: Iterable[str] | None = None,
    ignore: Iterable[str] | None = None,
) -> EncodedTables:
    """Turn two tables into arrays with the same features, for any function of jmmd.

    Columns match by name, whatever their order or case. Numbers keep their units, categories become
    indicators, and missing cells get an indicator of their own. IDs, row numbers, free text and
    dates are left out. No choice depends on which table a row is in, so tests keep their level.

    Args:
        a: A pandas, Polars or Arrow table (these need the `tables` extra), or a dict of columns.
        b: The table to compare it with, of any of those kinds.
        columns: Use only these columns, even those that would otherwise be left out.
        ignore: Leave these columns out.

    Returns:
        The two arrays, the features' names, and every choice made. Each caution is also a warning.

    Examples:
        >>> a = {"mass": [3.5, None, 4.0], "sex": ["male", "female", "male"]}
        >>> b = {"Sex": ["FEMALE", "MALE"], "Mass": [3.0, 5.5]}
        >>> encode_tables(a, b).names
        ('mass', 'mass is missing', 'sex=male')
    """
    tables = encode_quietly(a, b, columns, ignore)
    _warn(tables.cautions)
    return tables


def encode_quietly(
    a: DataFrame,
    b: DataFrame,
    columns: Iterable[str] | None,
    ignore: Iterable[str] | None,
    labels: TableNames = ("the first table", "the second table"),
    checked: bool = False,
) -> EncodedTables:
    """`encode_tables` without warnings. Tables that were `checked` get no caution from a check."""
    first, second = as_columns(a, "the first table"), as_columns(b, "the second table")
    names_a, names_b = by_folded_name(first), by_folded_name(second)
    names = names_b | names_a
    asked, ignored = select_names(names, columns), select_names(names, ignore)
    if not names_a.keys() & names_b.keys():
        raise ValueError(
            f"The tables have no column in common: the first has {listed(first)} and the second "
            f"{listed(second)}. Columns match by name, so check both headers."
        )
    features: list[tuple[str, str, np.ndarray]] = []  # each one's name, column and values
    left_out, notes, cautions = {}, [], list[str]()
    parts: dict[str, dict[str, Part]] = {}
    for key in sorted(names, key=natural_order):
        name = names[key]
        if key in ignored:
            left_out[name] = IGNORED
        elif columns is not None and key not in asked:
            left_out[name] = UNASKED
        elif key not in names_a or key not in names_b:
            left_out[name] = f"only in the {'first' if key in names_a else 'second'} table"
            if key in asked:
                raise ValueError(f"Column {name!r} is {left_out[name]}. Ask only for shared ones.")
        else:
            parts[name] = {}
            for ending, pair in paired_parts(name, first[name], second[names_b[key]]):
                part = name + ending
                fit = fit_recipe(part, *pair, asked=key in asked)
                recipe = fit if isinstance(fit, str) else fit.recipe
                x, y = (glimpse(values, recipe) for values in pair)
                cautions += cautions_about(part, recipe, x, y, labels)
                cautions += [] if checked else _broken(part, recipe, *pair, labels)
                parts[name][ending] = Part(recipe, stacked_cells(x, y))
                if not isinstance(fit, str):
                    named = zip(fit.recipe.endings, fit.features, strict=True)
                    features += [(part + end, name, values) for end, values in named]
                    notes += [f"Column {part!r} {note}." for note in fit.notes]
            _add_reasons(left_out, name, parts[name])
    if not features:
        reasons = "; ".join(f"{name!r}: {why}" for name, why in list(left_out.items())[:8])
        raise ValueError(
            f"No column is left to compare ({reasons}). To use IDs, text or dates, name them in "
            "`columns` (--columns)."
        )
    feature_names, sources, values = zip(*features, strict=True)
    x, y = np.split(np.array(values, dtype=np.float64).T, [row_count(first)])
    return EncodedTables(
        x, y, feature_names, sources, left_out, tuple(notes), tuple(cautions), _parts=parts
    )


def _add_reasons(left_out: dict[str, str], name: str, parts: dict[str, Part]) -> None:
    """Say why parts of a column are left out. A constant or empty one counts only if all are."""
    reasons = {name + end: part.use for end, part in parts.items() if isinstance(part.use, str)}
    left_out |= {part: why for part, why in reasons.items() if why not in (CONSTANT, EMPTY)}
    if len(reasons) == len(parts) and name not in left_out:
        left_out[name] = max(reasons.values(), key=lambda why: why != EMPTY)  # EMPTY comes last


def encode_later(tables: EncodedTables, frame: DataFrame) -> tuple[np.ndarray, list[str]]:
    """A later table's features, and cautions."""
    if tables._parts is None:
        raise ValueError("These tables hold no encoding. Make them again with encode_tables.")
    table = as_columns(frame, "the later table")
    features, cautions = list[np.ndarray](), list[str]()
    names = later_names(tables, table)
    known = {fold(name) for name in (*tables._parts, *tables.left_out)}
    new = [name for key, name in names.items() if key not in known]
    blank = np.full(row_count(table), np.nan)
    labels = "the earlier tables", "the later table"
    for name, parts in (item for item in tables._parts.items() if fold(item[0]) in names):
        cells = items_of(name, table[names[fold(name)]])
        new += [name + ending for ending in cells if ending and ending not in parts]
        for ending, (recipe, seen) in parts.items():
            values = cells.get(ending, blank)
            features += [] if isinstance(recipe, str) else recipe.later(name + ending, values)
            cautions += cautions_about(name + ending, recipe, seen, glimpse(values, recipe), labels)
            cautions += _broken(name + ending, recipe, seen, values, labels)
    if new:
        cautions.append(f"{listed(new, 5)} changed, but had no feature: it was absent.")
    return np.array(features, dtype=np.float64).T, cautions


def later_names(tables: EncodedTables, table: Table) -> dict[str, str]:
    """`by_folded_name`, of a table that must have every column with a feature."""
    names = by_folded_name(table)
    if lacking := [name for name in dict.fromkeys(tables.columns) if fold(name) not in names]:
        raise ValueError(
            f"The later table lacks {listed(lacking)}. Add those columns, or start again with "
            "them in `ignore` (--ignore)."
        )
    return names


def _broken(
    name: str, recipe: Recipe | str, a: np.ndarray, b: np.ndarray, labels: TableNames
) -> list[str]:
    """What the plain checks find in a column that is left out."""
    rates = cell_rates(name, "", a, b, labels) if isinstance(recipe, str) else ()
    return [failure.text for failure in risen(rates, Allowances(labels, CAUTION_LEVEL))]


def _warn(cautions: Iterable[str]) -> None:
    for text in cautions:
        warnings.warn(text, stacklevel=3)
