"""The steps of an audio front end before and after its Fourier transform."""

from collections.abc import Sequence

import numpy as np

from tvm_cmsis_ext.layers.elementwise import BinaryLayer
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.layer import Layer, rule
from tvm_cmsis_ext.layers.state import Remembering
from tvm_cmsis_ext.layers.tensor import Interval

_GAINS = 125  # three for 0 to 2, and then a parabola in every four for each longer bit length


def _outside(end: int, *numbers: int) -> str | None:
    return next((str(number) for number in numbers if not 0 <= number < end), None)


class Taper(BinaryLayer):
    """A window function: samples times weights, shifted right and saturated."""

    shift: int
    activation: Interval = Interval.of_type("int16")

    def formula(self, first: Formula, second: Formula) -> Formula:
        return (first * second >> self.shift).clamp(self.activation)

    @rule
    def shift_fits(self) -> str | None:
        """The shift is from 0 to 31."""
        return _outside(32, self.shift)


class AutoScale(Layer):
    """Shifts samples left until the loudest fills 15 bits. The second output is the shift."""


class Energy(Layer):
    """The squared magnitudes of the complex bins from `start` to before `end`, and 0 for the others."""

    start: int
    end: int

    @rule
    def bins_exist(self) -> str | None:
        """Input and output have the bins from the start to the end."""
        bins = min(self.input.size // 2, self.output.size)
        return None if 0 <= self.start <= self.end <= bins else f"{self.start} to {self.end} of {bins}"


class FilterBank(Layer):
    """Each channel is a weighted sum of neighbouring bins, in 64 bits."""

    starts: Sequence[int]  # each channel's first bin
    weights: Sequence[np.ndarray]

    @property
    def macs(self) -> int:
        return sum(map(len, self.weights))


class SquareRoot(Layer):
    """The nearest integer roots of input 0, shifted right by input 1. A root has half its square's bits."""

    @rule
    def shift_is_one_number(self) -> str | None:
        """All channels share one shift."""
        return None if self.inputs[1].size == 1 else f"shape {self.inputs[1].shape}"


class SpectralSubtraction(Remembering):
    """Takes a running estimate of the noise, input 1, off each channel. The second output is the next one."""

    signal_shares: Sequence[int]  # in the next estimate, for even and for odd channels
    noise_shares: Sequence[int]
    least_share: int  # of the signal, that remains
    share_bits: int  # the fraction bits of all shares
    noise_bits: int  # those of the estimate
    clamps_noise: bool  # the estimate never exceeds the signal

    @rule
    def settings_fit(self) -> str | None:
        """Smoothing factors and the remaining signal are not negative, and bit counts are from 0 to 31."""
        shares = (*self.signal_shares, *self.noise_shares, self.least_share)
        return _outside(2**31, *shares) or _outside(32, self.share_bits, self.noise_bits)


class GainControl(Layer):
    """PCAN: scales each channel by the gain that input 2 gives for its noise, input 1, and compresses it."""

    shift: int

    @rule
    def operands_fit(self) -> str | None:
        """Each channel has a noise estimate, the table has 125 entries, and the shift is from 0 to 63."""
        signal, noise, gains = (tensor.size for tensor in self.inputs)
        if noise < signal or gains < _GAINS:
            return f"{signal} channels, {noise} estimates and {gains} entries"
        return _outside(64, self.shift)


class ScaledLog(Layer):
    """`scale` times the natural logarithm of each value, once that is shifted left."""

    scale: int
    shift: int

    @rule
    def settings_fit(self) -> str | None:
        """The scale is not negative, and the correction is from 0 to 31 bits."""
        return _outside(2**31, self.scale) or _outside(32, self.shift)
