"""The Helium tile for convolution and fully connected layers: two pixels by four channels.

A `vmladava` multiplies 16 bytes of a patch by a vector of weights into a core register, and hides the load
that follows it. Two pixels sweep their patches forwards for channels 0 and 2, then back for 1 and 3:

                 weights    next weights
    patch0         sum0       sum1   --vmov-->  result0: four channels of pixel 0
    patch1         sum2       sum3   --vmov-->  result1: four channels of pixel 1

Each sweep starts on the values that the last one ended on, and one more step of the patches is held for all
channels. The loads that this saves leave room for the finish of the group before.
"""

from tvm_cmsis_ext.codegen.cursor import advancing
from tvm_cmsis_ext.codegen.kernels.weighted.helium.shape import SWEEPS, MatrixShape, MatrixTile, Unrolling
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import LR, Register
from tvm_cmsis_ext.machine.listing import Line
from tvm_cmsis_ext.machine.overlap import Turn, aside, overlapped_loop, overlapped_turns

_FIRST_STEPS = 3  # of a group: they are scheduled together with the finish of the one before
PER_STEP, PER_FINISH = 16, 18  # a group's instructions


def patch_loads(steps: int) -> float:
    """A group loads both pixels in both sweeps, but for the step that is held and the one at the turn."""
    return max(4 * (steps - 2), 1)  # the first loads are shared among the groups


class PairTile(MatrixTile):
    def __init__(self, code: Routine, shape: MatrixShape) -> None:
        super().__init__(code, shape, pixels=2)
        self.weights, self.parameter = code.registers(filter="q2", parameter="q3")
        self.values = code.numbered("values", ("q4", "q5"))
        self.results = [code.numbered("result", ("q0", "q1"))]  # the sets that groups take in turn
        self.is_in_line = shape.unrolling is Unrolling.GROUPS or shape.groups - shape.has_half_group <= 1
        self.last_steps = int(
            shape.steps > 1 and not self.is_in_line
        )  # of a group: scheduled with its finish
        self.held_step, self.spare = None, self.parameter
        if shape.finish.fixes_ties:
            self.spare = code.register("spare", "q6")
        elif shape.steps > 1:
            self.held_step, self.held = 1, code.numbered("held", ("q6", "q7"))
        elif shape.unrolling is Unrolling.GROUPS:
            self.results.append(code.numbered("next_result", ("q6", "q7")))

    def emit(self, count: Register) -> None:
        """For each two of `count` pixels, which are at least two. The count keeps its lowest bit."""
        code, shape = self.code, self.shape
        code.add_constant(self.patches[1].register, self.patches[0].register, shape.pixel_bytes)
        code.add_constant(self.outputs[1].register, self.outputs[0].register, shape.output_step)
        self._find_parameters()
        turn = self._turn()
        is_hardware_loop = turn.fits_hardware_loop and not self.takes_lr
        if is_hardware_loop:
            code.lsr(LR, count, 1)
            code.dls(LR, LR)
        else:
            code.sub(count, count, 2)

        def next_pair(top: str) -> None:
            if is_hardware_loop:
                code.le(LR, top)
            else:
                code.subs(count, count, 2)
                code.bge(top)

        overlapped_loop(code, "pairs", turn, next_pair)

    def _turn(self) -> Turn:
        code, shape = self.code, self.shape
        with aside(code) as loads:
            for pixel, patch in enumerate(self.patches):
                self._load_patch(self.values[pixel], patch.at(0))
                if self.held_step:
                    self._load_patch(self.held[pixel], patch.at(16 * self.held_step))
        with aside(code) as middle:
            start = self._groups_in_line() if self.is_in_line else self._loop_over_groups()
            if not self.last_steps:
                self._move_to_next_patches()
        with aside(code) as end:
            self._end(shape.groups - 1)
            self._move_to_next_patches()
            self.parameters.move_to(0)
            for output in self.outputs:
                output.move_to(2 * shape.output_step)
        return Turn([*loads, *start], middle, end)

    def _move_to_next_patches(self) -> None:
        self.stream.move_to(0)
        for patch in self.patches:
            patch.move_to(2 * self.shape.pixel_bytes)

    def _groups_in_line(self) -> list[Line]:
        """Emits all but the last group's end and the first one's start, which it returns."""
        with aside(self.code) as start:
            self._start()
        self._middle(0)
        for group in range(self.shape.groups - 1):
            self._follow(group)
        return start

    def _loop_over_groups(self) -> list[Line]:
        """Loops over the groups, but for the last one's end and the first one's start, which it returns."""
        code, groups, moves = self.code, self.shape.groups - self.shape.has_half_group, self._group_moves
        with aside(code) as end, advancing(moves):
            with aside(code) as start:
                self._start()
            with aside(code) as middle:
                self._middle(0)
            positions = {cursor: cursor.position + (groups - 1) * move for cursor, move in moves.items()}
            self._end(0)
        self._count_groups(groups)
        overlapped_turns(code, "group", groups, Turn(start, middle, end), self._next_group)
        self.takes_lr = True
        for cursor, position in positions.items():
            cursor.position = position
        if self.shape.has_half_group:
            self._follow(groups - 1)
        return start

    def _follow(self, group: int) -> None:
        self._end(group)
        self._start()
        self._middle(group + 1)

    def _start(self) -> None:
        for step in range(self.shape.steps)[:_FIRST_STEPS]:
            self._step(step, 1)

    def _middle(self, group: int) -> None:
        steps = range(self.shape.steps)
        self._sweep(steps[_FIRST_STEPS:], alike=steps[_FIRST_STEPS:-1])
        if self.shape.sweeps(group) is SWEEPS:
            self._collect(group, 0)
            self._sweep(steps[self.last_steps :][::-1], alike=steps[-2:_FIRST_STEPS:-1])

    def _end(self, group: int) -> None:
        if self.last_steps and self.shape.sweeps(group) is SWEEPS:
            self._step(0, -1)
        self._finish(group)

    def _sweep(self, steps: range, alike: range) -> None:
        first = steps.index(alike[0]) if alike else 0
        moves = {self.stream: 2 * self.shape.weight_bytes} | dict.fromkeys(self.patches, 16 * steps.step)
        for part in (steps[:first], self._each_step(alike, moves), steps[first + len(alike) :]):
            for step in part:
                self._step(step, steps.step)

    def _step(self, step: int, direction: int) -> None:
        """The first pixel's values were loaded in the step before."""
        sweep = range(self.shape.steps)[::direction]
        loaded = [each for each in sweep if each != self.held_step]
        values = self.held if step == self.held_step else self.values
        for channel in range(2):
            self._load_weights(self.weights, self.stream.step(self.shape.weight_bytes))
            self._multiply(channel, values[0], self.weights, adds=step != sweep[0])
            if channel == 0 and step in loaded[1:]:
                self._load_patch(values[1], self.patches[1].walk_to(16 * step))
            if channel == 1 and step in loaded[:-1]:
                self._load_patch(values[0], self.patches[0].walk_to(16 * loaded[loaded.index(step) + 1]))
            self._multiply(2 + channel, values[1], self.weights, adds=step != sweep[0])

    def _collect(self, group: int, sweep: int) -> list[Register]:
        results = self.results[group % len(self.results)]
        for pixel, result in enumerate(results):
            self._move_to_lanes(result, self.shape.sweeps(group)[sweep], self.sums[2 * pixel : 2 * pixel + 2])
        return results

    def _finish(self, group: int) -> None:
        code, results = self.code, self._collect(group, -1)
        self.finish.requantize(
            code, results, lambda _: self._load_parameter(self.parameter), self.zero_point, self.spare
        )
        self.finish.clamp(code, results, self.parameter, self.sums[1])
        self._store(results, group)
