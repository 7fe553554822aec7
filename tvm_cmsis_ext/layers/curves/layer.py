"""The layer that computes a curve."""

from tvm_cmsis_ext.layers.curves.shapes import CurveShape
from tvm_cmsis_ext.layers.elementwise import PointwiseLayer
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.tensor import Interval


class Curve(PointwiseLayer):
    """Any elementwise function, with a gain and an offset for each channel before it and after it."""

    codes: Interval  # that its input can hold
    shape: CurveShape
    varying: tuple[str, ...]  # the shape's constants that differ between channels: the inputs after the first
    uniform: tuple[tuple[str, int], ...]  # its other constants
    activation: Interval

    def formula(self, code: Formula, *operands: Formula) -> Formula:
        constants = {name: Formula.of(value) for name, value in self.uniform}
        for name, operand, tensor in zip(self.varying, operands, self.inputs[1:], strict=True):
            assert tensor.data is not None
            constants[name] = operand.known_within(Interval(int(tensor.data.min()), int(tensor.data.max())))
        return self.shape.formula(code.known_within(self.codes), **constants).clamp(self.activation)
