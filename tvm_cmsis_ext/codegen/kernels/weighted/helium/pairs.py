"""The Helium tile for convolution and fully connected layers: two pixels by four channels.

A `vmladava` multiplies 16 bytes of a patch by a vector of weights into a core register, and hides the load
that follows it. Two pixels sweep their patches forwards for channels 0 and 2, then back for 1 and 3:

                 weights    next weights
    patch0         sum0       sum1   --vmov-->  result0: four channels of pixel 0
    patch1         sum2       sum3   --vmov-->  result1: four channels of pixel 1

Each sweep starts on the values that the last one ended on, and one more step of the patches is held for all
channels. The loads that this saves leave slots for the finish of the group before. The forward sweep has too
few, so where a finish is woven through a whole group, the second pixel's lingers into the backward one.
"""

from typing import NamedTuple

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing
from tvm_cmsis_ext.codegen.kernels.weighted.helium.shape import (
    LANES,
    SWEEPS,
    MatrixShape,
    MatrixTile,
    Unrolling,
)
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import LR, Address, Register
from tvm_cmsis_ext.machine.listing import Line, Mark
from tvm_cmsis_ext.machine.overlap import Turn, aside, overlapped_turns

_FIRST_STEPS = 3  # of a group that is not woven: they share a block with the finish of the one before
PER_STEP, PER_FINISH = 16, 18  # a group's instructions


def patch_loads(steps: int) -> float:
    """A group loads both pixels in both sweeps, but for the step that is held and the one at the turn."""
    return max(4 * (steps - 2), 1)  # the first loads are shared among the groups


class _Halves(NamedTuple):
    """The lines that go into each sweep: those of a group's start, or of the finish woven through it."""

    forwards: list[Line]
    backwards: list[Line]

    @property
    def lines(self) -> list[Line]:
        return [*self.forwards, *self.backwards]


def _woven(finish: _Halves, start: _Halves) -> list[Line]:
    apart = [Mark.REORDER, Mark.REORDER_END] if finish.backwards else []  # each half is scheduled alone
    return [*finish.forwards, *start.forwards, *apart, *finish.backwards, *start.backwards]


class PairTile(MatrixTile):
    def __init__(self, code: Routine, shape: MatrixShape) -> None:
        super().__init__(code, shape, pixels=2)
        self.results = code.numbered("result", ("q0", "q1"))
        self.weights = code.numbered("filter", ("q2", "q7" if shape.steps == 1 else "q2"))
        self.parameter = code.register("parameter", "q3")
        self.values = code.numbered("values", ("q4", "q5"))
        self.held_step, self.spare = None, self.parameter
        if self.finish.fixes_ties:
            self.spare = code.register("spare", "q6")
        elif shape.steps > 1:
            self.held_step, self.held = 1, code.numbered("held", ("q6", "q7"))
        self.is_woven = shape.is_woven
        self.is_in_line = shape.unrolling is Unrolling.GROUPS or len(shape.whole_groups) <= 1 + self.is_woven
        can_linger = self.finish.ends_on_product and self.finish.activation == self.finish.limits
        self.lingers = can_linger and self.is_woven and shape.steps > 1 and shape.filters >= LANES

    def emit(self, count: Register) -> None:
        """For each two of `count` pixels, which are at least two. The count keeps its lowest bit."""
        code, shape = self.code, self.shape
        behind = self._resting_place - 2 * shape.pixel_bytes  # the first load moves on from the pair before
        code.add_constant(self.patches[1].register, self.patches[0].register, behind + shape.pixel_bytes)
        self.patches[0].move_to(behind)
        self.patches[1].position = behind
        code.add_constant(self.outputs[1].register, self.outputs[0].register, shape.output_step)
        self._find_parameters()
        start, middle, finish = self._pair()
        turn = Turn([], middle, _woven(finish, start))
        is_hardware_loop = turn.fits_hardware_loop and not self.takes_lr
        if is_hardware_loop:
            code.lsr(LR, count, 1)
            code.dls(LR, LR)
        else:
            code.sub(count, count, 2)
        if self.is_woven and not self.is_in_line:
            code.load_constant(self.groups_left, len(shape.whole_groups) - 1)

        def next_pair(top: str) -> None:
            if is_hardware_loop:
                code.le(LR, top)
            else:
                code.subs(count, count, 2)
                code.bge(top)

        with code.repeated("pairs_entered"):
            code.lines += start.lines
        overlapped_turns(code, "pairs", None, turn, next_pair)
        with code.repeated("pairs_entered"):
            code.lines += finish.lines
            self.patches[0].move_to(2 * shape.pixel_bytes)

    @property
    def _loaded_steps(self) -> list[int]:
        return [step for step in range(self.shape.steps) if step != self.held_step]

    @property
    def _resting_place(self) -> int:
        """Where a group leaves the patches' pointers: loading the first step does not move them."""
        return 16 * self._loaded_steps[:2][-1]

    def _pair(self) -> tuple[_Halves, list[Line], _Halves]:
        """The start of the first group, all that lies between, and the finish of the last."""
        code, shape = self.code, self.shape
        with aside(code) as loads:
            for pixel, patch in enumerate(self.patches):
                self._load_patch(self.values[pixel], patch.walk_to(0))
                if self.held_step:
                    self._load_patch(self.held[pixel], patch.at(16 * self.held_step))
        start = self._start(0)
        start.forwards[:0] = loads
        with aside(code) as middle:
            for group in range(shape.groups - 1 if self.is_in_line else shape.whole_groups.start):
                self._middle(group)
                self._follow(group)
            if self.is_in_line:
                self._middle(shape.groups - 1)
            else:
                self._loop_over_groups(shape.whole_groups)
        finish = self._finish(shape.groups - 1)
        with aside(code) as rewinds:
            self.stream.move_to(0)
            self.parameters.move_to(0)
            for patch in self.patches:
                patch.move_to(self._resting_place)
        with aside(code) as moves:
            for output in self.outputs:
                output.move_to(2 * shape.output_step)
        finish.forwards.extend(rewinds)
        (finish.backwards or finish.forwards).extend(moves)
        return start, middle, finish

    def _loop_over_groups(self, groups: range) -> None:
        """Emits what lies between the start of the first group and the finish of the last."""
        code, moves = self.code, self._group_moves
        with aside(code) as end, advancing(moves):
            with aside(code) as middle:
                self._middle(groups.start)
            positions = {cursor: cursor.position + len(groups[1:]) * move for cursor, move in moves.items()}
            self._follow(groups.start)
        if self.is_woven:
            with code.hardware_loop("group", self.groups_left, times=len(groups) - 1):
                code.lines += end
        else:
            self._count_groups(len(groups))
            overlapped_turns(code, "group", len(groups), Turn([], middle, end), self._next_group)
        self.takes_lr = True
        for cursor, position in positions.items():
            cursor.position = position

    def _follow(self, group: int) -> None:
        self.code.lines.extend(_woven(self._finish(group), self._start(group + 1)))

    def _start(self, group: int) -> _Halves:
        """What of a group is scheduled with the finish before it."""
        with aside(self.code) as forwards:
            self._sweep(range(self.shape.steps)[:_FIRST_STEPS])
            if self.is_woven:
                self._sweep_on(group)
        with aside(self.code) as backwards:
            if self.is_woven:
                self._sweep_back(group)
        return _Halves(forwards, backwards)

    def _middle(self, group: int) -> None:
        if not self.is_woven:
            self._sweep_on(group)
            self._sweep_back(group)

    def _sweep_on(self, group: int) -> None:
        steps = range(self.shape.steps)
        self._sweep(steps[_FIRST_STEPS:], alike=steps[_FIRST_STEPS:-1])
        self._collect(group, sweep=0, pixel=0)

    def _sweep_back(self, group: int) -> None:
        """The backward sweep ends on the values of the first step, and has a slot for the bias."""
        if self.shape.sweeps(group) is SWEEPS:
            steps = range(self.shape.steps)
            self._collect(group, sweep=0, pixel=1)
            self._sweep(steps[::-1], alike=steps[-2:_FIRST_STEPS:-1])
            if self.is_woven:
                self._collect(group, sweep=1, pixel=0)
        elif self.shape.groups > 1 and len(self._loaded_steps) > 1:
            for pixel in range(2):
                self._load_values(pixel, 0)
        if self.finish.parameters:
            self._load_parameter(self.parameter)

    def _sweep(self, steps: range, alike: range = range(0)) -> None:
        first = steps.index(alike[0]) if alike else 0
        moves = {self.stream: 2 * self.shape.weight_bytes} | dict.fromkeys(self.patches, 16 * steps.step)
        for part in (steps[:first], self._each_step(alike, moves), steps[first + len(alike) :]):
            for step in part:
                self._step(step, steps.step)

    def _step(self, step: int, direction: int) -> None:
        """The first pixel's values were loaded in the step before."""
        loaded, is_first = self._loaded_steps[::direction], step == range(self.shape.steps)[::direction][0]
        turns = is_first and direction < 0 and self.shape.steps > 1
        values = self.held if step == self.held_step else self.values
        for channel in range(2):
            # At the turn a vmov takes this load's slot. In another register it can go sooner.
            is_early = turns and channel == 0 and not self.lingers
            weights = self.parameter if is_early else self.weights[channel]
            self._load_weights(weights, self._next_weights())
            self._multiply(channel, values[0], weights, adds=not is_first)
            if channel == 0 and step in loaded[1:]:
                self._load_values(1, step)
            if channel == 1 and step in loaded[:-1]:
                self._load_values(0, loaded[loaded.index(step) + 1])
            self._multiply(2 + channel, values[1], weights, adds=not is_first)

    def _next_weights(self) -> Address:
        """Where all groups are in line, the last load can go back to the first weights."""
        shape, position = self.shape, self.stream.position
        is_last = self.is_in_line and position + shape.weight_bytes == shape.group_offset(shape.groups)
        return self.stream.step(
            -position if is_last and -position in self.weight_reach else shape.weight_bytes
        )

    def _load_values(self, pixel: int, step: int) -> None:
        patch = self.patches[pixel]
        self._load_patch(self.values[pixel], patch.walk_to(16 * step) if step else patch.at(0))

    def _collect(self, group: int, sweep: int, pixel: int) -> None:
        """The first pixel's sums are ready as a sweep ends, and the second's once the next has begun."""
        result, sums = self.results[pixel], self.sums[2 * pixel : 2 * pixel + 2]
        self._move_to_lanes(result, self.shape.sweeps(group)[sweep], sums)

    def _finish(self, group: int) -> _Halves:
        code, shape, finish = self.code, self.shape, self.finish

        def fetch(name: str) -> Register:
            if name == "bias":
                return self.parameter
            is_last = group == shape.groups - 1 and name == finish.parameters[-1]
            return self._load_parameter(self.parameter, rewinds=is_last)

        first, second = self.results
        with aside(code) as forwards:
            if not self.is_woven and shape.sweeps(group) is SWEEPS:
                self._collect(group, sweep=1, pixel=0)
            self._collect(group, sweep=-1, pixel=1)
            if lingers := self.lingers and shape.sweeps((group + 1) % shape.groups) is SWEEPS:
                finish.multiply(code, self.results, fetch)
                finish.divide(code, [first], fetch(finish.parameters[-1]), self.zero_point)
                self._clamp_and_store([first], self.outputs[:1], group)
            else:
                finish.requantize(code, self.results, fetch, self.zero_point, self.spare)
                self._clamp_and_store(self.results, self.outputs, group)
        with aside(code) as backwards:
            if lingers:  # over the divisors, since the next group is about to fill `second`
                finish.divide(code, [self.parameter], second, self.zero_point)
                self._clamp_and_store([self.parameter], self.outputs[1:], group)
        return _Halves(forwards, backwards)

    def _clamp_and_store(self, results: list[Register], outputs: list[Cursor], group: int) -> None:
        self.finish.clamp(self.code, results, self.parameter, self.sums[1])
        self._store(results, outputs, group)
