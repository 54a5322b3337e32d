"""`jmmd monitor`: a scheduled job that takes each row once."""

import hashlib
import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np

import jmmd
from jmmd._cli import inputs, pictures, saving, wording
from jmmd._cli import job as jobs
from jmmd._cli.job import Job
from jmmd._cli.terminal import say, with_progress
from jmmd._cli.wording import Report
from jmmd._tables import arrivals, watched
from jmmd._tables.columns import fold
from jmmd._tables.encode import IGNORED, EncodedTables
from jmmd._tables.frames import Table, length, rows_of
from jmmd._tables.identifiers import CONSTANT, EMPTY
from jmmd._tables.layout import NoRowsError
from jmmd._tables.parquet import parts_in
from jmmd._text import counted

_FIXED = {"seed": 0, "false_alarm_rows": 100_000}
_SETTINGS = *_FIXED, "columns", "ignore", "tolerance"
_REMEMBERED_ROWS, _REMEMBERED_FILES = 2**22, 8  # the latest; whichever is more


def run(arguments: Namespace) -> int:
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
    files, notes = arguments.files or [arguments.reference], list[str]()
    table, first = inputs.read(arguments.reference, arguments), None
    if arguments.period and files == [arguments.reference]:
        (first, table), *later = _periods(arguments, table, np.arange(length(table)), [])
        if not later:
            raise ValueError(f"All rows are of {first}. Give a shorter --every, or files to watch.")
        notes.append(f"The reference is {first}, with {counted(length(table), 'row')}.")
    job, options, reference = _opened(arguments, table, first)
    source, found, cautioned = inputs.whole(arguments.reference, table), [], set[str]()

    def tell(entry: Report) -> None:
        found.append(entry)
        if not arguments.json:
            heading, *rest = _section(entry, cautioned).lines(spaced=False)
            say(heading, *(f"  {line}" for line in rest))

    for name in files:
        digest = _digest(name)
        same = (e for e in job["files"] if e["digest"] == digest)
        if earlier := [entry for entry in same if entry["rows"] or entry["file"] == name]:
            for entry in earlier:
                tell(entry | {"file": name, "seen_before": True})
            continue
        job, pieces, told = _arrived(job, options, name, first, notes)
        for period, piece in pieces:
            entry = {"file": name, "period": period, "digest": digest, "notes": told}
            try:
                job = jobs.taken(
                    job, options, [source, inputs.whole(name, piece)], reference, entry
                )
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from error
            tell(job["files"][-1] | {"seen_before": False})
        jmmd.save(arguments.state, job)
    left_out = {k: why for e in found for k, why in e["left_out"].items()} | reference.left_out
    report = {
        "alarm": bool(began := jobs.began_in(job)),
        "began_in": began,
        "files": found,
        "left_out": {k: why for k, why in left_out.items() if why not in (CONSTANT, EMPTY)},
        "notes": notes,
    }
    wording.show(report, summary := wording.of_job(report), arguments.json)
    if arguments.plot or arguments.report:
        figure = pictures.of_periods(job["files"], options.tolerance)
        if arguments.report:
            cautioned.clear()
            periods = [_section(entry, cautioned) for entry in job["files"]]
            saving.save_page(arguments.report, summary, [figure], periods)
        if arguments.plot:
            cautions = [text for entry in job["files"][::-1] for text in entry["cautions"]]
            pictures.with_cautions(figure, cautions).savefig(arguments.plot)
    return int(bool(began) and arguments.fail_on_drift)


def _section(entry: Report, cautioned: set[str]) -> wording.Section:
    """With the cautions that no earlier one had."""
    cautions = [text for text in entry["cautions"] if text not in cautioned]
    cautioned.update(cautions)
    return wording.of_file(entry)._replace(cautions=cautions)


def _opened(
    arguments: Namespace, table: Table, period: str | None
) -> tuple[Job, Namespace, EncodedTables]:
    """The job, the arguments with its settings, and the encoded reference."""
    path, keys = Path(arguments.state), set(map(fold, table))
    digest = _digest(arguments.reference)
    if period:  # the file may grow
        digest = hashlib.sha256(np.sort(arrivals.fingerprints(table, keys)).tobytes()).hexdigest()
    job = _resumed(path, digest, arguments) if path.exists() else {}
    given = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    settings = _FIXED | {k: v for k, v in job.get("settings", {}).items() if k in _SETTINGS} | given
    options, dates = Namespace(**vars(arguments) | settings), fold(arguments.period or "")
    options.ignore = [*(options.ignore or ()), *[arguments.period] * (dates in keys)]
    reference = inputs.halves(table, options)
    job = job or jobs.begun(options, table, reference)
    lost = set(job["features"]) - watched.columns_of(reference).keys()
    if not all(name.endswith(watched.MOVED) for name in lost):
        raise ValueError(
            f"The reference is now read otherwise than for {path}, which watches "
            f"{min(lost)!r}. Give the same options, or start a new --state."
        )
    # What tells rows apart. Row numbers can shift, and an ignored column may stamp each export.
    loose = {fold(k) for k, why in reference.left_out.items() if why in (IGNORED, "row numbers")}
    job = {"keys": sorted(keys - (loose - {dates})), "fingerprints": {}} | job
    job |= {"reference": digest, "settings": settings}
    jmmd.save(path, job := jobs.reset(job) if arguments.reset else job)
    return job, options, reference


def _resumed(path: Path, digest: str, arguments: Namespace) -> Job:
    job = jmmd.load(path)
    if not isinstance(job, dict) or not isinstance(job.get("state"), jmmd.Monitor):
        raise ValueError(f"{path} is not the state of a jmmd monitor. Give --state a new name.")
    if job["reference"] != digest:
        raise ValueError(
            f"{path} was made from another reference. Give that one, or a new --state."
        )
    for name in _FIXED:
        if getattr(arguments, name) not in (None, earlier := job["settings"][name]):
            flag = f"--{name.replace('_', '-')}"
            raise ValueError(
                f"{path} was made with {flag} {earlier}. Leave {flag} out, or give a new --state."
            )
    return job if "keys" in job else jobs.upgraded(job)


def _arrived(
    job: Job, options: Namespace, name: str, reference: str | None, notes: list[str]
) -> tuple[Job, list[tuple[str | None, Table]], list[str]]:
    """The job that knows this file's rows, the new ones by period, and what to say of them."""
    try:
        table = inputs.read(name, options)
    except NoRowsError:
        return job, [(None, {})], ["Passed over."]
    key, known = os.path.realpath(name), job["fingerprints"]
    new = arrivals.new_rows(key, rows := arrivals.fingerprints(table, job["keys"]), known)
    if key not in known:
        new = new[new >= _rows_taken_by_digest(job, name)]
    known = [*((k, v) for k, v in known.items() if k != key), (key, rows)]
    totals = np.cumsum([len(own) for _, own in known[::-1]])
    kept = max(_REMEMBERED_FILES, int(np.sum(totals <= _REMEMBERED_ROWS)))
    old = len(rows) - len(new)
    told = [f"The file's other {counted(old, 'row')} came before."] * bool(old)
    pieces: list[tuple[str | None, Table]] = [(None, rows_of(table, new))]
    if options.period:
        try:
            pieces = [p for p in _periods(options, table, new, notes) if p[0] != reference]
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    return (
        job | {"fingerprints": dict(known[-kept:])},
        pieces or [(None, {})],
        told or ["Passed over."] * (not pieces),
    )


def _rows_taken_by_digest(job: Job, name: str) -> int:
    """Of a text file that grew, and whose rows the job does not know: those of its last entry."""
    sizes = {e["digest"]: e["rows"] for e in job["files"] if e["file"] == name}
    digest, taken = hashlib.sha256(), 0
    if sizes and Path(name).is_file():
        with open(name, "rb") as file:
            for line in file:
                for piece in (text := line.rstrip(b"\r\n"), line[len(text) :]):
                    digest.update(piece)
                    taken = sizes.get(digest.hexdigest(), taken)
    return taken


def _periods(
    arguments: Namespace, table: Table, rows: np.ndarray, notes: list[str]
) -> Iterator[tuple[str, Table]]:
    """These rows by period, the earliest first. `notes` gains what is passed over."""
    every = arguments.every or "month"
    starts = arrivals.periods_of(table, arguments.period, every)[rows]
    found, prefix = np.unique(starts[~np.isnat(starts)]), "week of " * (every == "week")
    if blank := np.isnat(starts).sum():
        notes.append(f"Passed over {counted(blank, 'row')} with no {arguments.period!r}.")
    steps = np.diff(found).astype(int) // (7 if every == "week" else 1)
    if empty := np.sum(steps - 1):
        after = f"{prefix}{found[(steps > 1).argmax()]}"
        notes.append(f"Passed over {counted(empty, every)} with no rows, the first after {after}.")
    return ((f"{prefix}{start}", rows_of(table, rows[starts == start])) for start in found)


def _digest(name: str) -> str:
    if Path(name).is_dir():
        parts = (f"{path.relative_to(name)} {_digest(str(path))}" for path in parts_in(Path(name)))
        return hashlib.sha256(os.fsencode("\n".join(parts))).hexdigest()
    with open(name, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
