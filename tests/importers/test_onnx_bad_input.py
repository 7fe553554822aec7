"""An ONNX file that cannot be compiled gets a message that names the cause."""

# ruff: noqa: E402
import numpy as np
import pytest

pytestmark = pytest.mark.relax
onnx = pytest.importorskip("onnx")

from onnx_models import Net, resnet

from tvm_cmsis_ext import api
from tvm_cmsis_ext.errors import ModelError

FILTERS = np.ones((2, 3, 3, 3))
FAULTS = {
    "stride must be positive, but is 0": lambda net, x: net.Conv(x, FILTERS, strides=[0, 1]),
    "stride must be positive, but is -1": lambda net, x: net.MaxPool(x, kernel_shape=[2, 2], strides=[1, -1]),
    "dilation must be positive": lambda net, x: net.Conv(x, FILTERS, dilations=[0, 0]),
    "do not fit 3 channels": lambda net, x: net.Conv(x, FILTERS[:, :2]),
    "in 0 groups": lambda net, x: net.Conv(x, FILTERS, group=0),
    "window of 9 cells does not fit": lambda net, x: net.Conv(x, FILTERS, dilations=[4, 4]),
    "scale must be finite and positive, but is 0": lambda net, x: net.QuantizeLinear(x, 0.0),
    "scale must be finite and positive, but is nan": lambda net, x: net.QuantizeLinear(x, np.nan),
    "2 scales do not fit axis 1": lambda net, x: net.QuantizeLinear(x, [1.0, 2.0]),
    "cannot be multiplied": lambda net, x: net.MatMul(x, np.ones((4, 2))),
    "Add 'sum': these do not fit together: float32 of shape": lambda net, x: net.Add(
        x, np.ones(4), name="sum"
    ),
    "leave an axis of length 3": lambda net, x: net.Gather(x, [3], axis=1),
    "must be a constant": lambda net, x: net.QuantizeLinear(x, net.ReduceMin(x, keepdims=0)),
    "reads tensor 'absent'": lambda net, x: net.Add(x, "absent"),
    "in a cycle": lambda net, x: net.Add(x, "loop", name="loop"),
    "its training_mode is true": lambda net, x: net.Dropout(x, 0.5, True),
    "Relu: attribute 'slope' is not supported": lambda net, x: net.Relu(x, slope=2),
    "operand 0 is float32, but it takes bool": lambda net, x: net.Not(x),
    "Cast: to = bfloat16 is not supported, only float32, float64": lambda net, x: net.Cast(x, to=16),
    "to = int4 is not supported": lambda net, x: net.CastLike(x, net.Cast([1], to=onnx.TensorProto.INT4)),
    "output 'none' is empty": lambda net, x: net.Shape(net.ReduceMax(x, keepdims=0), name="none"),
    "classical models, such as scikit-learn's": lambda net, x: net.Normalizer(x, domain="ai.onnx.ml"),
    "RandomNormalLike: not supported": lambda net, x: net.Add(x, net.RandomNormalLike([1.0])),
    "output 1 is not supported": lambda net, x: net.BatchNormalization(x, *[[1.0] * 3] * 4, outputs=5)[1],
    "values in tensor": lambda net, x: net.ConstantOfShape([10**5, 10**5]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faulty_operator(tmp_path, capfd, message):
    net = Net(opset=21)
    path = net.save(tmp_path / "model.onnx", FAULTS[message](net, net.input(1, 3, 5, 5)))
    with pytest.raises(ModelError, match=message):
        api.inspect(path)
    assert capfd.readouterr() == ("", "")


def test_one_message_lists_every_refused_operator(tmp_path):
    net = Net()
    x = net.input(1, 4)
    outputs = [
        net.DynamicQuantizeLSTM(x, domain="com.microsoft"),
        net.Mystery(x, domain="example"),
        net.MatMulInteger(x, x),
        net.NonZero(x),
        net.Resize(x, "", [1.0, 2.0], mode="cubic"),
    ]
    with pytest.raises(ModelError) as refusal:
        api.inspect(net.save(tmp_path / "model.onnx", *outputs))
    for words in (
        "Mystery: a custom",
        "DynamicQuantizeLSTM, MatMulInteger: dynamic",
        "quantize_static",
        "NonZero",
        "Resize: mode = 'cubic' is not supported, only 'nearest', 'linear'",
    ):
        assert words in str(refusal.value)


def test_missing_external_data(tmp_path):
    net = Net()
    path = net.save(tmp_path / "model.onnx", *resnet(net))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ModelError, match=r"weights\.bin, which is missing"):
        api.inspect(path)


@pytest.mark.parametrize("form", ["qdq-uint8", "qoperator-uint8"])
def test_damaged_files_compile_or_are_refused(tmp_path, form):
    net, random = Net(), np.random.default_rng(0)
    path = net.save(tmp_path / "model.onnx", *resnet(net), form=form)
    whole, refusals = np.fromfile(path, np.uint8), 0
    for length in random.integers(1, whole.size, 10):
        whole[:length].tofile(path)
        with pytest.raises(ModelError, match="truncated or corrupt"):
            api.inspect(path)
    for place in random.integers(0, whole.size, 40):
        np.where(np.arange(whole.size) == place, random.integers(256, dtype=np.uint8), whole).tofile(path)
        try:
            api.inspect(path)
        except ModelError:
            refusals += 1
    assert refusals > 10
