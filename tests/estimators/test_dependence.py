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


def test_what_other_platforms_run_gives_the_same(monkeypatch):
    monkeypatch.setattr(
        "jmmd._engine.backends.native.calls.fused",
        lambda _, portable, arrays, cpu_only: portable(arrays),
    )
    found = jax.jit(jmmd.hsic)(X[:33], Y[:33], RBF, jmmd.IMQ(2.0))
    close(found, oracle.hsic(X[:33], Y[:33], GRAM, oracle.imq(2)), 1e-3)


def test_offsets_wide_kernels_and_constants():
    far = X.astype(float) + 1.7e9
    close(jmmd.hsic(far, Y, RBF, RBF), oracle.hsic(far, Y, GRAM, GRAM), 1e-3)
    wide = oracle.rbf(300)
    close(jmmd.hsic(X, Y, jmmd.RBF(300.0), jmmd.RBF(300.0)), oracle.hsic(X, Y, wide, wide), 1e-3, 0)
    cka = [jmmd.hsic(u * X, u * Y, *[jmmd.Linear()] * 2, normalize=True) for u in (1, 1e12)]
    close(*cka, 1e-3)
    assert jmmd.hsic(X, 0 * Y, RBF, RBF, normalize=True) == 0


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
