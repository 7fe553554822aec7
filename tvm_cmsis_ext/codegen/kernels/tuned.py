"""What the kernels that have a Helium, a DSP and a portable form share."""

import re
from functools import cached_property

from tvm_cmsis_ext.layers.layer import AnyLayer
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.kernel import Kernel

_FORMS = {Isa.HELIUM: "helium", Isa.DSP: "dsp", Isa.THUMB1: "thumb1"}


def has_assembly(isa: Isa) -> bool:
    """For every unweighted layer. Thumb-1 has it only for sweeps."""
    return isa in (Isa.HELIUM, Isa.DSP)


class TunedKernel(Kernel[AnyLayer]):
    variant = ""  # the end of its name

    def __init__(self, layer: AnyLayer, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.isa = cpu.isa
        words = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", type(layer).__name__).lower()
        self.operator = f"{words}_s{8 * min(layer.input.itemsize, layer.output.itemsize)}"

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        """Only a trial shows whether a formula fits the registers. One that does not becomes C."""
        form = _FORMS.get(self.isa) if self.trial.routines else None
        return f"{form or 'portable'}_{self.operator}{self.variant}"
