"""How far one model's outputs are from another's."""

import math
from collections.abc import Iterator, Sequence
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
        are_shares = list(_are_shares(network, name))
        self.has_shares = any(are_shares)
        # Probabilities are read against each other, so a class that is never likely need not be resolved.
        axes = () if all(are_shares) else range(1, exact.ndim)
        choices = [tuple(other for other in range(exact.ndim) if other != axis) for axis in axes]
        # The channels lie along the axis that sets the values apart most. These are all the others.
        self.others = min(
            choices,
            key=lambda others: np.log(self._variances(exact, others)).mean(),
            default=tuple(range(exact.ndim)),
        )
        self.variances = self._variances(exact, self.others)

    def __call__(self, exact: np.ndarray, other: np.ndarray) -> Noise:
        variances = np.maximum(self.variances, self._variances(exact, self.others, steady=0))
        with np.errstate(all="ignore"):
            errors = np.square(exact - other, dtype=float) / variances if exact.dtype.kind == "f" else 1.0
            shares = np.nan_to_num(np.where(exact == other, 0, errors), nan=_RUIN)
            channels = shares.mean(self.others).clip(max=_RUIN)
            samples = shares.reshape(len(shares), -1).mean(axis=1).clip(max=_RUIN)
        return Noise(math.sqrt(np.square(channels).mean()), float(channels.max()), float(np.median(samples)))

    def _variances(
        self, exact: np.ndarray, others: tuple[int, ...], steady: float | None = None
    ) -> np.ndarray:
        """A channel that holds a constant has the variance `steady`, or else that of all the values."""
        exact = np.nan_to_num(exact.astype(np.float64), posinf=0, neginf=0)
        variances, means = exact.var(others, keepdims=True), exact.mean(others, keepdims=True)
        if self.has_shares and (are_scores := ((exact >= 0) & (exact <= 1)).all(others, keepdims=True)).any():
            variances = np.maximum(variances, are_scores * variances[are_scores].mean())
        if steady is None:
            steady = exact.var() or np.square(exact).mean() or 1
        return np.where(variances > np.square(_STEADY * means), variances, steady)


def overall(noises: Sequence[Noise]) -> float:
    return math.sqrt(np.mean([noise.overall**2 for noise in noises]))


def decibels(noise: float) -> float:
    return -10 * math.log10(noise) if noise else math.inf


def _are_shares(network: Network, output: str) -> Iterator[bool]:
    """For each tensor that is moved or joined into an output, whether it holds probabilities."""
    names = [output]
    for name in names:
        writer = network.writers.get(name)
        if writer and writer.role in (*MOVES, Role.JOIN):
            names += set(writer.inputs if writer.role is Role.JOIN else writer.inputs[:1]).difference(names)
        else:
            yield writer is not None and (
                writer.role is Role.SOFTMAX or writer.kind in ("Sigmoid", "LOGISTIC")
            )
