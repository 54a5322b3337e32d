"""The pictures of `--plot` and `--report`."""

import base64
import io
import itertools
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import jmmd
from jmmd import plot
from jmmd._cli.changes import VALUE_PREFIX, Column, Numbers
from jmmd._cli.wording import Report, differs, label
from jmmd._extras import import_extra
from jmmd._text import display_width, percent, printable, shortened

Figure: TypeAlias = Any  # of Matplotlib, which is optional
Axes: TypeAlias = Any
Artist: TypeAlias = Any
COLUMNS, _LEVELS, _BINS = 6, 8, 40
_WATCHED, _WARNINGS = 30, 4  # columns of a monitor, and warnings, that are shown
_NAME = 26  # the width of a name beside an axis
_COLOURS = plot._BLUE, plot._RED
_VERDICTS = (
    ("not tested", plot._GREY, "x"),
    ("no difference found", plot._GREY, "o"),
    ("differs, within the tolerance", "#e08214", "s"),
    ("differs", plot._RED, "D"),
    ("a check failed", "black", "X"),
)


def of_columns(
    columns: Sequence[Column], labels: Sequence[str], title: Sequence[str] = ()
) -> Figure:
    """Both distributions of each column. With no title it is a page's panel, which names it."""
    across = min(len(columns), 2 if len(columns) == 4 else 3) or 1
    down, short = -(-len(columns) // across), [Path(text).name for text in labels]
    figure = _figure(max(4.4 * across, 7.5), 3.1 * down + 0.9) if title else _figure(4, 2.8)
    for place, column in enumerate(columns, 1):
        ax = figure.add_subplot(down, across, place)
        in_kinds = column.changes and column.changes[0].what in column.levels
        marks = (
            _histograms(ax, column.numbers)
            if column.numbers and not in_kinds
            else _bars(ax, column.levels)
        )
        ax.spines[["top", "right"]].set_visible(False)
        if title:
            share = f": at least {percent(column.share, down=True)}" if column.share else ""
            ax.set_title(shortened(column.name, _NAME) + share, loc="right", weight="bold", size=10)
            ax.set_xlabel("\n".join(_wrapped(column.text, 40)), fontsize=9)
    if columns:
        names = [shortened(text, 20) for text in (labels if short[0] == short[1] else short)]
        legend = figure.legend(marks, "xy", loc="outside lower center", ncols=2, frameon=False)
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(name)  # which, unlike a label, may start with "_"
    if title:
        figure.suptitle(
            "\n".join(s for text in title for s in _wrapped(text, max(45 * across, 75)))
        )
    return figure


def of_pairs(result: jmmd.KSampleTestResult, names: Sequence[str], alpha: float) -> Figure:
    """A heat map of the MMD² between every two samples."""
    side = min(4 + 0.25 * len(names), 14)
    return plot.pairwise(result, names, alpha=alpha, ax=_figure(side + 1.5, side).subplots()).figure


def of_ranking(result: jmmd.Evaluation, names: list[str]) -> Figure:
    """The candidates' scores with their error bars."""
    return plot.ranking(
        result, names, ax=_figure(8, min(1.8 + 0.3 * len(names), 60)).subplots()
    ).figure


def of_periods(entries: list[Report], tolerance: float | None) -> Figure:
    """The share that changed in each period and in each of its columns, and the running score."""
    shares = [{c["name"]: c["share"] for c in entry["columns"]} for entry in entries]
    failed = [{failure["column"] for failure in entry["failures"]} for entry in entries]
    names = list(
        dict.fromkeys(k for e in entries for k in [*e["changed"], *(e["feature_pvalues"] or ())])
    )
    names.sort(
        key=lambda k: -sum(s.get(k, -1e-6) + (k in f) for s, f in zip(shares, failed, strict=True))
    )
    names, places = names[:_WATCHED], np.arange(len(entries))
    heights = 1.5, 0.27 * len(names) + 0.3, 1.0
    figure = _figure(np.clip(4.5 + 0.5 * len(entries), 8, 13), sum(heights) + 1.6)
    top, grid, bottom = figure.subplots(3, sharex=True, height_ratios=heights)
    totals = np.array([entry["changed_share"] for entry in entries])
    verdicts = [1 + (e["pvalue"] <= e["alpha"]) + differs(e) if e["pvalue"] else 0 for e in entries]
    verdicts = np.where(
        [bool(columns) for columns in failed], len(_VERDICTS) - 1, verdicts
    ).tolist()
    for verdict in sorted(set(verdicts), reverse=True):
        (text, colour, marker), having = _VERDICTS[verdict], np.equal(verdicts, verdict)
        top.vlines(places[having], 0, totals[having], colour)
        top.plot(places[having], totals[having], marker, color=colour, label=text, clip_on=False)
    if tolerance is not None:
        top.axhline(tolerance, color="black", linestyle="--", linewidth=1, label="tolerance")
    resets = [place - 0.5 for place, entry in enumerate(entries) if entry["reset"]]
    for ax, place in itertools.product((top, grid, bottom), resets):
        ax.axvline(
            place, color="#1b7837", label="reset" if ax is bottom and place == resets[0] else ""
        )
    top.set(ylabel="rows changed,\nat least", ylim=(0, max(top.get_ylim()[1], 0.1)))
    top.yaxis.set_major_formatter(_as_percent)

    cells = np.reshape([[each.get(n, np.nan) for each in shares] for n in names], (-1, len(shares)))
    most = np.nanmax(cells, initial=0.05)
    if names:
        # From below 0, so that a change too small to bound has a colour.
        image = grid.imshow(cells, cmap="Reds", vmin=-most / 8, vmax=most, aspect="auto")
        bar = figure.colorbar(image, ax=grid, format=top.yaxis.get_major_formatter(), pad=0.01)
        bar.ax.set(ylim=(0, most), ylabel="at least")
    for (row, name), place in itertools.product(enumerate(names), places):
        share, colour = cells[row, place], "white" if cells[row, place] > most / 2 else "black"
        text = percent(share, down=True) if share >= 0.001 else ("·" if share >= 0 else "")
        if text := (text if len(entries) <= 20 else "") + ("✖" if name in failed[place] else ""):
            grid.text(place, row, text, color=colour, ha="center", va="center", fontsize=8)
    rows = [shortened(name, _NAME) for name in names] or ["(no test)"]
    plot._name_rows(grid, rows, np.arange(len(rows)))

    scores = np.array(
        [max(e["score"], 0.1) if e["rows"] and not e["failures"] else np.nan for e in entries]
    )
    bottom.plot(places, scores, ".-", color=plot._BLUE, linewidth=0.8, label="running monitor")
    bottom.axhline(1, color="black", linestyle=":", label="it finds a change")
    bottom.set(yscale="log", ylabel="score", ylim=(0.08, 2 * np.nanmax(scores, initial=5)))
    bottom.yaxis.set_major_formatter("{x:g}")
    bottom.minorticks_off()
    shown = places[:: -(-len(places) // 24)]
    texts = [shortened(Path(label(entries[i])).name, _NAME) for i in shown]
    bottom.set_xticks(shown, texts, rotation=40, ha="right", **plot._AS_TEXT)
    for ax in (top, bottom):
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=9)
    return figure


def with_warnings(figure: Figure, texts: Sequence[str]) -> Figure:
    """The figure with warnings written under it, for a picture that is saved with no report."""
    texts, (across, height) = list(dict.fromkeys(texts)), figure.get_size_inches()
    more = [f"{len(texts) - _WARNINGS} more are in the report."] if len(texts) > _WARNINGS else []
    if lines := [s for text in texts[:_WARNINGS] + more for s in _wrapped(text, int(14 * across))]:
        added = 0.15 * len(lines) + 0.15
        figure.set_size_inches(across, height + added)
        share = added / (height + added)
        figure.get_layout_engine().set(rect=(0, share, 1, 1 - share))
        top = share * (0.95 + 0.3 * len(figure.legends) / added)  # above the legend
        figure.text(0.01, top, "\n".join(lines), va="top", fontsize=8)
    return figure


def save_figure(figure: Figure, path: str) -> None:
    """Save in any installed font that has the letters. A word that none has is shown as codes."""
    fonts, texts = import_extra("matplotlib.font_manager", "plot"), _texts_of(figure)
    lacking, families = set("".join(text.get_text() for text in texts)) - {"\n"}, list[str]()
    for font in sorted(fonts.fontManager.ttflist, key=lambda font: font.name != "DejaVu Sans"):
        usable = lacking and font.weight == 400 and "Last Resort" not in font.name
        if usable and (known := lacking & {*map(chr, fonts.get_font(font.fname).get_charmap())}):
            lacking, families = lacking - known, [*families, font.name]

    def spelled(text: str) -> str:
        runs = ("".join(run) for _, run in itertools.groupby(text, lacking.__contains__))
        codes = "{!a}…{!a}".format
        return "".join(codes(r[0], r[-1]).replace("'", "") if r[0] in lacking else r for r in runs)

    for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)):
        if lacking & set("".join(names := [text.get_text() for text in axis.get_ticklabels()])):
            axis.set_ticklabels([shortened(spelled(name), _NAME) for name in names])
    for text in texts:
        text.set(text=spelled(text.get_text()), fontfamily=families or "sans-serif")
    figure.savefig(path)


def address(figure: Figure) -> str:
    """A picture to put within a page. Its text stays text, which the browser has fonts for."""
    _texts_of(figure)
    with (
        import_extra("matplotlib", "plot").rc_context({"svg.fonttype": "none"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"


def _texts_of(figure: Figure) -> list[Artist]:
    """Its texts, none of which is from now on read as a formula."""
    texts = figure.findobj(import_extra("matplotlib.text", "plot").Text)
    for text in texts:
        text.set(**plot._AS_TEXT)
    return list(texts)


def _wrapped(text: str, limit: int) -> list[str]:
    text = printable(text)
    return textwrap.wrap(
        text, max(10, limit * len(text) // max(1, display_width(text))), max_lines=3
    )


def _histograms(ax: Axes, samples: list[Numbers]) -> list[Artist]:
    """The farthest 1% of either tail is drawn in the outermost bins."""
    filled = [sample for sample in samples if len(sample.values)]
    ends = [sample.quantile(share) for sample in filled for share in (0.01, 0.99)]
    low, high = min(ends), max(ends)
    if low == high:
        low, high = min(s.values[0] for s in filled), max(s.values[-1] for s in filled)
    bins = np.linspace(low, high, _BINS + 1)
    if all((sample.values == np.round(sample.values)).all() for sample in filled):
        step = np.ceil((high - low) / _BINS)
        bins = np.floor(low) - 0.5 + step * np.arange((high - low) // step + 3)
    heights = (np.histogram(s.values.clip(low, high), bins, weights=s.shares)[0] for s in samples)
    ax.yaxis.set_major_formatter(_as_percent)
    ax.locator_params(nbins=5)
    ax.ticklabel_format(axis="x", useOffset=False)
    return [
        ax.stairs(h, bins, fill=True, color=c, alpha=0.5)
        for h, c in zip(heights, _COLOURS, strict=True)
    ]


def _bars(ax: Axes, levels: dict[str, np.ndarray]) -> list[Artist]:
    """The levels that changed most, in their own order."""
    largest = sorted(levels, key=lambda name: -np.ptp(levels[name]))[:_LEVELS]
    largest = [n for n in largest if np.ptp(levels[n]) >= np.ptp(levels[largest[0]]) / 20]
    shown = {
        name.removeprefix(VALUE_PREFIX).strip("'"): shares
        for name, shares in levels.items()
        if name in largest
    }
    if (rest := 1 - np.sum(list(shown.values()), axis=0)).max() > 1e-6:
        shown["(others)"] = rest.clip(0)
    order, shares = np.arange(len(shown)), np.transpose(list(shown.values()))
    marks = [
        ax.barh(order + offset, lengths, 0.4, color=colour, alpha=0.5)
        for lengths, offset, colour in zip(shares, (-0.2, 0.2), _COLOURS, strict=True)
    ]
    ax.xaxis.set_major_formatter(_as_percent)
    plot._name_rows(ax, [shortened(name, 22) for name in shown], order)
    return marks


def _as_percent(share: float, _: object) -> str:
    return f"{100 * share:g}%"


def _figure(across: float, down: float) -> Figure:
    return import_extra("matplotlib.figure", "plot").Figure(
        (across, down), 110, layout="constrained"
    )
