"""Turns the C that TVM writes for one function into the body of a `Fallback` layer."""

import re
import textwrap
from collections.abc import Iterable

import numpy as np

from tvm_cmsis_ext.codegen.writers.literals import real_operand
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.layers import Fallback, Tensor

FUNCTION = "layer"  # what TVM is to call the function

_LARGEST_STACK_ARRAY = 64  # bytes
_ARRAY = re.compile(r"^( *)(?:alignas\(\d+\) )?(\w+) (\w+)\[(\d+)\];$", re.MULTILINE)
_MARKER = re.compile(r"\bexact_(float32|float64)_([0-9a-f]+)\(\)")
_C_TYPES = {"float": "float32", "double": "float64"}


def parameter_names(inputs: int) -> list[str]:
    return [*(f"input{position}" for position in range(inputs)), "output"]


def float_marker(value: float, dtype: str) -> str:
    """The name of a function to call in place of a literal, which TVM would cut to 7 digits."""
    with np.errstate(over="ignore"):
        return f"exact_{dtype}_{np.array(value, dtype).tobytes().hex()}"


def no_plain_c(operator: str, inputs: Iterable[Tensor], reason: str) -> ModelError:
    """The error for an operator that TVM cannot compile either. TVM's own message is of no use to a user."""
    operands = ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in inputs)
    return ModelError(
        f"{operator} cannot be compiled: TVM has no plain C for it with these attributes and operands "
        f"({operands}), and it is not offloaded. {reason}"
    )


def fallback_layer(
    source: str,
    inputs: tuple[Tensor, ...],
    output: Tensor,
    operators: tuple[str, ...],
    reason: str,
    products: int,
) -> Fallback:
    """`source` defines `FUNCTION`, of pointers called `parameter_names`, and keeps temporaries in arrays."""
    definition = re.search(rf"\b{FUNCTION}\([^;{{]*\) {{\n(.*?)^}}", source, re.DOTALL | re.MULTILINE)
    if definition is None or re.search(r"\bTVM|\btvm[._]|\bhalf\b", definition[1]):
        raise no_plain_c(operators[0], inputs, reason)
    scratch_bytes = stack_bytes = 0

    def placed(array: re.Match[str]) -> str:
        nonlocal scratch_bytes, stack_bytes
        indent, kind, name, length = array.groups()
        size = -(-int(length) * np.dtype(_C_TYPES.get(kind, kind.removesuffix("_t"))).itemsize // 8) * 8
        if size <= _LARGEST_STACK_ARRAY:
            stack_bytes += size
            return array[0]
        scratch_bytes += size
        return f"{indent}{kind} *{name} = (void *)((char *)scratch + {scratch_bytes - size});"

    body = textwrap.dedent(definition[1]).removesuffix("return 0;\n")
    body = _MARKER.sub(_literal, _ARRAY.sub(placed, re.sub(r"\bbool\b", "uint8_t", body)))
    return Fallback(
        inputs=inputs,
        output=output,
        operators=operators,
        reason=reason,
        body=re.sub(r"^ +", lambda indent: indent[0] * 2, body, flags=re.MULTILINE).rstrip(),
        scratch_bytes=scratch_bytes,
        stack_bytes=stack_bytes,
        macs=products,
    )


def _literal(marker: re.Match[str]) -> str:
    """The shortest decimal that reads back as the same number."""
    dtype, bits = marker.groups()
    return real_operand(np.frombuffer(bytes.fromhex(bits), dtype)[0])
