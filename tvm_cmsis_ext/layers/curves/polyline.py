"""A function of a whole number as straight pieces, which are shorter where it bends more."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.tensor import Interval

Function = Callable[[np.ndarray], np.ndarray]

_SEGMENT_BITS = (0, 4, 6, 8)
_MOST_PIECES = 2**13
_FEW_PIECES = 2**9  # up to these, pieces of one length are worth their flash: they save two lookups


@dataclass(frozen=True, eq=False)
class Polyline:
    """Positions are cut into equal segments, and each segment into its own number of equal pieces."""

    bits: int  # of a position
    starts: np.ndarray  # the first piece of each segment, and then the number of pieces
    heights: np.ndarray  # at the start of each piece, and at the end of the last

    def formula(self, position: Formula) -> Formula:
        segments, pieces = len(self.starts) - 1, len(self.heights) - 1
        if segments == 1:
            return _between(self.heights, position, self.bits - (pieces.bit_length() - 1))
        bits = self.bits - (segments.bit_length() - 1)
        fraction_bits = min(bits, 31 - pieces.bit_length())
        place = _between(self.starts.astype(np.int32) << fraction_bits, position, bits)
        return _between(self.heights, place.minimum((pieces << fraction_bits) - 1), fraction_bits)

    @classmethod
    def of(cls, function: Function, tolerance: Function, bits: int, probes: np.ndarray) -> "Polyline | None":
        """The smallest that stays within `tolerance` of each height, at `probes` and amid its pieces."""
        found = []
        for segment_bits in _SEGMENT_BITS:
            if line := cls._refined(function, tolerance, bits, probes, 2**segment_bits):
                if not segment_bits and len(line.heights) <= _FEW_PIECES + 1:
                    return line
                found.append(line)
        return min(found, key=lambda line: line.starts.nbytes + line.heights.nbytes, default=None)

    @classmethod
    def _refined(
        cls, function: Function, tolerance: Function, bits: int, probes: np.ndarray, segments: int
    ) -> "Polyline | None":
        """Halves the pieces of each segment that strays, until none does."""
        length, counts = 2**bits // segments, np.ones(segments, np.int64)
        at_probes = function(probes)
        while counts.sum() <= _MOST_PIECES:
            knots = np.append(0, np.cumsum(np.repeat(length // counts, counts)))
            heights, middles = np.rint(function(knots)), (knots[:-1] + knots[1:]) // 2
            positions, exact = np.append(probes, middles), np.append(at_probes, function(middles))
            strays = np.abs(np.interp(positions, knots, heights) - exact) > tolerance(exact)
            coarse = np.unique(positions[strays] // length)
            if not (coarse := coarse[counts[coarse] < length]).size:
                starts = np.append(0, np.cumsum(counts)).astype(np.uint16)
                return cls(bits, starts, heights.astype(np.int16 if abs(heights).max() < 2**15 else np.int32))
            counts[coarse] *= 2
        return None


def _between(table: np.ndarray, position: Formula, bits: int) -> Formula:
    """The entry at the position's high bits, and as much of the rise to the next as its low `bits` say."""
    if not bits:
        return position.look_up(table)
    index, fraction, rises = position >> bits, position & (2**bits - 1), np.diff(table.astype(np.int64))
    start = index.look_up(table)
    rise = ((index + 1).look_up(table) - start).known_within(Interval(int(rises.min()), int(rises.max())))
    product = rise * fraction
    share = rise.high_multiply(fraction * 2 ** (31 - bits)) if product.wraps else product >> bits
    return (start + share).known_within(Interval(int(table.min()), int(table.max())))
