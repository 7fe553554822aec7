"""Changes of type and quantization.

A quantize or dequantize is a layer of its own at the module's edge, or where a cast sets it apart
(`qdq.to_float`). Any other belongs to the float operator beside it, and stays in TVM with that.
"""

from dataclasses import replace

from tvm.relax.dpl import is_const

from tvm_cmsis_ext import layers, matching
from tvm_cmsis_ext.layers import Layer
from tvm_cmsis_ext.matching import Requirement
from tvm_cmsis_ext.relax.expressions import array_of, dtype_of, values_of
from tvm_cmsis_ext.relax.match import Match
from tvm_cmsis_ext.relax.patterns.vocabulary import call, codes, pattern, plain, real

qnn_requantize = plain(layers.Requantize, "quantize", codes(real()), "quantize(dequantize(x))")


@pattern("round", call("add", call("astype", call("round", call("divide", real(), is_const()))), is_const()))
def qnn_requantize_to_int32(match: Match) -> Layer:
    """add(astype(round(divide(dequantize(x), scale)), "int32"), zero point)"""
    (reals, scale), zero_point = match.call("divide").args, match.call("add").args[1]
    Requirement.FORMULA.check(match.output.dtype == "int32", "others")
    output = replace(match.output, quantization=matching.quantization(array_of(scale), array_of(zero_point)))
    return layers.Requantize(inputs=(match.operand(reals),), output=output).checked()


qnn_quantize = plain(layers.Quantize, "quantize", codes(call("astype")), 'quantize(astype(x, "float32"))')
qnn_dequantize = plain(
    layers.Dequantize, "dequantize", call("astype", real()), 'astype(dequantize(x), "float32")'
)


@pattern("take", call("take", is_const(), call("subtract", call("astype"), is_const())))
def lookup(match: Match) -> Layer:
    """take(table, subtract(astype(x, "int32"), the lowest code of x's type))"""
    indices, lowest = match.call("subtract").args
    table, source = values_of(match.call("take").args[0]), match.operand(indices)
    is_index = dtype_of(indices) in ("int32", "int64") and source.dtype in ("int8", "uint8")
    is_whole = is_index and match.scalar(lowest) == source.limits.low and table.shape == (256,)
    Requirement.FORMULA.check(is_whole, "others")
    return match.layer(layers.Lookup, indices, table=table)
