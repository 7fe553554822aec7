"""The register allocator: code on virtual registers is scheduled first, and given machine registers after.

A fixed choice of registers ties a schedule down, as a load must wait for the last use of its register.
Here an instruction may go early whenever there is a register to spare until its result has been used.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, partial
from itertools import accumulate, count
from typing import Any, NamedTuple

from tvm_cmsis_ext.machine.assembly import CORE_REGISTERS, Routine
from tvm_cmsis_ext.machine.core import Core
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.effects import Effects, effects_of
from tvm_cmsis_ext.machine.instruction import Address, Instruction, Operand, Past, Register
from tvm_cmsis_ext.machine.listing import Block, Line, Mark, Repeat, scheduled
from tvm_cmsis_ext.machine.opcodes import Kind

_FIRST_CARRIER = 10**6  # the number of a register that stands in for one in the frame
_SINGLES = 32  # the float unit's registers, of which four make a vector


class Family(str, Enum):
    """Where a virtual register may live. Its name is this letter, `%` and a number, as in q%7."""

    CORE = "r"
    LOW = "l"
    HIGH = "h"
    EVEN = "e"
    ODD = "o"
    ARGUMENT = "a"  # it arrives in the core register of its own number
    SINGLE = "s"
    VECTOR = "q"

    @staticmethod
    def of(register: Register) -> "Family":
        return Family(register.machine[0])

    @property
    def is_core(self) -> bool:
        return self not in (Family.SINGLE, Family.VECTOR)


class OutOfRegisters(Exception):
    def __init__(self, family: Family, line: int) -> None:
        self.family, self.line = family, line


def part_of(whole: Register, index: int) -> Register:
    """A lane of a virtual vector, or one of several consecutive singles, as a register of the FPU.

    The scheduler does not know that a lane and its vector overlap, so they need separate blocks.
    """
    return Register(f"s{whole.machine[1:]}.{index}", whole.name)


class Draft(Routine):
    """A routine that may use virtual registers. Each lives from its first mention to its last, and to the
    end of any loop that it enters. Machine registers that it names must be kept from the allocator.
    """

    def __init__(self, isa: Isa, stem: str = "draft", parameters: Sequence[str] = (), summary: str = ""):
        super().__init__(stem, isa, parameters, summary)
        self._virtuals = 3

    def virtual(self, name: str, family: Family = Family.CORE) -> Register:
        self._virtuals += 1
        return Register(f"{family.value}%{self._virtuals}", name)

    @property
    def instructions(self) -> list[Instruction]:
        return [line for line in self.lines if isinstance(line, Instruction)]

    @property
    def pressure(self) -> int:
        """The fewest core registers that straight-line code needs."""
        size = len(self.lines)
        return _RegisterFile.of(list(_lives(self.lines).values()), 0, size, 0).peak(0, range(size))

    def scheduled(self, room: int, core: Core) -> list[Line]:
        """Straight-line code in the best order found for `room` registers, which is `pressure` or more."""
        lines = [Mark.REORDER, *self.lines, Mark.REORDER_END]
        return _ordered(lines, _lives(lines), room, core)

    def allocate(self, machines: Sequence[str], core: Core) -> None:
        """Makes it a plain routine on the float unit's registers and the core's `machines`, best first."""
        lines = _coalesced(self.lines)
        homes = _homes(lives := _lives(lines), machines)
        with suppress(OutOfRegisters):  # there are enough, but an even one or a list may find no place
            ordered = _ordered(lines, lives, len(machines), core)
            lines, homes = ordered, _homes(_lives(ordered), machines)
        self.lines = list(_housed(self, lines, homes))


class SpillingDraft(Draft):
    """Its `framed` core registers live in the stack frame. Drafting it again must number them alike."""

    def __init__(self, isa: Isa, stem: str, parameters: Sequence[str], summary: str, framed: Iterable[str]):
        super().__init__(isa, stem, parameters, summary)
        self._slots: dict[str, Address] = {machine: self.slot() for machine in sorted(framed)}
        self._carriers = count(_FIRST_CARRIER)
        for argument in (Register(each, "argument") for each in self._slots if each[0] == Family.ARGUMENT):
            super().emit("str", argument, self._slots[argument])

    def emit(self, mnemonic: str, *operands: Operand) -> None:
        if not self._slots:
            return super().emit(mnemonic, *operands)
        if mnemonic == "mov" and operands[0][0] == Family.LOW and operands[1] in self._slots:  # type: ignore[index]
            return self.emit("ldr", operands[0], self._slots[operands[1]])
        effects = effects_of(Instruction(mnemonic, operands))
        framed = (name for name in dict.fromkeys(effects.reads + effects.writes) if name in self._slots)
        carriers = {name: Register(f"{Family.LOW.value}%{next(self._carriers)}", "t") for name in framed}
        for name in filter(effects.reads.__contains__, carriers):
            super().emit("ldr", carriers[name], self._slots[name])
        super().emit(mnemonic, *_substituted(operands, lambda each: carriers.get(each, each)))
        for name in filter(effects.writes.__contains__, carriers):
            super().emit("str", carriers[name], self._slots[name])

    def least_used(self, machines: Sequence[str]) -> str:
        """The register to frame next: one that only waits, where `machines` are too few."""
        lives, costs = _lives(self.lines), {}
        depths = list(accumulate(isinstance(line, Repeat) - (line is Mark.REPEAT_END) for line in self.lines))
        try:
            _homes(lives, machines)
        except OutOfRegisters as shortage:
            is_high, line = shortage.family is Family.HIGH, shortage.line
            costs = {
                f"{life.family.value}%{number}": (sum(8 ** depths[each] for each in life.lingers), -life.last)
                for number, life in lives.items()
                if number < _FIRST_CARRIER and (life.family is Family.HIGH) == is_high
                if life.first <= line < life.last and (is_high or line not in life.lingers)
            }
        if not (others := sorted(costs.keys() - self._slots.keys())):
            raise OutOfRegisters(Family.LOW, 0)
        return min(others, key=costs.__getitem__)


def emit_allocated(code: Routine, block: Sequence[Line], machines: Sequence[str]) -> None:
    """Emits `block`, with each of its virtual registers in one of `machines`."""
    code.lines += _housed(code, block, _homes(_lives(block), machines))


@dataclass(slots=True)
class _Life:
    family: Family
    first: int  # line
    last: int = 0
    width: int = 1
    lingers: dict[int, bool] = field(default_factory=dict)  # by line: no result there can take its place

    @property
    def span(self) -> int:
        """Two bits for each line: one while it reads, and one while it writes."""
        return (2 << 2 * self.last + self.lingers.get(self.last, True)) - (1 << max(2 * self.first + 1, 0))


@cache
def _parsed(machine: str) -> tuple[Family, int, int | None]:
    """The family, number and part of a virtual register."""
    number, _, part = machine[2:].partition(".")
    return Family(machine[0]), int(number), int(part) if part else None


@cache
def _mentions(effects: Effects) -> list[tuple[Family, int, int, bool]]:
    """The family, number and width of each virtual register, and whether it lingers."""
    mentions: dict[int, tuple[Family, int, int, bool]] = {}
    for name in (name for name in effects.reads + effects.writes if "%" in name):
        family, number, part = _parsed(name)
        width = 4 if family is Family.VECTOR else 1 + (part or 0)
        lingers = name in effects.writes or effects.kind is Kind.GATHER  # which must spare its offsets
        other, _, other_width, other_lingers = mentions.get(number, (family, number, width, lingers))
        family = family if family is Family.VECTOR else other
        mentions[number] = family, number, max(width, other_width), lingers or other_lingers
    return list(mentions.values())


def _lives(lines: Sequence[Line]) -> dict[int, _Life]:
    lives, labels = dict[int, _Life](), dict[Any, int]()
    for index, line in enumerate(lines):
        if isinstance(line, str):
            labels[line.removesuffix(":")] = index
        elif isinstance(line, Instruction):
            for family, number, width, lingers in _mentions(effects := effects_of(line)):
                if not (life := lives.get(number)):
                    life = lives[number] = _Life(family, -1 if family is Family.ARGUMENT else index)
                if width > 1:  # a vector or a list, of which an earlier line may have named a part
                    life.family = family if family is Family.VECTOR else life.family
                    life.width = max(life.width, width)
                life.last, life.lingers[index] = index, lingers
            if effects.is_barrier and line.operands and (top := labels.get(line.operands[-1])) is not None:
                for life in lives.values():
                    life.last = index if life.first < top < life.last else life.last
    return lives


def _substituted(part: Any, new: Callable[[Register], Register]) -> Any:
    """A line or an operand, with `new` of each virtual register."""
    if isinstance(part, Register):
        return new(part) if "%" in part else part
    if isinstance(part, tuple):  # an instruction, its operands, an address or a list
        return tuple.__new__(type(part), [_substituted(each, new) for each in part])
    return Past(_substituted(part.base, new)) if isinstance(part, Past) else part


def _coalesced(lines: Sequence[Line]) -> list[Line]:
    """Drops each move out of a register that dies there: the two become one."""
    lives, merged, kept = _lives(lines), dict[int, Register](), list[Line]()

    def merger(register: Register) -> Register:
        _, number, part = _parsed(register.machine)
        whole = merger(merged[number]) if number in merged else None
        return register if whole is None else whole if part is None else part_of(whole, part)

    for index, line in enumerate(lines):
        is_move = isinstance(line, Instruction) and line.mnemonic in ("mov", "vmov", "vmov.f32")
        if is_move and all("%" in getattr(each, "machine", "") for each in line.operands):  # type: ignore[union-attr]
            target, source = map(merger, line.operands)  # type: ignore[union-attr, arg-type]
            (family, new, part), (old_family, old, old_part) = (
                _parsed(target.machine),
                _parsed(source.machine),
            )
            suits = family is old_family or (old_family.is_core and family is Family.CORE)
            suits |= old_family is Family.ARGUMENT and family is Family.LOW
            if suits and old_part is None and lives[old].last == index:
                if part is not None:  # of a list that is being filled
                    merged[old] = target
                    continue
                if lives[new].first == index:
                    merged[new], lives[old].last = source, lives[new].last
                    continue
        kept.append(line)
    return [_substituted(line, merger) for line in kept] if merged else kept


def _homes(lives: dict[int, _Life], machines: Sequence[str]) -> dict[int, int]:
    """The number of each virtual register's first machine register. The choosiest choose first."""
    core = [CORE_REGISTERS.index(machine) for machine in machines]
    choices = {
        Family.CORE: core,
        Family.LOW: [number for number in core if number < 8],
        Family.HIGH: [number for number in core if number >= 8],
        Family.EVEN: [number for number in core if number % 2 == 0],
        Family.ODD: [number for number in core if number % 2],
        Family.VECTOR: range(0, _SINGLES, 4),
    }
    homes, busy = {}, {True: [0] * len(CORE_REGISTERS), False: [0] * _SINGLES}
    options = {
        number: [number]
        if life.family is Family.ARGUMENT
        else choices.get(life.family, range(_SINGLES + 1 - life.width))
        for number, life in lives.items()
    }
    for number in sorted(lives, key=lambda number: len(options[number])):
        life = lives[number]
        span, taken = life.span, busy[life.family.is_core]
        for home in options[number]:
            if not any(each & span for each in taken[home : home + life.width]):
                break
        else:
            raise OutOfRegisters(life.family, life.first)
        homes[number] = home
        taken[home : home + life.width] = (each | span for each in taken[home : home + life.width])
    return homes


def _housed(code: Routine, lines: Iterable[Line], homes: dict[int, int]) -> Iterator[Line]:
    @cache
    def housed(virtual: str, name: str) -> Register:
        family, number, part = _parsed(virtual)
        home = homes[number] + (part or 0)
        machine = (
            CORE_REGISTERS[home]
            if family.is_core
            else f"q{home // 4}"
            if family is Family.VECTOR
            else f"s{home}"
        )
        return code.register(name, machine)

    return (_substituted(line, lambda each: housed(each.machine, each.name)) for line in lines)


class _RegisterFile(NamedTuple):
    """The core's or the float unit's registers, during one block of instructions.

    A set of instructions is a mask. It has one more bit for all before the block, and one for all after.
    """

    size: int
    values: tuple[tuple[int, int], ...]  # the instructions that mention each, and its width
    mentions: tuple[tuple[tuple[int, int, bool], ...], ...]  # the same by instruction, and if it lingers

    @classmethod
    def of(cls, lives: Sequence[_Life], start: int, stop: int, size: int) -> "_RegisterFile":
        values = []
        mentions: list[list[tuple[int, int, bool]]] = [[] for _ in range(start, stop)]
        for life in lives:
            if life.first < stop and life.last >= start:
                lines = [line for line in life.lingers if start <= line < stop]
                mask = (life.first < start) + 2 * (life.last >= stop) << stop - start
                for line in lines:
                    mask |= 1 << line - start
                for line in lines:
                    mentions[line - start].append((mask, life.width, life.lingers[line]))
                values.append((mask, life.width))
        return cls(size, tuple(values), tuple(map(tuple, mentions)))

    def peak(self, done: int, coming: Iterable[int]) -> int:
        """The most registers in use, if these instructions follow those that are done."""
        done |= 1 << len(self.mentions)
        live = most = sum([width for mask, width in self.values if 0 < mask & done < mask])
        for index in coming:
            before, done, lingering = done, done | 1 << index, 0
            for mask, width, lingers in self.mentions[index]:
                if not mask & before:
                    live += width
                if mask & done == mask:
                    live, lingering = live - width, lingering + width * lingers
            if live + lingering > most:
                most = live + lingering
        return most

    def admits(self, done: int, index: int) -> bool:
        """Whether an instruction can go next, and leave room for all that it overtakes."""
        begun = done | 1 << len(self.mentions)
        if all(mask & begun for mask, _, _ in self.mentions[index]):
            return True
        oldest = (~done & done + 1).bit_length() - 1
        overtaken = [each for each in range(oldest, index) if not done >> each & 1]
        return self.peak(done, [index, *overtaken]) <= self.size


def _limits(lives: Iterable[_Life], room: int, start: int, stop: int) -> tuple[_RegisterFile, ...]:
    """The register files that some order of a block would overfill."""
    files = (
        _RegisterFile.of([life for life in lives if life.family.is_core is is_core], start, stop, size)
        for is_core, size in ((True, room), (False, _SINGLES))
    )
    return tuple(file for file in files if sum(width for _, width in file.values) > file.size)


def _ordered(lines: Sequence[Line], lives: dict[int, _Life], room: int, core: Core) -> list[Line]:
    parts = scheduled(lines, core, partial(_limits, lives.values(), room))
    return [line for part in parts for line in (part.instructions if isinstance(part, Block) else [part])]
