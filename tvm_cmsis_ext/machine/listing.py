"""The lines of a routine: instructions, labels and comments, and marks that no listing shows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from tvm_cmsis_ext.machine.core import Core
from tvm_cmsis_ext.machine.effects import Effects, effects_of
from tvm_cmsis_ext.machine.instruction import Instruction
from tvm_cmsis_ext.machine.scheduler import Limit, order_for

Times = float | str  # how often: a number, or the name of a count that a call gives


@dataclass(frozen=True)
class Repeat:
    """What follows, up to its `Mark.REPEAT_END`, runs `times` times."""

    times: Times


class Mark(Enum):
    REPEAT_END = auto()
    REORDER = auto()
    REORDER_END = auto()


Line = Instruction | str | Repeat | Mark
_MOST_MARKS = 5  # lines from the end of one block to the first instruction of the next


class Block(NamedTuple):
    """Instructions that run one after another. Only the last may branch."""

    instructions: Sequence[Instruction]
    effects: tuple[Effects, ...]


def scheduled(
    lines: Sequence[Line], core: Core, limits_of: Callable[[int, int], tuple[Limit, ...]] = lambda *_: ()
) -> Iterator[Block | Line]:
    """Gathers instructions into blocks, and orders the reorderable ones for `core`.

    Nothing crosses a label, a branch or a predicate. `limits_of` takes a block's start and stop.
    """
    instructions: list[Instruction] = []
    effects: list[Effects] = []
    depth = predicated = 0

    def gathered(index: int) -> Iterator[Block]:
        if instructions:
            block = Block(instructions.copy(), tuple(effects))
            if depth:
                limits = limits_of(index - len(instructions), index)
                block = _in_order(block, core, lines[index : index + _MOST_MARKS], limits)
            yield block
            instructions.clear()
            effects.clear()

    for index, line in enumerate(lines):
        if isinstance(line, Instruction):
            each = effects_of(line)
            if predicated or each.is_barrier:
                predicated = each.governs or max(predicated - 1, 0)
                yield from gathered(index)
                yield Block([line], (each,))
            else:
                instructions.append(line)
                effects.append(each)
        elif depth and isinstance(line, str) and not line.endswith(":"):
            yield line  # a comment goes ahead of its block
        else:
            yield from gathered(index)
            if line is Mark.REORDER or line is Mark.REORDER_END:
                depth += 1 if line is Mark.REORDER else -1
            else:
                yield line
    yield from gathered(len(lines))


def spelled(body: Iterable[Block | Line]) -> Iterator[str]:
    for part in body:
        if isinstance(part, Block):
            yield from map(str, part.instructions)
        elif isinstance(part, str):
            yield part


def _in_order(block: Block, core: Core, later: Sequence[Line], limits: tuple[Limit, ...]) -> Block:
    following = next((effects_of(line) for line in later if isinstance(line, Instruction)), None)
    lead_out = () if not following or following.is_barrier else (following,)
    order = order_for(block.effects, core, lead_out, limits)
    return Block(
        [block.instructions[index] for index in order], tuple([block.effects[index] for index in order])
    )
