#!/usr/bin/env python3
"""Measures float32 layers, small and large, beside a build of CMSIS-NN that has ARM_NN_ENABLE_F32 set.

Where CMSIS-NN takes weights in two orders, the faster counts. Cycles are estimates.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from tvm_cmsis_ext import frontend, layers, passes
from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.kernels.cmsis_nn.call import Array, Buffer, LibraryCall, Struct, dims, tile
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import grouped
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.presets import find_part
from tvm_cmsis_ext.passes.floats import fuse_floats
from tvm_cmsis_ext.targets.profile import profile
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import Network

SCRATCH = Buffer(1 << 16, "", ())  # more than any of these calls needs
NHWC = "ARM_NN_LAYOUT_NHWC"
Case = tuple[tuple[int, ...], Callable[..., Any]]  # an input's shape, and what is made of it

CASES: dict[str, Case] = {
    "conv 3x3, 16 to 32": ((1, 12, 12, 16), lambda net, x: net.conv(x, 32, 3, activation="RELU")),
    "conv 3x3, 1 to 8": ((1, 16, 16, 1), lambda net, x: net.conv(x, 8, 3, activation="RELU")),
    "conv 3x3 by 2, 3 to 10": ((1, 17, 17, 3), lambda net, x: net.conv(x, 10, 3, 2, activation="RELU6")),
    "conv 3x3, 16 to 1": ((1, 12, 12, 16), lambda net, x: net.conv(x, 1, 3)),
    "conv 1x1, 64 to 64": ((1, 6, 6, 64), lambda net, x: net.conv(x, 64, activation="RELU6")),
    "conv 1x1, 8 to 16": ((1, 12, 12, 8), lambda net, x: net.conv(x, 16, activation="RELU")),
    "conv 1x1, 32 to 2": ((1, 12, 12, 32), lambda net, x: net.conv(x, 2)),
    "conv 1x3, 16 to 16": ((1, 1, 64, 16), lambda net, x: net.conv(x, 16, (1, 3), padding="VALID")),
    "conv 1x5, 6 to 18": ((1, 1, 50, 6), lambda net, x: net.conv(x, 18, (1, 5), padding="VALID")),
    "depthwise 3x3, 32": ((1, 16, 16, 32), lambda net, x: net.depthwise(x, activation="RELU6")),
    "depthwise 3x3, 64 small": ((1, 4, 4, 64), lambda net, x: net.depthwise(x, activation="RELU")),
    "depthwise 3x3 by 2, 16": ((1, 16, 16, 16), lambda net, x: net.depthwise(x, stride=2, activation="RELU")),
    "depthwise 5x5, 6": ((1, 12, 12, 6), lambda net, x: net.depthwise(x, kernel=5)),
    "depthwise 1x3, 16": ((1, 1, 64, 16), lambda net, x: net.depthwise(x, 1, (1, 3), padding="VALID")),
    "depthwise 1x9, 24": ((1, 1, 64, 24), lambda net, x: net.depthwise(x, 1, (1, 9))),
    "depthwise 3x3, 8 twice": ((1, 12, 12, 8), lambda net, x: net.depthwise(x, 2)),
    "transposed 3x3, 16 to 8": ((1, 8, 8, 16), lambda net, x: net.transpose_conv(x, 8)),
    "dense 256 to 64": ((1, 256), lambda net, x: net.dense(x, 64, "RELU")),
    "dense 16 to 4": ((1, 16), lambda net, x: net.dense(x, 4)),
    "dense 512 to 1": ((1, 512), lambda net, x: net.dense(x, 1)),
    "dense 500 to 6": ((1, 500), lambda net, x: net.dense(x, 6)),
    "matmul 16x32x24": ((2, 16, 32), lambda net, x: net.matmul(x, net.input((2, 32, 24)))),
    "max pool 2x2, 16": ((1, 16, 16, 16), lambda net, x: net.pool("MAX_POOL_2D", x)),
    "max pool 3x3 by 2, 6": ((1, 15, 15, 6), lambda net, x: net.pool("MAX_POOL_2D", x, 3, 2, "SAME")),
    "max pool 1x2, 16": ((1, 1, 64, 16), lambda net, x: net.pool("MAX_POOL_2D", x, (1, 2))),
    "average pool 3x3, 8": ((1, 8, 8, 8), lambda net, x: net.pool("AVERAGE_POOL_2D", x, 3, 1, "SAME")),
    "average pool 8x8, 64": ((1, 8, 8, 64), lambda net, x: net.pool("AVERAGE_POOL_2D", x, 8)),
    "add 2048": ((1, 2048), lambda net, x: net.binary("ADD", x, net.input(x.shape))),
    "multiply 37": ((1, 37), lambda net, x: net.binary("MUL", x, net.input(x.shape))),
    **{
        f"{name.lower()} 1024": ((1, 1024), lambda net, x, name=name: net.unary(name, x))
        for name in ("RELU", "RELU6", "LOGISTIC", "TANH", "HARD_SWISH")
    },
    "leaky_relu 1024": ((1, 1024), lambda net, x: net.unary("LEAKY_RELU", x, alpha=0.25)),
    "softmax 10": ((1, 10), lambda net, x: net.softmax(x)),
    "softmax 16x64": ((16, 64), lambda net, x: net.softmax(x)),
}
ACTIVATIONS = {"logistic": "SIGMOID", "hard_swish": "HARDSWISH"}


def library_calls(name: str, layer: Any) -> Iterator[tuple[str, list[Any], Buffer | None]]:
    """Each way to compute the layer, as a function, its arguments and its context."""
    source, target = (
        dims(*(1,) * (4 - len(each.shape)), *each.shape) for each in (layer.input, layer.output)
    )
    low, high = np.clip(getattr(layer, "activation", (-np.inf, np.inf)), -3e38, 3e38)
    fields: dict[str, Any] = {"activation": {"min": f"{low}f", "max": f"{high}f"}}
    if window := getattr(layer, "window", None):
        fields |= {"stride": tile(window.stride), "padding": tile(window.padding)}

    def weighted(weights: np.ndarray, shape: Struct) -> list[Any]:
        bias = dims(1, 1, 1, len(layer.bias)), Array("bias", layer.bias)
        return [
            source,
            "input0",
            shape,
            Array("weights", np.ascontiguousarray(weights)),
            *bias,
            target,
            "output",
        ]

    def orders() -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        yield fields, layer.weights
        yield fields | {"weight_format": 1}, grouped(layer.filters, 4).swapaxes(1, 2)

    match layer:
        case layers.FloatConv2D() if layer.is_depthwise:
            fields |= {"dilation": tile((1, 1)), "ch_mult": layer.output.channels // layer.groups}
            weights = layer.weights.swapaxes(0, 3)
            arguments = [Struct("dw_conv_params_f32", fields), *weighted(weights, dims(*weights.shape))]
            yield "arm_depthwise_conv_wrapper_f32", arguments, SCRATCH
        case layers.FloatConv2D():
            for each, weights in orders():
                parameters = Struct("conv_params_f32", each | {"dilation": tile((1, 1))})
                yield (
                    "arm_convolve_wrapper_f32",
                    [parameters, *weighted(weights, dims(*layer.weights.shape))],
                    SCRATCH,
                )
        case layers.FloatTransposeConv2D():
            parameters = Struct("transpose_conv_params_f32", fields | {"dilation": tile((1, 1))})
            operands = weighted(layer.weights, dims(*layer.weights.shape))
            yield "arm_transpose_conv_wrapper_f32", ["&context", parameters, *operands, NHWC], SCRATCH
        case layers.FloatFullyConnected():
            for each, weights in orders():
                operands = weighted(weights, dims(layer.depth, 1, 1, len(layer.bias)))
                yield "arm_fully_connected_f32", [Struct("fc_params_f32", each), *operands, NHWC], SCRATCH
        case layers.FloatMatMul():
            (count, rows, depth), columns = layer.input.shape, layer.output.channels
            first, second = dims(1, count, depth, rows), dims(1, count, depth, columns)
            operands = [first, "input0", second, "input1", target, "output"]
            yield (
                "arm_batch_matmul_f32",
                [Struct("bmm_params_f32", fields | {"adj_y": 1}), *operands],
                SCRATCH,
            )
        case layers.FloatPool():
            operands = [source, "input0", dims(1, *window.kernel, 1), target, "output"]
            function = "arm_max_pool_f32" if layer.operation == "max" else "arm_avg_pool_f32"
            yield function, [Struct("pool_params_f32", fields), *operands], SCRATCH
        case layers.FloatSoftmax():
            yield "arm_softmax_f32", ["input0", *layer.input.shape, "output"], None
        case layers.FloatElementwise(inputs=(_, _)):
            yield (
                f"arm_elementwise_{name[:3]}_f32",
                ["input0", "input1", "output", low, high, layer.output.size],
                None,
            )
        case _:
            kind = ACTIVATIONS.get(name.split()[0], name.split()[0].upper())
            yield (
                "arm_nn_activation_f32",
                ["input0", "output", layer.output.size, f"ARM_NN_FLT_ACT_{kind}", 0.25],
                None,
            )


def measure(name: str, cpu: Cpu, toolchain: Toolchain) -> tuple[int, int]:
    """Our cycles, and CMSIS-NN's."""
    (shape, make), net = CASES[name], Network(seed=0, dtype="float32")
    graph = frontend.lower(net.module(make(net, net.input(shape))))
    inputs = samples.seeded(graph, 1, 0).arrays
    ours, costs = profile(program.generate(passes.optimize(graph), cpu), inputs)
    graph, theirs = fuse_floats(graph), []
    for call in library_calls(name, *graph.layers):
        with patch.object(program, "kernels_for", return_value=[LibraryCall(*graph.layers, cpu, *call)]):
            run, library_costs = profile(program.generate(graph, cpu), inputs, toolchain)
        if np.allclose(run.outputs, ours.outputs, atol=1e-2):  # its activations come from a table
            theirs.append(library_costs.cycles)
    return costs.cycles, min(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="measure only the layers whose names have one")
    parser.add_argument("--cpu", nargs="+", default=["cortex-m55", "cortex-m4"])
    parser.add_argument("--part", default="typical", help="a preset, a file, typical or tcm")
    parser.add_argument("--include", type=Path, required=True, help="CMSIS-NN's Include folder")
    parser.add_argument("--link", required=True, help="the built library; {cpu} stands for each CPU's name")
    args = parser.parse_args()
    print("| Layer | CPU | Cycles | CMSIS-NN | Speed-up |\n|---|---|--:|--:|--:|")
    for cpu in (Cpu.parse(name, find_part(args.part)) for name in args.cpu):
        library, speedups = Path(args.link.format(cpu=cpu.name)), []
        toolchain = Toolchain(
            flags=("-DARM_NN_ENABLE_F32=1",), includes=(args.include,), libraries=(library,)
        )
        for name in (name for name in CASES if any(word in name for word in args.words)):
            ours, theirs = measure(name, cpu, toolchain)
            speedups.append(theirs / ours)
            print(f"| {name} | {cpu.name} | {ours:,} | {theirs:,} | {speedups[-1]:.2f}x |", flush=True)
        mean = statistics.geometric_mean(speedups)
        print(f"| Geometric mean, and least | {cpu.name} | | | {mean:.2f}x, {min(speedups):.2f}x |")


if __name__ == "__main__":
    main()
