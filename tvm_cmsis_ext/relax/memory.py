"""How an importer gives its module state: a parameter for each old value, and a result for each new one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tvm
from tvm import relax

from tvm_cmsis_ext.matching.ports import Interface, StatePort
from tvm_cmsis_ext.relax.building import build_module


@dataclass(eq=False)
class Cell:
    value: relax.Expr  # what it holds now; the last one is kept for the next run

    def __post_init__(self) -> None:
        self.start = self.value  # what it holds as the run starts


class Memory:
    def __init__(self) -> None:
        self._states: list[tuple[relax.Var, Cell, StatePort]] = []

    @property
    def cells(self) -> list[Cell]:
        return [cell for _, cell, _ in self._states]

    def cell(self, label: str, initial: np.ndarray) -> Cell:
        parameter = relax.Var(label, relax.TensorType(initial.shape, initial.dtype.name))
        self._states.append((parameter, Cell(parameter), StatePort.of(label, initial)))
        return self._states[-1][1]

    def build_module(
        self,
        inputs: Sequence[relax.Var],
        emit: Callable[[relax.BlockBuilder], Sequence[relax.Expr]],
        interface: Interface,
    ) -> tvm.IRModule:
        """Builds a module whose state is the cells that `emit` asks for."""
        mod = build_module(
            inputs, lambda builder: [*emit(builder), *(cell.value for cell in self.cells)], interface
        )
        if self._states:
            parameters, _, ports = zip(*self._states, strict=True)
            main = mod["main"].with_attr(replace(interface, states=ports).as_attributes())
            mod["main"] = relax.Function([*inputs, *parameters], main.body, None, True, main.attrs)
        return mod
