"""Chooses the weights that `init` copies into the spare room of a bank with no wait states.

They lie behind the state and count as part of it, since they too must last from run to run.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.writers.literals import c_type
from tvm_cmsis_ext.codegen.writers.steps import LayerFunction, copies_pointer
from tvm_cmsis_ext.layers import Loop
from tvm_cmsis_ext.machine.unit import WEIGHTS, Unit
from tvm_cmsis_ext.planning.effort import constant_fetches
from tvm_cmsis_ext.planning.packing import aligned
from tvm_cmsis_ext.planning.placement import Plan


class WeightCopy(NamedTuple):
    symbol: str
    values: np.ndarray
    offset: int  # from the start of the state
    saved_cycles: float  # estimated

    def expression(self, prefix: str) -> str:
        """An array of the same type as the constant, so that it can stand wherever that did."""
        kind = f"const {c_type(self.values.dtype.name)} (*)[{self.values.size}]"
        return f"(*({kind})({copies_pointer(prefix)} + {self.offset}))"


def chosen_copies(plan: Plan, functions: Sequence[LayerFunction], unit: Unit) -> list[WeightCopy]:
    """The weights that are fetched most often come first, and of those the largest."""
    cache, fetches = unit.cpu.part.constants, dict[str, float]()
    for stage in plan.stages if plan.spare_bytes and cache.fill_cycles else ():
        for index, times in enumerate(constant_fetches(stage.kernels, stage.done), stage.start):
            kernel = functions[index].kernel
            if isinstance(kernel.layer, Loop) and not cache.holds(kernel.constant_bytes):
                times = kernel.layer.steps
            fetches |= {
                each: times for each in functions[index].added if each.startswith(f"{unit.prefix}_{WEIGHTS}_")
            }
    copies, used = [], 0
    for symbol in sorted(
        fetches, key=lambda each: (fetches[each], unit.constants[each].nbytes), reverse=True
    ):
        values = unit.constants[symbol]
        if used + aligned(values.nbytes) <= plan.spare_bytes:
            copies.append(
                WeightCopy(
                    symbol, values, plan.state_bytes + used, fetches[symbol] * cache.stalls(values.nbytes)
                )
            )
            used += aligned(values.nbytes)
    return copies
