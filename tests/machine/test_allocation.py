"""Code on virtual registers computes the same after it is scheduled and given few machine registers."""

import random

import pytest

from tvm_cmsis_ext.machine.allocation import Draft, Family, OutOfRegisters, emit_allocated
from tvm_cmsis_ext.machine.assembly import CORE_REGISTERS, Routine
from tvm_cmsis_ext.machine.core import CORES
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Register, at


def random_draft(draw):
    draft, values, pointer = Draft(Isa.DSP), [], Register("r0")
    for offset in range(60):
        kind, recent = draw.choice(("ldr", "add", "mla", "in place", "str")) if values else "ldr", values[-5:]
        if kind == "str":
            draft.emit("str", draw.choice(recent), at(pointer, 256 + offset))
        elif kind == "in place":
            draft.eor(target := draw.choice(recent), target, draw.choice(recent))
        else:
            sources = [at(pointer, offset)] if kind == "ldr" else draw.choices(recent, k=2 + (kind == "mla"))
            values.append(draft.virtual("value"))
            draft.emit(kind, values[-1], *sources)
    return draft


def stored_expressions(instructions):
    held, stored = {}, []
    for each in instructions:
        target, *sources = each.operands
        if each.mnemonic == "str":
            stored.append((*sources, held[target]))
        else:
            held[target] = hash((each.mnemonic, *(held.get(source, source) for source in sources)))
    return stored


@pytest.mark.parametrize("core", ["cortex-m4", "cortex-m7"])
@pytest.mark.parametrize("spare", [0, 3])
def test_every_store_keeps_its_value(core, spare):
    for seed in range(20):
        draft, code = random_draft(random.Random(seed)), Routine("test", Isa.DSP, (), "")
        machines = CORE_REGISTERS[1 : 1 + draft.pressure + spare]
        emit_allocated(code, draft.scheduled(len(machines), CORES[core]), machines)
        assert stored_expressions(code.lines) == stored_expressions(draft.instructions)
        assert {line.operands[0].machine for line in code.lines} <= set(machines)


def looping_draft():
    """A constant is last named halfway through a loop, and a copy is made of one value that dies there."""
    draft = Draft(Isa.DSP)
    constant, counter, value, copy, other = map(
        draft.virtual, ("constant", "counter", "value", "copy", "other")
    )
    draft.mov(constant, 3)
    draft.mov(counter, 9)
    with draft.countdown("turns", counter):
        draft.mov(value, constant)
        draft.mov(copy, value)
        draft.mov(other, 1)
        draft.add(total := draft.virtual("total", Family.EVEN), copy, other)
        draft.emit("str", total, at(Register("r0")))
    return draft


def test_a_value_keeps_its_register_to_the_end_of_a_loop_and_a_needless_move_goes():
    (draft := looping_draft()).allocate(["r1", "r2", "r3", "r4"], CORES["cortex-m4"])
    constant, _, value, other, total = (each.operands[0].machine for each in draft.instructions[:5])
    assert constant not in (value, other, total) and total in ("r2", "r4")
    with pytest.raises(OutOfRegisters):
        looping_draft().allocate(["r1", "r2", "r3"], CORES["cortex-m4"])
