"""Quantizing and dequantizing. The 8-bit forms use no floating point, so they suit every CPU and ABI."""

import numpy as np

from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import Dequantize, Interval, Quantize
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.layers.functions import round_half_away
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.unit import Unit

_BINADES = 12  # of magnitudes, from well under half a step to over 256 steps


def has_integer_form(layer: Quantize | Dequantize, isa: Isa) -> bool:
    """Whether a kilobyte of table is worth it, and every magnitude that matters is a normal float."""
    codes = layer.output if isinstance(layer, Quantize) else layer.input
    is_worthwhile = codes.size >= 64 or isa in (Isa.THUMB1, Isa.THUMB2)  # those cores have no FPU
    return codes.itemsize == 1 and is_worthwhile and 2.0**-100 < codes.scale < 2.0**100


def quantize_formula(layer: Quantize) -> Formula:
    """A formula from the bits of a float to its code.

    The bits of a magnitude grow with it, and within one binade they grow in proportion. That gives
    the number of steps to within a quarter, and so one threshold at which it may round up instead.
    """
    output, thresholds = layer.output, thresholds_of(layer)
    most = len(thresholds) - 1
    top = int(thresholds[most - 1])
    first_binade = (top >> 23) - _BINADES + 1
    units = np.ldexp(2**22 / output.scale, np.arange(_BINADES) + first_binade - 127 - 12)

    bits = Formula.operand(0, INT32)
    magnitude = (bits & INT32.high).clamp(Interval(first_binade << 23, top))
    exponent = magnitude >> 23
    significand = (magnitude >> 11) + exponent * -4096 + 4096
    estimate = (significand * (exponent - first_binade).look_up(units.astype(np.int32))) >> 22
    estimate = estimate.known_within(Interval(0, most - 1))
    steps = estimate - ((estimate.look_up(thresholds - 1) - magnitude) >> 31)
    sign = bits >> 31
    return ((steps ^ sign) - sign + output.zero_point).clamp(output.limits)


def thresholds_of(layer: Quantize) -> np.ndarray:
    """For each k up to the farthest code, the bits of the least float that rounds to more than k steps."""
    count = 1 + max(abs(limit - layer.output.zero_point) for limit in layer.output.limits)
    scale, steps = np.float32(layer.output.scale), np.arange(count)[:, None]
    nearby = ((steps + 0.5) * scale).astype(np.float32).view(np.int32) + np.arange(-4, 5, dtype=np.int32)
    quotients = nearby.view(np.float32) / scale
    rounded = np.rint(quotients) if layer.ties_to_even else round_half_away(quotients)
    return nearby[steps[:, 0], (rounded > steps).argmax(axis=1)]


class FloatConversion(TunedKernel[Quantize | Dequantize]):
    call_depth = 2  # without an FPU it calls the soft-float routines

    def write(self, unit: Unit) -> str:
        codes = self.layer.output if isinstance(self.layer, Quantize) else self.layer.input
        conversion = render(
            f"kernels/elementwise/{type(self.layer).__name__.lower()}.c.j2",
            layer=self.layer,
            codes=codes,
            length=Count.rows_of(codes) * (codes.size // codes.rows),
            scale=f"{float(np.float32(codes.scale))!r}f",
        )
        return self.priced(unit, conversion)
