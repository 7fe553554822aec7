"""The cycles that some C takes on usual values, from its text alone."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.c_size import (
    NAMED_NUMBER,
    ROUNDINGS,
    SUBSCRIPT,
    Function,
    arithmetic,
    functions_in,
    live,
)
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.opcodes import Kind
from tvm_cmsis_ext.machine.unit import ROWS, Amount

# Usual values fail the test of an early return or of a choice, but take a block that ends in a return.
_SPECIAL_CASE = re.compile(r"(?m)(?<=\)) return .*| \? [^?:\[\n]*(?= :)")
_AFTER_SHORTCUT = re.compile(r"(?m)^(    if .*\n(?: {8}.*\n)* {8}.*return .*\n    \})(?s:.*)")
_OTHER_BRANCH = re.compile(r"(?sm)^( *)\} else \{.*?^\1\}")
_COUNTED_LOOP = re.compile(r"for \(\w+ \w+ = ([\w *]+); \w+(?: < ([\w *]+)| > 0)?;")
_UNROLLING = re.compile(r"#pragma GCC unroll \d+\n( *)for ")
_CONSTRUCTS = {
    "loop": r"(?<!unrolled )\b(?:for|while)\b",
    "branch": r"\bif\b|&&|\|\|| : ",
    "operator": r" (?:[-+*/%&|^<>]|<<|>>)=? ",
}


def cycles(code: Function, definitions: str, cpu: Cpu) -> Amount:
    """With the library's arithmetic, and the functions that it calls among `definitions`."""
    functions, declarations = (
        functions_in(definitions, cpu.isa is Isa.THUMB1),
        f"{code.parameters};{code.body}",
    )

    def of_line(line: str) -> Amount:
        operations = list(arithmetic(declarations, line, cpu))
        total: Amount = sum(_of_operation(*each, cpu) for each in operations)
        counts = Counter({name: len(re.findall(pattern, line)) for name, pattern in _CONSTRUCTS.items()})
        counts["operator"] *= not (operations or "for (" in line)
        for name in re.findall(r"\b(\w+)\(", line):
            if name in functions:
                counts["call"] += not functions[name].is_inline
                total += cycles(functions[name], definitions, cpu)
            elif ROUNDINGS.fullmatch(name) and not cpu.has_fpv5:
                total += cpu.compiled(guesses.ROUNDING) + _of_operation("float", "add", cpu)
        plain = sum(counts[name] * cpu.compiled(guesses.C_INSTRUCTIONS[name]) for name in counts)
        accesses = line.count("[") - line.count("_ptr[")  # those are TVM's totals, which stay in registers
        plain += accesses * cpu.timing.timings[Kind.LOAD].issue
        return total + plain * (2 if re.match(r" *(?:const )?int64_t ", line) else 1)

    usual = live(_UNROLLING.sub(r"\n\1unrolled for ", code.body), cpu.isa is Isa.THUMB1)
    usual = _OTHER_BRANCH.sub(r"\1}", _SPECIAL_CASE.sub("", _AFTER_SHORTCUT.sub(r"\1", usual)))
    entry = cpu.compiled(guesses.C_INSTRUCTIONS["entry"])
    lines = _with_turns(SUBSCRIPT.sub("[]", usual))
    return sum(turns * of_line(line) + entries * entry for line, turns, entries in lines)


def _with_turns(body: str) -> Iterator[tuple[str, Amount, Amount]]:
    """Each line, the turns of the loops that its indent shows it to lie in, and how often it starts one."""
    known: dict[str, Amount] = {name: int(value) for name, value in NAMED_NUMBER.findall(body)}
    known["rows"] = ROWS
    loops: dict[int, Amount] = {}
    for line in filter(str.strip, body.splitlines()):
        indent = len(line) - len(line.lstrip())
        loops = {outer: count for outer, count in loops.items() if outer < indent}
        entries = math.prod(loops.values()) if re.search(_CONSTRUCTS["loop"], line) else 0
        if loop := _COUNTED_LOOP.search(line):
            first, stop = (
                math.prod(int(each) if each.isdecimal() else known.get(each, 1) for each in end.split(" * "))
                for end in (loop[1], loop[2] or "0")
            )
            loops[indent] = stop - first if loop[2] else first
        elif re.search(r"\bwhile \(|\bfor \(;", line):
            loops[indent] = guesses.UNCOUNTED_TURNS
        yield line, math.prod(loops.values()), entries


def _of_operation(real: str, routine: str, cpu: Cpu) -> float:
    name = routine.rpartition(" ")[2]
    if not real:
        return cpu.compiled(guesses.WIDE_PRODUCT if name == "multiply" else guesses.QUOTIENT)
    if cpu.has_doubles if real == "double" else cpu.has_fpu:  # the next operation waits for every other one
        timing = cpu.timing.timings[Kind.FLOAT_DIVIDE if name == "divide" else Kind.FLOAT]
        is_moved = name not in ("add", "subtract", "multiply", "divide")  # to or from the core's registers
        return (timing.issue + max(timing.issue, timing.latency)) / 2 + is_moved
    soft = guesses.SOFT_OPERATIONS.get(name, guesses.SOFT_CONVERSION)
    return cpu.compiled(guesses.SOFT_DOUBLE if real == "double" else soft)
