"""Weighted layers whose every number a test chooses."""

import numpy as np

from tvm_cmsis_ext import frontend
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.testing import Network, load_bytes


class Layers:
    """A model of separate layers whose scales, biases and inputs are given exactly."""

    def __init__(self, dtype):
        self.net, self.dtype, self.inputs, self.outputs = Network(dtype=dtype), dtype, [], []

    def add(self, name, codes, weights, scales, bias, zero_point=0, activation=0, stride=None, input_zero=0):
        """`codes` are NHWC and `weights` OHWI. The input's and output's scales are 1.

        Windows lie side by side, unless there is a `stride`.
        """
        stride = stride or weights.shape[2]
        net, is_depthwise = self.net, name == "DEPTHWISE_CONV_2D"
        x = net.input(codes.shape, quantization=Quantization(1.0, input_zero))
        scales = np.broadcast_to(np.float32(scales), len(weights))
        filters = net.stored(
            weights.swapaxes(0, 3 * is_depthwise).astype(np.int8), scales, 0, 3 * is_depthwise
        )
        is_narrow = self.dtype == "int8" or np.asarray(bias).dtype == "int32"
        biases = net.stored(np.asarray(bias, "int32" if is_narrow else "int64"), scales)
        height, width = np.subtract(codes.shape[1:3], weights.shape[1:3]) // (1, stride) + 1
        y = net.tensor(
            np.zeros((len(codes), height, width, len(weights))),
            self.dtype,
            Quantization(1.0, zero_point),
        )
        options = {
            "padding": 1,
            "strideH": 1,
            "strideW": stride,
            "dilationHFactor": 1,
            "dilationWFactor": 1,
        }
        options |= {"fusedActivationFunction": activation} | ({"depthMultiplier": 1} if is_depthwise else {})
        self.outputs.append(net.operator(name, [x, filters, biases], y, **options))
        self.inputs.append(codes.astype(self.dtype)[None])

    def case(self):
        model = self.net.build(*self.outputs)
        return frontend.lower(load_bytes(model)), self.inputs, interpret(model, self.inputs)
