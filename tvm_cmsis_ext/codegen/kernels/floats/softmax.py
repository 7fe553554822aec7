"""Float softmax: the largest value, the exponentials and their sum, and then each one's share."""

import math

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing
from tvm_cmsis_ext.codegen.kernels.floats.arithmetic import Arithmetic
from tvm_cmsis_ext.codegen.kernels.floats.functions import EXP_RANGE, exp, log_of_normal
from tvm_cmsis_ext.codegen.kernels.floats.kernel import FloatKernel
from tvm_cmsis_ext.codegen.kernels.floats.portable import instructions_of
from tvm_cmsis_ext.codegen.kernels.floats.units import units_of
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.maths import with_own_maths
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import FloatSoftmax
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.unit import Unit

_TOTAL = Formula.operand(0)
_LOG_OF_TOTAL = _TOTAL.if_at_least(1, log_of_normal(_TOTAL), _TOTAL)  # it is at least 1, or NaN


class FloatShares(FloatKernel[FloatSoftmax]):
    operator, in_place = "softmax", True

    def write(self, unit: Unit) -> str:
        output = self.layer.output
        vectors = Count.vectors_of(output)
        if units := units_of(self.cpu):
            return unit.call(self._routine(units[0]), "output", "input0", vectors, vectors=vectors.amount)
        unit.include("<math.h>")
        unit.compiled(
            vectors.amount * output.channels * instructions_of(Formula.operand(0).apply("exp"), self.cpu)
        )
        return with_own_maths(render("kernels/floats/softmax.c.j2", layer=self.layer, vectors=vectors), unit)

    def _routine(self, kind: type[Arithmetic]) -> Routine:
        depth, parameters = self.layer.output.channels, ("float *output", "const float *input", "int vectors")
        unit = kind.begin(self.cpu, self.operator, parameters, f"Softmax of vectors of {depth} values.")
        code, power = unit.code, exp(Formula.operand(0), EXP_RANGE._replace(high=math.inf))
        output, source = (Cursor(code, each) for each in code.registers(output="r0", input="r1"))
        is_logarithm = self.layer.is_logarithm
        shares = unit.take_several("share", kind.group_for(depth))
        largest, total = unit.take("largest"), unit.take("total")
        with (
            code.countdown("vector", code.register("vectors", "r2"), times="vectors"),
            advancing({output: 4 * depth, source: 4 * depth}),
        ):
            unit.reduce("larger", largest, source, depth)
            unit.spread_first(largest)
            unit.fill(total, 0)
            source.move_to(0)
            is_repeated = depth > kind.lanes
            with (
                unit.holding(power, [f"r{number}" for number in range(3, 12)] * is_repeated),
                unit.each(depth, 1, source, output),
                code.reorderable(),
            ):
                unit.load(shares[:1], source)
                code.vsub_f32(shares[0], shares[0], largest)
                value = unit.compute(power, shares[:1])
                unit.combine("add", total, value)
                unit.store(shares[:1] if is_logarithm else [value], output)
                unit.release(value)
            unit.across("add", total)
            if is_logarithm:
                unit.spread_first(total)
                unit.copy(total, unit.compute(_LOG_OF_TOTAL, [total], into=largest))
            else:
                unit.invert_first(total)
            output.move_to(0)
            with unit.each(depth, len(shares), output):
                unit.load(shares, output, 0)
                for share in shares:
                    code.emit("vsub.f32" if is_logarithm else "vmul.f32", share, share, total)
                output.move_to(0)
                unit.store(shares, output)
        return code
