"""Fits a model into a budget of flash, by raising the cycles that each of its bytes must save."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tvm_cmsis_ext.codegen.flash import flash_bytes
from tvm_cmsis_ext.codegen.writers.sources import Sources
from tvm_cmsis_ext.errors import TooLarge
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.planning.placement import Plan
from tvm_cmsis_ext.planning.planner import Planner, Ram, rule

_HIGHEST_PRICE = 2.0**21  # at which cycles hardly count
_BISECTIONS = 5  # leave the price within a factor of 1.5


class Draft(NamedTuple):
    planner: Planner
    sources: Sources
    flash_bytes: int


class Drafter(NamedTuple):
    planner_for: Callable[[Cpu], Planner]
    write: Callable[[Plan, Cpu], Sources]
    ram: Ram

    def usual(self, cpu: Cpu) -> Draft:
        planner = self.planner_for(cpu)
        return self._draft(planner, planner.plan(self.ram), cpu)

    def within(self, cpu: Cpu, flash: int, bound: Callable[[Draft, int], int]) -> Draft:
        """The best that it finds in `flash` bytes, by the rule for `ram`.

        The search goes by the estimate. `bound`, which is slow, has the last word on whether a draft fits.
        """
        usual = self.usual(cpu)
        if bound(usual, flash) <= flash:
            return usual
        aim = flash - (bound(usual, flash) - usual.flash_bytes)
        low, high = cpu.flash_price, _HIGHEST_PRICE
        drafts = [self._nearest(usual.planner, cpu, aim) or usual, self._at_price(cpu, high, aim) or usual]
        smallest = min(drafts, key=lambda draft: draft.flash_bytes)
        for _ in range(_BISECTIONS if smallest.flash_bytes <= aim else 0):
            price = math.sqrt(low * high)
            if (draft := self._at_price(cpu, price, aim)) and draft.flash_bytes <= aim:
                drafts.append(draft)
                high = price
            else:
                low = price
        score = rule(self.ram)
        drafts.sort(key=lambda draft: score(draft.sources.plan.ram_bytes, draft.sources.plan.cycles))
        for draft in drafts:
            if draft.flash_bytes <= flash and bound(draft, flash) <= flash:
                return draft
        # What was found may be only just within the estimate, and not the smallest that there is.
        if smallest.flash_bytes <= aim:
            smallest = self._at_price(cpu, _HIGHEST_PRICE, 0) or smallest
            if bound(smallest, flash) <= flash:
                return smallest
        constants = sum(values.nbytes for values in smallest.sources.unit.constants.values())
        raise TooLarge(
            f"the model does not fit in {flash} bytes of flash. The least that it fits in is "
            f"{bound(smallest, smallest.flash_bytes)} bytes, of which {constants} are constants."
        )

    def _at_price(self, cpu: Cpu, price: float, flash: int) -> Draft | None:
        frugal = replace(cpu, flash_price=price)
        return self._nearest(self.planner_for(frugal), frugal, flash)

    def _nearest(self, planner: Planner, cpu: Cpu, flash: int) -> Draft | None:
        """The best plan that fits, or else the smallest. None if these kernels need too much RAM."""
        drafts = []
        for plan in planner.alternatives(self.ram):
            drafts.append(self._draft(planner, plan, cpu))
            if drafts[-1].flash_bytes <= flash:
                break
        return min(drafts, key=lambda draft: draft.flash_bytes, default=None)

    def _draft(self, planner: Planner, plan: Plan, cpu: Cpu) -> Draft:
        sources = self.write(plan, cpu)
        return Draft(planner, sources, flash_bytes(sources))
