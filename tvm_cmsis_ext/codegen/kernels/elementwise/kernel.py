"""Any layer whose output value follows from the input values at the same place."""

from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.codegen.kernels.elementwise import floats, shortcuts, tanh_table
from tvm_cmsis_ext.codegen.kernels.elementwise.float_unit import on_float_unit
from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count, Level, broadcast_loops, merged, nested, stepped, turns
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.layers import (
    BinaryLayer,
    Dequantize,
    FloatElementwise,
    Layer,
    Lookup,
    PointwiseLayer,
    Quantize,
    UnaryLayer,
)
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.cost import undominated
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit

ElementwiseLayer = UnaryLayer | PointwiseLayer | FloatElementwise
_SHORT_RUN, _LONGEST_PATTERN = 32, 256


class Elementwise(TunedKernel[ElementwiseLayer]):
    @classmethod
    def ways(cls, layer: ElementwiseLayer, cpu: Cpu) -> list[Kernel]:
        if isinstance(layer, Quantize | Dequantize) and not floats.has_integer_form(layer, cpu.isa):
            return [on_float_unit(floats.FloatConversion(layer, cpu))]
        if isinstance(layer, FloatElementwise) and cpu.has_fpu and tanh_table.has_tanh(layer.formula):
            return undominated([cls(layer, cpu), TabulatedTanh(layer, cpu)], Kernel.cost)
        return [on_float_unit(cls(layer, cpu))]

    def __init__(self, layer: ElementwiseLayer, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        sources = layer.inputs if isinstance(layer, FloatElementwise) else [layer.input]
        self.in_place = all(tensor.itemsize == layer.output.itemsize for tensor in sources)

    def write(self, unit: Unit) -> str:
        """Writes as few sweeps as the layer's broadcasts allow."""
        layer, (formula, dtypes) = self.layer, self._arithmetic()
        pointers = ["output", *(f"input{index}" for index in range(len(layer.inputs)))]
        loops: list[Level] = _lengthen_runs(unit, layer, _loops(layer), pointers)
        *outer, runs, values = loops if len(loops) > 1 else [Level(Count(1), (0,) * len(pointers)), *loops]
        in_flash = (tensor.data is not None for tensor in (layer.output, *layer.inputs))
        output, *operands = map(Stream, stepped(outer, pointers), dtypes, values.steps, runs.steps, in_flash)
        sweep = Sweep(self.operator, formula, output, tuple(operands), values.count, runs.count)
        with unit.repeated(turns(outer)):
            return nested(outer, write_sweep(unit, sweep))

    def _arithmetic(self) -> tuple[Formula, list[str]]:
        """The formula, and the types as which it sees the output and each input."""
        layer = self.layer
        if isinstance(layer, Quantize):
            return floats.quantize_formula(layer), [layer.output.dtype, "int32"]
        if isinstance(layer, Dequantize):
            reals = (layer.input_codes - layer.input.zero_point) * layer.input.scale
            return shortcuts.table_formula(reals.astype(np.float32), layer.input.dtype)
        if isinstance(layer, Lookup):
            return shortcuts.table_formula(layer.table.astype(layer.output.dtype), layer.input.dtype)
        dtypes = [tensor.dtype.replace("bool", "uint8") for tensor in (layer.output, *layer.inputs)]
        if isinstance(layer, FloatElementwise):
            return layer.formula, dtypes
        if isinstance(layer, BinaryLayer):
            return shortcuts.binary_formula(layer), dtypes
        operands = (Formula.operand(index, tensor.limits) for index, tensor in enumerate(layer.inputs))
        return layer.formula(*operands), dtypes


class TabulatedTanh(Elementwise):
    operator = "tabulated_f32"

    def _arithmetic(self) -> tuple[Formula, list[str]]:
        formula, dtypes = super()._arithmetic()
        return tanh_table.tabulated(formula), dtypes


def _loops(layer: Layer) -> list[Level]:
    output = layer.output
    sources = [output] if isinstance(layer, UnaryLayer) else layer.inputs
    counts = [
        Count.rows_of(output) if axis == output.row_axis else Count(length)
        for axis, length in enumerate(output.shape)
    ]
    return broadcast_loops(counts, output, sources) or [Level(Count(1), (1,) * (1 + len(sources)))]


def _lengthen_runs(unit: Unit, layer: Layer, loops: list[Level], pointers: list[str]) -> list[Level]:
    """Stores short constants that repeat, such as one value for each colour, several times over."""
    if len(loops) != 2 or loops[1].count.factor >= _SHORT_RUN or not all(loops[1].steps):
        return loops
    runs, values = loops
    repeating = {index: layer.inputs[index - 1].data for index, step in enumerate(runs.steps) if not step}
    patterns = {index: data for index, data in repeating.items() if data is not None}
    if len(patterns) < len(repeating):
        return loops
    length = values.count.factor
    copies = max(n for n in range(1, _LONGEST_PATTERN // length + 1) if runs.count.factor % n == 0)
    for index, pattern in patterns.items():
        pointers[index] = unit.constant("pattern", np.tile(pattern.ravel(), copies))
    fewer = replace(runs.count, factor=runs.count.factor // copies)
    longer_steps = tuple(step * copies for step in runs.steps)
    return merged([Level(fewer, longer_steps), Level(Count(length * copies), values.steps)])
