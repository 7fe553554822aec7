"""Builds float ONNX models in a few lines, and quantizes them with onnxruntime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

FORMS = {
    "qdq-int8-per-channel": {"per_channel": True},
    "qdq-uint8": {"activation_type": quantization.QuantType.QUInt8},
    "qoperator-uint8": {
        "quant_format": quantization.QuantFormat.QOperator,
        "activation_type": quantization.QuantType.QUInt8,
    },
    "qoperator-int8-per-channel": {"quant_format": quantization.QuantFormat.QOperator, "per_channel": True},
    "qdq-uint8-weights-per-channel": {
        "activation_type": quantization.QuantType.QUInt8,
        "weight_type": quantization.QuantType.QUInt8,
        "per_channel": True,
    },
    "qoperator-uint8-weights": {
        "quant_format": quantization.QuantFormat.QOperator,
        "activation_type": quantization.QuantType.QUInt8,
        "weight_type": quantization.QuantType.QUInt8,
    },
    "qdq-symmetric-with-relus": {
        "extra_options": {"ActivationSymmetric": True, "QDQKeepRemovableActivations": True}
    },
    "qdq-as-trained": {"extra_options": {"AddQDQPairToWeight": True, "QuantizeBias": False}},
}
WIDE_FORMS = {
    "qdq-int16": {"activation_type": quantization.QuantType.QInt16, "per_channel": True},
    "qdq-uint16": {
        "activation_type": quantization.QuantType.QUInt16,
        "weight_type": quantization.QuantType.QUInt8,
    },
}


class Net:
    """`net.Relu(x)` adds that operator and returns its output's name. Arrays become initializers."""

    def __init__(self, opset=13):
        self.opset, self.random = opset, np.random.default_rng(0)
        self.nodes, self.initializers, self.inputs = [], [], []

    def input(self, *shape, dtype="float32", name=None):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name or f"input{len(self.inputs)}", code, shape))
        return self.inputs[-1].name

    def weights(self, *shape):
        """Each filter has a range of its own, so that per-channel scales differ."""
        spread = self.random.uniform(0.5, 2, (shape[0], *[1] * (len(shape) - 1)))
        return (self.random.normal(size=shape) * spread / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    def conv(self, x, inputs, outputs, *kernel, group=1, **attributes):
        filters = self.weights(outputs, inputs // group, *kernel)
        return self.Conv(x, filters, self.weights(outputs) / 4, group=group, **attributes)

    def dense(self, x, inputs, outputs):
        return self.Gemm(x, self.weights(outputs, inputs), self.weights(outputs) / 4, transB=1)

    def batch_norm(self, x, channels):
        scale, offset, mean, spread = (self.weights(channels) for _ in range(4))
        return self.BatchNormalization(x, scale, offset, mean, spread**2 + 0.1)

    def __getattr__(self, operator):
        def add(*operands, outputs=1, name=None, **attributes):
            label = name or f"/{operator}.{len(self.nodes)}"
            names = [label] + [f"{label}:{index}" for index in range(1, outputs)]
            operands = [self._named(operand) for operand in operands]
            self.nodes.append(
                helper.make_node(operator, operands, names, f"n{len(self.nodes)}", **attributes)
            )
            return names if outputs > 1 else label

        return add

    def _named(self, operand):
        if isinstance(operand, str):
            return operand
        values = np.asarray(operand)
        values = values.astype(np.float32) if values.dtype == np.float64 else values
        self.initializers.append(numpy_helper.from_array(values, f"constant{len(self.initializers)}"))
        return self.initializers[-1].name

    def model(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, results, self.initializers)
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(name, 1) for name in domains)]
        return onnx.shape_inference.infer_shapes(
            helper.make_model(graph, opset_imports=opsets, ir_version=10)
        )

    def save(self, path, *outputs, form=None):
        """Saves the model, quantized if `form` names one of FORMS or WIDE_FORMS."""
        onnx.save(self.model(*outputs), path)
        if form:
            quantization.quantize_static(path, path, _Calibration(self), **(FORMS | WIDE_FORMS)[form])
        return path

    def sample(self):
        shapes = ([axis.dim_value or 1 for axis in entry.type.tensor_type.shape.dim] for entry in self.inputs)
        return [self.random.uniform(-1, 2, shape).astype(np.float32) for shape in shapes]


class Codes(Net):
    """A model from int8 to int8, whose quantizers the test places itself."""

    def real(self, *shape, scale=0.05, zero_point=-7):
        return self.DequantizeLinear(self.input(*shape, dtype="int8"), scale, np.int8(zero_point))

    def codes(self, real, scale=0.02, zero_point=5):
        return self.QuantizeLinear(real, scale, np.int8(zero_point))

    def rounded(self, real, scale, zero_point=-128):
        return self.DequantizeLinear(self.codes(real, scale, zero_point), scale, np.int8(zero_point))

    def mean(self, x, *axes):
        return self.ReduceMean(x, np.array(axes or [-1]))

    def samples(self):
        """Any codes, codes that are nearly equal, and the extremes."""
        shapes = [[axis.dim_value for axis in entry.type.tensor_type.shape.dim] for entry in self.inputs]
        draws = (
            lambda shape: self.random.integers(-128, 128, shape),
            lambda shape: self.random.choice([0, 1], shape, p=[0.9, 0.1]),
            lambda shape: self.random.choice([-128, 127], shape, p=[0.9, 0.1]),
        )
        return [np.stack([draw(shape) for draw in draws]).astype(np.int8) for shape in shapes]


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, net):
        names = [entry.name for entry in net.inputs]
        self.feeds = iter([dict(zip(names, net.sample(), strict=True)) for _ in range(4)])

    def get_next(self):
        return next(self.feeds, None)


def mobilenet(net):
    """Inverted residuals with ReLU6, squeeze-and-excitation and hard activations, as PyTorch exports them."""
    x = net.HardSwish(net.conv(net.input("batch", 3, 12, 10), 3, 8, 3, 3, pads=[1] * 4, strides=[2, 2]))
    wide = net.Clip(net.conv(x, 8, 16, 1, 1), 0.0, 6.0)
    wide = net.Relu(net.conv(wide, 16, 16, 5, 5, group=16, pads=[2] * 4))
    gate = net.conv(net.Relu(net.conv(net.GlobalAveragePool(wide), 16, 4, 1, 1)), 4, 16, 1, 1)
    x = net.Add(x, net.conv(net.Mul(wide, net.HardSigmoid(gate, alpha=1 / 6)), 16, 8, 1, 1))
    x = net.conv(x, 8, 16, 3, 3, group=8, dilations=[2, 2], pads=[2, 1, 0, 3])
    x = net.Flatten(net.ReduceMean(net.Mul(x, net.Sigmoid(x)), axes=[2, 3]))
    return [net.Softmax(net.dense(x, 16, 10), axis=1)]


def resnet(net):
    """Pre-activation blocks, and a flatten whose shape is computed, as in `x.view(x.size(0), -1)`."""
    x = net.conv(net.input("batch", 3, 13, 11), 3, 6, 3, 3)
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = net.Add(x, net.conv(net.Relu(net.batch_norm(x, 6)), 6, 6, 3, 3, group=2, pads=[1] * 4))
    x = net.AveragePool(net.LeakyRelu(x, alpha=0.2), kernel_shape=[2, 2], strides=[2, 2])
    batch = net.Unsqueeze(net.Gather(net.Shape(x), 0), [0])
    return [net.dense(net.Reshape(x, net.Concat(batch, [-1], axis=0)), 36, 5)]


def keras_cnn(net):
    """NHWC at the edges, auto_pad, and MatMul then Add, as tf2onnx exports them."""
    x = net.Transpose(net.input("batch", 9, 8, 3), perm=[0, 3, 1, 2])
    x = net.Relu(net.conv(x, 3, 4, 3, 2, strides=[2, 2], auto_pad="SAME_UPPER"))
    x = net.conv(net.Pad(x, [0, 0, 0, 1, 0, 0, 1, 0]), 4, 5, 2, 2, auto_pad="SAME_LOWER")
    x = net.Reshape(net.Transpose(x, perm=[0, 2, 3, 1]), [-1, 150])
    x = net.Relu(net.Add(net.MatMul(x, net.weights(7, 150).T), net.weights(7)))
    return [net.Tanh(net.MatMul(x, net.weights(3, 7).T))]


def sequence(net):
    x = net.Relu(net.conv(net.input(1, 3, 30), 3, 6, 5, pads=[2, 1], strides=[2]))
    x = net.MaxPool(x, kernel_shape=[2], strides=[2])
    x = net.conv(net.batch_norm(x, 6), 6, 6, 3, group=6, dilations=[2], pads=[4, 0])
    x = net.AveragePool(x, kernel_shape=[3], strides=[2])
    return [net.dense(net.batch_norm(net.Flatten(x), 18), 18, 4)]


def unet(net):
    top = net.Relu(net.conv(net.input(1, 2, 8, 6), 2, 4, 3, 3, pads=[1] * 4))
    low = net.conv(net.MaxPool(top, kernel_shape=[2, 2], strides=[2, 2]), 4, 4, 1, 1)
    nearest = net.Resize(
        low, "", [1.0, 1, 2, 2], coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )
    linear = net.Resize(low, "", "", [1, 4, 8, 6], mode="linear")
    x = net.conv(net.Concat(top, nearest, linear, axis=1), 12, 6, 1, 1)
    left, right = net.Split(x, [2, 4], axis=1, outputs=2)
    return [net.Softmax(net.conv(right, 4, 3, 1, 1), axis=1), net.ArgMax(left, axis=1, keepdims=0)]


def attention(net):
    x = net.input(1, 5, 8)
    queries, keys = (net.MatMul(x, net.weights(4, 8).T) for _ in range(2))
    scores = net.Softmax(net.Mul(net.MatMul(queries, net.Transpose(keys, perm=[0, 2, 1])), 0.5), axis=-1)
    return [net.Add(net.MatMul(scores, x), net.weights(5, 8))]


def pools(net):
    x = net.conv(net.input(2, 2, 9, 8), 2, 3, 1, 1)
    strided = {"kernel_shape": [3, 2], "strides": [2, 3]}
    windows = [
        {"ceil_mode": 1, "pads": [1, 0, 0, 0], **strided},
        {"auto_pad": "SAME_UPPER", **strided},
        {"auto_pad": "SAME_LOWER", **strided},
        {"kernel_shape": [9, 8]},
    ]
    pooled = [pool(x, **window) for pool in (net.MaxPool, net.AveragePool) for window in windows]
    pooled.append(net.AveragePool(x, count_include_pad=1, pads=[1, 1, 2, 0], **strided))
    pooled.append(net.MaxPool(x, dilations=[2, 3], pads=[1, 1, 0, 1], **strided))
    pooled.append(net.GlobalMaxPool(x))
    return [net.conv(each, 3, 2, 1, 1) for each in pooled]


def movement(net):
    x = net.conv(net.input(1, 2, 5, 4), 2, 8, 1, 1)
    shuffled = net.Transpose(net.Reshape(x, [1, 2, 4, 5, 4]), perm=[0, 2, 1, 3, 4])
    moved = [
        net.Reshape(shuffled, [1, 8, 5, 4]),
        net.Pad(x, [0, 0, 2, 1, 0, 0, 1, 2], mode="reflect"),
        net.Pad(x, [0, 0, 1, 2, 0, 0, 0, 1], mode="edge"),
        net.Pad(x, [0, 0, -1, 2, 0, 0, 1, -1], 0.25),
        net.Slice(x, [-1, 1], [-100, 100], [2, 3], [-2, 1]),
        net.Gather(x, [3, 1, -1], axis=2),
        net.Tile(x, [1, 1, 2, 1]),
        net.Tile(net.DepthToSpace(x, blocksize=2, mode="CRD"), [1, 4, 1, 1]),
        net.Expand(net.ReduceMax(x, axes=[3]), [1, 8, 5, 3]),
        net.Unsqueeze(net.ReduceSum(x, [2], keepdims=0), [2]),
        net.Max(x, net.Transpose(net.Transpose(net.Neg(x), perm=[0, 3, 1, 2]), perm=[0, 2, 3, 1])),
        net.PRelu(x, np.linspace(-0.5, 1, 8).reshape(8, 1, 1)),
        net.Sub(net.weights(8, 1, 1), net.Div(x, np.linspace(1, 3, 8).reshape(8, 1, 1))),
        net.Sub(x, net.GlobalAveragePool(x)),
        net.Elu(x),
    ]
    return [net.conv(each, 8, 2, 1, 1) for each in moved]


def upsampling(net):
    """onnxruntime quantizes ConvTranspose in the QDQ form only."""
    x = net.conv(net.input(1, 2, 4, 3), 2, 4, 1, 1)
    windows = [
        {"strides": [2, 2], "pads": [1, 1, 1, 0], "output_padding": [1, 1]},
        {"strides": [2, 3], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "output_shape": [8, 6]},
        {"dilations": [2, 1]},
    ]
    outputs = [net.ConvTranspose(x, net.weights(4, 3, 3, 3), net.weights(3), **window) for window in windows]
    outputs.append(net.ConvTranspose(x, net.weights(4, 1, 2, 2), strides=[2, 2], group=4))
    outputs.append(net.ConvTranspose(net.Reshape(x, [1, 4, 12]), net.weights(4, 2, 3), strides=[2]))
    return outputs


def resizing(net):
    x = net.conv(net.input(1, 2, 5, 4), 2, 3, 1, 1)
    resized = [
        net.Resize(x, "", "", [1, 3, 13, 7], mode=method, coordinate_transformation_mode=mode)
        for method in ("nearest", "linear")
        for mode in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    ]
    resized.append(net.Resize(x, "", [1, 1, 0.5, 0.5]))
    return [net.conv(each, 3, 2, 1, 1) for each in resized]
