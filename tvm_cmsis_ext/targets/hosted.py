"""Compiles an offloaded region for TVM's own build flow, which links it into a library for the host."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from tvm_cmsis_ext import passes
from tvm_cmsis_ext.codegen.program import generate
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import Graph
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.targets.executable import scratch_folder
from tvm_cmsis_ext.targets.process import call
from tvm_cmsis_ext.targets.toolchain import Toolchain


@contextmanager
def host_object(graph: Graph, symbol: str, entry: str, includes: Sequence[str] = ()) -> Iterator[Path]:
    """An object file, for `tvm.runtime.load_static_library`. Given sources, TVM would compile them as C++.

    `entry` is C that defines the function which TVM calls for `symbol`, on top of
    `static int run_region(void *const *tensors)`.
    """
    cpu, name = Cpu.parse("host"), f"region_{sha256(symbol.encode()).hexdigest()[:12]}"
    program = generate(passes.optimize(graph), cpu, name)
    toolchain = Toolchain(flags=("-fPIC",), includes=tuple(map(Path, includes)))
    with scratch_folder() as folder:
        program.write(folder)
        source, result = folder / "region.c", folder / "region.o"
        source.write_text(render("writers/hosted.c.j2", name=name, graph=program.graph, entry=entry))
        call(*toolchain.compile_command(cpu), "-c", source, "-o", result)
        yield result
