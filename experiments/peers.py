"""jmmd beside dense JAX and other libraries: `python experiments/peers.py --peers DIR`.

DIR/coreax, DIR/keops and DIR/alibi are virtual environments with those libraries. Each contender
runs in its own process, and they take turns. One that is absent, or past the cap on time or memory,
is reported as such, and so is one whose time at the last size puts it past three times the cap.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

import numpy as np
from common import save, subplots, table
from contenders import peak_mib

WIDTHS = (4, 16, 128, 768)
NAMES = ("jmmd", "dense", "coreax", "keops")
Outcome = dict[str, float] | str  # the figures, or why there are none
Outcomes = dict[str, Outcome]


class Worker:
    def __init__(self, python: Path, gibibytes: float, *job: Any) -> None:
        command = [python, Path(__file__).with_name("contenders.py"), *map(str, job)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, text=True, **pipes)
        self.gibibytes = gibibytes
        self.runs: list[dict[str, float]] = []
        self.failure = ""

    def answer(self, cap: float) -> dict[str, float]:
        lines = (line for line in self.process.stdout if line.startswith("@"))
        deadline = time.monotonic() + cap
        with futures.ThreadPoolExecutor(1) as pool:
            line = pool.submit(next, lines, None)
            while not self.failure and not futures.wait([line], timeout=0.25).done:
                if time.monotonic() > deadline:
                    self.stop(f"over {cap:g} s")
                elif peak_mib(self.process.pid) > self.gibibytes * 2**10:
                    self.stop(f"over {self.gibibytes:g} GiB")
        if line.result() is None:
            self.stop("failed")
        return {} if self.failure else json.loads(line.result()[1:])

    def run(self, cap: float) -> None:
        """One more turn, unless the warm ones have taken long enough to be steady."""
        if not self.failure and sum(run["seconds"] for run in self.runs[1:]) < 6:
            print("run", file=self.process.stdin, flush=True)
            self.runs.append(self.answer(cap))

    def stop(self, failure: str = "") -> None:
        self.failure = self.failure or failure
        self.process.kill()
        self.process.wait()

    def outcome(self) -> Outcome:
        self.stop()
        if self.failure:
            return self.failure
        warm = np.median([run["seconds"] for run in self.runs[1:]])
        return self.runs[-1] | {"first": self.runs[0]["seconds"], "seconds": warm}


def contest(options: Any, names: Any, task: str, rows: int, d: int, cap: float) -> Outcomes:
    found: Outcomes = {}
    workers = {}
    for name in names:
        own = name in ("jmmd", "dense")
        python = Path(sys.executable) if own else options.peers / name / "bin" / "python"
        if not python.exists():
            found[name] = "absent"
        elif name == "dense" and 4 * rows**2 >= options.memory * 2**30:
            found[name] = f"over {options.memory:g} GiB"
        else:
            workers[name] = Worker(python, options.memory, name, task, rows, d)
    for worker in workers.values():
        worker.answer(120)
    for _ in range(10):
        for name, worker in workers.items():
            worker.run(600 if name == "jmmd" else cap)
    found |= {name: worker.outcome() for name, worker in workers.items()}
    values = [v for r in found.values() if isinstance(r, dict) and np.isfinite(v := r["value"])]
    np.testing.assert_allclose(values, values[:1] * len(values), rtol=5e-3)
    return {name: found[name] for name in names}


def hopeless(earlier: Outcome, growth: float, cap: float) -> str | None:
    """Why not to run at `growth` times the rows of an earlier outcome, if there is a reason."""
    if isinstance(earlier, str):
        return earlier
    slow = earlier["seconds"] > 1 and earlier["seconds"] * growth**2 > 3 * cap
    return f"over {cap:g} s" if slow else None


def describe(found: Outcomes) -> Iterator[str]:
    ours = found["jmmd"]
    for r in found.values():
        if isinstance(r, str):
            yield r
            continue
        warm = f"{1e3 * r['seconds']:.3g} ms" if r["seconds"] < 1 else f"{r['seconds']:.3g} s"
        if r is not ours and isinstance(ours, dict):
            warm += f", **{r['seconds'] / ours['seconds']:.1f}x**"
        yield f"{warm} ({r['first']:.3g} s, {r['MiB']:.0f} MiB)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=Path("build/peers"))
    parser.add_argument("--cap", type=float, default=30, help="seconds allowed for a peer's call")
    parser.add_argument("--memory", type=float, default=12, help="GiB allowed for a process")
    parser.add_argument("--rows", type=int, help="only the tables of this size, and no plot")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    run = functools.partial(contest, options)
    print("Cells: warm time, as a multiple of jmmd's (first call, the process's peak memory).")
    results: dict[tuple[str, int, int], Outcomes] = {}

    def lines(task: str, rows: int, cap: float) -> Iterator[list[Any]]:
        for d in WIDTHS:
            fewer = max((r for t, r, width in results if (t, width) == (task, d)), default=0)
            earlier = results.get((task, fewer, d), {})
            found: Outcomes = {
                name: why
                for name, outcome in earlier.items()
                if name != "jmmd" and (why := hopeless(outcome, rows / fewer, cap))
            }
            found |= run([name for name in NAMES if name not in found], task, rows, d, cap)
            found = results[task, rows, d] = {name: found[name] for name in NAMES}
            # Each unordered pair once; with the gradient in x, twice as many products.
            needed = 4 * rows**2 * d * (2 if task == "gradient" else 1)
            rate = needed / found["jmmd"]["seconds"] if isinstance(found["jmmd"], dict) else 0
            yield [d, *describe(found), f"{rate / 1e9:.0f}"]

    for task, rows, cap in (
        ("value", 256, 180),  # first, so that KeOps compiles its formulas here
        ("gradient", 256, 180),
        ("value", 2048, options.cap),
        ("value", 8192, options.cap),
        ("gradient", 8192, options.cap),
        ("value", 32768, options.cap),
    ):
        if options.rows in (None, rows):
            table([f"{task}, {rows} rows: d", *NAMES, "GFLOP/s"], lines(task, rows, cap))
    if options.rows:
        return
    names = ("jmmd", "dense", "alibi")
    table(
        ["test, 4096 rows: d", *names],
        [[16, *describe(run(names, "test", 4096, 16, 3 * options.cap))]],
    )
    firsts = (
        (run(NAMES[:2], "value", 500, 10, 60), run(NAMES[:1], "tuned", 500, 10, 60))
        for _ in range(3)
    )
    cells = ([*describe(value), *describe(tuned)] for value, tuned in firsts)
    table(["500 rows: mmd2", "dense", "tuned_test"], cells)
    draw(results)


def draw(results: dict[tuple[str, int, int], Outcomes]) -> None:
    axes = subplots(2, len(WIDTHS), size=(13, 6), sharex=True, sharey="row")
    for column, d in zip(axes.T, WIDTHS, strict=True):
        for name in NAMES:
            cells = sorted(
                (rows, found[name]["seconds"], found[name]["MiB"])
                for (task, rows, width), found in results.items()
                if (task, width) == ("value", d) and isinstance(found.get(name), dict)
            )
            for i, ax in enumerate(column, 1):
                ax.loglog([c[0] for c in cells], [c[i] for c in cells], "o-", label=name)
        column[0].set_title(f"d = {d}")
        column[1].set_xlabel("rows a side")
    axes[0, 0].set_ylabel("seconds, warm")
    axes[1, 0].set_ylabel("peak MiB of the process")
    axes[0, 0].legend()
    save(axes, "speed")


if __name__ == "__main__":
    main()
