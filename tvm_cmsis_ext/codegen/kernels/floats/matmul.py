"""Float matmul of two activations: a dense layer's tiles, with the second matrix for their weights."""

import numpy as np

from tvm_cmsis_ext.codegen.kernels.lanes.expressions import c_statements
from tvm_cmsis_ext.codegen.kernels.loops import Count, broadcast_loops, nested, stepped, turns
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.kernels.weighted.floats import tilings
from tvm_cmsis_ext.codegen.kernels.weighted.floats.tiles import Filters
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import FloatMatMul
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import Unit


class FloatProducts(TunedKernel[FloatMatMul]):
    operator, takes_row_ranges = "matmul_f32", False

    def __init__(self, layer: FloatMatMul, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.overread_bytes = 12 * cpu.has_float_helium

    def write(self, unit: Unit) -> str:
        layer = self.layer
        loops = broadcast_loops(map(Count, layer.output.shape[:-2]), layer.output, layer.inputs)
        write = self._in_tiles if self.cpu.has_fpu else self._portable
        with unit.repeated(turns(loops)):
            return nested(loops, write(unit, *stepped(loops, ("output", "input0", "input1"))))

    def _in_tiles(self, unit: Unit, output: str, first: str, second: str) -> str:
        layer, (height, width) = self.layer, self.layer.output.shape[-2:]
        filters = Filters(np.zeros((width, layer.depth), np.float32), None, layer.activation, is_matrix=True)
        tiles = tilings.fastest(filters, width, height, layer.output.size / (height * width), self.cpu)
        return tiles.call(unit, first, output, second, height)

    def _portable(self, unit: Unit, output: str, first: str, second: str) -> str:
        finish = c_statements(unit, Formula.operand(0).clamp(self.layer.activation), ["sum"])
        products = render(
            "kernels/floats/matmul.c.j2", layer=self.layer, pointers=(output, first, second), finish=finish
        )
        return self.priced(unit, products)
