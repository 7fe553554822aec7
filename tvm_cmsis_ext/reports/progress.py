"""One line on a terminal that says what is being done, and for how long."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

_CLEAR_LINE = "\r\x1b[K"
_SECONDS_BETWEEN_UPDATES = 0.25


def print_above(file: TextIO, text: str) -> None:
    """Prints part of a result at once, while the line may still be showing."""
    if sys.stderr.isatty():
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
    print(text, file=file, flush=True)


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Yields the function that names the current stage. Shows nothing unless stderr is a terminal."""
    stages, done, started = ["Loading TVM"], threading.Event(), time.monotonic()

    def show() -> None:
        while not done.wait(_SECONDS_BETWEEN_UPDATES):
            print(
                f"{_CLEAR_LINE}{stages[-1]}... {time.monotonic() - started:.0f} s",
                end="",
                file=sys.stderr,
                flush=True,
            )
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=show if sys.stderr.isatty() else None, daemon=True)
    ticker.start()
    try:
        yield stages.append
    finally:
        done.set()
        ticker.join()
