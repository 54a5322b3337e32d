"""Three digits of the float64 answer, or else an error or NaN. JMMD_SEEDS lengthens the search."""

import datetime
import functools
import os

import jax
import numpy as np
import oracle
import pandas as pd
import pytest
from cases import KEY, RBF, close
from scipy import sparse

import jmmd

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(60, 5)), RNG.normal(size=(50, 5)) + 0.5
EVERY_OTHER = np.arange(60)[:, None] % 2
WILD = np.where(np.arange(300).reshape(60, 5) == 0, 1e8, X)
LINEAR, CUBIC = oracle.polynomial(1, 1, 0), oracle.polynomial(3, 1 / 5, 1)
CASES = {
    "far sample": (X, Y + 1e9, RBF, oracle.rbf(2)),
    "far clusters": (X + 1e8 * EVERY_OTHER, Y + 1e8 * EVERY_OTHER[:50], RBF, oracle.rbf(2)),
    "wild energy": (WILD, Y, jmmd.Energy(), oracle.energy),
    "wild linear": (WILD.astype("f4"), Y.astype("f4"), jmmd.Linear(), LINEAR),
    "small cubic": (X * 1e-4, Y * 1e-4, jmmd.Polynomial(), CUBIC),
    "far cubic": (X + 1e3, Y + 999.5, jmmd.Polynomial(), CUBIC),
    "wide nystrom": (X, Y, jmmd.nystrom(jmmd.RBF(2e3), np.r_[X, Y]), oracle.rbf(2e3)),
    "byte order": (X.astype(">f4"), Y.astype("f4"), RBF, oracle.rbf(2)),
}


@pytest.mark.parametrize("name", CASES)
def test_inputs_that_float32_would_get_wrong(name):
    x, y, kernel, gram = CASES[name]
    found = jmmd.mmd2(x, y, kernel, unbiased=True)
    assert found.dtype == np.float32
    close(found, oracle.mmd2(x, y, gram, True), 1e-3, 0)


def test_other_functions_on_a_far_sample():
    expected = oracle.mmd2(X, Y + 1e9, oracle.rbf(2), True)
    close(jmmd.evaluate(X, [Y + 1e9], RBF).value, expected, 1e-3)
    close(jmmd.Reference(X, RBF).mmd2(Y + 1e9, unbiased=True), expected, 1e-3)
    close(
        jmmd.permutation_test(KEY, X, Y + 1e9, RBF, num_permutations=19).statistic, expected, 1e-3
    )
    total = jmmd.Accumulator(RBF, dim=5, capacity=60).update(X, Y + 1e9)
    close(total.estimate().value, expected, 1e-3)


@pytest.mark.slow
def test_a_code_in_most_rows_hides_no_change_in_the_rest():
    x, y = np.random.default_rng(0).normal(size=(2, 200))
    for code in (-99999999, 1e30):
        coded = (np.where(np.arange(200) < 120, code, v) for v in (x, y + 2))
        assert jmmd.two_sample_test(KEY, *coded, num_permutations=99).pvalue == np.float32(0.01)


def test_rows_of_weight_zero_when_traced():
    weights = 1.0 * (np.arange(60) >= 55)
    x = jmmd.Sample(np.where(weights[:, None], X, 1e9), weights=weights)
    close(jax.jit(jmmd.mmd2)(x, Y, RBF), oracle.mmd2(X[55:], Y, oracle.rbf(2)), 1e-3)


def test_the_same_numbers_in_other_types():
    x, y = np.array([0, 1, 2]), np.array([1, 2, 4])
    expected = oracle.mmd2(x, y, oracle.rbf(2))
    frame = pd.DataFrame({"a": pd.array([0, 1, None, 2], "Int64")})
    for pair in (
        ((x + 2**60).astype(np.uint64), y + 2**60),
        ((1000 * x).astype("m8[ms]"), [datetime.timedelta(seconds=int(v)) for v in y]),
        (jmmd.Sample(frame, mask=[True, True, False, True]), y),
    ):
        close(jmmd.mmd2(*pair, RBF), expected)


def test_a_raw_key_of_another_generator():
    with jax.default_prng_impl("rbg"):
        found = jmmd.median_heuristic(X, Y, key=jax.random.PRNGKey(0))
    close(found, oracle.median(X, Y))


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("masked array", lambda: jmmd.mmd2(list(np.ma.masked_less(X, -1)), Y, RBF)),
        ("toarray", lambda: jmmd.mmd2(sparse.csr_array(X), Y, RBF)),
        ("median_heuristic", jmmd.RBF),
        ("key", lambda: jmmd.permutation_test(X, Y, RBF)),
        ("key", lambda: jmmd.two_sample_test(X, Y)),
        ("9,000,000 perm", lambda: jmmd.two_sample_test(KEY, X, Y, num_permutations=9 * 10**6)),
        (
            r"Lower num_permutations\.",
            lambda: jmmd.permutation_test(KEY, X, Y, jmmd.Linear(), num_permutations=10**8),
        ),
    ],
)
def test_refusals_name_the_cause(words, call):
    with pytest.raises((TypeError, ValueError, MemoryError), match=words):
        call()


def hostile(rng):
    """Two samples, the unit of their spread, and which rows count how much."""
    unit, d = 10.0 ** rng.integers(-6, 7), rng.choice([1, 5])
    pooled = rng.normal(size=(60, d)) + (np.arange(60) >= 32)[:, None] * rng.uniform(0.5, 2)
    if rng.random() < 0.3:
        pooled[rng.random(60) < rng.uniform(0.1, 0.9)] += 10 ** rng.uniform(1, 8)
    if rng.random() < 0.3:
        pooled[rng.integers(60), 0] = 10 ** rng.uniform(1, 8)
    pooled = (pooled + (rng.random() < 0.5) * 10 ** rng.uniform(0, 3)) * unit
    weights = rng.lognormal(size=60) ** rng.integers(2) * (rng.random(60) > rng.choice([0, 0.2]))
    pooled = pooled.astype(rng.choice([np.float32, np.float64]))
    return np.split(pooled, [32]), unit, np.split(weights, [32])


def kernels(sigma):
    yield jmmd.RBF(sigma), oracle.rbf(sigma)
    yield jmmd.Energy(), oracle.energy
    yield jmmd.Linear(), LINEAR
    if "JMMD_SEEDS" in os.environ:
        yield jmmd.Laplace(sigma), oracle.laplace(sigma)
        yield jmmd.IMQ(sigma), oracle.imq(sigma)
        yield jmmd.RationalQuadratic(sigma), oracle.rational_quadratic(sigma, 1)
        yield from ((jmmd.Matern(sigma, nu=nu), oracle.matern(sigma, nu)) for nu in (0.5, 1.5, 2.5))
        yield jmmd.Polynomial(degree=2, scale=sigma**-2), oracle.polynomial(2, sigma**-2, 1)


SEEDS = range(int(os.environ.get("JMMD_SEEDS", 12)))


def allowance(rows, gram, v, u):
    """For V and for U. U can cancel to nothing by chance, and the oracle has its own rounding."""
    noise = 1e-14 * abs(gram(*[np.concatenate(rows)] * 2)).max()
    return 1e-3 * v + noise, 1e-3 * max(abs(u), min(v, 0.1 * np.std(gram(*rows)) / 30)) + noise


def test_random_offsets_scales_wild_cells_weights_and_masks():
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        rows, unit, weights = hostile(rng)
        x, y = (
            jmmd.Sample(np.where(w[:, None] > 0, v, np.nan), mask=w > 0, weights=w)
            for v, w in zip(rows, weights, strict=True)
        )
        for kernel, gram in kernels(unit * 10 ** rng.uniform(-0.3, 2)):
            v, u = (oracle.mmd2(*rows, gram, unbiased, *weights) for unbiased in (False, True))
            found = [
                jmmd.mmd2(x, y, kernel, unbiased=True),
                jmmd.mmd2_with_stderr(x, y, kernel).value,
                jmmd.pairwise_mmd2([x, y], kernel, unbiased=True)[0, 1],
                jmmd.Reference(y, kernel).mmd2(x, unbiased=True),
            ]
            for_v, for_u = allowance(rows, gram, v, u)
            assert np.all(abs(np.array(found) - u) <= for_u), (seed, kernel, u, found)
            assert abs(jmmd.mmd2(x, y, kernel) - v) <= for_v, (seed, kernel)


@functools.partial(jax.jit, static_argnums=3)
def traced(x, y, kernel, backend):
    engine = jmmd.Engine(backend=backend)
    return [jmmd.mmd2(x, y, kernel, unbiased=u, engine=engine) for u in (False, True)]


@pytest.mark.parametrize("backend", ["auto", "jax"])
def test_random_offsets_when_traced(backend):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        rows, unit, weights = hostile(rng)
        rows, weights = ([np.float32(v) for v in both] for both in (rows, weights))
        x, y = (jmmd.Sample(v, weights=w) for v, w in zip(rows, weights, strict=True))
        pooled = np.concatenate(rows)
        ordinary = np.ptp(pooled, axis=0).max() < 30 * unit
        for kernel, gram in kernels(np.float32(unit * 10 ** rng.uniform(-0.3, 2)).item()):
            right = [oracle.mmd2(*rows, gram, unbiased, *weights) for unbiased in (False, True)]
            errors = abs(np.array(traced(x, y, kernel, backend)) - right)
            refused = np.isnan(errors) & (not ordinary)
            assert np.all((errors <= allowance(rows, gram, *right)) | refused), (
                seed,
                kernel,
                errors,
            )


def test_random_offsets_however_a_stream_is_cut():
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        rows, unit, _ = hostile(rng)
        sigma, d = unit * 10 ** rng.uniform(-0.3, 1), rows[0].shape[1]
        waves = jmmd.random_features(KEY, jmmd.RBF(sigma), dim=d, num_features=8)

        frequencies = np.asarray(waves.frequencies[0], float) / sigma

        def of_waves(a, b, frequencies=frequencies):
            return np.cos((a[:, None].astype(float) - b) @ frequencies).mean(axis=-1)

        for kernel, gram in (
            (jmmd.RBF(sigma), oracle.rbf(sigma)),
            (jmmd.Linear(), LINEAR),
            (waves, of_waves),
        ):
            parts = [jmmd.Accumulator(kernel, dim=d, capacity=32)] * 2
            for side, own in zip("xy", rows, strict=True):
                cuts = np.flatnonzero(rng.random(len(own) - 1) < rng.choice([0, 0.2, 1])) + 1
                for batch in np.split(own, cuts):
                    i = rng.integers(2)
                    parts[i] = parts[i].update(**{side: batch})
            v, u = (oracle.mmd2(*rows, gram, unbiased) for unbiased in (False, True))
            found = parts[0].merge(parts[1]).estimate().value
            assert abs(found - u) <= allowance(rows, gram, v, u)[1], (seed, kernel, u, found)
