"""HSIC, fit, thinning and balancing, beside other packages where they are installed.

    python experiments/family.py [fit] [chains] [thinning] [sizes] [--draws N]

The peers are `goodpoints` and coreax. Draw i uses NumPy's and JAX's seed i, tests have 199 draws of
the signs, and power is from at most 100 draws.
"""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import common
import jax
import jax.numpy as jnp
import numpy as np
from family_problems import FIT, MISFIT

import jmmd

KEY = jax.random.key(0)
LEVEL = np.float32(0.05)


def share(test: Callable[..., Any], problem: Callable[..., Any], draws: int) -> float:
    pvalues = [test(jax.random.key(i), *problem(np.random.default_rng(i))) for i in range(draws)]
    return float(np.mean(np.asarray(pvalues) <= LEVEL))


def compare(tests: dict[str, Any], problems: dict[str, Any], draws: int, title: str) -> None:
    shares = np.array([[share(t, p, draws) for t in tests.values()] for p in problems.values()])
    rows = zip([*problems, "mean"], [*shares, shares.mean(axis=0)], strict=True)
    common.table([title, *tests], ([name, *(f"{v:.3f}" for v in row)] for name, row in rows))


def fit_pvalue(key: jax.Array, x: Any, score: Any, kernel: Any = None) -> Any:
    return jmmd.goodness_of_fit_test(key, x, score, kernel, num_draws=199).pvalue


def fit(draws: int) -> None:
    def median(key: jax.Array, x: np.ndarray, score: np.ndarray) -> Any:
        return fit_pvalue(key, x, score, jmmd.IMQ(jmmd.median_heuristic(x)))

    compare({"jmmd": fit_pvalue, "IMQ": median}, MISFIT, min(draws, 100), "Misfit")
    compare({"jmmd": fit_pvalue}, FIT, draws, "Fit")


def chains(draws: int) -> None:
    """Langevin samplers of a standard normal. Without Metropolis' correction they are too wide."""

    def sampler(step: float, kind: str) -> Callable[..., Any]:
        def draw(rng: np.random.Generator) -> tuple[np.ndarray]:
            rows = rng.normal(size=(400, 4, 3))
            for t in range(1, len(rows)):
                old, spread = rows[t - 1], (2 * step - step**2 * (kind == "exact")) ** 0.5
                new = (1 - step) * old + spread * rows[t]
                odds = np.exp(step / 4 * np.sum(old**2 - new**2, axis=1, keepdims=True))
                rows[t] = np.where((kind == "corrected") & (rng.random((4, 1)) > odds), old, new)
            return (rows.swapaxes(0, 1),)

        return draw

    def in_blocks(key: jax.Array, rows: np.ndarray) -> Any:
        return fit_pvalue(key, jmmd.time_blocks(rows, chains=True), -rows)

    cases = {
        "exact, with an autocorrelation of 0.8": (sampler(0.2, "exact"), draws),
        "corrected, with a step of 0.4": (sampler(0.4, "corrected"), min(draws, 100)),
        "uncorrected, with a step of 0.4": (sampler(0.4, "uncorrected"), min(draws, 100)),
    }
    rows = ([name, f"{share(in_blocks, *case):.3f}"] for name, case in cases.items())
    common.table(["Four chains of 400 draws", "Rejected"], rows)


def thinning(_: int) -> None:
    def compress(x: np.ndarray, sigma: float) -> np.ndarray:
        from goodpoints.compress import compresspp_kt

        return x[compresspp_kt(x, b"gaussian", np.array([2 * sigma**2]), g=4, seed=0)]

    def herding(x: np.ndarray, sigma: float) -> np.ndarray:
        from coreax import Data, SquaredExponentialKernel
        from coreax.solvers import KernelHerding

        solver = KernelHerding(128, SquaredExponentialKernel(sigma), block_size=1024)
        return np.asarray(solver.reduce(Data(jnp.asarray(x)))[0].points.data)

    methods = {
        "random": lambda x, _: x[:128],
        "jmmd": lambda x, sigma: x[jmmd.thin(KEY, x, 128, jmmd.RBF(sigma))],
    } | {name: f for name, f in (("goodpoints", compress), ("coreax", herding)) if find_spec(name)}

    def cell(method: Callable[..., Any], columns: int) -> str:
        x = np.random.default_rng(0).normal(size=(16384, columns))
        run = functools.partial(method, x, sigma := float(jmmd.median_heuristic(x)) / 2)
        return f"{jmmd.mmd2(run(), x, jmmd.RBF(sigma)):.2e} in {common.seconds(run):.2f} s"

    rows = ([name, cell(method, 2), cell(method, 10)] for name, method in methods.items())
    common.table(["MMD² of 128 rows from 16,384", "d = 2", "10"], rows)


def sizes(_: int) -> None:
    x, y = np.random.default_rng(0).normal(size=(2, 10**6, 10)).astype(np.float32)
    few, shifted, kernel = x[:1500, :4], y[:1500, :4] + 0.7 * np.eye(4)[0], jmmd.RBF(3.0)
    calls = {
        "hsic, 50,000 x 10": lambda: jmmd.hsic(x[:50_000], y[:50_000], kernel, kernel),
        "goodness_of_fit_test, 100,000 x 10": lambda: jmmd.goodness_of_fit_test(
            KEY, x[::10], -x[::10]
        ),
        "thin, 200 of a million x 10": lambda: jmmd.thin(KEY, x, 200),
        "balance, 1500 x 4": lambda: jmmd.balance(few, shifted),
    }
    common.table(
        ["First call", "Seconds"], ([k, f"{common.seconds(f):.1f}"] for k, f in calls.items())
    )
    result = jmmd.balance(few, shifted)
    left = shifted[:, 0].mean() - result.weights @ few[:, 0]
    print(
        f"balance leaves {left:.4f} of the shift, with {result.effective_rows:.0f} effective rows"
    )


if __name__ == "__main__":
    common.run_parts(__doc__, [fit, chains, thinning, sizes])
