"""TopK, and non-maximum suppression of boxes that are already decoded. Both keep candidates in a heap."""

import math

import numpy as np

from tvm_cmsis_ext.codegen.kernels.detection import scores
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.writers import literals
from tvm_cmsis_ext.layers import Suppress, TopK
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import Unit


class TopKernel(TunedKernel[TopK]):
    named_input, takes_row_ranges = 0, False
    call_depth = 2

    def __init__(self, layer: TopK, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.length, self.wanted = layer.input.shape[layer.axis], layer.output.shape[layer.axis]
        self.keys = scores.Keys(layer.input, self.length)
        self.scratch_bytes = self.wanted * self.keys.bits // 8
        # The work of one sift on every line; and how many later values enter the heap, if they come in no
        # particular order: the nth does with a chance of wanted / n.
        self._levels = layer.input.size / self.length * math.log2(self.wanted + 1) * self.keys.bits / 32
        self._entering = self.wanted * math.log(self.length / self.wanted)

    @property
    def worst_surplus(self) -> float:
        """In ascending order, every value enters the heap."""
        more = self.length - self.wanted - self._entering
        return more * self._levels * self.cpu.compiled(guesses.HEAP_LEVEL)

    def write(self, unit: Unit) -> str:
        layer, shape = self.layer, self.layer.input.shape
        unit.compiled(guesses.RANKED_SCORE, layer.input.size)
        unit.compiled(guesses.HEAP_LEVEL, (2 * self.wanted + self._entering) * self._levels)
        self.keys.add_helpers(unit)
        rank = self.keys.rank("line[i * STRIDE]")
        return render(
            "kernels/detection/top.c.j2",
            kernel=self,
            keys=self.keys,
            blocks=math.prod(shape[: layer.axis]),
            stride=math.prod(shape[layer.axis + 1 :]),
            value_type=literals.c_type(layer.input.dtype),
            index_type=literals.c_type(layer.outputs[1].dtype),
            rank=rank if layer.wants_largest else f"0x{256**layer.input.itemsize - 1:X}u - {rank}",
        )


class SuppressKernel(TunedKernel[Suppress]):
    named_input, takes_row_ranges = 1, False
    call_depth = 4  # the soft-float routines

    def __init__(self, layer: Suppress, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.boxes = layer.inputs[1].channels
        self.keys = scores.Keys(layer.inputs[1], self.boxes)
        self.heap_at = (
            min(layer.most_of_a_class, self.boxes) * scores.CORNERS_BYTES
        )  # after those of the kept boxes
        self.scratch_bytes = self.heap_at + self.boxes * self.keys.bits // 8

    @property
    def worst_surplus(self) -> float:
        return self._suppression(is_worst=True) - self._suppression(is_worst=False)

    def _suppression(self, is_worst: bool) -> float:
        most = min(self.layer.most_of_a_class, self.boxes)
        return (
            self.layer.inputs[1].size
            / self.boxes
            * self.keys.suppression_cycles(self.cpu, self.boxes, most, is_worst)
        )

    def write(self, unit: Unit) -> str:
        layer, (boxes, given) = self.layer, self.layer.inputs
        unit.compiled(guesses.RANKED_SCORE, given.size)
        if not given.quantization and not self.cpu.has_fpu:
            unit.compiled(guesses.SOFT_COMPARISON, given.size)
        unit.wait(self._suppression(is_worst=False))
        unit.include("<math.h>")
        self.keys.add_helpers(unit)
        return render(
            "kernels/detection/suppress.c.j2",
            kernel=self,
            keys=self.keys,
            layer=layer,
            box_type=literals.c_type(boxes.dtype),
            score_type=literals.c_type(given.dtype),
            least=scores.least(given, layer.least_score),
            score=scores.real(given, "scores[box]"),
            values=[scores.real(boxes, f"given[{position}]") for position in range(4)],
            most_overlap=literals.real(np.float32(layer.most_overlap)),
        )
