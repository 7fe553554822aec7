"""Which TFLite operators compile, and the one message that lists those that do not."""

from tvm_cmsis_ext.importers.refusal import refuse
from tvm_cmsis_ext.importers.tflite import tables
from tvm_cmsis_ext.importers.tflite.model import CODE_TYPES, NUMERIC_TYPES, Model, OperatorInfo


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


WEIGHTED = _names("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV BATCH_MATMUL")

# Computed, when quantized, on what the codes stand for.
ON_REALS = WEIGHTED | _names("""
    ADD SUB MUL MEAN SOFTMAX RELU RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU PRELU LOGISTIC TANH HARD_SWISH
    ABS SUM SQUARED_DIFFERENCE L2_NORMALIZATION
""")

# Computed on the codes themselves, or with conversions of their own.
ON_CODES = _names("""
    QUANTIZE DEQUANTIZE AVERAGE_POOL_2D MAX_POOL_2D RELU6 MINIMUM MAXIMUM REDUCE_MAX REDUCE_MIN
    RESHAPE SQUEEZE EXPAND_DIMS SHAPE TRANSPOSE SLICE STRIDED_SLICE SPLIT SPLIT_V CONCATENATION PACK UNPACK
    TILE BROADCAST_TO FILL GATHER REVERSE_V2 PAD PADV2 MIRROR_PAD DEPTH_TO_SPACE SPACE_TO_DEPTH
    SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND RESIZE_NEAREST_NEIGHBOR RESIZE_BILINEAR ARG_MAX ARG_MIN
""")

# Quantized, a table of int8 codes.
TABULATED = frozenset(tables.FUNCTIONS)

# Left to TVM, which is exact only for tensors that are not quantized.
UNQUANTIZED = _names("""
    ADD_N CAST CEIL COS DIV EQUAL FLOOR FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL L2_POOL_2D LESS
    LESS_EQUAL LOCAL_RESPONSE_NORMALIZATION LOG_SOFTMAX LOGICAL_AND LOGICAL_NOT LOGICAL_OR NOT_EQUAL POW
    REDUCE_PROD ROUND SELECT SELECT_V2 SIN ZEROS_LIKE
""")

_CONTROL_FLOW = _names("IF WHILE CALL CALL_ONCE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE")
_FULL_INTEGER = "convert it again with a representative dataset, for full integer quantization"


def check(model: Model) -> None:
    """Refuses a model in one message that lists every operator that cannot be compiled, and what to do."""
    refuse((operator.name, _refusal(operator)) for operator in model.operators)


def _refusal(operator: OperatorInfo) -> str | None:
    name = operator.name
    tensors = [tensor for tensor in (*operator.inputs, *operator.outputs) if tensor]
    codes = [tensor for tensor in tensors if tensor.is_quantized and tensor.dtype in CODE_TYPES]
    if operator.is_custom and name == "'ethos-u'":
        return "Vela has already compiled this file for an Ethos-U; use the model that Vela was given"
    if operator.is_custom:
        return (
            "custom operators are not supported; export the model without them, and run them in your own code"
        )
    if name in _CONTROL_FLOW:
        return (
            "control flow and variables are not supported; unroll loops (unroll=True for a recurrent layer "
            "in Keras), and pass state as inputs and outputs"
        )
    if "LSTM" in name or "RNN" in name or name == "SVDF":
        return "recurrent layers are not supported; export them unrolled (unroll=True in Keras)"
    if name not in ON_REALS | ON_CODES | TABULATED | UNQUANTIZED:
        return "not supported; docs/operators.md lists the operators that can take its place"
    if not operator.inputs or not operator.outputs:
        return "an operator lacks its inputs or outputs; the file is corrupt"
    if odd := next((tensor.dtype for tensor in tensors if tensor.dtype not in NUMERIC_TYPES), None):
        return f"{odd} tensors are not supported; convert the model with int8 weights and activations"
    if any(tensor.is_sparse for tensor in tensors):
        return "sparse weights are not supported; convert the model without the sparsity optimization"
    if codes and name in WEIGHTED and any(tensor.dtype == "float32" for tensor in operator.outputs):
        return f"dynamic-range quantization is not supported; {_FULL_INTEGER}"
    if name in ON_REALS and any(tensor.dtype == "uint8" for tensor in codes):
        return f"uint8 arithmetic, from TensorFlow 1, is not supported; {_FULL_INTEGER} to int8"
    if (codes and name in UNQUANTIZED) or (name in TABULATED and any(each.dtype != "int8" for each in codes)):
        return "there is no exact integer kernel; replace it, or have the quantizer keep it in float"
    return None
