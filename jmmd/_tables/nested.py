"""A column of lists or records as several plain ones."""

import ast
import collections
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jmmd._tables.columns import fold, is_numeric
from jmmd._tables.frames import Table, as_cells, natural_order
from jmmd._tables.layout import MAX_CELLS, MAX_COLUMNS, is_text

_DEPTH, _TEXTS = 4, 8  # levels of nesting, and texts of one list, that are taken apart
_ITEM = re.compile(r"'([^']*)'|\"([^\"]*)\"|([^\s,]+)")  # in either kind of quotes, or bare
_WRITTEN = re.compile(r"\[.*\]|\{.*\}|\((?=.*,[ )]).*\)", re.DOTALL)  # (1.5) is a debit, no tuple
_NESTED = list, tuple, np.ndarray, dict


def items_of(name: str, values: np.ndarray) -> Table:
    """A column's items by the ending of their names: "[0]", " length", ".field", or "" if plain."""
    if values.ndim == 2 and is_numeric(values.dtype):
        size = np.full(len(values), values.shape[1])
        return {f"[{i}]": item for i, item in enumerate(values.T)} | {" length": size}
    plain = values.ndim == 1 and values.dtype.kind not in "OUT"
    if plain or not any(map(_is_nested, values.tolist())):
        return {"": values}
    parts: dict[str, list[object]] = collections.defaultdict(lambda: [None] * len(values))
    for row, cell in enumerate(values):
        for ending, item in _items(_parsed(cell), _DEPTH):
            parts[ending][row] = item
            if len(parts) > min(MAX_COLUMNS, MAX_CELLS // len(values)):
                raise ValueError(f"Column {name!r} has too many items in its cells. Ignore it.")
    if not parts:  # every cell is a record with no fields
        return {"": np.full(len(values), np.nan)}
    return {ending: as_cells(cells) for ending, cells in parts.items()}


def paired_parts(
    name: str, a: np.ndarray, b: np.ndarray
) -> Iterator[tuple[str, tuple[np.ndarray, np.ndarray]]]:
    """Each part of a column in both tables. Where one lacks it, its cells are missing."""
    first, second = items_of(name, a), items_of(name, b)
    blank = np.full(max(len(a), len(b)), np.nan)
    for ending in sorted(first.keys() | second.keys(), key=natural_order):
        yield ending, (first.get(ending, blank[: len(a)]), second.get(ending, blank[: len(b)]))


def _items(cell: Any, depth: int) -> Iterator[tuple[str, object]]:
    if not (depth and isinstance(cell, _NESTED) and getattr(cell, "ndim", 1)):
        yield "", cell
        return
    if isinstance(cell, dict):
        items = [(f".{fold(str(key))}", item) for key, item in cell.items()]
    else:
        items = [(f"[{i}]", item) for i, item in enumerate(cell)]
        if len(cell) > _TEXTS and any(isinstance(item, str) and is_text(item) for item in cell):
            items[_TEXTS:] = [(f"[{_TEXTS}:]", " ".join(map(str, cell[_TEXTS:])))]
        yield " length", len(cell)
    for start, item in items:
        yield from ((start + ending, leaf) for ending, leaf in _items(item, depth - 1))


def _is_nested(cell: object) -> bool:
    return bool(_WRITTEN.fullmatch(cell)) if isinstance(cell, str) else isinstance(cell, _NESTED)


def _parsed(text: object) -> object:
    """What JSON, NumPy or Python wrote in a cell of text, or else that cell."""
    if not (isinstance(text, str) and _WRITTEN.fullmatch(text)):
        return text
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    plain = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text)  # as in [np.float64(0.5)]
    items = _ITEM.findall(plain[1:-1])
    if text[0] != "{" and not any(bare != "None" and is_text(bare) for *_, bare in items):
        return [None if bare == "None" else "".join(quoted) + bare for *quoted, bare in items]
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(plain)
    return text
