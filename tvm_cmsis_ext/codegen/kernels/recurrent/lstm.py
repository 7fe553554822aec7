"""An LSTM's gates and its cell, as sweeps over the units of each member of the batch."""

from collections.abc import Callable
from functools import partial

from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count, total
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.layer import AnyLayer
from tvm_cmsis_ext.layers.recurrent import GATE_SUM, GATES, LstmCell, LstmGates
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit


class _LstmKernel(TunedKernel[AnyLayer]):
    takes_row_ranges = False

    def __init__(self, layer: AnyLayer, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.batch, self.units = layer.input.shape[0], layer.input.channels // len(GATES)

    def _gate(self, pointer: str, name: str) -> Stream:
        start = GATES.index(name) * self.units
        return Stream(total(pointer, str(start or "")), "int16", run_step=len(GATES) * self.units)

    def _sweep(
        self, unit: Unit, stem: str, compute: Callable[..., Formula], *streams: Stream, gates: int = 1
    ) -> str:
        """A sweep that writes the first of `streams` with what `compute` makes of the others."""
        output, *sources = streams
        formula = compute(*(Formula.operand(index, GATE_SUM.limits) for index in range(len(sources))))
        length, runs = Count(gates * self.units), Count(self.batch)
        return write_sweep(unit, Sweep(f"lstm_{stem}", formula, output, tuple(sources), length, runs))


class Gates(_LstmKernel[LstmGates]):
    def __init__(self, layer: LstmGates, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.in_place = self.batch == 1  # or the sweeps would not go in the order of memory

    def write(self, unit: Unit) -> str:
        def activation(stem: str, first: str, gates: int) -> str:
            streams = (self._gate(pointer, first) for pointer in ("output", "input0", "input1"))
            return self._sweep(unit, stem, partial(self.layer.gate, first), *streams, gates=gates)

        return activation("sigmoids", "input", 3) + activation("candidate", "cell", 1)


class Cell(_LstmKernel[LstmCell]):
    """Updates the cell and hidden states in two sweeps, or in four that each need fewer registers."""

    @classmethod
    def ways(cls, layer: LstmCell, cpu: Cpu) -> list[Kernel]:
        return sorted(
            (cls(layer, cpu, is_fused) for is_fused in (True, False)), key=lambda way: way.cost().price
        )

    def __init__(self, layer: LstmCell, cpu: Cpu, is_fused: bool) -> None:
        super().__init__(layer, cpu)
        self.is_fused = is_fused
        self.scratch_bytes = 0 if is_fused else layer.inputs[1].nbytes

    def write(self, unit: Unit) -> str:
        layer, sweep = self.layer, partial(self._sweep, unit)
        admit, forget, reveal, candidate = (self._gate("input0", name) for name in GATES)
        hidden = Stream("output", layer.output.dtype, run_step=self.units)
        old, new, squashed = (
            Stream(pointer, "int16", run_step=self.units)
            for pointer in ("input1", "output1", "(int16_t *)scratch")
        )
        if self.is_fused:
            cell = sweep("cell", self._whole_cell, new, forget, old, admit, candidate)
            return cell + sweep("hidden", self._whole_hidden, hidden, reveal, new)
        return (
            sweep("kept", layer.kept, new, forget, old)
            + sweep("cell", layer.next_cell, new, new, admit, candidate)
            + sweep("squashed", layer.squashed, squashed, new)
            + sweep("hidden", layer.hidden, hidden, reveal, squashed)
        )

    def _whole_cell(self, forget: Formula, cell: Formula, admit: Formula, candidate: Formula) -> Formula:
        return self.layer.next_cell(self.layer.kept(forget, cell), admit, candidate)

    def _whole_hidden(self, reveal: Formula, cell: Formula) -> Formula:
        return self.layer.hidden(reveal, self.layer.squashed(cell))
