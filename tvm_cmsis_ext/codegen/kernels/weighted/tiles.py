"""The inner loops: what differs from one instruction set to the next."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tvm_cmsis_ext.codegen.kernels.weighted.band import Band
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT32
from tvm_cmsis_ext.codegen.kernels.weighted.nibbles import PackedBlock
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.estimate import Estimate
from tvm_cmsis_ext.machine.instruction import Register
from tvm_cmsis_ext.machine.unit import Unit

ARGUMENTS = ("patches", "output", "weights", "pixels")
_RUNS = (2, 4, 8, 16, 32, 64)  # pixels, before rounding to the tiles' width
_PREFETCH_BYTES = 16  # tiles load weights one step ahead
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
    plan: Requantization
    split: int | None = field(default=None, kw_only=True)  # a block's filters, if fewer than read one band

    operator: ClassVar[str] = "conv"
    skips_zeros: ClassVar[bool] = False
    rereads_weights: ClassVar[bool] = True  # each tile of pixels goes over the whole block again

    @property
    def name(self) -> str:
        return f"{self.band.isa.value}_{self.operator}_{self.band.geometry.activation}"

    @property
    def arguments(self) -> tuple[str, ...]:
        return ARGUMENTS

    @property
    def filters(self) -> int:
        return self.split or self.band.filters

    @property
    def taps(self) -> int:
        """The weights of one filter."""
        return self.plan.filters.shape[1]

    @cached_property
    def blocks(self) -> list[range]:
        """The output channels of each block."""
        channels = range(len(self.plan.filters))
        if self.split:
            return overlapping_blocks(len(channels), self.split)
        return [channels[start : start + self.filters] for start in channels[:: self.filters]]

    @property
    def pixel_multiple(self) -> int:
        """Runs of a multiple of this many pixels are the fastest."""
        return 2

    @property
    def runs(self) -> list[int]:
        """The lengths of run that are worth trying."""
        widest, multiple = self.band.geometry.widest_run, self.pixel_multiple
        is_free = not self.band.scratch_bytes(1) and self.workspace_bytes(1) == self.workspace_bytes(widest)
        if is_free or self.band.is_whole:
            return [widest]
        return sorted({min(-(-run // multiple) * multiple, widest) for run in _RUNS})

    @property
    def may_split(self) -> bool:
        """Whether a block may hold only some of the filters that read one band."""
        return self.band.geometry.groups == 1

    @property
    def reads_any_memory(self) -> bool:
        """Whether it runs from its weights where they lie. If not, it copies each tile's to RAM first."""
        return True

    def workspace_bytes(self, run: int) -> int:
        return 0

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        """How often a call runs each of the routine's named loops."""
        pairs, singles = divmod(pixels, 2)
        return {"pairs": pairs, "odd": singles, "pixels": pixels}

    @property
    def band_passes(self) -> float:
        """How often a call goes over its band, with the pass that stages it."""
        return 1 + self.filters / 4

    def weight_reads(self, pixels: int, lines: int) -> float:
        """How often a call fetches its block from flash, if the cache holds none of it at the start."""
        is_kept = not self.rereads_weights or self.band.cpu.part.constants.holds(self.block_bytes)
        return 1 if is_kept else -(-pixels // self.pixel_multiple)

    @abstractmethod
    def pack(self, channels: range) -> bytes:
        """The weights and constants of `channels`, in the order that the routine reads them."""

    @abstractmethod
    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        """Code for runs of these lengths."""

    def routine(self, run_lengths: frozenset[int]) -> Routine:
        alike = self._alike(run_lengths)
        if alike not in self._routines:
            self._routines[alike] = self._routine(alike)
        return self._routines[alike]

    def _alike(self, run_lengths: frozenset[int]) -> frozenset[int]:
        """Lengths that have the same code: by default, those that differ only in their full tiles."""
        width = self.pixel_multiple
        return frozenset([min(length, 2 * width + length % width) for length in run_lengths])

    @cached_property
    def _routines(self) -> dict[frozenset[int], Routine]:
        return {}

    def _stand_in(self, run_lengths: frozenset[int]) -> Routine:
        """The routine that is priced: its own, or one with the same cost that many tilings share."""
        return self.routine(run_lengths)

    def estimate(self, run_lengths: frozenset[int]) -> Estimate:
        return self._stand_in(run_lengths).estimate(self.band.cpu)

    def routine_stack(self, run_lengths: frozenset[int]) -> int:
        return self._stand_in(run_lengths).stack_bytes

    @cached_property
    def without_zeros(self) -> "Tiles":
        """These tiles, priced for an input that they can skip nothing of."""
        band = replace(self.band, geometry=replace(self.band.geometry, zeros=0))
        return replace(self, band=band) if self.skips_zeros else self

    def write(self, unit: Unit, run_lengths: frozenset[int], expressions: Mapping[str, str]) -> str:
        """The C that runs a band, given an expression for each argument that it may take."""
        routine = self.routine(run_lengths)
        assert routine.stack_bytes <= self.routine_stack(run_lengths)
        return f"{unit.routine(routine)}({', '.join(expressions[name] for name in self.arguments)});"

    def add_weights(self, unit: Unit) -> str:
        stream = np.frombuffer(b"".join(map(self.pack, self.blocks)) + bytes(_PREFETCH_BYTES), "<u4")
        return unit.constant("weights", stream)

    @cached_property
    def block_bytes(self) -> int:
        return len(self.pack(range(self.filters)))

    @cached_property
    def packed_block(self) -> PackedBlock:
        """The first block, with the weights as nibbles."""
        return PackedBlock.smallest(self.pack(self.blocks[0]), self.band.isa)

    def add_packed_weights(self, unit: Unit) -> tuple[str, int]:
        """Adds the weights as nibbles. Returns their name, and the words from one block to the next."""
        blocks = [PackedBlock.of(self.pack(block), self.packed_block.code).contents for block in self.blocks]
        size = max(map(len, blocks))
        stream = np.frombuffer(b"".join(block.ljust(size, b"\0") for block in blocks), "<u4")
        return unit.constant("weights", stream), size // 4

    def tile_bytes(self, size: int) -> int:
        """The weights and constants of a tile of `size` channels."""
        return len(self.pack(range(size)))

    def _begin(self, summary: str) -> Routine:
        return begin_routine(self.name, self.band.isa, self.arguments, summary)

    @staticmethod
    def _tiles_of(channels: range, size: int) -> list[tuple[range, int]]:
        """The channels in full tiles and those in the last, short one, each with their tiles' size."""
        whole = len(channels) // size * size
        parts = (channels[:whole], size), (channels[whole:], len(channels) - whole)
        return [(part, width) for part, width in parts if part]

    def _patch_weights(self, channels: range, multiple: int) -> np.ndarray:
        """One row of weights for each channel, in a patch's order, with zeros up to `multiple`."""
        taps = self.band.taps()
        weights = np.where(taps >= 0, self.plan.filters[channels][:, taps], 0)
        return padded(weights, multiple)


@dataclass(frozen=True, eq=False)
class SparseDense(Tiles):
    """Lists those inputs of one vector that are not zero, and reads only their weights."""

    operator = "sparse_dense"
    arguments = (*ARGUMENTS, "workspace")
    skips_zeros = True
    may_split = False  # copying a block would fetch the weights that are skipped


def overlapping_blocks(count: int, size: int) -> list[range]:
    """Blocks of one size: the last goes back over the one before, and computes some channels again."""
    return [range(start := min(each, count - size), start + size) for each in range(0, count, size)]


def begin_routine(name: str, isa: Isa, arguments: Iterable[str], summary: str) -> Routine:
    return Routine(name, isa, [_PARAMETERS[argument] + argument for argument in arguments], summary)


class Spilled:
    """A place in the frame for each of some registers. As a context, it keeps their values across a body."""

    def __init__(self, code: Routine, *registers: Register) -> None:
        self.code, self.slots = code, {register: code.slot() for register in registers}

    def store(self) -> None:
        for register, slot in self.slots.items():
            self.code.emit("str", register, slot)

    def load(self) -> None:
        for register, slot in self.slots.items():
            self.code.ldr(register, slot)

    def __enter__(self) -> None:
        self.store()

    def __exit__(self, *_: object) -> None:
        self.load()


def tile_widths(width: int, run_lengths: frozenset[int]) -> dict[str, int]:
    """The tiles that runs need, by the names of their counts: a full one, and one for what that leaves over.

    The second takes all of the rest if that is always the same, and otherwise one pixel.
    """
    rests = {length % width for length in run_lengths} - {0}
    widths = {"full": width * (max(run_lengths) >= width), "rest": 1 if len(rests) > 1 else sum(rests)}
    return {name: pixels for name, pixels in widths.items() if pixels}


def pixel_loops(
    code: Routine, count: Register, run_lengths: frozenset[int], has_pairs: bool, spills: bool = True
) -> Iterator[int]:
    """Loops over `count` pixels, in pairs and then alone. Yields the pixels of each body to emit.

    If it `spills`, the count lives in the frame and a body may use every register.
    """
    step = 2 if has_pairs and max(run_lengths) > 1 else 1
    has_odd = step == 2 and any(length % 2 for length in run_lengths)
    top, odd, end = map(code.new_label, ("pixels", "odd", "end"))
    code.subs(count, step)
    if has_odd:
        code.branch("lt", odd)
    with code.repeated("pairs" if step == 2 else "pixels"):
        code.place(top)
        with Spilled(code, count) if spills else nullcontext():
            yield step
        code.subs(count, step)
        code.branch("ge", top)
    if has_odd:
        code.place(odd)
        code.adds(count, 1)
        code.branch("ne", end)
        with code.repeated("odd"):
            yield 1
        code.place(end)


def words(values: ArrayLike) -> np.ndarray:
    """The low 32 bits of each value, as four little-endian bytes."""
    return INT32.encode(np.asarray(values, np.int64))


def side_by_side(parts: Iterable[np.ndarray]) -> bytes:
    """Joins arrays of bytes that each have one entry for each tile, tile by tile."""
    return np.hstack([part.reshape(len(part), -1).astype(np.int8) for part in parts]).tobytes()


def grouped(values: np.ndarray, size: int) -> np.ndarray:
    """Splits the first axis into groups of `size`, filling the last group with zeros."""
    groups = -(-len(values) // size)
    filler = np.zeros((groups * size - len(values), *values.shape[1:]), values.dtype)
    return np.concatenate([values, filler]).reshape(groups, size, *values.shape[1:])


def padded(rows: np.ndarray, multiple: int) -> np.ndarray:
    """Fills each row with zeros, up to a multiple of this length."""
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % multiple)))
