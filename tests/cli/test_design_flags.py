import json
import shlex

import numpy as np
import pandas as pd
import pytest

from jmmd._cli import _parser, inputs, main


@pytest.fixture(autouse=True)
def _files(_own_folder):
    rng, patient = np.random.default_rng(1), np.repeat(np.arange(30), 4)
    frame = pd.DataFrame(rng.normal(size=(30, 2))[patient] + 0.1 * rng.normal(size=(120, 2)))
    frame["Patient ID"] = [f"p{i}" for i in patient]
    frame["arm"], frame["site"] = patient % 2, np.array(["north", "south", "$x^$"])[patient % 3]
    frame.rename(columns={0: "u", 1: "v"}).to_csv("visits.csv", index=False)


def report(capsys, command):
    assert main([*shlex.split(command), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "command", ["test --strata SITE", pytest.param("tune", marks=pytest.mark.slow)]
)
def test_groups_end_a_false_alarm_that_a_caution_foresaw(capsys, command):
    plain = report(capsys, "test visits.csv --split arm")
    repeats, neighbours = plain["cautions"]
    assert plain["drift"] and "--groups 'Patient ID'" in repeats and "--ordered" in neighbours
    found = report(capsys, f"{command} visits.csv --split arm --groups 'patient id'")
    assert found["pvalue"] > 0.05 and not found["cautions"] and "30 in all" in found["notes"][1]


def test_a_column_of_labels_may_be_named_again(capsys):
    command = "test visits.csv --split arm --strata site --columns u,v,site --ignore arm"
    assert list(report(capsys, command)["feature_pvalues"]) == ["u", "v"]


@pytest.mark.slow
def test_many_samples_that_differ_only_in_shape(capsys):
    cells = np.random.default_rng(0).uniform(0, 4, (2000, 2))
    board = cells[cells.astype(int).sum(axis=1) % 2 == 0]
    rows = np.c_[np.r_[board[:400], cells[-800:]], np.arange(1200) // 400]
    np.save("shapes", rows)
    found = report(capsys, "test shapes.npy --split 3")
    assert [("3=0" in p["samples"], p["pvalue"] <= 0.05) for p in found["pairs"]] == [
        (True, True),
        (True, True),
        (False, False),
    ]


def test_a_stratum_of_one_file_is_named(capsys):
    frame = pd.read_csv("visits.csv")
    frame[(frame.arm == 0) & (frame.site != "north")].to_csv("a.csv", index=False)
    frame[frame.arm == 1].to_csv("b.csv", index=False)
    found = report(capsys, "test a.csv b.csv --strata site --groups 'Patient ID' --ignore arm")
    assert found["cautions"][0].startswith("Only b.csv has the strata 'north', so its 20 row(s)")


@pytest.mark.parametrize(("given", "kind"), [("site", "categories"), ("heat,site", "numbers")])
def test_a_context_explains_one_difference_and_leaves_another(capsys, given, kind):
    rng = np.random.default_rng(0)
    for name, north in (("a.csv", 0.3), ("b.csv", 0.7)):
        site = rng.random(300) < north
        heat = rng.normal(north, 1, 300) * (kind == "numbers") + site
        columns = {"site": np.where(site, "north", "south"), "heat": heat}
        columns |= {"load": 2 * heat + rng.normal(size=300), "wear": rng.normal(2 * north, 1, 300)}
        pd.DataFrame(columns).to_csv(name, index=False)
    command = f"test a.csv b.csv --given {given} --columns load wear"
    result = report(capsys, command)
    assert result["changed"] == ["wear"] and result["given"][given.split(",")[0]] == kind
    (median,) = result["columns"][0]["changes"]
    assert median["after"] - median["before"] == pytest.approx(0.8, abs=0.3)
    assert main(command.split()) == 0 and "'site' (as categories)" in capsys.readouterr().out


def test_ordered(capsys):
    for name, seed in (("a", 0), ("b", 1)):
        noise = np.random.default_rng(seed).normal(size=(403, 2))
        np.save(name, noise[3:] + noise[2:-1] + noise[1:-2] + noise[:-3])
    assert "--ordered" in report(capsys, "test a.npy b.npy")["cautions"][0]
    found = report(capsys, "test a.npy b.npy --ordered")
    assert not found["drift"] and not found["cautions"] and "are a gap" in found["notes"][0]


def test_split_into_many(capsys, tmp_path):
    frame = pd.read_csv("visits.csv")
    frame["u"] = 1e6 * (frame.u + 4 * (frame.site == "south"))
    frame.to_csv("moved.csv", index=False)
    command = "test moved.csv --split site --groups 'Patient ID' --ignore arm"
    found = report(capsys, command + " --plot map.svg")
    assert (
        found["drift"]
        and found["rows"] == [40] * 3
        and "$x^$" in (tmp_path / "map.svg").read_text()
    )
    assert [("site=south" in p["samples"], p["pvalue"] <= 0.05) for p in found["pairs"]] == [
        (True, True),
        (True, True),
        (False, False),
    ]
    assert main([*shlex.split(command), "--fail-on-drift"]) == 1
    assert "Pairs that differ, 2 of 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "command"),
    [
        ("no column 'who'", "test visits.csv --split arm --groups who"),
        ("column of their own", "test visits.csv --split arm --groups ARM"),
        ("need 4 units", "test visits.csv --split arm --groups site"),
        ("tune compares two", "tune visits.csv --split site"),
        ("--strata compares two", "test visits.csv --split site --strata arm"),
        ("2 to 500 that repeat", "test visits.csv --split u"),
    ],
)
def test_refusals(capsys, words, command):
    assert main(command.split()) == 2 and words in capsys.readouterr().err


def test_numbered_columns_meet_their_own(capsys):
    rows = np.random.default_rng(0).normal(size=(60, 3)) * [1, 10, 100]
    np.save("plain", rows)
    pd.DataFrame(rows).to_csv("pandas.csv")
    pd.DataFrame(rows[:, ::-1], columns=list("321")).to_parquet("turned.parquet")
    found = report(capsys, "test plain.npy pandas.csv")
    assert found["feature_pvalues"] == {"0": 1, "1": 1, "2": 1}
    same, turned = report(capsys, "evaluate plain.npy plain.npy turned.parquet")["ranking"]
    assert same["mmd2"] == turned["mmd2"]


@pytest.mark.parametrize(
    "labels",
    [
        pd.date_range("2024-01-01", periods=8),
        pd.to_timedelta(np.arange(8), "min"),
        np.float32(np.arange(8) / 10),
        [f"{day}/1/2024" for day in range(1, 9)],
    ],
    ids=["dates", "durations", "float32", "day or month first"],
)
def test_units_are_paired_across_formats(labels):
    frame = pd.DataFrame({"unit": labels, "v": np.linspace(0.1, 0.9, 8)})
    frame.to_csv("a.csv", index=False)
    frame.to_parquet("b.parquet")
    arguments = _parser().parse_args(["test", "a.csv", "b.parquet", "--groups", "unit"])
    sources, notes = inputs.samples_of(arguments, min_rows=2)
    inputs.encoded(arguments, sources, notes)
    assert "8 in all, of which 8 are in more" in notes[0]
