"""Every ONNX operator, type and attribute that compiles.

To add one, list it here, give it a converter unless TVM's is right, and give it operands in
tests/support/onnx_cases.py unless it takes one image. The examples fit a tensor of shape (2, 4, 3, 6).
"""

from tvm_cmsis_ext.importers.onnx.types import Type
from tvm_cmsis_ext.importers.signatures import Like, OneOf, Signature, each
from tvm_cmsis_ext.layers.ranking import RANKED_TYPES

NEWEST_OPSET = 29  # a later version of an operator has not been compared

FLOAT32 = ("float32",)
FLOATS = ("float32", "float64")
BYTES = ("int8", "uint8")
SIGNED = ("int8", "int16", "int32", "int64")
INTEGERS = (*SIGNED, "uint8", "uint16", "uint32", "uint64")
NUMBERS = (*FLOATS, *INTEGERS)
SUMMABLE = (*FLOATS, "int32", "int64", "uint32", "uint64")
BOOL = ("bool",)
ALL = (*NUMBERS, *BOOL)

_FLAG = OneOf(0, 1)
_AXIS = {"axis": Like(1, -1)}
_ALPHA = {"alpha": Like(0.3, -1.5)}
_EPSILON = {"epsilon": Like(0.25)}
_STASH = {"stash_type": Like(Type.FLOAT, Type.DOUBLE)}  # sums have the operand's type, whatever this is
_NORMALIZING = {**_EPSILON, **_STASH}
_FLOAT8_ONLY = {"saturate": _FLAG, "round_mode": OneOf("up", "down", "nearest")}
_REDUCING = {"axes": Like([1], [-1, 0]), "keepdims": _FLAG, "noop_with_empty_axes": _FLAG}
_SCATTERING = {"reduction": OneOf("none", "add", "mul", "max", "min")}
_WINDOW = {
    "kernel_shape": Like([2, 3]),
    "strides": Like([2, 2]),
    "pads": Like([1, 0, 1, 2]),
    "auto_pad": OneOf("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
}
_DILATED = {**_WINDOW, "dilations": Like([1, 2])}
_CONVOLVING = {**_DILATED, "group": Like(2)}
_POOLING = {**_DILATED, "ceil_mode": _FLAG}
_AVERAGING = {**_POOLING, "count_include_pad": _FLAG}
_PRODUCT = {"alpha": Like(-0.5), "transA": _FLAG, "transB": _FLAG}
_RECURRENT = {
    "hidden_size": Like(3),
    "direction": OneOf("forward", "reverse", "bidirectional"),
    "layout": _FLAG,
    "clip": Like(0.75),
    **dict.fromkeys(("activations", "activation_alpha", "activation_beta"), Like()),
}
_CAST_TYPES = (
    *(Type.FLOAT, Type.DOUBLE, Type.BOOL, Type.INT8, Type.INT16, Type.INT32, Type.INT64),
    *(Type.UINT8, Type.UINT16, Type.UINT32, Type.UINT64),
)
_CODE_TYPES = (*(Type.UNDEFINED, Type.INT8, Type.UINT8, Type.INT16, Type.UINT16, Type.INT4, Type.UINT4),)

_ELEMENTWISE = {
    **each("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh", Signature(FLOATS)),
    **each("Ceil Floor Round Erf Exp Log Sqrt Reciprocal IsNaN", Signature(FLOATS)),
    **each("Sigmoid HardSwish Mish Softplus Softsign Mean Sum", Signature(FLOATS)),
    **each("LeakyRelu ThresholdedRelu", Signature(FLOATS, _ALPHA)),
    **each("Elu Swish", Signature(FLOAT32, _ALPHA)),
    "Celu": Signature(FLOAT32, {"alpha": Like(0.3, 2.0)}),
    **each("Expm1 Log1p", Signature(FLOAT32)),
    **each("Abs Add Sub Mul Div Max Min", Signature(NUMBERS)),
    **each("Greater GreaterOrEqual Less LessOrEqual", Signature(NUMBERS)),
    **each("Neg Relu", Signature((*FLOATS, *SIGNED))),
    **each("And Or Xor Not", Signature(BOOL)),
    **each("BitwiseAnd BitwiseOr BitwiseXor BitwiseNot", Signature(INTEGERS)),
    "BitShift": Signature(INTEGERS, {"direction": OneOf("LEFT", "RIGHT")}),
    "Cast": Signature(ALL, {"to": OneOf(*_CAST_TYPES, Type.FLOAT16), **_FLOAT8_ONLY}),
    "CastLike": Signature(ALL, _FLOAT8_ONLY),
    "Clip": Signature(NUMBERS, {"min": Like(2.0), "max": Like(1.0)}),
    "Dropout": Signature(FLOATS, {"ratio": Like(0.25), "seed": Like(1)}, outputs=2),
    "Equal": Signature(ALL),
    "Gelu": Signature(FLOATS, {"approximate": OneOf("none", "tanh")}),
    "HardSigmoid": Signature(FLOATS, {**_ALPHA, "beta": Like(0.25)}),
    "IsInf": Signature(FLOATS, {"detect_negative": _FLAG, "detect_positive": _FLAG}),
    "Mod": Signature(NUMBERS, {"fmod": _FLAG}),
    "Pow": Signature((*FLOATS, "int32", "int64")),
    "PRelu": Signature(SUMMABLE),
    "Selu": Signature(FLOAT32, {**_ALPHA, "gamma": Like(0.5)}),
    "Shrink": Signature(NUMBERS, {"bias": Like(0.25), "lambd": Like(1.5)}),
    "Sign": Signature(NUMBERS),
    "Where": Signature(ALL, typed=1),
}

_MOVING = {
    **each("Identity Size", Signature(ALL)),
    **each("Concat Flatten Gather GatherElements Scatter", Signature(ALL, _AXIS)),
    **each("Expand Tile", Signature(ALL, constants=(1,))),
    **each("Squeeze Unsqueeze", Signature(ALL, {"axes": Like([1], [-3, 0])}, constants=(1,))),
    **each("DepthToSpace SpaceToDepth", Signature(ALL, {"blocksize": Like(2), "mode": OneOf("DCR", "CRD")})),
    "GatherND": Signature(ALL, {"batch_dims": Like(1)}),
    "OneHot": Signature(NUMBERS, _AXIS, constants=(1, 2)),
    "Pad": Signature(
        ALL,
        {
            "pads": Like([0, 0, 1, 2, 0, 1, 2, 0]),
            "mode": OneOf("constant", "reflect", "edge", "wrap"),
            "value": Like(1.5),
        },
    ),
    "Reshape": Signature(ALL, {"allowzero": _FLAG}, constants=(1,)),
    "ScatterElements": Signature(ALL, {**_AXIS, **_SCATTERING}),
    "ScatterND": Signature(ALL, _SCATTERING),
    "Shape": Signature(ALL, {"start": Like(1, -2), "end": Like(-1, 9)}),
    "Slice": Signature(ALL, {"starts": Like([1, -2]), "ends": Like([99, -1]), "axes": Like([3, 1])}),
    "Split": Signature(ALL, {**_AXIS, "split": Like([1, 1]), "num_outputs": Like(2)}, outputs=None),
    "Transpose": Signature(ALL, {"perm": Like([0, 2, 3, 1])}),
    "Trilu": Signature(ALL, {"upper": _FLAG}, constants=(1,)),
}

_GENERATING = {
    "Constant": Signature(
        ALL,
        {
            "value": Like(),
            "value_float": Like(0.1),
            "value_floats": Like([0.1, -2.0]),
            "value_int": Like(2**40),
            "value_ints": Like([3, -1]),
        },
    ),
    "ConstantOfShape": Signature(("int64",), {"value": Like()}, constants=(0,)),
    "EyeLike": Signature(ALL, {"dtype": OneOf(*_CAST_TYPES), "k": Like(1, -2)}),
    "Range": Signature((*FLOATS, *SIGNED[1:]), _STASH, constants=(0, 1, 2)),
}

_REDUCTIONS = {
    **each("ArgMax ArgMin", Signature(NUMBERS, {**_AXIS, "keepdims": _FLAG, "select_last_index": _FLAG})),
    **each("ReduceMax ReduceMin", Signature((*SUMMABLE, *BYTES, *BOOL), _REDUCING, constants=(1,))),
    **each(
        "ReduceSum ReduceMean ReduceProd ReduceL1 ReduceL2 ReduceSumSquare",
        Signature(SUMMABLE, _REDUCING, constants=(1,)),
    ),
    **each("ReduceLogSum ReduceLogSumExp", Signature(FLOATS, _REDUCING, constants=(1,))),
    **each("Softmax LogSoftmax Hardmax", Signature(FLOATS, _AXIS)),
    "CumSum": Signature(
        ("float32", "int32", "int64"), {"exclusive": _FLAG, "reverse": _FLAG}, constants=(1,)
    ),
    "TopK": Signature(
        RANKED_TYPES, {**_AXIS, "k": Like(2, 1), "largest": _FLAG, "sorted": _FLAG}, outputs=2, constants=(1,)
    ),
    "NonMaxSuppression": Signature(FLOAT32, {"center_point_box": _FLAG}, outputs=2, constants=(2, 3, 4)),
    "Einsum": Signature(NUMBERS, {"equation": Like("abcd,abed->abce", "...cd,...cd")}),
    "Gemm": Signature(SUMMABLE, {**_PRODUCT, "beta": Like(2.0)}),
    "MatMul": Signature(SUMMABLE),
    "Attention": Signature(
        FLOAT32,
        {
            **dict.fromkeys(("q_num_heads", "kv_num_heads"), Like()),
            **dict.fromkeys(("left_window_size", "right_window_size"), Like(1)),
            "is_causal": _FLAG,
            "qk_matmul_output_mode": OneOf(0, 1, 2, 3),
            "scale": Like(0.3),
            "softcap": Like(1.5),
            "softmax_precision": Like(Type.FLOAT),
        },
        outputs=4,
    ),
    "RotaryEmbedding": Signature(
        FLOAT32, {"interleaved": _FLAG, "num_heads": Like(), "rotary_embedding_dim": Like(4)}
    ),
    "LSTM": Signature(
        FLOAT32, {**_RECURRENT, "input_forget": OneOf(0)}, outputs=3, constants=(1, 2, 3, 4, 7)
    ),
    "GRU": Signature(
        FLOAT32, {**_RECURRENT, "linear_before_reset": _FLAG}, outputs=2, constants=(1, 2, 3, 4)
    ),
    "RNN": Signature(FLOAT32, _RECURRENT, outputs=2, constants=(1, 2, 3, 4)),
}

_NORMALIZATIONS = {
    "BatchNormalization": Signature(
        FLOATS, {**_EPSILON, "momentum": Like(0.5), "spatial": _FLAG, "training_mode": OneOf(0)}
    ),
    "GroupNormalization": Signature(FLOATS, {**_NORMALIZING, "num_groups": Like(2, 1, 4)}),
    "InstanceNormalization": Signature(FLOATS, _EPSILON),
    "LayerNormalization": Signature(FLOATS, {**_NORMALIZING, **_AXIS}, outputs=3),
    "LRN": Signature(FLOAT32, {"size": Like(3), "alpha": Like(0.3), "beta": Like(0.5), "bias": Like(2.0)}),
    "LpNormalization": Signature(FLOATS, {**_AXIS, "p": OneOf(1, 2)}),
    "MeanVarianceNormalization": Signature(FLOATS, {"axes": Like([2, 3]), **_EPSILON}),
    "RMSNormalization": Signature(FLOATS, {**_NORMALIZING, **_AXIS}),
}

_RESIZING = {"mode": OneOf("nearest", "linear")}
_WINDOWS = {
    "Conv": Signature(FLOATS, _CONVOLVING),
    "ConvTranspose": Signature(
        FLOATS, {**_CONVOLVING, "output_padding": Like([0, 0]), "output_shape": Like([3, 7])}
    ),
    "AveragePool": Signature(FLOATS, _AVERAGING),
    "MaxPool": Signature((*FLOATS, *BYTES), {**_POOLING, "storage_order": _FLAG}, outputs=2),
    "LpPool": Signature(FLOATS, {**_POOLING, "p": Like(1, 3)}),
    **each("GlobalAveragePool GlobalMaxPool", Signature(FLOATS)),
    "GlobalLpPool": Signature(FLOATS, {"p": Like(1, 3)}),
    "MaxUnpool": Signature(
        FLOATS, {"kernel_shape": Like([2, 3]), "strides": Like([2, 2]), "pads": Like([1, 0, 0, 1])}
    ),
    "MaxRoiPool": Signature(FLOAT32, {"pooled_shape": Like([2, 2]), "spatial_scale": Like(0.5)}),
    "RoiAlign": Signature(
        FLOAT32,
        {
            "coordinate_transformation_mode": OneOf("half_pixel", "output_half_pixel"),
            "mode": OneOf("avg"),
            "output_height": Like(2),
            "output_width": Like(3),
            "sampling_ratio": Like(2),
            "spatial_scale": Like(0.5),
        },
    ),
    "AffineGrid": Signature(FLOAT32, {"align_corners": _FLAG}, constants=(1,)),
    "GridSample": Signature(
        FLOAT32,
        {
            "align_corners": _FLAG,
            "mode": OneOf("linear", "bilinear", "nearest", "cubic", "bicubic"),
            "padding_mode": OneOf("zeros", "border", "reflection"),
        },
    ),
    "Upsample": Signature((*FLOAT32, *BYTES, "int32"), {**_RESIZING, "scales": Like([1.0, 1.0, 2.0, 1.5])}),
    "Resize": Signature(
        (*FLOATS, *BYTES, *SIGNED[1:]),
        {
            **_RESIZING,
            "antialias": OneOf(0),
            "axes": Like([0, 1, 3, 2]),
            "coordinate_transformation_mode": OneOf(
                *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
                *("align_corners", "asymmetric"),
            ),
            "keep_aspect_ratio_policy": OneOf("stretch"),
            "nearest_mode": OneOf("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
            "cubic_coeff_a": Like(-0.5),  # these three matter only to modes that are not listed
            "exclude_outside": _FLAG,
            "extrapolation_value": Like(1.0),
        },
    ),
}

_BLOCKS = {"axis": Like(1, -3), "block_size": OneOf(0)}
_QUANTIZED = {
    "QuantizeLinear": Signature(
        FLOAT32,
        {
            **_BLOCKS,
            "output_dtype": OneOf(*_CODE_TYPES),
            "precision": OneOf(Type.UNDEFINED, Type.FLOAT, Type.FLOAT16),
            "saturate": _FLAG,
        },
    ),
    "DequantizeLinear": Signature(
        (*BYTES, "int16", "uint16", "int32"),
        {**_BLOCKS, "output_dtype": OneOf(Type.UNDEFINED, Type.FLOAT, Type.FLOAT16)},
    ),
    "QLinearConv": Signature(BYTES, _CONVOLVING),
    "QLinearMatMul": Signature(BYTES),
}

_TRANSFORMS = {
    "DFT": Signature(FLOAT32, {"axis": Like(2, -4), "inverse": _FLAG, "onesided": _FLAG}, constants=(1, 2)),
    "STFT": Signature(FLOAT32, {"onesided": _FLAG}, constants=(1, 2, 3)),
}

STANDARD = (
    _ELEMENTWISE | _MOVING | _GENERATING | _REDUCTIONS | _NORMALIZATIONS | _WINDOWS | _TRANSFORMS | _QUANTIZED
)

# The domain com.microsoft.
MICROSOFT = {
    **each("QLinearAdd QLinearMul QLinearSigmoid", Signature(BYTES)),
    **each("BiasGelu FastGelu Gelu", Signature(FLOAT32)),
    "QuantizeLinear": Signature(FLOAT32, {"axis": _BLOCKS["axis"]}),
    "DequantizeLinear": Signature(STANDARD["DequantizeLinear"].types, {"axis": _BLOCKS["axis"]}),
    "QLinearConv": Signature(BYTES, {**_CONVOLVING, "channels_last": _FLAG}),
    "QGemm": Signature(BYTES, _PRODUCT),
    "QLinearAveragePool": Signature(
        BYTES, {**_WINDOW, "ceil_mode": _FLAG, "count_include_pad": _FLAG, "channels_last": _FLAG}
    ),
    "QLinearGlobalAveragePool": Signature(BYTES, {"channels_last": _FLAG}),
    "QLinearConcat": Signature(BYTES, _AXIS, typed=2),
    "QLinearLeakyRelu": Signature(BYTES, _ALPHA),
    "QLinearReduceMean": Signature(BYTES, {"axes": _REDUCING["axes"], "keepdims": _FLAG}),
    "QLinearSoftmax": Signature(BYTES, {**_AXIS, "opset": Like(13, 11)}),
    "QLinearWhere": Signature(BYTES, typed=1),
    "GridSample": STANDARD["GridSample"],
    "Attention": Signature(
        FLOAT32,
        {
            **dict.fromkeys(("do_rotary", "past_present_share_buffer"), OneOf(0)),
            "mask_filter_value": Like(-2.0),
            "num_heads": Like(2),
            "qkv_hidden_sizes": Like([2, 2, 8]),
            "rotary_embedding_dim": Like(),
            "scale": Like(0.3),
            "unidirectional": _FLAG,
        },
    ),
    "MatMulInteger16": Signature(("int16",)),
    "SkipLayerNormalization": Signature(FLOAT32, _EPSILON),
    "EmbedLayerNormalization": Signature(("int32",), {**_EPSILON, "mask_index_type": Like(0)}),
}

DOMAINS = {"": STANDARD, "ai.onnx": STANDARD, "com.microsoft": MICROSOFT}
