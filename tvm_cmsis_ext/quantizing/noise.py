"""How far one model's outputs are from another's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.quantizing.network import MOVES, Network, Role

_RUIN = 10.0  # a noise at which nothing is left of a signal; any more says nothing new
_STEADY = 1e-3  # a channel that strays less than this from its mean holds a constant, not a signal


class Noise(NamedTuple):
    """Shares of the signal's variance."""

    overall: float  # the root mean square over the channels, so that one that is ruined shows
    worst_channel: float
    typical_sample: float


class Gauge:
    """Measures the errors of one output, each against how much its own channel varies."""

    def __init__(self, network: Network, name: str, exact: np.ndarray) -> None:
        """`exact` has a leading axis of samples."""
        self.others: tuple[int, ...] = tuple(range(exact.ndim))  # all axes but that of the channels
        if exact.dtype.kind != "f":
            self.variances = np.ones(())
            return
        exact = np.nan_to_num(exact.astype(np.float64), posinf=0, neginf=0)
        self.variances = pooled = np.array(exact.var() or np.square(exact).mean() or 1)
        choices = {}
        for axis in range(1, exact.ndim) if not _holds_shares(network, name) else ():
            others = tuple(other for other in range(exact.ndim) if other != axis)
            variances, means = exact.var(others, keepdims=True), exact.mean(others, keepdims=True)
            choices[others] = np.where(variances > np.square(_STEADY * means), variances, pooled)
        if choices:  # the channels lie along the axis that sets the values apart most
            self.others = min(choices, key=lambda others: np.log(choices[others]).mean())
            self.variances = choices[self.others]

    def __call__(self, exact: np.ndarray, other: np.ndarray) -> Noise:
        with np.errstate(all="ignore"):
            errors = np.square(exact - other, dtype=float) if exact.dtype.kind == "f" else 1.0
            shares = np.nan_to_num(np.where(exact == other, 0, errors / self.variances), nan=_RUIN)
            channels = shares.mean(self.others).clip(max=_RUIN)
            samples = shares.reshape(len(shares), -1).mean(axis=1).clip(max=_RUIN)
        return Noise(math.sqrt(np.square(channels).mean()), float(channels.max()), float(np.median(samples)))


def overall(noises: Sequence[Noise]) -> float:
    return math.sqrt(np.mean([noise.overall**2 for noise in noises]))


def decibels(noise: float) -> float:
    return -10 * math.log10(noise) if noise else math.inf


def _holds_shares(network: Network, name: str) -> bool:
    """Probabilities are read against each other, so a class that is never likely need not be resolved."""
    while (writer := network.writers.get(name)) and writer.role in MOVES:
        name = writer.inputs[0]
    return writer is not None and (writer.role is Role.SOFTMAX or writer.kind in ("Sigmoid", "LOGISTIC"))
