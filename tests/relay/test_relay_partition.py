"""What the Relay partitioner offloads, what it leaves to TVM and why, and the values of both."""

import numpy as np
import pytest

relay = pytest.importorskip("tvm.relay", reason="needs the Relay environment")

import relay_models as m  # noqa: E402
import tvm  # noqa: E402

import tvm_cmsis_ext  # noqa: E402
from tvm_cmsis_ext import relay as cmsisnn  # noqa: E402
from tvm_cmsis_ext.layers import Fallback, Quantization  # noqa: E402
from tvm_cmsis_ext.testing import assert_offloaded, assert_outputs, get_padding  # noqa: E402

ADD, MUL = relay.qnn.add, relay.qnn.mul


def x16(shape=(1, 7, 6, 4)):
    return m.image(shape, "int16")


def squared(operator):
    x = m.image()
    return m.binary(operator, x, x)


def depthwise(x, multiplier, **options):
    return m.conv(x, (4, 3, 3, multiplier), "HWOI", groups=4, channels=4 * multiplier, **options)


# name: the composites that it becomes, and the layer
OFFLOADED = {
    "hwio": ("qnn_conv2d", lambda: m.conv(m.image((2, 7, 6, 4)), strides=(2, 1), padding=(1, 0, 1, 1))),
    "hwoi": ("qnn_conv2d", lambda: m.conv(m.image((2, 7, 6, 4)), layout="HWOI", strides=(2, 1))),
    "no_bias_with_clip": ("qnn_conv2d", lambda: relay.clip(m.conv(m.image(), bias=False), 4, 30)),
    "one_filter": ("qnn_conv2d", lambda: m.conv(m.image(), (1, 3, 2, 4), dilation=(2, 3))),
    "one_channel": ("qnn_conv2d", lambda: m.conv(m.image((1, 7, 6, 1)), (8, 3, 3, 1))),
    "depthwise": ("qnn_conv2d", lambda: depthwise(m.image(), 1, bias=False)),
    "depth_multiplier": ("qnn_conv2d", lambda: depthwise(m.image(), 3, padding=1)),
    "fused_pad": ("qnn_conv2d", lambda: m.conv(m.pad(m.image()), padding=(0, 1, 2, 0))),
    "pad_of_another_value": ("pad qnn_conv2d", lambda: m.conv(m.pad(m.image(), value=90))),
    "pad_of_channels": (
        "pad qnn_conv2d",
        lambda: m.conv(m.pad(m.image((1, 7, 6, 3)), ((0, 0), (1, 1), (0, 0), (1, 0)))),
    ),
    "conv_int16": ("qnn_conv2d", lambda: m.conv(x16(), dtype="int16")),
    "depthwise_int16": ("qnn_conv2d", lambda: depthwise(x16(), 1, dtype="int16")),
    "dense": ("qnn_fully_connected", lambda: m.dense(m.image((3, 24)), weight_zero=5)),
    "dense_int16": ("qnn_fully_connected", lambda: m.dense(x16((1, 24)), dtype="int16", bias=False)),
    "reshape": ("qnn_fully_connected reshape", lambda: m.dense(relay.reshape(m.image(), (7, 24)))),
    "max_pool": ("qnn_max_pool2d", lambda: relay.clip(m.max_pool(m.image((2, 7, 6, 4)), padding=1), 0, 99)),
    "max_pool_ceil": ("qnn_max_pool2d", lambda: m.max_pool(x16(), ceil_mode=True)),
    "pad_then_pool": ("pad qnn_max_pool2d", lambda: m.max_pool(m.pad(m.image()))),
    "average_pool": ("qnn_avg_pool2d", lambda: m.average_pool(m.image(), padding=(0, 1, 2, 1))),
    "average_pool_ceil": ("qnn_avg_pool2d", lambda: m.average_pool(x16(), "int16", ceil_mode=True)),
    "add": ("qnn_add", lambda: relay.clip(m.binary(ADD, m.image(), m.image()), 4, 127)),
    "add_int16": ("qnn_add", lambda: m.binary(ADD, x16(), x16(), "int16")),
    "add_broadcast": ("qnn_add", lambda: m.binary(ADD, m.image((1, 7, 1, 4)), m.image((6, 1)))),
    "add_scalar": ("qnn_add", lambda: m.binary(ADD, m.const(77, "int8"), m.image())),
    "add_same": ("qnn_add", lambda: squared(ADD)),
    "mul_scalar": ("qnn_mul", lambda: m.binary(MUL, m.image(), m.const(-50, "int8"))),
    "mul_constant": ("qnn_mul", lambda: m.binary(MUL, m.const(m.codes(4), "int8"), m.image())),
    "mul_same": ("qnn_mul", lambda: squared(MUL)),
    "softmax": ("qnn_softmax", lambda: m.softmax(m.image())),
    "slice": ("strided_slice", lambda: relay.strided_slice(m.image(), [-1, 1], [0, 99], [-2, 2], [1, 2])),
    "transpose": ("transpose", lambda: relay.transpose(m.image())),
    "concatenate": (
        "qnn_concatenate",
        lambda: relay.qnn.concatenate(
            (m.image(), m.image()), *zip(m.ends(m.INPUT), m.ends(m.INPUT), strict=True), *m.ends(m.INPUT), -2
        ),
    ),
}


def mismatched_bias():
    scale, zero_point = m.ends(m.INPUT)
    weights = m.const(m.codes((1, 1, 4, 7)), "int8")
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    sums = relay.qnn.conv2d(
        m.image(), weights, zero_point, m.const(0, "int32"), scale, scale, (1, 1), 7, **layouts
    )
    return m.requantized(sums, 7, 0.05, "int8", bias=True, axis=1)


# name: what the reason names, and the layer
LEFT = {
    "nchw": ("Found NCHW", lambda: m.conv(m.image((1, 4, 7, 6)), layout="OIHW", data_layout="NCHW")),
    "uint8": ("uint8", lambda: m.dense(m.image((1, 24), "uint8"), dtype="uint8")),
    "weight_zero_point": ("zero point 7", lambda: m.conv(m.image(), weight_zero=7)),
    "computed_weights": ("run time", lambda: m.conv(m.image(), weights=m.image((3, 2, 4, 5), name="w"))),
    "bias_along_height": ("axis 1", mismatched_bias),
    "pool_nchw": ("Found NCHW", lambda: m.max_pool(m.image(), layout="NCHW")),
    "pool_float": ("float32", lambda: m.max_pool(m.image(dtype="float32"))),
    "pool_of_cast_floats": ("float32", lambda: m.average_pool(m.image(dtype="float32"))),
    "count_include_pad": (
        "count_include",
        lambda: m.average_pool(m.image(), padding=1, count_include_pad=True),
    ),
    "ceil_mode": ("ceil_mode", lambda: m.max_pool(m.image(), pool_size=1, strides=3, ceil_mode=True)),
    "int16_zero_point": ("zero point -3", lambda: m.binary(ADD, x16(), x16())),
    "two_constants": ("two constants", lambda: m.binary(ADD, m.const([3], "int8"), m.const([90], "int8"))),
    "softmax_scale": ("scale 0.01", lambda: m.softmax(m.image(), output=(0.01, -128))),
    "softmax_axis": ("axis 1", lambda: m.softmax(m.image(), axis=1)),
    "reflecting_pad": ("reflect", lambda: m.pad(m.image(), pad_mode="reflect")),
}
BEYOND_TVM = ("hwoi", "ceil_mode")  # it has no loops for the first, and no defined value for the second


@pytest.mark.parametrize("name", OFFLOADED)
def test_a_supported_layer_becomes_its_composite(name):
    expected, layer = OFFLOADED[name]
    mod = cmsisnn.partition_for_cmsisnn(m.module(layer()))
    assert m.composites(mod) == [f"cmsis-nn.{each}" for each in expected.split()]
    assert [str(f.attrs["Compiler"]) for f in mod.functions.values() if "Compiler" in f.attrs] == ["cmsis-nn"]


@pytest.mark.parametrize("name", LEFT)
def test_an_unsupported_layer_stays_in_tvm_with_its_reason(name):
    found, layer = LEFT[name]
    mod = cmsisnn.partition_for_cmsisnn(m.module(layer()))
    assert len(mod.functions) == 1
    assert any(found in layer.reason for layer in cmsisnn.lower(mod).layers)


@pytest.mark.parametrize("cases", [OFFLOADED, LEFT], ids=["offloaded", "left"])
def test_values_are_tvms_own_to_within_its_rounding(cases):
    mod = m.module(*(layer() for name, (_, layer) in cases.items() if name not in BEYOND_TVM))
    for index, parameter in enumerate(mod["main"].params):  # TVM's executor finds inputs by name
        renamed = relay.var(f"x{index}", parameter.checked_type)
        mod = m.module(relay.bind(mod["main"].body, {parameter: renamed}))
    inputs = m.inputs_for(mod)
    assert_outputs(mod, inputs, m.evaluated(mod, inputs), tolerance=1)


@pytest.mark.parametrize("layout", ["OHWI", "OIHW", "HWOI", "IHWO"])
def test_the_kernel_layout_changes_nothing(layout):
    (plain,), (other,) = (
        cmsisnn.lower(m.module(m.conv(m.image(), layout=each))).layers for each in ("HWIO", layout)
    )
    np.testing.assert_array_equal(other.weights, plain.weights)


def test_padding_on_four_sides_is_read_as_plain_integers():
    padding = get_padding((7, 6), (3, 2), (1, 1), (1, 1), "SAME")
    (layer,) = cmsisnn.lower(m.module(m.conv(m.pad(m.image()), padding=padding[:4]))).layers
    assert layer.window.padding == (2, 3, 3, 1)
    assert {type(side) for side in layer.window.padding} == {int}


def test_the_scale_of_the_sums_decides_where_it_disagrees_with_the_weights():
    call = m.dense(m.image((1, 24)))
    doubled = relay.Call(call.op, [call.args[0], m.const(0.002), *call.args[2:]], call.attrs)
    (plain,), (other,) = (cmsisnn.lower(m.module(each)).layers for each in (call, doubled))
    assert other.rescale.shifts == plain.rescale.shifts + 1


def test_an_old_script_needs_only_another_import():
    weights = m.image((3, 2, 4, 5), name="w")
    mod = m.module(m.conv(m.image(), weights=weights))
    before = mod.astext()
    params = {"w": tvm.nd.array(m.codes((3, 2, 4, 5)))}
    partitioned = cmsisnn.partition_for_cmsisnn(mod, params, mod_name="kws", mcpu="cortex-m55")
    assert cmsisnn.enabled()
    assert mod.astext() == before
    assert sorted(name.name_hint for name in partitioned.functions) == ["main", "tvmgen_kws_cmsis_nn_main_0"]
    assert tvm.ir.structural_equal(tvm_cmsis_ext.partition_for_cmsisnn(partitioned), partitioned)
    registered = relay.op.contrib.get_pattern_table("cmsis-nn")
    assert [entry[0] for entry in registered] == [entry[0] for entry in cmsisnn.pattern_table()]


def test_a_result_that_is_also_an_output_is_not_fused_away():
    y = m.conv(m.image())
    assert_offloaded(m.module(y, relay.clip(y, 0, 9)), ["Conv2D", "Clamp"])


def test_inputs_and_outputs_get_their_quantization_from_the_layers():
    graph = cmsisnn.lower(m.module(m.max_pool(m.conv(relay.reshape(m.image((168,)), (1, 7, 6, 4))))))
    assert graph.input_labels == ("x",)
    assert graph.inputs[0].quantization == Quantization(float(np.float32(0.05)), -3)
    assert graph.outputs[0].quantization == Quantization(float(np.float32(0.9)), 4)


def calling_function_of(compiler):
    return relay.fromtext(f"""
        #[version = "0.0.5"]
        def @region(%x: Tensor[(4, 6), int8], Compiler="{compiler}", Primitive=1) -> Tensor[(6, 4), int8] {{
            transpose(%x, axes=[1, 0])
        }}
        def @main(%x: Tensor[(4, 6), int8]) {{ @region(%x) }}
    """)


def test_a_function_for_another_compiler_is_left_alone():
    assert m.composites(cmsisnn.partition_for_cmsisnn(calling_function_of("other"))) == []


def test_an_offloaded_function_without_composites_falls_back():
    (layer,) = cmsisnn.lower(calling_function_of("cmsis-nn")).layers
    assert isinstance(layer, Fallback)


def test_codes_of_different_scales_can_be_moved_together():
    y = m.conv(m.image())
    assert_offloaded(m.module(relay.concatenate([y, m.softmax(y)], 3)), ["Conv2D", "Softmax", "Concatenate"])
