"""A user's tree as the distinct things in it that a checkpoint can hold."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from meshloom._base.paths import flatten_with_paths
from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.holders import ArrayHolder, mutable_array
from meshloom._layout.formats import Placed
from meshloom._layout.lazy import Lazy

_ARRAYS = (Lazy, Placed, jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)


def is_python_number(value: Any) -> bool:
    return isinstance(value, int | float | complex) and not isinstance(value, np.generic)


@dataclass
class Item:
    paths: list[str]
    """More than one when the same variable appears in several places."""
    value: Any
    """For an `ArrayHolder`, its `MutableArray`."""


class Leaves:
    """`arrays` are the leaves of a tree that hold numbers. `others` are the rest, such as functions."""

    def __init__(self, tree: Any) -> None:
        self._paths, self._leaves, self._structure = flatten_with_paths(
            tree, lambda node: isinstance(node, ArrayHolder)
        )
        if repeated := [path for path, count in Counter(self._paths).items() if count > 1]:
            raise CheckpointError(f"two leaves have the path {repeated[0]!r}. Rename one of them.")
        distinct: dict[Any, Item] = {}
        self.others: list[Item] = []
        for path, value in zip(self._paths, self._leaves, strict=True):
            if isinstance(value, ArrayHolder):
                array = mutable_array(value)
                distinct.setdefault(array.identity or path, Item([], array)).paths.append(path)
            elif isinstance(value, _ARRAYS) or is_python_number(value):
                distinct[path] = Item([path], value)
            else:
                self.others.append(Item([path], value))
        self.arrays = list(distinct.values())

    def rebuild(self, replacements: Sequence[Item]) -> Any:
        values = {path: leaf.value for leaf in replacements for path in leaf.paths}
        return self._structure.unflatten(list(map(values.get, self._paths, self._leaves)))
