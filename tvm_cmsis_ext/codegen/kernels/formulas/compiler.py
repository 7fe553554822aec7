"""What the assembly back ends share: registers for a formula's values, and constants kept out of loops."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

import numpy as np

from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.assembly import ACCESS_SUFFIXES, CORE_REGISTERS, Routine
from tvm_cmsis_ext.machine.cost import Cost
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.instruction import Address, Register, at
from tvm_cmsis_ext.machine.listing import Line, Times

Source = int | Register | Address


class OutOfRegisters(Exception):
    pass


def widest_that_fits(build: Callable[[int], Routine], widths: Sequence[int]) -> Routine | None:
    """Builds for each width in turn until the registers suffice. If they never do, C must serve."""
    for width in widths:
        with suppress(OutOfRegisters):
            return build(width)
    return None


def cheapest_that_fits(builds: Iterable[Callable[[], Routine]], cpu: Cpu, **counts: float) -> Routine | None:
    """Of those for which the registers suffice. `counts` are of a call that does all the work."""

    def price(routine: Routine) -> float:
        estimate = routine.estimate(cpu)
        return Cost(estimate.cycles(**counts), 0, estimate.code_bytes, cpu.flash_price).price

    routines = []
    for build in builds:
        with suppress(OutOfRegisters):
            routines.append(build())
    return min(routines, key=price, default=None)


def times_of(stem: str, count: Source) -> Times:
    """A loop whose count is not known yet goes by its own name in the estimate."""
    return count if isinstance(count, int) else stem


class Compiler(ABC):
    """Emits formulas into one routine. `finish` puts the loading of their constants at its start."""

    register_bits: int
    lane_operations: frozenset[str]  # those that it has for lanes narrower than 32 bits

    def __init__(self, code: Routine, bits: int) -> None:
        """Works on lanes of `bits` bits. The routine's first four arguments stay where they are."""
        self.code, self.bits = code, bits
        self.tables: dict[Formula, Register] = {}  # where each lookup finds its table
        self.spare: list[Register] = []  # temporaries that hold nothing
        self._temporaries: list[Register] = []
        self._core = list(CORE_REGISTERS[min(len(code.parameters), 4) :])
        self._preamble: list[Line] = []
        self._constants: dict[Hashable, Register] = {}
        self._values: dict[Formula, Register] = {}
        self._uses = Counter[Formula]()

    @classmethod
    def lane_bits(cls, formula: Formula, dtypes: Sequence[str]) -> int:
        """The narrowest lanes that compute a formula between buffers of these types."""
        operations = {node.operation for node in formula.nodes() if node.arguments}
        sizes = {np.dtype(dtype).itemsize for dtype in dtypes}
        return 8 * sizes.pop() if len(sizes) == 1 and operations <= cls.lane_operations else 32

    @property
    def lanes(self) -> int:
        return self.register_bits // self.bits

    def core_register(self, name: str) -> Register:
        if not self._core:
            raise OutOfRegisters
        return self.code.register(name, self._core.pop(0))

    def argument(self, name: str) -> Register | Address:
        """Where the routine finds a parameter: in a register, or at an address on the stack."""
        index = [re.split("[ *]", parameter)[-1] for parameter in self.code.parameters].index(name)
        return self.code.register(name, f"r{index}") if index < 4 else self.code.stack_argument(index)

    def argument_register(self, name: str) -> Register:
        place = self.argument(name)
        return place if isinstance(place, Register) else self.fetch(self.core_register(name), place)

    def fetch(self, target: Register, source: Source) -> Register:
        if isinstance(source, int):
            self.code.load_constant(target, source)
        else:
            self.code.emit("mov" if isinstance(source, Register) else "ldr", target, source)
        return target

    @contextmanager
    def borrowed(self, name: str, source: Source) -> Iterator[Register]:
        """A core register for the length of a loop. Where the temporaries are vectors, it is overridden."""
        register = self.temporary()
        yield self.fetch(self.code.register(name, register.machine), source)
        self.release(register)

    @contextmanager
    def outer_loop(self, stem: str, count: Source) -> Iterator[None]:
        if count == 1:
            yield
            return
        with (
            self.borrowed(stem, count) as counter,
            self.code.countdown(stem, counter, times=times_of(stem, count)),
        ):
            yield

    def inner_loop(self, stem: str, count: Source) -> AbstractContextManager[None]:
        """A loop with none inside it."""
        return self.outer_loop(stem, count)

    @contextmanager
    def in_lanes_of(self, bits: int) -> Iterator[None]:
        usual, self.bits = self.bits, bits
        yield
        self.bits = usual

    def temporary(self) -> Register:
        if not self.spare:
            self._temporaries.append(self._new_register(f"t{len(self._temporaries)}"))
            return self._temporaries[-1]
        return self.spare.pop()

    def release(self, *registers: Register) -> None:
        self.spare += [register for register in registers if register in self._temporaries]

    def scalar(self, value: int) -> Register:
        if value not in self._constants:
            self._constants[value] = self.core_register(f"k{len(self._constants)}")
            with self.hoisted():
                self.code.load_constant(self._constants[value], value)
        return self._constants[value]

    @contextmanager
    def hoisted(self) -> Iterator[None]:
        """Moves what is emitted inside it ahead of the loops."""
        lines = self.code.lines
        start = len(lines)
        yield
        self._preamble += lines[start:]
        del lines[start:]

    def finish(self) -> None:
        self.code.lines[:0] = self._preamble

    def compute(self, formula: Formula, operands: Sequence[Register]) -> Register:
        """Returns the register of the result. Operands that are temporaries are used up."""
        return self._evaluate(formula, self._operands_of(formula, operands))

    def _operands_of(self, formula: Formula, operands: Sequence[Register]) -> dict[Formula, Register]:
        known = {node: operands[node.value] for node in formula.nodes() if node.operation == "operand"}
        self.release(*(register for register in operands if register not in known.values()))
        return known

    def _begin(self, formula: Formula, known: dict[Formula, Register]) -> None:
        self._values = known
        self._uses = Counter(
            argument for node in formula.nodes(known.__contains__) for argument in node.arguments
        )

    def _evaluate(self, formula: Formula, known: dict[Formula, Register]) -> Register:
        self._begin(formula, known)
        return self._value(formula)

    def _value(self, node: Formula) -> Register:
        if node.is_constant:
            return self.constant(node.value)
        if node not in self._values:
            self._values[node] = self._emit(node)
        return self._values[node]

    def _read(self, *nodes: Formula) -> list[Register]:
        """The registers of `nodes` for one instruction, whose result may take those that die here."""
        registers = [self._value(node) for node in nodes]
        for node, register in zip(nodes, registers, strict=True):
            self._uses[node] -= 1
            if not self._uses[node]:
                self.release(register)
        return registers

    def _absorbs(self, node: Formula, operation: str) -> bool:
        """Whether `node` is an `operation` that its only reader may merge into its own instruction."""
        return node.operation == operation and self._uses[node] == 1 and node not in self._values

    def _terms(self, node: Formula) -> list[Formula]:
        """The terms of a sum, those of the sums inside it included."""
        inner = (self._terms(term) if self._absorbs(term, "add") else [term] for term in node.arguments)
        return [term for terms in inner for term in terms]

    @abstractmethod
    def _new_register(self, name: str) -> Register: ...

    @abstractmethod
    def _emit(self, node: Formula) -> Register: ...

    @abstractmethod
    def constant(self, value: int) -> Register:
        """A register with `value` in every lane."""

    @abstractmethod
    def load(self, dtype: str, address: Address, count: int) -> Register:
        """Loads `count` values, or a register full, into a temporary."""

    @abstractmethod
    def store(self, dtype: str, value: Register, address: Address, count: int) -> None:
        """Stores the first `count` lanes, and releases the register."""

    def load_scalar(self, target: Register, dtype: str, pointer: Register) -> None:
        self.code.emit(scalar_load(dtype), target, at(pointer))


def scalar_load(dtype: str | np.dtype) -> str:
    """The mnemonic that loads one value of this type, and extends it to a word."""
    kind = np.dtype(dtype)
    load = "ldrs" if kind.kind == "i" and kind.itemsize < 4 else "ldr"
    return load + ACCESS_SUFFIXES[kind.itemsize]
