"""What detectors' heads and streaming models are made of, against onnxruntime. None may run as plain C."""

# ruff: noqa: E402
import numpy as np
import pytest

pytestmark = pytest.mark.relax
onnx = pytest.importorskip("onnx")

import onnxruntime
from onnx_models import Net

import tvm_cmsis_ext
from tvm_cmsis_ext import api
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.layers import Fallback, Suppress


def compiled(net, folder, *outputs, cpu="host", form=None, **options):
    """The run, and its layers by kind."""
    run = api.run(
        net.save(folder / "model.onnx", *outputs, form=form), cpu, check=True, profile=False, **options
    )
    assert run.check.passed, run.check
    layers = {}
    for entry in run.program.schedule:
        layers.setdefault(type(entry.layer).__name__, []).append(entry.layer)
    assert not layers.get("Fallback")
    return run, layers


def rounded(net, x, scale, dtype=np.int8):
    return net.DequantizeLinear(net.QuantizeLinear(x, scale, dtype(3)), scale, dtype(3))


def assign(net, data, shape, index, values=None, **attributes):
    """data[index] = values, as PyTorch exports it."""
    places = np.stack([each[index] for each in np.indices(shape)], -1)
    return net.ScatterND(data, places, values or net.input(*places.shape[:-1]), **attributes)


@pytest.mark.parametrize("scale", [None, 0.03])
def test_assignment_to_constant_places_is_copies(tmp_path, scale):
    net, shape = Net(18), (2, 5, 40)

    def given(*shape, factor=1):
        return rounded(net, net.input(*shape), scale * factor) if scale else net.input(*shape)

    x, s = given(*shape), np.s_
    indices = [
        s[:],
        s[1],
        s[:, 1:3],
        s[..., ::2],
        s[1, ::-2, 3:9],
        s[[1, 0], [4, 2]],
        s[:, [3, 0, 3]],
        s[1, 2, 3:4],
    ]
    indices.append(net.random.random(shape) < 0.3)
    outputs = [assign(net, x, shape, i, given(*np.empty(shape)[i].shape, factor=0.7)) for i in indices]
    outputs.append(net.ScatterND(x, [[1, -1], [0, 2], [1, 3 if scale else 4]], given(3, 40), reduction="add"))
    outputs.append(net.ScatterElements(x, [[[0, 2], [1, 3]]], given(1, 2, 2), axis=2, reduction="max"))
    outputs.append(assign(net, np.zeros(shape), shape, s[..., :3], given(2, 5, 3)))
    _, layers = compiled(
        net, tmp_path, *(net.QuantizeLinear(y, scale, np.int8(3)) if scale else y for y in outputs), samples=2
    )
    assert not scale or {each.output.dtype for each in layers["Concatenate"]} == {"int8"}


def test_assignments_that_cover_a_tensor_never_read_it(tmp_path):
    net, shape = Net(16), (1, 4, 8, 3)
    y = net.input(*shape)
    for rows in (slice(0, 1), slice(1, 3), slice(3, 8)):
        y = assign(net, y, shape, np.s_[:, :, rows])
    assert set(compiled(net, tmp_path, y)[1]) == {"Concatenate"}


@pytest.mark.parametrize("form", [None, "qdq-int8-per-channel", "qdq-uint8-weights-per-channel"])
def test_grouped_transposed_convolutions_skip_the_other_groups(tmp_path, form):
    net = Net(16)
    x = net.input(1, 8, 3, 5)
    windows = [{"strides": [1, 2]}, {"dilations": [2, 1], "pads": [2, 1, 2, 1]}, {"strides": [5, 4]}]
    windows.append({"strides": [2, 3], "dilations": [3, 2]})
    outputs = [
        net.batch_norm(
            net.ConvTranspose(x, net.weights(8, each, 3, 3), group=groups, **window), groups * each
        )
        for groups, each in ((2, 3), (8, 1))
        for window in windows
    ]
    outputs.append(net.Add(net.ConvTranspose(x, net.weights(8, 2, 2, 2), group=2), net.weights(4, 1, 1)))
    _, layers = compiled(net, tmp_path, *outputs, form=form, samples=2)
    depths = {each.weights.shape[3] for each in layers["Conv2D" if form else "FloatConv2D"]}
    assert depths == {1, 4} or "uint8-weights" in form  # those are read twice, whatever their group


@pytest.mark.parametrize("cpu", ["host", "cortex-m0"])
@pytest.mark.parametrize("dtype", [None, np.int8, np.uint8])
def test_a_head_without_suppression(tmp_path, dtype, cpu):
    """The best pairs of a box and a class, as YOLOv10 picks them."""
    net = Net(18)
    boxes, scores = (net.input(1, 50, width) for width in (4, 3))
    boxes, scores = (rounded(net, each, 0.05, dtype) if dtype else each for each in (boxes, scores))
    best, pairs = net.TopK(net.Flatten(scores), [6], outputs=2, sorted=0)
    picks, labels = (
        net.Unsqueeze(net.Div(pairs, 3), [-1]),
        net.Cast(net.Mod(pairs, 3), to=onnx.TensorProto.FLOAT),
    )
    corners = net.GatherElements(boxes, net.Tile(picks, [1, 1, 4]), axis=1)
    rows = net.Concat(corners, net.Unsqueeze(best, [-1]), net.Unsqueeze(labels, [-1]), axis=-1)
    _, worst = net.TopK(scores, [2], axis=1, largest=0, outputs=2)
    places = net.Concat(net.Mul(picks, 0), picks, axis=-1)
    others = (
        net.GatherElements(scores, worst, axis=1),
        net.GatherND(boxes, places),
        net.GatherND(boxes, picks, batch_dims=1),
    )
    _, layers = compiled(net, tmp_path, rows, *others, cpu=cpu, samples=3)
    assert {each.input.itemsize for each in layers["TopK"]} == {1 if dtype else 4}


def boxes_and_scores(net, images, classes, dtype=None):
    given = net.input(images, 30, 4), net.input(images, classes, 30)
    return [rounded(net, each, 0.05, dtype) if dtype else each for each in given]


@pytest.mark.parametrize("cpu", ["host", "cortex-m4"])
@pytest.mark.parametrize(
    ("settings", "is_centred", "dtype", "slots"),
    [
        (([4], [0.3], [0.5]), 0, None, 24),
        (([2**63 - 1], [0.1]), 1, None, 180),
        (([9], [0.25], [0.2]), 0, np.int8, 54),
    ],
)
def test_suppression_is_padded_and_counted(tmp_path, cpu, settings, is_centred, dtype, slots):
    net = Net(13)
    kept = net.NonMaxSuppression(*boxes_and_scores(net, 2, 3, dtype), *settings, center_point_box=is_centred)
    run, layers = compiled(net, tmp_path, kept, cpu=cpu, samples=3)
    assert "Dequantize" not in layers and run.program.graph.output_labels == (kept, f"{kept}_count")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for *inputs, rows, (count,) in zip(*run.inputs, *run.outputs, strict=True):
        (expected,) = session.run(None, {"input0": inputs[0], "input1": inputs[1]})
        assert len(rows) == slots and np.array_equal(rows[:count], expected) and (rows[count:] == -1).all()


@pytest.mark.parametrize("cpu", ["cortex-m0", "cortex-m55"])
@pytest.mark.parametrize("head", ["top_k", "suppression"])
def test_the_worst_cycles_cover_the_worst_input(tmp_path, head, cpu):
    """Scores ascend. The best boxes lie apart, and each of the others overlaps the last of those."""
    net, count, most = Net(13), 300, 8
    scores = np.linspace(0.5, 1, count, dtype=np.float32).reshape(1, 1, count)
    if head == "top_k":
        outputs, inputs = net.TopK(net.input(1, 1, count), [most], outputs=2), [scores]
    else:
        places = np.minimum(np.arange(count)[::-1], most - 2)[:, None] / 50
        inputs = [np.float32([places + np.array([0, 0, 0.015, 0.015])]), scores]
        outputs = [
            net.NonMaxSuppression(net.input(1, count, 4), net.input(1, 1, count), [most], [0.5], [0.3])
        ]
    run = api.run(net.save(tmp_path / "model.onnx", *outputs), cpu, inputs)
    assert run.program.estimated_cycles < run.profile.cycles <= run.program.worst_cycles
    assert run.program.worst_cycles < 2 * run.profile.cycles


def kept_boxes(net):
    """As torchvision's `nms` exports."""
    boxes, scores = boxes_and_scores(net, 1, 1)
    kept = net.Squeeze(net.Gather(net.NonMaxSuppression(boxes, scores, [100], [0.2]), [2], axis=1), [1])
    return net.Gather(boxes, kept, axis=1)


def test_the_boxes_that_are_kept_can_be_gathered(tmp_path):
    net = Net(13)
    run, _ = compiled(net, tmp_path, net.Mul(net.Slice(kept_boxes(net), [0], [5], [1]), 320.0))
    assert run.outputs[0].shape[1:] == (1, 5, 4)


def test_a_detector_with_suppression_can_be_quantized(tmp_path):
    net = Net(18)
    found = net.Reshape(net.conv(net.input(1, 2, 6, 5), 2, 5, 1, 1), [1, 5, 30])
    boxes, scores = net.Split(found, [4, 1], axis=1, outputs=2)
    boxes = net.Transpose(boxes, perm=[0, 2, 1])
    kept = net.Gather(net.NonMaxSuppression(boxes, net.Sigmoid(scores), [8], [0.4], [0.6]), 2, axis=1)
    path, data = (
        net.save(tmp_path / "float.onnx", net.Gather(boxes, kept, axis=1)),
        net.weights(12, 1, 2, 6, 5) * 9,
    )
    tvm_cmsis_ext.quantize(path, data, tmp_path / "model.onnx")
    run = api.run(tmp_path / "model.onnx", "host", check=True)
    (layer,) = (entry.layer for entry in run.program.schedule if isinstance(entry.layer, Suppress))
    assert run.check.passed and all(each.quantization for each in layer.inputs)


@pytest.mark.parametrize(
    "use",
    [
        lambda net, x: net.ReduceMean(x, axes=[1]),
        lambda net, x: net.Concat(x, x, axis=1),
        lambda net, x: net.Slice(x, [-2], [99], [1]),
        lambda net, x: net.Softmax(x, axis=1),
        lambda net, x: net.Gather(net.Shape(x), [1]),
    ],
)
def test_what_the_padding_would_change_is_refused(tmp_path, use):
    net = Net(13)
    with pytest.raises(ModelError, match="NonMaxSuppression's result"):
        api.inspect(net.save(tmp_path / "model.onnx", use(net, kept_boxes(net))))


def test_what_pytorch_exports_has_layers(tmp_path):
    net = Net(29)
    x, flags = net.input(1, 2, 5, 4), net.input(5, 5, dtype="bool")
    turned = net.RotaryEmbedding(x, net.weights(1, 5, 2), net.weights(1, 5, 2), interleaved=1)
    outputs = [net.Attention(turned, x, x, is_causal=1), net.Attention(x, x, x, flags), net.CumSum(x, 2)]
    outputs += [each(x) for each in (net.Celu, net.Swish, net.Log1p, net.Expm1, net.LpNormalization)]
    outputs.append(net.CumSum(net.Cast(flags, to=onnx.TensorProto.INT64), 1))
    outputs += [net.Where(net.IsNaN(x), 0.0, x), net.And(net.Greater(x, 0.5), net.Not(net.Equal(x, 2.0)))]
    layers = api.inspect(net.save(tmp_path / "model.onnx", *outputs)).layers
    assert [each.operators for each in layers if isinstance(each, Fallback)] == []


def test_log1p_and_expm1_keep_their_digits_near_zero(tmp_path):
    net = Net(29)
    x, values = net.input(400), np.float32(np.geomspace(1e-12, 0.9, 200) * [[1], [-1]]).ravel()
    run = api.run(net.save(tmp_path / "model.onnx", net.Log1p(x), net.Expm1(x)), "host", values)
    np.testing.assert_allclose(run.outputs, [np.log1p(values), np.expm1(values)], rtol=1e-5)
