"""Disjoint sets."""

from typing import Generic, TypeVar

Item = TypeVar("Item")


class Sets(Generic[Item]):
    """Each item is alone in its set until it is joined to another."""

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def root(self, item: Item) -> Item:
        """The member that stands for the item's set."""
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item], item = self._parents.get(parent, parent), parent
        return item

    def join(self, item: Item, other: Item) -> None:
        self._parents[self.root(item)] = self.root(other)
