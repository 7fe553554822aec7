"""Layer, RMS, group and instance normalization: a pass for each group's sums, and one for its outputs."""

from dataclasses import replace

from tvm_cmsis_ext.codegen.kernels.lanes import Cells, Stream, Sweep, several, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count, block
from tvm_cmsis_ext.codegen.kernels.normalization.fixed_point import FixedPoint
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.layers import Interval, Normalize
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit

_LARGEST_32_BIT_GROUP = 2**16
_CODE = Formula.operand(0, Interval.of_type("int8"))
_GAIN, _OFFSET = Formula.operand(1, INT32), Formula.operand(2, INT32)


class NormalizeVectors(TunedKernel[Normalize]):
    """Each vector is a group."""

    in_place = True
    overread_bytes = 15

    @classmethod
    def ways(cls, layer: Normalize, cpu: Cpu) -> list[Kernel]:
        return [(cls if layer.positions == layer.groups == 1 else NormalizeGroups)(layer, cpu)]

    def __init__(self, layer: Normalize, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.numbers, self.channels, output = FixedPoint(layer), len(layer.gains), layer.output
        self.items = Count(output.size // layer.item_size)
        if layer.reach(0):
            self.items = Count.rows_of(output) * (self.items.factor // output.rows)

    def write(self, unit: Unit) -> str:
        total, squares = (term.across("add", self.channels) for term in (_CODE, _CODE * _CODE))
        factor = self.numbers.factor(total, squares)
        score = _CODE * factor + -self.numbers.mean_times(total, factor)
        gains = Stream(unit.constant("gains", self.numbers.parameters), "int32", is_constant=True)
        return self._outputs(unit, score.high_word(_GAIN) + _OFFSET, gains, self.items)

    def _outputs(self, unit: Unit, steps: Formula, gains: Stream, vectors: Count) -> str:
        """`steps` takes a code, and its channel's gain and offset. The offsets lie after the gains."""
        output, source = (Stream(name, "int8", run_step=self.channels) for name in ("output", "input0"))
        operands, length = (source, gains, replace(gains, beyond=self.channels)), Count(self.channels)
        formula = (steps >> self.numbers.output_bits).clamp(self.layer.output.limits)
        return write_sweep(unit, Sweep(self.operator, formula, output, operands, length, vectors))


class NormalizeGroups(NormalizeVectors):
    """A group's statistics serve many positions, so they are folded into a line for each channel."""

    variant = "_groups"

    def __init__(self, layer: Normalize, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.width = self.channels // layer.groups
        fills_lanes = self.isa is not Isa.HELIUM or self.width > 4
        by_groups = fills_lanes and layer.group_size <= _LARGEST_32_BIT_GROUP
        self.part_width = self.width if by_groups else 1  # the neighbouring channels that are summed together
        self.scratch_bytes = 8 * (self.channels + self.channels // self.part_width)

    def write(self, unit: Unit) -> str:
        size, positions = self.layer.item_size, Count(self.layer.positions)
        with unit.repeated(self.items.amount):
            sweeps = self._moments(unit) + self._lines(unit)
            sweeps += self._outputs(unit, _CODE * _GAIN + _OFFSET, Stream("lines", "int32"), positions)
        return f"int32_t *const lines = scratch, *const sums = lines + {2 * self.channels};\n" + block(
            f"for (int items = {self.items}; items > 0; items--, input0 += {size}, output += {size})", sweeps
        )

    def _moments(self, unit: Unit) -> str:
        """Stores each part's sum of codes, and after them each one's sum of squares."""
        width, parts, positions = self.part_width, self.channels // self.part_width, self.layer.positions
        terms, is_along = (_CODE, _CODE * _CODE), width > 1
        totals = several(*((x.across if is_along else x.pooled)("add", positions * width) for x in terms))
        sums, squares = (Stream(name, "int32", int(not is_along), 1) for name in ("sums", f"sums + {parts}"))
        length, runs = (Count(width), Count(parts)) if is_along else (Count(parts), Count(1))
        source, window = Stream("input0", "int8", run_step=width), (Cells(Count(positions), self.channels),)
        return write_sweep(unit, Sweep("moments", totals, sums, (source,), length, runs, window, (squares,)))

    def _lines(self, unit: Unit) -> str:
        """Stores each channel's slope, and after them each one's output for code 0."""
        groups, parts = self.layer.groups, self.width // self.part_width
        cells = self.layer.positions * self.part_width
        total = Formula.operand(0, Interval(-128 * cells, 127 * cells))
        squares = Formula.operand(1, Interval(0, 128**2 * cells))
        moments = [x.across("add", parts) if parts > 1 else x for x in (total, squares, squares >> 4)]
        gain, offset = Formula.operand(2, INT32), Formula.operand(3, INT32)
        slope = self.numbers.factor(*moments).apply("rounded_word", gain)
        line = several(slope, offset - self.numbers.mean_times(moments[0], slope))
        slopes = Stream("lines", "int32", int(self.width > 1), self.width)
        gains = replace(slopes, pointer=unit.constant("gains", self.numbers.parameters), is_constant=True)
        sums = Stream("sums", "int32", int(parts > 1), parts)
        operands = sums, replace(sums, beyond=groups * parts), gains, replace(gains, beyond=self.channels)
        sweep = Sweep("lines", line, slopes, operands, Count(self.width), Count(groups))
        return write_sweep(unit, replace(sweep, more_outputs=(replace(slopes, beyond=self.channels),)))
