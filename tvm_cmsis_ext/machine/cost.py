"""What a way of computing something costs, and which ways are worth keeping."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

Choice = TypeVar("Choice")
CYCLES_PER_FLASH_BYTE = 2  # what a byte of unrolled code must save in each run, unless flash is short


class Cost(NamedTuple):
    cycles: float  # estimated
    ram_bytes: int  # of a kernel, its scratch
    flash_bytes: int = 0
    flash_price: float = CYCLES_PER_FLASH_BYTE  # that of the `Cpu`

    @property
    def price(self) -> float:
        """The cycles and the flash, as one figure."""
        return self.cycles + self.flash_price * self.flash_bytes


def undominated(
    choices: Iterable[Choice], cost_of: Callable[[Choice], Cost], gain: float = 0
) -> list[Choice]:
    """The choices that no other beats in both price and RAM, cheapest first.

    A choice that takes more RAM than another must save more than the share `gain` of its price.
    """
    kept: list[Choice] = []
    lowest = float("inf")
    costs = [(cost_of(choice), choice) for choice in choices]
    for cost, choice in sorted(costs, key=lambda pair: (pair[0].ram_bytes, pair[0].price)):
        if cost.price < lowest * (1 - gain):
            lowest = cost.price
            kept.append(choice)
    return kept[::-1]
