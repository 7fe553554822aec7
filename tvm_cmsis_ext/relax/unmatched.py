"""Sorts the operators that no pattern took into groups, each of which becomes one fallback layer."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from tvm import relax

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.matching import Requirement
from tvm_cmsis_ext.relax.expressions import (
    bindings_of,
    dtype_of,
    is_constant,
    operator_of,
    shape_of,
    variables_in,
)
from tvm_cmsis_ext.relax.match import COMPARISONS, Match
from tvm_cmsis_ext.relax.patterns import FLOAT_PATTERNS, QUANTIZED_PATTERNS
from tvm_cmsis_ext.relax.rewriting import operands

MAX_CALLS = 12  # keeps TVM's expressions shallow

# Cheap enough to compute on each value of the operator before them, as it is produced.
_EPILOGUES = {"add", "subtract", "multiply", "divide", "clip", "nn.relu", "astype", "quantize"}
_SUPPORTING = _EPILOGUES | {"dequantize"}
_IN_FLOAT = {"astype", *COMPARISONS}.union(*(each.anchors for each in FLOAT_PATTERNS))


@dataclass(frozen=True, eq=False)
class Group:
    root: relax.Var
    bindings: dict[relax.Var, relax.Expr]  # in order; the root is last
    rounding: Rounding

    @property
    def calls(self) -> list[relax.Call]:
        return list(filter(operator_of, self.bindings.values()))

    @property
    def operators(self) -> tuple[str, ...]:
        """The main operator first."""
        names = map(_name_of, self.calls)
        return tuple(dict.fromkeys(sorted(names, key=lambda name: (name in _SUPPORTING, "quantize" in name))))

    @property
    def is_quantized(self) -> bool:
        return not {"quantize", "dequantize"}.isdisjoint(self.operators)

    @property
    def operands(self) -> list[relax.Expr]:
        """The constants, and the variables of other groups, that it reads."""
        leaves = (leaf for call in self.calls for leaf in operands(call))
        return [leaf for leaf in dict.fromkeys(leaves) if leaf not in self.bindings]

    @property
    def reason(self) -> str:
        """Why it is not offloaded: the rule that its largest match breaks, if it has a match."""
        is_float = not self.is_quantized and _is_float(self.calls[0])
        for variable, value in reversed(self.bindings.items()):
            for pattern in FLOAT_PATTERNS if is_float else QUANTIZED_PATTERNS:
                if set(pattern.anchors) & set(self.operators) and pattern.form.match(value, self.bindings):
                    try:
                        pattern.read(Match(variable, self.bindings, self.rounding))
                    except ModelError as refusal:
                        return str(refusal)
        return (
            f"No float layer computes {self.operators[0]} in this form." if is_float else self._missing_part()
        )

    def _missing_part(self) -> str:
        """What keeps every pattern from matching."""
        name = self.operators[0]
        main = next(call for call in self.calls if _name_of(call) == name)
        if not any(name in pattern.anchors for pattern in QUANTIZED_PATTERNS):
            return f"No integer layer computes {name}."
        if not _is_float(main):
            return f"No integer layer computes {name} of {dtype_of(main)} values that have no scale."
        for operand in operands(main):
            if "float" in dtype_of(operand) and operator_of(self.bindings.get(operand)) != "dequantize":
                kind = "A constant operand" if is_constant(operand) else "An input"
                return f"{kind} of {name} is not quantized."
        if "quantize" not in self.operators:
            return f"The result of {name} has no output quantizer of its own, so it is computed in float."
        if any(map(_is_per_channel, self.calls)):
            return Requirement.PER_TENSOR.value
        if between := [other for other in self.operators[1:] if "quantize" not in other]:
            return f"No layer computes {name} together with {', '.join(between)} before one output quantizer."
        return f"No layer computes {name} on operands of these shapes and scales."


def groups_of(function: relax.Function, rounding: Rounding) -> dict[relax.Var, Group]:
    """The group of each variable that is bound to an operator, or to one result of an operator."""
    bindings = bindings_of(function)
    readers = Counter(v for expr in (*bindings.values(), function.body.body) for v in variables_in(expr))
    groups: dict[relax.Var, Group] = {}
    for variable, value in bindings.items():
        if isinstance(value, relax.TupleGetItem) and value.tuple_value in groups:
            groups[variable] = Group(
                variable, {**groups[value.tuple_value].bindings, variable: value}, rounding
            )
        elif operator_of(value):
            private = [groups[v] for v in variables_in(value) if v in groups and readers[v] == 1]
            members = {**_absorbed(value, private), variable: value}
            groups.update(dict.fromkeys(members, Group(variable, members, rounding)))
    for group in list(groups.values()):  # an operator of several results is computed for each of them
        if isinstance(value := group.bindings[group.root], relax.TupleGetItem):
            groups.update(dict.fromkeys(list(group.bindings)[:-1], group))
    return groups


def dequantized_in(function: relax.Function, rounding: Rounding) -> set[relax.Var]:
    """The quantized operators that no pattern took. They are no float layers: each has a reason to give.

    ONNX and NNEF define them in float, so there only those count that no float layer computes.
    """
    groups, found = groups_of(function, rounding), set()
    constant: set[relax.Var] = set()  # such as a bias, scaled
    for variable, value in bindings_of(function).items():
        if operator_of(value) and constant.issuperset(variables_in(value)):
            constant.add(variable)
        sources = (each for each in variables_in(value) if each in found)
        is_next = any(groups[each] is groups.get(variable) for each in sources)
        if is_next or operator_of(value) == "dequantize":
            found.add(variable)
    if rounding.only_at_quantizers:
        return {variable for variable in found if not _IN_FLOAT.issuperset(groups[variable].operators)}
    return found | {variable for variable in constant if groups[variable].root in found}


def _absorbed(call: relax.Call, producers: list[Group]) -> Mapping[relax.Var, relax.Expr]:
    """What is computed inside `call`: dequantizes and constants, and one more operand of an epilogue."""
    members: dict[relax.Var, relax.Expr] = {}
    takes_more = operator_of(call) in _EPILOGUES
    for producer in producers:
        if producer.operators == ("dequantize",) or all(map(is_constant, producer.operands)):
            members.update(producer.bindings)
        elif takes_more and len(producer.bindings) < MAX_CALLS:
            members.update(producer.bindings)
            takes_more = False
    return members


def _name_of(call: relax.Call) -> str:
    return call.args[0].name_hint if operator_of(call) == "call_tir" else operator_of(call)


def _is_per_channel(call: relax.Call) -> bool:
    """Whether it converts activations with several scales."""
    return (
        "quantize" in operator_of(call)
        and not is_constant(call.args[0])
        and math.prod(shape_of(call.args[1])) > 1
    )


def _is_float(call: relax.Call) -> bool:
    return any("float" in dtype_of(t) for t in operands(call))
