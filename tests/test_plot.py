import io

import numpy as np
import oracle
import pytest
from cases import RBF, close, normals
from matplotlib.figure import Figure

import jmmd

NAMES = ["$\\bad{$", "_a\nb"]


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.savefig(io.BytesIO())  # mathtext would fail on NAMES


def test_witness_in_one_dimension(ax):
    x, y = normals(d=1)
    assert jmmd.plot.witness(x, y, RBF, names=NAMES[:1], labels=NAMES, ax=ax) is ax
    grid, values = ax.lines[0].get_data()
    close(values, oracle.rbf(2)(grid, x).mean(1) - oracle.rbf(2)(grid, y).mean(1), atol=1e-6)


def test_witness_in_two_dimensions_and_no_more(ax):
    jmmd.plot.witness(*normals(d=2), RBF, names=NAMES, ax=ax)
    assert ax.get_ylabel() == "_a\\nb"
    with pytest.raises(ValueError, match="1 or 2 dimensions"):
        jmmd.plot.witness(*normals(), RBF, ax=ax)


def test_shares(ax):
    jmmd.plot.shares([[1, 0], [1, 1]], [[0, 0]] * 3 + [[0, 1]], NAMES, labels=NAMES, ax=ax)
    assert [bar.get_width() for bar in ax.patches] == [1, 0.5, 0, 0.25]
    with pytest.raises(ValueError, match="0 and 1"):
        jmmd.plot.shares([[2]], [[1]], ax=ax)


def test_heat_map(ax):
    values, pvalues = np.array([[0, 0.5], [0.5, 0]]), np.float32([[1, 0.05], [0.05, 1]])
    jmmd.plot.pairwise(jmmd.KSampleTestResult(1, 0.05, None, RBF, pvalues, values), NAMES, ax=ax)
    assert (ax.images[0].get_array() == values).all()
    assert ax.collections[0].get_offsets().tolist() == [[1, 0], [0, 1]]
    with pytest.raises(ValueError, match="square"):
        jmmd.plot.pairwise(values[0], ax=ax)


@pytest.mark.parametrize(
    "name",
    ["evidence", "power_proxy", "pairwise", "null_distribution", "feature_pvalues", "ranking"],
)
def test_the_wrong_result_is_refused(name):
    with pytest.raises(TypeError, match="needs the result of"):
        getattr(jmmd.plot, name)(jmmd.Estimate(1.0, 1.0))


def test_power_proxy(ax):
    path, grid = np.array([[1.0, 2.0]]), np.array([1.0, 2, 4])
    result = jmmd.Optimization(RBF, 2.0, jmmd.History(path, path, grid, grid))
    assert jmmd.plot.power_proxy(result, ax=ax).lines[-1].get_xydata().tolist() == [[2, 2]]


def test_null_distribution(ax):
    jmmd.plot.null_distribution(jmmd.TestResult(3.0, 0.01, np.linspace(0, 1, 99), RBF), ax=ax)
    assert sum(bar.get_height() for bar in ax.patches) == 99 and ax.lines[0].get_xdata()[0] == 3


def test_rows_come_in_order_with_their_names(ax):
    jmmd.plot.feature_pvalues([0.5, 0.01], NAMES, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["_a\\nb", NAMES[0]]
    jmmd.plot.ranking(jmmd.Evaluation(np.array([1.0, 2]), np.ones(2), RBF), NAMES, ax=ax)
    assert ax.get_yticklabels()[0].get_text() == NAMES[0]


def test_evidence_from_a_list_or_a_stack(ax):
    fields = [2.0, 1e37], [0.5, 0.0], [10, 20], [[1, 2], [3, 1e37]], None, None
    stacked = jmmd.SequentialTestResult(*(v and np.array(v) for v in fields))
    looks = [jmmd.SequentialTestResult(*(v and v[i] for v in fields)) for i in range(2)]
    for results in looks, stacked:
        ax.clear()
        jmmd.plot.evidence(results, NAMES, ax=ax)
        assert ax.lines[0].get_xydata().tolist() == [[10, 2], [20, 1e37]]
        assert [text.get_text() for text in ax.get_legend().texts[1:]] == ["_a\\nb", NAMES[0]]
        assert ax.lines[-1].get_ydata()[0] == 20
