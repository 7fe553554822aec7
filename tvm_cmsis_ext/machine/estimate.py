"""What a call of a routine costs, from its instructions and from how often each runs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import attrgetter

from tvm_cmsis_ext.machine.core import Core
from tvm_cmsis_ext.machine.listing import Block, Line, Mark, Repeat, Times
from tvm_cmsis_ext.machine.opcodes import Kind
from tvm_cmsis_ext.machine.part import Cache
from tvm_cmsis_ext.machine.pipeline import Pending, advance

_SHORT_LOOP_BYTES = 160  # beyond it, what a turn waits for from the one before hardly shows


@dataclass(frozen=True)
class Estimate:
    """A routine's cycles, without the stalls on constants and the first fetch of each instruction."""

    terms: dict[tuple[str, ...], float]  # cycles, by the counts whose product multiplies them
    code_bytes: int
    charged_bytes: int = 0  # of loops too large for the cache, whose terms pay for every fetch already

    def cycles(self, **counts: float) -> float:
        total = 0.0
        for names, cycles in self.terms.items():
            for name in names:
                cycles = cycles * counts[name]
            total = total + cycles
        return total

    def __add__(self, later: "Estimate") -> "Estimate":
        terms = dict(self.terms)
        for names, cycles in later.terms.items():
            terms[names] = terms.get(names, 0) + cycles
        return Estimate(terms, self.code_bytes + later.code_bytes, self.charged_bytes + later.charged_bytes)

    def repeated(self, times: Times, cache: Cache) -> "Estimate":
        """The estimate of a loop that has this code for its body."""
        turn = self
        if times != 1 and not cache.holds_loop(self.code_bytes):
            uncharged = self.code_bytes - self.charged_bytes
            turn += Estimate({(): cache.stalls(uncharged)}, 0, uncharged)
        if isinstance(times, str):
            return replace(turn, terms={(times, *names): cycles for names, cycles in turn.terms.items()})
        return replace(turn, terms={names: cycles * times for names, cycles in turn.terms.items()})


def estimate(body: Iterable[Block | Line], core: Core, cache: Cache, is_thumb1: bool) -> Estimate:
    """A branch counts as taken if it goes back, or has no condition."""
    pending, labels, remaining = Pending(), set(), iter(body)

    def region(repeats: bool = False) -> Estimate:
        """Up to the end of the loop that is open."""
        nonlocal pending
        blocks, cycles, size, loops = [], 0, 0, Estimate({}, 0)
        for part in remaining:
            if isinstance(part, Block):
                last, effects = part.instructions[-1], part.effects[-1]
                is_taken = effects.kind is Kind.BRANCH and (
                    last.mnemonic == "b" or last.operands[-1] in labels
                )
                blocks.append((part.effects, is_taken or "pc" in effects.results))
                spent, pending = advance(core, pending, *blocks[-1])
                sizes = [2] * len(part.effects) if is_thumb1 else map(attrgetter("size"), part.effects)
                cycles, size = cycles + spent, size + sum(sizes) + 2 * (is_thumb1 and last.mnemonic == "bl")
            elif isinstance(part, Repeat):
                loops += region(part.times != 1).repeated(part.times, cache)
            elif part is Mark.REPEAT_END:
                break
            elif isinstance(part, str):
                labels.add(part.removesuffix(":"))
        if repeats and not loops.code_bytes and size <= _SHORT_LOOP_BYTES:  # a second turn is the usual one
            cycles = 0
            for block in blocks:
                spent, pending = advance(core, pending, *block)
                cycles += spent
        return loops + Estimate({(): cycles}, size)

    return region()
