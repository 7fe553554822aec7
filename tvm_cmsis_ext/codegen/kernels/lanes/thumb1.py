"""Thumb-1: on one value at a time, or on the four int8 channels that a pool finds in a word.

Constants wait in the high registers, and whatever else finds no low one waits in the frame.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, cast

from tvm_cmsis_ext.codegen.cursor import scalar_reach
from tvm_cmsis_ext.codegen.kernels.lanes.compiler import (
    CannotCompute,
    Compiler,
    Place,
    SweepDraft,
    Way,
    scalar_load,
)
from tvm_cmsis_ext.codegen.kernels.lanes.sweep import Sweep, SweepPass
from tvm_cmsis_ext.layers import Interval
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.allocation import Family, OutOfRegisters
from tvm_cmsis_ext.machine.assembly import ACCESS_SUFFIXES, CALLEE_SAVED, CORE_REGISTERS
from tvm_cmsis_ext.machine.instruction import Address, Register, at

_SHORT = 255 * 255  # a factor whose products with halfwords fit a word, with room for a carry
_INT16 = Interval.of_type("int16")
_MOST_IN_A_HALFWORD = 0xFFFF // 0xFF  # codes that it can sum
_IN_PLACE = {"multiply": "muls", "and": "ands", "xor": "eors"}
_SIGNS, _EVEN_BYTES = 0x80808080, 0x00FF00FF


def pools_words(sweep: Sweep) -> bool:
    """Whether it is one pool of int8 codes, whose channels make whole and so aligned words."""
    pooled, cells = sweep.having("pooled"), math.prod(axis.length.most for axis in sweep.window)
    if len(pooled) != 1 or sweep.length.factor % 4 or sweep.operands[0].dtype != "int8":
        return False
    is_exact = pooled[0].value == "maximum" or cells <= _MOST_IN_A_HALFWORD
    return is_exact and pooled[0].arguments[0].operation == "operand"


class Thumb1(Compiler):
    """Long multiplies are left to C.

    A total of four channels is their largest codes in one register, or two registers of sums of the codes
    raised by 128: of the whole words, and of their odd bytes."""

    name, core_family, most_cells = "thumb1", Family.LOW, 4
    machines = (*CORE_REGISTERS[:8], "r12", *CALLEE_SAVED[4:])
    _last_signed: tuple[
        Any, ...
    ] = ()  # of a load: where it ended, its offset, and the register that has that

    @classmethod
    def lowered(cls, node: Formula, sweep: Sweep) -> Formula:
        match node.operation, node.arguments:
            case "high_multiply", (x, factor) if factor.is_constant and x.is_within((-_SHORT, _SHORT)):
                high, low = divmod(factor.value + 2**15, 2**16)
                return (x * high + (x * (low - 2**15) >> 16)).rounding_shift(15)
            case "high_multiply", (x, factor) if x.is_within(_INT16) and not sweep.varies(factor):
                return (x * (factor >> 16) + (x * (factor & 0xFFFF) >> 16)).rounding_shift(15)
            case "clamp", (value, low, high) if value.bounds.low < low.value:
                if not value.fits_with(-low.value):
                    raise CannotCompute
                return (value - low).clamp(Interval(0, high.value - low.value)) + low
            case "pooled", (term, start) if node.value == "add":
                return Formula("add", (start, term.pooled("add").known_within(node.bounds)), node.bounds)
        return node

    @classmethod
    def unrollings(cls, sweep: Sweep) -> list[int]:
        longest = (
            1 if pools_words(sweep) else 2 if sweep.having("pooled") else 16 if sweep.having("across") else 8
        )
        return [unrolled for unrolled in (1, 2, 4, 8, 16) if unrolled <= min(longest, sweep.length.most)]

    @classmethod
    def next_spilled(cls, sweep: Sweep, code: SweepDraft, shortage: OutOfRegisters) -> Hashable:
        """Where every value needs more low registers than there are, gcc does better."""
        if shortage.family is Family.LOW and not (sweep.has_runs or sweep.having("pooled", "across")):
            raise shortage
        return code.least_used(cls.machines)

    def begin(self, step: SweepPass, unrolled: int) -> int:
        self.bits = 8 if step.pooled and pools_words(self.sweep) else 32
        return unrolled

    # Reductions

    def identity(self, reduction: Formula) -> Any:
        if self.lanes > 1 and reduction.value == "maximum":
            return self._result("mov", self._mask(_SIGNS))
        is_pair = self.lanes > 1 or reduction.value == "wide_add"
        return (
            (self._counter("total", 0), self._counter("total", 0)) if is_pair else super().identity(reduction)
        )

    def accumulate(self, reduction: Formula, total: Any, way: Way) -> Any:
        if self.lanes == 1:
            return super().accumulate(reduction, total, way)
        code, codes, signs = self.code, way.known[reduction.arguments[0]], self._mask(_SIGNS)
        if reduction.value == "maximum":
            return self._larger_bytes(total, codes, signs) if total else codes
        code.eors(codes, signs)
        code.ands(odd := self._result("lsrs", codes, 8), self._mask(_EVEN_BYTES))
        for each, term in zip(total or (), (codes, odd), strict=False):
            code.adds(each, each, term)
        return total or (codes, odd)

    def _mask(self, bits: int) -> Register:
        return self.code.invariant(bits, lambda: self._counter("mask", bits))

    def _larger_bytes(self, total: Register, codes: Register, signs: Register) -> Register:
        """Of the bits in which two bytes differ, the larger has the highest: over half of their value."""
        code = self.code
        code.eors(codes, total)
        code.eors(own := self._result("mov", total), signs)
        code.ands(own, codes)
        code.orrs(loses := self._result("lsrs", codes, 1), signs)
        code.subs(loses, loses, own)
        code.ands(loses, signs)
        code.ands(codes, self._result("subs", self._result("lsls", loses, 1), self._result("lsrs", loses, 7)))
        code.eors(total, codes)
        return total

    def _accumulate(self, reduction: Formula, total: Any, size: int) -> None:
        match reduction.value, reduction.arguments[0]:
            case "add", term:
                self.code.add(total, self._value(term))
            case "wide_add", term:
                sign = self._result("asrs", value := self._low(self._value(term)), 31)
                self.code.adds(total[0], total[0], value)
                self.code.adcs(total[1], sign)
            case "maximum", term:
                self._extreme("maximum", total, term)
            case _:
                raise CannotCompute

    def store(self, formula: Formula, ways: Sequence[Way], place: Place) -> None:
        """Four totals are finished one by one, unless they are the results already."""
        if self.lanes == 1 or (formula.operation, formula.value, place.dtype) == ("pooled", "maximum", "i1"):
            return super().store(formula, ways, place)
        (way,), (pooled,) = ways, self.sweep.having("pooled")
        later = {node: each for node, each in way.known.items() if isinstance(each, Place)}
        with self.in_lanes_of(32):
            totals = self._totals(pooled, way.known[pooled])
            for lane in range(way.size):
                known = {
                    node: self._load(each._replace(first=each.first + lane), 1)
                    for node, each in later.items()
                }
                known[pooled] = next(totals)
                self._store(self.compute(formula, known), place._replace(first=place.first + lane), 1)

    def _totals(self, pooled: Formula, total: Any) -> Iterator[Register]:
        """Each of the four channels' own."""
        if pooled.value == "maximum":
            for lane in range(4):
                yield self._result("sxtb", self._result("lsrs", total, 8 * lane) if lane else total)
            return
        pairs = self._result("subs", total[0], self._result("lsls", total[1], 8)), total[1]
        raised_by = self._counter("excess", 128 * math.prod(axis.length.factor for axis in self.sweep.window))
        for name in filter(None, (axis.length.variable for axis in self.sweep.window)):
            self.code.muls(raised_by, self.code.argument(name, Family.LOW))
        for lane in range(4):
            half = (
                self._result("uxth", pairs[lane]) if lane < 2 else self._result("lsrs", pairs[lane % 2], 16)
            )
            yield self._result("subs", half, raised_by)

    # Loads and stores

    def _load(self, place: Place, size: int) -> Any:
        """What is too wide for four lanes stays in its place, until `store` comes to each lane."""
        if (width := place.dtype.itemsize * size) > 4:
            return place
        if place.dtype.kind != "i" or width == 4:
            return self._result(f"ldr{ACCESS_SUFFIXES[width]}", self._address(place, width))
        # A load that extends the sign takes only a register as its offset, which the next may share.
        base, offset, *_ = place.cursor.at(place.offset, range(256))
        is_shared = self._last_signed[:2] == (len(self.code.lines), offset)
        index = self._last_signed[2] if is_shared else self._counter("offset", cast(int, offset))
        value = self._result(scalar_load(place.dtype), at(base, index))
        self._last_signed = len(self.code.lines), offset, index
        return value

    def _store(self, value: Register, place: Place, size: int) -> None:
        value, width = self._low(value), place.dtype.itemsize * size
        self.code.emit(f"str{ACCESS_SUFFIXES[width]}", value, self._address(place, width))

    def _address(self, place: Place, width: int) -> Address:
        return place.cursor.at(place.offset, scalar_reach(self.cpu.isa, width))

    # Operations

    def _filled(self, constant: Formula) -> Register:
        value = self._counter("k", constant.value)
        return self._result("mov", value, family=Family.HIGH) if self.code.is_hoisting else value

    def _value(self, node: Formula) -> Register:
        """A small constant takes no longer to make than to fetch from a high register."""
        if node in self.code.uniforms:
            return self.code.uniforms[node]
        return self._filled(node) if node.is_constant and 0 <= node.value < 256 else super()._value(node)

    def _low(self, register: Register) -> Register:
        return self._result("mov", register) if Family.of(register) is Family.HIGH else register

    def _emit(self, node: Formula) -> Register:
        match node.operation, node.arguments:
            case "lookup", (index, base) if (table := node.table) is not None:
                offset = self._value(index)
                offset = self._result("lsls", offset, table.itemsize // 2) if table.itemsize > 1 else offset
                return self._result(scalar_load(table.dtype), at(self._value(base), offset))
            case "add", (first, second) if second.is_constant:
                total = self._owned(first)
                if abs(second.value) < 256:
                    self.code.add_constant(total, total, second.value)
                else:
                    self.code.add(total, self._value(second))
                return total
            case "add" | "subtract", arguments:
                return self._result(f"{node.operation[:3]}s", *map(self._low, map(self._value, arguments)))
            case "and", (value, mask) if mask.is_constant and mask.value in (0xFF, 0xFFFF):
                return self._result("uxtb" if mask.value == 0xFF else "uxth", self._value(value))
            case "shift_right", (value, shift) if shift.is_constant:
                return self._result("asrs", self._value(value), shift.value)
            case "multiply", (value, _) if node.left_shift is not None:
                return self._result("lsls", self._value(value), node.left_shift)
            case "clamp", (value, low, high):
                return self._clamp(value, low, high)
            case "minimum" | "maximum", (first, second):
                return self._extreme(node.operation, self._owned(first), second)
            case operation, (first, second) if operation in _IN_PLACE:
                if second.is_constant or self._uses[first] > 1 or first in self.code.uniforms:
                    first, second = second, first
                other, target = self._low(self._value(second)), self._owned(first)
                self.code.emit(_IN_PLACE[operation], target, other)
                return target
        raise CannotCompute

    def _clamp(self, value: Formula, low: Formula, high: Formula) -> Register:
        """A lowered clamp's lower limit, if that matters, is 0: so one unsigned comparison tests both."""
        if value.bounds.low >= low.value:
            return self._extreme("minimum", self._owned(value), high)
        if value.bounds.high <= high.value:
            return self._extreme("maximum", self._owned(value), low)
        code, result, limit = self.code, self._owned(value), self._operand(high)
        code.cmp(result, limit)
        code.bls(within := code.new_label("within"))
        sign = self._result("asrs", result, 31)
        self._move(result, limit)
        code.bics(result, sign)
        code.place(within)
        return result

    def _extreme(self, operation: str, target: Register, other: Formula) -> Register:
        """Overwrites `target`."""
        code = self.code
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
