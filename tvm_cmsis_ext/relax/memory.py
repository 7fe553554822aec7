"""How an importer gives its module state: a parameter for each old value, and a result for each new one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tvm
from tvm import relax

from tvm_cmsis_ext.matching.ports import Interface, StatePort
from tvm_cmsis_ext.relax.rewriting import Builder, build


@dataclass(eq=False)
class Cell:
    value: relax.Expr  # what it holds now; the last one is kept for the next run

    def __post_init__(self) -> None:
        self.start = self.value  # what it holds as the run starts


class Memory:
    def __init__(self) -> None:
        self.cells: list[Cell] = []
        self._ports: list[StatePort] = []

    def cell(self, label: str, initial: np.ndarray) -> Cell:
        self.cells.append(Cell(relax.Var(label, relax.TensorType(initial.shape, initial.dtype.name))))
        self._ports.append(StatePort.of(label, initial))
        return self.cells[-1]

    def module(
        self,
        inputs: Sequence[relax.Var],
        body: Callable[[Builder], Sequence[relax.Expr]],
        interface: Interface,
    ) -> tvm.IRModule:
        """Builds a module whose state is the cells that `body` asks for."""
        mod = build(inputs, lambda builder: [*body(builder), *(cell.value for cell in self.cells)])
        if self.cells:
            main = mod["main"]
            mod["main"] = relax.Function(
                [*inputs, *(cell.start for cell in self.cells)], main.body, None, True, main.attrs
            )
        return replace(interface, states=self._ports).attached_to(mod)
