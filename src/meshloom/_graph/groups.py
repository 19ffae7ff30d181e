"""Union-find."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Groups(Generic[Item]):
    """Items that have been joined form a group, which is named by one of them."""

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def join(self, one: Item, other: Item) -> None:
        self._parents[self.of(one)] = self.of(other)

    def of(self, item: Item) -> Item:
        parents = self._parents
        while (parent := parents.get(item, item)) != item:
            parents[item] = parents.get(parent, parent)
            item = parent
        return item
