"""A kernel whose calls are each done in two shares, which touch no byte that the other writes."""

from dataclasses import replace
from functools import cached_property

from tvm_cmsis_ext.codegen.kernels.arithmetic import add_arithmetic
from tvm_cmsis_ext.codegen.kernels.weighted.banded import BandedConvolution
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import Fallback, FloatElementwise, Layer, UserFunction
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit
from tvm_cmsis_ext.planning.mailbox import JOB_INPUTS
from tvm_cmsis_ext.planning.packing import aligned
from tvm_cmsis_ext.planning.rows import reach_of, stepping_kernels

_SHARING_BYTES = 60  # of code, to pass a job and to take a share of it
_SHARING_FRAMES = 96  # bytes of stack, for the functions of mailbox.c.j2


class SharedKernel(Kernel[Layer]):
    """Each core has scratch of its own. It is never in place: one share could overwrite the other's input."""

    is_shared = takes_mailbox = True

    def __init__(self, kernel: Kernel, cpu: Cpu, divided: str) -> None:
        """`kernel` does the share of `core`, and `divided` names what it halves."""
        super().__init__(kernel.layer, cpu)
        self.kernel, self.name = kernel, f"{kernel.name}_by_{divided}"
        self.own_scratch = aligned(kernel.scratch_bytes)
        self.scratch_bytes = self.own_scratch + kernel.scratch_bytes
        self.call_depth, self.overread_bytes = kernel.call_depth, kernel.overread_bytes

    @cached_property
    def stack_bytes(self) -> int:
        return self.kernel.stack_bytes + _SHARING_FRAMES

    @cached_property
    def code_bytes(self) -> int:
        return self.kernel.code_bytes + _SHARING_BYTES

    @cached_property
    def constant_bytes(self) -> int:
        return self.kernel.constant_bytes

    def cycles(self, rows: int) -> float:
        return self.kernel.cycles(rows) + self.cpu.compiled(guesses.SHARING)

    @property
    def worst_surplus(self) -> float:
        """The surplus grows as the usual cycles do, of which a core has only its share."""
        rows = self.stepped_rows
        return self.kernel.worst_surplus * min(self.cycles(rows) / self.kernel.cycles(rows), 1)

    def write(self, unit: Unit) -> str:
        own_scratch = f"scratch = (uint8_t *)scratch + core * {self.own_scratch};\n" * bool(self.own_scratch)
        return own_scratch + self.kernel.write(unit)


class ByValues(SharedKernel):
    """Each core takes half of a single row, with the kernel of a layer of that size."""

    def __init__(self, layer: FloatElementwise, half: Kernel) -> None:
        super().__init__(half, half.cpu, "values")
        self.layer = layer

    @staticmethod
    def half_of(layer: Layer) -> FloatElementwise | None:
        """In a single row, each operand is one value or has one for each output."""
        is_even_row = layer.output.rows == 1 and layer.output.size % 2 == 0
        if not (isinstance(layer, FloatElementwise) and is_even_row and len(layer.inputs) <= JOB_INPUTS):
            return None
        *inputs, output = (
            replace(each, shape=(-(-each.size // 2),), data=None) for each in (*layer.inputs, layer.output)
        )
        return replace(layer, inputs=tuple(inputs), output=output)

    def write(self, unit: Unit) -> str:
        moved = [f"input{position}" for position, each in enumerate(self.layer.inputs) if each.size > 1]
        steps = (f"{pointer} += core * {self.kernel.layer.output.size}" for pointer in (*moved, "output"))
        return ", ".join(steps) + ";\n" + super().write(unit)


class ByRows(SharedKernel):
    """The first core takes the first half of the rows. Both read the same weights at about the same time."""

    def __init__(self, kernel: Kernel, cpu: Cpu) -> None:
        super().__init__(kernel, cpu, "rows")

    @staticmethod
    def suits(kernel: Kernel) -> bool:
        """Rows must not depend on one another, and C that is not ours may not be reentrant."""
        layer = kernel.layer
        carries = kernel.accumulates_rows or layer.more_outputs or layer.overwrites
        is_plain = not (
            kernel.returns_status or kernel.takes_mailbox or isinstance(layer, Fallback | UserFunction)
        )
        has_room = 0 < len(layer.inputs) <= JOB_INPUTS
        return is_plain and has_room and not carries and bool(stepping_kernels([kernel]))

    def cycles(self, rows: int) -> float:
        drifts = isinstance(self.kernel, BandedConvolution) and rows > 1 and self.kernel.drift_stalls(rows)
        return super().cycles(-(-rows // 2)) + drifts

    def write(self, unit: Unit) -> str:
        add_arithmetic(unit)
        reaches = [reach_of(self.kernel, position) for position in range(len(self.layer.inputs))]
        return render("kernels/sharing/rows.c.j2", layer=self.layer, reaches=reaches) + super().write(unit)
