"""Layer, RMS, group and instance normalization: a pass for each group's sums, and one for its outputs."""

from dataclasses import replace

from tvm_cmsis_ext.codegen.kernels.arithmetic import add_arithmetic
from tvm_cmsis_ext.codegen.kernels.lanes import Cells, Stream, Sweep, several, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.normalization.fixed_point import MEAN_BITS, ROOT_GUESSES, FixedPoint
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import Normalize
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit

_BATCH = 16  # vectors that share the calls of both passes
_LARGEST_32_BIT_GROUP = 2**16


class _Normalize(TunedKernel[Normalize]):
    in_place = True
    overread_bytes = 15

    def __init__(self, layer: Normalize, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.numbers, output = FixedPoint(layer), layer.output
        self.code, self.channels = Formula.operand(0, layer.input.limits), len(layer.gains)
        self.items = Count(output.size // layer.item_size)
        if layer.reach(0):
            self.items = Count.rows_of(output) * (self.items.factor // output.rows)

    def _statistics(self, unit: Unit) -> str:
        add_arithmetic(unit)
        unit.compiled(guesses.GROUP_STATISTICS, self.layer.groups)
        tables = {}
        if self.layer.rounded_variance:
            tables = {
                name: unit.constant(name, getattr(self.numbers, name)) for name in ("thresholds", "factors")
            }
        else:
            roots = unit.constant("root_guesses", ROOT_GUESSES)
            is_shared = self.isa is Isa.THUMB1  # its products are calls there, so one more hardly shows
            unit.helper(render("kernels/normalization/inverse_root.c.j2", guesses=roots, is_shared=is_shared))
        return render(
            "kernels/normalization/statistics.c.j2", layer=self.layer, numbers=self.numbers, **tables
        )

    def _moments(self, unit: Unit, parts: Count, width: int, window: tuple[Cells, ...] = ()) -> str:
        """Fills `sums` and `squares` for parts of `width` neighbouring channels."""
        is_along, cells = width > 1, self.layer.positions * width
        terms = self.code, self.code * self.code
        totals = several(*((term.across if is_along else term.pooled)("add", cells) for term in terms))
        sums, squares = (Stream(name, "int32", int(not is_along), 1) for name in ("sums", "squares"))
        length, runs = (Count(width), parts) if is_along else (parts, Count(1))
        source = Stream("input0", "int8", run_step=width)
        return write_sweep(unit, Sweep("moments", totals, sums, (source,), length, runs, window, (squares,)))

    def _outputs(self, unit: Unit, line: Formula, table: str, vectors: Count, *more: Stream) -> str:
        """`line` takes a code, its channel's gain and offset from `table`, and `more`."""
        output, source = (Stream(name, "int8", run_step=self.channels) for name in ("output", "input0"))
        gains = Stream(table, "int32", is_constant=table in unit.constants)
        operands = source, gains, replace(gains, beyond=self.channels), *more
        formula = (line >> self.numbers.output_bits).clamp(self.layer.output.limits)
        return write_sweep(unit, Sweep("scale", formula, output, operands, Count(self.channels), vectors))


class NormalizeVectors(_Normalize):
    """Each vector is a group."""

    def __init__(self, layer: Normalize, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.batch = min(self.items.most, _BATCH)
        self.scratch_bytes = 8 * self.batch

    def write(self, unit: Unit) -> str:
        gain, offset, factor, shift = (Formula.operand(index, INT32) for index in range(1, 5))
        line = (self.code * factor + shift).apply("high_word", gain) + offset
        scores = Stream("sums", "int32", 0, 1), Stream("sums", "int32", 0, 1, beyond=self.batch)
        count = Count(
            1, "count", self.items.most, self.items.factor, 0 if self.items.variable else self.items.factor
        )
        with unit.repeated(self.items.amount):
            statistics = self._statistics(unit)
        return render(
            "kernels/normalization/vectors.c.j2",
            layer=self.layer,
            batch=self.batch,
            mean_bits=MEAN_BITS,
            vectors=self.items,
            add_up=self._moments(unit, count, self.channels),
            statistics=statistics,
            scale=self._outputs(unit, line, unit.constant("gains", self.numbers.parameters), count, *scores),
        )


class NormalizeGroups(_Normalize):
    """A group's statistics serve many positions, so they are folded into each channel's gain and offset."""

    variant = "_groups"

    @classmethod
    def ways(cls, layer: Normalize, cpu: Cpu) -> list[Kernel]:
        return [(NormalizeVectors if layer.positions == layer.groups == 1 else cls)(layer, cpu)]

    def __init__(self, layer: Normalize, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.width = self.channels // layer.groups
        fills_lanes = self.isa is not Isa.HELIUM or self.width > 4
        by_groups = fills_lanes and layer.group_size <= _LARGEST_32_BIT_GROUP
        self.part_width = self.width if by_groups else 1
        self.scratch_bytes = 16 * self.channels

    def write(self, unit: Unit) -> str:
        layer, parts = self.layer, self.channels // self.part_width
        line = self.code * Formula.operand(1, INT32) + Formula.operand(2, INT32)
        with unit.repeated(self.items.amount):
            unit.compiled(guesses.CHANNEL_LINE, self.channels)
            return render(
                "kernels/normalization/groups.c.j2",
                layer=layer,
                mean_bits=MEAN_BITS,
                width=self.width,
                parts=parts // layer.groups,
                channels=self.channels,
                items=self.items,
                parameters=unit.constant("gains", self.numbers.parameters),
                add_up=self._moments(
                    unit, Count(parts), self.part_width, (Cells(Count(layer.positions), self.channels),)
                ),
                statistics=self._statistics(unit),
                scale=self._outputs(unit, line, "lines", Count(layer.positions)),
            )
