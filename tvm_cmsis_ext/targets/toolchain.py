"""How generated code is compiled and linked."""

import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tvm_cmsis_ext.errors import TargetError
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.targets.process import missing, start

ARM_GCC = "arm-none-eabi-gcc"
SANITIZERS = ("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


@dataclass(frozen=True)
class Toolchain:
    compiler: str = "gcc"  # the target's usual gcc, or the command of a clang or of another gcc
    optimization: str = "2"  # what follows -O
    float_abi: str | None = None  # by default hard, if the core has an FPU
    flags: tuple[str, ...] = ()  # for the model's sources only
    includes: tuple[Path, ...] = ()
    libraries: tuple[Path, ...] = ()
    sanitize: bool = False  # AddressSanitizer and UBSan, on the host

    def __post_init__(self) -> None:
        for folder in self.includes:
            if not Path(folder).is_dir():
                raise TargetError(f"the include folder {folder} does not exist")
        for library in self.libraries:
            if not Path(library).is_file():
                raise TargetError(f"the library {library} does not exist")

    def compile_command(self, cpu: Cpu) -> list[str]:
        """Compiles the model's sources."""
        if cpu.isa is Isa.HOST or not self._is_clang:
            command = self.link_command(cpu)
        else:
            target = ["--target=arm-none-eabi", f"-isystem{_newlib_headers()}", "-fshort-enums"]
            command = [self._command(ARM_GCC), *target, *self.machine_flags(cpu)]
        sections = ["-ffunction-sections", "-fdata-sections"]
        return [*command, f"-O{self.optimization}", *sections, *self.include_flags, *self.flags]

    def link_command(self, cpu: Cpu) -> list[str]:
        """Compiles the harness, and links. For Arm that is always gcc, which brings the C library."""
        if cpu.isa is not Isa.HOST:
            _newlib_headers()
            return [ARM_GCC if self._is_clang else self._command(ARM_GCC), *self.machine_flags(cpu)]
        return [self._command("cc"), *(SANITIZERS if self.sanitize else ())]

    @property
    def include_flags(self) -> list[str]:
        return [f"-I{Path(folder).resolve()}" for folder in self.includes]

    @property
    def library_flags(self) -> list[str]:
        return [*(str(Path(library).resolve()) for library in self.libraries), "-lm"]

    @property
    def _is_clang(self) -> bool:
        return "clang" in Path(self.compiler).name

    def _command(self, usual_gcc: str) -> str:
        if self.compiler == "gcc":
            return usual_gcc
        return os.path.abspath(self.compiler) if os.sep in self.compiler else self.compiler

    def machine_flags(self, cpu: Cpu) -> list[str]:
        # The M52 and M85 have the instructions of an M55, and gcc 12 knows neither name.
        name = re.sub("cortex-m(52|85)", "cortex-m55", cpu.name)
        float_abi = self.float_abi or ("hard" if cpu.has_fpu else "soft")
        if float_abi == "soft" and cpu.isa is Isa.HELIUM:
            float_abi = "softfp"  # the same calling convention; plain soft switches Helium off
        return [f"-mcpu={name}", "-mthumb", f"-mfloat-abi={float_abi}"]


@cache
def _newlib_headers() -> str:
    """Where gcc's C library keeps its headers. Debian packages it apart from the compiler."""
    done = start(ARM_GCC, "-E", "-include", "newlib.h", "-xc", "-")
    if not (header := re.search(r'"(.*)/newlib\.h"', done.stdout)):
        raise missing(f"{ARM_GCC}'s C library")
    return header[1]
