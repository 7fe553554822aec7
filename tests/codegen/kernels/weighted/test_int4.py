"""4-bit weights: TFLM's outputs from every kernel, and half the flash."""

import random
from functools import cache

import pytest
from kernel_calls import InUnevenSteps, assert_computes

import tvm_cmsis_ext
from tvm_cmsis_ext import frontend, passes
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.kernels.weighted.choice import every_banded_kernel
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.testing import Network, assert_matches_tflm, load_bytes

pytestmark = pytest.mark.relax
CORES = ["cortex-m55", "cortex-m4", "cortex-m0"]


@cache
def awkward_layers():
    net, outputs = Network(), []
    for depth, units in ((33, 17), (64, 8), (130, 7), (515, 1), (700, 26), (16, 40)):
        outputs += [net.dense(net.input((1, depth)), units, each, int4=True) for each in ("NONE", "RELU6")]
    for channels, filters, kernel in ((3, 21, 3), (16, 16, 3), (37, 15, 1), (9, 8, (1, 9)), (64, 36, 1)):
        outputs += [
            net.conv(net.input((1, 5, width, channels)), filters, kernel, int4=True) for width in (3, 8)
        ]
    outputs.append(net.dense(net.input((5, 61)), 13, int4=True))
    outputs.append(net.conv(net.input((1, 4, 5, 18)), 10, 3, groups=2, int4=True))
    outputs += [
        net.depthwise(net.input((1, 6, 7, 67)), times, size, int4=True)
        for times, size in ((1, 3), (2, 5), (1, (1, 11)))
    ]
    model = net.build(*outputs)
    graph = frontend.lower(load_bytes(model))
    inputs = samples.seeded(graph, 2, 0).arrays
    return passes.optimize(graph), inputs, interpret(model, inputs)


@pytest.mark.parametrize("cpu", [*CORES, "cortex-m7"])
def test_any_kernel_stays_in_bounds_and_matches_tflm(cpu, monkeypatch):
    draw = random.Random(0)

    def any_kernel(layer, cpu, library):
        ways = every_banded_kernel(layer, cpu)
        direct = [way for way in ways if not way.scratch_bytes]
        kernel = draw.choice(direct if direct and draw.random() < 0.7 else ways)
        return [InUnevenSteps(kernel) if layer.reach(0) and draw.random() < 0.5 else kernel]

    monkeypatch.setattr(program, "kernels_for", any_kernel)
    assert_computes(*awkward_layers(), cpu, execute=execute_watched)


@pytest.mark.parametrize("cpu", CORES)
def test_the_weights_stay_packed_in_flash(cpu):
    net = Network()
    image = net.conv(net.input((1, 4, 4, 32)), 32, 3, activation="RELU", int4=True)
    image = net.depthwise(image, kernel=5, int4=True)
    run = assert_matches_tflm(net.build(net.dense(image, 24, flatten=True, int4=True)), cpu)
    assert all(entry.kernel.name.endswith("_s4") for entry in run.program.schedule)
    assert run.program.constant_bytes < 0.6 * (32 * 9 * 32 + 32 * 25 + 512 * 24)


def test_a_dense_layer_with_a_scale_for_each_channel_can_be_checked(tmp_path):
    net, path = Network(), tmp_path / "model.tflite"
    path.write_bytes(net.build(net.dense(net.input((1, 40)), 16, per_channel=True, int4=True)))
    assert tvm_cmsis_ext.run(path, "host", check=True).check.passed


def test_int4_beside_int16_activations_is_refused():
    net = Network(dtype="int16")
    with pytest.raises(tvm_cmsis_ext.Error, match="only the weights of int8 convolutions"):
        load_bytes(net.build(net.conv(net.input((1, 4, 4, 3)), 4, int4=True)))
