"""Softmax and its logarithm: each is one formula, with reductions across a vector."""

from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, functions, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import FloatSoftmax, L2Normalize, LogSoftmax, RescaledSoftmax, Softmax
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit

SharingLayer = Softmax | LogSoftmax | RescaledSoftmax | FloatSoftmax | L2Normalize


class Shares(TunedKernel[SharingLayer]):
    """Gives each value of a vector its share of some total."""

    @classmethod
    def ways(cls, layer: SharingLayer, cpu: Cpu) -> list[Kernel]:
        if isinstance(layer, RescaledSoftmax) and layer.spans is not None:
            return [MaskedShares(layer, cpu)]
        is_pairs = isinstance(layer, Softmax) and layer.input.channels == 2 and layer.input.dtype == "int8"
        return [(PairShares if is_pairs else cls)(layer, cpu)]

    def __init__(self, layer: SharingLayer, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.in_place = layer.input.dtype == layer.output.dtype
        self.vectors = Count.vectors_of(layer.output)

    def write(self, unit: Unit) -> str:
        depth = self.layer.input.channels
        return write_sweep(unit, self._sweep("", Count(depth), self.vectors))

    def _sweep(self, offset: str, length: Count, runs: Count) -> Sweep:
        layer = self.layer
        output, source = (
            Stream(pointer + offset, tensor.dtype, run_step=tensor.channels)
            for pointer, tensor in (("output", layer.output), ("input0", layer.input))
        )
        if not isinstance(layer, FloatSoftmax):
            formula = layer.formula(Formula.operand(0, layer.input.limits))
        elif self.cpu.has_fpu:  # these leave out the cases that cannot arise
            formula = layer.formula(Formula.operand(0), functions.exp_of_negative, functions.log_of_sum)
        else:
            formula = layer.formula(Formula.operand(0))
        return Sweep(
            self.operator, formula, output, (source,), length, runs, calls=self.vectors.most / runs.most
        )


class MaskedShares(Shares):
    """Sweeps the visible part of each vector, and fills the rest."""

    layer: RescaledSoftmax

    def write(self, unit: Unit) -> str:
        spans, depth = self.layer.spans, self.layer.input.channels
        assert spans is not None
        visible = Count(1, "visible", depth, usual=spans[:, 1].mean())
        with unit.repeated(self.vectors.amount):
            unit.compiled(guesses.MASKED_VECTOR)
            unit.compiled(guesses.MASKED_VALUE, depth - visible.amount)
            shares = write_sweep(unit, self._sweep(" + first", visible, Count(1)))
        table = unit.constant("spans", spans.astype("uint16"))
        return render(
            "kernels/softmax/masked.c.j2", layer=self.layer, vectors=self.vectors, spans=table, shares=shares
        )


class PairShares(Shares):
    """Two int8 classes, which need no arithmetic."""

    layer: Softmax

    def write(self, unit: Unit) -> str:
        table = unit.constant("shares", self.layer.outputs_by_lead())
        return self.priced(unit, render("kernels/softmax/pairs.c.j2", vectors=self.vectors, table=table))
