"""What the float tiles are written in: values that are Helium vectors, or registers of the FPU."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import ClassVar

from tvm_cmsis_ext.codegen.cursor import WORD_REACH, Cursor
from tvm_cmsis_ext.codegen.kernels.lanes import fpu, helium
from tvm_cmsis_ext.codegen.kernels.lanes.compiler import bits_of
from tvm_cmsis_ext.layers.formula import Bounds, Formula
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.instruction import LR, Instruction, Register
from tvm_cmsis_ext.machine.opcodes import Kind

Product = tuple[Register, Register, Register]  # total += first * second


class FloatUnit(ABC):
    """A tile's totals have the first registers, and each of its steps lays out the rest. It takes r12."""

    name: ClassVar[str]
    lanes: ClassVar[int]  # the floats in a value
    machines: ClassVar[tuple[str, ...]]
    products: ClassVar[int]  # the registers that `accumulate` takes

    def __init__(self, code: Routine, cpu: Cpu) -> None:
        self.code, self.cpu = code, cpu
        self.scalar = code.register("scalar", "r12")
        self.spare = self.machines

    @classmethod
    def values_for(cls, floats: int) -> int:
        return -(-floats // cls.lanes)

    def totals(self, pixels: int, values: int) -> list[list[Register]]:
        self.spare = self.machines[pixels * values :]
        return [self._named("total", self.machines[pixel * values :][:values]) for pixel in range(pixels)]

    def temporaries(self, **counts: int) -> list[list[Register]]:
        """So many consecutive registers of each name, in place of any before. `accumulate` takes the next."""
        groups, self._unused = [], self.spare
        for name, count in counts.items():
            groups.append(self._named(name, self._unused[:count]))
            self._unused = self._unused[count:]
        return groups

    def _named(self, name: str, machines: Sequence[str]) -> list[Register]:
        return [self.code.register(f"{name}{machine[1:]}", machine) for machine in machines]

    def fill(self, target: Register, value: float) -> None:
        self.code.load_constant(self.scalar, bits_of(Formula.real(value)))
        self.code.emit("vmov" if self.lanes == 1 else "vdup.32", target, self.scalar)

    def copy(self, target: Register, source: Register) -> None:
        self.code.emit("vmov.f32" if self.lanes == 1 else "vmov", target, source)

    def limits(self, bounds: Bounds) -> list[Register | None]:
        """For `clamp`: a register for each end that needs one."""
        needed = [
            end for end in bounds if math.isfinite(end) and (end or self.lanes > 1 or end == bounds.high)
        ]
        (registers,) = self.temporaries(limit=len(needed))
        for register, end in zip(registers, needed, strict=True):
            self.fill(register, end)
        return [registers[needed.index(end)] if end in needed else None for end in bounds]

    def clamp(self, total: Register, bounds: Bounds, low: Register | None, high: Register | None) -> None:
        if bounds.low == 0:  # as integers, negative floats are negative too
            self._rectify(total, low)
        elif low:
            self._replace_if_greater(low, total, total, low)
        if high:
            self._replace_if_greater(total, high, total, high)

    @abstractmethod
    def channel_loop(self) -> AbstractContextManager[None]:
        """Takes a value at a time of the floats that lr counts. The estimate calls them `turns`."""

    @abstractmethod
    def load(self, values: Sequence[Register], source: Cursor, offset: int | None = None) -> None:
        """Loads from `offset`; or from where the cursor is, which then moves past them."""

    @abstractmethod
    def load_halves(self, values: Sequence[Register], source: Cursor) -> None:
        """Widens float16 numbers, and moves past them and to a whole word."""

    @abstractmethod
    def store(self, floats: int, values: Sequence[Register], target: Cursor, offset: int) -> None:
        """Stores no more than `floats` lanes."""

    @abstractmethod
    def accumulate(self, products: Sequence[Product]) -> None: ...

    @abstractmethod
    def _rectify(self, total: Register, zero: Register | None) -> None: ...

    @abstractmethod
    def _replace_if_greater(
        self, left: Register, right: Register, target: Register, source: Register
    ) -> None: ...


class Singles(FloatUnit):
    name, lanes, products = "fpu", 1, 2  # a sum that directly follows its product waits for it
    machines = tuple(f"s{number}" for number in range(32))

    def channel_loop(self) -> AbstractContextManager[None]:
        return self.code.countdown("values", LR, times="turns")

    def load(self, values: Sequence[Register], source: Cursor, offset: int | None = None) -> None:
        fpu.access(
            self.code, "vld", values, source, source.position if offset is None else offset, offset is None
        )

    def load_halves(self, values: Sequence[Register], source: Cursor) -> None:
        """The pairs arrive in the last registers, and each is read before its own is written."""
        pairs = values[len(values) // 2 :]
        self.load(pairs, source)
        for index, value in enumerate(values):
            self.code.emit(f"vcvt{'bt'[index % 2]}.f32.f16", value, pairs[index // 2])

    def store(self, floats: int, values: Sequence[Register], target: Cursor, offset: int) -> None:
        fpu.access(self.code, "vst", values[:floats], target, offset, walks=False)

    def accumulate(self, products: Sequence[Product]) -> None:
        """On the M4, vfma takes longer than vmul and vadd together."""
        timings = self.cpu.timing.timings
        if timings[Kind.FLOAT_MULTIPLY_ADD].issue < 2 * timings[Kind.FLOAT].issue:
            for product in products:
                self.code.vfma_f32(*product)
            return
        terms = self._named("product", self._unused[: self.products])
        for start in range(0, len(products), self.products):
            batch = list(zip(terms, products[start:], strict=False))
            for term, (_, first, second) in batch:
                self.code.vmul_f32(term, first, second)
            for term, (total, *_) in batch:
                self.code.vadd_f32(total, total, term)

    def _rectify(self, total: Register, zero: Register | None) -> None:
        self.code.vmov(self.scalar, total)
        self.code.bic(self.scalar, self.scalar, self.scalar, "asr #31")
        self.code.vmov(total, self.scalar)

    def _replace_if_greater(
        self, left: Register, right: Register, target: Register, source: Register
    ) -> None:
        fpu.move_if(self.code, "gt", left, right, target, source)


class _Widening(Instruction):
    """Written as its encoding: binutils 2.40 gives this instruction the wrong registers, and no error."""

    def __str__(self) -> str:
        target, source = (int(each.machine[1:]) for each in self.operands if isinstance(each, Register))
        encoding = 0xFE3F0E01 | target << 13 | source << 1
        return f"    {'.inst.w':<14}{encoding:#x} /* {super().__str__().strip()} */"


class Vectors(FloatUnit):
    name, lanes, products = "helium", 4, 0
    machines = tuple(f"q{number}" for number in range(8))

    def channel_loop(self) -> AbstractContextManager[None]:
        return self.code.tail_predicated_loop("vector", LR, 32, times="turns")

    def load(self, values: Sequence[Register], source: Cursor, offset: int | None = None) -> None:
        for index, value in enumerate(values):
            self.code.vldrw_u32(
                value, source.step(16) if offset is None else source.at(offset + 16 * index, WORD_REACH)
            )

    def load_halves(self, values: Sequence[Register], source: Cursor) -> None:
        for value in values:
            self.code.vldrh_u32(value, source.step(8))
            self.code.lines.append(_Widening("vcvtb.f32.f16", (value, value)))

    def store(self, floats: int, values: Sequence[Register], target: Cursor, offset: int) -> None:
        for index, value in enumerate(values[: self.values_for(floats)]):
            address, lanes = target.at(offset + 16 * index, WORD_REACH), floats - 4 * index
            if lanes < 4:
                self.code.mov(self.scalar, lanes)
                self.code.vctp_32(self.scalar)
                self.code.vpst()
            self.code.emit("vstrwt.32" if lanes < 4 else "vstrw.32", value, address)

    def add_lanes(self, total: Register) -> None:
        helium.combine_lanes(self.code, "add", self._lanes(total))

    def store_first_lane(self, value: Register, target: Cursor, offset: int) -> None:
        with self.code.reorderable():  # the scheduler does not know a lane's vector
            self.code.vstr(self._lanes(value)[0], target.at(offset, WORD_REACH))

    def _lanes(self, value: Register) -> list[Register]:
        return [
            self.code.register(f"{value}_{lane}", f"s{4 * int(value.machine[1:]) + lane}")
            for lane in range(4)
        ]

    def accumulate(self, products: Sequence[Product]) -> None:
        for product in products:
            self.code.vfma_f32(*product)

    def _rectify(self, total: Register, zero: Register | None) -> None:
        self.code.vmax_s32(total, total, zero)

    def _replace_if_greater(
        self, left: Register, right: Register, target: Register, source: Register
    ) -> None:
        self.code.vcmp_f32("gt", left, right)
        self.code.vpsel(target, source, target)


def unit_of(cpu: Cpu) -> type[FloatUnit]:
    return Vectors if cpu.has_float_helium else Singles
