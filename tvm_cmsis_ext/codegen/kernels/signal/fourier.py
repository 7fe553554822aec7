"""The real Fourier transforms. Every round works in place in the output, but the first, which fills it."""

import numpy as np

from tvm_cmsis_ext.codegen.kernels.signal.butterflies import Butterflies
from tvm_cmsis_ext.codegen.kernels.signal.dsp import DspButterflies
from tvm_cmsis_ext.codegen.kernels.signal.helium import HeliumButterflies
from tvm_cmsis_ext.codegen.kernels.signal.kernel import SignalKernel, table
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers.signal.fourier import Fourier
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.unit import Unit

_FORMS: dict[Isa, type[Butterflies]] = {Isa.HELIUM: HeliumButterflies, Isa.DSP: DspButterflies}
_FEWEST_POINTS = 16  # in assembly: a vector for each leg
_PER_POINT = {"int16": guesses.INT16_POINT, "int32": guesses.INT32_POINT, "float32": guesses.FLOAT_POINT}
_ROUND_FRAME = 512  # unoptimised, a round in C has a slot for every complex value that it computes


class Transform(SignalKernel[Fourier]):
    def __init__(self, layer: Fourier, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.scratch_bytes = layer.is_inverse * layer.input.channels * layer.input.itemsize
        is_packed = layer.input.dtype == "int16" and all(each.radix in (2, 4) for each in layer.rounds)
        self.form = _FORMS.get(cpu.isa) if is_packed and layer.points >= _FEWEST_POINTS else None
        if not self.form:
            self.stack_bytes = _ROUND_FRAME

    def write(self, unit: Unit) -> str:
        layer = self.layer
        source, bins = ("bins", "bins") if layer.is_inverse else ("input0", "output")
        samples = layer.length if layer.is_inverse else layer.input.channels
        unit.helper(self._helper("points"))
        with unit.repeated(layer.input.size // layer.input.channels):
            rounds, mirror = (self._in_assembly if self.form else self._in_c)(unit, source, samples, bins)
            copy = self.copy(unit, "bins", "input0", layer.length + 2, 2) if layer.is_inverse else ""
        return self.rendered("fourier", rounds=rounds, mirror=mirror, copy=copy, **self._names)

    @property
    def _names(self) -> dict[str, object]:
        largest = None if self.element == "float" else self.layer.input.limits.high
        return {"point": f"point_{self.suffix}", "largest": largest}

    def _helper(self, template: str, **values: object) -> str:
        return render(f"kernels/signal/{template}.c.j2", element=self.element, **self._names, **values)

    def _in_assembly(self, unit: Unit, source: str, samples: int, bins: str) -> tuple[str, str]:
        assert self.form
        layer, (first, *later) = self.layer, self.layer.rounds

        def call(step: Butterflies, values: np.ndarray, *pointers: str) -> str:
            return unit.call(step.code, *pointers, unit.constant(f"{step.code.stem}_table", values))

        step = self.form(layer, "fft_start", f"Pads and reorders {samples} samples in a first round.", True)
        rounds = call(step, step.first_round(first.radix, samples), "output", source)
        for each in later:
            step = self.form(layer, "fft_round", f"Joins transforms of {each.span} points in fours.")
            rounds += call(step, step.later_round(each.span), "output")
        step = self.form(layer, "fft_mirror", "Combines each bin with its opposite.")
        return rounds, call(step, step.mirror(), bins)

    def _in_c(self, unit: Unit, source: str, samples: int, bins: str) -> tuple[str, str]:
        layer, dtype = self.layer, self.layer.input.dtype
        is_soft = dtype == "float32" and not self.cpu.has_fpu
        per_point = guesses.SOFT_FLOAT_POINT if is_soft else _PER_POINT[dtype]
        unit.compiled(per_point, layer.points * (len(layer.rounds) + 1))
        direction = "inverse" if layer.is_inverse else "forward"
        places = table(unit, "fft_places", layer.places)
        rounds = self.rendered("reorder", source=source, samples=samples, places=places)
        for radix, span in layer.rounds:
            name = f"{direction}_radix{radix}_{self.suffix}"
            roots = layer.roots(layer.points // radix * leg for leg in (1, 2)).tolist()
            unit.helper(
                self._helper("round", name=name, radix=radix, is_inverse=layer.is_inverse, roots=roots)
            )
            twiddles = unit.constant("fft_twiddles", layer.twiddles(radix, span)[1:]) if span > 1 else "NULL"
            rounds += f"{name}(output, POINTS, {span}, {twiddles});\n"
        twiddles = unit.constant("fft_twiddles", layer.mirror_twiddles)
        return rounds, self.rendered("mirror", bins=bins, twiddles=twiddles, **self._names)
