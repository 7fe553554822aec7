"""The logistic function and tanh in int16, for formats that define them in float."""

import numpy as np

from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.layer import IntegerLayer, rule
from tvm_cmsis_ext.layers.rescale import Rescale
from tvm_cmsis_ext.layers.rules import ScaledLayer
from tvm_cmsis_ext.layers.unary import UnaryLayer

_PIECES_PER_UNIT, _PIECES = 32, 416  # the last ends where the logistic function is 2e-6 short of 1
_FRACTION_BITS, _HEIGHT_BITS = 14, 22
_FARTHEST = 1.4  # steps from the real result. However that is rounded, the codes then differ by one at most.


def _logistic(reals: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(reals / 2)) / 2


def _knots() -> np.ndarray:
    """logistic - 1/2 between the pieces, raised by half of what each chord sags. All layers share them."""
    places, half = np.arange(_PIECES + 1) / _PIECES_PER_UNIT, 0.5 / _PIECES_PER_UNIT
    sags = _logistic(places) - (_logistic(places - half) + _logistic(places + half)) / 2
    return np.rint((_logistic(places) - 0.5 + sags / 2) * 2**_HEIGHT_BITS).astype(np.int32)


class FineSigmoid(UnaryLayer, IntegerLayer, ScaledLayer):
    """Unlike `Logistic` and `Tanh`, it takes any quantization, and stays within a step of float."""

    is_tanh: bool  # tanh(x) is 2 * logistic(2x) - 1

    @property
    def _stretch(self) -> int:
        return 2 if self.is_tanh else 1

    def formula(self, code: Formula) -> Formula:
        steps, knots = code - self.input.zero_point, _knots()
        pieces_per_step = self.input.scale * self._stretch * _PIECES_PER_UNIT
        place = (abs(steps) * 2**15).high_multiply(round(pieces_per_step * 2 ** (_FRACTION_BITS + 16)))
        place = place.minimum((_PIECES << _FRACTION_BITS) - 1)
        piece, fraction = place >> _FRACTION_BITS, place & (2**_FRACTION_BITS - 1)
        rise = piece.look_up(np.diff(knots).astype(np.uint16)) * fraction
        height, sign = piece.look_up(knots) + (rise >> _FRACTION_BITS), steps >> 31
        value = (height ^ sign) - sign + (0 if self.is_tanh else 2**_HEIGHT_BITS // 2)
        to_output = Rescale.of(self._stretch / 2**_HEIGHT_BITS / self.output.scale)
        return value.requantize(to_output, self.output.zero_point, self.output.limits)

    @rule
    def is_within_a_step(self) -> str | None:
        """The input's scale is below 1/32, and the output's is coarse enough for interpolation to be within a
        step on every code: about 2^-17 for the logistic function, and 2^-16 for tanh."""
        if self.input.scale >= 1 / 32 or self.output.scale < 2.0**-_HEIGHT_BITS:
            return f"scales {self.input.scale:g} and {self.output.scale:g}"
        reals = (self.input_codes - self.input.zero_point) * self.input.scale
        exact = (np.tanh if self.is_tanh else _logistic)(reals) / self.output.scale + self.output.zero_point
        error = np.abs(self.evaluate(self.input_codes) - exact.clip(*self.output.limits)).max()
        return None if error <= _FARTHEST else f"an error of {error:.1f} steps"
