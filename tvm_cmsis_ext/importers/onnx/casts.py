"""Changes of type, and the operators that compute on other types than their operands'."""

import math

import numpy as np
from onnx import helper
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.onnx import table
from tvm_cmsis_ext.importers.onnx.node import Converter, OnnxNode
from tvm_cmsis_ext.importers.onnx.types import Type, dtype_for, held_as
from tvm_cmsis_ext.relax.expressions import dtype_of
from tvm_cmsis_ext.relax.rewriting import emit, floats

# For each, the types that it is computed in place of, and the type that stands in.
_COMPUTED_IN = {
    "Shrink": (table.INTEGERS, Type.FLOAT),
    "Pow": (table.INTEGERS, Type.DOUBLE),
    "ReduceL2": (table.INTEGERS, Type.DOUBLE),
    "ReduceMax": (table.BOOL, Type.INT8),
    "ReduceMin": (table.BOOL, Type.INT8),
}


def in_another_type(node: OnnxNode) -> Expr | None:
    types, stand_in = _COMPUTED_IN.get(node.operator, ((), None))
    if not node.inputs or dtype_of(node.data) not in types:
        return None
    result = node.as_operator(node.operator, node.call("Cast", node.data, to=stand_in), *node.inputs[1:])
    return node.call("CastLike", result, node.data)


def _cast(node: OnnxNode) -> Expr:
    target = dtype_for(node.get("to"))
    held = held_as(target)
    result = node.data
    if dtype_of(result) != held:
        code = helper.np_dtype_to_tensor_dtype(np.dtype(held))
        result = emit(node.in_tvm(attributes={"to": code}))
    if target == np.float16 and node.file_types[node.data] != target:
        result = _rounded_to_half(result)
    return result if target.name == held else node.file_types.noted(emit(result), target)


def _rounded_to_half(values: Expr) -> Expr:
    """Adding and taking away a larger number drops the low bits."""
    size, larger = emit(op.abs(values)), emit(op.add(op.multiply(values, floats(2**13)), values))
    normal = op.subtract(larger, op.subtract(larger, values))
    subnormal = op.subtract(op.add(values, floats(0.75)), floats(0.75))
    finite = op.where(op.less(size, floats(2**-14)), subnormal, normal)
    return op.where(op.less(size, floats(65520)), finite, op.multiply(values, floats(math.inf)))


def _cast_like(node: OnnxNode) -> Expr:
    code = Type(helper.np_dtype_to_tensor_dtype(node.file_types[node.operand(1)]))
    if fault := table.STANDARD["Cast"].attribute_fault({"to": code}):
        raise ModelError(fault)
    return node.call("Cast", node.data, to=code)


CONVERTERS: dict[str, Converter] = {"Cast": _cast, "CastLike": _cast_like}
