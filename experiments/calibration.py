"""Error bars and asymptotic tests against repeated draws: `python experiments/calibration.py`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from common import table

import jmmd

Draw = Callable[[np.random.Generator, tuple[int, int]], np.ndarray]
KINDS: dict[str, Draw] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": lambda rng, shape: rng.exponential(size=shape),
    "rare ones": lambda rng, shape: rng.random(shape) < 0.1,
}


def repeat(
    function: Callable[..., Any], sizes: tuple[int, ...], d: int, draws: int, kind: str = "normal"
) -> Any:
    """`function(seed, *samples)` on fresh samples, stacked."""
    rng = np.random.default_rng(0)
    found = [
        jax.device_get(function(i, *(np.float32(KINDS[kind](rng, (n, d))) for n in sizes)))
        for i in range(draws)
    ]
    return jax.tree.map(lambda *values: np.array(values), *found)


def error_bars() -> Iterator[list[Any]]:
    def ratio(m: int, n: int, d: int, shift: float) -> str:
        def estimate(_: int, x: np.ndarray, y: np.ndarray) -> jmmd.Estimate:
            return jmmd.mmd2_with_stderr(x, y + shift / d**0.5, jmmd.RBF(d**0.5))

        found = repeat(estimate, (m, n), d, 300 if m > 1000 else 1500)
        return f"{np.sqrt(np.mean(found.stderr**2)) / found.value.std():.2f}"

    for m, n in ((70, 70), (70, 500), (2000, 2000)):
        yield [f"{m}, {n}", *(ratio(m, n, d, shift) for d in (1, 16) for shift in (0, 1))]


def levels() -> Iterator[list[Any]]:
    def cross(seed: int, x: np.ndarray, y: np.ndarray) -> jax.Array:
        return jmmd.cross_test(jax.random.key(seed), x, y, jmmd.RBF(x.shape[1] ** 0.5)).pvalue

    def relative(shift: float, _: int, r: np.ndarray, a: np.ndarray, b: np.ndarray) -> jax.Array:
        step = shift / r.shape[1] ** 0.5
        return jmmd.relative_test(r, a + step, b - step, jmmd.RBF(r.shape[1] ** 0.5)).pvalue

    cases = [(f"`cross_test`, {kind}", cross, 2, kind) for kind in KINDS]
    cases += [
        (f"`relative_test`, shifts of ±{s}", functools.partial(relative, s), 3, "normal")
        for s in (0, 0.5, 2)
    ]
    for label, test, samples, kind in cases:
        shapes = [
            (sizes[:samples], d) for sizes in ((100, 100, 100), (500, 100, 500)) for d in (1, 16)
        ]
        yield [label, *(f"{np.mean(repeat(test, *s, 1500, kind) <= 0.05):.3f}" for s in shapes)]


if __name__ == "__main__":
    cases = [f"d = {d}, {case}" for d in (1, 16) for case in ("null", "shifted")]
    table(["rows", *cases], error_bars())
    table(
        ["test", *(f"{n}, d = {d}" for n in ("100 each", "100 and 500") for d in (1, 16))], levels()
    )
