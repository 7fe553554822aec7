"""Pointers whose position is known while code is generated."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.core import Core
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Address, Register, at, post, pre

VECTOR_REACH = range(-127, 128)  # the offsets that every contiguous Helium access can encode
WORD_REACH = range(-508, 509, 4)  # those of one of words, gather or not


def scalar_reach(isa: Isa, size: int) -> range:
    """The offsets that a load or store of `size` bytes can encode."""
    return range(0, 32 * size, size) if isa is Isa.THUMB1 else range(-255, 4096)


class Cursor:
    """A pointer register, addressed by offsets from where it pointed when the cursor was made."""

    def __init__(self, code: Routine, register: Register, spare: Register | None = None) -> None:
        self.code, self.register, self.spare = code, register, spare
        self.position = 0

    def at(self, offset: int, reach: range = VECTOR_REACH) -> Address:
        """Moves the pointer only if `offset` is out of reach."""
        if offset - self.position not in reach:
            self.move_to(offset)
        return at(self.register, offset - self.position)

    def walk_to(self, offset: int, reach: range = VECTOR_REACH) -> Address:
        """Moves the pointer as part of the access, which is free."""
        step = self.at(offset, reach).offset
        assert isinstance(step, int)
        self.position = offset
        return pre(self.register, step) if step else at(self.register)

    def step(self, size: int) -> Address:
        """Accesses where the pointer is, and moves it on by `size`."""
        self.position += size
        return post(self.register, size)

    def stream(self, offset: int, core: Core, size: int = 4) -> Address:
        """For values that are read in order. Moving the pointer with each saves an addition later, but on a
        core that issues two instructions at once it keeps the load from overlapping a multiply.
        """
        if offset == self.position and not core.is_dual_issue:
            return self.step(size)
        return self.at(offset, scalar_reach(Isa.DSP, size))

    def copy(self, register: Register) -> "Cursor":
        self.code.mov(register, self.register)
        copied = Cursor(self.code, register, self.spare)
        copied.position = self.position
        return copied

    def move_to(self, offset: int) -> None:
        if offset != self.position:
            self.code.add_constant(self.register, self.register, offset - self.position, self.spare)
        self.position = offset


@contextmanager
def advancing(steps: Mapping[Cursor, int], times: int = 1) -> Iterator[None]:
    """Wraps the body of a loop that runs `times` times, and moves each cursor by its step each time."""
    starts = {cursor: cursor.position for cursor in steps}
    yield
    for cursor, step in steps.items():
        cursor.move_to(starts[cursor] + step)
        cursor.position = starts[cursor] + step * times


def body_size(count: int, limit: int) -> int:
    """The steps in a loop's body: near `limit`, with few left over. All of them, if they are few."""
    body = min(range(limit, limit * 2 // 3, -1), key=lambda size: count % size)
    return count if count // body < 2 or count <= limit else body


def unroll(
    count: int, limit: int, loop: Callable[[int, int], AbstractContextManager[None]], peeled: int = 0
) -> Iterator[range]:
    """Yields the steps to emit, out of `count`: all, or a few and then a loop body of at most `limit`.

    The body is yielded inside `loop(times, steps in the body)`. At least `peeled` steps come before it.
    """
    body = body_size(count - peeled, limit)
    if body == count - peeled:
        yield range(count)
        return
    if ahead := (count - peeled) % body + peeled:
        yield range(ahead)
    with loop((count - ahead) // body, body):
        yield range(ahead, ahead + body)
