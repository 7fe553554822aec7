"""A sweep as a routine: lowered for an instruction set, unrolled, and fitted to its registers."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

from tvm_cmsis_ext.codegen.kernels.lanes.compiler import CannotCompute, Compiler, SweepDraft
from tvm_cmsis_ext.codegen.kernels.lanes.functions import in_primitives
from tvm_cmsis_ext.codegen.kernels.lanes.sweep import Sweep
from tvm_cmsis_ext.codegen.kernels.lanes.walk import SweepWalk
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.tensor import Interval
from tvm_cmsis_ext.machine.allocation import OutOfRegisters
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cost import Cost
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.narrowing import narrowed


def lowered(sweep: Sweep, kind: type[Compiler]) -> Sweep:
    """A sweep that `kind` can compute. Each lookup gets its table's address as a second argument."""

    def explicit(node: Formula) -> Formula:
        if node.operation == "operand" and node.is_real and sweep.operands[node.value].dtype != "float32":
            return Formula.operand(node.value, Interval.of_type(sweep.operands[node.value].dtype)).as_real()
        if node.table is None:
            return node
        (index,), base = node.arguments, Formula("table", table=node.table)
        match index.operation, index.arguments:
            case "add", (varying, offset) if not offset.is_constant and not sweep.varies(offset):
                index, base = varying, base + offset.apply("multiply", node.table.itemsize)
        return replace(node, arguments=(index, base))

    formula = _shared(in_primitives(sweep.formula).rewritten(explicit))
    return replace(sweep, formula=_shared(formula.rewritten(partial(kind.lowered, sweep=sweep))))


def _shared(formula: Formula) -> Formula:
    """A formula in which each value is computed once."""
    seen: dict[Hashable, Formula] = {}

    def first_alike(node: Formula) -> Formula:
        table = None if node.table is None else (node.table.dtype, node.table.tobytes())
        bounds = node.operation == "operand" or node.bounds
        return seen.setdefault((node.operation, node.arguments, repr(node.value), bounds, table), node)

    return formula.rewritten(first_alike)


@dataclass(frozen=True)
class _Request:
    """Sweeps that differ only in their pointers and the entries of their tables have the same routine."""

    shape: Hashable
    sweep: Sweep = field(compare=False)


def routine_of(sweep: Sweep, kind: type[Compiler], cpu: Cpu) -> SweepDraft:
    """The routine that takes a `lowered` sweep's streams, its counts and its tables."""
    numbers = {node: number for number, node in enumerate(sweep.nodes)}
    nodes = tuple(
        (
            node.operation,
            repr(node.value),
            node.bounds,
            node.wraps,
            node.table is None or node.table.dtype.name,
            *map(numbers.get, node.arguments),
        )
        for node in numbers
    )
    streams = tuple(replace(stream, pointer="") for stream in sweep.streams)
    return _cheapest(
        _Request((sweep.stem, nodes, streams, sweep.length, sweep.runs, sweep.window, sweep.calls), sweep),
        kind,
        cpu,
    )


@lru_cache(maxsize=1024)
def _cheapest(request: _Request, kind: type[Compiler], cpu: Cpu) -> SweepDraft:
    sweep = request.sweep

    def price(routine: Routine) -> float:
        estimate = routine.estimate(cpu)
        cycles = estimate.cycles(**{name: count.most for name, count in sweep.counts.items()})
        cycles = sweep.calls * cycles + cpu.part.code.stalls(estimate.code_bytes)
        return Cost(cycles, 0, estimate.code_bytes, cpu.flash_price).price

    is_plain, routines = not sweep.having("across", "pooled"), list[SweepDraft]()
    for unrolled in sorted({1, *kind.unrollings(sweep)}):
        with suppress(OutOfRegisters):
            routines.append(_fitted(sweep, kind, cpu, unrolled))
        if is_plain and len(routines) > 1 and price(routines[-1]) > price(routines[-2]):
            break  # more would only cost more
    if not routines:
        raise CannotCompute
    return min(routines, key=price)


def _fitted(sweep: Sweep, kind: type[Compiler], cpu: Cpu, unrolled: int) -> SweepDraft:
    """Spills what is least used until the registers suffice."""
    spilled: set[Hashable] = set()
    while True:
        code = SweepWalk(sweep, kind, cpu, unrolled, spilled).code
        try:
            code.allocate(kind.machines, cpu.timing)
        except OutOfRegisters as shortage:
            spilled.add(kind.next_spilled(sweep, code, shortage))
        else:
            code.lines = narrowed(code.lines)
            return code
