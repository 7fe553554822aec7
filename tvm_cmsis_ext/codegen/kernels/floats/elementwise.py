"""A float formula applied to runs of values. An operand that moves may hold signed integers."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing
from tvm_cmsis_ext.codegen.kernels.elementwise.kernel import write_sweeps
from tvm_cmsis_ext.codegen.kernels.elementwise.sweep import Sweep
from tvm_cmsis_ext.codegen.kernels.floats import tanh_table
from tvm_cmsis_ext.codegen.kernels.floats.arithmetic import Arithmetic, CannotCompute
from tvm_cmsis_ext.codegen.kernels.floats.kernel import FloatKernel
from tvm_cmsis_ext.codegen.kernels.floats.portable import c_statements, instructions_of
from tvm_cmsis_ext.codegen.kernels.floats.units import units_of
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.writers.literals import c_type
from tvm_cmsis_ext.layers import FloatElementwise
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.instruction import at
from tvm_cmsis_ext.machine.unit import Unit

_MOST_UNROLLED = 32  # operations in the body of a loop
_PER_ACCESS = 2  # instructions of C, with its share of the loop


class FloatSweep(FloatKernel[FloatElementwise]):
    operator = "elementwise"

    def __init__(self, layer: FloatElementwise, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.in_place = all(tensor.dtype == "float32" for tensor in layer.inputs)

    def write(self, unit: Unit) -> str:
        return self._write(unit, write_float_sweep)

    def _write(self, unit: Unit, write: Callable[[Unit, Sweep[Formula]], str]) -> str:
        layer = self.layer
        dtypes = [tensor.dtype for tensor in (layer.output, *layer.inputs)]
        return write_sweeps(unit, layer, self.operator, layer.formula, dtypes, write)


class TabulatedFloatSweep(FloatSweep):
    """For a formula with a tanh."""

    operator = "tabulated"

    def write(self, unit: Unit) -> str:
        return self._write(unit, partial(write_float_sweep, tabulates=True))


def write_float_sweep(unit: Unit, sweep: Sweep[Formula], tabulates: bool = False) -> str:
    count, pointers = sweep.runs if sweep.has_runs else sweep.length, [each.pointer for each in sweep.streams]
    for kind in units_of(unit.cpu):
        with suppress(CannotCompute):
            routine, per_turn = _routine(kind, sweep, unit.cpu, tabulates)
            tables = [unit.constant("tanh", tanh_table.TABLE)] if tabulates else []
            return unit.call(
                routine, *pointers, count, *tables, runs=count.amount, turns=count.amount / per_turn
            )
    per_value = instructions_of(sweep.formula, unit.cpu) + _PER_ACCESS * len(pointers)
    unit.compiled(sweep.runs.amount * sweep.length.amount * per_value)
    output, *operands = (stream.element(sweep.has_runs) for stream in sweep.streams)
    statements = c_statements(unit, sweep.formula, operands)
    return render("kernels/floats/sweep.c.j2", sweep=sweep, output=output, statements=statements)


def _routine(kind: type[Arithmetic], sweep: Sweep[Formula], cpu: Cpu, tabulates: bool) -> tuple[Routine, int]:
    """Also returns the floats that each turn of its inner loop takes."""
    formula = kind.spelled(tanh_table.tabulated(sweep.formula) if tabulates else sweep.formula)
    operands = sweep.operands
    names = ["output", *(f"input{index}" for index in range(len(operands))), "count"]
    parameters = [
        "float *output",
        *(f"const {c_type(each.dtype)} *input{index}" for index, each in enumerate(operands)),
        "int count",
    ]
    parameters += ["const float *table"] * tabulates
    summary = f"`count` runs of {sweep.length} values." if sweep.has_runs else "`count` values."
    unit = kind.begin(cpu, sweep.stem, parameters, summary)
    code = unit.code
    *pointers, count = (code.register(name, f"r{index}") for index, name in enumerate(names))
    if len(names) > 4:
        code.ldr(count, code.stack_argument(4))
    if tabulates and len(names) > 3:
        code.ldr(unit.table, code.stack_argument(len(names)))
    elif tabulates:
        code.mov(unit.table, code.register("fourth", "r3"))
    output, *sources = cursors = [Cursor(code, pointer) for pointer in pointers]
    streams = dict(zip(cursors, sweep.streams, strict=True))
    moving = {cursor: stream.itemsize for cursor, stream in streams.items() if stream.step}

    operations = sum(bool(node.arguments) for node in formula.nodes())
    group = kind.group_for(sweep.length.factor, max(_MOST_UNROLLED // max(operations, 1), 1))
    banks = [unit.take_several("x", group if stream.step else 1) for stream in operands]
    results = unit.take_several("result", group) if group > 1 else [None]
    run_steps = {cursor: stream.itemsize * stream.run_step for cursor, stream in streams.items()}
    runs = code.countdown("run", count, times="runs") if sweep.has_runs else nullcontext()
    scalars = [f"r{number}" for number in range(len(names), 12 - tabulates)]
    with unit.holding(formula, scalars), runs, advancing(run_steps if sweep.has_runs else {}):
        for bank, source in zip(banks, sources, strict=True):
            if source not in moving:
                code.ldr(unit.scalar, at(source.register))
                unit.spread(bank[0], unit.scalar)
        with (
            code.reorderable(),
            unit.each(
                sweep.length.factor if sweep.has_runs else count, group, *moving, sizes=list(moving.values())
            ),
        ):
            for bank, source in zip(banks, sources, strict=True):
                if streams[source].dtype != "float32":
                    unit.load_integers(bank, source, moving[source])
                elif source in moving:
                    unit.load(bank, source)
            values = ([bank[index % len(bank)] for bank in banks] for index in range(group))
            unit.store(
                [unit.compute(formula, each, into=into) for each, into in zip(values, results, strict=True)],
                output,
            )
    return code, group * kind.lanes
