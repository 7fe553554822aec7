"""Finds out, in a copy of this process, whether TFLM would abort. It checks much of a file by assertions."""

import faulthandler
import os
import signal
from collections.abc import Callable

from tvm_cmsis_ext.errors import Error


def rehearse(run: Callable[[], object]) -> None:
    """Raises an `Error` if `run` would end the process. Any other outcome is left to the real run."""
    import resource  # not every system has it

    if not (child := os.fork()):
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            run()
        finally:
            os._exit(0)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise Error(
            f"cannot check this model: TensorFlow Lite Micro's interpreter crashes on it ({cause}). It does "
            "that when an operator's scales are out of its range, as in an ADD of a constant with scale 0, "
            "or when an index or a divisor is invalid; valid samples can be given with --input"
        )
