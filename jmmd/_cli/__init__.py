"""The command line's arguments and exit statuses. JAX is imported only once they are parsed."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence

import jmmd
from jmmd import _native
from jmmd._cli.terminal import CLEAR_LINE, say


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0, with 1 for drift if asked to, with 2 for an error, or with 130 on Ctrl-C."""
    arguments = _parser().parse_args(argv)
    try:
        with _leaving_on_ctrl_c():
            from jmmd._cli import commands

            return commands.run(arguments)
    except BrokenPipeError:
        os._exit(128 + 13)  # as a shell reports an end by SIGPIPE
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        say(f"jmmd: {error}", file=sys.stderr)
        return 2
    except Exception as error:  # Python's own status would be 1, which means drift
        say(f"jmmd: unexpected {type(error).__name__}: {error}", file=sys.stderr)
        return 2


@contextlib.contextmanager
def _leaving_on_ctrl_c() -> Iterator[None]:
    """Exit at once: imports can swallow a KeyboardInterrupt, and a normal exit waits for JAX."""

    def leave(*_: object) -> None:
        os.write(2, f"{CLEAR_LINE if os.isatty(2) else ''}jmmd: interrupted\n".encode())
        os._exit(130)

    previous = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous if previous == signal.SIG_IGN else leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        try:
            print(f"jmmd {jmmd.__version__} ({_native.description()})")
        except ValueError as error:
            parser.error(str(error))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jmmd",
        description="Do two samples come from one distribution, and how far apart are they?",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and back end")
    # Shared code reads these options, which not every command has.
    parser.set_defaults(split=None, groups=None, ordered=None, strata=None, given=None, period=None)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text)

    test = command("test", "Say whether two tables differ, how much, and where.")
    tune = command("tune", "Learn an RBF bandwidth, and report the MMD and a p-value there.")
    evaluate = command("evaluate", "Rank files of embeddings by their distance from a reference.")
    monitor = command("monitor", "Watch files, as they arrive, for a change from a reference.")
    demo = command("demo", "Show a learned bandwidth finding what the median bandwidth misses.")
    for subparser in (test, tune):
        subparser.add_argument(
            "a", metavar="A", help="a CSV, TSV, Parquet, .jsonl, .xlsx or .npy file"
        )
        subparser.add_argument("b", metavar="B", nargs="?", help="the file to compare it with")
        subparser.add_argument(
            "--split", metavar="COLUMN", help="compare A's rows by a column's values"
        )
        rows = subparser.add_argument_group("rows that are not independent")
        units = rows.add_mutually_exclusive_group()
        units.add_argument("--groups", metavar="COLUMN", help="rows with one value are one subject")
        units.add_argument("--ordered", action="store_true", help="the rows are a time series")
    test.add_argument("--strata", metavar="COLUMN", help="compare within each of its values")
    text = "allow for these: compare rows with like numbers or categories there"
    test.add_argument("--given", nargs="+", action="extend", metavar="COLUMN", help=text)
    for subparser in (test, tune, monitor):
        for flag, text in (("--columns", "use only these"), ("--ignore", "leave these out")):
            subparser.add_argument(flag, nargs="+", action="extend", metavar="NAME", help=text)
    for subparser in (test, tune, demo):
        subparser.add_argument("--seed", type=_seed, default=0, metavar="N", help="default: 0")
    test.add_argument("--alpha", type=float, default=0.05, help="the level (default: 0.05)")
    test.add_argument("--permutations", type=int, default=1999, metavar="N", help="default: 1999")
    test.add_argument(
        "--fail-on-drift", action="store_true", help="exit with 1 if they differ, or a check fails"
    )
    test.add_argument("--rows", metavar="FILE", help="save the most changed rows as .csv")
    for subparser in (test, monitor):
        text = "drift is more than this share of rows"
        subparser.add_argument("--tolerance", type=_share, metavar="SHARE", help=text)
        subparser.add_argument("--report", metavar="FILE", help="save the report as one .html page")
    tune.add_argument(
        "--standardize", action="store_true", help="scale columns over all rows first"
    )
    tune.add_argument("--ard", action="store_true", help="learn a sigma for each column; rank them")
    evaluate.add_argument("reference", metavar="REFERENCE", help="a file with one embedding a row")
    evaluate.add_argument("candidates", metavar="CANDIDATE", nargs="+", help="the files to rank")
    monitor.add_argument("reference", metavar="REFERENCE", help="a table from before any change")
    text = "new tables, the oldest first; with none, REFERENCE's first --period is the reference"
    # With nargs="*", argparse would refuse files that follow an option.
    monitor.add_argument("files", metavar="FILE", nargs="+", help=text).required = False
    monitor.add_argument("--period", metavar="COLUMN", help="cut files by this column's dates")
    monitor.add_argument("--every", choices=["day", "week", "month"], help="default: month")
    monitor.add_argument("--state", required=True, metavar="FILE", help="kept from run to run")
    monitor.add_argument("--false-alarm-rows", type=int, metavar="N", help="default: 100000")
    monitor.add_argument("--seed", type=_seed, metavar="N", help="default: 0")
    monitor.add_argument("--reset", action="store_true", help="end an alarm, and watch afresh")
    monitor.add_argument("--fail-on-drift", action="store_true", help="exit with 1 in an alarm")
    for subparser in (test, evaluate, monitor):
        subparser.add_argument("--plot", metavar="FILE", help="save a picture: .png, .svg or .pdf")
    for subparser in (test, tune, evaluate, monitor):
        subparser.add_argument("--json", action="store_true", help="print JSON")
        files = subparser.add_argument_group("files, where their layout is ambiguous")
        files.add_argument(
            "--header", action=argparse.BooleanOptionalAction, help="names come first"
        )
        files.add_argument("--delimiter", metavar="CHAR", help="one character, or 'tab'")
        files.add_argument("--decimal", metavar="MARK", help="'.' or ','")
        files.add_argument("--encoding", metavar="NAME", help="default: utf-8")
        files.add_argument("--skip", type=int, metavar="N", help="lines to pass over first")
        files.add_argument("--sheet", metavar="NAME", help="of each workbook: a name, or a number")
    return parser


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 <= share < 1:
            return share
    raise argparse.ArgumentTypeError("give a share from 0 to below 1, such as 0.05 or 5%")


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**32):
        raise argparse.ArgumentTypeError("give a whole number from 0 to 4294967295")
    return int(text)
