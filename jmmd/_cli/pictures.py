"""The pictures of `--plot` and `--report`."""

import base64
import io
import itertools
import math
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
COLUMNS = 6  # that a picture of a test shows
_LEVELS, _BINS = 8, 40  # of a column's bars, and of its histogram
_WATCHED, _WARNINGS = 30, 4  # columns of a monitor, and warnings, that are shown
_NAME = 26  # the width of a name beside an axis
_COLOURS = plot._BLUE, plot._RED
_VERDICTS = {  # each one's colour and marker, in the legend's order
    "a check failed": ("black", "X"),
    "differs": (plot._RED, "D"),
    "differs, within the tolerance": ("#e08214", "s"),
    "no difference found": (plot._GREY, "o"),
    "not tested": (plot._GREY, "x"),
}


def of_columns(
    columns: Sequence[Column], labels: Sequence[str], title: Sequence[str] = ()
) -> Figure:
    """Both distributions of each column. With no title it is a page's panel, which names it."""
    across = min(len(columns), 2 if len(columns) == 4 else 3) or 1
    down = math.ceil(len(columns) / across)
    figure = _figure(max(4.4 * across, 7.5), 3.1 * down + 0.9) if title else _figure(4, 2.8)
    for place, column in enumerate(columns, 1):
        ax = figure.add_subplot(down, across, place)
        a_level_changed_most = column.changes and column.changes[0].what in column.levels
        if column.numbers and not a_level_changed_most:
            marks = _histograms(ax, column.numbers)
        else:
            marks = _bars(ax, column.levels)
        ax.spines[["top", "right"]].set_visible(False)
        if title:
            share = f": at least {percent(column.share, down=True)}" if column.share else ""
            ax.set_title(shortened(column.name, _NAME) + share, loc="right", weight="bold", size=10)
            ax.set_xlabel("\n".join(_wrapped(column.text, 40)), fontsize=9)
    if columns:
        short = [Path(text).name for text in labels]
        names = [shortened(text, 20) for text in (labels if short[0] == short[1] else short)]
        plot._legend(figure, marks, names, loc="outside lower center", ncols=2, frameon=False)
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
    figure = _figure(8, min(1.8 + 0.3 * len(names), 60))
    return plot.ranking(result, names, ax=figure.subplots()).figure


def of_periods(entries: list[Report], tolerance: float | None) -> Figure:
    """The share that changed in each period and in each of its columns, and the running score."""
    shares = [{column["name"]: column["share"] for column in entry["columns"]} for entry in entries]
    failed = [{failure["column"] for failure in entry["failures"]} for entry in entries]

    def prominence(name: str) -> float:
        """A failed check counts as all the rows, and no change as a little less than none."""
        periods = zip(shares, failed, strict=True)
        return sum(share.get(name, -1e-6) + int(name in broken) for share, broken in periods)

    seen = ([*entry["changed"], *(entry["feature_pvalues"] or ())] for entry in entries)
    names = sorted(dict.fromkeys(itertools.chain(*seen)), key=prominence, reverse=True)[:_WATCHED]
    heights = 1.5, 0.27 * len(names) + 0.3, 1.0
    figure = _figure(np.clip(4.5 + 0.5 * len(entries), 8, 13), sum(heights) + 1.6)
    top, grid, bottom = figure.subplots(3, sharex=True, height_ratios=heights)
    _draw_verdicts(top, entries, tolerance)
    resets = [place - 0.5 for place, entry in enumerate(entries) if entry["reset"]]
    for ax, place in itertools.product((top, grid, bottom), resets):
        text = "reset" if ax is bottom and place == resets[0] else ""
        ax.axvline(place, color="#1b7837", label=text)
    top.set(ylabel="rows changed,\nat least", ylim=(0, max(top.get_ylim()[1], 0.1)))
    top.yaxis.set_major_formatter(_as_percent)
    _draw_grid(grid, names, shares, failed, top.yaxis.get_major_formatter())
    _draw_scores(bottom, entries)
    for ax in (top, bottom):
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=9)
    return figure


def _verdict(entry: Report) -> str:
    if entry["failures"]:
        return "a check failed"
    if not entry["pvalue"]:
        return "not tested"
    if entry["pvalue"] > entry["alpha"]:
        return "no difference found"
    return "differs" if differs(entry) else "differs, within the tolerance"


def _draw_verdicts(ax: Axes, entries: list[Report], tolerance: float | None) -> None:
    """A stem for each period, as high as the share of rows that changed."""
    shares = np.array([entry["changed_share"] for entry in entries])
    for verdict, (colour, marker) in _VERDICTS.items():
        if places := [i for i, entry in enumerate(entries) if _verdict(entry) == verdict]:
            ax.vlines(places, 0, shares[places], colour)
            ax.plot(places, shares[places], marker, color=colour, label=verdict, clip_on=False)
    if tolerance is not None:
        ax.axhline(tolerance, color="black", linestyle="--", linewidth=1, label="tolerance")


def _draw_grid(
    ax: Axes, names: list[str], shares: list[dict], failed: list[set], formatter: Any
) -> None:
    """A heat map of each column's share in each period, with a cross where it failed a check."""
    cells = np.array([[by_name.get(name, np.nan) for by_name in shares] for name in names])
    most = np.nanmax(cells, initial=0.05)
    if names:
        # From below 0, so that a change too small to bound has a colour.
        image = ax.imshow(cells, cmap="Reds", vmin=-most / 8, vmax=most, aspect="auto")
        bar = ax.figure.colorbar(image, ax=ax, format=formatter, pad=0.01)
        bar.ax.set(ylim=(0, most), ylabel="at least")
    for (row, place), share in np.ndenumerate(cells):
        text = ""
        if len(shares) <= 20 and share >= 0:  # there is room, and it is not NaN
            text = percent(share, down=True) if share >= 0.001 else "·"
        text += "✖" if names[row] in failed[place] else ""
        if text:
            colour = "white" if share > most / 2 else "black"
            ax.text(place, row, text, color=colour, ha="center", va="center", fontsize=8)
    rows = [shortened(name, _NAME) for name in names] or ["(no test)"]
    plot._name_rows(ax, rows, np.arange(len(rows)))


def _draw_scores(ax: Axes, entries: list[Report]) -> None:
    """The running monitor's score after each period that it saw, over the periods' names."""
    places = np.arange(len(entries))
    was_seen = [bool(entry["rows"] and not entry["failures"]) for entry in entries]
    scores = np.where(was_seen, [max(entry["score"], 0.1) for entry in entries], np.nan)
    ax.plot(places, scores, ".-", color=plot._BLUE, linewidth=0.8, label="running monitor")
    ax.axhline(1, color="black", linestyle=":", label="it finds a change")
    ax.set(yscale="log", ylabel="score", ylim=(0.08, 2 * np.nanmax(scores, initial=5)))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.minorticks_off()
    shown = places[:: math.ceil(len(places) / 24)]
    texts = [shortened(Path(label(entries[i])).name, _NAME) for i in shown]
    ax.set_xticks(shown, texts, rotation=40, ha="right", **plot._AS_TEXT)


def with_warnings(figure: Figure, texts: Sequence[str]) -> Figure:
    """The figure with warnings written under it, for a picture that is saved with no report."""
    texts = list(dict.fromkeys(texts))
    across, height = figure.get_size_inches()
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
    fonts = import_extra("matplotlib.font_manager", "plot")
    texts = _texts_of(figure)
    lacking = set("".join(text.get_text() for text in texts)) - {"\n"}  # letters with no font yet
    families = []
    for font in sorted(fonts.fontManager.ttflist, key=lambda font: font.name != "DejaVu Sans"):
        usable = lacking and font.weight == 400 and "Last Resort" not in font.name
        if usable and (known := lacking & {*map(chr, fonts.get_font(font.fname).get_charmap())}):
            lacking -= known
            families.append(font.name)

    def spelled(text: str) -> str:
        runs = ("".join(run) for _, run in itertools.groupby(text, lacking.__contains__))
        codes = "{!a}…{!a}".format
        return "".join(codes(r[0], r[-1]).replace("'", "") if r[0] in lacking else r for r in runs)

    for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)):
        names = [text.get_text() for text in axis.get_ticklabels()]
        if lacking & set("".join(names)):
            axis.set_ticklabels([shortened(spelled(name), _NAME) for name in names])
    for text in texts:
        text.set(text=spelled(text.get_text()), fontfamily=families or "sans-serif")
    figure.savefig(path)


def address(figure: Figure) -> str:
    """A picture to put within a page. Its text stays text, which the browser has fonts for."""
    _texts_of(figure)  # so that none is read as a formula
    picture = io.BytesIO()
    with (
        import_extra("matplotlib", "plot").rc_context({"svg.fonttype": "none"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"


def _texts_of(figure: Figure) -> list[Artist]:
    """Its texts, none of which is from now on read as a formula."""
    texts = figure.findobj(import_extra("matplotlib.text", "plot").Text)
    for text in texts:
        text.set(**plot._AS_TEXT)
    return list(texts)


def _wrapped(text: str, limit: int) -> list[str]:
    text = printable(text)
    letters = max(10, limit * len(text) // max(1, display_width(text)))  # some take two cells
    return textwrap.wrap(text, letters, max_lines=3)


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
    figures = import_extra("matplotlib.figure", "plot")
    return figures.Figure((across, down), dpi=110, layout="constrained")
