"""The index of the largest value."""

from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.pooling.geometry import PoolGeometry
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import ArgMax
from tvm_cmsis_ext.machine.unit import Unit


class PortableArgMax(TunedKernel[ArgMax]):
    named_input = 0

    def write(self, unit: Unit) -> str:
        layer, g = self.layer, PoolGeometry.of(self.layer)
        rows = Count.rows_of(layer.output) if g.row_is == "row" else Count(1)
        groups = rows * (g.width // layer.count)
        return self.priced(
            unit, render("kernels/pooling/arg_max.c.j2", layer=layer, groups=groups, stride=g.channels)
        )
