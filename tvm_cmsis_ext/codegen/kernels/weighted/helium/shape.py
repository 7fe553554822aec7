"""What the Helium loops for convolution and fully connected layers depend on, and what their tiles share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto

from tvm_cmsis_ext.codegen.cursor import VECTOR_REACH, WORD_REACH, Cursor, advancing, unroll
from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT4, INT8, Format
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import LANES, VectorFinish
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import LR, Address, Lane, Register

SWEEPS = ((0, 2), (1, 3))  # the lanes that one vmov fills
_LOOPED_STEPS = 3  # a hardware loop repeats for nothing, so its body can be short
SHORTEST_LOOPED_PATCH = 2 * _LOOPED_STEPS + 4  # two turns, and the steps at its ends that differ
LONGEST_ALWAYS_WOVEN = 4  # steps


class Unrolling(Enum):
    NONE = auto()
    STEPS = auto()  # along the patch
    GROUPS = auto()  # of four channels, as well


@dataclass(frozen=True)
class MatrixShape:
    """All that a matrix routine's code depends on."""

    name: str
    element: Format  # of a patch
    encoding: Format  # of the weights
    depth: int  # the values in a patch
    filters: int
    pixel_bytes: int
    output_step: int
    has_pairs: bool
    finish: VectorFinish
    shared: tuple[tuple[str, int], ...]  # parameters that all channels share, kept in core registers
    unrolling: Unrolling

    @property
    def steps(self) -> int:
        """The vectors in a patch."""
        return -(-self.depth // self.element.per_vector)

    @property
    def last_lanes(self) -> int:
        """The weights in a last step. A lone pixel waits on flash for each, so few are filler."""
        lanes = self.depth - (self.steps - 1) * self.element.per_vector
        return (
            self.element.per_vector
            if self.has_pairs or self.encoding is INT4
            else lanes + -lanes % self.encoding.per_word
        )

    @property
    def groups(self) -> int:
        return -(-self.filters // LANES)

    @property
    def whole_groups(self) -> range:
        """A short group comes first, so that the next one overwrites what its idle lanes store."""
        return range(self.filters % LANES > 0, self.groups)

    @property
    def is_woven(self) -> bool:
        """A pair's finish is spread over all of the next group, which takes two more copies of that."""
        is_unrolled = self.unrolling is not Unrolling.NONE
        return self.steps < SHORTEST_LOOPED_PATCH if is_unrolled else self.steps <= LONGEST_ALWAYS_WOVEN

    def channels(self, group: int) -> int:
        return LANES if group in self.whole_groups else self.filters % LANES

    def sweeps(self, group: int) -> tuple[tuple[int, int], ...]:
        """The channels of each sweep of a group. A pair gives two channels, or one, only one sweep."""
        return ((0, 1),) if self.has_pairs and self.channels(group) <= 2 else SWEEPS

    @property
    def weight_bytes(self) -> int:
        """One channel's weights in a full step. A byte of nibbles holds a tap of both channels of a sweep."""
        return self.element.per_vector * self.encoding.bits // 8

    def step_bytes(self, step: int) -> int:
        """The size of one channel's weights in a step, which for the last may be short."""
        return self.last_lanes * self.encoding.bits // 8 if step == self.steps - 1 else self.weight_bytes

    def stored_channels(self, group: int) -> int:
        """A group's channels in flash. A lone pixel has no filler, since it would wait for that too."""
        has_filler = self.has_pairs or self.encoding is INT4
        return 2 * len(self.sweeps(group)) if has_filler else self.channels(group)

    @property
    def filter_bytes(self) -> int:
        return (self.steps - 1) * self.weight_bytes + self.step_bytes(self.steps - 1)

    def group_offset(self, group: int) -> int:
        """Where its weights start."""
        return group and (self.stored_channels(0) + LANES * (group - 1)) * self.filter_bytes

    @property
    def streamed(self) -> list[str]:
        """The parameters that each group has. They follow the weights of all groups."""
        return [name for name in self.finish.parameters if name not in dict(self.shared)]

    def weight_offset(self, sweep: int, step: int, channels: int = LANES) -> int:
        """Weights lie in the order that a pair reads them or, if there are no pairs, a single pixel."""
        if self.has_pairs:
            return 2 * self.weight_bytes * (2 * self.steps - 1 - step if sweep else step)
        return channels * step * self.weight_bytes + sweep * -(-channels // 2) * self.step_bytes(step)


class MatrixTile:
    """Emits every channel of one or two pixels, and moves the pointers on to the next ones."""

    def __init__(self, code: Routine, shape: MatrixShape, pixels: int) -> None:
        self.code, self.shape, self.finish = code, shape, shape.finish
        self.patches = [Cursor(code, each) for each in code.numbered("patch", ("r0", "r5")[:pixels])]
        self.outputs = [Cursor(code, each) for each in code.numbered("output", ("r1", "r3")[:pixels])]
        self.stream = Cursor(code, code.register("weights", "r2"))
        self.parameters = Cursor(code, code.register("parameters", "r11" if shape.has_pairs else "r3"))
        self.zero_point = code.register("zero_point", "r4")
        is_wide = self.finish.saturates  # a 64-bit sum takes an even and an odd register
        self.sums = code.numbered("sum", ("r4", "r6", "r8", "r10") if is_wide else ("r6", "r8", "r10", "r12"))
        self.highs = code.numbered("high", ("r5", "r7", "r9", "r11") if is_wide else ())
        self.groups_left = code.register("groups_left", "r12" if is_wide else "r7")
        self.takes_lr = False  # for a loop that it has emitted
        self.loads_words = shape.element is INT8  # of weights, since those reach further
        self.weight_reach = WORD_REACH if self.loads_words else VECTOR_REACH

    def _find_parameters(self) -> None:
        if (shape := self.shape).streamed:
            distance = shape.group_offset(shape.groups) - self.stream.position
            self.code.add_constant(self.parameters.register, self.stream.register, distance)
        self.parameters.position = 0

    def _each_step(self, steps: range, moves: Mapping[Cursor, int]) -> Iterator[int]:
        """Yields those to emit of steps that are all alike, and in each of which the cursors make `moves`."""

        @contextmanager
        def loop(times: int, body: int) -> Iterator[None]:
            self.takes_lr = True
            distances = {cursor: move * body for cursor, move in moves.items()}
            with counted(self.code, "steps", times), advancing(distances, times):
                yield

        if self.shape.unrolling is not Unrolling.NONE or len(steps) < 2:
            yield from steps
            return
        for positions in unroll(len(steps), _LOOPED_STEPS, loop, peeled=1):
            yield from steps[positions.start : positions.stop]

    def _count_groups(self, groups: int) -> None:
        """Starts a loop whose body is made already: a hardware loop, unless the body has one."""
        self.code.load_constant(self.groups_left if self.takes_lr else LR, groups)
        if not self.takes_lr:
            self.code.dls(LR, LR)

    def _next_group(self, top: str) -> None:
        if self.takes_lr:
            self.code.subs(self.groups_left, self.groups_left, 1)
            self.code.bne(top)
        else:
            self.code.le(LR, top)

    def _load_patch(self, vector: Register, address: Address, predicate: str = "") -> None:
        element = self.shape.element
        self.code.emit(f"vldr{element.vector_suffix}{predicate}.{element}", vector, address)

    def _load_weights(self, vector: Register, address: Address) -> None:
        self.code.emit("vldrw.u32" if self.loads_words else f"vldrb.{self.shape.element}", vector, address)

    def _load_parameter(self, vector: Register, rewinds: bool = False) -> Register:
        back = self.parameters.position
        self.code.vldrw_u32(vector, self.parameters.step(-back if rewinds and back in WORD_REACH else 16))
        return vector

    def _multiply(self, index: int, values: Register, weights: Register, adds: bool) -> None:
        total = self.sums[index]
        stem, registers = ("vmlaldav", (total, self.highs[index])) if self.highs else ("vmladav", (total,))
        self.code.emit(f"{stem}{'a' * adds}.{self.shape.element}", *registers, values, weights)

    def _move_to_lanes(self, result: Register, lanes: Sequence[int], sums: Sequence[Register]) -> None:
        if lanes in SWEEPS:
            self.code.vmov(Lane(result, lanes[1]), Lane(result, lanes[0]), *sums)
            return
        for lane, total in zip(lanes, sums, strict=True):
            self.code.vmov_32(Lane(result, lane), total)

    def _store(self, results: Sequence[Register], outputs: Sequence[Cursor], group: int) -> None:
        shape, addresses = self.shape, []
        if is_partial := shape.filters < LANES:
            self.code.mov(self.groups_left, shape.filters)
            self.code.vctp_32(self.groups_left)
        for output in outputs:
            to_next_pixel = len(self.outputs) * shape.output_step - output.position
            moves_on = group == shape.groups - 1 and to_next_pixel in VECTOR_REACH and self.finish.parameters
            step = to_next_pixel if moves_on else shape.channels(group) * self.finish.output.bytes
            addresses.append(output.step(step))
        self.finish.store(self.code, results, addresses, is_partial)

    @property
    def _group_moves(self) -> dict[Cursor, int]:
        streams = {
            self.stream: LANES * self.shape.filter_bytes,
            self.parameters: 16 * len(self.shape.streamed),
        }
        return (
            streams
            | dict.fromkeys(self.patches, 0)
            | dict.fromkeys(self.outputs, LANES * self.finish.output.bytes)
        )
