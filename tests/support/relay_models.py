"""Quantized layers written directly in Relay, as scripts for TVM 0.18 write them."""

import numpy as np
import tvm
from tvm import relay

INPUT = (0.05, -3)
OUTPUT = (0.9, 4)


def const(values, dtype="float32"):
    return relay.const(np.asarray(values, dtype), dtype)


def ends(quantization, dtype="int8"):
    scale, zero_point = quantization
    return const(scale), const(0 if dtype == "int16" else zero_point, "int32")


def image(shape=(1, 7, 6, 4), dtype="int8", name="x"):
    return relay.var(name, shape=shape, dtype=dtype)


def codes(shape, dtype="int8", seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def module(*outputs):
    body = outputs[0] if len(outputs) == 1 else relay.Tuple(outputs)
    return relay.transform.InferType()(tvm.IRModule.from_expr(body))


def requantized(sums, channels, scales, dtype, bias, axis=-1):
    if bias:
        sums = relay.nn.bias_add(sums, const(np.arange(channels) * 301 - 500, sum_type(dtype)), axis=axis)
    sum_scales = const(np.multiply(scales, INPUT[0]))
    return relay.qnn.requantize(
        sums, sum_scales, const(0, "int32"), *ends(OUTPUT, dtype), axis, out_dtype=dtype
    )


def sum_type(dtype):
    return "int64" if dtype == "int16" else "int32"


def conv(x, ohwi=(5, 3, 2, 4), layout="HWIO", dtype="int8", bias=True, weights=None, weight_zero=0, **attrs):
    """`ohwi` is the weights' shape before they are put in `layout`."""
    channels = attrs.pop("channels", ohwi[0])
    scales = np.linspace(0.01, 0.03, channels).squeeze()
    values = codes(ohwi).transpose(["OHWI".index(axis) for axis in layout])
    scale, zero_point = ends(INPUT, dtype)
    attrs = {"data_layout": "NHWC", "out_dtype": sum_type(dtype), **attrs}
    sums = relay.qnn.conv2d(
        x, weights or const(values, "int8"), zero_point, const(weight_zero, "int32"), scale, const(scales),
        ohwi[1:3], channels, kernel_layout=layout, **attrs,
    )  # fmt: skip
    return requantized(sums, channels, scales, dtype, bias, attrs["data_layout"].index("C"))


def dense(x, shape=(5, 24), dtype="int8", bias=True, weight_zero=0):
    scale, zero_point = ends(INPUT, dtype)
    weights = const(codes(shape), "int8")
    sums = relay.qnn.dense(
        x, weights, zero_point, const(weight_zero, "int32"), scale, const(0.02), shape[0], sum_type(dtype)
    )
    return requantized(sums, shape[0], 0.02, dtype, bias)


def max_pool(x, **attrs):
    return relay.nn.max_pool2d(x, **{"pool_size": (3, 3), "strides": (2, 2), "layout": "NHWC", **attrs})


def average_pool(x, dtype="int8", **attrs):
    attrs = {"pool_size": (3, 3), "strides": (2, 2), "layout": "NHWC", **attrs}
    return relay.cast(relay.nn.avg_pool2d(relay.cast(x, "int32"), **attrs), dtype)


def binary(operator, left, right, dtype="int8"):
    return operator(left, right, *ends(INPUT, dtype), *ends((0.07, 9), dtype), *ends((0.3, 4), dtype))


def softmax(x, output=(1 / 256, -128), dtype="int8", axis=-1):
    reals = relay.nn.softmax(relay.qnn.dequantize(x, *ends(INPUT, dtype)), axis)
    return relay.qnn.quantize(reals, *ends(output, dtype), out_dtype=dtype)


def pad(x, widths=((0, 0), (1, 2), (3, 0), (0, 0)), value=INPUT[1], **attrs):
    return relay.nn.pad(x, widths, value, **attrs)


def inputs_for(mod):
    kinds = [parameter.checked_type for parameter in mod["main"].params]
    return [
        codes(kind.concrete_shape, "int8", seed).astype(kind.dtype) / np.float32(50)
        if kind.dtype == "float32"
        else codes(kind.concrete_shape, kind.dtype, seed)
        for seed, kind in enumerate(kinds)
    ]


def evaluated(mod, inputs):
    """What TVM itself computes."""
    results = relay.create_executor("graph", mod, target="llvm").evaluate()(*inputs)
    return [each.numpy() for each in (results if isinstance(results, list | tuple) else [results])]


def composites(mod):
    """The names of the composite functions in a partitioned module, sorted."""
    names = []

    def collect(node):
        if isinstance(node, relay.Function) and "Composite" in node.attrs:
            names.append(str(node.attrs["Composite"]))

    for function in mod.functions.values():
        relay.analysis.post_order_visit(function, collect)
    return sorted(names)
