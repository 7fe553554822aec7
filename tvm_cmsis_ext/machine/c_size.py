"""The flash that gcc -O2 makes of some C, with what it needs of libgcc and newlib, from its text alone."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu, Isa

_FOR_THUMB1 = re.compile(r"(?s)#if defined\(__thumb__\) && !defined\(__thumb2__\)(.*?)#else(.*?)#endif")
# Comments, attributes, directives, unused names, hooks, tables of steps, and casts of pointers and numbers.
_NO_CODE = re.compile(
    r"(?sm)/\*.*?\*/|__attribute__\(\(.*?\)\)(?!\))|^[ \t]*#(?!pragma GCC unroll)[^\n]*|\(void\)\w+"
    r"|^[ \t]*[A-Z]\w+_LAYER_\w+\([^\n]*|static const struct step.*?\n    \};|\((?:const )?\w+ \*\)"
    r"|\(int64_t\)(?=\d)"
)
_WITHOUT_FLOAT_UNIT = re.compile(r"(?sm)^( *)if \(HAS_FLOAT_UNIT\) \{(.*?)^\1\} else \{.*?^\1\}")
_FUNCTION = re.compile(r"(?sm)^(\w[^\n(;]*?)\b(\w+)(\([^;{}]*\))\s*\{([^\n]*\}$|.*?^\})")
_TABLE = re.compile(r"static const (\w+) \w+\[\w*\] = \{([^;]*)\};")
# Its indent, its count, the loop's header, the condition in that, and the body.
_UNROLLED = re.compile(r"(?sm)^( *)#pragma GCC unroll (\d+)\n *(for \(.*?;(.*?);.*?\)) (\{.*?^\1\}|.*?;)")
_ROW_RANGE = re.compile(r"const int [^;]*\bfirst_row\b[^;]*;|\(first \* [^;]*")
_CONSTRUCTS = {
    "loop": r"\bwhile\b|\bfor\b(?! \(int \w+ = 0; \w+ < 1;)",
    "inner loop": r"(?m)^ {8,}(?:for|while) ",  # of which gcc keeps more in the frame
    "branch": r"\bif\b|&&|\|\||\bwhile\b",
    "choice": r"\?",
    "product": r" \*=? [a-z(]",  # of two variables
    "wide product": r"int64_t\)[^;]* \* ",
    "constant": r"\b\d{3}\b",
    "access": r"\[|->",
    "operator": r" (?:[-+*/%&|^<>]|<<|>>)=? (?![01]\b)",
    "large constant": r"\b\d{4,}|\b0x",
    "wide cast": r"\(u?int64_t\)",
}
_REAL_OPERATORS = {
    "add": r" \+=? ",
    "subtract": r" -=? ",
    "multiply": r" \*=? ",
    "divide": r" /=? ",
    "compare": r" (?:[<>]=?|[=!]=) |\bisnan\b|\(bool\)",
    "to integer": r"\(u?int(?:\d+_t)?\)",
}
_EXACT_DIVISOR = re.compile(rf" / (?=(?:{'|'.join(str(2**n) for n in range(16))})(?![\w.]))")
_DOUBLING = re.compile(r" \*=? 2(?![\w.])|(?<= )2 \* ")
_NOT_CALLS = ("sizeof", "fabsf", "fabs", "isnan")
_INLINED_CONSTANTS = {"step", "radix"}  # parameters of helpers
NAMED_NUMBER = re.compile(r"\b([A-Z_]+) = (\d+)")
SUBSCRIPT = re.compile(r"\[[^\[\]]*\]")
_ROUNDINGS = ("floorf", "ceilf", "nextafterf")


class Function(NamedTuple):
    is_inline: bool
    parameters: str
    body: str


def c_bytes(statements: str, definitions: str, cpu: Cpu) -> int:
    """The code of a function with these statements, and of all that it calls among `definitions`."""
    counts = constructs(statements, definitions, cpu)
    code = sum(counts[name] * cpu.instructions(size) for name, size in guesses.C_BYTES.items())
    return round(code + counts["table byte"])


def library_bytes(statements: str, definitions: str, cpu: Cpu) -> int:
    """The routines that gcc calls for arithmetic that the core lacks, and those of <math.h>."""
    counts = constructs(statements, definitions, cpu)
    needed = {name for name in guesses.LIBRARY_BYTES if counts[name]}
    if not cpu.has_fpv5 and any(counts[name] for name in _ROUNDINGS):
        needed |= {"rounding"} if cpu.has_fpu else {"rounding", "float add", "float compare"}
    needed -= {"roundf"} if cpu.has_fpv5 else set()
    if cpu.isa is not Isa.THUMB1:  # these are one object there
        together = {"float subtract": "float add", "to float": "float add", "double subtract": "double add"}
        needed = {(together | {"to double": "double add"}).get(name, name) for name in needed}
    return round(sum(cpu.instructions(guesses.LIBRARY_BYTES[name]) for name in needed))


@lru_cache(maxsize=2)
def constructs(statements: str, definitions: str, cpu: Cpu) -> Counter[str]:
    """How often each thing that takes code occurs, once helpers are inlined."""
    functions, reached = functions_in(definitions, cpu.isa is Isa.THUMB1), set[str]()

    def count(function: Function, inlining: frozenset[str] = frozenset()) -> Counter[str]:
        counts = Counter(own := _own_constructs(function, cpu))
        calls = re.findall(r"\b(\w+)\((?=([^;]*))", function.body)
        for name, arguments in calls:
            if name in functions and functions[name].is_inline and name not in inlining:
                counts += count(functions[name], inlining | {name})
            elif name not in _NOT_CALLS:
                counts.update({name: 1, "call": 1, "argument": arguments.count(",") + 1})
        for name, arguments in (*calls, *((name, "") for name in own)):  # the latter may be pointed at
            if (callee := functions.get(name)) and not callee.is_inline and name not in reached:
                reached.add(name)
                if re.search(r", 0, \d+\)+$", arguments):  # a layer's one call, so its rows are constants
                    callee = callee._replace(body=_ROW_RANGE.sub("", callee.body))
                counts += count(callee)
        return counts

    return count(Function(False, "", live(statements, cpu.isa is Isa.THUMB1)))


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
def _own_constructs(function: Function, cpu: Cpu) -> Counter[str]:
    tables, body = _TABLE.findall(function.body), _TABLE.sub("", function.body)
    mentioned = re.findall(r"\w+_\d+\b", body)  # the model's constants, routines and layers
    named = dict(NAMED_NUMBER.findall(body))
    body = re.sub(r"\b[A-Z_]{3,}\b", lambda name: named.get(name[0], "4"), re.sub(r"enum \{.*?\}", "", body))
    body = _UNROLLED.sub(_unrolled, body) * (2 if "int64_t *" in function.parameters else 1)
    counts = Counter({name: len(re.findall(pattern, body)) for name, pattern in _CONSTRUCTS.items()})
    for kind, items in tables:
        bits = re.search(r"\d+", kind)
        size = int(bits[0]) // 8 if bits else 8 if kind == "double" else 4
        counts["table byte"] += (items.count(",") + 1) * size
    counts.update(mentioned)
    is_soft = {"float": not cpu.has_fpu, "double": not cpu.has_doubles}
    for real, name in arithmetic(function.parameters, body, cpu):
        if not real or is_soft[real]:
            counts[name] += 1
        if name.partition(" ")[2] in _REAL_OPERATORS and real:
            counts[f"soft {real}" if is_soft[real] else "real"] += 1
            counts["product"] -= name.endswith("multiply") and counts["product"] > 0
    counts["loop around the library"] = counts["loop"] * bool(counts["soft float"])  # it keeps few registers
    return counts


def _unrolled(loop: re.Match[str]) -> str:
    """With a count that is not known, gcc also writes out each turn that may be left over."""
    _, times, header, condition, body = loop.groups()
    if not (count := re.search(r" (\d+)$", condition)):
        return header + body * int(times) * 2
    return header * (int(count[1]) > int(times)) + body * min(int(times), int(count[1]))


def arithmetic(declarations: str, body: str, cpu: Cpu) -> Iterator[tuple[str, str]]:
    """The type and the library routine of each operation on reals. Those on integers have no type.

    A statement computes in the widest type that it mentions outside its subscripts.
    """
    mentions = {real: _mention_of(real, f"{declarations};{body}") for real in ("double", "float")}
    for statement in re.split(r"[;{}?:]", SUBSCRIPT.sub("[]", body)):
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
    elif divides and is_thumb1 and _INLINED_CONSTANTS.isdisjoint(divisors):
        yield "unsigned divide" if "uint32_t" in statement else "divide"
