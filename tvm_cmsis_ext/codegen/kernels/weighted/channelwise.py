"""The loops around a scalar depthwise tile, which computes several pixels of one channel."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.tiles import ARGUMENTS, Tiles, side_by_side, words
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import Register, at

TILE_WIDTHS = (4, 5, 6)  # pixels, each with a register for its sum


@dataclass(frozen=True, eq=False)
class ChannelwiseTiles(Tiles):
    """Uses only Thumb-1 instructions, so that it serves every core."""

    width: int  # the pixels of a full tile

    operator = "depthwise"
    arguments = (*ARGUMENTS, "channels")
    may_split = False

    @property
    def pixel_multiple(self) -> int:
        return self.width

    @abstractmethod
    def _pack_channels(self, channels: range) -> list[np.ndarray]:
        """Arrays of bytes, each with one row for each channel."""

    @abstractmethod
    def _tile(self, code: Routine, pixels: int) -> None:
        """One channel: moves `weights` and `output` on to the next, and leaves `patch` where it was."""

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        full, rest = divmod(pixels, self.width)
        return {"full": full, "rest": rest, "channels": self.band.geometry.filters / self.band.blocks}

    def pack(self, channels: range) -> bytes:
        parts, multiplier = self._pack_channels(channels), self.band.geometry.group_filters
        if multiplier > 1:  # the patch moves on only after an input's last filter
            moves_on = (np.array(channels) + 1) % multiplier == 0
            parts.append(words(moves_on[:, None] * self.band.element.bytes))
        return side_by_side(parts)

    def _tail(self, run_lengths: frozenset[int]) -> int:
        """The width of the tile for what full tiles leave over: all of it, if that is always the same."""
        rests = {length % self.width for length in run_lengths} - {0}
        return 1 if len(rests) > 1 else max(rests, default=0)

    @staticmethod
    def _pointers(code: Routine) -> list[Register]:
        return code.registers(patch="r0", output="r1", weights="r2")

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        height, width = self.band.geometry.window.kernel
        code = self._begin(f"Depthwise {height}x{width}, a channel at a time.")
        patch, output, stream = self._pointers(code)
        count, spare = code.registers(count="r3", spare="r4")
        saved = {register: code.slot() for register in (patch, output, stream, count)}
        pixel_size, pixel_end = code.slot(), code.slot()  # of this block's channels in the output
        code.ldr(spare, code.stack_argument(4))
        if shift := self.band.geometry.output.bytes.bit_length() - 1:
            code.lsls(spare, spare, shift)
        code.emit("str", spare, pixel_size)

        full = self.width if max(run_lengths) >= self.width else 0
        for pixels in filter(None, (full, self._tail(run_lengths))):
            top, done = code.place(code.new_label(f"tile_of_{pixels}")), code.new_label("done")
            code.subs(count, pixels)
            code.branch("lt", done)
            is_full = pixels == full
            with code.repeated("full" if is_full else "rest"), code.repeated(1 if is_full else 1 / pixels):
                code.ldr(spare, pixel_size)
                code.adds(spare, spare, output)
                code.emit("str", spare, pixel_end)
                for register, slot in saved.items():
                    code.emit("str", register, slot)

                with code.repeated("channels"):
                    channel = code.place(code.new_label("channel"))
                    self._tile(code, pixels)
                    self._next_channel(code, patch, stream, spare)
                    code.ldr(spare, pixel_end)
                    code.cmp(output, spare)
                    code.branch("ne", channel)

                for register, slot in saved.items():
                    code.ldr(register, slot)
                code.add_constant(patch, patch, pixels * self.band.pixel_bytes, spare)
                code.add_constant(output, output, pixels * self.band.geometry.output_step, spare)
                code.branch("", top)
            code.place(done)
            code.adds(count, pixels)
        return code

    def _next_channel(self, code: Routine, patch: Register, stream: Register, spare: Register) -> None:
        if self.band.geometry.group_filters == 1:
            code.adds(patch, self.band.element.bytes)
        else:
            code.ldr(spare, at(stream))
            code.adds(stream, 4)
            code.adds(patch, patch, spare)
