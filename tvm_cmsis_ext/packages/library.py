"""A static library and its header, for linkers whose compilers cannot read the sources."""

from pathlib import Path

from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.codegen.writers.folder import Files
from tvm_cmsis_ext.codegen.writers.signature import signed
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.packages.package import Package
from tvm_cmsis_ext.targets.executable import compile_model, scratch_folder
from tvm_cmsis_ext.targets.process import call

# Linkers refuse or warn of objects that disagree on these sizes, and the model's interface has neither type.
_ANY_WCHAR_OR_ENUM = (
    '__asm__(".eabi_attribute Tag_ABI_PCS_wchar_t, 0; .eabi_attribute Tag_ABI_enum_size, 0");\n'
)


class StaticLibrary(Package):
    format = "library"
    is_built = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if "--kernels cmsis-nn" in self.options and not self.toolchain.includes:
            raise Error("a library that calls CMSIS-NN is built with its headers: give --include DIR")
        if self.toolchain.float_abi == "hard" and not self.cpu.has_fpu and self.cpu.isa is not Isa.HELIUM:
            raise Error(
                f"the hard float ABI needs an FPU, and {self.cpu.name} has none: give --float-abi soft"
            )

    def files(self, program: Program) -> Files:
        archive, header = f"lib{program.name}.a", f"{program.name}.h"
        with scratch_folder() as folder:
            objects = compile_model(program, self.toolchain, folder, _ANY_WCHAR_OR_ENUM)
            for path in objects:
                self._add_gnu_helpers(folder / path)
            call("arm-none-eabi-ar", "rcsD", archive, *objects, cwd=folder)
            library = (folder / archive).read_bytes()
        note = f"/* {archive} is built with {' '.join(self.toolchain.machine_flags(self.cpu))}. */\n"
        return {header: signed(header, note + program.files[header].partition("\n")[2]), archive: library}

    def _add_gnu_helpers(self, path: Path) -> None:
        """Gives an object its own copy of the helpers that only libgcc has, such as an M0's `__clzsi2`."""
        needed = call("arm-none-eabi-nm", "-uj", path).split()
        if helpers := [name for name in needed if name.startswith("__") and not name.startswith("__aeabi_")]:
            link = *self.toolchain.link_command(self.cpu), "-r", "-nostdlib"
            call(*link, *(f"-Wl,-u{name}" for name in helpers), "-lgcc", "-o", "helpers.o", cwd=path.parent)
            call(*link, path.name, "helpers.o", "-o", "whole.o", cwd=path.parent)
            call("arm-none-eabi-objcopy", "--strip-debug", "-wL__*", "whole.o", path.name, cwd=path.parent)
