"""`jmmd test`: whether samples differ, how much, and where."""

import itertools
import math
import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jmmd
from jmmd._cli import (
    cautions,
    changes,
    designs,
    digits,
    feed,
    inputs,
    pictures,
    relations,
    saving,
    wording,
)
from jmmd._cli.changes import Column
from jmmd._cli.inputs import Compared
from jmmd._cli.output import computed, number
from jmmd._cli.terminal import with_progress
from jmmd._cli.wording import Report
from jmmd._effect.scores import FOLDS
from jmmd._effect.size import row_weights
from jmmd._hypothesis.members import num_features
from jmmd._samples.labels import StrataWarning
from jmmd._samples.validate import known_units
from jmmd._tables.rates import Failure


class Tested(NamedTuple):
    """The test's result, and the two samples that the report goes on to describe."""

    result: jmmd.TwoSampleTestResult | jmmd.KSampleTestResult
    pair: tuple[int, int]  # the two samples that are described: of many, the farthest apart
    by_column: dict[str, float] | None  # each column's p-value, if there are only two samples
    report: Report  # the keys that only a test of many samples has


class Measured(NamedTuple):
    """How large the change is, and where it lies."""

    share: float = 0.0
    auc: float | None = None
    columns: Sequence[Column] = ()  # the most changed first
    relations: Sequence[list[str]] = ()
    scores: Sequence[np.ndarray] = (np.zeros(1), np.zeros(1))  # of each sample's rows
    cautions: Sequence[str] = ()


# A report's keys, as they are where no test was run.
UNTESTED: Report = dict.fromkeys(["pvalue", "alpha", "permutations", "tolerance", "auc"])
UNTESTED |= {"drift": False, "changed_share": 0.0, "feature_pvalues": None, "rows_left_out": 0}
UNTESTED |= {k: [] for k in ("failures", "changed", "columns", "relations", "cautions", "notes")}
UNTESTED |= {k: {} for k in ("tested", "left_out", "given")}


def run(arguments: Namespace) -> int:
    """Check, test, measure and report. Return the exit status."""
    alpha, permutations = arguments.alpha, arguments.permutations
    if not 0 < alpha < 1:
        raise ValueError(f"--alpha must be between 0 and 1, such as 0.05, but is {alpha}.")
    if (permutations + 1) * alpha < 1:
        raise ValueError(
            f"With {permutations} permutations no p-value can reach {alpha:g}. "
            f"Pass --permutations {round(20 / alpha)}."
        )
    sources, notes = inputs.samples_of(arguments, min_rows=2)
    failed = with_progress("Checking", lambda: list(feed.failed_checks(arguments, sources, alpha)))
    compared = feed.left_to_test(arguments, sources, notes, failed)
    tested, change = None, Measured()
    report = UNTESTED | {"alpha": alpha, "permutations": permutations, "linear_time": False}
    if compared:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", StrataWarning)  # a caution says it
            tested = (_test_many if len(compared.samples) > 2 else test_two)(arguments, compared)
            change = measured(arguments, compared, tested)
        report |= finding(arguments, compared, tested, change)
        all_rows = int(compared.ends[-1])
        report["linear_time"] = bool(compared.design.numbers or num_features(all_rows))
    report = with_failures(report | wording.reading(sources, compared, notes), failed)
    section = wording.of_test(report, [wording.sizes(compared)] if compared else [])
    try:
        wording.show(report, section, arguments.json)
    finally:  # also if nobody reads on, as after `| head`
        sources = compared.sources if compared else sources
        with_progress("Saving", lambda: _save(arguments, sources, tested, change, report, section))
    return int(report["drift"] and arguments.fail_on_drift)


def _save(
    arguments: Namespace,
    sources: list[inputs.Source],
    tested: Tested | None,
    change: Measured,
    report: Report,
    section: wording.Section,
) -> None:
    pair = [sources[i] for i in (tested.pair if tested else (0, 1))]
    if arguments.rows:
        saving.save_rows(arguments, pair, change.scores)
    changed = [column for column in change.columns if column.name in report["changed"]]
    shown = (changed or change.columns)[: pictures.COLUMNS]
    labels = [source.label for source in pair]
    draws = arguments.plot or arguments.report
    maps = []
    if draws and tested and isinstance(tested.result, jmmd.KSampleTestResult):
        maps.append(pictures.of_pairs(tested.result, report["samples"], arguments.alpha))
    if arguments.report:
        panels = {column.name: pictures.of_columns([column], labels) for column in shown}
        saving.save_page(arguments.report, section, maps, panels)
    if arguments.plot:
        figure = maps[0] if maps else pictures.of_columns(shown, labels, wording.headline(report))
        pictures.save_figure(pictures.with_warnings(figure, section.warnings), arguments.plot)


def with_failures(report: Report, failed: Sequence[Failure]) -> Report:
    """A failed check counts as drift, and its column as changed."""
    broken = [failure.column for failure in failed if failure.column is not None]
    repeats = tuple(f"{name!r} is left out" for name in broken)  # how needless cautions start
    return report | {
        "failures": [failure._asdict() for failure in failed],
        "cautions": [text for text in report["cautions"] if not text.startswith(repeats)],
        "drift": report["drift"] or bool(failed),
        "changed": list(dict.fromkeys([*report["changed"], *broken])),
    }


def finding(arguments: Namespace, compared: Compared, tested: Tested, change: Measured) -> Report:
    """The part of a report that says what the test and the measurement showed."""
    alpha, unused = arguments.alpha, int(tested.result.rows_left_out or 0)
    notices = [*compared.cautions, *change.cautions, *cautions.about_sizes(compared.tables, alpha)]
    if not compared.design.numbers:  # that test leaves out no rows
        notices += cautions.about_unused_rows(compared.samples, compared.labels, unused)
    by_column = tested.by_column
    if by_column:
        changed = [column for column in change.columns if by_column[column.name] <= alpha]
    else:
        changed = [column for column in change.columns if column.share]
    report = tested.report | {
        "pvalue": number(tested.result.pvalue),
        "alpha": alpha,
        "permutations": arguments.permutations,
        "tolerance": arguments.tolerance,
        "given": compared.design.given,
        "rows_left_out": unused,
        "changed_share": change.share,
        "auc": change.auc,
        "changed": [column.name for column in changed],
        "columns": [_as_json(column) for column in changed],
        "relations": list(change.relations),
        "feature_pvalues": by_column,
        "cautions": notices,
    }
    return report | {"drift": wording.differs(report)}


def test_two(arguments: Namespace, compared: Compared) -> Tested:
    """Test two samples, given the context if there is one."""
    key, (x, y) = jax.random.key(arguments.seed), compared.samples
    options: dict[str, Any] = {"num_permutations": arguments.permutations}
    if numbers := compared.design.numbers:
        if arguments.tolerance is not None or arguments.rows:
            raise ValueError(
                "With numbers in --given, the share of rows that changed is not measured. Leave "
                "out --tolerance and --rows, or give categories alone."
            )
        zx, zy = compared.cut(np.transpose(numbers))
        options["given"] = jmmd.Sample(zx, strata=x.strata), jmmd.Sample(zy, strata=y.strata)
        x, y = x._replace(strata=None), y._replace(strata=None)
    result = computed(
        f"Testing {len(x.points):,} rows against {len(y.points):,}",
        lambda: jmmd.two_sample_test(key, x, y, **options),
    )
    pvalues = compared.tables.by_column(result.feature_pvalues)
    return Tested(result, (0, 1), {name: number(p) for name, p in pvalues.items()}, {})


def _test_many(arguments: Namespace, compared: Compared) -> Tested:
    if compared.design.given:
        raise ValueError(
            f"--{'given' if arguments.given else 'strata'} compares two samples, and "
            f"{arguments.split!r} has {len(compared.samples)} values. Leave it out, or split by a "
            "column with two."
        )
    key, samples = jax.random.key(arguments.seed), compared.samples
    result = computed(
        f"Testing {len(samples)} samples",
        lambda: jmmd.k_sample_test(key, samples, num_permutations=arguments.permutations),
    )
    places = sorted(
        itertools.combinations(range(len(samples)), 2), key=lambda pair: -result.pairwise_mmd2[pair]
    )
    pairs: list[Report] = [
        {
            "samples": [compared.labels[i], compared.labels[j]],
            "mmd2": number(result.pairwise_mmd2[i, j]),
            "pvalue": number(result.pairwise_pvalues[i, j]),
        }
        for i, j in places
    ]
    return Tested(result, places[0], None, {"samples": compared.labels, "pairs": pairs})


def measured(arguments: Namespace, compared: Compared, tested: Tested) -> Measured:
    """Bound the share of rows that changed, and describe the columns and relations that did."""
    x, y = (compared.samples[i] for i in tested.pair)
    tables, pvalues, key = compared.tables, tested.by_column, jax.random.key(arguments.seed)
    rows = [np.asarray(sample.points) for sample in (x, y)]
    alike, moves = digits.at_one_precision(*rows)
    change = Measured()
    bounds = np.zeros(len(tables.names))  # on the share of rows that changed in each feature
    if compared.design.numbers:  # no share is bounded, and columns are described at like contexts
        bands = compared.cut(designs.bands(compared.design))
        x, y = x._replace(strata=bands[0]), y._replace(strata=bands[1])
    elif min(known_units(x), known_units(y)) >= FOLDS:
        # The pair was picked for being far apart, so the bound must hold for every pair.
        confidence = 1 - arguments.alpha / math.comb(len(compared.samples), 2)
        pair = x._replace(points=alike[0]), y._replace(points=alike[1])
        effect = computed(
            "Measuring the change", lambda: jmmd.effect_size(key, *pair, confidence=confidence)
        )
        bounds = np.asarray(effect.feature_shares)
        scores = [np.asarray(effect.scores_x), np.asarray(effect.scores_y)]
        change = Measured(number(effect.changed_share), number(effect.auc), scores=scores)
    weights = [np.ones(len(points)) for points in rows]
    if arguments.groups is not None or x.strata is not None:
        weights = [np.asarray(side, float) for side in row_weights(x, y)]

    def described() -> list[Column]:
        names = list(dict.fromkeys(tables.columns))
        if pvalues:  # those that changed, or else enough for a picture
            names.sort(key=pvalues.__getitem__)
            flagged = sum(pvalue <= arguments.alpha for pvalue in pvalues.values())
            names = names[: flagged or pictures.COLUMNS]
        columns = (changes.column(tables, name, rows, weights, bounds) for name in names)
        return sorted(columns, key=lambda column: column.size, reverse=True)

    columns = with_progress("Describing the columns", described)
    share = max(change.share, number(columns[0].share))
    unexplained = share >= 2 * columns[0].share and not compared.design.numbers
    related = []
    if tested.result.pvalue <= arguments.alpha and unexplained:
        related = relations.changed(tables, alike, weights, least=share / 4)
    notices = [
        f"{tables.names[i]!r} differs in precision, by up to {move:.1g}. The p-value sees that, "
        "and the share of rows that changed does not."
        for i, move in moves.items()
        if (not pvalues or pvalues[tables.columns[i]] <= arguments.alpha)
        and not bounds[i]
        and abs(np.mean(rows[0][:, i]) - np.mean(rows[1][:, i])) < min(r[:, i].std() for r in rows)
    ]
    return change._replace(share=share, columns=columns, relations=related, cautions=notices)


def _as_json(column: Column) -> Report:
    keys = "what", "before", "after", "text"
    described = [{key: getattr(change, key) for key in keys} for change in column.changes]
    return {"name": column.name, "share": number(column.share), "changes": described}
