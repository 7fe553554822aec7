"""Chooses a plan for several banks of RAM. Only laying a route out shows what it loses to the slow ones."""

from collections.abc import Callable

from tvm_cmsis_ext.machine.part import Bank
from tvm_cmsis_ext.planning.banks import Banks
from tvm_cmsis_ext.planning.options import FastBank
from tvm_cmsis_ext.planning.packing import aligned
from tvm_cmsis_ext.planning.placement import Plan, place
from tvm_cmsis_ext.planning.routes import Route

_SAMPLE = 6  # routes of each kind, as laying one out is slow
# A workspace in a slow bank depends on the cache, which the rest of the firmware uses too.
_CACHE_DOUBT = 1.03


def plans_in(banks: Banks, routes_for: Callable[[FastBank | None], list[Route]]) -> list[Plan]:
    """Plans for these banks, the best first. If none fits, that is the one that comes nearest."""
    fast, *slow = banks.by_speed
    plans = _sampled(routes_for(None), banks)
    kernels = plans[0].flow.kernels
    if kernels and slow and (extra := slow[0].slowness - fast.slowness):
        # A workspace that the cache holds, in a slow bank, may beat a smaller one in the fast bank.
        cached = kernels[0][0].cpu.part.constants.room * bool(slow[0].fill_cycles)
        own = fast.bytes - aligned(max(kernel.overread_bytes for ways in kernels for kernel in ways) + 1)
        for room in dict.fromkeys((own, max(own, cached))):
            plans += _sampled(routes_for(FastBank(room, extra / 4, own)), banks)
    return sorted(
        plans, key=lambda plan: (plan.excess_bytes, _doubt(plan, fast) * plan.cycles - _saved_by_copies(plan))
    )


def refusal(nearest: Plan) -> str:
    needs = ",".join(f"{bank.name}={bank.size}" for bank in nearest.banks)
    return (
        f"the model does not fit in those banks of RAM, by {nearest.excess_bytes} bytes. "
        f"The plan that comes nearest takes {needs}."
    )


def _sampled(routes: list[Route], banks: Banks) -> list[Plan]:
    """Lays out the fastest routes that might fit, the smallest, and others evenly between."""
    state = routes[0].options.flow.state_bytes * banks.has_state_apart
    by_size, room = sorted(routes, key=lambda route: route.peak), sum(bank.bytes for bank in banks.by_speed)
    fitting = [route for route in by_size if route.peak - state <= room]
    fastest = sorted(fitting, key=lambda route: sum(option.cost().cycles for option in route.stages))
    chosen = *fastest[:_SAMPLE], *by_size[:_SAMPLE], *fitting[:: len(fitting) // (2 * _SAMPLE) + 1]
    return [place(route, banks) for route in dict.fromkeys(chosen)]


def _doubt(plan: Plan, fast: Bank) -> float:
    homes = (plan.bank_at(plan.buffers[each].offset).bank for each in plan.stages.values() if each.size)
    return _CACHE_DOUBT if any(bank.slowness > fast.slowness for bank in homes) else 1


def _saved_by_copies(plan: Plan) -> float:
    """The least that weights in the plan's spare room will save."""
    kernels = [kernel for stage in plan.stages for kernel in stage.kernels]
    copied = min(plan.spare_bytes, sum(kernel.constant_bytes for kernel in kernels))
    return kernels[0].cpu.part.constants.stalls(copied) if kernels else 0
