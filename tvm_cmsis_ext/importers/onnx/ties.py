"""Inputs of an ONNX model that the caller does not give: fixed ones, and state that the file declares."""

import json
from collections.abc import Sequence

import onnx
from onnx import helper, numpy_helper

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.onnx.model import inputs_of, rename_reads
from tvm_cmsis_ext.layers.naming import Fixes, fixed_values, position_of
from tvm_cmsis_ext.layers.state import Tie

_STATE = "tvm_cmsis_ext.state"  # the key of a list of ties, as JSON, in the model's metadata


def fix_inputs(model: onnx.ModelProto, fix: Fixes) -> None:
    """Makes inputs constants, in place. They keep their positions, but nothing reads them."""
    graph, inputs = model.graph, inputs_of(model.graph)
    labels = [entry.name for entry in inputs]
    for position, value in {position_of(key, labels, "input"): each for key, each in fix.items()}.items():
        entry, label = inputs[position], labels[position]
        kind = entry.type.tensor_type
        shape = [axis.dim_value for axis in kind.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type).name
        values = fixed_values(value, dtype, None, label)
        if values.ndim != len(shape) or all(shape):  # else the value gives the dynamic lengths
            values = fixed_values(value, dtype, [length or 1 for length in shape], label)
        entry.CopyFrom(helper.make_tensor_value_info(label, kind.elem_type, values.shape))
        graph.initializer.append(numpy_helper.from_array(values, f"{label}, fixed"))
        rename_reads(graph, {label: graph.initializer[-1].name})


def declare_ties(model: onnx.ModelProto, ties: Sequence[Tie]) -> None:
    """Has every command treat the model as if it were given `--state` for each."""
    others = {entry.key: entry.value for entry in model.metadata_props}
    helper.set_model_props(model, others | {_STATE: json.dumps([tie._asdict() for tie in ties])})


def declared_ties(model: onnx.ModelProto) -> list[Tie]:
    text = next((entry.value for entry in model.metadata_props if entry.key == _STATE), "[]")
    try:
        return [
            Tie(str(tie["output"]), str(tie["input"]), tuple(map(float, tie["initial"])))
            for tie in json.loads(text)
        ]
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(
            f"the model's metadata {_STATE} is not a list of outputs, inputs and values"
        ) from error
