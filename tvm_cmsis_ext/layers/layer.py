"""What all layers share: operands, support rules, which input rows an output row needs, and its values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from typing_extensions import dataclass_transform

from tvm_cmsis_ext.errors import Unsupported
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.layers.rows import Axis, Taps
from tvm_cmsis_ext.layers.tensor import Tensor
from tvm_cmsis_ext.layers.window import Reach, Sides, Window, window_cells

Rule = Callable[[Any], str | None]
AnyLayer = TypeVar("AnyLayer", bound="Layer")


def rule(check: Rule) -> Rule:
    """Marks a method as a support rule. Its docstring is the rule; it returns what breaks it, or None."""
    check.is_rule = True  # type: ignore[attr-defined]
    return check


def rules_of(kind: type["Layer"]) -> list[Rule]:
    """A layer's rules, those of its bases first, so that each may rely on the ones before it."""
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    return [member for member in members.values() if getattr(member, "is_rule", False)]


def typed(inputs: str, outputs: str = "") -> Rule:
    """The rule that the inputs' types are among `inputs`, and the output's among `outputs`, or else those."""

    def check(layer: "Layer") -> str | None:
        *given, made = layer.types
        return (
            None
            if set(given) <= set(inputs.split()) and made in (outputs or inputs).split()
            else ", ".join(layer.types)
        )

    sources, results = (" or ".join(", ".join(each.split()).rsplit(", ", 1)) for each in (inputs, outputs))
    check.__doc__ = (
        f"The input is {sources}, and the output {results}."
        if outputs
        else f"Inputs and output are {sources}."
    )
    return rule(check)


@dataclass_transform(frozen_default=True, eq_default=False, kw_only_default=True)
class _Frozen:
    """Every subclass is a frozen dataclass that takes its fields by keyword, and equals only itself."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, kw_only=True)(cls)


class Layer(_Frozen):
    inputs: tuple[Tensor, ...]
    output: Tensor
    label: str = ""  # the model's own name for the output: untrusted text
    more_outputs: tuple[Tensor, ...] = ()
    rounding: Rounding = Rounding.TFLM
    input_zeros: float = 0  # the share of its first input that is expected at the zero point: a hint

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.output, *self.more_outputs

    @property
    def overwrites(self) -> dict[int, int]:
        """By position: outputs that every kernel can write exactly where an input lies, and that input."""
        return {}

    @property
    def input(self) -> Tensor:
        return self.inputs[0]

    @property
    def types(self) -> list[str]:
        """The inputs' types, and then the output's."""
        return [tensor.dtype for tensor in (*self.inputs, self.output)]

    @property
    def macs(self) -> int:
        return 0

    def reach(self, index: int) -> Reach | None:
        """Which rows of input `index` each row of the output reads; None if any may need all."""
        return None

    def taps(self, axis: int) -> list[Taps | None] | None:
        """Which rows of each input a row of the output reads, along any `axis`: None for all of an input.

        Slices and `--stream` reach through a layer that has taps.
        """
        return None

    def piece(self, axis: int, rows: range, inputs: tuple[Tensor, ...], output: Tensor) -> "Layer":
        """The layer that makes only `rows`, from just the rows that they read of the inputs that have any."""
        return replace(self, inputs=inputs, output=output)

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        """The output's values, in any shape. A stream keeps a layer's rows only if it can start them so."""
        raise NotImplementedError

    @property
    def can_evaluate(self) -> bool:
        return type(self).evaluate is not Layer.evaluate

    def checked(self: AnyLayer) -> AnyLayer:
        """Returns the layer if it meets all its rules; raises `Unsupported` naming the first it breaks."""
        for check in rules_of(type(self)):
            if offence := check(self):
                raise Unsupported(f"{' '.join((check.__doc__ or '').split())} Found {offence}.")
        return self

    @rule
    def tensors_are_not_empty(self) -> str | None:
        """Every axis has a fixed, positive length."""
        shapes = (tensor.shape for tensor in (*self.inputs, self.output))
        return next((f"shape {shape}" for shape in shapes if min(shape, default=1) < 1), None)

    @rule
    def scales_are_positive(self) -> str | None:
        """Scales are finite and positive."""
        scales = (tensor.scale for tensor in (*self.inputs, self.output) if tensor.quantization)
        return next((f"scale {scale}" for scale in scales if not 0 < scale < math.inf), None)

    @rule
    def zero_points_fit(self) -> str | None:
        """Zero points lie in the range of their tensor's type."""
        for tensor in (*self.inputs, self.output):
            if tensor.quantization and tensor.limits.clamp(tensor.zero_point) != tensor.zero_point:
                return f"zero point {tensor.zero_point} for {tensor.dtype}"
        return None


class IntegerLayer(Layer):
    """Arithmetic from int8 to int8, or from int16 to int16."""

    @property
    def is_tflm(self) -> bool:
        """Whether it follows TFLM's integers, which know no zero point in int16."""
        return not self.rounding.only_at_quantizers

    @rule
    def types_are_int8_or_int16(self) -> str | None:
        """Inputs and output are all int8 or all int16."""
        return None if set(self.types) in ({"int8"}, {"int16"}) else ", ".join(self.types)

    @rule
    def int16_is_symmetric(self) -> str | None:
        """int16 tensors have zero point 0, except in ONNX."""
        points = (tensor.zero_point for tensor in (*self.inputs, self.output) if tensor.dtype == "int16")
        return next((f"zero point {point}" for point in points if point and self.is_tflm), None)


class MixingLayer(IntegerLayer):
    """Arithmetic whose operands and result each have a type of their own, where the format allows it."""

    @property
    def is_all_int8(self) -> bool:
        return set(self.types) == {"int8"}

    @property
    def types_to_check(self) -> list[str]:
        return self.types

    @rule
    def types_are_int8_or_int16(self) -> str | None:
        """Inputs and output are all int8 or all int16; in ONNX, each is either."""
        types = self.types_to_check
        fits = set(types) <= {"int8", "int16"} and not (self.is_tflm and len(set(types)) > 1)
        return None if fits else ", ".join(types)


class VectorLayer(Layer):
    """Maps each vector along the last axis on its own, to one of any length."""

    def reach(self, index: int) -> Reach | None:
        return Reach() if self.input.rows == self.output.rows else None

    def taps(self, axis: int) -> list[Taps | None] | None:
        vectors = self.output.shape[:-1]
        view = (*vectors, self.input.size // math.prod(vectors))
        return Taps.one_each(self.input, axis, view) if axis < len(vectors) else None


class WindowLayer(Layer):
    """Slides a window over NHWC images."""

    window: Window

    def reach(self, index: int) -> Reach | None:
        if self.input.shape[0] > 1:
            return Reach()
        return self.window.reach(0) if self.input.row_axis == self.output.row_axis == 1 else None

    def taps(self, axis: int) -> list[Taps | None] | None:
        if axis == 0:
            return Taps.one_each(self.input, axis)
        window = self.window
        if axis == 3 or not window_cells(window, axis - 1, self.input.shape[axis]).all():
            return None  # a piece of it might have no input
        along = window.stride, window.kernel, window.dilation, window.padding
        return [Taps(Axis(self.input, axis), *(values[axis - 1] for values in along))]

    def piece(self, axis: int, rows: range, inputs: tuple[Tensor, ...], output: Tensor) -> Layer:
        (taps,), window = self.taps(axis) or [None], self.window
        if axis and taps:
            step, sides = taps.spanned(rows).step, list(window.padding)
            stride, dilation = list(window.stride), list(window.dilation)
            sides[axis - 1], sides[axis + 1] = taps.padding(rows)
            stride[axis - 1] = rows.step * taps.stride // step if len(rows) > 1 else 1
            dilation[axis - 1] = taps.dilation // step if taps.kernel > 1 else 1
            window = window.of((), window.kernel, stride, dilation, Sides(*sides))
        return replace(self, inputs=inputs, output=output, window=window)

    @rule
    def output_follows_from_window(self) -> str | None:
        """Input and output are NHWC, and the output has the size that the window gives."""
        shapes = f"input {self.input.shape} and output {self.output.shape}"
        if len(self.input.shape) != 4 or len(self.output.shape) != 4:
            return shapes
        expected = (self.input.shape[0], *self.window.output_size(self.input.shape[1:3]))
        return None if self.output.shape[:3] == expected else shapes
