"""Forms that are one condition short of a rewrite into int8 NHWC. TVM says what each computes."""

import numpy as np
import pytest

relay = pytest.importorskip("tvm.relay")
m = pytest.importorskip("relay_models")
normal_form = pytest.importorskip("tvm_cmsis_ext.relay.normal_form")

pytestmark = pytest.mark.relay
SIZE = 4  # of every axis but the batch, so that a mistaken one still fits
RAMP = np.linspace(1, 2, SIZE, dtype=np.float32)


def real(codes, scale=0.02, point=3, axis=1):
    codes = m.const(codes, codes.dtype.name) if isinstance(codes, np.ndarray) else codes
    return relay.qnn.dequantize(codes, m.const(scale), m.const(point, "int32"), axis)


def rounded(values, scale=0.03, point=-5, dtype="int8"):
    return relay.qnn.quantize(values, *m.ends((scale, point)), out_dtype=dtype)


def image(name="x", dtype="int8"):
    return m.image((1, SIZE, SIZE, SIZE), dtype, name)


def products():
    x, codes = real(image()), m.codes((SIZE, SIZE, 1, 1))
    sums, bias = relay.nn.conv2d(x, real(codes, 0.002, 0)), m.codes(SIZE).astype(np.int32)
    vectors = real(m.image((SIZE, SIZE), name="vectors"))
    dense = relay.nn.dense(vectors, real(codes[..., 0, 0], 0.002, 0))
    coarse = relay.nn.conv2d(real(image("y"), 1, 0), real(np.int8(np.eye(SIZE))[..., None, None], 1, 0))
    return [
        rounded(relay.clip(sums, -0.3, 0.6)),
        rounded(relay.nn.conv2d(x, real(codes, 0.002, 100))),
        rounded(relay.nn.conv2d(x, real(codes, RAMP / 500, 0, axis=1))),
        rounded(
            relay.nn.conv2d(
                x,
                real(codes.reshape(1, 1, SIZE, SIZE), RAMP / 500, 0, 3),
                data_layout="NHWC",
                kernel_layout="HWIO",
            )
        ),
        rounded(relay.nn.relu(relay.nn.conv2d(x, m.const(codes / 500)))),
        rounded(relay.nn.conv2d(relay.abs(x), real(codes, 0.002, 0))),
        rounded(relay.nn.bias_add(sums, real(bias, 0.004, 0, 0), axis=2)),
        rounded(relay.nn.bias_add(sums, m.const(RAMP))),
        rounded(relay.add(sums, real(bias, 0.004, 0, 0))),
        rounded(relay.add(dense, real(bias[:, None], 0.004, 0, 0))),
        rounded(relay.nn.bias_add(sums, real(bias, 4e3, 0, 0)), 5e3),
        rounded(relay.nn.bias_add(relay.clip(coarse, -1, 1) * m.const(1), real(bias, 0.004, 0, 0))),
        rounded(relay.nn.bias_add(coarse, real(bias, 0.004, 0, 0)), 0.1, 0, "int8"),
    ]


def weights():
    x, codes = real(image()), m.codes((SIZE, SIZE, 1, 1))
    return [
        rounded(relay.nn.conv2d(x, relay.transpose(real(codes, 0.002, 0), (1, 0, 2, 3)))),
        rounded(relay.nn.conv2d(x, real(m.image(codes.shape, name="given"), 0.002, 0))),
        rounded(relay.nn.conv2d(x, real(codes, -0.002, 0))),
        rounded(relay.multiply(x, real(codes[..., 0], RAMP / 100, 0, 0))),
    ]


def others():
    codes = image()
    x, y = real(codes), real(image("y"), 0.01, -40)
    return [
        rounded(x + y, 0.03, 100, "uint8"),
        rounded(x + real(codes, RAMP / 100, 0)),
        rounded(x + relay.abs(y)),
        rounded(x + real(relay.cast(codes, "int32") * m.const(200, "int32"), 1e-4)),
        rounded(relay.nn.global_avg_pool2d(x, layout="NHWC")),
        rounded(relay.nn.avg_pool2d(x, 2)),
        rounded(relay.nn.avg_pool2d(y, 3, padding=1, count_include_pad=True), 0.01, -40),
        rounded(relay.sigmoid(x), 0.02, 3),
        rounded(relay.nn.max_pool2d(real(codes, -0.02), 2)),
        rounded(relay.nn.max_pool2d(real(relay.cast(codes, "int32") * m.const(200, "int32"), 1e-4), 2)),
    ]


def layouts():
    x = relay.nn.max_pool2d(image(), 1)
    wide = relay.cast(x, "int32")
    return [
        relay.nn.max_pool2d(x, 2, layout="NHWC"),
        relay.nn.global_max_pool2d(x),
        relay.nn.adaptive_max_pool2d(x, (2, 2)),
        relay.image.resize2d(x, (5, 6), method="nearest_neighbor"),
        relay.max(x, 1),
        relay.abs(relay.expand_dims(x, 0)),
        relay.sum(wide, keepdims=True),
        relay.reverse(x, 1),
        relay.split(x, 2, 1)[1],
        relay.concatenate([x, image("y")], 2),
        relay.qnn.add(
            x, x, m.const(RAMP / 50), m.const(0, "int32"), *m.ends((0.02, 0)), *m.ends((0.06, 0)), 1
        ),
    ]


def signs():
    x = relay.nn.max_pool2d(rounded(real(image()), 0.02, 130, "uint8"), 1)
    wide, signed = relay.cast(x, "int32"), relay.cast(image("y"), "int32")
    sums = relay.qnn.requantize(wide, *m.ends((0.02, 0)), *m.ends((0.01, 0)), out_dtype="int32")
    ends = [relay.Tuple(each) for each in zip(m.ends((0.02, 130)), m.ends((0.01, 20)), strict=True)]
    casts = [
        relay.clip(sums, 0, 400),
        relay.clip(wide, 9, 200),
        relay.abs(wide),
        relay.nn.avg_pool2d(wide, 3, padding=1, count_include_pad=True),
        relay.nn.avg_pool2d(relay.abs(signed), 2),
        relay.nn.avg_pool2d(signed, 1),
        relay.nn.avg_pool2d(relay.cast(x, "float32"), 2),
        relay.nn.avg_pool2d(relay.add(wide, wide), 1),
        relay.nn.max_pool2d(wide, 2),
        relay.abs(sums),
    ]
    return [
        *(relay.cast(each, "uint8") for each in casts),
        relay.cast(relay.clip(sums, 0, 255), "int16"),
        relay.qnn.concatenate([x, x], *ends, *m.ends((0.02, 100)), 1),
        relay.bitwise_not(x),
    ]


@pytest.mark.parametrize("forms", [products, weights, others, layouts, signs])
def test_near_misses_stay_within_a_step(forms):
    inputs = m.inputs_for(m.module(*forms()))
    before, after = m.module(*forms()), normal_form.normalize(m.module(*forms()))
    pairs = zip(m.evaluated(after, inputs), m.evaluated(before, inputs), strict=True)
    for number, (found, expected) in enumerate(pairs):
        np.testing.assert_allclose(found, expected, 0, 1, err_msg=f"output {number}", strict=True)


def test_fractional_bounds_of_unsigned_codes_are_cut_as_tvm_cuts_them():
    def module():
        return m.module(relay.clip(relay.nn.max_pool2d(image(dtype="uint8"), 1), 60.5, 100.5))

    inputs = m.inputs_for(module())
    after = normal_form.normalize(module())
    np.testing.assert_array_equal(m.evaluated(after, inputs), m.evaluated(module(), inputs))
