"""A report in words. The report is what `--json` prints, and all else is made from it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jmmd._cli.inputs import Compared, Source
from jmmd._cli.terminal import say
from jmmd._tables.encode import EncodedTables
from jmmd._text import counted, display_width, listed, percent, printable

Report = dict[str, Any]
Told = dict[str, tuple[str, str]]  # by column: the share of rows that changed, and what happened
_SHOWN = 20  # of the pairs, of the failures and of the unchanged columns, in a list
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


def reading(sources: list[Source], given: Compared | None, notes: list[str]) -> Report:
    """How the tables were read."""
    report = {"rows": [len(source.rows) for source in sources], "notes": notes}
    return report | (uses(given.tables) if given else {})


def uses(tables: EncodedTables) -> Report:
    """How each column is tested, or why it is not."""
    numbers = {c for name, c in zip(tables.names, tables.columns, strict=True) if name == c}
    lists = {column for column, parts in (tables._parts or {}).items() if parts.keys() != {""}}
    kinds = {
        c: "items" if c in lists else "numbers" if c in numbers else "categories"
        for c in tables.columns
    }
    return {"tested": kinds, "left_out": tables.left_out}


def account(report: Report, title: str = "Columns:", told: Told | None = None) -> list[Listing]:
    """Every column, and the notes. `told` has a share and a text for the columns that changed."""
    tested, left_out, told = report["tested"], report["left_out"], told or {}
    quiet = [name for name in tested if name not in told]
    rows = [[share, name, text] for name, (share, text) in told.items()]
    rows += [["", name, f"tested as {tested[name]}"] for name in quiet[: 5 * _SHOWN]]
    if len(quiet) > 5 * _SHOWN:
        rows.append(["", "...", "--json lists every tested column"])
    rows += [["", k, f"not tested: {why}"] for k, why in left_out.items() if k not in tested | told]
    notes = Listing("Notes:", [[note] for note in report["notes"]])
    return [listing for listing in (Listing(title, rows), notes) if listing.rows]


def sizes(given: Compared) -> str:
    """A sentence on how many rows and columns were compared."""
    rows, labels = [len(sample.points) for sample in given.samples], given.labels
    what = f"{rows[0]:,} rows of {labels[0]} with {rows[1]:,} of {labels[1]}"
    if len(rows) > 2:
        span = " to ".join(f"{size:,}" for size in sorted({min(rows), max(rows)}))
        what = f"{len(rows)} samples of {span} rows"
    return f"Compared {what}, in {len(set(given.tables.columns))} column(s)."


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
    told = {}
    for name in dict.fromkeys(name for entry in entries for name in entry["changed"]):
        files = listed((label(entry) for entry in entries if name in entry["changed"]), 3)
        told[name] = "", _untested(report, name) + f"changed in {files}"
    return Section([alarm if report["alarm"] else "No alarm."], (), account(report, told=told))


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
    lines, where = [sentence] if differs(report) else [*lines, sentence], ""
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


def _changes(report: Report) -> Told:
    pvalues, told = report["feature_pvalues"], {}
    for column in report["columns"]:
        name, share = column["name"], column["share"]
        text = "; ".join(change["text"] for change in column["changes"]) or "its values are alike"
        text += f" (p = {pvalues[name]:.3g})" if pvalues and not share else ""
        told[name] = f"{percent(share, down=True) if share else '-':>4}", text
    for failure in (failure for failure in report["failures"] if failure["column"] is not None):
        name, failed = failure["column"], f"failed the check for {failure['check']}"
        share, text = told.get(
            name, ("", ("not in both tables" if failure["check"] == "schema" else ""))
        )
        told[name] = share, f"{text}; {failed}" if text else _untested(report, name) + failed
    return told


def _untested(report: Report, name: str) -> str:
    why = name not in report["tested"] and report["left_out"].get(name)
    return f"not tested: {why}; " if why else ""


def _relations(report: Report) -> Iterator[Listing]:
    if groups := report["relations"]:
        named = [[f"{', '.join(names[:-1])} and {names[-1]}"] for names in groups]
        yield Listing("Columns whose relation changed:", named)
    elif report["pvalue"] and report["pvalue"] <= report["alpha"] and not report["columns"]:
        yield Listing("No single column stands out.")
