"""Spreads independent pieces of work over a process for each CPU.

Each is a fresh interpreter. Forking is unsafe beside TVM's threads, and `multiprocessing` would run a
caller's script again unless that guards its top level.
"""

import gc
import os
import pickle
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from subprocess import DEVNULL, PIPE, Popen
from tempfile import TemporaryFile
from typing import IO, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

RARE_COLLECTIONS = 3_000_000  # objects apart: TVM and the kernels make many, and little garbage
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve; _serve()"


@contextmanager
def spread(
    work: Callable[[Task], Result], tasks: Sequence[Task], most: int, kind: Callable[[Task], Hashable]
) -> Iterator[Iterator[Result]]:
    """Yields the results in order, from at most `most` processes. Tasks of one `kind` are kept together.

    This process is the first of them. It also does what another fails at, and so raises the error itself.
    """
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    count, kinds = max(min(most, cpus, len(tasks)), 1), list(map(kind, tasks))
    together = sorted(range(len(tasks)), key=lambda index: kinds.index(kinds[index]))
    with ExitStack() as processes:
        sources: dict[int, IO[bytes]] = {}
        for number in range(1, count):
            share = sorted(
                each for place, each in enumerate(together) if place * count // len(tasks) == number
            )
            with suppress(Exception):  # it cannot start, or the work cannot be pickled
                sources |= dict.fromkeys(share, _started(processes, work, [tasks[each] for each in share]))

        def result(index: int) -> Result:
            with suppress(KeyError, EOFError, pickle.UnpicklingError):
                return pickle.load(sources[index])
            return work(tasks[index])

        yield map(result, range(len(tasks)))


def _started(processes: ExitStack, work: Callable[[Task], Result], tasks: list[Task]) -> IO[bytes]:
    with TemporaryFile() as orders:  # a pipe would make us wait until the process has started
        pickle.dump((work, tasks), orders)
        orders.seek(0)
        command = [sys.executable, "-c", _START, *map(str, sys.path)]
        process = processes.enter_context(Popen(command, stdin=orders, stdout=PIPE, stderr=DEVNULL))
    processes.callback(process.kill)
    assert process.stdout
    return process.stdout


def _serve() -> None:
    gc.set_threshold(RARE_COLLECTIONS)
    results, sys.stdout = sys.stdout.buffer, sys.stderr
    work, tasks = pickle.load(sys.stdin.buffer)
    for task in tasks:
        pickle.dump(work(task), results)
        results.flush()
