"""How long a user waits: `python experiments/first_answer.py [--against CHECKOUT]`.

Every figure comes from a fresh process with an empty cache. With another checkout of jmmd the two
take turns, and the last column is this one's time as a share of the other's.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import table

ROOT = Path(__file__).parents[1]
SETUP = """
import time, jax, jmmd, numpy as np
rng, key = np.random.default_rng(0), jax.random.key(0)
x, y = rng.normal(size=(2, 500, 10)).astype(np.float32)
shapes = rng.integers([900, 900, 20], [1201, 1201, 25], (20, 3))
tables = [(rng.normal(size=(m, d)), rng.normal(size=(n, d))) for m, n, d in shapes]
start = time.perf_counter()
jax.block_until_ready({})
print(time.perf_counter() - start)
"""
Python = Callable[..., tuple[float, str]]


def interpreter(checkout: Path, folder: str) -> Python:
    """Runs Python on that checkout's jmmd, and gives the seconds and what it printed."""
    env = os.environ | {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": folder}
    env.pop("JAX_COMPILATION_CACHE_DIR", None)

    def run(*arguments: str) -> tuple[float, str]:
        start = time.perf_counter()
        printed = subprocess.check_output([sys.executable, *arguments], env=env, cwd=folder)
        return time.perf_counter() - start, printed.decode()

    return run


def readme(python: Python, folder: str) -> float:
    example = "".join(
        re.findall("```python(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    )
    return python("-c", example)[0]


def first(call: str) -> Callable[[Python, str], float]:
    return lambda python, _: float(python("-c", SETUP.format(call))[1])


def next_month(python: Python, folder: str) -> float:
    rng, header = np.random.default_rng(0), ",".join(f"column{i}" for i in range(12))
    for month, rows in (("may", 1043), ("june", 1127), ("july", 986)):
        values = rng.normal(size=(rows, 12))
        np.savetxt(f"{folder}/{month}.csv", values, "%.4f", ",", header=header, comments="")
    python("-m", "jmmd", "test", "may.csv", "june.csv")
    return python("-m", "jmmd", "test", "june.csv", "july.csv")[0]


WORK = {
    "The README's examples, from import to last line": readme,
    "First `mmd2`, 500 x 10": first("jmmd.mmd2(x, y, jmmd.RBF(3.0))"),
    "First `two_sample_test`": first("jmmd.two_sample_test(key, x, y)"),
    "First `optimize_bandwidth`": first("jmmd.optimize_bandwidth(x, y)"),
    "First `tuned_test`": first("jmmd.tuned_test(key, x, y)"),
    "`two_sample_test` on 20 pairs": first("[jmmd.two_sample_test(key, *t) for t in tables]"),
    "`jmmd test` on next month's file": next_month,
    "`jmmd demo`": lambda python, _: python("-m", "jmmd", "demo")[0],
    "`import jax` alone": lambda python, _: python("-c", "import jax")[0],
}


def measure(name: str, checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return WORK[name](interpreter(checkout.resolve(), folder), folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout of jmmd")
    parser.add_argument("--rounds", type=int, default=3, help="the median of this many is shown")
    parser.add_argument("--only", default="", help="a pattern for the names of the work to run")
    options = parser.parse_args()
    checkouts = [ROOT, options.against] if options.against else [ROOT]

    def row(name: str) -> list[str]:
        rounds = [[measure(name, c) for c in checkouts] for _ in range(options.rounds)]
        times = np.median(rounds, axis=0)
        return [name, *(f"{t:.2f} s" for t in times), *(f"{times[0] / t:.2f}" for t in times[1:])]

    header = ["Work", "jmmd", *(["Other", "Share"] if options.against else [])]
    table(header, (row(name) for name in WORK if re.search(options.only, name)))


if __name__ == "__main__":
    main()
