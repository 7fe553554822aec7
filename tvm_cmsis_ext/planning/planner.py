"""The front of RAM against cycles, and the rule that chooses a plan from it."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice

from tvm_cmsis_ext.errors import Error, TooLarge
from tvm_cmsis_ext.layers import Graph, Layer
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.part import TCM
from tvm_cmsis_ext.planning import bank_search
from tvm_cmsis_ext.planning.banks import UNLIMITED, Banks
from tvm_cmsis_ext.planning.flow import Flow
from tvm_cmsis_ext.planning.mailbox import MAILBOX
from tvm_cmsis_ext.planning.nesting import Nesting
from tvm_cmsis_ext.planning.options import FastBank, StageOptions
from tvm_cmsis_ext.planning.order import leaner_order
from tvm_cmsis_ext.planning.placement import Plan, place
from tvm_cmsis_ext.planning.pricing import CopyCycles
from tvm_cmsis_ext.planning.routes import Route, best_routes
from tvm_cmsis_ext.planning.stack import kernel_stack, run_frame

RAM_PER_CYCLES = 4  # the default plan takes 4% more RAM if that saves 1% of the cycles
SECOND_CORE_RAM = 0.25  # the most that the default plan for two cores adds to that for one
SECOND_CORE_BYTES = 256  # or so many beside its stack and the mailbox, where that is more
FRONT_SPACING = 0.9  # each plan that the front lists has at most this share of the RAM of the one above

# Ranks a plan by its RAM and cycles, the lowest first. More of either never ranks lower.
Score = Callable[[int, float], tuple[float, ...]]
Ram = int | str | Banks | None  # a limit in bytes, "min", a limit for each bank, or the default


def rule(ram: Ram) -> Score:
    if ram is None:
        return lambda needed, cycles: (needed * cycles**RAM_PER_CYCLES, needed)
    if isinstance(ram, Banks):
        return lambda needed, cycles: (cycles, needed)
    limit = 0 if ram == "min" else ram
    if not isinstance(limit, int):
        raise Error(f'the RAM limit must be a number of bytes or "min", but is {ram!r}')
    return lambda needed, cycles: (max(needed - limit, 0), cycles, needed)


class Planner:
    """Every route worth a look. Laying one out is slow, so that is done only for those that could win."""

    def __init__(self, graph: Graph, kernels: Mapping[Layer, list[Kernel]], copy_cycles: CopyCycles) -> None:
        self._graph, self._kernels, self._copy_cycles = graph, kernels, copy_cycles
        # Reordering and nesting save RAM but can stand in the way of streaming, so each is tried both ways.
        orders, nestings = [graph.layers], [Nesting()]
        if order := leaner_order(graph):
            orders.append(order)
        if (nested := Nesting(graph.layers)).idle_layers:
            nestings.append(nested)
        self._flows = [Flow(graph, order, kernels, nesting) for order in orders for nesting in nestings]
        stacks = (min(map(kernel_stack, ways)) for ways in self._flows[-1].kernels)
        self.least_stack = run_frame(len(graph.layers)) + max(stacks, default=0)
        self._placed = cache(place)

    @cached_property
    def routes(self) -> list[Route]:
        """An arena that outgrows the fast bank lies behind the cache, where other kernels are best."""
        parts = (ways[0].cpu.part for ways in self._kernels.values())
        part, least = next(parts, TCM), self._flows[0].bytes_before[0]
        plain = [] if part.bank_for(least).fill_cycles else self._routes(None)
        fill = part.bank_for(max((route.peak for route in plain), default=least)).fill_cycles
        return plain + (self._routes(None, fill / part.constants.line_bytes) if fill else [])

    def plan(self, ram: Ram = None) -> Plan:
        """The default plan, the smallest for "min", or the fastest within `ram` bytes with its stack."""
        if isinstance(ram, Banks):
            if (plan := self._in_banks(ram)[0]).excess_bytes:
                raise TooLarge(bank_search.refusal(plan))
            return plan
        plan = self._best(self._rule(ram))
        if isinstance(ram, int) and plan.ram_bytes > ram:
            raise TooLarge(_refusal(plan, ram))
        return plan

    def alternatives(self, ram: Ram) -> list[Plan]:
        """Plans to try when flash is short: the usual one, the front and that of least flash, best first."""
        if isinstance(ram, Banks):
            return [plan for plan in self._in_banks(ram) if not plan.excess_bytes]
        limit, score = ram if isinstance(ram, int) else sys.maxsize, self._rule(ram)
        by_flash = sorted(self.routes, key=lambda route: route.flash_bytes)
        placed = (self._placed(route) for route in by_flash if route.peak <= limit)
        compact = islice((plan for plan in placed if plan.ram_bytes <= limit), 1)
        plans = dict.fromkeys((self._best(score), *self.front(), *compact))
        fitting = (plan for plan in plans if plan.ram_bytes <= limit)
        return sorted(fitting, key=lambda plan: score(plan.ram_bytes, plan.cycles))

    def front(self) -> list[Plan]:
        """Plans that no other beats in both RAM and cycles, from the smallest to the fastest."""
        plans, smallest = [self.plan(sys.maxsize)], self.plan("min")
        while plans[-1].ram_bytes > smallest.ram_bytes:
            plans.append(self._best(rule(int(plans[-1].ram_bytes * FRONT_SPACING))))
        return sorted({*plans, self.plan()}, key=lambda plan: plan.ram_bytes)

    def _routes(self, fast: FastBank | None, byte_cycles: float = 0) -> list[Route]:
        options = (StageOptions(flow, self._copy_cycles, fast, byte_cycles) for flow in self._flows)
        return [route for each in options for route in best_routes(each)]

    def _in_banks(self, banks: Banks) -> list[Plan]:
        if banks.by_speed[0].bytes == UNLIMITED:  # only the state is set apart
            return [place(self.plan().route, banks)]
        return bank_search.plans_in(banks, lambda fast: self._routes(fast) if fast else self.routes)

    def _rule(self, ram: Ram) -> Score:
        """Who takes a second core wants speed, so its share of RAM need only save 1% of the cycles."""
        if ram is not None or (limit := self._two_core_limit) is None:
            return rule(ram)
        return lambda needed, cycles: (max(needed - limit, 0), cycles * needed ** (0.01 / SECOND_CORE_RAM))

    @cached_property
    def _two_core_limit(self) -> int | None:
        """The most RAM for the default plan, or None if no layer can be shared."""
        alone = {
            layer: [way for way in ways if not way.takes_mailbox] or ways
            for layer, ways in self._kernels.items()
        }
        if alone == self._kernels:
            return None
        states = tuple(state for state in self._graph.states if state.tensor is not MAILBOX)
        plan = Planner(replace(self._graph, states=states), alone, self._copy_cycles).plan()
        least = MAILBOX.nbytes + plan.stack_bytes + SECOND_CORE_BYTES
        return plan.ram_bytes + max(int(plan.ram_bytes * SECOND_CORE_RAM), least)

    def _best(self, score: Score) -> Plan:
        """Lays routes out, the most promising first, until none of the rest could win."""
        lower_bounds = [score(route.peak + self.least_stack, route.cycles) for route in self.routes]
        outcomes: list[tuple[tuple[float, ...], int]] = []
        for number in sorted(range(len(lower_bounds)), key=lower_bounds.__getitem__):
            if outcomes and min(outcomes)[0] <= lower_bounds[number]:
                break
            plan = self._placed(self.routes[number])
            outcomes.append((score(plan.ram_bytes, plan.cycles), number))
        return self._placed(self.routes[min(outcomes)[1]])


def _refusal(least: Plan, ram: int) -> str:
    layers = [(index, least.flow.layers[index]) for index in least.peak_layers]
    lines = [
        f"\n  layer {index}: {type(layer).__name__} {layer.label[-60:]!r}, output {layer.output.shape}"
        for index, layer in layers
    ]
    return (
        f"the model does not fit in {ram} bytes of RAM. The least that it fits in is {least.ram_bytes} "
        f"bytes: an arena of {least.arena_bytes} and a stack of up to {least.ram_bytes - least.arena_bytes}."
        + (" The peak is at:" + "".join(lines) if lines else "")
    )
