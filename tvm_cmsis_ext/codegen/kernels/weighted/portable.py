"""Any weighted layer in plain C, with the general arithmetic."""

import numpy as np

from tvm_cmsis_ext.codegen.kernels.arithmetic import add_arithmetic
from tvm_cmsis_ext.codegen.kernels.kernel import Kernel
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.unit import Unit
from tvm_cmsis_ext.layers import WeightedLayer


class PortableConvolution(Kernel[WeightedLayer]):
    def __init__(self, layer: WeightedLayer, geometry: Geometry) -> None:
        super().__init__(layer)
        self.geometry = geometry
        self.name = f"portable_conv_s{8 * layer.input.itemsize}"

    def cycles(self, rows: int) -> float:
        outputs = rows * self.layer.output.size / self.layer.output.rows
        return 50 + outputs * (8 * self.layer.weights[0].size + 40)

    def write(self, unit: Unit) -> str:
        layer, rescale = self.layer, self.layer.rescale
        add_arithmetic(unit)
        if rescale.is_uniform:
            rescale = rescale[:1]
        multipliers = rescale.short_multipliers if layer.has_wide_sums else rescale.multipliers
        shifts = rescale.shifts - 16 * (
            rescale.rounds_once and not layer.has_wide_sums
        )  # for a long multiplier
        return render(
            "kernels/weighted/portable.c.j2",
            layer=layer,
            g=self.geometry,
            element=f"{layer.input.dtype}_t",
            sum_type="int64_t" if layer.has_wide_sums else "int32_t",
            rescale="rescale_wide" if layer.has_wide_sums or rescale.rounds_once else "rescale",
            weights=unit.constant("weights", layer.weights),
            bias=unit.constant("bias", layer.bias),
            multipliers=unit.constant("multipliers", multipliers.astype(np.int32)),
            shifts=unit.constant("shifts", shifts.astype(np.int8)),
            scale_index=0 if rescale.is_uniform else "channel",
            low=layer.activation.low - layer.output.zero_point,
            high=layer.activation.high - layer.output.zero_point,
        )
