"""One binary of code and weights that runs where it lies, and its loader. docs/packages.md specifies it."""

import re
import struct
import zlib
from collections.abc import Iterable
from enum import IntFlag

from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.codegen.writers.folder import Files
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import Tensor
from tvm_cmsis_ext.machine.cpu import ISAS, Cpu, Isa
from tvm_cmsis_ext.packages.package import Package
from tvm_cmsis_ext.packages.relocatable import linked
from tvm_cmsis_ext.planning import packing
from tvm_cmsis_ext.targets import elf
from tvm_cmsis_ext.targets.executable import scratch_folder

MAGIC, VERSION, ALIGNMENT, MOST_AXES = b"TVMC", 1, 32, 8
ENTRIES = ("init", "input", "output", "run", "self_test")
# Files store the codes of types and features, so these never change.
TYPES = {
    **{"int8": 0x11, "int16": 0x12, "int32": 0x14, "int64": 0x18},
    **{"uint8": 0x21, "uint16": 0x22, "uint32": 0x24, "uint64": 0x28},
    **{"float16": 0x32, "float32": 0x34, "float64": 0x38, "bool": 0x41},
}


class Feature(IntFlag):
    DIVIDE = 1  # with the rest that Armv8-M Baseline adds to an M0
    THUMB2 = 2
    DSP = 4
    ARMV8_1 = 8
    FPU = 16
    FPV5 = 32
    DOUBLE = 64
    HELIUM = 128
    FLOAT_HELIUM = 256


_START = struct.Struct("<4s3I")  # the magic, the version, the size, and the checksum of all that follows
_FACTS = struct.Struct(f"<7I{len(ENTRIES)}I")
_TENSOR = struct.Struct(f"<3Ifi3I{MOST_AXES}I")


class Loadable(Package):
    format = "loadable"
    is_built = True
    refusals = {  # noqa: RUF012
        "--input-rows": "the file cannot call a function of the firmware",
        "--cores 2": "the loader has no entry for a second core",
        "banks of RAM": "the loader gives a model one arena",
        "--kernels cmsis-nn": "CMSIS-NN is not built to run at any address",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.toolchain.float_abi:
            raise Error("a loadable model takes no float ABI: it suits firmware of any")

    def files(self, program: Program) -> Files:
        graph = program.graph
        tensors = b"".join(map(_record, (*graph.inputs, *graph.outputs)))
        header_bytes = _START.size + _FACTS.size + len(tensors)
        with scratch_folder() as folder:
            image = linked(program, self.toolchain, folder, header_bytes, ENTRIES)
            facts = _FACTS.pack(
                features_of(program.cpu, image.code),
                program.arena_bytes,
                program.state_bytes,
                program.stack_bytes,
                len(program.schedule),
                len(graph.inputs),
                len(graph.outputs),
                *image.entries,
            )
        rest = facts + tensors + image.data
        start = _START.pack(MAGIC, VERSION, _START.size + len(rest), zlib.crc32(rest))
        return {f"{program.name}.bin": start + rest, **self.loader()}

    def loader(self) -> dict[str, str]:
        """The loader's two files, which are the same for every model."""
        header = self.filled(
            "tvm_cmsis_loader.h",
            "loader.h",
            format_version=VERSION,
            alignment=ALIGNMENT,
            arena_alignment=packing.ALIGNMENT,
            most_axes=MOST_AXES,
            features=Feature,
            types=TYPES,
        )
        remainders = [zlib.crc32(bytes([16 * nibble])) ^ zlib.crc32(b"\0") for nibble in range(16)]
        magic = int.from_bytes(MAGIC, "little")
        return header | self.filled(
            "tvm_cmsis_loader.c", "loader.c", magic=magic, types=TYPES, remainders=remainders
        )


def _record(tensor: Tensor) -> bytes:
    rank = len(tensor.shape)
    if rank > MOST_AXES:
        raise Error(f"a loadable model's inputs and outputs have up to {MOST_AXES} axes, and one has {rank}")
    scale, zero_point = (tensor.scale, tensor.zero_point) if tensor.quantization else (0, 0)
    layout = 0 if not tensor.layout else 2 if tensor.layout.endswith("C") else 1
    facts = TYPES[tensor.dtype], tensor.size, tensor.nbytes, scale, zero_point, layout, 0, rank
    return _TENSOR.pack(*facts, *tensor.shape, *[0] * (MOST_AXES - rank))


def features_of(cpu: Cpu, code: Iterable[elf.Disassembled]) -> Feature:
    """What a core needs to run `code`: the instruction set of `cpu`, and what it uses of the FPU."""
    isa = list(Isa).index
    needs = {
        Feature.DIVIDE: cpu.isa is not Isa.THUMB1 or cpu.core == "cortex-m23",
        Feature.THUMB2: isa(cpu.isa) >= isa(Isa.THUMB2),
        Feature.DSP: isa(cpu.isa) >= isa(Isa.DSP),
        Feature.ARMV8_1: ISAS[cpu.core] is Isa.HELIUM,
        Feature.HELIUM: cpu.isa is Isa.HELIUM,
    }
    features = Feature(sum(feature for feature, is_needed in needs.items() if is_needed))
    for _, _, name, operands in code:
        only_moves = re.match(r"v(mov|ld|st|push|pop|msr|mrs)", name) or not re.search(r"\.f\d\d", name)
        if not name.startswith("v") or (only_moves and cpu.isa is Isa.HELIUM):  # Helium has the registers too
            continue
        features |= Feature.FPU | Feature.FPV5 * cpu.has_fpv5 | Feature.DOUBLE * (".f64" in name)
        features |= Feature.FLOAT_HELIUM * bool(re.search(r"\bq\d", operands))
    return features
