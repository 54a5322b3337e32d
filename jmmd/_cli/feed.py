"""The plain checks that `jmmd test` and `jmmd monitor` run before any kernel."""

import itertools
import math
import os
from argparse import Namespace
from collections.abc import Iterator

import numpy as np

from jmmd._cli import inputs
from jmmd._cli.inputs import Compared, Source
from jmmd._tables import checks
from jmmd._tables.arrivals import earlier_copies, fingerprints
from jmmd._tables.columns import fold, read_cells
from jmmd._tables.frames import row_count, select_rows
from jmmd._tables.rates import PLAINLY, Allowances, Failure
from jmmd._tables.recipes import kind_of

LEVEL_SHARE = 0.2  # the checks' level, as a share of the test's


def failed_checks(arguments: Namespace, sources: list[Source], alpha: float) -> Iterator[Failure]:
    """The checks that the second file fails. In a split, each sample is held to the one before."""
    pairs = list(itertools.pairwise([*sources, sources[0]] if arguments.split else sources))
    tables = [source.table for source in sources]
    chosen = inputs.chosen(arguments, *tables)
    keys = chosen.labels | (chosen.columns or {fold(name) for table in tables for name in table})
    if dates := fold(arguments.period or ""):  # which the reference may lack
        keys = keys | {dates} if dates in map(fold, tables[0]) else keys - {dates}
    for pair in pairs:
        a, b = (
            {name: cells for name, cells in source.table.items() if fold(name) not in chosen.ignore}
            for source in pair
        )
        rules = Allowances(
            (pair[0].label, pair[1].label),
            LEVEL_SHARE * alpha / len(pairs),
            arguments.tolerance or 0,
            # Another mix of contexts moves rates too.
            leeway=PLAINLY if arguments.strata or arguments.given else 1,
            units=_units(arguments, pair),
        )
        # Every column of a file may be ignored, and it still has rows.
        failed = checks.failures(a, b or pair[1].table, keys - chosen.ignore, rules)
        one_file = not arguments.split and os.path.samefile(pair[0].path, pair[1].path)
        yield from (f for f in failed if not (one_file and f.check == checks.RESENT))


def _units(arguments: Namespace, pair: tuple[Source, Source]) -> list[np.ndarray]:
    """Each row's unit (its group, or its block of time), if rows are not independent."""
    if arguments.ordered:
        sizes = [row_count(source.table) for source in pair]
        return [np.arange(size) // math.isqrt(min(sizes) + 1) for size in sizes]
    key = fold(arguments.groups or "")
    columns = (s.table[name] for s in pair for name in s.table if key and fold(name) == key)
    codes = [read_cells(values).as_text().codes for values in columns]
    # A row with a blank there is a unit of its own.
    return [np.where(c < 0, -1 - np.arange(len(c)), c) for c in codes] if len(codes) == 2 else []


def left_to_test(
    arguments: Namespace, sources: list[Source], notes: list[str], failed: list[Failure]
) -> Compared | None:
    """What is left to test in tables that may have failed, or None. `notes` gains what was done.

    Copies, and labels that only their fault makes look like values, would give false findings.
    """
    if not row_count(sources[1].table):
        return None
    reference = sources[0].table
    for check in {failure.check for failure in failed} & {checks.COPIES, checks.RELABELLED}:
        ignored = inputs.chosen(arguments, reference, sources[1].table).ignore
        keys = {*map(fold, checks.copied_columns(reference, check))} - ignored
        firsts = (earlier_copies(fingerprints(source.table, keys)) == 0 for source in sources)
        sources = [
            source._replace(table=select_rows(source.table, kept), rows=source.rows[kept])
            for source, kept in zip(sources, firsts, strict=True)
        ]
        notes.append("The test takes equal rows once, in each table.")
    broken = {failure.column for failure in failed if failure.check != "schema"}
    kinds = {name: kind_of(name, reference[name]) for name in reference if name in broken}
    reasons = {name: kind.reason for name, kind in kinds.items() if kind.reason}
    try:
        return inputs.encoded(arguments, sources, notes, spared=reasons)
    except ValueError as error:
        if not failed:
            raise
        notes.append(f"Not tested. {error}")
        return None
