"""How the C names a plan's banks of RAM. With one arena, every function takes just `arena`."""

from typing import NamedTuple

from tvm_cmsis_ext.planning.banks import ARENA
from tvm_cmsis_ext.planning.placement import PlacedBank, Plan


def pointer_to(bank: PlacedBank) -> str:
    return ARENA if bank.name == ARENA else f"{bank.name}_bank"


def address(plan: Plan, offset: int, further: int = 0) -> str:
    """The byte pointer for an offset of the plan, moved `further` within its bank."""
    bank = plan.bank_at(offset)
    return f"{pointer_to(bank)} + {offset - bank.start + further}"


class BankPointers(NamedTuple):
    """The pieces of C with which the templates pass the banks on."""

    names: list[str]
    state: str  # the one that begins with the state

    @classmethod
    def of(cls, plan: Plan) -> "BankPointers":
        return cls(list(map(pointer_to, plan.banks)), pointer_to(plan.bank_at(plan.state_offset)))

    @property
    def are_several(self) -> bool:
        return len(self.names) > 1

    @property
    def arguments(self) -> str:
        return self.each("{}")

    @property
    def parameters(self) -> str:
        return self.each("void *{}")

    def each(self, pattern: str, between: str = ", ") -> str:
        return between.join(map(pattern.format, self.names))
