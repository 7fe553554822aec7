"""Thumb-1, on one value at a time. Constants wait in the high registers."""

from tvm_cmsis_ext.codegen.cursor import scalar_reach
from tvm_cmsis_ext.codegen.kernels.lanes.compiler import CannotCompute, Compiler, Place
from tvm_cmsis_ext.codegen.kernels.lanes.sweep import Sweep
from tvm_cmsis_ext.layers import Interval
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.allocation import Family
from tvm_cmsis_ext.machine.assembly import ACCESS_SUFFIXES, CALLEE_SAVED, CORE_REGISTERS
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Address, Register, at

_SHORT = 255 * 255  # a factor whose products with halfwords fit a word, with room for a carry
_IN_PLACE = {"multiply": "muls", "and": "ands", "xor": "eors", "subtract": "subs"}


class Thumb1(Compiler):
    """Long multiplies and reductions are left to C."""

    name, core_family = "thumb1", Family.LOW
    machines = (*CORE_REGISTERS[:8], "r12", *CALLEE_SAVED[4:])

    @classmethod
    def lowered(cls, node: Formula, sweep: Sweep) -> Formula:
        match node.operation, node.arguments:
            case "high_multiply", (value, factor) if factor.is_constant and value.is_within(
                (-_SHORT, _SHORT)
            ):
                high, low = divmod(factor.value + 2**15, 2**16)
                return (value * high + (value * (low - 2**15) >> 16)).rounding_shift(15)
            case "clamp", (value, low, high) if value.bounds.low < low.value:
                if not value.fits_with(-low.value):
                    raise CannotCompute
                return (value - low).clamp(Interval(0, high.value - low.value)) + low
            case "across" | "pooled", _:
                raise CannotCompute
        return node

    @classmethod
    def unrollings(cls, sweep: Sweep) -> list[int]:
        return [unrolled for unrolled in (2, 4, 8) if unrolled <= sweep.length.most]

    def _filled(self, constant: Formula) -> Register:
        value = self._counter("k", constant.value)
        return self._result("mov", value, family=Family.HIGH) if self.code.is_hoisting else value

    def _load(self, place: Place, size: int) -> Register:
        return self._fetched(place.dtype.kind, place.dtype.itemsize, self._address(place))

    def _store(self, value: Register, place: Place, size: int) -> None:
        value = self._result("mov", value) if Family.of(value) is Family.HIGH else value
        self.code.emit(f"str{ACCESS_SUFFIXES[place.dtype.itemsize]}", value, self._address(place))

    @staticmethod
    def _address(place: Place) -> Address:
        return place.cursor.at(place.offset, scalar_reach(Isa.THUMB1, place.dtype.itemsize))

    def _fetched(self, kind: str, size: int, address: Address) -> Register:
        """A load that extends the sign takes only a register as its offset."""
        suffix, is_indexed = ACCESS_SUFFIXES[size], isinstance(address.offset, Register)
        is_signed = kind == "i" and size < 4
        value = self._result(f"ldr{'s' * (is_signed and is_indexed)}{suffix}", address)
        return self._result(f"sxt{suffix}", value) if is_signed and not is_indexed else value

    def _emit(self, node: Formula) -> Register:
        match node.operation, node.arguments:
            case "lookup", (index, base) if (table := node.table) is not None:
                offset = self._value(index)
                offset = self._result("lsls", offset, table.itemsize // 2) if table.itemsize > 1 else offset
                return self._fetched(table.dtype.kind, table.itemsize, at(self._value(base), offset))
            case "add", (first, second) if second.is_constant:
                total = self._owned(first)
                if abs(second.value) < 256:
                    self.code.add_constant(total, total, second.value)
                else:
                    self.code.add(total, self._value(second))
                return total
            case "add" | "subtract", (first, second) if not first.is_constant:
                return self._result(f"{node.operation[:3]}s", self._value(first), self._value(second))
            case "shift_right", (value, shift) if shift.is_constant:
                return self._result("asrs", self._value(value), shift.value)
            case "multiply", (value, _) if node.left_shift is not None:
                return self._result("lsls", self._value(value), node.left_shift)
            case "clamp", (value, low, high):
                return self._clamp(value, low, high)
            case "minimum" | "maximum", (first, second):
                return self._extreme(node.operation, first, second)
            case operation, (first, second) if operation in _IN_PLACE:
                first, second = (second, first) if second.is_constant else (first, second)
                other, target = self._value(second), self._owned(first)
                self.code.emit(_IN_PLACE[operation], target, other)
                return target
        raise CannotCompute

    def _clamp(self, value: Formula, low: Formula, high: Formula) -> Register:
        """A lowered clamp's lower limit, if that matters, is 0: so one unsigned comparison tests both."""
        if value.bounds.low >= low.value:
            return self._extreme("minimum", value, high)
        if value.bounds.high <= high.value:
            return self._extreme("maximum", value, low)
        code, result, limit = self.code, self._owned(value), self._operand(high)
        code.cmp(result, limit)
        code.bls(within := code.new_label("within"))
        sign = self._result("asrs", result, 31)
        self._move(result, limit)
        code.bics(result, sign)
        code.place(within)
        return result

    def _extreme(self, operation: str, value: Formula, other: Formula) -> Register:
        code, target = self.code, self._owned(value)
        if other.bounds == (0, 0):
            code.emit("bics" if operation == "maximum" else "ands", target, self._result("asrs", target, 31))
            return target
        code.cmp(target, limit := self._operand(other))
        code.emit("bge" if operation == "maximum" else "ble", kept := code.new_label("kept"))
        self._move(target, limit)
        code.place(kept)
        return target

    def _operand(self, node: Formula) -> int | Register:
        """A constant or a register, for a comparison or a move."""
        return node.value if node.is_constant and 0 <= node.value < 256 else self._value(node)

    def _move(self, target: Register, source: int | Register) -> None:
        self.code.emit("movs" if isinstance(source, int) else "mov", target, source)

    def _owned(self, node: Formula) -> Register:
        source = self._operand(node)
        self._move(target := self.code.virtual("t", Family.LOW), source)
        return target
