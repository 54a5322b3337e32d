import jax
import numpy as np
import oracle
import pandas as pd
import pytest
from cases import KERNELS, KEY, PROJECTION, RBF, close, layer, normals, same_trees

import jmmd
from jmmd import Accumulator, Sample

X, Y = normals(48, 36)
FAST = jmmd.random_features(KEY, RBF + jmmd.Laplace(3.0), dim=6, num_features=16)
STREAMED = {
    "rbf": RBF,
    "fast": FAST,
    "linear": jmmd.Linear(),
    "nystrom": jmmd.nystrom(RBF, X[:5]),
    "mixed": 0.1 * jmmd.Linear()
    + jmmd.Deep(layer, PROJECTION, jmmd.random_features(KEY, RBF, dim=2, num_features=8)),
}


def empty(kernel):
    return Accumulator(kernel, dim=6, capacity=48)


@pytest.mark.parametrize("name", STREAMED)
def test_any_cutting_and_merging_gives_the_whole(name):
    kernel, rng = STREAMED[name], np.random.default_rng(0)
    expected = jmmd.mmd2_with_stderr(X, Y, kernel)
    close(
        expected.value, oracle.mmd2(X, Y, lambda a, b: np.asarray(kernel(a, b), float), True), 1e-4
    )
    for _ in range(2):
        parts = [empty(kernel) for _ in range(4)]
        for side, rows in (("y", Y), ("x", X)):
            for batch in np.split(rng.permutation(rows), [1, 3, 10, 30]):
                i = rng.integers(3)
                parts[i] = parts[i].update(**{side: batch})
        total = parts[3].merge(parts[0]).merge(parts[1].merge(parts[2]))
        same_trees(total.estimate(), expected, 1e-4, 1e-7)


@pytest.mark.parametrize("name", ["rbf", "fast"])
def test_far_from_the_origin(name):
    x, y = X.astype(float) + 1e10, Y.astype(float) + 1e10
    total = empty(STREAMED[name]).update(x[:9]).merge(empty(STREAMED[name]).update(x[9:], y))
    same_trees(total.estimate(), jmmd.mmd2_with_stderr(X, Y, STREAMED[name]), 1e-3, 0)


@pytest.mark.parametrize("name", ["rbf", "fast"])
def test_a_scan_under_vmap_with_masked_batches(name):
    def score(ys, masks):
        def step(total, batch):
            return total.update(batch[0], Sample(batch[1], mask=batch[2])), None

        batches = X.reshape(4, 12, 6), ys.reshape(4, -1, 6), masks.reshape(4, -1)
        return jax.lax.scan(step, empty(STREAMED[name]), batches)[0].estimate()

    ys, place = np.stack([np.r_[Y, Y[:16] + 1]] * 3), np.arange(52)
    masks = np.stack([(place >= 13) & (place < 45), place < 40, place < 52])
    ys[0, ~masks[0]], ys[1, 5, 0] = np.nan, np.inf
    found = jax.jit(jax.vmap(score))(ys, masks)
    expected = jmmd.mmd2_with_stderr(X, ys[0, masks[0]], STREAMED[name])
    same_trees(jax.tree.map(lambda v: v[0], found), expected, 1e-4, 1e-7)
    assert np.isnan(found.value[1]) and np.isnan(found.value[2]) == (name == "rbf")


@pytest.mark.optimised
def test_a_hundred_million_rows_keep_their_digits():
    first, later = np.float32(1000 + np.arange(8) / 8), np.float32(1001 + np.arange(100) / 128)
    start, batch = (Accumulator(jmmd.Linear(), dim=1).update(x, first) for x in (first, later))
    total = jax.lax.fori_loop(0, 10**6, lambda _, total: total.merge(batch), start)
    m, n, values = 10**8 + 8, 8 * 10**6 + 8, np.r_[first, later].astype(float)
    weights = np.r_[np.ones(8), np.full(100, 1e6)] / m
    gap, spread = weights @ values - values[:8].mean(), weights @ (values - weights @ values) ** 2
    close(total.estimate().value, gap**2 - spread / (m - 1) - values[:8].var() / (n - 1), 1e-6)
    close(total.estimate().stderr, 2 * gap * np.sqrt(spread / m + values[:8].var() / n), 1e-3)


def test_on_a_mesh():
    engine = jmmd.Engine(mesh=jax.sharding.Mesh(np.array(jax.devices("cpu")), ("rows",)))
    for kernel in (RBF, KERNELS["linear"][0]):
        total = empty(kernel).update(y=Y[:35], engine=engine).update(X)
        same_trees(total.estimate(), jmmd.mmd2_with_stderr(X, Y[:35], kernel))


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("y has a NaN", lambda total: total.update(X[:1], Y * np.nan)),
        ("would have 72 rows, past the capacity of 48", lambda total: total.update(y=Y)),
        ("past the capacity", lambda total: total.merge(total)),
        (r"row\[None\]", lambda total: total.update(X[0])),
        ("weights", lambda total: total.update(Sample(X[:2], weights=[1, 2]))),
        ("groups", lambda total: total.update(Sample(X[:2], groups=[1, 1]))),
        ("no rows", lambda total: total.update()),
        ("parameters differ", lambda total: total.merge(empty(jmmd.RBF(1.0)))),
        ("one kernel, dim", lambda total: total.merge(empty(FAST))),
        ("needs at least 2", lambda _: empty(FAST).update(X).estimate()),
        ("give capacity", lambda _: Accumulator(RBF, dim=6)),
    ],
)
def test_a_refusal_leaves_the_state_usable(words, call):
    total = empty(RBF).update(X[:40], Y)
    with pytest.raises(ValueError, match=words):
        call(total)
    close(total.estimate().value, oracle.mmd2(X[:40], Y, oracle.rbf(2), True), 1e-4)


def test_frames_are_never_compared_by_position():
    frame = pd.DataFrame(Y, columns=list("abcdef"))
    turned, total = frame.iloc[:, ::-1], empty(RBF).update(frame)
    for wrong in (
        lambda: empty(RBF).update(frame, turned),
        lambda: total.update(y=turned),
        lambda: empty(RBF).merge(total).merge(empty(RBF).update(y=turned)),
    ):
        with pytest.raises(ValueError, match="same order"):
            wrong()
    found = total.merge(empty(RBF).update(y=X)).estimate()
    close(found.value, jmmd.mmd2(Y, X, RBF, unbiased=True))


@pytest.mark.parametrize("unit", [1e-11, 1e11])
@pytest.mark.parametrize("batch", [20, 100])
def test_linear_error_bars_hold_where_fourth_powers_leave_float32(unit, batch):
    x, y = np.random.default_rng(0).normal(size=(2, 200, 3))
    total = jmmd.Accumulator(jmmd.Linear(), dim=3)
    for start in range(0, 200, batch):
        total = total.update(unit * x[start : start + batch], unit * (y[start : start + batch] + 1))
    estimate, plain = total.estimate(), jmmd.mmd2_with_stderr(x, y + 1, jmmd.Linear())
    np.testing.assert_allclose(float(estimate.value) / unit**2, plain.value, rtol=1e-3)
    np.testing.assert_allclose(float(estimate.stderr) / unit**2, plain.stderr, rtol=1e-3)
