"""The FPU, on one value at a time, with Thumb-2 for what is done to a float's bits.

No float passes between C and a routine in a register, so routines suit every float ABI.
"""

from collections.abc import Sequence

from tvm_cmsis_ext.codegen.cursor import Cursor
from tvm_cmsis_ext.codegen.kernels.lanes.compiler import CannotCompute, Place, Way, bits_of
from tvm_cmsis_ext.codegen.kernels.lanes.sweep import Sweep, SweepPass
from tvm_cmsis_ext.codegen.kernels.lanes.thumb2 import Thumb2
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.allocation import Family, part_of
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import Past, Register

_REACH = range(-1020, 1021)
_MOST_UNROLLED = 32  # operations in the body of a loop
_PLAIN = {
    "add": "vadd.f32",
    "subtract": "vsub.f32",
    "multiply": "vmul.f32",
    "divide": "vdiv.f32",
    "quotient": "vdiv.f32",
    "sqrt": "vsqrt.f32",
    "negative": "vneg.f32",
    "abs": "vabs.f32",
}
_TO_INTEGER = {"truncate": "vcvt.s32.f32", "round_to_even": "vcvtr.s32.f32"}


def access(
    code: Routine, stem: str, values: Sequence[Register], cursor: Cursor, offset: int, walks: bool
) -> None:
    """Loads ("vld") or stores ("vst") consecutive registers. A list of n takes n + 1 cycles on the M4."""
    if len(values) == 1 and not walks:
        code.emit(f"{stem}r", values[0], cursor.at(offset, _REACH))
        return
    cursor.move_to(offset)
    code.emit(f"{stem}mia", Past(cursor.register), list(values))
    cursor.position += 4 * len(values)


def move_if(
    code: Routine, condition: str, left: Register, right: Register, target: Register, source: Register
) -> None:
    code.vcmp_f32(left, right)
    code.vmrs("APSR_nzcv", "fpscr")
    code.it(condition)
    code.emit(f"vmov{condition}.f32", target, source)


class Fpu(Thumb2):
    name, batch = "fpu", 4

    @classmethod
    def unrollings(cls, sweep: Sweep) -> list[int]:
        return [cls.batch]

    def begin(self, step: SweepPass, unrolled: int) -> int:
        """Float layers are many, so to spare flash they take only a number that leaves no rest."""
        if self.sweep.output.dtype != "float32":
            return unrolled
        operations = sum(node not in step.loads and node.operation != "reinterpret" for node in step.nodes)
        most = unrolled if step.pooled else min(_MOST_UNROLLED // max(operations, 1), unrolled)
        most = 1 if step.reductions and step.stores else most
        return max(size for size in range(1, max(most, 1) + 1) if self.sweep.length.factor % size == 0)

    def _list(self, name: str, count: int) -> list[Register]:
        whole = self.code.virtual(name, Family.SINGLE)
        return [part_of(whole, index) for index in range(count)] if count > 1 else [whole]

    def load(self, place: Place, sizes: Sequence[int]) -> list[Register]:
        if place.dtype.kind != "f":
            return [self._load(place._replace(first=place.first + index), 1) for index in range(len(sizes))]
        access(
            self.code, "vld", values := self._list("x", len(sizes)), place.cursor, place.offset, place.walks
        )
        return values

    def store(self, formula: Formula, ways: Sequence[Way], place: Place) -> None:
        values = [self.compute(formula, way.known) for way in ways]
        if not formula.is_real:
            for index, value in enumerate(values):
                self._store(value, place._replace(first=place.first + index), 1)
            return
        whole = Register(values[0].machine.partition(".")[0])
        if len(values) > 1 and values != [part_of(whole, index) for index in range(len(values))]:
            sources, values = values, self._list("result", len(values))
            for value, source in zip(values, sources, strict=True):
                self.code.vmov_f32(value, source)
        access(self.code, "vst", values, place.cursor, place.offset, place.walks)

    def _accumulate(self, reduction: Formula, total: Register, size: int) -> None:
        value = self._value(reduction.arguments[0])
        if reduction.value == "add" or self.cpu.has_fpv5:
            self.code.emit("vadd.f32" if reduction.value == "add" else "vmaxnm.f32", total, total, value)
        else:
            move_if(self.code, "gt", value, total, total, value)

    def _single(self, mnemonic: str, *operands: Register) -> Register:
        return self._result(mnemonic, *operands, family=Family.SINGLE)

    def _filled(self, constant: Formula) -> Register:
        if constant.is_real:
            return self._single("vmov", self._counter("k", bits_of(constant)))
        return super()._filled(constant)

    def _emit(self, node: Formula) -> Register:
        if not node.is_real and not node.arguments[0].is_real:
            return super()._emit(node)
        match node.operation, list(map(self._value, node.arguments)):
            case operation, values if operation in _PLAIN:
                return self._single(_PLAIN[operation], *values)
            case "multiply_add", (first, second, addend):
                return self._single("vadd.f32", self._single("vmul.f32", first, second), addend)
            case "fused_multiply_add", (first, second, addend):
                self.code.vfma_f32(total := self._single("vmov.f32", addend), first, second)
                return total
            case "if_greater" | "if_at_least" as test, (left, right, then, otherwise):
                target = self._single("vmov.f32", otherwise)
                if "." not in otherwise.machine:  # it then ends at the move, which can go. A list cannot
                    left, right = (target if each == otherwise else each for each in (left, right))
                move_if(self.code, "gt" if test == "if_greater" else "ge", left, right, target, then)
                return target
            case "reinterpret", (value,):
                return (self._single if node.is_real else self._result)("vmov", value)
            case "as_real", (value,):
                return self._single("vcvt.f32.s32", self._single("vmov", value))
            case operation, (value,) if operation in _TO_INTEGER:
                return self._result("vmov", self._single(_TO_INTEGER[operation], value))
        raise CannotCompute
