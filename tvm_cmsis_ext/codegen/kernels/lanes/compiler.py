"""What the instruction sets share: choosing instructions for a formula, on virtual registers."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor
from tvm_cmsis_ext.codegen.kernels.lanes.sweep import Stream, Sweep, SweepPass
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.layers import Interval
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.allocation import Family, OutOfRegisters, SpillingDraft
from tvm_cmsis_ext.machine.assembly import ACCESS_SUFFIXES
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.instruction import Operand, Register
from tvm_cmsis_ext.machine.listing import Line, Times

Known = dict[Formula, Any]  # the register of each value that has been computed
Turns = Iterator[tuple[int, int]]  # inside each loop: the values of a turn, and the turns (0 if not known)
_SUMS = ("add", "wide_add")


class CannotCompute(Exception):
    """An instruction set lacks an operation."""


class Place(NamedTuple):
    """Where some values lie in a stream."""

    cursor: Cursor
    dtype: np.dtype
    first: int
    walks: bool = True  # the pointer may move past them for nothing, as the next access follows on

    @property
    def offset(self) -> int:
        return self.first * self.dtype.itemsize


class Way(NamedTuple):
    """One register full of a run's values, or the last few."""

    first: int
    size: int
    known: Known


class SweepDraft(SpillingDraft):
    """Keeps constants ahead of the loops, unless they are `spilled`: then each use makes its own."""

    def __init__(
        self, isa: Isa, stem: str, parameters: Sequence[str], summary: str, spilled: Collection[Hashable]
    ) -> None:
        super().__init__(isa, stem, parameters, summary, (key for key in spilled if isinstance(key, str)))
        self.spilled = spilled
        self.held: dict[Hashable, Register] = {}
        self.uses = Counter[Hashable]()
        self.weight = 0  # how much a use of a constant counts here. Code that runs once holds none
        self.is_hoisting = False
        self.widths: list[int] = []  # the lanes of each pass
        self.uniforms: Known = {}  # the values that are the same in every lane
        self._gaps: dict[Hashable, tuple[str, list[Line]]] = {}

    def argument(self, name: str, family: Family) -> Register:
        index = [re.split("[ *]", parameter)[-1] for parameter in self.parameters].index(name)
        if index < 4:
            return Register(f"{Family.ARGUMENT.value}%{index}", name)
        self.ldr(register := self.virtual(name, family), self.stack_argument(index))
        return register

    def add_constant(self, target: Register, source: Register, value: int, spare: Any = None) -> None:
        super().add_constant(target, source, value, self.virtual("step", Family.LOW))

    def leave_gap(self, *after: Formula | None) -> None:
        """Marks a place for code that needs only one of these uniform values, or with None nothing at all."""
        self.lines.append(mark := f"gap {len(self._gaps)}")
        self._gaps |= dict.fromkeys((*after, mark), (mark, []))

    def define(self, uniforms: Known) -> None:
        self.uniforms |= uniforms
        self.leave_gap(*uniforms)

    def close_gaps(self) -> None:
        gaps: dict[Line, list[Line]] = dict(self._gaps.values())
        self.lines = [each for line in self.lines for each in gaps.get(line, [line])]

    @contextmanager
    def hoisted(self, after: Formula | None = None) -> Iterator[None]:
        usual, self.lines, self.weight = (self.lines, self.weight), self._gaps[after][1], 0
        self.is_hoisting = True
        yield
        (self.lines, self.weight), self.is_hoisting = usual, False

    def invariant(
        self, key: Hashable, emit: Callable[[], Register], after: Formula | None = None
    ) -> Register:
        if key not in self.held:
            if key in self.spilled or not self.weight:
                return emit()
            with self.hoisted(after):
                self.held[key] = emit()
        self.uses[key] += self.weight
        return self.held[key]


class Compiler(ABC):
    """An instruction set. `walk.py` goes through a sweep, and has one of these emit each step."""

    name: ClassVar[str]
    machines: ClassVar[Sequence[str]]  # the core registers that it may have, the cheapest first
    core_family, register_bits = Family.CORE, 32
    batch = 1  # the registers that one instruction can load or store
    most_cells = 12  # registers that a turn along a window's row loads
    most_held = 4  # registers full of a run's values, that may wait from one pass to the next
    is_masked = False  # inside a loop that leaves out the lanes beyond a run
    narrow_operations: ClassVar[frozenset[str]] = frozenset()  # those that it has on lanes under 32 bits

    def __init__(self, code: SweepDraft, sweep: Sweep, cpu: Cpu) -> None:
        self.code, self.sweep, self.cpu = code, sweep, cpu
        self.bits = 32  # of a lane
        self._known: Known = {}
        self._uses = Counter[Formula]()

    @classmethod
    def lowered(cls, node: Formula, sweep: Sweep) -> Formula:
        """The same value, from operations that `compute` takes. The arguments are lowered already."""
        return node

    @classmethod
    @abstractmethod
    def unrollings(cls, sweep: Sweep) -> list[int]:
        """How many registers full of values a turn of the main loop might take."""

    @classmethod
    def next_spilled(cls, sweep: Sweep, code: SweepDraft, shortage: OutOfRegisters) -> Hashable:
        """The least used constant of the kind that is short."""
        held = [key for key, each in code.held.items() if Family.of(each).is_core == shortage.family.is_core]
        if not held:
            raise shortage
        return min(reversed(held), key=code.uses.__getitem__)

    @property
    def lanes(self) -> int:
        return self.register_bits // self.bits

    @property
    def scalar(self) -> "Compiler":
        """What computes the uniform values, on lanes of 32 bits."""
        return self

    @contextmanager
    def in_lanes_of(self, bits: int) -> Iterator[None]:
        usual, self.bits = self.bits, bits
        yield
        self.bits = usual

    def begin(self, step: SweepPass, unrolled: int) -> int:
        """Chooses the lanes for a pass, and returns how far to unroll it."""
        places = (*step.loads.values(), *(place for _, place in step.stores))
        bits, *others = {8 * self.sweep.streams[place].itemsize for place in places} or {32}
        self.bits = (
            bits
            if self.narrow_operations and not others and bits < 32 and self._suits_lanes(step, bits)
            else 32
        )
        return unrolled

    def _suits_lanes(self, step: SweepPass, bits: int) -> bool:
        limits = Interval.of_type(f"int{bits}")

        def reduces(node: Formula) -> bool:
            term = node.arguments[0]
            factors = term.arguments if node.value in _SUMS and term.operation == "multiply" else [term]
            return all(factor in step.loads and factor.is_within(limits) for factor in factors)

        def computes(node: Formula) -> bool:
            if (node.value if node.operation == "pooled" else node.operation) not in self.narrow_operations:
                return False
            if node.table is not None:
                return node.arguments[0].is_within((0, 2**bits - 1)) and 8 * node.table.itemsize == bits
            return all(argument.is_within(limits) for argument in node.arguments)

        if step.reductions:
            return all(node in step.loads for node, _ in step.stores) and all(map(reduces, step.reductions))
        return all(node in step.loads or computes(node) for node in step.nodes)

    @contextmanager
    def loop(self, stem: str, count: int | Register, times: Times) -> Iterator[None]:
        with self.code.countdown(stem, self._counter(stem, count), times=times):
            yield

    def fixed_turns(self, length: int, unrolled: int) -> Turns:
        turns, rest = divmod(length, stride := unrolled * self.lanes)
        if turns > 1:
            with self.loop("turns", turns, turns):
                yield stride, turns
        if straight := rest if turns > 1 else length:
            yield straight, 1

    def variable_turns(self, length: Count, count: Register, unrolled: int) -> Turns:
        """An unrolled loop, and then the rest one by one. The estimate calls the length `count`."""
        code, stride, left = self.code, unrolled * self.lanes, self._counter("left", count)
        turns, rest = divmod(length.most, stride)
        if length.factor % stride == 0:
            with code.repeated("count"), code.countdown("turns", left, stride, 1 / stride):
                yield stride, 0
            return
        top, last, end = (code.new_label(stem) for stem in ("turns", "rest", "end"))
        code.subs(left, left, stride)
        code.branch("lt", last)
        with code.repeated("count"), code.repeated(turns / length.most):
            code.place(top)
            yield stride, 0
            code.subs(left, left, stride)
            code.branch("ge", top)
        code.place(last)
        code.adds(left, left, stride)
        code.branch("eq", end)
        with code.countdown("value", left, times=rest):
            yield 1, 0
        code.place(end)

    def _counter(self, name: str, count: int | Register) -> Register:
        counter = self.code.virtual(name, self.core_family)
        (self.code.load_constant if isinstance(count, int) else self.code.mov)(counter, count)  # type: ignore[arg-type]
        return counter

    def load(self, place: Place, sizes: Sequence[int]) -> list[Register]:
        """A register for each of a batch of ways, of so many values each."""
        return [self._load(place, *sizes)]

    def store(self, formula: Formula, ways: Sequence[Way], place: Place) -> None:
        (way,) = ways
        self._store(self.compute(formula, way.known), place, way.size)

    def pointer_family(self, stream: Stream) -> Family:
        return self.core_family

    def takes_parts(self, step: SweepPass) -> bool:
        """Whether a way may have more than one value, and yet not fill its register."""
        return bool(step.pooled)

    def load_uniform(self, place: Place) -> Register:
        return self.load(place, [1])[0]

    def store_uniform(self, node: Formula, place: Place) -> None:
        if node.value != "wide_add":
            return self.store(node, [Way(0, 1, {})], place)
        for first, word in enumerate(self.code.uniforms[node], 2 * place.first):
            self._store(word, Place(place.cursor, np.dtype(np.int32), first), 1)

    def compute(self, formula: Formula, known: Known) -> Register:
        with self._reading(formula, known):
            return self._value(formula)

    def identity(self, reduction: Formula) -> Any:
        """A total of nothing."""
        if reduction.arguments[1:]:  # only a window can start from a value
            raise CannotCompute
        return self._filled(reduction.identity)

    def accumulate(self, reduction: Formula, total: Any, way: Way) -> Any:
        """Combines a way's terms with `total`, in place. For None, it returns them as a new total."""
        with self._reading(term := reduction.arguments[0], way.known):
            if total is None:
                return self._value(term)
            self._accumulate(reduction, total, way.size)
        return total

    def across(self, reduction: Formula, total: Register) -> Register:
        """Combines the lanes of a total."""
        return total

    @contextmanager
    def _reading(self, formula: Formula, known: Known) -> Iterator[None]:
        nodes = formula.nodes(lambda node: node in known or node in self.code.uniforms)
        usual, self._known = (self._known, self._uses), known
        self._uses = Counter([formula, *(argument for node in nodes for argument in node.arguments)])
        yield
        self._known, self._uses = usual

    def _value(self, node: Formula) -> Register:
        """A register with the node's value in its lanes. It must not be overwritten."""
        if node.is_constant:
            return self.code.invariant(
                (type(self), self.bits, node.is_real, bits_of(node)), lambda: self._filled(node)
            )
        if node in self.code.uniforms:
            register = self.code.uniforms[node]
            if self.lanes == 1 or Family.of(register) is Family.VECTOR:
                return register
            return self.code.invariant((self.bits, register), lambda: self._spread(register), after=node)
        if node not in self._known:
            self._known[node] = self._computed(node)
        return self._known[node]

    def _computed(self, node: Formula) -> Register:
        if node.operation == "table":  # its address, which may lie on the stack
            return self.code.argument(f"table{self.sweep.having('table').index(node)}", self.core_family)
        return self._value(*node.arguments) if node.operation == "kept" else self._emit(node)

    def _absorbs(self, node: Formula, *operations: str) -> bool:
        """Whether `node` is one of `operations`, and its only reader may merge it into one instruction."""
        is_fresh = node not in self._known and node not in self.code.uniforms
        return node.operation in operations and self._uses[node] == 1 and is_fresh

    def _terms(self, node: Formula) -> list[Formula]:
        """The terms of a sum, those of the sums inside it included."""
        inner = (self._terms(term) if self._absorbs(term, "add") else [term] for term in node.arguments)
        return [term for terms in inner for term in terms]

    def _result(self, mnemonic: str, *operands: Operand, family: Family | None = None) -> Register:
        self.code.emit(mnemonic, target := self.code.virtual("t", family or self.core_family), *operands)
        return target

    def _owned(self, node: Formula) -> Register:
        """A copy that may be overwritten. The allocator drops the move if nothing else needs the value."""
        return self._result("mov", self._value(node))

    def _spread(self, scalar: Register) -> Register:
        raise CannotCompute

    def _accumulate(self, reduction: Formula, total: Register, size: int) -> None:
        raise CannotCompute

    @abstractmethod
    def _filled(self, constant: Formula) -> Register: ...

    @abstractmethod
    def _emit(self, node: Formula) -> Register: ...

    @abstractmethod
    def _load(self, place: Place, size: int) -> Register: ...

    @abstractmethod
    def _store(self, value: Register, place: Place, size: int) -> None: ...


def bits_of(constant: Formula) -> int:
    return int(np.float32(constant.value).view(np.int32)) if constant.is_real else constant.value


def factors_of(term: Formula) -> tuple[Formula, ...]:
    """A sum of 64 bits takes only products."""
    if term.operation != "multiply":
        raise CannotCompute
    return term.arguments


def scalar_load(dtype: str | np.dtype) -> str:
    """The mnemonic that loads one value of this type, and extends it to a word."""
    kind = np.dtype(dtype)
    load = "ldrs" if kind.kind == "i" and kind.itemsize < 4 else "ldr"
    return load + ACCESS_SUFFIXES[kind.itemsize]
