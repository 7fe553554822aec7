"""DFT and STFT. A last axis of 1 holds real numbers, and one of 2 holds complex ones."""

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import limits
from tvm_cmsis_ext.importers.onnx.node import Converter, OnnxNode
from tvm_cmsis_ext.relax import fourier
from tvm_cmsis_ext.relax.expressions import shape_of
from tvm_cmsis_ext.relax.rewriting import Builder, emit, inverse, reshape, transpose

_AXIS_AS_OPERAND = 20  # the opset that made it one, and changed its default


def _dft(node: OnnxNode) -> Expr:
    rank, is_inverse, is_onesided = len(node.shape), bool(node.get("inverse")), node.get("onesided")
    (axis,) = node.setting(2, "axis") or [1 if node.opset < _AXIS_AS_OPERAND else -2]
    if (axis := node.axis(axis)) == rank - 1 or node.shape[-1] not in (1, 2):
        raise ModelError(f"it cannot transform axis {axis} of shape {node.shape}, whose last holds the parts")
    order, label = (
        [*(other for other in range(rank - 1) if other != axis), axis, rank - 1],
        Builder.current().label,
    )
    count, data = node.shape[axis], transpose(node.data, order)
    length = _positive(node, 1, 2 * (count - 1) if is_inverse and is_onesided else count)
    if is_onesided and is_inverse:
        result = op.expand_dims(fourier.irfft(fourier.resized(data, -1, 2), length, label), -1)
    elif is_onesided:
        _require_real(node)
        result = fourier.rfft(reshape(data, shape_of(data)[:-1]), length, label)
    else:
        result = fourier.fft(fourier.resized(data, -1, 2), length, label, is_inverse)
    return transpose(emit(result), inverse(order))


def _stft(node: OnnxNode) -> Expr:
    shape, label = (*node.shape, 1) if len(node.shape) == 2 else node.shape, Builder.current().label
    if len(shape) != 3 or shape[2] > 2:
        raise ModelError(f"its signal has the shape {node.shape}, not (batch, samples, 1 or 2)")
    window, hop = node.array(2), _positive(node, 1, 0)
    length = _positive(node, 3, shape[1] if window is None else window.size)
    window = np.ones(length) if window is None else window
    if window.shape != (length,) or length > shape[1]:
        raise ModelError(
            f"its frames of {length} do not fit a window of {window.shape} and {shape[1]} samples"
        )
    if node.get("onesided", 1):
        _require_real(node)
        return fourier.stft(reshape(node.data, shape[:2]), window, hop, length, label)
    frames = fourier.framed(reshape(node.data, shape), window, hop)
    return fourier.fft(fourier.resized(frames, -1, 2), length, label)


def _positive(node: OnnxNode, position: int, default: int) -> int:
    value = default if (given := node.array(position)) is None else int(given.item())
    if value < 1:
        raise ModelError(f"operand {position} is {value}, but must be positive")
    limits.check_shape(Builder.current().label, (value,))
    return value


def _require_real(node: OnnxNode) -> None:
    if len(node.shape) > 1 + (node.operator == "STFT") and node.shape[-1] == 2:
        raise ModelError("it is one-sided, but its input is complex")


CONVERTERS: dict[str, Converter] = {"DFT": _dft, "STFT": _stft}
