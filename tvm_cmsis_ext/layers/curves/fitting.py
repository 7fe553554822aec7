"""Finds the fastest shape, and its constants, that comes within a step of a response."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_cmsis_ext.layers.curves.layer import Curve
from tvm_cmsis_ext.layers.curves.polyline import Polyline
from tvm_cmsis_ext.layers.curves.response import LANDMARKS, Response, Ruler
from tvm_cmsis_ext.layers.curves.shapes import Bent, CurveShape, Gated, Ramped, Straight, Tabulated
from tvm_cmsis_ext.layers.formula import INT32
from tvm_cmsis_ext.layers.tensor import Interval, Tensor

# In output steps, from the unrounded value. Up to 1.5, the code is at most one from the exact code.
_FARTHEST = 1.0
_SAG = 0.3  # the share of that which a polyline's pieces may take
_PROBES, _FEWEST_PROBES = 2**17, 256  # for a layer, and for each of its channels
_GATE_TABLES = (2, 2**8, 2**9, 2**10, 2**11, 2**12)
_MOST_GATED_STEPS = 2**12  # from the lowest output to the highest, for which halfwords may be fine enough
_HALFWORDS, _FINE_CODES = Interval.of_type("int16"), Interval(-(2**22), 2**22 - 1)
_HEIGHT_FRACTION_BITS = 4


@dataclass(frozen=True, eq=False)
class Fit:
    ruler: Ruler
    shape: CurveShape
    constants: dict[str, np.ndarray]  # for each channel

    @classmethod
    def of(cls, ruler: Ruler, shape: CurveShape, **constants: np.ndarray) -> "Fit":
        whole = {name: np.rint(values).clip(-INT32.high, INT32.high) for name, values in constants.items()}
        return cls(ruler, shape, {name: _narrowest(values) for name, values in whole.items()})

    @property
    def varying(self) -> dict[str, np.ndarray]:
        return {name: values for name, values in self.constants.items() if (values != values[0]).any()}

    def fields(self, response: Response) -> dict[str, Any]:
        """The fields of a `Curve` whose inputs are the codes and then the `varying` constants."""
        varying = tuple(self.varying)
        uniform = tuple((name, int(each[0])) for name, each in self.constants.items() if name not in varying)
        limits = {"codes": self.ruler.limits, "activation": response.limits}
        return {"shape": self.shape, "varying": varying, "uniform": uniform, **limits}

    def error(self, response: Response, reals: np.ndarray) -> float:
        """The fit's largest error at `reals`, in output steps."""
        source = Tensor("", reals.shape, self.ruler.dtype)
        constants = (Tensor("", each.shape, each.dtype.name, data=each) for each in self.varying.values())
        layer = Curve(inputs=(source, *constants), output=source, **self.fields(response))
        codes = layer.evaluate(self.ruler.codes(reals), *self.varying.values())
        return float(np.abs(codes - response.codes(reals)).max())


def fit_to_codes(response: Response, ruler: Ruler) -> Fit | None:
    """The fastest fit that reads codes which the model has."""
    reals = ruler.reals(ruler.codes(_probes(response, ruler)))
    if reals.shape[1] * (ruler.limits.high - ruler.limits.low) < 2 * _PROBES:
        reals = ruler.reals(np.arange(ruler.limits.low, ruler.limits.high + 1)[:, None])
    return _first_close(_general(response, ruler), response, reals)


def fit_to_sums(response: Response, sums: Ruler, most_gain: float) -> Fit | None:
    """The fastest fit after a weighted layer, which rounds each sum to at most `most_gain` codes of it."""
    finest = sums.units / most_gain

    def fits() -> Iterator[Fit]:
        yield from _gated(response, finest)
        for limits in (_HALFWORDS, _FINE_CODES):
            yield from _general(response, _spanning(response, sums, limits))

    reals = sums.reals(np.rint((_probes(response, sums) - sums.origins) / sums.units))
    return _first_close((fit for fit in fits() if (fit.ruler.units >= finest).all()), response, reals)


def _first_close(fits: Iterator[Fit], response: Response, reals: np.ndarray) -> Fit | None:
    trials = reals[::16], reals  # the first turns most fits away
    return next((fit for fit in fits if all(fit.error(response, x) <= _FARTHEST for x in trials)), None)


def _probes(response: Response, ruler: Ruler) -> np.ndarray:
    """Values of x for each channel: across its live stretch, at landmarks, and on both sides of each jump."""
    (low, high), channels = response.live_ends, len(response.factors)
    count = max(_PROBES // channels, _FEWEST_PROBES)
    shares = (np.arange(count)[:, None] + np.random.default_rng(0).random((count, channels))) / count
    landmarks = LANDMARKS[:: 1 + 4 * _FEWEST_PROBES // count, None].clip(*response.ends)
    sides = ((response.jumps[:, None] + side * ruler.units).clip(*response.ends) for side in (-1, 0, 1))
    return np.vstack([low + (high - low) * shares, landmarks, *sides, response.ends])


def _spanning(response: Response, sums: Ruler, limits: Interval) -> Ruler:
    """Codes that cover each channel's live stretch. Origins are whole sums, which a bias can take in."""
    low, high = response.live_ends
    origins = sums.reals(np.rint(((low + high) / 2 - sums.origins) / sums.units))
    # Codes finer than the sums help only the arithmetic after them, and cost the layer a left shift.
    finest = (
        sums.units
        if limits == _HALFWORDS
        else np.maximum(sums.units / 64, np.ptp(response.ends, axis=0) / 2**27)
    )
    return Ruler(np.maximum(np.maximum(high - origins, origins - low) / limits.high, finest), origins, limits)


def _gated(response: Response, finest: np.ndarray) -> Iterator[Fit]:
    if np.ptp(response.terms) or response.terms[0] % 1 or response.factors.min() <= 0:
        return
    if response.heights(np.zeros(1)).any():
        return

    def gates(reals: np.ndarray) -> np.ndarray:
        return np.nan_to_num(response.heights(reals) / reals).clip(-1, 1)

    reals = LANDMARKS[LANDMARKS != 0]
    settled = np.where(reals < 0, *gates(reals[[0, -1]]))
    radius = math.ceil(np.abs(reals[np.abs((gates(reals) - settled) * reals) > 2**-14]).max(initial=1))
    fits_halfwords = response.limits.high - response.limits.low <= _MOST_GATED_STEPS
    if (slope := np.diff(gates(np.array([-0.5, 0.5]))).item()) > 0:
        if fits_halfwords:
            yield _gated_within(0.5 / slope, response, None)
        yield from _ramped(slope, response, finest)
    for size in _GATE_TABLES if fits_halfwords else ():
        table = np.rint(gates(((np.arange(size) + 0.5) * 2 / size - 1) * radius) * 2**15)
        table[[0, -1]] = np.rint(settled[[0, -1]] * 2**15)  # these stand for all that lies beyond
        yield _gated_within(radius, response, table.clip(None, 2**15 - 1).astype(np.int16))


def _gated_within(radius: float, response: Response, gates: np.ndarray | None) -> Fit:
    # The more units an output step has, the more the factor's own rounding shows in large outputs.
    units_per_step = 16 if response.limits.high - response.limits.low < 2**9 else 8
    finest = np.maximum(1 / response.factors / units_per_step, np.abs(response.live_ends).max(axis=0) / 32767)
    powers = np.ceil(np.log2(finest / radius * 2**15)).astype(int)
    # Shifted codes must fit 32 bits. A channel with a lower power has steps too fine to matter, or fails.
    powers = powers.clip(min(powers.max(), 14) - 14, 14)
    shift, units = max(-int(powers.min()), 0), radius * 2.0 ** (powers - 15)
    return Fit.of(
        Ruler(units, np.zeros_like(units), _HALFWORDS),
        Gated(shift, gates),
        power=powers,
        factor=np.minimum(units * response.factors * 2**15, 2**15 - 1),
        term=response.terms,
    )


def _ramped(slope: float, response: Response, finest: np.ndarray) -> Iterator[Fit]:
    """The codes hold every sum, so the layer before need not clamp them."""
    bits = 28 - math.frexp((np.abs(response.ends) * response.factors).max())[1]
    bits = min(bits, -math.frexp((finest * response.factors).max())[1])
    units = 2.0**-bits / response.factors
    gate_bits = min(-math.frexp(slope * units.max())[1], 30)
    if bits > 0 and gate_bits > 0:
        ruler, gains = Ruler(units, np.zeros_like(units), INT32), slope * units * 2.0 ** (31 + gate_bits)
        yield Fit.of(ruler, Ramped(bits, gate_bits), gain=gains, term=response.terms)


def _general(response: Response, ruler: Ruler) -> Iterator[Fit]:
    channels, code_bits = np.ones_like(response.factors), ruler.limits.high.bit_length() + 1
    gain_bits = 0 if code_bits == 8 and response.limits.high < 2**7 else code_bits
    with np.errstate(all="ignore"):
        below, middle, above = response.function(np.array([[-1], [0], [1]]) * channels) * response.factors
        left, right, terms = middle - below, above - middle, middle + response.terms + 0.5
    if np.isfinite([left, right]).all():
        yield _straight(ruler, gain_bits, left, right, terms)
    if fit := _tabulated(response, ruler, gain_bits):
        yield fit


def _line(
    ruler: Ruler, gain_bits: int, slopes: np.ndarray, intercepts: np.ndarray | float
) -> dict[str, np.ndarray]:
    """The constants with which `Straight.line` gives slopes * x + intercepts."""
    gains = slopes * ruler.units * 2.0**gain_bits
    return {"gain": gains, "offset": slopes * ruler.origins + intercepts}


def _spare_bits(ruler: Ruler, slopes: np.ndarray | float, intercepts: np.ndarray | float) -> int:
    """How far slopes * x + intercepts can be shifted left, with room for its line's constants."""
    largest = np.abs(slopes) * (np.abs(ruler.origins) + np.abs(ruler.units) * -2 * ruler.limits.low)
    return 30 - math.frexp((largest + np.abs(intercepts)).max())[1]


def _straight(ruler: Ruler, gain_bits: int, left: np.ndarray, right: np.ndarray, terms: np.ndarray) -> Fit:
    """A line with these slopes on each side of 0."""
    steeper = np.maximum(np.abs(left), np.abs(right))
    bits = max(min(_spare_bits(ruler, steeper, terms), 22), 0)
    if np.allclose(left, right):
        line = _line(ruler, gain_bits, right * 2**bits, terms * 2**bits)
        return Fit.of(ruler, Straight(bits, gain_bits), **line)
    left, right = (slopes / np.where(steeper, steeper, 1) * (2**30 - 1) for slopes in (left, right))
    line = _line(ruler, gain_bits, steeper * 2 ** (bits + 1), 0)
    return Fit.of(ruler, Bent(bits, gain_bits), **line, left=left, right=right, term=terms * 2**bits)


def _tabulated(response: Response, ruler: Ruler, gain_bits: int) -> Fit | None:
    if np.ptp(ruler.units) or np.ptp(ruler.origins) or ruler.dtype == "int32":
        # Whole sixteenths of the span put a knot at 0, where many activations have a corner.
        sixteenth = (np.ptp(response.live_ends) or 1.0) / 15
        start, span = math.floor(response.live_ends.min() / sixteenth) * sixteenth, 16 * sixteenth
        bits = min(_spare_bits(ruler, 1 / span, start / span), 30)
        unit = span / 2.0**bits
        constants = _line(ruler, gain_bits, np.full_like(ruler.units, 1 / unit), -start / unit)
    else:  # each code is a position
        start, unit, bits = (
            ruler.reals(np.array(ruler.limits.low))[0],
            ruler.units[0],
            np.iinfo(ruler.dtype).bits,
        )
        constants = {"offset": np.array([-ruler.limits.low])}
    if bits < 8 or not unit or not response.factors.any():
        return None

    # Heights far beyond every channel's clamp need not be told apart.
    has_factor = response.factors != 0
    shown = (np.array(response.limits)[:, None] - response.terms[has_factor]) / response.factors[has_factor]
    lowest, highest = shown.min() - np.ptp(shown), shown.max() + np.ptp(shown)
    largest = response.factors[np.abs(response.factors).argmax()]
    scale = largest * 2**_HEIGHT_FRACTION_BITS

    def heights(positions: np.ndarray) -> np.ndarray:
        return (response.heights(start + unit * positions).clip(lowest, highest) * scale).clip(
            -(2**30), 2**30 - 1
        )

    def tolerance(heights: np.ndarray) -> np.ndarray:
        return _SAG * abs(scale) / response.steps_per_unit(heights / scale)

    landmarks = np.rint((LANDMARKS - start) / unit).clip(0, 2**bits - 1).astype(np.int64)
    probes = np.union1d(np.arange(0, 2**bits, 2 ** max(bits - 16, 0)), landmarks)
    if (polyline := Polyline.of(heights, tolerance, bits, probes)) is None:
        return None
    if np.ptp(response.factors):
        constants["factor"] = response.factors / largest * 2**31
    terms = (response.terms + 0.5) * 2**_HEIGHT_FRACTION_BITS
    return Fit.of(ruler, Tabulated(_HEIGHT_FRACTION_BITS, gain_bits, polyline), **constants, term=terms)


def _narrowest(values: np.ndarray) -> np.ndarray:
    return values.astype(np.int16 if np.abs(values).max() < 2**15 else np.int32)
