"""Quantizing on the FPU or float Helium, with no division: the reciprocal of the scale is two floats."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from tvm_cmsis_ext.codegen.kernels.elementwise.floats import thresholds_of
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import Quantize
from tvm_cmsis_ext.machine.assembly import ACCESS_SUFFIXES, VECTOR_ACCESS_SUFFIXES, Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import LR, Past, at, post
from tvm_cmsis_ext.machine.kernel import C_BYTES, Kernel
from tvm_cmsis_ext.machine.unit import Unit

_PARAMETERS = ("void *output", "const float *input", "int count")


def reciprocal_of(layer: Quantize) -> np.ndarray | None:
    """High and low, if `fma(x, high, x * low)` rounds to the same code as `x / scale` for every float.

    Both grow with x, so it is enough that they agree on each side of each threshold.
    """
    scale = float(np.float32(layer.output.scale))
    if not 2.0**-60 < scale < 2.0**60:  # Helium flushes subnormals to zero
        return None
    high = np.float32(1 / scale)
    if float(high) > 1 / scale:
        high = np.nextafter(high, np.float32(0))
    low = np.float32(max(1 / scale - float(high), float(high) * 2**-50))  # infinity times 0 is not a number

    thresholds = thresholds_of(layer)
    reals = np.stack([thresholds - 1, thresholds]).view(np.float32)
    sums = reals.astype(np.float64) * float(high) + reals * low
    # The exact sum lies between the neighbours of the rounded one.
    quotients = np.stack([np.nextafter(sums, 0), np.nextafter(sums, np.inf)]).astype(np.float32)
    steps = np.rint(quotients) if layer.ties_to_even else np.floor(quotients.astype(np.float64) + 0.5)
    expected = np.arange(len(thresholds)) + np.array([[0], [1]])
    return np.array([high, low]) if (steps == expected).all() else None


class FloatUnitQuantize(Kernel[Quantize], ABC):
    guard: str  # the preprocessor's test for the unit
    group: int  # the values of one turn of the main loop

    def __init__(self, otherwise: Kernel, reciprocal: np.ndarray) -> None:
        """`otherwise` serves a build that does not pass the guard, as under the soft float ABI."""
        super().__init__(otherwise.layer, otherwise.cpu)
        self.otherwise, self.codes = otherwise, self.layer.output
        self.factors = reciprocal.view(np.int32).tolist()
        self.name = f"{self.cpu.isa.value}_quantize_s{8 * self.codes.itemsize}"
        self.stack_bytes = max(otherwise.stack_bytes, self.routine.stack_bytes)
        self.call_depth, self.constant_bytes = otherwise.call_depth, 0
        self.code_bytes = C_BYTES + self.routine.estimate(self.cpu).code_bytes

    @cached_property
    def routine(self) -> Routine:
        code = Routine("quantize", self.cpu.isa, _PARAMETERS, f"Quantize floats, if {self.guard}.")
        self.output, self.input, self.count = code.registers(output="r0", input="r1", count="r2")
        code.lines.append(f"#if {self.guard}")
        self._emit(code)
        code.lines.append("#endif")
        return code

    @abstractmethod
    def _emit(self, code: Routine) -> None: ...

    def write(self, unit: Unit) -> str:
        count = Count.rows_of(self.codes) * (self.codes.size // self.codes.rows)
        rest = self.codes.size % self.group
        call = unit.call(self.routine, "output", "input0", count, groups=count.amount / self.group, rest=rest)
        with unit.repeated(0):
            otherwise = self.otherwise.write(unit)
        return render("kernels/elementwise/float_unit.c.j2", guard=self.guard, call=call, otherwise=otherwise)


class _Helium(FloatUnitQuantize):
    guard, group = "defined(__ARM_FEATURE_MVE) && __ARM_FEATURE_MVE & 2", 8

    def _emit(self, code: Routine) -> None:
        self.constants = code.registers(high="r3", low="r12", zero_point="r4")
        for register, value in zip(self.constants, [*self.factors, self.codes.zero_point], strict=True):
            code.load_constant(register, value)
        code.lsr(LR, self.count, 3)
        with code.hardware_loop("pairs", LR, may_be_zero=True, times="groups"), code.reorderable():
            self._vector(code, 0)
            self._vector(code, 1)
        code.and_(self.count, self.count, 7)
        with code.repeated("rest"), code.tail_predicated_loop("rest", self.count, 32, True, times=1 / 4):
            self._vector(code, 0)

    def _vector(self, code: Routine, way: int) -> None:
        (high, low, zero_point), size = self.constants, self.codes.itemsize
        reals, steps = code.register(f"reals{way}", f"q{way}"), code.register(f"steps{way}", f"q{2 + way}")
        code.vldrw_u32(reals, post(self.input, 16))
        code.vmul_f32(steps, reals, low)
        code.vfma_f32(steps, reals, high)
        code.emit(f"vcvt{'n' if self.layer.ties_to_even else 'a'}.s32.f32", steps, steps)
        if self.codes.zero_point:
            code.vqadd_s32(steps, steps, zero_point)
        if self.codes.limits.low:
            code.vqshl_s32(steps, steps, 32 - 8 * size)
        else:
            code.vqshlu_s32(steps, steps, 32 - 8 * size)
        code.vshr_u32(steps, steps, 32 - 8 * size)
        code.emit(f"vstr{VECTOR_ACCESS_SUFFIXES[size]}.32", steps, post(self.output, 4 * size))


class _Fpu(FloatUnitQuantize):
    guard, group = "defined(__ARM_FP) && defined(__ARM_FEATURE_FMA)", 4

    def _emit(self, code: Routine) -> None:
        self.constants = code.registers(high="s8", low="s9")
        zero_point = code.register("zero_point", "r3")
        for register, value in zip(self.constants, self.factors, strict=True):
            code.load_constant(zero_point, value)
            code.vmov(register, zero_point)
        halves = 2 * self.codes.zero_point + 1
        code.load_constant(zero_point, self.codes.zero_point if self.layer.ties_to_even else halves)
        for size, times in ((self.group, "groups"), (1, "rest")):
            top, end = code.new_label(f"by_{size}"), code.new_label("end")
            code.subs(self.count, size)
            code.blt(end)
            with code.repeated(times), code.reorderable():
                code.place(top)
                self._values(code, size)
                code.subs(self.count, size)
                code.bge(top)
            code.place(end)
            code.adds(self.count, size)

    def _values(self, code: Routine, count: int) -> None:
        (high, low), size = self.constants, self.codes.itemsize
        zero_point, saturate = code.register("zero_point", "r3"), "ssat" if self.codes.limits.low else "usat"
        reals = code.numbered("real", [f"s{way}" for way in range(count)])
        quotients = code.numbered("quotient", [f"s{4 + way}" for way in range(count)])
        results = code.numbered("steps", ("r12", "lr", "r4", "r5")[:count])
        code.vldmia(Past(self.input), reals)
        for way, (real, quotient, steps) in enumerate(zip(reals, quotients, results, strict=True)):
            code.vmul_f32(quotient, real, low)
            code.vfma_f32(quotient, real, high)
            if self.layer.ties_to_even:
                code.vcvtr_s32_f32(quotient, quotient)
                code.vmov(steps, quotient)
                if code.isa is Isa.THUMB2:  # it has no saturating addition
                    code.ssat(steps, 24, steps)
                code.emit("add" if code.isa is Isa.THUMB2 else "qadd", steps, steps, zero_point)
                code.emit(saturate, steps, 8 * size, steps)
            else:  # half steps, cut short, are odd from a tie on
                code.vcvt_s32_f32(quotient, quotient, 1)
                code.vmov(steps, quotient)
                code.ssat(steps, 24, steps)
                code.add(steps, steps, steps, "asr #31")
                code.add(steps, steps, zero_point)
                code.emit(saturate, steps, 8 * size, steps, "asr #1")
            code.emit(f"str{ACCESS_SUFFIXES[size]}", steps, at(self.output, way * size))
        code.add(self.output, self.output, count * size)


def on_float_unit(kernel: Kernel) -> Kernel:
    """`kernel` itself, unless it quantizes and the CPU's float unit can do that exactly."""
    if not isinstance(kernel.layer, Quantize) or not kernel.cpu.has_fpu:
        return kernel
    reciprocal = reciprocal_of(kernel.layer)
    if reciprocal is None:
        return kernel
    return (_Helium if kernel.cpu.has_float_helium else _Fpu)(kernel, reciprocal)
