"""Checks what a converter makes, and describes the inputs and outputs of the finished module."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
from tvm.relax import Expr

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import limits
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.layers.state import Tie
from tvm_cmsis_ext.matching.ports import Interface, Port
from tvm_cmsis_ext.relax.expressions import (
    bindings_of,
    constant,
    dtype_of,
    has_fixed_shape,
    operator_of,
    shape_of,
)
from tvm_cmsis_ext.relax.operands import quantization_of
from tvm_cmsis_ext.relax.rewriting import Builder, emit, operands, outputs_of


def with_interface(
    mod: tvm.IRModule, output_labels: Sequence[str], rounding: Rounding, ties: Sequence[Tie] = ()
) -> tvm.IRModule:
    main = mod["main"]
    for label, output in zip(output_labels, outputs_of(main), strict=True):
        if 0 in shape_of(output):
            raise ModelError(f"output {label!r} is empty, with shape {shape_of(output)}")
    known = _quantizations(bindings_of(main))
    inputs = [Port(parameter.name, known.get(parameter)) for parameter in main.params]
    outputs = [Port(label, known.get(x)) for label, x in zip(output_labels, outputs_of(main), strict=True)]
    return Interface(inputs, outputs, rounding, ties=ties).attached_to(mod)


def _quantizations(bindings: dict[Expr, Expr]) -> dict[Expr, Quantization | None]:
    """What integer tensors mean: as they were quantized, or will be dequantized, wherever they move."""
    known: dict[Expr, Quantization | None] = {}
    moves = []
    for variable, call in bindings.items():
        name = operator_of(call)
        if name in ("quantize", "dequantize"):
            known.setdefault(variable if name == "quantize" else call.args[0], quantization_of(call))
        elif name and has_fixed_shape(call) and (sources := operands(call)):
            moves += [(sources[0], variable)] if dtype_of(sources[0]) == dtype_of(call) else []
    for source, target in moves + [pair[::-1] for pair in reversed(moves)]:
        if source in known:
            known.setdefault(target, known[source])
    return known


@contextmanager
def converting(kind: str, label: str) -> Iterator[None]:
    """Names an operator or a tensor in whatever goes wrong with it."""
    try:
        yield
    except Exception as error:
        cause = str(error)[:400] if isinstance(error, ModelError) else "it is malformed"
        raise ModelError(f"cannot import {kind} {label!r}: {cause}") from error


def converted(convert: Callable[[Any], Expr | list[Expr]], node: Any) -> list[Expr]:
    """An ONNX or NNEF node's results. TVM's errors speak of its internals, so ours say what it was given."""
    try:
        return checked(convert(node))
    except ModelError:
        raise
    except Exception as error:  # TVM raises many kinds
        given = [f"{dtype_of(each)} of shape {shape_of(each)}" for each in node.inputs if each is not None]
        given += [f"{name} = {value!a}" for name, value in node.attributes.items()]
        raise ModelError(f"these do not fit together: {'; '.join(given)}") from error


def checked(made: Expr | list[Expr]) -> list[Expr]:
    """Emits an operator's results, if a program can hold them. An empty one is a constant."""
    results = [emit(result) for result in (made if isinstance(made, list) else [made])]
    for result in results:
        if not has_fixed_shape(result):
            raise ModelError("its shape depends on the input's values, but every shape must be fixed")
        limits.check_shape(Builder.current().label, shape_of(result))
    return [constant(np.empty(shape_of(x), dtype_of(x))) if 0 in shape_of(x) else x for x in results]


def check_scales(scales: np.ndarray) -> None:
    if (wrong := scales[~(np.isfinite(scales) & (scales > 0))]).size:
        raise ModelError(f"a scale must be finite and positive, but is {wrong[0]}")
