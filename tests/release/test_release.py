"""What was stored or computed by a release still opens, and still comes out."""

import json
import pickle
import shutil
from pathlib import Path

import jax
import pytest
from record import CALLS, FORMAT_3_CALLS, LATER_CALLS, RBF, STATES, X, Z, fields, reports, watch

import jmmd

HERE = Path(__file__).parent
STORED = {n: json.loads((HERE / f"format{n}/values.json").read_text()) for n in (1, 2, 3)}
VALUES, LATER_VALUES = STORED[1], STORED[2]
WITH_STATES = [f"{n}/objects.{kind}" for n in (2, 3) for kind in ("pickle", "jmmd")]


def holds(found, stored, rel=0.0, abs=0.0):
    """Everything that was stored is there. Later fields may have joined it."""
    if isinstance(stored, dict):
        for key in stored:
            holds(found[key], stored[key], rel, abs)
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            holds(*pair, rel, abs)
    else:
        assert found == (pytest.approx(stored, rel, abs) if isinstance(stored, float) else stored)


@pytest.fixture(scope="module", params=["1/objects.pickle", *WITH_STATES])
def stored(request):
    """The objects, and the values that they had."""
    path = HERE / f"format{request.param}"
    values = json.loads(path.with_name("values.json").read_text())
    if path.suffix == ".jmmd":
        return jmmd.load(path, apply_fn=jax.lax.mul), values
    return pickle.loads(path.read_bytes()), values


def test_objects_open_whole(stored):
    objects, values = stored
    for kind in ("kernels", "results"):
        for name, value in objects[kind].items():
            holds(fields(value), values[kind][name])
            holds(fields(jax.tree.map(lambda leaf: leaf, value)), values[kind][name])
            assert repr(value)
    assert objects["results"]["tuned_test"].reject()


@pytest.mark.parametrize("name", VALUES["mmd2"])
def test_stored_kernels_give_their_values(stored, name):
    objects, values = stored
    found = jmmd.mmd2(X, Z, objects["kernels"][name], unbiased=True)
    assert found == pytest.approx(values["mmd2"][name], 1e-4)


@pytest.mark.parametrize("stored", WITH_STATES, indirect=True)
@pytest.mark.parametrize("name", STATES)
def test_stored_states_go_on(stored, name):
    objects, values = stored
    holds(fields(STATES[name][1](objects["states"][name])), values["resumed"][name], 1e-4)


def test_a_pickled_engine_still_runs():
    engine = pickle.loads((HERE / "format2/objects.pickle").read_bytes())["results"]["engine"]
    assert engine == jmmd.Engine(64, "high")
    found = jmmd.mmd2(X, Z, RBF, unbiased=True, engine=engine)
    assert found == pytest.approx(VALUES["mmd2"]["rbf"], 1e-4)


def test_a_stored_key_is_the_same_key():
    key = jmmd.load(HERE / "format3/objects.jmmd", apply_fn=jax.lax.mul)["key"]
    assert key == jax.random.key(7)


@pytest.mark.parametrize("version", [2, 3])
def test_a_monitors_job_goes_on(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / f"format{version}/job", tmp_path / "job"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    found = watch("calm.csv", "drifted.csv")
    jax.config.update("jax_compilation_cache_dir", None)
    holds(found, STORED[version]["job"], 1e-4)
    assert found["alarm"] and [entry["seen_before"] for entry in found["files"]] == [True, False]


@pytest.mark.parametrize("name", LATER_CALLS)
def test_later_calls_give_their_values(name):
    stored = LATER_VALUES["results"][name]
    if name == "k_sample_test":  # its statistic and its permutations are its own affair
        stored = {k: stored[k] for k in ("kernel", "pvalue", "pairwise_mmd2")}
    if name == "effect_size":  # and so is the way that rows are scored
        stored = {k: stored[k] for k in ("changed_share", "feature_shares", "feature_shifts")}
    holds(fields(LATER_CALLS[name]()), stored, 1e-3, 1e-4)


@pytest.mark.parametrize("name", ["hsic", "mmd2_from_normal", "ksd2"])
def test_estimators_of_format_3_give_their_values(name):
    holds(fields(FORMAT_3_CALLS[name]()), STORED[3]["results"][name], 1e-4)


@pytest.mark.parametrize("name", CALLS)
def test_calls_give_their_values(name):
    # Scores of several members are logs of near-tied ranks, and magnify rounding.
    slack = 0.02 if name in ("aggregated_test", "two_sample_test") else 2e-6
    found, stored = fields(CALLS[name]()), VALUES["results"][name]
    if name.startswith(("optimize_b", "tuned")):  # an ascent may stop this close to the top
        holds(found["kernel"], stored["kernel"], 0.05)
        holds(found, {k: stored[k] for k in ("power_proxy", "pvalue") if k in stored}, 1e-3)
        holds(found, {k: stored[k] for k in ("statistic", "mmd2") if k in stored}, 0.05)
    elif name == "two_sample_test":  # further members change how the labellings are ranked
        holds(found, {k: stored[k] for k in ("kernel", "kernel_pvalues")}, 2e-4, slack)
        holds(found["pvalue"], stored["pvalue"], abs=0.09)  # twice the Monte Carlo error
    elif name == "optimize_kernel":  # the same steps, and then on to the peak
        holds(found["history"], stored["history"], 5e-3)
        assert stored["power_proxy"] <= found["power_proxy"] < 1.01 * stored["power_proxy"]
    else:
        holds(found, stored, 2e-4, slack)


def test_json_keeps_its_keys_and_their_types(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    found = reports(tmp_path)
    jax.config.update("jax_compilation_cache_dir", None)
    for command, report in VALUES["reports"].items():
        assert all(type(found[command][key]) is type(value) for key, value in report.items())
    holds(found["evaluate"], VALUES["reports"]["evaluate"], 1e-4)
    assert found["test"]["feature_pvalues"].keys() == set("12345")
