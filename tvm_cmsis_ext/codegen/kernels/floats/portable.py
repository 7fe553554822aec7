"""A float formula as C."""

from collections.abc import Sequence

import numpy as np

from tvm_cmsis_ext.codegen.kernels.floats.kernel import instructions_per_operation
from tvm_cmsis_ext.codegen.kernels.maths import with_own_maths
from tvm_cmsis_ext.codegen.writers import literals
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import Unit

_FUNCTIONS = {name: f"{name}f({{}})" for name in ("sqrt", "exp", "log", "tanh", "erf")}
_FUNCTIONS["sigmoid"] = "1 / (1 + expf(-{}))"
_EXPRESSIONS = _FUNCTIONS | {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "abs": "fabsf({})",
    "if_greater": "{} > {} ? {} : {}",
    "if_at_least": "{} >= {} ? {} : {}",
}
_OPERATIONS_OF_A_FUNCTION = 25


def c_statements(unit: Unit, formula: Formula, operands: Sequence[str]) -> str:
    """Statements that define `result`, from C expressions for the operands."""
    unit.include("<math.h>")
    formula = formula.rewritten(_without_clamp)
    names: dict[Formula, str] = {}
    lines: list[str] = []
    for node in formula.nodes():
        if node.arguments:
            names[node] = "result" if node is formula else f"t{len(lines)}"
            expression = _EXPRESSIONS[node.operation].format(*map(names.get, node.arguments))
            lines.append(f"const float {names[node]} = {expression};")
        else:
            names[node] = (
                literals.real_operand(np.float32(node.value)) if node.is_constant else operands[node.value]
            )
    return with_own_maths("\n".join(lines) or f"const float result = {names[formula]};", unit)


def instructions_of(formula: Formula, cpu: Cpu) -> int:
    nodes = [node for node in formula.nodes() if node.arguments]
    operations = sum(_OPERATIONS_OF_A_FUNCTION if node.operation in _FUNCTIONS else 1 for node in nodes)
    return operations * instructions_per_operation(cpu)


def _without_clamp(node: Formula) -> Formula:
    if node.operation != "clamp":
        return node
    value, low, high = node.arguments
    value = value if low.value == -np.inf else value.maximum(low)
    return value if high.value == np.inf else value.minimum(high)
