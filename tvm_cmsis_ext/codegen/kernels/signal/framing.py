"""Kernels that buffer a stream."""

import math

from tvm_cmsis_ext.codegen.kernels.arithmetic import add_arithmetic
from tvm_cmsis_ext.codegen.kernels.signal.kernel import SignalKernel
from tvm_cmsis_ext.layers.signal import Framer, OverlapAdd, Stacker
from tvm_cmsis_ext.machine.unit import Unit


class Frames(SignalKernel[Framer]):
    def write(self, unit: Unit) -> str:
        step, lag, size = self.layer.step, self.layer.lag, self.layer.output.channels
        old, staying, grain = min(size, lag), max(lag - step, 0), math.gcd(step, lag, size)
        with unit.repeated(self.layer.output.size // size):
            copies = [
                self.copy(unit, "output", "kept", old, grain),
                self.copy(unit, f"output + {old}", "input0", size - old, grain),
                self.copy(unit, "kept", "kept + STEP", staying, grain),
                self.copy(unit, f"kept + {staying}", f"input0 + {max(step - lag, 0)}", lag - staying, grain),
            ]
        return self.rendered("framer", copies=list(filter(None, copies)))


class Stacks(SignalKernel[Stacker]):
    def write(self, unit: Unit) -> str:
        channels, size = self.layer.input.size, self.layer.output.size
        shown = "latest + SIZE" if self.layer.step > 1 else "latest"
        return self.rendered(
            "stacker",
            shift=self.copy(unit, "latest", "latest + CHANNELS", size - channels, channels),
            append=self.copy(unit, "latest + at", "input0", channels, channels),
            hold=self.copy(unit, shown, "latest", size, channels) if self.layer.step > 1 else "",
            show=self.copy(unit, "output", shown, size, channels),
        )


class Overlaps(SignalKernel[OverlapAdd]):
    def write(self, unit: Unit) -> str:
        add_arithmetic(unit)
        return self.priced(unit, self.rendered("overlap_add"))
