"""What every output format has: what it cannot carry, and its files."""

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.writers.folder import Files
from tvm_cmsis_ext.codegen.writers.signature import signed
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.targets.toolchain import Toolchain

FIRST_VERSION = "1.0.0"


@dataclass(frozen=True)
class Package:
    """The folder of sources. Each other format is a subclass."""

    format: ClassVar[str] = "folder"
    is_built: ClassVar[bool] = False  # it holds machine code, so it takes a toolchain
    has_version: ClassVar[bool] = False
    has_self_test: ClassVar[bool] = False  # even if none is asked for
    refusals: ClassVar[Mapping[str, str]] = {}  # why it cannot carry an option, by the option's spelling

    cpu: Cpu
    options: Set[str] = frozenset()  # those in use that some format cannot carry
    toolchain: Toolchain = Toolchain()  # noqa: RUF009
    version: str = FIRST_VERSION

    def __post_init__(self) -> None:
        """Refuses what the format cannot carry, before any work is done."""
        for option in sorted(self.options & self.refusals.keys()):
            raise Error(f"--format {self.format} does not go with {option}: {self.refusals[option]}")
        if self.cpu.isa is Isa.HOST and type(self) is not Package:
            raise Error(f"--format {self.format} is for a board: choose a Cortex-M with --cpu or --part")
        if self.toolchain != Toolchain() and not self.is_built:
            raise Error(f"--format {self.format} builds nothing, so it takes no compiler, flags or float ABI")
        if self.version != FIRST_VERSION and not self.has_version:
            raise Error(f"--format {self.format} has no version: only arduino and cmsis-pack have one")
        if not re.fullmatch(r"(0|[1-9][0-9]*)(\.(0|[1-9][0-9]*)){2}", self.version):
            raise Error(f"a package's version is three numbers, such as 1.2.0, not {self.version!r}")

    def files(self, program: Program) -> Files | None:
        """What to write in place of the program's own files, if anything."""
        return None

    def filled(self, path: str, template: str, **values: Any) -> dict[str, str]:
        """The signed file at `path`, from a template of this package."""
        text = render(f"{template}.j2", "packages", **vars(self), **values)
        return {path: signed(path, text)}


def code_of(program: Program, folder: str = "") -> dict[str, str]:
    """The header and the sources, without the files for CMake and Zephyr."""
    return {folder + name: program.files[name] for name in (f"{program.name}.h", *program.sources)}
