"""Native code beside the oracle, at each width that the machine has. JMMD_SEEDS lengthens it."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import KEY, RBF, Cauchy, close, normals, same_trees, with_slow

import jmmd
from jmmd import _native

NATIVE, JAX = jmmd.Engine(backend="native"), jmmd.Engine(backend="jax")
X, Y = normals()
pytestmark = pytest.mark.skipif(not _native.usable_builds(), reason="the native code was not built")


@pytest.fixture(params=_native.usable_builds())
def width(request, monkeypatch):
    monkeypatch.setenv("JMMD_NATIVE", request.param)
    jax.clear_caches()
    yield request.param
    jax.clear_caches()


def tanh_layer(scale, rows):
    return jnp.tanh(scale * rows[:, :2])


def of_outputs(scale, gram):
    return lambda x, y: gram(np.tanh(scale * x[:, :2]), np.tanh(scale * y[:, :2]))


def added(*grams):
    return lambda x, y: sum(gram(x, y) for gram in grams)


def times(weight, gram):
    return lambda x, y: weight * gram(x, y)


# From a bandwidth s, one per feature v, and a number c near 1: the kernel, and the oracle's.
PAIRS = [
    (lambda s, v, c: jmmd.RBF(s), lambda s, v, c: oracle.rbf(s)),
    (lambda s, v, c: c * jmmd.RBF(v), lambda s, v, c: times(c, oracle.rbf(v))),
    (lambda s, v, c: jmmd.Laplace(3 * v), lambda s, v, c: oracle.laplace(3 * v)),
    (lambda s, v, c: jmmd.Matern(v, nu=0.5), lambda s, v, c: oracle.matern(v, 0.5)),
    (lambda s, v, c: c * jmmd.Energy(), lambda s, v, c: times(c, oracle.energy)),
    (
        lambda s, v, c: jmmd.Polynomial(scale=s**-2, offset=c),
        lambda s, v, c: oracle.polynomial(3, s**-2, c),
    ),
    (
        lambda s, v, c: jmmd.RationalQuadratic(s, alpha=c) + jmmd.Matern(s / 2) + jmmd.IMQ(2 * s),
        lambda s, v, c: added(
            oracle.rational_quadratic(s, c), oracle.matern(s / 2, 1.5), oracle.imq(2 * s)
        ),
    ),
    (
        lambda s, v, c: (
            jmmd.Deep(tanh_layer, c, jmmd.RBF(c)) + jmmd.Laplace(3 * s) + jmmd.Matern(v, nu=2.5) + c
        ),
        lambda s, v, c: added(
            of_outputs(c, oracle.rbf(c)), oracle.laplace(3 * s), oracle.matern(v, 2.5), lambda *_: c
        ),
    ),
]


def found_by_native_code(make, masks, labels, x, y, wx, wy, *parameters):
    kernel, options = make(*parameters), {"engine": NATIVE}

    def both(**designs):
        return (
            jmmd.Sample(rows, mask=mask, weights=w, **{k: v[i] for k, v in designs.items()})
            for i, (rows, mask, w) in enumerate(zip((x, y), masks, (wx, wy), strict=True))
        )

    return jnp.array(
        [
            jmmd.mmd2(*both(), kernel, **options),
            jmmd.mmd2(*both(), kernel, unbiased=True, **options),
            jmmd.mean_embedding(next(both()), kernel, y, **options) @ np.cos(np.arange(len(y))),
            jmmd.mmd2_with_stderr(x, y, kernel, **options).stderr,
            jmmd.mmd2(*both(groups=labels), kernel, unbiased=True, **options),
            jmmd.stratified_mmd2(
                *both(strata=[own % 2 for own in labels]), kernel, num_strata=2, **options
            ).value,
        ]
    )


def found_by_the_oracle(make, masks, labels, x, y, wx, wy, *parameters):
    """The kernel is evaluated once. The oracle's formulas then look its values up by row number."""
    pooled = np.concatenate([x, y])
    matrix, (wx, wy) = make(*parameters)(pooled, pooled), (wx * masks[0], wy * masks[1])
    i, j = np.split(np.arange(len(pooled)), [len(x)])

    def gram(a, b):
        return matrix[np.ix_(a, b)]

    def of_stratum(stratum):
        weights = (w * (own % 2 == stratum) for w, own in zip((wx, wy), labels, strict=True))
        return oracle.mmd2(i, j, gram, False, *weights)

    (a, b), (g, h) = masks, labels
    return np.array(
        [
            oracle.mmd2(i, j, gram, False, wx, wy),
            oracle.mmd2(i, j, gram, True, wx, wy),
            wx @ gram(i, j) @ np.cos(np.arange(len(y))) / wx.sum(),
            oracle.stderr(i, j, gram),
            oracle.unit_mmd2(i[a], j[b], gram, g[a], h[b], True, wx[a], wy[b]),
            (of_stratum(0) + of_stratum(1)) / 2,
        ]
    )


# Each seed meets one width. The conformance suite has the operations, so most of these are slow.
SEEDS = [
    pytest.param(seed, widths[seed % len(widths)], marks=[pytest.mark.slow] * (seed != 7))
    for seed in range(int(os.environ.get("JMMD_SEEDS", len(PAIRS))))
    if (widths := _native.usable_builds())
]


@pytest.mark.parametrize(("seed", "width"), SEEDS, indirect=["width"])
def test_every_sum_and_gradient_on_odd_shapes(seed, width):
    rng = np.random.default_rng([seed, _native.WIDTHS[width]])
    d = rng.choice([2, 3, 5, 7, 17, 33, 263])
    sizes = rng.choice([9, 16, 31, 67] if d > 100 else [9, 16, 31, 67, 129, 211], 2)
    wide = seed // len(PAIRS) % 2 == (seed % 3 > 0)
    rows = [rng.normal(shift, size=(n, d)) for n, shift in zip(sizes, (0, 0.6), strict=True)]
    sigma = d**0.5 * rng.uniform(0.7, 2)
    weights = [rng.uniform(0.5, 2, n) for n in sizes]
    given = [*rows, *weights, sigma, sigma * rng.uniform(0.5, 2, d), rng.uniform(0.5, 1.5)]
    given = [np.asarray(value, float if wide else np.float32) for value in given]
    masks = [(rng.random(n) < 0.8) | (np.arange(n) < 4) for n in sizes]
    labels = [np.r_[0:4, rng.integers(n // 2, size=n - 4)] for n in sizes]
    (make, gram), blend = PAIRS[seed % len(PAIRS)], rng.uniform(0.5, 1, 6)

    def ours(*given):
        found = found_by_native_code(make, masks, labels, *given)
        return found @ blend, found

    def theirs(place=0, step=0):
        moved = [value.astype(float) + (step if i == place else 0) for i, value in enumerate(given)]
        return found_by_the_oracle(gram, masks, labels, *moved)

    with jax.enable_x64(bool(wide)):
        slopes, traced = jax.jit(jax.grad(ours, range(7), has_aux=True))(*given)
        concrete = ours(*given)[1]
    expected, digits = theirs(), 1e-10 if wide else 1e-5
    for found in (np.asarray(traced), np.asarray(concrete)):
        close(np.delete(found, 3), np.delete(expected, 3), digits, digits * abs(expected).max())
        close(found[3], expected[3], 2e-3)  # the oracle has no regulariser
    for place, slope in enumerate(map(np.asarray, slopes)):
        step = 1e-7 * rng.normal(size=slope.shape)
        change = blend @ (theirs(place, step) - theirs(place, -step)) / 2
        scale = np.linalg.norm(slope * step) + 1e-9 * abs(expected).max()
        assert abs(np.sum(slope * step) - change) <= 1e-3 * scale, place


def test_a_table_under_many_labellings(width):
    samples = [*normals(211, 67), X]
    found, tiled = (
        jmmd.k_sample_test(KEY, samples, RBF, num_permutations=99, engine=e) for e in (NATIVE, JAX)
    )
    same_trees(found, tiled, 1e-3, 1e-4)
    close(found.pairwise_mmd2[0, 1], oracle.mmd2(*samples[:2], oracle.rbf(2), True), 1e-4)


@pytest.mark.parametrize("function", with_slow([jmmd.mmd2], [jmmd.power_proxy]))
def test_batches_forward_mode_and_second_derivatives(function):
    xs, sigmas = np.stack([X + i / 9 for i in range(9)]), np.float32([1, 3])

    def transformed(engine):
        def value(x, sigma):
            return function(x, Y, jmmd.RBF(sigma), engine=engine)

        nested = jax.vmap(jax.vmap(value, (0, None)), (None, 0))
        return (
            jax.value_and_grad(lambda *given: nested(*given).sum(), (0, 1))(xs, sigmas),
            jax.vmap(jax.grad(value, (0, 1)), (0, None))(xs[:2], 2.0),
            jax.jvp(value, (X, 2.0), (Y[0] + 0 * X, 1.0)),
            jax.hessian(value, 1)(X, 2.0),
            jax.grad(jax.grad(value, 1), 1)(X, 2.0),
        )

    same_trees(*(jax.jit(transformed, static_argnums=0)(e) for e in (NATIVE, JAX)))


BITS = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, jmmd, numpy as np
x, y = np.random.default_rng(0).normal(size=(2, 1500, 9)).astype("f4")
kernel = jmmd.RBF(np.full(9, 2.0)) + jmmd.Laplace(7.0)
found = jax.value_and_grad(jmmd.mmd2, (0, 1, 2))(x, y, kernel)
found += jmmd.witness(x, y, kernel, y), jmmd.pairwise_mmd2([x, y], kernel)
print(hashlib.sha256(b"".join(np.asarray(v).tobytes() for v in jax.tree.leaves(found))).hexdigest())
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to limit the cores")
def test_the_same_bits_on_any_number_of_threads():
    """XLA's pool has a thread for each core, or for each device if those are more."""

    def digest(cores, devices):
        env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        return subprocess.check_output([sys.executable, "-c", BITS, str(cores)], env=env)

    assert digest(1, 1) == digest(64, 7)


def test_export_for_a_cpu_takes_the_jax_back_end():
    def exported(engine, platform="cpu"):
        loss = jax.jit(jax.value_and_grad(lambda x: jmmd.mmd2(x, Y, RBF, engine=engine)))
        return jax.export.export(loss, platforms=[platform])(X)

    close(exported(JAX).call(X)[0], oracle.mmd2(X, Y, oracle.rbf(2)))
    assert "jmmd_sum" not in exported(None, "cuda").mlir_module()
    with pytest.raises(ValueError, match="custom call"):
        exported(None)
    with pytest.raises(ValueError, match="CPU or an NVIDIA GPU"):
        exported(NATIVE, "tpu")


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("this Cauchy kernel", lambda: jmmd.mmd2(X, Y, Cauchy(1.0), engine=NATIVE)),
        ("this Product kernel", lambda: jmmd.mmd2(X, Y, RBF * RBF, engine=NATIVE)),
        (
            "fill no bundles",
            lambda: jmmd.permutation_test(KEY, np.arange(3e3), [1, 2], engine=NATIVE),
        ),
        ("backend must be one of", lambda: jmmd.Engine(backend="c++")),
    ],
)
def test_refusals(words, call):
    with pytest.raises(ValueError, match=words):
        call()
