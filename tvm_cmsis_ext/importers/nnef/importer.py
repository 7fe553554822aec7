"""An NNEF model as Relax: what graph.quant lists is quantized, then dequantized for each reader."""

from typing import Any

import nnef
import numpy as np
import tvm
from tvm import relax
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.nchw.module import converted, converting
from tvm_cmsis_ext.importers.nnef import plain, windows
from tvm_cmsis_ext.importers.nnef.model import PLAIN_TYPES, Model, results_of, spread
from tvm_cmsis_ext.importers.nnef.node import NnefNode
from tvm_cmsis_ext.importers.nnef.quantization import OPERATIONS, Encoding
from tvm_cmsis_ext.layers import Interval
from tvm_cmsis_ext.relax.expressions import array_of, constant, shape_of
from tvm_cmsis_ext.relax.operands import Constant
from tvm_cmsis_ext.relax.rewriting import Builder, build, emit, floats

_CONVERTERS = plain.CONVERTERS | windows.CONVERTERS


def convert(model: Model) -> tvm.IRModule:
    stored: dict[str, Expr] = {name: constant(values) for name, values in model.constants.items()}
    for name in model.inputs:
        tensor, encoding = model.tensors[name], model.encodings.get(name)
        dtype = encoding.dtype if encoding else PLAIN_TYPES[tensor.dtype]
        stored[name] = relax.Var(name, relax.TensorType(tensor.shape, dtype))

    def operand(value: Any) -> Expr:
        if not isinstance(value, nnef.Identifier):
            literal = np.asarray(value)
            return constant(literal.astype({"f": "float32", "i": "int32", "b": "bool"}[literal.dtype.kind]))
        encoding = model.encodings.get(value)
        return _decoded(stored[value], encoding) if encoding else stored[value]

    def body(builder: Builder) -> list[Expr]:
        for operation in model.operations:
            names = results_of(operation)
            builder.label = ", ".join(names)
            with converting(operation.name, builder.label):
                shapes = [tuple(model.tensors[name].shape) for name in names]
                dtype = PLAIN_TYPES[model.tensors[names[0]].dtype]
                operands = list(map(operand, spread(operation.inputs)))
                node = NnefNode(operation.name, operands, operation.attribs, shapes, dtype)
                for name, result in zip(names, _results(node), strict=True):
                    builder.label, encoding = name, model.encodings.get(name)
                    stored[name] = _encoded(result, encoding) if encoding else result
        return [stored[name] for name in model.outputs]

    return build([stored[name] for name in model.inputs], body)


def _results(node: NnefNode) -> list[Expr]:
    results = converted(_CONVERTERS.get(node.operation, _rounded), node)
    if (shapes := list(map(shape_of, results))) != node.output_shapes:
        raise ModelError(
            f"its operands and attributes give shape {shapes[0]}, but NNEF says {node.output_shape}"
        )
    return results


def _rounded(node: NnefNode) -> Expr:
    """A quantization operation that stands in the graph itself."""
    assert node.operation in OPERATIONS
    names = ("zero_point", "scale") if "zero_point" in node.operation else ("min", "max")
    first, second = map(Constant.of, node.inputs[1:])
    if first is None or second is None:
        raise ModelError("its parameters must be constants, but are computed at run time")
    arguments = {**node.attributes, names[0]: first.values, names[1]: second.values}
    encoding = Encoding.of(node.operation, arguments, node.shape)
    return _decoded(_encoded(node.data, encoding), encoding)


def _parameters(encoding: Encoding) -> tuple[tuple[Expr, Expr, int], np.ndarray]:
    """Relax's scale, zero point and axis, and the real offset that makes up for rounding the zero point."""
    axes = encoding.varying_axes
    if len(axes) > 1:
        raise ModelError(f"quantization varies along axes {axes}: quantize per tensor or per channel")
    points = np.clip(np.rint(encoding.zero_points), *Interval.of_type(encoding.dtype))
    along = tuple(slice(None) if axis in axes else 0 for axis in range(points.ndim))
    axis = axes[0] if axes else -1
    parameters = floats(encoding.scales[along]), constant(np.asarray(points[along], np.int32)), axis
    return parameters, (points - encoding.zero_points) * encoding.scales


def _decoded(codes: Expr, encoding: Encoding) -> Expr:
    if (values := array_of(codes)) is not None and values.itemsize > 1:  # a bias, of any width and sign
        return constant(encoding.decode(values))
    parameters, offsets = _parameters(encoding)
    real = op.dequantize(codes, *parameters)
    return emit(op.add(real, floats(offsets)) if offsets.any() else real)


def _encoded(real: Expr, encoding: Encoding) -> Expr:
    if known := Constant.of(real):
        return constant(encoding.encode(known.array))
    if "32" in encoding.dtype:
        raise ModelError("its result has more than 16 bits: quantize it to 8, or leave it in float")
    parameters, offsets = _parameters(encoding)
    codes = op.quantize(
        op.subtract(real, floats(offsets)) if offsets.any() else real, *parameters, encoding.dtype
    )
    return emit(
        codes if encoding.codes == Interval.of_type(encoding.dtype) else op.clip(codes, *encoding.codes)
    )
