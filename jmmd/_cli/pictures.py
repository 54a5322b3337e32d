"""The pictures that `--plot` saves."""

from pathlib import Path
from typing import Any

import numpy as np

import jmmd
from jmmd import plot
from jmmd._extras import require
from jmmd._tables import EncodedTables

_SHOWN_ROWS = 5000


def check_target(path: str) -> None:
    """Fail before the long work, and never write over a file that is not a picture."""
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot needs a name that ends in .png, .svg or .pdf, not {path}.")
    if not Path(path).parent.is_dir():
        raise ValueError(f"--plot: the folder {Path(path).parent} does not exist. Create it first.")
    require("matplotlib", "plot")


def save_test(
    path: str, tables: EncodedTables, labels: tuple[str, str], result: Any, alpha: float
) -> None:
    figure = _figure(15, 4.8)
    columns, change, null = figure.subplots(1, 3)
    by_column = tables.by_column(result.feature_pvalues)
    plot.feature_pvalues(list(by_column.values()), list(by_column), alpha=alpha, ax=columns)
    pooled = np.concatenate([tables.x, tables.y])
    shift = np.abs(tables.x.mean(axis=0) - tables.y.mean(axis=0)) / pooled.std(axis=0)
    top = np.lexsort((-shift, result.feature_pvalues))[0]
    rng = np.random.default_rng(0)
    x, y = (rng.permutation(rows[:, top])[:_SHOWN_ROWS] for rows in (tables.x, tables.y))
    kernel = jmmd.RBF(float(jmmd.median_heuristic(x, y)) / 3)
    short = [Path(label).name for label in labels]
    shown = labels if short[0] == short[1] else short
    plot.witness(x, y, kernel, names=[tables.names[top]], labels=shown, ax=change)
    change.set_title("The column with the smallest p-value")
    plot.null_distribution(result, ax=null)
    figure.savefig(path, dpi=110)


def save_ranking(path: str, result: Any, names: list[str]) -> None:
    figure = _figure(8, min(1.8 + 0.3 * len(names), 60))
    plot.ranking(result, names, ax=figure.subplots())
    figure.savefig(path, dpi=110)


def _figure(width: float, height: float) -> Any:
    return require("matplotlib.figure", "plot").Figure((width, height), layout="constrained")
