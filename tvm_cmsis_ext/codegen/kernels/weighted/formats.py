"""How numbers are stored: the format of one value, and the order of a tile's weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from tvm_cmsis_ext.machine.assembly import ACCESS_SUFFIXES, VECTOR_ACCESS_SUFFIXES


@dataclass(frozen=True)
class Format:
    """How one activation, weight or output is stored."""

    dtype: str
    bits: int

    @staticmethod
    def of(dtype: str) -> "Format":
        return {each.dtype: each for each in (INT8, INT16, INT32, FLOAT16, FLOAT32)}[dtype]

    def __str__(self) -> str:
        """The format as Helium's mnemonics and kernels' names spell it."""
        return f"{'f' if self.is_float else 's'}{self.bits}"

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def per_vector(self) -> int:
        return 128 // self.bits

    @property
    def suffix(self) -> str:
        """What ends the mnemonic of a scalar load or store."""
        return ACCESS_SUFFIXES[self.bytes]

    @property
    def vector_suffix(self) -> str:
        return VECTOR_ACCESS_SUFFIXES[self.bytes]

    def encode(self, values: np.ndarray) -> np.ndarray:
        """The little-endian bytes of each value's low bits, along the last axis. A low nibble is first."""
        if self.bits == 4:
            return INT8.encode(values[..., ::2] & 15 | values[..., 1::2] << 4)
        return np.ascontiguousarray(values.astype(f"<{'f' if self.is_float else 'i'}{self.bytes}")).view(
            np.int8
        )


INT4 = Format("int4", 4)  # of weights only
INT8, INT16, INT32 = Format("int8", 8), Format("int16", 16), Format("int32", 32)
FLOAT16, FLOAT32 = Format("float16", 16), Format("float32", 32)


class Layout:
    """The order of one tile's weights in memory. Packing and the loops that read them both follow it.

    The tile's channels and its taps are each split into named axes, the most significant first, and
    `order` lists all of those from the outermost in memory to the innermost.
    """

    def __init__(self, encoding: Format, channels: dict[str, int], taps: dict[str, int], order: str) -> None:
        self.encoding, self.sizes, self.order = encoding, channels | taps, order.split()
        assert sorted(self.order) == sorted(self.sizes)

    @property
    def bytes(self) -> int:
        return math.prod(self.sizes.values()) * self.encoding.bits // 8

    def pack(self, weights: np.ndarray) -> np.ndarray:
        """The bytes of each tile, for weights indexed by tile, channel and tap."""
        split = weights.reshape(len(weights), *self.sizes.values())
        ordered = split.transpose(0, *(1 + list(self.sizes).index(axis) for axis in self.order))
        return self.encoding.encode(ordered.reshape(len(weights), -1))

    def offset(self, **place: int) -> int:
        """Where a weight lies, in bytes. An axis that is not named is at its start."""
        index = 0
        for axis in self.order:
            index = index * self.sizes[axis] + place.get(axis, 0)
        return index * self.encoding.bits // 8

    def walk(self, *axes: str) -> Iterator[tuple[int, ...]]:
        """Every place along `axes`, in the order that they lie in memory."""
        in_order = sorted(axes, key=self.order.index)
        for place in product(*(range(self.sizes[axis]) for axis in in_order)):
            yield tuple(place[in_order.index(axis)] for axis in axes)
