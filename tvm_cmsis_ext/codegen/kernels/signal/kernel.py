"""What the Signal kernels share."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.row_copy import counted_copy
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers.layer import AnyLayer
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import Unit


class SignalKernel(TunedKernel[AnyLayer]):
    takes_row_ranges = False
    call_depth = 2

    def __init__(self, layer: AnyLayer, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        dtype = np.dtype(layer.input.dtype)
        self.suffix = f"{dtype.kind.replace('i', 's')}{8 * dtype.itemsize}"
        self.element = "float" if dtype.kind == "f" else f"{dtype.name}_t"
        self.operator = f"{self.operator.rpartition('_')[0]}_{self.suffix}"

    def rendered(self, template: str, **values: Any) -> str:
        return render(f"kernels/signal/{template}.c.j2", layer=self.layer, element=self.element, **values)

    def copy(self, unit: Unit, target: str, source: str, values: int, grain: int = 1) -> str:
        """A statement that moves values down, or to another buffer. All counts are multiples of `grain`."""
        if not values:
            return ""
        size = self.layer.input.itemsize
        return f"{counted_copy(unit, size * grain, values // grain)}({target}, {source}, {size * values});"


def table(unit: Unit, stem: str, values: ArrayLike) -> str:
    """A constant in the narrowest type that holds its integers."""
    array = np.asarray(values)
    dtype = np.result_type(*map(np.min_scalar_type, (array.min(), array.max())))
    return unit.constant(stem, array.astype(dtype))
