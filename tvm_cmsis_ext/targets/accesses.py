"""Shows, on QEMU, that a model touches nothing but its arena, its constants and the live stack."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

import numpy as np

from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.errors import TargetError
from tvm_cmsis_ext.targets import elf
from tvm_cmsis_ext.targets.executable import CONSTANT_SPACING, Executable, braced, built
from tvm_cmsis_ext.targets.plugins import build_plugin
from tvm_cmsis_ext.targets.runner import Execution, run_samples
from tvm_cmsis_ext.targets.toolchain import Toolchain

# By mnemonic; the first match counts. Helium needs the alignment of one element in memory.
_ALIGNMENTS = {
    r"v(ldr|str)h[te]?\.|v(ldr|str|ld[24].|st[24].)\.16|(ldrex|strex|lda|stl|ldaex|stlex)h(?!i)": 2,
    r"v(ldr|str)(?!b)|v(ld|st)[24].\.32|v?(ldm|stm)|(ldr|str)d|(ldrex|strex|lda|stl)(?!b|exb)": 4,
}


def execute_watched(
    program: Program, inputs: Sequence[np.ndarray], toolchain: Toolchain | None = None
) -> Execution:
    """Runs a program as `execute` does, and raises `TargetError` for a read or write of even one byte outside
    its memory, and for one whose alignment would fault on silicon."""
    with built(program, toolchain, spaces_constants=True) as executable:
        code = sorted(elf.disassemble(executable.path).values())
        settings = {
            "BANKS": braced((bank.start, bank.stop) for bank in executable.bank_addresses),
            "STACK": braced(map(executable.address, ("stack_bottom", "stack_top"))),
            "READABLE": braced(_readable(executable)),
            "STACK_MOVES": braced(_stack_moves(code)),
            "ALIGNMENTS": braced(_alignments(code)),
        }
        execution = run_samples(executable, inputs, build_plugin(executable, "accesses", settings))
        if (report := executable.folder / "stray.txt").exists():
            instruction, address, size, writes, alignment = map(int, report.read_text().split())
            misaligned = f", which that instruction needs aligned to {alignment}" if alignment else ""
            raise TargetError(
                f"{elf.function_at(executable.path, instruction)} {'writes' if writes else 'reads'} "
                f"{size} bytes {_describe(executable, address, bool(alignment))}{misaligned}"
            )
        return execution


def _readable(executable: Executable) -> Iterator[tuple[int, int]]:
    """The flash that a run may read: all but the gap that the linker left after each constant."""
    start = executable.address("code_start")
    constants = [s for s in executable.symbols if s.kind == "r" and s.size and s.address >= start]
    for constant, following in zip_longest(constants, constants[1:]):
        end = constant.address + constant.size
        if following is None or following.address % CONSTANT_SPACING == 0:  # else they share a section
            yield start, end
            start = end + -end % CONSTANT_SPACING
    yield start, max(start, executable.address("data_load"))


def _alignments(code: Iterable[elf.Disassembled]) -> Iterator[tuple[int, int]]:
    """The instructions that fault on a misaligned address whatever the CPU's settings, and what they need."""
    for address, _, name, _ in code:
        for pattern, alignment in _ALIGNMENTS.items():
            if re.match(pattern, name):
                yield address, alignment
                break


def _stack_moves(code: Iterable[elf.Disassembled]) -> Iterator[tuple[int, str, int]]:
    """The instructions that move sp, as harness/accesses.c takes them."""
    for address, _, name, operands in code:
        if re.match(r"v?push", name) or re.search(r"\[sp, #-\d+\]!", operands):
            yield address, "PUSH", 0
        elif re.match(r"v?pop", name) or "[sp], #" in operands:
            yield address, "POP", 0
        elif operands.startswith("sp!"):
            yield address, "PUSH" if "stm" in name else "POP", 0
        elif step := re.fullmatch(r"(add|sub)\.?w? sp, (?:sp, )?#(\d+)", f"{name} {operands}"):
            yield address, "ADD", int(step[2]) if step[1] == "add" else -int(step[2])
        elif operands.startswith("sp,") and name.startswith(("add", "sub", "mov")):
            yield address, "UNKNOWN", 0


def _describe(executable: Executable, address: int, is_misaligned: bool) -> str:
    if executable.address("stack_bottom") <= address < executable.address("stack_top"):
        return "on the stack" if is_misaligned else "below the stack pointer"
    for symbol in executable.symbols:
        if symbol.kind == "r" and symbol.size and 0 <= address - symbol.address < symbol.size + 16:
            return f"at offset {address - symbol.address} of {symbol.name}, a constant of {symbol.size} bytes"
    bank = min(executable.bank_addresses, key=lambda bank: max(bank.start - address, address - bank.stop))
    return f"at offset {address - bank.start} of an arena of {len(bank)} bytes"
