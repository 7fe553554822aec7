"""Runs many candidates for each weighted layer in one program: each sample runs another."""

from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.kernels import kernels_for
from tvm_cmsis_ext.codegen.kernels.weighted.choice import every_banded_kernel, every_float_kernel
from tvm_cmsis_ext.codegen.writers.literals import c_type
from tvm_cmsis_ext.layers.weighted import FilterLayer
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.targets.toolchain import Toolchain

FENCE_BYTES = 16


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


def candidates_of(graph, cpu):
    """By layer, with those for thinned inputs. A layer needs two bytes of input to hold its turn."""
    layers = (layer for layer in graph.layers if isinstance(layer, FilterLayer) and layer.input.nbytes > 1)
    ways = {
        layer: (every_float_kernel if layer.input.dtype == "float32" else every_banded_kernel)(
            replace(layer, input_zeros=0.5), cpu
        )
        for layer in layers
    }
    return {layer: kernels for layer, kernels in ways.items() if kernels}


def assert_each_matches_tflm(model, graph, ways, inputs, monkeypatch):
    """The samples of `inputs` are repeated until each of `ways` has had its turn."""
    turns = np.arange(max(map(len, ways.values())), dtype="<u2")
    inputs = [values[turns % len(values)] for values in inputs]
    for rows in (values.reshape(len(turns), -1).view(np.uint8) for values in inputs):
        rows[:, :2] = turns[:, None].view(np.uint8)[:, : rows.shape[1]]

    def in_turn(layer, *options):
        return [InTurn(ways[layer])] if layer in ways else kernels_for(layer, *options)

    monkeypatch.setattr(program, "kernels_for", in_turn)
    generated = program.generate(graph, next(iter(ways.values()))[0].cpu)
    outputs = execute_watched(generated, inputs, Toolchain(optimization="0")).outputs
    for tensor, actual, wanted in zip(graph.outputs, outputs, interpret(model, inputs), strict=True):
        tolerance, kernels = 2e-5 * (tensor.dtype == "float32"), ways.get(graph.producers[tensor.name])
        is_right = np.isclose(actual, wanted, tolerance, tolerance).reshape(len(turns), -1).all(axis=1)
        wrong = [kernels and vars(kernels[turn % len(kernels)]) for turn in turns[~is_right]]
        assert not wrong, f"{len(wrong)} candidates for {tensor.shape} are wrong, such as {wrong[0]}"
