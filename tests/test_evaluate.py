import jax
import numpy as np
import oracle
import pytest
from cases import KEY, RBF, close, normals, same_trees
from jax.sharding import AxisType, Mesh, NamedSharding

import jmmd

X, Y = normals()
GRAM = oracle.rbf(2)
CANDIDATES = [Y, Y[:9] + 1, X[:20] * 2]


def test_evaluate_matches_the_oracle_however_candidates_come():
    found = jmmd.evaluate(X, CANDIDATES)
    gram = oracle.rbf(oracle.median(X))
    close(found.value, [oracle.mmd2(X, y, gram, True) for y in CANDIDATES], 1e-4)
    close(found.stderr, [oracle.stderr(X, y, gram) for y in CANDIDATES], 1e-3)
    same_trees(jmmd.evaluate(X, jmmd.stack(CANDIDATES)), found)
    same_trees(
        jmmd.evaluate(X.astype(float) + 1e9, (y.astype(float) + 1e9 for y in CANDIDATES)), found
    )


def test_a_traced_stack_is_one_program_whatever_its_length():
    def scores(stack):
        return jmmd.evaluate(X, stack, RBF)

    few, many = (jax.jit(scores).lower(np.stack([Y] * n)).as_text().count("\n") for n in (4, 64))
    assert many < 1.1 * few
    found = jax.jit(scores)(jmmd.stack([*CANDIDATES, Y])._replace(points=_spoiled()))
    assert np.isnan(found.value[3]) and np.isnan(found.stderr[3])
    close(found.value[:3], [oracle.mmd2(X, y, GRAM, True) for y in CANDIDATES], 1e-4)
    close(found.stderr[:3], [oracle.stderr(X, y, GRAM) for y in CANDIDATES], 1e-3)


def _spoiled():
    points = jmmd.stack([*CANDIDATES, Y]).points
    points[3, 2, 1] = np.nan
    return points


def test_a_concrete_stack_under_jit_keeps_its_digits_and_its_errors():
    x, stack = X.astype(float) + 1e9, np.stack([Y, Y + 1]).astype(float) + 1e9
    found = jax.jit(lambda: jmmd.evaluate(x, stack, RBF).value)()
    close(found, [oracle.mmd2(x - 1e9, y - 1e9, GRAM, True) for y in stack], 1e-4)
    with pytest.raises(ValueError, match=r"candidates\[3\] has a NaN"):
        jax.jit(lambda: jmmd.evaluate(X, _spoiled(), RBF).value)()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_device_scores_its_own_checkpoints(kind):
    mesh = Mesh(np.array(jax.devices("cpu")), ("checkpoint",), (kind,))
    stack = Y + np.arange(8, dtype=np.float32)[:, None, None] / 8
    expected = np.array([oracle.mmd2(X, y, GRAM, True) for y in stack])
    stack[5, 0, 0], expected[5] = np.nan, np.nan
    sharded = jax.device_put(stack, NamedSharding(mesh, jax.P("checkpoint")))

    found = jmmd.evaluate(X, sharded, RBF, skip_nonfinite=True)
    assert found.skipped == (5,)
    np.testing.assert_allclose(found.value, expected, rtol=1e-4)
    with pytest.raises(ValueError, match=r"candidates\[5\] has a NaN"):
        jmmd.evaluate(X, sharded, RBF, engine=jmmd.Engine(mesh=mesh))

    program = jax.jit(lambda stack: jmmd.evaluate(X, stack, RBF).value).lower(sharded).compile()
    np.testing.assert_allclose(program(sharded), expected, rtol=1e-4)
    assert not any(step in program.as_text() for step in ("all-gather", "collective-permute"))


def test_kid_of_ragged_sharded_checkpoints():
    mesh = Mesh(np.array(jax.devices("cpu")), ("checkpoint",))
    stack = jax.device_put(jmmd.stack([*CANDIDATES, Y]), NamedSharding(mesh, jax.P("checkpoint")))
    gram = oracle.polynomial(3, 1 / 6, 1)
    expected = [oracle.mmd2(X, y, gram, True) for y in [*CANDIDATES, Y]]
    close(jmmd.evaluate(X, stack, jmmd.Polynomial()).value, expected, 1e-3)


def test_lengths_share_a_compilation():
    traces = []
    kernel = jmmd.Deep(lambda _, rows: traces.append(rows.shape) or rows, (), RBF)
    jmmd.evaluate(X, [Y], kernel)
    traces.clear()
    found = jmmd.evaluate(X, [Y[:n] for n in range(5, 17)], kernel)
    assert not traces
    close(found.value[0], oracle.mmd2(X, Y[:5], oracle.rbf(2), True), 1e-4)


@pytest.mark.parametrize(
    ("words", "candidates"),
    [
        (r"candidates\[1\] has 5 feature", [Y, Y[:, :5]]),
        (r"candidates\[2\] has a NaN", [Y, Y, Y * np.nan]),
        ("empty", iter([])),
        ("Give a list", Y),
    ],
)
def test_bad_candidates(words, candidates):
    with pytest.raises(ValueError, match=words):
        jmmd.evaluate(X, candidates)


def test_kid_and_cmmd():
    expected = oracle.mmd2(X, Y, oracle.polynomial(3, 1 / 6, 1), True)
    close(jmmd.kid(X, Y), expected)
    close(jmmd.cmmd(X, Y), 1000 * oracle.mmd2(X, Y, oracle.rbf(10)))
    subsets = jmmd.kid_subsets(KEY, X, Y, num_subsets=2000, subset_size=12)
    assert abs(subsets.mean - expected) < 4 * subsets.std / 2000**0.5
    with pytest.raises(ValueError, match="Lower subset_size"):
        jmmd.kid_subsets(KEY, X, Y)
