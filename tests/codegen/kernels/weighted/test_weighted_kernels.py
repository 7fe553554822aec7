"""Convolution, depthwise and dense kernels against TFLM: every tiling, on awkward shapes and row ranges."""

import random
from collections import Counter
from functools import cache

import numpy as np
import pytest
from kernel_calls import InUnevenSteps, assert_computes
from random_layers import random_weighted_layer

from tvm_cmsis_ext import frontend, passes
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen import kernels, program
from tvm_cmsis_ext.codegen.kernels.weighted.choice import every_banded_kernel
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry, runs
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.layers import Conv2D, FullyConnected, Quantization
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax


@cache
def case(seed, dtype):
    net, draw = Network(seed, dtype), random.Random(seed)
    model = net.build(*(random_weighted_layer(net, draw) for _ in range(30)))
    graph = frontend.lower(load_bytes(model))
    inputs = samples.seeded(graph, 3, seed).arrays
    inputs[0][0] = np.iinfo(dtype).min
    return passes.optimize(graph), inputs, interpret(model, inputs)


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m7", "cortex-m4", "cortex-m0", "host"])
@pytest.mark.parametrize(("seed", "dtype"), [(0, "int8"), (1, "int8"), (2, "int8"), (3, "int16")])
def test_any_tiling_on_any_rows_stays_in_bounds_and_matches_tflm(seed, dtype, cpu, monkeypatch):
    draw = random.Random(seed)

    def any_kernel(layer, cpu, library):
        is_weighted = isinstance(layer, Conv2D | FullyConnected)
        ways = every_banded_kernel(layer, cpu) if is_weighted else []
        kernel = draw.choice(ways or kernels.kernels_for(layer, cpu, library))
        return [InUnevenSteps(kernel) if layer.reach(0) and draw.random() < 0.5 else kernel]

    monkeypatch.setattr(program, "kernels_for", any_kernel)
    toolchain = Toolchain(flags=("-Wall", "-Wextra", "-Werror"), optimization="1", sanitize=cpu == "host")
    assert_computes(*case(seed, dtype), cpu, toolchain, execute if cpu == "host" else execute_watched)


@pytest.mark.parametrize(
    ("cpu", "prefix"),
    [("cortex-m85", "helium"), ("cortex-m55+nomve", "dsp"), ("cortex-m7", "dsp"), ("cortex-m3", "thumb1")],
)
def test_each_core_gets_assembly_for_every_shape(cpu, prefix):
    layers = [layer for seed in range(3) for layer in case(seed, "int8")[0].layers]
    names = {kernel.name for layer in layers for kernel in kernels.kernels_for(layer, Cpu.parse(cpu))}
    assert names - {"dsp_winograd_s8"} == {f"{prefix}_conv_s8", f"{prefix}_depthwise_s8"}


def test_kernels_trade_cycles_for_scratch():
    net = Network()
    graph = frontend.lower(net.module(net.conv(net.input((1, 8, 40, 16)), 16, kernel=3)))
    ways = kernels.kernels_for(graph.layers[0], Cpu.parse("cortex-m4"))
    assert len(ways) > 1
    assert ways[0].scratch_bytes > min(kernel.scratch_bytes for kernel in ways)
    assert np.all(np.diff([kernel.cost().price for kernel in ways]) >= 0)


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0"])
def test_a_dense_layer_takes_a_flattened_image_row_by_row(cpu, monkeypatch):
    def folding(layer, *options):
        kernel = kernels.kernels_for(layer, *options)[-1]
        assert kernel.accumulates_rows or layer.reach(0)
        return [InUnevenSteps(kernel)]

    net = Network()
    images = [net.conv(net.input((1, 7, width, 2)), 7) for width in (5, 16, 61)]
    model = net.build(
        *(
            net.dense(x, units, flatten=True, per_channel=units > 4)
            for x in images
            for units in (1, 4, 10, 23)
        )
    )
    graph = frontend.lower(load_bytes(model))
    inputs = samples.seeded(graph, 2, 0).arrays
    monkeypatch.setattr(program, "kernels_for", folding)
    assert_computes(passes.optimize(graph), inputs, interpret(model, inputs), cpu, execute=execute_watched)


@pytest.mark.parametrize("dilation", [1, 5, 64])
def test_runs_cover_every_phase_of_a_dilated_row(dilation):
    net = Network()
    graph = frontend.lower(
        net.module(net.depthwise(net.input((1, 1, 333, 4)), kernel=(1, 3), dilation=dilation))
    )
    geometry = Geometry.of(graph.layers[0])
    for width in (1, 63, 64, 65, 333):
        phases = [range(phase, width, dilation) for phase in range(dilation)]
        lengths = Counter(
            len(pixels[start : start + 4]) for pixels in phases for start in range(0, len(pixels), 4)
        )
        assert dict(runs(width, 4, geometry.phases)) == lengths


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0"])
def test_an_int16_dense_layer_with_large_weights_stays_on_tiles(cpu):
    net, outputs = Network(dtype="int16"), []
    for shape, units in (((1, 1001), 5), ((3, 2500), 37), ((2, 2, 700), 70)):
        codes = net.rng.choice((-127, 120, 127), (units, shape[-1]), p=(0.1, 0.3, 0.6))
        x = net.input(shape, quantization=Quantization(2**-15, 0))
        outputs.append(net.dense(x, units, codes=codes, quantization=Quantization(0.5, 0)))
    model = net.build(*outputs)
    graph = frontend.lower(load_bytes(model))
    inputs = samples.seeded(graph, 3, 0).arrays
    for values in inputs:
        values[0], values[1] = -32768, np.abs(values[1] // 2) * 2 - 1
    graph = passes.optimize(graph)
    assert all(kernels.kernels_for(layer, Cpu.parse(cpu))[0].name.endswith("_wide") for layer in graph.layers)
    assert_computes(graph, inputs, interpret(model, inputs), cpu, execute=execute_watched)


def test_a_pointwise_layer_overwrites_its_input_only_if_each_run_is_staged_once(monkeypatch):
    def each_kind_in_turn(layer, cpu, *_):
        kinds = {
            (type(way.tiles), type(way.band), way.order, way.tiles.split): way
            for way in every_banded_kernel(layer, cpu)
        }
        taken.append(list(kinds.values())[len(taken) % len(kinds)])
        return taken[-1:]

    net, taken = Network(), []
    x = net.input((1, 1, 70, 24))
    for _ in range(14):
        x = net.conv(x, 24)
    graph = frontend.lower(load_bytes(model := net.build(x)))
    inputs = samples.seeded(graph, 1, 0).arrays
    monkeypatch.setattr(program, "kernels_for", each_kind_in_turn)
    assert_computes(graph, inputs, interpret(model, inputs), "cortex-m4")
    assert {kernel.in_place for kernel in taken} == {False, True}


@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m55"])
def test_a_layer_overwrites_an_image_that_one_band_holds(cpu, monkeypatch):
    def in_place_if_any(layer, cpu, *_):
        ways = every_banded_kernel(layer, cpu)
        taken.append(draw.choice([way for way in ways if way.in_place] or ways))
        return taken[-1:]

    net, draw, taken = Network(), random.Random(0), []
    x = net.input((1, 4 if cpu == "cortex-m4" else 1, 4, 8))
    for dilation in (1, 1, 1, 2):
        x = net.depthwise(net.conv(x, 8, 3, dilation=dilation), dilation=dilation)
    graph = frontend.lower(load_bytes(model := net.build(x)))
    inputs = samples.seeded(graph, 1, 0).arrays
    monkeypatch.setattr(program, "kernels_for", in_place_if_any)
    assert_computes(graph, inputs, interpret(model, inputs), cpu)
    assert taken[0].in_place and not any(kernel.in_place for kernel in taken[-2:])
