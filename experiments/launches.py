"""jmmd's programs for an H100, counted with no card: `python experiments/launches.py`.

It needs Python 3.12 and the `triton` extra. Compile times are multiples of a dense step's.
"""

import sys
import time
from pathlib import Path
from typing import Any

import jax
from common import table
from contenders import dense_mmd2

sys.path.append(str(Path(__file__).parents[1] / "tests" / "engine"))
import h100


def timed(call: h100.Call) -> tuple[Any, float]:
    jax.clear_caches()
    start = time.process_time()
    return call.compiled(), time.process_time() - start


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    dense = h100.Call(jax.value_and_grad(dense_mmd2), 256, 64)
    unit = sorted(timed(dense)[1] for _ in range(4))[1]  # the first also loads the compiler

    def line(name: str, call: h100.Call) -> list[Any]:
        program, seconds = timed(call)
        memory = program.memory_analysis().temp_size_in_bytes >> 20
        shape = f"{call.rows} x {call.columns}"
        return [name, shape, *h100.counts(program), memory, f"{seconds / unit:.1f}"]

    header = ["Call", "Rows a side", "Launches", "Loops", "Conditionals", "MiB", "Compile time"]
    calls = {"Dense JAX with its gradient": dense} | h100.CALLS
    table(header, (line(name, call) for name, call in calls.items()))


if __name__ == "__main__":
    main()
