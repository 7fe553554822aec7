"""Float pools and reductions, in the same walk over windows as the integer ones."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, unroll
from tvm_cmsis_ext.codegen.kernels.elementwise.sweep import Stream, Sweep
from tvm_cmsis_ext.codegen.kernels.floats.arithmetic import IDENTITIES, Arithmetic
from tvm_cmsis_ext.codegen.kernels.floats.elementwise import write_float_sweep
from tvm_cmsis_ext.codegen.kernels.floats.kernel import FloatKernel, instructions_per_operation
from tvm_cmsis_ext.codegen.kernels.floats.portable import c_statements
from tvm_cmsis_ext.codegen.kernels.floats.units import units_of
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.pooling.box import Box
from tvm_cmsis_ext.codegen.kernels.pooling.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.pooling.kernels import write_windows
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import FloatPool, FloatReduce
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.instruction import Register
from tvm_cmsis_ext.machine.unit import ROWS, Amount, Unit

_TOTAL, _RECIPROCAL = (
    Formula.operand(0),
    Formula.operand(1),
)
_MOST_UNROLLED = 9  # cells
_PER_CELL = 2  # instructions of C, beside the arithmetic


class FloatPooling(FloatKernel[FloatPool | FloatReduce]):
    def __init__(self, layer: FloatPool | FloatReduce, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.geometry = Geometry.of(layer)
        self.operator = layer.operation + "_pool" * isinstance(layer, FloatPool)

    def write(self, unit: Unit) -> str:
        return write_windows(unit, self.layer, self.geometry, self._box, write_float_box)

    def _box(self, height: int | None, width: int | None) -> Box[Formula]:
        layer, formula = self.layer, _TOTAL
        if layer.operation == "mean":
            formula *= 1 / (height * width) if height and width else _RECIPROCAL
        return Box(
            stem=self.operator,
            dtype="float32",
            output_dtype="float32",
            is_sum=layer.operation != "max",
            formula=formula.clamp(layer.activation),
            **self.geometry.box_shape(height, width),
        )


class AccumulatingFloatPooling(FloatPooling):
    """A global pool that takes its input a few rows at a time, and keeps its totals in scratch."""

    accumulates_rows = True

    def __init__(self, layer: FloatPool | FloatReduce, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.scratch_bytes = 4 * self.geometry.channels

    def write(self, unit: Unit) -> str:
        unit.include("<math.h>")
        whole, rows = self._box(self.geometry.most_cells, 1), self.layer.input.rows
        box = replace(whole.by_rows(rows), formula=_TOTAL)
        streams = Stream("output", "float32"), (Stream("totals", "float32"),)
        with unit.repeated(ROWS / rows):  # only the last call finishes
            finish = write_float_sweep(
                unit, Sweep(f"{box.stem}_end", whole.formula, *streams, Count(box.channels))
            )
        return render(
            "kernels/pooling/accumulating.c.j2",
            box=box,
            layer=self.layer,
            element="float",
            start=0 if box.is_sum else "-INFINITY",
            accumulate=write_float_box(unit, box, "totals", "input0", "1", height=ROWS),
            finish=finish,
        )


def write_float_box(
    unit: Unit, box: Box[Formula], output: str, source: str, pixels: str, **usual: Amount
) -> str:
    """As `write_box`."""
    count, rows, columns = usual.get("count", 1), box.height or usual["height"], box.width or usual["width"]
    if units := units_of(unit.cpu):
        routine = _BoxLoops(units[0], box, unit.cpu).code
        return unit.call(
            routine, output, source, pixels, *box.variables, pixels=count, rows=rows, columns=columns
        )
    unit.compiled(count * box.channels * rows * columns * (_PER_CELL + instructions_per_operation(unit.cpu)))
    statements = c_statements(unit, box.formula, ["total", "(1.0f / (float)(height * width))"])
    return render(
        "kernels/floats/box.c.j2", box=box, output=output, source=source, pixels=pixels, finish=statements
    )


class _BoxLoops:
    """For each pixel, and each few channels: combine the cells, finish the total, and store it."""

    def __init__(self, kind: type[Arithmetic], box: Box[Formula], cpu: Cpu) -> None:
        parameters = ["float *output", "const float *input", "int pixels"]
        parameters += [f"int {name}" for name in box.variables]
        size = f"{box.height or 'height'} x {box.width or 'width'}"
        summary = f"The {'sum' if box.is_sum else 'largest'} of {size} cells."
        self.unit = unit = kind.begin(cpu, box.stem, parameters, summary)
        self.box, self.code, self.operation = box, unit.code, "add" if box.is_sum else "larger"
        code, formula = unit.code, kind.spelled(box.formula)
        self.output, self.source = (Cursor(code, each) for each in code.registers(output="r0", input="r1"))
        self.sizes = {name: code.register(name, f"r{index}") for index, name in enumerate(box.variables, 3)}
        if len(self.sizes) > 1:
            code.ldr(self.sizes["width"], code.stack_argument(4))

        is_one_run = box.is_one_run and not box.resumes
        self.totals = unit.take_several("total", 1 if is_one_run else kind.group_for(box.channels))
        shared = [self._reciprocal()] if _RECIPROCAL in formula.nodes() else []
        self.cells = [] if is_one_run else [unit.take_several("cell", len(self.totals)) for _ in range(2)]
        with (
            unit.holding(formula, ("r7", "r8"), in_place=not is_one_run),
            code.countdown("pixel", code.register("pixels", "r2"), times="pixels"),
            advancing({self.output: 4 * box.channels, self.source: 4 * box.pixel_step}),
        ):
            if is_one_run:
                unit.reduce(self.operation, self.totals[0], self.source, box.width or 0)
                result = unit.compute(formula, self.totals)
                unit.store_first_lane(result, self.output, 0)
                return
            with code.reorderable(), unit.each(box.channels, len(self.totals), self.output, self.source):
                self._combine_cells()
                unit.store(
                    [unit.compute(formula, [each, *shared], [each]) for each in self.totals], self.output
                )

    def _reciprocal(self) -> Register:
        unit, reciprocal = self.unit, self.unit.take("reciprocal")
        self.code.mul(unit.scalar, self.sizes["height"], self.sizes["width"])
        self.code.vmov(cells := unit.first_lane(reciprocal), unit.scalar)
        self.code.vcvt_f32_s32(cells, cells)
        unit.invert_first(reciprocal)
        return reciprocal

    def _combine_cells(self) -> None:
        box, unit = self.box, self.unit
        if box.height and box.width and box.height * box.width <= _MOST_UNROLLED:
            places = [
                y * box.row_step + x * box.column_step for y in range(box.height) for x in range(box.width)
            ]
            unit.load(self.totals, self.source, 0)
            self._combine(self.source, places[1:])
            return
        if box.resumes:
            unit.load(self.totals, self.output, 0)
            self.output.move_to(0)
        else:
            for total in self.totals:
                unit.fill(total, IDENTITIES[self.operation])
        row = self.source.copy(self.code.register("row", "r5"))
        with nullcontext() if box.height == 1 else self._loop("rows", "r6", box.height, row, box.row_step):
            if box.width is None:
                cell = row.copy(self.code.register("cell", "r10"))
                with self._loop("columns", "r9", None, cell, box.column_step):
                    self._combine(cell, [0])
                return
            for columns in unroll(
                box.width,
                _MOST_UNROLLED,
                lambda times, body: self._loop("columns", "r9", times, row, body * box.column_step),
            ):
                self._combine(row, [column * box.column_step for column in columns])

    @contextmanager
    def _loop(self, name: str, machine: str, times: int | None, cursor: Cursor, step: int) -> Iterator[None]:
        """Over rows or columns. Without `times`, over as many as the call gives."""
        counter = self.code.register(name, machine)
        if times:
            self.code.load_constant(counter, times)
        else:
            self.code.mov(counter, self.sizes["height" if name == "rows" else "width"])
        with (
            self.code.countdown(name, counter, times=times or name),
            advancing({cursor: 4 * step}, times or 0),
        ):
            yield

    def _combine(self, source: Cursor, places: list[int]) -> None:
        for index, place in enumerate(places):
            self.unit.load(cells := self.cells[index % 2], source, 4 * place)
            for total, cell in zip(self.totals, cells, strict=True):
                self.unit.combine(self.operation, total, cell)
