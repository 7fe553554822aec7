"""Layers that Relax has no operators for, such as an LSTM with TFLM's rounding.

`emit_layer` writes one as the composite function that the partitioner would have made of it, so it is
offloaded as any match is. The layer travels in that function's attributes, as TVM's own maps and constants.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from pkgutil import resolve_name
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.layers import Graph, Layer, Quantization, Tensor
from tvm_cmsis_ext.relax.expressions import constant, is_constant, values_of
from tvm_cmsis_ext.relax.match import tensor_of
from tvm_cmsis_ext.relax.patterns.vocabulary import COMPILER
from tvm_cmsis_ext.relax.rewriting import Builder

_LAYER = f"{COMPILER}.layer"


def emit_layer(
    kind: type[Layer],
    operands: Sequence[relax.Expr],
    results: Sequence[relax.TensorType],
    quantizations: Sequence[Quantization | None] = (),
    **fields: Any,
) -> list[relax.Expr]:
    """Emits a layer with these fields, and gives its results. `Unsupported` says which rule it breaks.

    `quantizations` belong to the operands and then to the results. A field may hold numbers, text, arrays,
    the records of `layers`, sequences of those, or a module, which the layer will see as a `Graph`.
    """
    builder, name = Builder.current(), f"{COMPILER}.{kind.__name__}"
    operands = list(map(builder.normalize, operands))
    # Constants stay inside, where a region's code generator can see them.
    seen = [each if is_constant(each) else relax.Var("input", each.ty) for each in operands]
    tensors = [tensor_of(each) for each in (*seen, *(relax.Var("result", each) for each in results))]
    quantizations = quantizations or [None] * len(tensors)
    if not any(isinstance(field, tvm.IRModule) for field in fields.values()):
        _layer(kind, tensors, len(operands), quantizations, fields)
    fields.setdefault("label", builder.label)
    stored = _stored([kind, quantizations, list(fields.items())])
    inner, attributes = relax.BlockBuilder(), {"Composite": name, "Primitive": True, _LAYER: stored}
    with inner.function("main", [each for each in seen if not is_constant(each)], attributes, private=True):
        with inner.dataflow():
            call = relax.op.call_pure_packed(name, *seen, ty_args=[relax.TupleType(list(results))])
            result = inner.emit_output(call)
        inner.emit_func_output(result)
    function = builder.add_func(inner.get()["main"], kind.__name__)
    called = builder.emit(function(*(each for each in operands if not is_constant(each))))
    return [builder.emit(relax.TupleGetItem(called, index)) for index in range(len(results))]


def holds_layer(function: relax.Function) -> bool:
    return _LAYER in (function.attrs or ())


def layer_in(
    function: relax.Function, inputs: Sequence[Tensor], outputs: Sequence[Tensor],
    lower: Callable[[tvm.IRModule], Graph],
) -> Layer:  # fmt: skip
    """The layer that `emit_layer` wrote as `function`, on these tensors."""
    kind, quantizations, named = _restored(function.attrs[_LAYER])
    fields = {name: lower(field) if isinstance(field, tvm.IRModule) else field for name, field in named}
    return _layer(kind, [*inputs, *outputs], len(inputs), quantizations, fields)


def _layer(
    kind: type[Layer], tensors: Sequence[Tensor], inputs: int, quantizations: Sequence[Quantization | None],
    fields: Mapping[str, Any],
) -> Layer:  # fmt: skip
    pairs = zip(tensors, quantizations, strict=True)
    known = tuple(dataclasses.replace(tensor, quantization=each) for tensor, each in pairs)
    output, *more = known[inputs:]
    return kind(inputs=known[:inputs], output=output, more_outputs=tuple(more), **fields).checked()


def _stored(value: Any) -> Any:
    """A value as TVM can compare and print it: a class is its name, and a record also has its parts."""
    if isinstance(value, type):
        return {"class": f"{value.__module__.removeprefix(layers.__name__)}:{value.__name__}"}
    if dataclasses.is_dataclass(value):
        parts = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif hasattr(value, "_asdict"):
        parts = value._asdict()
    elif isinstance(value, Enum):
        parts = {"value": value.value}
    elif isinstance(value, list | tuple):
        return list(map(_stored, value))
    elif isinstance(value, np.ndarray):
        return constant(value)
    else:
        return value.item() if isinstance(value, np.generic) else value
    return _stored(type(value)) | {"parts": _stored(list(parts.items()))}


def _restored(value: Any) -> Any:
    if isinstance(value, tvm.ir.Map):
        kind = resolve_name(layers.__name__ + value["class"])
        return kind(**dict(_restored(value["parts"]))) if "parts" in value else kind
    if isinstance(value, tvm.ir.Array):
        return tuple(map(_restored, value))
    return values_of(value) if is_constant(value) else value
