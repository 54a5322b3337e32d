"""A report in words. The report is the dict that `--json` prints, and all else is made from it.

The report of a test has these keys, whose defaults are in `compare.UNTESTED`:

    pvalue, alpha, permutations, tolerance: the test's figures, or None where there was none.
    drift: whether the samples differ beyond the tolerance, or a check failed.
    changed_share, auc: a lower bound on the share of rows that changed, and the scores' AUC.
    changed: the names of the columns that changed or that failed a check.
    columns: for each changed column its `name`, its `share` and its `changes`, as `Change`s.
    relations: lists of columns that changed together.
    feature_pvalues: each column's adjusted p-value, or None unless two samples were tested.
    failures: the checks that failed, each as a dict of the fields of a `Failure`.
    tested, left_out, given: by column, how it was tested, why it was not, or how allowed for.
    rows, rows_left_out, cautions, notes: counts of rows, and sentences for the user.
    samples, pairs: of more than two samples, their labels and each pair, the farthest first.

A monitor's *entry* is such a report on one file or period, with the keys that `job.Job` lists.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jmmd._cli.inputs import Compared, Source
from jmmd._cli.terminal import say
from jmmd._tables.encode import EncodedTables
from jmmd._text import counted, display_width, listed, percent, printable

Report = dict[str, Any]
Finding = tuple[str, str]  # of a column, in words: the share of rows that changed, and how
_SHOWN = 20  # of the pairs and of the failures, in a list
_SHOWN_COLUMNS = 100  # of those that did not change
_SHARES = "Columns, and in at least what share of the rows they changed:"
_PADDED = 28  # the width up to which a terminal's cells are lined up


class Listing(NamedTuple):
    """A title over rows of cells."""

    title: str
    rows: Sequence[Sequence[str]] = ()


class Section(NamedTuple):
    """A part of a report in words, which a terminal or a page can show."""

    sentences: list[str]  # the first is its heading
    cautions: Sequence[str] = ()
    listings: Sequence[Listing] = ()
    failures: Sequence[str] = ()

    @property
    def warnings(self) -> list[str]:
        return [*map("Failed: {}".format, self.failures), *map("Caution: {}".format, self.cautions)]

    def lines(self, spaced: bool = True) -> Iterator[str]:
        yield from (*self.sentences, *self.warnings)
        for title, rows in self.listings:
            yield from ([""] if spaced else []) + [title]
            texts = [list(map(printable, row)) for row in rows]
            widths = [
                min(max(map(display_width, cells)), _PADDED) for cells in zip(*texts, strict=True)
            ]
            for row in texts:
                cells = (
                    cell + " " * (n - display_width(cell))
                    for cell, n in zip(row, widths, strict=True)
                )
                yield f"  {'  '.join(cells)}".rstrip()


def show(report: Report, section: Section, as_json: bool) -> None:
    """Print the report as JSON, or its section as text."""
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        say(*section.lines())


def reading(sources: list[Source], compared: Compared | None, notes: list[str]) -> Report:
    """How the tables were read."""
    report = {"rows": [len(source.rows) for source in sources], "notes": notes}
    return report | (uses(compared.tables) if compared else {})


def uses(tables: EncodedTables) -> Report:
    """How each column is tested, or why it is not."""
    numbers = {
        column for name, column in zip(tables.names, tables.columns, strict=True) if name == column
    }
    lists = {column for column, parts in (tables._parts or {}).items() if parts.keys() != {""}}
    kinds = {column: "numbers" if column in numbers else "categories" for column in tables.columns}
    kinds |= {column: "items" for column in kinds if column in lists}
    return {"tested": kinds, "left_out": tables.left_out}


def account(
    report: Report, title: str = "Columns:", findings: Mapping[str, Finding] = {}
) -> list[Listing]:
    """A listing of every column, those with `findings` first, and one of the notes."""
    tested = report["tested"]
    quiet = [name for name in tested if name not in findings]
    rows = [[share, name, text] for name, (share, text) in findings.items()]
    rows += [["", name, f"tested as {tested[name]}"] for name in quiet[:_SHOWN_COLUMNS]]
    if len(quiet) > _SHOWN_COLUMNS:
        rows.append(["", "...", "--json lists every tested column"])
    for name, why in report["left_out"].items():
        if name not in tested and name not in findings:
            rows.append(["", name, f"not tested: {why}"])
    notes = Listing("Notes:", [[note] for note in report["notes"]])
    return [listing for listing in (Listing(title, rows), notes) if listing.rows]


def sizes(compared: Compared) -> str:
    """A sentence on how many rows and columns were compared."""
    rows, labels = [len(sample.points) for sample in compared.samples], compared.labels
    what = f"{rows[0]:,} rows of {labels[0]} with {rows[1]:,} of {labels[1]}"
    if len(rows) > 2:
        span = " to ".join(f"{size:,}" for size in sorted({min(rows), max(rows)}))
        what = f"{len(rows)} samples of {span} rows"
    return f"Compared {what}, in {len(set(compared.tables.columns))} column(s)."


def of_test(report: Report, compared: list[str]) -> Section:
    """The section for `jmmd test`."""
    allowed = [f"{name!r} (as {kind})" for name, kind in report["given"].items()]
    sentences = [*headline(report), *compared]
    if allowed:
        sentences.append(f"Allowed for {', '.join(allowed)}.")
        if "numbers" in report["given"].values():
            sentences.append("The level is approximate.")
        sentences.append("Medians and shares are of both samples weighted to one mix of those.")
    title = _SHARES if any(column["share"] for column in report["columns"]) else "Columns:"
    listings = [*_pairs(report), *_relations(report), *account(report, title, _changes(report))]
    return Section(sentences, report["cautions"], listings, _failures(report))


def of_tuning(report: Report, compared: str, standardized: bool) -> Section:
    """The section for `jmmd tune`, whose report has `relevance` if each column has a sigma."""
    unit = "standard deviations" if standardized else "the columns' own units"
    listings = account(report)
    if "relevance" in report:
        sigma = f"{'by column':<10} learned on 60% of the rows"
        shares = [(f"{share:4.0%}", name) for name, share in report["relevance"].items()]
        listings.insert(0, Listing("Columns by their share of the learned distance:", shares))
    else:
        sigma = f"{report['sigma']:<10.4g} learned on half of the rows"
    unconverged = "no         sigma is the best that the steps reached"
    no_signal = "no         sigma may be fitted to noise"
    lines = [
        f"sigma         {sigma}, in {unit}",
        f"mmd2          {report['mmd2']:<10.4g} unbiased, on the other rows",
        f"pvalue        {report['pvalue']:<10.4g} exact, from all rows and 999 permutations",
        f"converged     {'yes' if report['converged'] else unconverged}",
        f"found signal  {'yes' if report['found_signal'] else no_signal}",
    ]
    return Section([*lines, compared], report["cautions"], listings)


def of_file(entry: Report) -> Section:
    """One file or period of a monitor."""
    verdict, running = [*headline(entry), *entry["notes"]], entry["running"]
    if running and not entry["drift"]:
        where = f", in {listed(running['columns'], 5)}" if running["columns"] else ""
        verdict.append(f"The running monitor finds a change since {running['began_in']}{where}.")
    if entry["reset"]:
        verdict.append("The alarm was reset before this.")
    seen = " (seen before, not counted again)" if entry.get("seen_before", False) else ""
    first = f"{label(entry)}: {counted(entry['rows'], 'row')}{seen}. {verdict[0]}"
    rows = [[share, name, text] for name, (share, text) in _changes(entry).items() if share]
    listings = [*([Listing(_SHARES, rows)] if rows else []), *_relations(entry)]
    return Section([first, *verdict[1:]], entry["cautions"], listings, _failures(entry))


def of_job(report: Report, entries: list[Report]) -> Section:
    """The alarm, and in which of these files each column changed."""
    alarm = f"DRIFT since {report['began_in']}. The alarm stays until --reset."
    findings = {}
    for name in dict.fromkeys(name for entry in entries for name in entry["changed"]):
        files = listed((label(entry) for entry in entries if name in entry["changed"]), 3)
        findings[name] = "", _untested(report, name) + f"changed in {files}"
    return Section(
        [alarm if report["alarm"] else "No alarm."], (), account(report, findings=findings)
    )


def label(entry: Report) -> str:
    """The name of a monitor's entry: its period, or else its file."""
    return entry["period"] or entry["file"]


def differs(report: Report) -> bool:
    """The verdict of the test, whatever the checks found."""
    beyond = report["tolerance"] is None or report["changed_share"] > report["tolerance"]
    return bool(report["pvalue"] <= report["alpha"] and beyond)


def headline(report: Report) -> list[str]:
    """The verdicts and the size."""
    pvalue, alpha, share = (report[key] for key in ("pvalue", "alpha", "changed_share"))
    lines = [f"{counted(len(report['failures']), 'check')} failed."] if report["failures"] else []
    if pvalue is None:
        return lines
    verdict = "The samples differ" if differs(report) else "No difference found"
    if report["tolerance"] is not None and pvalue <= alpha:
        verdict = "The samples differ" if differs(report) else "No difference shown"
        verdict += f" beyond the tolerance of {100 * report['tolerance']:g}%"
    elif lines and pvalue > alpha:
        verdict = "The test finds no other difference"
    smallest = pvalue * (report["permutations"] + 1) < 1.5
    floor = ", the smallest these permutations can give" if smallest else ""
    sentence = f"{verdict}: p = {pvalue:.3g}{floor} (level {alpha:g})."
    lines = [sentence] if differs(report) else [*lines, sentence]
    where = ""
    if "pairs" in report:
        where = " from {} to {} (the farthest pair)".format(*report["pairs"][0]["samples"])
    if share > 0:
        confidence = f"with {100 * (1 - alpha):.10g}% confidence"
        lines.append(
            f"At least {percent(share, down=True)} of the rows changed{where}, {confidence}."
        )
    elif pvalue <= alpha and report["auc"] is not None:
        lines.append(f"The share of rows that changed{where} is too small to bound above 0.")
    return lines


def _pairs(report: Report) -> Iterator[Listing]:
    pairs = report.get("pairs", [])
    rows = [
        [" and ".join(pair["samples"]), "(MMD^2 = {mmd2:.3g}, p = {pvalue:.3g})".format(**pair)]
        for pair in pairs
        if pair["pvalue"] <= report["alpha"]
    ]
    if rows:
        title = f"Pairs that differ, {len(rows):,} of {len(pairs):,}, the farthest first:"
        more = [["...", "--json lists them all"]] if len(rows) > _SHOWN else []
        yield Listing(title, rows[:_SHOWN] + more)


def _failures(report: Report) -> list[str]:
    texts = [failure["text"] for failure in report["failures"]]
    more = [f"{len(texts) - _SHOWN:,} more, which --json lists."] if len(texts) > _SHOWN else []
    return texts[:_SHOWN] + more


def _changes(report: Report) -> dict[str, Finding]:
    pvalues, findings = report["feature_pvalues"], {}
    for column in report["columns"]:
        name, share = column["name"], column["share"]
        text = "; ".join(change["text"] for change in column["changes"]) or "its values are alike"
        text += f" (p = {pvalues[name]:.3g})" if pvalues and not share else ""
        findings[name] = f"{percent(share, down=True) if share else '-':>4}", text
    for failure in (failure for failure in report["failures"] if failure["column"] is not None):
        name, failed = failure["column"], f"failed the check for {failure['check']}"
        otherwise = "not in both tables" if failure["check"] == "schema" else ""
        share, text = findings.get(name, ("", otherwise))
        findings[name] = share, f"{text}; {failed}" if text else _untested(report, name) + failed
    return findings


def _untested(report: Report, name: str) -> str:
    why = name not in report["tested"] and report["left_out"].get(name)
    return f"not tested: {why}; " if why else ""


def _relations(report: Report) -> Iterator[Listing]:
    if groups := report["relations"]:
        named = [[f"{', '.join(names[:-1])} and {names[-1]}"] for names in groups]
        yield Listing("Columns whose relation changed:", named)
    elif report["pvalue"] and report["pvalue"] <= report["alpha"] and not report["columns"]:
        yield Listing("No single column stands out.")
