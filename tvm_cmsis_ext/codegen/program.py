"""A compiled model: its source files, and the facts that reports and targets need."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tvm_cmsis_ext.codegen.kernels import kernels_for
from tvm_cmsis_ext.codegen.kernels.kernel import Kernel
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.unit import Unit
from tvm_cmsis_ext.codegen.writers import literals
from tvm_cmsis_ext.layers import Graph, Layer
from tvm_cmsis_ext.targets.cpu import Cpu


@dataclass(frozen=True)
class ScheduledLayer:
    """One layer as it runs. Its place in `Program.schedule` is the index that the hooks are given."""

    layer: Layer
    kernel: Kernel
    function: str  # its C function
    constant_bytes: int  # a constant that layers share counts for the first of them
    stage: int  # layers of one stage take turns, a few rows at a time
    calls: int


@dataclass(frozen=True)
class Region:
    """Bytes of the arena, in use from layer `first` to layer `last` of the schedule."""

    kind: Literal["input", "output", "tensor", "workspace"]
    label: str  # untrusted text
    offset: int
    size: int
    first: int
    last: int


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    cpu: Cpu
    graph: Graph
    files: dict[str, str]
    schedule: tuple[ScheduledLayer, ...]
    regions: tuple[Region, ...]
    arena_bytes: int
    stack_bytes: int  # an upper bound
    input_offsets: tuple[int, ...]
    output_offsets: tuple[int, ...]

    @property
    def constant_bytes(self) -> int:
        return sum(entry.constant_bytes for entry in self.schedule)

    def write(self, folder: str | Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, text in self.files.items():
            (Path(folder) / name).write_text(text)


def generate(
    graph: Graph, cpu: Cpu, name: str = "model", kernels: str = "generated", ram: int | str | None = None
) -> Program:
    """Plans an optimised graph and writes its sources."""
    unit, schedule, bodies, regions = Unit(name), [], [], []
    offsets: dict[str, int] = {}
    last = {t.name: i for i, layer in enumerate(graph.layers) for t in layer.inputs}
    last |= {t.name: len(graph.layers) for t in graph.outputs}

    def place(kind: str, key: str, size: int, first: int, until: int) -> int:
        offset, size = 0, -(-size // 16) * 16
        for other in sorted((r for r in regions if r.last >= first), key=lambda r: r.offset):
            if offset + size > other.offset:
                offset = max(offset, other.offset + other.size)
        regions.append(Region(kind, key, offset, size, first, until))
        offsets[key] = offset
        return offset

    for t in graph.inputs:
        place("input", t.name, t.nbytes, 0, last.get(t.name, 0))
    for i, layer in enumerate(graph.layers):
        kernel = kernels_for(layer, cpu, kernels)[0]
        place("tensor", layer.output.name, layer.output.nbytes, i, last.get(layer.output.name, i))
        scratch = place("workspace", "", kernel.scratch_bytes, i, i)
        before = sum(v.nbytes for v in unit.constants.values())
        body = kernel.write(unit)
        arguments = [
            f"(void *)(arena + {offsets[t.name]})" if t.data is None else unit.constant("constant", t.data)
            for t in (*layer.inputs, layer.output)
        ]
        rows = layer.input.rows if kernel.folds_rows else layer.output.rows
        size = sum(v.nbytes for v in unit.constants.values()) - before
        schedule.append(ScheduledLayer(layer, kernel, f"{name}_layer_{i}", size, i, 1))
        bodies.append((schedule[-1], body, ", ".join([*arguments, f"arena + {scratch}, 0, {rows}"])))
    arena = max(r.offset + r.size for r in regions) + max(
        (s.kernel.overread_bytes for s in schedule), default=0
    )
    program = Program(
        name, cpu, graph, {}, tuple(schedule), tuple(regions), arena, 1024,
        tuple(offsets[t.name] for t in graph.inputs), tuple(offsets[t.name] for t in graph.outputs),
    )  # fmt: skip
    values = {"program": program, "name": name, "NAME": name.upper(), "unit": unit, "c": literals}
    program.files[f"{name}.h"] = render("writers/header.h.j2", **values)
    program.files[f"{name}.c"] = render("writers/source.c.j2", bodies=bodies, **values)
    if unit.routines:
        program.files[f"{name}_kernels.S"] = render("writers/kernels.S.j2", **values)
    return program
