"""Kernels for the steps of an audio front end around its Fourier transform."""

import math

import numpy as np

from tvm_cmsis_ext.codegen.kernels.signal import routines
from tvm_cmsis_ext.codegen.kernels.signal.kernel import SignalKernel, table
from tvm_cmsis_ext.codegen.kernels.tuned import has_assembly
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import signal
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.unit import Unit

_LOG_SEGMENTS = 128


def _use_wide_arithmetic(
    unit: Unit, values: int, plain: guesses.Guess, products: int = 0, lengths: int = 0
) -> None:
    """Counts, for each value, its plain instructions and so many calls of `wide_product` and `bit_length`."""
    unit.helper(render("kernels/signal/wide.c.j2"))
    unit.compiled(plain, values)
    unit.compiled(guesses.WIDE_PRODUCT, values * products)
    unit.compiled(guesses.BIT_LENGTH, values * lengths)


class Scaling(SignalKernel[signal.AutoScale]):
    def write(self, unit: Unit) -> str:
        count = self.layer.input.size
        grouped = count - count % routines.SAMPLES_A_TURN if has_assembly(self.isa) else 0
        _use_wide_arithmetic(unit, count - grouped, guesses.SCALED_SAMPLE)
        measure = scale = ""
        if grouped:
            measure = unit.call(routines.loudness(self.isa, grouped), "output1", "input0")
            scale = unit.call(routines.amplify(self.isa, grouped), "output", "input0", "shift")
        return self.rendered("auto_scale", grouped=grouped, measure=measure, scale=scale)


class Squares(SignalKernel[signal.Energy]):
    def write(self, unit: Unit) -> str:
        start, end = self.layer.start, self.layer.end
        grouped = (end - start) - (end - start) % routines.BINS_A_TURN if has_assembly(self.isa) else 0
        unit.compiled(guesses.SQUARED_BIN, end - start - grouped)
        unit.compiled(guesses.CLEARED_BIN, self.layer.output.size - (end - start))
        pointers = f"output + {start}", f"input0 + {2 * start}"
        call = unit.call(routines.squares(self.isa, grouped), *pointers) if grouped else ""
        return self.rendered("energy", rest=start + grouped, call=call)


class BandSums(SignalKernel[signal.FilterBank]):
    def write(self, unit: Unit) -> str:
        layer, weights = self.layer, np.concatenate(self.layer.weights)
        bands = np.column_stack([layer.starts, list(map(len, layer.weights))])
        is_short = weights.min() >= 0 and max(weights.max(), bands.max()) < 2**16
        if is_short and self.isa is Isa.HELIUM:
            tables = (
                unit.constant(*each)
                for each in (("bands", bands.astype("u2")), ("weights", weights.astype("u2")))
            )
            return unit.call(routines.band_sums(bands[:, 1]), "output", "input0", *tables)
        _use_wide_arithmetic(unit, weights.size, guesses.BAND_WEIGHT, products=1)
        unit.compiled(guesses.BAND_SUM, len(bands))
        symbols = {"bands": table(unit, "bands", bands), "weights": table(unit, "weights", weights)}
        return self.rendered("filter_bank", is_short=is_short, **symbols)


class Roots(SignalKernel[signal.SquareRoot]):
    def write(self, unit: Unit) -> str:
        _use_wide_arithmetic(unit, self.layer.input.size, guesses.SQUARE_ROOT, products=1, lengths=1)
        roots = [math.isqrt(2 * top + 1 << 23) for top in range(64, 256)]
        return self.rendered("square_root", guesses=table(unit, "roots", roots))


class Denoising(SignalKernel[signal.SpectralSubtraction]):
    def write(self, unit: Unit) -> str:
        _use_wide_arithmetic(unit, self.layer.input.size, guesses.DENOISED_BAND, products=3)
        return self.rendered("spectral_subtraction")


class Gains(SignalKernel[signal.GainControl]):
    def write(self, unit: Unit) -> str:
        _use_wide_arithmetic(unit, self.layer.input.size, guesses.CONTROLLED_GAIN, products=1, lengths=1)
        return self.rendered("gain_control")


class Logarithms(SignalKernel[signal.ScaledLog]):
    def write(self, unit: Unit) -> str:
        _use_wide_arithmetic(unit, self.layer.input.size, guesses.LOGARITHM, lengths=1)
        fractions = np.linspace(0, 1, _LOG_SEGMENTS + 1)
        bulges = np.rint(2**16 * (np.log2(1 + fractions) - fractions)).astype(int)
        return self.rendered("log", bulges=table(unit, "log_bulges", bulges), ln_2=round(2**16 * math.log(2)))
