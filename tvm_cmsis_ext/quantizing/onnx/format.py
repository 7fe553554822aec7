"""Ties together the reading, writing and running of ONNX files."""

from collections.abc import Callable, Sequence
from pathlib import Path

import onnx
from onnx import helper

from tvm_cmsis_ext.checking.onnx import runner_of
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.onnx.model import read
from tvm_cmsis_ext.importers.onnx.ties import declared_ties, fix_inputs
from tvm_cmsis_ext.options import Options, input_shapes_of
from tvm_cmsis_ext.quantizing.format import Format, Step
from tvm_cmsis_ext.quantizing.network import Operator, Role
from tvm_cmsis_ext.quantizing.onnx import naming, preparing, recurrent
from tvm_cmsis_ext.quantizing.onnx.branches import take_branches
from tvm_cmsis_ext.quantizing.onnx.placement import with_quantizers
from tvm_cmsis_ext.quantizing.onnx.reading import network_of
from tvm_cmsis_ext.quantizing.onnx.writing import model_of
from tvm_cmsis_ext.quantizing.plan import Plan
from tvm_cmsis_ext.quantizing.ties import tied

_KINDS = {Role.SUM: "Add", Role.PRODUCT: "Mul"}


class Onnx(Format):
    runtime, suffix, mixes_precisions = "onnxruntime", ".onnx", True
    with_quantizers = staticmethod(with_quantizers)

    def __init__(self, path: Path, options: Options) -> None:
        model = read(path)
        if any("Quantize" in node.op_type or "QLinear" in node.op_type for node in model.graph.node):
            raise ModelError("the model is already quantized, wholly or in part: compile it as it is")
        fix_inputs(model, options.get("fix") or {})
        preparing.fix_shapes(model, input_shapes_of(options))
        take_branches(model)
        self._aliases = naming.name_by_module(model)
        model = preparing.simplified(model)
        if recurrent.spell_out(model, network := network_of(model)):
            network = network_of(model := preparing.simplified(model))
        self.network = tied(network, options, declared_ties(model))
        model.ClearField("graph")
        self._header = model

    def operator(self, role: Role, inputs: Sequence[str], output: str) -> Operator:
        return Operator(_KINDS[role], tuple(inputs), (output,), helper.make_node(_KINDS[role], [], []), role)

    def write(self, plan: Plan) -> bytes:
        return model_of(plan, self._header).SerializeToString()

    def load(self, plan: Plan, watched: Sequence[str]) -> Callable[[], Step]:
        model = model_of(plan, self._header)
        model.graph.output.extend(
            onnx.ValueInfoProto(name=n) for n in watched if n not in plan.network.outputs
        )
        step = runner_of(model)
        return lambda: step

    def names_of(self, operator: Operator) -> Sequence[str]:
        # What spells a recurrent operator is named after it.
        names = [*operator.outputs, *(name.rpartition("/")[0] for name in operator.outputs)]
        return [alias for name in names for alias in (*self._aliases.get(name, ()), name) if alias]
