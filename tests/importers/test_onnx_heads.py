"""What detectors' heads and streaming models are made of, against onnxruntime. None may run as plain C."""

# ruff: noqa: E402
import numpy as np
import pytest

pytestmark = pytest.mark.relax
onnx = pytest.importorskip("onnx")

from onnx_models import Net

from tvm_cmsis_ext import api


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
