"""Every candidate for a weighted layer against TFLM, whether or not the planner would choose it.

FUZZ_SEEDS=n adds n sets of random layers.
"""

import os
import random
from functools import cache

import numpy as np
import pytest
from every_candidate import assert_each_matches_tflm, candidates_of
from random_layers import random_weighted_layer

from tvm_cmsis_ext import frontend, passes
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.part import Cache, Part
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax
SETS = [None, *range(int(os.environ.get("FUZZ_SEEDS", "0")))]
# With so little cache for constants, even small layers are offered every order of the loops.
PART = Part("small", Cache(1024, 32, 8, 4), Cache(256, 8, 8, 5))
CASES = [
    (cpu, kind) for cpu in ("cortex-m55", "cortex-m4", "cortex-m0") for kind in ("int8", "int16", "int4")
]
CASES += [("cortex-m55", "float32"), ("cortex-m4", "float32")]


def chosen_layers(net, **options):
    """Small, and between them offered every kind of tile."""

    def thinned(*shape):
        return net.input(shape, quantization=Quantization(0.1, -128) if net.dtype == "int8" else None)

    yield net.dense(thinned(1, 36), 24, "RELU", **options)
    yield net.conv(thinned(1, 3, 3, 8), 10, 3, activation="RELU6", **options)
    yield net.conv(net.input((1, 1, 3, 41)), 13, **options)
    yield net.depthwise(net.input((1, 3, 4, 22 if options else 5)), 1, 5 if options else 3, **options)
    if not options:
        yield net.depthwise(net.input((1, 1, 10, 6)), 1, (1, 7), padding="VALID")
        yield net.conv(net.input((1, 2, 3, 7)), 6, 1, activation="RELU")


@cache
def case(kind, seed):
    options = {"int4": True} if kind == "int4" else {}
    net, draw = Network(seed or 0, "int8" if options else kind), random.Random(seed)
    drawn = (random_weighted_layer(net, draw, **options) for _ in range(6))
    model = net.build(*(chosen_layers(net, **options) if seed is None else drawn))
    return model, passes.optimize(frontend.lower(load_bytes(model)), remove_dead_filters=False)


@cache
def candidates(cpu, kind, seed):
    return candidates_of(case(kind, seed)[1], Cpu.parse(cpu, PART))


@pytest.mark.parametrize("seed", SETS)
@pytest.mark.parametrize(("cpu", "kind"), CASES)
def test_each_stays_in_bounds_and_matches_tflm(cpu, kind, seed, monkeypatch):
    (model, graph), ways = case(kind, seed), candidates(cpu, kind, seed)
    inputs = samples.seeded(graph, 7, 0).arrays
    for values, tensor in zip(inputs, graph.inputs, strict=True):
        values[np.random.default_rng(0).random(values.shape) < 0.3] = tensor.zero_point
    assert_each_matches_tflm(model, graph, ways, inputs, monkeypatch)


def test_the_chosen_layers_are_offered_every_kind_of_tile():
    def kinds(base):
        return {base, *(kind for each in base.__subclasses__() for kind in kinds(each))}

    offered = (kernel for each in CASES for ways in candidates(*each, None).values() for kernel in ways)
    concrete = {kind for kind in kinds(Tiles) if not kind.__abstractmethods__}
    assert concrete <= {type(kernel.tiles) for kernel in offered}
