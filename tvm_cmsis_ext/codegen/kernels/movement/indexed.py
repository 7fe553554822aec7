"""Copies runs whose places are known only at run time."""

import math

from tvm_cmsis_ext.codegen.kernels.loops import (
    Count,
    Level,
    block,
    merged,
    nested,
    scaled,
    stepped,
    total,
    turns,
)
from tvm_cmsis_ext.codegen.kernels.movement.runs import Runs, without_run, write_runs
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.layers import Gather, Tensor, UpdateSlice
from tvm_cmsis_ext.layers.tensor import strides_of
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.unit import Unit

_FEWEST_CALLED_UNITS = 4  # for fewer, a call costs more than it saves


class GatherKernel(TunedKernel[Gather]):
    """Each index copies one run from every block of the input."""

    def write(self, unit: Unit) -> str:
        layer, (source, indices) = self.layer, self.layer.inputs
        length, run = source.shape[layer.axis], math.prod(source.shape[layer.axis + 1 :])
        blocks, picks = self._count(0, math.prod(source.shape[: layer.axis])), self._count(1, indices.size)
        size = run * source.itemsize
        runs = Runs(blocks, size, indices.size * size, length * size, alignment=size, fills=False)
        is_short = blocks.most * size // math.gcd(size, 4) < _FEWEST_CALLED_UNITS
        target, picked = total("output", scaled("pick", run)), total("input0", scaled("place", run))
        with unit.repeated(picks.amount):
            unit.compiled(guesses.GATHERED_INDEX)
            copy = write_runs(unit, runs, Isa.HOST if is_short else self.isa, target, picked)
        if layer.wraps:
            place = _wrapped("input1[pick]", length)
        else:
            place = f"const int place = {_limited('input1[pick]', indices, length - 1)};\n"
        return block(f"for (int pick = 0; pick < {picks}; pick++)", place + copy)

    def _count(self, index: int, whole: int) -> Count:
        output = self.layer.output
        return Count.rows_of(output) * (whole // output.rows) if self.layer.reach(index) else Count(whole)


class UpdateSliceKernel(TunedKernel[UpdateSlice]):
    takes_row_ranges = False

    def write(self, unit: Unit) -> str:
        whole, part, starts = self.layer.inputs
        everything = Runs(Count(1), whole.nbytes, 0, 0, alignment=4, fills=False)
        copy = block("if (output != input0)", write_runs(unit, everything, self.isa, "output", "input0"))
        slack = [long - short for long, short in zip(whole.shape, part.shape, strict=True)]
        moves = "".join(
            f"output += {scaled(_limited(f'input2[{axis}]', starts, last), stride)};\n"
            for axis, (last, stride) in enumerate(zip(slack, strides_of(whole.shape), strict=True))
            if last
        )
        steps = zip(strides_of(whole.shape), strides_of(part.shape), strict=True)
        (*outer, inner), run = without_run(merged(map(Level, map(Count, part.shape), steps)))
        size, target_step, source_step = (whole.itemsize * values for values in (run, *inner.steps))
        runs = Runs(inner.count, size, target_step, source_step, alignment=whole.itemsize, fills=False)
        with unit.repeated(turns(outer)):
            update = write_runs(unit, runs, self.isa, *stepped(outer, ["output", "input1"]))
        return copy + moves + nested(outer, update)


def _wrapped(index: str, length: int) -> str:
    """Defines `place`. No valid index needs more than 32 bits, and those of 64 would call a library."""
    return f"int place = (int32_t){index} % {length};\nif (place < 0) place += {length};\n"


def _limited(index: str, indices: Tensor, last: int) -> str:
    if indices.data is not None and 0 <= indices.data.min() <= indices.data.max() <= last:
        return f"(int){index}"
    return f"({index} < 0 ? 0 : {index} > {last} ? {last} : (int){index})"
