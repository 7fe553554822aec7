"""PReLU of a quantized tensor, with constant slopes of any size."""

import numpy as np
from tvm.relax import Call, Expr

from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.relax import qdq
from tvm_cmsis_ext.relax.expressions import constant, operator_of
from tvm_cmsis_ext.relax.normal_form.tables import Table
from tvm_cmsis_ext.relax.operands import Coding, Constant, Quantized
from tvm_cmsis_ext.relax.rewriting import producer

_MOST_ERROR = 1 / 16  # in output steps, that rounding the slopes may add


def lower(call: Call, target: Coding) -> Expr | None:
    """The codes of `qdq.prelu`, if its slopes have int8 codes, or int16 holds them closely enough."""
    if operator_of(call) != "where":
        return None
    product, real = producer(call.args[1], "multiply"), call.args[2]
    if product is None or not product.args[0].same_as(real) or not _finds_negatives(call.args[0], real):
        return None
    source, known = Quantized.of(real), Constant.of(product.args[1])
    if not source or not known or source.coding.dtype != target.dtype:
        return None
    slopes = Quantized.or_constant(product.args[1]) or _in_int16(known.values, source.coding, target)
    return target.quantize(qdq.prelu(source.real, slopes.real)) if slopes else None


def _finds_negatives(condition: Expr, real: Expr) -> bool:
    """Whether `condition` is `real < 0`. For 8-bit codes, that comparison has become a table."""
    if (truths := Table.of(condition)) and (reals := Table.of(real)):
        return truths.source.same_as(reals.source) and np.array_equal(truths.values, reals.values < 0)
    test = producer(condition, "less")
    if test is None or not test.args[0].same_as(real):
        return False
    return bool((limit := Constant.of(test.args[1])) and not limit.values.any())


def _in_int16(slopes: np.ndarray, source: Coding, target: Coding) -> Quantized | None:
    scale = float(np.float32(np.abs(slopes).max() / 32767))
    if not 0 < scale < np.inf:
        return None
    codes = np.asarray(np.rint(slopes / scale), np.int16)
    farthest = (source.zero_point - source.limits.low) * source.scale / target.scale
    is_close = np.abs(codes * scale - slopes).max() * farthest <= _MOST_ERROR
    return Quantized(constant(codes), Quantization(scale, 0)) if is_close else None
