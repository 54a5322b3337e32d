import concurrent.futures
import json
import time
from pathlib import Path

import filelock
import numpy as np
import pandas as pd
import pytest

from jmmd._cli import _parser, commands, job, main
from jmmd._streaming.monitor import started
from jmmd._tables import recipes

pytestmark = pytest.mark.optimised
START = "--state job --fail-on-drift --false-alarm-rows 4000"
MONITORS = {}


def accounts(seed, size=200, **changes):
    rng = np.random.default_rng(seed)
    columns = {
        "id": 1000 * seed + np.arange(size),
        "amount": rng.lognormal(3, 0.5, size).round(2),
        "plan": rng.choice(["a", "b"], size),
        "fraud": 1 * (rng.random(size) < 0.03),
        "errors": 0,
    }
    return pd.DataFrame(columns).assign(**changes)


def doubled(frame):
    return 2 * frame.amount


@pytest.fixture
def run(capsys, monkeypatch):
    def calibrated_once(key, rows, *arguments, **options):
        if (known := (rows.tobytes(), arguments)) not in MONITORS:
            MONITORS[known] = started(key, rows, *arguments, **options)
        return MONITORS[known]

    monkeypatch.setattr(job, "started", calibrated_once)
    accounts(0, 1000).to_csv("ref", index=False)

    def running(arguments, status=0, **files):
        for name, frame in files.items():
            frame.to_csv(name, index=False)
        assert main(f"monitor {arguments} {START}".split()) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return running


def test_each_file_gets_its_own_verdict_and_the_alarm_stays(run):
    files = {
        "calm": accounts(1),
        "dear": accounts(2, amount=doubled),
        "clean": accounts(3),
        "<b>": accounts(4, plan="a"),
        "errors": accounts(5, errors=np.random.default_rng(0).poisson(3, 200)),
    }
    report = run(f"ref {' '.join(files)} --json --report page.html --plot picture.png", 1, **files)
    entries = report["files"]
    assert [entry["changed"] for entry in entries] == [[], ["amount"], [], ["plan"], ["errors"]]
    assert [entry["drift"] for entry in entries] == [False, True, False, True, True]
    assert [entry["alarm"] for entry in entries] == [False, True, True, True, True]
    assert entries[0]["alpha"] == 0.025 and entries[2]["score"] < 1 and report["began_in"] == "dear"
    page = Path("page.html").read_text("utf-8")
    assert "&lt;b&gt;: 200 rows" in page and "<b>" not in page and Path("picture.png").exists()

    text = run("ref dear", 1)
    assert "seen before" in text and "amount  median from" in text and "not tested: " in text
    assert "No alarm." in run("ref later --reset", later=accounts(6))
    assert "another reference" in run("calm dear", 2)
    assert "made with --seed 0" in run("ref calm --seed 1", 2)
    Path("job").write_bytes(Path("job").read_bytes()[:999])
    assert "damaged" in run("ref calm", 2)


def test_a_rare_class_that_vanishes_over_several_files(run):
    files = {f"f{seed}": accounts(seed, fraud=0) for seed in range(3, 7)}
    entries = run(f"ref {' '.join(files)} --json", 1, **files)["files"]
    assert {name for entry in entries for name in entry["changed"]} == {"fraud"}


@pytest.mark.parametrize("steps", [(200, 200), pytest.param((200, 2, 4), marks=pytest.mark.slow)])
def test_only_new_rows_count_and_empty_files_fail(run, steps):
    log = accounts(1, sum(steps))
    for size, new in zip(np.cumsum(steps), steps, strict=True):
        assert run("ref log --json", log=log[:size])["files"][0]["rows"] == new
    text = run("ref none dear", 1, none=log[:0], dear=accounts(2, amount=doubled))
    assert (
        "Failed: none has no rows." in text
        and "amount  median" in text
        and "DRIFT since none" in text
    )


def test_a_broken_file_fails_and_the_next_is_still_taken(run):
    files = {
        "renamed": accounts(1).rename(columns={"id": "key"}),
        "blank": accounts(2, id=lambda f: f.id.where(f.index >= 12)),
        "twice": pd.concat([accounts(3)] * 2),
        "sound": accounts(4),
        "sorted": accounts(4)[::-1],
        "half": pd.concat([accounts(5)[:100], accounts(4)[50:150]]),
        "old": accounts(0, 1000),
    }
    entries = run(f"ref {' '.join(files)} --json", 1, **files)["files"]
    assert [[(f["check"], f["column"]) for f in entry["failures"]] for entry in entries] == [
        [("schema", "id"), ("schema", "key")],
        [("blanks", "id")],
        [("copies", None)],
        [],
        [("resent", None)],
        [("old rows", None)],
        [("resent", None)],
    ]
    assert [entry["drift"] for entry in entries] == [name != "sound" for name in files]
    assert entries[2]["changed"] == entries[2]["cautions"] == [] and entries[2]["pvalue"] > 0.05

    assert "No alarm." in run("ref ref ./sound twice --reset")
    text = run("ref again --reset --report page.html", 1, again=accounts(4))
    assert "again is a copy of sound" in text and "was reset" in Path("page.html").read_text()


@pytest.mark.slow
def test_a_column_that_went_on_purpose_can_be_ignored(run):
    files = {
        name: accounts(i).rename(columns={"amount": "cents"}) for i, name in ((6, "a"), (7, "b"))
    }
    run("ref a", 1, **files)
    text = run("ref b --reset --ignore amount cents typo")
    assert "starts afresh" in text and "No file so far has 'typo', " in text


def test_a_mended_file_counts_as_a_whole(run):
    right = accounts(1)
    run("ref today", 1, today=right.assign(amount=right.amount.where(right.amount < 25, 0.01)))
    (entry,) = run("ref today --reset --json", today=right)["files"]
    assert entry["rows"] == 200 and entry["pvalue"] > 0.05


def test_dates_that_fail_are_not_cut_into_periods(run):
    days = np.where(np.arange(200) < 12, "", "2024-02-17")
    files = {"ref": accounts(0, 1000, day="2024-01-17"), "new": accounts(1, day=days)}
    assert "'day' is blank in 12 of 200" in run("ref new --period day", 1, **files)


def test_a_tolerance_holds_for_both_kinds_of_alarm(run):
    files = {f"f{seed}": accounts(seed, amount=lambda f: 1.25 * f.amount) for seed in (1, 2, 3)}
    entries = run("ref f1 f2 f3 --tolerance 30% --json", **files)["files"]
    assert all(entry["pvalue"] <= entry["alpha"] for entry in entries)
    assert "DRIFT since far" in run("ref far", 1, far=accounts(4, amount=lambda f: 9 * f.amount))


def test_one_file_by_its_dates(run):
    months = {"01": accounts(0, 1000), "02": accounts(1), "04": accounts(2, amount=doubled)}
    table = pd.concat(frame.assign(day=f"2024-{month}-17") for month, frame in months.items())
    report = run("all --period day --json", 1, all=table[::-1])
    assert [(e["period"], e["drift"]) for e in report["files"]] == [
        ("2024-02", False),
        ("2024-04", True),
    ]
    assert "Passed over 1 month with no rows" in report["notes"][1]
    assert "no date" in run("all --period plan", 2)


def test_dependent_rows_get_a_caution(run):
    seasonal = accounts(0, 1000, amount=np.sin(np.arange(1000) / 50))
    assert "Caution: Neighbouring rows" in run("ref part", 1, ref=seasonal, part=seasonal[40:240])


def test_a_second_job_waits_for_the_first(run):
    accounts(1).to_csv("calm", index=False)
    arguments = _parser().parse_args(f"monitor ref calm {START}".split())
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with filelock.FileLock(".job.lock"):
            waiting = pool.submit(commands.watch.run, arguments)
            time.sleep(3)
            assert not waiting.done() and not Path("job").exists()
        assert waiting.result() == 0 and Path("job").exists()


@pytest.mark.slow
def test_a_state_with_fewer_features_goes_on(capsys, monkeypatch):
    rng = np.random.default_rng(0)
    for name, size, shift in (("ref", 1000, 0), ("d1", 64, 0), ("d2", 64, 3)):
        rooms = rng.choice(["1", "2", "3", "4+", "loft"], size)
        pd.DataFrame({"rooms": rooms, "u": rng.normal(shift, size=size)}).to_csv(name, index=False)
    command = "monitor ref d1 --false-alarm-rows 2000 --state job.png"
    assert main(f"{command} --plot job.png".split()) == 2
    with monkeypatch.context() as patch:
        patch.setattr(recipes, "_MARKED", 2)
        assert main(command.split()) == 0
    assert main(command.replace("d1", "d2").split()) == 0
    assert "DRIFT since d2." in capsys.readouterr().out
