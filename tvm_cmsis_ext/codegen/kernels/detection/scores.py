"""Scores as C sees them: their real values, and as keys in a heap."""

import math

import numpy as np

from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.writers import literals
from tvm_cmsis_ext.layers import Tensor
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import Unit

CORNERS_BYTES = 16  # of a box


class Keys:
    """A candidate is one integer: its score's rank, and below that the complement of its number."""

    def __init__(self, scores: Tensor, count: int) -> None:
        self.scores, score_bits = scores, 8 * scores.itemsize
        self.bits = 32 if score_bits + (count - 1).bit_length() <= 32 else 64
        self.number_bits = min(self.bits - score_bits, 31)
        self.type, self.last_number = f"uint{self.bits}_t", f"0x{2**self.number_bits - 1:X}u"
        self.sift_down = f"sift_down_{self.bits}"

    def suppression_cycles(
        self, cpu: Cpu, boxes: int, kept: float, is_worst: bool, decoding: float = 0
    ) -> float:
        """Usually half of the boxes score enough, and the best `kept` lie apart.

        At worst every box is taken from the heap and decoded, and the last of its rivals rejects it.
        """
        candidates = boxes if is_worst else boxes / 2
        taken = candidates if is_worst else min(candidates, kept)
        rivals = (kept - 1) * guesses.OVERLAPPING_FLOATS if is_worst else taken / 2 * guesses.MISSING_FLOATS
        floats = guesses.CORNER_FLOATS + rivals
        levels = (2 * candidates + taken * math.log2(candidates + 1)) * self.bits / 32
        each = cpu.compiled(guesses.KEPT_BOX) + decoding
        each += floats * cpu.compiled(guesses.HARD_FLOAT if cpu.has_fpu else guesses.SOFT_BOX_OPERATION)
        return levels * cpu.compiled(guesses.HEAP_LEVEL) + taken * each

    def rank(self, score: str) -> str:
        """An unsigned word in the same order as the scores."""
        if self.scores.dtype == "float32":
            return f"rank_of_float({score})"
        return f"((uint32_t){score} + {-self.scores.limits.low}u)"

    def of(self, rank: str, number: str) -> str:
        return f"({self.type}){rank} << {self.number_bits} | ({self.last_number} - {number})"

    def number(self, key: str) -> str:
        return f"(int)(~{key} & {self.last_number})"

    def add_helpers(self, unit: Unit) -> None:
        unit.helper(render("kernels/detection/boxes.c.j2"))
        unit.helper(render("kernels/detection/heap.c.j2", bits=self.bits))


def all_codes(tensor: Tensor) -> np.ndarray:
    return np.arange(tensor.limits.low, tensor.limits.high + 1)


def real(tensor: Tensor, value: str) -> str:
    if not tensor.quantization:
        return value
    return f"((float)({value} - ({tensor.zero_point})) * {literals.real(np.float32(tensor.scale))})"


def least(scores: Tensor, score: float) -> str:
    """The least stored value that stands for `score` or more."""
    if not scores.quantization:
        return literals.real(np.float32(score))
    return str(scores.limits.low + np.searchsorted(scores.real(all_codes(scores)), np.float32(score)))
