"""TFLM's Signal operators, which are custom operators with their options in a FlexBuffer."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import limits
from tvm_cmsis_ext.importers.tflite.node import RelaxNode
from tvm_cmsis_ext.importers.tflite.reading import Shape
from tvm_cmsis_ext.layers import Layer, signal
from tvm_cmsis_ext.relax.composites import emit_layer

Results = list[relax.Expr]
_FLAG = relax.TensorType((), "bool")


def window(node: RelaxNode) -> relax.Expr:
    """Tapers the samples. As in TFLM, the weights repeat along the flattened input."""
    (length,), size = node.shape(1, rank=1), math.prod(node.shape())
    if size % length:
        raise ModelError(f"its {size} samples are no multiple of its {length} weights")
    shape = (size // length, length)
    operands = [relax.op.reshape(node.input(), shape), _operand(node, 1, "int16")]
    (tapered,) = _emit(node, signal.Taper, operands, shape, shift=_option(node, "shift"))
    return relax.op.reshape(tapered, node.shape())


def auto_scale(node: RelaxNode) -> Results:
    return _emit(node, signal.AutoScale, [node.input()], node.shape(rank=1), relax.TensorType((), "int32"))


def rfft(node: RelaxNode) -> Results:
    length = _option(node, "fft_length")
    return _emit(node, signal.Rfft, [node.input()], (*node.shape()[:-1], length + 2), length=length)


def irfft(node: RelaxNode) -> Results:
    length = _option(node, "fft_length")
    return _emit(node, signal.Irfft, [node.input()], (*node.shape()[:-1], length), length=length)


def energy(node: RelaxNode) -> Results:
    start, end = _option(node, "start_index"), _option(node, "end_index")
    return _emit(node, signal.Energy, [node.input()], node.output.shape, start=start, end=end)


def filter_bank(node: RelaxNode) -> Results:
    """The file has bands of bins. Each falls off into one channel by its weights, and rises into the next."""
    (bins,), channels = node.shape(rank=1), _option(node, "num_channels", least=1)
    falling, rising, *bands = (node.array(position).ravel() for position in range(1, 6))
    if min(map(len, bands)) <= channels:
        raise ModelError(f"its {channels} channels need {channels + 1} bands")
    matrix = np.zeros((channels + 2, bins), np.int64)
    for band in range(channels + 1):
        first, offset, width = (int(each[band]) for each in bands)
        if min(first, offset, width) < 0 or offset + width > min(len(falling), len(rising)):
            raise ModelError(f"its band {band} lies outside its weights")
        shares = np.stack([falling[offset : offset + width], rising[offset : offset + width]])
        inside = matrix[band : band + 2, first : first + width]
        if shares[:, inside.shape[1] :].any():  # bands are padded with zeros, which may pass the end
            raise ModelError(f"its band {band} lies outside its {bins} bins")
        inside += shares[:, : inside.shape[1]]
    starts = [int((row != 0).argmax()) for row in matrix[1:-1]]
    weights = [np.trim_zeros(row) if row.any() else row[:1] for row in matrix[1:-1]]
    return _emit(node, signal.FilterBank, [node.input()], (channels,), starts=starts, weights=weights)


def square_root(node: RelaxNode) -> Results:
    return _emit(node, signal.SquareRoot, [node.input(), _operand(node, 1, "int32")], node.shape(rank=1))


def spectral_subtraction(node: RelaxNode) -> Results:
    shape = (_option(node, "num_channels"),)
    if node.shape() != shape:
        raise ModelError(f"its input of shape {node.shape()} does not have its {shape[0]} channels")
    output, noise = _emit_with_memory(
        node, signal.SpectralSubtraction, shape[0], shape,
        signal_shares=[_option(node, f"{which}smoothing") for which in ("", "alternate_")],
        noise_shares=[_option(node, f"{which}one_minus_smoothing") for which in ("", "alternate_")],
        least_share=_option(node, "min_signal_remaining"),
        share_bits=_option(node, "spectral_subtraction_bits"),
        noise_bits=_option(node, "smoothing_bits"),
        clamps_noise=bool(_option(node, "clamping")),
    )  # fmt: skip
    return [output, noise]


def pcan(node: RelaxNode) -> Results:
    operands = [node.input(), _operand(node, 1, "uint32"), _operand(node, 2, "int16")]
    return _emit(node, signal.GainControl, operands, node.shape(rank=1), shift=_option(node, "snr_shift"))


def log(node: RelaxNode) -> Results:
    scale, shift = _option(node, "output_scale"), _option(node, "input_correction_bits")
    return _emit(node, signal.ScaledLog, [node.input()], node.shape(rank=1), scale=scale, shift=shift)


def framer(node: RelaxNode) -> Results:
    size, step = _option(node, "frame_size", least=1), _option(node, "frame_step", least=1)
    *streams, samples = node.shape()
    if samples % step:
        raise ModelError(f"its {samples} samples are no multiple of its step of {step}")
    wait = 0 if _option(node, "prefill") else (size - 1) // step
    lag = size - step if _option(node, "prefill") else wait * step
    if lag < 0:
        raise ModelError(f"it is prefilled, but its step of {step} exceeds its frames of {size}")
    kept, shape = math.prod(streams) * lag + 1, (*streams, samples // step, size)
    frames, _, valid = _emit_with_memory(
        node, signal.Framer, kept, shape, _FLAG, step=step, lag=lag, wait=wait
    )
    return [frames, valid]


def delay(node: RelaxNode) -> relax.Expr:
    (*streams, step), lag = node.shape(), _option(node, "delay_length")
    kept = math.prod(streams) * lag + 1
    return _emit_with_memory(node, signal.Framer, kept, node.shape(), step=step, lag=lag)[0]


def stacker(node: RelaxNode) -> Results:
    channels, step = _option(node, "num_channels"), _option(node, "stacker_step", least=1)
    before, after = _option(node, "stacker_left_context"), _option(node, "stacker_right_context")
    if node.shape() != (channels,):
        raise ModelError(f"its input of shape {node.shape()} does not have its {channels} channels")
    size = (before + 1 + after) * channels
    kept = size * min(step, 2) + 1
    stack, _, valid = _emit_with_memory(node, signal.Stacker, kept, (size,), _FLAG, step=step, wait=after)
    return [stack, valid]


def overlap_add(node: RelaxNode) -> relax.Expr:
    (*streams, frames, size), step = node.shape(), _option(node, "frame_step", least=1)
    kept = max(math.prod(streams) * (size - step), 1)
    return _emit_with_memory(node, signal.OverlapAdd, kept, (*streams, frames * step), step=step)[0]


CONVERSIONS: dict[str, Callable[[RelaxNode], Any]] = {
    "'SignalWindow'": window,
    "'SignalFftAutoScale'": auto_scale,
    "'SignalRfft'": rfft,
    "'SignalIrfft'": irfft,
    "'SignalEnergy'": energy,
    "'SignalFilterBank'": filter_bank,
    "'SignalFilterBankSquareRoot'": square_root,
    "'SignalFilterBankSpectralSubtraction'": spectral_subtraction,
    "'SignalPCAN'": pcan,
    "'SignalFilterBankLog'": log,
    "'SignalFramer'": framer,
    "'SignalDelay'": delay,
    "'SignalStacker'": stacker,
    "'SignalOverlapAdd'": overlap_add,
}


def _option(node: RelaxNode, name: str, least: int = 0) -> int:
    value = node.operator.custom_options.get(name)
    if not isinstance(value, int):
        raise ModelError(f"it lacks the integer option {name}")
    if value < least:
        raise ModelError(f"its option {name} is {value}, but must be at least {least}")
    return int(value)


def _operand(node: RelaxNode, position: int, dtype: str) -> relax.Expr:
    if node.tensor(position).dtype != dtype:
        raise ModelError(f"its input {position} is {node.tensor(position).dtype}, not {dtype}")
    return node.input(position)


def _emit(
    node: RelaxNode,
    kind: type[Layer],
    operands: Results,
    shape: Shape,
    *more: relax.TensorType,
    **fields: Any,
) -> Results:
    """Emits a layer whose first result has `shape`, and whose others have the types in `more`."""
    results = [relax.TensorType(shape, node.output.dtype), *more]
    return emit_layer(kind, operands, results, label=node.output.label, **fields)


def _emit_with_memory(
    node: RelaxNode, kind: type[Layer], kept: int, shape: Shape, *more: relax.TensorType, **fields: Any
) -> Results:
    """Emits a layer whose second operand and second result are `kept` values of state."""
    label = f"{node.output.label} memory"
    limits.check_shape(label, (kept,))
    memory = node.memory.cell(label, np.zeros(kept, node.output.dtype))
    results = _emit(node, kind, [node.input(), memory.value], shape, memory.value.ty, *more, **fields)
    memory.value = results[1]
    return results
