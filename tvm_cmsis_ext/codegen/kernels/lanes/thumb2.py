"""Thumb-2 with the DSP extension: on one value, or on the bytes or halfwords of a word."""

from collections.abc import Sequence
from typing import Any

from tvm_cmsis_ext.codegen.cursor import scalar_reach
from tvm_cmsis_ext.codegen.kernels.lanes.compiler import (
    CannotCompute,
    Compiler,
    Place,
    Way,
    bits_of,
    factors_of,
    scalar_load,
)
from tvm_cmsis_ext.codegen.kernels.lanes.sweep import Sweep, SweepPass
from tvm_cmsis_ext.layers import Interval
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.assembly import ACCESS_SUFFIXES, CALLEE_SAVED, is_immediate
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Address, Operand, Register, at

_INT16 = Interval.of_type("int16")
_LONGEST_STRAIGHT_RUN = 32
_WITH_IMMEDIATE = {"subtract": "sub", "and": "and", "xor": "eor", "shift_right": "asr", "shift_left": "lsl"}
_ON_REGISTERS = {
    "multiply": "mul",
    "high_word": "smmul",
    "rounded_word": "smmulr",
    "saturating_add": "qadd",
    "unsigned_divide": "udiv",
    "leading_zeros": "clz",
}
_WITH_ADDEND = {"multiply": "mla", "high_word": "smmla", "rounded_word": "smmlar"}
_MERGED = (*_WITH_ADDEND, "shift_right")  # into an addition


class Thumb2(Compiler):
    name, machines = "dsp", ("r0", "r1", "r2", "r3", "r12", "lr", *CALLEE_SAVED)
    narrow_operations = frozenset({"minimum", "maximum", "clamp", "xor"})
    _sums_bytes = False  # a total of four channels is two registers: the even ones, and the odd ones
    _walks = True  # if not, loads take offsets: two that move the same pointer would not overlap

    @classmethod
    def lowered(cls, node: Formula, sweep: Sweep) -> Formula:
        """`smmulr` divides by 2**32, so a factor is doubled. If that wraps it, the other is added back."""
        if node.operation != "high_multiply":
            return node
        value, factor = node.arguments
        twice, twice_value = factor.apply("multiply", 2), value.apply("multiply", 2)
        if factor.is_within((-(2**30), 2**30 - 1)):
            return Formula("rounded_word", (value, twice), node.bounds)
        if factor.bounds.low < 2**30 and value.is_within((-(2**30), 2**30 - 1)):
            return Formula("rounded_word", (twice_value, factor), node.bounds)
        lost = value if factor.bounds.low >= 2**30 else value & (twice >> 31)
        lost = lost - (value & (factor >> 31)) if factor.bounds.low < 0 else lost
        return Formula("add", (lost, Formula("rounded_word", (value, twice))), node.bounds)

    @classmethod
    def unrollings(cls, sweep: Sweep) -> list[int]:
        if sweep.having("pooled", "across"):
            whole = [sweep.length.most] * (8 < sweep.length.most <= _LONGEST_STRAIGHT_RUN)
            choices = (
                [1, 2, 3, 4] if sweep.having("pooled") else [1, 2, 4, 8, *[16] * sweep.is_load_bound, *whole]
            )
        else:  # each run would enter a loop for just two or three turns
            choices = [4] if sweep.has_runs and 4 <= sweep.length.most < 8 else [2, 4, 8, 16]
        return [unrolled for unrolled in choices if unrolled <= sweep.length.most]

    def begin(self, step: SweepPass, unrolled: int) -> int:
        super().begin(step, unrolled)
        self._walks = unrolled <= 2 or len(step.loads) > 1
        sums = [node for node in step.pooled if node.value == "add" and node.is_within(_INT16)]
        has_bytes = {self.sweep.streams[index].dtype for index in step.loads.values()} == {"int8"}
        self._sums_bytes = (
            has_bytes and len(step.pooled) == 1 and any(node.arguments[0] in step.loads for node in sums)
        )
        if self.sweep.length.most < (
            2 if not step.reductions else 8 if step.reductions[0].value == "maximum" else 4
        ):
            self.bits, self._sums_bytes = 32, False
        elif self._sums_bytes:
            self.bits = 8
        return -(-unrolled // 2) if self.lanes > 1 and self.sweep.is_load_bound else unrolled

    # Loads and stores

    def _address(self, place: Place, size: int) -> Address:
        if place.walks:
            return place.cursor.stream(place.offset, self.cpu.timing, size * place.dtype.itemsize)
        return place.cursor.at(place.offset, scalar_reach(Isa.DSP, 4))

    def _load(self, place: Place, size: int) -> Register:
        place = place._replace(walks=place.walks and self._walks)
        return self._result(scalar_load(place.dtype) if size == 1 else "ldr", self._address(place, size))

    def _store(self, value: Register, place: Place, size: int) -> None:
        if size == 3:
            self._store(value, place, 2)
            value, place, size = self._result("lsr", value, 16), place._replace(first=place.first + 2), 1
        self.code.emit(
            f"str{ACCESS_SUFFIXES[place.dtype.itemsize * size]}", value, self._address(place, size)
        )

    def store(self, formula: Formula, ways: Sequence[Way], place: Place) -> None:
        if not self._sums_bytes:
            return super().store(formula, ways, place)
        (way,), (pooled,) = ways, self.sweep.having("pooled")
        with self.in_lanes_of(32):
            for lane in range(way.size):
                pair = way.known[pooled][lane % 2]
                total = self._result("sxth", pair) if lane < 2 else self._result("asr", pair, 16)
                self._store(
                    self.compute(formula, {pooled: total}), place._replace(first=place.first + lane), 1
                )

    # Reductions

    def identity(self, reduction: Formula) -> Any:
        if self._sums_bytes or reduction.value == "wide_add":
            return self._counter("total", 0), self._counter("total", 0)
        return super().identity(reduction)

    def accumulate(self, reduction: Formula, total: Any, way: Way) -> Any:
        if not self._sums_bytes:
            return super().accumulate(reduction, total, way)
        codes = way.known[reduction.arguments[0]]
        if total is None:
            return self._halfwords(codes)
        self.code.sxtab16(total[0], total[0], codes)
        self.code.sxtab16(total[1], total[1], codes, "ror #8")
        return total

    def _halfwords(self, word: Register) -> list[Register]:
        """The lanes of a word, two to a register."""
        return (
            [word] if self.bits == 16 else [self._result("sxtb16", word, *turn) for turn in ([], ["ror #8"])]
        )

    def _accumulate(self, reduction: Formula, total: Any, size: int) -> None:
        term = reduction.arguments[0]
        if reduction.value == "wide_add":
            self.code.emit("smlal" if size == 1 else "smlald", *total, *map(self._value, factors_of(term)))
        elif reduction.value == "maximum":
            value = self._value(term)
            self._select("maximum", total, total, self._spread(value) if size < self.lanes else value, term)
        elif size == 1:
            with self.in_lanes_of(32):
                self._add(total, total, term)
        else:
            with self.in_lanes_of(16):
                ones = [] if term.operation == "multiply" else [[self._value(Formula.of(1))] * 2]
            pairs = [self._pairs_of(each) for each in (term.arguments if not ones else [term])]
            for first, second in zip(*pairs, *ones, strict=False):
                self.code.smlad(total, first, second, total)

    def _pairs_of(self, node: Formula) -> list[Register]:
        known: dict[Any, Any] = self._known
        if (node, "pairs") not in known:
            known[node, "pairs"] = self._halfwords(self._value(node))
        return known[node, "pairs"]

    def across(self, reduction: Formula, total: Register) -> Register:
        if self.lanes == 1 or reduction.value != "maximum":
            return total
        for bits in (16, 8)[: self.lanes // 2]:
            self._select("maximum", total, total, self._result("lsr", total, bits), reduction)
        return self._result(f"sxt{ACCESS_SUFFIXES[self.bits // 8]}", total)

    # Operations

    def _filled(self, constant: Formula) -> Register:
        lanes = (bits_of(constant) % 2**self.bits << self.bits * lane for lane in range(self.lanes))
        return self._counter("k", sum(lanes))

    def _spread(self, scalar: Register) -> Register:
        lanes = self._result("mov", scalar)
        for width in (16, 8)[: self.lanes // 2][::-1]:
            self.code.bfi(lanes, lanes, width, width)
        return lanes

    def _operand(self, node: Formula) -> int | Register:
        is_small = node.is_constant and self.lanes == 1 and is_immediate(node.value)
        return node.value if is_small else self._value(node)

    def _shifted(self, node: Formula) -> list[Operand]:
        """A last operand, which passes the barrel shifter if it is a shift by a constant."""
        if self._absorbs(node, "shift_right") and (places := node.constant_of("shift_right")):
            return [self._value(node.arguments[0]), f"asr #{places}"]
        if self._absorbs(node, "multiply") and node.left_shift:
            return [self._value(node.arguments[0]), f"lsl #{node.left_shift}"]
        return [self._operand(node)]

    def _emit(self, node: Formula) -> Register:
        match node.operation, node.arguments:
            case "lookup", (index, base) if (table := node.table) is not None:
                load, size, start = scalar_load(table.dtype), table.itemsize, self._value(base)
                if index.is_constant and index.value * size in scalar_reach(Isa.DSP, size):
                    return self._result(load, at(start, index.value * size))
                return self._result(load, at(start, self._value(index), f"lsl #{size // 2}" * (size > 1)))
            case "add", _:
                return self._sum(self._terms(node))
            case "subtract", (first, second) if first.is_constant:
                return self._result("rsb", self._value(second), self._operand(first))
            case "multiply", (value, _) if node.left_shift is not None:
                return self._result("lsl", self._value(value), node.left_shift)
            case "and", (value, mask) if mask.is_constant and mask.value & (mask.value + 1) == 0 < mask.value:
                width, low = mask.value.bit_length(), value.constant_of("shift_right")
                if self._absorbs(value, "shift_right") and low and low + width <= 32:
                    return self._result("ubfx", self._value(value.arguments[0]), low, width)
                return self._result("ubfx", self._value(value), 0, width)
            case "clamp", (value, low, high):
                return self._clamp(value, low, high)
            case "minimum" | "maximum", (first, second):
                return self._extreme(node.operation, self._value(first), first, second)
            case operation, (first, second) if operation in _WITH_IMMEDIATE:
                source = self._value(first)
                last = [self._operand(second)] if operation.startswith("shift") else self._shifted(second)
                return self._result(_WITH_IMMEDIATE[operation], source, *last)
            case operation, arguments if operation in _ON_REGISTERS:
                return self._result(_ON_REGISTERS[operation], *map(self._value, arguments))
        raise CannotCompute

    def _sum(self, terms: list[Formula]) -> Register:
        """It starts from a term that no instruction could take in along with the addition."""
        first, *others = sorted(terms, key=lambda term: self._absorbs(term, *_MERGED))
        if not any(map(self.sweep.varies, terms)):  # no partial sum should wait for a deep term
            for term in terms:
                for part in term.arguments if self._absorbs(term, *_MERGED) else [term]:
                    if not part.is_constant:
                        self._value(part)
        total = self._value(first)
        for term in others:
            total = self._add(self.code.virtual("t"), total, term)
        return total

    def _add(self, target: Register, total: Register, term: Formula) -> Register:
        if term.is_constant and abs(term.value) < 4096:
            self.code.emit("add" if term.value > 0 else "sub", target, total, abs(term.value))
        elif self._absorbs(term, *_WITH_ADDEND) and not term.left_shift:
            self.code.emit(_WITH_ADDEND[term.operation], target, *map(self._value, term.arguments), total)
        else:
            self.code.add(target, total, *self._shifted(term))
        return target

    def _clamp(self, value: Formula, low: Formula, high: Formula) -> Register:
        is_power = high.value > 0 and high.value & (high.value + 1) == 0
        if self.lanes == 1 and is_power and low.value in (0, ~high.value):
            width = high.value.bit_length() + bool(low.value)
            source = self._shifted(value) if value.operation == "shift_right" else [self._value(value)]
            return self._result("ssat" if low.value else "usat", width, *source)
        result = self._value(value)
        if value.bounds.low < low.value:
            result = self._extreme("maximum", result, value, low)
        return self._extreme("minimum", result, value, high) if value.bounds.high > high.value else result

    def _extreme(self, operation: str, register: Register, value: Formula, other: Formula) -> Register:
        """`register` holds something within the bounds of `value`, or of a halfword."""
        if self.lanes == 1 and other.bounds == (0, 0):
            return self._result("bic" if operation == "maximum" else "and", register, register, "asr #31")
        return self._select(operation, self.code.virtual("t"), register, self._value(other), value, other)

    def _select(
        self, operation: str, target: Register, first: Register, second: Register, *nodes: Formula
    ) -> Register:
        """The "minimum" or "maximum" of each pair of lanes, which lie within the bounds of `nodes`."""
        if self.lanes > 1 or all(
            node.is_within(_INT16) for node in nodes
        ):  # an upper half is then just a sign
            self._result(f"ssub{min(self.bits, 16)}", first, second)
            self.code.sel(target, *((first, second) if operation == "maximum" else (second, first)))
            return target
        if target != first:
            self.code.mov(target, first)
        self.code.cmp(target, second)
        self.code.it(condition := "lt" if operation == "maximum" else "gt")
        self.code.emit(f"mov{condition}", target, second)
        return target
