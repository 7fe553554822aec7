"""Layers that cut a stream into overlapping frames, or join such frames. Memories start as zeros."""

from tvm_cmsis_ext.layers.layer import rule
from tvm_cmsis_ext.layers.state import Remembering

_LONGEST_WAIT = 32766  # it is counted in an int16


class Framer(Remembering):
    """For each `step` new samples of a stream, the frame that starts `lag` samples before them.

    The memory is each stream's latest `lag` samples, and then a count of the first `wait` frames, which
    are zeros. A third output, if there is one, says whether the run was past those.
    """

    step: int
    lag: int
    wait: int = 0

    @rule
    def wait_is_short(self) -> str | None:
        """A frame fills within 32,767 steps."""
        return f"{self.wait + 1} steps" if self.wait > _LONGEST_WAIT else None


class Stacker(Remembering):
    """The latest frames side by side, due after `wait` runs and then every `step`, as the third output says.

    The first frame stands in for those before it. The memory is the latest frames, then the last output if
    that must be held between steps, and then a count of the runs until the next is due.
    """

    step: int
    wait: int

    @rule
    def step_skips_no_frame(self) -> str | None:
        """The step is at most the number of stacked frames, which is below 32,767."""
        frames = self.output.size // self.input.size
        return None if self.step <= frames <= _LONGEST_WAIT else f"a step of {self.step} for {frames} frames"


class OverlapAdd(Remembering):
    """Sums frames that start `step` samples apart. The memory is each stream's unfinished sums."""

    step: int

    @rule
    def frames_leave_no_gaps(self) -> str | None:
        """The step is at most a frame's length."""
        return f"{self.step} for {self.input.channels} samples" if self.step > self.input.channels else None
