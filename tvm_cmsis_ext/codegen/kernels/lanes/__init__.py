"""The language of the kernels that have no weights: a `Sweep`, written as assembly or as C."""

from contextlib import suppress
from typing import cast

import numpy as np

from tvm_cmsis_ext.codegen.kernels.lanes.compiler import CannotCompute, Compiler
from tvm_cmsis_ext.codegen.kernels.lanes.fpu import Fpu
from tvm_cmsis_ext.codegen.kernels.lanes.helium import FloatHelium, Helium
from tvm_cmsis_ext.codegen.kernels.lanes.portable import write_in_c
from tvm_cmsis_ext.codegen.kernels.lanes.routine import lowered, routine_of
from tvm_cmsis_ext.codegen.kernels.lanes.stalls import alignment_stalls, count_flash_stalls
from tvm_cmsis_ext.codegen.kernels.lanes.sweep import Cells, Stream, Sweep, several
from tvm_cmsis_ext.codegen.kernels.lanes.thumb1 import Thumb1, pools_words
from tvm_cmsis_ext.codegen.kernels.lanes.thumb2 import Thumb2
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.unit import Unit

__all__ = ["Cells", "Stream", "Sweep", "several", "write_in_c", "write_sweep"]

_FOR_INTEGERS: dict[Isa, type[Compiler]] = {Isa.HELIUM: Helium, Isa.DSP: Thumb2, Isa.THUMB1: Thumb1}


def write_sweep(unit: Unit, sweep: Sweep) -> str:
    """The C that runs a sweep: a call to a routine, if an instruction set can compute it, or else loops."""
    for kind in _compilers(sweep, unit.cpu):
        with suppress(CannotCompute):
            routine = routine_of(assembled := lowered(sweep, kind), kind, unit.cpu)
            tables = [
                unit.constant("table", cast(np.ndarray, node.table)) for node in assembled.having("table")
            ]
            pointers, counts = (stream.pointer for stream in sweep.streams if not stream.beyond), sweep.counts
            amounts = {name: count.amount for name, count in counts.items()}
            count_flash_stalls(unit, sweep)
            unit.wait(alignment_stalls(assembled, routine.widths))
            return unit.call(routine, *pointers, *counts.values(), *tables, **amounts)
    return write_in_c(unit, sweep)


def _compilers(sweep: Sweep, cpu: Cpu) -> list[type[Compiler]]:
    """The fastest first."""
    if any(node.is_real for node in sweep.nodes):
        units: dict[type[Compiler], bool] = {FloatHelium: cpu.has_float_helium, Fpu: cpu.has_fpu}
        return [kind for kind in units if units[kind]]
    if cpu.isa is Isa.THUMB2 and pools_words(sweep):  # gcc does the rest as well, but has no lanes
        return [Thumb1]
    return [_FOR_INTEGERS[cpu.isa]] if cpu.isa in _FOR_INTEGERS else []
