"""A band of cells: each column holds one cell of channels for each kernel row."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.cursor import VECTOR_REACH, Cursor, advancing, scalar_reach
from tvm_cmsis_ext.codegen.kernels.counted import unrolled
from tvm_cmsis_ext.codegen.kernels.weighted.band import Band, InPlace, Staging
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT16, Format
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.machine.assembly import ACCESS_SUFFIXES, CORE_REGISTERS, Routine
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.instruction import Past, Register

COPY_PARAMETERS = ("void *band", "const void *source", "int columns")
_BATCH = 4  # loads that follow one another cost a Cortex-M4 one cycle each, not two
_UNROLL = 16
_BLOCK_BYTES = (16, 32, 64)  # of the channels that a depthwise band holds


class _Move(NamedTuple):
    source: int
    target: int
    size: int  # of the source


@dataclass(frozen=True)
class CellBand(Band):
    widens: bool = False  # int8 to int16 for the dual multiplies, each four channels in the order 0, 2, 1, 3
    is_aligned: bool = False  # each column starts on a word, as it always does for DSP cores

    @property
    def element(self) -> Format:
        return INT16 if self.widens else self.geometry.activation

    @property
    def cell_bytes(self) -> int:
        return self.channels * self.element.bytes

    @cached_property
    def column_bytes(self) -> int:
        size = self.height * self.cell_bytes
        return size + (-size % 4 if self.is_aligned or self.isa is Isa.DSP else 0)

    @property
    def overshoots(self) -> bool:
        return self._cell(0, overshoots=True) != self._cell(0, overshoots=False)

    @property
    def channel_order(self) -> np.ndarray:
        cell = np.arange(self.channels)
        if self.widens:
            quads = cell[: self.channels // 4 * 4].reshape(-1, 4)
            quads[:] = quads[:, [0, 2, 1, 3]]
        return cell

    def taps(self) -> np.ndarray:
        height, width = self.geometry.window.kernel
        columns = np.arange(height * width * self.channels).reshape(height, width, -1)[
            ..., self.channel_order
        ]
        holes = self.column_bytes // self.element.bytes - height * self.channels
        padded = np.pad(columns.swapaxes(0, 1).reshape(width, -1), ((0, 0), (0, holes)), constant_values=-1)
        return padded.ravel()[: padded.size - holes]

    def staging(self) -> Staging:
        copy_row = self._copy(1) if self.pads_y else None
        return Staging({range(self.height): self._copy(self.height)}, copy_row)

    @property
    def _sizes(self) -> tuple[int, ...]:
        """The sizes that can be moved at once, largest first."""
        if self.widens:
            return 4, 1
        if self.isa is Isa.THUMB1:  # no unaligned access
            steps = self.geometry.channels * self.element.bytes | self.cell_bytes
            return (next(size for size in (4, 2, 1) if steps % size == 0),)
        return (16, 4, 2, 1) if self.isa is Isa.HELIUM else (4, 2, 1)

    def _cell(self, row: int, overshoots: bool) -> list[_Move]:
        """The moves for one cell. If it `overshoots`, the last may spill into the cell that comes next."""
        total, growth = (
            self.channels * self.geometry.activation.bytes,
            self.element.bytes // self.geometry.activation.bytes,
        )
        moves, done = [], 0
        while (left := total - done) > 0:
            covering = [size for size in self._sizes if size >= left and overshoots and not self.widens]
            size = covering[-1] if covering else next(size for size in self._sizes if size <= left)
            moves.append(
                _Move(row * self.source_row_bytes + done, row * self.cell_bytes + done * growth, size)
            )
            done += size
        return moves

    def _copy(self, rows: int) -> Routine:
        verb = "widen" if self.widens else "copy"
        summary = f"For each column, {verb} {rows} x {self.channels} values into the band."
        copier = _Copier(Routine(verb, self.isa, COPY_PARAMETERS, summary), self.widens)
        code, steps = copier.code, {copier.band: self.column_bytes, copier.source: self.source_column_bytes}
        columns = code.register("columns", "r2")
        loop = code.hardware_loop if self.isa is Isa.HELIUM else code.countdown
        cells = [self._cell(row, overshoots=rows == self.height) for row in range(rows)]
        with loop("column", columns, times="columns"), advancing(steps):
            if len(cells[0]) <= _UNROLL:
                copier.move([move for cell in cells for move in cell])
            else:
                for cell in cells:
                    copier.move_long(cell)
        return code


class _Copier:
    """Emits moves from `source` to `band`."""

    def __init__(self, code: Routine, widens: bool) -> None:
        self.code, self.widens = code, widens
        spare = code.register("step", "r6") if code.isa is Isa.THUMB1 else None
        self.band, self.source = (
            Cursor(code, each, spare) for each in code.registers(band="r0", source="r1")
        )

    def move(self, moves: list[_Move]) -> None:
        if self.code.isa is Isa.THUMB1 and moves and moves[0].size == 4:
            return self._move_lists(moves)
        batch = _BATCH if self.code.isa is Isa.DSP else 1
        for start in range(0, len(moves), batch):
            held = [(move, self._load(move, slot)) for slot, move in enumerate(moves[start : start + batch])]
            for move, value in held:
                self._store(move, value)

    def _move_lists(self, moves: list[_Move]) -> None:
        """Words that follow one another in the source do so in the band too."""
        for _, cell in groupby(moves, lambda move: move.source - move.target):
            words = list(cell)
            for start in range(0, len(words), _BATCH):
                values = self.code.numbered("value", CORE_REGISTERS[3:][: min(len(words) - start, _BATCH)])
                self.source.move_to(words[start].source)
                self.band.move_to(words[start].target)
                for verb, cursor in (("ldm", self.source), ("stm", self.band)):
                    self.code.emit(verb, Past(cursor.register), values)
                    cursor.position += 4 * len(values)

    def move_long(self, moves: list[_Move]) -> None:
        """Loops over the full-sized moves of a cell."""
        full = [move for move in moves if move.size == moves[0].size]
        moves_on = {self.source: full[1].source - full[0].source, self.band: full[1].target - full[0].target}
        counter = self.code.register("chunks", "r7")
        for steps in unrolled(self.code, "chunk", len(full), _UNROLL // 2, counter, moves_on):
            self.move([full[step] for step in steps])
        self.move(moves[len(full) :])

    def _load(self, move: _Move, slot: int) -> Register:
        code = self.code
        if move.size == 16:
            vector = code.register("cell", "q0")
            code.vldrb_u8(vector, self.source.at(move.source, VECTOR_REACH))
            return vector
        value = code.register(f"value{slot}", ("r3", "r12", "lr", "r4")[slot])
        mnemonic = "ldrsb" if self.widens and move.size == 1 else f"ldr{ACCESS_SUFFIXES[move.size]}"
        code.emit(mnemonic, value, self.source.at(move.source, scalar_reach(code.isa, move.size)))
        return value

    def _store(self, move: _Move, value: Register) -> None:
        code, reach = self.code, scalar_reach(self.code.isa, move.size)
        if move.size == 16:
            code.vstrb_8(value, self.band.at(move.target, VECTOR_REACH))
        elif not self.widens:
            code.emit(f"str{ACCESS_SUFFIXES[move.size]}", value, self.band.at(move.target, reach))
        elif move.size == 1:
            code.strh(value, self.band.at(move.target, reach))
        else:
            even = code.register("even", "r5")
            code.sxtb16(even, value)
            code.sxtb16(value, value, "ror #8")
            code.emit("str", even, self.band.at(move.target, reach))
            code.emit("str", value, self.band.at(move.target + 4, reach))


def plain_band(geometry: Geometry, cpu: Cpu) -> Band:
    """The band of a convolution: the input itself if that will do, or else a copy in cells."""
    return (InPlace if InPlace.suits(geometry) else CellBand)(geometry, cpu, geometry.group_channels)


def block_sizes(geometry: Geometry) -> list[int]:
    return sorted({min(size // geometry.activation.bytes, geometry.channels) for size in _BLOCK_BYTES})


def depthwise_bands(geometry: Geometry, cpu: Cpu) -> list[Band]:
    bands: list[Band] = [CellBand(geometry, cpu, channels) for channels in block_sizes(geometry)]
    if geometry.window.kernel[0] == 1 and not geometry.window.needs_pad:
        bands.append(InPlace(geometry, cpu, geometry.channels))
    return bands
