"""The options that the functions of the API share."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.importers import custom
from tvm_cmsis_ext.importers.input_shapes import InputShapes, with_states
from tvm_cmsis_ext.layers.naming import Fixes
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.part import Part, check_bank_name
from tvm_cmsis_ext.machine.presets import find_part
from tvm_cmsis_ext.machine.sizes import parse_bytes
from tvm_cmsis_ext.planning.banks import ARENA, STATE, UNLIMITED, Banks
from tvm_cmsis_ext.planning.planner import Ram

RamOption = int | str | Mapping[str, int | str] | None


class Options(TypedDict, total=False):
    """What `compile`, `run` and `inspect` take by keyword."""

    part: Part | str | Path | None  # a preset's name or a .toml file; it implies the CPU
    cores: int  # 1, or 2 to share each layer with the part's second core
    name: str  # the prefix of the C names
    kernels: str  # "generated" or "cmsis-nn"
    ram: RamOption  # bytes, such as 65536 or "64k"; "min"; or banks, such as "dtcm=96k,axi=400k" or a mapping
    flash: int | str | None  # bytes of constants and code
    input_rows: bool  # the run asks a function of the user's for its inputs, a few rows at a time
    input_shapes: InputShapes  # for a file, by name or by position
    operators: custom.Source | Iterable[custom.Source] | None  # registrations, or Python files of them
    params: Mapping[str, Any] | None  # for a module, the constants to bind
    example_inputs: Any  # for a PyTorch module, a tensor or a tuple of them
    state: Mapping[Any, Any] | None  # from an output to the input that it feeds in the next run
    fix: Fixes | None  # from an input to its one value. Both take names or positions
    integer_io: bool  # drops the conversions from and to float at the inputs and outputs
    channels_last: bool  # takes and gives NCHW images as NHWC
    stream: int | None  # each run takes this many new frames, and gives the outputs of the latest window
    stream_axis: int | None  # of the input, along which those frames lie; by default its layout says
    remove_dead_filters: bool
    progress: Callable[[str], None]  # is told each stage as it starts


def target_of(cpu: str | None, options: Options) -> Cpu:
    return Cpu.parse(cpu, find_part(options.get("part"))).with_cores(options.get("cores", 1))


def input_shapes_of(options: Options) -> InputShapes:
    return with_states(options.get("input_shapes"), (options.get("state") or {}).values())


def parse_ram(ram: RamOption) -> int | str | dict[str, int] | None:
    """A number of bytes, "min", or the bytes of each bank. The state needs no size to be set apart."""
    if isinstance(ram, Mapping):
        return _parse_banks([f"{name}={size}" for name, size in ram.items()])
    if not isinstance(ram, str):
        return ram
    if "=" in ram or ram.lower() == STATE:
        return _parse_banks(ram.lower().split(","))
    if ram.lower() == "min":
        return "min"
    if (size := parse_bytes(ram)) is None:
        raise Error(
            f"cannot read the RAM size {ram!r}: give bytes, such as 20000, 64k or 1M, min, or NAME=BYTES,..."
        )
    return size


def _parse_banks(items: list[str]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for item in map(str.strip, items):
        name, _, text = map(str.strip, item.partition("="))
        if (size := UNLIMITED if item == STATE else parse_bytes(text)) is None or name in sizes:
            raise Error(
                f"cannot read the bank {item!r}: name each once with its bytes, as in dtcm=96k,axi=400k"
            )
        check_bank_name(name)
        sizes[name] = size
    return sizes if sizes.keys() - {STATE} else {ARENA: UNLIMITED, **sizes}


def ram_for(cpu: Cpu, options: Options) -> Ram:
    ram = parse_ram(options.get("ram"))
    return Banks.of(ram, cpu) if isinstance(ram, dict) else ram


def parse_flash(flash: int | str | None) -> int | None:
    if not isinstance(flash, str):
        return flash
    if (size := parse_bytes(flash)) is None:
        raise Error(f"cannot read the flash size {flash!r}: give bytes, such as 200000, 256k or 1M")
    return size


def announce(stage: str, options: Options) -> None:
    if "progress" in options:
        options["progress"](stage)
