"""TVM's TFLite converter, extended to quantized operators and to the files that people really export."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.relax.frontend.tflite.tflite_frontend import ExprTable, OperatorConverter, TensorWrapper

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.c_array import model_bytes
from tvm_cmsis_ext.importers.custom import CustomOperator
from tvm_cmsis_ext.importers.input_shapes import InputShapes
from tvm_cmsis_ext.importers.tflite import (
    arithmetic,
    custom,
    fourier,
    loops,
    movement,
    ranking,
    recurrent,
    signal,
    support,
    weighted,
)
from tvm_cmsis_ext.importers.tflite.composites import COMPOSITES
from tvm_cmsis_ext.importers.tflite.decoding import decode
from tvm_cmsis_ext.importers.tflite.dilation import DilatedConvolution, with_dilations
from tvm_cmsis_ext.importers.tflite.formulas import FORMULAS, reduced
from tvm_cmsis_ext.importers.tflite.infinities import LARGEST, clamped_results
from tvm_cmsis_ext.importers.tflite.model import CODE_TYPES, Model, OperatorInfo, TensorInfo, read
from tvm_cmsis_ext.importers.tflite.node import RelaxNode, real_values
from tvm_cmsis_ext.importers.tflite.operators import OPERATORS, REGISTERED, Computes
from tvm_cmsis_ext.importers.tflite.periods import Periods
from tvm_cmsis_ext.importers.tflite.reading import TensorHooks, blaming, checked_shape
from tvm_cmsis_ext.importers.tflite.tables import Tabulated, with_tables
from tvm_cmsis_ext.importers.tflite.variables import Variables
from tvm_cmsis_ext.relax import constants, qdq
from tvm_cmsis_ext.relax.expressions import array_of, constant, dtype_of, is_constant, shape_of
from tvm_cmsis_ext.relax.memory import Cell
from tvm_cmsis_ext.relax.rewriting import Builder

# TVM converts the other supported operators, and the types for which one of these gives None.
OWN_CONVERSIONS: dict[str, Callable[[RelaxNode], Any]] = {
    **FORMULAS,
    **signal.CONVERSIONS,
    **COMPOSITES,
    **ranking.CONVERSIONS,
    "CONV_2D": weighted.convolution,
    "DEPTHWISE_CONV_2D": weighted.convolution,
    "TRANSPOSE_CONV": weighted.transposed_convolution,
    "FULLY_CONNECTED": weighted.fully_connected,
    "BATCH_MATMUL": weighted.batch_matmul,
    "AVERAGE_POOL_2D": arithmetic.pool,
    "MAX_POOL_2D": arithmetic.pool,
    "ELU": arithmetic.elu,
    "GELU": arithmetic.gelu,
    "PRELU": arithmetic.prelu,
    "SUB": arithmetic.subtract,
    "SQUARED_DIFFERENCE": arithmetic.squared_difference,
    "L2_NORMALIZATION": arithmetic.l2_normalization,
    **dict.fromkeys(("MEAN", "SUM"), lambda node: reduced(node, node.real())),
    "REDUCE_MAX": arithmetic.reduce_extreme,
    "REDUCE_MIN": arithmetic.reduce_extreme,
    "REDUCE_ALL": arithmetic.reduce_truths,
    "REDUCE_ANY": arithmetic.reduce_truths,
    "QUANTIZE": arithmetic.quantize,
    "DEQUANTIZE": arithmetic.dequantize,
    "FILL": movement.fill,
    "EXPAND_DIMS": movement.expand_dims,
    "CONCATENATION": movement.concatenation,
    "GATHER_ND": movement.gather_nd,
    "EMBEDDING_LOOKUP": movement.embedding_lookup,
    "BROADCAST_ARGS": movement.broadcast_shapes,
    "PAD": movement.pad,
    "PADV2": movement.pad,
    "SPACE_TO_BATCH_ND": movement.space_to_batch,
    "BATCH_TO_SPACE_ND": movement.batch_to_space,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": recurrent.lstm,
    "SVDF": recurrent.svdf,
    "'CIRCULAR_BUFFER'": recurrent.circular_buffer,
    "'BasicClassifier'": movement.classify,
    "'TFLM_DECODE'": decode,
}


def load(path: Path, input_shapes: InputShapes = None) -> tvm.IRModule:
    return convert(model_bytes(path), input_shapes)


def convert(contents: bytes, input_shapes: InputShapes = None) -> tvm.IRModule:
    """A .tflite file's main graph as a Relax module."""
    model = read(contents)
    support.check(model)
    parameters = [
        relax.Var(tensor.label, relax.TensorType(shape, tensor.dtype))
        for tensor, shape in zip(model.inputs, model.input_shapes(input_shapes), strict=True)
    ]
    variables = Variables(model)
    return variables.memory.module(
        parameters, lambda _: _Converter(model, parameters, variables).convert_graph(), model.interface
    )


def _changed_tensors(model: Model) -> list[TensorInfo]:
    """The variable tensors that are state. Any other keeps its value after a reset."""
    changed = (
        tensor
        for operator in model.operators
        for has_state in [OPERATORS.get(operator.name, REGISTERED).has_state]
        for tensor in (*operator.outputs, *(operator.inputs if has_state else ()))
    )
    return [tensor for tensor in dict.fromkeys(changed) if tensor and tensor.is_variable]


def _registered(registration: CustomOperator, node: RelaxNode) -> list[relax.Expr]:
    """Real results become codes where the file has codes."""
    operator = node.operator
    inputs = [tensor and node.expression(tensor) for tensor in operator.inputs]
    reals = [tensor and _real(tensor, x) for tensor, x in zip(operator.inputs, inputs, strict=True)]
    results = registration.converted(custom.node_of(operator, inputs, reals), len(operator.outputs))
    return [
        qdq.quantize(x, tensor.quantization, tensor.dtype)
        if tensor.is_quantized and dtype_of(x) == "float32"
        else x
        for tensor, x in zip(operator.outputs, results, strict=True)
    ]


def _real(tensor: TensorInfo, expr: relax.Expr) -> relax.Expr:
    """The real values of any tensor with a scale, a bias too."""
    if not tensor.scales.size:
        return expr
    if tensor.dtype not in CODE_TYPES and (codes := array_of(expr)) is not None:
        return qdq.bias(codes, 1, tensor.scales)
    return real_values(tensor, expr)


class _Converter(TensorHooks, OperatorConverter):
    """Shows TVM every operator without quantization: on codes, or between dequantize and quantize."""

    def __init__(self, model: Model, parameters: Sequence[relax.Expr], variables: Variables) -> None:
        super().__init__(model.table, model.table.Subgraphs(model.number), ExprTable(), Builder.current())
        self.file, self.variables = model, variables
        self.values: dict[TensorInfo, relax.Expr] = dict(zip(model.inputs, parameters, strict=True))
        self.cells = {
            tensor: variables.memory.cell(tensor.label, tensor.data)
            for tensor in _changed_tensors(model)
            if tensor.data is not None and tensor not in model.inputs
        }
        self.conversions = OWN_CONVERSIONS | {
            "READ_VARIABLE": variables.read,
            "ASSIGN_VARIABLE": variables.assign,
            "CALL_ONCE": self._call_once,
            "IF": self._if,
            "WHILE": lambda node: loops.while_loop(node, model, self._convert_body),
        }
        self.on_reals, self.clamped = False, clamped_results(model.operators)

    def convert_graph(self) -> list[relax.Expr]:
        periods = Periods(self.variables.memory)
        for operator in with_tables(with_dilations(self.file), self.file.outputs):
            if operator.name == "VAR_HANDLE":
                continue
            with blaming(operator):
                with periods.around(operator):
                    self._add(operator)
                for tensor in operator.outputs:
                    if tensor in self.file.outputs and tensor in self.values:
                        self.values[tensor] = periods.held(self.values[tensor])
                periods.go_past(operator)
        return [self._expression(tensor) for tensor in self.file.outputs]

    def _add(self, operator: OperatorInfo) -> None:
        is_foldable = operator.name != "WHILE" and all(map(self._is_constant, filter(None, operator.inputs)))
        for tensor, expr in zip(operator.outputs, self._converted(operator), strict=True):
            self._bind(tensor, expr, is_foldable)

    def _is_constant(self, tensor: TensorInfo) -> bool:
        return tensor.dtype != "resource" and is_constant(self._expression(tensor))

    def _call_once(self, node: RelaxNode) -> list[relax.Expr]:
        """A CALL_ONCE runs at compile time, so what it assigns must fold to constants."""
        graph = self.file.called(node.operator.options("CallOnceOptions").InitSubgraphIndex())
        support.check(graph)
        with self.variables.starting(graph):
            _Converter(graph, (), self.variables).convert_graph()
        return []

    def _if(self, node: RelaxNode) -> list[relax.Expr]:
        """Only the branch that is taken is compiled."""
        options, condition = node.operator.options("IfOptions"), array_of(node.input())
        if condition is None:
            raise ModelError("its condition depends on the data; compute both branches, and SELECT from them")
        number = options.ThenSubgraphIndex() if condition.item() else options.ElseSubgraphIndex()
        branch = self.file.called(number)
        if any(each.name in ("VAR_HANDLE", "CALL_ONCE") for each in branch.operators):
            raise ModelError("it uses variables; read them before it, and assign them after it")
        return self._convert_body(branch, list(map(node.input, range(1, len(node.operator.inputs)))))

    def _convert_body(self, graph: Model, inputs: Sequence[relax.Expr]) -> list[relax.Expr]:
        support.check(graph)
        variables = Variables(graph)
        outputs = _Converter(graph, inputs, variables).convert_graph()
        if variables.memory.cells:
            raise ModelError("its body has operators with state")
        return outputs

    def _cell(self, tensor: TensorInfo) -> Cell:
        if tensor not in self.cells:
            raise ModelError(f"it keeps its state in {tensor.label!r}, which is not a variable tensor")
        return self.cells[tensor]

    def _converted(self, operator: OperatorInfo) -> list[relax.Expr]:
        self.node = node = RelaxNode(operator, self._expression, self.variables.memory, self._cell)
        if isinstance(operator, Tabulated):
            return [qdq.lookup(node.input(), operator.outputs_by_code(), -128)]
        if own_operator := custom.registration(operator):
            return _registered(own_operator, node)
        self.on_reals = OPERATORS[operator.name].quantized is Computes.ON_REALS
        own = (fourier.CONVERSIONS if fourier.is_complex(operator) else self.conversions).get(operator.name)
        if (result := own(node) if own else None) is None:
            result = self.convert_map[operator.name](op=operator.table)
        if not self.clamped.isdisjoint(operator.outputs):
            result = qdq.clip(result, -LARGEST, LARGEST)
        if self.on_reals and node.is_quantized:
            result = node.quantized(result)
        if isinstance(operator, DilatedConvolution) and operator.unit_axis:
            result = relax.op.squeeze(result, operator.unit_axis)
        return result if isinstance(result, list) else [result]

    def _bind(self, tensor: TensorInfo, expr: relax.Expr, is_foldable: bool) -> None:
        if tensor not in self.cells and (
            tensor in self.values or (tensor.data is not None and tensor.data.size)
        ):
            raise ModelError("its output already has a value")
        expr = self.bb.normalize(expr)
        shape = checked_shape(self.file, tensor, dtype_of(expr), shape_of(expr))
        if shape != shape_of(expr):
            expr = relax.op.reshape(expr, shape)
        folded = constants.evaluate(expr, self.bb.lookup_binding) if is_foldable else array_of(expr)
        value = self.bb.bind(expr, tensor.label) if folded is None else constant(folded)
        if tensor in self.cells:
            self.cells[tensor].value = value
        else:
            self.values[tensor] = value

    def _expression(self, tensor: TensorInfo) -> relax.Expr:
        if tensor in self.cells:
            return self.cells[tensor].value
        if tensor not in self.values:
            if tensor.data is None:
                raise ModelError(f"tensor {tensor.label!r} is read, but nothing has written it")
            self.values[tensor] = constant(tensor.data)
        return self.values[tensor]

    def get_tensors(self, indices: Any) -> list[TensorWrapper]:
        return [TensorWrapper(int(index), self.subgraph.Tensors(int(index)), None) for index in indices]

    def get_expr(self, index: int) -> relax.Expr:
        expr = super().get_expr(index)
        return real_values(self.file.tensors[index], expr) if self.on_reals else expr
