"""Writes the text of every file in the output folder."""

import math
import re
import zlib
from copy import copy as shallow_copy
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.writers import literals
from tvm_cmsis_ext.codegen.writers.banks import BankPointers, address
from tvm_cmsis_ext.codegen.writers.copies import chosen_copies
from tvm_cmsis_ext.codegen.writers.seal import SEAL, Seal
from tvm_cmsis_ext.codegen.writers.self_test import Example, build_id, tolerances
from tvm_cmsis_ext.codegen.writers.signature import signed
from tvm_cmsis_ext.codegen.writers.steps import LayerFunction, Steps
from tvm_cmsis_ext.layers import Fallback, InputRows, Layer, State, Tensor
from tvm_cmsis_ext.layers.floats import FloatLayer
from tvm_cmsis_ext.layers.loop import innermost
from tvm_cmsis_ext.layers.signal.fourier import Fourier
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import Unit
from tvm_cmsis_ext.planning.mailbox import MAILBOX, has_mailbox
from tvm_cmsis_ext.planning.packing import ALIGNMENT, aligned
from tvm_cmsis_ext.planning.placement import Plan


class InterfaceTensor(NamedTuple):
    """An input or output of the model."""

    tensor: Tensor
    label: str
    address: str | None  # None if it is read by rows
    as_read: Tensor | None = None  # the view whose rows those are

    @property
    def scale(self) -> str:
        return literals.real(np.float32(self.tensor.scale))


class Reset(NamedTuple):
    """The call that gives a state its initial value."""

    function: str
    target: str
    source: str
    size: int
    label: str


class Sources:
    def __init__(self, plan: Plan, cpu: Cpu, name: str, library: str) -> None:
        self.plan, self.cpu, self.name, self.library = plan, cpu, name, library
        self._write_layers({})
        self.copies = chosen_copies(plan, self.functions, self.unit)
        if self.copies:  # only writing the layers shows their weights, so they are written again
            self._write_layers({copy.symbol: copy.expression(name) for copy in self.copies})
            plan = plan.with_more_state(sum(aligned(copy.values.nbytes) for copy in self.copies))
            self.plan = plan = replace(
                plan, cycles=plan.cycles - sum(copy.saved_cycles for copy in self.copies)
            )
        self.stages = [Steps(plan, stage, self.functions, self.unit) for stage in plan.stages]
        states = (state for state in plan.flow.graph.states if state.tensor not in (SEAL, MAILBOX))
        self.resets = [*map(self._reset, states)] + [
            Reset("memcpy", address(plan, plan.state_offset, offset), symbol, values.nbytes, "")
            for symbol, values, offset, _ in self.copies
        ]
        if not all(np.isfinite(values).all() for values in self.unit.constants.values()):
            self.unit.include("<math.h>")

    def files(self, example: Example | None = None) -> dict[str, str]:
        """The text of each file of the output folder, by path. An example adds a self-test."""
        name = self.name
        templates = {f"{name}.h": "header.h", f"{name}.c": "source.c"}
        if self.unit.routines:
            templates[f"{name}_kernels.S"] = "kernels.S"
        if example:
            templates[f"{name}_self_test.c"] = "self_test.c"
        values = self._values(example) | {"compiled": [path for path in templates if not path.endswith(".h")]}
        templates |= {"CMakeLists.txt": "CMakeLists.txt", "zephyr/module.yml": "module.yml"}
        return {path: signed(path, render(f"writers/{t}.j2", **values)) for path, t in templates.items()}

    def code(self) -> str:
        """The C without its constants, which are slow to write."""
        bare = shallow_copy(self.unit)
        bare.constants = {}
        return render("writers/source.c.j2", **self._values(None) | {"unit": bare})

    def _values(self, example: Example | None) -> dict[str, object]:
        name, graph = self.name, self.plan.flow.graph
        as_read = {layer.index: layer.output for layer in graph.layers if isinstance(layer, InputRows)}
        return {
            "name": name,
            "cpu": self.cpu,
            "library": self.library,
            "plan": self.plan,
            "alignment": ALIGNMENT,
            "unit": self.unit,
            "functions": self.functions,
            "stages": self.stages,
            "resets": self.resets,
            "banks": BankPointers.of(self.plan),
            "seal": Seal.of(self.plan, self.unit)
            if graph.states and graph.states[0].tensor is SEAL
            else None,
            "mailbox": MAILBOX if has_mailbox(graph) else None,
            "reads_rows": bool(as_read),
            "has_floats": any(map(_computes_in_float, innermost(graph.layers))),
            "NAME": name.upper(),
            "c": literals,
            "example": example,
            "tolerances": example and tolerances(graph, example),
            "build_id": build_id(self.plan),
            "helpers": list(map(_once_only, self.unit.helpers)),
            "ports": {
                "input": self._ports(graph.inputs, graph.input_labels, as_read),
                "output": self._ports(graph.outputs, graph.output_labels, {}),
            },
        }

    def _write_layers(self, in_ram: dict[str, str]) -> None:
        self.unit = Unit(self.name, self.cpu, in_ram)
        kernels = [kernel for stage in self.plan.stages for kernel in stage.kernels]
        self.functions = [
            LayerFunction.written(index, kernel, self.unit) for index, kernel in enumerate(kernels)
        ]

    def _reset(self, state: State) -> Reset:
        values, target = state.initial, address(self.plan, self.plan.offset(state.tensor))
        if len(distinct := set(values.tobytes())) == 1:
            return Reset("memset", target, f"0x{distinct.pop():02X}", values.nbytes, state.label)
        pattern = _pattern(values.ravel())
        source = self.unit.constant("initial", pattern)
        if pattern.size == values.size:
            return Reset("memcpy", target, source, values.nbytes, state.label)
        self.unit.helper(render("writers/repeat.c.j2"))
        return Reset("tvm_cmsis_repeat", target, f"{source}, {pattern.nbytes}", values.nbytes, state.label)

    def _ports(
        self, tensors: tuple[Tensor, ...], labels: tuple[str, ...], as_read: dict[int, Tensor]
    ) -> list[InterfaceTensor]:
        return [
            InterfaceTensor(
                tensor,
                label or "",
                None if index in as_read else address(self.plan, self.plan.offset(tensor)),
                as_read.get(index),
            )
            for index, (tensor, label) in enumerate(zip_longest(tensors, labels))
        ]


def _pattern(values: np.ndarray) -> np.ndarray:
    """The shortest start of `values` that all of them repeat, as the rows of a history do."""
    data = values.tobytes()
    return values[: math.lcm((data + data).find(data, 1), values.itemsize) // values.itemsize]


def _once_only(helper: str) -> str:
    """Guards shared functions, so that the sources of two models can be joined in one translation unit."""
    helper = helper.strip()
    if not re.search(r"\)\s*\{", helper):
        return helper
    guard = f"TVM_CMSIS_HELPER_{zlib.crc32(helper.encode()):08X}"
    return f"#ifndef {guard}\n#define {guard}\n{helper}\n#endif"


def _computes_in_float(layer: Layer) -> bool:
    is_float_transform = isinstance(layer, Fourier) and layer.input.dtype == "float32"
    return is_float_transform or isinstance(layer, Fallback | FloatLayer)
