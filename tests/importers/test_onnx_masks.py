"""Only a pair of quantizers with infinite scales, just before a softmax, is dropped."""

import numpy as np
import pytest

from tvm_cmsis_ext import api
from tvm_cmsis_ext.errors import ModelError

pytestmark = pytest.mark.relax
Net = pytest.importorskip("onnx_models").Net
reference = pytest.importorskip("tvm_cmsis_ext.checking.onnx")
ZERO = np.int8(0)


def pair(net, x, first=np.inf, second=np.inf):
    return net.DequantizeLinear(net.QuantizeLinear(x, first, ZERO), second, ZERO)


@pytest.mark.parametrize(
    "build",
    [
        lambda net, x: net.Tanh(pair(net, x)),
        lambda net, x: net.Softmax(pair(net, x, first=0.5)),
        lambda net, x: net.Softmax(pair(net, x, second=0.5)),
        lambda net, x: net.Softmax(pair(net, x, second=net.input())),
    ],
)
def test_any_other_infinite_scale_is_refused(build, tmp_path):
    net = Net()
    with pytest.raises(ModelError, match="must be finite"):
        api.inspect(net.save(tmp_path / "model.onnx", build(net, net.input(2, 5))))


def test_the_scores_stay_as_they_are(tmp_path):
    plain, net = Net(), Net()
    x, sample = net.input(2, 5), plain.weights(2, 5)
    outputs = net.Softmax(pair(net, x)), net.Softmax(net.Min(net.Min(x, np.inf, 0.5), np.inf))
    found = api.run(net.save(tmp_path / "model.onnx", *outputs), "host", sample).outputs
    x = plain.input(2, 5)
    path = plain.save(tmp_path / "plain.onnx", plain.Softmax(x), plain.Softmax(plain.Min(x, 0.5)))
    np.testing.assert_allclose(found, reference.run(path, [sample]), atol=1e-6)
