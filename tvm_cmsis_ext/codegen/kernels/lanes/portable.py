"""A sweep as C."""

import math

from tvm_cmsis_ext.codegen.kernels.lanes.expressions import Names, Printer, bracketed, instructions_of
from tvm_cmsis_ext.codegen.kernels.lanes.stalls import count_flash_stalls
from tvm_cmsis_ext.codegen.kernels.lanes.sweep import UNROLLED_CELLS, Sweep, SweepPass, nodes_of
from tvm_cmsis_ext.codegen.kernels.loops import block, scaled, total
from tvm_cmsis_ext.codegen.writers.literals import c_type
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.unit import Amount, Unit

_SHORTEST_UNROLLED = 64  # values of a run


def write_in_c(unit: Unit, sweep: Sweep) -> str:
    count_flash_stalls(unit, sweep)
    with unit.repeated(sweep.runs.amount):
        unit.compiled(guesses.SWEEP_TURN)
        body = _SweepPrinter(unit, sweep).run()
    return block(f"for (int run = 0; run < {sweep.runs}; run++)" * sweep.has_runs, body)


class _SweepPrinter(Printer):
    def __init__(self, unit: Unit, sweep: Sweep) -> None:
        super().__init__(unit)
        self.sweep, self.cells = sweep, math.prod(axis.length.amount for axis in sweep.window)
        self.pointers = [f"y{index}" for index in range(len(sweep.outputs))]
        self.pointers += [f"x{index}" for index in range(len(sweep.streams) - len(sweep.outputs))]
        self.uniforms = Names()

    def run(self) -> str:
        sweep, text = self.sweep, ""
        read = {sweep.place_of(node) for node in sweep.having("operand", "kept")}
        for index, (name, stream) in enumerate(zip(self.pointers, sweep.streams, strict=True)):
            if index < len(sweep.outputs) or index in read:
                start = bracketed(
                    total(stream.pointer, stream.beyond, scaled("run", stream.run_step * sweep.has_runs))
                )
                const = "const " * (index in read)
                text += f"{const}{self._aliasing(stream.dtype)} *const {name} = ({const}void *){start};\n"
        for node in sweep.having("operand"):
            if not sweep.varies(node):
                text += self.declaration(
                    node, f"*{self.pointers[sweep.place_of(node)]}", self.uniforms, "held"
                )
        for step in sweep.passes:
            self._count(nodes_of(step.uniforms, self.uniforms.__contains__), 1)
            text += self.declared(step.uniforms, self.uniforms, once=True)[0] + self._pass(step)
        return text

    def _aliasing(self, dtype: str) -> str:
        """A type for a stream, which may see a tensor as another type, or share its bytes with one."""
        self.unit.helper(f"typedef {c_type(dtype)} __attribute__((may_alias)) any_{dtype};\n")
        return f"any_{dtype}"

    def _count(self, nodes: list[Formula], times: Amount, turns: int = 0) -> None:
        cpu = self.unit.cpu
        self.unit.compiled(instructions_of(nodes, cpu) + turns * cpu.instructions(guesses.SWEEP_TURN), times)

    def _pass(self, step: SweepPass) -> str:
        sweep, names, length = self.sweep, dict(self.uniforms), self.sweep.length
        loop = f"for (int i = 0, length = {length}; i < length; i++)"
        if step.reductions:
            self._count([*step.nodes, *step.reductions], length.amount * self.cells, turns=1)
            starts = self._starts(step, step.reductions, self.uniforms, "0")
            return starts + self._over_cells(block(loop, self._lane(step, self.uniforms, self._in_cell("i"))))
        if not sweep.output.step:
            return self._lane(step, names, "0")
        in_cells = nodes_of(step.pooled, step.loads.__contains__)
        self._count([node for node in step.nodes if node not in in_cells], length.amount, turns=1)
        if not step.pooled:
            is_unrolled = length.most >= _SHORTEST_UNROLLED and not sweep.formula.is_real
            return "#pragma GCC unroll 2\n" * is_unrolled + block(loop, self._lane(step, names, "i"))
        self._count(in_cells, length.amount * self.cells, turns=1)
        starts = self._starts(step, step.pooled, names, "i")
        cell = self._lane(step._replace(stores=[], reductions=step.pooled), names, self._in_cell("i"))
        cells = self._over_cells(cell) if sweep.formula.is_real else self._over_cells(cell, 4, UNROLLED_CELLS)
        return block(loop, starts + cells + self._lane(step, names, "i"))

    def _starts(self, step: SweepPass, reductions: list[Formula], names: Names, index: str) -> str:
        text = ""
        for node in reductions:
            term, *given = node.arguments
            may_repeat = node.value == "maximum" and not node.is_real  # so its first value can start it
            loads, (start,) = self._computed(
                step, given or [term if may_repeat else node.identity], names, index
            )
            text += loads + self.declaration(node, start, names, "total", kind="")
        return text

    def _computed(
        self, step: SweepPass, roots: list[Formula], names: Names, index: str
    ) -> tuple[str, list[str]]:
        """Statements and expressions as from `declared`, after the loads that the roots need."""
        loads, names = "", dict(names)
        for node in nodes_of(roots, lambda node: node in names or node in step.loads):
            if node in step.loads and node not in names:
                loads += self.declaration(node, f"{self.pointers[step.loads[node]]}[{index}]", names)
        statements, texts = self.declared(roots, names)
        return loads + statements, texts

    def _lane(self, step: SweepPass, names: Names, index: str) -> str:
        """The statements for one value: its stores, and its part in the reductions."""
        roots = [*(node for node, _ in step.stores), *map(_next_total, step.reductions)]
        text, results = self._computed(step, roots, names, index)
        for (node, place), result in zip(step.stores, results, strict=False):
            narrowed = f"({c_type(self.sweep.streams[place].dtype)}){bracketed(result)}"
            text += f"{self.pointers[place]}[{index}] = {result if node.is_real else narrowed};\n"
        for node, result in zip(step.reductions, results[len(step.stores) :], strict=True):
            text += f"{names[node]} = {result};\n"
        return text

    def _in_cell(self, index: str) -> str:
        axes = enumerate(self.sweep.window)
        return total(*(scaled(f"cell{number}", axis.step) for number, axis in axes), index)

    def _over_cells(self, body: str, longest: int = 0, most: int = 0) -> str:
        """Axes of up to `most` cells are unrolled in a small window, and a long row by `longest`."""
        for number, (length, _) in reversed(list(enumerate(self.sweep.window))):
            is_row = number == len(self.sweep.window) - 1 and not length.variable
            is_small = self.sweep.has_few_cells(number) and length.factor <= most
            body = block(f"for (int cell{number} = 0; cell{number} < {length}; cell{number}++)", body)
            if unrolled := most if is_small else longest * is_row:
                body = f"#pragma GCC unroll {unrolled}\n{body}"
        return body


def _next_total(reduction: Formula) -> Formula:
    """A total with one more term, where the reduction's own node stands for the total so far."""
    term = reduction.arguments[0]
    if reduction.is_real and reduction.value == "maximum":
        return term.if_greater(reduction, term, reduction)
    return Formula(reduction.value, (reduction, term), is_real=reduction.is_real, wraps=reduction.wraps)
