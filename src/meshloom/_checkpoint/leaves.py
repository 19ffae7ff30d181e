"""A user's tree as the distinct things in it that a checkpoint can hold."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from meshloom._base.paths import flatten_with_paths
from meshloom._checkpoint.errors import CheckpointError
from meshloom._layout.formats import Placed
from meshloom._state.outline import is_live, is_variable
from meshloom._state.variable import Variable

_ARRAYS = (Variable, Placed, jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)


def is_loop(value: Any) -> bool:
    return hasattr(value, "_checkpoint_tree")


def is_python_number(value: Any) -> bool:
    return isinstance(value, int | float | complex) and not isinstance(value, np.generic)


@dataclass
class Item:
    paths: list[str]
    """More than one when the same variable appears in several places."""
    value: Any


class Leaves:
    """`arrays` are the leaves of a tree that hold numbers. `others` are the rest, such as functions."""

    def __init__(self, tree: Any) -> None:
        self._paths, self._leaves, self._structure = flatten_with_paths(tree, is_variable)
        if repeated := [path for path, count in Counter(self._paths).items() if count > 1]:
            raise CheckpointError(f"two leaves have the path {repeated[0]!r}. Rename one of them.")
        distinct: dict[Any, Item] = {}
        self.others: list[Item] = []
        for path, value in zip(self._paths, self._leaves, strict=True):
            if isinstance(value, _ARRAYS) or is_python_number(value):
                identity = value._cell if is_live(value) else path
                distinct.setdefault(identity, Item([], value)).paths.append(path)
            else:
                self.others.append(Item([path], value))
        self.arrays = list(distinct.values())

    def rebuild(self, replacements: Sequence[Item]) -> Any:
        values = {path: leaf.value for leaf in replacements for path in leaf.paths}
        return self._structure.unflatten(list(map(values.get, self._paths, self._leaves)))
