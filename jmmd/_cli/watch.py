"""`jmmd monitor`: a scheduled job that takes each row once."""

import hashlib
import os
from argparse import Namespace
from pathlib import Path
from typing import cast

import filelock
import numpy as np

import jmmd
from jmmd._cli import delivery, inputs, pictures, saving, wording
from jmmd._cli import job as jobs
from jmmd._cli.job import Job, Setup
from jmmd._cli.terminal import say, with_progress
from jmmd._cli.wording import Report
from jmmd._tables import arrivals, watched
from jmmd._tables.columns import fold
from jmmd._tables.encode import IGNORED
from jmmd._tables.frames import Table, row_count, select_rows
from jmmd._tables.identifiers import CONSTANT, EMPTY, ROW_NUMBERS
from jmmd._tables.parquet import parts_in
from jmmd._text import counted, listed

_FIXED = {"seed": 0, "false_alarm_rows": 100_000}  # defaults of the settings that cannot change
_SETTINGS = *_FIXED, "columns", "ignore", "tolerance"
# The month, day and week of Unix time 0, which is a fault for the checks to name and no reference.
_ZERO_PERIODS = "1970-01", "1970-01-01", "1969-12-29"


def run(arguments: Namespace) -> int:
    """Take the new files under the state's lock, and return the exit status."""
    if not (arguments.files or arguments.period):
        raise ValueError(
            "Give files to watch, or --period COLUMN to cut the one file by its dates."
        )
    if arguments.every and not arguments.period:
        raise ValueError("--every needs --period COLUMN, the column of dates.")
    path = Path(os.path.realpath(arguments.state))
    if not path.parent.is_dir():
        raise ValueError(f"--state: the folder {path.parent} does not exist. Create it first.")
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), thread_local=False)
    with with_progress(f"Waiting for another job on {arguments.state}", lock.acquire):
        return _run_alone(arguments)


def _run_alone(arguments: Namespace) -> int:
    """Take each file, save the state after it, and report. The caller holds the lock."""
    job, setup = _opened(arguments)
    entries, cautioned = list[Report](), set[str]()
    for name in arguments.files or [arguments.reference]:
        digest, path, count = _digest(name), os.path.realpath(name), len(job["files"])
        same_bytes = (old for old in job["files"] if old["digest"] == digest)
        earlier = [old for old in same_bytes if old["file"] == name or old["path"] == path]
        if not earlier:
            arrival = {"file": name, "path": path, "digest": digest, "rows": 0, "notes": []}
            job = delivery.with_file(job, setup, arrival)
            jmmd.save(arguments.state, job)
        for entry in earlier or job["files"][count:]:
            entries.append(entry | {"file": name, "seen_before": bool(earlier)})
            if not arguments.json:
                heading, *rest = _section(entries[-1], cautioned).lines(spaced=False)
                say(heading, *(f"  {line}" for line in rest))
    report = _report_of_run(arguments, job, setup, entries)
    wording.show(report, wording.of_job(report, entries), arguments.json)
    if arguments.plot or arguments.report:
        _save_history(arguments, job["files"], setup.options.tolerance, report)
    return 1 if report["alarm"] and arguments.fail_on_drift else 0


def _report_of_run(arguments: Namespace, job: Job, setup: Setup, entries: list[Report]) -> Report:
    left_out = {name: why for entry in entries for name, why in entry["left_out"].items()}
    left_out |= setup.reference.left_out
    constant = [name for name, why in left_out.items() if why in (CONSTANT, EMPTY)]
    known = {fold(name) for old in job["files"] for name in old["left_out"]}
    known |= set(map(fold, left_out))
    ignored = inputs.split_names(arguments.ignore, known)
    if unknown := [name for name in ignored if fold(name) not in known]:
        setup.notes.append(f"No file so far has {listed(unknown)}, which --ignore names.")
    began = jobs.began_in(job)
    return {
        "alarm": bool(began),
        "began_in": began,
        "files": entries,
        "tested": wording.uses(setup.reference)["tested"] | dict.fromkeys(constant, "a constant"),
        "left_out": {name: why for name, why in left_out.items() if name not in constant},
        "notes": setup.notes,
    }


def _save_history(
    arguments: Namespace, entries: list[Report], tolerance: float | None, report: Report
) -> None:
    """Write the page and the picture, which show the entries of earlier runs too."""
    figure = pictures.of_periods(entries, tolerance)
    cautioned = set[str]()
    sections = [_section(entry, cautioned) for entry in entries]
    if arguments.report:
        summary = wording.of_job(report, entries)
        saving.save_page(arguments.report, summary, [figure], periods=sections)
    if arguments.plot:
        warnings = [text for section in sections[::-1] for text in section.warnings]
        pictures.save_figure(pictures.with_warnings(figure, warnings), arguments.plot)


def _section(entry: Report, cautioned: set[str]) -> wording.Section:
    """An entry's section, with only the cautions that no earlier entry had."""
    cautions = [text for text in entry["cautions"] if text not in cautioned]
    cautioned.update(cautions)
    return wording.of_file(entry)._replace(cautions=cautions)


def _opened(arguments: Namespace) -> tuple[Job, Setup]:
    """Read the reference, and resume the stored job or begin one. The job is saved at once."""
    table, period = _reference_rows(arguments)
    notes = []
    path, keys = Path(arguments.state), set(map(fold, table))
    digest = _digest(arguments.reference)
    if period:  # the file may grow, so only that period's rows must stay the same
        digest = hashlib.sha256(np.sort(arrivals.fingerprints(table, keys)).tobytes()).hexdigest()
        notes.append(f"The reference is {period}, with {counted(row_count(table), 'row')}.")
    job = _resumed(path, digest, arguments) if path.exists() else Job(files=[], since=0)
    stored = {name: value for name, value in job.get("settings", {}).items() if name in _SETTINGS}
    passed = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    settings = _FIXED | stored | passed
    options = Namespace(**vars(arguments) | settings)
    reference, source = inputs.halves(table, options), inputs.whole(arguments.reference, table)
    setup = Setup(options, source._replace(label=period or source.label), reference, period, notes)
    lost = set(job.get("features", ())) - watched.source_columns(reference).keys()
    lost = {name for name in lost if not name.endswith(watched.MOVED)}
    if lost:
        notes.append(f"The running monitor starts afresh, since it no longer has {min(lost)!r}.")
    if lost or "state" not in job:
        job |= jobs.begun(setup)
    # What tells rows apart. Row numbers can shift, and an ignored column may stamp each export.
    loose = (name for name, why in reference.left_out.items() if why in (IGNORED, ROW_NUMBERS))
    job = Job(keys=sorted(keys - set(map(fold, loose))), fingerprints={}) | job
    job |= {"reference": digest, "settings": settings}
    if arguments.reset:
        job = jobs.afresh(job) | {"since": len(job["files"])}
    jmmd.save(path, job)
    return job, setup


def _reference_rows(arguments: Namespace) -> tuple[Table, str | None]:
    """The reference's file, or only its first period, with that one's name, if it is watched."""
    table = inputs.read(arguments.reference, arguments)
    if not (arguments.period and arguments.files in (None, [arguments.reference])):
        return table, None
    periods = delivery.periods(arguments, table, [])
    if len(periods) < 2:
        raise ValueError("All rows are of one period. Give a shorter --every, or files to watch.")
    period = min(periods, key=lambda name: name.endswith(_ZERO_PERIODS))  # the first real one
    return select_rows(table, periods[period]), period


def _resumed(path: Path, digest: str, arguments: Namespace) -> Job:
    job = jmmd.load(path)
    if not isinstance(job, dict) or not isinstance(job.get("state"), jmmd.Monitor):
        raise ValueError(f"{path} is not the state of a jmmd monitor. Give --state a new name.")
    if job["reference"] != digest:
        raise ValueError(
            f"{path} was made from another reference. Give that one, or a new --state."
        )
    for name in _FIXED:
        earlier = job["settings"][name]
        if getattr(arguments, name) not in (None, earlier):
            flag = f"--{name.replace('_', '-')}"
            raise ValueError(
                f"{path} was made with {flag} {earlier}. Leave {flag} out, or give a new --state."
            )
    return jobs.upgraded(cast(Job, job))


def _digest(name: str) -> str:
    if Path(name).is_dir():
        parts = (f"{path.relative_to(name)} {_digest(str(path))}" for path in parts_in(Path(name)))
        return hashlib.sha256(os.fsencode("\n".join(parts))).hexdigest()
    with open(name, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
