import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jmmd._cli import main

HOSTILE = "$\\frac{$ \x1b[2J"


@pytest.fixture(autouse=True)
def _files(_own_folder):
    rng = np.random.default_rng(0)
    for name, shift in (("a", 0), ("b", 2), ("c", 0)):
        rows = np.c_[np.arange(40), rng.normal(size=(40, 2)) + np.array([shift, 0])]
        np.savetxt(f"{name}.csv", rows, "%.5g", ",", header=f"id,{HOSTILE},size", comments="")
        np.save(name, rows[:, 1:])


def run(capsys, *arguments, status=0):
    assert main(arguments) == status
    printed = capsys.readouterr()
    return printed.err if status == 2 else printed.out


def test_names_the_changed_column_however_the_file_is_saved(capsys, tmp_path):
    report = json.loads(run(capsys, "test", "a.csv", "b.csv", "--json"))
    assert report["pvalue"] == 0.0005 and report["changed"] == [HOSTILE]
    assert report["left_out"] == {"id": "row numbers"}
    lines = (tmp_path / "b.csv").read_text().replace("size", "SIZE").splitlines()
    (tmp_path / "b.tsv").write_text("\n\n".join("\t".join(s.split(",")[::-1]) for s in lines))
    assert json.loads(run(capsys, "test", "a.csv", "b.tsv", "--json")) == report

    text = run(capsys, "test", "a.csv", "b.csv", "--fail-on-drift", "--plot", "p.png", status=1)
    assert text.startswith("The samples differ") and "\x1b" not in text and "\\x1b[2J" in text
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert run(capsys, "test", "a.csv", "c.csv", "--fail-on-drift").startswith("No difference")


def test_split(capsys, tmp_path):
    rows = np.c_[np.arange(80) >= 40, np.r_[np.load("a.npy"), np.load("b.npy")]]
    np.savetxt("both.tsv", rows, "%.5g", "\t")
    report = json.loads(run(capsys, "test", "both.tsv", "--split", "1", "--json"))
    assert report["changed"] == ["2"] and report["rows"] == [40, 40]


def test_a_separator_at_each_lines_end_is_no_column(capsys):
    np.savetxt("b.txt", np.load("b.npy"), delimiter=",", newline=",\n")
    assert run(capsys, "test", "a.npy", "b.txt", "--json") == run(
        capsys, "test", "a.npy", "b.npy", "--json"
    )


def test_three_rows_cannot_differ_but_can_lose_a_column(capsys, tmp_path):
    rows = [f"2026-05-0{i + 1},may,{i / 3},{i / 7}" for i in range(3)]
    (tmp_path / "a.csv").write_text("\n".join(["day,month,v,old", *rows]))
    (tmp_path / "b.csv").write_text("day,month,v\n,june,0.1\n,june,0.2\n,june,0.9")
    text = run(capsys, "test", "a.csv", "b.csv", "--plot", "p.png")
    assert "Failed: 'old' is in a.csv and not in b.csv." in text and "below about 0.1." in text


def test_tune_says_when_one_column_drowns_the_others(capsys):
    for name in "ab":
        np.save(name, np.load(f"{name}.npy") * [1, 100])
    text = run(capsys, "tune", "a.npy", "b.npy")
    assert "'2' has 100% of the variance" in text and "found signal" in text


def test_evaluate_leaves_out_row_numbers(capsys):
    pd.DataFrame(np.load("c.npy")).sample(frac=1, random_state=0).to_csv("shuffled.csv")
    np.savetxt("bare.csv", np.c_[np.arange(40), np.load("c.npy")], delimiter=",")
    files = "c.npy", "shuffled.csv", "bare.csv", "c.csv"
    report = json.loads(run(capsys, "evaluate", "a.npy", *files, "--json"))
    values = [entry["mmd2"] for entry in report["ranking"]]
    assert np.ptp(values) < 1e-5 and len(report["notes"]) == 3


def test_tune_and_evaluate(capsys):
    report = json.loads(run(capsys, "tune", "a.npy", "b.npy", "--json", "--standardize"))
    assert report["pvalue"] == 0.001 and 0.1 < report["mmd2"] < 1 and 0.1 < report["sigma"] < 10
    report = json.loads(
        run(capsys, "evaluate", "a.npy", "b.npy", "c.npy", "--json", "--plot", "r.svg")
    )
    assert [entry["file"] for entry in report["ranking"]] == ["c.npy", "b.npy"]


@pytest.mark.slow
def test_demo(capsys):
    median, learned = run(capsys, "demo").splitlines()[-2:]
    assert "sees no difference" in median and "finds the difference" in learned


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("missing.csv", "test a.csv missing.csv"),
        ("two files", "test a.csv"),
        ("no column 'mass'", "test a.csv b.csv --ignore size,mass"),
        ("--permutations", "test a.csv b.csv --alpha 0.0001"),
        (".png", "test a.csv b.csv --plot a.csv"),
        ("wide.npy has 3 columns", "evaluate a.npy wide.npy"),
    ],
)
def test_errors(capsys, words, arguments):
    np.save("wide", np.eye(3))
    assert words in run(capsys, *arguments.split(), status=2)


def test_help_does_not_load_jax_and_the_core_loads_no_extra():
    code = """
import sys, jmmd._cli
assert "jax" not in sys.modules
sys.modules.update(pyarrow=None, narwhals=None, matplotlib=None)
jmmd.mmd2, jmmd.plot
sys.exit(jmmd._cli.main(["test", "a.csv", "b.parquet"]))
"""
    Path("b.parquet").touch()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 2 and "pip install" in done.stderr


def test_ctrl_c_is_clean_even_where_an_import_would_swallow_it(tmp_path):
    code = """
import signal, sys, jmmd._cli
signal.signal(signal.SIGINT, signal.default_int_handler)

class Careless:
    def find_spec(self, name, *_):
        try:
            if name == "jax":
                signal.raise_signal(signal.SIGINT)
        except BaseException:
            pass

sys.meta_path.insert(0, Careless())
jmmd._cli.main(["test", "a.csv", "b.csv"])
"""
    (tmp_path / "scratch").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 130 and done.stderr.endswith("jmmd: interrupted\n")
    assert not done.stdout and not list((tmp_path / "scratch").iterdir())


@pytest.mark.slow
def test_tune_says_how_it_went_and_ranks_columns(capsys):
    x, y = np.random.default_rng(0).normal(size=(2, 100, 3)) * [1e3, 1e-3, 1]
    np.save("x", x), np.save("y", y), np.save("wide", y * [1, 4, 1])
    assert "found signal  no " in run(capsys, "tune", "x.npy", "y.npy")
    report = json.loads(run(capsys, "tune", "x.npy", "wide.npy", "--ard", "--json"))
    assert report["found_signal"] and type(report["converged"]) is bool and not report["cautions"]
    assert next(iter(report["relevance"])) == "2" and report["sigma"].keys() == set("123")
    assert sum(report["relevance"].values()) == pytest.approx(1, 1e-5)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (lambda lines: lines[0], "b.csv has no rows"),
        (lambda lines: "".join(lines), "b.csv is a copy of a.csv"),
        (lambda lines: "u,v,w\n" + "".join(lines[1:]), "'size' is in a.csv and not in b.csv"),
    ],
    ids=["no rows", "resent", "no column in common"],
)
def test_a_dead_feed_fails_the_job_with_a_whole_report(capsys, text, words):
    keys = json.loads(run(capsys, "test", "a.csv", "a.csv", "--json", "--fail-on-drift")).keys()
    Path("b.csv").write_text(text(Path("a.csv").read_text().splitlines(True)))
    outputs = "--report", "r.html", "--plot", "p.svg", "--rows", "rows.csv"
    assert words in run(capsys, "test", "a.csv", "b.csv", "--fail-on-drift", *outputs, status=1)
    report = json.loads(run(capsys, "test", "a.csv", "b.csv", "--json"))
    assert report["drift"] and report.keys() == keys


def test_an_ignored_column_is_not_checked(capsys):
    pd.read_csv("c.csv").assign(id=None, extra=1).to_csv("c.csv", index=False)
    command = "test", "a.csv", "c.csv", "--fail-on-drift", "--ignore", "extra"
    assert "'id' is blank in 40 of 40" in run(capsys, *command, status=1)
    assert "Failed" not in run(capsys, *command, "id")
