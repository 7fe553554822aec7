"""The flash that gcc -O2 makes of some C, with what it needs of libgcc and newlib, from its text alone."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.c_folding import folded
from tvm_cmsis_ext.machine.cpu import Cpu, Isa

Given = tuple[tuple[str, str], ...]  # variables, and the numbers that they are known to hold

_FOR_THUMB1 = re.compile(r"(?s)#if defined\(__thumb__\) && !defined\(__thumb2__\)(.*?)#else(.*?)#endif")
# Comments, attributes, directives, unused names, hooks, tables of steps, and casts of pointers and numbers.
_NO_CODE = re.compile(
    r"(?sm)/\*.*?\*/|__attribute__\(\(.*?\)\)(?!\))|^[ \t]*#(?!pragma GCC unroll)[^\n]*|\(void\)\w+"
    r"|^[ \t]*[A-Z]\w+_LAYER_\w+\([^\n]*|static const struct step.*?\n    \};|\((?:const )?\w+ \*\)"
    r"|\(int64_t\)(?=-?\d)|(?<=_ptr)\[[01]\]|(?<=\df) / \d+(?=\))"
)
_WITHOUT_FLOAT_UNIT = re.compile(r"(?sm)^( *)if \(HAS_FLOAT_UNIT\) \{(.*?)^\1\} else \{.*?^\1\}")
_FUNCTION = re.compile(r"(?sm)^(\w[^\n(;]*?)\b(\w+)(\([^;{}]*\))\s*\{([^\n]*\}$|.*?^\})")
_TABLE = re.compile(r"static const (\w+) \w+\[\w*\] = \{([^;]*)\};")
# Its indent, its count, the loop's header, the condition in that, and the body.
_UNROLLED = re.compile(r"(?sm)^( *)#pragma GCC unroll (\d+)\n *(for \(.*?;(.*?);.*?\)) (\{.*?^\1\}|.*?;)")
# A loop that stores one byte over and over, of which gcc makes a memset, unless it is to unroll all 8 turns.
_FILL = re.compile(
    r"(?:#pragma.*\n *)?for \([^;]*; \w+ < (?:9|\d\d+|8(?=;.*\{));[^)]*\) (\{\s*)?\w+\[\w+\] = "
    r"(?:\(unit_t\)0x(\w\w)\2\2\2u|(?:\(\w+\))?0(?:\.0f)?);(?(1)\s*\})"
)
_LAYER = re.compile(r"\w+_(?:layer|step)_\d+")
# Statements that the writers put around the layers. gcc makes the same of them in every model.
_PHRASES = {
    "arena check": r"if \(!\w+ \|\| \(uintptr_t\).*",
    "unit check": r"if \(.*(?:volatile uint32_t|control & 1).*",
    "port": r"if \(index == \d+\) return .*",
    "stepped tensor": r"(?m)\(\w+ \+ \d+ \+ \d+ \* .*\)(?=,$)|\(\w+ \+ \d+ \* .*\)(?=,$)",
    "whole call": r"\w+_(?:layer|step)_\d+\([^;]*, 0, \d+\)",  # priced as a layer and its tensors
}
_CONSTRUCTS = {
    "loop": r"\b(?:while|for)\b",
    "varying loop": r"\bwhile\b|\bfor \((?![^;]*; \w+ < \d+;)",  # its count is not a constant
    "branch": r"\bif\b|&&|\|\|| [=!]= ",
    "choice": r"\?",
    "product": r" \*=? [a-z(]",  # of two variables
    "scaling": r" \* \d|\d \* ",
    "access": r"\[|->",
    "operator": r" (?:[-+*/%&|^<>]|<<|>>)=? (?![01]\b)",
    "wide cast": r"\(u?int64_t\)",
}
_CONSTANTS = {  # each is loaded once
    "computed index": r"\[[^\]]*[a-z][^\]]* [^\]]*",
    "constant": r"\b\d{3}\b",
    "large constant": r"\b\d{4,}|\b0x0*[1-9A-F]\w*",
    "array": r"\b\w+_\d+\b(?![(])",
}
_REAL_OPERATORS = {
    "add": r" \+=? ",
    "subtract": r" -=? ",
    "multiply": r" \*=? ",
    "divide": r" /=? ",
    "compare": r" (?:[<>]=?|[=!]=) |\bisnan\b|\(bool\)",
    "to integer": r"\(u?int(?:\d+_t)?\)",
}
_STATEMENT_END = re.compile(r"[;{}?:]|&&|\|\||(?<=\)) (?=\w+ \S?= )")  # or that of a test
_EXACT_DIVISOR = re.compile(rf" / (?=(?:{'|'.join(str(2**n) for n in range(16))})(?![\w.]))")
_DOUBLING = re.compile(r" \*=? 2(?![\w.])|(?<= )2 \* ")
_NO_CALL = re.compile(r"sizeof|fabsf?|isnan|volatile|__asm__|__builtin_(?:expect|add_overflow)")
_NORMALIZES = re.compile(r"(?:float|double) (?:add|subtract|multiply|divide)|to \w+").fullmatch
_MOST_UNROLLED_OPERATORS = 20  # gcc's limit is 40 instructions
NAMED_NUMBER = re.compile(r"\b([A-Z_]+) = (\d+)")
SUBSCRIPT = re.compile(r"\[[^\[\]]*\]")
ROUNDINGS = re.compile(r"(?:floor|ceil|round|trunc|rint)f?")
_LINKED_ROUNDINGS = ("floorf", "ceilf", "nextafterf")


class Function(NamedTuple):
    is_inline: bool
    parameters: str
    body: str

    @property
    def is_empty(self) -> bool:
        return not re.search(r"\w", self.body)

    def given(self, arguments: Sequence[str]) -> Given:
        """The parameters for which a call passes a number."""
        passed = zip(re.findall(r"(\w+)[,)]", self.parameters), arguments, strict=False)
        return tuple((name, each) for name, each in passed if re.fullmatch(r"-?\d+", each))


def c_bytes(statements: str, definitions: str, cpu: Cpu, given: Given = ()) -> int:
    """The code of a function with these statements, and of all that it calls among `definitions`."""
    counts = constructs(statements, definitions, cpu, given)
    code = sum(counts[name] * cpu.instructions(size) for name, size in guesses.C_BYTES.items())
    return round(code + counts["table byte"])


def library_bytes(statements: str, definitions: str, cpu: Cpu) -> int:
    return round(sum(library_routines(statements, definitions, cpu, ()).values()))


def library_routines(statements: str, definitions: str, cpu: Cpu, given: Given) -> dict[str, float]:
    """The bytes of each routine that gcc calls for arithmetic that the core lacks, or for <math.h>."""
    counts = constructs(statements, definitions, cpu, given)
    needed = {name for name in guesses.LIBRARY_BYTES if counts[name]}
    if not cpu.has_fpv5 and any(counts[name] for name in _LINKED_ROUNDINGS):
        needed |= {"rounding"} if cpu.has_fpu else {"rounding", "float add", "float compare"}
    if cpu.isa is not Isa.THUMB1:  # these are one object there
        together = {"float subtract": "float add", "to float": "float add", "double subtract": "double add"}
        needed = {(together | {"to double": "double add"}).get(name, name) for name in needed}
    elif any(map(_NORMALIZES, needed)):
        needed.add("__builtin_clz")
    return {name: cpu.instructions(guesses.LIBRARY_BYTES[name]) for name in sorted(needed)}


@lru_cache(maxsize=2)
def constructs(statements: str, definitions: str, cpu: Cpu, given: Given = ()) -> Counter[str]:
    """How often each thing that takes code occurs, once gcc has inlined helpers and merged like layers."""
    functions, reached = functions_in(definitions, cpu.isa is Isa.THUMB1), set[Function | str]()
    found: dict[str, Counter[str]] = {}

    def count(function: Function, given: Given, inlining: frozenset[str] = frozenset()) -> Counter[str]:
        own, calls = _own_constructs(function, given, cpu)
        counts = Counter(own)
        for name, arguments in calls:
            callee = functions.get(name)
            if callee and callee.is_inline and name not in inlining:
                counts += count(callee, callee.given(arguments), inlining | {name})
            elif not _LAYER.fullmatch(name):
                passed = len(arguments)
                counts.update(
                    {name: 1, "call": 1, "argument": passed, "stacked argument": max(passed - 4, 0)}
                )
            elif callee and not callee.is_empty:
                counts.update({"layer": 1, "tensor": sum(" + " in each or "_" in each for each in arguments)})
        times = Counter(name for name, _ in calls)
        for name, arguments in calls + [(name, []) for name in own]:  # the latter may be pointed at
            callee = functions.get(name)
            key = callee if callee and _LAYER.fullmatch(name) else name
            if callee and not callee.is_inline and key not in reached:
                reached.add(key)
                found[name] = count(callee, callee.given(arguments) if times[name] == 1 else ())
                found[name]["function"] = not callee.is_empty
        return counts

    found[""] = count(Function(False, "", live(statements, cpu.isa is Isa.THUMB1)), given)
    return sum(found.values(), Counter())


def live(source: str, is_thumb1: bool) -> str:
    """The source without what takes no code in a usual build."""
    source = _WITHOUT_FLOAT_UNIT.sub(r"\2", _FOR_THUMB1.sub(r"\1" if is_thumb1 else r"\2", source))
    source = SUBSCRIPT.sub(lambda subscript: subscript[0].replace("(int64_t)", ""), source)
    return _NO_CODE.sub("", source)


@lru_cache(maxsize=64)
def functions_in(definitions: str, is_thumb1: bool) -> dict[str, Function]:
    found = _FUNCTION.findall(live(definitions, is_thumb1))
    return {name: Function("inline" in kind.lower(), *parts) for kind, name, *parts in found}


@lru_cache(maxsize=1024)
def _own_constructs(
    function: Function, given: Given, cpu: Cpu
) -> tuple[Counter[str], list[tuple[str, list[str]]]]:
    """The counts of a function without its callees, and the name and the arguments of each call."""
    tables, body = _TABLE.findall(function.body), _TABLE.sub("", function.body)
    body = _UNROLLED.sub(_unrolled, _FILL.sub("memset(to, value, size);", folded(body, dict(given))))
    called = re.findall(r"\b(\w+)\((?=([^;]*))", body)
    calls = [
        (name, _arguments(rest))
        for name, rest in called
        if not _NO_CALL.fullmatch(name) and not (cpu.has_fpv5 and ROUNDINGS.fullmatch(name))
    ]
    counts = Counter(re.findall(r"\w+_\d+\b", body))  # the model's constants, routines and layers
    for name, pattern in _PHRASES.items():
        body, counts[name] = re.subn(pattern, "", body)
    halves = 2 if "uint64_t *" in function.parameters else 1  # each of which takes the code
    body = re.sub(r"\b[A-Z_]{3,}\b", "4", body) * halves
    counts.update({name: len(re.findall(pattern, body)) for name, pattern in _CONSTRUCTS.items()})
    counts.update({name: len(set(re.findall(pattern, body))) for name, pattern in _CONSTANTS.items()})
    for kind, items in tables:
        bits = re.search(r"\d+", kind)
        size = int(bits[0]) // 8 if bits else 8 if kind == "double" else 4
        counts["table byte"] += (items.count(",") + 1) * size
    is_soft = {"float": not cpu.has_fpu, "double": not cpu.has_doubles}
    for real, name in arithmetic(f"{function.parameters};{body}", body, cpu):
        if not real or is_soft[real]:
            counts[name] += 1
        if real:
            counts[f"soft {real}" if is_soft[real] else "real"] += 1
            counts["product"] -= name.endswith("multiply") and counts["product"] > 0
    counts["loop around the library"] = counts["loop"] * bool(counts["soft float"])  # it keeps few registers
    return counts, calls


def _arguments(text: str) -> list[str]:
    """The arguments of a call, from the text that follows its opening bracket."""
    arguments, depth = [""], 0
    for piece in re.split(r"([(),])", text):
        depth += (piece == "(") - (piece == ")")
        if depth < 0:
            break
        if piece == "," and not depth:
            arguments.append("")
        else:
            arguments[-1] += piece
    return [each.strip() for each in arguments]


def _unrolled(loop: re.Match[str]) -> str:
    """gcc also writes out each turn that may be left over. It leaves a long body of a known count alone."""
    times, header, body = max(int(loop[2]), 1), loop[3], _UNROLLED.sub(_unrolled, loop[5])
    if not (count := re.search(r"< (\d+)$", loop[4])):
        return header + body * (2 * times - 1)
    is_long = len(re.findall(_CONSTRUCTS["operator"], body)) > _MOST_UNROLLED_OPERATORS or "multiply(" in body
    if int(count[1]) > times and is_long:
        return header + body
    loops, left = divmod(int(count[1]), times)
    return header * (loops > 1) + body * (times * (loops > 0) + left)


def arithmetic(declarations: str, body: str, cpu: Cpu) -> Iterator[tuple[str, str]]:
    """The type and the library routine of each operation on reals. Those on integers have no type.

    A statement computes in the widest type that it mentions outside its subscripts. `declarations` is the
    whole function that `body` is a part of.
    """
    mentions = {real: _mention_of(real, declarations) for real in ("double", "float")}
    for statement in _STATEMENT_END.split(SUBSCRIPT.sub("[]", body)):
        real = next((real for real, mention in mentions.items() if mention.search(statement)), None)
        if not real:
            yield from (("", name) for name in _integer_routines(statement, cpu.isa is Isa.THUMB1))
            continue
        statement = _EXACT_DIVISOR.sub(" * ", _DOUBLING.sub(" + ", statement))  # as gcc computes them
        for name, pattern in _REAL_OPERATORS.items():
            yield from [(real, f"{real} {name}")] * len(re.findall(pattern, statement))
        if f"({real})" in statement:
            yield real, f"to {real}"
        if real == "double" and "(float)" in statement:
            yield real, "double to float"


@lru_cache(maxsize=64)  # it is asked for each line of a function
def _mention_of(real: str, text: str) -> re.Pattern[str]:
    """Matches a literal, a variable, an element or a cast of the type `real`."""
    kind = r"(?:float|\w+_f32)" if real == "float" else real
    declarators = [each for listed in re.findall(rf"\b{kind} ([^;]*)", text) for each in _declarators(listed)]
    values = [rf"\b{name}\[|(?<!\w )\*{name}\b" if stars else rf"\b{name}\b" for stars, name in declarators]
    literal = r"\d\.\d*(?:e[-+]?\d+)?" + ("f" if real == "float" else r"(?![\w.])")
    return re.compile("|".join([literal, rf"\({real}\)", *values]))


def _declarators(listed: str) -> list[tuple[str, str]]:
    """The star and the name of each variable in a declaration's list."""
    return re.findall(r"(?:^|, )(\*?)(?:const )?([a-z]\w*)(?= =|[,)\[]|$)", re.sub(r"\([^()]*\)", "", listed))


def _integer_routines(statement: str, is_thumb1: bool) -> Iterator[str]:
    divisors = re.findall(r" [/%]=? (\w+|\()", statement)
    numbers = (each.rstrip("uUlL") for each in divisors)
    divides = any(not each.isdecimal() or int(each).bit_count() > 1 for each in numbers)
    if "int64_t" in statement:
        yield from ["wide divide"] * divides + ["wide multiply"] * (is_thumb1 and " * " in statement)
    elif divides and is_thumb1:
        yield "unsigned divide" if "uint32_t" in statement else "divide"
