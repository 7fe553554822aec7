"""Float arithmetic on four lanes. Helium flushes subnormal numbers to zero, and has no division."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from tvm_cmsis_ext.codegen.cursor import Cursor
from tvm_cmsis_ext.codegen.kernels.floats.arithmetic import Arithmetic, CannotCompute, Value, bits_of
from tvm_cmsis_ext.codegen.kernels.floats.functions import LEAST_SIGNIFICAND
from tvm_cmsis_ext.codegen.kernels.floats.tanh_table import INDEX_BITS
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.assembly import VECTOR_ACCESS_SUFFIXES, Routine
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.instruction import Address, Instruction, Register, at
from tvm_cmsis_ext.machine.listing import Times

_REACH = range(-508, 509)
_COMBINING = {"add": "vadd.f32", "larger": "vmaxnm.f32"}
_PLAIN = {"add": "vadd.f32", "subtract": "vsub.f32", "multiply": "vmul.f32"}
_RECIPROCAL_BITS = 0x7EF311C7  # less a float's bits, they are its reciprocal's to within 5%
_NEWTON_STEPS = 3  # each squares the error


def without_division(formula: Formula) -> Formula:
    """What can be divided by multiplying. Any other division, and a square root, is left to the FPU."""

    def spelled(node: Formula) -> Formula:
        match node.operation, node.arguments:
            case "quotient", (dividend, divisor):
                negated, estimate = -divisor, divisor.apply("rough_reciprocal")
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

    return formula.rewritten(spelled)


class _Widening(Instruction):
    """Written as its encoding: binutils 2.40 gives this instruction the wrong registers, and no error."""

    def __str__(self) -> str:
        target, source = (int(each.machine[1:]) for each in self.operands if isinstance(each, Register))
        encoding = 0xFE3F0E01 | target << 13 | source << 1
        return f"    {'.inst.w':<14}{encoding:#x} /* {super().__str__().strip()} */"


class Helium(Arithmetic):
    name, lanes, largest_group = "helium", 4, 1
    machines = tuple(f"q{number}" for number in range(8))

    def __init__(self, code: Routine, cpu: Cpu) -> None:
        super().__init__(code, cpu)
        self._scalars: dict[int, Register | None] = {}  # constants by their bits; None if not held

    @staticmethod
    def spelled(formula: Formula) -> Formula:
        return without_division(Arithmetic.spelled(formula))

    def _loop(self, length: Register, group: int, turns: Times) -> AbstractContextManager[None]:
        return self.code.tail_predicated_loop("vector", length, 32, times=turns)

    def load(self, values: Sequence[Register], source: Cursor, offset: int | None = None) -> None:
        for index, value in enumerate(values):
            self.code.vldrw_u32(value, self._address(source, offset, index))

    def store(self, values: Sequence[Register], target: Cursor, offset: int | None = None) -> None:
        for index, value in enumerate(values):
            self.code.vstrw_32(value, self._address(target, offset, index))

    def store_first(self, floats: int, values: Sequence[Register], target: Cursor, offset: int) -> None:
        whole, lanes = divmod(floats, self.lanes)
        self.store(values[:whole], target, offset)
        if lanes:
            address = self._address(target, offset, whole)
            self.code.mov(self.scalar, lanes)
            self.code.vctp_32(self.scalar)
            self.code.vpst()
            self.code.vstrwt_32(values[whole], address)

    def store_first_lane(self, value: Register, target: Cursor, offset: int) -> None:
        with self.code.reorderable():
            self.code.vstr(self.first_lane(value), target.at(offset, _REACH))

    @staticmethod
    def _address(cursor: Cursor, offset: int | None, index: int) -> Address:
        return cursor.step(16) if offset is None else cursor.at(offset + 16 * index, _REACH)

    def load_halves(self, values: Sequence[Register], source: Cursor) -> None:
        for value in values:
            self.code.vldrh_u32(value, source.step(8))
            self.code.lines.append(_Widening("vcvtb.f32.f16", (value, value)))

    def load_integers(self, values: Sequence[Register], source: Cursor, size: int) -> None:
        for value in values:
            self.code.emit(
                f"vldr{VECTOR_ACCESS_SUFFIXES[size]}.{'su'[size == 4]}32", value, source.step(4 * size)
            )
            self.code.vcvt_f32_s32(value, value)

    def copy(self, target: Register, source: Register) -> None:
        self.code.vmov(target, source)

    def spread(self, target: Register, scalar: Register) -> None:
        self.code.vdup_32(target, scalar)

    def first_lane(self, value: Register) -> Register:
        return self._lane(value, 0)

    def _lane(self, value: Register, index: int) -> Register:
        """Inside `reorderable`, lanes need a block of their own: the scheduler does not know their vector."""
        return self.code.register(f"{value}_{index}", f"s{self.lanes * int(value.machine[1:]) + index}")

    def combine(self, operation: str, total: Register, value: Register) -> None:
        self.code.emit(_COMBINING[operation], total, total, value)

    def across(self, operation: str, total: Register) -> None:
        with self.code.reorderable():
            for kept, other in ((0, 1), (2, 3), (0, 2)):
                self.combine(operation, self._lane(total, kept), self._lane(total, other))

    def spread_first(self, value: Register) -> None:
        self.code.vmov(self.scalar, self.first_lane(value))
        self.spread(value, self.scalar)

    def accumulate(self, products: Sequence[tuple[Register, Register, Register]]) -> None:
        for product in products:
            self.code.vfma_f32(*product)

    def _hold_scalars(self, trial: Arithmetic, machines: Sequence[str]) -> None:
        assert isinstance(trial, Helium)
        self._scalars = {}
        for bits, machine in zip(trial._scalars, machines, strict=False):
            self._scalars[bits] = held = self.code.register(f"number{machine[1:]}", machine)
            self.code.load_constant(held, bits)

    def _last(self, value: Value) -> Register:
        """The last operand of an instruction may be a core register."""
        if isinstance(value, Register):
            return value
        if held := self._scalars.setdefault(bits_of(value), None):
            return held
        self.code.load_constant(self.scalar, bits_of(value))
        return self.scalar

    def _operate(self, operation: str, *arguments: Value) -> Register:
        match operation, arguments:
            case "add" | "multiply", (float(constant), value):
                return self._plain(_PLAIN[operation], self._value(value), self._last(constant))
            case "add" | "subtract" | "multiply", (first, second):
                return self._plain(_PLAIN[operation], self._value(first), self._last(second))
            case "negative" | "abs", (value,):
                return self._plain(f"v{operation[:3]}.f32", self._value(value))
            case "rectify", (value,):  # as integers, negative floats are negative too
                return self._plain("vmax.s32", self._value(value), self._value(0.0))
            case "to_exponent", (value,):
                return self._plain("vshl.i32", self._value(value), 23)
            case "binade" | "significand", (Register() as value,):
                self._fill(power := self._temporary(), LEAST_SIGNIFICAND)
                self.code.vsub_i32(power, value, power)
                self.code.vshr_s32(power, power, 23)
                if operation == "binade":
                    return self._plain("vcvt.f32.s32", power)
                self.code.vshl_i32(power, power, 23)
                return self._plain("vsub.i32", value, power)
            case "look_up", (Register() as value,):
                indices, entries = self._temporary(), self.take("value")  # a gather cannot work in place
                self.code.vshl_i32(indices, value, 32 - INDEX_BITS)
                self.code.vshr_u32(indices, indices, 32 - INDEX_BITS)
                self.code.vldrw_u32(entries, at(self.table, indices, "uxtw #2"))
                return entries
            case "rough_reciprocal", (value,):
                self._fill(minuend := self._temporary(), _RECIPROCAL_BITS)
                return self._plain("vsub.i32", minuend, self._value(value))
            case "multiply_add", (first, second, addend):
                return self._multiply_add(first, second, addend)
            case "if_greater" | "if_at_least", (left, right, then, otherwise):
                condition = "gt" if operation == "if_greater" else "ge"
                self.code.vcmp_f32(condition, self._value(left), self._last(right))
                return self._plain("vpsel", self._value(then), self._value(otherwise))
        raise CannotCompute

    def _multiply_add(self, first: Value, second: Value, addend: Value) -> Register:
        """vfma replaces its addend. vfmas adds a scalar, and replaces a factor."""
        if not isinstance(first, Register):
            first, second = second, first
        if isinstance(addend, Register) or not isinstance(second, Register):
            factor, total = self._value(first), self._overwritable(addend)
            self.code.vfma_f32(total, factor, self._last(second))
        else:
            total = self._overwritable(first)
            self.code.vfmas_f32(total, second, self._last(addend))
        return total
