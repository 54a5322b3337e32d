"""What each command computes and prints."""

import json
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jmmd
from jmmd._cli import cache, cautions, compare, inputs, pictures, saving, watch, wording
from jmmd._cli.output import computed, number
from jmmd._cli.terminal import say
from jmmd._tables.encode import EncodedTables

_ARD_STEPS = 200  # a command has no way to ask for more


def run(arguments: Namespace) -> int:
    """Run the command that was asked for, and return its exit status."""
    saving.check_targets(arguments)
    command = {
        "test": compare.run,
        "tune": _tune,
        "monitor": watch.run,
        "evaluate": _evaluate,
        "demo": _demo,
    }
    with cache.kept_programs():
        return command[arguments.command](arguments) or 0


def _tune(arguments: Namespace) -> None:
    sources, notes = inputs.samples_of(arguments, min_rows=4)
    compared = inputs.encoded(arguments, sources, notes)
    if len(compared.samples) > 2:
        raise ValueError(
            f"Column {arguments.split!r} has {len(compared.samples)} values, and tune compares "
            "two. Use jmmd test, or split by a column with two."
        )
    tables, warnings = compared.tables, compared.cautions
    rows = np.concatenate([tables.x, tables.y])
    if arguments.standardize:
        rows = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    elif not arguments.ard:
        warnings += cautions.about_units(tables)
    report = _tuned(arguments, compared, rows)
    report |= {"cautions": warnings} | wording.reading(sources, compared, notes)
    section = wording.of_tuning(report, wording.sizes(compared), arguments.standardize)
    wording.show(report, section, arguments.json)


def _tuned(arguments: Namespace, compared: inputs.Compared, rows: np.ndarray) -> wording.Report:
    """The figures of `tuned_test` on these rows, which are both samples' end to end."""
    key, tables = jax.random.key(arguments.seed), compared.tables
    x, y = (s._replace(points=p) for s, p in zip(compared.samples, compared.cut(rows), strict=True))
    options: dict[str, Any] = {"ard": True, "num_steps": _ARD_STEPS} if arguments.ard else {}
    result = computed("Learning and testing", lambda: jmmd.tuned_test(key, x, y, **options))
    sigma = result.kernel.sigma
    by_feature = dict(zip(tables.names, map(number, sigma), strict=True)) if arguments.ard else {}
    report = {
        "sigma": by_feature or number(sigma),
        "mmd2": number(result.mmd2),
        "pvalue": number(result.pvalue),
        "converged": bool(result.converged),
        "found_signal": bool(result.found_signal),
    }
    return report | ({"relevance": _relevance(tables, rows, sigma)} if arguments.ard else {})


def _relevance(tables: EncodedTables, rows: np.ndarray, sigma: np.ndarray) -> dict[str, float]:
    """Each column's share of the mean squared distance in bandwidths, the largest first."""
    weights, columns = (rows / sigma).var(axis=0), np.array(tables.columns)
    shares = {name: weights[columns == name].sum() / weights.sum() for name in tables.columns}
    return {name: number(shares[name]) for name in sorted(shares, key=lambda name: -shares[name])}


def _evaluate(arguments: Namespace) -> None:
    files = arguments.candidates
    notes: list[str] = []
    matrices = inputs.embeddings([arguments.reference, *files], arguments, notes)
    result = computed("Scoring the candidates", lambda: jmmd.evaluate(next(matrices), matrices))
    sigma = number(result.kernel.sigma)
    ranking = [
        {"file": files[i], "mmd2": number(result.value[i]), "stderr": number(result.stderr[i])}
        for i in np.argsort(result.value, kind="stable")
    ]
    if arguments.json:
        print(json.dumps({"sigma": sigma, "ranking": ranking, "notes": notes}, indent=2))
    else:
        say(f"Closest to {arguments.reference} first.")
        say(f"Unbiased MMD^2 +- one standard error, with an RBF of sigma {sigma:.4g}:")
        for place, entry in enumerate(ranking, 1):
            say(f"{place:3}. {entry['mmd2']:10.4g} +- {entry['stderr']:<8.2g} {entry['file']}")
        say(*notes)
    if arguments.plot:
        pictures.save_figure(pictures.of_ranking(result, files), arguments.plot)


def _demo(arguments: Namespace) -> None:
    rng, key = np.random.default_rng(arguments.seed), jax.random.key(arguments.seed)
    x, y = rng.normal(size=(2, 1000, 2))
    y[:, 1] = 0.8 * y[:, 0] + 0.6 * y[:, 1]
    x, y = (rows + 10 * rng.integers(0, 5, rows.shape) for rows in (x, y))
    say("Two samples of 1,000 points on one 5 x 5 grid of blobs: round in x, slanted in y.", "")

    def show(label: str, test: Callable[..., jmmd.TestResult]) -> None:
        result = computed(f"Testing with the {label} bandwidth", lambda: test(key, x, y))
        verdict = "finds the difference" if result.reject() else "sees no difference"
        figures = f"sigma = {result.kernel.sigma:5.2f}  p = {result.pvalue:.3f}"
        say(f"{label:7} bandwidth  {figures}  {verdict}")

    show("median", jmmd.permutation_test)
    show("learned", jmmd.tuned_test)
