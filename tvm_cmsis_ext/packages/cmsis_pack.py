"""A CMSIS-Pack of one component, for Keil, STM32CubeIDE and the CMSIS-Toolbox."""

import io
import zipfile

from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.codegen.writers.folder import Files
from tvm_cmsis_ext.machine.cpu import ISAS, Cpu, Isa
from tvm_cmsis_ext.packages.package import Package, code_of

_VENDOR = "tvm-cmsis"


class CmsisPack(Package):
    format = "cmsis-pack"
    has_version = True

    def files(self, program: Program) -> Files:
        """The pack to install, and beside it what it holds, which tools also take as a local pack."""
        pack = f"{_VENDOR}.{program.name}"
        files = code_of(program, "Source/") | self.filled(
            f"{pack}.pdsc", "pack.pdsc", program=program, vendor=_VENDOR, cores=_cores_that_run(program)
        )
        return {**files, f"{pack}.{self.version}.pack": _zipped(files)}


def _cores_that_run(program: Program) -> list[str]:
    """The cores that can have the model's instructions, as packs spell them."""
    cpu, richness = program.cpu, list(Isa).index

    def has_fpu(other: Cpu) -> bool:
        return other.has_fpv5 if cpu.has_fpv5 else other.has_fpu

    others = (Cpu.parse(core) for core, isa in ISAS.items() if richness(isa) >= richness(cpu.isa))
    cores = (other.core for other in others if has_fpu(other) or not program.needs_fpu)
    return [core.title().replace("0Plus", "0+") for core in cores]


def _zipped(files: dict[str, str]) -> bytes:
    """A zip file with no dates in it, so that the same model gives the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            archive.writestr(member, text, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
