"""The three inner loops of a float matrix tile."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor
from tvm_cmsis_ext.codegen.kernels.weighted.floats.matrix import FloatMatrix, Totals
from tvm_cmsis_ext.codegen.kernels.weighted.floats.units import FloatUnit, Vectors
from tvm_cmsis_ext.codegen.kernels.weighted.formats import FLOAT16, Layout
from tvm_cmsis_ext.machine.instruction import Register

_INPUTS = ("r9", "r10", "r11", "r12")
_LONGEST_LIST = 16  # of the registers that one instruction loads


@dataclass(frozen=True, eq=False)
class ChannelVectors(FloatMatrix):
    """Helium: a vector of weights for four channels, times one input in a core register.

    Each multiply leaves time for one load. Registers take turns, so that loads can go early.
    """

    def _depth(self, unit: FloatUnit, size: int) -> int:
        return 1

    def _step(
        self, unit: FloatUnit, totals: Totals, patches: list[Cursor], stream: Cursor, taps: range
    ) -> None:
        (tap,), code, (vectors,) = taps, unit.code, unit.temporaries(weights=2)
        scalars = code.numbered("input", _INPUTS)
        for column, sums in enumerate(zip(*totals, strict=True)):
            weights = vectors[(tap * len(totals[0]) + column) % len(vectors)]
            self._weights_of(unit, [weights], stream, tap, 16 * column)
            for pixel, total in enumerate(sums):
                scalar = scalars[(tap * len(patches) + pixel) % len(scalars)]
                if not column:
                    code.ldr(scalar, patches[pixel].step(4))
                unit.accumulate([(total, weights, scalar)])


@dataclass(frozen=True, eq=False)
class TapVectors(FloatMatrix):
    """Helium, for too few channels to fill vectors: four taps at a time, and then a sum across the lanes.

    A last step that is short goes back over the one before, with zeros for the weights that that had.
    """

    def _values(self, size: int) -> int:
        return size

    def _depth(self, unit: FloatUnit, size: int) -> int:
        return unit.lanes

    def _layout(self, size: int) -> Layout:
        taps = {"step": self.kind.values_for(self.taps), "lane": self.kind.lanes}
        return Layout(self.plan.encoding, {"channel": size}, taps, "step channel lane")

    def _weights(self, channels: range) -> np.ndarray:
        lanes = self.kind.lanes
        return np.insert(
            super()._weights(channels), [self.taps // lanes * lanes] * (-self.taps % lanes), 0, axis=1
        )

    def _biases(self, bias: np.ndarray) -> np.ndarray:
        return np.pad(bias[:, None], ((0, 0), (0, self.kind.lanes - 1))).ravel()

    def _step(
        self, unit: FloatUnit, totals: Totals, patches: list[Cursor], stream: Cursor, taps: range
    ) -> None:
        weights, inputs = unit.temporaries(weights=2, inputs=len(patches))
        for column, sums in enumerate(zip(*totals, strict=True)):
            vector = weights[(taps.start // unit.lanes * len(totals[0]) + column) % len(weights)]
            self._load_weights(unit, [vector], stream)
            for pixel, (total, patch) in enumerate(zip(sums, patches, strict=True)):
                value = inputs[pixel % len(inputs)]
                if not column:
                    patch.move_to(4 * (taps.stop - unit.lanes))
                    unit.load([value], patch)
                unit.accumulate([(total, vector, value)])

    def _finish(self, unit: FloatUnit, totals: Totals, output: Cursor, floats: int) -> None:
        for total in (total for values in totals for total in values):
            cast(Vectors, unit).add_lanes(total)
        super()._finish(unit, totals, output, floats)

    def _store(
        self, unit: FloatUnit, floats: int, values: list[Register], output: Cursor, offset: int
    ) -> None:
        for index, value in enumerate(values):
            cast(Vectors, unit).store_first_lane(value, output, offset + 4 * index)


@dataclass(frozen=True, eq=False)
class RegisterLists(FloatMatrix):
    """The FPU: as many taps as the free registers hold, since a load of n of them takes n + 1 cycles."""

    def _depth(self, unit: FloatUnit, size: int) -> int:
        depth = min((len(unit.spare) - unit.products) // (size + 1), _LONGEST_LIST // size)
        return depth - (self.plan.encoding is FLOAT16 and depth * size % 2)

    def _step(
        self, unit: FloatUnit, totals: Totals, patches: list[Cursor], stream: Cursor, taps: range
    ) -> None:
        size = len(totals[0])
        weights, inputs = unit.temporaries(weight=len(taps) * size, input=len(taps))
        rows = [weights[start : start + size] for start in range(0, len(weights), size)]
        for tap, row in zip(taps, rows if self.plan.is_matrix else [weights], strict=False):
            self._weights_of(unit, row, stream, tap)
        for sums, patch in zip(totals, patches, strict=True):
            unit.load(inputs, patch)
            terms = zip(rows, inputs, strict=True)
            unit.accumulate([(*pair, x) for row, x in terms for pair in zip(sums, row, strict=True)])
