"""The small seeded models of the speed record. Between them they use every family of kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from tflite import TensorType

from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.options import Options
from tvm_cmsis_ext.testing import Network
from tvm_cmsis_ext.testing.flatbuffer import Value
from tvm_cmsis_ext.testing.recurrent import counted_loop, lstm, svdf


def convolutions(net: Network, **weighting: Any) -> Sequence[Value]:
    x = net.conv(net.input((1, 20, 20, 3)), 16, 3, activation="RELU", **weighting)
    x = net.conv(x, 24, 3, 2, activation="RELU", **weighting)
    return [net.dense(net.conv(x, 16, 3, **weighting), 10, flatten=True, **weighting)]


def separable(net: Network) -> Sequence[Value]:
    x = net.input((1, 16, 16, 8))
    y = net.depthwise(net.conv(x, 32, activation="RELU6"), activation="RELU6")
    x = net.binary("ADD", x, net.conv(y, 8))
    return [net.conv(net.depthwise(x, 2, 5, 2, activation="RELU6"), 24)]


def dense(net: Network) -> Sequence[Value]:
    return [net.dense(net.dense(net.dense(net.input((1, 250)), 96, "RELU"), 64, "RELU"), 12)]


def pooling(net: Network) -> Sequence[Value]:
    x, narrow = net.input((1, 16, 16, 24)), net.input((1, 12, 13, 5))
    return [
        net.pool("MAX_POOL_2D", x, 2),
        net.pool("MAX_POOL_2D", narrow, 3, 2, "SAME"),
        net.pool("AVERAGE_POOL_2D", x, 3, 2, "SAME"),
        net.pool("AVERAGE_POOL_2D", x, 16),
        net.reduce("MEAN", x, [1, 2]),
        net.reduce("SUM", narrow, [2]),
        *([net.argmax(narrow)] if net.dtype == "int8" else []),
    ]


def elementwise(net: Network) -> Sequence[Value]:
    x, y, gate = net.input((1, 8, 9, 20)), net.input((1, 8, 9, 20)), net.input((1, 1, 1, 20))
    results = [
        net.binary("ADD", x, y, "RELU"),
        net.binary("MUL", x, gate),
        net.binary("MAXIMUM", x, y),
        net.unary("LOGISTIC", x),
        net.unary("TANH", y),
        net.unary("LEAKY_RELU", x, alpha=0.3),
    ]
    if net.dtype == "float32":
        return results
    return [*results, net.convert(x, "float32"), net.convert(net.input((1, 500), "float32"), net.dtype)]


def softmax(net: Network) -> Sequence[Value]:
    x = net.input((6, 37))
    results = [net.softmax(x), net.softmax(net.input((1, 10)))]
    if net.dtype != "int8":
        return results
    return [
        *results,
        net.softmax(net.input((40, 2))),
        net.operator("LOG_SOFTMAX", [x], net.tensor(x.sample, "int8", Quantization(1 / 16, 127))),
        net.operator("L2_NORMALIZATION", [x], net.tensor(x.sample, "int8", Quantization(2**-7, 0))),
    ]


def matmul(net: Network) -> Sequence[Value]:
    queries, keys, values = (net.input((2, 18, 16)) for _ in range(3))
    return [net.matmul(net.matmul(queries, keys, adjoint_y=True), values)]


def movement(net: Network) -> Sequence[Value]:
    x = net.input((1, 10, 12, 6))
    return [
        net.pad(x, [(0, 0), (2, 1), (0, 3), (0, 0)]),
        net.slice(x, np.s_[:, 1:9:2, 2:11, :]),
        net.transpose(x, (0, 3, 1, 2)),
        net.concatenate([x, x]),
        net.resize("RESIZE_NEAREST_NEIGHBOR", x, (20, 24)),
        net.resize("RESIZE_BILINEAR", x, (15, 18)),
        net.operator("CUMSUM", [x, net.integers(2)], net.tensor(x.sample * 4, x.dtype)),
        net.transpose_conv(x, 4),
    ]


def recurrent(net: Network) -> Sequence[Value]:
    steps = lstm(net, net.input((1, 6, 20)), 24)
    return [steps] if net.dtype == "int16" else [steps, svdf(net, net.input((1, 40)), 32, 8)]


def loop(net: Network) -> Sequence[Value]:
    def step(_: Value, hidden: Value) -> list[Value]:
        return [net.unary("TANH", net.dense(hidden, 24))]

    return counted_loop(net, 8, [net.input((1, 24))], step)


def signal(net: Network) -> Sequence[Value]:
    def added(name: str, inputs: Sequence[Any], size: int, dtype: str, *more: Value, **options: Any) -> Value:
        operands = [net.stored(each) if isinstance(each, np.ndarray) else each for each in inputs]
        return net.custom(f"Signal{name}", operands, net.tensor(np.ones(size), dtype), *more, **options)

    shift, widths = net.tensor(np.ones(()), "int32"), np.full(13, 8, np.int16)
    starts, slopes = np.arange(0, 104, 8, np.int16), net.rng.integers(0, 4096, (2, 104), np.int16)
    x = added("Window", [net.input((240,)), net.rng.integers(0, 4096, 240, np.int16)], 240, "int16", shift=12)
    x = added("FftAutoScale", [x], 240, "int16", shift)
    x = added("Rfft", [x], 258, "int16", T=TensorType.INT16, fft_length=256)
    x = added("Energy", [x], 129, "uint32", start_index=0, end_index=129)
    x = added("FilterBank", [x, *slopes, starts, starts, widths], 12, "uint64", num_channels=12)
    x = added("FilterBankSquareRoot", [x, shift], 12, "uint32")
    return [added("FilterBankLog", [x], 12, "int16", output_scale=64, input_correction_bits=3)]


def detection(net: Network) -> Sequence[Value]:
    boxes, most = np.arange(64), 5
    anchors = np.stack([boxes // 8 * 0.1, boxes % 8 * 0.1, 0.2 + 0 * boxes, 0.3 + 0 * boxes], axis=1)
    inputs = [net.input((1, 64, 4)), net.input((1, 64, 4)), net.stored(np.float32(anchors))]
    outputs = [net.tensor(np.zeros(shape), "float32") for shape in ((1, most, 4), (1, most), (1, most), (1,))]
    net.custom(
        "TFLite_Detection_PostProcess", inputs, *outputs, max_detections=most, max_classes_per_detection=1,
        num_classes=3, nms_score_threshold=0.3, nms_iou_threshold=0.5,
        y_scale=10.0, x_scale=10.0, h_scale=5.0, w_scale=5.0,
    )  # fmt: skip
    return outputs


def temporal(net: Network) -> Sequence[Value]:
    x = net.conv(net.input((1, 40, 1, 10)), 16, (3, 1), padding="VALID", activation="RELU")
    x = net.depthwise(x, 1, (5, 1), dilation=(2, 1), padding="VALID", activation="RELU")
    return [net.dense(net.reduce("MEAN", net.conv(x, 24, activation="RELU"), [1, 2]), 4)]


# TFLite has no operators for the next three, so they are ONNX.
_NORMALIZATIONS = """
model (int8[1, 12, 32] codes) => (int8[1, 12, 32] layer, int8[1, 12, 32] group, int8[1, 12, 32] shares)
<float step = {0.05}, float fine = {0.004}, int8 zero = {-7}, int8 lowest = {-128}> {
    x = DequantizeLinear(codes, step, zero)
    by_layer = LayerNormalization(x, gains, offsets)
    by_group = GroupNormalization<num_groups = 3>(x, group_gains, group_offsets)
    by_sum = Softmax(x)
    layer = QuantizeLinear(by_layer, step, zero)
    group = QuantizeLinear(by_group, step, zero)
    shares = QuantizeLinear(by_sum, fine, lowest)
}
"""
_CURVES = """
model (int8[1, 8, 10, 10] codes) => (int16[1, 16, 10, 10] swish, int16[1, 8, 10, 10] gate)
<float step = {0.05}, float fine = {0.0005}, float small = {0.002}, int8 zero = {-7}, int16 wide = {0}> {
    x = DequantizeLinear(codes, step, zero)
    weights = DequantizeLinear(filters, small)
    sums = Conv(x, weights)
    swished = HardSwish(sums)
    gated = Sigmoid(x)
    swish = QuantizeLinear(swished, fine, wide)
    gate = QuantizeLinear(gated, fine, wide)
}
"""
_SPECTROGRAM = """
model (float[1, 512, 1] samples) => (float[1, 3, 12] features)
<int64 hop = {128}, int64 length = {256}, int64[1] last = {-1}, float two = {2}> {
    bins = STFT<onesided = 1>(samples, hop, window, length)
    sizes = ReduceL2<keepdims = 0>(bins, last)
    powers = Pow(sizes, two)
    bands = MatMul(powers, triangles)
    features = Log(bands)
}
"""


def _onnx(graph: str, **constants: np.ndarray) -> bytes:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]>{graph}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(values, name) for name, values in constants.items()
    )
    return model.SerializeToString()


def normalizations() -> bytes:
    random, sizes = (
        np.random.default_rng(0),
        {"gains": 32, "offsets": 32, "group_gains": 12, "group_offsets": 12},
    )
    return _onnx(_NORMALIZATIONS, **{name: random.random(size, np.float32) for name, size in sizes.items()})


def curves() -> bytes:
    return _onnx(_CURVES, filters=np.random.default_rng(0).integers(-127, 128, (16, 8, 1, 1), np.int8))


def spectrogram() -> bytes:
    triangles = np.maximum(1 - abs(np.arange(129)[:, None] - np.arange(10, 130, 10)) / 10, 0)
    return _onnx(_SPECTROGRAM, window=np.float32(np.bartlett(256)), triangles=np.float32(triangles))


class Recorded(NamedTuple):
    build: Callable[[], bytes]
    suffix: str = ".tflite"
    options: Options = {}  # noqa: RUF012


def _built(outputs: Callable[[Network], Sequence[Value]], dtype: str) -> bytes:
    net = Network(seed=1, dtype=dtype)
    return net.build(*outputs(net))


def _in_types(outputs: Callable[[Network], Sequence[Value]], *dtypes: str) -> dict[str, Recorded]:
    return {f"{outputs.__name__}_{dtype}": Recorded(partial(_built, outputs, dtype)) for dtype in dtypes}


_ALL_TYPES = "int8", "int16", "float32"
MODELS = {
    **_in_types(convolutions, *_ALL_TYPES),
    "convolutions_int4": Recorded(partial(_built, partial(convolutions, int4=True), "int8")),
    **_in_types(separable, *_ALL_TYPES),
    **_in_types(dense, "int8"),
    **_in_types(pooling, *_ALL_TYPES),
    **_in_types(elementwise, *_ALL_TYPES),
    "curves_int8_int16": Recorded(curves, ".onnx"),
    **_in_types(softmax, *_ALL_TYPES),
    "normalizations_int8": Recorded(normalizations, ".onnx"),
    **_in_types(matmul, "int8", "float32"),
    **_in_types(movement, "int8"),
    **_in_types(recurrent, *_ALL_TYPES),
    **_in_types(loop, "float32"),
    **_in_types(signal, "int16"),
    "spectrogram_float32": Recorded(spectrogram, ".onnx"),
    **_in_types(detection, "float32"),
    "streaming_int8": Recorded(partial(_built, temporal, "int8"), options={"stream": 2}),
}
