"""What the Signal kernels share."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tvm_cmsis_ext.codegen.kernels.movement.blocks import moved
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel, suffix_of
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.writers.literals import c_type
from tvm_cmsis_ext.layers.layer import AnyLayer
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import Unit


class SignalKernel(TunedKernel[AnyLayer]):
    named_input, takes_row_ranges = 0, False
    call_depth = 2

    def __init__(self, layer: AnyLayer, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.suffix, self.element = suffix_of(layer.input), c_type(layer.input.dtype)

    def rendered(self, template: str, **values: Any) -> str:
        return render(f"kernels/signal/{template}.c.j2", layer=self.layer, element=self.element, **values)

    def copy(self, unit: Unit, target: str, source: str, values: int, grain: int = 1) -> str:
        """`moved`, counted in values."""
        size = self.layer.input.itemsize
        return moved(unit, target, source, size * values, size * grain).rstrip()


def table(unit: Unit, stem: str, values: ArrayLike) -> str:
    """A constant in the narrowest type that holds its integers."""
    array = np.asarray(values)
    dtype = np.result_type(*map(np.min_scalar_type, (array.min(), array.max())))
    return unit.constant(stem, array.astype(dtype))
