"""Winograd's kernel against TFLM, with the weights and inputs that stretch its transforms furthest."""

import random

import numpy as np
import pytest
from kernel_calls import InUnevenSteps, assert_computes

from tvm_cmsis_ext import frontend, passes
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.kernels.weighted.choice import every_banded_kernel
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax


def sliding_layer(net, draw):
    height, kernel = draw.choice(
        ((1, (1, 3)), (1, (1, 9)), (5, (3, 3)), (9, (3, 3)), (7, (5, 5)), (6, (2, 4)))
    )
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


@pytest.mark.parametrize(("seed", "cpu"), [(0, "cortex-m4"), (1, "cortex-m7")])
def test_any_form_on_any_rows_stays_in_bounds_and_matches_tflm(seed, cpu, monkeypatch):
    net, draw = Network(seed), random.Random(seed)

    def any_form(layer, cpu, library):
        kernel = draw.choice([each for each in every_banded_kernel(layer, cpu) if "winograd" in each.name])
        return [InUnevenSteps(kernel) if draw.random() < 0.4 else kernel]

    model = net.build(*(sliding_layer(net, draw) for _ in range(24)))
    graph = frontend.lower(load_bytes(model))
    inputs, _ = samples.seeded(graph, 2, seed)
    for values in inputs:
        values[0] = np.where(values[0] < 0, -128, 127)
    monkeypatch.setattr(program, "kernels_for", any_form)
    assert_computes(passes.optimize(graph), inputs, interpret(model, inputs), cpu, execute=execute_watched)
