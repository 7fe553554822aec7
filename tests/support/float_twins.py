"""Builds one float model as ONNX or as TFLite, from weights that the test chooses. Images are NHWC."""

import numpy as np
from onnx_models import Net

import tvm_cmsis_ext
from tvm_cmsis_ext.checking import onnx as onnxruntime
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.layers import Fallback
from tvm_cmsis_ext.testing import Network

_KINDS = {"Add": "ADD", "Sub": "SUB", "Mul": "MUL", "Div": "DIV", "Log": "LOG", "Sigmoid": "LOGISTIC"}
_KINDS |= {"HardSwish": "HARD_SWISH", "Tanh": "TANH"}


class OnnxTwin:
    def __init__(self):
        self.net = Net(opset=14)
        self.input = self.net.input

    def apply(self, kind, *operands):
        return getattr(self.net, kind)(*operands)

    def dense(self, x, weights, bias=0.0, ceiling=None):
        return self._clamped(self.net.Gemm(x, weights, bias * np.ones(len(weights)), transB=1), ceiling)

    def conv(self, x, weights, bias=0.0, ceiling=None, groups=1):
        """`weights` are OHWI."""
        x, pads = self.net.Transpose(x, perm=[0, 3, 1, 2]), [weights.shape[1] // 2] * 4
        x = self.net.Conv(
            x, weights.transpose(0, 3, 1, 2), bias * np.ones(len(weights)), group=groups, pads=pads
        )
        return self.net.Transpose(self._clamped(x, ceiling), perm=[0, 2, 3, 1])

    def mean(self, x, keep=False):
        return self.net.ReduceMean(x, axes=[1, 2], keepdims=keep)

    def join(self, parts):
        return self.net.Concat(*parts, axis=1)

    def _clamped(self, x, ceiling):
        return (
            x
            if ceiling is None
            else self.net.Relu(x)
            if ceiling == np.inf
            else self.net.Clip(x, 0.0, float(ceiling))
        )

    def save(self, folder, *outputs):
        return self.net.save(folder / "float.onnx", *outputs)


class TFLiteTwin:
    def __init__(self):
        self.net = Network(dtype="float32")

    def input(self, *shape):
        return self.net.input(shape)

    def apply(self, kind, *operands):
        operands = [self._stored(each) if isinstance(each, np.ndarray | float) else each for each in operands]
        return self.net.operator(
            _KINDS[kind], operands, self._result(np.broadcast_shapes(*(x.shape for x in operands)))
        )

    def dense(self, x, weights, bias=0.0, ceiling=None):
        operands = [x, self._stored(weights), self._stored(bias * np.ones(len(weights)))]
        return self.net.operator(
            "FULLY_CONNECTED", operands, self._result((1, len(weights))), **_fused(ceiling)
        )

    def conv(self, x, weights, bias=0.0, ceiling=None, groups=1):
        options = {"strideH": 1, "strideW": 1, "dilationHFactor": 1, "dilationWFactor": 1, **_fused(ceiling)}
        kind, stored = ("CONV_2D", weights) if groups == 1 else ("DEPTHWISE_CONV_2D", weights.swapaxes(0, 3))
        operands = [x, self._stored(stored), self._stored(bias * np.ones(len(weights)))]
        options |= {"depthMultiplier": 1} if groups > 1 else {}
        return self.net.operator(kind, operands, self._result((*x.shape[:3], len(weights))), **options)

    def mean(self, x, keep=False):
        return self.net.reduce("MEAN", x, [1, 2], keep)

    def join(self, parts):
        return self.net.concatenate(parts, axis=1)

    def _stored(self, values):
        return self.net.stored(np.asarray(values, np.float32))

    def _result(self, shape):
        return self.net.tensor(np.zeros(shape), "float32")

    def save(self, folder, *outputs):
        (folder / "float.tflite").write_bytes(self.net.build(*outputs))
        return folder / "float.tflite"


def _fused(ceiling):
    return {"fusedActivationFunction": {None: 0, np.inf: 1, 6: 3}[ceiling]}


def float_outputs(model, data):
    """The first output of a file of one input, by its format's runtime."""
    if model.suffix == ".tflite":
        return interpret(model.read_bytes(), [data])[0]
    return np.stack([onnxruntime.run(model, [sample])[0] for sample in data])


def decibels(exact, found, axis=None):
    return 10 * np.log10(exact.var(axis) / (np.square(exact - found).mean(axis) + 1e-30))


def quantized_outputs(model, train, test, **options):
    """The result of `quantize`, and the generated code's outputs, which its runtime has checked."""
    result = tvm_cmsis_ext.quantize(model, train, model.with_stem("quantized"), **options)
    assert not [layer.operators for layer in result.graph.layers if isinstance(layer, Fallback)]
    run = tvm_cmsis_ext.run(result.path, "host", test, check=True)
    assert run.check.passed
    return result, run.program.graph.outputs[0].real(run.outputs[0])
