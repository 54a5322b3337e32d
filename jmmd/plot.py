"""Pictures of results, with matplotlib (the `plot` extra).

Each function draws on `ax`, or on a new figure if there is none, and returns the `Axes`.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike as _ArrayLike

import jmmd
from jmmd._extras import import_extra as _require
from jmmd._pytree import Frozen as _Frozen
from jmmd._samples.sample import SampleLike as _SampleLike
from jmmd._samples.validate import validate as _validate
from jmmd._text import shortened as _shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "evidence",
    "feature_pvalues",
    "null_distribution",
    "pairwise",
    "power_proxy",
    "ranking",
    "shares",
    "witness",
]

_BLUE, _RED, _GREY = "#2166ac", "#b2182b", "#8c8c8c"
_Mark = Any  # an artist or a container of them, which a legend shows
_MOST_TICKS = 50
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def witness(
    x: _SampleLike,
    y: _SampleLike,
    kernel: "jmmd.Kernel",
    *,
    names: Sequence[str] | None = None,
    labels: Sequence[str] = ("x", "y"),
    ax: "Axes | None" = None,
) -> "Axes":
    """The witness over samples of one or two features. Blue is where `x` has more mass.

    `names` are the features' and `labels` the samples'. The view leaves out the farthest 0.5% of
    each tail.
    """
    samples = _validate({"x": x, "y": y})
    kept = [slice(None) if s.mask is None else np.asarray(s.mask) for s in samples]
    rows = [np.asarray(s.points, float)[where] for s, where in zip(samples, kept, strict=True)]
    dim = rows[0].shape[1]
    if dim > 2:
        raise ValueError(f"The witness can be drawn in 1 or 2 dimensions, not {dim}; pick columns.")
    names = _texts(names, dim, "feature")
    low, high = np.quantile(np.concatenate(rows), [0.005, 0.995], axis=0)
    margin = np.where(high > low, 0.1 * (high - low), 1)
    ticks = np.linspace(low - margin, high + margin, 400 if dim == 1 else 150).T
    grid = np.stack(np.meshgrid(*ticks), axis=-1)
    values = np.asarray(jmmd.witness(x, y, kernel, grid.reshape(-1, dim))).reshape(grid.shape[:-1])
    size = np.abs(values).max() or 1.0
    ax = _axes(ax)
    if dim == 1:
        bins = np.linspace(ticks[0, 0], ticks[0, -1], 41)
        heights = [np.histogram(side, bins)[0] / len(side) for side in rows]
        scale = size / max(height.max() for height in heights)
        marks = [
            ax.stairs(sign * scale * height, bins, fill=True, color=colour, alpha=0.3)
            for sign, height, colour in zip((1, -1), heights, (_BLUE, _RED), strict=True)
        ]
        ax.plot(ticks[0], values, color="black")
        ax.set_ylabel("witness (line), over the two histograms")
    else:
        filled = ax.contourf(*ticks, values, np.linspace(-size, size, 22), cmap="RdBu", alpha=0.7)
        ax.figure.colorbar(filled, ax=ax, label="witness", ticks=[-size, 0, size], format="%.2g")
        marks = [ax.scatter(*side.T, s=4, c=c) for side, c in zip(rows, (_BLUE, _RED), strict=True)]  # type: ignore[misc]
        ax.set_ylim(ticks[1, 0], ticks[1, -1])
        ax.set_ylabel(names[1], **_AS_TEXT)
    ax.set_xlim(ticks[0, 0], ticks[0, -1])
    ax.set_xlabel(names[0], **_AS_TEXT)
    return _name_samples(ax, marks, labels)


def shares(
    x: _ArrayLike,
    y: _ArrayLike,
    names: Sequence[str] | None = None,
    *,
    labels: Sequence[str] = ("x", "y"),
    ax: "Axes | None" = None,
) -> "Axes":
    """Paired bars for columns of 0 and 1, such as a category's levels: each sample's share of 1."""
    x, y = np.asarray(x), np.asarray(y)
    if x.ndim != 2 or x.shape[1:] != y.shape[1:] or not np.isin(np.r_[x, y], (0, 1)).all():
        raise ValueError("x and y must be (rows, levels) arrays of 0 and 1, with the same levels.")
    order, ax = np.arange(x.shape[1]), _axes(ax)
    marks = [
        ax.barh(order + offset, rows.mean(axis=0), 0.4, color=colour, alpha=0.7)
        for rows, offset, colour in ((x, -0.2, _BLUE), (y, 0.2, _RED))
    ]
    ax.set_xlabel("share of rows")
    ax.margins(x=0.4)  # room for the legend
    _name_samples(ax, marks, labels)
    return _name_rows(ax, _texts(names, len(order), "level"), order)


def power_proxy(result: "jmmd.Optimization", *, ax: "Axes | None" = None) -> "Axes":
    """The power proxy against sigma, with the optimiser's path from each start.

    Where no single sigma was learned, it is drawn against the step.
    """
    _check_result(result, jmmd.Optimization, "optimize_bandwidth or optimize_kernel")
    history, ax = result.history, _axes(ax)
    paths = np.asarray(history.power_proxy)
    if history.sigma is None or history.sigma.ndim > 2:
        ax.plot(paths.T, color=_RED)
        ax.set(xlabel="step", ylabel="power proxy")
        return ax
    sigmas = np.asarray(history.sigma)
    scanned = np.asarray(history.scan_sigma), np.asarray(history.scan_power_proxy)
    ax.plot(*scanned, color=_GREY, label="scan")
    ax.plot(sigmas.T, paths.T, ".-", color=_RED, linewidth=0.8, markersize=3)
    ax.plot(
        sigmas[:, 0], paths[:, 0], "o", color=_RED, fillstyle="none", label="starts, with paths"
    )
    ax.plot(
        result.kernel.sigma, result.power_proxy, "*", color=_BLUE, markersize=14, label="result"
    )
    ax.set(xscale="log", xlabel="sigma", ylabel="power proxy")
    ax.legend()
    return ax


def null_distribution(result: "jmmd.TestResult", *, ax: "Axes | None" = None) -> "Axes":
    """A histogram of the statistic under the null, with the observed value marked."""
    _check_result(result, jmmd.TestResult, "a test")
    if np.ndim(result.pvalue) or np.isnan(result.pvalue):
        raise ValueError("Give one test's result, with a p-value that is not NaN.")
    ax = _axes(ax)
    ax.hist(np.asarray(result.null_distribution, float), 40, color=_GREY, label="under the null")
    ax.axvline(float(result.statistic), color=_RED, label=f"observed: p = {result.pvalue:.3g}")
    ax.set(xlabel="statistic", ylabel="count")
    ax.legend()
    return ax


def feature_pvalues(
    result: "jmmd.TwoSampleTestResult | _ArrayLike",
    names: Sequence[str] | None = None,
    *,
    alpha: float = 0.05,
    most: int = 20,
    ax: "Axes | None" = None,
) -> "Axes":
    """The `most` smallest column p-values of a `two_sample_test` result, or of an array of them."""
    if isinstance(result, _Frozen):
        _check_result(result, jmmd.TwoSampleTestResult, "two_sample_test")
    values = np.asarray(getattr(result, "feature_pvalues", result))
    order, ax = np.argsort(values, kind="stable")[:most], _axes(ax)
    colours = [_RED if p <= values.dtype.type(alpha) else _GREY for p in values[order]]
    ax.hlines(range(len(order)), 1, values[order], colours)
    ax.scatter(values[order], range(len(order)), c=colours)
    ax.axvline(alpha, color="black", linestyle=":")
    shown = f", smallest {most} of {len(values)}" if len(values) > most else ""
    ax.set(xscale="log", xlim=(1.3, min(values.min(), alpha) / 2))
    ax.set_xlabel(f"adjusted p-value{shown} (dotted: {alpha:g})")
    return _name_rows(ax, _texts(names, len(values), "column"), order)


def evidence(
    results: "Iterable[jmmd.SequentialTestResult] | jmmd.SequentialTestResult",
    names: Sequence[str] | None = None,
    *,
    alpha: float = 0.05,
    most: int = 3,
    ax: "Axes | None" = None,
) -> "Axes":
    """A `sequential_test`'s e-value against the pairs seen, with the `most` leading columns'.

    `results` holds one result for each look, in a list or stacked as `jax.lax.scan` returns them.
    """
    looks: list[Any] = [results] if isinstance(results, _Frozen) else list(results)
    for look in looks or [looks]:  # an empty list is refused as being no result
        _check_result(look, jmmd.SequentialTestResult, "sequential_test")
    pairs = np.hstack([look.pairs for look in looks])
    overall = np.hstack([look.evalue for look in looks])
    columns = np.vstack([look.feature_evalues for look in looks], dtype=float)
    texts, ax = _texts(names, columns.shape[1], "column"), _axes(ax)
    order = np.argsort(-np.nan_to_num(columns).max(axis=0), kind="stable")[:most]
    marks = ax.plot(pairs, overall.astype(float), ".-", color="black", markersize=3, zorder=3)
    marks += [ax.plot(pairs, columns[:, column], linewidth=1)[0] for column in order]
    ax.axhline(1 / alpha, color="black", linestyle=":")
    ax.set(yscale="log", xlabel="pairs of rows", ylabel=f"e-value (dotted: rejects at {alpha:g})")
    return _legend(ax, marks, ["whole rows", *(texts[i] for i in order)], loc="upper left")


def ranking(
    result: "jmmd.Evaluation", names: Sequence[str] | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """The candidates of `evaluate`, closest first, with bars of two standard errors each way."""
    _check_result(result, jmmd.Evaluation, "evaluate")
    values, errors = np.asarray(result.value), np.asarray(result.stderr)
    order, ax = np.argsort(values, kind="stable"), _axes(ax)
    places, bars = range(len(order)), 2 * errors[order]
    ax.errorbar(values[order], places, xerr=bars, fmt="o", color=_BLUE, capsize=3, markersize=4)
    ax.axvline(0, color=_GREY, linewidth=0.8)
    ax.set_xlabel("MMD² from the reference, ± 2 standard errors")
    return _name_rows(ax, _texts(names, len(values), "candidate"), order)


def pairwise(
    result: "jmmd.KSampleTestResult | _ArrayLike",
    names: Sequence[str] | None = None,
    *,
    alpha: float = 0.05,
    ax: "Axes | None" = None,
) -> "Axes":
    """A heat map of `pairwise_mmd2`, or of a `k_sample_test` with a dot where samples differ."""
    if isinstance(result, _Frozen):
        _check_result(result, jmmd.KSampleTestResult, "k_sample_test or pairwise_mmd2")
    values = np.asarray(getattr(result, "pairwise_mmd2", result))
    control = isinstance(result, _Frozen) and values.ndim == 1  # each sample against one of them
    if not control and (values.ndim != 2 or len(values) != len(values.T)):
        raise ValueError(f"The heat map needs a square matrix, not shape {values.shape}.")
    texts, ax = _texts(names, len(values), "sample"), _axes(ax)
    values = values.reshape(len(values), -1)
    image = ax.imshow(values, cmap="Reds", vmin=0, vmax=max(values.max(), 1e-12), aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="MMD²")
    if isinstance(result, jmmd.KSampleTestResult):
        pvalues = np.asarray(result.pairwise_pvalues).reshape(values.shape)
        rows, columns = np.nonzero(pvalues <= pvalues.dtype.type(alpha))
        size = min(30, 8000 / len(values) ** 2)
        ax.scatter(columns, rows, size, "black", edgecolors="white", linewidths=size / 60)
        ax.set_title(f"Dots: adjusted p ≤ {alpha:g}")
    shown = range(0, len(values), -(-len(values) // _MOST_TICKS))
    ticks = shown, [texts[i] for i in shown]
    ax.set_yticks(*ticks, **_AS_TEXT)
    ax.set_xticks(*(([0], ["control"]) if control else ticks), rotation=90, **_AS_TEXT)
    return ax


def _check_result(result: object, kind: type, source: str) -> None:
    if not isinstance(result, kind):
        raise TypeError(f"This plot needs the result of {source}, not a {type(result).__name__}.")


def _axes(ax: "Axes | None") -> "Axes":
    return ax or _require("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]


def _texts(names: Sequence[str] | None, count: int, noun: str) -> list[str]:
    names = [names] if isinstance(names, str) else names
    texts = [f"{noun} {i}" for i in range(count)] if names is None else list(names)
    if len(texts) != count:
        raise ValueError(f"Give one name for each of the {count} {noun}(s), not {len(texts)}.")
    return [_shortened(text, 40) for text in texts]


def _name_samples(ax: "Axes", marks: Sequence[_Mark], labels: Sequence[str]) -> "Axes":
    return _legend(ax, marks, _texts(labels, 2, "sample"), loc="upper right")


def _legend(ax: "Axes", marks: Sequence[_Mark], labels: Sequence[str], **options: Any) -> "Axes":
    """The labels are set afterwards, since matplotlib would hide one that starts with "_"."""
    legend = ax.legend(marks, ["mark"] * len(marks), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **_AS_TEXT)
    return ax


def _name_rows(ax: "Axes", names: list[str], order: np.ndarray) -> "Axes":
    ax.set_yticks(range(len(order)), [names[i] for i in order], **_AS_TEXT)
    ax.set_ylim(len(order) - 0.5, -0.5)
    return ax
