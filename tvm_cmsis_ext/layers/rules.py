"""Support rules that several families of layers share."""

import math
from dataclasses import replace

from tvm_cmsis_ext.layers.layer import Layer, rule, typed
from tvm_cmsis_ext.layers.rescale import Rescale


class CodeLayer(Layer):
    """Works on codes, whatever they stand for."""

    @rule
    def quantization_is_kept(self) -> str | None:
        """Inputs and output share their type, scale and zero point."""
        if len(set(self.types)) > 1:
            return ", ".join(self.types)
        known = [tensor.quantization for tensor in (*self.inputs, self.output) if tensor.quantization]
        if len(set(known)) > 1:
            return " and ".join(f"scale {each.scale:g} with zero point {each.zero_point}" for each in known)
        return None


class ScaledLayer(Layer):
    """Works on the real numbers that codes stand for."""

    def rescale_by(self, ratio: float) -> Rescale:
        return replace(Rescale.of(ratio), saturates=self.rounding.only_at_quantizers)

    @rule
    def codes_have_scales(self) -> str | None:
        """Each integer tensor has one scale and one zero point."""
        for tensor in (*self.inputs, self.output):
            if tensor.dtype != "float32" and not tensor.quantization:
                return f"a plain {tensor.dtype} tensor"
        return None


class RatioLayer(ScaledLayer):
    @rule
    def scale_ratio_is_in_range(self) -> str | None:
        """The input's scale is below 2^30 times the output's."""
        return beyond(self.input.scale / self.output.scale, 30)


class Int8Layer(ScaledLayer):
    types_are_int8 = typed("int8")


def beyond(ratio: float, bits: int) -> str | None:
    """The offence, if a ratio of scales is 2**bits or more."""
    return None if abs(ratio) < 2**bits else f"a ratio of {ratio:g}"


def unless_output_has(layer: Layer, steps: int, zero_point: int) -> str | None:
    """The offence, if the output has another zero point, or a scale that is not about 1 / `steps`."""
    if math.isclose(layer.output.scale * steps, 1, rel_tol=1e-3) and layer.output.zero_point == zero_point:
        return None
    return f"scale {layer.output.scale:g} and zero point {layer.output.zero_point}"
