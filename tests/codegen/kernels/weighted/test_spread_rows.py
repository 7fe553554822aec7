"""The kernels that spread their band row by row, against TFLM and on the values that stretch them most."""

import random

import numpy as np
import pytest
from kernel_calls import InUnevenSteps, assert_computes

from tvm_cmsis_ext import frontend, passes
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.kernels.weighted.choice import every_banded_kernel
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.triples import DspTriples
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.winograd import DspWinograd
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax


def sliding_layer(net, draw):
    squares = (5, (3, 3)), (9, (3, 3)), (14, (3, 3)), (7, (5, 5))
    height, kernel = draw.choice((*squares, (1, (1, 3)), (1, (1, 5)), (3, (1, 7)), (1, (1, 9)), (6, (2, 4))))
    channels, filters = draw.choice((8, 9, 14, 16, 35)), draw.choice((8, 9, 11, 16))
    options = {
        "kernel": kernel,
        "activation": draw.choice(("NONE", "RELU", "RELU6")),
        "per_channel": draw.random() < 0.7,
        "padding": draw.choice(("SAME", "SAME", "VALID")),
        **draw.choice(({}, {}, {}, {"stride": (2, 1)}, {"dilation": (1, 2)})),
    }
    if draw.random() < 0.4:
        options["codes"] = net.rng.choice((-128, 127), (filters, *kernel, channels))
    return net.conv(
        net.input((draw.choice((1, 1, 2)), height, draw.randint(20, 27), channels)), filters, **options
    )


def strided_layer(net, draw):
    kernel = draw.choice((1, 1, 2, 3, 3, (7, 1), (1, 7), (2, 5), (1, 12)))
    options = {
        "kernel": kernel,
        "activation": draw.choice(("NONE", "RELU", "RELU6")),
        "padding": draw.choice(("SAME", "SAME", "VALID")),
        **draw.choice(
            ({}, {}, {"stride": 2}, {"stride": (1, 3)}, {"dilation": (2, 1)}, {"dilation": (1, 2)})
        ),
    }
    shape = (
        draw.choice((1, 1, 2)),
        draw.choice((15, 17)),
        draw.randint(28, 31),
        draw.choice((1, 3, 8, 21, 37)),
    )
    return net.conv(net.input(shape), draw.choice((4, 7, 9)), **options)


@pytest.mark.parametrize(("seed", "cpu"), [(0, "cortex-m4"), (1, "cortex-m7")])
@pytest.mark.parametrize(("tiles", "layer_of"), [(DspWinograd, sliding_layer), (DspTriples, strided_layer)])
def test_any_form_on_any_rows_stays_in_bounds_and_matches_tflm(tiles, layer_of, seed, cpu, monkeypatch):
    net, draw = Network(seed), random.Random(seed)

    def any_form(layer, cpu, library):
        kernel = draw.choice([each for each in every_banded_kernel(layer, cpu) if type(each.tiles) is tiles])
        return [InUnevenSteps(kernel) if draw.random() < 0.4 else kernel]

    model = net.build(*(layer_of(net, draw) for _ in range(20)))
    graph = frontend.lower(load_bytes(model))
    inputs = samples.seeded(graph, 2, seed).arrays
    for values in inputs:
        values[0] = np.where(values[0] < 0, -128, 127)
    monkeypatch.setattr(program, "kernels_for", any_form)
    assert_computes(passes.optimize(graph), inputs, interpret(model, inputs), cpu, execute=execute_watched)
