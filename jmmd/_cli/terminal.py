"""Output that is safe on a terminal, and progress while work runs."""

import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import TextIO, TypeVar

from jmmd._text import printable

T = TypeVar("T")
CLEAR_LINE = "\r\x1b[K"


def say(*lines: str, file: TextIO | None = None) -> None:
    """Print lines, with control characters and letters that the stream lacks spelled out."""
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=file)
    file.flush()


def with_progress(label: str, work: Callable[[], T]) -> T:
    """Run `work` on another thread, which leaves this one free for the clock and for Ctrl-C."""
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    start, shown = time.monotonic(), sys.stderr.isatty()
    try:
        while not futures.wait([outcome], timeout=0.25).done:
            if shown:
                line = f"\r{printable(label):.68} ({time.monotonic() - start:.0f} s)"
                print(line, end="", file=sys.stderr, flush=True)
    finally:
        if shown:
            print(CLEAR_LINE, end="", file=sys.stderr, flush=True)
    return outcome.result()
