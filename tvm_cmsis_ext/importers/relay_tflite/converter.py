"""Runs TVM's TFLite converter one operator at a time, and checks what it gives."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relay
from tvm.relay.frontend.common import ExprTable
from tvm.relay.frontend.tflite import OperatorConverter, TensorWrapper

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.c_array import model_bytes
from tvm_cmsis_ext.importers.input_shapes import InputShapes
from tvm_cmsis_ext.importers.relay_tflite.node import RelayNode, activated, qnn_operands, reshaped
from tvm_cmsis_ext.importers.relay_tflite.overrides import OVERRIDES
from tvm_cmsis_ext.importers.tflite import support
from tvm_cmsis_ext.importers.tflite.dilation import with_dilations
from tvm_cmsis_ext.importers.tflite.model import Model, OperatorInfo, TensorInfo, read
from tvm_cmsis_ext.importers.tflite.operators import Computes, named
from tvm_cmsis_ext.importers.tflite.reading import TensorHooks, blaming, checked_shape, reduction_of
from tvm_cmsis_ext.relay.expressions import constant, describe, operator_of, sorted_nodes, typed
from tvm_cmsis_ext.relay.patterns import refusals

# TVM's code for these is TFLM's on codes too. Any other quantized operator has to become a layer.
EXACT_ON_CODES = named(Computes.ON_CODES) - {"AVERAGE_POOL_2D", "RESIZE_BILINEAR"}
# TVM's converter is shown these as working on plain integers.
WITHOUT_QUANTIZATION = EXACT_ON_CODES - {"MAX_POOL_2D", "PAD", "PADV2", "CONCATENATION"}
# These may stand beside the operators that a layer takes.
EXACT_IN_TVM = ("clip", "broadcast_to")


def load(path: Path, input_shapes: InputShapes = None) -> tvm.IRModule:
    return convert(model_bytes(path), input_shapes)


def convert(contents: bytes, input_shapes: InputShapes = None) -> tvm.IRModule:
    """A .tflite file's main graph as a Relay module, with its weights as constants."""
    model = read(contents)
    support.check(model, in_relay=True)
    parameters = [
        relay.var(tensor.label, shape=shape, dtype=tensor.dtype)
        for tensor, shape in zip(model.inputs, model.input_shapes(input_shapes), strict=True)
    ]
    outputs = _Converter(model, dict(zip(model.inputs, parameters, strict=True))).outputs()
    attributes = tvm.ir.make_node("DictAttrs", **model.interface.as_attributes())
    body = outputs[0] if len(outputs) == 1 else relay.Tuple(outputs)
    return tvm.IRModule.from_expr(relay.Function(parameters, body, attrs=attributes))


class _Constants(ExprTable):
    def new_const(
        self, value: Any, shape: Any = None, dtype: str = "float32", source_name: Any = None
    ) -> relay.Expr:
        return relay.const(value, dtype)


class _Converter(TensorHooks, OperatorConverter):
    """Each operator is converted on stand-ins for its inputs, so that it can be typed on its own."""

    def __init__(self, model: Model, parameters: Mapping[TensorInfo, relay.Var]) -> None:
        super().__init__(model.table, model.table.Subgraphs(0), _Constants())
        self.file = model
        self.stand_ins: dict[TensorInfo, relay.Expr] = dict(parameters)
        self.computed: dict[relay.Var, relay.Expr] = {}
        self.refused: list[str] = []

    def outputs(self) -> list[relay.Expr]:
        for operator in with_dilations(self.file):
            with blaming(operator):
                for tensor, expr in zip(operator.outputs, self._converted(operator), strict=True):
                    self._bind(operator, tensor, expr)
        if self.refused:
            listed = "".join(f"\n  {line}" for line in self.refused)
            raise ModelError(f"these operators cannot be compiled exactly through Relay:{listed}")
        return [self.computed.get(each, each) for each in map(self._stand_in, self.file.outputs)]

    def _converted(self, operator: OperatorInfo) -> list[relay.Expr]:
        self.node = node = RelayNode(operator, self._stand_in, self.file)
        own = OVERRIDES.get(operator.name)
        result = own(node) if own else self.convert_map[operator.name](operator.table)
        return list(result) if isinstance(result, relay.expr.TupleWrapper | list) else [result]

    def _bind(self, operator: OperatorInfo, tensor: TensorInfo, expr: relay.Expr) -> None:
        if tensor in self.stand_ins or tensor.data is not None:
            raise ModelError("its output already has a value")
        function = typed(expr)
        result = describe(function.body)
        shape = checked_shape(self.file, tensor, result.dtype, result.shape)
        expr = reshaped(expr, result.shape, shape)
        if operator.name in ("AVERAGE_POOL_2D", "MEAN") and tensor.holds_codes and not function.params:
            raise ModelError("on a quantized constant it is exact with Relax only")
        is_rescaling = operator.name == "QUANTIZE" and operator_of(expr) == "qnn.requantize"
        if (is_rescaling or operator.name not in EXACT_ON_CODES) and tensor.holds_codes:
            if reason := _why_inexact(function.body):
                self.refused.append(f"{operator.name} {tensor.label!r}: {reason}")
        elif not function.params:
            folded = relay.transform.FoldConstantExpr(typed(expr).body, tvm.IRModule(), fold_qnn=True)
            if isinstance(folded, relay.Constant):
                self.stand_ins[tensor] = folded
                return
        self.stand_ins[tensor] = relay.var(tensor.label, shape=shape, dtype=tensor.dtype)
        sources = {
            each: self.computed[each] for each in relay.analysis.free_vars(expr) if each in self.computed
        }
        self.computed[self.stand_ins[tensor]] = relay.bind(_labelled(expr, tensor.label), sources)

    def _stand_in(self, tensor: TensorInfo) -> relay.Expr:
        if tensor not in self.stand_ins:
            if tensor.data is None:
                raise ModelError(f"tensor {tensor.label!r} is read, but nothing has written it")
            self.stand_ins[tensor] = constant(tensor.data)
        return self.stand_ins[tensor]

    def convert_qnn_fused_activation_function(
        self, expr: relay.Expr, fused_activation_fn: int, **_: Any
    ) -> relay.Expr:
        return activated(expr, fused_activation_fn, self.node.output)

    def get_tensors(self, indices: Any) -> list[TensorWrapper]:
        wrappers = []
        for tensor in (self.file.tensors[index] for index in indices if index >= 0):
            shown = None
            if self.node.operator.name not in WITHOUT_QUANTIZATION and tensor.holds_codes:
                scale, zero_point = qnn_operands(tensor.quantization)
                shown = {"scale": scale, "zero_point": zero_point}
            wrappers.append(TensorWrapper(tensor.index, self.subgraph.Tensors(tensor.index), None, shown))
        return wrappers

    def get_tensor_value(self, tensor: TensorWrapper, is_sparse: bool = False) -> np.ndarray:
        # TVM aborts the process at an axis that is listed twice.
        if self.node.operator.name in ("MEAN", "SUM"):
            return np.array(reduction_of(self.node)[0])
        return super().get_tensor_value(tensor)


def _why_inexact(expr: relay.Expr) -> str:
    """Why no layer takes the first of an expression's calls that needs one; empty if there is none."""
    verdicts = refusals(sorted_nodes(expr)[0])
    return next((why for call, why in verdicts.items() if why and operator_of(call) not in EXACT_IN_TVM), "")


def _labelled(expr: relay.Expr, label: str) -> relay.Expr:
    span = tvm.ir.Span(tvm.ir.SourceName(label), 0, 0, 0, 0)
    return relay.Call(expr.op, expr.args, expr.attrs, span=span) if isinstance(expr, relay.Call) else expr
