"""Which instructions may set the flags, to take a 16-bit encoding."""

from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.narrowing import narrowed


def test_only_low_registers_and_dead_flags_allow_it():
    code = Routine("case", Isa.DSP, (), "")
    low, other, high = code.registers(low="r0", other="r1", high="r8")
    code.add(low, other, 7)
    code.add(low, other, 8)
    code.asr(high, low, 3)
    code.cmp(low, other)
    code.lsl(other, other, 1)
    code.it("lt")
    code.movlt(low, other)
    code.mul(low, low, other)
    mnemonics = [line.mnemonic for line in narrowed(code.lines)]
    assert mnemonics == ["adds", "add", "asr", "cmp", "lsl", "it", "movlt", "muls"]
