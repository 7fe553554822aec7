"""Keeps a block of 4-bit weights packed in flash, whichever tiles read it, and unpacks it into scratch.

The block is cut into runs. Each has a word of two counts, units of nibbles, and plain words for the biases
and constants between weights. A word of 0 ends them. In a unit, the low nibbles make its first half.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.instruction import Past, Register, post

LONGEST_BLOCK = 4 * 0xFFFF  # bytes, so that each count fits a halfword


@dataclass(frozen=True)
class Code:
    """Unpacked, each lane is its bytes' nibbles plus `base` in each byte."""

    isa: Isa
    lane_bytes: int
    base: int

    @property
    def unit_words(self) -> int:
        """The words that one packed unit unpacks to."""
        return 8 if self.isa is Isa.HELIUM else 4

    def nibbles(self, block: bytes) -> np.ndarray:
        """The nibbles, by word and byte. Where a word holds no weights, some are above 15."""
        lanes = np.frombuffer(block, f"<u{self.lane_bytes}").astype(np.int64)
        lowered = lanes - self.base * int.from_bytes(b"\1" * self.lane_bytes, "little")
        return lowered.astype(f"<u{self.lane_bytes}").view(np.uint8).reshape(-1, 4)


_CODES = {
    Isa.HELIUM: [(1, -8)],
    Isa.DSP: [(2, -8), (1, -8)],  # where two weights share a halfword, the lower borrows
    Isa.THUMB1: [(4, 128 - 8)],  # its tiles take unsigned weights
}


@dataclass(frozen=True)
class PackedBlock:
    code: Code
    contents: bytes
    runs: int
    units: int
    plain_words: int

    @classmethod
    def smallest(cls, block: bytes, isa: Isa) -> "PackedBlock":
        return min(
            (cls.of(block, Code(isa, *each)) for each in _CODES[isa]), key=lambda way: len(way.contents)
        )

    @classmethod
    def of(cls, block: bytes, code: Code) -> "PackedBlock":
        nibbles, size = code.nibbles(block), code.unit_words
        edges = np.flatnonzero(np.diff((nibbles < 16).all(axis=1), prepend=False, append=False)).reshape(
            -1, 2
        )
        spans = [(start, (stop - start) // size) for start, stop in edges.tolist() if stop - start >= size]
        if not spans or spans[0][0]:
            spans.insert(0, (0, 0))
        parts, plain_words = [], 0
        for (start, units), end in zip(
            spans, [*(start for start, _ in spans[1:]), len(nibbles)], strict=True
        ):
            stop = start + units * size
            halves = nibbles[start:stop].reshape(units, 2, 2 * size)
            counts = np.array([units, end - stop], "<u2")
            parts += [
                counts.tobytes(),
                (halves[:, 0] | halves[:, 1] << 4).tobytes(),
                block[4 * stop : 4 * end],
            ]
            plain_words += end - stop
        return cls(
            code, b"".join(parts) + bytes(4), len(spans), sum(units for _, units in spans), plain_words
        )

    def cycles(self, cpu: Cpu) -> float:
        counts = {"runs": self.runs, "units": self.units / self.runs, "plain": self.plain_words / self.runs}
        return unpacking_routine(self.code).estimate(cpu).cycles(**counts)


@cache
def unpacking_routine(form: Code) -> Routine:
    code = Routine("unpack_s4", form.isa, ("void *block", "const void *packed"), "Unpack 4-bit weights.")
    block, packed, left, counts = code.registers(block="r0", packed="r1", left="r2", counts="r8")
    words = code.numbered("word", ("r4", "r5", "r6", "r7"))
    unpack = _vector_units if form.isa is Isa.HELIUM else _scalar_units
    top, plain, end = map(code.new_label, ("run", "plain", "end"))
    with code.repeated("runs"):
        code.place(top)
        code.ldm(Past(packed), [left])
        code.cmp(left, 0)
        code.beq(end)
        code.mov(counts, left)
        code.lsls(left, left, 16)
        code.beq(plain)
        code.lsrs(left, left, 16)
        unpack(code, form, block, packed, left, words)
        code.place(plain)
        code.mov(left, counts)
        code.lsrs(left, left, 16)
        code.beq(top)
        with code.countdown("word", left, times="plain"):
            code.ldm(Past(packed), words[:1])
            code.stm(Past(block), words[:1])
        code.b(top)
    code.place(end)
    return code


def _vector_units(
    code: Routine, form: Code, block: Register, packed: Register, left: Register, words: list[Register]
) -> None:
    low, high, mask = code.registers(low="q0", high="q1", mask="q2")
    code.vmov_i8(mask, 15)
    code.load_constant(base := words[0], form.base)
    with code.hardware_loop("unit", left, times="units"), code.reorderable():
        code.vldrb_u8(low, post(packed, 16))
        code.vshr_u8(high, low, 4)
        code.vand(low, low, mask)
        for half in (low, high):
            code.vadd_i8(half, half, base)
            code.vstrb_8(half, post(block, 16))


def _scalar_units(
    code: Routine, form: Code, block: Register, packed: Register, left: Register, words: list[Register]
) -> None:
    mask, base = code.registers(mask="r3", base="r12")
    code.load_constant(mask, abs(form.base) * 0x01010101)
    code.mov(base, mask)
    code.load_constant(mask, 0x0F0F0F0F)
    with code.countdown("unit", left, times="units"):
        code.ldm(Past(packed), words[:2])
        for low, high in zip(words[:2], words[2:], strict=True):
            code.lsrs(high, low, 4)
        for word in words:
            code.ands(word, mask)
            if form.base > 0:
                code.add(word, base)
            else:
                code.emit(f"ssub{8 * form.lane_bytes}", word, word, base)
        code.stm(Past(block), words)
