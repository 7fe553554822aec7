"""RFFT2D, and what takes its result. A complex tensor is float32 with a last axis of two parts."""

from collections.abc import Callable
from functools import partial

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import limits
from tvm_cmsis_ext.importers.nchw.indexing import take
from tvm_cmsis_ext.importers.tflite.model import OperatorInfo
from tvm_cmsis_ext.importers.tflite.node import RelaxNode
from tvm_cmsis_ext.relax import fourier
from tvm_cmsis_ext.relax.rewriting import transpose


def is_complex(operator: OperatorInfo) -> bool:
    return any(tensor.dtype == "complex64" for tensor in operator.tensors)


def _rfft2d(node: RelaxNode) -> Expr:
    (height, width), label, rank = node.integers(1), node.output.label, len(node.shape())
    if min(height, width) < 1 or rank < 2:
        raise ModelError(f"it cannot transform {height} by {width} values of the shape {node.shape()}")
    limits.check_shape(label, (*node.shape()[:-2], height, width))
    rows = fourier.rfft(fourier.resized(node.input(), -2, height), width, label)
    if height == 1:
        return rows
    turn = partial(transpose, axes=[*range(rank - 2), rank - 1, rank - 2, rank])
    return turn(fourier.fft(turn(rows), height, label))


def _part(node: RelaxNode, index: int) -> Expr:
    return take(node.input(), np.array(index), len(node.shape()) - 1)


def _reshaped(node: RelaxNode) -> Expr:
    outline, name = node.outline()[..., 0], node.operator.name
    if name == "SQUEEZE":
        outline = np.squeeze(outline, tuple(node.operator.chosen_options.get("squeezeDims", ())) or None)
    elif name == "EXPAND_DIMS":
        outline = np.expand_dims(outline, node.integers(1))
    else:
        outline = outline.reshape(node.integers(1) if node.has_input(1) else node.output.shape)
    return op.reshape(node.input(), (*outline.shape, 2))


def _transposed(node: RelaxNode) -> Expr:
    axes = node.integers(1)
    return op.permute_dims(node.input(), [*(axis % len(axes) for axis in axes), len(axes)])


CONVERSIONS: dict[str, Callable[[RelaxNode], Expr]] = {
    "RFFT2D": _rfft2d,
    "COMPLEX_ABS": lambda node: op.sqrt(op.sum(op.multiply(node.input(), node.input()), -1)),
    "REAL": partial(_part, index=0),
    "IMAG": partial(_part, index=1),
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), _reshaped),
    "TRANSPOSE": _transposed,
}
