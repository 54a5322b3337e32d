"""Power and level of every test: `python experiments/power.py`.

Draw i uses NumPy's and JAX's seed i. Finished cells are kept in build/power, so a run can be
resumed, and several processes can share the work.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from common import save, subplots, table
from more_problems import UNSEEN
from problems import NULLS, PROBLEMS, Problem
from scipy.spatial.distance import pdist

import jmmd

CELLS = Path(__file__).parents[1] / "build" / "power"
SUITES = {"problems": PROBLEMS, "unseen": UNSEEN, "nulls": NULLS}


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
    "tuned": functools.partial(jmmd.tuned_test, num_permutations=199),
    "median": functools.partial(jmmd.permutation_test, num_permutations=199),
    "cross": jmmd.cross_test,
}


def tests_for(suite: str) -> list[str]:
    return list(TESTS)[: None if suite in ("problems", "nulls") else 3]


def measure(test: str, problem: Problem, null: bool) -> dict[str, float]:
    options = {"num_permutations": 99} if null and test != "cross" else {}
    rejected, flagged = [], []
    for seed in range(1000 if null else 200):
        x, y = (np.float32(s) for s in problem(np.random.default_rng(seed)))
        if test == "cross" and min(len(x), len(y)) < 100:
            return {}
        result = jax.device_get(TESTS[test](jax.random.key(seed), x, y, **options))
        rejected.append(result.pvalue <= np.float32(0.05))
        flagged.append(np.any(getattr(result, "feature_pvalues", 1) <= np.float32(0.05)))
    return {"rejected": float(np.mean(rejected)), "flagged": float(np.mean(flagged))}


def cell(test: str, name: str) -> Path:
    return CELLS / f"{test} on {name}.json"


def result(test: str, name: str, field: str = "rejected") -> float:
    return json.loads(cell(test, name).read_text()).get(field, np.nan)


def report() -> None:
    for suite, problems in SUITES.items():
        tests = tests_for(suite)
        values = np.array([[result(test, name) for test in tests] for name in problems])
        if suite == "nulls":
            last, extra = "any column flagged", [result(tests[0], n, "flagged") for n in problems]
        else:
            last, extra = "lead", values[:, 0] - values[:, 1:3].max(axis=1)
        values = np.column_stack([values, extra])
        rows = zip([*problems, "mean"], [*values, np.nanmean(values, axis=0)], strict=True)
        table([suite, *tests, last], ([name, *(f"{v:.3f}" for v in row)] for name, row in rows))
    axes = subplots(1, 2, size=(13, 6))
    for ax, suite in zip(axes, ("problems", "unseen"), strict=True):
        for i, test in enumerate(tests_for(suite)):
            power = np.array([result(test, name) for name in SUITES[suite]])
            error = np.sqrt(power * (1 - power) / 200)
            ax.errorbar(
                power, np.arange(len(power)) + (i - 2) / 9, xerr=error, fmt="o", ms=4, label=test
            )
        ax.set_yticks(range(len(power)), SUITES[suite])
        ax.set(title=suite, xlabel="power at level 0.05, with one standard error", xlim=(0, 1.02))
        ax.invert_yaxis()
    axes[0].figure.legend(handles=axes[0].containers, ncols=6, loc="outside lower center")
    save(axes, "power")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", help="run only these tests, and print no report")
    chosen = parser.parse_args().tests
    CELLS.mkdir(parents=True, exist_ok=True)
    for suite, problems in SUITES.items():
        for test in (test for test in tests_for(suite) if not chosen or test in chosen):
            for name, problem in problems.items():
                if not cell(test, name).exists():
                    found = measure(test, problem, suite == "nulls")
                    cell(test, name).write_text(json.dumps(found))
                    print(test, name, found, flush=True)
    if not chosen:
        report()


if __name__ == "__main__":
    main()
