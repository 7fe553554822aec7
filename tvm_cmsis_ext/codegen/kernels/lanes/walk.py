"""The loops of a sweep in assembly, for any instruction set: its runs, their passes, and the window."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import accumulate, chain, pairwise, product

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, body_size, unroll
from tvm_cmsis_ext.codegen.kernels.lanes.compiler import Compiler, Known, Place, SweepDraft, Way
from tvm_cmsis_ext.codegen.kernels.lanes.sweep import UNROLLED_CELLS, Sweep, SweepPass, nodes_of
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.instruction import Register

_LANE_WEIGHT = 8  # a constant matters so much more in a pass than between passes
Cell = tuple[Cursor, int]  # where the first operand is in one cell of the window


class SweepWalk:
    """Drafts `code`, which takes the sweep's streams, its counts and its tables."""

    def __init__(
        self, sweep: Sweep, kind: type[Compiler], cpu: Cpu, unrolled: int, spilled: Collection[Hashable]
    ) -> None:
        self.sweep, self.unrolled, self.windowed = sweep, unrolled, len(sweep.outputs)
        pointers = [stream for stream in sweep.streams if not stream.beyond]
        outputs = [f"output{index or ''}" for index, stream in enumerate(sweep.outputs) if not stream.beyond]
        inputs = [f"input{index}" for index in range(len(pointers) - len(outputs))]
        kinds = {"void *": outputs, "const void *": inputs, "int ": sweep.counts}
        parameters = [kind + name for kind, names in kinds.items() for name in names]
        parameters += [f"const void *table{index}" for index in range(len(sweep.having("table")))]
        code = SweepDraft(cpu.isa, f"{kind.name}_{sweep.stem}", parameters, _summary(sweep), spilled)
        self.code, self.lanes = code, kind(code, sweep, cpu)
        self._held: dict[tuple[int, int], Known] = {}  # by the bits of a lane and a way's first value
        self._is_straight = False  # the run is short, and needs no loop

        code.leave_gap(None)
        with nullcontext() if cpu.isa is Isa.THUMB1 else code.reorderable():  # no order is faster on an M0
            families = map(self.lanes.pointer_family, pointers)
            cursors = [Cursor(code, each) for each in map(code.argument, outputs + inputs, families)]
            self.cursors = [cursors[place - 1] for place in accumulate(not x.beyond for x in sweep.streams)]
            with self._runs():
                for self.step in sweep.passes:
                    self._pass(self.step)
                    code.widths.append(self.lanes.lanes)
        code.close_gaps()

    def _argument(self, name: str) -> Register:
        return self.code.argument(name, self.lanes.core_family)

    def _copy(self, cursor: Cursor, index: int) -> Cursor:
        return cursor.copy(self.code.virtual("cursor", self.lanes.pointer_family(self.sweep.streams[index])))

    def _place(self, index: int, first: int = 0, cell: Cell | None = None) -> Place:
        stream, dtype = self.sweep.streams[index], np.dtype(self.sweep.streams[index].dtype)
        if self.cursors.count(cursor := self.cursors[index]) > 1:
            return Place(cursor, dtype, stream.beyond + first, walks=not stream.step)
        if index != self.windowed or not stream.step:
            return Place(cursor, dtype, first, bool(stream.step) or stream.run_step == 1)
        cursor, corner = cell or (cursor, 0)
        return Place(cursor, dtype, corner + first, walks=not self.step.pooled)

    @contextmanager
    def _runs(self) -> Iterator[None]:
        """What all runs have in common is computed before the first."""
        sweep, lasts = self.sweep, self.sweep.lasts_one_run
        if not sweep.has_runs:
            yield
            return
        # Several operands leave no registers for what is read only once a run.
        readers = filter(lasts if len(sweep.operands) == 1 else sweep.varies, sweep.nodes)
        read = (argument for node in readers for argument in node.arguments)
        self._define(node for node in read if not lasts(node) and not node.is_constant)
        steps = (stream.itemsize * stream.run_step for stream in sweep.streams)
        with (
            self.lanes.loop("run", self._argument("count"), "count"),
            advancing(dict(zip(self.cursors, steps, strict=True))),
        ):
            yield

    def _define(self, uniforms: Iterable[Formula]) -> None:
        code, known = self.code, Known()
        for node in nodes_of(uniforms := list(uniforms), code.uniforms.__contains__):
            if node.operation == "operand" and node not in code.uniforms:
                code.define({node: self.lanes.load_uniform(self._place(self.sweep.place_of(node)))})
        for node in uniforms:
            if node not in code.uniforms:
                self.lanes.scalar.compute(node, known)
        code.define(known)

    def _pass(self, step: SweepPass) -> None:
        code, lanes, sweep = self.code, self.lanes, self.sweep
        code.weight, lanes.bits = sweep.has_runs and not sweep.is_load_bound, 32
        self._define(step.uniforms)
        if not step.reductions and not sweep.output.step:
            for node, index in step.stores:
                lanes.store_uniform(node, self._place(index))
            return
        code.weight, unrolled = _LANE_WEIGHT, lanes.begin(step, self.unrolled)
        totals = {node: lanes.identity(node) for node in step.reductions}
        roots, rows = [*(node for node, _ in step.stores), *totals], max(8 // sweep.length.most, 1)
        for cell in self._cells(self.cursors[self.windowed], rows) if totals and sweep.window else [None]:
            for ways in self._turns(unrolled, cell):
                if step.pooled:
                    self._pool(ways)
                for batch in self._loaded(ways, roots, cell):
                    for node, index in step.stores:
                        lanes.store(node, batch, self._place(index, batch[0].first))
                    for way, (node, total) in product(batch, totals.items()):
                        lanes.accumulate(node, total, way)
        code.define({node: lanes.across(node, total) for node, total in totals.items()})
        if totals and any(node.operation == "kept" for node, _ in step.stores):
            with code.reorderable():  # ends a block: no kept value may be loaded before it is stored
                pass

    def _turns(self, unrolled: int, cell: Cell | None) -> Iterator[list[Way]]:
        """Loops along the run, and yields the ways of each body."""
        lanes, sweep, usual, first = self.lanes, self.sweep, self.cursors.copy(), 0
        indices = sorted({*self.step.loads.values(), *(index for _, index in self.step.stores)})
        if sweep.has_runs or "count" not in sweep.counts:
            turns = lanes.fixed_turns(sweep.length.factor, unrolled)
        else:  # the next pass could not tell where these pointers have got to
            turns = lanes.variable_turns(sweep.length, self._argument("count"), unrolled)
            streams = {usual[index]: index for index in indices}  # some may share a cursor
            copies = {cursor: self._copy(cursor, index) for cursor, index in streams.items()}
            self.cursors = [copies.get(cursor, cursor) for cursor in usual]
        places = [self._place(index, 0, cell) for index in indices]
        for place in places:
            place.cursor.move_to(place.offset if place.walks else place.cursor.position)
        is_short = not sweep.window and sweep.length.most <= min(unrolled, lanes.most_held) * lanes.lanes
        for count, times in turns:
            steps = {place.cursor: count * place.dtype.itemsize for place in places}
            with nullcontext() if times == 1 else advancing(steps, times):
                self._is_straight = is_short and times == 1
                yield self._ways(first, count, self._held if self._is_straight else {})
            first += count * times
        self.cursors = usual

    def _ways(self, first: int, count: int, held: dict[tuple[int, int], Known]) -> list[Way]:
        """A short run's values stay in their registers from one pass to the next, by way of `held`."""
        lanes, stop = self.lanes, first + count
        whole = stop if lanes.takes_parts(self.step) else stop - count % lanes.lanes
        starts = [*range(first, whole, lanes.lanes), *range(whole, stop), stop]
        return [
            Way(start, end - start, held.setdefault((lanes.bits, start), {}))
            for start, end in pairwise(starts)
        ]

    def _loaded(self, ways: list[Way], roots: list[Formula], cell: Cell | None) -> Iterator[Sequence[Way]]:
        """A few ways at a time, with what `roots` need from memory."""
        lanes, loads, known = self.lanes, self.step.loads, ways[0].known
        nodes = nodes_of(roots, lambda node: node in known or node in loads or node in self.code.uniforms)
        needed = [node for node in nodes if node in loads and node not in known]
        for start in range(0, len(ways), lanes.batch):
            batch = ways[start : start + lanes.batch]
            for node in needed:
                place = self._place(loads[node], batch[0].first, cell)
                for way, value in zip(batch, self._load(loads[node], place, batch), strict=True):
                    way.known[node] = value
            yield batch

    def _load(self, index: int, place: Place, batch: Sequence[Way]) -> list[Register]:
        """What every short run reads alike is loaded before the first."""
        lanes, sizes = self.lanes, [way.size for way in batch]
        is_alike = self.sweep.has_runs and not self.sweep.streams[index].run_step
        if not (is_alike and self._is_straight and lanes.lanes > 1) or lanes.is_masked:
            return lanes.load(place, sizes)
        place = place._replace(walks=False)
        return [self.code.invariant((index, lanes.bits, place.first), lambda: lanes.load(place, sizes)[0])]

    def _pool(self, ways: list[Way]) -> None:
        """Gives each way its totals over the window. The first cell starts them, unless it is in a loop."""
        lanes, pooled, totals = self.lanes, self.step.pooled, {way.first: way.known for way in ways}
        starts = [start for node in pooled for start in node.arguments[1:]]
        longest = UNROLLED_CELLS if pooled[0].is_real else max(4, lanes.most_cells // len(ways))
        peels = not starts and not pooled[0].is_real and self._can_peel(longest)  # a float may be -0 or NaN
        for way, node in product(chain.from_iterable(self._loaded(ways, starts, None)), pooled):
            if node.arguments[1:]:
                way.known[node] = lanes.compute(node.arguments[1], way.known)
            elif not peels and not self.sweep.has_few_cells():
                way.known[node] = lanes.identity(node)
        for cell in self._cells(self.cursors[self.windowed], longest, peeled=peels):
            # A whole register is loaded, so the last of a run may read into the next.
            cells = [Way(way.first, lanes.lanes, {}) for way in ways]
            for batch in self._loaded(cells, [node.arguments[0] for node in pooled], cell):
                for way, node in product(batch, pooled):
                    totals[way.first][node] = lanes.accumulate(node, totals[way.first].get(node), way)

    def _can_peel(self, longest: int) -> bool:
        """Whether the window is one row, whose cells after the first make whole turns of a loop."""
        lengths = [length for length, _ in self.sweep.window]
        others = lengths[0].factor - 1 if len(lengths) == 1 and not lengths[0].variable else 0
        return others > 0 and others % body_size(others, longest) == 0

    def _cells(
        self, cursor: Cursor, longest: int, axis: int = 0, first: int = 0, peeled: int = 0
    ) -> Iterator[Cell]:
        """Loops over the window from one axis on. A long row is unrolled by up to `longest`."""
        sweep, size = self.sweep, self.sweep.streams[self.windowed].itemsize
        if axis == len(sweep.window):
            yield cursor, first
            return
        length, step = sweep.window[axis]
        if length.variable:
            cursor, count = self._copy(cursor, self.windowed), self._argument(length.variable)
            with self.lanes.loop("cells", count, length.variable), advancing({cursor: step * size}):
                yield from self._cells(cursor, longest, axis + 1, first)
            return
        limit = longest if axis == len(sweep.window) - 1 else 1
        limit = length.factor if self.step.pooled and sweep.has_few_cells(axis) else limit
        for steps in unroll(length.factor, limit, partial(self._cell_loop, cursor, step * size), peeled):
            for each in steps:
                yield from self._cells(cursor, longest, axis + 1, first + each * step)

    @contextmanager
    def _cell_loop(self, cursor: Cursor, step: int, times: int, cells: int) -> Iterator[None]:
        with self.lanes.loop("cells", times, times), advancing({cursor: cells * step}, times):
            yield


def _summary(sweep: Sweep) -> str:
    length = "`count`" if "count" in sweep.counts and not sweep.has_runs else sweep.length
    runs, cells = "`count` runs of " * sweep.has_runs, " x ".join(str(axis.length) for axis in sweep.window)
    return f"{sweep.stem}: {runs}{length} values{f', over {cells} cells' * bool(cells)}."
