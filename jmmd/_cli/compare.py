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
from jmmd._cli import cautions, changes, digits, inputs, pictures, relations, saving, wording
from jmmd._cli.changes import Change, Column
from jmmd._cli.inputs import Compared
from jmmd._cli.output import computed, number
from jmmd._cli.terminal import with_progress
from jmmd._cli.wording import Report
from jmmd._effect.scores import FOLDS
from jmmd._effect.size import row_weights
from jmmd._hypothesis.members import num_features
from jmmd._samples.labels import StrataWarning
from jmmd._samples.validate import known_units


class Tested(NamedTuple):
    result: Any
    pair: tuple[int, int]  # the two samples that are described: of many, the farthest apart
    by_column: dict[str, float] | None  # p-values, if there are only two
    report: dict[str, Any]


class Measured(NamedTuple):
    share: float = 0.0
    auc: float | None = None
    columns: Sequence[Column] = ()  # the most changed first
    relations: Sequence[list[str]] = ()
    scores: Sequence[np.ndarray] = ()
    cautions: Sequence[str] = ()


def run(arguments: Namespace) -> int:
    alpha, permutations = arguments.alpha, arguments.permutations
    if not 0 < alpha < 1:
        raise ValueError(f"--alpha must be between 0 and 1, such as 0.05, but is {alpha}.")
    if (permutations + 1) * alpha < 1:
        raise ValueError(
            f"With {permutations} permutations no p-value can reach {alpha:g}. "
            f"Pass --permutations {round(20 / alpha)}."
        )
    given = inputs.compared(arguments, min_rows=2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", StrataWarning)  # a caution says it
        tested = (_many if len(given.samples) > 2 else two)(arguments, given)
        size = measured(arguments, given, tested)
    linear_time = bool(num_features(len(given.tables.x) + len(given.tables.y)))
    report: Report = finding(arguments, given, tested, size) | {"linear_time": linear_time}
    report |= wording.reading(given)
    section = wording.of_test(report, wording.sizes(given))

    def save() -> None:
        if arguments.rows:
            saving.save_rows(arguments, given, tested.pair, size.scores)
        if not (arguments.plot or arguments.report):
            return
        labels, by_column = [given.labels[i] for i in tested.pair], tested.by_column
        changed = [column for column in size.columns if column.name in report["changed"]]
        figures = [] if by_column else [pictures.of_pairs(tested.result, given.labels, alpha)]
        figures.append(
            pictures.of_columns(changed or size.columns, labels, wording.headline(report))
        )
        if arguments.report:
            saving.save_page(arguments.report, section, figures)
        if arguments.plot:
            pictures.with_cautions(figures[0], report["cautions"]).savefig(arguments.plot)

    try:
        wording.show(report, section, arguments.json)
    finally:  # also if nobody reads on, as after `| head`
        with_progress("Saving", save)
    return int(report["drift"] and arguments.fail_on_drift)


def finding(arguments: Namespace, given: Compared, tested: Tested, size: Measured) -> Report:
    alpha, tolerance = arguments.alpha, arguments.tolerance
    notices = [*given.cautions, *size.cautions, *cautions.about_sizes(given.tables, alpha)]
    unused = int(tested.result.rows_left_out or 0)
    notices += cautions.about_unit_sizes(given.samples, unused)
    pvalue, by_column = number(tested.result.pvalue), tested.by_column
    changed = [c for c in size.columns if (by_column[c.name] <= alpha if by_column else c.share)]
    return {
        "pvalue": pvalue,
        "alpha": alpha,
        "permutations": arguments.permutations,
        "drift": pvalue <= alpha and (tolerance is None or size.share > tolerance),
        "tolerance": tolerance,
        "rows_left_out": unused,
        "changed_share": size.share,
        "auc": size.auc,
        "changed": [column.name for column in changed],
        "columns": [_as_json(column) for column in changed],
        "relations": list(size.relations),
        "feature_pvalues": by_column,
        **tested.report,
        "cautions": [*notices, *cautions.about_strata(given.samples, given.labels)],
    }


def two(arguments: Namespace, given: Compared) -> Tested:
    key, (x, y) = jax.random.key(arguments.seed), given.samples
    result = computed(
        f"Testing {len(x.points):,} rows against {len(y.points):,}",
        lambda: jmmd.two_sample_test(key, x, y, num_permutations=arguments.permutations),
    )
    by_column = {k: number(p) for k, p in given.tables.by_column(result.feature_pvalues).items()}
    return Tested(result, (0, 1), by_column, {})


def _many(arguments: Namespace, given: Compared) -> Tested:
    if arguments.strata is not None:
        raise ValueError(
            f"--strata compares two samples, and {arguments.split!r} has {len(given.samples)} "
            "values. Leave it out, or split by a column with two."
        )
    key, samples = jax.random.key(arguments.seed), given.samples
    result = computed(
        f"Testing {len(samples)} samples",
        lambda: jmmd.k_sample_test(key, samples, num_permutations=arguments.permutations),
    )
    places = sorted(
        itertools.combinations(range(len(samples)), 2), key=lambda pair: -result.pairwise_mmd2[pair]
    )
    pairs: list[dict[str, Any]] = [
        {
            "samples": [given.labels[i], given.labels[j]],
            "mmd2": number(result.pairwise_mmd2[i, j]),
            "pvalue": number(result.pairwise_pvalues[i, j]),
        }
        for i, j in places
    ]
    return Tested(result, places[0], None, {"samples": given.labels, "pairs": pairs})


def measured(arguments: Namespace, given: Compared, tested: Tested) -> Measured:
    (x, y), tables = (given.samples[i] for i in tested.pair), given.tables
    rows, differences = digits.at_one_precision(x.points, y.points)
    notices = list(cautions.about_digits(tables, differences, tested.by_column, arguments.alpha))
    x, y, bounds = (
        x._replace(points=rows[0]),
        y._replace(points=rows[1]),
        np.zeros(len(tables.names)),
    )
    share, auc, scores = 0.0, None, [np.zeros(len(own)) for own in rows]
    if min(known_units(x), known_units(y)) >= FOLDS:
        # The pair was picked for being far apart, so the bound must hold for every pair.
        key, confidence = (
            jax.random.key(arguments.seed),
            1 - arguments.alpha / math.comb(len(given.samples), 2),
        )
        found = computed(
            "Measuring the change", lambda: jmmd.effect_size(key, x, y, confidence=confidence)
        )
        share, auc, bounds = number(found.changed_share), number(found.auc), found.feature_shares
        scores = [found.scores_x, found.scores_y]

    weights = [np.ones(len(own)) for own in rows]
    if arguments.groups is not None or arguments.strata is not None:
        weights = [np.asarray(own, float) for own in row_weights(x, y)]

    def described() -> list[Column]:
        names = list(dict.fromkeys(tables.columns))
        if pvalues := tested.by_column:  # those that changed, or else enough for a picture
            names.sort(key=pvalues.__getitem__)
            flagged = sum(pvalue <= arguments.alpha for pvalue in pvalues.values())
            names = names[: flagged or pictures.COLUMNS]
        found = (changes.column(tables, name, rows, weights, bounds) for name in names)
        return sorted(found, key=lambda column: column.size, reverse=True)

    columns = with_progress("Describing the columns", described)
    share, related = max(share, number(columns[0].share)), []
    if tested.result.pvalue <= arguments.alpha and share >= 2 * columns[0].share:
        related = relations.changed(tables, rows, weights, least=share / 4)
    return Measured(share, auc, columns, related, scores, notices)


def _as_json(column: Column) -> dict[str, Any]:
    told = [dict(zip(Change._fields[:4], change, strict=False)) for change in column.changes]
    return {"name": column.name, "share": number(column.share), "changes": told}
