"""Power and level of every test: `python experiments/power.py`.

Draw i uses NumPy's and JAX's seed i. Finished cells are kept in build/power, so a run can be
resumed, and several processes can share the work.
"""

import argparse
import functools
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
from common import save, subplots, table
from more_problems import UNSEEN
from problems import NULLS, PROBLEMS, Problem
from real_problems import OTHER, REAL
from scipy import stats
from scipy.spatial.distance import pdist
from sklearn.ensemble import HistGradientBoostingClassifier

import jmmd

CELLS = Path(__file__).parents[1] / "build" / "power"
LEVEL = np.float32(0.05)


class Suite(NamedTuple):
    problems: dict[str, Problem]
    draws: int
    tests: list[str]  # the lead is the first one's, over the better of the next two


KERNEL_TESTS = ["two_sample", "fuse", "agg", "tuned", "ard", "median", "cross"]
SUITES = {
    "problems": Suite(PROBLEMS, 200, KERNEL_TESTS),
    "unseen": Suite(UNSEEN, 200, KERNEL_TESTS[:3]),
    "real": Suite(REAL, 100, ["two_sample", "ks", "boosted", "ard", "split"]),
    "other": Suite(OTHER, 100, ["two_sample", "ks", "boosted"]),
    "nulls": Suite(NULLS, 1000, KERNEL_TESTS),
}


def ks(key: jax.Array, x: np.ndarray, y: np.ndarray) -> Any:
    """A Kolmogorov-Smirnov test on each column, with Bonferroni's correction."""
    return SimpleNamespace(pvalue=stats.ks_2samp(x, y).pvalue.min() * x.shape[1])


def boosted(key: jax.Array, x: np.ndarray, y: np.ndarray) -> Any:
    """Boosted trees fitted on half the rows, and a rank test on the other half's scores."""
    rows, in_y = np.r_[x[::2], y[::2]], np.r_[0 * x[::2, 0], 0 * y[::2, 0] + 1]
    score = HistGradientBoostingClassifier(max_iter=50).fit(rows, in_y).decision_function
    return stats.mannwhitneyu(score(y[1::2]), score(x[1::2]), alternative="greater")


def agg(key: jax.Array, x: np.ndarray, y: np.ndarray, **options: Any) -> Any:
    """`aggregated_test` on MMDAgg's bandwidths, taken from pooled rows so that it stays exact."""
    rows = np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(np.r_[x, y])
    kernels = []
    for metric, kind, factor in (("euclidean", jmmd.RBF, 0.5**0.5), ("cityblock", jmmd.Laplace, 1)):
        found = pdist(rows[:500], metric)
        found[found == 0] = np.median(found)
        near = found.min() if found.min() >= 0.1 else max(np.quantile(found, 0.05), 0.1)
        kernels += map(kind, factor * np.geomspace(near / 2, 2 * max(found.max(), 0.3), 10))
    return jmmd.aggregated_test(key, x, y, kernels, **options)


TESTS = {
    "two_sample": functools.partial(jmmd.two_sample_test, num_permutations=399),
    "fuse": functools.partial(jmmd.fuse_test, num_permutations=199),
    "agg": functools.partial(agg, num_permutations=199),
    # The steps only learn the kernel that is reported, and leave the p-value alone.
    "tuned": functools.partial(jmmd.tuned_test, num_steps=0, num_permutations=199),
    "ard": functools.partial(jmmd.tuned_test, ard=True, num_steps=0, num_permutations=199),
    "split": functools.partial(jmmd.tuned_test, ard=True, train_fraction=0.6, num_permutations=199),
    "median": functools.partial(jmmd.permutation_test, num_permutations=199),
    "cross": jmmd.cross_test,
    "ks": ks,
    "boosted": boosted,
}


def measure(test: str, suite: str, name: str) -> dict[str, float]:
    options = {"num_permutations": 99} if suite == "nulls" and test != "cross" else {}
    rejected, flagged = [], []
    for seed in range(SUITES[suite].draws):
        x, y = (np.float32(s) for s in SUITES[suite].problems[name](np.random.default_rng(seed)))
        if test == "cross" and min(len(x), len(y)) < 100:
            return {}
        result = TESTS[test](jax.random.key(seed), x, y, **options)
        rejected.append(np.asarray(result.pvalue) <= LEVEL)
        flagged.append(np.min(np.asarray(getattr(result, "feature_pvalues", 1))) <= LEVEL)
    return {"rejected": float(np.mean(rejected)), "flagged": float(np.mean(flagged))}


def cell(test: str, suite: str, name: str) -> Path:
    return CELLS / f"{test} on {suite} {name}.json"


def results(test: str, suite: str, field: str = "rejected") -> np.ndarray:
    cells = (cell(test, suite, name) for name in SUITES[suite].problems)
    return np.array([json.loads(path.read_text()).get(field, np.nan) for path in cells])


def report() -> None:
    for suite, (problems, _, tests) in SUITES.items():
        values = np.column_stack([results(test, suite) for test in tests])
        if suite == "nulls":
            last, extra = "any column flagged", results(tests[0], suite, "flagged")
        else:
            last, extra = "lead", values[:, 0] - values[:, 1:3].max(axis=1)
        values = np.column_stack([values, extra])
        mean = np.nanmean(values[[name != "nothing" for name in problems]], axis=0)
        rows = zip([*problems, "mean"], [*values, mean], strict=True)
        table([suite, *tests, last], ([name, *(f"{v:.3f}" for v in row)] for name, row in rows))


def draw() -> None:
    axes, handles = subplots(1, 3, size=(16, 6)), {}
    for ax, suite in zip(axes, ("problems", "unseen", "other"), strict=True):
        problems, draws, tests = SUITES[suite]
        for i, test in enumerate(tests):
            power, places = results(test, suite), np.arange(len(problems)) + (i - 2) / 9
            error, colour = np.sqrt(power * (1 - power) / draws), f"C{list(TESTS).index(test)}"
            handles[test] = ax.errorbar(power, places, xerr=error, fmt="o", ms=4, color=colour)
        ax.set_yticks(range(len(problems)), problems)
        ax.set(title=suite, xlabel="power at level 0.05, with one standard error", xlim=(0, 1.02))
        ax.invert_yaxis()
    axes[0].figure.legend(handles.values(), handles, ncols=9, loc="outside lower center")
    save(axes, "power")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", help="run only these tests, and print no report")
    chosen = parser.parse_args().tests
    CELLS.mkdir(parents=True, exist_ok=True)
    for suite, (problems, _, tests) in SUITES.items():
        for test in (test for test in tests if not chosen or test in chosen):
            for name in problems:
                if not cell(test, suite, name).exists():
                    found = measure(test, suite, name)
                    cell(test, suite, name).write_text(json.dumps(found))
                    print(test, suite, name, found, flush=True)
    if not chosen:
        report()
        draw()


if __name__ == "__main__":
    main()
