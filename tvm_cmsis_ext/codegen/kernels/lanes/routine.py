"""A sweep in assembly: its runs, passes and windows, for any instruction set."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, unroll
from tvm_cmsis_ext.codegen.kernels.lanes.compiler import (
    CannotCompute,
    Compiler,
    Known,
    Place,
    SweepDraft,
    Way,
)
from tvm_cmsis_ext.codegen.kernels.lanes.functions import in_primitives
from tvm_cmsis_ext.codegen.kernels.lanes.sweep import Cells, Pass, Sweep, nodes_of
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.tensor import Interval
from tvm_cmsis_ext.machine.allocation import Bank, OutOfRegisters
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cost import Cost
from tvm_cmsis_ext.machine.cpu import Cpu, Isa

_UNROLLED_CELLS = 9
_LONG_FORMULA = 20  # nodes
_LANE_WEIGHT = 8  # a constant matters so much more in a pass than between passes
Cell = tuple[Cursor, int]  # where the first operand is in one cell of the window


def lowered(sweep: Sweep, kind: type[Compiler]) -> Sweep:
    """With a formula that `kind` can compute. Each lookup gets its table's address as a second argument."""

    def explicit(node: Formula) -> Formula:
        if (
            node.operation == "operand"
            and node.is_real
            and (dtype := sweep.operands[node.value].dtype) != "float32"
        ):
            return Formula.operand(node.value, Interval.of_type(dtype)).as_real()
        if node.table is None:
            return node
        (index,), base = node.arguments, Formula("table", table=node.table)
        if (
            index.operation == "add"
            and index.constant_of("add") is None
            and not sweep.varies(index.arguments[1])
        ):
            index, base = index.arguments[0], base + index.arguments[1].apply("multiply", node.table.itemsize)
        return replace(node, arguments=(index, base))

    formula = _shared(in_primitives(sweep.formula).rewritten(explicit))
    return replace(sweep, formula=_shared(formula.rewritten(partial(kind.lowered, sweep=sweep))))


def _shared(formula: Formula) -> Formula:
    """With each value computed once."""
    seen: dict[Hashable, Formula] = {}

    def first_alike(node: Formula) -> Formula:
        table = None if node.table is None else (node.table.dtype, node.table.tobytes())
        bounds = node.operation == "operand" or node.bounds
        return seen.setdefault((node.operation, node.arguments, repr(node.value), bounds, table), node)

    return formula.rewritten(first_alike)


def counts_of(sweep: Sweep) -> dict[str, Count]:
    """The numbers that a call passes. A plain run of any length has one routine."""
    is_open = sweep.length.variable or not sweep.having("across", "pooled")
    count = {"count": sweep.runs} if sweep.has_runs else {"count": sweep.length} if is_open else {}
    return count | {count.variable: count for count, _ in sweep.window if count.variable}


def cheapest_routine(sweep: Sweep, kind: type[Compiler], cpu: Cpu) -> Routine:
    """Takes a `lowered` sweep's streams, its counts and its tables."""

    def price(routine: Routine) -> float:
        estimate = routine.estimate(cpu)
        cycles = estimate.cycles(**{name: count.most for name, count in counts_of(sweep).items()})
        return Cost(cycles, 0, estimate.code_bytes, cpu.flash_price).price

    # A plain loop waits for its results from turn to turn, which the estimate misses. Where that wait is much
    # of a turn, it is the last resort.
    is_long = len(sweep.nodes) > _LONG_FORMULA and not sweep.formula.is_real
    for unrollings in ({*kind.unrollings(sweep), *[1] * is_long}, {1}):
        routines = []
        for unrolled in sorted(unrollings):
            with suppress(OutOfRegisters):
                routines.append(_fitted(sweep, kind, cpu, unrolled))
        if routines:
            return min(routines, key=price)
    raise CannotCompute


def _fitted(sweep: Sweep, kind: type[Compiler], cpu: Cpu, unrolled: int) -> Routine:
    """Spills the least used constants until the registers suffice."""
    spilled: set[Hashable] = set()
    while True:
        code = _Walk(sweep, kind, cpu, unrolled, spilled).code
        try:
            code.allocate(kind.machines, cpu.timing)
        except OutOfRegisters as shortage:
            held = [key for key, each in code.held.items() if Bank.of(each).is_core == shortage.bank.is_core]
            if not held:
                raise
            spilled.add(min(reversed(held), key=code.uses.__getitem__))
        else:
            return code


class _Walk:
    def __init__(self, sweep: Sweep, kind: type[Compiler], cpu: Cpu, unrolled: int, spilled: set[Hashable]):
        self.sweep, self.unrolled = sweep, unrolled
        outputs = ["output", *(f"output{index}" for index in range(1, len(sweep.outputs)))]
        inputs = [f"input{index}" for index in range(len(sweep.streams) - len(outputs))]
        tables = {f"table{index}": node for index, node in enumerate(sweep.having("table"))}
        parameters = [f"void *{name}" for name in outputs] + [f"const void *{name}" for name in inputs]
        parameters += [f"int {name}" for name in counts_of(sweep)] + [
            f"const void *{name}" for name in tables
        ]
        stem = f"{kind.name}_{sweep.stem}"
        code = self.code = SweepDraft(cpu.isa, stem, parameters, _summary(sweep))
        code.spilled, self.lanes = spilled, kind(code, sweep, cpu)
        self._held_ways: dict[tuple[int, int], Known] = {}

        code.leave_gap(None)
        with nullcontext() if cpu.isa is Isa.THUMB1 else code.reorderable():  # no order is faster on an M0
            banks = map(self.lanes.pointer_bank, sweep.streams)
            self.cursors = [Cursor(code, each) for each in map(code.argument, outputs + inputs, banks)]
            code.uniforms |= {node: self._argument(name) for name, node in tables.items()}
            self._define(node for node in sweep.nodes if self._is_needed_once(node))
            with self._runs():
                for step in sweep.passes:
                    self._pass(step)
        code.close_gaps()

    def _argument(self, name: str) -> Any:
        return self.code.argument(name, self.lanes.core_bank)

    def _copy(self, cursor: Cursor, index: int) -> Cursor:
        return cursor.copy(self.code.virtual("cursor", self.lanes.pointer_bank(self.sweep.streams[index])))

    def _is_needed_once(self, node: Formula) -> bool:
        lasts, sweep = self.sweep.lasts_one_run, self.sweep
        readers = (each for each in sweep.nodes if node in each.arguments)
        return sweep.has_runs and not node.is_constant and not lasts(node) and any(map(lasts, readers))

    @contextmanager
    def _runs(self) -> Iterator[None]:
        if not self.sweep.has_runs:
            yield
            return
        pairs = zip(self.cursors, self.sweep.streams, strict=True)
        with (
            self.lanes.loop("run", self._argument("count"), "count"),
            advancing({cursor: stream.itemsize * stream.run_step for cursor, stream in pairs}),
        ):
            yield

    def _place(self, index: int, first: int = 0, cell: Cell | None = None) -> Place:
        stream = self.sweep.streams[index]
        if cell and index == len(self.sweep.outputs):
            return Place(cell[0], np.dtype(stream.dtype), cell[1] + first, walks=not self.step.pooled)
        return Place(
            self.cursors[index], np.dtype(stream.dtype), first, bool(stream.step or stream.run_step == 1)
        )

    def _define(self, uniforms: Iterable[Formula]) -> None:
        code, known = self.code, Known()
        for node in nodes_of(uniforms := list(uniforms), code.uniforms.__contains__):
            if node.operation == "operand" and node not in code.uniforms:
                self._publish({node: self.lanes.load_uniform(self._place(self.sweep.place_of(node)))})
        for node in uniforms:
            if node not in code.uniforms:
                self.lanes.scalar.compute(node, known)
        self._publish(known)

    def _publish(self, values: Known) -> None:
        self.code.uniforms |= values
        self.code.leave_gap(*values)

    def _pass(self, step: Pass) -> None:
        code, lanes, self.step = self.code, self.lanes, step
        code.weight, lanes.bits = self.sweep.has_runs, 32
        self._define(step.uniforms)
        if not step.reductions and not self.sweep.output.step:
            for node, index in step.stores:
                lanes.store_uniform(node, self._place(index))
            return
        code.weight, unrolled = _LANE_WEIGHT, lanes.begin(step, self.unrolled)
        totals = {node: lanes.identity(node) for node in step.reductions}
        for cell in (
            self._cells(max(8 // self.sweep.length.most, 1)) if totals and self.sweep.window else [None]
        ):
            for ways in self._turns(unrolled, cell):
                self._pool(ways)
                for batch in self._loaded(ways, [*(node for node, _ in step.stores), *totals], cell):
                    for node, index in step.stores:
                        lanes.store(node, batch, self._place(index, batch[0].first))
                    for way in batch:
                        for node, total in totals.items():
                            lanes.accumulate(node, total, way)
        self._publish({node: lanes.across(node, total) for node, total in totals.items()})
        if totals and step.stores:
            with code.reorderable():  # the next pass must not load a kept value before it is stored
                pass

    def _turns(self, unrolled: int, cell: Cell | None) -> Iterator[list[Way]]:
        """Loops along the run. It yields the ways of each body."""
        lanes, length, usual, first = self.lanes, self.sweep.length, self.cursors.copy(), 0
        indices = {*self.step.loads.values(), *(index for _, index in self.step.stores)}
        if self.sweep.has_runs or "count" not in counts_of(self.sweep):
            turns = lanes.fixed_turns(length.factor, unrolled)
        else:  # it will not be known where the pointers are
            turns = lanes.variable_turns(length, self._argument("count"), unrolled)
            for index in indices:
                self.cursors[index] = self._copy(usual[index], index)
        places = [self._place(index, 0, cell) for index in sorted(indices)]
        for place in places:
            if place.walks and not (
                self.step.pooled and place.cursor is self.cursors[len(self.sweep.outputs)]
            ):
                place.cursor.move_to(place.offset)
        for count, times in turns:
            whole, rest = divmod(count, lanes.lanes)
            sizes = [lanes.lanes] * whole + ([rest] if lanes.takes_parts(self.step) else [1] * rest) * bool(
                rest
            )
            holds = (
                times == 1
                and not self.sweep.window
                and length.most <= min(unrolled, lanes.most_held) * lanes.lanes
            )
            ways, start = [], first
            for size in sizes:
                ways.append(
                    Way(start, size, self._held_ways.setdefault((lanes.bits, start), {}) if holds else {})
                )
                start += size
            steps = {place.cursor: count * place.dtype.itemsize for place in places}
            with nullcontext() if times == 1 else advancing(steps, times):
                yield ways
            first += count * times
        self.cursors = usual

    def _loaded(
        self, ways: Sequence[Way], roots: Sequence[Formula], cell: Cell | None
    ) -> Iterator[Sequence[Way]]:
        """A few ways at a time, with what `roots` need from memory."""
        lanes, loads, known = self.lanes, self.step.loads, ways[0].known
        nodes = nodes_of(roots, lambda node: node in known or node in loads or node in self.code.uniforms)
        needed = [node for node in nodes if node in loads and node not in known]
        for start in range(0, len(ways), lanes.batch):
            batch = ways[start : start + lanes.batch]
            for node in needed:
                place = self._place(loads[node], batch[0].first, cell)
                for way, value in zip(batch, lanes.load(place, [way.size for way in batch]), strict=True):
                    way.known[node] = value
            yield batch

    def _pool(self, ways: Sequence[Way]) -> None:
        """Gives each way its totals over the window."""
        lanes, pooled = self.lanes, self.step.pooled
        if not pooled:
            return
        for batch in self._loaded(ways, [start for node in pooled for start in node.arguments[1:]], None):
            for way in batch:
                for node in pooled:
                    if node.arguments[1:]:
                        way.known[node] = lanes.compute(node.arguments[1], way.known)
                    elif not self._is_unrolled():
                        way.known[node] = lanes.identity(node)
        for cell in self._cells(_UNROLLED_CELLS if pooled[0].is_real else max(4, 12 // len(ways))):
            # A whole register is loaded, so the last of a run may read into the next.
            cells = {way.first: Way(way.first, lanes.lanes, {}) for way in ways}
            totals = {way.first: way.known for way in ways}
            for batch in self._loaded(list(cells.values()), [node.arguments[0] for node in pooled], cell):
                for way in batch:
                    for node in pooled:
                        totals[way.first][node] = lanes.accumulate(node, totals[way.first].get(node), way)

    def _is_unrolled(self) -> bool:
        counts = [count for count, _ in self.sweep.window]
        return (
            math.prod(_UNROLLED_CELLS + 1 if each.variable else each.factor for each in counts)
            <= _UNROLLED_CELLS
        )

    def _cells(self, longest: int) -> Iterator[Cell]:
        """Loops over the window. A long row is unrolled by up to `longest`."""
        index, lanes = len(self.sweep.outputs), self.lanes
        size, is_unrolled = self.sweep.streams[index].itemsize, self._is_unrolled()

        @contextmanager
        def loop(cursor: Cursor, step: int, times: int, body: int) -> Iterator[None]:
            with lanes.loop("cells", times, times), advancing({cursor: body * step * size}, times):
                yield

        def cells(cursor: Cursor, first: int, axes: Sequence[Cells]) -> Iterator[Cell]:
            if not axes:
                yield cursor, first
                return
            (count, step), *inner = axes
            if count.variable:
                cursor = self._copy(cursor, index)
                with (
                    lanes.loop("cells", self._argument(count.variable), count.variable),
                    advancing({cursor: step * size}),
                ):
                    yield from cells(cursor, first, inner)
                return
            is_short = is_unrolled or (not inner and self.step.pooled and count.factor <= _UNROLLED_CELLS)
            limit = count.factor if is_short and self.step.pooled else 1 if inner else longest
            for steps in unroll(count.factor, limit, partial(loop, cursor, step)):
                for each in steps:
                    yield from cells(cursor, first + each * step, inner)

        return cells(self.cursors[index], 0, self.sweep.window)


def _summary(sweep: Sweep) -> str:
    length = "`count`" if "count" in counts_of(sweep) and not sweep.has_runs else sweep.length
    runs, cells = "`count` runs of " * sweep.has_runs, " x ".join(str(count) for count, _ in sweep.window)
    return f"{sweep.stem}: {runs}{length} values{f', over {cells} cells' * bool(cells)}."
