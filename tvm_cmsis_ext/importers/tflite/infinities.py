"""TFLM clamps the result of every float operator that could have a fused activation to the finite floats.

That decides whether a masked row or a division by zero ends in numbers or in NaN. It costs cycles, so it is
compiled only where ordinary data can make a value infinite.
"""

from collections.abc import Iterable

import numpy as np

from tvm_cmsis_ext.importers.tflite.model import OperatorInfo, TensorInfo
from tvm_cmsis_ext.importers.tflite.operators import OPERATORS, REGISTERED, Computes

LARGEST = float(np.finfo(np.float32).max)
_POLES = {"DIV": 1, "LOG": 0, "RSQRT": 0, "POW": 0}  # the operand that must not be zero
_CARRYING = ("ADD", "SUB", "MUL", "DIV", "NEG", "ADD_N")


def clamped_results(operators: Iterable[OperatorInfo]) -> set[TensorInfo]:
    huge, nonzero, clamped = set[TensorInfo](), set[TensorInfo](), set[TensorInfo]()

    def is_huge(tensor: TensorInfo | None) -> bool:
        if tensor and tensor.data is not None and "float" in tensor.dtype:
            return bool((np.abs(tensor.data, dtype=np.float32) > LARGEST / 2).any())
        return tensor in huge

    def is_nonzero(tensor: TensorInfo | None) -> bool:
        return bool(tensor.data.all()) if tensor and tensor.data is not None else tensor in nonzero

    for operator in operators:
        name, entry, inputs = operator.name, OPERATORS.get(operator.name, REGISTERED), operator.inputs
        results = [each for each in operator.outputs if each.dtype == "float32"]
        if not results:
            continue
        if name in ("ADD", "MAXIMUM", "SQRT") and any(map(is_nonzero, inputs)):  # an epsilon
            nonzero.update(results)
        poles = inputs[_POLES[name] :][:1] if name in _POLES else ()
        is_source, is_reached = name == "EXP" or not all(map(is_nonzero, poles)), any(map(is_huge, inputs))
        if is_source or (is_reached and (name in _CARRYING or entry.quantized is Computes.ON_CODES)):
            huge.update(results)
        if (is_source or is_reached) and "fusedActivationFunction" in entry.options and not entry.has_state:
            clamped.update(results)
    return clamped
