"""The parts of TFLM's results that have no defined value, replaced by what the generated code gives."""

from collections.abc import Sequence

import numpy as np

from tvm_cmsis_ext.importers.tflite.model import OperatorInfo
from tvm_cmsis_ext.importers.tflite.reading import activation_bounds
from tvm_cmsis_ext.layers import Divide, Tensor
from tvm_cmsis_ext.matching import code_bounds

DETECTION = "'TFLite_Detection_PostProcess'"


def is_division(operator: OperatorInfo) -> bool:
    return operator.name == "DIV" and operator.outputs[0].dtype == "int8"


def defined_quotients(
    operator: OperatorInfo, operands: Sequence[np.ndarray], given: np.ndarray
) -> np.ndarray:
    """Where TFLM's own quotient is undefined, the true one rounds to zero or is infinite."""
    *inputs, output = (Tensor("", each.shape, each.dtype, each.quantization) for each in operator.tensors)
    bounds = activation_bounds(operator.options("DivOptions").FusedActivationFunction())
    limits = code_bounds(*bounds, operator.outputs[0].quantization, "int8")
    is_undefined = Divide(inputs=tuple(inputs), output=output, activation=limits).is_undefined_in_tflm(
        *operands
    )
    dividends, divisors = (tensor.real(codes) for tensor, codes in zip(inputs, operands, strict=True))
    codes = np.clip(np.sign(dividends) * (divisors == 0) * 255 + output.zero_point, *limits)
    return np.where(is_undefined, codes, given).astype(np.int8)


def clear_unused_detections(results: Sequence[np.ndarray]) -> None:
    """TFLM leaves in the slots past the count whatever was there before."""
    *slots, count = results
    for values in slots:
        values[:, int(count.item()) :] = 0
