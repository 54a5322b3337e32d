"""Every platform's operations beside the oracle: values and gradients, on hard rows too.

Each case runs on the C++ builds. The quick tests give it to one of XLA's ways in turn, and a few
cases to Triton's interpreter. `-m ""` runs all, and JMMD_SEEDS draws that many shapes for each.
"""

import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import platforms
import pytest
from cases import close

import jmmd
from jmmd._engine import ops
from jmmd._engine.ops.spec import PairKernel, Side
from jmmd._formulas.distances import MAX_SQUARED_RADIUS
from jmmd._formulas.terms import Term

MMD2 = {(0, 0): 1.1, (1, 1): 0.9, (0, 1): -2.0}
CELLS = 37
# From a bandwidth s and a shape c: the oracle's kernel for each profile.
GRAMS = {
    "gaussian": lambda s, c: oracle.rbf(s),
    "laplace": lambda s, c: oracle.laplace(s),
    "matern1": lambda s, c: oracle.matern(s, 0.5),
    "matern3": lambda s, c: oracle.matern(s, 1.5),
    "matern5": lambda s, c: oracle.matern(s, 2.5),
    "rational": oracle.rational_quadratic,
    "inverse_root": lambda s, c: oracle.imq(s),
    "energy": lambda s, c: oracle.energy,
    "polynomial": lambda s, c: lambda x, y: oracle.polynomial(3, s, c)(x, y) - c**3,
    "constant": lambda s, c: lambda x, y: np.ones((len(x), len(y))),
}


class Case(NamedTuple):
    operation: str  # "mmd2" is a total over three blocks, and "product" one of two factors
    profiles: str
    sides: int = 2
    distinct: bool = False
    labels: str = ""
    rows: str = "normal"
    width: float = 1.0  # of the kernel, in typical distances
    per_feature: bool = False
    moving: str = "all"


CASES = {
    "step": Case("mmd2", "gaussian", moving="x"),
    "u": Case("mmd2", "rational matern3 inverse_root", distinct=True, labels="filled"),
    "two distances": Case("total", "laplace matern5 constant", labels="strata"),
    "polynomial": Case("mmd2", "polynomial constant", distinct=True),
    "per feature": Case("total", "gaussian", 1, True, per_feature=True),
    "l1 per feature": Case("row_sums", "laplace", per_feature=True, labels="filled"),
    "moments": Case("row_sums", "gaussian matern5", 1, True, labels="units"),
    "energy with ties": Case("row_sums", "energy", labels="strata", rows="ties"),
    "kink with ties": Case("total", "matern1", 1, rows="ties"),
    "table": Case("table", "gaussian", 1, True, labels="units filled"),
    "table of two": Case("table", "energy"),
    "members": Case("row_sums", "gaussian gaussian laplace", 1, True, moving="none"),
    "members' tables": Case("table", "gaussian gaussian", 1, True, moving="none"),
    "product": Case("product", "gaussian inverse_root", 1, True),
    "product of two": Case("product", "matern3 energy"),
    "far clusters": Case("mmd2", "gaussian", distinct=True, rows="far"),
    "far, per feature": Case("mmd2", "matern3", rows="far", per_feature=True),
    "within the radius": Case("mmd2", "gaussian", distinct=True, rows="within"),
    "past the radius": Case("mmd2", "gaussian", distinct=True, rows="past"),
    "narrow": Case("mmd2", "gaussian", distinct=True, width=0.25),
    "wide": Case("mmd2", "gaussian matern5 inverse_root", distinct=True, width=1e3),
    "wild cell": Case("mmd2", "gaussian rational", rows="wild"),
}
THROUGH_TRITON = {"step": "triton large", "moments": "triton", "far clusters": "triton large"}


def runs():
    for number, (name, case) in enumerate(CASES.items()):
        fused = [] if case.operation == "product" else platforms.TRITON
        quick = [*platforms.NATIVE, platforms.XLA[number % 4], THROUGH_TRITON.get(name)]
        for platform in (*platforms.NATIVE, *platforms.XLA, *fused):
            for seed in range(int(os.environ.get("JMMD_SEEDS", 1))):
                marks = [] if platform in quick else [pytest.mark.slow]
                yield pytest.param(name, platform, seed, marks=marks)


class Problem(NamedTuple):
    """What may move, and each side's labels."""

    values: dict[str, Any]
    labels: list[dict[str, Any]]


def drawn(case, rng):
    columns = rng.choice([5, 7, 17, 70] if case.rows != "normal" else [2, 3, 5, 17, 33, 70])
    sizes = rng.choice([9, 31, 67, 131], case.sides)
    profiles, sigma = case.profiles.split(), case.width * columns**0.5
    points = [rng.normal(0.6 * i, size=(n, columns)) for i, n in enumerate(sizes)]
    # The second cluster has a third of the rows, so the origin lies in the first.
    radius = {"within": 0.8, "past": 3, "far": 300}.get(case.rows, 0) * MAX_SQUARED_RADIUS**0.5
    for rows in points:
        rows[2::3, 0] += radius * sigma
        if case.rows == "ties":
            rows[1::4] = points[0][0]
    if case.rows == "wild":
        points[0][3, 1] = -9999999
    scales = [
        1 / columns if name == "polynomial" else sigma * (columns**0.5 if name == "laplace" else 1)
        for name in profiles
    ]
    shape = (columns,) if case.per_feature else ()
    values = {
        "points": points,
        "weights": [rng.uniform(0.5, 2, n) * (rng.random(n) < 0.9) / n for n in sizes],
        "offsets": [rng.normal(size=n) for n in sizes],
        "factors": np.array(list(MMD2.values())),
        "scales": [scale * rng.uniform(1, 1.5, shape) for scale in scales],
        "shapes": rng.uniform(0.5, 1.5, len(profiles)),
        "sizes": rng.uniform(0.5, 1.5, len(profiles)),
    }
    labels = [
        {
            "filled": n - 3 if "filled" in case.labels else None,
            "units": rng.integers(20, size=n) if "units" in case.labels else None,
            "strata": rng.integers(3, size=n) if "strata" in case.labels else None,
            "cells": rng.integers(CELLS, size=n) if case.operation == "table" else None,
        }
        for n in sizes
    ]
    return Problem(jax.tree.map(np.float32, values), labels)


def normalised(weights, count, xp):
    weights = xp.where(np.arange(len(weights)) < (count or len(weights)), weights, 0)
    return weights / weights.sum()


def mmd2_factors(case, weights, xp):
    """With these the level cancels, as it must if the platform chooses it."""
    own = [1 / (1 - xp.sum(w**2)) if case.distinct else 1.0 for w in weights]
    return dict(zip(MMD2, [*own, -2.0], strict=True))


def by_platform(case, engine, labels, values):
    chooses_levels, members = case.operation == "mmd2", case.moving == "none"
    terms = [
        Term(name, 1.0 if name in ("energy", "constant") else scale, shape, 1, size)
        for name, scale, shape, size in zip(
            case.profiles.split(), values["scales"], values["shapes"], values["sizes"], strict=True
        )
    ]
    terms = [
        t._replace(
            degree=3 if t.profile == "polynomial" else 1, level=None if chooses_levels else 0.25
        )
        for t in terms
    ]
    kernel = PairKernel(engine, [terms], checks_input=chooses_levels)
    if members:
        stacks = [jax.tree.map(lambda leaf: jnp.reshape(leaf, 1), term) for term in terms]
        kernel = kernel._replace(sources=[stacks], members=True)
    sides = []
    for i, own in enumerate(labels):
        points, weights = values["points"][i], normalised(values["weights"][i], own["filled"], jnp)
        if own["filled"]:  # the padding may hold anything
            padding = np.arange(len(points)) >= own["filled"]
            points = jnp.where(padding[:, None], np.nan, points)
        sides.append(Side([points], weights, **own))
    options = {"distinct": case.distinct}
    if case.operation == "product":
        kernel = kernel._replace(sources=[terms[:1], terms[1:]], second_source=1)
        sides = [
            side._replace(points=[side.points[0], side.points[0][:, :2]], offsets=offsets)
            for side, offsets in zip(sides, values["offsets"], strict=True)
        ]
    if chooses_levels:
        factors = mmd2_factors(case, [side.weights for side in sides], jnp)
        return [ops.total(kernel, sides, factors=factors, **options).total]
    if case.operation == "row_sums":
        return list(ops.row_sums(kernel, sides, both=True, square=True, **options))
    if case.operation == "table":
        sums = ops.table(kernel, sides, cells=CELLS, square=members, **options).total
        return list(sums[: 1 + members])
    factors = {(0, len(sides) - 1): values["factors"][0]}
    return [ops.total(kernel, sides, factors=factors, **options).total]


def by_oracle(case, labels, values):
    points = values["points"]
    weights = [
        normalised(w, s["filled"], np) for w, s in zip(values["weights"], labels, strict=True)
    ]
    parts = zip(
        case.profiles.split(), values["scales"], values["shapes"], values["sizes"], strict=True
    )
    level = 0 if case.operation == "mmd2" else 0.25
    terms = [(GRAMS[name](scale, shape), size) for name, scale, shape, size in parts]

    def matrices(i, j):
        """One for each member, with 0 for the pairs that do not count."""
        each = [size * (gram(points[i], points[j]) - level) for gram, size in terms]
        if case.operation == "product":
            gram, size = terms[1]
            second = size * (gram(points[i][:, :2], points[j][:, :2]) - level)
            each = [each[0] * (second - values["offsets"][i][:, None] - values["offsets"][j])]
        counts = 1 - np.eye(len(points[i])) if case.distinct and i == j else 1
        for field, compare in (("units", np.not_equal), ("strata", np.equal)):
            if labels[i][field] is not None:
                counts = counts * compare.outer(labels[i][field], labels[j][field])
        return counts * (np.array(each) if case.moving == "none" else sum(each))

    if case.operation == "mmd2":
        factors = mmd2_factors(case, weights, np).items()
        return [sum(f * weights[i] @ matrices(i, j) @ weights[j] for (i, j), f in factors)]
    k, (a, b) = matrices(0, case.sides - 1), (weights[0], weights[-1])
    square = k**2 @ b @ a
    if case.operation == "row_sums":
        real = [
            np.arange(len(w)) < (s["filled"] or len(w))
            for w, s in zip(weights, labels, strict=True)
        ]
        return [square, (real[0] * (k @ b)).T, (real[-1] * (a @ k)).T]
    if case.operation == "table":
        down, across = (np.eye(CELLS)[labels[i]["cells"]] * weights[i][:, None] for i in (0, -1))
        return [down.T @ k @ across, square][: 1 + (case.moving == "none")]
    return [values["factors"][0] * a @ k @ b]


@pytest.mark.parametrize(("name", "platform", "seed"), list(runs()))
def test_values_and_gradients(name, platform, seed, monkeypatch):
    case, engine = CASES[name], platforms.choose(platform, monkeypatch)
    rng = np.random.default_rng([seed, list(CASES).index(name), len(platform)])
    values, labels = drawn(case, rng)
    exact = jax.tree.map(np.float64, values)
    expected = by_oracle(case, labels, exact)
    blend = [rng.uniform(0.5, 1, np.shape(result)) for result in expected]

    def blended(results):
        return sum((share * result).sum() for share, result in zip(blend, results, strict=True))

    def ours(moved):
        results = by_platform(case, engine, labels, with_moved(values, moved))
        return blended(results), results

    def with_moved(values, moved):
        if case.moving == "x":
            return values | {"points": [moved["x"], values["points"][1]]}
        return values | moved

    moving = {"x": {"x": values["points"][0]}, "all": values, "none": {}}[case.moving]
    (gradients, with_gradient), (_, alone) = jax.jit(
        lambda moved: (jax.grad(ours, has_aux=True)(moved), ours(moved))
    )(moving)
    for results in (with_gradient, alone):
        for result, right in zip(results, expected, strict=True):
            # MMD² is a small difference of sums, which a wide kernel makes smaller still.
            close(
                result, right, 2e-5, 3e-5 * max(np.abs(right).max(), 0.03 / max(case.width, 1) ** 2)
            )

    leaves, structure = jax.tree.flatten(jax.tree.map(np.float64, moving))
    for place, gradient in enumerate(map(np.asarray, jax.tree.leaves(gradients))):
        direction = rng.normal(size=gradient.shape) * (abs(leaves[place]).min() + 0.01)
        size = 1e-3 if case.width > 9 else 1e-5 if case.rows != "ties" else 1e-7

        def moved_by(step, place=place, direction=direction):
            moved = [
                leaf + step * direction if i == place else leaf for i, leaf in enumerate(leaves)
            ]
            return blended(by_oracle(case, labels, with_moved(exact, structure.unflatten(moved))))

        change = (moved_by(size) - moved_by(-size)) / (2 * size)
        allowed = 1e-3 * np.linalg.norm(gradient * direction) + 1e-6 * abs(blended(expected))
        assert abs(np.sum(gradient * direction) - change) <= allowed, place


BAD = {
    "a NaN": lambda x, sigma: (np.where(x == x[4, 1], np.nan, x), sigma),
    "an infinity": lambda x, sigma: (np.where(x == x[4, 1], np.inf, x), sigma),
    "a negative bandwidth": lambda x, sigma: (x, -sigma),
    "rows that rounding has flattened": lambda x, sigma: (x + np.float32(1e9), sigma),
}


@pytest.mark.parametrize("platform", [*platforms.NATIVE, *platforms.XLA[::2], "triton"])
def test_bad_traced_input_gives_nan_in_its_own_entry_of_a_batch(platform, monkeypatch):
    engine = platforms.choose(platform, monkeypatch)
    x, y = np.random.default_rng(0).normal(size=(2, 11, 5)).astype(np.float32)
    batch = map(np.float32, zip((x, 2), *(spoil(x, 2) for spoil in BAD.values()), strict=True))

    def value(x, sigma):
        return jmmd.mmd2(y, x, jmmd.RBF(sigma), unbiased=True, engine=engine)

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(value)))(*batch)
    close(values[0], oracle.mmd2(y, x, oracle.rbf(2), True), 1e-4)
    assert np.isnan(values[1:]).all() and np.isnan(gradients[1:]).all()
    assert np.isfinite(gradients[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize("platform", platforms.TRITON)
def test_the_gpu_kernels_under_shard_map_with_groups_and_strata(platform, monkeypatch):
    native = platforms.choose(platform, monkeypatch)
    devices = np.array(jax.devices()[:2])
    x, y = np.random.default_rng(0).normal(size=(2, 40, 6)).astype(np.float32)
    groups, strata = np.arange(40) // 2, np.arange(40) % 3

    def loss(engine, x, sigma):
        kernel, options = jmmd.RBF(sigma), {"engine": engine}
        grouped = [jmmd.Sample(rows, groups=groups + 9 * i) for i, rows in enumerate((x, y))]
        classed = [jmmd.Sample(rows, strata=strata) for rows in (x, y)]
        return (
            jmmd.mmd2(*grouped, kernel, unbiased=True, **options)
            + jmmd.stratified_mmd2(*classed, kernel, num_strata=3, **options).value
            + jmmd.mmd2(x, y, jmmd.Polynomial(), **options)
        )

    on_mesh = jmmd.Engine(backend=native.backend, mesh=jax.sharding.Mesh(devices, "rows"))
    value, gradients = jax.jit(jax.value_and_grad(loss, (1, 2)), static_argnums=0)(on_mesh, x, 2.0)

    def exact(x, sigma):
        gram = oracle.rbf(sigma)
        return (
            oracle.unit_mmd2(x, y, gram, groups, groups + 9)
            + np.mean([oracle.mmd2(x[strata == s], y[strata == s], gram) for s in range(3)])
            + oracle.mmd2(x, y, oracle.polynomial(3, 1 / 6, 1))
        )

    close(value, exact(x, 2.0), 1e-4)
    close(gradients[0], oracle.gradient(lambda x: exact(x, 2.0), x), 1e-3, 1e-6)
    close(gradients[1], oracle.gradient(lambda s: exact(x, s), 2.0), 1e-3)


def test_the_gpu_kernels_refuse_what_they_decline():
    def exported(function):
        rows = np.ones((9, 2), np.float32)
        return jax.export.export(jax.jit(function), platforms=["cuda"])(rows)

    options, kernel = {"engine": jmmd.Engine(backend="native")}, jmmd.RBF(1.0)
    with pytest.raises(ValueError, match="GPU kernels cannot compute error bars"):
        exported(lambda x: jmmd.power_proxy(x, x, kernel + jmmd.Laplace(1.0), **options))
