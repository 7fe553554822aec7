"""The flash that a model takes once it is linked, against which a budget is checked."""

import shutil

from tvm_cmsis_ext.codegen.flash import ENTRY_POINTS
from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.targets import elf
from tvm_cmsis_ext.targets.executable import compile_model, scratch_folder
from tvm_cmsis_ext.targets.process import call
from tvm_cmsis_ext.targets.toolchain import ARM_GCC, Toolchain

_MARGIN = 0.25  # of the code: the estimate of the C has not been seen to fall this far short
_MEMORY_FUNCTIONS = 768  # bytes of newlib's memcpy, memmove and memset, which the estimate leaves out


def flash_bound(program: Program, budget: int) -> int:
    """At least what gcc -O2 links for the model alone, with all that it needs of libgcc and newlib.

    It is linked only if its estimate is near `budget`. Without the compiler, the estimate gets a margin.
    """
    if program.cpu.isa is Isa.HOST:
        return program.flash_bytes
    doubt = round(_MARGIN * (program.flash_bytes - program.constant_bytes)) + _MEMORY_FUNCTIONS
    if not shutil.which(ARM_GCC):
        return program.flash_bytes + doubt
    is_near = program.flash_bytes <= budget < program.flash_bytes + 4 * doubt
    return max(program.flash_bytes, linked_flash(program)) if is_near else program.flash_bytes


def linked_flash(program: Program) -> int:
    """Functions that the firmware defines are left undefined."""
    name, command = program.name, Toolchain().compile_command(program.cpu)
    kept = (f"-Wl,--undefined={name}_{function}" for function in ENTRY_POINTS)
    flags = "-nostartfiles", f"-Wl,--gc-sections,--entry={name}_run,--unresolved-symbols=ignore-all", *kept
    with scratch_folder() as folder:
        call(*command, *flags, *compile_model(program, Toolchain(), folder), "-lm", "-o", "a.elf", cwd=folder)
        return elf.footprint(folder / "a.elf").flash_bytes
