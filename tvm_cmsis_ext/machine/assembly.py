"""Builds whole functions in Thumb assembly, with named registers."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.estimate import Estimate, estimate
from tvm_cmsis_ext.machine.instruction import LR, SP, Address, Instruction, Operand, Register, at
from tvm_cmsis_ext.machine.listing import Block, Line, Mark, Repeat, Times, scheduled, spelled
from tvm_cmsis_ext.machine.opcodes import opcode_of

CORE_REGISTERS = (*(f"r{number}" for number in range(13)), "lr")
CALLEE_SAVED = ("r4", "r5", "r6", "r7", "r8", "r9", "r10", "r11")
CALLEE_SAVED_VECTORS = ("q4", "q5", "q6", "q7")
ACCESS_SUFFIXES = {1: "b", 2: "h", 4: ""}  # of a scalar load or store, by its size
VECTOR_ACCESS_SUFFIXES = {1: "b", 2: "h", 4: "w"}  # by the size of an element in memory
LONGEST_HARDWARE_LOOP = 1000  # instructions
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt"}
_REGISTER = re.compile(r"\b(?:[rqs]\d+|lr)\b")


@cache
def _register(machine: str, name: str) -> Register:
    assert _REGISTER.fullmatch(machine), machine
    return Register(machine, name)


def is_immediate(value: int) -> bool:
    """Whether Thumb-2 arithmetic can take an unsigned constant: a byte shifted left, or four times over."""
    return value >= 0 and (value < 256 * (value & -value or 1) or value == (value & 255) * 0x01010101)


def _thumb1_steps(value: int) -> list[tuple[Any, ...]]:
    """The fewest instructions that build a word, or its complement, a byte at a time. None is the target."""

    def built(word: int) -> list[tuple[Any, ...]]:
        if word < 256:
            return [("movs", word)]
        if low := word & 255:
            return [*built(word - low), ("adds", low)]
        zeros = (word & -word).bit_length() - 1
        return [*built(word >> zeros), ("lsls", None, zeros)]

    return min(built(value), [*built(value ^ 0xFFFFFFFF), ("mvns", None)], key=len)


class Routine:
    """One function, called from C. It saves whichever callee-saved registers it has named.

    Any unknown method emits the instruction of that name, with `_` for `.` and a trailing `_`
    dropped: `code.vldrb_s8(pixel, post(source, 16))`, `code.and_(mask, mask, 3)`.
    """

    def __init__(self, stem: str, isa: Isa, parameters: Sequence[str], summary: str) -> None:
        """`parameters` are C declarations, such as "const int8_t *input"."""
        self.stem, self.isa, self.parameters, self.summary = stem, isa, tuple(parameters), summary
        self.lines: list[Line] = []
        self._names: dict[str, str] = {}
        self._used: set[str] = set()
        self._frame_bytes = 0
        self._labels = 0
        self._estimates: dict[Cpu, Estimate] = {}

    def __getattr__(self, mnemonic: str) -> Any:
        if mnemonic.startswith("_"):
            raise AttributeError(mnemonic)
        name = mnemonic.rstrip("_").replace("_", ".")
        setattr(Routine, mnemonic, lambda code, *operands: code.emit(name, *operands))  # for the next time
        return getattr(self, mnemonic)

    @property
    def uses_floats(self) -> bool:
        return any(isinstance(line, Instruction) and ".f32" in line.mnemonic for line in self.lines)

    def emit(self, mnemonic: str, *operands: Operand) -> None:
        assert opcode_of(mnemonic), f"{mnemonic} is not in the table of opcodes"
        if list in map(type, operands):
            operands = tuple(tuple(each) if isinstance(each, list) else each for each in operands)
        self.lines.append(Instruction(mnemonic, operands))

    def comment(self, text: str) -> None:
        self.lines.append(f"    /* {text} */")

    def register(self, name: str, machine: str) -> Register:
        """Names a machine register, which may have other names at other times."""
        if self._names.setdefault(name, machine) != machine:
            return self.register(f"{name}_{machine}", machine)
        self._used.add(f"q{int(machine[1:]) // 4}" if machine[0] == "s" else machine)  # four make a vector
        return _register(machine, name)

    def registers(self, **machines: str) -> list[Register]:
        return [self.register(name, machine) for name, machine in machines.items()]

    def numbered(self, stem: str, machines: Sequence[str]) -> list[Register]:
        return [self.register(f"{stem}{index}", machine) for index, machine in enumerate(machines)]

    def slot(self, size: int = 4) -> Address:
        """Reserves bytes in the stack frame."""
        address = at(SP, self._frame_bytes)
        self._frame_bytes += size + -size % 4
        return address

    @staticmethod
    def stack_argument(index: int) -> Address:
        """Where parameter `index`, the fifth or a later one, is found."""
        return Address(SP, f"#.Larguments + {4 * (index - 4)}")

    def new_label(self, stem: str) -> str:
        self._labels += 1
        return f".L@_{stem}_{self._labels}"

    def place(self, label: str) -> str:
        self.lines.append(f"{label}:")
        return label

    def branch(self, condition: str, label: str) -> None:
        """A branch, conditional or not, to anywhere in the function. In Thumb-1 a far one takes lr."""
        if self.isa is not Isa.THUMB1 or (distance := self._thumb1_distance(label)) < 256:
            self.emit(f"b{condition}", label)
            return
        if condition:
            self.emit(f"b{_OPPOSITES[condition]}", past := self.new_label("past"))
        self.emit("b" if distance < 2048 else "bl", label)
        if condition:
            self.place(past)

    def _thumb1_distance(self, label: str) -> float:
        """At most how many bytes away `label` is. One that is not placed yet may be anywhere."""
        if f"{label}:" not in self.lines:
            return math.inf
        return 2 * (len(self.lines) - self.lines.index(f"{label}:")) + 16

    def load_constant(self, target: Register, value: int) -> None:
        """Leaves the flags undefined."""
        value = int(value) & 0xFFFFFFFF
        if self.isa is Isa.THUMB1:
            for mnemonic, *operands in _thumb1_steps(value):
                self.emit(mnemonic, target, *(target if each is None else each for each in operands))
        elif value >= 0xFFFFFF00:
            self.mvn(target, value ^ 0xFFFFFFFF)
        elif is_immediate(value):
            self.mov(target, value)
        else:
            self.movw(target, value & 0xFFFF)
            if value >> 16:
                self.movt(target, value >> 16)

    def add_constant(
        self, target: Register, source: Register, value: int, spare: Register | None = None
    ) -> None:
        """Thumb-2 keeps the flags. Thumb-1 does not, works in place, and needs `spare` beyond 510."""
        mnemonic, left = ("add" if value >= 0 else "sub"), abs(int(value))
        if self.isa is Isa.THUMB1:
            assert target == source
            if left > 510:
                assert spare
                self.load_constant(spare, left)
                self.emit(f"{mnemonic}s", target, target, spare)
            else:
                for part in filter(None, (min(left, 255), max(left - 255, 0))):
                    self.emit(f"{mnemonic}s", target, part)
            return
        while left:
            low_bits = 0 if left < 4096 else left.bit_length() - 8
            part = left >> low_bits << low_bits
            self.emit(mnemonic, target, source, part)
            source, left = target, left - part
        if source != target:
            self.mov(target, source)

    @contextmanager
    def reorderable(self) -> Iterator[None]:
        """What is emitted inside it is scheduled for the core. scheduler.py says what that assumes."""
        self.lines.append(Mark.REORDER)
        yield
        self.lines.append(Mark.REORDER_END)

    @contextmanager
    def repeated(self, times: Times) -> Iterator[None]:
        """Tells the estimate how often what is emitted inside it runs. The loops below do so themselves."""
        self.lines.append(Repeat(times))
        yield
        self.lines.append(Mark.REPEAT_END)

    @contextmanager
    def countdown(self, stem: str, counter: Register, step: int = 1, times: Times = 1) -> Iterator[None]:
        """Runs the body `counter / step` times: a whole number, and at least one."""
        with self.repeated(times):
            top = self.place(self.new_label(stem))
            yield
            self.subs(counter, counter, step)
            self.branch("ne", top)

    @contextmanager
    def while_left(self, left: Register, size: int) -> Iterator[None]:
        """Runs the body for as long as it can take `size` from `left`: `by_<size>` times, to the estimate."""
        top, test = self.new_label(f"by_{size}"), self.new_label("test")
        self.b(test)
        with self.repeated(f"by_{size}"):
            self.place(top)
            yield
            self.place(test)
            self.subs(left, size)
            self.bhs(top)
        self.adds(left, size)

    @contextmanager
    def hardware_loop(
        self, stem: str, count: Register, may_be_zero: bool = False, times: Times = 1
    ) -> Iterator[None]:
        """A loop of Armv8.1-M that costs nothing to repeat, if its body is under 4 kB. It takes lr."""
        top, end = self.new_label(stem), self.new_label(f"{stem}_end")
        start = len(self.lines)
        with self.repeated(times):
            self.place(top)
            yield
            if len(self.lines) - start < LONGEST_HARDWARE_LOOP:
                enter = [
                    Instruction("wls", (LR, count, end)) if may_be_zero else Instruction("dls", (LR, count))
                ]
                self.le(LR, top)
            else:
                enter = [Instruction("movs", (LR, count))]
                if may_be_zero:
                    enter.append(Instruction("beq", (end,)))
                self.subs(LR, LR, 1)
                self.bne(top)
        self.lines[start:start] = enter
        if may_be_zero:
            self.place(end)

    @contextmanager
    def tail_predicated_loop(
        self, stem: str, count: Register, bits: int, may_be_zero: bool = False, times: Times = 1
    ) -> Iterator[None]:
        """A hardware loop over `count` lanes of `bits`; lanes past the end do nothing. It takes lr."""
        top = self.new_label(stem)
        if may_be_zero:
            end = self.new_label(f"{stem}_end")
            self.emit(f"wlstp.{bits}", LR, count, end)
        else:
            self.emit(f"dlstp.{bits}", LR, count)
        with self.repeated(times):
            self.place(top)
            yield
            self.letp(LR, top)
        if may_be_zero:
            self.place(end)

    @property
    def stack_bytes(self) -> int:
        saved = 4 * (len(self._saved) + 1) + 16 * len(self._saved_vectors)
        return saved + self._frame_bytes

    def estimate(self, cpu: Cpu) -> Estimate:
        if cpu not in self._estimates:
            self._estimates[cpu] = estimate(
                self._body(cpu), cpu.timing, cpu.part.code, self.isa is Isa.THUMB1
            )
        return self._estimates[cpu]

    def prototype(self, symbol: str) -> str:
        return f"void {symbol}({', '.join(self.parameters)});"

    def listing(self, symbol: str, cpu: Cpu) -> str:
        """The function in GNU syntax, from its label to its size."""
        lines = [
            f"{symbol}:",
            *(f"    {name:<13} .req {machine}" for name, machine in self._names.items()),
            *([f"    .set .Larguments, {self.stack_bytes}"] if len(self.parameters) > 4 else []),
            *spelled(self._body(cpu)),
            *(f"    .unreq {name}" for name in self._names),
            f"    .size {symbol}, . - {symbol}",
        ]
        return "\n".join(lines).replace(".L@", f".L{symbol}") + "\n"

    def _body(self, cpu: Cpu) -> Iterator[Block | Line]:
        enter, leave = self._frame()
        return scheduled([*enter, *self.lines, *leave], cpu.timing)

    @property
    def _saved(self) -> list[str]:
        saved = [machine for machine in CALLEE_SAVED if machine in self._used]
        if self.isa is Isa.THUMB1 and not self._used.isdisjoint(CALLEE_SAVED[4:]):  # the low ones carry them
            return list(dict.fromkeys([*CALLEE_SAVED[:4], *saved]))
        return saved

    @property
    def _saved_vectors(self) -> Sequence[str]:
        used = [index + 1 for index, machine in enumerate(CALLEE_SAVED_VECTORS) if machine in self._used]
        return CALLEE_SAVED_VECTORS[: max(used, default=0)]

    def _frame(self) -> tuple[list[Instruction], list[Instruction]]:
        """The instructions that enter the function, and those that leave it."""
        saved = [Register(machine) for machine in self._saved]
        high = saved[4:] if self.isa is Isa.THUMB1 else []
        low = saved[: len(saved) - len(high)]
        enter, leave = [Instruction("push", ((*low, LR),))], [Instruction("pop", ((*low, Register("pc")),))]
        if high:  # Thumb-1 pushes only low registers
            carriers = tuple(low[: len(high)])
            save = [Instruction("mov", pair) for pair in zip(carriers, high, strict=True)]
            restore = [Instruction("mov", pair) for pair in zip(high, carriers, strict=True)]
            enter = [*enter, *save, Instruction("push", (carriers,))]
            leave = [Instruction("pop", (carriers,)), *restore, *leave]
        if self._saved_vectors:
            doubles = tuple(Register(f"d{8 + half}") for half in range(2 * len(self._saved_vectors)))
            enter.append(Instruction("vpush", (doubles,)))
            leave.insert(0, Instruction("vpop", (doubles,)))
        if self._frame_bytes:
            enter.append(Instruction("sub", (SP, SP, self._frame_bytes)))
            leave.insert(0, Instruction("add", (SP, SP, self._frame_bytes)))
        return enter, leave
