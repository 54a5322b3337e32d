"""Large concrete rows are summed piece by piece, so that Ctrl-C is heard and copies stay small."""

import jax
import numpy as np
import pytest
from calls import CALLS
from cases import KEY, RBF, normals, same_trees

import jmmd
from jmmd._engine import ring
from jmmd._engine.ops import primitive

X, Y = normals(103, 101)
MORE = {
    "signed": lambda x, y: jmmd.mmd2(jmmd.Sample(x, weights=x[:, 0] + 2), y, RBF),
    "no bundles": lambda x, y: jmmd.permutation_test(KEY, np.tile(x, (30, 1)), y[:2], RBF),
}
NAMES = "witness power_proxy pairwise_mmd2 stratified_mmd2 permutation_test hsic kid_cmmd ksd2"


@pytest.mark.parametrize("name", [*NAMES.split(), *MORE])
def test_pieces_give_the_whole_sum(name, monkeypatch):
    call, sizes, run = (CALLS | MORE)[name], [], primitive.run
    whole = call(X, Y)

    def spy(spec, arrays):
        sizes.append(int(arrays["a.filled"]))
        return run(spec, arrays)

    monkeypatch.setattr(primitive, "run", spy)
    monkeypatch.setattr(ring, "_piece_length", lambda *_: 2048 if name == "no bundles" else 64)
    same_trees(jax.tree.leaves(call(X, Y)), jax.tree.leaves(whole), 1e-3, 1e-6)
    assert max(sizes, default=0) == (0 if name == "no bundles" else 64)
