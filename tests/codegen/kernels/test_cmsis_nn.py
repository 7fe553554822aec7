"""`--kernels cmsis-nn`: the calls that are emitted, and their results with a real build of the library.

For the latter, CMSIS_NN_INCLUDE names the library's Include folder, and CMSIS_NN_M55, CMSIS_NN_M4 and
CMSIS_NN_M0 name its archives.
"""

import numpy as np
import pytest
from cmsis_nn_builds import library

import tvm_cmsis_ext
from tvm_cmsis_ext.errors import TargetError
from tvm_cmsis_ext.testing import Network, assert_matches_tflm, assert_outputs

CORES = ["m55", "m4", "m0"]


def conv(shape, filters=6, **options):
    return lambda net: net.conv(net.input(shape), filters, **options)


def depthwise(shape, **options):
    return lambda net: net.depthwise(net.input(shape), **options)


def dense(**options):
    return lambda net: net.dense(net.input((2, 21)), 7, **options)


def pool(name):
    return lambda net: net.pool(name, net.input((2, 7, 6, 5)), 3, 2, "SAME", "RELU")


def binary(name, second=(1, 3, 5, 7)):
    return lambda net: net.binary(name, net.input((1, 3, 5, 7)), net.input(second), "RELU")


def softmax(net):
    return net.softmax(net.input((3, 11)), beta=0.7)


def pad(net):
    return net.pad(net.input((3, 4, 5)), [(1, 0), (0, 2), (1, 1)])


IMAGE, ROW = (1, 6, 7, 5), (1, 1, 23, 3)

# name: type, layer, core, the function that is called (None for our own kernel), a word of the note
CASES = {
    "conv": ("int8", conv(IMAGE, kernel=3), "m4", "arm_convolve_wrapper_s8", ""),
    "pointwise": ("int8", conv(IMAGE), "m55", "arm_convolve_wrapper_s8", ""),
    "1xn": ("int8", conv((1, 1, 9, 4), kernel=(1, 4)), "m55", "arm_convolve_wrapper_s8", ""),
    "1xn_strided_dsp": ("int8", conv(ROW, kernel=(1, 7), stride=4), "m4", "arm_convolve_wrapper_s8", ""),
    "1xn_strided": ("int8", conv(ROW, kernel=(1, 7), stride=4), "m55", "arm_convolve_s8", "1xN"),
    "grouped": ("int8", conv((1, 4, 4, 6), groups=2), "m4", "arm_convolve_s8", "grouped"),
    "one_channel": ("int8", conv((1, 6, 7, 1), 8, kernel=3), "m4", "arm_depthwise_conv_wrapper_s8", ""),
    "depthwise": ("int8", depthwise(IMAGE, multiplier=2), "m55", "arm_depthwise_conv_wrapper_s8", ""),
    "depthwise_tall_padding": (
        "int8",
        depthwise(IMAGE, kernel=1, padding=(3, 0, 0, 0)),
        "m4",
        "arm_depthwise_conv_s8",
        "overruns",
    ),
    "depthwise_wide_padding": (
        "int8",
        depthwise(IMAGE, padding=(0, 0, 0, 2)),
        "m4",
        "arm_depthwise_conv_s8",
        "middle",
    ),
    "pointwise_padded": ("int8", conv(IMAGE, padding=(0, 0, 1, 1)), "m4", "arm_convolve_s8", "ignores"),
    "dense": ("int8", dense(weight_zero_point=9), "m55", "arm_fully_connected_s8", ""),
    "dense_per_channel": ("int8", dense(per_channel=True), "m55", "arm_fully_connected_per_channel_s8", ""),
    "max_pool": ("int8", pool("MAX_POOL_2D"), "m4", "arm_max_pool_s8", ""),
    "average_pool": ("int8", pool("AVERAGE_POOL_2D"), "m4", "arm_avgpool_s8", ""),
    "add": ("int8", binary("ADD"), "m4", "arm_elementwise_add_s8", ""),
    "multiply": ("int8", binary("MUL"), "m4", "arm_elementwise_mul_s8", ""),
    "broadcast": ("int8", binary("ADD", (7,)), "m4", None, "broadcast"),
    "subtract": ("int8", binary("SUB"), "m4", None, "Subtract"),
    "softmax": ("int8", softmax, "m4", "arm_softmax_s8", ""),
    "pad": ("int8", pad, "m4", "arm_pad_s8", ""),
    "conv_s16": ("int16", conv(IMAGE, kernel=3), "m4", "arm_convolve_wrapper_s16", ""),
    "conv_s16_narrow": ("int16", conv(IMAGE, bias="int32"), "m55", "arm_convolve_wrapper_s16", ""),
    "long_s16_odd_channels": ("int16", conv((1, 1, 2, 515), 1), "m4", None, "odd last channel"),
    "long_s16_odd_pixels": ("int16", conv((1, 1, 1, 1200), 2), "m0", None, "32 bits"),
    "grouped_s16": ("int16", conv((1, 4, 4, 6), groups=2), "m4", None, "grouped"),
    "depthwise_s16": ("int16", depthwise(IMAGE), "m55", "arm_depthwise_conv_wrapper_s16", ""),
    "dense_s16": ("int16", dense(), "m4", "arm_fully_connected_s16", ""),
    "dense_s16_per_channel": (
        "int16",
        dense(per_channel=True),
        "m4",
        "arm_convolve_wrapper_s16",
        "one scale",
    ),
    "max_pool_s16": ("int16", pool("MAX_POOL_2D"), "m4", "arm_max_pool_s16", ""),
    "average_pool_s16": ("int16", pool("AVERAGE_POOL_2D"), "m4", "arm_avgpool_s16", ""),
    "add_s16": ("int16", binary("ADD"), "m4", "arm_elementwise_add_s16", ""),
    "multiply_s16": ("int16", binary("MUL"), "m4", "arm_elementwise_mul_s16", ""),
    "softmax_s16": ("int16", softmax, "m4", "arm_softmax_s16", ""),
    "softmax_s16_of_one": ("int16", lambda net: net.softmax(net.input((3, 1))), "m4", None, "overflows"),
    "pad_s16": ("int16", pad, "m4", None, "int8"),
}


def compiled(dtype, layer, core):
    net = Network(seed=1, dtype=dtype)
    return tvm_cmsis_ext.compile(net.module(layer(net)), f"cortex-{core}", kernels="cmsis-nn")


@pytest.mark.parametrize("name", CASES)
def test_a_layer_goes_to_the_right_function_and_the_report_says_why(name):
    dtype, layer, core, function, word = CASES[name]
    program = compiled(dtype, layer, core)
    (kernel,) = (entry.kernel for entry in program.schedule)
    if function:
        assert kernel.name == function
        assert f"{function}(\n" in program.files["model.c"]
    else:
        assert "arm_nnfunctions.h" not in program.files["model.c"]
    assert word in kernel.note if word else not kernel.note


@pytest.mark.parametrize("core, size", [("m55", 4 * 48), ("m4", 2 * 2 * 48), ("m0", 2 * 2 * 48)])
def test_init_checks_the_scratch_against_the_librarys_size_function(core, size):
    program = compiled("int8", conv(IMAGE, kernel=3), core)
    init = program.files["model.c"].split("int model_init")[1].split("}")[0]
    assert program.schedule[0].kernel.scratch_bytes == size
    assert "arm_convolve_wrapper_s8_get_buffer_size(" in init
    assert f"<= {size})" in init


STAND_IN = """
#include <stdint.h>
typedef struct { int32_t n, h, w, c; } cmsis_nn_dims;
typedef struct { int32_t w, h; } cmsis_nn_tile;
typedef struct { void *buf; int32_t size; } cmsis_nn_context;
typedef struct { int32_t min, max; } cmsis_nn_activation;
typedef struct { cmsis_nn_tile stride, padding; cmsis_nn_activation activation; } cmsis_nn_pool_params;
#define arm_avgpool_s8_get_buffer_size(...) %d
#define arm_avgpool_s8(...) %d
"""


@pytest.mark.parametrize("size, status, failure", [(1, 0, "init"), (0, -1, "run")])
def test_a_failure_of_the_library_reaches_the_caller(tmp_path, size, status, failure):
    (tmp_path / "arm_nnfunctions.h").write_text(STAND_IN % (size, status))
    (tmp_path / "empty.a").write_bytes(b"!<arch>\n")
    toolchain = tvm_cmsis_ext.Toolchain(includes=(tmp_path,), libraries=(tmp_path / "empty.a",))
    net = Network(seed=1)
    with pytest.raises(TargetError, match=f"{failure} function"):
        tvm_cmsis_ext.run(
            net.module(pool("AVERAGE_POOL_2D")(net)), "host", kernels="cmsis-nn", toolchain=toolchain
        )


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("core", CORES)
def test_every_case_matches_tflm(core, dtype):
    options, net = library(core), Network(seed=2, dtype=dtype)
    # TFLM has no grouped int16 convolution to compare with.
    outputs = [
        layer(net) for name, (kind, layer, *_) in CASES.items() if kind == dtype and name != "grouped_s16"
    ]
    assert_matches_tflm(net.build(*outputs), **options)


def awkward_layer(net, rng):
    """A window layer of the shapes on which the library's special paths turn."""
    kernel = [(1, 1), (3, 3), (3, 3), (1, 2), (1, 3), (1, 5), (2, 3), (5, 1)][rng.integers(8)]
    stride, dilation = rng.choice([1, 1, 1, 2, 3, 4], 2).tolist(), rng.choice([1, 1, 1, 1, 2], 2).tolist()
    padding = "SAME" if rng.random() < 0.4 else (rng.integers(0, 4, 4) * (rng.random(4) < 0.5)).tolist()
    least = [1 if padding == "SAME" else (k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    height, width = np.add(least, rng.choice([0, 0, 1, 2, 7], 2)).tolist()
    channels = int(rng.choice([1, 2, 3, 4, 8, 17, 130], p=[0.16] * 6 + [0.04]))
    x = net.input((int(rng.choice([1, 1, 2])), height, width, channels))
    options = {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": padding}
    options["activation"] = ["NONE", "RELU"][rng.integers(2)]
    kind = rng.integers(6)
    if kind < 3:
        groups = 2 if kind == 2 and channels % 2 == 0 and x.dtype == "int8" else 1
        return net.conv(x, groups * int(rng.choice([1, 3, 4, 9])), groups=groups, **options)
    if kind < 5:
        return net.depthwise(x, int(rng.choice([1, 1, 1, 3, 4])), **options)
    return net.pool(["MAX_POOL_2D", "AVERAGE_POOL_2D"][rng.integers(2)], x, kernel, stride, "SAME")


def awkward_model(seed, dtype, layers=25):
    net, rng = Network(seed=seed, dtype=dtype), np.random.default_rng(seed)
    return net.build(*(awkward_layer(net, rng) for _ in range(layers)))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("core", CORES)
def test_awkward_layers_match_tflm(core, dtype):
    options = library(core)
    assert_matches_tflm(awkward_model(CORES.index(core), dtype), count=2, **options)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("name", ["mlperf_kws", "edge_conv_1xn_stride_4", "edge_dense_long_extreme"])
def test_shared_models_are_bit_exact(shared_model, name, core):
    options, model = library(core), shared_model(name)
    assert_outputs(
        model.path, [each[:2] for each in model.inputs], [each[:2] for each in model.outputs], **options
    )
