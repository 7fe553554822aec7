"""An output scale far too fine for its values: ONNX saturates, where TFLM's left shifts would wrap."""

# ruff: noqa: E402
import numpy as np
import pytest

pytestmark = pytest.mark.relax
pytest.importorskip("onnx")

from onnx_models import Codes

from tvm_cmsis_ext import api
from tvm_cmsis_ext.checking import onnx as onnxruntime


def results(net, dtype):
    """Inputs have scale 1, so an output's scale sets the ratio."""

    def real(*shape):
        return net.DequantizeLinear(net.input(*shape, dtype=dtype), 1.0, np.dtype(dtype).type(-128))

    def weights(*shape):
        return net.DequantizeLinear(net.random.integers(-127, 128, shape).astype(np.int8), 1.0)

    x, y, image = real(3, 70), real(3, 70), real(1, 4, 5, 6)
    yield net.MatMul(x, real(70, 5))
    yield net.MatMul(x, weights(70, 5))
    yield net.Conv(image, weights(3, 4, 3, 3))
    yield net.Conv(image, weights(4, 1, 3, 3), group=4)
    yield net.ConvTranspose(image, weights(4, 2, 2, 2), strides=[2, 2])
    yield net.ReduceSum(x, np.array([1]))
    yield net.mean(x)
    yield net.GlobalAveragePool(image)
    yield net.AveragePool(image, kernel_shape=[2, 2])
    yield net.MaxPool(image, kernel_shape=[2, 2])
    yield from (getattr(net, name)(x, y) for name in ("Add", "Sub", "Mul", "Max"))
    yield net.Mul(difference := net.Sub(x, y), difference)
    yield net.PRelu(x, weights(70))
    yield net.Concat(x, y, axis=0)
    yield net.LayerNormalization(x, net.weights(70))
    yield from (getattr(net, name)(x) for name in ("Relu", "LeakyRelu", "Abs", "Identity"))


@pytest.mark.parametrize(
    ("cpu", "dtype", "bits"),
    [
        ("host", "int8", 18),
        ("host", "int16", 24),
        ("cortex-m55", "int8", 13),
        ("cortex-m4", "int16", 18),
        ("cortex-m0", "int8", 29),
    ],
)
def test_outputs_saturate(cpu, dtype, bits, tmp_path):
    net, zero_point = Codes(opset=21), np.dtype(dtype).type(5)
    reals = list(results(net, dtype))
    outputs = [net.QuantizeLinear(each, 1.3 / 2**bits, zero_point) for each in reals]
    path = net.save(tmp_path / "model.onnx", *outputs)
    inputs = [codes.astype(dtype) * (1 if dtype == "int8" else 255) for codes in net.samples()]
    expected = zip(*(onnxruntime.run(path, sample) for sample in zip(*inputs, strict=True)), strict=True)
    pairs = zip(reals, api.run(path, cpu, inputs, profile=False).outputs, expected, strict=True)
    assert [name for name, ours, theirs in pairs if abs(ours.astype(int) - theirs).max() > 1] == []
