"""Matrix products. TVM's converters spell them in forms that would keep them in float."""

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.onnx.node import Converter, OnnxNode
from tvm_cmsis_ext.relax.expressions import constant, dtype_of, shape_of
from tvm_cmsis_ext.relax.rewriting import emit, matrix_transpose


def _gemm(node: OnnxNode) -> Expr:
    first = matrix_transpose(node.data) if node.get("transA") else node.data
    second = matrix_transpose(node.operand(1)) if node.get("transB") else node.operand(1)
    product = _scaled(_matmul(first, second), node.get("alpha", 1.0))
    term = node.optional(2)
    return product if term is None else op.add(product, _scaled(term, node.get("beta", 1.0)))


def _matmul(first: Expr, second: Expr) -> Expr:
    if shape_of(first)[-1:] != shape_of(second)[-2:][:1]:
        raise ModelError(f"shapes {shape_of(first)} and {shape_of(second)} cannot be multiplied")
    return op.matmul(first, second)


def _scaled(value: Expr, factor: float) -> Expr:
    value = emit(value)
    return value if factor == 1 else op.multiply(value, constant(np.asarray(factor, dtype_of(value))))


CONVERTERS: dict[str, Converter] = {
    "Gemm": _gemm,
    "MatMul": lambda node: _matmul(node.data, node.operand(1)),
}
