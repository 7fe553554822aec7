"""A TFLite custom operator, as the functions of a user's registration see it."""

from ast import literal_eval
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_cmsis_ext.importers import custom
from tvm_cmsis_ext.importers.tflite.model import OperatorInfo, TensorInfo
from tvm_cmsis_ext.layers import Quantization


def registration(operator: OperatorInfo) -> custom.CustomOperator | None:
    return custom.find(literal_eval(operator.name)) if operator.is_custom else None


def node_of(operator: OperatorInfo, inputs: Sequence[Any], reals: Sequence[Any] = ()) -> custom.CustomNode:
    return custom.CustomNode(
        inputs,
        lambda: operator.custom_options,
        b""
        if operator.table.CustomOptionsIsNone()
        else np.asarray(operator.table.CustomOptionsAsNumpy()).tobytes(),
        reals,
        list(map(_quantization, operator.inputs)),
        list(map(_quantization, operator.outputs)),
        operator.outputs[0].label if operator.outputs else "",
    )


def _quantization(tensor: TensorInfo | None) -> Quantization | None:
    return tensor.quantization if tensor and tensor.scales.size == 1 else None
