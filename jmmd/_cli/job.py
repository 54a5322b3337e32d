"""What `jmmd monitor` keeps from run to run, and the alarms that it raises on one more table."""

import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jmmd
from jmmd._cli import compare, digits, inputs
from jmmd._cli.inputs import Compared, Source
from jmmd._cli.output import computed, number
from jmmd._cli.wording import Report, label
from jmmd._streaming.monitor import started
from jmmd._tables import watched
from jmmd._tables.encode import EncodedTables
from jmmd._tables.frames import Table, length

Job = dict[str, Any]  # as `save` stores it
_MOVED = 4.0  # standard errors, from which the running monitor names a column
_MOST_LABELLINGS = 256_000
# Of the reference's rows, and of those to a file's. More would add little but time to a test.
_LEAST_REFERENCE, _REFERENCE_RATIO = 1000, 10
_WINDOWS = 32, 128, 512, 2048, 8192  # the last rows, in which a tolerance may be passed
# What an entry has if there was no test, or if format 2 was written before there were any.
_UNTESTED: Report = dict.fromkeys(
    ["period", "pvalue", "alpha", "permutations", "tolerance", "auc", "feature_pvalues", "running"]
) | {"drift": False, "changed_share": 0.0, "score": 0.0, "left_out": {}}
_UNTESTED |= {key: [] for key in ("changed", "columns", "relations", "cautions", "notes")}


def begun(options: Namespace, table: Table, reference: EncodedTables) -> Job:
    """The running monitor gets half of the false alarms, and the files' own tests the rest."""
    features, key = watched.lasting_features(reference), jax.random.key(options.seed)
    rows = watched.features_of(reference, features, table)
    state = computed(
        "Setting the threshold", lambda: started(key, rows, options.false_alarm_rows, sharers=2)[0]
    )
    return {"features": features, "state": state, "files": [], "since": 0}


def upgraded(job: Job) -> Job:
    """A job of release 0.1.0 had the running monitor alone, and left it in its alarm."""

    def entry(old: Report) -> Report:
        running = {"began_in": old["began_in"], "columns": old["changed"]}
        told = {"notes": ["Taken before files had tests of their own."]}
        return _UNTESTED | old | told | {"running": running if old["score"] > 1 else None}

    state = job["state"].reset() if began_in(job) else job["state"]
    return job | {"state": state, "files": list(map(entry, job["files"]))}


def reset(job: Job) -> Job:
    return job | {"state": job["state"].reset(), "since": len(job["files"]), "recent": None}


def began_in(job: Job) -> str | None:
    """Where the change began, if there is an alarm."""
    return next((e["began_in"] for e in job["files"][job["since"] :] if e["alarm"]), None)


def taken(
    job: Job, options: Namespace, sources: list[Source], reference: EncodedTables, entry: Report
) -> Job:
    """The job with an entry for the second source. The first is the reference."""
    size = length(sources[1].table)
    entry, began = _UNTESTED | entry | {"rows": size}, began_in(job)
    if size:
        rows = watched.features_of(reference, job["features"], sources[1].table)
        level = float(f"{min(size / (2 * options.false_alarm_rows), 0.05):.2g}")
        options = Namespace(**vars(options), alpha=level)
        given = inputs.encoded(options, sources, [])
        entry |= {"left_out": given.tables.left_out, "cautions": given.cautions}
        if size > 1 and level * _MOST_LABELLINGS >= 1:
            entry |= _own_test(options, given, len(job["files"]))
        else:
            entry["notes"] = [*entry["notes"], "Too few for a test of their own."]
        job, entry = _watched(job, options, sources[0], reference, entry, rows)
        began = began or (entry["running"] or {}).get("began_in")
        began = began or (label(entry) if entry["drift"] else None)
    return job | {"files": [*job["files"], entry | {"alarm": bool(began), "began_in": began}]}


def _own_test(options: Namespace, given: Compared, seed: int) -> Report:
    """More permutations are run only while the level is in reach. Only the last can reject."""
    level, (x, y) = options.alpha, given.samples
    size = max(_LEAST_REFERENCE, _REFERENCE_RATIO * len(y.points))
    if len(x.points) > size:
        x = x._replace(points=np.random.default_rng(seed).choice(x.points, size, replace=False))
    enough = min(2000 * 2 ** max(math.ceil(math.log2(0.001 / level)), 0), _MOST_LABELLINGS)
    for labellings in sorted({200, 2000, enough}):
        options.permutations = labellings - 1
        tested = compare.two(options, given._replace(samples=[x, y]))
        least = min(number(tested.result.pvalue), *(tested.by_column or {}).values())
        if least > 2 * level + 4 / labellings:
            break
    found = compare.measured(options, given, tested) if least <= level else compare.Measured()
    return compare.finding(options, given, tested, found)


def _watched(
    job: Job,
    options: Namespace,
    source: Source,
    reference: EncodedTables,
    entry: Report,
    rows: np.ndarray,
) -> tuple[Job, Report]:
    """The running monitor's turn. It starts afresh after a change, so that none is found twice."""
    rows = np.random.default_rng(int(entry["digest"][:8], 16)).permutation(rows)  # often sorted
    state, info = computed(f"Watching {label(entry)}", lambda: job["state"].update(rows))
    back, recent = int(state._watch.rows - info.change_row) * bool(info.alarm), None
    if options.tolerance is not None and not entry["drift"]:
        recent = rows if job.get("recent") is None else np.concatenate([job["recent"], rows])
        recent = recent[-_WINDOWS[-1] :]
        if back:
            before = watched.features_of(reference, job["features"], source.table)
            share, back = max(_shares(options, before, recent, len(rows)), default=(0, 0))
            back *= share > options.tolerance
    entry = entry | {"score": number(info.score)}
    if back:
        entries, columns = [entry, *job["files"][::-1]], watched.columns_of(reference)
        sizes = np.array([own["rows"] for own in entries])
        # The earliest file that lies mostly after the change.
        first = entries[
            np.flatnonzero((sizes > 0) & (sizes.cumsum() - sizes / 2 < back)).max(initial=0)
        ]
        order = np.argsort(-info.feature_scores)[: np.sum(info.feature_scores > _MOVED)]
        moved = list(dict.fromkeys(columns[job["features"][i]] for i in order))
        entry["running"] = {"began_in": label(first), "columns": moved}
        entry["changed"] = entry["changed"] or moved * (not entry["drift"])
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
