"""Gives blocks of memory their offsets, so that no two that are alive together collide."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

ALIGNMENT = 16
EFFORT_PER_BLOCK = 120  # in comparisons of two blocks: it bounds the backtracking, and keeps packing linear


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True, eq=False)
class Block:
    size: int  # a multiple of ALIGNMENT
    first: int  # it is alive from `first` to `last`, both included
    last: int


Offsets = dict[Block, int]
# For (a, b): a may start at most the first distance after b, or at least the second.
Overlaps = Mapping[tuple[Block, Block], tuple[int, int]]


def extent(offsets: Offsets) -> int:
    return max((offset + block.size for block, offset in offsets.items()), default=0)


def least_extent(blocks: Sequence[Block], overlaps: Overlaps) -> int:
    """What the blocks need if packing wastes nothing."""
    spans, present = [(block.first, block.last, block.size) for block in blocks], set(blocks)
    for (output, source), (distance, _) in overlaps.items():
        if output in present and source in present:
            together = max(source.size - min(distance, 0), output.size)
            spans.append((output.first, source.last, together - source.size - output.size))
    changes = Counter[int]()
    for first, last, size in spans:
        changes[first] += size
        changes[last + 1] -= size
    return max(accumulate(changes[time] for time in sorted(changes)), default=0)


def pack(blocks: Sequence[Block], overlaps: Overlaps) -> Offsets:
    """Offsets that come as near as it can to the least extent: it tries that, then bisects."""
    packer, least = _Packer(blocks, overlaps), least_extent(blocks, overlaps)
    best, limit, lowest = packer.largest_first(), least, least
    while limit < extent(best):
        if found := packer.within(limit) or (
            limit == least and _from_the_end(blocks, limit, packer.overlaps)
        ):
            best = found
        else:
            lowest = limit + ALIGNMENT
        limit = lowest + (extent(best) - lowest) // (2 * ALIGNMENT) * ALIGNMENT
    return best


def _from_the_end(blocks: Sequence[Block], limit: int, overlaps: Overlaps) -> Offsets | None:
    """Packs with time reversed, which suits a peak that comes late: its blocks then choose first."""
    mirrored = {block: Block(block.size, -block.last, -block.first) for block in blocks}
    pairs = {
        (mirrored[a], mirrored[b]): each
        for (a, b), each in overlaps.items()
        if a in mirrored and b in mirrored
    }
    found = _Packer(list(mirrored.values()), pairs).within(limit)
    return found and {block: found[mirror] for block, mirror in mirrored.items()}


class _Packer:
    def __init__(self, blocks: Sequence[Block], overlaps: Overlaps) -> None:
        self.blocks = sorted(blocks, key=lambda block: block.first)
        self.overlaps = {**overlaps, **{(b, a): (-high, -low) for (a, b), (low, high) in overlaps.items()}}
        self.earlier: dict[Block, list[Block]] = {}  # the blocks that are alive as each is born
        self.later: dict[Block, list[Block]] = {block: [] for block in blocks}
        alive: list[Block] = []
        for block in self.blocks:
            self.earlier[block] = [other for other in alive if other.last >= block.first]
            for other in self.earlier[block]:
                self.later[other].append(block)
            alive = [*self.earlier[block], block]

    def largest_first(self) -> Offsets:
        """Always succeeds, but lets a chain of overlapping blocks drift."""
        offsets: Offsets = {}
        for block in sorted(self.blocks, key=lambda block: -block.size):
            placed = (other for other in (*self.earlier[block], *self.later[block]) if other in offsets)
            offsets[block] = self._gaps(block, placed, offsets, limit=sys.maxsize)[0][0]
        return offsets

    def within(self, limit: int) -> Offsets | None:
        """Places the blocks in order of birth, going back on a dead end."""
        offsets: Offsets = {}
        untried: list[list[int]] = []  # for each block that is placed, its other positions
        seen: set[tuple[int, ...]] = set()  # to meet a situation again is to have failed in it
        effort = EFFORT_PER_BLOCK * (len(self.blocks) + 50)
        while effort > 0:
            if len(untried) == len(self.blocks):
                return offsets
            block = self.blocks[len(untried)]
            situation = (len(untried), *(offsets[other] for other in self.earlier[block]))
            untried.append([] if situation in seen else self._positions(block, offsets, limit))
            seen.add(situation)
            effort -= len(situation)
            while not untried[-1]:
                untried.pop()
                if not untried:
                    return None
            offsets[self.blocks[len(untried) - 1]] = untried[-1].pop()
        return None

    def _positions(self, block: Block, offsets: Offsets, limit: int) -> list[int]:
        """The offsets worth trying, the best last: beside something, or leaving room for a block to come."""
        gaps, top = self._gaps(block, self.earlier[block], offsets, limit), limit - block.size
        leaving_room = [at for other in self.later[block][:2] for at in (other.size, top - other.size)]
        inside = {at for at in leaving_room if any(low < at < high for low, high in gaps)}
        ends = {end for gap in gaps for end in gap}
        return sorted(ends | inside, key=lambda at: (at in inside, min(at, top - at), at), reverse=True)

    def _gaps(
        self, block: Block, others: Iterable[Block], offsets: Offsets, limit: int
    ) -> list[tuple[int, int]]:
        """The lowest and highest offset of each range in which `block` may start."""
        taken = []
        for other in others:
            low, high = self.overlaps.get((block, other), (-block.size, other.size))
            taken.append((offsets[other] + low, offsets[other] + high))
        gaps, start, top = [], 0, limit - block.size
        for low, high in [*sorted(taken), (top, top)]:
            if start <= min(low, top):
                gaps.append((start, min(low, top)))
            start = max(start, high)
        return gaps
