"""What the float routines are written in: values that are Helium vectors, or registers of the FPU."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import ClassVar

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing
from tvm_cmsis_ext.codegen.kernels.floats.functions import in_primitives
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.instruction import LR, Register
from tvm_cmsis_ext.machine.listing import Times

STACK_BYTES = 124  # every register that a routine may save, and a few slots
IDENTITIES = {"add": 0.0, "larger": -np.inf}  # of the operations that `Arithmetic.combine` takes

Value = Register | float


class CannotCompute(Exception):
    """A formula needs more registers than the unit has, or an operation that it lacks."""


def bits_of(value: float) -> int:
    return int(np.float32(value).view(np.uint32))


class Arithmetic(ABC):
    """Hands out the registers of values, and emits float instructions on them. It takes r12 and lr.

    No float passes between C and a routine in a register, so routines suit every float ABI.
    """

    name: ClassVar[str]
    lanes: ClassVar[int]  # the floats in a value
    machines: ClassVar[tuple[str, ...]]
    largest_group: ClassVar[int]  # the most values that are worth moving at once

    def __init__(self, code: Routine, cpu: Cpu) -> None:
        self.code, self.cpu = code, cpu
        self.scalar = code.register("scalar", "r12")
        self.free = list(self.machines)
        self._fewest_free = len(self.free)
        self._held: dict[int, Register] = {}  # constants as values, by their bits
        self._wanted: dict[int, None] = {}  # those that were not held when they were needed
        self._spent: list[Register] = []  # what the operation being emitted is the last to read
        self._goal: Register | None = None  # where its result must go

    @classmethod
    def begin(cls, cpu: Cpu, operator: str, parameters: Sequence[str], summary: str) -> "Arithmetic":
        return cls(Routine(f"{cls.name}_{operator}_f32", cpu.isa, parameters, summary), cpu)

    @staticmethod
    def spelled(formula: Formula) -> Formula:
        """In the operations that `compute` takes."""
        return in_primitives(formula)

    @classmethod
    def values_for(cls, floats: int) -> int:
        return -(-floats // cls.lanes)

    @classmethod
    def group_for(cls, floats: int, most: int = 4) -> int:
        """How many values each turn of a loop over a multiple of `floats` can take."""
        return max(size for size in range(1, min(most, cls.largest_group) + 1) if floats % size == 0)

    @property
    def table(self) -> Register:
        """Where `look_up` finds its entries."""
        return self.code.register("table", "r11")

    def take(self, name: str) -> Register:
        if not self.free:
            raise CannotCompute
        self._fewest_free = min(self._fewest_free, len(self.free) - 1)
        machine = self.free.pop(0)
        return self.code.register(f"{name}{machine[1:]}", machine)

    def take_several(self, name: str, count: int) -> list[Register]:
        return [self.take(name) for _ in range(count)]

    def release(self, *values: Register) -> None:
        self.free = sorted({*self.free, *(value.machine for value in values)}, key=self.machines.index)

    @contextmanager
    def each(
        self, length: int | Register, group: int, *cursors: Cursor, sizes: Sequence[int] = ()
    ) -> Iterator[None]:
        """A loop over `length` floats, `group` values at a time, along which `cursors` move.

        A length in a register takes the count named `turns`, and leaves the cursors' positions unknown.
        `sizes` are the bytes of each cursor's numbers, if they are not all floats.
        """
        turns: Times = "turns"
        if isinstance(length, int):
            self.code.load_constant(LR, length)
            turns = -(-length // (group * self.lanes))
            length = LR
        steps = {
            cursor: size * self.lanes * group
            for cursor, size in zip(cursors, sizes or [4] * len(cursors), strict=True)
        }
        with self._loop(length, group, turns), advancing(steps, turns if isinstance(turns, int) else 0):
            yield

    def reduce(self, operation: str, total: Register, source: Cursor, length: int) -> None:
        """Combines the next `length` floats into the first lane of `total`."""
        self.fill(total, IDENTITIES[operation])
        cells = self.take_several("cell", self.group_for(length))
        with self.each(length, len(cells), source):
            self.load(cells, source)
            for cell in cells:
                self.combine(operation, total, cell)
        self.release(*cells)
        self.across(operation, total)

    @contextmanager
    def holding(
        self, formula: Formula, scalars: Sequence[str] = (), in_place: bool = False
    ) -> Iterator[None]:
        """Keeps the constants of `formula` in whichever registers it leaves free.

        Its operands already have theirs, and are spent if it works `in_place`. `scalars` are core
        registers that may hold constants too.
        """
        trial = type(self)(Routine("trial", self.code.isa, (), ""), self.cpu)
        trial.free, trial._fewest_free = list(self.free), len(self.free)
        operands = [Register(machine) for machine in self.machines if machine not in self.free]
        trial.compute(formula, operands, spent=operands[:1] if in_place else ())
        for bits in list(trial._wanted)[: trial._fewest_free]:
            self._held[bits] = self.take("constant")
            self._fill(self._held[bits], bits)
        self._hold_scalars(trial, scalars)
        yield
        self.release(*self._held.values())
        self._held.clear()

    def compute(
        self,
        formula: Formula,
        operands: Sequence[Register],
        spent: Sequence[Register] = (),
        into: Register | None = None,
    ) -> Register:
        """Emits a `spelled` formula. It may overwrite the `spent` operands, and releases them."""
        nodes = formula.nodes()
        last_reader = {argument: node for node in nodes for argument in node.arguments}
        values: dict[Formula, Value] = {}
        for node in nodes:
            if not node.arguments:
                values[node] = node.value if node.is_constant else operands[node.value]
                continue
            ending = (each for each in node.arguments if last_reader[each] is node)
            owned = (values[each] for each in ending if each.arguments or values[each] in spent)
            self._spent = [value for value in owned if isinstance(value, Register)]
            self._goal = into if node is formula else None
            values[node] = result = self._operate(node.operation, *(values[each] for each in node.arguments))
            self.release(*(value for value in self._spent if value != result))
        self._spent, self._goal = [], None
        result = self._value(values[formula])
        if into and result != into:
            self.copy(into, result)
        return into or result

    def fill(self, target: Register, value: float) -> None:
        self._fill(target, bits_of(value))

    def _fill(self, target: Register, bits: int) -> None:
        self.code.load_constant(self.scalar, bits)
        self.spread(target, self.scalar)

    def _value(self, value: Value) -> Register:
        """A constant lasts for the operation being emitted."""
        if isinstance(value, Register):
            return value
        if (bits := bits_of(value)) in self._held:
            return self._held[bits]
        self._wanted[bits] = None
        self._fill(target := self._temporary(), bits)
        return target

    def _temporary(self) -> Register:
        self._spent.append(self.take("value"))
        return self._spent[-1]

    def _target(self) -> Register:
        """For the result of an instruction that reads its operands first."""
        return self._goal or (self._spent[0] if self._spent else self.take("value"))

    def _overwritable(self, value: Value) -> Register:
        """A register that holds `value`, for an instruction whose result replaces it."""
        source = self._value(value)
        target = self._goal or (source if source in self._spent else self.take("value"))
        if target != source:
            self.copy(target, source)
        return target

    def _plain(self, mnemonic: str, *operands: Register | int) -> Register:
        self.code.emit(mnemonic, target := self._target(), *operands)
        return target

    def _hold_scalars(self, trial: "Arithmetic", machines: Sequence[str]) -> None:  # noqa: B027
        """Only Helium's instructions take a float from a core register."""

    @abstractmethod
    def _operate(self, operation: str, *arguments: Value) -> Register: ...

    @abstractmethod
    def _loop(self, length: Register, group: int, turns: Times) -> AbstractContextManager[None]: ...

    @abstractmethod
    def load(self, values: Sequence[Register], source: Cursor, offset: int | None = None) -> None:
        """From `offset`; or from where the cursor is, which then moves past them."""

    @abstractmethod
    def store(self, values: Sequence[Register], target: Cursor, offset: int | None = None) -> None: ...

    @abstractmethod
    def store_first(self, floats: int, values: Sequence[Register], target: Cursor, offset: int) -> None:
        """Stores no more than `floats` lanes."""

    def store_first_lane(self, value: Register, target: Cursor, offset: int) -> None:
        self.store([value], target, offset)

    @abstractmethod
    def load_halves(self, values: Sequence[Register], source: Cursor) -> None:
        """Widens float16 numbers, and moves past them and to a whole word."""

    @abstractmethod
    def load_integers(self, values: Sequence[Register], source: Cursor, size: int) -> None:
        """Converts signed integers of `size` bytes, and moves past them."""

    @abstractmethod
    def copy(self, target: Register, source: Register) -> None: ...

    @abstractmethod
    def spread(self, target: Register, scalar: Register) -> None:
        """Gives each lane the bits of a core register."""

    @abstractmethod
    def first_lane(self, value: Register) -> Register:
        """As a register of the FPU. The scheduler does not know that the two overlap."""

    @abstractmethod
    def combine(self, operation: str, total: Register, value: Register) -> None:
        """`operation` is "add", or "larger", which passes over a NaN in `value`."""

    @abstractmethod
    def across(self, operation: str, total: Register) -> None:
        """Combines the lanes of `total` into its first."""

    @abstractmethod
    def spread_first(self, value: Register) -> None:
        """Copies the first lane to the others."""

    @abstractmethod
    def accumulate(self, products: Sequence[tuple[Register, Register, Register]]) -> None:
        """total += first * second, for each (total, first, second)."""

    def invert_first(self, value: Register) -> None:
        """Gives every lane 1 over the first."""
        one = self.take("one")
        self.code.vmov_f32(self.first_lane(one), "#1.0")
        self.code.vdiv_f32(self.first_lane(value), self.first_lane(one), self.first_lane(value))
        self.release(one)
        self.spread_first(value)
