"""The tiles that skip a dense layer's zero inputs, against TFLM."""

import random
from dataclasses import replace

import numpy as np
import pytest
from kernel_calls import assert_computes

from tvm_cmsis_ext import frontend
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.kernels.weighted.choice import every_banded_kernel
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax


@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m7", "cortex-m55"])
def test_it_matches_tflm_however_many_inputs_are_zero(cpu, monkeypatch):
    net, draw, rng, outputs, inputs = Network(), random.Random(0), np.random.default_rng(0), [], []
    shapes = [(1, 8), (2, 24), (7, 32), (8, 48), (33, 64), (64, 8), (129, 96), (300, 40)]
    if cpu == "cortex-m55":
        shapes += [(9, 9), (20, 30), (17, 36), (2048, 10)]
    for depth, units in shapes:
        zero_point = -128 if cpu == "cortex-m55" else draw.choice((-128, -128, 0, 17))
        x = net.input((1, depth), quantization=Quantization(0.1, zero_point))
        outputs.append(
            net.dense(x, units, draw.choice(("NONE", "RELU", "RELU6")), per_channel=depth % 2 == 1)
        )
        codes = rng.integers(-128, 128, (5, 1, depth), np.int8)
        inputs.append(
            np.where(rng.random(codes.shape) < np.linspace(0, 1, 5)[:, None, None], zero_point, codes)
        )

    def any_sparse(layer, cpu, library):
        ways = every_banded_kernel(replace(layer, input_zeros=0.5), cpu)
        return [draw.choice([way for way in ways if "sparse" in way.name])]

    model = net.build(*outputs)
    monkeypatch.setattr(program, "kernels_for", any_sparse)
    graph = frontend.lower(load_bytes(model))
    assert_computes(graph, inputs, interpret(model, inputs), cpu, execute=execute_watched)
