"""What is left of some C once gcc has worked out its constants. It is for pricing, and need not compile."""

import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache

_NUMBER = r"-?\d+(?![\w.])"
_FOLDS: dict[str, Callable[..., int]] = {
    "*": operator.mul,
    "/": lambda left, right: left // (right or 1),
    "+": operator.add,
    "-": operator.sub,
    "<": operator.lt,
    ">": operator.gt,
    "&": operator.and_,
    "&&": lambda left, right: bool(left and right),
    "minimum": min,
    "maximum": max,
    "clamp": lambda *values: sorted(values)[len(values) // 2],
}
# Two numbers, where neither belongs to an operator that binds more tightly.
_OPERATIONS = [
    re.compile(
        rf"(?<![\w.])(?<![{before}] )({_NUMBER}) ({sign}) ({_NUMBER})" + f"(?! [{after}])" * bool(after)
    )
    for before, sign, after in [
        ("/%", "[*/]", ""),
        ("-*/%", "[-+]", "*/%"),
        ("-+*/%", "[<>&]", "-+*/%"),
        ("-+*/%<>", "&&", "-+*/%<>="),
    ]
]
_CALL = re.compile(rf"(\w*)(?<!\bif )\(({_NUMBER}(?:, {_NUMBER})*)\)")
_NO_EFFECT = re.compile(r" [*/] 1(?![\w.])| [-+] 0(?![\w.]| [*/])|(?<![\w.])0 \* \w+")
_NAME = re.compile(r"(?<![\w.>])[a-zA-Z_][\w.]*(?![\w.(]| = )")
_DEFINITION = re.compile(rf"\b(\w+) = (?:({_NUMBER})(?=[,;]| \}}))?")
_CHANGE = re.compile(  # of a variable, after its definition
    r"(?m)\b(\w+)(?:\+\+|--| (?:[-+*/%&|^]|<<|>>)= )|(?:\+\+|--|[ (]&)(\w+)|(?:^ *|[;()] ?|else )(\w+) = "
)
# The positions of a band that are not padding, as weighted/span.c.j2 finds them.
_SPAN = re.compile(rf"span (\w+) = inside\(({_NUMBER}), (\d+), (\d+), (\d+)\)")
_COUNTED_LOOP = re.compile(
    rf"for \(\w+ (\w+) = ({_NUMBER})(?:, \w+ = \d+)?; \1 < (\d+);(?: \1 \+= (\d+))?[^)\n]*\)"
)


def folded(body: str, given: Mapping[str, str]) -> str:
    """`body` without its constant variables, its loops of one turn, and the branches that are never taken."""
    changing = {name for each in _CHANGE.findall(body) for name in each}
    known = {name: value for name, value in given.items() if name not in changing}
    lines, dead_indent = [], None
    for line in body.splitlines():
        indent = len(line) - len(line.lstrip())
        if dead_indent is not None and indent > dead_indent:
            continue
        line = _with_known(line, known, changing)
        dead_indent = indent if (is_dead := line.lstrip().startswith("if (0)")) else None
        lines.append(line[:indent] + "{" * line.endswith("{") if is_dead else line.replace("if (1)", ""))
    return "\n".join(lines)


def _with_known(line: str, known: dict[str, str], changing: set[str]) -> str:
    """Folds one line, and notes the constants that it defines."""
    defined, before = [name for name, _ in _DEFINITION.findall(line)], None
    for name in (*defined, *(f"{name}.{field}" for name in defined for field in ("first", "count"))):
        known.pop(name, None)
    while (line, len(known)) != before:
        before = line, len(known)
        line = _worked_out(_NAME.sub(lambda name: known.get(name[0], name[0]), line))
        known.update(each for each in _DEFINITION.findall(line) if each[1] and each[0] not in changing)
    if span := _SPAN.search(line):
        start, step, count, length = map(int, span.groups()[1:])
        inside = [each for each in range(count) if 0 <= start + each * step < length]
        known[f"{span[1]}.first"], known[f"{span[1]}.count"] = str(min(inside, default=0)), str(len(inside))
        return ""
    if (loop := _COUNTED_LOOP.search(line)) and int(loop[3]) - int(loop[2]) <= int(loop[4] or 1):
        known[loop[1]] = loop[2]
        return _with_known(line.replace(loop[0], ""), known, changing)
    return _DEFINITION.sub(lambda each: "" if each[1] in known else each[0], line)


@lru_cache(maxsize=4096)  # kernels share most of their lines
def _worked_out(line: str) -> str:
    for operation in _OPERATIONS:
        line = operation.sub(lambda m: str(int(_FOLDS[m[2]](int(m[1]), int(m[3])))), line)
    return _NO_EFFECT.sub(lambda m: "0" * m[0].startswith("0"), _CALL.sub(_called, line))


def _called(call: re.Match[str]) -> str:
    name, values = call[1], call[2].split(", ")
    if name in _FOLDS and len(values) > 1:
        return str(_FOLDS[name](*map(int, values)))
    return call[0] if name or len(values) > 1 else call[2]
