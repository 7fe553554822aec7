#!/usr/bin/env python3
"""Sets the cycles of small loops on our models of the cores beside their sources' and llvm-mca's.

manual    "Load/store timings" in Arm's Cortex-M3 Technical Reference Manual, whose timings the M4 shares
measured  "pipeline cycle test" in github.com/jnk0le/random, on an STM32F407, an STM32H743 and an M85
LLVM      the latencies in ARMScheduleM85.td, with which SLOTHY's cortex_m85r1.py agrees
"""

import argparse
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

from tvm_cmsis_ext.machine.core import CORES
from tvm_cmsis_ext.machine.effects import effects_of
from tvm_cmsis_ext.machine.instruction import Instruction
from tvm_cmsis_ext.machine.pipeline import Pending, advance

TURNS = 100
TRIPLES = {"m4": "thumbv7em", "m7": "thumbv7em", "m85": "thumbv8.1m.main"}


class Loop(NamedTuple):
    core: str
    body: str  # without its branch
    cycles: int  # of a turn, by the source
    source: str

    @property
    def ours(self) -> int:
        lines = (line.split(maxsplit=1) for line in self.body.split("; "))
        turn = tuple(effects_of(Instruction.parse(*line)) for line in lines)
        return round(advance(CORES[f"cortex-{self.core}"], Pending(), turn * TURNS, False)[0] / TURNS)

    def by_llvm_mca(self, command: str) -> int:
        target = f"-mtriple={TRIPLES[self.core]}-none-eabihf", f"-mcpu=cortex-{self.core}"
        report = subprocess.check_output(
            [command, *target, f"-iterations={TURNS}"], input=self.body.replace("; ", "\n"), text=True
        )
        return round(int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / TURNS)


LOOPS = (
    Loop("m4", "ldr r0, [r1]; ldr r3, [r2]; adds r4, #1", 4, "manual"),
    Loop("m4", "ldr r0, [r1, r2]; str r0, [r3, #20]; adds r4, #1", 4, "manual"),
    Loop("m4", "str r0, [r1]; ldr r3, [r2]; adds r4, #1", 4, "manual"),
    Loop("m4", "str r0, [r1, r2]; adds r4, #1", 3, "manual"),
    Loop("m4", "ldr r0, [r1, r2]; str r1, [r3, r2]; adds r4, #1", 4, "manual"),
    Loop("m4", "ldr r0, [r1]; ldr r3, [r0]; adds r4, #1", 5, "manual"),
    Loop("m4", "adds r1, #4; ldr r0, [r1]", 4, "manual"),
    Loop("m4", "ldr r0, [r1], #4; ldr r3, [r2], #4; adds r4, #1", 4, "measured"),
    Loop("m4", "ldr r0, [r1], #4; ldr r3, [r1], #4; adds r4, #1", 5, "measured"),
    # llvm-mca makes a base, which is ready at once, wait until all before it has been written back.
    Loop("m7", "ldr r0, [r1], #4; ldr r3, [r2], #4", 1, "measured"),
    Loop("m7", "ldr r0, [r1], #4; ldr r3, [r1], #4", 2, "measured"),
    Loop("m7", "ldr r0, [r1], #4; str r3, [r2], #4", 1, "measured"),
    Loop("m7", "ldr r0, [r1], #4; str r3, [r2], #4; ldr r3, [r1], #4; str r0, [r2], #4", 2, "measured"),
    Loop("m7", "smlad r0, r1, r2, r0; ldr r3, [r4]", 1, "measured"),
    Loop("m7", "vfma.f32 s0, s1, s2", 3, "measured"),
    # llvm-mca lists a latency of 2 for a vector load: that includes the cycle by which its address is early.
    Loop("m85", "vldrw.u32 q0, [r0]; vadd.i32 q1, q1, q0", 2, "LLVM"),
    Loop("m85", "vfma.f32 q0, q1, q2", 2, "LLVM"),
    Loop("m85", "vfma.f32 q0, q0, q2", 4, "LLVM"),
    Loop("m85", "vmul.f32 q0, q0, q2", 3, "LLVM"),
    Loop("m85", "vmul.f32 q0, q0, q2; vadd.f32 q0, q0, q1", 5, "LLVM"),
    Loop("m85", "vld20.32 {q0, q1}, [r0]; vld21.32 {q0, q1}, [r0]; vadd.i32 q2, q0, q1", 7, "measured"),
)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--llvm-mca", default=shutil.which("llvm-mca-19"), help="of LLVM 18 or later")
    command = parser.parse_args().llvm_mca
    print("| Core | Loop | Ours | Source | | llvm-mca |", "|---|---|--:|--:|---|--:|", sep="\n")
    for loop in LOOPS:
        theirs = loop.by_llvm_mca(command) if command else ""
        print(f"| {loop.core} | `{loop.body}` | {loop.ours} | {loop.cycles} | {loop.source} | {theirs} |")
    return 0 if all(loop.ours == loop.cycles for loop in LOOPS) else 1


if __name__ == "__main__":
    sys.exit(main())
