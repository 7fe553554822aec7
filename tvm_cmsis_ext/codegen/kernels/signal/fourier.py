"""The Fourier transforms. The first round fills a buffer of points, and all later steps work in that.

Every step leaves the points in one layout, so each is written in the widest form that suits it, or in C.
"""

import itertools
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.kernels.loops import block
from tvm_cmsis_ext.codegen.kernels.signal.bands import weighed_sums
from tvm_cmsis_ext.codegen.kernels.signal.butterflies import Butterflies
from tvm_cmsis_ext.codegen.kernels.signal.dsp import DspButterflies
from tvm_cmsis_ext.codegen.kernels.signal.floats.fpu import FpuButterflies, PairingFpuButterflies
from tvm_cmsis_ext.codegen.kernels.signal.floats.helium import HeliumFloatButterflies
from tvm_cmsis_ext.codegen.kernels.signal.floats.rounds import FloatButterflies
from tvm_cmsis_ext.codegen.kernels.signal.helium import HeliumButterflies
from tvm_cmsis_ext.codegen.kernels.signal.kernel import SignalKernel, table
from tvm_cmsis_ext.codegen.writers import literals
from tvm_cmsis_ext.layers.signal import SparseDense, Spectrogram
from tvm_cmsis_ext.layers.signal.fourier import LARGEST_FAST_RADIX, Fourier, Round
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.unit import ROWS, Unit

_INT16_FORMS: dict[Isa, type[Butterflies]] = {Isa.HELIUM: HeliumButterflies, Isa.DSP: DspButterflies}
_FEWEST_POINTS = 16  # in int16 assembly: a vector for each leg
_PER_POINT = {"int16": guesses.INT16_POINT, "int32": guesses.INT32_POINT, "float32": guesses.FLOAT_POINT}
_BUTTERFLIES = {2: (4, 0), 3: (12, 4), 4: (16, 0), 5: (32, 16)}  # their sums and products, by radix
_ROUND_FRAME = 512  # unoptimised, a round in C has a slot for every complex value that it computes


class _Walk(NamedTuple):
    """How the frames of a call lie in its input."""

    frames: str  # a count in C
    hop: int
    signal_step: int = 0  # if each row is a signal with frames of its own


class Transform(SignalKernel[Fourier]):
    takes_row_ranges = True

    def __init__(self, layer: Fourier, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.forms = _forms_for(layer, cpu)
        self.is_power = isinstance(layer, Spectrogram) and layer.is_power
        self.bands = layer.bands if isinstance(layer, Spectrogram) else None
        largest = max(radix for radix, _ in layer.rounds)
        sizes = {  # in values, of what lies in scratch
            "points": layer.length * self.is_power,
            "powers": (layer.points + 1) * (self.bands is not None),
            "bins": (layer.length + 2) * (layer.is_inverse and layer.is_real),
            "legs": 2 * largest * (largest > LARGEST_FAST_RADIX),
        }
        starts = itertools.accumulate(sizes.values(), initial=0)
        self.areas = {name: start for (name, size), start in zip(sizes.items(), starts, strict=False) if size}
        self.scratch_bytes = sum(sizes.values()) * layer.input.itemsize
        self.work = "points" if self.is_power else "output"
        self.powers = "powers" if "powers" in self.areas else "output" if self.is_power else ""
        if not self.forms or "legs" in self.areas:
            self.c_stack_bytes = _ROUND_FRAME

    def write(self, unit: Unit) -> str:
        layer, (first, *later) = self.layer, self.layer.rounds
        has_bins, frames = (
            "bins" in self.areas,
            layer.output.size // layer.output.channels // layer.output.rows,
        )
        unit.helper(self.rendered("points"))
        with unit.repeated(ROWS * frames):
            unit.compiled(guesses.TRANSFORM)
            steps = {
                "rounds": self._first_round(unit, first.radix, "bins" if has_bins else "frame")
                + "".join(self._later_round(unit, each) for each in later),
                "mirror": self._mirror(unit, "bins" if has_bins else self.work) if layer.is_real else "",
                "copy": self.copy(unit, "bins", "frame", layer.length + 2, 2) if has_bins else "",
                "bands": "" if self.bands is None else weighed_sums(unit, self.bands, "output", "powers"),
            }
        return self.rendered("fourier", areas=self.areas, walk=self._walk(frames), **steps)

    def rendered(self, template: str, **values: object) -> str:
        largest = None if self.element == "float" else self.layer.input.limits.high
        names = {"point": f"point_{self.suffix}", "work": self.work, "powers": self.powers}
        return super().rendered(template, largest=largest, **names, **values)

    def _walk(self, frames: int) -> _Walk:
        """`frames` make a row of the output."""
        layer, count = self.layer, "rows" if frames == 1 else f"rows * {frames}"
        if not isinstance(layer, Spectrogram):
            return _Walk(count, layer.input.channels)
        signals, samples, _ = layer.input.shape
        if signals > 1:
            return _Walk(str(frames), layer.hop, samples) if frames > 1 else _Walk(count, samples)
        return _Walk(count, layer.hop)

    def _form(self, radix: int, run: int) -> type[Butterflies] | None:
        return next((form for form in self.forms if form.takes(radix, run)), None)

    def _call(self, unit: Unit, step: Butterflies, values: np.ndarray, *pointers: str) -> str:
        return unit.call(step.code, *pointers, unit.constant(f"{step.code.stem}_table", values))

    def _first_round(self, unit: Unit, radix: int, source: str) -> str:
        layer = self.layer
        gains = layer.gains if self.element == "float" else np.ones(1)
        if not (form := self._form(radix, layer.points // radix)):
            self._count_c(unit, 0, 2 * bool((gains != 1).any()))
            window = unit.constant("window", gains) if len(gains) > 1 else ""
            gain = literals.real_operand(gains[0]) if gains[0] != 1 else ""
            places = table(unit, "fft_places", layer.places)
            reorder = self.rendered("reorder", source=source, places=places, window=window, gain=gain)
            return reorder + self._round_in_c(unit, radix, 1)
        others = [f"const {self.element} *samples", *["const float *window"] * (len(gains) > 1)]
        step = form(
            layer, "fft_start", f"Pads and reorders {layer.samples} samples in a first round.", *others
        )
        pointers = [self.work, source]
        if isinstance(step, FloatButterflies) and len(gains) > 1:
            pointers.append(unit.constant("window", step.window(radix)))
        return self._call(unit, step, step.first_round(radix), *pointers)

    def _later_round(self, unit: Unit, joining: Round) -> str:
        if not (form := self._form(*joining)):
            return self._round_in_c(unit, *joining)
        step = form(
            self.layer, "fft_round", f"Joins each {joining.radix} transforms of {joining.span} points."
        )
        return self._call(unit, step, step.later_round(*joining), self.work)

    def _mirror(self, unit: Unit, bins: str) -> str:
        layer = self.layer
        if not (form := self._form(2, layer.points // 2 if layer.points % 2 == 0 else 1)):
            self._count_c(unit, 5 + self.is_power, 2 + 2 * self.is_power)
            twiddles = unit.constant("fft_twiddles", layer.mirror_twiddles)
            return self.rendered("mirror", bins=bins, twiddles=twiddles)
        if self.is_power and issubclass(form, FloatButterflies):
            last = form(
                layer, "fft_powers", "Gives the power of each bin and of its opposite.", "float *powers"
            )
            return self._call(unit, last, last.powers(), bins, self.powers)
        step = form(layer, "fft_mirror", "Combines each bin with its opposite.")
        return self._call(unit, step, step.mirror(), bins)

    def _round_in_c(self, unit: Unit, radix: int, span: int) -> str:
        layer = self.layer
        twiddles = unit.constant("fft_twiddles", layer.twiddles(radix, span)[1:]) if span > 1 else "NULL"
        roots, arguments = (
            layer.roots(range(0, layer.points, layer.points // radix)),
            f"{self.work}, POINTS, {span}",
        )
        self._count_c(unit, *_operations(radix, span), 1 if radix <= LARGEST_FAST_RADIX else radix)
        if radix > LARGEST_FAST_RADIX:
            unit.helper(self.rendered("prime_round"))
            circle = unit.constant("fft_roots", roots)
            return f"prime_radix_f32({arguments}, {twiddles}, {radix}, {circle}, legs);\n"
        name = f"{'inverse' if layer.is_inverse else 'forward'}_radix{radix}_{self.suffix}"
        unit.helper(
            self.rendered(
                "round", name=name, radix=radix, is_inverse=layer.is_inverse, roots=roots[1:].tolist()
            )
        )
        return f"{name}({arguments}, {twiddles});\n"

    def _count_c(self, unit: Unit, sums: float, products: float, passes: int = 1) -> None:
        """A step in C, with so many operations on floats for each point."""
        if self.element == "float" and not self.cpu.has_fpu and self.isa is not Isa.HOST:
            unit.compiled(guesses.SOFT_SUM, sums * self.layer.points)
            unit.compiled(guesses.SOFT_PRODUCT, products * self.layer.points)
        unit.compiled(_PER_POINT[self.layer.input.dtype], passes * self.layer.points)


class SparseSums(SignalKernel[SparseDense]):
    takes_row_ranges = True

    def write(self, unit: Unit) -> str:
        (outputs, depth), output = self.layer.weights.shape, self.layer.output
        vectors = output.size // outputs // output.rows
        with unit.repeated(ROWS * vectors):
            sums = weighed_sums(unit, self.layer.weights, "output", "input0")
        steps = f"input0 += {depth}, output += {outputs}"
        return block(f"for (int left = rows * {vectors}; left; left--, {steps})", sums)


def _operations(radix: int, span: int) -> tuple[float, float]:
    """The sums and the products that a round in C takes for each point."""
    if radix > LARGEST_FAST_RADIX:  # each result meets each twiddled leg
        return 4 * radix, 4 * radix
    twiddled, (sums, products) = (radix - 1) * (span - 1) / span, _BUTTERFLIES[radix]
    return (sums + 2 * twiddled) / radix, (products + 4 * twiddled) / radix


def _forms_for(layer: Fourier, cpu: Cpu) -> list[type[Butterflies]]:
    """The widest first. Helium's floats fuse their products, and so do not round as TFLM's."""
    if layer.input.dtype == "float32":
        vectors = [HeliumFloatButterflies] if cpu.has_float_helium and not layer.follows_tflm else []
        return [*vectors, PairingFpuButterflies if cpu.timing.is_dual_issue else FpuButterflies] * cpu.has_fpu
    is_packed = layer.input.dtype == "int16" and all(each.radix in (2, 4) for each in layer.rounds)
    return (
        [_INT16_FORMS[cpu.isa]]
        if is_packed and layer.points >= _FEWEST_POINTS and cpu.isa in _INT16_FORMS
        else []
    )
