"""A dense layer whose weights other layers have too. Its tiles hold nothing else, so flash has them once."""

import numpy as np

from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.weighted.partial_sums import InParts, Tilings
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.layers import FullyConnected, Interval
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import Unit


class SharedDense(InParts):
    """The tiles store raw sums, and an elementwise loop finishes them with this layer's own constants."""

    variant = "shared"

    def __init__(self, layer: FullyConnected, cpu: Cpu, tilings: Tilings, plan: Requantization) -> None:
        super().__init__(layer, cpu, tilings, layer.filters[None])
        self.plan, self.scratch_bytes = plan, 4 * self.units

    @staticmethod
    def suits(layer: FullyConnected, plan: Requantization) -> bool:
        is_one_vector = layer.input.size == layer.depth
        is_tame = np.array_equal(plan.filters, layer.filters) and plan.fits(1).all() and plan.right.all()
        return bool(is_one_vector and is_tame and plan.divisors() is not None)

    def write(self, unit: Unit) -> str:
        sums = self._call_tiles(unit, "input0", "scratch")
        operands = [Stream("(const int32_t *)scratch", "int32")]

        def by_channel(stem: str, values: np.ndarray, dtype: str = "int32") -> Formula:
            if not np.ptp(values):
                return Formula.of(int(values[0]))
            operands.append(Stream(unit.constant(stem, values.astype(dtype)), dtype))
            return Formula.operand(len(operands) - 1, Interval(int(values.min()), int(values.max())))

        layer, plan, total = self.layer, self.plan, Formula.operand(0, INT32)
        if layer.bias.any():
            total += by_channel("bias", plan.bias)
        elif layer.input.zero_point:
            total += by_channel("weight_sums", layer.filters.sum(axis=1)) * -layer.input.zero_point
        total = total.known_within(Interval(int(plan.least.min()), int(plan.greatest.max())))
        multiplier = by_channel("multipliers", plan.multipliers)
        scaled = total.high_multiply(multiplier)
        if not plan.rounds_twice:  # takes back what that rounded up
            scaled -= (total * multiplier >> 30) & 1
        each = plan.divisors()
        assert each is not None, "it suits only a layer that has them"
        divisors, which = np.unique(each, return_inverse=True)
        divisor = by_channel("divisors", which, "uint8")
        divisor = (
            Formula.of(divisors[0]) if divisor.is_constant else divisor.look_up(divisors.astype(np.int32))
        )
        formula = (scaled.high_multiply(divisor) + plan.zero_point).clamp(plan.activation)
        finish = Sweep(
            "dense_end", formula, Stream("output", layer.output.dtype), tuple(operands), Count(self.units)
        )
        return f"{sums}\n{write_sweep(unit, finish)}"
