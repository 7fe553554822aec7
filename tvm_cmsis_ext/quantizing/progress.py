"""Says how far a long stage has come."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Progress = Callable[[str], None]
_BAR = 20  # characters


def counted(stage: str, items: Sequence[Item], progress: Progress) -> Iterator[Item]:
    for done, item in enumerate(items):
        progress(f"{stage} [{'#' * (_BAR * done // len(items)):-<{_BAR}}] {done} of {len(items)}")
        yield item
