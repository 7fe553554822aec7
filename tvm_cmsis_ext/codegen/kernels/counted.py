"""Loops of a fixed number of steps, partly unrolled, in Thumb-2 and Helium."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, unroll
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import LR, Address, Register
from tvm_cmsis_ext.machine.listing import Times


def counted(code: Routine, stem: str, times: int, counter: Register = LR) -> AbstractContextManager[None]:
    """On Helium a loop that counts in lr is a hardware loop."""
    code.load_constant(counter, times)
    if code.isa is Isa.HELIUM and counter == LR:
        return code.hardware_loop(stem, LR, times=times)
    return code.countdown(stem, counter, times=times)


@contextmanager
def loop_until(
    code: Routine,
    pointer: Register,
    distance: int,
    end: Address,
    stem: str,
    times: Times,
    borrowed: str = "r4",
) -> Iterator[None]:
    """A loop with no counter: it ends when its body has moved `pointer` by `distance`."""
    if times == 1:
        yield
        return
    code.add_constant(limit := code.register("end", borrowed), pointer, distance)
    code.emit("str", limit, end)
    with code.repeated(times):
        top = code.place(code.new_label(stem))
        yield
        code.ldr(limit, end)
        code.cmp(pointer, limit)
        code.bne(top)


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
