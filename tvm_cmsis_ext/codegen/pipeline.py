"""Orders Helium instructions so that they overlap.

A vector instruction issues in one cycle and then holds one of three pipes (memory, multiply, integer)
for a second. Neighbours in different pipes overlap; neighbours in the same pipe stall. Generators
write a block in its natural order, and `overlapped` interleaves it.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from tvm_cmsis_ext.codegen.assembly import Address, Instruction, Lane, Register, Routine
from tvm_cmsis_ext.targets.cycles import MULTIPLY_PIPE

_MEMORY = re.compile(r"v?(ldr|str|ld[24]|st[24])")
_STORE = re.compile(r"v?st")
_TWO_RESULTS = re.compile(r"ldrd|[su]m(ul|la)l\b|vr?mlal?ldav|vaddlv|[al]s[lr]l|sqshll")
_UNMOVABLE = re.compile(
    r"vctp|vcmp|cm[pn]|tst|b..$|b$|cb|[dw]ls|le|(add|sub|mov|and|[al]s[lr])s|[as][db]c|ldm|stm"
)
_PREDICATES = re.compile(r"(?:vps?|i)(t[te]*)")  # as many instructions as it has letters
_WINDOW = 14  # how far ahead to look for an instruction that can issue


@dataclass(eq=False)
class _Node:
    instruction: Instruction
    pipe: str  # empty for scalar arithmetic
    is_vector: bool
    after: set["_Node"] = field(default_factory=set)
    height: int = 1  # the longest chain of instructions that wait for this one


@cache
def _pipe(mnemonic: str) -> str:
    if _MEMORY.match(mnemonic):
        return "memory"
    if MULTIPLY_PIPE.match(mnemonic):
        return "multiply"
    return "integer" if mnemonic.startswith("v") else ""


def _result_count(mnemonic: str) -> int:
    """How many of an instruction's leading operands it writes."""
    if _STORE.match(mnemonic):
        return 0
    return 2 if _TWO_RESULTS.match(mnemonic) else 1


def _effects(instruction: Instruction) -> tuple[list[str], list[str]]:
    """The machine registers that an instruction reads, and those that it may change."""
    results = _result_count(instruction.mnemonic)
    read: list[str] = []
    changed: list[str] = []
    for position, operand in enumerate(instruction.operands):
        role = changed if position < results else read
        if isinstance(operand, Address):
            (changed if operand.moves else read).append(operand.base.machine)
            if isinstance(operand.offset, Register):
                read.append(operand.offset.machine)
            if operand.base.machine == "sp":
                (read if results else changed).append("frame")
        elif isinstance(operand, Lane):
            role.append(operand.vector.machine)
        elif isinstance(operand, Register):
            role.append(operand.machine)
        elif isinstance(operand, list | tuple):
            role.extend(register.machine for register in operand)
    return read, changed


def _dependency_graph(block: Sequence[Instruction]) -> list[_Node]:
    nodes = [_Node(each, _pipe(each.mnemonic), each.mnemonic[0] == "v") for each in block]
    writer: dict[str, _Node] = {}
    readers: dict[str, list[_Node]] = defaultdict(list)
    for node in nodes:
        read, changed = _effects(node.instruction)
        node.after.update(writer[register] for register in read + changed if register in writer)
        for register in changed:
            node.after.update(readers.pop(register, ()))
            writer[register] = node
        for register in set(read) - set(changed):
            readers[register].append(node)
    for node in reversed(nodes):
        for earlier in node.after:
            earlier.height = max(earlier.height, node.height + 1)
    return nodes


def _issue(nodes: list[_Node], by_height: bool, previous_pipe: str) -> tuple[int, list[_Node]]:
    """List scheduling: returns the stalls, counting one where a loop would wrap around, and the order."""
    waiting, done, order, stalls = list(nodes), set[_Node](), [], 0
    busy = previous_pipe
    while waiting:
        ready = [node for node in waiting[:_WINDOW] if node.after <= done]
        free = [node for node in ready if not busy or node.pipe != busy]
        stalls += not free
        # The multiplier is the scarcest pipe, and scalar work is best kept to fill gaps.
        node = max(free or ready, key=lambda n: (n.pipe == "multiply", n.height if by_height else 0))
        waiting.remove(node)
        done.add(node)
        order.append(node)
        busy = node.pipe if node.is_vector else ""
    return stalls + bool(busy and busy == order[0].pipe), order


def schedule(block: Sequence[Instruction]) -> list[Instruction]:
    """Reorders straight-line code that sets no flags or predicates.

    Only registers and the stack frame order it: any other store must not feed a load of the block, nor
    overwrite what a load reads unless the stored value depends on that load.
    """
    if not block:
        return []
    nodes = _dependency_graph(block)
    best = _issue(nodes, False, "")
    for by_height, previous_pipe in ((True, ""), (True, "multiply"), (False, "memory")):
        if best[0]:
            best = min(best, _issue(nodes, by_height, previous_pipe), key=lambda attempt: attempt[0])
    return [node.instruction for node in best[1]]


@contextmanager
def overlapped(code: Routine) -> Iterator[None]:
    """Schedules what is emitted inside it. Nothing crosses a label, a branch, a comparison or a predicate."""
    start = len(code.lines)
    yield
    emitted, code.lines[start:] = code.lines[start:], []
    block: list[Instruction] = []
    predicated = 0
    for line in emitted:
        if isinstance(line, str) and not line.endswith(":"):
            code.lines.append(line)  # a comment goes ahead of its block
            continue
        if isinstance(line, Instruction):
            if predicate := _PREDICATES.match(line.mnemonic):
                predicated = 1 + len(predicate[1])
            if not predicated and not _UNMOVABLE.match(line.mnemonic):
                block.append(line)
                continue
        code.lines += [*schedule(block), line]
        block, predicated = [], max(predicated - 1, 0)
    code.lines += schedule(block)
