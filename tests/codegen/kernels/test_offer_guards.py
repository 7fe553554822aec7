"""Layers just outside the conditions on which a kernel is offered, or promises to work in place.

Every kind of kernel that is offered runs. The reference is the layer's own arithmetic, which other tests hold
to the runtimes: no file format has all of these layers.
"""

from dataclasses import replace

import numpy as np
import pytest
from kernel_calls import InUnevenSteps, OverItsInput
from sketches import Sketch, assert_same, outputs_of, seen

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.kernels import kernels_for
from tvm_cmsis_ext.codegen.kernels.weighted.choice import every_banded_kernel, every_kernel_to_float
from tvm_cmsis_ext.layers import Interval, Quantization, Rescale, Window
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain

pytestmark = pytest.mark.relax
INT16 = Interval.of_type("int16")


def halfwords(g, *shape, zero_point=0):
    return replace(g.input(*shape, dtype="int16"), quantization=Quantization(0.001, zero_point))


def in_int16(ratio, *bias):
    return {"dtype": "int16", "activation": INT16, "rescale": Rescale.of(ratio), "bias": np.int64(bias)}


def shared_weights(g):
    def dense(x, weights=None, **fields):
        g.dense(x, weights=g.weights(4, 70) if weights is None else weights, shares_weights=True, **fields)

    dense(g.input(2, 70))
    dense(g.input(1, 70), rescale=Rescale.of([1e-3, 1e-3, 1e-3, 1e-12]))  # a channel that never changes
    dense(g.input(1, 70), bias=np.full(4, 2**30 + 2**28, np.int32), rescale=Rescale.of(2.0**-24))
    dense(g.input(1, 70), np.eye(4, 70, dtype=np.int8), bias=np.zeros(4, np.int32), rescale=Rescale.of(0.7))


def dense_in_parts(g):
    g.dense(seen(g.input(2, 128), 4, 64), weights=g.weights(4, 128))
    g.dense(g.input(2, 64), weights=g.weights(4, 128) // 2, weight_zero_point=9)
    g.dense(halfwords(g, 2, 320), weights=np.full((2, 640), 127, np.int8), **in_int16(2.0**-17, 0, 2**33))
    g.dense(halfwords(g, 2, 64), weights=g.weights(64, 128), **in_int16(0.0011, *[0] * 64))
    g.dense(g.input(1, 8), weights=np.full((2, 8), -128, np.int8), weight_zero_point=9)
    g.dense(halfwords(g, 1, 8), weights=g.weights(2, 8), weight_zero_point=99, **in_int16(2.0**-9, 0, 0))


def nibbles(g):
    g.conv(g.input(1, 2, 2, 16), weights=g.weights(4, 3, 3, 16) >> 4, kernel=3, stride=2, padding="SAME")
    g.dense(halfwords(g, 1, 64), weights=g.weights(8, 64) >> 4, **in_int16(0.02, *[0] * 8))
    fields = {"bias": np.full(8, 2**28 + 2**20, np.int32), "rescale": Rescale.of(2.0**-22)}
    g.dense(g.input(1, 64), weights=g.weights(8, 64) >> 4, **fields)


def thinned(g):
    fields = {"input_zeros": 0.5, "rounding": Rounding.ONNX, **in_int16(0.002, *[0] * 8)}
    g.conv(halfwords(g, 1, 1, 1, 12, zero_point=-128), 8, **fields)
    g.dense(halfwords(g, 1, 12), weights=g.weights(8, 12) >> 4, **fields)
    for vectors, depth in ((3, 12), (1, 2100)):
        rectified = replace(g.input(vectors, depth), quantization=Quantization(1, -128))
        g.dense(rectified, weights=g.weights(8, depth) >> 1, input_zeros=0.5)


def raw_sums(g):
    fields = {"bias": np.ones(8, np.float32), "gains": np.full(8, 1e-3, np.float32), "input_zeros": 0.5}
    vector = replace(g.input(1, 12), quantization=Quantization(1, -128))
    g.add(layers.FullyConnectedToFloat, [vector], (1, 8), "float32", weights=g.weights(8, 12), **fields)
    fields |= {"weights": g.weights(8, 1, 3, 8), "window": Window((1, 3))}
    g.add(layers.Conv2DToFloat, [g.input(1, 1, 10, 8)], (1, 1, 8, 8), "float32", **fields)


def windows(g):
    g.conv(g.input(1, 2, 4, 4), 4, (1, 2), groups=2)
    g.conv(g.input(1, 6, 1, 4), 4, (3, 1), padding="SAME", groups=4)  # its rows are its pixels
    g.conv(g.input(1, 3, 3, 3), 4, 2)


def written_over(g):
    g.conv(g.input(1, 1, 3, 8), 8)
    g.conv(g.input(1, 1, 3, 200), 200)  # no cache holds its weights
    g.conv(g.input(1, 1, 3, 6), 6, groups=2)
    for shape, dilation in (((1, 5, 3, 4), 1), ((1, 1, 40, 4), 1), ((1, 1, 6, 4), (1, 2))):
        g.conv(g.input(*shape), 4, (min(shape[1], 3), 3), dilation=dilation, padding="SAME")


def products(g):
    def product(rows, depth, columns, ratio=None, dtype="int8"):
        first, second = (g.input(count, depth, dtype=dtype) for count in (rows, columns))
        g.add(layers.BatchMatMul, [first, second], (rows, columns), dtype, second_is_transposed=True)
        scale = first.scale * second.scale / (ratio or 2.0 ** (1 - 8 * first.itemsize) / depth**0.5)
        output = replace(g.layers[-1].output, quantization=Quantization(scale, 0))
        g.layers[-1] = replace(g.layers[-1], output=output)

    product(2, 2100, 4)
    product(2, 2, 4100)
    product(2, 8, 3)
    product(2, 8, 4, ratio=1e-12)
    product(2, 8, 4, dtype="int16")


def pools(g):
    g.pool(g.input(1, 4, 4, 3), (3, 4), 2)
    g.pool(g.input(1, 2, 2, 3), 3, padding=1)
    g.pool(g.input(1, 9, 2, 3), (7, 2), padding=(3, 0, 3, 0))


def floats(g):
    g.dtype = "float32"
    g.dense(seen(g.input(2, 128), 4, 64), weights=g.weights(4, 128))


def kind_of(kernel):
    tiles = getattr(kernel, "tiles", None)
    return (
        kernel.name,
        type(kernel),
        type(tiles),
        tiles and (type(tiles.band), not tiles.split),
        kernel.in_place,
    )


def kinds_offered(layer, cpu):
    kernels = kernels_for(layer, cpu)
    if isinstance(layer, layers.Conv2D | layers.FullyConnected):
        kernels += every_banded_kernel(layer, cpu)
    if isinstance(layer, layers.Conv2DToFloat | layers.FullyConnectedToFloat):
        kernels += every_kernel_to_float(layer, cpu)
    return {kind_of(kernel): kernel for kernel in kernels[::-1]}.values()


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0", "host"])
def test_every_kind_of_kernel_computes_the_layer(cpu, monkeypatch):
    g, chosen = Sketch(), {}
    families = shared_weights, dense_in_parts, nibbles, thinned, raw_sums, windows, written_over
    for family in (*families, products, pools, floats):
        family(g)
    for layer in g.layers:
        for kernel in kinds_offered(layer, Cpu.parse(cpu)):
            kernel.layer = replace(layer, output=layer.output.another("of one kind"))
            if kernel.in_place and layer.input.nbytes == layer.output.nbytes:
                kernel = OverItsInput(kernel)
            elif kernel.accumulates_rows or (layer.reach(0) and kernel.takes_row_ranges):
                kernel = InUnevenSteps(kernel)
            chosen[kernel.layer] = kernel
    graph = replace(g.graph(*(layer.output for layer in chosen)), layers=tuple(chosen))
    samples = [list(map(g.values, g.inputs)) for _ in range(2)]
    samples.append([np.maximum(each, each.max()) for each in samples[0]])
    monkeypatch.setattr(program, "kernels_for", lambda layer, *_: [chosen[layer]])
    inputs = list(map(np.stack, zip(*samples, strict=True)))
    run = execute if cpu == "host" else execute_watched
    outputs = run(program.generate(graph, Cpu.parse(cpu)), inputs, Toolchain(optimization="0")).outputs
    assert_same(zip(*outputs, strict=True), outputs_of(graph, samples))
