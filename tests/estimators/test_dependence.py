import os

import jax
import numpy as np
import oracle
import pytest
from cases import KERNELS, RBF, close, normals, padded, same_trees

import jmmd
from jmmd import Sample

X, NOISE = normals(70, 70)
Y = X[:, :2] ** 2 + NOISE[:, :2]
WEIGHTS, GRAM = np.random.default_rng(0).random(70), oracle.rbf(2)
TILES = jmmd.Engine(tile_size=32)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("rbf", "imq"),
        ("ard", "laplace"),
        ("energy", "energy"),
        ("linear", "linear"),
        ("deep", "linear"),
        ("polynomial", "rq"),
    ],
)
def test_matches_the_oracle(first, second):
    (kx, gx), (ky, gy) = KERNELS[first], KERNELS[second]
    for unbiased in (False, True):
        pairs = (X, Y, gx, gy), (X, X, gx, gx), (Y, Y, gy, gy)
        both, *own = (oracle.hsic(*pair, unbiased) for pair in pairs)
        close(jmmd.hsic(X, Y, kx, ky, unbiased=unbiased), both, 1e-3)
        found = jmmd.hsic(X, Y, kx, ky, unbiased=unbiased, normalize=True)
        close(found, both / np.sqrt(np.prod(own)), 1e-3)
    close(
        jmmd.hsic(X, Sample(Y, weights=WEIGHTS), kx, ky), oracle.hsic(X, Y, gx, gy, w=WEIGHTS), 1e-3
    )


@pytest.mark.parametrize("engine", [None, TILES])
def test_gradients_in_rows_and_kernels_with_a_mask(engine):
    def ours(x, y, sigma):
        rows = Sample(x, mask=np.arange(70) >= 3)
        return jmmd.hsic(rows, y, jmmd.RBF(sigma) + jmmd.IMQ(1.0), 2 * RBF, engine=engine)

    def exact(x, y, sigma):
        def gram(a, b):
            return oracle.rbf(sigma)(a, b) + oracle.imq(1)(a, b)

        return 2 * oracle.hsic(x[3:], y[3:], gram, GRAM)

    spoiled = np.where(np.arange(70)[:, None] < 3, np.nan, X)
    found = jax.jit(jax.grad(ours, (0, 1, 2)))(spoiled, Y, 1.5)
    close(found[0], oracle.gradient(lambda x: exact(x, Y, 1.5), X), 1e-3, 1e-7)
    close(found[1], oracle.gradient(lambda y: exact(X, y, 1.5), Y), 1e-3, 1e-7)
    close(found[2], oracle.gradient(lambda s: exact(X, Y, s), 1.5), 1e-3)


def test_offsets_wide_kernels_and_constants():
    far = X.astype(float) + 1.7e9
    close(jmmd.hsic(far, Y, RBF, RBF), oracle.hsic(far, Y, GRAM, GRAM), 1e-3)
    wide = oracle.rbf(300)
    close(jmmd.hsic(X, Y, jmmd.RBF(300.0), jmmd.RBF(300.0)), oracle.hsic(X, Y, wide, wide), 1e-3, 0)
    cka = [jmmd.hsic(u * X, u * Y, *[jmmd.Linear()] * 2, normalize=True) for u in (1, 1e12)]
    close(*cka, 1e-3)
    assert jmmd.hsic(X, 0 * Y, RBF, RBF, normalize=True) == 0


def alignment(x, y, gram_x, gram_y, unbiased=False):
    """The oracle's normalised HSIC. U is centred entry by entry, which a wild cell needs."""

    def centred(k):
        n = len(k)
        if not unbiased:
            return k - k.mean(0) - k.mean(1)[:, None] + k.mean()
        k = k - np.diag(np.diag(k))
        k = k - (k.sum(0) + k.sum(1)[:, None]) / (n - 2) + k.sum() / (n - 1) / (n - 2)
        return k - np.diag(np.diag(k))

    a, b = centred(gram_x(x, x)), centred(gram_y(y, y))
    return np.sum(a * b) / np.linalg.norm(a) / np.linalg.norm(b)


def test_a_wild_cell_gives_three_digits_or_traced_nan():
    def correlation(x):
        return jmmd.hsic(x, Y, jmmd.Energy(), jmmd.Energy(), unbiased=True, normalize=True)

    traced = jax.jit(correlation)
    for code, in_float32 in ((-999, True), (-9999999, False), (-999999999, False)):
        x = np.where(X[5, 1] == X, np.float32(code), X)
        expected = alignment(x, Y, oracle.energy, oracle.energy, True)
        close(correlation(x), expected, 1e-3)
        assert np.isnan(traced(x)) != in_float32
        close(np.nan_to_num(traced(x), nan=expected), expected, 1e-3)


@pytest.mark.parametrize(("kernel", "unit"), [(RBF, 1e-10), (jmmd.Linear(), 1e-25), (RBF, 1e-25)])
def test_tiny_units_give_the_alignment_of_a_linear_kernel(kernel, unit):
    def cka(x):
        return jmmd.hsic(x, Y, kernel, RBF, normalize=True)

    x, expected = np.float32(unit) * X, alignment(X, Y, oracle.polynomial(1, 1, 0), GRAM)
    close(cka(x), expected, 1e-3)
    if (kernel, unit) == (RBF, 1e-25):  # whose squared distances float32 cannot hold
        assert np.isnan(jax.jit(cka)(x))
    else:
        close(jax.jit(cka)(x), expected, 1e-3)


def test_few_rows_of_many_columns_hold_no_matrix_of_the_columns():
    x, y = np.random.default_rng(0).normal(size=(2, 16, 16_000)).astype(np.float32)
    linear, gram = jmmd.Linear(), oracle.polynomial(1, 1, 0)

    def both(x, y):
        cka = jmmd.hsic(x, y, linear, linear, normalize=True)
        return cka, jmmd.mmd2_with_stderr(x, y, linear).stderr

    program = jax.jit(both).lower(x, y).compile()
    matrix_of_the_columns = x.itemsize * x.shape[1] ** 2
    assert program.memory_analysis().temp_size_in_bytes < matrix_of_the_columns / 30
    cka, stderr = program(x, y)
    close(cka, alignment(x, y, gram, gram), 1e-3)
    close(stderr, oracle.stderr(x - x.mean(0), y - x.mean(0), gram), 2e-3)


def test_seeded_offsets_units_and_wild_cells():
    kernels = [
        (jmmd.Energy(), lambda unit: oracle.energy),
        (jmmd.Linear(), lambda unit: oracle.polynomial(1, 1, 0)),
        (jmmd.RBF, lambda unit: oracle.rbf(2 * unit)),
        (jmmd.Laplace, lambda unit: oracle.laplace(2 * unit)),
    ]
    for seed in range(int(os.environ.get("JMMD_SEEDS", 24))):
        rng = np.random.default_rng(seed)
        plain = rng.normal(size=(70, 3)) + rng.normal(size=(2, 70, 3))
        plain[0, 3, 1] += rng.choice([0, 1e3, 1e5])
        units, unbiased = 10.0 ** rng.choice([-12, 0, 12], 2), bool(rng.integers(2))
        offsets, chosen = rng.choice([0, 1e6], 2), [kernels[i] for i in rng.integers(4, size=2)]
        ours = [
            k(2 * u) if isinstance(k, type) else k for (k, _), u in zip(chosen, units, strict=True)
        ]
        grams = [gram(unit) for (_, gram), unit in zip(chosen, units, strict=True)]
        x, y = (plain + offsets[:, None, None]) * units[:, None, None]
        expected = alignment(*plain * units[:, None, None], *grams, unbiased)
        close(jmmd.hsic(x, y, *ours, unbiased=unbiased, normalize=True), expected, 1e-3, 1e-4)


def test_on_a_mesh_and_bad_traced_rows():
    engine = jmmd.Engine(mesh=jax.make_mesh((4,), ("rows",)))
    on_mesh = jmmd.hsic(padded(X), padded(Y), RBF, RBF, unbiased=True, engine=engine)
    same_trees(on_mesh, oracle.hsic(X, Y, GRAM, GRAM, True))
    assert np.isnan(jax.jit(jmmd.hsic)(X, np.where(Y > 5, np.inf, Y), RBF, RBF))


def test_sharded_rows_with_the_same_labels_on_every_device():
    mesh, labels = jax.sharding.Mesh(np.array(jax.devices()), "rows"), np.arange(17.0) % 3
    engine = jmmd.Engine(axis_name="rows")
    found = jax.shard_map(
        lambda x: jmmd.hsic(x, labels, RBF, RBF, unbiased=True, engine=engine),
        mesh=mesh,
        in_specs=jax.P("rows"),
        out_specs=jax.P(),
    )(X[:68])
    close(found, oracle.hsic(X[:68], np.tile(labels, 4), GRAM, GRAM, True), 1e-3)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("one row of y for each row of x", lambda: jmmd.hsic(X, Y[1:], RBF, RBF)),
        ("y has a NaN", lambda: jmmd.hsic(X, np.nan * Y, RBF, RBF)),
        ("at least 4", lambda: jmmd.hsic(X[:3], Y[:3], RBF, RBF, unbiased=True)),
        ("no weights", lambda: jmmd.hsic(Sample(X, weights=WEIGHTS), Y, RBF, RBF, unbiased=True)),
        (
            "weights of their own",
            lambda: jmmd.hsic(Sample(X, weights=WEIGHTS), Sample(Y, weights=1 + WEIGHTS), RBF, RBF),
        ),
    ],
)
def test_bad_calls(words, call):
    with pytest.raises(ValueError, match=words):
        call()
