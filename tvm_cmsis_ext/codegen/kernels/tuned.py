"""What the kernels that have a Helium, a DSP and a portable form share."""

import re
from functools import cached_property

from tvm_cmsis_ext.layers import Tensor
from tvm_cmsis_ext.layers.floats import FloatLayer
from tvm_cmsis_ext.layers.layer import AnyLayer
from tvm_cmsis_ext.layers.unquantized import ToFloatLayer
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.kernel import Kernel

_FORMS = {Isa.HELIUM: "helium", Isa.DSP: "dsp", Isa.THUMB2: "portable", Isa.THUMB1: "thumb1"}
_SOFT_FLOAT_DEPTH = 3  # C frames: a layer's function, a function of <math.h>, and the soft-float routines


def has_assembly(isa: Isa) -> bool:
    """Whether there are routines for more than plain sweeps."""
    return isa in (Isa.HELIUM, Isa.DSP)


def suffix_of(tensor: Tensor) -> str:
    """As in s8, u32 and f32."""
    return f"{tensor.dtype[0].replace('i', 's')}{8 * tensor.itemsize}"


class TunedKernel(Kernel[AnyLayer]):
    operator = ""  # the middle of its name, if that is not the layer's own
    named_input: int | None = None  # whose type ends its name, if that is not the narrower of in and out
    variant = ""  # the end of its name

    def __init__(self, layer: AnyLayer, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.isa = cpu.isa
        words = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=\d)(?=[A-Z])", "_", type(layer).__name__).lower()
        self.is_real = isinstance(layer, FloatLayer | ToFloatLayer)
        dtype = "f32" if self.is_real else f"s{8 * min(layer.input.itemsize, layer.output.itemsize)}"
        if self.named_input is not None:
            dtype = suffix_of(layer.inputs[self.named_input])
        self.operator = self.operator or f"{words.removeprefix('float_')}_{dtype}"
        if self.is_real and not cpu.has_fpu:
            self.call_depth = _SOFT_FLOAT_DEPTH

    @property
    def worst_surplus(self) -> float:
        return float(self.trial.worst_surplus(self.stepped_rows))

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        """Only a trial shows which unit can compute a formula. If none can, it becomes C."""
        forms = (
            "fpu" if each.stem.startswith("fpu") else _FORMS[each.isa]
            for each in self.trial.routines.values()
        )
        return f"{next(forms, 'portable')}_{self.operator}{self.variant}"
