"""LSTM, SVDF and CIRCULAR_BUFFER. In float they are plain Relax; in integers, composites."""

from collections.abc import Sequence

import numpy as np
from tflite import ActivationFunctionType
from tvm import relax
from tvm.relax import op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import cells
from tvm_cmsis_ext.importers.tflite.node import RelaxNode
from tvm_cmsis_ext.importers.tflite.reading import Shape, activation_bounds
from tvm_cmsis_ext.layers import Interval, Lstm, Rescale, Svdf
from tvm_cmsis_ext.layers.recurrent import GATE_SUM, Projection
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.relax import qdq
from tvm_cmsis_ext.relax.composites import emit_layer
from tvm_cmsis_ext.relax.expressions import constant, shape_of
from tvm_cmsis_ext.relax.rewriting import emit, reshape

# The positions of an LSTM's operands. Gates come in the order input, forget, output, cell.
_WEIGHTS, _RECURRENT, _BIASES = ([first + gate for gate in (0, 1, 3, 2)] for first in (1, 5, 12))
_HIDDEN, _CELL = 18, 19
_EXTRAS = {"peepholes": range(9, 12), "a projection": range(16, 18), "layer normalization": range(20, 24)}


def lstm(node: RelaxNode) -> relax.Expr:
    options = node.operator.options("UnidirectionalSequenceLSTMOptions")
    for extra, operands in _EXTRAS.items():
        if any(map(node.has_input, operands)):
            raise ModelError(f"it has {extra}, which TFLM's LSTM lacks too")
    if options.FusedActivationFunction() != ActivationFunctionType.TANH:
        raise ModelError("its activation is not tanh")
    *leading, depth = node.shape(rank=3)
    batch, units = leading[options.TimeMajor()], node.shape(_WEIGHTS[0], rank=2)[0]
    for positions, shape in ((_WEIGHTS, (units, depth)), (_RECURRENT, (units, units)), (_BIASES, (units,))):
        _require_shapes(node, positions, shape)
    _require_shapes(node, (_HIDDEN, _CELL), (batch, units))
    hidden, cell = (node.cell(node.tensor(position)) for position in (_HIDDEN, _CELL))
    if not node.is_quantized:
        weights, recurrent_weights, bias = (
            np.concatenate(list(map(node.array, positions))) for positions in (_WEIGHTS, _RECURRENT, _BIASES)
        )
        step = cells.lstm(recurrent_weights, cell_clip=max(options.CellClip(), 0) or None)
        (output,), (hidden.value, cell.value) = cells.over_time(
            [cells.Pass(step, weights, bias, [hidden.value, cell.value])],
            node.input(), options.TimeMajor(), Rounding.TFLM, node.output.label,
        )  # fmt: skip
        return output
    given = [node.tensor(position).quantization for position in (0, _HIDDEN, _CELL)]
    bias, limits = np.concatenate(list(map(node.array, _BIASES))), Interval.of_type("int16")
    clip = int(min(options.CellClip() / given[2].scale, limits.high))
    output, hidden.value, cell.value = emit_layer(
        Lstm,
        [node.input(), hidden.value, cell.value],
        [relax.TensorType((*leading, units), node.output.dtype), hidden.value.ty, cell.value.ty],
        [*given, node.output.quantization, *given[1:]],
        label=node.output.label,
        of_input=_projection(node, 0, _WEIGHTS, bias, GATE_SUM.scale),
        of_hidden=_projection(node, _HIDDEN, _RECURRENT, np.zeros_like(bias), GATE_SUM.scale),
        cell_limits=Interval(-clip, clip) if options.CellClip() > 0 else limits,
        is_time_major=options.TimeMajor(),
    )
    return output


def svdf(node: RelaxNode) -> relax.Expr:
    options = node.operator.options("SVDFOptions")
    (batch, depth), (filters, length), rank = node.shape(rank=2), node.shape(2, rank=2), options.Rank()
    if rank < 1 or filters % rank:
        raise ModelError(f"its rank of {rank} does not divide its {filters} filters")
    units, memory = filters // rank, node.cell(node.tensor(4))
    _require_shapes(node, [1], (filters, depth))
    _require_shapes(node, [3] * node.has_input(3), (units,))
    _require_shapes(node, [4], (batch, filters * length))
    bias = node.array(3) if node.has_input(3) else np.zeros(units, "i4" if node.is_quantized else "f4")
    if node.is_quantized:  # as in TFLM, the activation is left to the output's range
        source, kept = (node.tensor(position).quantization for position in (0, 4))
        weights, _, rescale = _projection(node, 4, [2], bias, node.output.quantization.scale)
        output, memory.value = emit_layer(
            Svdf,
            [node.input(), memory.value],
            [relax.TensorType((batch, units), node.output.dtype), memory.value.ty],
            [source, kept, node.output.quantization, kept],
            label=node.output.label,
            features=_projection(node, 0, [1], np.zeros(filters, np.int32), kept.scale),
            weights=weights,
            bias=bias,
            rescale=rescale,
        )
        return output
    features = op.reshape(op.matmul(node.input(), node.weights((1, 0), 1)), (batch, filters, 1))
    window = _latest(reshape(memory.value, (batch, filters, length)), features, axis=2)
    memory.value = reshape(window, (batch, filters * length))
    products = op.multiply(op.reshape(window, (batch, units, -1)), constant(node.array(2).reshape(units, -1)))
    sums = op.add(op.sum(products, 2), constant(bias))
    return qdq.clip(sums, *activation_bounds(options.FusedActivationFunction()))


def circular_buffer(node: RelaxNode) -> relax.Expr:
    shape, slots = node.shape(rank=4), node.output.shape
    if shape[:2] != (1, 1) or (1, 1, *slots[2:]) != shape or slots[0] != 1:
        raise ModelError(f"its input of shape {shape} is not one row of its output of shape {slots}")
    return _latest(node.cell(node.output).value, node.input(), axis=1)


def _latest(old: relax.Expr, new: relax.Expr, axis: int) -> relax.Expr:
    """`old` without its first entry along `axis`, and then `new`."""
    length = shape_of(old)[axis]
    kept = [op.strided_slice(old, [axis], [1], [length])] if length > 1 else []
    return emit(op.concat([*kept, new], axis))


def _require_shapes(node: RelaxNode, positions: Sequence[int], shape: Shape) -> None:
    for position in positions:
        if node.shape(position) != shape:
            raise ModelError(f"its input {position} has the shape {node.shape(position)}, not {shape}")


def _projection(
    node: RelaxNode, operand: int, positions: Sequence[int], bias: np.ndarray, output_scale: float
) -> Projection:
    """The weights at `positions`, one after another, as a dense layer on the input at `operand`."""
    quantizations = [node.tensor(position).quantization for position in positions]
    if any(each.zero_point for each in quantizations):
        raise ModelError("its weights have a zero point; quantize them symmetrically")
    weights = np.concatenate(list(map(node.array, positions)))
    copies = len(weights) // len(positions) if len(positions) > 1 else 1
    scales = np.repeat([each.scale for each in quantizations], copies)
    rescale = Rescale.for_convolution(node.tensor(operand).quantization.scale, scales, output_scale)
    return Projection(weights, bias, rescale)
