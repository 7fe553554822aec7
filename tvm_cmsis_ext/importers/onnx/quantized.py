"""QuantizeLinear and DequantizeLinear, and the QOperator form spelled with them."""

from dataclasses import replace
from functools import partial

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.nchw.module import check_scales
from tvm_cmsis_ext.importers.onnx.node import Converter, OnnxNode
from tvm_cmsis_ext.importers.onnx.types import NARROW_LIMITS, Type, dtype_for, held_as
from tvm_cmsis_ext.relax import constants
from tvm_cmsis_ext.relax.expressions import constant, dtype_of, is_constant, shape_of, values_of
from tvm_cmsis_ext.relax.operands import Constant
from tvm_cmsis_ext.relax.rewriting import emit, floats, inverse, transpose

_CODE_TYPES = ("uint8", "int8", "uint16", "int16")


def _parameters(node: OnnxNode, data: Expr, position: int, axis: int) -> tuple[Expr, Expr, int]:
    """The scale at `position`, the zero point after it, and their axis."""
    scales, points = node.array(position), node.array(position + 1)
    if scales is None or not scales.size:
        raise ModelError("its scale is missing")
    if Constant.of(data):  # a quantizer gives zeros a scale of 0; `_real` keeps them zero under any other
        scales = np.where(scales == 0, np.float32(1), scales)
    check_scales(scales)
    scales, points = np.broadcast_arrays(scales.ravel(), np.ravel(0 if points is None else points))
    if not np.ptp(np.asarray(node.array(position))) and not np.ptp(points):
        return floats(scales[0]), constant(np.int32(points[0])), -1
    if shape_of(data)[axis:][:1] != scales.shape:
        raise ModelError(f"{scales.size} scales do not fit axis {axis} of shape {shape_of(data)}")
    return floats(scales), constant(points.astype(np.int32)), axis


def _real(node: OnnxNode, position: int, axis: int = 1) -> Expr:
    """The operand at `position`, dequantized by the two after it."""
    codes = node.operand(position)
    if "int" not in dtype_of(codes):
        raise ModelError(f"{node.file_types[codes]} codes are not supported: quantize to int8 or uint8")
    scales, points, axis = _parameters(node, codes, position + 1, axis)
    is_zero = np.array(node.setting(position + 1, "scale")) == 0
    if is_zero.any():
        values = np.asarray(node.array(position))
        is_zero, zeros = (constants.along(each, axis, values.ndim) for each in (is_zero, values_of(points)))
        codes = constant(np.where(is_zero, zeros, values).astype(values.dtype))
    return emit(op.dequantize(codes, scales, points, axis))


def _codes(node: OnnxNode, real: Expr, position: int, default_type: str, axis: int = 1) -> Expr:
    """`real`, quantized by the scale at `position` and the zero point after it."""
    point = node.optional(position + 1)
    dtype = default_type if point is None else dtype_of(point)
    if dtype not in _CODE_TYPES:
        raise ModelError(
            f"{node.file_types.get(point, dtype)} codes are not supported: quantize to int8 or uint8"
        )
    codes = op.quantize(real, *_parameters(node, real, position, axis), out_dtype=dtype)
    return emit(codes) if (values := constants.evaluate(codes)) is None else constant(values)


def _quantize(node: OnnxNode) -> Expr:
    point, code = node.optional(2), node.get("output_dtype") or Type.UINT8
    dtype = dtype_for(code) if point is None else node.file_types[point]
    codes = _codes(node, node.data, 1, held_as(dtype), node.get("axis", 1))
    if bounds := NARROW_LIMITS.get(dtype.name):
        codes = constant(values_of(codes).clip(*bounds)) if is_constant(codes) else op.clip(codes, *bounds)
    return node.file_types.noted(emit(codes), dtype)


def _bias(node: OnnxNode, position: int, weight_scale: int, factor: float = 1.0) -> Expr | None:
    """An int32 bias is in units of the input's scale times the weights'."""
    if (codes := node.array(position)) is None:
        return None
    input_scale, weight_scales = (
        np.array(node.setting(place, "scale"), np.float32) for place in (1, weight_scale)
    )
    return floats(codes * (input_scale * weight_scales) * factor)


def _in_file_layout(node: OnnxNode, operator: str, *others: Expr | None) -> Expr:
    """onnxruntime's optimizer may have made a convolution or pool NHWC."""
    rank = len(node.shape)
    axes = (0, rank - 1, *range(1, rank - 1)) if node.get("channels_last") else tuple(range(rank))
    return transpose(node.as_operator(operator, transpose(_real(node, 0), axes), *others), inverse(axes))


def _convolution(node: OnnxNode) -> Expr:
    real = _in_file_layout(node, "Conv", _real(node, 3, axis=0), _bias(node, 8, weight_scale=4))
    return _codes(node, real, 6, dtype_of(node.data))


def _gemm(node: OnnxNode) -> Expr:
    weights = _real(node, 3, axis=0 if node.get("transB") else 1)
    real = node.as_operator("Gemm", _real(node, 0), weights, _bias(node, 6, 4, node.get("alpha", 1.0)))
    return real if node.optional(7) is None else _codes(node, real, 7, dtype_of(node.data))


def _binary(operator: str, node: OnnxNode) -> Expr:
    real = node.as_operator(operator, _real(node, 0, axis=-2), _real(node, 3, axis=-1))
    return _codes(node, real, 6, dtype_of(node.data))


def _unary(operator: str, node: OnnxNode) -> Expr:
    return _codes(node, _in_file_layout(node, operator), 3, dtype_of(node.data))


def _softmax(node: OnnxNode) -> Expr:
    attributes = {"axis": -1, **node.attributes}
    return _unary("Softmax", replace(node, attributes=attributes, opset=node.get("opset", node.opset)))


def _concat(node: OnnxNode) -> Expr:
    parts = [_real(node, position) for position in range(2, len(node.inputs), 3)]
    return _codes(node, node.as_operator("Concat", *parts), 0, dtype_of(node.operand(2)))


def _where(node: OnnxNode) -> Expr:
    real = node.as_operator("Where", node.data, _real(node, 1), _real(node, 4))
    return _codes(node, real, 7, dtype_of(node.operand(1)))


CONVERTERS: dict[str, Converter] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": lambda node: _real(node, 0, node.get("axis", 1)),
    "QLinearConv": _convolution,
    "QGemm": _gemm,
    "QLinearSoftmax": _softmax,
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    **{f"QLinear{name}": partial(_binary, name) for name in ("Add", "Mul", "MatMul")},
    **{
        f"QLinear{name}": partial(_unary, name)
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "ReduceMean")
    },
}
