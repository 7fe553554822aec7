"""TFLM's compressed tensors, which hold packed indices into a table of values."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tflite
from flatbuffers import number_types
from flatbuffers.table import Table

from tvm_cmsis_ext.errors import ModelError

METADATA_NAME = b"COMPRESSION_METADATA"
_VERSION = 1
_MAX_INDEX_BITS = 7


@dataclass(frozen=True)
class Palette:
    values: np.ndarray  # as bytes: one table after another, if the channels have their own
    index_bits: int

    def expand(
        self, packed: np.ndarray, label: str, dtype: str, shape: tuple[int, ...], channels: int, axis: int
    ) -> np.ndarray:
        """The values of a tensor that has `channels` scales along `axis`."""
        count, width = math.prod(shape), self.index_bits
        if not 1 <= width <= _MAX_INDEX_BITS or 8 * len(packed) < count * width:
            raise ModelError(f"compressed tensor {label!r} does not hold {count} indices of 1 to 7 bits")
        bits = np.unpackbits(packed, count=count * width).reshape(*shape, width)
        indices = np.packbits(bits, axis=-1)[..., 0] >> (8 - width)
        tables = np.frombuffer(self.values, dtype).reshape(max(channels, 1), -1)
        if indices.max(initial=0) >= tables.shape[1]:
            raise ModelError(f"compressed tensor {label!r} has an index past its {tables.shape[1]} values")
        if channels > 1 and shape[axis] != channels:
            raise ModelError(f"compressed tensor {label!r} of shape {shape} has {channels} scales")
        return np.asarray(tables[np.indices(shape, sparse=True)[axis] if channels > 1 else 0, indices])


def palettes(model: tflite.Model, buffer: Callable[[int], np.ndarray], number: int) -> dict[int, Palette]:
    """The palettes of one subgraph, by tensor index. The schema is TFLM's compression/metadata.fbs."""
    entries = (model.Metadata(index) for index in range(model.MetadataLength()))
    stored = next((buffer(entry.Buffer()) for entry in entries if entry.Name() == METADATA_NAME), None)
    if stored is None:
        return {}
    root = Table(bytes(stored), int.from_bytes(bytes(stored[:4]), "little"))
    if (version := _number(root, 0, number_types.Uint32Flags, _VERSION)) > _VERSION:
        raise ModelError(f"the model is compressed in version {version} of TFLM's scheme, which is too new")
    return {
        _number(entry, 0, number_types.Int32Flags): Palette(
            buffer(_number(entry, 1, number_types.Uint32Flags)), _number(entry, 2, number_types.Uint8Flags)
        )
        for graph in _tables(root, 1)[number : number + 1]
        for entry in _tables(graph, 0)
    }


def _number(table: Table, field: int, kind: type, default: int = 0) -> int:
    return table.GetSlot(4 + 2 * field, default, kind)


def _tables(table: Table, field: int) -> list[Table]:
    offset = table.Offset(4 + 2 * field)
    count = table.VectorLen(offset) if offset else 0
    return [Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * index)) for index in range(count)]
