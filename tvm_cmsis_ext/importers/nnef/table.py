"""Every NNEF operation, type and attribute that compiles. Compound ones are replaced by their definitions.

To add one, list it here, give it a converter, and give it operands in tests/importers/test_nnef_table.py
unless it takes one image. The examples fit a tensor of shape (2, 4, 3, 6).
"""

from tvm_cmsis_ext.importers.signatures import Like, OneOf, Signature, each

SCALAR = ("float32",)
LOGICAL = ("bool",)
ALL = (*SCALAR, "int32", *LOGICAL)

_FLAG = OneOf(False, True)
_AXIS = {"axis": Like(1, 3)}
_AXES = {"axes": Like([1], [0, 3])}
_PADDED = OneOf("constant", "replicate", "reflect", "reflect-even")
_BORDER = OneOf(*_PADDED, "ignore")
_CONVOLVING = {
    "padding": Like([(1, 0), (2, 1)], []),
    "stride": Like([], [2, 2]),
    "dilation": Like([], [1, 2]),
    "groups": Like(1, 2, 0),
}
_POOLING = {
    "size": Like([1, 1, 2, 3], [2, 3, 1, 1]),
    "border": _BORDER,
    "padding": Like([(0, 0), (0, 0), (0, 0), (0, 0)], []),
    "stride": Like([], [1, 1, 2, 2]),
    "dilation": Like([], [1, 1, 1, 2]),
}
_ROUNDING = {"bits": Like(8, 4), "signed": _FLAG, "symmetric": _FLAG}

OPERATIONS = {
    **each("exp log sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh", Signature(SCALAR)),
    **each("abs sign floor ceil round sqrt rsqrt sqr rcp neg sigmoid relu prelu clamp", Signature(SCALAR)),
    **each("add sub mul div pow min max add_n lt gt le ge eq ne linear", Signature(SCALAR)),
    **each("and or not", Signature(LOGICAL)),
    **each("copy cast", Signature(ALL)),
    "select": Signature(ALL, typed=1),
    **each("concat stack gather", Signature(ALL, _AXIS)),
    **each("squeeze unsqueeze", Signature(ALL, _AXES)),
    "reshape": Signature(
        ALL, {"shape": Like([-1, 2], [0, -1]), "axis_start": Like(0, 1), "axis_count": Like(-1, 2)}
    ),
    "transpose": Signature(ALL, {"axes": Like([0, 2, 3, 1], [1, 0])}),
    "split": Signature(ALL, {**_AXIS, "ratios": Like([1, 1])}, outputs=None),
    "unstack": Signature(ALL, {"axis": Like(0)}, outputs=None),
    "slice": Signature(
        ALL,
        {
            "axes": Like([3, 1]),
            "begin": Like([1, -3]),
            "end": Like([-1, 4], [99, 3]),
            "stride": Like([], [2, 1]),
        },
    ),
    "tile": Signature(ALL, {"repeats": Like([1, 2, 1, 2])}),
    "pad": Signature(
        SCALAR,
        {"padding": Like([(0, 0), (0, 1), (2, 1), (1, -2)]), "border": _PADDED, "value": Like(0.0, 1.5)},
    ),
    **each("mean_reduce max_reduce min_reduce", Signature(SCALAR, _AXES)),
    **each("argmax_reduce argmin_reduce softmax", Signature(SCALAR, {"axes": Like([1], [2, 3])})),
    "sum_reduce": Signature(SCALAR, {**_AXES, "normalize": _FLAG}),
    "matmul": Signature(SCALAR, {"transposeA": _FLAG, "transposeB": _FLAG}),
    "batch_normalization": Signature(SCALAR, {"epsilon": Like(0.25)}),
    "local_response_normalization": Signature(
        SCALAR,
        {"size": Like([1, 3, 1, 1], [1, 1, 2, 4]), "alpha": Like(0.3), "beta": Like(0.75), "bias": Like(2.0)},
    ),
    "conv": Signature(SCALAR, {**_CONVOLVING, "border": _BORDER}),
    "deconv": Signature(
        SCALAR, {**_CONVOLVING, "border": OneOf("constant", "ignore"), "output_shape": Like([], [2, 3, 3, 5])}
    ),
    **each("max_pool avg_pool", Signature(SCALAR, _POOLING)),
    "box": Signature(SCALAR, {**_POOLING, "normalize": _FLAG}),
    "nearest_upsample": Signature(SCALAR, {"factor": Like([2, 3])}),
    "multilinear_upsample": Signature(
        SCALAR,
        {
            "factor": Like([2, 2]),
            "method": OneOf("symmetric", "asymmetric", "aligned"),
            "border": OneOf("replicate", "constant", "reflect", "reflect-even", "ignore"),
        },
    ),
    **each("zero_point_linear_quantize min_max_linear_quantize", Signature(SCALAR, _ROUNDING)),
    "linear_quantize": Signature(SCALAR, {"bits": _ROUNDING["bits"]}),
}
