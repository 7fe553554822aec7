"""Non-maximum suppression from a heap, which decodes only the boxes that reach its top.

Boxes are decoded in double precision, as in TFLM: regular anchors make overlaps that tie with the threshold.
"""

import numpy as np

from tvm_cmsis_ext.codegen.kernels.detection.scores import CORNERS_BYTES, Keys, all_codes, least, real
from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.maths import with_own_maths
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.writers import literals
from tvm_cmsis_ext.layers import Detect
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.unit import Unit

_FEWEST_POOLED = 8  # classes


class DetectKernel(TunedKernel[Detect]):
    named_input, takes_row_ranges = 1, False
    call_depth = 4  # it calls exp, and that the soft-float routines

    def __init__(self, layer: Detect, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.keys = Keys(layer.inputs[1], layer.boxes)
        self.rivals = min(layer.most_of_a_class or 0, layer.most)
        # Scratch holds the rivals' corners, the heap, the boxes that any class wants, and their top scores.
        self.heap_at = self.rivals * CORNERS_BYTES
        self.hopeful_at = self.heap_at + layer.boxes * self.keys.bits // 8
        self.tops_at = self.hopeful_at + layer.boxes * 4 * (self.rivals > 0)
        self.pools_scores = layer.inputs[1].dtype in ("int8", "int16") and layer.classes >= _FEWEST_POOLED
        self.scratch_bytes = self.tops_at + layer.boxes * layer.inputs[1].itemsize * self.pools_scores
        self.overread_bytes = {Isa.HELIUM: 15, Isa.DSP: 3}.get(cpu.isa, 0) * self.pools_scores

    @property
    def worst_surplus(self) -> float:
        return self._suppression(is_worst=True) - self._suppression(is_worst=False)

    def _suppression(self, is_worst: bool) -> float:
        layer, cpu = self.layer, self.cpu
        rounds, most = (layer.classes, self.rivals) if self.rivals else (1, layer.most)
        kept = (
            most if is_worst else min(most, 2 * layer.most / rounds)
        )  # a later class soon scores too little
        has_exponentials = layer.input.itemsize > 1  # int8 has tables
        doubles = guesses.DECODING_DOUBLES + 2 * guesses.EXPONENTIAL_DOUBLES * has_exponentials
        decoding = doubles * cpu.compiled(guesses.HARD_FLOAT if cpu.has_doubles else guesses.SOFT_DOUBLE)
        decoding += cpu.part.code.repeated_stalls(
            guesses.DECODING_BYTES + guesses.EXPONENTIAL_BYTES * has_exponentials
        )
        return rounds * self.keys.suppression_cycles(cpu, layer.boxes, kept, is_worst, decoding)

    def write(self, unit: Unit) -> str:
        layer, scores = self.layer, self.layer.inputs[1]
        unit.compiled(guesses.DETECTION_BOX, layer.boxes)
        unit.compiled(guesses.DETECTION_SCORE, 0 if self.pools_scores else layer.boxes * layer.classes)
        if not scores.quantization and not self.cpu.has_fpu:
            unit.compiled(guesses.SOFT_COMPARISON, layer.boxes * layer.classes)
        unit.wait(self._suppression(is_worst=False))
        unit.include("<math.h>")
        self.keys.add_helpers(unit)
        source = render(
            "kernels/detection/detect.c.j2",
            kernel=self,
            keys=self.keys,
            layer=layer,
            scores=scores,
            score_type=literals.c_type(scores.dtype),
            encoding_type=literals.c_type(layer.input.dtype),
            pooling=self._top_scores(unit) if self.pools_scores else "",
            least=least(scores, layer.least_score),
            score=real(scores, "score"),
            decoded=[self._decoded(unit, position) for position in range(4)],
            most_overlap=literals.real(np.float32(layer.most_overlap)),
        )
        return with_own_maths(source, unit)

    def _top_scores(self, unit: Unit) -> str:
        layer, scores = self.layer, self.layer.inputs[1]
        streams = (
            Stream("tops", scores.dtype, 0, 1),
            (Stream("scores", scores.dtype, run_step=scores.channels),),
        )
        top = Formula.operand(0, scores.limits).across("maximum")
        return write_sweep(unit, Sweep("top_scores", top, *streams, Count(layer.classes), Count(layer.boxes)))

    def _decoded(self, unit: Unit, position: int) -> str:
        """A double: how far the centre moves, or half of the size, as a share of the anchor's size."""
        encodings, divisor = self.layer.input, np.float64(np.float32(self.layer.divisors[position]))
        value, is_size = f"encoding[{position}]", position >= 2
        if encodings.itemsize > 1:
            share = f"(double){real(encodings, value)} / {literals.real(divisor)}"
            return f"0.5 * exp({share})" if is_size else share
        shares = encodings.real(all_codes(encodings)).astype(np.float64) / divisor
        with np.errstate(over="ignore"):
            table = unit.constant("shares", np.exp(shares) / 2 if is_size else shares)
        return f"{table}[{value} + {-encodings.limits.low}]"
