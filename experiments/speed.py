"""Values against the oracle, tile sizes and speed, on whatever device JAX has.

    python experiments/speed.py [values steps compiling losses others paths widths tiles large]

`paths` takes `--against DIR`, a checkout of another version, and `--only PATTERN`. The part
`card` is for a GPU, and runs only if it is named. Contenders take turns on the same data.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import race, seconds, table
from contenders import dense_gram, dense_mmd2

import jmmd

WIDTHS = 4, 16, 128, 768
FIVE = 0.25, 0.5, 1.0, 2.0, 4.0
KEY = jax.random.key(0)


def data(rows: int, d: int) -> tuple[Any, Any, Any]:
    x, y = np.random.default_rng(0).normal(size=(2, rows, d)).astype(np.float32)
    return jax.device_put((x, y + 0.25, np.float32(d**0.5)))


def rbf(x: Any, y: Any, sigma: Any, engine: Any = None) -> Any:
    return jmmd.mmd2(x, y, jmmd.RBF(sigma), engine=engine)


def five(x: Any, y: Any, sigma: Any) -> Any:
    return jmmd.mmd2(x, y, sum(jmmd.RBF(sigma * factor) for factor in FIVE))


def dense_five(x: Any, y: Any, sigma: Any) -> Any:
    def mean(a: Any, b: Any) -> Any:
        squares = (
            (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * jnp.inner(a, b, precision="highest")
        )
        return sum(jnp.exp(-squares / (2 * (sigma * factor) ** 2)) for factor in FIVE).mean()

    return mean(x, x) + mean(y, y) - 2 * mean(x, y)


def times(arguments: Any, *functions: Callable[..., Any], gradient: bool = False) -> list[float]:
    compiled = (jax.jit(jax.value_and_grad(f) if gradient else f) for f in functions)
    return race(*(functools.partial(f, *arguments) for f in compiled), rounds=15, least=0.05)


def shown(seconds: float) -> str:
    return f"{1e3 * seconds:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def beside(ours: float, other: float) -> str:
    return f"{shown(ours)}, {other / ours:.3g}x"


def values(_: Any) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import oracle

    def line(d: int) -> Iterator[str]:
        x, y, sigma = data(300, d)
        yield str(d)
        for kernel, gram in (
            (jmmd.RBF(sigma), oracle.rbf(sigma)),
            (jmmd.Laplace(sigma**2), oracle.laplace(sigma**2)),
            (jmmd.Matern(sigma), oracle.matern(sigma, 1.5)),
            (jmmd.Energy(), oracle.energy),
        ):
            found = np.array([f(x, y, kernel) for f in (jmmd.mmd2, jax.jit(jmmd.mmd2))])
            np.testing.assert_allclose(found, expected := oracle.mmd2(x, y, gram), 1e-5, 1e-7)
            yield f"{abs(found / expected - 1).max():.0e}"

    table(["Relative error: d", "RBF", "Laplace", "Matern", "Energy"], map(line, (1, *WIDTHS)))


def tiles(_: Any) -> None:
    cpu = jax.default_backend() == "cpu"
    rows, sizes = (4096, (None, 256, 512, 1024, 2048)) if cpu else (2**15, (None, 2048, 4096, 8192))
    calls = [functools.partial(rbf, engine=jmmd.Engine(size)) for size in sizes]
    lines = (
        [d, gradient, *map(shown, times(data(rows, d), *calls, gradient=gradient))]
        for d in WIDTHS[1:]
        for gradient in (False, True)
    )
    table([f"{rows} rows: d", "gradient", *(f"tile_size={size}" for size in sizes)], lines)


def against_dense(sizes: tuple[int, ...]) -> None:
    ratios = []

    def cell(rows: int, d: int, gradient: bool) -> str:
        ours, dense = times(data(rows, d), rbf, dense_mmd2, gradient=gradient)
        ratios.append(dense / ours)
        return beside(ours, dense)

    lines = (
        [rows, ("value", "gradient")[gradient], *(cell(rows, d, gradient) for d in WIDTHS)]
        for rows in sizes
        for gradient in (False, True)
    )
    table(["Rows a side", "", *(f"d = {d}" for d in WIDTHS)], lines)
    (nothing,) = times(data(1, 1), lambda *given: given[2] + 1)
    print(f"Geometric mean {np.exp(np.log(ratios).mean()):.2f}x; an empty call {shown(nothing)}")


def steps(_: Any) -> None:
    against_dense((64, 256))


def to_compile(rows: int, d: int, *functions: Callable[..., Any]) -> Any:
    """The seconds to trace, lower and compile each one's step: the median of five new shapes."""

    def once(function: Callable[..., Any], rows: int) -> float:
        arguments, start = data(rows, d), time.perf_counter()
        jax.jit(jax.value_and_grad(function)).lower(*arguments).compile()
        return time.perf_counter() - start

    return np.median([[once(f, rows + i) for f in functions] for i in range(1, 6)], axis=0)


def card(_: Any) -> None:
    """On a GPU: dense JAX's time as a multiple of that of plain XLA, and of the Triton kernel."""
    paths = [functools.partial(rbf, engine=jmmd.Engine(backend=name)) for name in ("jax", "native")]

    def cell(rows: int, d: int, gradient: bool) -> str:
        dense, *ours = times(data(rows, d), dense_mmd2, *paths, gradient=gradient)
        return f"{shown(dense)}: " + ", ".join(f"{dense / own:.2g}x" for own in ours)

    work = (64, True), (256, True), (2048, True), (16384, False), (16384, True)
    lines = ([n, gradient, *(cell(n, d, gradient) for d in WIDTHS[1:])] for n, gradient in work)
    table(["Rows a side", "Gradient", *(f"d = {d}" for d in WIDTHS[1:])], lines)


def compiling(_: Any) -> None:
    def line(rows: int, d: int) -> list[str]:
        return [f"{rows} x {d}", beside(*to_compile(rows, d, rbf, dense_mmd2))]

    table(["Compiling", "jmmd, dense"], (line(*shape) for shape in ((256, 16), (2048, 128))))


def large(_: Any) -> None:
    against_dense((8192,))


def losses(_: Any) -> None:
    def lines() -> Iterator[list[str]]:
        yield ["five RBFs, 2048 x 128", "one", beside(*times(data(2048, 128), five, rbf))]
        step = times(small := data(256, 64), five, dense_five, gradient=True)
        yield ["five RBFs with the gradient, 256 x 64", "dense JAX", beside(*step)]
        median = times(small[:2], jmmd.median_heuristic)[0]
        yield ["`median_heuristic`, 256 x 64", "that step", beside(median, step[0])]
        x, y, sigma = data(20_000, 64)
        fixed = x[:64], y, jmmd.Reference(y, jmmd.RBF(sigma))
        both = (lambda x, _, r: r.mmd2(x)), (lambda x, y, _: rbf(x, y, sigma))
        found = times(fixed, *both, gradient=True)
        yield [
            "`Reference`, 64 rows against 20,000 x 64, with the gradient",
            "`mmd2`",
            beside(*found),
        ]
        x, y, _ = data(10**6, 1)
        (sort,) = times([x[:, 0]], jnp.sort)
        for kernel in (jmmd.Laplace(1.0), jmmd.Energy(), jmmd.Matern(1.0, nu=2.5)):
            found = [race(functools.partial(jmmd.mmd2, x, y, kernel))[0]]
            found += [times((x, y, kernel), jmmd.mmd2, gradient=g)[0] for g in (False, True)]
            work = f"`{type(kernel).__name__}`, a million x 1: concrete; jitted; gradient"
            yield [work, "`jnp.sort` of one sample", "; ".join(beside(t, sort) for t in found)]

    table(["Work", "Beside", "jmmd's time, and the other's as a multiple"], lines())


def dense_hsic(x: Any, y: Any, sigma: Any) -> Any:
    of_y = dense_gram(y, y, sigma)
    centred = of_y - of_y.mean(0) - of_y.mean(1)[:, None] + of_y.mean()
    return (dense_gram(x, x, sigma) * centred).mean()


def dense_normal(x: Any, _: Any, sigma: Any) -> Any:
    d, v = x.shape[1], sigma**2
    across = (v / (v + 1)) ** (d / 2) * jnp.exp(-(x * x).sum(1) / (2 * (v + 1))).mean()
    return dense_gram(x, x, sigma).mean() + (v / (v + 2)) ** (d / 2) - 2 * across


def dense_ksd2(x: Any, _: Any, sigma: Any) -> Any:
    """The formula for any scores, with those of a standard normal."""
    scores, v, inner = -x, sigma**2, functools.partial(jnp.inner, precision="highest")
    norms, along, mixed = (x * x).sum(1), (x * scores).sum(1), inner(x, scores)
    squares = norms[:, None] + norms - 2 * inner(x, x)
    across = along[:, None] + along - mixed - mixed.T
    terms = inner(scores, scores) + (across + x.shape[1]) / v - squares / v**2
    return (jnp.exp(-squares / (2 * v)) * terms).mean()


class OwnGaussian(jmmd.Kernel):
    sigma: float

    def __call__(self, x: Any, y: Any) -> Any:
        return dense_gram(x, y, self.sigma)


OTHERS = {
    "`hsic`": (lambda x, y, s: jmmd.hsic(x, y, jmmd.RBF(s), jmmd.RBF(s)), dense_hsic),
    "`mmd2` against a `Normal`": (lambda x, _, s: rbf(x, jmmd.Normal(0.0, 1.0), s), dense_normal),
    "`ksd2`": (lambda x, _, s: jmmd.ksd2(x, -x, jmmd.RBF(s)), dense_ksd2),
    "`mmd2` with your own kernel": (lambda x, y, s: jmmd.mmd2(x, y, OwnGaussian(s)), dense_mmd2),
}


def others(options: Any) -> None:
    """Value and gradient of the other losses: dense JAX's time as a multiple of jmmd's."""
    shapes = [(rows, d) for d in (16, 128) for rows in (128, 256, 512)]

    def line(name: str) -> Iterator[str]:
        yield name
        np.testing.assert_allclose(*(jax.jit(f)(*data(128, 16)) for f in OTHERS[name]), 1e-3)
        for shape in shapes:
            ours, dense = times(data(*shape), *OTHERS[name], gradient=True)
            yield f"{dense / ours:.1f}"
        ours, dense = to_compile(256, 16, *OTHERS[name])
        yield f"{ours / dense:.1f}"

    names = (name for name in OTHERS if re.search(options.only, name))
    table(["Loss", *(f"{n} x {d}" for n, d in shapes), "Compiling, over dense's"], map(line, names))


def jitted(function: Callable[..., Any], rows: int, d: int, gradient: bool = False) -> Any:
    compiled = jax.jit(jax.value_and_grad(function) if gradient else function)
    return functools.partial(compiled, *data(rows, d))


def plain(function: Callable[..., Any], rows: int, d: int) -> Any:
    return functools.partial(function, *data(rows, d))


def in_classes(x: Any, y: Any, sigma: Any) -> Any:
    x, y = (jmmd.Sample(rows, strata=np.arange(len(rows)) % 10) for rows in (x, y))
    return jmmd.stratified_mmd2(x, y, jmmd.RBF(sigma), num_strata=10).value


def batched(x: Any, y: Any, sigma: Any) -> Any:
    return jax.vmap(rbf, (0, 0, None))(*(v.reshape(256, -1, v.shape[1]) for v in (x, y)), sigma)


PATHS = {
    **{
        f"`RBF`{', gradient' * gradient}, {rows} x {d}": (jitted, rbf, rows, d, gradient)
        for rows in (2048, 8192)
        for gradient in (False, True)
        for d in WIDTHS
    },
    "`Laplace`, 4096 x 16": (jitted, lambda x, y, s: jmmd.mmd2(x, y, jmmd.Laplace(s**2)), 4096, 16),
    "`RBF` at a tenth of the median, 4096 x 16": (
        jitted,
        lambda x, y, s: rbf(x, y, 0.14 * s),
        4096,
        16,
    ),
    "`kid`, 8192 x 2048": (jitted, lambda x, y, _: jmmd.kid(x, y), 8192, 2048),
    "`stratified_mmd2`, gradient, 256 x 64": (jitted, in_classes, 256, 64, True),
    "`vmap` over 256 pairs of 256 x 16": (jitted, batched, 256 * 256, 16),
    "Without `jit`: `mmd2`, 256 x 16": (plain, lambda x, y, _: rbf(x, y, 4.0), 256, 16),
    **{f"Without `jit`: `RBF`, 100,000 x {d}": (plain, rbf, 100_000, d) for d in (1, 2, 3)},
    **{
        f"Without `jit`: `{name}`, {rows} x 10": (plain, call, rows, 10)
        for name, rows, call in (
            ("mmd2_with_stderr", 4000, lambda x, y, s: jmmd.mmd2_with_stderr(x, y, jmmd.RBF(s))),
            (
                "block_mmd2",
                10**5,
                lambda x, y, s: jmmd.block_mmd2(KEY, x, y, jmmd.RBF(s), block_size=4),
            ),
            ("optimize_bandwidth", 500, lambda x, y, _: jmmd.optimize_bandwidth(x, y)),
            ("k_sample_test", 500, lambda x, y, _: jmmd.k_sample_test(KEY, [x, y, x + 1])),
            ("two_sample_test", 500, lambda x, y, _: jmmd.two_sample_test(KEY, x, y)),
        )
    },
}


def serve(name: str) -> None:
    """Time one of `PATHS` for each line of input."""
    make, *arguments = PATHS[name]
    call = make(*arguments)
    for _ in sys.stdin:
        print(seconds(call, 0.1), flush=True)


def in_turns(name: str, *settings: dict[str, str]) -> list[float]:
    """Its median time in a process with each of these environments."""
    command, pipes = (
        [sys.executable, __file__, "--serve", name],
        dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
    )
    workers = [subprocess.Popen(command, env=os.environ | own, **pipes) for own in settings]

    def turn(worker: Any) -> float:
        worker.stdin.write(b"\n")
        worker.stdin.flush()
        return float(worker.stdout.readline())

    first = sum(map(turn, workers))
    found = [list(map(turn, workers)) for _ in range(3 if first > 12 else 9)]
    for worker in workers:
        worker.communicate()
    return np.median(found, axis=0).tolist()


def paths(options: Any) -> None:
    others = [{"PYTHONPATH": str(options.against)}] if options.against else []

    def cell(name: str) -> str:
        return (beside if others else shown)(*in_turns(name, {}, *others))

    names = (name for name in PATHS if re.search(options.only, name))
    table(["Warm", "jmmd"], ([name, cell(name)] for name in names))


def widths(_: Any) -> None:
    """Each build of the native code that this processor runs, and JAX code."""
    command = [sys.executable, "-m", "jmmd", "--version"]
    builds = [
        {"JMMD_NATIVE": name}
        for name in ("avx512", "avx2", "baseline", "off")
        if not subprocess.run(
            command, env=os.environ | {"JMMD_NATIVE": name}, capture_output=True
        ).returncode
    ]
    lines = (
        [n, *map(shown, in_turns(n, *builds))] for n in PATHS if re.search(r" 2048 x (16|128)$", n)
    )
    table(["Warm", *(build["JMMD_NATIVE"] for build in builds)], lines)


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # `paths` shares the device
    parts = {
        f.__name__: f
        for f in (values, steps, compiling, losses, others, paths, widths, tiles, large)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parts["card"] = card
    parser.add_argument("--against", type=Path)
    parser.add_argument("--only", default="")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve)
    else:
        print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
        for part in options.parts:
            parts[part](options)
