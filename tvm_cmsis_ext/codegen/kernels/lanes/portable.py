"""Formulas and sweeps as C."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np

from tvm_cmsis_ext.codegen.kernels.arithmetic import add_arithmetic
from tvm_cmsis_ext.codegen.kernels.lanes.sweep import Pass, Sweep, nodes_of
from tvm_cmsis_ext.codegen.kernels.loops import block, scaled, total
from tvm_cmsis_ext.codegen.kernels.maths import with_own_maths
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.writers import literals
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.guesses import Guess
from tvm_cmsis_ext.machine.unit import Unit

Names = dict[Formula, str]
_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "and": "&", "xor": "^"}
_INFIX |= {"shift_left": "<<", "shift_right": ">>"}
_FUNCTIONS = {name: f"{name}f({{}})" for name in ("sqrt", "exp", "log", "tanh", "erf")}
_FUNCTIONS["sigmoid"] = "1 / (1 + expf(-{}))"
_EXPRESSIONS = _FUNCTIONS | {  # any other is the function of that name in arithmetic.c.j2
    "kept": "{}",
    "negative": "-{}",
    "abs": "fabsf({})",
    "if_greater": "{} > {} ? {} : {}",
    "if_at_least": "{} >= {} ? {} : {}",
    "as_real": "(float){}",
    "leading_zeros": "__builtin_clz((uint32_t){})",
    "unsigned_divide": "(int32_t)((uint32_t){} / (uint32_t){})",
    "high_multiply": "doubling_high_multiply({}, {})",
}
_GUESSES = dict.fromkeys(("minimum", "maximum", "lookup"), guesses.SELECTION) | {
    "clamp": guesses.CLAMP,
    "saturating_add": guesses.CLAMP,
    "high_multiply": guesses.HIGH_PRODUCT,
    "high_word": guesses.HIGH_PRODUCT,
    "leading_zeros": guesses.BIT_LENGTH,
    "unsigned_divide": guesses.QUOTIENT,
}
_LONGEST_EXPRESSION = 50  # characters
_MOST_IN_A_HALFWORD = 0xFFFF // 0xFF  # codes that it can sum


def c_statements(unit: Unit, formula: Formula, operands: Sequence[str]) -> str:
    """Declarations that end in `result`. The operands are C variables or array elements."""
    names = {node: operands[node.value] for node in formula.nodes() if node.operation == "operand"}
    statements, (result,) = _Printer(unit).declared([formula], names)
    return f"{statements}const {_type(formula)} result = {result};"


def instructions_of(formula: Formula, cpu: Cpu) -> float:
    """About how many its C compiles to, with a load for each operand."""
    return _instructions(formula.nodes(), cpu)


def instructions_per_float(cpu: Cpu) -> float:
    """For one operation. Without an FPU it is a call into libgcc."""
    return _count(guesses.HARD_FLOAT if cpu.has_fpu or cpu.isa is Isa.HOST else guesses.SOFT_FLOAT, cpu)


def _instructions(nodes: Iterable[Formula], cpu: Cpu) -> float:
    def of(node: Formula) -> float:
        if node.is_real and node.arguments and node.operation != "kept":
            operations = _count(guesses.FLOAT_FUNCTION, cpu) if node.operation in _FUNCTIONS else 1
            return operations * instructions_per_float(cpu)
        return (
            _count(_GUESSES[node.operation], cpu) if node.operation in _GUESSES else int(not node.is_constant)
        )

    return sum(map(of, nodes))


def _count(guess: Guess, cpu: Cpu) -> float:
    return guess.thumb1 if cpu.isa is Isa.THUMB1 else guess.thumb2


def _type(node: Formula) -> str:
    return "float" if node.is_real else "int32_t"


class _Printer:
    def __init__(self, unit: Unit) -> None:
        self.unit, self._numbers = unit, count()

    def declared(
        self, roots: Sequence[Formula], names: Names, lasting: bool = False
    ) -> tuple[str, list[str]]:
        """Statements, and an expression for each root. If they are `lasting`, `names` gains the roots'."""
        nodes = [node for node in nodes_of(roots, names.__contains__) if node not in names]
        uses = Counter([*roots, *(argument for node in nodes for argument in node.arguments)])
        texts, statements = dict(names), ""
        for node in nodes:
            texts[node] = text = self._expression(node, texts, lasting)
            # A real has a statement of its own, so that no compiler rounds two operations as one.
            is_named = (
                node.is_real
                or uses[node] > 1
                or len(text) > _LONGEST_EXPRESSION
                or (lasting and node in roots)
            )
            if node.arguments and is_named:
                texts[node] = f"t{next(self._numbers)}"
                statements += f"const {_type(node)} {texts[node]} = {text};\n"
                names |= {node: texts[node]} if lasting else {}
        return with_own_maths(statements, self.unit), [texts[root] for root in roots]

    def _expression(self, node: Formula, texts: Names, is_seldom: bool) -> str:
        if node.is_real:
            self.unit.include("<math.h>")
        else:
            add_arithmetic(self.unit)
        arguments = [texts[argument] for argument in node.arguments]
        if node.is_constant:
            plain = "INT32_MIN" if node.value == INT32.low else str(node.value)
            return literals.real_operand(np.float32(node.value)) if node.is_real else plain
        if node.table is not None:
            return f"{self.unit.constant('table', node.table)}[{arguments[0]}]"
        if node.operation == "clamp" and node.is_real:
            value, low, high = arguments
            result = value if node.arguments[2].value == np.inf else f"{value} > {high} ? {high} : {value}"
            return result if node.arguments[1].value == -np.inf else f"{low} > {value} ? {low} : {result}"
        if node.operation == "high_multiply" and is_seldom and self.unit.cpu.isa is Isa.THUMB1:
            return f"shared_high_multiply({', '.join(arguments)})"
        if node.operation not in _INFIX:
            form = (
                _EXPRESSIONS.get(node.operation) or f"{node.operation}({', '.join('{}' for _ in arguments)})"
            )
            return form.format(*(map(_bracketed, arguments) if "t){}" in form else arguments))
        (left, right), symbol = map(_bracketed, arguments), _INFIX[node.operation]
        if node.wraps or node.operation == "shift_left":
            return f"(int32_t)((uint32_t){left} {symbol} (uint32_t){right})"
        return f"{left} {symbol} {right}".replace("+ -", "- ")


def _bracketed(text: str) -> str:
    depths = np.cumsum([(letter in "([") - (letter in ")]") for letter in text])
    return (
        f"({text})"
        if any(letter == " " and not depth for letter, depth in zip(text, depths, strict=True))
        else text
    )


def write_in_c(unit: Unit, sweep: Sweep) -> str:
    with unit.repeated(sweep.runs.amount):
        unit.compiled(guesses.SWEEP_TURN)
        body = _SweepPrinter(unit, sweep).run()
    return block(f"for (int run = 0; run < {sweep.runs}; run++)" * sweep.has_runs, body)


class _SweepPrinter(_Printer):
    def __init__(self, unit: Unit, sweep: Sweep) -> None:
        super().__init__(unit)
        self.sweep, self.cells = sweep, math.prod(count.amount for count, _ in sweep.window)
        self.pointers = [f"y{index}" for index in range(len(sweep.outputs))]
        self.pointers += [f"x{index}" for index in range(len(sweep.streams) - len(sweep.outputs))]
        self.names = Names()

    def run(self) -> str:
        sweep, text = self.sweep, ""
        read = {sweep.place_of(node) for node in sweep.having("operand", "kept")}
        for index, (name, stream) in enumerate(zip(self.pointers, sweep.streams, strict=True)):
            if index < len(sweep.outputs) or index in read:
                element, const = literals.c_type(stream.dtype), "const " * (index in read)
                self.unit.helper(f"typedef {element} __attribute__((may_alias)) any_{stream.dtype};\n")
                start = total(stream.pointer, scaled("run", stream.run_step * sweep.has_runs))
                text += f"{const}any_{stream.dtype} *const {name} = ({const}void *){_bracketed(start)};\n"
        for node in sweep.having("operand"):
            if not sweep.varies(node):
                self.names[node] = f"held{next(self._numbers)}"
                text += f"const {_type(node)} {self.names[node]} = *{self.pointers[sweep.place_of(node)]};\n"
        return text + "".join(map(self._pass, sweep.passes))

    def _pass(self, step: Pass) -> str:
        sweep, unit, cpu = self.sweep, self.unit, self.unit.cpu
        unit.compiled(_instructions(nodes_of(step.uniforms, self.names.__contains__), cpu))
        text = self.declared(step.uniforms, self.names, lasting=True)[0]
        if not step.reductions and not sweep.output.step:
            return text + self._lane(step, dict(self.names), "0")
        if self._suits_words(step):
            return text + self._in_words(step)
        names, totals = dict(self.names), step.reductions or step.pooled
        inner = nodes_of(
            (node.arguments[0] for node in totals), lambda node: node in step.loads or node in names
        )
        with unit.repeated(sweep.length.amount):
            unit.compiled(
                _instructions([*inner, *totals], cpu) + _count(guesses.SWEEP_TURN, cpu),
                self.cells if totals else 0,
            )
            unit.compiled(_instructions((node for node in step.nodes if node not in inner), cpu))
            unit.compiled(guesses.SWEEP_TURN, 0 if step.reductions else 1)
        loop = f"for (int i = 0, length = {sweep.length}; i < length; i++)"
        if step.reductions:
            starts = self._starts(step, totals, self.names)
            return (
                text
                + starts
                + self._over_cells(block(loop, self._lane(step, dict(self.names), self._in_cell("i"))))
            )
        if not totals:
            return (
                text
                + "#pragma GCC unroll 2\n" * (sweep.length.most >= 64 and not sweep.formula.is_real)
                + block(loop, self._lane(step, names, "i"))
            )
        starts = self._starts(step, totals, names)
        cell = self._lane(step._replace(stores=[], reductions=totals), dict(names), self._in_cell("i"))
        return text + block(loop, starts + self._over_cells(cell) + self._lane(step, names, "i"))

    def _starts(self, step: Pass, totals: list[Formula], names: Names) -> str:
        text = ""
        for node in totals:
            term, *given = node.arguments
            may_repeat = node.value == "maximum" and not node.is_real  # so its first value can start it
            first = given or [term if may_repeat else node.identity]
            loads, (start,) = self._computed(step, first, names, "0" if step.reductions else "i")
            names[node] = f"total{next(self._numbers)}"
            text += f"{loads}{_type(node)} {names[node]} = {start};\n"
        return text

    def _computed(self, step: Pass, roots: list[Formula], names: Names, index: str) -> tuple[str, list[str]]:
        """As `declared`, after the loads that the roots need."""
        loads, names = "", dict(names)
        for node in nodes_of(roots, lambda node: node in names or node in step.loads):
            if node in step.loads and node not in names:
                names[node] = f"t{next(self._numbers)}"
                loads += f"const {_type(node)} {names[node]} = {self.pointers[step.loads[node]]}[{index}];\n"
        statements, texts = self.declared(roots, names)
        return loads + statements, texts

    def _lane(self, step: Pass, names: Names, index: str) -> str:
        """The statements for one value: its stores, and its part in the reductions."""
        steps = [self._step_of(node) for node in step.reductions]
        text, results = self._computed(step, [*(node for node, _ in step.stores), *steps], names, index)
        for (_, place), result in zip(step.stores, results, strict=False):
            element = literals.c_type(self.sweep.streams[place].dtype)
            result = result if element == "float" else f"({element}){_bracketed(result)}"
            text += f"{self.pointers[place]}[{index}] = {result};\n"
        for node, result in zip(step.reductions, results[len(step.stores) :], strict=True):
            text += f"{names[node]} = {result};\n"
        return text

    @staticmethod
    def _step_of(reduction: Formula) -> Formula:
        term = reduction.arguments[0]
        if reduction.is_real and reduction.value == "maximum":
            return term.if_greater(reduction, term, reduction)
        return Formula(
            reduction.value,
            (reduction, term),
            is_real=reduction.is_real,
            wraps=reduction.wraps and reduction.value == "add",
        )

    def _in_cell(self, index: str, values: int = 1) -> str:
        return total(
            *(scaled(f"cell{axis}", step // values) for axis, (_, step) in enumerate(self.sweep.window)),
            index,
        )

    def _over_cells(self, body: str, longest: int = 4) -> str:
        cells = 1
        for axis, (length, _) in reversed(list(enumerate(self.sweep.window))):
            is_innermost, cells = cells == 1, cells * (10 if length.variable else length.factor)
            unrolled = 9 if cells <= 9 else longest * (is_innermost and not length.variable)
            pragma = f"#pragma GCC unroll {unrolled}\n" * bool(
                unrolled and self.sweep.having("pooled") and not self.sweep.formula.is_real
            )
            body = pragma + block(f"for (int cell{axis} = 0; cell{axis} < {length}; cell{axis}++)", body)
        return body

    def _suits_words(self, step: Pass) -> bool:
        """Without the DSP extension, C can still pool four int8 channels at once, if they are aligned."""
        sweep = self.sweep
        if (
            self.unit.cpu.isa not in (Isa.THUMB1, Isa.THUMB2)
            or len(step.pooled) != 1
            or sweep.length.factor % 4
        ):
            return False
        (pooled,), cells = step.pooled, math.prod(count.most for count, _ in sweep.window)
        is_codes = pooled.arguments[0] in step.loads and sweep.operands[0].dtype == "int8"
        return is_codes and (pooled.value == "maximum" or 4 < cells <= _MOST_IN_A_HALFWORD)

    def _in_words(self, step: Pass) -> str:
        (pooled,), sweep, unit = step.pooled, self.sweep, self.unit
        unit.compiled(guesses.POOLED_WORD, sweep.length.amount * self.cells / 4)
        unit.compiled(
            _instructions(step.nodes, unit.cpu) + _count(guesses.SWEEP_TURN, unit.cpu), sweep.length.amount
        )
        unit.helper("typedef uint32_t __attribute__((may_alias)) any_uint32;\n")
        return render(
            "kernels/lanes/words.c.j2",
            sweep=sweep,
            is_sum=pooled.value == "add",
            resumes=len(pooled.arguments) > 1,
            over_cells=lambda caller: self._over_cells(caller(), 0),
            cell=self._in_cell("", values=4),
            finish=sweep.formula is not pooled
            and self._lane(step, self.names | {pooled: "total"}, "i + lane"),
            cells=" * ".join(str(count) for count, _ in sweep.window),
        )
