"""A pattern's match, read as tensors, constants and bounds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tvm import relax

from tvm_cmsis_ext import layers, matching
from tvm_cmsis_ext.errors import Unsupported
from tvm_cmsis_ext.layers import Interval, Layer, Quantization, Tensor
from tvm_cmsis_ext.layers.layer import AnyLayer
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.relax.expressions import array_of, dtype_of, operator_of, shape_of

CLIPS = ("clip", "nn.relu")
COMPARISONS = ("less", "less_equal", "greater", "greater_equal")  # those that a float layer makes
# In int16, these can be several steps from the exact result.
_COARSE = (
    layers.Softmax,
    layers.BatchMatMul,
    layers.SquaredDifference,
    layers.ResizeBilinear,
)


def tensor_of(expr: relax.Expr, name: str = "") -> Tensor:
    return Tensor(name, shape_of(expr), dtype_of(expr), data=array_of(expr))


@dataclass(frozen=True, eq=False)
class Match:
    root: relax.Var
    bindings: Mapping[relax.Var, relax.Expr]  # of the matched calls alone
    rounding: Rounding
    tensor: Callable[[relax.Expr], Tensor] = tensor_of  # names the root, the operands and the constants

    def value_of(self, expr: relax.Expr) -> relax.Expr:
        """The matched call that a variable stands for; any other expression itself."""
        return self.bindings.get(expr, expr) if isinstance(expr, relax.Var) else expr

    @cached_property
    def calls(self) -> list[relax.Call]:
        """The matched calls, from the root towards the operands."""
        calls = [self.bindings[self.root]]
        for call in calls:
            calls += [value for value in map(self.value_of, call.args) if operator_of(value)]
        return calls

    def find(self, *operators: str) -> relax.Call | None:
        """The call to one of `operators` that is nearest to the root, if there is one."""
        return next((call for call in self.calls if operator_of(call) in operators), None)

    def call(self, *operators: str) -> relax.Call:
        """The call to one of `operators` that is nearest to the root, where the pattern requires one."""
        call = self.find(*operators)
        assert call is not None, operators
        return call

    def operand(self, expr: relax.Expr) -> Tensor:
        """The tensor that the match reads to get `expr`, with the quantization of a dequantize on the way."""
        call = self.value_of(expr)
        if not operator_of(call):
            return self.tensor(expr)
        source = self.operand(call.args[0])
        return (
            replace(source, quantization=_quantization(call)) if operator_of(call) == "dequantize" else source
        )

    @cached_property
    def output(self) -> Tensor:
        output, quantize = self.tensor(self.root), self.find("quantize")
        if quantize is None:
            rounds_to_codes = output.dtype == "int32" and self.find("round") is not None
            return replace(output, quantization=Quantization(1, 0)) if rounds_to_codes else output
        output = replace(output, quantization=_quantization(quantize))
        return Layer(inputs=(), output=output).checked().output  # `activation` divides by the scale

    @property
    def activation(self) -> Interval:
        """The codes that pass every clip of the match, be it of real values or of codes."""
        output = self.output
        if "int" not in output.dtype:
            raise Unsupported(f"Inputs and output are all int8 or all int16. Found {output.dtype}.")
        allowed = output.limits
        for call in reversed(self.calls):
            if operator_of(call) not in CLIPS:
                continue
            if output.quantization and "float" in dtype_of(call):
                allowed = allowed.then(
                    matching.code_bounds(*clip_bounds(call), output.quantization, output.dtype)
                )
            else:
                allowed = allowed.then(matching.clip_codes(output.dtype, *clip_bounds(call)))
        return allowed

    def layer(self, kind: type[AnyLayer], *operands: relax.Expr, **fields: Any) -> AnyLayer:
        inputs = tuple(map(self.operand, operands))
        if self.rounding.only_at_quantizers and inputs[0].dtype == "int16" and issubclass(kind, _COARSE):
            raise Unsupported("Results are within one step of float. Found TFLM's int16 arithmetic.")
        return kind(inputs=inputs, output=self.output, rounding=self.rounding, **fields).checked()

    def pool(self, kind: type[AnyLayer], **fields: Any) -> AnyLayer:
        """The layer of a max or average pool, with that call's operand and window."""
        call = self.call("nn.max_pool2d", "nn.avg_pool2d")
        source, is_average = call.args[0], operator_of(call) == "nn.avg_pool2d"
        window = matching.pool_window(shape_of(source), self.output.shape, call.attrs, is_average)
        return self.layer(kind, source, window=window, **fields)

    def same(self, *reals: relax.Expr) -> bool:
        """Whether all are one tensor, dequantized alike."""
        first, *others = map(self.value_of, reals)
        return all(
            first.args[0].same_as(other.args[0]) and _quantization(first) == _quantization(other)
            for other in others
        )

    def scalar(self, expr: relax.Expr) -> float:
        values = array_of(expr)
        if values is None or values.size != 1:
            raise Unsupported("A coefficient is one constant. Found a tensor.")
        return float(values.item())


def clip_bounds(call: relax.Call) -> tuple[float, float]:
    if operator_of(call) == "clip":
        return float(call.args[1].value), float(call.args[2].value)
    return 0.0, math.inf


def _quantization(call: relax.Call) -> Quantization:
    return matching.quantization(*map(array_of, call.args[1:]))
