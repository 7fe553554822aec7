"""Drives each arithmetic shortcut through every input, or to its bounds and through its ties."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen.kernels.elementwise.shortcuts import binary_formula
from tvm_cmsis_ext.codegen.program import generate
from tvm_cmsis_ext.errors import Unsupported
from tvm_cmsis_ext.layers import Graph, Interval, Quantization, Sides, Tensor, Window
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.pooling import reciprocal_of
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.passes.lowering import lower_to_kernels
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import Network, assert_outputs

pytestmark = pytest.mark.relax

on_each_form = pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0"])
INT8 = Interval(-128, 127)


def quantized(scale, zero_point=0):
    return Quantization(float(np.float32(scale)), zero_point)


def tensor(name, shape, dtype="int8", scale=1.0, zero_point=0):
    return Tensor(name, tuple(shape), dtype, None if dtype == "float32" else quantized(scale, zero_point))


def every_code(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def assert_model_matches(net, outputs, inputs, cpu):
    inputs = [values[None] for values in inputs]
    return assert_outputs(net.module(*outputs), inputs, interpret(net.build(*outputs), inputs), cpu)


def assert_layers_give(cases, cpu, toolchain=None):
    """Each case is a layer, its one input and its expected output."""
    chosen, inputs, expected = zip(*cases, strict=True)
    sources, targets = (
        tuple(getattr(layer.checked(), end) for layer in chosen) for end in ("input", "output")
    )
    program = generate(lower_to_kernels(Graph(sources, targets, chosen)), Cpu.parse(cpu))
    outputs = execute_watched(program, [values[None] for values in inputs], toolchain).outputs
    for layer, actual, wanted in zip(chosen, outputs, expected, strict=True):
        np.testing.assert_array_equal(actual[0], wanted, err_msg=f"{layer.output}")


# The scales of both operands and the output: plain, near ties, exact ties, far apart, saturating, vanishing.
PAIR_SCALES = [
    (0.031257, 0.047113, 0.060921),
    (0.031, 0.047, 0.06),
    (0.5, 0.5, 1),
    (0.25, 1, 2),
    (1e-4, 0.9, 0.8),
    (1, 1, 0.02),
    (1, 1, 3e4),
]


@on_each_form
def test_every_pair_of_int8_codes(cpu):
    net, outputs, inputs = Network(), [], []
    zero_points = itertools.cycle([(-128, 127, 0), (0, 0, 0), (127, -128, -128), (5, -9, 127)])
    for scales, points in zip(PAIR_SCALES, zero_points, strict=False):
        first, second, result = map(quantized, scales, points)
        x, y = net.input((256, 1), quantization=first), net.input((1, 256), quantization=second)
        inputs += [every_code("int8").reshape(256, 1), every_code("int8").reshape(1, 256)]
        for name in ("ADD", "SUB", "MUL"):
            outputs.append(net.operator(name, [x, y], net.tensor(x.sample + y.sample, "int8", result)))
    assert_model_matches(net, outputs, inputs, cpu)


@on_each_form
def test_prelu_of_every_code_at_slopes_of_either_sign(cpu):
    net, outputs, rng = Network(), [], np.random.default_rng(0)
    for slopes in (np.arange(0, 128, 5), np.arange(-128, 1, 8), np.arange(-128, 128, 9)):
        for slope_scale, ratio in ((2**-7, 1), (0.0031, 0.61), (0.011, 1.3), (0.9, 0.2)):
            source, result = (quantized(0.05 * each, int(rng.integers(-128, 128))) for each in (1, ratio))
            x = net.input((256, 1), quantization=source)
            stored = net.stored(slopes.astype(np.int8)[None], np.float32([slope_scale]), 0)
            outputs.append(net.operator("PRELU", [x, stored], net.tensor(x.sample * slopes, "int8", result)))
    assert_model_matches(net, outputs, [every_code("int8").reshape(256, 1)] * len(outputs), cpu)


@pytest.mark.parametrize(
    ("kind", "scales", "zero_points"),
    [
        (layers.Divide, (0.057, 0.0068, 0.95), (28, -109, -125)),
        (layers.PRelu, (0.0022, 0.091, 0.0032), (-45, -57, -47)),
    ],
)
def test_constants_that_a_search_finds_are_dropped_if_a_pair_goes_wrong(kind, scales, zero_points):
    *inputs, output = map(tensor, "abc", [(4,)] * 3, ["int8"] * 3, scales, zero_points)
    layer, codes = kind(inputs=tuple(inputs), output=output, activation=INT8), every_code("int8")
    general = layer.formula(Formula.operand(0, INT8), Formula.operand(1, INT8))
    pairs = codes[:, None], codes[None]
    np.testing.assert_array_equal(binary_formula(layer).evaluate(pairs), general.evaluate(pairs))


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4"])
def test_a_matmul_at_the_ends_of_each_finish(cpu):
    """No shift, a shift of one, ties in plenty, and a shift that leaves no room for the zero point."""
    net, codes = Network(), np.random.default_rng(0).integers(-128, 128, (2, 30, 16)).astype(np.int8)
    codes[:, :15] >>= 5
    x, y = (net.input((30, 16), quantization=quantized(1)) for _ in range(2))
    results = (quantized(scale, 100) for scale in (0.3, 1.5, 2.5, 8, 5000, 1.5 * 2**26))
    outputs = [
        net.operator("BATCH_MATMUL", [x, y], net.tensor(np.zeros((30, 30)), "int8", each), adjY=True)
        for each in results
    ]
    schedule = assert_model_matches(net, outputs, list(codes), cpu).program.schedule
    assert sum(entry.kernel.variant in ("_1x4", "_2x2") for entry in schedule) >= 5


@on_each_form
def test_an_int16_matmul_rounds_in_each_part_of_its_sums(cpu):
    """The shifts are 9, 16, 17, 32, 33 and 35, and the sums are of every size up to 36 bits."""
    net, codes = Network(dtype="int16"), np.random.default_rng(0).integers(-(2**15), 2**15, (2, 16, 64))
    codes[:, 0], codes[1, 1] = -(2**15), 2**15 - 1
    codes[:, 2:] >>= np.arange(2, 16)[:, None]
    x, y = (net.input((16, 64), quantization=quantized(1)) for _ in range(2))
    results = (
        net.tensor(np.zeros((16, 16)), "int16", quantized(1.3 * 2.0**n)) for n in (-6, 1, 2, 17, 18, 20)
    )
    outputs = [net.operator("BATCH_MATMUL", [x, y], each, adjY=True) for each in results]
    assert_model_matches(net, outputs, list(codes.astype(np.int16)), cpu)


def test_an_add_is_linear_unless_near_ties_prevent_it():
    def is_linear(first, second, result):
        operands = tensor("a", (4,), scale=first), tensor("b", (4,), scale=second)
        layer = layers.Add(inputs=operands, output=tensor("sum", (4,), scale=result), activation=INT8)
        return all(
            node.operation != "shift_right" or node.arguments[1].value != 31
            for node in binary_formula(layer).nodes()
        )

    assert is_linear(*PAIR_SCALES[0])
    assert not is_linear(*PAIR_SCALES[1])


@on_each_form
def test_every_int16_code(cpu):
    net = Network(dtype="int16")
    x, y = (net.input((1, 2**16), quantization=quantized(scale)) for scale in (0.00037, 2**-12))
    outputs = [net.unary(name, source) for name in ("LOGISTIC", "TANH") for source in (x, y)]
    outputs += [net.unary("LEAKY_RELU", x, alpha=0.3), net.convert(y, "int8", quantized(2**-4, 3))]
    outputs += [net.binary(name, x, y) for name in ("ADD", "SUB", "MUL")]
    codes = every_code("int16")[None]
    assert_model_matches(net, outputs, [codes, codes[:, ::-1] ^ 0x5555], cpu)


def test_every_int8_code_at_many_scales():
    net, outputs, rng = Network(), [], np.random.default_rng(0)
    for scale in np.geomspace(0.001, 3, 24):
        x = net.input((1, 256), quantization=quantized(scale, int(rng.integers(-128, 128))))
        outputs += [net.unary("LOGISTIC", x), net.unary("TANH", x), net.softmax(x)]
        outputs.append(
            net.operator("HARD_SWISH", [x], net.tensor(x.sample, "int8", quantized(scale * 0.7, -99)))
        )
    assert_model_matches(net, outputs, [every_code("int8")[None]] * 24, "host")


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0"])
def test_softmax_of_more_equal_values_than_tflm_allows_is_all_zero(cpu):
    def case(depth):
        source, target = (
            tensor(f"x{depth}", (1, depth), scale=0.1),
            tensor(f"y{depth}", (1, depth), "int8", 1 / 256, -128),
        )
        return layers.Softmax(inputs=(source,), output=target), np.full((1, depth), 7, np.int8), -128

    assert_layers_give(map(case, (513, 4096, 8191, 8193)), cpu)


@pytest.mark.parametrize("float_abi", [None, "soft"])
@on_each_form
def test_quantize_at_the_floats_around_every_tie(cpu, float_abi):
    def case(name, dtype, scale, zero_point, ties_to_even):
        ties = (np.arange(-300, 300) + 0.5) * np.float32(scale)
        around = (ties.astype(np.float32).view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)).view(
            np.float32
        )
        reals = np.append(around, np.float32([0, -0.0, 1e-42, -1e-30, 1e30, -1e30, np.inf, -np.inf]))
        with np.errstate(over="ignore"):
            steps = (reals / np.float32(scale)).astype(np.float64)
        rounded = np.rint(steps) if ties_to_even else np.sign(steps) * np.floor(np.abs(steps) + 0.5)
        target = tensor(f"y{name}", reals.shape, dtype, scale, zero_point)
        source = tensor(f"x{name}", reals.shape, "float32")
        layer = layers.Quantize(
            inputs=(source,), output=target, rounding=Rounding.ONNX if ties_to_even else Rounding.TFLM
        )
        return layer, reals, np.clip(rounded + zero_point, *target.limits)

    kinds = [
        ("int8", 0.0371, -128),
        ("int8", 2 / 255, 0),
        ("int8", 0.25, 127),
        ("uint8", 13.7, 30),
        ("int16", 0.3, 0),
        ("int8", 1.5e-38, 0),  # half a step is subnormal
    ]
    options = itertools.product(kinds, (False, True))
    cases = [case(name, *kind, even) for name, (kind, even) in enumerate(options)]
    assert_layers_give(cases, cpu, Toolchain(float_abi=float_abi, flags=("-Wall", "-Wextra", "-Werror")))


def rounded(value, rounding):
    return (
        round(value) if rounding.ties_to_even else int(abs(value) + Fraction(1, 2)) * (1 if value > 0 else -1)
    )


def windows_of(values, window):
    """The cells of each window that lie inside the one image, as (cells, channels)."""
    for place in np.ndindex(window.output_size(values.shape[1:3])):
        taps = [
            place[axis] * window.stride[axis]
            - window.padding[axis]
            + np.arange(window.kernel[axis]) * window.dilation[axis]
            for axis in (0, 1)
        ]
        rows, columns = (
            each[(each >= 0) & (each < size)] for each, size in zip(taps, values.shape[1:3], strict=True)
        )
        yield values[0][np.ix_(rows, columns)].reshape(-1, values.shape[3]).astype(np.int64)


def test_an_average_of_many_large_codes_is_right_beside_each_tie():
    cells, source = 31 * 31, tensor("x", (1, 31, 31, 1), "int16")
    layer = layers.AveragePool(
        inputs=(source,), output=source, window=Window((31, 31)), activation=source.limits
    )
    totals = np.arange(32000 * cells, 32767 * cells)
    total = Formula.operand(0, Interval(-32768 * cells, 32767 * cells))
    means = layer.formula(total, Formula.of(cells), Formula.of(reciprocal_of(cells))).evaluate([totals])
    np.testing.assert_array_equal(means, (totals + cells // 2) // cells)


@on_each_form
def test_averages_at_ties_and_extremes(cpu):
    """Windows of 256 cells fill the 16-bit sums. int16 ones of over 180 need the corrected quotient."""
    windows = [
        Window((2, 2), (2, 2)),
        Window((16, 16), (3, 3)),
        Window((14, 16), (9, 9), padding=Sides(3, 2, 5, 4)),
        Window((17, 16), (9, 9)),
        Window((2, 3), (4, 5), (3, 2), Sides(2, 3, 2, 1)),
    ]
    cases, rng = [], np.random.default_rng(0)
    for window, dtype, rounding in itertools.product(
        windows, ("int8", "int16"), (Rounding.TFLM, Rounding.ONNX, Rounding.NNEF)
    ):
        low, high = Interval.of_type(dtype)
        values = (rng.integers(0, 2, (1, 18, 17, 5)) + np.array([low, high - 1, -1, 0, 0])).astype(dtype)
        values[..., 4] = low
        values[0, :, :, 2:4] = (np.indices((18, 17)).sum(axis=0) % 2)[..., None] + np.array([low, high - 1])
        zero_point = 9 * (dtype == "int8")
        origin = zero_point * (rounding.only_at_quantizers)
        means = [
            [
                rounded(Fraction(int(total), len(cells)) - origin, rounding) + origin
                for total in cells.sum(axis=0)
            ]
            for cells in windows_of(values, window)
        ]
        shape = (1, *window.output_size((18, 17)), 5)
        source, target = (
            tensor(f"{end}{len(cases)}", size, dtype, 1, zero_point)
            for end, size in (("x", values.shape), ("y", shape))
        )
        layer = layers.AveragePool(
            inputs=(source,), output=target, window=window, activation=source.limits, rounding=rounding
        )
        cases.append((layer, values, np.reshape(means, shape)))
    assert_layers_give(cases, cpu)


@on_each_form
def test_what_tflm_lacks_matches_numpy(cpu):
    rng, cases = np.random.default_rng(1), []

    def add(kind, values, expected, dtype=None, **fields):
        source = tensor(f"x{len(cases)}", values.shape, values.dtype.name)
        target = tensor(f"y{len(cases)}", expected.shape, dtype or values.dtype.name)
        cases.append((kind(inputs=(source,), output=target, **fields), values, expected))

    small, wide = (
        rng.integers(*Interval.of_type(dtype), (1, 6, 7, 5)).astype(dtype) for dtype in ("int8", "int16")
    )
    for values, repeats in itertools.product((small, wide), ((2, 1, 1, 3), (1, 3, 2, 1))):
        add(layers.Tile, values, np.tile(values, repeats))
    add(layers.Pad, wide, np.pad(wide, 1, constant_values=-300), widths=((1, 1),) * 4, value=-300)
    add(layers.Transpose, small.astype(np.float32), small.T, axes=(3, 2, 1, 0))
    add(layers.ReduceMax, wide, wide.max(axis=(1, 3)), axes=(1, 3))
    add(layers.ArgMax, wide >> 14, (wide >> 14).argmax(axis=2), "int64", axes=(2,))
    add(
        layers.Mean,
        small[:, :5],
        np.rint(small[:, :5].mean(axis=(1, 2))),
        axes=(1, 2),
        rounding=Rounding.ONNX,
    )
    halves = every_code("int8") / np.float32(2)
    add(layers.Lookup, small, small / 2, "float32", table=halves)
    window = Window((2, 3), dilation=(3, 2), padding=Sides(2, 1, 1, 2))
    largest = np.reshape([cells.max(axis=0) for cells in windows_of(small, window)], (1, 6, 6, 5))
    add(layers.MaxPool, small, largest, window=window, activation=INT8)
    places = np.arange(11) / 2
    doubled = np.apply_along_axis(lambda column: np.interp(places, np.arange(6), column), 1, wide)
    add(layers.ResizeBilinear, wide, np.trunc(doubled + np.copysign(0.5, doubled)), align_corners=True)
    assert_layers_give(cases, cpu)


IMAGE = tensor("x", (1, 4, 4, 2))
BROKEN = {
    "broadcast": layers.Add(inputs=(IMAGE, tensor("y", (3,))), output=IMAGE, activation=INT8),
    r"below 2\^19": layers.Add(
        inputs=(IMAGE, IMAGE), output=tensor("y", IMAGE.shape, scale=1e-7), activation=INT8
    ),
    "share their type, scale": layers.Concatenate(
        inputs=(IMAGE,), output=tensor("y", IMAGE.shape, scale=2), axis=0
    ),
    "at least one cell": layers.MaxPool(
        inputs=(IMAGE,),
        output=tensor("y", (1, 5, 4, 2)),
        window=Window(padding=Sides(top=1)),
        activation=INT8,
    ),
    "1/256": layers.Softmax(inputs=(IMAGE,), output=IMAGE),
    "1/128": layers.Tanh(inputs=(IMAGE,), output=IMAGE),
    "attributes suit": layers.Transpose(inputs=(IMAGE,), output=IMAGE, axes=(0, 1, 1, 3)),
    "can be multiplied": layers.BatchMatMul(inputs=(IMAGE, IMAGE), output=IMAGE),
    "one value for each place": layers.Mean(inputs=(IMAGE,), output=IMAGE, axes=(1,)),
}


@pytest.mark.parametrize("rule", BROKEN)
def test_a_refusal_names_the_rule(rule):
    with pytest.raises(Unsupported, match=f"{rule}.* Found "):
        BROKEN[rule].checked()
