"""Pools, reductions, elementwise arithmetic and activations."""

from dataclasses import replace

from tvm.relax.dpl import is_const

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.layers import Layer
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.matching import Requirement
from tvm_cmsis_ext.relax.expressions import is_constant, shape_of
from tvm_cmsis_ext.relax.match import Match, clip_bounds
from tvm_cmsis_ext.relax.patterns.vocabulary import (
    Pattern,
    activated_codes,
    call,
    clipped,
    codes,
    optional,
    pattern,
    plain,
    real,
)


def _binary(kind: type[Layer], operator: str) -> Pattern:
    spelling = f"quantize(clip?({operator}(dequantize(x), dequantize(y)))), then clip?"
    return plain(kind, operator, activated_codes(call(operator, real(), real())), spelling)


def _unary(kind: type[Layer], operator: str) -> Pattern:
    spelling = f"quantize({operator}(dequantize(x)))"
    return plain(kind, operator, codes(call(operator, real())), spelling)


def _extreme(kind: type[Layer], operator: str) -> Pattern:
    return plain(kind, operator, clipped(call(operator)), f"{operator}(x, y) of codes, then clip?")


qnn_add = _binary(layers.Add, "add")
qnn_sub = _binary(layers.Subtract, "subtract")
qnn_mul = _binary(layers.Multiply, "multiply")
minimum = _extreme(layers.Minimum, "minimum")
maximum = _extreme(layers.Maximum, "maximum")


@pattern("square", codes(call("square", call("subtract", real(), real()))))
def qnn_squared_difference(match: Match) -> Layer:
    """quantize(square(subtract(dequantize(x), dequantize(y))))"""
    return match.layer(layers.SquaredDifference, *match.call("subtract").args, activation=match.activation)


@pattern(
    "where", codes(call("where", call("less", real(), is_const()), call("multiply", real(), real()), real()))
)
def qnn_prelu(match: Match) -> Layer:
    """quantize(where(less(v, 0), multiply(v, dequantize(slopes)), v)), for v = dequantize(x)"""
    (tested, zero), (factor, slopes) = match.call("less").args, match.call("multiply").args
    source = match.call("where").args[2]
    Requirement.FORMULA.check(match.scalar(zero) == 0 and match.same(tested, factor, source), "others")
    return match.layer(layers.PRelu, source, slopes, activation=match.activation)


_average_of_codes = call("astype", call("nn.avg_pool2d", call("astype")))


@pattern(
    "nn.avg_pool2d", activated_codes(call("nn.avg_pool2d", real())) | optional("clip", _average_of_codes)
)
def qnn_avg_pool2d(match: Match) -> Layer:
    """quantize(clip?(nn.avg_pool2d(dequantize(x)))) or astype(nn.avg_pool2d(astype(x))), then clip?"""
    source, output = match.operand(match.root), match.output
    is_kept = (source.dtype, source.quantization) == (output.dtype, output.quantization)
    kind = (
        layers.AveragePool if is_kept or not match.rounding.only_at_quantizers else layers.RescaledAveragePool
    )
    return match.pool(kind, activation=match.activation)


@pattern("nn.max_pool2d", clipped(call("nn.max_pool2d")))
def qnn_max_pool2d(match: Match) -> Layer:
    """nn.max_pool2d(x) of codes, then clip?"""
    layer = match.pool(layers.MaxPool, activation=match.activation)
    return replace(layer, rounding=Rounding.TFLM)  # it rounds nothing, so CMSIS-NN may take it in any format


qnn_mean = _unary(layers.Mean, "mean")
qnn_sum = _unary(layers.Sum, "sum")
reduce_max = plain(layers.ReduceMax, "max", call("max"), "max(x) of codes")


@pattern("argmax", optional("astype", call("argmax")))
def argmax(match: Match) -> Layer:
    """astype?(argmax(x)) of codes"""
    search = match.call("argmax")
    source, axis = search.args[0], search.attrs.axis
    rank = len(shape_of(source))
    Requirement.ARG_MAX.check(axis is not None or rank == 1, "all axes")
    return match.layer(layers.ArgMax, source, axes=(int(axis or 0) % rank,))


@pattern("nn.softmax", codes(call("nn.softmax", optional("multiply", real(), is_const()))))
def qnn_softmax(match: Match) -> Layer:
    """quantize(nn.softmax(multiply?(dequantize(x), beta)))"""
    softmax, scaling = match.call("nn.softmax"), match.find("multiply")
    rank, axis = len(match.output.shape), int(softmax.attrs.axis)
    Requirement.SOFTMAX_AXIS.check(axis in (-1, rank - 1), f"axis {axis} of {rank}")
    if scaling is None:
        return match.layer(layers.Softmax, softmax.args[0])
    source, beta = sorted(scaling.args, key=is_constant)
    return match.layer(layers.Softmax, source, beta=match.scalar(beta))


@pattern("sqrt", codes(call("divide", real(), call("sqrt", call("sum", call("square", real()))))))
def qnn_l2_normalize(match: Match) -> Layer:
    """quantize(divide(v, sqrt(sum(square(v), -1, keepdims=True)))), for v = dequantize(x)"""
    source, total = match.call("divide").args[0], match.call("sum").attrs
    axes = [int(axis) % len(shape_of(source)) for axis in total.axis or ()]
    is_last = total.keepdims and axes == [len(shape_of(source)) - 1]
    Requirement.FORMULA.check(is_last and match.same(source, *match.call("square").args), "others")
    return match.layer(layers.L2Normalize, source)


qnn_abs = _unary(layers.Absolute, "abs")
qnn_relu = _unary(layers.Relu, "nn.relu")


@pattern("nn.leakyrelu", codes(call("nn.leakyrelu", real())))
def qnn_leaky_relu(match: Match) -> Layer:
    """quantize(nn.leakyrelu(dequantize(x)))"""
    leaky = match.call("nn.leakyrelu")
    return match.layer(layers.LeakyRelu, *leaky.args, alpha=float(leaky.attrs.alpha))


def _read_sigmoid(match: Match, kind: type[Layer]) -> Layer:
    if match.rounding.only_at_quantizers and match.output.dtype == "int16":
        return match.layer(layers.FineSigmoid, match.root, is_tanh=kind is layers.Tanh)
    return match.layer(kind, match.root)


@pattern("sigmoid", codes(call("sigmoid", real())))
def qnn_sigmoid(match: Match) -> Layer:
    """quantize(sigmoid(dequantize(x)))"""
    return _read_sigmoid(match, layers.Logistic)


@pattern("tanh", codes(call("tanh", real())))
def qnn_tanh(match: Match) -> Layer:
    """quantize(tanh(dequantize(x)))"""
    return _read_sigmoid(match, layers.Tanh)


_gate = call("clip", call("add", real(), is_const()))


@pattern("divide", codes(call("divide", call("multiply", real(), _gate), is_const())))
def qnn_hard_swish(match: Match) -> Layer:
    """quantize(divide(multiply(v, clip(add(v, 3), 0, 6)), 6)), for v = dequantize(x)"""
    shifted, offset = sorted(match.call("add").args, key=is_constant)
    gate = match.call("clip")
    source = next(
        factor for factor in match.call("multiply").args if not match.value_of(factor).same_as(gate)
    )
    numbers = (match.scalar(offset), *clip_bounds(gate), match.scalar(match.call("divide").args[1]))
    Requirement.FORMULA.check(numbers == (3, 0, 6, 6) and match.same(source, shifted), "others")
    return match.layer(layers.HardSwish, source)


clip = plain(layers.Clamp, "clip nn.relu", call("clip nn.relu"), "clip(x) of codes")
