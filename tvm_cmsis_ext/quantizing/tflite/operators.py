"""What each TFLite operator is to quantizing, and the integer types in which TFLM runs it well."""

from typing import NamedTuple

from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.quantizing.network import INT8, INT16, SHARES, Role


class Entry(NamedTuple):
    role: Role = Role.OTHER
    precisions: tuple[str, ...] = ()
    order: tuple[int, ...] = ()  # the file's first operands as a role wants them, with the data first


def _each(names: str, role: Role, *precisions: str, order: tuple[int, ...] = ()) -> dict[str, Entry]:
    return dict.fromkeys(names.split(), Entry(role, precisions, order))


# TFLM's int8 quotients and comparisons are coarse, and its long sums are biased, so those stay in float.
OPERATORS = {
    **_each("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED", Role.WEIGHTED, INT8, INT16),
    **_each("TRANSPOSE_CONV", Role.WEIGHTED, INT8, INT16, order=(2, 1, 3, 0)),
    **_each("RELU LEAKY_RELU RELU6 ABS", Role.RAMP, INT8, INT16),
    **_each("PRELU", Role.RAMP, INT8),
    **_each("RELU_N1_TO_1 RELU_0_TO_1 NEG", Role.RAMP),
    **_each("LOGISTIC TANH", Role.FUNCTION, INT8, INT16),
    **_each("HARD_SWISH ELU", Role.FUNCTION, INT8),
    **_each("COS EXP GELU LOG MAXIMUM MINIMUM POW RSQRT SIN SQRT SQUARE", Role.FUNCTION),
    **_each("ADD SUB", Role.SUM, INT8, INT16),
    **_each("MUL", Role.PRODUCT, INT8, INT16),
    **_each("DIV", Role.QUOTIENT),
    **_each("MEAN SUM", Role.MEAN, INT8, INT16),
    **_each("EXPAND_DIMS RESHAPE SQUEEZE", Role.VIEW, INT8, INT16),
    **_each("AVERAGE_POOL_2D MAX_POOL_2D PAD SLICE STRIDED_SLICE TRANSPOSE", Role.MOVE, INT8, INT16),
    **_each("RESIZE_NEAREST_NEIGHBOR UNPACK", Role.MOVE, INT8, INT16),
    **_each(
        "BATCH_TO_SPACE_ND BROADCAST_TO DEPTH_TO_SPACE GATHER GATHER_ND MIRROR_PAD TILE", Role.MOVE, INT8
    ),
    **_each(
        "REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR REVERSE_V2 SPACE_TO_BATCH_ND SPACE_TO_DEPTH", Role.MOVE, INT8
    ),
    **_each("SPLIT", Role.SPLIT, INT8, INT16, order=(1, 0)),
    **_each("SPLIT_V", Role.SPLIT, INT8, INT16),
    **_each("CONCATENATION", Role.JOIN, INT8, INT16),
    **_each("SELECT SELECT_V2", Role.SELECT),
    **_each("SOFTMAX", Role.SOFTMAX, INT8, INT16),
    **_each("RFFT2D", Role.TRANSFORM),
    **_each("BATCH_MATMUL", Role.OTHER, INT8, INT16),
    **_each("ARG_MAX ARG_MIN PACK SQUARED_DIFFERENCE UNIDIRECTIONAL_SEQUENCE_LSTM", Role.OTHER, INT8),
}
LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
CEILINGS = {"RELU6": 6.0, "RELU_N1_TO_1": 1.0, "RELU_0_TO_1": 1.0}
# TFLM copies or clamps their codes, so the operands need the result's quantization.
COPYING = ("CONCATENATION", "PACK", "RELU6")

FIXED_RESULTS = {"LOGISTIC": SHARES, "SOFTMAX": SHARES, "TANH": SHARES | {INT8: Quantization(1 / 128, 0)}}
