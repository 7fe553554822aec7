"""Turns functions of one 8-bit code into tables, whether the file has them quantized or in float."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.importers.tflite.model import OperatorInfo, TensorInfo
from tvm_cmsis_ext.layers import Quantization

_CODES = np.arange(-128, 128)
_erfc = np.vectorize(math.erfc)


def _gelu(x: np.ndarray, operator: OperatorInfo) -> np.ndarray:
    if operator.options("GeluOptions").Approximate():
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * _erfc(-x / math.sqrt(2))


# Computed in float64 and then rounded, so that a table does not depend on the machine's maths library.
FUNCTIONS: dict[str, Callable[[np.ndarray, OperatorInfo], np.ndarray]] = {
    "ELU": lambda x, _: np.where(x < 0, np.exp(x).astype(np.float32) - 1, x),
    "EXP": lambda x, _: np.exp(x),
    "GELU": _gelu,
    "LOG": lambda x, _: np.log(np.maximum(x, 0)),
    "NEG": lambda x, _: -x,
    "RSQRT": lambda x, _: 1 / np.sqrt(np.maximum(x, 0)),
    "SQRT": lambda x, _: np.sqrt(np.maximum(x, 0)),
    "SQUARE": lambda x, _: x * x,
}

_QUANTIZED = FUNCTIONS.keys() - {"RSQRT"}  # a quantized RSQRT has integer arithmetic of its own


@dataclass(frozen=True, eq=False)
class Tabulated(OperatorInfo):
    """One of `FUNCTIONS`, from int8 to int8."""

    is_in_float: bool  # the file has it between a DEQUANTIZE and a QUANTIZE

    def outputs_by_code(self) -> np.ndarray:
        assert self.inputs[0]
        source, target = self.inputs[0].quantization, self.outputs[0].quantization
        with np.errstate(all="ignore"):
            steps = self._steps(_CODES - source.zero_point, source.scale, np.float32(target.scale))
        return Quantization(1, target.zero_point).codes(steps, "int8", ties_to_even=False)

    def _steps(self, steps: np.ndarray, input_scale: float, output_scale: np.float32) -> np.ndarray:
        """Turns input steps into output steps, each operator rounding as its reference kernel does."""
        reals = (steps * input_scale).astype(np.float32).astype(np.float64)
        reals = FUNCTIONS[self.name](reals, self).astype(np.float32)
        if self.is_in_float:
            return reals / output_scale
        if self.name == "SQRT":
            return np.trunc(reals / output_scale)
        return reals * (1 / output_scale)


def with_tables(operators: Sequence[OperatorInfo], outputs: Sequence[TensorInfo]) -> list[OperatorInfo]:
    """The operators that lead to `outputs`, with each function of int8 codes as a `Tabulated`."""
    writers = {tensor: operator for operator in operators for tensor in operator.outputs}

    def writer(reader: OperatorInfo | None, *names: str) -> OperatorInfo | None:
        found = writers.get(reader.inputs[0]) if reader and reader.inputs[0] else None
        return found if found and found.name in names else None

    needed: set[TensorInfo | None] = set(outputs)
    bypassed, kept = set[OperatorInfo](), []
    for operator in reversed(operators):
        if operator in bypassed and needed.isdisjoint(operator.outputs):
            continue
        function = writer(operator, *FUNCTIONS) if operator.name == "QUANTIZE" else None
        start = writer(function, "DEQUANTIZE")
        if function and start and _are_int8(start.inputs[0], *operator.outputs):
            bypassed |= {function, start}
            operator = Tabulated(function.name, False, start.inputs, operator.outputs, function.table, True)
        elif operator.name in _QUANTIZED and _are_int8(operator.inputs[0], *operator.outputs):
            operator = Tabulated(
                operator.name, False, operator.inputs, operator.outputs, operator.table, False
            )
        needed.update(operator.inputs)
        kept.append(operator)
    return kept[::-1]


def _are_int8(*tensors: TensorInfo | None) -> bool:
    return all(tensor and tensor.dtype == "int8" and tensor.is_quantized for tensor in tensors)
