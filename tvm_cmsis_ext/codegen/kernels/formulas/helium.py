"""A formula on the lanes of a Helium vector."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from tvm_cmsis_ext.codegen.kernels.formulas.compiler import Compiler, OutOfRegisters, Source, times_of
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.assembly import VECTOR_ACCESS_SUFFIXES, Routine
from tvm_cmsis_ext.machine.instruction import LR, Address, Operand, Register, at

_WITH_SCALAR = {"subtract": "vsub.i", "multiply": "vmul.i", "high_multiply": "vqrdmulh.s"}
_VECTORS_ONLY = {"minimum": "vmin.s", "maximum": "vmax.s", "and": "vand.i", "xor": "veor.i"}


class HeliumCompiler(Compiler):
    """An operand in a core register stands for that value in every lane."""

    register_bits = 128
    lane_operations = frozenset({"minimum", "maximum", "clamp", "xor", "lookup"})

    def __init__(self, code: Routine, bits: int) -> None:
        super().__init__(code, bits)
        self._core.remove("lr")  # it counts the hardware loops
        self._vectors = [f"q{number}" for number in range(8)]
        self._has_predicate = self._shifts_multiply = False
        self._loop_registers: dict[str, Register] = {}

    @contextmanager
    def borrowed(self, name: str, source: Source) -> Iterator[Register]:
        if name not in self._loop_registers:
            self._loop_registers[name] = self.core_register(name)
        yield self.fetch(self._loop_registers[name], source)

    def inner_loop(self, stem: str, count: Source) -> AbstractContextManager[None]:
        return self.code.hardware_loop(stem, self._loop_count(count), times=times_of(stem, count))

    def masked_loop(self, stem: str, values: Source, typical: int = 0) -> AbstractContextManager[None]:
        """Runs a vector at a time over any number of values, masking the lanes beyond the last.

        The estimate takes a number that is not known yet as `typical`.
        """
        times = -(-(values if isinstance(values, int) else typical) // self.lanes)
        return self.code.tail_predicated_loop(stem, self._loop_count(values), self.bits, True, times)

    def _loop_count(self, count: Source) -> Register:
        return count if isinstance(count, Register) else self.fetch(LR, count)

    def constant(self, value: int) -> Register:
        key = "vector", self.bits, value
        if key not in self._constants:
            self._constants[key] = self._new_register(f"k{len(self._constants)}")
            with self.hoisted():
                self.code.emit(f"vdup.{self.bits}", self._constants[key], self.fetch(LR, value))
        return self._constants[key]

    def load(self, dtype: str, address: Address, count: int) -> Register:
        return self._result(self._load_mnemonic(np.dtype(dtype)), address)

    def store(self, dtype: str, value: Register, address: Address, count: int) -> None:
        mnemonic = f"vstr{VECTOR_ACCESS_SUFFIXES[np.dtype(dtype).itemsize]}"
        if count < self.lanes:
            self.predicate(count)
            self.code.vpst()
            mnemonic += "t"
        self.code.emit(f"{mnemonic}.{self.bits}", value, address)
        self.release(value)

    def predicate(self, count: int) -> None:
        """Enables the first `count` lanes of predicated instructions. A routine has one such count."""
        if not self._has_predicate:
            self._has_predicate = True
            with self.hoisted():
                self.code.emit(f"vctp.{self.bits}", self.fetch(LR, count))

    def _load_mnemonic(self, kind: np.dtype) -> str:
        is_extended = kind.kind == "i" and 8 * kind.itemsize < self.bits
        return f"vldr{VECTOR_ACCESS_SUFFIXES[kind.itemsize]}.{'s' if is_extended else 'u'}"

    def _new_register(self, name: str) -> Register:
        if not self._vectors:
            raise OutOfRegisters
        return self.code.register(name, self._vectors.pop(0))

    def _begin(self, formula: Formula, known: dict[Formula, Register]) -> None:
        """Shifts go to the multiplier if the integer pipe would have far more to do."""
        super()._begin(formula, known)
        work = Counter(node.operation for node in formula.nodes(known.__contains__) if node.arguments)
        elsewhere = work["multiply"] + work["high_multiply"] + work["lookup"]
        self._shifts_multiply = work.total() - 3 * elsewhere > 4

    def _emit(self, node: Formula) -> Register:
        if node.table is not None:
            return self._look_up(self.tables[node], node.table, *node.arguments)
        first, second = node.arguments[:2]
        match node.operation:
            case "add":
                return self._sum(self._terms(node))
            case "shift_right" if self._shifts_multiply and len(self._core) > 3:
                return self._result("vqdmulh.s", *self._vectors_of(first), self.scalar(2**31 >> second.value))
            case "shift_right":
                return self._result("vshr.s", *self._vectors_of(first), second.value)
            case "and" if second.value == 2**31 - 1:
                magnitude = self._owned(first)
                self.code.vbic_i32(magnitude, 2**31)
                return magnitude
            case "clamp":
                return self._clamp(node)
            case "multiply" if (shift := node.left_shift) is not None and not self._is_scalar(first):
                return self._result("vshl.i", *self._vectors_of(first), shift)
            case "multiply" if self._is_scalar(first):
                first, second = second, first
        if node.operation in _WITH_SCALAR and self._is_scalar(second):
            return self._result(
                _WITH_SCALAR[node.operation], *self._vectors_of(first), self._scalar_of(second)
            )
        return self._result((_WITH_SCALAR | _VECTORS_ONLY)[node.operation], *self._vectors_of(first, second))

    def _result(self, mnemonic: str, *operands: Operand) -> Register:
        target = self.temporary()
        self.code.emit(f"{mnemonic}{self.bits}", target, *operands)
        return target

    def _is_scalar(self, node: Formula) -> bool:
        return node.is_constant or (node in self._values and not _is_vector(self._values[node]))

    def _scalar_of(self, node: Formula) -> Register:
        return self.scalar(node.value) if node.is_constant else self._read(node)[0]

    def _vectors_of(self, *nodes: Formula) -> list[Register]:
        """As `_read`, with each scalar operand spread over a vector."""
        registers = [self._value(node) for node in nodes]
        spread = {each: self._result("vdup.", each) for each in registers if not _is_vector(each)}
        self._read(*nodes)
        self.release(*spread.values())
        return [spread.get(register, register) for register in registers]

    def _owned(self, node: Formula) -> Register:
        """A temporary with the value of `node`, which may be overwritten."""
        (source,) = self._vectors_of(node)
        target = self.temporary()
        if target != source:
            self.code.vmov(target, source)
        return target

    def _look_up(self, base: Register, table: np.ndarray, index: Formula) -> Register:
        self._value(index)
        target = self.temporary()  # a gather must not overwrite its offsets
        shift = table.itemsize // 2
        address = at(base, self._vectors_of(index)[0], f"uxtw #{shift}" if shift else "")
        self.code.emit(f"{self._load_mnemonic(table.dtype)}{self.bits}", target, address)
        return target

    def _sum(self, terms: list[Formula]) -> Register:
        """Products with a scalar join through a multiply-accumulate, and the first can add a scalar too."""
        fused = {"multiply": "vmla.s32"}
        if sum(max(map(abs, term.bounds)) for term in terms) < 2**31:  # this one saturates
            fused["high_multiply"] = "vqrdmlah.s32"
        products = [
            term
            for term in terms
            if any(self._absorbs(term, kind) for kind in fused) and self._is_scalar(term.arguments[1])
        ]
        scalars = [term for term in terms if self._is_scalar(term)]
        others = [term for term in terms if term not in products + scalars]
        first = (others or products or scalars).pop(0)
        if scalars and self._absorbs(first, "multiply") and first.arguments[1].is_constant:
            total = self._owned(first.arguments[0])
            self.code.vmlas_s32(total, self._value(first.arguments[1]), self._scalar_of(scalars.pop()))
        elif scalars:
            total = self._result("vadd.i", *self._vectors_of(first), self._scalar_of(scalars.pop()))
        else:
            total = self._owned(first)
        for term in products:
            value, factor = term.arguments
            self.code.emit(fused[term.operation], total, *self._vectors_of(value), self._scalar_of(factor))
        for term in others + scalars:
            addend = self._scalar_of(term) if term in scalars else self._read(term)[0]
            self.code.vadd_i32(total, total, addend)
        return total

    def _clamp(self, node: Formula) -> Register:
        value, low, high = node.arguments
        below, above = value.bounds.low < low.value, value.bounds.high > high.value
        if self.bits == 32 and below and above and high.value in (127, 32767) and low.value == ~high.value:
            # A saturating shift to the top of the lane clamps both ends at once.
            unused_bits = shift = 31 - high.value.bit_length()
            if self._absorbs(value, "shift_right") and value.arguments[1].value <= unused_bits:
                value, shift = value.arguments[0], unused_bits - value.arguments[1].value
            result = self._result("vqshl.s", *self._vectors_of(value), shift)
            self.code.vshr_s32(result, result, unused_bits)
            return result
        (result,) = self._vectors_of(value)
        for mnemonic, limit, is_needed in (("vmax.s", low, below), ("vmin.s", high, above)):
            if is_needed:
                result = self._result(mnemonic, result, self._value(limit))
                self.release(result)
        return self.temporary()


def _is_vector(register: Register) -> bool:
    return register.machine.startswith("q")
