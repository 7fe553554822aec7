"""Whole models: the shared ones against their vectors, and random ones against TFLM."""

import numpy as np
import pytest
from conftest import SHARED

from tvm_cmsis_ext import cli, frontend
from tvm_cmsis_ext.layers import Fallback
from tvm_cmsis_ext.testing import Network, assert_matches_tflm, assert_outputs, random_cnn, random_model

pytestmark = pytest.mark.relax

FILES = [path for suffix in ("tflite", "onnx") for path in SHARED.glob(f"models/*/model.{suffix}")]
MODELS = sorted(path.parent.name for path in FILES) or ["absent"]
WANTED = sorted(path.parent.name for path in SHARED.glob("wanted/*/vectors.npz")) or ["absent"]


@pytest.mark.parametrize("name", MODELS)
def test_shared_model_meets_its_tolerance(shared_model, name):
    model = shared_model(name)
    flags = model.facts.get("flags", [])
    options = {flag.lstrip("-"): int(value) for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    run = assert_outputs(model.path, model.inputs, model.outputs, "host", model.facts["tolerance"], **options)
    left_to_tvm = [layer for layer in run.program.graph.layers if isinstance(layer, Fallback)]
    assert name.startswith("fault_") or name == "state_audio_front_end" or not left_to_tvm  # it ends in int32


@pytest.mark.parametrize("name", WANTED)
def test_wanted_model_meets_its_tolerance_with_its_flags(shared_model, name, tmp_path):
    model = shared_model(name, "wanted")
    np.savez(tmp_path / "in.npz", *model.inputs)
    files = ["--input", str(tmp_path / "in.npz"), "--output", str(tmp_path / "out.npz")]
    assert cli.main(["run", str(model.path), "--cpu", "host", *files, *model.facts.get("flags", [])]) == 0
    for actual, wanted in zip(np.load(tmp_path / "out.npz").values(), model.outputs, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=model.facts["tolerance"], strict=True)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("seed", range(12))
def test_random_graph_matches_tflm(seed, dtype):
    assert_matches_tflm(random_model(seed, steps=8, dtype=dtype))


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0"])
@pytest.mark.parametrize("seed", range(100, 103))
def test_random_graph_matches_tflm_on_a_microcontroller(seed, cpu):
    assert_matches_tflm(random_cnn(seed) if seed % 3 == 0 else random_model(seed, steps=8), cpu)


def test_a_thousand_layers_need_no_recursion():
    net = Network()
    x = net.input((1, 4))
    for _ in range(500):
        x = net.binary("ADD", x, net.dense(x, 4))
    assert len(frontend.lower(frontend.partition_for_cmsisnn(net.module(x))).layers) == 1000
