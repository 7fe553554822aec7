"""Runs a command line, and turns whatever goes wrong into one message and an exit status."""

import gc
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from functools import partial
from typing import NoReturn

from tvm_cmsis_ext import installed
from tvm_cmsis_ext.cli.arguments import UsageError, parser
from tvm_cmsis_ext.codegen.workers import RARE_COLLECTIONS
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.reports.progress import print_above, progress_line

FAILED, MISUSED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        arguments = parser().parse_args(words)
        arguments.print_now = partial(print_above, sys.stderr if arguments.json else sys.stdout)
        imports = nullcontext() if arguments.model.suffix.lower() == ".pt2" else installed.without_torch()
        with imports, progress_line() as progress, redirect_stdout(sys.stderr):  # stdout is for the result
            from tvm_cmsis_ext.cli import commands

            arguments.progress = progress
            outcome = getattr(commands, arguments.command)(arguments)
    except BrokenPipeError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        if "--traceback" in words:
            raise
        message, status = _explain(error)
        print(f"tvm-cmsis: error: {message}", file=sys.stderr)
        if "--json" in words:
            print(json.dumps({"error": message}))
        return status
    print(json.dumps(outcome.facts) if arguments.json else outcome.text)
    return 0 if outcome.succeeded else FAILED


def console() -> NoReturn:
    """`main` as a whole process, which can skip work that only a longer life would repay."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TVM_DEVICE_BACKEND_AUTOLOAD", "0")  # the GPU back ends are slow to load
    gc.set_threshold(RARE_COLLECTIONS)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that QEMU and temporary files go too
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = main()
        sys.stdout.flush()
    except BrokenPipeError:
        status = PIPE_CLOSED
    os._exit(status)  # tearing TVM down is slow


def _explain(error: BaseException) -> tuple[str, int]:
    if isinstance(error, Error):
        return str(error), MISUSED if isinstance(error, UsageError) else FAILED
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", INTERRUPTED
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror, FAILED
    if isinstance(error, MemoryError):
        return "out of memory", FAILED
    last_line = str(error).strip().splitlines()[-1:]
    detail = ": ".join([type(error).__name__, *last_line])
    return f"a fault in the compiler ({detail}); --traceback shows where", FAILED
