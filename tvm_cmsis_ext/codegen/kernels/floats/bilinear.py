"""Float bilinear resizing, in the integer kernel's loops."""

import numpy as np

from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.movement.bilinear import neighbours, write_blends
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.layers.floats import FloatResizeBilinear
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import Unit

_BLEND = (Formula.operand(1) - Formula.operand(0)) * Formula.operand(2) + Formula.operand(0)


class FloatBilinear(TunedKernel[FloatResizeBilinear]):
    def __init__(self, layer: FloatResizeBilinear, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.scratch_bytes = 4 * layer.input.shape[2] * layer.input.channels

    def write(self, unit: Unit) -> str:
        layer = self.layer

        def blend(target: str, source: str, places: str, index: str, axis: int, length: int) -> str:
            weights = unit.constant("shares", layer.sources(axis)[2].astype(np.float32))
            operands = (
                *neighbours(Stream(source, "float32"), places),
                Stream(f"{weights} + {index}", "float32", step=0),
            )
            return write_sweep(
                unit, Sweep("blend", _BLEND, Stream(target, "float32"), operands, Count(length))
            )

        return write_blends(
            unit,
            layer,
            "float",
            down=lambda: blend("line", "input0", "row", "y", 1, self.scratch_bytes // 4),
            across=lambda: blend("output", "line", "column", "x", 2, layer.input.channels),
        )
