"""A file that reaches a monitor: whether it came before, and its new rows by period."""

import os
from argparse import Namespace

import numpy as np

from jmmd._cli import feed, inputs
from jmmd._cli import job as jobs
from jmmd._cli.job import Job, Setup
from jmmd._cli.wording import Report
from jmmd._tables import arrivals, checks
from jmmd._tables.columns import fold
from jmmd._tables.frames import Table, select_rows
from jmmd._tables.rates import Allowances
from jmmd._text import counted

_REMEMBERED_ROWS, _REMEMBERED_FILES = 2**22, 8  # the latest; whichever is more


def with_file(job: Job, setup: Setup, entry: Report) -> Job:
    """The job with an entry for each period of a file's new rows, or else with one for the file."""
    name, path, known, options = entry["file"], entry["path"], job["fingerprints"], setup.options
    if not setup.period and os.path.samefile(name, setup.source.path):
        return jobs.recorded(job, entry | {"notes": ["It is the reference."]})
    table = inputs.read(name, options, may_be_empty=True)
    _, table = inputs.named_alike(dict(setup.source.table), table)
    reference, rows = (arrivals.fingerprints(t, job["keys"]) for t in (setup.source.table, table))
    sound, was_sound = _sound_files(job, path)
    if twins := _twins(job, entry["digest"], rows, sound | {setup.source.label: reference}):
        return jobs.recorded(job, entry | {"rows": len(rows)}, [checks.resent(twins[0], name)])

    new = arrivals.new_rows(path, rows, known, was_sound)
    before = np.isin(rows, known.get(path, rows[:0]))  # whether this path had each row last time
    if len(new) < len(rows):
        entry["notes"] = [f"The file's other {counted(len(rows) - len(new), 'row')} came before."]
        sound |= {name: known[path]} if path in known else {}
    elif 2 * before.sum() > len(rows):  # the running monitor may not count them twice
        job = jobs.afresh(job)
    job = job | {"fingerprints": _remembered(known, path, rows)}
    level = feed.LEVEL_SHARE * jobs.alpha_for(options, len(new))
    rules = Allowances((setup.source.label, name), level, options.tolerance or 0)
    failed = checks.came_before(rows[new], reference, sound, rules) if len(new) else []
    try:
        pieces = _pieces(setup, name, table, new) if len(rows) else {None: new}
        if options.period and len(new) == len(rows) > 0:  # only the periods that were mended
            pieces = {period: at for period, at in pieces.items() if not before[at].all()}
        for period, places in pieces.items():
            source = inputs.whole(name, select_rows(table, places))._replace(label=period or name)
            job = jobs.with_table(job, setup, source, entry | {"period": period}, failed)
            failed = []  # the file's failures go to its first period only
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    if not pieces:
        job = jobs.recorded(job, entry | {"notes": entry["notes"] or ["Passed over."]})
    return job


def _sound_files(job: Job, path: str) -> tuple[dict[str, np.ndarray], bool]:
    """The fingerprints, by name, of other files that raised no alarm, and whether `path` is one.

    The rows of a file that raised an alarm may well come again, mended, so they are no copies.
    """
    known = job["fingerprints"]
    latest = {old["path"]: old for old in job["files"] if old["rows"] and old["path"] in known}
    quiet = (old for old in latest.values() if not (old["drift"] or old["running"]))
    sound = {old["file"]: known[old["path"]] for old in quiet}
    was_sound = path in latest and sound.pop(latest[path]["file"], None) is not None
    return sound, was_sound


def _twins(job: Job, digest: str, rows: np.ndarray, others: dict[str, np.ndarray]) -> list[str]:
    """The earlier files with the same bytes, or else those of `others` with the same rows."""
    same_bytes = [old["file"] for old in job["files"] if old["digest"] == digest and len(rows)]
    return same_bytes or [name for name, old in others.items() if arrivals.are_the_same(rows, old)]


def _remembered(known: dict[str, np.ndarray], path: str, rows: np.ndarray) -> dict[str, np.ndarray]:
    """The fingerprints of the latest files, of which this is the last unless it is empty."""
    files = [*((other, old) for other, old in known.items() if other != path), (path, rows)]
    totals = np.cumsum([len(hashes) for _, hashes in files[::-1]])
    kept = max(_REMEMBERED_FILES, int(np.sum(totals <= _REMEMBERED_ROWS)))
    return dict(files[-kept:]) if len(rows) else known


def _pieces(setup: Setup, name: str, table: Table, new: np.ndarray) -> dict[str | None, np.ndarray]:
    """The places of the `new` rows, by period. A file whose dates fail a check is not cut."""
    options, table = setup.options, select_rows(table, new)
    if not (options.period and len(new)):
        return {None: new} if len(new) else {}
    if not setup.period:
        sources = [setup.source, inputs.whole(name, table)]
        failed = feed.failed_checks(options, sources, jobs.alpha_for(options, len(new)))
        if any(fold(failure.column or "") == fold(options.period) for failure in failed):
            return {None: new}
    by_period = periods(options, table, setup.notes)
    return {period: new[places] for period, places in by_period.items() if period != setup.period}


def periods(arguments: Namespace, table: Table, notes: list[str]) -> dict[str, np.ndarray]:
    """The places of each period's rows, the earliest first. `notes` gains what is passed over."""
    every = arguments.every or "month"
    starts = arrivals.periods_of(table, arguments.period, every)
    distinct = np.unique(starts[~np.isnat(starts)])
    prefix = "week of " if every == "week" else ""
    if blank := np.isnat(starts).sum():
        notes.append(f"Passed over {counted(blank, 'row')} with no {arguments.period!r}.")
    steps = np.diff(distinct).astype(int) // (7 if every == "week" else 1)
    if empty := np.sum(steps - 1):
        after = f"{prefix}{distinct[(steps > 1).argmax()]}"
        notes.append(f"Passed over {counted(empty, every)} with no rows, the first after {after}.")
    return {f"{prefix}{start}": np.flatnonzero(starts == start) for start in distinct}
