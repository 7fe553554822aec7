"""Links a compiled model with the harness."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from string import Template

from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.errors import TargetError
from tvm_cmsis_ext.layers import Graph, InputRows, UserFunction
from tvm_cmsis_ext.layers.loop import innermost
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.targets import elf
from tvm_cmsis_ext.targets.boards import Board, board_for
from tvm_cmsis_ext.targets.process import call, failure, start
from tvm_cmsis_ext.targets.toolchain import Toolchain

HARNESS = Path(__file__).with_name("harness")
CONSTANT_SPACING = 512
GUARD_BYTES = 256  # on each side of each bank
_SPARE_STACK_BYTES = 16384  # beyond the model's own bound, so that an excess is measured and does no harm
_EMPTY_MODEL = """#include "job.h"
int MODEL(init)(PARAMETERS) { return 0; }
int MODEL(run)(PARAMETERS) { return 0; }
void MODEL(second_core)(PARAMETERS) {}
void *MODEL(input)(PARAMETERS, int index) { return bank0; }
void *MODEL(output)(PARAMETERS, int index) { return bank0; }
"""


def braced(values: Iterable[object]) -> str:
    """A C initializer; a tuple among the values becomes one too."""
    return "{" + ", ".join(braced(v) if isinstance(v, tuple) else str(v) for v in values) + "}"


def defines(macros: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tvm-cmsis-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def compile_model(program: Program, toolchain: Toolchain, folder: Path, preamble: str = "") -> list[str]:
    """Compiles a model in `folder`/model, with `preamble` ahead of its C. Returns the objects' paths."""
    for name, text in program.files.items():
        (folder / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "model" / name).write_text(text, encoding="utf-8")
    (folder / "preamble.h").write_text(preamble)
    objects = [f"model/{Path(source).stem}.o" for source in program.sources]
    for source, target in zip(program.sources, objects, strict=True):
        ahead = ["-include", "preamble.h"] if source.endswith(".c") else []
        call(
            *toolchain.compile_command(program.cpu), *ahead, "-c", f"model/{source}", "-o", target, cwd=folder
        )
    return objects


@dataclass(frozen=True)
class Executable:
    """A model linked with the harness. Tools run in `folder` on relative names, which need no quoting."""

    program: Program
    toolchain: Toolchain
    folder: Path

    @property
    def board(self) -> Board | None:
        return board_for(self.program.cpu)

    @property
    def path(self) -> Path:
        return self.folder / "model.elf"

    @cached_property
    def symbols(self) -> list[elf.Symbol]:
        return elf.symbols(self.path)

    def address(self, name: str) -> int:
        return next(symbol.address for symbol in self.symbols if symbol.name == name)

    @property
    def _spans(self) -> list[range]:
        """Where the banks lie in the harness's one array, which has guards around each."""
        starts = (bank.start + GUARD_BYTES * count for count, bank in enumerate(self.program.banks, 1))
        return [
            range(start, start + bank.size) for start, bank in zip(starts, self.program.banks, strict=True)
        ]

    @property
    def bank_addresses(self) -> list[range]:
        base = self.address("guarded_arena")
        return [range(base + span.start, base + span.stop) for span in self._spans]

    def table(self, name: str) -> list[list[int]]:
        """The rows of numbers that a plugin wrote to a file."""
        return [list(map(int, line.split())) for line in (self.folder / name).read_text().splitlines()]

    def footprint(self) -> elf.Footprint:
        """What the model adds to a program, its share of the C library included."""
        (self.folder / "empty.c").write_text(_EMPTY_MODEL)
        self._link(["empty.c"], "empty.elf")
        whole, empty = elf.footprint(self.path), elf.footprint(self.folder / "empty.elf")
        return elf.Footprint(whole.flash_bytes - empty.flash_bytes, whole.static_bytes - empty.static_bytes)

    def build(self, hooks: str, spaces_constants: bool) -> None:
        objects = compile_model(self.program, self.toolchain, self.folder, hooks)
        (self.folder / "job.h").write_text(self._job())
        if self.board:
            (self.folder / "link.ld").write_text(self._linker_script(self.board, spaces_constants))
        self._link(objects, self.path.name)

    def _job(self) -> str:
        program, spans = self.program, self._spans
        macros = {
            "MODEL(function)": f"{program.name}_##function",
            "GUARDED_BYTES": spans[-1].stop + GUARD_BYTES,
            "BANK_SPANS": braced((span.start, span.stop) for span in spans),
            "BANKS": ", ".join(f"guarded_arena + {span.start}" for span in spans),
            "PARAMETERS": ", ".join(f"void *bank{index}" for index in range(len(spans))),
            "STATE_START": spans[[bank.start for bank in program.banks].index(program.state_offset)].start,
            "STATE_BYTES": program.state_bytes,
            "STACK_BYTES": program.stack_bytes,
            "CORES": program.cpu.cores,
            "HAS_FPU": int(program.cpu.has_fpu),
            "GUARD_BYTES": GUARD_BYTES,
            "INPUTS": len(program.graph.inputs),
            "OUTPUTS": len(program.graph.outputs),
            "INPUT_BYTES": braced([*(tensor.nbytes for tensor in program.graph.inputs), 0]),
            "OUTPUT_BYTES": braced([*(tensor.nbytes for tensor in program.graph.outputs), 0]),
        }
        readers = [entry.layer for entry in program.schedule if isinstance(entry.layer, InputRows)]
        if row_bytes := {reader.index: reader.output.row_bytes for reader in readers}:
            macros["INPUT_ROW_BYTES"] = braced(size for _, size in sorted(row_bytes.items()))
            macros["LARGEST_INPUT_BYTES"] = max(tensor.nbytes for tensor in program.graph.inputs)
        if self.toolchain.sanitize and not self.board:
            macros["SANITIZED"] = 1
        return f'#include "model/{program.name}.h"\n' + defines(macros)

    def _linker_script(self, board: Board, spaces_constants: bool) -> str:
        return Template((HARNESS / "link.ld").read_text()).substitute(
            vectors=board.vectors,
            flash_origin=board.flash.origin,
            flash_size=board.flash.size,
            ram_origin=board.ram.origin,
            ram_size=board.ram.size,
            stack_bytes=self.program.stack_bytes // 16 * 16 + _SPARE_STACK_BYTES,
            constant_spacing=f"SUBALIGN({CONSTANT_SPACING})" if spaces_constants else "",
        )

    def _link(self, objects: list[str], target: str) -> None:
        cpu, toolchain = self.program.cpu, self.toolchain
        bare_metal = [HARNESS / "cortex_m.c", "-nostartfiles", "-Tlink.ld", "-Wl,--gc-sections"]
        platform = [HARNESS / "host.c"] if cpu.isa is Isa.HOST else bare_metal
        harness = ["-O1", "-I.", *toolchain.include_flags, HARNESS / "samples.c", *platform]
        command = [*toolchain.link_command(cpu), *harness, *objects, *toolchain.library_flags]
        done = start(*command, "-o", target, cwd=self.folder)
        if self.board and (excess := re.search(r"region .(FLASH|RAM). overflowed by (\d+)", done.stderr)):
            size = (self.board.ram if excess[1] == "RAM" else self.board.flash).size
            advice = "Try --ram min, or --cpu host." if excess[1] == "RAM" else "Try --cpu host."
            raise TargetError(
                f"the model is too big for {self.board.title}: it needs {int(excess[2]):,} bytes more than "
                f"the board's {size:,} of {excess[1].replace('FLASH', 'flash')}. {advice}"
            )
        if done.returncode:
            raise failure("linking failed", done.stderr)


def functions_without_source(graph: Graph) -> list[str]:
    """The C functions of users' operators that the firmware is to bring."""
    return [
        each.function
        for each in innermost(graph.layers)
        if isinstance(each, UserFunction) and not each.source
    ]


@contextmanager
def built(
    program: Program, toolchain: Toolchain | None, hooks: str = "", spaces_constants: bool = False
) -> Iterator[Executable]:
    """The linked program, in a folder that lasts as long as the `with` block.

    `hooks` is C that comes before the model's sources. `spaces_constants` leaves gaps between the constants,
    so that a read past one shows.
    """
    if (outside := functions_without_source(program.graph)) and not (toolchain and toolchain.libraries):
        raise TargetError(
            f"running the model needs the code of {outside[0]}: give its registration a source, or "
            "for `run` give a library of it with --link"
        )
    with scratch_folder() as folder:
        executable = Executable(program, toolchain or Toolchain(), folder)
        executable.build(hooks, spaces_constants)
        yield executable
