"""The inner loops: what differs from one instruction set to the next."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tvm_cmsis_ext.codegen.assembly import Routine
from tvm_cmsis_ext.codegen.kernels.weighted.band import Band
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.targets.cpu import Isa

_PARAMETERS = {
    "patches": "const void *",
    "output": "void *",
    "weights": "const void *",
    "pixels": "int ",
    "channels": "int ",
    "lines": "int ",
    "workspace": "void *",
}


@dataclass(frozen=True, eq=False)
class Tiles(ABC):
    """Computes a run of pixels from its band, for the output channels of one block."""

    band: Band
    requantization: Requantization

    arguments: ClassVar[tuple[str, ...]] = ("patches", "output", "weights", "pixels")
    stack_bytes: ClassVar[int]  # at most

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def pixel_multiple(self) -> int:
        """Runs of a multiple of this many pixels are the fastest."""
        return 2

    @property
    def workspace_bytes(self) -> int:
        return 0

    @abstractmethod
    def cycles(self, pixels: int, lines: int) -> float:
        """A rough estimate for one call."""

    @abstractmethod
    def pack(self, channels: range) -> bytes:
        """The weights and constants of `channels`, in the order that the routine reads them."""

    @abstractmethod
    def routine(self, run_lengths: frozenset[int]) -> Routine:
        """Code for runs of these lengths."""

    def _patch_weights(self, channels: range, multiple: int) -> np.ndarray:
        """One row of weights for each channel, in a patch's order, with zeros up to `multiple`."""
        taps = self.band.taps()
        weights = np.where(taps >= 0, self.requantization.filters[channels][:, taps], 0)
        return np.pad(weights, ((0, 0), (0, -len(taps) % multiple)))


def begin_routine(name: str, isa: Isa, arguments: Iterable[str], summary: str) -> Routine:
    return Routine(name, isa, [_PARAMETERS[argument] + argument for argument in arguments], summary)


def words(values: ArrayLike) -> np.ndarray:
    """The low 32 bits of each value, as four little-endian bytes."""
    return np.ascontiguousarray(np.asarray(values, np.int64).astype("<i4")).view(np.int8)


def side_by_side(parts: Iterable[np.ndarray]) -> bytes:
    """Joins arrays of bytes that each have one entry for each tile, tile by tile."""
    return np.hstack([part.reshape(len(part), -1).astype(np.int8) for part in parts]).tobytes()


def grouped(values: np.ndarray, size: int) -> np.ndarray:
    """Splits the first axis into groups of `size`, filling the last group with zeros."""
    filler = np.zeros((-len(values) % size, *values.shape[1:]), values.dtype)
    return np.concatenate([values, filler]).reshape(-1, size, *values.shape[1:])
