"""PyTorch modules and .pt2 files, against PyTorch's own results."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from conftest import ROOT
from layerwise import assert_layers_match

import tvm_cmsis_ext
from tvm_cmsis_ext import Error
from tvm_cmsis_ext.layers import Conv2D, Fallback, FloatFullyConnected, Loop
from tvm_cmsis_ext.layers.loop import innermost

pytestmark = [
    pytest.mark.relax,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"),
]
torch = pytest.importorskip("torch")
torch_models = pytest.importorskip("torch_models")
onnxruntime = pytest.importorskip("tvm_cmsis_ext.checking.onnx")
nn = torch.nn


def built(name):
    torch.manual_seed(0)
    model = getattr(torch_models, name)()
    data = torch.rand(24, *model.shape)
    model(data)  # so that batch normalization has statistics
    return model.eval(), data


def save(model, example, path, **options):
    torch.export.save(torch.export.export(model, (example,), **options), path)
    return path


def signal_to_noise(exact, found):
    return 10 * np.log10(np.square(exact).sum() / (np.square(exact.ravel() - found.ravel()).sum() + 1e-30))


def assert_each_step_matches(result, sample):
    """A loop is many layers, which only the check itself takes apart."""
    if any(isinstance(layer, Loop) for layer in result.graph.layers):
        assert tvm_cmsis_ext.run(result.path, "host", sample, check=True).check.passed
    else:
        assert_layers_match(onnxruntime, result.path, [sample])


def closeness(model, data, run):
    return signal_to_noise(model(data).detach().numpy(), run.program.graph.outputs[0].real(run.outputs[0]))


@pytest.mark.parametrize(
    "name", ["ResidualCnn", "CausalTcn", "Gru", "Lstm", "Transformer", "CausalTransformer"]
)
def test_a_file_goes_from_float_to_int8(name, tmp_path):
    model, data = built(name)
    path = save(model, data[:1], tmp_path / "model.pt2")
    result = tvm_cmsis_ext.quantize(path, data.numpy(), tmp_path / "model.onnx")
    plain = {each for layer in result.graph.layers if isinstance(layer, Fallback) for each in layer.operators}
    assert not plain
    assert any(layer.label.startswith("head") for layer in result.layers)  # the module's name
    run = tvm_cmsis_ext.run(result.path, "host", data.numpy())
    assert closeness(model, data, run) > 30
    assert_each_step_matches(result, run.inputs[0][0])


@pytest.mark.parametrize("name", ["Gru", "CausalTransformer"])
def test_int16_activations_are_offloaded_and_within_a_step(name, tmp_path):
    model, data = built(name)
    result = tvm_cmsis_ext.quantize(
        model, data, tmp_path / "m.onnx", example_inputs=data[:1], activations="int16"
    )
    inputs = tvm_cmsis_ext.run(result.path, "host", data).inputs
    assert not any(isinstance(layer, Fallback) for layer in innermost(result.graph.layers))
    assert_each_step_matches(result, inputs[0][0])


def test_adaptive_pooling_takes_a_layer_for_each_uneven_axis(tmp_path):
    sizes = [(6, 6), (5, 4), (5, 3), (7, None)]
    model = nn.Sequential(
        nn.Conv2d(2, 4, 1), *map(nn.AdaptiveAvgPool2d, sizes), nn.Conv2d(4, 4, 3), nn.AdaptiveAvgPool2d(1)
    )
    data = torch.randn(2, 2, 12, 18)
    run = tvm_cmsis_ext.run(model.eval(), "host", data, example_inputs=data[:1])
    assert closeness(model, data, run) > 90
    assert sum(isinstance(layer, FloatFullyConnected) for layer in run.program.graph.layers) == 4


def test_a_module_is_exported_for_inference_and_left_as_it_was(tmp_path):
    model, data = built("ResidualCnn")
    result = tvm_cmsis_ext.quantize(model.train(), data, tmp_path / "model.onnx", example_inputs=data[:1])
    assert all(part.training for part in model.modules())
    assert closeness(model.eval(), data, tvm_cmsis_ext.run(result.path, "host", data)) > 30
    with pytest.raises(Error, match="needs example_inputs"):
        tvm_cmsis_ext.compile(model)


def test_a_float_file_with_a_dynamic_batch_runs_and_is_checked(tmp_path):
    model, data = built("ResidualCnn")
    path = save(model, data[:2], tmp_path / "model.pt2", dynamic_shapes=({0: torch.export.Dim.AUTO},))
    run = tvm_cmsis_ext.run(path, "host", data[:3].numpy(), check=True)
    assert run.check.passed and closeness(model, data[:3], run) > 90


def test_pt2e_keeps_its_own_quantization(tmp_path):
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(36, 3))
    data = torch.rand(8, 1, 2, 5, 5)
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = quantize_pt2e.prepare_pt2e(torch.export.export(model.eval(), (data[0],)).module(), quantizer)
    for sample in data:
        observed(sample)
    quantized = quantize_pt2e.convert_pt2e(observed)
    expected = np.stack([quantized(sample).detach().numpy() for sample in data])
    for source in (quantized, save(quantized, data[0], tmp_path / "model.pt2")):
        run = tvm_cmsis_ext.run(source, "host", data.numpy(), example_inputs=data[0])
        layers = run.program.graph.layers
        assert [layer.output.dtype for layer in layers if isinstance(layer, Conv2D)][:2] == ["int8", "int8"]
        assert signal_to_noise(expected, run.outputs[0]) > 50


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 2))
        self.register_buffer("last", torch.tensor([[1.0, -2.0]]))

    def forward(self, x):
        change, self.last = x - self.last, x * 0.5
        return self.total.add_(x) * 2 + change


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_buffer_that_changes_is_state(is_saved, tmp_path):
    model, data = Counting(), torch.rand(4, 1, 2)
    source = save(model, data[0], tmp_path / "model.pt2") if is_saved else model
    run = tvm_cmsis_ext.run(source, "host", data.numpy(), example_inputs=data[0], check=True)
    assert sorted(state.label for state in run.program.graph.states) == ["last", "total"]
    assert run.check.passed and len(run.outputs) == 1
    np.testing.assert_allclose(run.outputs[0], [model(sample).numpy() for sample in data], rtol=1e-6)


def test_what_inference_cannot_follow_is_refused(tmp_path):
    with pytest.raises(Error, match=r"training mode: call eval\(\)"):
        tvm_cmsis_ext.inspect(save(nn.Dropout(), torch.zeros(1, 2), tmp_path / "training.pt2"))
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "training.pt2").read_bytes()[:500])
    with pytest.raises(Error, match="not a whole file"):
        tvm_cmsis_ext.inspect(tmp_path / "cut.pt2")


@pytest.fixture
def edited(tmp_path):
    """A saved dense layer, with one of its archive's files changed."""
    original = save(nn.Linear(2, 3), torch.zeros(1, 2), tmp_path / "original.pt2")

    def edit(ending, change):
        with zipfile.ZipFile(original) as source, zipfile.ZipFile(tmp_path / "edited.pt2", "w") as target:
            for name in source.namelist():
                target.writestr(
                    name, change(source.read(name)) if name.endswith(ending) else source.read(name)
                )
        return tmp_path / "edited.pt2"

    return edit


def test_the_parts_of_a_file_that_hold_python_are_not_read(edited):
    def with_failing_guard(text):
        return json.dumps(json.loads(text) | {"guards_code": ["1 / 0"]})

    for ending, change in (("models/model.json", with_failing_guard), ("model.pt", lambda _: b"no pickle")):
        assert tvm_cmsis_ext.inspect(edited(ending, change)).outputs[0].shape == (1, 3)


@pytest.mark.parametrize(
    ("ending", "old", "new", "message"),
    [
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true', "is pickled"),
        ("model.json", b"torch.ops.aten.linear.default", b"torch.load", "not a plain tensor operator"),
        ("model.json", b"aten.linear.default", b"aten.from_file.default", "not a plain tensor operator"),
        ("model.json", b"aten.linear.default", b"aten.save.default", "not a plain tensor operator"),
    ],
)
def test_a_file_that_is_more_than_data_is_refused(edited, ending, old, new, message):
    with pytest.raises(Error, match=message):
        tvm_cmsis_ext.inspect(edited(ending, lambda text: text.replace(old, new)))


def test_other_models_do_not_wait_for_pytorch():
    script = (
        "import sys; from tvm_cmsis_ext.cli import main; assert main(sys.argv[1:]) == 0; print(*sys.modules)"
    )
    model = ROOT / "examples" / "digits" / "digits.tflite"
    done = subprocess.run([sys.executable, "-c", script, "inspect", model], capture_output=True, check=True)
    assert not {b"torch", b"onnxruntime", b"ai_edge_quantizer"} & set(done.stdout.split())
