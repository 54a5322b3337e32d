import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from jmmd._cli import main

HOSTILE = "$\\frac{$ \x1b[2J"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    rng = np.random.default_rng(0)
    for name, shift in (("a", 0), ("b", 2), ("c", 0)):
        rows = np.c_[np.arange(40), rng.normal(size=(40, 2)) + np.array([shift, 0])]
        np.savetxt(f"{name}.csv", rows, "%.5g", ",", header=f"id,{HOSTILE},size", comments="")
        np.save(name, rows[:, 1:])
    yield
    jax.config.update("jax_compilation_cache_dir", None)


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


def test_tune_and_evaluate(capsys):
    report = json.loads(run(capsys, "tune", "a.npy", "b.npy", "--json", "--standardize"))
    assert report["pvalue"] == 0.001 and 0.1 < report["mmd2"] < 1 and 0.1 < report["sigma"] < 10
    report = json.loads(
        run(capsys, "evaluate", "a.npy", "b.npy", "c.npy", "--json", "--plot", "r.svg")
    )
    assert [entry["file"] for entry in report["ranking"]] == ["c.npy", "b.npy"]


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
        ("a.csv has 3 columns", "evaluate a.npy a.csv"),
    ],
)
def test_errors(capsys, words, arguments):
    assert words in run(capsys, *arguments.split(), status=2)


def test_help_does_not_load_jax_and_the_core_loads_no_extra():
    code = """
import sys, jmmd._cli
assert "jax" not in sys.modules
sys.modules.update(duckdb=None, narwhals=None, matplotlib=None)
jmmd.mmd2, jmmd.plot
sys.exit(jmmd._cli.main(["test", "a.csv", "b.csv"]))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 2 and "pip install duckdb" in done.stderr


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
