"""The Helium tile for a lone pixel, as in a dense layer. Loads bound it, so it holds much of the patch."""

from functools import partial
from itertools import chain, cycle

from tvm_cmsis_ext.codegen.cursor import advancing
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT4
from tvm_cmsis_ext.codegen.kernels.weighted.helium.shape import SWEEPS, MatrixShape, MatrixTile, Unrolling
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import Address, Register
from tvm_cmsis_ext.machine.overlap import aside


class SingleTile(MatrixTile):
    def __init__(self, code: Routine, shape: MatrixShape) -> None:
        super().__init__(code, shape, pixels=1)
        free = [f"q{number}" for number in range(1, 8)]
        self.result = code.register("result0", "q0")
        self.weights = code.register("filter", free.pop(0) if shape.finish.fixes_ties else "q0")
        has_nibbles = shape.encoding is INT4
        self.nibbles = code.numbered("nibbles", [free.pop(0) for _ in range(2 * has_nibbles)])
        self.first_held = max(shape.steps - len(free) + 1, 0)
        self.held = {
            step: code.register(f"step{step}", free.pop()) for step in range(self.first_held, shape.steps)
        }
        self.spares = code.numbered("spare", free[:3])  # for the patch, and then for parameters
        homes = zip(dict(shape.shared), ("r5", "r11"), strict=False)
        self.shared = {name: code.register(name, machine) for name, machine in homes}

    def emit(self) -> None:
        code, shape, (patch,) = self.code, self.shape, self.patches
        for name, value in shape.shared:
            code.load_constant(self.shared[name], value)
        self._find_parameters()
        for step, vector in self.held.items():
            address, is_short = patch.walk_to(16 * step), shape.step_bytes(step) < shape.weight_bytes
            if is_short:  # its other lanes meet the next channel's weights, so they must be 0
                code.mov(self.groups_left, shape.last_lanes)
                code.emit(f"vctp.{shape.element.bits}", self.groups_left)
                code.vpst()
            self._load_patch(vector, address, "t" if is_short else "")
        # Beside pairs, this runs too seldom to be worth unrolling.
        in_line = shape.unrolling is Unrolling.GROUPS and not shape.has_pairs
        is_looped = len(shape.whole_groups) > 1 and not in_line
        self._prefetch()
        for group in range(shape.whole_groups.start if is_looped else shape.groups):
            self._group(group, is_last=group == shape.groups - 1)
        if is_looped:
            self._loop_over_groups(shape.whole_groups)
        if not shape.has_pairs:
            self.stream.move_to(0)
            patch.move_to(shape.pixel_bytes)
            self.outputs[0].move_to(shape.output_step)

    def _loop_over_groups(self, groups: range) -> None:
        code, last_load = self.code, self.shape.weight_bytes * (2 if self.nibbles else 1)
        self.stream.move_to(self.shape.group_offset(groups.start) - last_load)  # as each group leaves it
        with aside(code) as body, advancing(self._group_moves, len(groups)):
            self._group(groups.start, is_last=False)
        self._count_groups(len(groups))
        with code.repeated(len(groups)):
            top = code.place(code.new_label("group"))
            code.lines += body
            self._next_group(top)

    def _prefetch(self) -> None:
        self.first_values = self._values(0)

    def _values(self, step: int) -> Register:
        if step in self.held:
            return self.held[step]
        self._load_patch(self.spares[0], self.patches[0].walk_to(16 * step))
        return self.spares[0]

    def _group(self, group: int, is_last: bool) -> None:
        self._sum(group)
        self._requantize()
        if not is_last:
            self._prefetch()
        self._store([self.result], self.outputs, group)

    def _sum(self, group: int) -> None:
        """Runs both sweeps at once. Where pairs read the second one backwards, that takes two pointers."""
        code, shape = self.code, self.shape
        base, channels = shape.group_offset(group), shape.channels(group)
        sweeps, moves = shape.sweeps(group)[:channels], {self.patches[0]: 16}
        weight_offset = partial(shape.weight_offset, channels=shape.stored_channels(group))
        cursors = [self.stream] * len(sweeps)
        if shape.has_pairs and len(sweeps) > 1:
            cursors[1] = self.stream.copy(code.register("backwards", "r3"))
        for sweep, cursor in enumerate(cursors):
            moves[cursor] = weight_offset(sweep, 1) - weight_offset(sweep, 0)

        alike = self._each_step(range(1, self.first_held), moves)
        for step in chain([0], alike, range(max(self.first_held, 1), shape.steps)):
            values = self._values(step) if step else self.first_values
            for sweep, cursor in enumerate(cursors):
                if self.nibbles:
                    place = cursor.walk_to(base + weight_offset(sweep, step))
                    self._multiply_nibbles(sweep, place, values, adds=step > 0)
                    continue
                for half, lane in enumerate(lane for lane in sweeps[sweep] if lane < channels):
                    offset = base + weight_offset(sweep, step) + half * shape.step_bytes(step)
                    self._load_weights(self.weights, cursor.walk_to(offset, self.weight_reach))
                    self._multiply(lane, values, self.weights, adds=step > 0)
        for low_lane, _ in sweeps if self.nibbles else ():
            code.asr(self.sums[low_lane], self.sums[low_lane], 4)
        for low, high in zip(self.sums, self.highs, strict=False):
            code.sqshll(low, high, 32)  # leaves the sum, saturated, in the high word
        for lanes in SWEEPS:
            self._move_to_lanes(self.result, lanes, [(self.highs or self.sums)[lane] for lane in lanes])

    def _multiply_nibbles(self, sweep: int, place: Address, values: Register, adds: bool) -> None:
        """A low nibble is signed by moving it up, which makes its channel's sum 16 times too large."""
        (low_lane, high_lane), both = SWEEPS[sweep], self.nibbles[sweep]
        self._load_weights(both, place)
        self.code.vshl_i8(self.weights, both, 4)
        self._multiply(low_lane, values, self.weights, adds)
        self.code.vshr_s8(both, both, 4)
        self._multiply(high_lane, values, both, adds)

    def _requantize(self) -> None:
        code, slots = self.code, cycle(self.spares)

        def fetch(name: str) -> Register:
            if name not in self.shared:
                return self._load_parameter(next(slots))
            if name != "divisor":
                return self.shared[name]  # its instruction takes a core register too
            code.vdup_32(vector := next(slots), self.shared[name])
            return vector

        if self.highs:  # the sums took its register
            self.finish.load_zero_point(code, self.zero_point)
        self.finish.requantize(code, [self.result], fetch, self.zero_point, self.weights)
        self.finish.clamp(code, [self.result], next(slots), self.sums[1])
