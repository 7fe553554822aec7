"""Helium, on lanes of 8, 16 or 32 bits. Its floats flush subnormal numbers to zero, and have no division."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import filterfalse
from typing import Any

import numpy as np

from tvm_cmsis_ext.codegen.kernels.lanes.compiler import (
    CannotCompute,
    Compiler,
    Known,
    Place,
    Turns,
    Way,
    bits_of,
    factors_of,
)
from tvm_cmsis_ext.codegen.kernels.lanes.halfwords import HalfwordForm, Halfwords, Narrowing
from tvm_cmsis_ext.codegen.kernels.lanes.sweep import Stream, Sweep, SweepPass
from tvm_cmsis_ext.codegen.kernels.lanes.thumb2 import Thumb2
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.layers import Interval
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.allocation import Family, part_of
from tvm_cmsis_ext.machine.assembly import VECTOR_ACCESS_SUFFIXES, Routine
from tvm_cmsis_ext.machine.instruction import LR, Address, Instruction, Operand, Register, at
from tvm_cmsis_ext.machine.listing import Times

_INT8 = Interval.of_type("int8")
_WITH_SCALAR = {
    "subtract": "vsub.i",
    "multiply": "vmul.i",
    "high_multiply": "vqrdmulh.s",
    "saturating_add": "vqadd.s",
}
_ON_VECTORS = _WITH_SCALAR | {
    "minimum": "vmin.s",
    "maximum": "vmax.s",
    "and": "vand.i",
    "xor": "veor.i",
    "high_word": "vmulh.s",
    "rounded_word": "vrmulh.s",
    "shift_left": "vshl.s",
    "leading_zeros": "vclz.i",
}
_ACROSS = {"add": "vaddva.s", "maximum": "vmaxv.s"}


class Helium(Compiler):
    """A uniform value stays in a core register for as long as instructions can take it from there."""

    name, register_bits, most_held = "helium", 128, 7
    machines = tuple(machine for machine in Thumb2.machines if machine != "lr")  # that counts the loops
    narrow_operations = frozenset({"minimum", "maximum", "clamp", "xor", "lookup"})
    _mask = 0  # the bytes that predicated instructions take. A routine has one such number
    _is_partial = _widens = _shifts_multiply = False

    @classmethod
    def lowered(cls, node: Formula, sweep: Sweep) -> Formula:
        if not sweep.varies(node):
            return Thumb2.lowered(node, sweep)
        if node.operation == "shift_right" and not node.arguments[1].is_constant:
            return replace(node, operation="shift_left", arguments=(node.arguments[0], -node.arguments[1]))
        return node

    @classmethod
    def unrollings(cls, sweep: Sweep) -> list[int]:
        vectors = -(-sweep.length.most // 4)
        if sweep.having("pooled"):
            return [1, 2, 3][:vectors]  # a fifth vector would have to be saved
        if sweep.having("across"):
            return sorted({min(each, 4 if sweep.length.variable else vectors) for each in (1, 2, 4, 8)})
        return [each for each in (2, 4) if each * (4 if sweep.has_runs else 8) <= sweep.length.most]

    @cached_property
    def _core(self) -> Thumb2:
        return Thumb2(self.code, self.sweep, self.cpu)

    @property
    def scalar(self) -> Compiler:
        return self._core

    def begin(self, step: SweepPass, unrolled: int) -> int:
        super().begin(step, unrolled)
        self.step, self._halfwords, self._widens = step, Halfwords(self.sweep, step), False
        if self.bits == 32 and self._halfwords.are_worthwhile:
            self.bits, self._widens = 16, not all(self._halfwords.is_short(node) for node, _ in step.stores)
        # Shifts go to the multiplier if the integer pipe would have far more to do.
        work = Counter(node.operation for node in step.nodes if node not in step.loads and not node.is_real)
        elsewhere = work["multiply"] + work["high_multiply"] + work["lookup"]
        self._shifts_multiply = work.total() - 3 * elsewhere > 4
        if any(node.value == "maximum" for node in step.reductions):  # no mask can be set for these
            return 1 if self.sweep.length.factor % self.lanes else min(unrolled, 2)
        vectors = self.sweep.length.factor / self.lanes
        if unrolled == 4 and vectors % 4 and not vectors % 3 and not self.sweep.has_runs:
            return 3  # which needs no second loop for the rest
        return unrolled

    def compute(self, formula: Formula, known: Known) -> Register:
        """On eight lanes, the even and the odd ones widen in turn where a value needs 32 bits."""
        if self.bits != 16 or not self._widens or self._halfwords.is_short(formula):
            return super().compute(formula, known)
        code, narrowing = self.code, Narrowing.match(formula)
        wide = narrowing.wide if narrowing else formula
        sources = self._halfwords.sources_of(wide).items()
        shorts = {node: [self.compute(factor, known) for factor in factors] for node, factors in sources}
        halves: list[Register] = []
        for half in "bt":
            widening = {1: f"vmovl{half}.s", 2: f"vmull{half}.s"}
            words = {node: self._vector(widening[len(each)], *each) for node, each in shorts.items()}
            with self.in_lanes_of(32):
                halves.append(self._vector("vmov", self.compute(wide, words), typed=False))
            if narrowing:
                code.emit(f"vqrshrn{half}.s32", halves[0], halves[-1], narrowing.shift)
        result = halves[0]
        if not narrowing:
            code.vmovnt_i32(*halves)
            return result
        if narrowing.zero_point:
            code.vqadd_s16(result, result, self._scalar(Formula.of(narrowing.zero_point)))
        if self.sweep.output.dtype == "int8" and narrowing.limits == _INT8:
            code.vqmovnb_s16(result, result)  # the store keeps only the low byte of each lane
            return result
        short = Formula.operand(0, narrowing.bounds)
        return super().compute(short.clamp(narrowing.limits), {short: result})

    # Loops

    @contextmanager
    def loop(self, stem: str, count: int | Register, times: Times) -> Iterator[None]:
        """The innermost loop has lr, and costs nothing to repeat."""
        lines, start = self.code.lines, len(self.code.lines)
        yield
        body, lines[start:] = lines[start:], []
        is_outer = any(isinstance(line, Instruction) and LR in line.operands for line in body)
        if is_outer or self.is_masked:
            repeat = super().loop(stem, count, times)
        else:
            repeat = self.code.hardware_loop(stem, self._loop_count(count), times=times)
        with repeat:
            lines += body

    def _loop_count(self, count: int | Register) -> Register:
        if isinstance(count, int):
            self.code.load_constant(LR, count)
        return LR if isinstance(count, int) else count

    def takes_parts(self, step: SweepPass) -> bool:
        return True

    def fixed_turns(self, length: int, unrolled: int) -> Turns:
        """The last few values are predicated, or else a loop that masks its last lanes takes the rest."""
        part, rest = length % self.lanes, length if unrolled == 1 else length % (unrolled * self.lanes)
        is_straight = self.step.pooled or rest == part or (unrolled > 1 and length < unrolled * self.lanes)
        if part and not (is_straight and self._predicates(part)):
            yield from super().fixed_turns(length - rest, unrolled)
            yield from self._masked_turns(rest, rest, rest % 2)
        else:
            yield from super().fixed_turns(length, unrolled)

    def _predicates(self, lanes: int) -> bool:
        if any(node.value == "maximum" for node in self.step.reductions):
            return False
        if not self._mask:
            self._mask = lanes * self.bits // 8
            with self.code.hoisted():
                self.code.vctp_8(self._loop_count(self._mask))
        return self._mask == lanes * self.bits // 8

    def variable_turns(self, length: Count, count: Register, unrolled: int) -> Turns:
        code, stride = self.code, unrolled * self.lanes
        if unrolled == 1:
            with code.repeated("count"), code.repeated(1 / length.most):
                yield from self._masked_turns(count, length.most, length.factor % 2)
            return
        turns, rest = divmod(length.most, stride)
        if stride.bit_count() == 1:
            code.lsr(LR, count, stride.bit_length() - 1)
        else:
            code.udiv(LR, count, self._counter("stride", stride))
        with code.hardware_loop("turns", LR, True, times=turns / length.most), code.repeated("count"):
            yield stride, 0
        if length.factor % stride:
            yield from self._masked_turns(
                self._result("and", count, stride - 1), rest, length.factor % 2, True
            )

    def _masked_turns(
        self, count: int | Register, usual: int, may_be_odd: int, may_be_zero: bool = False
    ) -> Turns:
        """A mask must not split a lane that has widened."""
        with self.in_lanes_of(32 if self._widens and may_be_odd else self.bits):
            times, self.is_masked = -(-usual // self.lanes), True
            with self.code.tail_predicated_loop(
                "rest", self._loop_count(count), self.bits, may_be_zero, times
            ):
                yield self.lanes, times * isinstance(count, int)
            self.is_masked = False

    # Loads and stores

    def pointer_family(self, stream: Stream) -> Family:
        """An access that widens or narrows takes only a low register."""
        return Family.LOW if stream.itemsize < 4 and stream.step else Family.CORE

    def _masking(self, stem: str) -> str:
        """The stem of an instruction that must leave out the lanes beyond the run."""
        if not self._is_partial:
            return stem
        lines = self.code.lines
        for count in (1, 2, 3):  # a block that has just ended can take up to four
            if lines[-count - 1 :][0] == Instruction(f"vps{'t' * count}"):
                lines[-count - 1] = Instruction(f"vpst{'t' * count}")
                break
        else:
            self.code.vpst()
        return f"{stem}t"

    def _address(self, place: Place, size: int) -> Address:
        cursor, itemsize = place.cursor, place.dtype.itemsize
        if place.walks and cursor.position == place.offset:
            return cursor.step(size * itemsize)
        return cursor.at(place.offset, range(-127 * itemsize, 128 * itemsize, itemsize))

    def _fetched(self, dtype: np.dtype, address: Address) -> Register:
        is_extended = dtype.kind == "i" and 8 * dtype.itemsize < self.bits
        stem = self._masking(f"vldr{VECTOR_ACCESS_SUFFIXES[dtype.itemsize]}")
        return self._vector(f"{stem}.{'s' if is_extended else 'u'}", address)

    def _load(self, place: Place, size: int) -> Register:
        self._is_partial = size < self.lanes
        return self._fetched(place.dtype, self._address(place, size))

    def store(self, formula: Formula, ways: Sequence[Way], place: Place) -> None:
        (way,), self._is_partial = ways, ways[0].size < self.lanes
        limits = tuple(limit.value for limit in formula.arguments[1:]) if formula.operation == "clamp" else ()
        is_half = 16 * place.dtype.itemsize == self.bits and (
            self.bits == 32 or self._halfwords.is_short(formula)
        )
        if is_half and place.dtype.kind == "i" and limits == Interval.of_type(place.dtype.name):
            self._store(self._saturated(formula, way.known), place, way.size)
        else:
            super().store(formula, ways, place)

    def _saturated(self, clamp: Formula, known: Known) -> Register:
        """A clamp into the low half of each lane, which is all that a narrowing store keeps."""
        value, low, high = clamp.arguments
        shift = value.constant_of("shift_right") or 0
        rounds = 0 < shift <= self.bits // 2 and value.arguments[0].constant_of("add") == 1 << shift - 1
        rounds = rounds and not value.arguments[0].wraps and not HalfwordForm.of(value)
        is_one_sided = value.bounds.low >= low.value or value.bounds.high <= high.value
        if not rounds and self.bits == 32 and (is_one_sided or 0 < shift <= 16):
            return self.compute(clamp, known)  # as few instructions, whose results come sooner
        wide = value.arguments[0].arguments[0] if rounds else value
        result = self._vector("vmov", self.compute(wide, known), typed=False)
        self.code.emit(
            f"{'vqrshrnb' if rounds else 'vqmovnb'}.s{self.bits}", result, result, *[shift] * rounds
        )
        return result

    def _store(self, value: Register, place: Place, size: int) -> None:
        address, stem = self._address(place, size), f"vstr{VECTOR_ACCESS_SUFFIXES[place.dtype.itemsize]}"
        self.code.emit(f"{self._masking(stem)}.{self.bits}", value, address)

    def load_uniform(self, place: Place) -> Register:
        return self._core.load_uniform(place)

    def store_uniform(self, node: Formula, place: Place) -> None:
        self._core.store_uniform(node, place)

    # Reductions

    def identity(self, reduction: Formula) -> Any:
        if reduction.operation == "pooled" or reduction.is_real or reduction.arguments[1:]:
            return super().identity(reduction)
        words = self.code.virtual("total", Family.EVEN), self.code.virtual("upper", Family.ODD)
        for word in words[: 1 + (reduction.value == "wide_add")]:
            self.code.load_constant(word, reduction.identity.value)
        return words if reduction.value == "wide_add" else words[0]

    def accumulate(self, reduction: Formula, total: Register | None, way: Way) -> Register:
        self._is_partial = way.size < self.lanes
        return super().accumulate(reduction, total, way)

    def _accumulate(self, reduction: Formula, total: Any, size: int) -> None:
        term = reduction.arguments[0]
        if reduction.operation == "pooled":
            mnemonic = "vadd.i" if reduction.value == "add" else "vmax.s"
            self.code.emit(f"{mnemonic}{self.bits}", total, total, self._value(term))
        elif reduction.value == "wide_add":
            self.code.emit(f"vmlaldava.s{self.bits}", *total, *map(self._value, factors_of(term)))
        elif self.bits == 32:
            value, (stem, kind) = self._value(term), _ACROSS[reduction.value].split(".")
            self.code.emit(f"{self._masking(stem)}.{kind}32", total, value)
        elif term.operation == "multiply":  # the lanes that a load left out are zeros
            self.code.emit(f"vmladava.s{self.bits}", total, *map(self._value, term.arguments))
        else:
            self.code.emit(f"{_ACROSS[reduction.value]}{self.bits}", total, self._value(term))

    # Operations

    def _vector(self, mnemonic: str, *operands: Operand, typed: bool = True) -> Register:
        return self._result(f"{mnemonic}{self.bits if typed else ''}", *operands, family=Family.VECTOR)

    def _owned(self, node: Formula) -> Register:
        return self._vector("vmov", self._value(node), typed=False)

    def _filled(self, constant: Formula) -> Register:
        return self._spread(self._scalar(constant)) if bits_of(constant) else self._vector("vmov.i", 0)

    def _spread(self, scalar: Register) -> Register:
        return self._vector("vdup.", scalar)

    def _is_scalar(self, node: Formula) -> bool:
        return node.is_constant or (
            node in self.code.uniforms and Family.of(self.code.uniforms[node]).is_core
        )

    def _scalar(self, node: Formula) -> Register:
        return self._core.compute(Formula.of(bits_of(node)) if node.is_constant else node, {})

    def _last(self, node: Formula) -> Register:
        """The last operand of most instructions may be a core register."""
        return self._scalar(node) if self._is_scalar(node) else self._value(node)

    def _fused(self, form: HalfwordForm) -> Register:
        if not form.mnemonic.endswith("mlash"):
            return self._vector(f"{form.mnemonic}.s", self._value(form.first), self._value(form.second))
        factor, total = self._value(form.second), self._owned(form.first)
        self.code.emit(f"{form.mnemonic}.s16", total, factor, self._scalar(Formula.of(form.addend)))
        return total

    def _emit(self, node: Formula) -> Register:
        if (
            self.bits == 16
            and (form := HalfwordForm.of(node))
            and not self._halfwords.is_short(node.arguments[0])
        ):
            return self._fused(form)
        match node.operation, node.arguments:
            case "lookup", (index, base) if (table := node.table) is not None:
                shift = f"uxtw #{table.itemsize // 2}" * (table.itemsize > 1)
                return self._fetched(table.dtype, at(self._scalar(base), self._value(index), shift))
            case "add", _:
                return self._sum(self._terms(node))
            case "shift_right", (value, shift):
                return self._shift_right(value, shift.value)
            case "shift_left", (value, shift) if self._is_scalar(shift):
                self.code.vshl_s32(result := self._owned(value), self._scalar(shift))
                return result
            case "and", (value, mask) if mask.is_constant and mask.value == 2**31 - 1:
                self.code.vbic_i32(magnitude := self._owned(value), 2**31)
                return magnitude
            case "clamp", (value, low, high):
                return self._clamp(value, low, high)
            case "multiply", (value, _) if node.left_shift is not None:
                return self._vector("vshl.i", self._value(value), node.left_shift)
            case operation, (first, second) if operation in _WITH_SCALAR:
                if self._is_scalar(first) and operation != "subtract":
                    first, second = second, first
                return self._vector(_WITH_SCALAR[operation], self._value(first), self._last(second))
            case operation, arguments if operation in _ON_VECTORS:
                return self._vector(_ON_VECTORS[operation], *map(self._value, arguments))
        raise CannotCompute

    def _shift_right(self, value: Formula, shift: int) -> Register:
        if shift == 1 and self._absorbs(value, "add") and value.constant_of("add") == 1:
            inner = value.arguments[0]  # this is how `rounding_shift` avoids an overflow
            if self._absorbs(inner, "shift_right") and (more := inner.constant_of("shift_right")):
                return self._vector("vrshr.s", self._value(inner.arguments[0]), more + 1)
        if self._shifts_multiply and self.bits == 32:
            return self._vector("vqdmulh.s", self._value(value), self._scalar(Formula.of(2**31 >> shift)))
        return self._vector("vshr.s", self._value(value), shift)

    def _sum(self, terms: list[Formula]) -> Register:
        """Products with a scalar join through a multiply-accumulate, and the first can add a scalar too."""
        fused = {"multiply": "vmla"}
        if sum(max(map(abs, term.bounds)) for term in terms) < 2**31:  # this one saturates
            fused["high_multiply"] = "vqrdmlah"
        products = [
            term for term in terms if self._absorbs(term, *fused) and self._is_scalar(term.arguments[1])
        ]
        scalars = [term for term in terms if self._is_scalar(term)]
        others = [term for term in terms if term not in products + scalars]
        first = (others or products or scalars).pop(0)
        if scalars and self._absorbs(first, *fused):
            total, factor = self._owned(first.arguments[0]), self._value(first.arguments[1])
            mnemonic = {"multiply": "vmlas", "high_multiply": "vqrdmlash"}[first.operation]
            self.code.emit(f"{mnemonic}.s{self.bits}", total, factor, self._scalar(scalars.pop()))
        elif scalars:
            total = self._vector("vadd.i", self._value(first), self._scalar(scalars.pop()))
        else:
            total = self._owned(first) if products else self._value(first)
        for term in products:
            value, scalar = term.arguments
            self.code.emit(
                f"{fused[term.operation]}.s{self.bits}", total, self._value(value), self._scalar(scalar)
            )
        for term in others + scalars:
            total = self._vector("vadd.i", total, self._last(term))
        return total

    def _clamp(self, value: Formula, low: Formula, high: Formula) -> Register:
        below, above = value.bounds.low < low.value, value.bounds.high > high.value
        if self.bits == 32 and below and above and high.value in (127, 32767) and low.value == ~high.value:
            # A saturating shift to the top of the lane clamps both ends at once.
            unused_bits = shift = 31 - high.value.bit_length()
            if self._absorbs(value, "shift_right") and value.arguments[1].value <= unused_bits:
                value, shift = value.arguments[0], unused_bits - value.arguments[1].value
            return self._vector("vshr.s", self._vector("vqshl.s", self._value(value), shift), unused_bits)
        result = self._value(value)
        result = self._vector("vmax.s", result, self._value(low)) if below else result
        return self._vector("vmin.s", result, self._value(high)) if above else result


_REAL_WITH_SCALAR = {"add": "vadd.f", "subtract": "vsub.f", "multiply": "vmul.f"}
_REAL_UNARY = {
    "negative": "vneg.f32",
    "abs": "vabs.f32",
    "as_real": "vcvt.f32.s32",
    "truncate": "vcvt.s32.f32",
    "round_to_even": "vcvtn.s32.f32",
    "round_away": "vcvta.s32.f32",
}
_COMBINING = {"add": "vadd.f32", "maximum": "vmaxnm.f32"}
_RECIPROCAL_BITS = 0x7EF311C7  # less a float's bits, they are its reciprocal's to within 5%
_NEWTON_STEPS = 3  # each squares the error


def combine_lanes(code: Routine, operation: str, lanes: Sequence[Register]) -> None:
    """Leaves in the first of a vector's four lanes their sum or their maximum."""
    with code.reorderable():
        for kept, other in ((0, 1), (2, 3), (0, 2)):
            code.emit(_COMBINING[operation], lanes[kept], lanes[kept], lanes[other])


class FloatHelium(Helium):
    """Uniform values are computed in every lane. A square root, and most divisions, are left to the FPU."""

    @classmethod
    def lowered(cls, node: Formula, sweep: Sweep) -> Formula:
        match node.operation, node.arguments:
            case "quotient", (dividend, divisor):
                negated, estimate = -divisor, (_RECIPROCAL_BITS - divisor.reinterpreted()).reinterpreted()
                for _ in range(_NEWTON_STEPS):
                    estimate = estimate.apply(
                        "multiply_add", estimate.apply("multiply_add", negated, 1), estimate
                    )
                return dividend * estimate
            case "divide", (dividend, divisor) if (
                divisor.is_constant and 2**-100 < abs(divisor.value) < 2**100
            ):
                # One correction by the exact remainder rounds as a division does. It makes an infinity NaN.
                estimate = dividend * (1 / divisor.value)
                rest = estimate.apply("multiply_add", -divisor.value, dividend)
                corrected = rest.apply("multiply_add", 1 / divisor.value, estimate)
                return corrected.if_at_least(corrected, corrected, estimate)
        return node

    @classmethod
    def unrollings(cls, sweep: Sweep) -> list[int]:
        return [1 if sweep.output.dtype == "float32" else 2]

    @property
    def scalar(self) -> Compiler:
        return self

    def _predicates(self, lanes: int) -> bool:
        """A comparison would overwrite the mask."""
        return False

    def store_uniform(self, node: Formula, place: Place) -> None:
        if self._is_scalar(node):
            return super().store_uniform(node, place)
        value = self._value(node)
        with self.code.reorderable():
            self.code.vstr(part_of(value, 0), place.cursor.at(place.offset))

    def _accumulate(self, reduction: Formula, total: Register, size: int) -> None:
        self.code.emit(_COMBINING[reduction.value], total, total, self._value(reduction.arguments[0]))

    def across(self, reduction: Formula, total: Register) -> Register:
        with self.code.reorderable():
            combine_lanes(self.code, reduction.value, [part_of(total, lane) for lane in range(4)])
            return self._result("vmov", part_of(total, 0))

    def _emit(self, node: Formula) -> Register:
        if not node.is_real and not node.arguments[0].is_real:
            return super()._emit(node)
        for argument in filterfalse(self._is_scalar, node.arguments):  # before any spilled constant is made
            self._value(argument)
        match node.operation, node.arguments:
            case operation, (first, second) if operation in _REAL_WITH_SCALAR:
                if self._is_scalar(first) and operation != "subtract":
                    first, second = second, first
                return self._vector(_REAL_WITH_SCALAR[operation], self._value(first), self._last(second))
            case operation, (value,) if operation in _REAL_UNARY:
                return self._vector(_REAL_UNARY[operation], self._value(value), typed=False)
            case "reinterpret", (value,):
                return self._value(value)
            case "multiply_add" | "fused_multiply_add", (first, second, addend):
                return self._multiply_add(first, second, addend)
            case "if_greater" | "if_at_least" as test, (left, right, then, otherwise):
                choices = self._value(then), self._value(otherwise)
                compared = self._value(left), self._last(right)
                self.code.vcmp_f32("gt" if test == "if_greater" else "ge", *compared)
                return self._vector("vpsel", *choices, typed=False)
            case "divide", arguments if not self.sweep.varies(node):
                lanes = [part_of(self._value(each), 0) for each in arguments]
                with self.code.reorderable():
                    bits = self._result("vmov", self._result("vdiv.f32", *lanes, family=Family.SINGLE))
                return self._spread(bits)
        raise CannotCompute

    def _multiply_add(self, first: Formula, second: Formula, addend: Formula) -> Register:
        """vfma replaces its addend. vfmas adds a scalar, and replaces a factor."""
        if self._is_scalar(first):
            first, second = second, first
        if self._is_scalar(addend) and not self._is_scalar(second):
            factor, total = self._value(second), self._owned(first)
            self.code.vfmas_f32(total, factor, self._scalar(addend))
        else:
            factors, total = (self._value(first), self._last(second)), self._owned(addend)
            self.code.vfma_f32(total, *factors)
        return total
