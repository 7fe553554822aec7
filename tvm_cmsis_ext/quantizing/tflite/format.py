"""Ties together the reading, writing and running of TFLite files."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from tvm_cmsis_ext.checking import litert
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.c_array import model_bytes
from tvm_cmsis_ext.importers.tflite.model import CALLING, packed, read
from tvm_cmsis_ext.options import Options, input_shapes_of
from tvm_cmsis_ext.quantizing.format import Format, Step, Values
from tvm_cmsis_ext.quantizing.network import INT8, Network, Operator, Role
from tvm_cmsis_ext.quantizing.plan import Plan
from tvm_cmsis_ext.quantizing.tflite import reading, writing
from tvm_cmsis_ext.quantizing.tflite.file import File, node_with, stored
from tvm_cmsis_ext.quantizing.tflite.loops import with_bodies
from tvm_cmsis_ext.quantizing.ties import tied

_KINDS = {Role.SUM: ("ADD", "AddOptions"), Role.PRODUCT: ("MUL", "MulOptions")}


class TFLite(Format):
    runtime, suffix, mixes_precisions = "LiteRT", ".tflite", False
    with_quantizers = staticmethod(reading.with_quantizers)

    def __init__(self, path: Path, options: Options) -> None:
        checked = read(model_bytes(path))
        if any(tensor.is_quantized for tensor in checked.tensors):
            raise ModelError(f"{path} is already quantized, wholly or in part: start from the float model")
        self._model = model = flatbuffer_utils.read_model_from_bytearray(checked.contents)
        _add_biases(model)
        network = tied(reading.network_of(model, checked.input_shapes(input_shapes_of(options))), options)
        self.network = with_bodies(network, model, checked)

    def operator(self, role: Role, inputs: Sequence[str], output: str) -> Operator:
        kind, options = _KINDS[role]
        return Operator(kind, tuple(inputs), (output,), node_with(options), role)

    def write(self, plan: Plan) -> bytes:
        writer = self._written(plan)
        if not plan.network.is_body:
            ports = (*plan.network.inputs, *plan.network.outputs)
            writer.graph.file.sign({name: writer.operand(plan.port(name)) for name in ports})
        return packed(writer.graph.file.model)

    def _written(self, plan: Plan) -> writing.Writer:
        calls = any(each.kind in CALLING and not each.loop for each in plan.network.operators)
        return writing.Writer(plan, File(self._model, keeps_subgraphs=calls)).write()

    def load(self, plan: Plan, watched: Sequence[str]) -> Callable[[], Step]:
        writer = self._written(plan)
        places = {name: writer.operand(plan.tensor(name)) for name in watched}
        writer.graph.table.outputs = outputs = list(
            dict.fromkeys([*writer.graph.table.outputs, *places.values()])
        )
        file = packed(writer.graph.file.model)

        def step(runtime: litert.Runtime, given: Values) -> Values:
            found = dict(
                zip(outputs, runtime.invoke([given[name] for name in plan.network.inputs]), strict=True)
            )
            return {name: found[index] for name, index in places.items()}

        return lambda: partial(step, litert.Runtime(file))

    def options_to_compile(self, network: Network) -> Options:
        return {
            "state": {
                network.outputs.index(output): network.inputs.index(fed)
                for output, fed in network.states.items()
            }
        }

    def takes_int4(self, operator: Operator, precision: str) -> bool:
        return (
            precision == INT8
            and operator.kind != "TRANSPOSE_CONV"
            and super().takes_int4(operator, precision)
        )

    def shares_int4_scale(self, operator: Operator) -> bool:
        return operator.kind == "FULLY_CONNECTED"


def _add_biases(model: Any) -> None:
    """TFLM runs a convolution that has none, and LiteRT does not."""
    graph = model.subgraphs[0]
    for node in graph.operators:
        axis = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3}.get(reading.kind_of(model, node))
        if axis is not None and min(node.inputs[2:], default=-1) < 0:
            filters = graph.tensors[node.inputs[1]].shape[axis]
            node.inputs = [*node.inputs[:2], len(graph.tensors)]
            graph.tensors.append(
                schema.TensorT([filters], buffer=stored(model, np.zeros(filters, np.float32)))
            )
