"""jmmd beside dense JAX and other libraries: `python experiments/speed.py --peers DIR`.

DIR/coreax, DIR/keops and DIR/alibi are virtual environments with those libraries. Each contender
runs in its own process, and they take turns. One that is absent, past the time cap or out of
memory is reported as such.
"""

import argparse
import functools
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import race, save, subplots, table

WIDTHS = (2, 16, 128, 768)
NAMES = ("jmmd", "dense", "coreax", "keops")
Outcome = dict[str, float] | str  # the figures, or why there are none


class Worker:
    def __init__(self, python: Path, *job: Any) -> None:
        command = [python, Path(__file__).with_name("contenders.py"), *map(str, job)]
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, text=True, env=environment, **pipes)
        self.runs: list[dict[str, float]] = []
        self.failure = ""

    def answer(self, cap: float) -> dict[str, float]:
        timer = threading.Timer(cap, self.process.terminate)
        timer.start()
        line = next((line for line in self.process.stdout if line.startswith("@")), None)
        timer.cancel()
        if line is None:
            capped = self.process.wait() == -signal.SIGTERM
            self.failure = f"over {cap:g} s" if capped else "failed"
        return json.loads(line[1:]) if line else {}

    def run(self, cap: float) -> None:
        if not self.failure:
            print("run", file=self.process.stdin, flush=True)
            self.runs.append(self.answer(cap))

    def finish(self) -> Outcome:
        self.process.kill()
        self.process.wait()
        if self.failure:
            return self.failure
        warm = np.median([run["seconds"] for run in self.runs[1:]])
        return self.runs[-1] | {"first": self.runs[0]["seconds"], "seconds": warm}


def contest(
    options: Any, names: Any, task: str, rows: int, d: int, cap: float
) -> dict[str, Outcome]:
    found: dict[str, Outcome] = {}
    workers = {}
    for name in names:
        own = name in ("jmmd", "dense")
        python = Path(sys.executable) if own else options.peers / name / "bin" / "python"
        if not python.exists():
            found[name] = "absent"
        elif name == "dense" and 12 * rows**2 > options.memory * 2**30:
            found[name] = "out of memory"
        else:
            workers[name] = Worker(python, name, task, rows, d)
    for worker in workers.values():
        worker.answer(120)
    for turn in range(4):
        for name, worker in workers.items():
            # Calls of seconds are steady enough without repeats.
            if turn < 2 or worker.runs[-1].get("seconds", 0) < 1.5:
                worker.run(600 if name == "jmmd" else cap)
    found |= {name: worker.finish() for name, worker in workers.items()}
    values = [v for r in found.values() if isinstance(r, dict) and np.isfinite(v := r["value"])]
    np.testing.assert_allclose(values, values[:1] * len(values), rtol=5e-3)
    return {name: found[name] for name in names}


def describe(found: dict[str, Outcome]) -> Iterator[str]:
    ours = found["jmmd"]
    for r in found.values():
        if isinstance(r, str):
            yield r
        else:
            ratio = (
                ""
                if r is ours or isinstance(ours, str)
                else f", **{r['seconds'] / ours['seconds']:.1f}x**"
            )
            yield f"{1e3 * r['seconds']:.4g} ms{ratio} ({r['first']:.2g} s, {r['MiB']:.0f} MiB)"


def matmul_rate() -> float:
    import jax.numpy as jnp

    a = jnp.ones((4096, 4096))
    return 2 * 4096**3 / race(lambda: jnp.matmul(a, a, precision="highest"))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=Path("build/peers"))
    parser.add_argument("--cap", type=float, default=10, help="seconds allowed for a peer's call")
    parser.add_argument("--memory", type=float, default=20, help="GiB that dense JAX may use")
    parser.add_argument("--rows", type=int, help="only the tables of this size, and no plot")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    run, rate = functools.partial(contest, options), matmul_rate()
    print(f"Matmul rate: {rate / 1e9:.0f} GFLOP/s.")
    print("Cells: warm time, as a multiple of jmmd's (first call, the process's peak memory).")
    results: dict[tuple[str, int, int], dict[str, Outcome]] = {}

    def lines(task: str, rows: int, names: Any, cap: float) -> Iterator[list[Any]]:
        for d in WIDTHS:
            found = results[task, rows, d] = run(names, task, rows, d, cap)
            # Each unordered pair once; with the gradient in x, twice as many products.
            needed = 4 * rows**2 * d * (2 if task == "gradient" else 1)
            share = (
                needed / found["jmmd"]["seconds"] / rate if isinstance(found["jmmd"], dict) else 0
            )
            yield [d, *describe(found), f"{share:.0%}"]

    for task, rows, names, cap in (
        ("value", 256, NAMES, 120),  # first, so that KeOps compiles its formulas here
        ("gradient", 256, NAMES, 120),
        ("value", 8192, NAMES, options.cap),
        ("gradient", 8192, NAMES, options.cap),
        ("value", 65536, NAMES[:2], options.cap),
    ):
        if options.rows in (None, rows):
            table([f"{task}, {rows} rows: d", *names, "matmul rate"], lines(task, rows, names, cap))
    if options.rows:
        return
    names = ("jmmd", "dense", "alibi")
    table(
        ["test, 4096 rows: d", *names],
        [[16, *describe(run(names, "test", 4096, 16, 3 * options.cap))]],
    )
    first = run(NAMES[:2], "value", 500, 10, 60), run(NAMES[:1], "tuned", 500, 10, 60)
    table(["500 rows: mmd2", "dense", "tuned_test"], [[*describe(first[0]), *describe(first[1])]])
    draw(results)


def draw(results: dict[tuple[str, int, int], dict[str, Outcome]]) -> None:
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
