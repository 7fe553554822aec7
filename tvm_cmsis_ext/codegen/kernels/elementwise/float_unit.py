"""Quantizing on the FPU or float Helium, with no division: the reciprocal of the scale is two floats."""

import numpy as np

from tvm_cmsis_ext.codegen.kernels.elementwise.floats import thresholds_of
from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import Interval, Quantize
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit

_FAR_BEYOND_CODES = Interval(-(2**23), 2**23 - 1)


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


class FloatUnitQuantize(Kernel[Quantize]):
    def __init__(self, otherwise: Kernel, reciprocal: np.ndarray) -> None:
        """`otherwise` serves a build that does not use the float unit, as under the soft float ABI."""
        super().__init__(otherwise.layer, otherwise.cpu)
        self.otherwise, self.codes, self.reciprocal = otherwise, self.layer.output, reciprocal
        self.name = f"{self.cpu.isa.value}_quantize_s{8 * self.codes.itemsize}"
        self.call_depth, self.constant_bytes = otherwise.call_depth, 0
        self.code_bytes -= sum(
            each.estimate(self.cpu).code_bytes for each in otherwise.trial.routines.values()
        )

    def write(self, unit: Unit) -> str:
        count = Count.rows_of(self.codes) * (self.codes.size // self.codes.rows)
        streams = Stream("output", self.codes.dtype), (Stream("input0", "float32"),)
        call = write_sweep(unit, Sweep("quantize", self._formula(), *streams, count))
        with unit.repeated(0):
            otherwise = self.otherwise.write(unit)
        guard = "defined(__ARM_FP) && defined(__ARM_FEATURE_FMA)"
        guard = "defined(__ARM_FEATURE_MVE) && __ARM_FEATURE_MVE & 2" if self.cpu.has_float_helium else guard
        return render("kernels/elementwise/float_unit.c.j2", guard=guard, call=call, otherwise=otherwise)

    def _formula(self) -> Formula:
        def rounded(how: str, parts: int = 1) -> Formula:
            real, (high, low) = Formula.operand(0), parts * self.reciprocal
            return Formula(how, (real.apply("fused_multiply_add", high, real * low),))

        if self.layer.ties_to_even:
            steps = rounded("round_to_even")
            steps = (
                steps.clamp(_FAR_BEYOND_CODES) if self.cpu.isa is Isa.THUMB2 else steps
            )  # it cannot saturate a sum
        elif self.cpu.has_float_helium:
            steps = rounded("round_away")
        else:  # half steps, cut short, are odd from a tie on
            halves = rounded("truncate", 2).clamp(_FAR_BEYOND_CODES)
            steps = (halves + (halves >> 31)).rounding_shift(1)
        return steps.saturating_add(self.codes.zero_point).clamp(self.codes.limits)


def on_float_unit(kernel: Kernel) -> Kernel:
    """`kernel` itself, unless it quantizes and the CPU's float unit can do that exactly."""
    if not isinstance(kernel.layer, Quantize) or not kernel.cpu.has_fpu:
        return kernel
    reciprocal = reciprocal_of(kernel.layer)
    return kernel if reciprocal is None else FloatUnitQuantize(kernel, reciprocal)
