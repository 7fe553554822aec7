"""Loops of a fixed number of steps, partly unrolled, in Thumb-2 and Helium."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

from tvm_cmsis_ext.codegen.cursor import unroll
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import LR, Register


def counted(code: Routine, stem: str, times: int, counter: Register = LR) -> AbstractContextManager[None]:
    """On Helium a loop that counts in lr is a hardware loop."""
    code.load_constant(counter, times)
    if code.isa is Isa.HELIUM and counter == LR:
        return code.hardware_loop(stem, LR, times=times)
    return code.countdown(stem, counter, times=times)


def unrolled(code: Routine, stem: str, count: int, limit: int, counter: Register = LR) -> Iterator[range]:
    """Yields the steps to emit of a partly unrolled loop, whose steps move their own pointers."""
    return unroll(count, limit, lambda times, _: counted(code, stem, times, counter))
