"""Software pipelining: a loop is turned so that the end of one turn and the start of the next are one block.

The scheduler can then fill the stalls of each with the other. The instructions run in the order that they
would in a plain loop, so nothing is computed or read that is not needed.

    start; middle; end; start; middle; end   becomes   start; [ end + start; -> middle ]; end
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse
from typing import NamedTuple

from tvm_cmsis_ext.machine.assembly import LONGEST_HARDWARE_LOOP, Routine
from tvm_cmsis_ext.machine.core import Core
from tvm_cmsis_ext.machine.effects import effects_of
from tvm_cmsis_ext.machine.instruction import LR, Instruction, Register
from tvm_cmsis_ext.machine.listing import Block, Line, Mark, scheduled
from tvm_cmsis_ext.machine.pipeline import Pipeline


class Turn(NamedTuple):
    start: Sequence[Line]
    middle: Sequence[Line]
    end: Sequence[Line]

    @property
    def fits_hardware_loop(self) -> bool:
        return len(self.start) + len(self.middle) + len(self.end) < LONGEST_HARDWARE_LOOP


@contextmanager
def aside(code: Routine) -> Iterator[list[Line]]:
    """Takes what is emitted inside it out of the routine, into the list that it yields."""
    lines: list[Line] = []
    first = len(code.lines)
    yield lines
    lines += code.lines[first:]
    del code.lines[first:]


def best_turn(lines: Sequence[Line], cuts: Iterable[int], core: Core) -> Turn:
    """Straight-line code, parted into a start and an end at whichever of `cuts` makes the fastest loop."""

    def cycles(cut: int) -> int:
        turned = scheduled([Mark.REORDER, *lines[cut:], *lines[:cut], Mark.REORDER_END], core)
        body = [each for block in turned if isinstance(block, Block) for each in block.effects]
        pipeline = Pipeline(core)
        pipeline.run(body)
        return pipeline.run(body)

    def is_predicated(cut: int) -> bool:
        return isinstance(before := lines[cut - 1], Instruction) and effects_of(before).governs > 0

    cut = min(filterfalse(is_predicated, cuts), key=cycles)
    return Turn(lines[:cut], [], lines[cut:])


def overlap_counts(name: str, times: float) -> dict[str, float]:
    """The counts that the estimate of an overlapped loop needs, if it runs `times` times."""
    return {name: times, f"{name}_entered": min(times, 1), f"{name}_repeated": max(times - 1, 0)}


def overlapped_turns(
    code: Routine, stem: str, times: int | None, turn: Turn, close: Callable[[str], None]
) -> None:
    """One turn or more, but for the start of the first and the end of the last.

    `close` emits the branch back to the label that it is given. Without `times`, the count is named `stem`.
    """
    code.b(entry := code.new_label(f"{stem}_entry"))
    with code.repeated(times - 1 if times else f"{stem}_repeated"):
        top = code.place(code.new_label(stem))
        code.lines += [*turn.end, *turn.start]
    with code.repeated(times or stem):
        code.place(entry)
        code.lines += turn.middle
        close(top)


def overlapped_loop(code: Routine, stem: str, turn: Turn, close: Callable[[str], None]) -> None:
    """One turn or more, as often as `overlap_counts(stem, ...)` says."""
    with code.repeated(f"{stem}_entered"):
        code.lines += turn.start
    overlapped_turns(code, stem, None, turn, close)
    with code.repeated(f"{stem}_entered"):
        code.lines += turn.end


def repeated_turns(code: Routine, name: str, count: Register, turn: Turn) -> list[Line]:
    """What runs between the start of the first turn and the end of the last, if `count` more follow."""
    with aside(code) as loop, code.hardware_loop(name, count, may_be_zero=True, times=name):
        code.lines += [*turn.end, *turn.start]
    return loop


def overlapped_hardware_turns(code: Routine, stem: str, count: Register, turn: Turn) -> None:
    """`overlapped_turns` for `count` turns, with a loop of Armv8.1-M if that can span them. It takes lr."""
    if not turn.middle:
        code.sub(LR, count, 1)
        code.lines += repeated_turns(code, f"{stem}_repeated", LR, turn)
        return

    def close(top: str) -> None:
        if turn.fits_hardware_loop:
            code.le(LR, top)
        else:
            code.subs(LR, LR, 1)
            code.bne(top)

    code.emit("dls" if turn.fits_hardware_loop else "mov", LR, count)
    overlapped_turns(code, stem, None, turn, close)
