"""Dense layers that run in parts. Each part is a small layer of its own, whose raw sums C adds up."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count

import numpy as np

from tvm_cmsis_ext.codegen.kernels.loops import scaled, total
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.portable import requantized_in_c
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles, overlapping_blocks
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import FullyConnected
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import ROWS, Amount, Unit

Tilings = Callable[[Geometry, Requantization, Cpu], Iterable[Tiles]]

_SHORTEST_ROW = 32  # each row's weights are padded, and each costs a call
_MOST_UNITS = 32  # whose 64-bit totals are in scratch at once
_ONE_PIXEL = frozenset([1])


class InParts(Kernel[FullyConnected]):
    variant: str

    def __init__(self, layer: FullyConnected, cpu: Cpu, tilings: Tilings, parts: np.ndarray) -> None:
        """`parts` are the weights, by part, unit and tap."""
        super().__init__(layer, cpu)
        _, self.units, self.part_size = parts.shape
        geometry = replace(
            Geometry.of(layer), width=1, channels=self.part_size, filters=self.units, row_is="whole"
        )
        if layer.shares_weights:  # tiles that skip zeros would pack them otherwise than the other layers do
            geometry = replace(geometry, zeros=0)
        ways = tilings(
            geometry, Requantization.of_raw_sums(parts.reshape(-1, self.part_size), layer.input.limits), cpu
        )
        self.tiles = min(
            (way for way in ways if not way.band.staging() and not way.workspace_bytes(1)), key=_cycles
        )
        self.name = f"{self.tiles.name}_{self.variant}"
        self.overread_bytes = self.tiles.band.overread_bytes

    @property
    def worst_surplus(self) -> float:
        calls = self.layer.macs / (self.units * self.part_size)
        return calls * (_cycles(self.tiles.without_zeros) - _cycles(self.tiles))

    def _call_tiles(self, unit: Unit, patches: str, sums: str, part: str = "") -> str:
        weights = total(self.tiles.add_weights(unit), part and scaled(part, self.tiles.block_bytes // 4))
        arguments = {
            "patches": patches,
            "output": sums,
            "weights": weights,
            "pixels": "1",
            "workspace": "NULL",
        }
        unit.wait(_cycles(self.tiles))
        return self.tiles.write(unit, _ONE_PIXEL, arguments)

    def _render(self, unit: Unit, patches: str, channel: str, parts: Amount, outputs: Amount) -> str:
        with unit.repeated(parts):
            tiles = self._call_tiles(unit, patches, "sums", "part")
            unit.compiled(guesses.PARTIAL_SUM, self.units)
        unit.compiled(guesses.PORTABLE_FINISH, outputs)
        return render(
            f"kernels/weighted/{self.variant}.c.j2",
            kernel=self,
            layer=self.layer,
            bias=unit.constant("bias", self.layer.folded_bias.astype(self.layer.bias.dtype)),
            tiles=tiles,
            requantized=requantized_in_c(self.layer, unit, "totals[unit]", channel),
        )


class AccumulatingDense(InParts):
    """Takes a flattened image a few rows at a time, so that the image need not exist whole."""

    variant = "accumulating"
    accumulates_rows = True

    def __init__(self, layer: FullyConnected, cpu: Cpu, tilings: Tilings) -> None:
        parts = layer.filters.reshape(layer.output.size, layer.input.rows, -1).swapaxes(0, 1)
        super().__init__(layer, cpu, tilings, parts)
        self.scratch_bytes = 8 * self.units

    @staticmethod
    def suits(layer: FullyConnected) -> bool:
        if layer.has_wide_sums or layer.weight_zero_point:
            return False
        return layer.input.size == layer.depth and 1 < layer.input.rows <= layer.depth // _SHORTEST_ROW

    def write(self, unit: Unit) -> str:
        return self._render(unit, "input0", "unit", ROWS, ROWS * self.units / self.stepped_rows)


class WideDense(InParts):
    """For sums that need 64 bits: the parts are short enough for 32."""

    variant = "wide"

    def __init__(self, layer: FullyConnected, cpu: Cpu, tilings: Tilings) -> None:
        splits = (_split(layer.filters, pieces) for pieces in count(1))
        by_taps = next(each for each in splits if _fits_32_bits(each, layer))
        self.pieces, channels = len(by_taps), layer.output.channels
        blocks = overlapping_blocks(channels, -(-channels // -(-channels // _MOST_UNITS)))
        super().__init__(layer, cpu, tilings, np.concatenate([by_taps[:, block] for block in blocks]))
        self.parts = self.pieces * len(blocks)
        self.scratch_bytes = 12 * self.units
        self.row_vectors = layer.output.size // channels // (layer.output.rows if layer.reach(0) else 1)

    @staticmethod
    def suits(layer: FullyConnected) -> bool:
        return layer.has_wide_sums and not layer.weight_zero_point

    def write(self, unit: Unit) -> str:
        patches = "input0 + minimum(piece * PIECE_SIZE, DEPTH - PIECE_SIZE)"
        vectors = self.row_vectors * (ROWS if self.layer.reach(0) else 1)
        unit.wait(
            (vectors - 1) * self.cpu.part.constants.repeated_stalls(self.parts * self.tiles.block_bytes)
        )
        with unit.repeated(vectors):
            return self._render(unit, patches, "first + unit", self.parts, self.layer.output.channels)


def _cycles(tiles: Tiles) -> float:
    return tiles.estimate(_ONE_PIXEL).cycles(**tiles.counts(1, 1))


def _split(filters: np.ndarray, pieces: int) -> np.ndarray:
    """The weights by piece, unit and tap. The last piece overlaps the one before, with zeros there."""
    depth = filters.shape[1]
    size = min(-(-depth // (8 * pieces)) * 8, depth)
    spans = np.array(overlapping_blocks(depth, size))
    is_new = spans >= size * np.arange(len(spans))[:, None]
    return (filters[:, spans] * is_new).swapaxes(0, 1)


def _fits_32_bits(pieces: np.ndarray, layer: FullyConnected) -> bool:
    return bool(
        Requantization.of_raw_sums(pieces.reshape(-1, pieces.shape[2]), layer.input.limits).fits(0).all()
    )
