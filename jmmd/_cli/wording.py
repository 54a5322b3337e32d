"""A report in words. The report is what `--json` prints, and all else is made from it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jmmd._cli.changes import percent
from jmmd._cli.inputs import Compared
from jmmd._cli.terminal import say
from jmmd._text import counted, listed, printable

Report = dict[str, Any]
_SHOWN_PAIRS = 20


class Listing(NamedTuple):
    title: str
    rows: Sequence[Sequence[str]] = ()
    form: str = "{}"  # of a row on the terminal


class Section(NamedTuple):
    sentences: list[str]  # the first is its heading
    cautions: Sequence[str] = ()
    listings: Sequence[Listing] = ()

    def lines(self, spaced: bool = True) -> Iterator[str]:
        yield from (*self.sentences, *map("Caution: {}".format, self.cautions))
        for title, rows, form in self.listings:
            yield from [""] * spaced + [title]
            yield from ("  " + form.format(*map(printable, row)) for row in rows)


def show(report: Report, section: Section, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        say(*section.lines())


def reading(given: Compared) -> Report:
    """How the tables were read."""
    rows = [len(sample.points) for sample in given.samples]
    return {"rows": rows, "left_out": given.tables.left_out, "notes": given.tables.notes}


def account(report: Report) -> list[Listing]:
    left_out = Listing("Columns left out:", list(report["left_out"].items()), "{}: {}")
    notes = Listing("Notes:", [[note] for note in report["notes"]])
    return [listing for listing in (left_out, notes) if listing.rows]


def sizes(given: Compared) -> str:
    rows, labels = [len(sample.points) for sample in given.samples], given.labels
    what = f"{rows[0]:,} rows of {labels[0]} with {rows[1]:,} of {labels[1]}"
    if len(rows) > 2:
        span = " to ".join(f"{size:,}" for size in sorted({min(rows), max(rows)}))
        what = f"{len(rows)} samples of {span} rows"
    return f"Compared {what}, in {len(set(given.tables.columns))} column(s)."


def of_test(report: Report, compared: str) -> Section:
    linear = "At this size the kernels are approximated, in linear time; p is still exact."
    sentences = [*headline(report), compared, *[linear] * report["linear_time"]]
    listings = [*_pairs(report), *_changes(report), *account(report)]
    return Section(sentences, report["cautions"], listings)


def of_file(entry: Report) -> Section:
    """One file or period of a monitor."""
    tested, running = entry["pvalue"] is not None, entry["running"]
    verdict = [*(headline(entry) if tested else []), *entry["notes"]]
    if running and not entry["drift"]:
        where = f", in {listed(running['columns'], 5)}" if running["columns"] else ""
        verdict.append(f"The running monitor finds a change since {running['began_in']}{where}.")
    seen = " (seen before, not counted again)" * entry.get("seen_before", False)
    first = f"{label(entry)}: {counted(entry['rows'], 'row')}{seen}. {verdict[0]}"
    return Section([first, *verdict[1:]], entry["cautions"], [*_changes(entry)] if tested else [])


def of_job(report: Report) -> Section:
    alarm = f"DRIFT since {report['began_in']}. The alarm stays until --reset."
    return Section([alarm if report["alarm"] else "No alarm."], (), account(report))


def label(entry: Report) -> str:
    return entry["period"] or entry["file"]


def headline(report: Report) -> list[str]:
    """The verdict and the size."""
    pvalue, alpha, drift, share = (report[k] for k in ("pvalue", "alpha", "drift", "changed_share"))
    verdict = "The samples differ" if drift else "No difference found"
    if report["tolerance"] is not None and pvalue <= alpha:
        verdict = "The samples differ" if drift else "No difference shown"
        verdict += f" beyond the tolerance of {100 * report['tolerance']:g}%"
    smallest = pvalue * (report["permutations"] + 1) < 1.5
    floor = ", the smallest these permutations can give" if smallest else ""
    lines, where = [f"{verdict}: p = {pvalue:.3g}{floor} (level {alpha:g})."], ""
    if "pairs" in report:
        where = " from {} to {} (the farthest pair)".format(*report["pairs"][0]["samples"])
    if share > 0:
        confidence = f"with {100 * (1 - alpha):.10g}% confidence"
        lines.append(
            f"At least {percent(share, down=True)} of the rows changed{where}, {confidence}."
        )
    elif pvalue <= alpha:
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
        more = [["...", "--json lists them all"]] * (len(rows) > _SHOWN_PAIRS)
        yield Listing(title, rows[:_SHOWN_PAIRS] + more, "{}  {}")


def _changes(report: Report) -> Iterator[Listing]:
    differ, pvalues, rows = report["pvalue"] <= report["alpha"], report["feature_pvalues"], []
    for column in report["columns"]:
        name, share = column["name"], column["share"]
        text = "; ".join(change["text"] for change in column["changes"])
        pvalue = f" (p = {pvalues[name]:.3g})" if pvalues and not share else ""
        told = (text or "no change in its values") + pvalue
        rows.append([percent(share, down=True) if share else "-", name, told])
    if rows:
        title = "Columns that changed" if differ else "Columns that stand out on their own"
        width = min(max(len(printable(row[1])) for row in rows), 28)
        form = f"{{:>4}}  {{:{width}}}  {{}}"
        yield Listing(f"{title}, and in at least what share of the rows:", rows, form)
    if groups := report["relations"]:
        named = [[f"{', '.join(names[:-1])} and {names[-1]}"] for names in groups]
        yield Listing("Columns whose relation changed:", named)
    elif differ and not rows:
        yield Listing(
            "No single column stands out: the change is spread thin, or lies in how they relate."
        )
