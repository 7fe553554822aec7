"""Helium tiles for convolution and fully connected layers: their cost, and the layout of their weights."""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT4
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import (
    LANES,
    VectorFinish,
    packed_parameters,
    parameter_values,
)
from tvm_cmsis_ext.codegen.kernels.weighted.helium.pairs import PER_FINISH, PER_STEP, PairTile
from tvm_cmsis_ext.codegen.kernels.weighted.helium.shape import (
    LONGEST_ALWAYS_WOVEN,
    SHORTEST_LOOPED_PATCH,
    MatrixShape,
    Unrolling,
)
from tvm_cmsis_ext.codegen.kernels.weighted.helium.single import SingleTile
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import (
    ARGUMENTS,
    Tiles,
    begin_routine,
    grouped,
    pixel_loops,
    side_by_side,
)
from tvm_cmsis_ext.machine.assembly import LONGEST_HARDWARE_LOOP, Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.overlap import overlap_counts


@dataclass(frozen=True, eq=False)
class HeliumMatrix(Tiles):
    unrolling: Unrolling = Unrolling.NONE

    @property
    def unrollings(self) -> list[Unrolling]:
        """The unrollings that give different code, which a hardware loop can span."""
        shape = self._shape
        found = [Unrolling.NONE]
        per_group = PER_STEP * shape.steps + PER_FINISH
        longest_group = per_group + 2 * PER_FINISH  # if no shortcut shortens its finish
        is_short = (
            shape.steps <= LONGEST_ALWAYS_WOVEN if shape.has_pairs else shape.steps < SHORTEST_LOOPED_PATCH
        )
        if not is_short and longest_group < LONGEST_HARDWARE_LOOP:
            found.append(Unrolling.STEPS)
        # The loop over a pair's long groups costs too little to be worth a copy of each.
        is_worth_it = is_short and len(shape.whole_groups) > 2 if shape.has_pairs else shape.groups > 1
        if is_worth_it and shape.groups * per_group < LONGEST_HARDWARE_LOOP:
            found.append(Unrolling.GROUPS)
        return found

    @cached_property
    def _shape(self) -> MatrixShape:
        band, plan = self.band, self.plan
        has_pairs = band.geometry.output_width > 1 and not plan.needs_saturation
        has_spare_registers = not has_pairs and not plan.needs_saturation
        shared = [
            (name, int(values[0]))
            for name, values in parameter_values(plan).items()
            if has_spare_registers and name in ("multiplier", "divisor", "slope") and not np.ptp(values)
        ]
        return MatrixShape(
            name=self.name,
            element=band.element,
            encoding=plan.encoding,
            depth=len(band.taps()),
            filters=self.filters,
            pixel_bytes=band.pixel_bytes,
            output_step=band.geometry.output_step,
            has_pairs=has_pairs,
            finish=VectorFinish.of(plan),
            shared=tuple(shared),
            unrolling=self.unrolling,
        )

    @property
    def pixel_multiple(self) -> int:
        return 1 + self._shape.has_pairs

    @property
    def band_passes(self) -> float:
        """A pixel meets every filter before the next is read."""
        return 2

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        return super().counts(pixels, lines) | overlap_counts("pairs", pixels // 2)

    def pack(self, channels: range) -> bytes:
        """The weights of all groups of four channels, and then their constants."""
        shape, short = self._shape, len(channels) % LANES
        parts = [part for part in (channels[:short], channels[short:]) if part]
        weights = (self._pack_weights(part, like=group) for group, part in enumerate(parts))
        parameters = (packed_parameters(self.plan, shape.streamed, part).tobytes() for part in parts)
        return b"".join([*weights, *parameters])

    def _pack_weights(self, channels: range, like: int) -> bytes:
        """Two vectors for each sweep and step, for groups laid out as group number `like` is."""
        shape, parts = self._shape, []
        weights = grouped(self._patch_weights(channels, shape.element.per_vector), LANES)
        vectors = weights.reshape(len(weights), LANES, shape.steps, -1).swapaxes(1, 2)
        sweeps = [
            [lane for lane in lanes if lane < shape.stored_channels(like)] for lanes in shape.sweeps(like)
        ]
        places = product(range(len(sweeps)), range(shape.steps))
        for sweep, step in sorted(places, key=lambda place: shape.weight_offset(*place)):
            pair = vectors[:, step, sweeps[sweep]]
            if shape.encoding is INT4:
                parts.append(INT4.encode(pair.swapaxes(1, 2)))
            elif sweeps[sweep]:
                parts.append(shape.encoding.encode(pair)[..., : shape.step_bytes(step)])
        return side_by_side(parts)

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        return _routine(self._shape, run_lengths)


@cache
def _routine(shape: MatrixShape, run_lengths: frozenset[int]) -> Routine:
    summary = f"{shape.filters} channels of each pixel, from patches of {16 * shape.steps} bytes."
    code = begin_routine(shape.name, Isa.HELIUM, ARGUMENTS, summary)
    pixels, zero_point, count = code.registers(pixels="r3", zero_point="r4", count="r9")
    with code.reorderable():
        shape.finish.load_zero_point(code, zero_point)
        code.mov(count, pixels)
        if not shape.has_pairs:
            for _ in pixel_loops(code, count, run_lengths, has_pairs=False, spills=shape.finish.saturates):
                SingleTile(code, shape).emit()
            return code
        odd, end = code.new_label("odd"), code.new_label("end")
        if max(run_lengths) > 1:
            if 1 in run_lengths:
                code.cmp(count, 1)
                code.beq(odd)
            PairTile(code, shape).emit(count)
        if any(length % 2 for length in run_lengths):
            code.tst(count, 1)
            code.beq(end)
            code.place(odd)
            with code.repeated("odd"):
                SingleTile(code, shape).emit()
            code.place(end)
    return code
