"""Links a model into bytes that hold no address, and so run wherever they lie."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers.loop import innermost
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.targets import elf
from tvm_cmsis_ext.targets.executable import compile_model
from tvm_cmsis_ext.targets.process import call, failure, start
from tvm_cmsis_ext.targets.toolchain import Toolchain

_FLAGS = ("-fpie", "-fvisibility=hidden")
_RELATIVE = re.compile(r"R_ARM_(REL32|PREL31|NONE|THM_(CALL|JUMP\d+|PC\d+|MOV[WT]_PREL\w*))")
_REMEDY = "Use --format library, or the folder."


class Image(NamedTuple):
    data: bytes  # code, then constants
    entries: list[int]  # each function's offset in the file, with the Thumb bit; 0 if the model has none such
    code: list[elf.Disassembled]


def linked(
    program: Program, toolchain: Toolchain, folder: Path, offset: int, entries: Sequence[str]
) -> Image:
    """The model as it lies from `offset` of a file, with what it needs of the C library."""
    cpu, symbols = program.cpu, [f"{program.name}_{entry}" for entry in entries]
    # With no float to compute, the compiler must not move integers through an FPU that may be off or absent.
    float_abi = None if _has_floats(program) else "soft"
    toolchain = replace(toolchain, float_abi=float_abi, flags=(*toolchain.flags, *_FLAGS))
    inputs = compile_model(program, toolchain, folder)
    if cpu.isa is Isa.THUMB1 and float_abi is None:
        (folder / "soft_float.c").write_text(soft_float())
        inputs.append("soft_float.c")
    (folder / "link.ld").write_text(render("relocatable.ld.j2", "packages", offset=offset, symbols=symbols))
    options = [
        "-O2",
        *_FLAGS,
        "-ffunction-sections",
        "-nostartfiles",
        "-Tlink.ld",
        "-Wl,--gc-sections,--emit-relocs",
    ]
    done = start(
        *toolchain.link_command(cpu), *options, *inputs, *toolchain.library_flags, "-o", "a.elf", cwd=folder
    )
    if missing := re.search(r"undefined reference to .(\w+)", done.stderr):
        raise Error(
            f"a loadable model holds all of its code, and this one lacks {missing[1]}: give its source"
        )
    if done.returncode:
        raise failure("linking failed", done.stderr)
    _check_runs_anywhere(folder / "a.elf")
    call("arm-none-eabi-objcopy", "-Obinary", "-j.text", "-j.rodata", "a.elf", "a.bin", cwd=folder)
    addresses = {symbol.name: symbol.address | 1 for symbol in elf.symbols(folder / "a.elf")}
    return Image(
        (folder / "a.bin").read_bytes(),
        [addresses.get(symbol, 0) for symbol in symbols],
        list(elf.disassemble(folder / "a.elf").values()),
    )


def soft_float() -> str:
    return render("soft_float.c.j2", "packages", formats=[np.finfo(np.float32), np.finfo(np.float64)])


def _has_floats(program: Program) -> bool:
    tensors = (each for layer in innermost(program.graph.layers) for each in (*layer.inputs, *layer.outputs))
    return program.needs_fpu or any(tensor.dtype.startswith("float") for tensor in tensors)


def _check_runs_anywhere(path: Path) -> None:
    if variables := [symbol.name for symbol in elf.symbols(path) if symbol.kind in "bd"]:
        raise Error(
            f"a loadable model has no variables of its own, and this one has {variables[0]}. {_REMEDY}"
        )
    for address, kind in elf.relocations(path):
        if not _RELATIVE.fullmatch(kind):
            culprit = elf.function_at(path, address)
            raise Error(f"this model cannot be loadable: {culprit} holds an absolute address. {_REMEDY}")
