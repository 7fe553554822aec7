"""Holds a model against the table of operators, and lists in one message all that cannot be compiled."""

import tflite

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import custom
from tvm_cmsis_ext.importers.refusal import refuse
from tvm_cmsis_ext.importers.tflite.custom import registration
from tvm_cmsis_ext.importers.tflite.model import NUMERIC_TYPES, Model, OperatorInfo
from tvm_cmsis_ext.importers.tflite.operators import ON_COMPLEX, OPERATORS, Computes, Entry, Signature

_ON_VARIABLES = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
_FULL_INTEGER = "convert it again with a representative dataset, for full integer quantization"
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", "BATCH_MATMUL")
_ENUMERATIONS = {
    "fusedActivationFunction": tflite.ActivationFunctionType,
    "padding": tflite.Padding,
    "quantizedBiasType": tflite.TensorType,
    "weightsFormat": tflite.FullyConnectedOptionsWeightsFormat,
}


def check(model: Model, in_relay: bool = False) -> None:
    """Refuses a model in one message that lists every operator that cannot be compiled, and what to do."""
    if label := next((tensor.label for tensor in model.inputs if tensor.dtype == "complex64"), None):
        raise ModelError(
            f"the input {label!r} is complex: give the model its real and imaginary parts instead"
        )
    refuse((operator.name, _refusal(operator, in_relay)) for operator in model.operators)


def signature_of(operator: OperatorInfo) -> Signature:
    position = OPERATORS[operator.name].operand
    operand = operator.inputs[position] if position < len(operator.inputs) else None
    source, result = (
        operand.dtype if operand else "none",
        operator.outputs[0].dtype if operator.outputs else "none",
    )
    return source.replace("complex64", "float32"), result.replace("complex64", "float32")


def _refusal(operator: OperatorInfo, in_relay: bool) -> str | None:
    if registration(operator):
        return "a registered operator compiles with Relax only" if in_relay else None
    if operator.name not in OPERATORS:
        return _unlisted_operator(operator)
    entry, signature = OPERATORS[operator.name], signature_of(operator)
    if "none" in signature and not any("none" in listed for listed in entry.signatures):
        return "an operator lacks its inputs or outputs; the file is corrupt"
    if advice := _odd_tensors(operator, entry) or _doubt(operator):
        return advice
    types = " to ".join(dict.fromkeys(signature))
    if signature not in entry.signatures:
        return f"not supported on {types}; docs/operators.md lists the types of each operator"
    if in_relay and (signature in entry.relax_only or any(each.is_variable for each in operator.outputs)):
        return f"on {types} it compiles with Relax only; docs/migration.md sets up that environment"
    return _unlisted_option(operator, entry)


def _unlisted_operator(operator: OperatorInfo) -> str:
    name = operator.name
    if operator.is_custom and name == "'ethos-u'":
        return "Vela has already compiled this file for an Ethos-U; use the model that Vela was given"
    if operator.is_custom:
        return custom.ADVICE
    if "LSTM" in name or "RNN" in name:
        return "TFLM lacks it too; export it as a WHILE loop, or unrolled (unroll=True in Keras)"
    return "not supported; export the model without it, and compute it in your own code"


def _odd_tensors(operator: OperatorInfo, entry: Entry) -> str | None:
    tensors = operator.tensors
    codes = {tensor.dtype for tensor in tensors if tensor.holds_codes}
    known: tuple[str, ...] = (*NUMERIC_TYPES, "resource") if operator.name in _ON_VARIABLES else NUMERIC_TYPES
    known += ("complex64",) * (operator.name in ON_COMPLEX)
    if any(tensor.dtype == "complex64" for tensor in tensors) and "complex64" not in known:
        return "not supported on complex numbers; take their COMPLEX_ABS, REAL or IMAG first"
    if odd := next((tensor.dtype for tensor in tensors if tensor.dtype not in known), None):
        return f"{odd} tensors are not supported; convert the model with int8 weights and activations"
    takes_int4 = operator.name in _WEIGHTED[:3] and operator.outputs[0].dtype != "int16"
    if any(tensor.is_packed and not (takes_int4 and tensor is operator.inputs[1]) for tensor in tensors):
        return (
            "only the weights of int8 convolutions and dense layers may be int4; quantize the others to int8"
        )
    if any(tensor.is_sparse for tensor in tensors):
        return "sparse weights are not supported; convert the model without the sparsity optimization"
    if codes and (operator.name in _WEIGHTED or entry.has_state) and operator.outputs[0].dtype == "float32":
        return f"dynamic-range quantization is not supported; {_FULL_INTEGER}"
    if entry.quantized is Computes.ON_REALS and "uint8" in codes:
        return f"uint8 arithmetic, from TensorFlow 1, is not supported; {_FULL_INTEGER} to int8"
    exact = {Computes.NEVER: set(), Computes.BY_TABLE: {"int8"}, Computes.IN_INT8: {"int8"}}
    if codes - exact.get(entry.quantized, codes):
        return "there is no exact integer kernel; replace it, or have the quantizer keep it in float"
    return None


def _doubt(operator: OperatorInfo) -> str | None:
    """Where TFLM ignores a part of the file, no result is safely the right one."""
    is_activated = "fusedActivationFunction" in operator.chosen_options
    if is_activated and (operator.name, operator.outputs[0].dtype) == ("ADD", "int32"):
        return "TFLM ignores a fused activation on int32, so its meaning is in doubt; use MINIMUM and MAXIMUM"
    weights = operator.inputs[1:2] if operator.name == "FULLY_CONNECTED" else ()
    if any(each and each.scales.size > 1 and each.zero_points.any() for each in weights):
        return (
            "weights with a scale for each channel have a zero point, which TFLM ignores, so their meaning "
            "is in doubt; quantize them symmetrically"
        )
    return None


def _unlisted_option(operator: OperatorInfo, entry: Entry) -> str | None:
    for option, value in operator.chosen_options.items():
        allowed = entry.options.get(option, ())
        if allowed is not None and value not in allowed:
            names = vars(_ENUMERATIONS[option]).items() if option in _ENUMERATIONS else ()
            named = next((name for name, code in names if code == value), value)
            return f"the option {option} = {named} is not supported; export the model without it"
    return None
