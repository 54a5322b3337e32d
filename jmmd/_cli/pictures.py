"""The pictures of `--plot` and `--report`."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jmmd import plot
from jmmd._cli.changes import VALUE, Column, Numbers, percent
from jmmd._cli.wording import Report, label
from jmmd._extras import require
from jmmd._text import printable

COLUMNS, _LEVELS, _BINS = 6, 8, 40
_WATCHED, _CAUTIONS = 30, 4  # columns of a monitor, and cautions, that are shown
_COLOURS = plot._BLUE, plot._RED
_VERDICTS = (
    ("not tested", plot._GREY, "x"),
    ("no difference found", plot._GREY, "o"),
    ("differs, within the tolerance", "#e08214", "s"),
    ("differs", plot._RED, "D"),
)


def of_columns(columns: Sequence[Column], labels: Sequence[str], title: list[str]) -> Any:
    """Both distributions of each of the first few columns."""
    columns, short = columns[:COLUMNS], [Path(text).name for text in labels]
    across = min(len(columns), 2 if len(columns) == 4 else 3)
    down = -(-len(columns) // across)
    figure = _figure(max(4.4 * across, 7.5), 3.1 * down + 0.9)
    for place, column in enumerate(columns, 1):
        ax = figure.add_subplot(down, across, place)
        in_kinds = column.changes and column.changes[0].what in column.levels
        marks = (
            _histograms(ax, column.numbers)
            if column.numbers and not in_kinds
            else _bars(ax, column.levels)
        )
        share = f": at least {percent(column.share, down=True)}" if column.share else ""
        ax.set_title(
            plot._texts([column.name], 1, "column")[0] + share,
            loc="left",
            weight="bold",
            **plot._AS_TEXT,
        )
        ax.set_xlabel(
            textwrap.fill(printable(column.text), 46, max_lines=3), fontsize=9, **plot._AS_TEXT
        )
        ax.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(marks, "xy", loc="outside lower center", ncols=2, frameon=False)
    names = plot._texts(labels if short[0] == short[1] else short, 2, "sample")
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **plot._AS_TEXT)
    lines = (textwrap.fill(printable(line), max(45 * across, 75)) for line in title)
    figure.suptitle("\n".join(lines), **plot._AS_TEXT)
    return figure


def of_pairs(result: Any, names: Sequence[str], alpha: float) -> Any:
    side = min(4 + 0.25 * len(names), 14)
    return plot.pairwise(result, names, alpha=alpha, ax=_figure(side + 1.5, side).subplots()).figure


def of_ranking(result: Any, names: list[str]) -> Any:
    return plot.ranking(
        result, names, ax=_figure(8, min(1.8 + 0.3 * len(names), 60)).subplots()
    ).figure


def of_periods(entries: list[Report], tolerance: float | None) -> Any:
    """The share that changed in each period and in each of its columns, and the running score."""
    shares = [{c["name"]: c["share"] for c in entry["columns"]} for entry in entries]
    names = list(dict.fromkeys(name for e in entries for name in e["feature_pvalues"] or ()))
    names.sort(key=lambda name: -sum(own.get(name, -1e-6) for own in shares))
    names, places = names[:_WATCHED], np.arange(len(entries))
    heights = 1.5, 0.27 * len(names) + 0.3, 1.0
    figure = _figure(np.clip(4.5 + 0.5 * len(entries), 8, 13), sum(heights) + 1.6)
    top, grid, bottom = figure.subplots(3, sharex=True, height_ratios=heights)
    totals = np.array([entry["changed_share"] for entry in entries])
    verdicts = [1 + (e["pvalue"] <= e["alpha"]) + e["drift"] if e["pvalue"] else 0 for e in entries]
    for verdict in sorted(set(verdicts), reverse=True):
        (text, colour, marker), own = _VERDICTS[verdict], np.equal(verdicts, verdict)
        top.vlines(places[own], 0, totals[own], colour)
        top.plot(places[own], totals[own], marker, color=colour, label=text, clip_on=False)
    if tolerance is not None:
        top.axhline(tolerance, color="black", linestyle="--", linewidth=1, label="tolerance")
    top.set(ylabel="rows changed,\nat least", ylim=(0, max(top.get_ylim()[1], 0.1)))
    top.yaxis.set_major_formatter(_as_percent)

    cells = np.reshape([[own.get(n, np.nan) for own in shares] for n in names], (-1, len(shares)))
    most = np.nanmax(cells, initial=0.05)
    if names:
        # From below 0, so that a change too small to bound has a colour.
        image = grid.imshow(cells, cmap="Reds", vmin=-most / 8, vmax=most, aspect="auto")
        bar = figure.colorbar(image, ax=grid, format=top.yaxis.get_major_formatter(), pad=0.01)
        bar.ax.set(ylim=(0, most), ylabel="in this column, at least (white: none found)")
    for row, place in np.argwhere(cells >= 0) if len(entries) <= 20 else ():
        share, colour = cells[row, place], "white" if cells[row, place] > most / 2 else "black"
        text = percent(share, down=True) if share >= 0.001 else "·"
        grid.text(place, row, text, color=colour, ha="center", va="center", fontsize=8)
    plot._name_rows(
        grid,
        plot._texts(names or ["(no test)"], len(names) or 1, "column"),
        np.arange(len(names) or 1),
    )

    scores = np.array([max(e["score"], 0.1) if e["rows"] else np.nan for e in entries])
    bottom.plot(places, scores, ".-", color=plot._BLUE, linewidth=0.8, label="running monitor")
    bottom.axhline(1, color="black", linestyle=":", label="it finds a change")
    bottom.set(yscale="log", ylabel="score", ylim=(0.08, 2 * np.nanmax(scores, initial=5)))
    bottom.yaxis.set_major_formatter("{x:g}")
    bottom.minorticks_off()
    shown = places[:: -(-len(places) // 24)]
    texts = plot._texts([Path(label(entries[i])).name for i in shown], len(shown), "file")
    bottom.set_xticks(shown, texts, rotation=40, ha="right", **plot._AS_TEXT)
    for ax in (top, bottom):
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5, frameon=False, fontsize=9)
    return figure


def with_cautions(figure: Any, cautions: Sequence[str]) -> Any:
    """Under a picture that is saved without its report."""
    texts, (width, height) = list(dict.fromkeys(cautions)), figure.get_size_inches()
    more = [f"{len(texts) - _CAUTIONS} more are in the report."] * (len(texts) > _CAUTIONS)
    texts = [f"Caution: {printable(text)}" for text in texts[:_CAUTIONS]] + more
    lines = [line for text in texts for line in textwrap.wrap(text, int(15 * width), max_lines=3)]
    if lines:
        added = 0.15 * len(lines) + 0.15
        figure.set_size_inches(width, height + added)
        share = added / (height + added)
        figure.get_layout_engine().set(rect=(0, share, 1, 1 - share))
        figure.text(0.01, share * 0.95, "\n".join(lines), va="top", fontsize=8, **plot._AS_TEXT)
    return figure


def _histograms(ax: Any, samples: list[Numbers]) -> list[Any]:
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


def _bars(ax: Any, levels: dict[str, np.ndarray]) -> list[Any]:
    """The levels that changed most, in their own order."""
    largest = sorted(levels, key=lambda name: -np.ptp(levels[name]))[:_LEVELS]
    largest = [n for n in largest if np.ptp(levels[n]) >= np.ptp(levels[largest[0]]) / 20]
    shown = {
        name.removeprefix(VALUE).strip("'"): shares
        for name, shares in levels.items()
        if name in largest
    }
    if (rest := 1 - np.sum(list(shown.values()), axis=0)).max() > 1e-6:
        shown["(others)"] = rest.clip(0)
    order, shares = np.arange(len(shown)), np.transpose(list(shown.values()))
    marks = [
        ax.barh(order + offset, own, 0.4, color=colour, alpha=0.5)
        for own, offset, colour in zip(shares, (-0.2, 0.2), _COLOURS, strict=True)
    ]
    ax.xaxis.set_major_formatter(_as_percent)
    plot._name_rows(ax, [printable(name)[:22] for name in shown], order)
    return marks


def _as_percent(share: float, _: object) -> str:
    return f"{100 * share:g}%"


def _figure(width: float, height: float) -> Any:
    return require("matplotlib.figure", "plot").Figure((width, height), 110, layout="constrained")
