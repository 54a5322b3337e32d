"""`jmmd test`: whether samples differ, how much, and where."""

import itertools
import math
import warnings
from argparse import Namespace
from typing import Any, NamedTuple

import jax
import numpy as np

import jmmd
from jmmd._cli import cautions, changes, digits, inputs, pictures, saving
from jmmd._cli.changes import Change, Column, percent
from jmmd._cli.inputs import Compared
from jmmd._cli.output import account, computed, number, print_report, sizes
from jmmd._cli.terminal import with_progress
from jmmd._effect.scores import FOLDS
from jmmd._effect.size import row_weights
from jmmd._hypothesis.members import num_features
from jmmd._numerics import mid_ranks
from jmmd._samples.labels import StrataWarning
from jmmd._samples.validate import known_units
from jmmd._text import printable

_SHOWN_PAIRS = 20


class Tested(NamedTuple):
    result: Any
    pair: tuple[int, int]  # the two samples that are described: of many, the farthest apart
    by_column: dict[str, float] | None  # p-values, if there are only two
    report: dict[str, Any]
    lines: list[str]


class Measured(NamedTuple):
    share: float
    auc: float | None
    columns: list[Column]  # the most changed first
    scores: list[np.ndarray]
    cautions: list[str]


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
        tested = (_many if len(given.samples) > 2 else _two)(arguments, given)
        size = _measured(arguments, given, tested)
    notices = [*given.cautions, *size.cautions, *cautions.about_sizes(given.tables, alpha)]
    notices += cautions.about_strata(given.samples, given.labels)
    pvalue, by_column = number(tested.result.pvalue), tested.by_column
    changed = [c for c in size.columns if (by_column[c.name] <= alpha if by_column else c.share)]
    drift = pvalue <= alpha and (arguments.tolerance is None or size.share > arguments.tolerance)
    linear_time = bool(num_features(len(given.tables.x) + len(given.tables.y)))
    headline = _headline(arguments, given, tested, size.share, drift)
    lines = [*headline, sizes(given)]
    if linear_time:
        lines.append("At this size the kernels are approximated, in linear time; p is still exact.")
    lines += [*map("Caution: {}".format, notices), *tested.lines]
    lines += _column_lines(changed, pvalue <= alpha, by_column)
    report = {
        "pvalue": pvalue,
        "alpha": alpha,
        "drift": drift,
        "tolerance": arguments.tolerance,
        "changed_share": size.share,
        "auc": size.auc,
        "changed": [column.name for column in changed],
        "columns": [_as_json(column) for column in changed],
        "feature_pvalues": by_column,
        **tested.report,
        "linear_time": linear_time,
        "cautions": notices,
    }

    def save() -> None:
        if arguments.rows:
            saving.save_rows(arguments, given, tested.pair, size.scores)
        if not (arguments.plot or arguments.report):
            return
        labels = [given.labels[i] for i in tested.pair]
        figures = [] if by_column else [pictures.of_pairs(tested.result, given.labels, alpha)]
        figures.append(pictures.of_columns(changed or size.columns, labels, headline))
        if arguments.plot:
            figures[0].savefig(arguments.plot)
        if arguments.report:
            saving.save_page(arguments.report, [*lines, *account(given)], figures)

    try:
        print_report(arguments, given, report, lines)
    finally:  # also if nobody reads on, as after `| head`
        with_progress("Saving", save)
    return int(drift and arguments.fail_on_drift)


def _two(arguments: Namespace, given: Compared) -> Tested:
    tables, key, (x, y) = given.tables, jax.random.key(arguments.seed), given.samples
    result = computed(
        f"Testing {len(tables.x):,} rows against {len(tables.y):,}",
        lambda: jmmd.two_sample_test(key, x, y, num_permutations=arguments.permutations),
    )
    by_column = {k: number(p) for k, p in tables.by_column(result.feature_pvalues).items()}
    return Tested(result, (0, 1), by_column, {}, [])


def _many(arguments: Namespace, given: Compared) -> Tested:
    if arguments.strata is not None:
        raise ValueError(
            f"--strata compares two samples, and {arguments.split!r} has {len(given.samples)} "
            "values. Leave it out, or split by a column with two."
        )
    key, samples = jax.random.key(arguments.seed), given.with_rows(_rank_scores(given.rows))
    kernel = _three_scales(jax.random.fold_in(key, 1), *given.rows.shape)
    result = computed(
        f"Testing {len(samples)} samples",
        lambda: jmmd.k_sample_test(key, samples, kernel, num_permutations=arguments.permutations),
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
    shown = [
        "  {} and {}  (MMD^2 = {mmd2:.3g}, p = {pvalue:.3g})".format(*pair["samples"], **pair)
        for pair in pairs
        if pair["pvalue"] <= arguments.alpha
    ]
    lines = ["", f"Pairs that differ, {len(shown):,} of {len(pairs):,}, the farthest first:"]
    lines += shown[:_SHOWN_PAIRS] + ["  ... --json lists them all"] * (len(shown) > _SHOWN_PAIRS)
    report = {"samples": given.labels, "pairs": pairs}
    return Tested(result, places[0], None, report, lines if shown else [])


def _measured(arguments: Namespace, given: Compared, tested: Tested) -> Measured:
    (x, y), tables = (given.samples[i] for i in tested.pair), given.tables
    x, y, notices = digits.at_one_precision(tables, x, y, tested.by_column, arguments.alpha)
    rows, bounds = (x.points, y.points), np.zeros(len(tables.names))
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

    def described() -> list[Column]:
        weights = [np.ones(len(own)) for own in rows]
        if arguments.groups is not None or arguments.strata is not None:
            weights = [np.asarray(own, float) for own in row_weights(x, y)]
        names = list(dict.fromkeys(tables.columns))
        if pvalues := tested.by_column:  # those that changed, or else enough for a picture
            names.sort(key=pvalues.__getitem__)
            flagged = sum(pvalue <= arguments.alpha for pvalue in pvalues.values())
            names = names[: flagged or pictures.COLUMNS]
        found = (changes.column(tables, name, rows, weights, bounds) for name in names)
        return sorted(found, key=lambda column: column.size, reverse=True)

    columns = with_progress("Describing the columns", described)
    return Measured(max(share, number(columns[0].share)), auc, columns, scores, notices)


def _headline(
    arguments: Namespace, given: Compared, tested: Tested, share: float, drift: bool
) -> list[str]:
    """The verdict and the size."""
    pvalue, alpha, tolerance = number(tested.result.pvalue), arguments.alpha, arguments.tolerance
    verdict = "The samples differ" if drift else "No difference found"
    if tolerance is not None and pvalue <= alpha:
        limit = f"the tolerance of {100 * tolerance:g}%"
        verdict = (
            f"The samples differ beyond {limit}" if drift else f"No difference shown beyond {limit}"
        )
    smallest = pvalue * (arguments.permutations + 1) < 1.5
    floor = ", the smallest these permutations can give" if smallest else ""
    lines = [f"{verdict}: p = {pvalue:.3g}{floor} (level {alpha:g})."]
    where = (
        ""
        if tested.by_column
        else " from {} to {} (the farthest pair)".format(*(given.labels[i] for i in tested.pair))
    )
    if share > 0:
        confidence = f"with {100 * (1 - alpha):g}% confidence"
        lines.append(
            f"At least {percent(share, down=True)} of the rows changed{where}, {confidence}."
        )
    elif pvalue <= alpha:
        lines.append(f"The share of rows that changed{where} is too small to bound above 0.")
    return lines


def _column_lines(
    changed: list[Column], differ: bool, pvalues: dict[str, float] | None
) -> list[str]:
    if not changed:
        thin = "No single column stands out: the change is spread thin, or lies in how they relate."
        return ["", thin] if differ else []
    title = "Columns that changed" if differ else "Columns that stand out on their own"
    width, lines = min(max(len(printable(c.name)) for c in changed), 28), []
    for column in changed:
        share = percent(column.share, down=True) if column.share else "-"
        pvalue = f" (p = {pvalues[column.name]:.3g})" if pvalues and not column.share else ""
        lines.append(f"  {share:>4}  {printable(column.name):{width}}  {column.text}{pvalue}")
    return ["", f"{title}, and in at least what share of the rows:", *lines]


def _as_json(column: Column) -> dict[str, Any]:
    told = [dict(zip(Change._fields[:4], change, strict=False)) for change in column.changes]
    return {"name": column.name, "share": number(column.share), "changes": told}


def _three_scales(key: jax.Array, rows: int, dim: int) -> jmmd.Kernel:
    """For standardised columns. The typical distance alone sees little but means and spreads."""
    typical = math.sqrt(2 * dim)
    kernel = (1 / 3) * (jmmd.RBF(typical) + jmmd.RBF(typical / 4) + jmmd.RBF(typical / 16))
    features = num_features(rows)
    return jmmd.random_features(key, kernel, dim=dim, num_features=features) if features else kernel


def _rank_scores(rows: np.ndarray) -> np.ndarray:
    """Each column as standardised ranks, which no unit or wild cell affects."""
    ranks = np.transpose([mid_ranks(column, np.ones(len(rows), bool)) for column in rows.T])
    return ranks / ranks.std(axis=0)
