"""What `jmmd monitor` keeps from run to run, and the alarms that it raises on one more table."""

import itertools
import math
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np

import jmmd
from jmmd._cli import compare, digits, feed, wording
from jmmd._cli.inputs import Compared, Source
from jmmd._cli.output import computed, number
from jmmd._cli.wording import Report, label
from jmmd._streaming.monitor import started
from jmmd._tables import watched
from jmmd._tables.encode import EncodedTables
from jmmd._tables.frames import Table, row_count
from jmmd._tables.rates import Failure

_MOVED = 4.0  # standard errors, from which the running monitor names a column
_MOST_LABELLINGS = 256_000
# Of the reference's rows, and of those to a file's. More would add little but time to a test.
_LEAST_REFERENCE, _REFERENCE_RATIO = 1000, 10
_WINDOWS = 32, 128, 512, 2048, 8192  # the last rows, in which a tolerance may be passed
_BLANK_ENTRY = compare.UNTESTED | {"period": None, "running": None, "score": 0.0, "reset": False}


class Job(TypedDict, total=False):
    """What `--state` stores.

    An entry of `files` is a test's `Report`, with the `file`, `path`, `digest` and `period` that it
    is about; the running monitor's `score`, and under `running` the change that it found or None;
    whether there is an `alarm`, the entry that it `began_in`, and whether a `reset` came before.
    """

    reference: str  # the digest of the reference
    settings: dict[str, Any]  # the options that hold from run to run
    files: list[Report]  # an entry for each file or period so far
    since: int  # the index of the first entry after the last --reset
    keys: list[str]  # the folded names of the columns that tell rows apart
    fingerprints: dict[str, np.ndarray]  # of the rows of the latest files, by path
    state: jmmd.Monitor  # the running monitor, which sees the rows of all files as one stream
    features: list[str]  # the names of the features that it watches
    recent: np.ndarray | None  # its latest rows, which are kept only if there is a tolerance


class Setup(NamedTuple):
    """What a run of the monitor holds fixed."""

    options: Namespace  # the arguments, with the job's settings
    source: Source  # the reference, as it was read
    reference: EncodedTables
    period: str | None  # the reference's, if it is the first period of the one file
    notes: list[str]  # for the run's report


def begun(setup: Setup) -> Job:
    """A running monitor. It gets half of the false alarms, and the files' own tests the rest."""
    key, false_alarm_rows = jax.random.key(setup.options.seed), setup.options.false_alarm_rows
    features = watched.lasting_features(setup.reference)
    rows = watched.watched_features(setup.reference, features, setup.source.table)
    state = computed(
        "Setting the threshold", lambda: started(key, rows, false_alarm_rows, sharers=2)[0]
    )
    return {"features": features, "state": state, "recent": None}


def upgraded(job: Job) -> Job:
    """The job with today's keys. Release 0.1.0 had only the running monitor, left in its alarm."""

    def entry(old: Report, place: int) -> Report:
        reset = 0 < place == job["since"]
        blank = _BLANK_ENTRY | {"reset": reset, "path": os.path.realpath(old["file"])}
        if "pvalue" in old:
            return blank | old
        running = {"began_in": old["began_in"], "columns": old["changed"]}
        note = {"notes": ["Taken before files had tests of their own."]}
        return blank | old | note | {"running": running if old["score"] > 1 else None}

    job = afresh(job) if "keys" not in job and began_in(job) else job
    return job | {"files": list(map(entry, job["files"], itertools.count()))}


def afresh(job: Job) -> Job:
    """The job with a running monitor that has seen no rows."""
    return job | {"state": job["state"].reset(), "recent": None}


def began_in(job: Job) -> str | None:
    """Where the change began, if there is an alarm."""
    entries = job["files"][job["since"] :]
    return next((entry["began_in"] for entry in entries if entry["alarm"]), None)


def alpha_for(options: Namespace, rows: int) -> float:
    """A file's share of the false alarms."""
    return float(f"{min(rows / (2 * options.false_alarm_rows), 0.05):.2g}")


def recorded(job: Job, entry: Report, failed: Sequence[Failure] = ()) -> Job:
    """The job with one more entry, which may raise the alarm."""
    entry = compare.with_failures(_BLANK_ENTRY | entry, failed)
    began = began_in(job) or (entry["running"] or {}).get("began_in")
    began = began or (label(entry) if entry["drift"] else None)
    is_first_after_reset = 0 < len(job["files"]) == job["since"]
    entry |= {"alarm": bool(began), "began_in": began, "reset": is_first_after_reset}
    return (afresh(job) if failed else job) | {"files": [*job["files"], entry]}


def with_table(job: Job, setup: Setup, source: Source, entry: Report, failed: list[Failure]) -> Job:
    """The job with an entry for these rows. `failed` has what is known to be wrong with them."""
    size, notes = row_count(source.table), list(entry["notes"])
    sources = [setup.source, source]
    options = Namespace(**vars(setup.options), alpha=alpha_for(setup.options, size))
    entry = _BLANK_ENTRY | entry | {"rows": size, "notes": notes}
    failed = [*failed, *feed.failed_checks(options, sources, options.alpha)]
    if compared := feed.left_to_test(options, sources, notes, failed):
        entry |= wording.uses(compared.tables) | {"cautions": compared.cautions}
        if len(compared.tables.y) > 1 and options.alpha * _MOST_LABELLINGS >= 1:
            entry |= _own_test(options, compared, len(job["files"]))
        else:
            notes.append("Too few for a test of their own.")
    if not failed:
        job, entry = _watched(job, setup._replace(options=options), source.table, entry)
    return recorded(job, entry, failed)


def _own_test(options: Namespace, compared: Compared, seed: int) -> Report:
    """Test one file against the reference, with more permutations while it may still reject."""
    level, (x, y) = options.alpha, compared.samples
    size = max(_LEAST_REFERENCE, _REFERENCE_RATIO * len(y.points))
    if len(x.points) > size:
        x = x._replace(points=np.random.default_rng(seed).choice(x.points, size, replace=False))
    # 2,000 labellings, doubled until the smallest p-value is half of the level.
    enough = min(2000 * 2 ** max(math.ceil(math.log2(0.001 / level)), 0), _MOST_LABELLINGS)
    for labellings in sorted({200, 2000, enough}):
        options.permutations = labellings - 1
        tested = compare.test_two(options, compared._replace(samples=[x, y]))
        least = min(number(tested.result.pvalue), *(tested.by_column or {}).values())
        if least > 2 * level + 4 / labellings:
            break
    effect = compare.measured(options, compared, tested) if least <= level else compare.Measured()
    return compare.finding(options, compared, tested, effect)


def _watched(job: Job, setup: Setup, table: Table, entry: Report) -> tuple[Job, Report]:
    """The running monitor's turn. It starts afresh after a change, so that none is found twice."""
    options, reference = setup.options, setup.reference
    rows = watched.watched_features(reference, job["features"], table)
    rows = np.random.default_rng(int(entry["digest"][:8], 16)).permutation(rows)  # often sorted
    state, info = computed(f"Watching {label(entry)}", lambda: job["state"].update(rows))
    changed_rows = int(state._watch.rows - info.change_row) if info.alarm else 0  # the latest ones
    recent = None
    if options.tolerance is not None and not entry["drift"]:
        earlier = job.get("recent")
        recent = (rows if earlier is None else np.concatenate([earlier, rows]))[-_WINDOWS[-1] :]
        if changed_rows:
            before = watched.watched_features(reference, job["features"], setup.source.table)
            share, window = max(_shares(options, before, recent, len(rows)), default=(0, 0))
            changed_rows = window if share > options.tolerance else 0
    entry = entry | {"score": number(info.score)}
    if changed_rows:
        first = _first_changed([entry, *job["files"][::-1]], changed_rows)
        columns = watched.source_columns(reference)
        order = np.argsort(-info.feature_scores)[: np.sum(info.feature_scores > _MOVED)]
        moved = list(dict.fromkeys(columns[job["features"][i]] for i in order))
        entry["running"] = {"began_in": label(first), "columns": moved}
        if not (entry["changed"] or entry["drift"]):
            entry["changed"] = moved
    state = state.reset() if info.alarm or entry["drift"] else state
    return job | {"state": state, "recent": None if changed_rows else recent}, entry


def _first_changed(newest_first: list[Report], changed_rows: int) -> Report:
    """The earliest entry that lies mostly within the latest `changed_rows`, or else the newest."""
    sizes = np.array([entry["rows"] for entry in newest_first])
    mostly_changed = (sizes > 0) & (sizes.cumsum() - sizes / 2 < changed_rows)
    return newest_first[np.flatnonzero(mostly_changed).max(initial=0)]


def _shares(
    options: Namespace, reference: np.ndarray, recent: np.ndarray, newest_size: int
) -> Iterator[tuple[float, int]]:
    """A bound on the share that changed in each window that is longer than the newest file."""
    key, confidence = jax.random.key(options.seed), 1 - options.alpha / len(_WINDOWS)
    reference = np.random.default_rng(0).permutation(reference)[: 2 * _WINDOWS[-1]]
    for size in {min(window, len(recent)) for window in _WINDOWS}:
        if size > max(newest_size, 4):
            x, y = digits.at_one_precision(reference, recent[-size:])[0]
            yield float(jmmd.effect_size(key, x, y, confidence=confidence).changed_share), size
