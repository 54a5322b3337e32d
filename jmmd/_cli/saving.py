"""The files that a command writes, none of which may replace anything but an earlier one."""

import csv
import itertools
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jmmd._cli import pictures
from jmmd._cli.inputs import Source, reading_options
from jmmd._cli.pictures import Figure
from jmmd._cli.wording import Section
from jmmd._extras import import_extra
from jmmd._tables.columns import fold, to_number
from jmmd._tables.files import typed_cells
from jmmd._text import printable

_SUFFIXES = {"plot": (".png", ".svg", ".pdf"), "rows": (".csv",), "report": (".html", ".htm")}
_OPENINGS = {  # how the files that we write begin, so that no other is replaced
    "rows": "sample,row,score",
    "report": '<!doctype html><meta name="generator" content="jmmd">',
}
_MOST_ROWS = 1000
# A spreadsheet that takes another mark for the separator would start a cell there.
_FORMULA_WITHIN = re.compile(r'([;\t\r\n|])(?=[\s"]*[=+\-@])')


def check_targets(arguments: Namespace) -> None:
    """Fail before the long work."""
    names = [getattr(arguments, name, None) for name in ("a", "b", "reference", "state")]
    names += [*getattr(arguments, "candidates", ()), *(getattr(arguments, "files", None) or ())]
    inputs = [Path(name) for name in names if name]
    for flag, suffixes in _SUFFIXES.items():
        if (name := getattr(arguments, flag, None)) is None:
            continue
        path = Path(name)
        if path.suffix.lower() not in suffixes:
            raise ValueError(
                f"--{flag} needs a name that ends in {' or '.join(suffixes)}, not {name}."
            )
        if not path.parent.is_dir():
            raise ValueError(f"--{flag}: the folder {path.parent} does not exist. Create it first.")
        is_input = path.resolve() in map(Path.resolve, inputs)  # a new state is not there yet
        if is_input or (path.exists() and not _replaceable(path, _OPENINGS.get(flag, ""), inputs)):
            raise ValueError(
                f"--{flag}: {name} is an input, a folder or a file that jmmd did not "
                "write. Choose another name."
            )
        if flag != "rows":
            import_extra("matplotlib", "plot")
        if flag == "report":
            import_extra("jinja2", "plot")


def save_rows(arguments: Namespace, sources: list[Source], scores: Sequence[np.ndarray]) -> None:
    """The rows that are at least half as typical of their own sample as the most typical is."""
    typical = np.concatenate([-scores[0], scores[1]])
    order = np.argsort(-typical, kind="stable")[:_MOST_ROWS]
    order = order[(typical[order] > 0) & (typical[order] >= typical.max() / 2)]
    sides = (order >= len(scores[0])).astype(int)
    places = order - sides * len(scores[0])
    cells = [_cells_of(arguments, source, places[sides == i]) for i, source in enumerate(sources)]
    names = {fold(name): name for source in sources[::-1] for name in source.table}
    our_names = _OPENINGS["rows"].split(",")
    header = list(our_names)
    for key, name in names.items():  # a column named like one of ours gains underscores
        marks = ("_" * count for count in itertools.count(1))
        free_mark = next(mark for mark in marks if key + mark not in names)
        header.append(name + free_mark if key in our_names else name)
    with open(arguments.rows, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, header))
        for side, place, score in zip(sides, places, typical[order], strict=True):
            source, row = sources[side], cells[side][place]
            ours = [source.label, source.rows[place], f"{score:.3f}"]
            writer.writerow(map(_cell, [*ours, *map(row.get, names)]))


def _cells_of(
    arguments: Namespace, source: Source, places: np.ndarray
) -> dict[int, dict[str, object]]:
    """The cells of these places in a sample, by folded name. Text is read again, as typed."""
    if not len(places):
        return {}
    places = np.sort(places)
    table = {name: values[places] for name, values in source.table.items()}
    typed = typed_cells(source.path, source.rows[places] - 1, **reading_options(arguments)) or {}
    if len(typed) == len(table):  # which also serves columns that were numbered anew
        typed = dict(zip(table, typed.values(), strict=True))
    table |= {name: values for name, values in typed.items() if name in table}
    return {place: {fold(k): v[i] for k, v in table.items()} for i, place in enumerate(places)}


def save_page(
    path: str,
    summary: Section,
    figures: Sequence[Figure],
    panels: Mapping[str, Figure] = {},
    periods: Sequence[Section] = (),
) -> None:
    """Write one HTML file that holds its pictures: wide `figures`, and small `panels` by title."""
    jinja2 = import_extra("jinja2", "plot")
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("jmmd._cli", ""),
        autoescape=True,
        finalize=lambda text: text if hasattr(text, "__html__") else printable(text),
    )
    page = pages.get_template("page.html").render(
        summary=summary, figures=figures, panels=panels, periods=periods, address=pictures.address
    )
    Path(path).write_text(page, "utf-8")


def _replaceable(path: Path, opening: str, inputs: list[Path]) -> bool:
    if not path.is_file() or any(other.exists() and path.samefile(other) for other in inputs):
        return False
    with open(path, "rb") as file:
        return file.read(len(opening)) == opening.encode()


def _cell(value: object) -> str:
    """The value as text that a spreadsheet will not run as a formula."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    elif isinstance(value, np.timedelta64):
        value = value / np.timedelta64(1, "s")
    text = "" if value is None or value != value else str(value)
    if isinstance(value, float | np.floating):
        return text.removesuffix(".0")
    risky = text.lstrip().startswith(("=", "+", "-", "@")) and np.isnan(to_number(fold(text)))
    return ("'" if risky else "") + _FORMULA_WITHIN.sub(r"\1'", text)
