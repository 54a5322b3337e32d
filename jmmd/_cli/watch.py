"""`jmmd monitor`: a scheduled job that takes each file once."""

import hashlib
import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jmmd
from jmmd._cli import inputs, pictures
from jmmd._cli.output import computed, number
from jmmd._cli.terminal import say
from jmmd._tables.encode import EncodedTables, encode_later
from jmmd._tables.parquet import parts_in
from jmmd._text import counted, listed

_SETTINGS = "seed", "false_alarm_rows", "columns", "ignore"
_DEFAULTS = {"seed": 0, "false_alarm_rows": 100_000, "steady": True}
_MOVED = 4.0  # standard errors, from which a column is named


def run(arguments: Namespace) -> int:
    path, digest = Path(arguments.state), _digest(arguments.reference)
    job = _resumed(path, digest, arguments) if path.exists() else None
    settings = job["settings"] if job else _DEFAULTS | _given(arguments)
    tables = inputs.halves(arguments.reference, arguments, settings)
    if job is None:
        key, rows = jax.random.key(settings["seed"]), np.concatenate([tables.x, tables.y])
        state = computed(
            "Setting the threshold",
            lambda: jmmd.monitor(key, rows, false_alarm_rows=settings["false_alarm_rows"]),
        )
        job = {
            "reference": digest,
            "settings": settings,
            "features": tables.names,
            "state": state,
            "files": [],
            "since": 0,
        }
    elif not set(job["features"]) <= set(tables.names):
        raise ValueError(
            f"The reference is now read otherwise than for {path}. Give the same options, or "
            "start a new --state."
        )
    if arguments.reset:
        job |= {"state": job["state"].reset(), "since": len(job["files"])}
    jmmd.save(path, job)
    found = []
    for name in arguments.files:
        digest = _digest(name)
        earlier = next((entry for entry in job["files"] if entry["digest"] == digest), None)
        if earlier is None:
            job = _taken(job, name, digest, tables, inputs.read(name, arguments))
            jmmd.save(path, job)
        found.append((earlier or job["files"][-1]) | {"file": name, "seen_before": bool(earlier)})
        if not arguments.json:
            say(_line(found[-1]))
    alarm = any(entry["alarm"] for entry in job["files"][job["since"] :])
    if arguments.json:
        print(json.dumps({"alarm": alarm, "files": found, "left_out": tables.left_out}, indent=2))
    if arguments.plot:
        pictures.of_scores(job["files"]).savefig(arguments.plot)
    return int(alarm and arguments.fail_on_drift)


def _given(arguments: Namespace) -> dict[str, Any]:
    return {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}


def _resumed(path: Path, digest: str, arguments: Namespace) -> dict[str, Any]:
    job = jmmd.load(path)
    if not isinstance(job, dict) or not isinstance(job.get("state"), jmmd.Monitor):
        raise ValueError(f"{path} is not the state of a jmmd monitor. Give --state a new name.")
    if job["reference"] != digest:
        raise ValueError(
            f"{path} was made from another reference. Give that one, or a new --state."
        )
    for name, value in _given(arguments).items():
        if value != (earlier := job["settings"].get(name)):
            flag = f"--{name.replace('_', '-')}"
            raise ValueError(
                f"{path} was made with {flag} {earlier}. Leave {flag} out, or give a new --state."
            )
    return job


def _taken(
    job: dict[str, Any], name: str, digest: str, tables: EncodedTables, table: Any
) -> dict[str, Any]:
    """The job with one more file, whose rows are shuffled: their order is often a sort's."""
    try:
        rows, cautions = encode_later(tables, table)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    # A state from an earlier version can have fewer features.
    known = np.isin(tables.names, job["features"])
    rows, feature_scores = rows[:, known], np.zeros(len(known))
    rows = np.random.default_rng(int(digest[:8], 16)).permutation(rows)
    state, info = computed(f"Watching {name}", lambda: job["state"].update(rows))
    watched = [*job["files"][job["since"] :], {"file": name, "rows": len(rows)}]
    ends = np.cumsum([entry["rows"] for entry in watched])
    feature_scores[known] = info.feature_scores
    scores = {k: -v for k, v in tables.by_column(-feature_scores).items()}
    moved = sorted((k for k in scores if scores[k] > _MOVED), key=lambda k: -scores[k])
    entry = watched[-1] | {
        "digest": digest,
        "score": number(info.score),
        "alarm": bool(info.alarm),
        "began_in": watched[ends.searchsorted(info.change_row, "right")]["file"]
        if info.alarm
        else None,
        "changed": moved if info.alarm else [],
        "cautions": cautions,
    }
    return job | {"state": state, "files": [*job["files"], entry]}


def _line(entry: dict[str, Any]) -> str:
    verdict = "no change found"
    if entry["alarm"]:
        where = f", in {listed(entry['changed'], 5)}" if entry["changed"] else ""
        verdict = f"DRIFT since {entry['began_in']}{where}"
    seen = " (seen before, not counted again)" * entry["seen_before"]
    cautions = "".join(f" Caution: {text}" for text in entry["cautions"])
    rows = counted(entry["rows"], "row")
    return f"{entry['file']}: {rows}, score {entry['score']:.2f}, {verdict}{seen}.{cautions}"


def _digest(name: str) -> str:
    if Path(name).is_dir():
        parts = (f"{path.relative_to(name)} {_digest(str(path))}" for path in parts_in(Path(name)))
        return hashlib.sha256(os.fsencode("\n".join(parts))).hexdigest()
    with open(name, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
