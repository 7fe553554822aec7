"""A formula as C."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, count

import numpy as np

from tvm_cmsis_ext.codegen.kernels.arithmetic import add_arithmetic
from tvm_cmsis_ext.codegen.kernels.lanes.sweep import nodes_of
from tvm_cmsis_ext.codegen.kernels.maths import with_own_maths
from tvm_cmsis_ext.codegen.writers import literals
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.unit import Unit

Names = dict[Formula, str]
_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "and": "&", "xor": "^"}
_INFIX |= {"shift_left": "<<", "shift_right": ">>", "wide_add": "+"}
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
}
_LONG_PRODUCTS = ("high_multiply", "high_word", "rounded_word")
_GUESSES = dict.fromkeys(("minimum", "maximum", "lookup"), guesses.SELECTION) | {
    "clamp": guesses.CLAMP,
    "saturating_add": guesses.CLAMP,
    **dict.fromkeys(_LONG_PRODUCTS, guesses.HIGH_PRODUCT),
    "leading_zeros": guesses.BIT_LENGTH,
    "unsigned_divide": guesses.QUOTIENT,
}
_MOST_INLINED = 3  # long products in code that runs once a run, where Thumb-1 builds each from four
_SOFT_GUESSES = {
    **dict.fromkeys(("minimum", "maximum", "clamp", "if_greater", "if_at_least"), guesses.SOFT_COMPARISON),
    **dict.fromkeys(("negative", "abs"), guesses.HARD_FLOAT),
    **dict.fromkeys(("add", "subtract"), guesses.SOFT_SUM),
    "multiply": guesses.SOFT_PRODUCT,
    "as_real": guesses.SOFT_CONVERSION,
    "divide": guesses.SOFT_QUOTIENT,
}
_LONGEST_EXPRESSION = 50  # characters


def c_statements(unit: Unit, formula: Formula, operands: Sequence[str]) -> str:
    """Declarations that end in `result`. The operands are C variables or array elements."""
    names = {node: operands[node.value] for node in formula.nodes() if node.operation == "operand"}
    statements, (result,) = Printer(unit).declared([formula], names)
    return f"{statements}const {type_of(formula)} result = {result};"


def instructions_of(nodes: Iterable[Formula], cpu: Cpu) -> float:
    """About how many instructions the nodes' C compiles to, with a load for each operand."""

    def of(node: Formula) -> float:
        if node.is_real and node.arguments and node.operation != "kept":
            if node.operation in _FUNCTIONS:
                operations = guesses.FLOAT_ROOT if node.operation == "sqrt" else guesses.FLOAT_FUNCTION
                return cpu.instructions(operations) * instructions_per_float(cpu)
            operation = node.value if node.operation in ("pooled", "across") else node.operation
            return instructions_per_float(cpu, _SOFT_GUESSES.get(str(operation), guesses.SOFT_FLOAT))
        return cpu.instructions(_GUESSES.get(node.operation, 0 if node.is_constant else 1))

    return sum(map(of, nodes))


def instructions_per_float(cpu: Cpu, soft: guesses.Guess = guesses.SOFT_FLOAT) -> float:
    """The instructions of one operation on floats. Without an FPU it is a call into libgcc."""
    return cpu.instructions(guesses.HARD_FLOAT if cpu.has_fpu or cpu.isa is Isa.HOST else soft)


def type_of(node: Formula) -> str:
    return "float" if node.is_real else "int64_t" if node.value == "wide_add" else "int32_t"


def bracketed(text: str) -> str:
    """An expression, in brackets unless it is a single term."""
    depths = accumulate((letter in "([") - (letter in ")]") for letter in text)
    is_compound = any(letter == " " and not depth for letter, depth in zip(text, depths, strict=True))
    return f"({text})" if is_compound else text


class Printer:
    def __init__(self, unit: Unit) -> None:
        self.unit, self._numbers = unit, count()

    def declaration(
        self, node: Formula, text: str, names: Names, stem: str = "t", kind: str = "const "
    ) -> str:
        """Gives a node a variable, which `names` gains."""
        names[node] = f"{stem}{next(self._numbers)}"
        return f"{kind}{type_of(node)} {names[node]} = {text};\n"

    def declared(self, roots: Sequence[Formula], names: Names, once: bool = False) -> tuple[str, list[str]]:
        """Statements, and an expression for each root. If they run `once`, `names` gains their variables."""
        nodes = [node for node in nodes_of(roots, names.__contains__) if node not in names]
        uses = Counter(
            [*list(roots) * (1 + once), *(argument for node in nodes for argument in node.arguments)]
        )
        texts, statements = dict(names), ""
        is_bulky = once and sum(node.operation in _LONG_PRODUCTS for node in nodes) > _MOST_INLINED
        for node in nodes:
            texts[node] = text = self._expression(node, [texts[each] for each in node.arguments], is_bulky)
            # A real has a statement of its own, so that no compiler rounds two operations as one.
            if node.arguments and (node.is_real or uses[node] > 1 or len(text) > _LONGEST_EXPRESSION):
                statements += self.declaration(node, text, texts)
                names |= {node: texts[node]} if once else {}
        return with_own_maths(statements, self.unit), [texts[root] for root in roots]

    def _expression(self, node: Formula, arguments: list[str], is_bulky: bool) -> str:
        if node.is_real:
            self.unit.include("<math.h>")
        else:
            add_arithmetic(self.unit)
        if node.is_constant:
            plain = "INT32_MIN" if node.value == INT32.low else str(node.value)
            return literals.real_operand(np.float32(node.value)) if node.is_real else plain
        if node.table is not None:
            return f"{self.unit.constant('table', node.table)}[{arguments[0]}]"
        if node.operation == "clamp" and node.is_real:
            value, low, high = arguments
            result = value if node.arguments[2].value == np.inf else f"{value} > {high} ? {high} : {value}"
            return result if node.arguments[1].value == -np.inf else f"{low} > {value} ? {low} : {result}"
        if node.operation in _LONG_PRODUCTS and is_bulky and self.unit.cpu.isa is Isa.THUMB1:
            return f"shared_{node.operation}({', '.join(arguments)})"
        if form := _EXPRESSIONS.get(node.operation):
            return form.format(*(map(bracketed, arguments) if "){}" in form else arguments))
        if node.operation not in _INFIX:
            return f"{node.operation}({', '.join(arguments)})"
        (left, right), symbol = map(bracketed, arguments), _INFIX[node.operation]
        if node.wraps or node.operation == "shift_left":
            return f"(int32_t)((uint32_t){left} {symbol} (uint32_t){right})"
        return f"{left} {symbol} {right}".replace("+ -", "- ")
