"""Every candidate for a weighted layer against TFLM, whether or not the planner would choose it.

One program holds them all, and each sample runs another. FUZZ_SEEDS=n adds n sets of random layers.
"""

import os
import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from random_layers import random_weighted_layer

from tvm_cmsis_ext import frontend, passes
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.kernels.weighted.choice import every_banded_kernel, every_float_kernel
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles
from tvm_cmsis_ext.codegen.writers.literals import c_type
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.part import Cache, Part
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax
SETS = [None, *range(int(os.environ.get("FUZZ_SEEDS", "0")))]
FENCE_BYTES = 16
# With so little cache for constants, even small layers are offered every order of the loops.
PART = Part("small", Cache(1024, 32, 8, 4), Cache(256, 8, 8, 5))
CASES = [
    (cpu, kind) for cpu in ("cortex-m55", "cortex-m4", "cortex-m0") for kind in ("int8", "int16", "int4")
]
CASES += [("cortex-m55", "float32"), ("cortex-m4", "float32")]


class InTurn(Kernel):
    """Runs the candidate whose number the input starts with. It fails if that outgrows its scratch."""

    name = "in_turn"
    takes_row_ranges, returns_status, call_depth = False, True, 2
    code_bytes = constant_bytes = 0

    def __init__(self, kernels):
        super().__init__(kernels[0].layer, kernels[0].cpu)
        self.kernels = kernels
        self.scratch_bytes = max(kernel.scratch_bytes for kernel in kernels) + FENCE_BYTES
        self.overread_bytes = max(kernel.overread_bytes for kernel in kernels)

    def cycles(self, rows):
        return max(kernel.layer.macs for kernel in self.kernels)

    def write(self, unit):
        source, result = (c_type(tensor.dtype) for tensor in (self.layer.input, self.layer.output))
        parameters = f"const {source} *input0, {result} *output, void *scratch, int first_row, int rows"
        entries = []
        for kernel in self.kernels:
            body, name = kernel.write(unit), f"candidate_{len(unit.helpers)}"
            unit.helper(f"static void {name}({parameters}) {{\n{body}\n}}")
            entries.append(f"{{{name}, {kernel.scratch_bytes}}}")
        return f"""
            static const struct {{ void (*run)({parameters}); int scratch; }}
                ways[] = {{{", ".join(entries)}}};
            const int turn = *(const uint16_t *)input0 % {len(entries)};
            uint8_t *const fence = (uint8_t *)scratch + ways[turn].scratch;
            for (int i = 0; i < {FENCE_BYTES}; i++) fence[i] = 0xA5;
            ways[turn].run(input0, output, scratch, first_row, rows);
            for (int i = 0; i < {FENCE_BYTES}; i++) if (fence[i] != 0xA5) return 1;
            return 0;"""


def chosen_layers(net, **options):
    """Small, and between them offered every kind of tile."""

    def thinned(*shape):
        return net.input(shape, quantization=Quantization(0.1, -128) if net.dtype == "int8" else None)

    yield net.dense(thinned(1, 36), 24, "RELU", **options)
    yield net.conv(thinned(1, 2, 5, 8), 10, 3, activation="RELU6", **options)
    yield net.conv(net.input((1, 1, 3, 41)), 13, **options)
    yield net.depthwise(net.input((1, 3, 6, 22 if options else 5)), 1, 5 if options else 3, **options)
    if not options:
        yield net.depthwise(net.input((1, 1, 15, 6)), 1, (1, 7), padding="VALID")


@cache
def case(kind, seed):
    options = {"int4": True} if kind == "int4" else {}
    net, draw = Network(seed or 0, "int8" if options else kind), random.Random(seed)
    drawn = (random_weighted_layer(net, draw, **options) for _ in range(6))
    model = net.build(*(chosen_layers(net, **options) if seed is None else drawn))
    return model, passes.optimize(frontend.lower(load_bytes(model)), remove_dead_filters=False)


@cache
def candidates(cpu, kind, seed):
    every = every_float_kernel if kind == "float32" else every_banded_kernel
    layers = (layer for layer in case(kind, seed)[1].layers if hasattr(layer, "filters"))
    return {layer: every(replace(layer, input_zeros=0.5), Cpu.parse(cpu, PART)) for layer in layers}


@pytest.mark.parametrize("seed", SETS)
@pytest.mark.parametrize(("cpu", "kind"), CASES)
def test_each_stays_in_bounds_and_matches_tflm(cpu, kind, seed, monkeypatch):
    (model, graph), ways = case(kind, seed), candidates(cpu, kind, seed)
    ways = {layer: kernels for layer, kernels in ways.items() if kernels and layer.input.nbytes > 1}
    turns = max(map(len, ways.values()))
    inputs, _ = samples.seeded(graph, turns, 0)
    for values, tensor in zip(inputs, graph.inputs, strict=True):
        values[np.random.default_rng(0).random(values.shape) < 0.3] = tensor.zero_point
        if tensor.nbytes > 1:
            values.reshape(turns, -1).view(np.uint8)[:, :2] = np.arange(turns, dtype="<u2")[:, None].view(
                np.uint8
            )

    usual = program.kernels_for
    monkeypatch.setattr(
        program,
        "kernels_for",
        lambda layer, *rest: [InTurn(ways[layer])] if layer in ways else usual(layer, *rest),
    )
    generated = program.generate(graph, Cpu.parse(cpu, PART))
    outputs = execute_watched(generated, inputs, Toolchain(optimization="0")).outputs
    tolerance = 2e-5 if kind == "float32" else 0
    for tensor, actual, wanted in zip(graph.outputs, outputs, interpret(model, inputs), strict=True):
        kernels = ways.get(graph.producers[tensor.name], [None])
        is_right = np.isclose(actual, wanted, tolerance, tolerance).reshape(turns, -1).all(axis=1)
        assert not [vars(kernels[turn % len(kernels)]) for turn in np.flatnonzero(~is_right)]


def test_the_chosen_layers_are_offered_every_kind_of_tile():
    def kinds(base):
        return {base, *(kind for each in base.__subclasses__() for kind in kinds(each))}

    offered = (kernel for each in CASES for ways in candidates(*each, None).values() for kernel in ways)
    concrete = {kind for kind in kinds(Tiles) if not kind.__abstractmethods__}
    assert concrete <= {type(kernel.tiles) for kernel in offered}
