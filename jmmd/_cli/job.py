"""What `jmmd monitor` keeps from run to run, and the alarms that it raises on one more table."""

import itertools
import math
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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

Job = dict[str, Any]  # as `save` stores it
_MOVED = 4.0  # standard errors, from which the running monitor names a column
_MOST_LABELLINGS = 256_000
# Of the reference's rows, and of those to a file's. More would add little but time to a test.
_LEAST_REFERENCE, _REFERENCE_RATIO = 1000, 10
_WINDOWS = 32, 128, 512, 2048, 8192  # the last rows, in which a tolerance may be passed
_BLANK_ENTRY = compare.UNTESTED | {"period": None, "running": None, "score": 0.0, "reset": False}


class Setup(NamedTuple):
    """What a run of the monitor holds fixed."""

    options: Namespace  # the arguments, with the job's settings
    source: Source  # the reference, as it was read
    reference: EncodedTables
    period: str | None  # the reference's, if it is the first period of the one file
    notes: list[str]  # for the run's report


def begun(setup: Setup) -> Job:
    """A running monitor. It gets half of the false alarms, and the files' own tests the rest."""
    options, source, reference = setup[:3]
    features, key = watched.lasting_features(reference), jax.random.key(options.seed)
    rows = watched.watched_features(reference, features, source.table)
    state = computed(
        "Setting the threshold", lambda: started(key, rows, options.false_alarm_rows, sharers=2)[0]
    )
    return {"features": features, "state": state, "recent": None}


def upgraded(job: Job) -> Job:
    """The job with today's keys. Release 0.1.0 had only the running monitor, left in its alarm."""

    def entry(old: Report, place: int) -> Report:
        blank = _BLANK_ENTRY | {
            "reset": 0 < place == job["since"],
            "path": os.path.realpath(old["file"]),
        }
        if "pvalue" in old:
            return blank | old
        running = {"began_in": old["began_in"], "columns": old["changed"]}
        told = {"notes": ["Taken before files had tests of their own."]}
        return blank | old | told | {"running": running if old["score"] > 1 else None}

    job = afresh(job) if "keys" not in job and began_in(job) else job
    return job | {"files": list(map(entry, job["files"], itertools.count()))}


def afresh(job: Job) -> Job:
    """The job with a running monitor that has seen no rows."""
    return job | {"state": job["state"].reset(), "recent": None}


def began_in(job: Job) -> str | None:
    """Where the change began, if there is an alarm."""
    return next((e["began_in"] for e in job["files"][job["since"] :] if e["alarm"]), None)


def alpha_for(options: Namespace, rows: int) -> float:
    """A file's share of the false alarms."""
    return float(f"{min(rows / (2 * options.false_alarm_rows), 0.05):.2g}")


def recorded(job: Job, entry: Report, failed: Sequence[Failure] = ()) -> Job:
    """The job with one more entry, which may raise the alarm."""
    entry = compare.with_failures(_BLANK_ENTRY | entry, failed)
    began = began_in(job) or (entry["running"] or {}).get("began_in")
    began = began or (label(entry) if entry["drift"] else None)
    entry |= {
        "alarm": bool(began),
        "began_in": began,
        "reset": 0 < len(job["files"]) == job["since"],
    }
    return (afresh(job) if failed else job) | {"files": [*job["files"], entry]}


def with_table(job: Job, setup: Setup, source: Source, entry: Report, failed: list[Failure]) -> Job:
    """The job with an entry for these rows. `failed` has what is known to be wrong with them."""
    size, notes, sources = row_count(source.table), list(entry["notes"]), [setup.source, source]
    options = Namespace(**vars(setup.options), alpha=alpha_for(setup.options, size))
    entry = _BLANK_ENTRY | entry | {"rows": size, "notes": notes}
    failed = [*failed, *feed.failed_checks(options, sources, options.alpha)]
    if given := feed.left_to_test(options, sources, notes, failed):
        entry |= wording.uses(given.tables) | {"cautions": given.cautions}
        if len(given.tables.y) > 1 and options.alpha * _MOST_LABELLINGS >= 1:
            entry |= _own_test(options, given, len(job["files"]))
        else:
            notes.append("Too few for a test of their own.")
    if not failed:
        job, entry = _watched(job, setup._replace(options=options), source.table, entry)
    return recorded(job, entry, failed)


def _own_test(options: Namespace, given: Compared, seed: int) -> Report:
    """More permutations are run only while the level is in reach. Only the last can reject."""
    level, (x, y) = options.alpha, given.samples
    size = max(_LEAST_REFERENCE, _REFERENCE_RATIO * len(y.points))
    if len(x.points) > size:
        x = x._replace(points=np.random.default_rng(seed).choice(x.points, size, replace=False))
    enough = min(2000 * 2 ** max(math.ceil(math.log2(0.001 / level)), 0), _MOST_LABELLINGS)
    for labellings in sorted({200, 2000, enough}):
        options.permutations = labellings - 1
        tested = compare.test_two(options, given._replace(samples=[x, y]))
        least = min(number(tested.result.pvalue), *(tested.by_column or {}).values())
        if least > 2 * level + 4 / labellings:
            break
    effect = compare.measured(options, given, tested) if least <= level else compare.Measured()
    return compare.finding(options, given, tested, effect)


def _watched(job: Job, setup: Setup, table: Table, entry: Report) -> tuple[Job, Report]:
    """The running monitor's turn. It starts afresh after a change, so that none is found twice."""
    options, source, reference = setup[:3]
    rows = watched.watched_features(reference, job["features"], table)
    rows = np.random.default_rng(int(entry["digest"][:8], 16)).permutation(rows)  # often sorted
    state, info = computed(f"Watching {label(entry)}", lambda: job["state"].update(rows))
    back, recent = int(state._watch.rows - info.change_row) * bool(info.alarm), None
    if options.tolerance is not None and not entry["drift"]:
        recent = rows if job.get("recent") is None else np.concatenate([job["recent"], rows])
        recent = recent[-_WINDOWS[-1] :]
        if back:
            before = watched.watched_features(reference, job["features"], source.table)
            share, back = max(_shares(options, before, recent, len(rows)), default=(0, 0))
            back *= share > options.tolerance
    entry = entry | {"score": number(info.score)}
    if back:
        entries, columns = [entry, *job["files"][::-1]], watched.source_columns(reference)
        sizes = np.array([each["rows"] for each in entries])
        # The earliest file that lies mostly after the change.
        first = entries[
            np.flatnonzero((sizes > 0) & (sizes.cumsum() - sizes / 2 < back)).max(initial=0)
        ]
        order = np.argsort(-info.feature_scores)[: np.sum(info.feature_scores > _MOVED)]
        moved = list(dict.fromkeys(columns[job["features"][i]] for i in order))
        entry["running"] = {"began_in": label(first), "columns": moved}
        if not (entry["changed"] or entry["drift"]):
            entry["changed"] = moved
    state = state.reset() if info.alarm or entry["drift"] else state
    return job | {"state": state, "recent": None if back else recent}, entry


def _shares(
    options: Namespace, reference: np.ndarray, recent: np.ndarray, newest: int
) -> Iterator[tuple[float, int]]:
    """A bound on the share that changed in each window that is longer than the newest file."""
    key, confidence = jax.random.key(options.seed), 1 - options.alpha / len(_WINDOWS)
    reference = np.random.default_rng(0).permutation(reference)[: 2 * _WINDOWS[-1]]
    for size in {min(window, len(recent)) for window in _WINDOWS}:
        if size > max(newest, 4):
            x, y = digits.at_one_precision(reference, recent[-size:])[0]
            yield float(jmmd.effect_size(key, x, y, confidence=confidence).changed_share), size
