"""TFLM's DECODE operator, which is run at compile time: tables of values, pruning and Huffman codes."""

import math

import numpy as np
from tvm import relax

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.tflite.compression import Palette
from tvm_cmsis_ext.importers.tflite.model import TensorInfo
from tvm_cmsis_ext.importers.tflite.node import RelaxNode
from tvm_cmsis_ext.relax.constants import along
from tvm_cmsis_ext.relax.expressions import constant

# The bytes of the header that starts each second operand.
_METHOD, _VERSION, _METHOD_VERSION, _PARAMETERS, _TABLE_LENGTH, _HEADER_BYTES = 0, 1, 4, 5, 6, 16
_LONGEST_STEP = 16  # bits, through one Huffman table


def decode(node: RelaxNode) -> list[relax.Expr]:
    return [
        constant(_decoded(node.array(2 * index).tobytes(), node.array(2 * index + 1).tobytes(), output))
        for index, output in enumerate(node.operator.outputs)
    ]


def _decoded(stream: bytes, ancillary: bytes, output: TensorInfo) -> np.ndarray:
    header, body = ancillary[:_HEADER_BYTES], ancillary[_HEADER_BYTES:]
    method = {0: _from_tables, 1: _from_huffman_codes, 2: _from_pruned}.get(header[_METHOD])
    if method is None or (header[_VERSION], header[_METHOD_VERSION]) != (1, 1):
        raise ModelError(f"TFLM has no method {header[_METHOD]} of decoding in this version")
    return method(stream, header, body, output)


def _from_tables(stream: bytes, header: bytes, body: bytes, output: TensorInfo) -> np.ndarray:
    channels = output.scales.size
    size = max(channels, 1) * header[_TABLE_LENGTH] * np.dtype(output.dtype).itemsize
    palette = Palette(np.frombuffer(body[:size] if channels > 1 else body, np.uint8), header[_PARAMETERS] & 7)
    packed = np.frombuffer(stream, np.uint8)
    return palette.expand(packed, output.label, output.dtype, output.shape, channels, output.channel_axis)


def _from_pruned(stream: bytes, header: bytes, body: bytes, output: TensorInfo) -> np.ndarray:
    """A bit for each value says whether it is stored, or is the zero point."""
    bits = np.unpackbits(np.frombuffer(stream, np.uint8))[: math.prod(output.shape)]
    is_stored = bits.reshape(output.shape) == 1
    values = np.zeros(output.shape, output.dtype)
    if output.is_quantized:
        values[...] = along(output.zero_points, output.channel_axis, values.ndim)
    values[is_stored] = np.frombuffer(body, output.dtype, int(is_stored.sum()))
    return values


def _from_huffman_codes(stream: bytes, header: bytes, body: bytes, output: TensorInfo) -> np.ndarray:
    """An entry has a bit that marks a symbol, four of a count of bits, and the symbol or the next table."""
    size = 4 if header[_PARAMETERS] & 1 else 2
    entries, value_bits = np.frombuffer(body, f"<u{size}", len(body) // size).tolist(), 8 * size - 5
    values, position = [], 0
    for _ in range(math.prod(output.shape)):
        table, width = 0, (header[_PARAMETERS] >> 4) + 1
        while True:
            if position >= 8 * len(stream):
                raise ModelError(f"its codes end before {output.label!r} is full")
            window = int.from_bytes(stream[position // 8 : position // 8 + 3].ljust(3, b"\0"), "big")
            place = table + ((window >> (24 - position % 8 - width)) & (2**width - 1))
            marked_count, value = divmod(entries[place], 2**value_bits)
            is_symbol, count = divmod(marked_count, _LONGEST_STEP)
            position += min(count, width) if is_symbol else width
            if is_symbol:
                break
            table, width = place + value, count + 1
        values.append(value)
    return np.array(values).astype(output.dtype).reshape(output.shape)
