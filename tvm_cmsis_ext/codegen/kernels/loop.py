"""A loop's body, planned as a small model of its own whose arena is the loop's scratch."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from tvm_cmsis_ext.codegen.row_copy import copy_cycles, copy_function
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.writers import literals
from tvm_cmsis_ext.codegen.writers.steps import LayerFunction, Steps
from tvm_cmsis_ext.layers import Layer, Loop, Tensor
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit
from tvm_cmsis_ext.planning.nesting import NoCopy
from tvm_cmsis_ext.planning.planner import Planner
from tvm_cmsis_ext.planning.stack import kernel_stack
from tvm_cmsis_ext.planning.state import with_safe_updates


class Transfer(NamedTuple):
    """One of the loop's tensors, and the place in the body's arena that it is copied to or from."""

    pointer: str
    offset: int
    size: int  # in bytes, for one step
    values: int
    is_at_first_row: bool = True  # the pointer has been moved to the call's first step


class LoopKernel(Kernel[Loop]):
    name = "loop"

    def __init__(self, layer: Loop, cpu: Cpu, kernels_for: Callable[[Layer, Cpu], list[Kernel]]) -> None:
        super().__init__(layer, cpu)
        self.body = with_safe_updates(layer.body, hands_over_outputs=False)
        often = replace(cpu, flash_price=cpu.flash_price / layer.steps)
        ways = {each: kernels_for(each, often) for each in self.body.layers}
        for kernel in (kernel for kernels in ways.values() for kernel in kernels):
            kernel.takes_row_ranges = False
        self.plan = Planner(self.body, ways, partial(copy_cycles, cpu)).plan()
        self.kernels = [kernel for stage in self.plan.stages for kernel in stage.kernels]
        self.working = [kernel for kernel in self.kernels if not isinstance(kernel, NoCopy)]
        self.takes_mailbox = any(kernel.takes_mailbox for kernel in self.kernels)
        self.scratch_bytes = self.plan.arena_bytes
        self.stack_bytes = max(map(kernel_stack, self.kernels), default=0) + 8 * len(self.kernels)
        self.accumulates_rows = (
            bool(self.body.inputs) and not self.body.outputs and layer.input.rows == layer.steps
        )
        self.runs_in_parts = self.accumulates_rows or any(map(layer.reach, range(len(layer.inputs))))

    @cached_property
    def fetched_bytes(self) -> float:
        return self.constant_bytes

    def cycles(self, rows: int) -> float:
        def copying(*tensors: Tensor) -> float:
            return sum(copy_cycles(self.cpu, tensor.nbytes, 1, 1) for tensor in tensors)

        steps, body, part = rows if self.runs_in_parts else self.layer.steps, self.body, self.cpu.part
        step = copying(*body.inputs, *body.outputs) + sum(k.cycles(k.stepped_rows) for k in self.working)
        caches = (part.code, self.code_bytes), (part.constants, self.constant_bytes)
        refetching = sum(cache.stalls(size) for cache, size in caches if not cache.holds(size))
        return steps * step + (steps - 1) * refetching + 2 * copying(*self.layer.last_values)

    @property
    def worst_surplus(self) -> float:
        return self.layer.steps * sum(kernel.worst_surplus for kernel in self.working)

    def write(self, unit: Unit) -> str:
        layer, body = self.layer, self.body
        functions = [self._function(index, kernel, unit) for index, kernel in enumerate(self.kernels)]
        calls = [Steps(self.plan, stage, functions, unit).calls[0] for stage in self.plan.stages]
        inputs = [f"input{index}" for index in range(len(layer.inputs))]
        outputs = [f"output{index or ''}" for index in range(len(layer.outputs))]
        states = [state.tensor for state in body.states]

        def transfer(pointer: str, tensor: Tensor, is_at_first_row: bool = True) -> Transfer:
            return Transfer(pointer, self.plan.offset(tensor), tensor.nbytes, tensor.size, is_at_first_row)

        moved = [
            bool(layer.reach(index)) or (self.accumulates_rows and not index) for index in range(len(inputs))
        ]
        return render(
            "kernels/loop.c.j2",
            steps="rows" if self.runs_in_parts else layer.steps,
            runs_in_parts=self.runs_in_parts,
            reads=list(map(transfer, inputs, body.inputs, moved)),
            writes=[transfer(outputs[index], each, not index) for index, each in enumerate(body.outputs)],
            states=list(
                zip(
                    inputs[len(body.inputs) :],
                    map(transfer, outputs[len(body.outputs) :], states),
                    strict=True,
                )
            ),
            calls=[call for call in calls if call.function.kernel in self.working],
            copy=partial(copy_function, unit),
        )

    @staticmethod
    def _function(index: int, kernel: Kernel, unit: Unit) -> LayerFunction:
        function = LayerFunction.written(index, kernel, unit)
        if isinstance(kernel, NoCopy):
            return function
        function = replace(function, name=f"{unit.prefix}_step_{len(unit.helpers)}")
        unit.helper(render("kernels/loop_layer.c.j2", function=function, c=literals))
        return function
