"""Turns the table of ONNX operators into calls: one for each type, and one for each value of an attribute."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from edge_values import MILD, SAMPLES, SHAPE, samples
from onnx import helper, numpy_helper
from onnx_models import Net

from tvm_cmsis_ext.importers.onnx import table
from tvm_cmsis_ext.importers.onnx.types import Type

MICROSOFT = "com.microsoft"
# Between these, no operator changed but for its types.
OPSETS = (7, 8, 9, 10, 11, 12, 17, 19, 22, 23, 24, table.NEWEST_OPSET)
# The opsets in which these changed their meaning.
NEW_MEANING = {
    "Softmax": 13,
    "LogSoftmax": 13,
    "Hardmax": 13,
    "GroupNormalization": 21,
    "OneHot": 11,
    "Dropout": 12,
    "Mod": 28,
}

# Their results at the limits depend on the order of a sum, or are undefined.
MILD_ONLY = [
    "Conv", "ConvTranspose", "AveragePool", "LpPool", "GlobalAveragePool", "GlobalLpPool", "Gemm", "MatMul",
    "Einsum", "Attention", "ReduceSum", "ReduceMean", "ReduceProd", "ReduceL1", "ReduceL2",
    "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp", "Softmax", "LogSoftmax", "BatchNormalization",
    "GroupNormalization", "InstanceNormalization", "LayerNormalization", "LRN", "MeanVarianceNormalization",
    "RMSNormalization", "SkipLayerNormalization", "Resize", "Upsample", "RoiAlign", "GridSample",
    "AffineGrid", "MatMulInteger16", "LSTM", "GRU", "RNN", "LpNormalization", "RotaryEmbedding",
    "CumSum", "DFT",
    "STFT",
]  # fmt: skip
REQUIRED = {
    "Pad": ["pads"],
    "Slice": ["starts", "ends"],
    "Unsqueeze": ["axes"],
    "TopK": ["k"],
    "Upsample": ["scales"],
    "QLinearReduceMean": ["axes", "keepdims"],
    "QLinearGlobalAveragePool": ["channels_last"],
    "QLinearAveragePool": ["kernel_shape"],
    "Attention": ["num_heads"],
    **{name: ["hidden_size"] for name in ("LSTM", "GRU", "RNN")},
    "QLinearConcat": ["axis"],
    "QLinearSoftmax": ["opset", "axis"],
}


class Model(Net):
    """Cases share its inputs."""

    def __init__(self, opset):
        super().__init__(opset)
        self.feeds = {}

    def feed(self, values):
        key = (values.dtype.name, values.shape, values.tobytes())
        if key not in self.feeds:
            self.feeds[key] = self.input(*values.shape[1:], dtype=values.dtype), values
        return self.feeds[key][0]


@dataclass
class Case:
    operator: str
    domain: str
    opset: int
    dtype: str
    attributes: dict
    variant: int = 0  # which list of operands
    net: Model = field(default=None, repr=False)

    @property
    def signature(self):
        return table.DOMAINS[self.domain][self.operator]

    @property
    def schema(self):
        return None if self.domain else onnx.defs.get_schema(self.operator, self.opset)

    @property
    def compared_samples(self):
        is_float = "float" in self.dtype
        to_integer = self.operator == "Cast" and self.attributes["to"] not in (1, 9, 10, 11)
        is_undefined = (is_float and to_integer) or (
            self.operator in ("Shrink", "Softplus") and self.dtype == "float64"
        )
        combines = self.attributes.get("reduction") in ("add", "mul")
        is_undefined |= not is_float and self.operator in ("Shrink", "Pow")
        return MILD if self.operator in MILD_ONLY or is_undefined or combines else SAMPLES

    def given(self, *shape, second=False, dtype=None, change=lambda values: values):
        values = change(samples(dtype or self.dtype, second)).astype(dtype or self.dtype)
        values = values.reshape(SAMPLES, -1)[:, : np.prod(shape or SHAPE)].reshape(SAMPLES, *shape or SHAPE)
        if self.compared_samples == MILD:
            values = np.concatenate([values[:MILD]] * 2)
        return self.net.feed(values)

    @property
    def x(self):
        return self.given()

    @property
    def y(self):
        return self.given(second=True)

    @property
    def divisor(self):
        """Integer division by 0, and of the lowest value by -1, stops the runtime."""
        if "float" in self.dtype:
            return self.y
        return self.given(second=True, change=lambda y: np.where((y == 0) | (y == -1), 3, y))

    def fixed(self, *shape, dtype=None):
        dtype = dtype or self.dtype
        values = np.random.default_rng(len(shape)).integers(0 if "uint" in dtype else -4, 5, shape)
        return Typed((values / 2 if "float" in dtype else values).astype(dtype))

    def indices(self, values, dtype="int64"):
        """Known only at run time."""
        return self.net.feed(np.stack([np.asarray(values, dtype)] * SAMPLES))

    def scaled(self, operand, scale=0.05):
        return [operand, *self.scale(scale)]

    def scale(self, scale):
        return [np.float32(scale), np.array(3, self.dtype)]

    def operand_lists(self):
        return OPERANDS.get(self.operator, lambda c: [[c.x]])(self)

    def add_to(self, net):
        """Returns the names of all the outputs that the table allows."""
        self.net = net
        operands, attributes = list(self.operand_lists()[self.variant]), dict(self.attributes)
        if operands and isinstance(operands[-1], dict):
            attributes = operands.pop() | attributes
        schema, outputs = self.schema, self.signature.outputs or 2
        for position, operand in enumerate(schema.inputs if schema else ()):
            if (self.operator, operand.name) == ("TopK", "K"):
                operands.append([attributes.pop("k")])
            if operand.name in attributes:  # a later opset made it an operand
                operands += [""] * (position + 1 - len(operands))
                value = attributes.pop(operand.name)
                operands[position] = Typed(np.array(value, self.dtype)) if self.operator == "Clip" else value
        operands = [each.named(net) if isinstance(each, Typed) else each for each in operands]
        outputs = min(outputs, schema.max_output) if schema else outputs
        written = outputs + (self.operator == "EmbedLayerNormalization")  # it must have one that is unread
        names = getattr(net, self.operator)(*operands, outputs=written, domain=self.domain, **attributes)
        result_type = attributes.get("output_dtype") or attributes.get("to")
        if result_type in (Type.INT4, Type.UINT4):  # numpy has none
            names = net.DequantizeLinear(names, 1.0)
        elif result_type == Type.FLOAT16:  # we give it as float32
            names = net.Cast(names, to=Type.FLOAT)
        return names[:outputs] if written > 1 else [names]


@dataclass
class Typed:
    """A constant that `Net` does not narrow to float32."""

    values: np.ndarray

    def named(self, net):
        net.initializers.append(numpy_helper.from_array(self.values, f"typed{len(net.initializers)}"))
        return net.initializers[-1].name


def _each(operators, operands):
    return dict.fromkeys(operators.split(), operands)


def _filters(c):
    return c.fixed(6, 4 // c.attributes.get("group", 1), 2, 3)


def _recurrent(c):
    """Alone; with a bias, first states and other activations; and on one step with peepholes."""
    ways, gates = (
        1 + (c.attributes.get("direction") == "bidirectional"),
        {"LSTM": 12, "GRU": 9}.get(c.operator, 3),
    )
    rng, is_lstm = np.random.default_rng(0), c.operator == "LSTM"

    def weights(*shape):
        return rng.normal(0, 0.4, (ways, *shape)).astype(np.float32)

    plain = [c.given(4, 2, 5), weights(gates, 5), weights(gates, 3)]
    full = [
        weights(2 * gates),
        np.int32([4, 4]),
        c.given(ways, 2, 3, second=True),
        *[weights(2, 3)] * is_lstm,
    ]
    names = ["HardSigmoid", "LeakyRelu", "Relu"][: gates // 3 - (gates > 3)]
    functions = {"activations": names, "activation_alpha": [0.3, 0.1], "activation_beta": [0.4]}
    once = [c.given(1, 2, 5), *plain[1:], *["", "", "", weights(2, 3), weights(9)] * is_lstm]
    return [plain, [*plain, *full, functions], once]


def _matrices(c):
    first = c.given(*(6, 4)[:: 1 if c.attributes.get("transA") else -1])
    return first, c.fixed(*(5, 6)[:: 1 if c.attributes.get("transB") else -1])


def _along(c, negative):
    """Distinct indices along the case's axis, for a tensor of shape (2, 2, 2, 2)."""
    axis = c.attributes.get("axis", 0)
    return c.indices(np.moveaxis(np.broadcast_to([-1 if negative else 1, 0], (2, 2, 2, 2)), -1, axis))


def _quantize(c):
    code = c.attributes.get("output_dtype") or onnx.TensorProto.INT8
    points = np.array([0, 3, 1, 2]).astype(helper.tensor_dtype_to_np_dtype(code))
    per_axis = [c.x, [0.5, 1.0, 0.1, 2.0], points, {"axis": 1}]
    return [[c.x, 1.0, points[1]], [c.x, 0.125]] + [per_axis] * (c.opset >= 13)


def _resize(c):
    scales = [1.0, 1.0, 2.0, 1.5]
    if c.opset < 11:
        return [[c.x, scales]]
    none = np.float32([])
    return [
        [c.x, none, scales],
        [c.x, none, none, [2, 4, 2, 11], {"mode": "linear"}][: 5 if "float" in c.dtype else 4],
    ]


def _attention(c):
    """With no mask; with flags, and heads that share keys; with a past; and on three axes."""
    if c.domain:
        projections = [c.given(2, 3, 4), c.fixed(4, 12), c.fixed(12)]
        masks = [[1, 1, 0], [0, 1, 1]], [3, 2], [3, 2, 1, 0], [np.tri(3)] * 2
        biased = [*projections, "", "", c.given(2, 2, 3, 3, second=True)]
        return [[*projections, c.indices(mask, "int32")] for mask in masks] + [projections, biased]
    keys, flags = c.given(2, 2, 5, 6, second=True), c.indices(np.tri(3, 5, -1), "bool")
    past, flat = c.given(2, 2, 1, 6), [c.given(2, 3, 8), c.given(2, 5, 4), c.given(2, 5, 6, second=True)]
    return [
        [c.x, keys, keys],
        [c.x, keys, keys, flags],
        [c.x, keys, keys, c.fixed(3, 6), past, past, {"is_causal": 1}],
        [*flat, {"q_num_heads": 4, "kv_num_heads": 2}],
    ]


def _rotary(c):
    half = c.attributes.get("rotary_embedding_dim", 6) // 2
    return [
        [c.x, c.fixed(4, half), c.given(4, half, second=True), c.indices([[3, 0, 1], [2, 2, 0]])],
        [c.given(2, 3, 12), c.fixed(2, 3, half), c.given(2, 3, half), {"num_heads": 2}],
    ]


def _batch_normalization(c):
    shape = (4,) if c.attributes.get("spatial", 1) else SHAPE[1:]
    return [[c.x, *[c.fixed(*shape)] * 3, Typed(np.abs(c.fixed(*shape).values))]]


def _pow(c):
    if "int" in c.dtype:
        return [[c.x, Typed(np.array(3, c.dtype))]]
    constants = [[c.x, Typed(np.array(exponent, c.dtype))] for exponent in (2, 0.3, -0.5)]
    return [[c.x, c.y], *constants] + [[c.x, np.int64(3)]] * (c.opset >= 12)


def _mod(c):
    floors = c.opset >= 28 or "int" in c.dtype
    return [[c.x, c.divisor, {"fmod": int(not floors)}], [c.x, c.divisor, {"fmod": 1}]]


def _computed_bounds(c):
    one, two = c.indices(1, c.dtype), c.indices(2, c.dtype)
    return [one], ["", one], [two, one], [Typed(np.array(0, c.dtype)), two]


def _constant(c):
    return [[{} if c.attributes else {"value": numpy_helper.from_array(c.fixed(3).values)}]]


def _split(c):
    return [[c.x, {"num_outputs": 2} if c.opset >= 18 and "split" not in c.attributes else {}]]


def _unpool(c):
    return [[c.given(1, 2, 2, 2), c.indices(np.reshape([0, 2, 3, 1, 7, 4, 6, 5], (1, 2, 2, 2)))]]


def _embedding(c):
    words, places = c.fixed(5, 4, dtype="float32"), c.fixed(3, 4, dtype="float32")
    ids = c.indices([[4, 0, 1], [2, 2, 3]], "int32")
    affine, others = ([1.0, 2, -1, 0.5], [0.0, 1, 2, 3]), c.indices([[1, 0, 2], [2, 2, 0]], "int32")
    return [[ids, "", words, places, "", *affine], [ids, others, words, places, places, *affine, "", others]]


ROIS = [[0.0, 0, 5, 2], [1, 0.5, 3.5, 1]]


# Each operator's lists of operands, which may end in attributes. The first meets every type and attribute.
def _dft(c):
    real, parts = c.given(2, 4, 6, 1), c.given(2, 4, 6, 2)
    later = [[parts, 5, 1], [parts, 10, -4]] * (c.opset >= 20 and not c.attributes.get("onesided"))
    half = [[parts, *length, {"inverse": 1, "onesided": 1}] for length in ([], [11])]
    return [[real], [real, 3], [real, 16], *later, *half * (c.opset >= 20 and not c.attributes)]


OPERANDS = {
    **_each(
        """Add Sub Mul Equal Greater GreaterOrEqual Less LessOrEqual And Or Xor BitwiseAnd BitwiseOr
        BitwiseXor""",
        lambda c: [[c.x, c.y], [c.x, c.x], [c.fixed(3, 1), c.x]],
    ),
    **_each("Max Min Sum Mean", lambda c: [[c.x, c.y], [c.x], [c.x, c.fixed(6), c.x]]),
    **_each("Concat", lambda c: [[c.x, c.y, c.x], [c.x]]),
    **_each("Einsum", lambda c: [[c.x, c.y]]),
    "Div": lambda c: [[c.x, c.divisor], [c.divisor, c.divisor]],
    "Mod": _mod,
    "Pow": _pow,
    "BitShift": lambda c: [[c.x, c.given(second=True, change=lambda y: y % 8)], [c.x, c.y]],
    "IsNaN": lambda c: [[c.given(change=lambda x: np.where(x > 1, np.nan, x))]],
    "PRelu": lambda c: [[c.x, c.fixed(4, 1, 1)], [c.x, Typed(np.array([0.25], c.dtype))]],
    "Where": lambda c: [
        [c.given(dtype="bool"), c.x, c.y],
        [c.given(6, dtype="bool"), c.x, c.x],
        [True, c.x, c.y],
        [c.net.IsNaN(c.given(change=lambda x: np.where(x > 1, np.nan, x), dtype="float32")), c.x, c.y],
    ],
    "CastLike": lambda c: [[c.x, c.given(dtype="float32")], [c.x, c.given(dtype="bool")]],
    "Clip": lambda c: (
        [[c.x], [c.x, {"min": 2.0, "max": 1.0}], [c.x, {"min": -1.0, "max": 0.1}]]
        + [[c.x, *bounds] for bounds in _computed_bounds(c) if c.opset >= 11]
    ),
    "Pad": lambda c: [[c.x]] + [[c.x, "", c.indices(1.5, c.dtype)]] * (c.opset >= 11),
    "Dropout": lambda c: [[c.x]] + [[c.x, 0.5, False], [c.x, 0.0, True]] * (c.opset >= 12),
    "Expand": lambda c: [[c.given(3, 1), [2, 1, 4]], [c.x, [1]]],
    "Tile": lambda c: [[c.x, [1, 2, 1, 2]]],
    "Reshape": lambda c: [[c.x, [4, -1]], [c.x, [0, -1, 3]]],
    "Squeeze": lambda c: [[c.given(1, 1, 3, 1)]],
    "SpaceToDepth": lambda c: [[c.given(2, 3, 4, 6)]],
    "Split": _split,
    "Gather": lambda c: [[c.x, c.indices([[1, 0], [-1, -2]])], [c.x, [1, -1]], [c.x, c.indices(1, "int32")]],
    "GatherElements": lambda c: [[c.x, _along(c, True)], [c.x, np.full((1, 2, 2, 3), -1)]],
    "GatherND": lambda c: [[c.x, c.indices([[[1, -1]], [[-2, 2]]])], [c.x, [[1, -1], [0, 2]]]],
    **_each(
        "Scatter ScatterElements",
        lambda c: [[c.x, _along(c, c.opset > 10), c.given(2, 2, 2, 2, second=True)]],
    ),
    "ScatterND": lambda c: [[c.x, c.indices([[1, -1], [0, 2]]), c.given(2, 3, 6, second=True)]],
    "OneHot": lambda c: (
        [[c.indices([[0, 2, 5], [1, 3, 0]], c.dtype), 4, [-1.0, 2.5]]]
        + [[c.indices([-1, -4, -5]), 4, [3, 7]]] * (c.opset > 10)
    ),
    "DFT": _dft,
    "STFT": lambda c: [[c.given(2, 40, 1), 5, *frame] for frame in ([c.fixed(16)], ["", 4], [c.fixed(8), 8])],
    "CumSum": lambda c: [[c.x, 1], [c.x, np.int32(-1)]],
    "Trilu": lambda c: [[c.x], [c.x, 1]],
    "Constant": _constant,
    "ConstantOfShape": lambda c: [[[2, 3]], [[2], {"value": numpy_helper.from_array(np.int8([-3]))}]],
    "EyeLike": lambda c: [[c.given(3, 4)]],
    "Range": lambda c: [[Typed(np.array(value, c.dtype)) for value in (7, -2, -3)]],
    "Gemm": lambda c: [[*_matrices(c), c.fixed(5)], [c.given(6, 6)] * 3],
    "MatMul": lambda c: [[c.x, c.fixed(6, 5)], [c.given(6), c.given(2, 6, 3)], [c.given(6, 6)] * 2],
    **_each("LSTM GRU RNN", _recurrent),
    "MatMulInteger16": lambda c: [[c.given(4, 6), c.fixed(6, 5)]],
    "Attention": _attention,
    "RotaryEmbedding": _rotary,
    "BatchNormalization": _batch_normalization,
    "GroupNormalization": lambda c: [
        [c.x, *[c.fixed(4 if c.opset >= 21 else c.attributes["num_groups"])] * 2]
    ],
    "InstanceNormalization": lambda c: [[c.x, c.fixed(4), c.fixed(4)]],
    "LayerNormalization": lambda c: [
        [c.x, *[c.fixed(*SHAPE[c.attributes.get("axis", -1) :])] * 2],
        [c.x, c.fixed(6)],
    ],
    "RMSNormalization": lambda c: [[c.x, c.fixed(*SHAPE[c.attributes.get("axis", -1) :])]],
    "SkipLayerNormalization": lambda c: [
        [c.given(2, 3, 6), c.given(2, 3, 6, second=True), *[c.fixed(6)] * count] for count in (3,)
    ],
    "EmbedLayerNormalization": _embedding,
    "BiasGelu": lambda c: [[c.x, c.fixed(6)]],
    "FastGelu": lambda c: [[c.x, c.fixed(6)], [c.x]],
    "Conv": lambda c: [
        [c.x, _filters(c), c.fixed(6)],
        [c.given(1, 2, 5)] * 2,
        [c.given(1, 2, 3, 3, 4), c.fixed(2, 2, 2, 1, 3)],
    ],
    "ConvTranspose": lambda c: [
        [c.x, c.fixed(4, 2, 2, 3)],
        [c.x, c.fixed(4, 2, 2, 3), c.fixed(2), {"strides": [2, 3], "output_padding": [1, 2]}],
    ],
    **_each(
        "AveragePool MaxPool LpPool",
        lambda c: [
            [c.x],
            [
                c.x,
                {"strides": [2, 2], "pads": [1, 0, 1, 0]}
                | ({"ceil_mode": 1} if "ceil_mode" in c.schema.attributes else {}),
            ],
        ],
    ),
    "MaxUnpool": _unpool,
    "MaxRoiPool": lambda c: [[c.x, [[index, *box] for index, box in enumerate(ROIS)]]],
    "RoiAlign": lambda c: [[c.x, ROIS, [1, 0]]],
    "AffineGrid": lambda c: [[c.given(2, 2, 3), [2, 1, 3, 4]]],
    "GridSample": lambda c: [[c.x, c.given(2, 3, 5, 2, second=True, change=lambda y: y * 0.45)]],
    "Resize": _resize,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": lambda c: (
        [[c.x, 0.25, np.array(0 if c.dtype == "int32" else 3, c.dtype)], [c.x, 0.5]]
        + [[c.x, [0.5, 1.0, 0.1, 2.0], np.array([0, 3, 1, 2], c.dtype), {"axis": 1}]] * (c.opset >= 13)
    ),
    "QLinearConv": lambda c: [
        [
            *c.scaled(c.given(2, 3, 6, 4) if c.attributes.get("channels_last") else c.x),
            *c.scaled(_filters(c)),
            *c.scale(0.037),
            c.fixed(6, dtype="int32"),
        ]
    ],
    "QLinearMatMul": lambda c: [[*c.scaled(c.x), *c.scaled(c.fixed(6, 5)), *c.scale(0.037)]],
    "QGemm": lambda c: [
        [*c.scaled(_matrices(c)[0]), *c.scaled(_matrices(c)[1]), c.fixed(5, dtype="int32"), *output]
        for output in (c.scale(0.037), [])
    ],
    **_each(
        "QLinearAdd QLinearMul",
        lambda c: [[*c.scaled(c.x), *c.scaled(y, 0.02), *c.scale(0.037)] for y in (c.y, c.x)],
    ),
    **_each(
        "QLinearSigmoid QLinearLeakyRelu QLinearAveragePool QLinearGlobalAveragePool QLinearReduceMean",
        lambda c: [[*c.scaled(c.x), *c.scale(0.037)]],
    ),
    "QLinearSoftmax": lambda c: [
        [*c.scaled(c.x), np.float32(1 / 256), np.array(np.iinfo(c.dtype).min, c.dtype)]
    ],
    "QLinearConcat": lambda c: [[*c.scale(0.05), *c.scaled(c.x), *c.scaled(c.y, 0.037)]],
    "QLinearWhere": lambda c: [
        [c.given(dtype="bool"), *c.scaled(c.x), *c.scaled(c.y, 0.02), *c.scale(0.037)]
    ],
}


def _version(operator, opset):
    """That of the operator in an opset; None if it has none there."""
    if not onnx.defs.has(operator, opset):
        return None
    schema = onnx.defs.get_schema(operator, opset)
    return None if schema.deprecated and operator != "GroupNormalization" else schema


def _form(schema):
    """Versions of one form differ only in their types."""
    is_later = schema.since_version >= NEW_MEANING.get(schema.name, 0)
    return sorted(schema.attributes), [each.name for each in (*schema.inputs, *schema.outputs)], is_later


def _allows_type(schema, position, dtype):
    if schema is None or not schema.inputs:
        return True
    return (
        f"tensor({dtype.replace('float32', 'float').replace('float64', 'double')})"
        in schema.inputs[position].types
    )


def _has_value(operator, opset, name, value):
    """Whether the opset has that value."""
    if operator == "GridSample" and value in ("linear", "bilinear", "cubic", "bicubic"):
        return value.startswith("bi") == (opset < 20)
    if name == "sorted":  # unsorted, their order is the runtime's own
        return value
    if value == "tf_half_pixel_for_nn":
        return opset < 13
    first = {"wrap": 19, "half_pixel_symmetric": 19, "max": 18, "min": 18}
    if isinstance(value, str):
        return operator == "RoiAlign" or opset >= first.get(value, 0)
    return opset >= 11 or name not in ("axis", "axes") or np.min(value) >= 0


def _cases_of(operator, domain, opset, is_newest):
    signature = table.DOMAINS[domain][operator]
    schema = None if domain else _version(operator, opset)
    names = (
        {*schema.attributes, *(each.name.replace("K", "k") for each in schema.inputs)}
        if schema
        else signature.attributes
    )
    listed = {name: values for name, values in signature.attributes.items() if name in names}
    required = [
        name for name in listed if schema and name in schema.attributes and schema.attributes[name].required
    ]
    base = {name: listed[name][0] for name in (*required, *REQUIRED.get(operator, ())) if listed.get(name)}
    types = [dtype for dtype in signature.types if _allows_type(schema, signature.typed, dtype)]
    first = Case(operator, domain, opset, types[0], base, net=Model(opset))
    yield from (
        Case(operator, domain, opset, types[0], base, variant)
        for variant in range(len(first.operand_lists()))
    )
    yield from (Case(operator, domain, opset, dtype, base) for dtype in types[1:] if is_newest)
    for name, values in listed.items():
        default = schema.attributes[name].default_value if schema and name in schema.attributes else None
        tested = [base.get(name), helper.get_attribute_value(default) if default and default.type else None]
        for value in values:
            is_new = value not in tested and not (isinstance(value, str) and value.encode() in tested)
            if is_new and _has_value(operator, opset, name, value):
                yield Case(operator, domain, opset, types[0], base | {name: value})


def untested_forms():
    return [
        (operator, opset)
        for operator in table.STANDARD
        for opset in range(OPSETS[0], OPSETS[-1])
        if (schema := _version(operator, opset))
        and _form(schema) not in [_form(other) for each in OPSETS if (other := _version(operator, each))]
    ]


def all_cases():
    for operator in (each for each in table.STANDARD if each != "NonMaxSuppression"):  # ours is padded
        forms = []
        for opset in reversed(OPSETS):
            schema = _version(operator, opset)
            if schema and _form(schema) not in forms:
                yield from _cases_of(operator, "", opset, is_newest=not forms)
                forms.append(_form(schema))
    for operator in table.MICROSOFT:
        yield from _cases_of(operator, MICROSOFT, 17, is_newest=True)
