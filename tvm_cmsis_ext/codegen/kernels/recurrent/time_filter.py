"""An SVDF's memory, shifted and weighed in one pass.

The memory moves down by one value as a whole. So a filter's new value is first put where the next filter's
oldest lies, which is no longer needed. The last filter has no such place, and is mended afterwards.
"""

import numpy as np

from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, several, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.movement.runs import Runs, write_runs
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import Interval, TimeFilter
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import Unit


class ShiftingDotProducts(TunedKernel[TimeFilter]):
    takes_row_ranges = False
    overread_bytes = 2  # the last value comes from beyond the memory, and is mended

    def __init__(self, layer: TimeFilter, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.scratch_bytes = 4 * layer.output.channels

    def write(self, unit: Unit) -> str:
        layer, (batch, units) = self.layer, self.layer.output.shape
        (filters, length), size = layer.weights.shape, layer.weights.itemsize
        weights = layer.weights.reshape(units, -1).copy()
        bias = layer.bias - layer.inputs[1].zero_point * weights.sum(axis=1, dtype=np.int64)
        weights[-1, -1] = 0
        runs = Runs(Count(filters - 1), size, length * size, size, size, fills=False)
        total = Formula.operand(0, INT32) + Formula.operand(1, INT32)
        formula = total.requantize(layer.rescale, layer.output.zero_point, layer.output.limits)
        addends = Stream("sums", "int32"), Stream(unit.constant("bias", bias.astype(np.int32)), "int32")
        with unit.repeated(batch):
            return render(
                "kernels/recurrent/time_filter.c.j2",
                layer=layer,
                element=f"{layer.weights.dtype.name}_t",
                scatter=write_runs(unit, runs, self.isa, "memory + LENGTH", "input0") if filters > 1 else "",
                products=self._products(unit, weights),
                finish=write_sweep(
                    unit, Sweep("svdf_output", formula, Stream("output", "int8"), addends, Count(units))
                ),
            )

    @staticmethod
    def _products(unit: Unit, weights: np.ndarray) -> str:
        """Moves each unit's values down by one, and sums them times their weights."""
        (units, taps), dtype = weights.shape, weights.dtype.name
        value, weight = (Formula.operand(index, Interval.of_type(dtype)) for index in range(2))
        formula = several((value * weight).across("add", taps), value)
        pointers = "memory", "memory + 1", unit.constant("weights", weights)
        moved, *operands = (Stream(pointer, dtype, run_step=taps) for pointer in pointers)
        sums, counts = Stream("sums", "int32", 0, 1), (Count(taps), Count(units))
        return write_sweep(unit, Sweep("time_filter", formula, sums, tuple(operands), *counts, (), (moved,)))
