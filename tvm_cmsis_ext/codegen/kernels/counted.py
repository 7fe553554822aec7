"""Loops of a fixed number of steps, partly unrolled, in Thumb-2 and Helium."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, unroll
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import LR, Register


def counted(code: Routine, stem: str, times: int, counter: Register = LR) -> AbstractContextManager[None]:
    """On Helium a loop that counts in lr is a hardware loop."""
    code.load_constant(counter, times)
    if code.isa is Isa.HELIUM and counter == LR:
        return code.hardware_loop(stem, LR, times=times)
    return code.countdown(stem, counter, times=times)


def unrolled(
    code: Routine,
    stem: str,
    count: int,
    limit: int,
    counter: Register = LR,
    moves: Mapping[Cursor, int] | None = None,
) -> Iterator[range]:
    """Yields the steps to emit of a partly unrolled loop. Each step moves its pointers, or makes `moves`."""

    @contextmanager
    def loop(times: int, body: int) -> Iterator[None]:
        distances = {cursor: move * body for cursor, move in (moves or {}).items()}
        with counted(code, stem, times, counter), advancing(distances, times):
            yield

    return unroll(count, limit, loop)
