"""Each rewrite where it applies, and where one condition that makes it exact is missing.

`Sketch.rewritten` asserts that the outputs stay, so a case fails if its condition is dropped from the pass.
"""

from dataclasses import replace

import numpy as np
import pytest
from sketches import ANY_CODE, CODES, Sketch, kinds_of, seen

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.layers import Interval, Quantization, Rescale, Tensor
from tvm_cmsis_ext.layers.formula import Bounds
from tvm_cmsis_ext.layers.signal import Energy
from tvm_cmsis_ext.passes import interface, optimize
from tvm_cmsis_ext.passes.detection import detect_from_codes
from tvm_cmsis_ext.passes.feedback import Feedback
from tvm_cmsis_ext.passes.packed import unpack_states

NONE, S = (0, 0), np.s_
RAMP = np.arange(-128, 128)


def cases(dtype="int8", **named):
    """Each is (a function from a sketch to its outputs, the kinds of layers that the passes leave)."""

    @pytest.mark.parametrize("name", named)
    def test(name):
        build, kinds = named[name]
        outputs = build(sketch := Sketch(dtype))
        assert kinds_of(sketch.rewritten(*outputs if isinstance(outputs, list) else [outputs])) == kinds

    return test


def repeated(g, first, second, **differences):
    """Two layers of one input, which are subtracted so that neither is an output."""
    x = g.input(2, 5)
    left, right = first(x), second(x)
    g.layers[-1] = replace(g.layers[-1], **differences)
    return g.binary(left, right, layers.Subtract)


def same_dense(g, **differences):
    fields = {"weights": g.weights(4, 5), "bias": np.zeros(4, np.int32)}
    return repeated(g, *[lambda x: g.dense(x, **fields)] * 2, **differences)


def with_constants(g, *constants):
    return repeated(g, *(lambda x, each=each: g.binary(x, each) for each in constants))


def cell():
    """A loop's body that reads a row and sums it into its state."""
    body = Sketch()
    row, total = body.input(4), body.state(4)
    return body, [body.assign(total, body.binary(total, row))]


def two_loops(g):
    (body, outputs), x, first = cell(), g.input(3, 4), g.input(4)
    one, other = (g.loop(body, outputs, [x], [first]) for _ in range(2))
    return g.join(seen(one[0], 12), one[1], seen(other[0], 12), other[1])


test_repeats = cases(
    the_same=(same_dense, "FullyConnected"),
    other_weights=(
        lambda g: same_dense(g, weights=g.weights(4, 5)),
        "FullyConnected FullyConnected Subtract",
    ),
    other_scale=(
        lambda g: same_dense(g, rescale=Rescale.of(0.001)),
        "FullyConnected FullyConnected Subtract",
    ),
    equal_constants=(lambda g: with_constants(g, *(g.constant(5, values=RAMP) for _ in "ab")), "Add"),
    other_constants=(lambda g: with_constants(g, g.constant(5), g.constant(5)), "Add Add Subtract"),
    a_constant_of_another_scale=(
        lambda g: with_constants(g, c := g.constant(5), replace(c, quantization=Quantization(0.1, 0))),
        "Add Add Subtract",
    ),
    another_kind=(
        lambda g: repeated(
            g, lambda x: g.binary(x, g.input(2, 5)), lambda x: g.binary(x, g.inputs[1], layers.Subtract)
        ),
        "Add Subtract Subtract",
    ),
    other_inputs=(lambda g: g.join(g.clamp(g.input(4)), g.clamp(g.input(4))), "Lookup Lookup Concatenate"),
    both_outputs=(lambda g: [g.clamp(x := g.input(4)), g.clamp(x)], "Lookup Lookup"),
    several_outputs=(two_loops, "Loop Loop Concatenate"),
)


def test_zeros_of_unlike_sign_are_no_repeat():
    g = Sketch("float32")
    x = g.input(2)
    g.rewritten(g.join(g.pad(x, (1, 0), value=0.0), g.pad(x, (1, 0), value=-0.0)))


def padded(g, *widths, shape=(1, 5, 5, 4), **options):
    return g.pad(g.input(*shape), *widths or (NONE, (1, 0), (0, 1), NONE), **options)


test_pads = cases(
    into_a_convolution=(lambda g: g.conv(padded(g), kernel=3), "Conv2D"),
    of_another_value=(lambda g: g.conv(padded(g, value=0), kernel=3), "Pad Conv2D"),
    of_channels=(lambda g: g.conv(padded(g, NONE, (1, 1), NONE, (0, 4))), "Pad Conv2D"),
    of_images=(lambda g: g.conv(padded(g, (1, 0), (1, 1), NONE, NONE)), "Pad Conv2D"),
    of_a_sequence=(
        lambda g: g.conv(seen(padded(g, (2, 0), NONE, shape=(5, 4)), 1, 1, 7, 4), kernel=(1, 3)),
        "Conv2D",
    ),
    in_another_view=(lambda g: g.conv(seen(padded(g, NONE, (1, 0), NONE, NONE), 1, 5, 6, 4)), "Pad Conv2D"),
    into_a_pool=(lambda g: g.pool(padded(g, value=-128)), "MaxPool"),
    that_could_win=(lambda g: g.pool(padded(g, value=0)), "Pad MaxPool"),
    that_fills_a_window=(lambda g: g.pool(padded(g, NONE, (2, 0), NONE, NONE, value=-128)), "Pad MaxPool"),
    that_a_dilated_window_meets_alone=(
        lambda g: g.pool(padded(g, NONE, (1, 1), NONE, NONE, shape=(1, 1, 5, 4), value=-128), dilation=2),
        "Pad MaxPool",
    ),
    into_an_average=(lambda g: g.pool(padded(g, value=-128), kind=layers.AveragePool), "Pad AveragePool"),
)


def after_dense(g, table):
    return g.lookup(g.dense(g.input(64, 4)), table)


test_tables_and_clamps = cases(
    two_tables=(lambda g: g.lookup(g.lookup(g.input(64))), "Lookup"),
    a_table_that_is_read_twice=(lambda g: [x := g.lookup(g.input(64)), g.lookup(x)], "Lookup Lookup"),
    a_clamp=(lambda g: after_dense(g, RAMP.clip(-5, 9).astype(np.int8)), "FullyConnected"),
    two_clamps=(
        lambda g: g.clamp(g.dense(g.input(64, 4), activation=Interval(0, 127)), -20, 9),
        "FullyConnected",
    ),
    nearly_a_clamp=(
        lambda g: after_dense(g, (RAMP.clip(-6, 8) & ~1).astype(np.int8)),
        "FullyConnected Lookup",
    ),
    a_clamp_to_another_type=(
        lambda g: after_dense(g, RAMP.clip(-5, 9).astype(np.int16)),
        "FullyConnected Lookup",
    ),
    a_clamp_of_a_wide_table=(
        lambda g: g.clamp(g.lookup(g.input(64), RAMP.astype(np.int16) * 9)),
        "Lookup Clamp",
    ),
    a_reshaped_constant=(
        lambda g: g.binary(g.input(2, 2), g.add(layers.Reshape, [g.constant(4)], (2, 2))),
        "Add",
    ),
    a_clamp_after_a_move=(lambda g: g.clamp(g.transpose(g.input(3, 4), 1, 0)), "Transpose Lookup"),
    a_clamp_of_nothing=(lambda g: g.dense(g.clamp(g.input(3, 4), *ANY_CODE)), "FullyConnected"),
    one_constant=(lambda g: g.binary(g.input(3, 4), g.constant(4, values=5)), "Lookup"),
    several_constants=(lambda g: g.binary(g.input(3, 4), g.constant(4)), "Add"),
    two_tensors=(lambda g: g.binary(g.input(3, 4), g.input(3, 4)), "Add"),
    a_tensor_that_is_broadcast=(lambda g: g.binary(g.input(1, 4), g.constant(3, 1, values=5)), "Add"),
    two_views_of_a_tensor=(lambda g: g.binary(x := g.input(1, 4), seen(x, 4, 1)), "Add"),
)
test_int16_has_no_tables = cases(
    "int16",
    clamp=(lambda g: g.clamp(g.binary(g.input(4), g.input(4))), "Add"),
    add=(lambda g: g.binary(g.input(4), g.constant(4, values=5)), "Add"),
)


@pytest.mark.parametrize(
    ("dtype", "second", "kinds"),
    [
        ("int8", lambda g: g.constant(1, 4, 5), "FullyConnected"),
        ("int8", lambda g: g.constant(2, 4, 5), "BatchMatMul"),
        ("int8", lambda g: g.input(1, 4, 5), "Transpose BatchMatMul"),
        ("int16", lambda g: g.constant(1, 4, 5), "BatchMatMul"),
    ],
)
def test_a_product_is_a_dense_layer_only_with_one_constant_matrix_of_int8(dtype, second, kinds):
    g = Sketch(dtype)
    after = optimize(g.graph(g.add(layers.BatchMatMul, [g.input(2, 3, 4), second(g)], (2, 3, 5))))
    assert kinds_of(after).removeprefix("Concatenate ") == kinds


def turned_twice(g, view, axes):
    return g.transpose(seen(g.transpose(g.input(2, 3, 4), 2, 0, 1), *view), *axes)


def tiled_twice(g, first, view, second):
    return g.tile(seen(g.tile(g.input(1, 3, 1, 2, 4), *first), *view), *second)


def line(g, **window):
    return g.conv(g.input(1, 1, 6, 4), **window)


test_views = cases(
    transposes=(lambda g: turned_twice(g, (4, 1, 2, 3), (3, 1, 0, 2)), "Transpose"),
    transposes_that_cancel=(lambda g: g.lookup(turned_twice(g, (4, 2, 3), (1, 2, 0))), "Lookup"),
    transposes_around_a_reshape=(lambda g: turned_twice(g, (2, 4, 3), (1, 2, 0)), "Transpose Transpose"),
    tiles=(lambda g: tiled_twice(g, (1, 1, 2, 1, 1), (1, 6, 2, 1, 4), (1, 1, 1, 3, 1)), "ResizeNearest"),
    tiles_along_two_axes=(
        lambda g: tiled_twice(g, (1, 1, 2, 2, 1), (1, 6, 4, 1, 4), (1, 1, 1, 3, 1)),
        "Tile Tile",
    ),
    tiles_then_two_axes=(
        lambda g: tiled_twice(g, (1, 1, 2, 1, 1), (1, 6, 2, 1, 4), (1, 1, 2, 3, 1)),
        "Tile Tile",
    ),
    tiles_of_runs_across_rows=(lambda g: tiled_twice(g, (1, 1, 2, 1, 1), (16, 1, 3), (1, 2, 1)), "Tile Tile"),
    tiles_that_float32_miscounts=(
        lambda g: g.tile(seen(g.tile(g.input(2, 1, 1), 1, 41, 1), 82, 1, 1), 1, 2, 1),
        "Tile Tile",
    ),
    a_line=(lambda g: line(g, kernel=(1, 3), stride=(1, 2), padding=(0, 2, 0, 1)), "Conv2D"),
    a_line_of_padding=(lambda g: line(g, kernel=(1, 3), stride=(2, 1), padding=(1, 0, 0, 0)), "Conv2D"),
    a_line_that_grows=(lambda g: line(g, kernel=(1, 3), padding=(0, 0, 1, 0)), "Conv2D"),
    a_line_of_several=(lambda g: g.conv(g.input(1, 2, 6, 4), stride=(2, 1)), "Conv2D"),
    taps_in_the_padding=(lambda g: line(g, kernel=(5, 3), padding="SAME"), "Conv2D"),
    dilated_taps=(
        lambda g: g.conv(g.input(1, 3, 3, 4), kernel=3, stride=3, dilation=2, padding=(3, 1, 1, 3)),
        "Conv2D",
    ),
    only_padding=(lambda g: line(g, kernel=(2, 1), stride=(9, 1), padding=(3, 0, 0, 0)), "Conv2D"),
    a_dense_layer_on_several_vectors=(
        lambda g: g.dense(seen(g.conv(g.input(1, 3, 2, 4)), 2, 12)),
        "Conv2D FullyConnected",
    ),
    weights_with_a_zero_point=(
        lambda g: g.dense(g.input(3, 9), weight_zero_point=20),
        "Concatenate FullyConnected",
    ),
    reduced_axes_apart=(
        lambda g: g.add(layers.ReduceMax, [g.input(2, 3, 4)], [3], axes=(0, 2)),
        "Transpose ReduceMax",
    ),
    very_many_parts=(
        lambda g: g.join(*(g.input(1, 2) for _ in range(70))),
        "Concatenate Concatenate Concatenate",
    ),
)


def half_dead(g, x=None, **options):
    """Eight channels, of which the first four are constant."""
    weights = g.weights(8, 1, 1, 4) * (np.arange(8) >= 4).astype(np.int8).reshape(8, 1, 1, 1)
    return g.conv(
        x or g.input(1, 4, 4, 4), weights=weights, bias=np.arange(8, dtype=np.int32) * 999, **options
    )


def half_read(g, x):
    return g.dense(x, weights=g.weights(4, x.channels) * (np.arange(x.channels) % 8 < 4).astype(np.int8))


def wide(g):
    return g.conv(g.input(1, 4, 4, 4), 8)


def residual(g, x):
    """The reader of the sum takes half of the channels, but its branch takes them all."""
    return half_read(g, g.binary(x, g.conv(x, 8)))


@pytest.mark.parametrize(
    ("build", "channels"),
    [
        (lambda g: g.conv(half_dead(g)), 4),
        (lambda g: g.conv(g.lookup(g.pool(half_dead(g), activation=Interval(-9, 9)))), 4),
        (lambda g: g.dense(seen(half_dead(g), 1, 128)), 4),
        (lambda g: g.conv(g.conv(half_dead(g), 8, groups=8)), 4),
        (lambda g: g.conv(half_dead(g), kernel=3, padding=1), 8),
        (lambda g: g.conv(half_dead(g), groups=2), 8),
        (lambda g: g.dense(seen(half_dead(g), 32, 4)), 8),
        (lambda g: g.conv(g.lookup(seen(half_dead(g), 1, 4, 8, 4))), 8),
        (lambda g: half_read(g, wide(g)), 4),
        (lambda g: half_read(g, g.add(layers.ReduceMax, [wide(g)], [1, 8], axes=(1, 2))), 4),
        (
            lambda g: half_read(
                g, g.add(layers.ReduceMax, [g.conv(g.input(1, 2, 8, 4), 8)], [2, 8], axes=(3,))
            ),
            8,
        ),
        (lambda g: half_read(g, g.binary(wide(g), g.constant(8))), 8),
        (lambda g: half_read(g, g.binary(wide(g), g.conv(g.inputs[0], 1))), 8),
        (lambda g: half_read(g, g.binary(wide(g), g.input(8))), 8),
        (lambda g: half_read(g, g.conv(wide(g), 16, groups=8)), 8),
        (lambda g: half_read(g, g.conv(wide(g), 8, groups=2)), 8),
        (lambda g: half_read(g, g.pool(seen(wide(g), 1, 4, 2, 16))), 8),
        (lambda g: half_read(g, g.slice(wide(g), S[:, :, :, ::-1])), 8),
        (lambda g: half_read(g, seen(wide(g), 32, 4)), 8),
        (lambda g: g.dense(seen(wide(g), 32, 4), weights=np.eye(1, 4, dtype=np.int8)), 8),
        (lambda g: residual(g, wide(g)), 8),
        (lambda g: g.binary(half_read(g, x := wide(g)), g.dense(x)), 8),
    ],
)
def test_a_channel_goes_only_if_nothing_can_tell(build, channels):
    g = Sketch()
    assert g.rewritten(build(g)).layers[0].output.channels == channels


def test_a_channel_stays_if_it_is_an_output():
    g = Sketch()
    g.rewritten(half_read(g, x := wide(g)), x)


def scaled(g, *formulas, constant=(4,), source=None):
    """A dense layer, and then each formula of it and a constant."""
    x = source or g.dense(g.input(4, 5))
    for formula in formulas:
        x = g.real(formula, x, g.constant(*constant))
    return x


def rectified(x, _):
    return x.clamp(Bounds(0))


DENSE, BOTH = "FloatFullyConnected", "FloatFullyConnected FloatElementwise"
test_float_epilogues = cases(
    "float32",
    affine=(lambda g: scaled(g, lambda x, c: c * x, lambda x, c: (x - c) / c + 2, rectified), DENSE),
    a_gain_after_a_clamp=(lambda g: scaled(g, rectified, lambda x, c: x * c), BOTH),
    subtracted=(lambda g: scaled(g, lambda x, c: c - x), BOTH),
    a_constant=(lambda g: scaled(g, lambda x, c: x.real(0)), BOTH),
    a_function_of_the_constant=(lambda g: scaled(g, lambda x, c: x * abs(c)), BOTH),
    a_function_of_a_first_constant=(
        lambda g: g.real(lambda c, x: x * abs(c), g.constant(4), g.dense(g.input(4, 5))),
        BOTH,
    ),
    gains_for_pairs=(
        lambda g: scaled(g, lambda x, c: x * c, constant=(8,), source=seen(g.dense(g.input(4, 5)), 2, 8)),
        BOTH,
    ),
    a_divisor=(lambda g: scaled(g, lambda x, c: c / x), BOTH),
    a_square=(lambda g: scaled(g, lambda x, c: x * x), BOTH),
    another_function=(lambda g: scaled(g, lambda x, c: abs(x)), BOTH),
    a_choice=(lambda g: scaled(g, lambda x, c: x.if_greater(0, 1, 2)), BOTH),
    a_gain_for_each_row=(lambda g: scaled(g, lambda x, c: x * c, constant=(4, 1)), BOTH),
    a_gain_for_each_value=(lambda g: scaled(g, lambda x, c: x * c, constant=(4, 4)), BOTH),
    gains_on_two_axes=(
        lambda g: scaled(
            g, lambda x, c: x * c, constant=(2, 2), source=seen(g.dense(g.input(4, 5)), 4, 2, 2)
        ),
        BOTH,
    ),
    a_gain_that_widens=(lambda g: scaled(g, lambda x, c: x * 2, constant=(3, 1, 1)), BOTH),
    a_computed_gain=(lambda g: g.real(lambda x, y: x * y, g.dense(g.input(4, 5)), g.input(4)), BOTH),
    another_operand=(lambda g: g.real(lambda x, y: y * 2, g.dense(g.input(4, 5)), g.input(4, 4)), BOTH),
    an_overflowing_gain=(lambda g: scaled(g, lambda x, c: x / 0), BOTH),
    half_weights=(
        lambda g: scaled(
            g, lambda x, c: x * c, source=g.dense(g.input(4, 5), weights=g.weights(4, 5).astype("f2"))
        ),
        BOTH,
    ),
    a_result_that_is_read_twice=(
        lambda g: [x := g.dense(g.input(4, 5)), scaled(g, rectified, source=x)],
        BOTH,
    ),
    a_gain_after_a_reduction=(
        lambda g: scaled(
            g,
            lambda x, c: x * c,
            source=g.add(layers.FloatReduce, [g.input(3, 4)], [4], axes=(0,), operation="max"),
        ),
        "FloatReduce FloatElementwise",
    ),
    a_clamp_after_a_move=(
        lambda g: scaled(g, rectified, source=g.transpose(g.input(4, 4), 1, 0)),
        "Transpose FloatElementwise",
    ),
    two_formulas=(
        lambda g: g.real(
            lambda x, y: x * y, g.real(lambda x, y: x - y, g.input(2, 3), g.input(3)), g.inputs[1]
        ),
        "FloatElementwise",
    ),
    formulas_in_two_views=(
        lambda g: g.real(
            lambda x, y: x * y, seen(g.real(lambda x, y: x - y, g.input(2, 3), g.input(3)), 3, 2), g.input(2)
        ),
        "FloatElementwise FloatElementwise",
    ),
    a_shared_operand=(
        lambda g: [
            g.real(lambda x, y: x * y, g.real(abs, x := g.real(lambda x: x - 1, g.input(3))), x),
            g.real(lambda x: x * 3, x),
        ],
        "FloatElementwise FloatElementwise FloatElementwise",
    ),
    a_depth_multiplier=(lambda g: g.conv(g.input(1, 3, 3, 2), 6, 2, groups=2), "Tile FloatConv2D"),
    groups=(lambda g: g.conv(g.input(1, 3, 3, 4), 8, 2, groups=2), "FloatConv2D"),
)


@pytest.mark.parametrize(
    ("dtype", "scale", "kinds"),
    [
        ("int16", 0.5, "FloatElementwise"),
        ("int16", 1e-40, "Dequantize FloatElementwise"),
        ("int8", 0.5, "Dequantize FloatElementwise"),
    ],
)
def test_codes_are_converted_in_a_formula_only_where_helium_keeps_the_scale(dtype, scale, kinds):
    g = Sketch("float32")
    codes = replace(g.input(4, dtype=dtype), quantization=Quantization(scale, 9))
    assert kinds_of(g.rewritten(g.real(abs, g.add(layers.Dequantize, [codes])))) == kinds


@pytest.mark.parametrize(("divisor", "kinds"), [(3, ""), (0, " FloatElementwise")])
def test_integer_sums_take_in_a_gain_only_if_it_is_finite(divisor, kinds):
    g = Sketch()
    fields = {
        "weights": g.weights(4, 5),
        "bias": np.ones(4, np.float32),
        "gains": np.full(4, 1e-3, np.float32),
    }
    sums = g.add(layers.FullyConnectedToFloat, [g.input(2, 5)], (2, 4), "float32", **fields)
    assert kinds_of(g.rewritten(g.real(lambda x: x / divisor, sums))) == f"FullyConnectedToFloat{kinds}"


def test_a_formula_has_no_more_inputs_than_its_kernels_take():
    g = Sketch("float32")
    first = g.real(lambda x, y, z: x * y + z, g.input(3), g.input(3), g.input(3))
    assert [
        len(layer.inputs) for layer in g.rewritten(g.real(lambda x, y: x * y, first, g.input(3))).layers
    ] == [3, 2]


@pytest.mark.parametrize(("view", "shape"), [((1, 24), (1, 3, 2, 4)), ((3, 8), (3, 8))])
def test_a_dense_layer_sees_the_rows_of_an_image_only_if_that_is_one_vector(view, shape):
    g = Sketch()
    assert g.rewritten(g.dense(seen(g.conv(g.input(1, 3, 2, 4)), *view))).layers[-1].input.shape == shape


def window(g, joins_first, old=S[2:], axis=0, order=lambda old, new: (old, new), shape=(6, 4)):
    """A state that loses rows and gains new ones. Returns the state, what is cut, and what is joined."""
    state = g.state(*shape)
    new = g.input(*(2 if at == axis else length for at, length in enumerate(shape)))
    if joins_first:
        joined = g.join(*order(state, new), axis=axis)
        return state, g.assign(state, g.slice(joined, old)), joined
    cut = g.slice(state, old)
    return state, cut, g.assign(state, g.join(*order(cut, new), axis=axis))


@pytest.mark.parametrize("joins_first", [False, True])
@pytest.mark.parametrize(
    ("options", "also", "is_history"),
    [
        ({}, None, True),
        ({"old": S[:-2]}, None, False),
        ({"old": S[:1:-1]}, None, False),
        ({"order": lambda old, new: (new, old)}, None, False),
        ({"old": S[:, 2:], "axis": 1}, None, False),
        ({}, 0, False),
        ({}, 1, None),
    ],
)
def test_a_state_is_a_history_only_if_it_shifts_and_nothing_sees_how(joins_first, options, also, is_history):
    g = Sketch()
    tensors = window(g, joins_first, **options)
    after = g.rewritten(*map(g.lookup, [tensors[2]] if also is None else [tensors[2], tensors[also]]), runs=6)
    assert ("History" in kinds_of(after)) == (joins_first if is_history is None else is_history)


@pytest.mark.parametrize(
    ("back", "is_read_as_it_is", "transposes"),
    [((2, 0, 1), False, 0), ((1, 2, 0), False, 2), ((2, 0, 1), True, 2)],
)
def test_a_state_stays_transposed_only_if_nothing_sees_its_order(back, is_read_as_it_is, transposes):
    g = Sketch()
    state = g.state(3, 3, 3)
    total = g.binary(g.transpose(state, 1, 2, 0), g.input(3, 3, 3))
    g.assign(state, g.transpose(total, *back))
    assert kinds_of(g.rewritten(total, *[state] * is_read_as_it_is)).count("Transpose") == transposes


@pytest.mark.parametrize(
    ("cuts", "order", "is_read_whole", "states"),
    [
        ((S[:, :2], S[:, 2:]), [0, 1], False, 2),
        ((S[:, :2], S[:, 2:]), [1, 0], False, 2),
        ((S[:, :2], S[:, 2:]), [0, 1], True, 1),
        ((S[:, :2], S[:, 1:3]), [0, 1], False, 1),
        ((S[:, ::2], S[:, 1::2]), [0, 1], False, 1),
    ],
)
def test_a_state_comes_apart_only_where_it_is_cut_as_it_is_joined(cuts, order, is_read_whole, states):
    g = Sketch()
    state, x = g.state(3, 4), g.input(3, 2)
    sums = [g.binary(g.slice(state, cut), x) for cut in cuts]
    g.assign(state, g.tile(g.join(*(sums[at] for at in order), axis=1), 1, 1))
    assert len(g.rewritten(*sums, *[g.lookup(state)] * is_read_whole).states) == states


def test_a_state_that_is_its_own_transpose_stays_whole():
    g = Sketch()
    state = g.state(3, 3)
    g.rewritten(g.lookup(g.assign(state, g.transpose(state, 1, 0))))


def with_three_parts(g):
    state = g.state(6, 4)
    return g.lookup(g.assign(state, g.join(g.slice(state, S[2:]), g.input(1, 4), g.input(1, 4))))


def joined_to_itself(g):
    state = g.state(6, 4)
    return g.lookup(g.assign(state, g.join(*[g.slice(state, S[3:])] * 2)))


def cut_from_another(g):
    state = g.state(6, 4)
    g.assign(state, g.slice(g.input(8, 4), S[2:]))
    return g.lookup(g.join(state, g.input(2, 4)))


def joined_from_another(g):
    state = g.state(6, 4)
    g.assign(state, g.join(g.input(4, 4), g.input(2, 4)))
    return g.lookup(g.slice(state, S[2:]))


def cut_across_its_rows(g):
    """The last values of the state, but joined along an inner axis."""
    state = g.state(12)
    return g.lookup(g.assign(state, g.join(seen(g.slice(state, S[4:]), 2, 4), g.input(2, 2), axis=1)))


@pytest.mark.parametrize(
    "build", [with_three_parts, joined_to_itself, cut_from_another, joined_from_another, cut_across_its_rows]
)
def test_other_joins_are_no_history(build):
    g = Sketch()
    assert "History" not in kinds_of(g.rewritten(build(g)))


@pytest.mark.parametrize(
    ("reader", "is_ring"),
    [
        (lambda g, rows: g.slice(rows, S[::20]), True),
        (lambda g, rows: g.slice(rows, S[::-20]), False),
        (lambda g, rows: g.slice(rows, S[::20, 1:]), False),
        (lambda g, rows: g.slice(seen(rows, 20, 256), S[::10]), False),
        (lambda g, rows: g.lookup(rows), False),
        (lambda g, rows: rows, False),
        (lambda g, rows: g.lookup(g.assign(other := g.state(40, 128), rows) and other), False),
    ],
)
def test_a_history_is_a_ring_only_if_whole_rows_are_all_that_is_read(reader, is_ring):
    g = Sketch()
    *_, rows = window(g, False, shape=(40, 128))
    after = g.rewritten(g.slice(rows, S[3:4]), reader(g, rows), runs=3)
    assert ("Ring" in kinds_of(after)) == is_ring


@pytest.mark.parametrize(
    ("reader", "is_ring"),
    [
        (lambda g, rows: g.add(layers.ReduceMax, [rows], [128], axes=(0,)), True),
        (lambda g, rows: g.add(layers.ReduceMax, [rows], [40], axes=(1,)), False),
        (lambda g, rows: g.add(layers.ReduceMax, [seen(rows, 20, 256)], [256], axes=(0,)), False),
        (lambda g, rows: g.pool(seen(rows, 1, 40, 2, 64), (40, 2)), True),
        (lambda g, rows: g.pool(seen(rows, 1, 40, 2, 64), (39, 2)), False),
        (lambda g, rows: g.pool(seen(rows, 1, 40, 2, 64), (40, 2), padding="SAME"), False),
        (lambda g, rows: g.pool(seen(rows, 2, 20, 2, 64), (20, 2)), False),
    ],
)
def test_a_history_is_a_ring_if_all_its_rows_are_pooled_alike(reader, is_ring):
    g = Sketch()
    *_, rows = window(g, False, shape=(40, 128))
    assert ("Ring" in kinds_of(g.rewritten(reader(g, rows), runs=3))) == is_ring


def test_a_history_whose_old_rows_are_read_is_no_ring():
    g = Sketch()
    state = g.state(40, 128)
    rows = g.assign(state, g.add(layers.History, [state, g.input(2, 128)]))
    assert "Ring" not in kinds_of(g.rewritten(g.slice(rows, S[::20]), g.slice(state, S[:1])))


def looped(g, reader=lambda g, rows, last: rows, shows_state=True, reads_twice=False):
    body = Sketch()
    row, total = body.input(1, 4), body.state(1, 4)
    product = body.dense(row)
    following = body.assign(total, body.binary(total, body.binary(product, row) if reads_twice else product))
    outputs = [following if shows_state else body.lookup(following)]
    return reader(g, *g.loop(body, outputs, [g.input(5, 1, 4)], [g.input(1, 4)]))


test_loops = cases(
    a_projection=(looped, "FullyConnected Loop"),
    a_row_that_is_read_twice=(lambda g: looped(g, reads_twice=True), "Loop"),
    the_last_step=(lambda g: looped(g, lambda g, rows, _: g.slice(rows, S[-1:])), "FullyConnected Loop"),
    the_first_step=(
        lambda g: looped(g, lambda g, rows, _: g.slice(rows, S[:1])),
        "FullyConnected Loop Slice",
    ),
    the_last_steps=(
        lambda g: looped(g, lambda g, rows, _: g.slice(rows, S[-2:])),
        "FullyConnected Loop Slice",
    ),
    the_last_step_and_all=(
        lambda g: looped(g, lambda g, rows, _: [g.slice(rows, S[-1:]), rows]),
        "FullyConnected Loop Slice",
    ),
    no_state=(
        lambda g: looped(g, lambda g, rows, _: g.slice(rows, S[-1:]), False),
        "FullyConnected Loop Slice",
    ),
    only_the_state=(lambda g: looped(g, lambda g, _, last: last), "FullyConnected Loop"),
)


@pytest.mark.parametrize(
    ("before", "kept", "after", "is_removed"),
    [
        ([0, 0], S[2:6], [0, 0], True),
        ([0, 1], S[2:6], [0, 0], False),
        ([0, 0, 0], S[2:6], [0], False),
        ([0, 0, 0], S[3:6], [0, 0], False),
        ([0, 0], S[2:5], [0, 0, 0], False),
        ([0, 0], S[2:6], [0, 0, 0], False),
        ([0, 0], S[2:6], [0, 1], False),
        ([0, 0], S[3:7], [0, 0], False),
    ],
)
def test_a_mask_of_energies_goes_only_if_it_clears_what_is_zero(before, kept, after, is_removed):
    g = Sketch("int32")
    energies = g.tensor([8])
    g.layers.append(Energy(inputs=(g.input(16, dtype="int16"),), output=energies, start=2, end=6))
    masked = g.join(
        g.constant(len(before), values=before), g.slice(energies, kept), g.constant(len(after), values=after)
    )
    assert (kinds_of(optimize(g.graph(masked))) == "Energy") == is_removed


@pytest.mark.parametrize(
    ("operator", "dtype", "is_view"),
    [("astype", "uint32", True), ("astype", "float32", False), ("abs", "uint32", False)],
)
def test_only_a_cast_of_the_sign_is_a_view(operator, dtype, is_view):
    g = Sketch("int32")
    cast = g.add(layers.Fallback, [g.input(4)], dtype=dtype, operators=(operator,), reason="", body="")
    assert (not optimize(g.graph(cast)).layers) == is_view


def test_a_detector_takes_codes_only_where_they_are_dequantized():
    g = Sketch()
    boxes, scores = (
        g.add(layers.Dequantize, [g.input(1, 3, 4)], dtype="float32"),
        g.input(1, 3, 2, dtype="float32"),
    )
    inputs = (
        boxes,
        g.real(abs, scores),
        Tensor("anchors", (3, 4), "float32", data=np.ones((3, 4), np.float32)),
    )
    options = {
        "classes": 2,
        "most": 1,
        "most_of_a_class": None,
        "least_score": 0,
        "most_overlap": 1,
        "divisors": (1,) * 4,
    }
    detect = detect_from_codes(g.graph(g.add(layers.Detect, inputs, dtype="float32", **options))).layers[-1]
    assert [tensor.name for tensor in detect.inputs] == [g.inputs[0].name, inputs[1].name, "anchors"]


def quantized(g, x, quantization=CODES):
    codes = g.add(layers.Quantize, [x])
    g.layers[-1] = replace(g.layers[-1], output=replace(codes, quantization=quantization))
    return g.layers[-1].output


@pytest.mark.parametrize(
    ("also", "dtype"),
    [
        (quantized, "int8"),
        (lambda g, x: quantized(g, x, Quantization(1, 0)), "float32"),
        (lambda g, x: g.real(abs, x), "float32"),
        (lambda g, x: x, "float32"),
    ],
)
def test_an_input_becomes_codes_only_if_all_its_readers_make_the_same(also, dtype):
    g = Sketch()
    x = g.input(4, dtype="float32")
    assert interface.with_integers(g.graph(quantized(g, x), also(g, x))).inputs[0].dtype == dtype


@pytest.mark.parametrize(
    ("between", "axes", "kinds"),
    [
        (Sketch.lookup, (1, 2, 0), "Lookup"),
        (Sketch.lookup, (2, 1, 0), "Transpose Lookup Transpose"),
        (lambda g, x: g.binary(x, g.constant(3)), (1, 2, 0), "Transpose Add Transpose"),
    ],
)
def test_transposes_cancel_only_around_what_ignores_them(between, axes, kinds):
    g = Sketch()
    y = g.transpose(between(g, g.transpose(g.input(3, 3, 3), 2, 0, 1)), *axes)
    assert kinds_of(g.rewritten(y, rewrite=interface.with_channels_last)) == kinds


def test_a_state_stays_whole_if_a_parts_next_value_is_made_from_the_whole():
    g = Sketch()
    state = g.state(2, 2, 2)
    following = g.assign(state, g.transpose(g.transpose(state, 1, 2, 0), 1, 2, 0))
    g.rewritten(g.lookup(following), rewrite=unpack_states)


@pytest.mark.parametrize("plain", ["input", "output"])
def test_a_tied_state_is_rescaled_only_if_both_its_ends_have_scales(plain):
    g = Sketch()
    graph = g.graph(g.lookup(g.input(4)), g.lookup(g.input(4)))
    first, second = getattr(graph, f"{plain}s")
    graph = replace(graph, **{f"{plain}s": (first, replace(second, quantization=None))})
    assert "Requantize" not in kinds_of(Feedback.of(graph, {1: 1}, {}).graph())


def test_the_real_values_of_a_constant_are_no_codes_to_give_or_to_keep():
    g = Sketch()
    x, fixed = g.input(4, dtype="float32"), g.add(layers.Dequantize, [g.constant(4)], dtype="float32")
    graph = g.graph(g.real(abs, x), fixed)
    assert interface.with_integers(graph).outputs[1].dtype == "float32"
    assert [state.tensor.dtype for state in Feedback.of(graph, {1: 0}, {}).graph().states] == ["float32"]
