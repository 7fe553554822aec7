"""A float dense layer that takes a flattened image a few rows at a time, so that it need not exist whole."""

from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.kernels.weighted.floats import tilings
from tvm_cmsis_ext.codegen.kernels.weighted.floats.tiles import Filters
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import FloatFullyConnected
from tvm_cmsis_ext.layers.formula import Bounds, Formula
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import ROWS, Unit

_SHORTEST_ROW = 8  # each costs a call


class AccumulatingFloatDense(TunedKernel[FloatFullyConnected]):
    """Each row is a small dense layer of its own, which goes on from the totals in scratch."""

    operator, variant, accumulates_rows = "conv_f32", "_accumulating", True

    def __init__(self, layer: FloatFullyConnected, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.scratch_bytes = layer.output.nbytes + -layer.output.nbytes % 16

    @classmethod
    def ways(cls, layer: FloatFullyConnected, cpu: Cpu) -> list[Kernel]:
        source = layer.input
        suits = cpu.has_fpu and source.size == layer.depth and 1 < source.rows <= layer.depth // _SHORTEST_ROW
        return [cls(layer, cpu)] if suits else []

    def write(self, unit: Unit) -> str:
        layer, units, rows = self.layer, self.layer.output.size, self.layer.input.rows
        parts = layer.filters.reshape(units, rows, -1).swapaxes(0, 1).reshape(rows * units, -1)
        tiles = tilings.fastest(Filters(parts, None, Bounds(), resumes=True), units, 1, rows, self.cpu)
        weights = f"{tiles.add_weights(unit)} + row * {tiles.block_bytes // 4}"
        with unit.repeated(ROWS):
            products = tiles.call(unit, "input0", "totals", weights, 1)
        streams = Stream("output", "float32"), (Stream("totals", "float32"),)
        with unit.repeated(ROWS / rows):  # only the last call finishes
            clamp = Sweep("conv_f32_end", Formula.operand(0).clamp(layer.activation), *streams, Count(units))
            finish = write_sweep(unit, clamp)
        bias = unit.constant("bias", layer.bias)
        return render("kernels/floats/dense.c.j2", layer=layer, bias=bias, products=products, finish=finish)
