"""Softmax, and its logarithm."""

import math

import numpy as np

from tvm_cmsis_ext.layers import functions
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.layers.layer import VectorLayer, rule, typed
from tvm_cmsis_ext.layers.rescale import Rescale
from tvm_cmsis_ext.layers.rules import ScaledLayer, unless_output_has
from tvm_cmsis_ext.layers.tensor import Interval, Quantization

_SHARES = Interval(0, 32767)
# For each pair of input and output types: the output's steps from 0 to 1, and its zero point.
_OUTPUTS = {("int8", "int8"): (256, -128), ("int8", "int16"): (65536, -32768), ("int16", "int16"): (32768, 0)}


class ExponentialLayer(VectorLayer, ScaledLayer):
    """Sums exp(beta * input) over the last axis."""

    beta: float = 1.0

    @property
    def step(self) -> float:
        """What one step of the input adds to the exponent."""
        return float(np.float32(self.beta)) * self.input.scale

    @property
    def rescale(self) -> Rescale:
        """Takes input steps to exponents: in Q5 for int8, and in steps of 10/65535 for int16."""
        if self.input.dtype == "int16":
            return Rescale.of(self.step / (10 / 65535))
        return Rescale.of(min(self.step * 2**26, 2**31 - 1))

    @property
    def radius(self) -> int:
        """For an int8 input: the greatest distance below the largest code that counts."""
        return functions.input_radius(5, int(self.rescale.shifts[0]))

    def exponentials(self) -> np.ndarray:
        """For an int8 input: exp, in Q0, of each distance below the largest code."""
        distances = np.arange(256)
        inside = distances <= self.radius
        return inside * functions.exp_of_negative(self.rescale.apply(-distances * inside), 5)

    def _power(self, code: Formula) -> Formula:
        """Below 2**11 an exponential rounds to nothing in the sum and the output. One such ends the table."""
        powers = self.exponentials()
        return _by_distance(code, powers[: np.flatnonzero(powers >= 2**11).max() + 2])

    def _total(self, power: Formula) -> Formula:
        """The sum of a vector's powers, unsigned and in Q12. TFLM lets it wrap, and here it saturates."""
        term, depth = power.rounding_shift(12), self.input.channels
        if depth * term.bounds.high < 2**32:
            return term.across("add", depth)
        return term.across("saturating_add", depth, start=Formula.of(INT32.low)) ^ INT32.low


def _by_distance(code: Formula, table: np.ndarray) -> Formula:
    """The entry for a code's distance below the largest. The last stands for all beyond."""
    distance = (code.across("maximum") - code).known_within(Interval(0, 255))
    return distance.minimum(len(table) - 1).look_up(table.astype(np.int32))


def _reciprocal(divisor: Formula) -> Formula:
    """1 / (2 * divisor), for a divisor from 1/2 to 1. Both are in Q0."""
    x = functions.newton_reciprocal(divisor)
    return x.saturating_add(x).known_within(functions.HALF_TO_ONE)


def _interpolated(samples: np.ndarray, place: Formula) -> Formula:
    """A function of 0 to 65535, from 513 samples of it."""
    index = place >> 7
    below, above = index.look_up(samples), (index + 1).look_up(samples)
    return (((above - below) * (place & 127)).rounding_shift(7) + below).known_within(_SHARES)


def _logarithm(total: Formula) -> Formula:
    """TFLM's rational approximation, from a number of at least 1 in Q12 to Q5."""
    root, zeros = 2**0.25, total.leading_zeros()
    log_2, root_half, centre, alpha_n, alpha_d, alpha_i, alpha_f = (
        round(real * 2**31)
        for real in (math.log(2), root**-2, 1 / root, 11 / 240 * root, root / 20, 2 / root - root, root / 4)
    )
    # total = r * 2^power, for r within a fourth root of 2 of the centre. Of two tries, one is.
    more_zeros = total.high_multiply(root_half).leading_zeros()
    normal = (total << zeros - 1).known_within(functions.HALF_TO_ONE)
    first = normal.high_multiply(root_half)
    r = first.saturating_add(first).minimum(normal.saturating_add(normal & zeros - more_zeros))
    r = r.known_within(functions.HALF_TO_ONE)
    power = (49 - zeros * 4).maximum(51 - more_zeros * 4) << 23

    excess = (r - centre).known_within(Interval(-(2**29) + 1, 2**29 - 1))
    mean, q = (excess + 1 >> 1) + centre, excess.apply("multiply", 2)
    square = q.high_multiply(q)
    numerator = r.high_multiply(q) + q.high_multiply(square).high_multiply(alpha_n)
    beyond_one = (q + square.high_multiply(alpha_d) + alpha_i).high_multiply(mean) + q.high_multiply(alpha_f)
    quotient = (
        (numerator + (numerator >> 31))
        .rounding_shift(6)
        .high_multiply(_reciprocal((beyond_one >> 1) + 2**30))
    )
    return ((power.high_multiply(log_2) + quotient) * 2).known_within(Interval(0, 9 << 26))


class Softmax(ExponentialLayer):
    """Softmax of beta * input over the last axis."""

    def formula(self, code: Formula) -> Formula:
        if self.input.dtype == "int16":
            return self._int16_formula(code)
        total = self._total(power := self._power(code))
        headroom = total.leading_zeros()
        scale = _reciprocal(((total << headroom) >> 1) & INT32.high)
        shift = (42 - 8 * self.output.itemsize - headroom).clamp(Interval(0, 31))
        steps = ((power.high_multiply(scale) >> shift).known_within(Interval(0, 2**18)) + 1) >> 1
        return (steps + self.output.zero_point).clamp(self.output.limits)

    def _int16_formula(self, code: Formula) -> Formula:
        exponentials, reciprocals = functions.softmax_tables()
        below = (code - code.across("maximum")).known_within(Interval(-65535, 0))
        power = _interpolated(
            exponentials, (below.rescale(self.rescale) + 65535).clamp(Interval(0, 65535))
        ).kept()
        total = power.across("add", self.input.channels)
        shift = (total.leading_zeros() - 1).known_within(Interval(0, 16))
        fraction = (total << shift).known_within(functions.HALF_TO_ONE).rounding_shift(14) - 2**16
        scale = _interpolated(reciprocals, fraction.minimum(65535)) << shift
        return (power * 2).high_multiply(scale).clamp(_SHARES)

    def outputs_by_lead(self) -> np.ndarray:
        """For int8 pairs: the output of a code that exceeds the other by -255, and so on up to 255."""
        leads = np.arange(-255, 256)
        pairs = 127 - np.maximum(np.stack([-leads, leads], axis=1), 0)
        return (
            self.formula(Formula.operand(0, self.input.limits))
            .evaluate([pairs])[:, 0]
            .astype(self.output.dtype)
        )

    @rule
    def types_are_supported(self) -> str | None:
        """The input is int8 or int16, and the output is of its type or int16."""
        types = self.input.dtype, self.output.dtype
        return None if types in _OUTPUTS else " to ".join(types)

    @rule
    def output_spans_zero_to_one(self) -> str | None:
        """The output has scale 1/256 and zero point -128 in int8. In int16 it has 1/32768 and 0, or
        1/65536 and -32768 for an int8 input."""
        return unless_output_has(self, *_OUTPUTS[self.input.dtype, self.output.dtype])

    @rule
    def step_is_in_range(self) -> str | None:
        """Beta times the input's scale is above 2^-26, and for int16 below 4."""
        fits = 2**-26 < self.step < (4 if self.input.dtype == "int16" else math.inf)
        return None if fits else f"beta {self.beta:g} and scale {self.input.scale:g}"

    @rule
    def int16_sum_fits(self) -> str | None:
        """An int16 softmax spans at most 65,536 values."""
        return (
            f"{self.input.channels}" if self.input.dtype == "int16" and self.input.channels > 2**16 else None
        )


class LogSoftmax(ExponentialLayer):
    """The logarithm of softmax over the last axis."""

    def formula(self, code: Formula) -> Formula:
        total, losses = self._total(self._power(code)), self.losses()
        if total.bounds.low < 0:  # being unsigned
            total = ((total ^ INT32.low).minimum(-1) ^ INT32.low).known_within(Interval(0, INT32.high))
        loss = _by_distance(code, losses[: np.flatnonzero(losses < losses.max()).max(initial=-1) + 2])
        steps = loss.apply("add", _logarithm(total) + 2**21) >> 22
        return steps.clamp(Interval(0, 255)) ^ 127  # 127 - steps, in the byte that is stored

    def losses(self) -> np.ndarray:
        """What each distance below the largest code takes from the output, in Q5, up to its whole span."""
        distances, span = np.arange(256), 16 << 26
        inside = distances <= self.radius
        return np.where(inside, np.minimum(-self.rescale.apply(-distances * inside), span), span)

    types_are_int8 = typed("int8")

    @rule
    def output_spans_sixteen(self) -> str | None:
        """The output has scale 1/16 and zero point 127, and the input's scale is above 2^-26."""
        if self.output.quantization == Quantization(1 / 16, 127) and self.step > 2**-26:
            return None
        return f"scale {self.output.scale:g} and zero point {self.output.zero_point}, from {self.step:g}"
