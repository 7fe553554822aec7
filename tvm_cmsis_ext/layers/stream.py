"""A model that takes a window of frames, a few new ones in each run."""

from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.layers.layer import Layer


class LatestFrames(Layer):
    """The frames of this run's input, after those of the runs before. Until there are enough, zero points."""

    axis: int
    keeps_early_rows: bool = True  # or else those beside the padding at the start are computed again

    @property
    def hop(self) -> int:
        return self.input.shape[self.axis]

    @property
    def window(self) -> int:
        return self.output.shape[self.axis]

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        """The window before the first run."""
        return np.full(self.output.shape, self.output.zero_point)


@dataclass(frozen=True)
class Stop:
    """A layer that a stream does not reach through: it and those after it run whole in each hop."""

    operator: str
    name: str  # the layer's label: untrusted text
    reason: str


@dataclass(frozen=True)
class Streaming:
    """What streaming saves. Work is multiplications, or values for a layer that has none."""

    axis: int
    window: int
    hop: int
    share_of_work: float  # of one hop, beside the whole window
    better: "Streaming | None" = None  # a hop with less work in each run
    stops: tuple[Stop, ...] = ()
